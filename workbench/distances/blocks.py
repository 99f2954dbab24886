"""Cuts a job into blocks, so that memory stays bounded, progress shows and Ctrl-C acts."""

import math
from collections.abc import Iterator
from functools import lru_cache

from workbench.distances.metrics import Metric
from workbench.runtime.progress import progress_bar
from workbench.runtime.sizes import ceil_div, spans

# The shapes of X and Y, whether either is ragged, the metric, and the bytes of a sample.
Layout = tuple[tuple[int, int, int], tuple[int, int, int], bool, Metric, int]

# About a quarter of a second of L1 on one core and on one multiprocessor, in pairs of samples.
WORK_PER_THREAD = 4_000_000_000
WORK_PER_MULTIPROCESSOR = 25_000_000_000

_RELATIVE_COST = {"minkowski": 20, "dtw": 2}
_PAIR_OVERHEAD = 16  # storing or ranking a distance costs about as much as this many samples


@lru_cache(maxsize=256)
def block_shape(
    x_shape: tuple[int, int, int],
    y_shape: tuple[int, int, int],
    ragged: bool,
    metric: Metric,
    itemsize: int,
    square: bool,
    least_columns: int,
    work: int,
    input_bytes: int,
    output_bytes: int | None,
    most_blocks: float = math.inf,
) -> tuple[int, int]:
    """Rows of X and of Y in a block: everything if it fits, else as square as the job allows.

    A block gets at most `work`, `input_bytes` for each side, and `output_bytes` for its distances.
    It gets more work where that would make more than `most_blocks`.
    """
    (n, channels, x_length), (m, _, y_length) = x_shape, y_shape
    samples = channels * x_length
    if metric.kind == "dtw":
        band = 2 * metric.radius_for(x_length, y_length) + 1 + abs(x_length - y_length)
        samples *= y_length if ragged else min(band, y_length)
    pairs = work // (samples * _RELATIVE_COST.get(metric.kind, 1) * itemsize // 4 + _PAIR_OVERHEAD)
    pairs = max(pairs, int(n * m / most_blocks))
    if output_bytes is not None:
        pairs = min(pairs, output_bytes // itemsize)
    most_series = input_bytes // (channels * max(x_length, y_length) * itemsize)
    rows = max(1, min(n, most_series, max(math.isqrt(pairs), pairs // m)))
    columns = max(1, min(m, most_series, pairs // rows))
    if columns < least_columns:  # a search goes through its lists once for each block
        rows, columns = max(1, min(rows, pairs // least_columns)), least_columns
    if square:
        rows = columns = min(rows, columns)
    return _even(n, rows), _even(m, columns)


def _even(count: int, most: int) -> int:
    """Equal blocks leave no sliver, and a multiple of 128 fills the kernels' tiles."""
    if most >= count:
        return count
    unit = 128 if most >= 128 else 1
    return ceil_div(ceil_div(count, ceil_div(count, most // unit * unit)), unit) * unit


def walk(
    n: int, m: int, shape: tuple[int, int], *, progress: bool, triangle: bool
) -> Iterator[tuple[slice, slice]]:
    """Each block's rows and columns, row by row."""
    down, across = ceil_div(n, shape[0]), ceil_div(m, shape[1])
    total = down * (down + 1) // 2 if triangle else down * across
    with progress_bar(total, "block", progress) as bar:
        for rows in spans(n, shape[0]):
            for columns in spans(m, shape[1], rows.start if triangle else 0):
                yield rows, columns
                bar.update()
