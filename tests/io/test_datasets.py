import hashlib
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from workbench.io import datasets

# The archive's published 1-NN errors with the Euclidean distance.
UCR_ERRORS = {
    "ACSF1": 46,
    "ArrowHead": 35,
    "Coffee": 0,
    "GunPoint": 13,
    "ItalyPowerDemand": 46,
    "OSULeaf": 116,
    "Trace": 24,
}
MOVIELENS_FILES = {
    "100k": (b"1\t5\t4\t0\n2\t6\t3\t0\n", b"5|Mis\xe9rables: II (1995)|01-Jan-1995||0\n6|B|||0\n"),
    "1m": (b"1::5::4::0\n2::6::3::0\n", b"5::Mis\xe9rables: II (1995)::Drama|War\n6::B::War\n"),
    "20m": (
        b"userId,movieId,rating,timestamp\r\n1,5,4.0,0\r\n2,6,3.5,0\r\n",
        "movieId,title,genres\r\n5,Misérables: II (1995),Drama\r\n6,B,War\r\n".encode(),
    ),
}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points the downloads at a local server; returns a function that puts a zip on it."""
    site = tmp_path / "site"
    site.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in ("UCR_URL", "MOVIELENS_URL"):
        monkeypatch.setattr(datasets, name, f"http://127.0.0.1:{server.server_port}/{{name}}.zip")
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def write_zip(name, files):
        with zipfile.ZipFile(site / f"{name}.zip", "w") as archive:
            for member, content in files.items():
                archive.writestr(member, content)
        return site / f"{name}.zip"

    yield write_zip
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", datasets.ucr_names())
def test_bundled_ucr_sets_give_the_published_errors(name):
    train, test = datasets.ucr(name)
    predicted = train.labels[cdist(test.values, train.values).argmin(axis=1)]
    assert (predicted != test.labels).sum() == UCR_ERRORS[name]
    assert train.values.dtype == np.float32


def test_bundled_movielens():
    data = datasets.movielens()
    assert repr(data) == "Interactions(671 users, 9,066 items, 100,004 pairs)"
    assert data.titles[1] == "Toy Story (1995)"
    assert data.titles[data.items].notna().all()


def test_ucr_downloads_once(publish):
    head = "@classLabel true 1 2\n@data\n"
    zipped = publish("Toy", {"Toy_TRAIN.ts": head + "1,2:1\n", "Toy_TEST.ts": head + "3,4:2\n"})
    datasets.ucr("Toy")
    zipped.unlink()
    train, test = datasets.ucr("Toy")
    assert (train.values.tolist(), test.labels.tolist()) == ([[1, 2]], [2])


def test_failed_downloads_say_why_and_are_not_kept(publish, tmp_path):
    with pytest.raises(OSError, match=r"could not fetch .*Absent\.zip \(404"):
        datasets.ucr("Absent")
    publish("Page", {}).write_text("<html>No such set</html>")
    with pytest.raises(ValueError, match="is not a zip"):
        datasets.ucr("Page")
    publish("1m", {"ml-1m/ratings.dat": "1::2::3::4\n"})
    with pytest.raises(ValueError, match="MD5 hash"):
        datasets.movielens("1m")
    with pytest.raises(ValueError, match="not the name of a UCR set"):
        datasets.ucr("Gun Point")
    with pytest.raises(ValueError, match="choose from"):
        datasets.movielens("2m")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("name", MOVIELENS_FILES)
def test_movielens_downloads(publish, monkeypatch, name):
    files = datasets.MOVIELENS[name][:2]
    zipped = publish(
        name, {f"ml-{name}/{f}": body for f, body in zip(files, MOVIELENS_FILES[name])}
    )
    md5 = hashlib.md5(zipped.read_bytes()).hexdigest()
    monkeypatch.setitem(datasets.MOVIELENS, name, (*files, md5))
    data = datasets.movielens(name, min_rating=4)
    assert data.titles[data.items].tolist() == ["Misérables: II (1995)"]


@pytest.mark.parametrize("shape", [(3000, 1000, 150_000), (7, 10, 35), (50, 4, 50), (3, 90, 90)])
def test_synthetic_data_is_seeded_and_exact(shape):
    matrix = datasets.synthetic_movielens(*shape).matrix
    assert (*matrix.shape, matrix.nnz) == shape
    assert min(matrix.sum(axis=0).min(), matrix.sum(axis=1).min()) >= 1
    assert (matrix != datasets.synthetic_movielens(*shape).matrix).nnz == 0
    assert (matrix != datasets.synthetic_movielens(*shape, seed=1).matrix).nnz > 0


def test_synthetic_tastes_beat_popularity():
    parts = datasets.synthetic_movielens(3000, 20_000, 300_000).split()
    popular = np.argsort(parts[0].matrix.sum(axis=0))[-500:]
    train, test = (part.matrix[:, popular] for part in parts)
    seen = train.toarray()
    inverse = np.linalg.inv(seen.T @ seen + 100 * np.eye(seen.shape[1]))  # the EASE model

    def hits(scores):
        best = np.argsort(np.where(seen, np.inf, -scores))[:, :10]
        return np.take_along_axis(test.toarray(), best, axis=1).sum()

    assert hits(-seen @ (inverse / inverse.diagonal())) > 1.3 * hits(seen.sum(axis=0))


def test_importing_the_readers_loads_no_compiler_or_downloader():
    code = "import sys, workbench.io.datasets; print({'numba', 'pooch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_bundled_set_is_found_in_any_letter_case(monkeypatch):
    monkeypatch.delattr(datasets, "_download")
    assert datasets.ucr("gunpoint")[0].notes == ["GunPoint, train"]
