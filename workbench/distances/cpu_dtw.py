"""Dynamic time warping, vectorised across pairs where they are alike and within a pair elsewhere.

Both kernels do the same arithmetic in each cell, so they agree to the bit.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import from_dtype, types

from workbench.distances.cpu_vectors import (
    array,
    full,
    helper,
    kernel,
    load,
    minimum,
    store,
    transpose,
)
from workbench.distances.metrics import LONGEST_FLOAT32_PATH, Batch, Metric

_ACROSS_BYTES = 128  # each cell waits for its left neighbour; four AVX2 registers hide the wait
_WITHIN_LANES = 8
_FEWEST_ACROSS = 6


def fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray) -> None:
    x_lengths, y_lengths = _lengths(x), _lengths(y)
    short = np.add.outer(x_lengths, y_lengths) <= LONGEST_FLOAT32_PATH
    undefined = _undefined(x, y)
    out[undefined] = np.nan
    for wanted, cell in ((short, out.dtype), (~short, np.dtype(np.float64))):
        wanted = wanted & ~undefined
        if not wanted.any():
            continue
        if x.lengths is None and y.lengths is None and y.size >= _FEWEST_ACROSS:
            sums = np.empty(out.shape, cell)
            radius = metric.radius_for(x.values.shape[2], y.values.shape[2])
            _across(cell)(np.asarray(x.values, cell), np.asarray(y.values, cell), radius, sums)
        else:
            sums = _pairs(x, y, metric, wanted, cell.type(1))
        limits, roots = np.finfo(cell), np.sqrt(sums)
        boost = cell.type(2.0 ** int(0.7 * limits.maxexp))
        for lost, scale in ((sums < limits.tiny / limits.eps, boost), (sums == np.inf, 1 / boost)):
            if (lost := lost & wanted).any():
                with np.errstate(over="ignore", under="ignore"):
                    roots[lost] = np.sqrt(_pairs(x, y, metric, lost, scale)[lost]) / scale
        with np.errstate(over="ignore"):
            np.copyto(out, roots, where=wanted)


def _lengths(batch: Batch) -> np.ndarray:
    if batch.lengths is None:
        return np.full(batch.size, batch.values.shape[2], np.int64)
    return batch.lengths.astype(np.int64)


def _undefined(x: Batch, y: Batch) -> np.ndarray:
    """Pairs with a NaN or a shared infinity. The kernels' minimum could step around those."""

    def extremes(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        steps = np.arange(batch.values.shape[2])
        real = True if batch.lengths is None else steps < batch.lengths[:, None, None]
        values = batch.values
        return values.min((1, 2), where=real, initial=0), values.max((1, 2), where=real, initial=0)

    (x_low, x_high), (y_low, y_high) = extremes(x), extremes(y)
    shared = np.maximum(np.minimum.outer(x_high, y_high), -np.maximum.outer(x_low, y_low))
    return ~np.isfinite(shared)


def _pairs(
    x: Batch, y: Batch, metric: Metric, wanted: np.ndarray, scale: np.floating
) -> np.ndarray:
    """Final cells of the wanted pairs, with every difference scaled, in the type of `scale`."""

    def prepare(batch: Batch, direction: int) -> tuple[np.ndarray, ...]:
        n, channels, width = batch.values.shape
        padded = np.zeros((n, channels, width + _WITHIN_LANES), scale.dtype)
        padded[:, :, :width] = batch.values[:, :, ::direction]
        lengths = _lengths(batch)
        return padded, lengths, np.array([metric.radius_for(n, n) for n in lengths.tolist()])

    sums = np.zeros(wanted.shape, scale.dtype)
    _within(scale.dtype)(*prepare(x, 1), *prepare(y, -1), wanted, scale, sums)
    return sums


@helper
def _band(x_length: int, y_length: int, radius: int) -> tuple[int, int]:
    """How far j may lag behind i, and how far it may lead."""
    return radius + max(x_length - y_length, 0), radius + max(y_length - x_length, 0)


@cache
def _across(dtype: np.dtype) -> Callable:
    real, lanes, series = dtype.type, _ACROSS_BYTES // dtype.itemsize, array(dtype, 3)

    @kernel(series, series, types.intp, array(dtype, 2, writable=True), variant=dtype.name)
    def dtw_across(x: np.ndarray, y: np.ndarray, radius: int, sums: np.ndarray) -> None:
        """One series of x against a vector of y's, row by row."""
        (n, channels, x_length), (m, _, y_length) = x.shape, y.shape
        lag, lead = _band(x_length, y_length, radius)
        packed = np.zeros((channels * y_length, lanes), real)
        row = np.empty((y_length + 1, lanes), real)  # cell j is at j + 1
        wall = full(real(np.inf), lanes)
        for first in range(0, m, lanes):
            for c in range(channels):
                transpose(y[first : first + lanes, c], packed[c * y_length :])
            for a in range(n):
                for j in range(y_length + 1):
                    store(row, j, 0, wall)
                store(row, 0, 0, full(real(0), lanes))
                for i in range(x_length):
                    start, sample = max(i - lag, 0), x[a, 0, i]
                    corner, left = load(row, start, 0, lanes), wall
                    store(row, start, 0, wall)
                    for j in range(start, min(i + lead + 1, y_length)):
                        difference = load(packed, j, 0, lanes) - sample
                        cost = difference * difference
                        for c in range(1, channels):
                            difference = load(packed, c * y_length + j, 0, lanes) - x[a, c, i]
                            cost = cost + difference * difference
                        above = load(row, j + 1, 0, lanes)
                        left = cost + minimum(minimum(above, corner), left)
                        corner = above
                        store(row, j + 1, 0, left)
                for lane in range(min(lanes, m - first)):
                    sums[a, first + lane] = row[y_length, lane]

    return dtw_across


@cache
def _within(dtype: np.dtype) -> Callable:
    real, lanes = dtype.type, _WITHIN_LANES
    side = array(dtype, 3), array(np.int64, 1), array(np.int64, 1)

    @kernel(
        *side,
        *side,
        array(bool, 2),
        from_dtype(dtype),
        array(dtype, 2, writable=True),
        variant=dtype.name,
    )
    def dtw_within(x, x_lengths, x_radii, y_reversed, y_lengths, y_radii, wanted, scale, sums):  # type: ignore[no-untyped-def]
        """One pair at a time, along anti-diagonals, whose cells do not depend on each other."""
        cells = np.empty((3, x.shape[2] + 2), real)  # the last three diagonals; row i is at i + 1
        y_first = y_reversed.shape[2] - lanes - 1
        for a in range(len(x)):
            for b in range(len(y_reversed)):
                if not wanted[a, b]:
                    continue
                xs, ys, x_length, y_length = x[a], y_reversed[b], x_lengths[a], y_lengths[b]
                lag, lead = _band(x_length, y_length, max(x_radii[a], y_radii[b]))
                new, older, old = 0, 1, 2
                cells[older, 0], cells[old, 0], cells[old, 1] = 0, np.inf, np.inf
                for d in range(x_length + y_length - 1):
                    low = max(0, d - y_length + 1, (d - lead + 1) >> 1)
                    high = min(d, x_length - 1, (d + lag) >> 1)
                    for i in range(low, high + 1, lanes):
                        cost = full(real(0), lanes)
                        for c in range(len(xs)):
                            difference = (
                                load(xs, c, i, lanes) - load(ys, c, y_first - d + i, lanes)
                            ) * scale
                            cost = cost + difference * difference
                        sides = minimum(load(cells, old, i, lanes), load(cells, old, i + 1, lanes))
                        store(
                            cells, new, i + 1, cost + minimum(sides, load(cells, older, i, lanes))
                        )
                    cells[new, low] = cells[new, high + 2] = np.inf
                    new, older, old = older, old, new
                sums[a, b] = cells[old, x_length]

    return dtw_within
