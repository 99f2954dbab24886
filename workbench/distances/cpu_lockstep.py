"""Metrics that compare two series step by step: one register-tiled kernel.

Vectors run across pairs, never along time, so a pair's sum has one order whatever surrounds it:
runs of _RUN steps, then the runs of a chunk, then the chunks in float64.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from workbench.distances.metrics import Batch, Metric
from workbench.runtime import cpu_vectors as simd
from workbench.runtime.cpu_vectors import array, concatenate, full, helper, kernel, load, store

# Those after "chord" are sums of powers, which can overflow or underflow.
_KINDS = ["cityblock", "chebyshev", "chord", "sqeuclidean", "euclidean", "minkowski"]
_CITYBLOCK, _CHEBYSHEV, _CHORD, _SQEUCLIDEAN, _EUCLIDEAN, _MINKOWSKI = range(len(_KINDS))

_RUN = 128
_CHUNK = 1024
_ROWS = 4  # of x, against a panel of y: eight AVX2 registers of sums
_PANEL_BYTES = 64  # one step of the series in a panel
_PACKED_BYTES = 1 << 18  # of y, to stay in the level 2 cache while x passes over it


def fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray) -> None:
    flat_x, flat_y = x.values.reshape(x.size, -1), y.values.reshape(y.size, -1)
    p = float(out.dtype.type(min(metric.p, 1e30)))  # the root must undo the very same power
    _compile(_KINDS.index(metric.kind), out.dtype)(flat_x, flat_y, p, 1.0, out)


@cache
def _compile(kind: int, dtype: np.dtype) -> Callable:
    real, lanes = dtype.type, _PANEL_BYTES // dtype.itemsize
    cells, tiny, huge = _ROWS * lanes, np.finfo(dtype).tiny, np.finfo(dtype).max
    matrix, number, result = array(dtype, 2), types.float64, array(dtype, 2, "A", writable=True)

    @kernel(matrix, matrix, number, number, result, variant=f"{_KINDS[kind]}_{dtype}")
    def lockstep(x: np.ndarray, y: np.ndarray, p: float, one: float, out: np.ndarray) -> None:
        (n, length), m = x.shape, len(y)
        depth = min(length, _CHUNK)
        panels = min(_PACKED_BYTES // (_PANEL_BYTES * depth), n, -(-m // lanes))
        packed = np.zeros((panels * depth, lanes), real)
        carried = np.empty((-(-n // _ROWS) * panels if length > depth else 0, cells), np.float64)
        spilled = np.empty((_ROWS, lanes), real)
        zero, least = full(real(0), lanes), real(tiny * length)

        for left in range(0, m, panels * lanes):
            columns = range(left, min(left + panels * lanes, m), lanes)
            for start in range(0, length, depth):
                stop = min(start + depth, length)
                for panel, j in enumerate(columns):
                    simd.transpose(y[j : j + lanes, start:stop], packed[panel * depth :])
                for i in range(0, n, _ROWS):
                    i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
                    rows = x[i, start:], x[i1, start:], x[i2, start:], x[i3, start:]
                    for panel, j in enumerate(columns):
                        steps = packed[panel * depth : panel * depth + stop - start]
                        # What to prefetch: a lone pass over y is bound by memory.
                        ahead = y[j + panels * lanes :] if n <= _ROWS else steps[8:]
                        total = _sum(kind, rows, steps, ahead, zero, p, one)

                        if length > depth:
                            place = i // _ROWS * panels + panel
                            wide = simd.convert(total, np.float64)
                            if start:
                                wide = _join(kind, load(carried, place, 0, wide), wide)
                            store(carried, place, 0, wide, 1)
                            if stop < length:
                                continue
                            total = simd.convert(wide, real)

                        if kind == _CHORD:
                            total = simd.minimum(total * 0.5, 2)
                        plain = i + _ROWS <= n and j + lanes <= m and kind != _MINKOWSKI
                        if plain and not (kind > _CHORD and simd.any_outside(total, least, huge)):
                            total = simd.sqrt(total) if kind == _EUCLIDEAN else total
                            store(out, i, j, total, _ROWS)
                            continue
                        # At an edge, or out of range: finish pair by pair.
                        store(spilled, 0, 0, total, _ROWS)
                        for a in range(i, min(i + _ROWS, n)):
                            for b in range(j, min(j + lanes, m)):
                                value = spilled[a - i, b - j]
                                if kind > _CHORD:
                                    out[a, b] = _root(kind, value, least, x[a], y[b], p)
                                else:
                                    out[a, b] = value

    return lockstep


@helper
def _sum(
    kind: int, x: tuple, panel: np.ndarray, ahead: np.ndarray, zero: Any, p: float, one: float
) -> Any:
    """The sums of four rows of x against a panel, row after row in one vector."""
    total = concatenate(concatenate(zero, zero), concatenate(zero, zero))
    for run in range(0, len(panel), _RUN):
        s0 = s1 = s2 = s3 = zero
        for u in range(min(_RUN, len(panel) - run)):
            t = np.uint64(run + u)
            step = load(panel, t, 0, zero)
            simd.prefetch(ahead, 0, np.intp(t) * (_PANEL_BYTES // panel.itemsize))
            s0 = _fold(kind, s0, step - x[0][t], p, one)
            s1 = _fold(kind, s1, step - x[1][t], p, one)
            s2 = _fold(kind, s2, step - x[2][t], p, one)
            s3 = _fold(kind, s3, step - x[3][t], p, one)
        total = _join(kind, total, concatenate(concatenate(s0, s1), concatenate(s2, s3)))
    return total


@helper
def _fold(kind: int, total: Any, difference: Any, p: float, one: float) -> Any:
    if kind == _CITYBLOCK:
        # A product with a 1 that the compiler cannot see puts the idle multipliers to work.
        return simd.multiply_add(abs(difference), one, total)
    if kind == _CHEBYSHEV:
        return simd.larger_magnitude(total, abs(difference))
    if kind == _MINKOWSKI:
        return total + _power(abs(difference), p)
    return simd.multiply_add(difference, difference, total)


@helper
def _power(term: Any, p: float) -> Any:
    if p > 2**20 or p != int(p):
        return simd.power(term, p)
    square, rest = term, int(p) - 1
    while rest:
        term = term * square if rest & 1 else term
        square, rest = square * square, rest >> 1
    return term


@helper
def _join(kind: int, total: Any, part: Any) -> Any:
    return simd.larger_magnitude(total, part) if kind == _CHEBYSHEV else total + part


@helper
def _root(kind: int, total: Any, least: float, x: np.ndarray, y: np.ndarray, p: float) -> float:
    """The distance from a sum of powers, which is redone, scaled, if it left its type's range."""
    if not (total < least or total == np.inf):
        if kind == _MINKOWSKI:
            return np.float64(total) ** (1 / p)
        return np.sqrt(total) if kind == _EUCLIDEAN else total
    equal, largest, scaled = True, 0.0, 0.0
    for t in range(len(x)):
        equal &= x[t] == y[t]
    for t in range(0 if equal else len(x)):
        largest = max(largest, abs(np.float64(x[t]) - y[t]))
    if largest == 0 or largest == np.inf:
        return largest
    for t in range(len(x)):
        scaled += _power(abs(np.float64(x[t]) - y[t]) / largest, p)
    return largest * scaled * largest if kind == _SQEUCLIDEAN else largest * scaled ** (1 / p)
