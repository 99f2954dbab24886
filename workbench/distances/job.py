"""One call's inputs, checked and bound to the device that will do the arithmetic."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from workbench.distances import blocks
from workbench.distances.blocks import Layout
from workbench.distances.cuda import CudaBackend, are_aligned, bind_pairwise
from workbench.distances.cuda_plans import SEGMENT
from workbench.distances.inputs import FLOATS, as_batch, check_comparable, working_dtype
from workbench.distances.metrics import Batch, Metric
from workbench.runtime import DeviceArray, Gpu
from workbench.runtime.cpu import thread_count
from workbench.runtime.interop import CallerOrder, device_view
from workbench.runtime.placement import bring, overlap, place

# Its rows and columns in the matrix, and their series, ready for the backend.
Block = tuple[slice, slice, Batch, Batch]

_CPU_BLOCK_BYTES = 256 << 20
_UNDEFINED = {"unit": ("cosine", "all zeros"), "centered": ("correlation", "constant")}
_cpu_backend = cache(lambda: import_module("workbench.distances.cpu"))  # Numba is slow to import


class Job:
    """Inside `with job:`, `job.backend` computes and results live where the inputs do."""

    def __init__(
        self,
        X: Any,
        Y: Any,
        metric: Metric,
        normalize: bool,
        dtype: DTypeLike | None,
        device: str | None,
        stream: object,
        out: Any = None,
    ) -> None:
        self.metric, self.normalize = metric, normalize
        self.x = as_batch(X, "X")
        self.y = self.x if Y is None or Y is X else as_batch(Y, "Y")
        check_comparable(self.x, self.y, metric)
        self.dtype = working_dtype(self.x, self.y, dtype)
        self.out = out if out is None or isinstance(out, np.ndarray) else device_view(out)
        if self.out is None and out is not None:
            raise TypeError(f"out must be a NumPy or device array, not {type(out).__name__}")
        resident: list[Any] = [
            a for a in (self.x.values, self.y.values, self.out) if type(a) is DeviceArray
        ]
        self.on_device = bool(resident) and not isinstance(out, np.ndarray)
        self._order = place(resident, device, stream)
        self._warned = False

    def __enter__(self) -> Self:
        self.stream: Any = self._order and self._order.__enter__()
        self.backend: Any = CudaBackend(self.stream) if self.stream else _cpu_backend()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._order:
            self._order.__exit__(*error)

    def matrix(self, progress: bool) -> Any:
        result = self.result((self.x.size, self.y.size))
        symmetric = self.x is self.y
        for rows, columns, x, y in self.blocks(progress, symmetric, in_place=self.on_device):
            block = result if (x.size, y.size) == result.shape else result[rows, columns]
            mirror = block if x is y else result[columns, rows] if symmetric else None
            self.backend.distances(x, y, self.metric, block, mirror)
        return result

    def condensed(self, progress: bool) -> Any:
        n = self.x.size
        result = self.result((n * (n - 1) // 2,))
        # Condensing on the GPU halves what comes back, so a result that has room is made there.
        staged = (
            self.stream
            and not self.on_device
            and result.nbytes < self.stream.gpu.memory_bytes // 16
        )
        target = self.stream.empty(result.shape, self.dtype) if staged else result
        on_gpu = type(target) is DeviceArray
        for rows, columns, x, y in self.blocks(progress, triangle=True):
            block = (self.stream if on_gpu else np).empty((x.size, y.size), self.dtype)
            self.backend.distances(x, y, self.metric, block, block if x is y else None)
            condense = self.backend.condense if on_gpu else _condense
            condense(block, target, n, rows.start, columns.start)
        return self.stream.download(target, result) if staged else result

    def neighbours(self, k: int, skip_own: bool, progress: bool) -> tuple[Any, Any]:
        shape = (self.x.size, k)
        best, indices = self.empty(shape, self.dtype), self.empty(shape, np.int64)
        for rows, columns, x, y in self.blocks(progress, in_place=True, k=k):
            skip = rows.start if skip_own else None
            self.backend.nearest(x, y, self.metric, best[rows], indices[rows], columns.start, skip)
        return best, indices

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return self.stream.empty(shape, dtype) if self.on_device else np.empty(shape, dtype)

    def result(self, shape: tuple[int, ...]) -> Any:
        """The caller's `out`, once it is known to be safe to fill, or a new array."""
        out: Any = self.out
        if out is None:
            return self.empty(shape, self.dtype)
        if out.shape != shape or out.dtype != self.dtype:
            raise ValueError(f"out must be {self.dtype} {shape}, not {out.dtype} {out.shape}")
        host = isinstance(out, np.ndarray)
        if host and not out.flags.writeable:
            raise ValueError("out is read-only")
        step = out.strides[-1] / out.itemsize if host else out.stride(len(shape) - 1)
        if out.size and shape[-1] > 1 and step != 1:
            raise ValueError("each row of out must be contiguous")
        if overlap(out, self.x.values) or overlap(out, self.y.values):
            raise ValueError("out shares memory with the input")
        return np.asarray(out) if host else out

    def blocks(
        self, progress: bool, triangle: bool = False, *, in_place: bool = False, k: int = 1
    ) -> Iterable[Block]:
        x, y = self.x, self.y
        n, m = x.size, y.size
        if not (n and m):
            return []
        shape = self.block_shape(triangle, in_place, k)
        if shape != (n, m):
            return self._walk(blocks.walk(n, m, shape, progress=progress, triangle=triangle))
        left = self._prepare(x, 0, "X")
        return [(slice(0, n), slice(0, m), left, left if y is x else self._prepare(y, 0, "Y"))]

    def block_shape(self, square: bool, in_place: bool, k: int) -> tuple[int, int]:
        """`in_place` means that the distances of a block need no room of their own on a GPU."""
        if self.stream:
            gpu = self.stream.gpu
            room = gpu.memory_bytes // 16
            work = blocks.WORK_PER_MULTIPROCESSOR * gpu.multiprocessors
            budget = (work, room, None if in_place else min(room, 1 << 30))
        else:
            budget = (blocks.WORK_PER_THREAD * thread_count(), _CPU_BLOCK_BYTES, _CPU_BLOCK_BYTES)
        return blocks.block_shape(*self.layout, square, k, *budget)

    @property
    def layout(self) -> Layout:
        x, y = self.x, self.y
        ragged = x.lengths is not None or y.lengths is not None
        return x.values.shape, y.values.shape, ragged, self.metric, self.dtype.itemsize

    def _walk(self, places: Iterable[tuple[slice, slice]]) -> Iterator[Block]:
        """Each side is prepared again only when it moves."""
        x_span = y_span = None
        for rows, columns in places:
            if rows != x_span:
                x_span, x = rows, self._prepare(self.x.rows(rows), rows.start, "X")
            if self.y is self.x and columns == rows:
                y_span, y = columns, x
            elif columns != y_span:
                name = "X" if self.y is self.x else "Y"
                y_span, y = columns, self._prepare(self.y.rows(columns), columns.start, name)
            yield rows, columns, x, y
            if self.stream:
                self.stream.synchronize()

    def _prepare(self, batch: Batch, first: int, name: str) -> Batch:
        """Converts and rescales the series of one block, which start at row `first` of `name`."""
        values = bring(self.stream, batch.values, self.dtype)
        if values is not batch.values:
            batch = Batch(values, batch.lengths)
        if self.normalize:
            batch = self.backend.rescale(batch, "z")
        if self.metric.rescale:
            batch = self.backend.rescale(batch, self.metric.rescale)
            self._warn_if_undefined(batch, first, name)
        return batch

    def _warn_if_undefined(self, batch: Batch, first: int, name: str) -> None:
        if self._warned:
            return
        starts = batch.values[:, 0, 0]
        undefined = np.flatnonzero(
            np.isnan(self.stream.download(starts) if self.stream else starts)
        )
        if undefined.size:
            self._warned = True
            self._warn(name, first + undefined[0])

    def _warn(self, name: str, row: int, warn: Callable[..., None] = warnings.warn) -> None:
        metric, flaw = _UNDEFINED[str(self.metric.rescale)]
        warn(
            f"{metric} distance is undefined for a series that is {flaw} or not finite, "
            f"such as row {row} of {name}; its distances are NaN",
            RuntimeWarning,
            stacklevel=7,  # the caller of a job of one block
        )


def _condense(block: np.ndarray, result: np.ndarray, n: int, top: int, left: int) -> None:
    """Copies the part of a block that lies above the diagonal to its condensed place."""
    for row, values in enumerate(block, top):
        first = max(left, row + 1)
        start = row * (2 * n - row - 3) // 2 + first - 1
        above = values[first - left :]
        result[start : start + len(above)] = above


def matrix_at_once(X: Any, Y: Any, metric: Metric, stream: object) -> DeviceArray | None:
    """`Job.matrix` for device arrays that take one launch as they are; otherwise None.

    Setting up a job takes longer than a small one runs, so each layout is checked only once.
    """
    if (x := device_view(X)) is None:
        return None
    y = x if Y is None or Y is X else device_view(Y)
    if y is None or x.strides or y.strides or x.gpu is not y.gpu or x.dtype != y.dtype:
        return None
    if not (launch := _one_launch(x.gpu, metric, x.dtype, x.shape, y.shape, are_aligned(x, y))):
        return None
    with CallerOrder(x.gpu, (x, y), stream) as queue:
        result = queue.empty((x.shape[0], y.shape[0]), x.dtype)
        launch(queue, x, y, result, result if y is x else None)
    return result


@lru_cache(maxsize=256)
def _one_launch(
    gpu: Gpu, metric: Metric, dtype: np.dtype, x_shape: tuple, y_shape: tuple, aligned: bool
) -> Callable[..., None] | None:
    """Makes a job's checks on arrays of these shapes that have no memory."""
    if metric.rescale or metric.kind == "dtw" or dtype not in FLOATS:
        return None
    x, y = (DeviceArray(gpu, 0, shape, dtype, None) for shape in (x_shape, y_shape))
    with Job(x, y, metric, False, None, None, None) as job:
        n, m, length = len(x), len(y), x.stride(0)
        is_one = n and m and length <= SEGMENT and job.block_shape(False, True, 1) == (n, m)
    return bind_pairwise(gpu, metric, dtype, n, m, length, aligned) if is_one else None
