"""Metrics that compare two series step by step: one register-tiled kernel.

Vectors run across pairs, never along time, so a pair's sum has one order whatever surrounds it:
runs of _RUN steps, then the runs of a chunk, then the chunks in float64.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit, types

from workbench.distances import cpu_vectors as simd
from workbench.distances.cpu_vectors import array, full, helper, kernel, load, store, transpose
from workbench.distances.metrics import Batch, Metric

_RUN = 128
_CHUNK = 1024
_ROWS = 4  # of x, against one vector of y's series: eight AVX2 registers of sums
_VECTOR_BYTES = 64
_PACKED_BYTES = 1 << 18  # of y, to stay in the level 2 cache while x passes over it
_MOST_COLUMNS = 1024


def fill(x: Batch, y: Batch, metric: Metric, out: np.ndarray) -> None:
    flat_x, flat_y = x.values.reshape(x.size, -1), y.values.reshape(y.size, -1)
    _compile(metric.kind, out.dtype)(flat_x, flat_y, metric.p, 1.0, out)


@njit(no_cpython_wrapper=True, _nrt=False, error_model="numpy")
def _scaled_norm(x: np.ndarray, y: np.ndarray, p: float) -> float:
    """The p-norm of x - y, for pairs whose plain sum of powers leaves the range of the type."""
    largest = 0.0
    for t in range(len(x)):
        largest = max(largest, abs(np.float64(x[t]) - y[t]))
    if largest == 0 or largest == np.inf:
        return largest
    total = 0.0
    for t in range(len(x)):
        ratio = abs(np.float64(x[t]) - y[t]) / largest
        total += ratio * ratio if p == 2 else ratio**p
    return largest * total ** (1 / p)


@cache
def _compile(kind: str, dtype: np.dtype) -> Callable:
    real, lanes = dtype.type, _VECTOR_BYTES // dtype.itemsize
    tiny, huge = np.finfo(dtype).tiny, np.finfo(dtype).max
    matrix, number = array(dtype, 2), types.float64

    @kernel(matrix, matrix, number, number, array(dtype, 2, "A", True), variant=kind + dtype.name)
    def lockstep(x: np.ndarray, y: np.ndarray, p: float, one: float, out: np.ndarray) -> None:
        def fold(total, difference):  # type: ignore[no-untyped-def]
            if kind == "cityblock":
                # A product with a 1 that the compiler cannot see employs the idle multipliers.
                return simd.multiply_add(abs(difference), one, total)
            if kind == "chebyshev":
                return simd.larger_magnitude(total, abs(difference))
            if kind == "minkowski":
                return total + _raise(abs(difference), p)
            return simd.multiply_add(difference, difference, total)

        def join(total, part):  # type: ignore[no-untyped-def]
            return simd.larger_magnitude(total, part) if kind == "chebyshev" else total + part

        (n, length), m = x.shape, len(y)
        depth = min(length, _CHUNK)
        panels = min(
            _PACKED_BYTES // _VECTOR_BYTES // depth, (min(m, _MOST_COLUMNS) - 1) // lanes + 1
        )
        width = panels * lanes
        packed = np.zeros((panels * depth, lanes), real)
        sums = np.empty((_ROWS, width), real)
        totals = np.empty((n if length > _CHUNK else 0, width), np.float64)
        zero, least = full(real(0), lanes), real(tiny * length)

        for left in range(0, m, width):
            columns = min(width, m - left)
            for start in range(0, length, _CHUNK):
                steps = min(_CHUNK, length - start)
                for j in range(0, columns, lanes):
                    panel = y[left + j : left + j + lanes, start : start + steps]
                    transpose(panel, packed[j // lanes * depth :])

                for top in range(0, n, _ROWS):
                    x0, x1 = x[top, start:], x[min(top + 1, n - 1), start:]
                    x2, x3 = x[min(top + 2, n - 1), start:], x[min(top + 3, n - 1), start:]
                    for j in range(0, columns, lanes):
                        base = j // lanes * depth
                        for run in range(0, steps, _RUN):
                            s0 = s1 = s2 = s3 = zero
                            for t in range(np.uint64(run), np.uint64(min(run + _RUN, steps))):
                                step = load(packed, base + np.intp(t), 0, lanes)
                                s0, s1 = fold(s0, step - x0[t]), fold(s1, step - x1[t])
                                s2, s3 = fold(s2, step - x2[t]), fold(s3, step - x3[t])
                            if run:
                                s0 = join(load(sums, 0, j, lanes), s0)
                                s1 = join(load(sums, 1, j, lanes), s1)
                                s2 = join(load(sums, 2, j, lanes), s2)
                                s3 = join(load(sums, 3, j, lanes), s3)
                            store(sums, 0, j, s0)
                            store(sums, 1, j, s1)
                            store(sums, 2, j, s2)
                            store(sums, 3, j, s3)

                    for i in range(top, min(top + _ROWS, n)):
                        row = i - top
                        if length > _CHUNK:
                            for j in range(columns):
                                total, part = totals[i, j] if start else 0.0, sums[row, j]
                                total = (
                                    np.maximum(total, part) if kind == "chebyshev" else total + part
                                )
                                totals[i, j] = sums[row, j] = total
                        if start + steps < length:
                            continue
                        for j in range(0, columns, lanes):
                            value = load(sums, row, j, lanes)
                            plain = j + lanes <= columns and kind != "minkowski"
                            if kind == "euclidean" or kind == "sqeuclidean":
                                plain = plain and not simd.any_outside(value, least, huge)
                            if kind == "euclidean":
                                value = simd.sqrt(value)
                            if kind == "chord":
                                value = simd.minimum(value * 0.5, 2)
                            if plain:
                                store(out, i, left + j, value)
                                continue
                            for c in range(j, min(j + lanes, columns)):
                                s = sums[row, c]
                                if kind == "chord":
                                    s = real(2) if s > 4 else s * real(0.5)
                                elif kind != "cityblock" and kind != "chebyshev":
                                    if s < least or s > huge:
                                        norm = _scaled_norm(x[i], y[left + c], p)
                                        s = real(norm * norm if kind == "sqeuclidean" else norm)
                                    elif kind == "euclidean":
                                        s = np.sqrt(s)
                                    elif kind == "minkowski":
                                        s = real(np.float64(s) ** (1 / p))
                                out[i, left + c] = s

    return lockstep


@helper
def _raise(base, p):  # type: ignore[no-untyped-def]
    if p > 16 or p != int(p):
        return simd.power(base, p)
    result = base
    for _ in range(1, int(p)):
        result = result * base
    return result
