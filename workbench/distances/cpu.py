"""Distances on the CPU: shares a block among the threads, a tile to a task."""

from functools import partial

import numpy as np

from workbench.distances import cpu_dtw, cpu_lockstep
from workbench.distances.blocks import WORK_PER_THREAD
from workbench.distances.cpu_rescale import rescale
from workbench.distances.metrics import Batch, Metric
from workbench.runtime import topk_cpu
from workbench.runtime.cpu import run_parallel, thread_count, timed
from workbench.runtime.cpu_vectors import transposer
from workbench.runtime.sizes import ceil_div, spans

__all__ = ["distances", "nearest", "rescale"]

_TILE_PAIRS = 1 << 20  # a tile is still in the last cache when it is mirrored or searched
_LEAST_WORK = 1 << 22  # in samples compared; a smaller task is not worth a thread
_TASKS_PER_THREAD = 3
_FEW = 16  # series, too few to fill a vector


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
    tasks = _TASKS_PER_THREAD * thread_count()

    def search(rows: slice, threaded: bool) -> None:
        queries, lists, list_indices = x.rows(rows), best[rows], indices[rows]
        pairs = _TILE_PAIRS * (tasks if threaded else 1)
        width = min(1 << (max(pairs // queries.size, 32).bit_length() - 1), y.size)
        scratch = np.empty(queries.size * width, best.dtype)
        for columns in spans(y.size, width):
            others = y.rows(columns)
            tile = scratch[: queries.size * others.size].reshape(queries.size, -1)
            (_share if threaded else _fill)(queries, others, metric, tile)
            place, last = (first + columns.start, own + rows.start), columns.stop == y.size
            topk_cpu.select(tile, lists, list_indices, *place, finish=last, threaded=threaded)

    with timed(f"nearest<{metric.kind}>"):
        height = max(min(ceil_div(x.size, tasks), 256), 32)
        if x.size >= height * thread_count():
            run_parallel(partial(search, threaded=False), spans(x.size, height))
        else:  # too few lists to go round, so the threads share each tile
            search(slice(0, x.size), threaded=True)


def _fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray, threaded: bool = False) -> None:
    if y.size < min(x.size, _FEW):  # vectors run across y, and every metric is symmetric
        turned = np.empty(out.shape[::-1], out.dtype)
        _fill(y, x, metric, turned, threaded)
        out[:] = turned.T
    elif metric.kind == "dtw":
        cpu_dtw.fill(x, y, metric, out, threaded)
    else:
        cpu_lockstep.fill(x, y, metric, out)


def _share(
    x: Batch, y: Batch, metric: Metric, out: np.ndarray, mirror: np.ndarray | None = None
) -> None:
    triangle = x is y and mirror is not None

    def compute(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        _fill(x.rows(rows), y.rows(columns), metric, out[tile], threaded=in_turn)
        if mirror is not None and not (triangle and rows == columns):
            transposer(out.dtype)(out[tile], mirror[columns, rows])

    (_, channels, x_length), y_length = x.values.shape, y.values.shape[2]
    band = 2 * metric.radius_for(x_length, y_length) + 1 + abs(x_length - y_length)
    work = channels * x_length * (2 * min(band, y_length) if metric.kind == "dtw" else 1)
    height, width = _tile_shape(x.size, y.size, work, metric, triangle)
    tiles = [  # column by column, so that threads do not fault in the same pages of a new result
        (rows, columns)
        for columns in spans(y.size, width)
        for rows in spans(x.size, height)
        if not triangle or rows.start <= columns.start
    ]
    # Threads share each very long pair, because Ctrl-C cannot stop a task that has begun.
    in_turn = len(tiles) == 1 or work > WORK_PER_THREAD
    list((map if in_turn else run_parallel)(compute, tiles))


def _tile_shape(n: int, m: int, work: int, metric: Metric, square: bool) -> tuple[int, int]:
    """Halves a tile until it fits the cache and there are enough to keep the threads busy."""
    finest, good_width = (1, 32) if metric.kind == "dtw" else (16, 64)
    most_pairs = min(_TILE_PAIRS, WORK_PER_THREAD // work)
    height, width = 1 << (n - 1).bit_length(), 1 << (m - 1).bit_length()
    while max(height, width) > finest:
        pairs = min(height, n) * min(width, m)
        if square:  # tiles on the diagonal do twice the work they need, so keep their share small
            tasks = thread_count() * (8 * _TASKS_PER_THREAD if width > good_width else 2)
        else:
            tasks = thread_count() * (_TASKS_PER_THREAD if pairs > good_width else 1)
        if pairs <= most_pairs and (pairs * work <= _LEAST_WORK or pairs * tasks <= n * m):
            break
        if square:
            height = width = width // 2
        elif height > finest and width <= max(min(height, (1 << 18) // work), good_width):
            height //= 2
        else:  # each tile repacks its part of y, so long series want tall tiles
            width //= 2
    return height, width
