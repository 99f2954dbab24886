from functools import partial
from types import SimpleNamespace

import pytest

import workbench as wb
from workbench.distances import blocks, cuda


@pytest.fixture
def on(device):
    """The public calls, bound to each device in turn."""
    names = ("cdist", "pdist", "knn")
    return SimpleNamespace(**{name: partial(getattr(wb, name), device=device) for name in names})


@pytest.fixture
def cut_into_blocks(monkeypatch):
    """Once called, jobs run in square blocks of this side, as if they were enormous."""
    return lambda side: monkeypatch.setattr(blocks, "block_shape", lambda *_: (side, side))


@pytest.fixture(params=[False, True], ids=["strips", "lists"])
def each_search(request, monkeypatch, device):
    """Small searches by each of the GPU's two methods, of which one is for large jobs."""
    if request.param and device == "cpu":
        pytest.skip("the CPU has one method")
    monkeypatch.setattr(cuda, "keeps_lists", lambda *_: request.param)
