"""Distances on the CPU, in float32, beside faiss, SciPy and aeon on the same number of threads."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy.spatial import distance
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Row, check, wall_time
from workbench.runtime.cpu import thread_count

SHAPES = [(2000, 2000, 128), (500, 500, 2048), (8000, 8000, 16)]
SKINNY_SHAPES = [(1, 1_000_000, 128), (32, 1_000_000, 32), (64, 64, 1_000_000)]
DTW_SHAPES = [(128, 128, 128, 12), (64, 64, 512, 51), (64, 64, 128, None), (1, 1, 8000, None)]

cdist, knn = partial(wb.cdist, device="cpu"), partial(wb.knn, device="cpu")


def run() -> Iterator[Row]:
    faiss, aeon = _optional("faiss"), _optional("aeon.distances")
    with threadpool_limits(thread_count()):
        for shape in SHAPES + SKINNY_SHAPES:
            yield from _lockstep(*shape, faiss)
        for shape in DTW_SHAPES:
            yield _dtw(*shape, aeon)
    X, Y = _series(10, 10, 10)
    check(cdist(X, Y), distance.cdist(X, Y))
    ours, theirs = (wall_time(partial(call, X, Y), 1001) for call in (cdist, distance.cdist))
    yield Row("Euclidean, 10 x 10 x 10", ours, "SciPy", theirs)


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        return None


def _series(n: int, m: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return tuple(random.standard_normal((count, length), np.float32) for count in (n, m))


def _time(peer: Any, call: Callable[[], Any]) -> float | None:
    return wall_time(call, 3) if peer else None


def _lockstep(n: int, m: int, length: int, faiss: Any) -> Iterator[Row]:
    X, Y = _series(n, m, length)
    size, sample = f"{n:,} x {m:,} x {length:,}", slice(None, None, -(-n // 4))
    for label, metric, code in ("L1", "cityblock", "L1"), ("Euclidean", "euclidean", "L2"):
        check(cdist(X, Y, metric)[sample], distance.cdist(X[sample], Y, metric))
        ours = wall_time(partial(cdist, X, Y, metric))
        theirs = _time(
            faiss, lambda c=code: faiss.pairwise_distances(X, Y, getattr(faiss, f"METRIC_{c}"))
        )
        note = "faiss takes no root, and its matrix product cancels" if code == "L2" else ""
        yield Row(f"{label}, {size}", ours, "faiss", theirs, note)
        if (n, m, length) == SHAPES[0]:
            theirs = wall_time(partial(distance.cdist, X, Y, metric), 3)
            yield Row(f"{label}, {size}", ours, "SciPy", theirs, "SciPy: float64, one thread")

    exact = np.sort(distance.cdist(X[sample], Y, "cityblock"))
    check(knn(X, Y, 10, "l1")[0][sample], exact[:, :10])
    theirs = _time(faiss, lambda: faiss.knn(X, Y, 10, faiss.METRIC_L1))
    yield Row(f"10-NN L1, {size}", wall_time(lambda: knn(X, Y, 10, "l1")), "faiss", theirs)


def _dtw(n: int, m: int, length: int, radius: int | None, aeon: Any) -> Row:
    X, Y = _series(n, m, length)
    ours = partial(cdist, X, Y, "dtw", radius=radius)
    # aeon takes the band as a fraction that it rounds down, and returns squares.
    window = None if radius is None else (radius + 0.5) / length

    def theirs() -> np.ndarray:
        return aeon.dtw_pairwise_distance(X, Y, window=window, n_jobs=thread_count())

    check(ours(), np.sqrt(theirs()) if aeon else ours(dtype=np.float64))
    band = "no band" if radius is None else f"radius {radius}"
    return Row(f"DTW, {n} x {m} x {length:,}, {band}", wall_time(ours), "aeon", _time(aeon, theirs))
