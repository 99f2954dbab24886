"""Distances on the GPU: which kernels a block of the job takes."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.distances.cuda_plans import (
    SCRATCH_BYTES,
    SEGMENT,
    dtw_cells,
    keeps_lists,
    plan_pairwise,
    plan_wavefront,
)
from workbench.distances.metrics import Batch, Metric, Rescale
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.sizes import ceil_div, spans
from workbench.runtime.streams import c_type
from workbench.runtime.topk_cuda import WARP_LIST, Lists, smallest


@lru_cache(maxsize=256)
def bind_pairwise(
    gpu: Gpu, metric: Metric, dtype: np.dtype, n: int, m: int, length: int, aligned: bool
) -> Callable[..., None]:
    """The launch for one layout, as a function of (stream, x, y, out, mirror).

    Either target may be None. Series longer than SEGMENT leave a matrix of sums for each segment.
    """
    if _is_faster_flipped(n, m) and length <= SEGMENT:
        flipped = bind_pairwise(gpu, metric, dtype, m, n, length, aligned)
        return lambda stream, x, y, out, mirror: flipped(stream, y, x, mirror, out)
    plan = plan_pairwise(gpu, metric.kind, dtype, n, m, length, aligned, 0)
    launch, sizes = plan.kernel.bind(plan.grid, plan.threads, plan.shared), (metric.p, *plan.sizes)

    def run(stream: Stream, x: DeviceArray, y: DeviceArray, out: Any, mirror: Any) -> None:
        packed = plan.pack and plan.pack(stream, x, y)
        launch(stream, x, y, *sizes, *_targets(out, mirror), None, 0, 0, 0, packed)

    return run


def are_aligned(x: DeviceArray, y: DeviceArray) -> bool:
    return (x.pointer | y.pointer) % 16 == 0


def _is_faster_flipped(n: int, m: int) -> bool:
    return m < n and m <= 32  # the narrow tiles are narrow in X


class CudaBackend:
    """The functions of cpu.py, on a stream. Results go to device arrays or to the host."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.gpu = stream.gpu

    def rescale(self, batch: Batch, mode: Rescale) -> Batch:
        values = batch.values
        n, channels, length = values.shape
        if mode != "z":
            channels, length = 1, channels * length
        result = self.stream.empty(values.shape, values.dtype)
        kernel = self.gpu.kernel(
            "rescale.cu", "rescale", REAL=c_type(values.dtype), MODE=mode.upper()
        )
        arguments = (values, self._lengths(batch), channels, length, result)
        kernel(self.stream, (n * channels,), 32 if length <= 2048 else 1024, *arguments)
        return Batch(result, batch.lengths)

    def distances(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        if isinstance(out, np.ndarray):
            block = self.stream.empty(out.shape, out.dtype)
            if mirror is None or mirror is out:
                self.distances(x, y, metric, block, None if mirror is None else block)
            else:
                flipped = self.stream.empty(mirror.shape, out.dtype)
                self.distances(x, y, metric, block, flipped)
                self.stream.download(flipped, mirror)
            self.stream.download(block, out)
        elif metric.kind == "dtw":
            self._warp(x, y, metric, out, mirror)
        else:
            self._lock_step(x, y, metric, out, mirror)

    def nearest(
        self,
        x: Batch,
        y: Batch,
        metric: Metric,
        best: Any,
        indices: Any,
        first: int,
        skip: int | None,
    ) -> None:
        stream, k = self.stream, best.shape[1]
        if isinstance(best, np.ndarray):
            if first:
                lists = Lists(stream.upload(best), stream.upload(indices))
            else:
                lists = Lists.empty(stream, x.size, k, best.dtype)
            self.nearest(x, y, metric, *lists, first, skip)
            stream.download(lists.values, best)
            stream.download(lists.indices, indices)
            return
        length = x.values.stride(0)
        can_fuse = metric.kind != "dtw" and k <= WARP_LIST and length <= SEGMENT and x.size > 32
        if can_fuse and keeps_lists(x.size, y.size, length, k):
            self._nearest_fused(x, y, metric, Lists(best, indices), first, skip)
            return
        for rows, columns in _strips(x.size, y.size, best.dtype.itemsize):
            left, right = x.rows(rows), y.rows(columns)
            strip = stream.empty((left.size, right.size), best.dtype)
            self.distances(left, right, metric, strip, strip if left is right else None)
            start = first + columns.start
            own = None if skip is None else skip + rows.start
            lists = Lists(best[rows], indices[rows])
            smallest(stream, strip, lists, first=start, skip=own, merge=start > 0)

    def condense(
        self, block: DeviceArray, result: DeviceArray, n: int, top: int, left: int
    ) -> None:
        kernel = self.gpu.kernel("condense.cu", "condense", REAL=c_type(block.dtype))
        kernel(self.stream, (len(block),), 256, block, block.shape[1], result, n, top, left)

    def _nearest_fused(
        self, x: Batch, y: Batch, metric: Metric, lists: Lists, first: int, skip: int | None
    ) -> None:
        k, dtype, aligned = lists.values.shape[1], x.values.dtype, are_aligned(x.values, y.values)
        sizes = x.size, y.size, x.values.stride(0)
        plan = plan_pairwise(self.gpu, metric.kind, dtype, *sizes, aligned, k)
        direct = plan.groups == 1 and first == 0
        found = lists if direct else Lists.empty(self.stream, x.size, plan.groups * k, dtype)
        inputs = (x.values, y.values, metric.p, *plan.sizes)
        ranking = (found.indices, k, first, -x.size - 1 if skip is None else skip)
        launch = plan.kernel.bind(plan.grid, plan.threads, plan.shared)
        launch(self.stream, *inputs, *_targets(found.values, None), *ranking, None)
        if not direct:
            smallest(self.stream, found.values, lists, indices=found.indices, merge=first > 0)

    def _lock_step(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        """Every metric but DTW. Either of `out` and `mirror` may be None."""
        (_, channels, width), dtype = x.values.shape, x.values.dtype
        length = channels * width
        if length <= SEGMENT:
            self._launch(x, y, metric, out, mirror)
            return
        if _is_faster_flipped(x.size, y.size):
            x, y, out, mirror = y, x, mirror, out
        segments = ceil_div(length, SEGMENT)
        combine = self.gpu.kernel(
            "combine.cu", "combine", REAL=c_type(dtype), METRIC=metric.kind.upper()
        )
        for rows, columns in _strips(x.size, y.size, segments * dtype.itemsize):
            left, right = x.rows(rows), y.rows(columns)
            sums = self.stream.empty((segments * left.size, right.size), dtype)
            self._launch(left, right, metric, sums, sums if left is right else None)
            targets = _targets(
                None if out is None else out[rows, columns],
                None if mirror is None or mirror is out else mirror[columns, rows],
            )
            series = (left.values, right.values, left.size, right.size, length, metric.p)
            grid = (ceil_div(left.size * right.size, 128),)
            combine(self.stream, grid, 128, *series, sums, segments, *targets)

    def _launch(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        layout = x.values.dtype, x.size, y.size, x.values.stride(0), are_aligned(x.values, y.values)
        bind_pairwise(self.gpu, metric, *layout)(self.stream, x.values, y.values, out, mirror)

    def _warp(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        """DTW. Short pairs and long ones are separate launches, as their cells differ in type."""
        (_, channels, x_length), y_length = x.values.shape, y.values.shape[2]
        dtype = x.values.dtype
        shortest = sum(
            int(b.values.shape[2] if b.lengths is None else b.lengths.min()) for b in (x, y)
        )
        radius = metric.radius_for(x_length, y_length)
        share = metric.radius if isinstance(metric.radius, Fraction) else None
        band = (radius, 0) if share is None else (share.numerator, share.denominator)
        series = [(b.values, self._lengths(b), b.size, b.values.shape[2]) for b in (x, y)]
        pairs = x.size * y.size
        for cell, cell_bytes, above, up_to in dtw_cells(dtype, channels):
            if min(up_to, x_length + y_length) < max(above + 1, shortest):
                continue
            lanes, width = plan_wavefront(self.gpu, pairs, y_length, radius, channels * cell_bytes)
            kernel = self.gpu.kernel(
                "dtw.cu",
                "dtw",
                REAL=c_type(dtype),
                CELL=cell,
                CHANNELS=channels if channels * cell_bytes <= 128 else 0,
                BANDED=metric.radius is not None,
                LANES=lanes,
                WIDTH=width,
            )
            threads = max(lanes, 128)
            blocks = min(ceil_div(pairs * lanes, threads), 64 * self.gpu.multiprocessors)
            edges = None
            if lanes * width < y_length:
                edge_bytes = threads // lanes * x_length * cell_bytes
                blocks = max(1, min(blocks, SCRATCH_BYTES // edge_bytes))
                edges = self.stream.empty((blocks * edge_bytes,), np.uint8)
            arguments = (*series[0], *series[1], channels, *band, above, up_to, edges)
            kernel(self.stream, (blocks,), threads, *arguments, *_targets(out, mirror))

    def _lengths(self, batch: Batch) -> DeviceArray | None:
        return None if batch.lengths is None else self.stream.upload(batch.lengths)


def _targets(out: DeviceArray | None, mirror: DeviceArray | None) -> tuple[Any, ...]:
    """Pointer and row stride of each. The kernels compute one triangle when the two are one."""
    return out, out is not None and out.stride(0), mirror, mirror is not None and mirror.stride(0)


def _strips(n: int, m: int, pair_bytes: int) -> list[tuple[slice, slice]]:
    """Parts of an n x m job whose scratch memory stays under the cap."""
    pairs = max(1, SCRATCH_BYTES // pair_bytes)
    rows = min(n, max(math.isqrt(pairs) // 8, pairs // m, 1))
    return [(down, across) for down in spans(n, rows) for across in spans(m, pairs // rows)]
