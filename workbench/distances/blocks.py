"""Cuts a job into blocks, so that memory stays bounded, progress shows and Ctrl-C acts."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from workbench.distances.metrics import Batch, Metric
from workbench.runtime.streams import ceil_div

# About a quarter of a second of L1 on one core and on one multiprocessor, in pairs of samples.
WORK_PER_THREAD = 4_000_000_000
WORK_PER_MULTIPROCESSOR = 25_000_000_000

_RELATIVE_COST = {"minkowski": 20, "dtw": 2}
_PAIR_OVERHEAD = 16  # storing or ranking a distance costs about as much as this many samples


class Budget(NamedTuple):
    """The most that one block may take."""

    work: int
    input_bytes: int  # for each side
    output_bytes: int | None  # None when the block's distances need no room of their own


def block_shape(
    x: Batch, y: Batch, metric: Metric, itemsize: int, budget: Budget
) -> tuple[int, int]:
    """Rows of X and of Y in a block: everything if it fits, else as square as the job allows."""
    (n, channels, x_length), (m, _, y_length) = x.values.shape, y.values.shape
    samples = channels * x_length
    if metric.kind == "dtw":
        band = 2 * metric.radius_for(x_length, y_length) + 1 + abs(x_length - y_length)
        samples *= (
            y_length if x.lengths is not None or y.lengths is not None else min(band, y_length)
        )
    cost = samples * _RELATIVE_COST.get(metric.kind, 1) * (itemsize // 4) + _PAIR_OVERHEAD
    pairs = budget.work // cost
    if budget.output_bytes is not None:
        pairs = min(pairs, budget.output_bytes // itemsize)
    most_series = budget.input_bytes // (channels * max(x_length, y_length) * itemsize)
    if n * m <= pairs and max(n, m) <= most_series:
        return n or 1, m or 1
    rows = max(1, min(n, most_series, max(math.isqrt(pairs), pairs // max(m, 1))))
    columns = max(1, min(m, most_series, pairs // rows))
    if x is y:
        rows = columns = min(rows, columns)
    return _even(n, rows), _even(m, columns)


def _even(count: int, most: int) -> int:
    """Equal blocks leave no sliver, and a multiple of 128 fills the kernels' tiles."""
    if most >= count:
        return max(count, 1)
    unit = 128 if most >= 128 else 1
    return ceil_div(ceil_div(count, ceil_div(count, most // unit * unit)), unit) * unit


def spans(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def walk(
    n: int,
    m: int,
    shape: tuple[int, int],
    wait: Callable[[], None],
    *,
    progress: bool,
    triangle: bool = False,
) -> Iterator[tuple[slice, slice]]:
    """Each block's rows and columns, row by row. A job of one block is never waited for."""
    if n <= shape[0] and m <= shape[1]:
        if n and m:
            yield slice(0, n), slice(0, m)
        return

    from tqdm import tqdm

    down, across = ceil_div(n, shape[0]), ceil_div(m, shape[1])
    total = down * (down + 1) // 2 if triangle else down * across
    with tqdm(total=total, unit="block", delay=2, leave=False, disable=not progress) as bar:
        for rows in spans(n, shape[0]):
            for columns in spans(m, shape[1], rows.start if triangle else 0):
                yield rows, columns
                wait()
                bar.update()
