"""Runs each page's Python examples as they are written, in order, and follows its links."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from IPython.display import display

import workbench as wb
from workbench.runtime import DeviceError

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
OPTIONAL = {"cuda", "cupy", "dask", "distributed", "torch"}


def examples(page):
    """Each is padded, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the files that examples read. The ratings have just enough users for ML-20M's split."""
    folder = tmp_path_factory.mktemp("examples")
    train, _ = wb.datasets.ucr("Trace")
    rows = np.column_stack([train.labels, train.values])
    np.savetxt(folder / "Trace_TRAIN.tsv", rows, "%g", "\t")
    users = np.arange(20_100).repeat(5)
    movies = (users + np.arange(len(users)) % 5) % 12
    ratings = pd.DataFrame({"userId": users, "movieId": movies, "rating": 4.5})
    (folder / "ml-20m").mkdir()
    for name in ("ratings.csv", "ml-20m/ratings.csv"):
        ratings.to_csv(folder / name, index=False)
    return folder


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, folder, monkeypatch, request):
    monkeypatch.chdir(folder)
    names = {"__name__": "__main__", "display": display}  # as in a notebook
    try:
        for example in examples(page):
            exec(compile(example, page, "exec"), names)
    except DeviceError:
        request.getfixturevalue("gpu")  # skips if there is none
        raise
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] in OPTIONAL:
            pytest.skip(str(error))
        raise


def links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    return {(page.parent / target).resolve() for target in targets}


def test_links_lead_somewhere():
    assert [(page.name, to) for page in PAGES for to in links(page) if not to.exists()] == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in MANUAL} - links(ROOT / "README.md") == set()
