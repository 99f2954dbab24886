"""Dynamic time warping, vectorised across pairs when there are enough, and otherwise within one.

Both kernels do the same arithmetic in each cell, so they agree to the bit.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numba import from_dtype, types

from workbench.distances.metrics import LONGEST_FLOAT32_PATH, Batch, Metric
from workbench.runtime import cpu_vectors as simd
from workbench.runtime.cpu import run_parallel
from workbench.runtime.cpu_vectors import array, full, helper, kernel, load, minimum, store

_ACROSS_BYTES = 128  # each cell waits for its left neighbour; four AVX2 registers hide the wait
_BLOCK = 2048  # the side of the squares into which one long pair is cut; Ctrl-C acts between them


def fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray, threaded: bool) -> None:
    x_lengths, y_lengths = lengths(x), lengths(y)
    defined, longest = _defined(x, y), max(x.values.shape[2], y.values.shape[2])
    short = x_lengths[:, None] + y_lengths <= LONGEST_FLOAT32_PATH - x.values.shape[1]
    out.fill(np.nan)

    def alone(i: int, j: int, scale: np.floating) -> np.floating:
        first, second = x.values[i, :, : x_lengths[i]], y.values[j, :, : y_lengths[j]]
        radius = metric.radius_for(first.shape[1], second.shape[1])
        return np.sqrt(_one_pair(first, second, radius, scale, threaded)) / scale

    for pending, cell in ((defined & short, out.dtype), (defined & ~short, np.dtype(np.float64))):
        if not np.count_nonzero(pending):
            continue
        roots = np.ones(out.shape, cell)
        if y.size >= 8 or longest <= 64:  # else idle lanes cost more than a call a pair
            sides = _side(x, x_lengths, metric, cell), _side(y, y_lengths, metric, cell)
            run = _across(cell, x.values.shape[1] > 1)
            run(*sides, y_lengths.argsort(), pending, roots)
        else:
            for i, j in np.argwhere(pending):
                roots[i, j] = alone(i, j, cell.type(1))

        # A sum of squares that left the type's range is redone with its differences scaled.
        limits = np.finfo(cell)
        smallest = np.sqrt(limits.tiny / limits.eps)  # the least root that is safe
        finest = smallest / limits.eps  # only samples below this can differ by less
        boost = cell.type(2.0 ** int(0.7 * limits.maxexp))
        with np.errstate(over="ignore", under="ignore"):
            lost = roots == np.inf
            sizes = (np.abs(batch.values[batch.values != 0]) for batch in (x, y))
            if roots.min() < smallest and any((size < finest).any() for size in sizes):
                lost |= roots < smallest
            for i, j in zip(*lost.nonzero()):
                roots[i, j] = alone(i, j, boost if roots[i, j] < 1 else 1 / boost)
            np.copyto(out, roots, where=pending)


def lengths(batch: Batch) -> np.ndarray:
    if batch.lengths is None:
        return np.full(batch.size, batch.values.shape[2], np.int64)
    return batch.lengths.astype(np.int64)


def _side(batch: Batch, lengths: np.ndarray, metric: Metric, cell: np.dtype) -> tuple:
    """Values, lengths and radii. A pair's radius is the larger of its two series'."""
    distinct = lengths[:1] if batch.lengths is None else np.unique(lengths)
    radii = np.array([metric.radius_for(n, n) for n in distinct.tolist()])
    return np.asarray(batch.values, cell), lengths, radii[distinct.searchsorted(lengths)]


def _defined(x: Batch, y: Batch) -> np.ndarray:
    """False for pairs with a NaN or a shared infinity, which a minimum could step around."""
    if np.isfinite(x.values).all() and np.isfinite(y.values).all():
        return np.ones((x.size, y.size), bool)

    def extremes(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        values = batch.values
        real = np.arange(values.shape[2]) < lengths(batch)[:, None, None]
        return values.min((1, 2), where=real, initial=0), values.max((1, 2), where=real, initial=0)

    (x_low, x_high), (y_low, y_high) = extremes(x), extremes(y)
    return (np.minimum.outer(x_high, y_high) < np.inf) & (np.maximum.outer(x_low, y_low) > -np.inf)


@helper
def _band(x_length: int, y_length: int, radius: int) -> tuple[int, int]:
    """How far j may lag behind i, and how far it may lead."""
    return radius + max(x_length - y_length, 0), radius + max(y_length - x_length, 0)


@cache
def _across(dtype: np.dtype, multichannel: bool) -> Callable:
    real, lanes, integers = dtype.type, _ACROSS_BYTES // dtype.itemsize, array(np.int64, 1)
    side, out = types.Tuple([array(dtype, 3), integers, integers]), array(dtype, 2, writable=True)

    @kernel(side, side, integers, array(bool, 2), out, variant=f"{dtype}_{multichannel}")
    def dtw_across(
        xs: tuple, ys: tuple, shortest_first: np.ndarray, pending: np.ndarray, roots: np.ndarray
    ) -> None:
        """One series of x against a vector of y's, row by row, through the union of their bands."""
        (x, x_lengths, x_radii), (y, y_lengths, y_radii) = xs, ys
        channels, width = y.shape[1] if multichannel else 1, y.shape[2]
        packed = np.zeros((channels * width, lanes), real)
        row = np.empty((width + 1, lanes), real)  # cell j is at j + 1
        tolls = np.empty((x.shape[2] + width, lanes), real)  # by j - i: infinite off a lane's band
        zero, wall = full(real(0), lanes), full(real(np.inf), lanes)
        for first in range(0, len(y), lanes):
            group = shortest_first[first : first + lanes]
            y_length, x_length, lag, lead = y_lengths[group[-1]], 0, 0, 0
            for lane, b in enumerate(group):
                for c in range(channels):
                    for j in range(y_lengths[b]):
                        packed[c * width + j, lane] = y[b, c, j]
            for a in range(len(x)):
                if not pending[a][group].any():
                    continue
                if x_lengths[a] != x_length:
                    x_length, lag, lead = x_lengths[a], 0, 0
                    low, high = -x_length, y_length  # the j - i that are on every lane's band
                    tolls[: x_length + y_length] = np.inf
                    for lane, b in enumerate(group):
                        back, ahead = _band(x_length, y_lengths[b], max(x_radii[a], y_radii[b]))
                        lag, lead = max(lag, back), max(lead, ahead)
                        low, high = max(low, -back), min(high, ahead)
                        tolls[max(x_length - back, 0) : x_length + ahead + 1, lane] = 0

                for j in range(y_length + 1):
                    store(row, j, 0, wall if j else zero, 1)
                for i in range(x_length):
                    start, sample = max(i - lag, 0), x[a, 0, i]
                    corner, left = load(row, start, 0, wall), wall
                    store(row, start, 0, wall, 1)
                    for j in range(start, min(i + lead + 1, y_length)):
                        above = load(row, j + 1, 0, wall)
                        least, corner = minimum(minimum(corner, above), left), above
                        if not low <= j - i <= high:
                            least = least + load(tolls, x_length + j - i, 0, wall)
                        # Channels are summed apart, so that the path's sum rounds once in a cell.
                        cost = zero if multichannel else least
                        for c in range(channels):
                            sample = x[a, c, i] if multichannel else sample
                            difference = load(packed, c * width + j, 0, wall) - sample
                            cost = simd.multiply_add(difference, difference, cost)
                        left = cost + least if multichannel else cost
                        store(row, j + 1, 0, left, 1)
                for lane, b in enumerate(group):
                    if pending[a, b]:
                        roots[a, b] = np.sqrt(row[y_lengths[b], lane])

    return dtw_across


def _one_pair(
    x: np.ndarray, y: np.ndarray, radius: int, scale: np.floating, threaded: bool
) -> np.floating:
    """The last cell, in the type of `scale`. Blocks on one anti-diagonal are independent."""
    x_length, y_length = x.shape[1], y.shape[1]
    lag, lead = _band.py_func(x_length, y_length, radius)
    # The latest cell (i, j) of each diagonal, at place y_length - j + i, even and odd places apart.
    front = np.full((2, (x_length + y_length) // 2 + 1), np.inf, scale.dtype)
    front[y_length % 2, y_length // 2] = 0
    x, backwards = (np.ascontiguousarray(series, scale.dtype) for series in (x, y[:, ::-1]))
    side = math.ceil(_BLOCK / math.sqrt(1 + len(x) // 16))
    advance = partial(_within(scale.dtype), x, backwards, (lag, lead), scale, front)
    for wave in range(0, x_length + y_length, side):
        top = max(0, wave - y_length + 1, (wave - lead - side) // 2 + 1)
        bottom = min(wave, x_length - 1, (wave + lag + side - 1) // 2)
        blocks = [(i, wave - i, side) for i in range(top + -top % side, bottom + 1, side)]
        list((run_parallel if threaded else map)(advance, blocks))
    return front[x_length % 2, x_length // 2]


@cache
def _within(dtype: np.dtype) -> Callable:
    real, series, triple = dtype.type, array(dtype, 2), types.UniTuple(types.intp, 3)
    band, front = types.UniTuple(types.intp, 2), array(dtype, 2, writable=True)

    @kernel(series, series, band, from_dtype(dtype), front, triple, variant=dtype.name)
    def dtw_within(
        x: np.ndarray, y: np.ndarray, band: tuple, scale: float, front: np.ndarray, block: tuple
    ) -> None:
        """Moves the front through a block by anti-diagonals, along which y is stored backwards."""
        (lag, lead), (top, left, side), y_length = band, block, y.shape[1]
        bottom, right = min(top + side, x.shape[1]) - 1, min(left + side, y_length) - 1
        costs = np.zeros(side, real)
        for d in range(top + left, bottom + right + 1):
            i = max(top, d - right, (d - lead + 1) >> 1)
            count = min(bottom, d - left, (d + lag) >> 1) + 1 - i
            place = y_length - d + 2 * i
            cells, beside = front[place & 1, place >> 1 :], front[~place & 1, (place - 1) >> 1 :]
            for c in range(len(x)):
                xs, ys = x[c, i:], y[c, y_length - 1 - d + i :]
                for k in range(count):
                    difference = (xs[k] - ys[k]) * scale
                    if len(x) == 1:
                        least = min(beside[k], beside[k + 1], cells[k])
                        cells[k] = simd.multiply_add(difference, difference, least)
                    else:
                        costs[k] = simd.multiply_add(difference, difference, costs[k])
            for k in range(count if len(x) > 1 else 0):
                cells[k], costs[k] = costs[k] + min(beside[k], beside[k + 1], cells[k]), 0

    return dtw_within
