"""Distances on the GPU: picks a tiling for each job and launches its kernels."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.distances.blocks import spans
from workbench.distances.metrics import LONGEST_FLOAT32_PATH, Batch, Metric, Rescale
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.gpu import Launcher
from workbench.runtime.streams import c_type, ceil_div
from workbench.runtime.topk_cuda import WARP_LIST, Lists, smallest

_RUN, _SEGMENT = 128, 4096  # the levels of a sum; see pairwise.cu
SCRATCH_BYTES = 1 << 29


class Tiling(NamedTuple):
    """A block of threads_y x threads_x threads, each holding rows x columns sums."""

    threads_y: int
    threads_x: int
    rows: int
    columns: int
    slab_bytes: int  # of each series, staged at a time
    stages: int
    resident: int  # blocks on a multiprocessor, which caps the registers
    packs_at_once: int = 1  # 16-byte packs of each series in one turn of the inner loop

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads_y * self.rows, self.threads_x * self.columns

    def shared_bytes(self, list_bytes: int) -> int:
        stage = sum(self.shape) * (self.slab_bytes + 16)
        return self.stages * stage + self.shape[0] * list_bytes


LARGE = Tiling(8, 16, 8, 8, 128, 2, 3)
LARGE_SHORT = LARGE._replace(slab_bytes=64)
LARGE_FLOAT64 = Tiling(8, 16, 8, 4, 64, 2, 3)
MEDIUM = Tiling(16, 16, 4, 4, 64, 3, 3)
ROWS_32 = Tiling(4, 32, 8, 4, 64, 3, 4)
ROWS_8 = Tiling(1, 128, 8, 1, 128, 3, 3)
ROW = Tiling(1, 128, 1, 1, 128, 3, 3)


def _choose_tiling(gpu: Gpu, n: int, m: int, length: int, itemsize: int, list_bytes: int) -> Tiling:
    """The largest tile that the job fills, that keeps the card busy, and that fits."""
    if n <= 32 and not list_bytes:
        return ROW if n == 1 else ROWS_8 if n <= 8 else ROWS_32
    large = [LARGE_FLOAT64] if itemsize == 8 else [LARGE] * (length > 16) + [LARGE_SHORT]
    for tiling in large:
        height, width = tiling.shape
        tiles = ceil_div(n, height) * ceil_div(m, width)
        rounds = ceil_div(tiles * ceil_div(length, _SEGMENT), gpu.multiprocessors)
        useful = (
            n * m * ceil_div(length, _SEGMENT) / (rounds * gpu.multiprocessors * height * width)
        )
        room = gpu.shared_bytes // (1 if tiling is large[-1] else tiling.resident)
        if useful > 0.75 and tiling.shared_bytes(list_bytes) <= room:
            return tiling
    return (
        MEDIUM if MEDIUM.shared_bytes(list_bytes) <= gpu.shared_bytes else MEDIUM._replace(stages=2)
    )


class _Plan(NamedTuple):
    kernel: Launcher
    grid: tuple[int, int]
    threads: int
    shared: int
    span: int  # tiles of Y that one block walks through
    hop: int  # from one of them to the next
    groups: int  # blocks that share a tile of X


@lru_cache(maxsize=256)
def _plan(
    gpu: Gpu, kind: str, dtype: np.dtype, n: int, m: int, length: int, aligned: bool, k: int
) -> _Plan:
    """How to launch `pairwise`: for a matrix, or with k > 0 for lists of neighbours."""
    list_bytes = (2 * k + 2) * dtype.itemsize if k else 0
    tiling = _choose_tiling(gpu, n, m, length, dtype.itemsize, list_bytes)
    down, across = ceil_div(n, tiling.shape[0]), ceil_div(m, tiling.shape[1])
    slots = gpu.multiprocessors * tiling.resident
    hop = 1
    if k:
        # Every further group starts with empty lists, which costs about 6 k / length tiles.
        def rounds(groups: int) -> float:
            return ceil_div(down * groups, slots) * (ceil_div(across, groups) + 1 + 40 * k / length)

        span = ceil_div(across, min(range(1, min(across, 2 * slots) + 1), key=rounds))
        # Hopping by the golden ratio keeps sorted input from displacing the lists at every tile.
        hop = next(
            h for h in range(int(0.618 * across), 2 * across + 1) if math.gcd(h, across) == 1
        )
    else:
        span = max(1, min(down * across // (32 * slots), 256 // length, across))
    kernel = gpu.kernel(
        "pairwise.cu",
        "pairwise",
        REAL=c_type(dtype),
        METRIC=kind.upper(),
        ALIGNED=aligned and length * dtype.itemsize % 16 == 0,
        LONG=length > _RUN and dtype.itemsize == 4 and kind != "chebyshev",
        OUTPUT="NEIGHBOURS" if k else "SUMS" if length > _SEGMENT else "DISTANCES",
        **{name.upper(): value for name, value in tiling._asdict().items()},
    )
    groups = ceil_div(across, span)
    grid = (down * groups, ceil_div(length, _SEGMENT))
    threads = tiling.threads_y * tiling.threads_x
    return _Plan(kernel, grid, threads, tiling.shared_bytes(list_bytes), span, hop % across, groups)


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
        elif y.size < x.size and y.size <= 32:  # the narrow tiles are narrow in X
            self._lock_step(y, x, metric, mirror, out)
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
        if metric.kind != "dtw" and k <= WARP_LIST and length <= _SEGMENT and x.size > 32:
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
        k = lists.values.shape[1]
        plan = self._plan(x, y, metric, k)
        direct = plan.groups == 1 and first == 0
        found = (
            lists if direct else Lists.empty(self.stream, x.size, plan.groups * k, x.values.dtype)
        )
        ranking = (found.indices, k, first, -x.size - 1 if skip is None else skip)
        self._launch(plan, x, y, metric, found.values, None, ranking)
        if not direct:
            smallest(self.stream, found.values, lists, indices=found.indices, merge=first > 0)

    def _lock_step(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        """Every metric but DTW. Either of `out` and `mirror` may be None."""
        length, dtype = x.values.stride(0), x.values.dtype
        if length <= _SEGMENT:
            self._launch(self._plan(x, y, metric), x, y, metric, out, mirror)
            return
        segments = ceil_div(length, _SEGMENT)
        combine = self.gpu.kernel(
            "combine.cu", "combine", REAL=c_type(dtype), METRIC=metric.kind.upper()
        )
        for rows, columns in _strips(x.size, y.size, segments * dtype.itemsize):
            left, right = x.rows(rows), y.rows(columns)
            sums = self.stream.empty((segments * left.size, right.size), dtype)
            plan = self._plan(left, right, metric)
            self._launch(plan, left, right, metric, sums, sums if left is right else None)
            targets = _targets(
                None if out is None else out[rows, columns],
                None if mirror is None or mirror is out else mirror[columns, rows],
            )
            series = (left.values, right.values, left.size, right.size, length, metric.p)
            grid = (ceil_div(left.size * right.size, 128),)
            combine(self.stream, grid, 128, *series, sums, segments, *targets)

    def _plan(self, x: Batch, y: Batch, metric: Metric, k: int = 0) -> _Plan:
        a, b = x.values, y.values
        aligned = (a.pointer | b.pointer) % 16 == 0
        return _plan(self.gpu, metric.kind, a.dtype, len(a), len(b), a.stride(0), aligned, k)

    def _launch(
        self,
        plan: _Plan,
        x: Batch,
        y: Batch,
        metric: Metric,
        out: DeviceArray | None,
        mirror: DeviceArray | None,
        ranking: tuple[Any, ...] = (None, 0, 0, 0),
    ) -> None:
        series = (x.values, y.values, x.size, y.size, x.values.stride(0), metric.p)
        walk = (plan.groups, plan.span, plan.hop)
        arguments = (*series, *walk, *_targets(out, mirror), *ranking)
        plan.kernel(self.stream, plan.grid, plan.threads, *arguments, shared=plan.shared)

    def _warp(self, x: Batch, y: Batch, metric: Metric, out: Any, mirror: Any) -> None:
        """DTW. Short pairs and long ones are separate launches, as their cells differ in type."""
        (_, channels, x_length), y_length = x.values.shape, y.values.shape[2]
        dtype = x.values.dtype
        shortest = sum(
            int(b.values.shape[2] if b.lengths is None else b.lengths.min()) for b in (x, y)
        )
        cells = []
        if dtype == np.float32 and shortest <= LONGEST_FLOAT32_PATH:
            cells.append(np.dtype(np.float32))
        if dtype == np.float64 or x_length + y_length > LONGEST_FLOAT32_PATH:
            cells.append(np.dtype(np.float64))
        radius = metric.radius_for(x_length, y_length)
        share = metric.radius if isinstance(metric.radius, Fraction) else None
        band = (radius, 0) if share is None else (share.numerator, share.denominator)
        series = [(b.values, self._lengths(b), b.size, b.values.shape[2]) for b in (x, y)]
        pairs = x.size * y.size
        for cell in cells:
            lanes, width = self._wavefront(pairs, y_length, radius, channels * cell.itemsize)
            kernel = self.gpu.kernel(
                "dtw.cu",
                "dtw",
                REAL=c_type(dtype),
                CELL=c_type(cell),
                CHANNELS=channels if channels <= 8 else 0,
                BANDED=metric.radius is not None,
                LANES=lanes,
                WIDTH=width,
            )
            blocks = min(ceil_div(pairs * lanes, 128), 64 * self.gpu.multiprocessors)
            edges = None
            if lanes * width < y_length:
                edge_bytes = 128 // lanes * x_length * cell.itemsize
                blocks = max(1, min(blocks, SCRATCH_BYTES // edge_bytes))
                edges = self.stream.empty((blocks * edge_bytes,), np.uint8)
            arguments = (*series[0], *series[1], channels, *band, LONGEST_FLOAT32_PATH, edges)
            kernel(self.stream, (blocks,), 128, *arguments, *_targets(out, mirror))

    def _wavefront(
        self, pairs: int, length: int, radius: int, column_bytes: int
    ) -> tuple[int, int]:
        """Lanes for each pair and columns for each lane: the choice with the fewest instructions."""
        card = self.gpu.multiprocessors * 256  # threads that it takes to keep the card busy

        def cost(choice: tuple[int, int]) -> float:
            lanes, width = choice
            strips = ceil_div(length, lanes * width)
            steps = min(length, 2 * radius + lanes * width) + lanes - 1
            return max(pairs * lanes, card) * strips * steps * (width + (7 if strips > 1 else 5))

        widths = [width for width in (4, 8, 16, 24, 32) if width * column_bytes <= 256] or [4]
        return min(((lanes, width) for lanes in (1, 2, 4, 8, 16, 32) for width in widths), key=cost)

    def _lengths(self, batch: Batch) -> DeviceArray | None:
        return None if batch.lengths is None else self.stream.upload(batch.lengths)


def _targets(out: DeviceArray | None, mirror: DeviceArray | None) -> tuple[Any, ...]:
    """Pointer and row stride of each. The kernels compute one triangle when the two are one."""
    return (
        out,
        0 if out is None else out.stride(0),
        mirror,
        0 if mirror is None else mirror.stride(0),
    )


def _strips(n: int, m: int, pair_bytes: int) -> list[tuple[slice, slice]]:
    """Parts of an n x m job whose scratch memory stays under the cap."""
    pairs = max(1, SCRATCH_BYTES // pair_bytes)
    rows = min(n, max(math.isqrt(pairs) // 8, pairs // m, 1))
    return [(down, across) for down in spans(n, rows) for across in spans(m, pairs // rows)]
