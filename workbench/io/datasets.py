"""Data sets by name: the bundled ones, downloads, and a synthetic stand-in for MovieLens-20M."""

import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.io import Interactions, SeriesSet, read_interactions, read_series
from workbench.resources import resource_dir

UCR_URL = "https://www.timeseriesclassification.com/aeon-toolkit/{name}.zip"
MOVIELENS_URL = "https://files.grouplens.org/datasets/movielens/ml-{name}.zip"
# Name: ratings file, titles file, MD5 of the zip.
MOVIELENS = {
    "100k": ("u.data", "u.item", "0e33842e24a9c977be4e0107933c0723"),
    "1m": ("ratings.dat", "movies.dat", "c4d9eecfca2ab87c1945afe126590906"),
    "20m": ("ratings.csv", "movies.csv", "cd245b17a1ae2cc31bb14903e1204af3"),
    "25m": ("ratings.csv", "movies.csv", "6b51fb2759a8657d3bfcbfc42b592ada"),
    "32m": ("ratings.csv", "movies.csv", "d472be332d4daa821edc399621853b57"),
}


def ucr_names() -> list[str]:
    """The UCR sets that need no download."""
    files = (resource_dir("data") / "ucr").glob("*_TRAIN.npz")
    return sorted(file.name.removesuffix("_TRAIN.npz") for file in files)


def ucr(name: str) -> tuple[SeriesSet, SeriesSet]:
    """(train, test) of a set from the UCR archive, in float32; downloaded once if not bundled."""
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"{name!r} is not the name of a UCR set, such as 'GunPoint'")
    parts = ("TRAIN", "TEST")
    if bundled := [known for known in ucr_names() if known.lower() == name.lower()]:
        name = bundled[0]
        files = [resource_dir("data") / "ucr" / f"{name}_{part}.npz" for part in parts]
    else:
        files = _download(UCR_URL.format(name=name), None, [f"{name}_{part}.ts" for part in parts])
    train, test = (read_series(file, dtype=np.float32, quiet=True) for file in files)
    train.notes, test.notes = [f"{name}, train"], [f"{name}, test"]
    return train, test


def movielens(
    name: str = "small", min_rating: float | None = None, min_per_user: int = 1
) -> Interactions:
    """MovieLens ratings with film titles: "small" (bundled), "100k", "1m", "20m", "25m" or "32m".

    GroupLens allows research use, with credit, and no commercial use without its permission.
    """
    if name == "small":
        folder = resource_dir("data") / "movielens"
        ratings, titles = pd.read_csv(folder / "ratings.csv.xz"), folder / "movies.csv.xz"
    elif name in MOVIELENS:
        *files, md5 = MOVIELENS[name]
        members = [f"ml-{name}/{file}" for file in files]
        ratings, titles = _download(MOVIELENS_URL.format(name=name), f"md5:{md5}", members)
    else:
        raise ValueError(f"unknown MovieLens set {name!r}; choose from {['small', *MOVIELENS]}")
    data = read_interactions(ratings, min_rating, min_per_user)
    data.titles = _read_titles(titles)
    return data


def mnist() -> tuple[np.ndarray, np.ndarray]:
    """Handwritten digits, sorted by digit: images (5000, 1, 28, 28) in [0, 1], and labels."""
    with np.load(resource_dir("data") / "mnist" / "digits.npz") as file:
        return file["images"][:, None] / np.float32(255), file["labels"].astype(np.int64)


def profile(name: str) -> Path:
    """The file of a bundled GPU profile, such as "dsstne-movielens", for `wb.read_profile`."""
    files = {file.stem: file for file in (resource_dir("data") / "profiles").glob("*.txt")}
    if name not in files:
        raise ValueError(f"unknown profile {name!r}; choose from {sorted(files)}")
    return files[name]


def synthetic_movielens(
    users: int = 138_493, items: int = 26_744, entries: int = 20_000_263, seed: int = 0
) -> Interactions:
    """Invented data with ML-20M's spread of row and column counts, and tastes to learn."""
    from workbench.io.synthetic import generate  # imports Numba

    return generate(users, items, entries, seed)


def _read_titles(path: Path) -> pd.Series:
    if ".csv" in path.suffixes:
        return pd.read_csv(path, index_col="movieId")["title"]
    rows = [re.split(r"::|\|", line) for line in path.read_text("latin-1").split("\n") if line]
    return pd.Series({int(row[0]): row[1] for row in rows}, name="title")


def _download(url: str, checksum: str | None, members: list[str]) -> list[Path]:
    """Fetches a zip into the cache, once, and unpacks the named files."""
    import pooch

    cache = Path(os.environ.get("WORKBENCH_DATA") or pooch.os_cache("gpu-workbench") / "data")
    archive = cache.expanduser() / url.rpartition("/")[2]
    try:
        pooch.retrieve(url, checksum, archive.name, archive.parent, progressbar=True)
    except OSError as error:
        raise OSError(f"could not fetch {url} ({error}); or save it as {archive}") from error
    try:
        with zipfile.ZipFile(archive) as zipped:  # afresh each time, so never half unpacked
            return [Path(zipped.extract(member, archive.with_suffix(""))) for member in members]
    except (zipfile.BadZipFile, KeyError) as error:
        archive.unlink()
        raise ValueError(f"{url} is not a zip of {members}; check the set's name") from error
