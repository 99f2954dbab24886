"""Z-normalising, and the scaling to unit length behind cosine and correlation."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from workbench.distances.cpu_dtw import lengths
from workbench.distances.metrics import Batch, Rescale
from workbench.runtime.cpu import run_parallel, timed
from workbench.runtime.cpu_vectors import array, full, helper, kernel, load, store
from workbench.runtime.topk_cpu import row_spans

_LANES = 8


@timed("rescale")
def rescale(batch: Batch, mode: Rescale) -> Batch:
    values = batch.values if mode == "z" else batch.values.reshape(batch.size, 1, -1)
    counts, out = lengths(Batch(values, batch.lengths)), np.empty_like(values)
    run = _compile(values.dtype)
    run_parallel(
        lambda rows: run(values[rows], counts[rows], mode != "unit", mode == "z", out[rows]),
        row_spans(batch.size, values[0].size),
    )
    return Batch(out.reshape(batch.values.shape), batch.lengths)


@helper
def _sum(work: np.ndarray, length: int, squared: bool) -> float:
    """Of work[0, :length]. The places after those are scratch."""
    total = full(0.0, _LANES)
    store(work, 0, length, total, 1)
    for t in range(0, length, _LANES):
        terms = load(work, 0, t, total)
        total = total + (terms * terms if squared else terms)
    store(work, 0, length, total, 1)
    return work[0, length : length + _LANES].sum()


@cache
def _compile(dtype: np.dtype) -> Callable:
    flag, result, wide = types.boolean, array(dtype, 3, writable=True), dtype.itemsize == 8

    @kernel(array(dtype, 3), array(np.int64, 1), flag, flag, result, variant=dtype.name)
    def rescale_series(
        values: np.ndarray, counts: np.ndarray, centre: bool, z: bool, out: np.ndarray
    ) -> None:
        work = np.empty((1, values.shape[2] + _LANES), np.float64)
        for i, length in enumerate(counts):
            defined = True
            for c in range(values.shape[1]):
                peak = 0.0
                for t in range(length if wide else 0):
                    peak = max(peak, abs(values[i, c, t]))
                # A power of two scales exactly, and keeps the squares of float64 in range.
                scale = math.ldexp(1.0, -max(math.frexp(peak)[1], -1000)) if wide else 1.0
                # Measured from its first sample, a constant series is exactly zero.
                origin = values[i, c, 0] * scale if centre else 0.0
                for t in range(length):
                    work[0, t] = values[i, c, t] * scale - origin
                mean = _sum(work, length, False) / length if centre else 0.0
                for t in range(length):
                    work[0, t] -= mean
                squares = _sum(work, length, True)
                defined &= squares < np.inf and (z or squares > 0)
                factor = math.sqrt((length if z else 1) / squares) if squares else 0.0
                for t in range(length):
                    out[i, c, t] = work[0, t] * factor
                out[i, c, length:] = 0
            if not defined:
                out[i] = np.nan

    return rescale_series
