"""One call's inputs, checked and bound to the device that will do the arithmetic."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from workbench.distances import blocks
from workbench.distances.cuda import CudaBackend
from workbench.distances.inputs import as_batch, check_comparable, working_dtype
from workbench.distances.metrics import Batch, Metric
from workbench.runtime import DeviceArray, Gpu, select_device
from workbench.runtime.cpu import thread_count
from workbench.runtime.interop import CallerOrder, device_view

# Its rows and columns in the matrix, and their series, ready for the backend.
Block = tuple[slice, slice, Batch, Batch]

_CPU_BLOCK_BYTES = 256 << 20
_UNDEFINED = {"unit": ("cosine", "all zeros"), "centered": ("correlation", "constant")}


@cache
def _cpu_backend() -> Any:
    return import_module("workbench.distances.cpu")  # Numba takes 0.4 s to import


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
        target = resident[0].gpu if resident and device in (None, "cuda") else select_device(device)
        for array in resident:
            if array.gpu is not target:
                raise ValueError(
                    f"an array is on {array.gpu.name}, but the call runs on {target.name}"
                )
        if stream is not None and not isinstance(target, Gpu):
            raise ValueError("a stream was given, but the call runs on the CPU")
        self._order = CallerOrder(target, resident, stream) if isinstance(target, Gpu) else None
        self._warned = False

    def __enter__(self) -> "Job":
        self.stream: Any = self._order and self._order.__enter__()
        self.backend = CudaBackend(self.stream) if self.stream else _cpu_backend()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._order:
            self._order.__exit__(*error)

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
        if _overlap(out, self.x.values) or _overlap(out, self.y.values):
            raise ValueError("out shares memory with the input")
        return np.asarray(out) if host else out

    def blocks(
        self, progress: bool, *, triangle: bool = False, in_place: bool = False, k: int = 1
    ) -> Iterable[Block]:
        """`in_place` means that the distances of a block need no room of their own on a GPU."""
        x, y = self.x, self.y
        if self.stream:
            gpu = self.stream.gpu
            room = gpu.memory_bytes // 16
            work = blocks.WORK_PER_MULTIPROCESSOR * gpu.multiprocessors
            budget = (work, room, None if in_place else min(room, 1 << 30))
        else:
            budget = (blocks.WORK_PER_THREAD * thread_count(), _CPU_BLOCK_BYTES, _CPU_BLOCK_BYTES)
        ragged = x.lengths is not None or y.lengths is not None
        shapes = (x.values.shape, y.values.shape, ragged, triangle, k)
        n, m = shapes[0][0], shapes[1][0]
        if not (n and m):
            return []
        shape = blocks.block_shape(*shapes, self.metric, self.dtype.itemsize, *budget)
        if shape != (n, m):
            return self._walk(blocks.walk(n, m, shape, progress=progress, triangle=triangle))
        left = self._prepare(x, 0, "X")
        return [(slice(0, n), slice(0, m), left, left if y is x else self._prepare(y, 0, "Y"))]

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
        values = batch.values
        if not self.stream:
            values = np.ascontiguousarray(values, self.dtype)
        elif type(values) is DeviceArray:
            values = self.stream.contiguous(values, self.dtype)
        else:
            values = self.stream.upload(values, self.stream.empty(values.shape, self.dtype))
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
        undefined = np.flatnonzero(np.isnan(np.asarray(batch.values[:, 0, 0])))
        if undefined.size:
            self._warned = True
            metric, flaw = _UNDEFINED[str(self.metric.rescale)]
            warnings.warn(
                f"{metric} distance is undefined for a series that is {flaw} or not finite, "
                f"such as row {first + undefined[0]} of {name}; its distances are NaN",
                RuntimeWarning,
                stacklevel=5,  # the caller of a job of one block
            )


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is DeviceArray and type(b) is DeviceArray:
        (a_start, a_end), (b_start, b_end) = a.byte_bounds(), b.byte_bounds()
        return a_start < b_end and b_start < a_end
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
