"""Distances on the CPU: shares a block among the threads, a tile to a task."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from workbench.distances import cpu_dtw, cpu_lockstep
from workbench.distances.cpu_vectors import array, kernel, transposer
from workbench.distances.metrics import Batch, Metric, Rescale
from workbench.runtime import topk_cpu
from workbench.runtime.cpu import run_parallel, thread_count, timed

_TILE_PAIRS = 1 << 18  # a tile is still in cache when it is mirrored or searched
_LEAST_WORK = 1 << 22  # in samples compared; a smaller task is not worth a thread
_TASKS_PER_THREAD = 4


def distances(
    x: Batch, y: Batch, metric: Metric, out: np.ndarray, mirror: np.ndarray | None
) -> None:
    with timed(f"distances<{metric.kind}>"):
        _share(x, y, metric, np.asarray(out), None if mirror is None else np.asarray(mirror))


def nearest(
    x: Batch,
    y: Batch,
    metric: Metric,
    best: np.ndarray,
    indices: np.ndarray,
    first: int,
    skip: int | None,
) -> None:
    if first == 0:
        best.fill(np.nan)
        indices.fill(-1)
    own = -x.size if skip is None else skip  # no series has a negative index

    def search(rows: slice, fill: Callable, pairs: int) -> None:
        queries, lists = x.rows(rows), (best[rows], indices[rows])
        width = min(1 << max(pairs // queries.size, 32).bit_length() - 1, y.size)
        scratch = np.empty(queries.size * width, best.dtype)
        for columns in _spans(y.size, width):
            others = y.rows(columns)
            tile = scratch[: queries.size * others.size].reshape(queries.size, -1)
            fill(queries, others, metric, tile)
            topk_cpu.offer(tile, *lists, first + columns.start, own + rows.start)
        topk_cpu.sort(*lists)

    with timed(f"nearest<{metric.kind}>"):
        height = max(min(-(-x.size // (_TASKS_PER_THREAD * thread_count())), 256), 32)
        if x.size >= height * thread_count():
            run_parallel(lambda rows: search(rows, _fill, _TILE_PAIRS), _spans(x.size, height))
        else:  # too few lists to go round, so the threads share each tile
            search(slice(0, x.size), _share, _TILE_PAIRS * _TASKS_PER_THREAD * thread_count())


def _fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray) -> None:
    (cpu_dtw if metric.kind == "dtw" else cpu_lockstep).fill(x, y, metric, out)


def _share(
    x: Batch, y: Batch, metric: Metric, out: np.ndarray, mirror: np.ndarray | None = None
) -> None:
    triangle = x is y and mirror is not None

    def compute(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        _fill(x.rows(rows), y.rows(columns), metric, out[tile])
        if mirror is not None and not (triangle and rows == columns):
            transposer(out.dtype)(out[tile], mirror[columns, rows])

    height, width = _tile_shape(x, y, metric, triangle)
    tiles = [
        (rows, columns)
        for rows in _spans(x.size, height)
        for columns in _spans(y.size, width)
        if not triangle or rows.start <= columns.start
    ]
    run_parallel(compute, tiles)


def _tile_shape(x: Batch, y: Batch, metric: Metric, square: bool) -> tuple[int, int]:
    """Halves a tile until it fits the cache and there are enough to keep the threads busy."""
    n, m, work, narrowest = x.size, y.size, x.values[0].size, 16
    if metric.kind == "dtw":
        length = y.values.shape[2]
        work, narrowest = work * min(length, 2 * metric.radius_for(length, length) + 1), 1
    height, width = 1 << (n - 1).bit_length(), 1 << (m - 1).bit_length()
    while True:
        pairs = min(height, n) * min(width, m)
        # Tiles on the diagonal do twice the work they need, so a triangle has more of them.
        wanted = _TASKS_PER_THREAD * thread_count() * (8 if square and width > 32 else 1)
        if pairs <= _TILE_PAIRS and (pairs * work <= _LEAST_WORK or pairs * wanted <= n * m):
            return height, width
        if max(height, width) <= narrowest:
            return height, width
        if square:
            height = width = width // 2
        elif height > narrowest and width <= max(height, 32):
            height //= 2
        else:
            width //= 2


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


@timed("rescale")
def rescale(batch: Batch, mode: Rescale) -> Batch:
    values = batch.values if mode == "z" else batch.values.reshape(batch.size, 1, -1)
    lengths, out = cpu_dtw._lengths(Batch(values, batch.lengths)), np.empty_like(values)
    run, centre = _rescaler(values.dtype), mode != "unit"
    run_parallel(
        lambda rows: run(values[rows], lengths[rows], centre, mode == "z", out[rows]),
        topk_cpu.row_spans(batch.size, values[0].size),
    )
    return Batch(out.reshape(batch.values.shape), batch.lengths)


@cache
def _rescaler(dtype: np.dtype) -> Callable:
    flag, result = types.boolean, array(dtype, 3, writable=True)

    @kernel(array(dtype, 3), array(np.int64, 1), flag, flag, result, variant=dtype.name)
    def rescale_series(
        values: np.ndarray, lengths: np.ndarray, centre: bool, z: bool, out: np.ndarray
    ) -> None:
        for i in range(len(values)):
            length, defined = lengths[i], True
            for c in range(values.shape[1]):
                series, peak = values[i, c], 0.0
                for t in range(length):
                    peak = max(peak, abs(series[t]))
                # Scaling by a power of two is exact, and keeps the squares in range.
                scale = math.ldexp(1.0, -max(math.frexp(peak)[1], -1000))
                # Measured from its first sample, a constant series is exactly zero.
                origin, mean, squares = series[0] * scale if centre else 0.0, 0.0, 0.0
                for t in range(length if centre else 0):
                    mean += series[t] * scale - origin
                mean /= length
                for t in range(length):
                    squares += (series[t] * scale - origin - mean) ** 2
                defined &= squares < np.inf and (z or squares > 0)
                factor = math.sqrt((length if z else 1) / squares) if squares else 0.0
                for t in range(length):
                    out[i, c, t] = (series[t] * scale - origin - mean) * factor
                out[i, c, length:] = np.nan
            if not defined:
                out[i] = np.nan

    return rescale_series
