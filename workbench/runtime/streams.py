"""A CUDA stream with its memory pool: allocation, copies and ordering.

Everything here needs the GPU's context to be current (`with gpu:`).
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.cpu import run_parallel, thread_count
from workbench.runtime.errors import checked
from workbench.runtime.memory import Pool
from workbench.runtime.sizes import ceil_div

if TYPE_CHECKING:
    from workbench.runtime.gpu import Gpu

Sizes = tuple[int, ...]

_STAGE_BYTES = 4 << 20
_MOST_STAGES = 16
_FLOAT32 = np.dtype(np.float32)
_C_TYPES = {"float16": "Half", "float32": "float", "float64": "double"}


@cache
def c_type(dtype: np.dtype) -> str:
    """The kernels know the other types by their NumPy names."""
    return _C_TYPES.get(dtype.name, dtype.name)


@lru_cache(maxsize=256)
def _merge_axes(shape: Sizes, *strides: Sizes | None) -> tuple[Sizes, ...]:
    """The shape and each array's strides, on as few axes as those allow, but at least three."""
    axes = [(1, (0,) * len(strides))] * 3
    for axis, size in enumerate(shape):
        steps = tuple(each[axis] if each else math.prod(shape[axis + 1 :]) for each in strides)
        outer, outer_steps = axes[-1]
        if outer == 1 or outer_steps == tuple(size * step for step in steps):
            axes[-1] = outer * size, steps
        elif size != 1:
            axes.append((size, steps))
    sizes, merged = zip(*axes[min(len(axes) - 3, 2) :], strict=True)
    return sizes, *zip(*merged, strict=True)


class Stream:
    def __init__(self, gpu: "Gpu", native: Any) -> None:
        self.gpu = gpu
        self.native = native  # PyCUDA's stream; None is the default stream
        self.handle: int = 0 if native is None else native.handle
        self.ready_on = self.handle  # the stream on which a consumer finds our results ready
        self.pool = Pool(gpu)
        no_timing = gpu.bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = checked(gpu.bindings.cuEventCreate(no_timing))
        self._lock = threading.Lock()

    def drawing_on(self, pool: Any) -> "Stream":
        """The same stream, with its new arrays from another pool."""
        other = object.__new__(Stream)  # copy.copy takes as long as a launch
        other.__dict__ = self.__dict__ | {"pool": pool}
        return other

    def synchronize(self) -> None:
        checked(self.gpu.bindings.cuStreamSynchronize(self.handle))

    def link(self, earlier: int, later: int) -> None:
        """Makes what is queued next on one stream wait for what is queued so far on another."""
        with self._lock:
            checked(self.gpu.bindings.cuEventRecord(self._event, earlier))
            checked(self.gpu.bindings.cuStreamWaitEvent(later, self._event, 0))

    def wait_for(self, other: "Stream") -> None:
        if other is not self:
            self.link(earlier=other.handle, later=self.handle)

    @contextmanager
    def fork(self, wanted: bool) -> Iterator["Stream"]:
        """A second stream, which starts from here and which this one waits for at the end.

        Unless it is wanted, the work stays on this one.
        """
        side = self.gpu.stream(("beside", self.handle)) if wanted else self
        side.wait_for(self)
        try:
            yield side
        finally:
            self.wait_for(side)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = _FLOAT32) -> DeviceArray:
        dtype = np.dtype(dtype)
        block = self.pool.allocate(int(math.prod(shape)) * dtype.itemsize)
        return DeviceArray(self.gpu, block.pointer, shape, dtype, block, self.ready_on)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = _FLOAT32) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.clear(array)
        return array

    def clear(self, array: DeviceArray) -> None:
        self.gpu.driver.memset_d8_async(array.pointer, 0, array.nbytes, self.native)

    def upload(self, values: np.ndarray, into: DeviceArray | None = None) -> DeviceArray:
        """The driver has read `values` by the time this returns, unless they are page-locked."""
        if into is None:
            into = self.empty(values.shape, values.dtype)
        if self._is_large(into):
            self._transfer_in_stages(values, into, to_host=False)
        elif values.size:
            values = np.ascontiguousarray(values, into.dtype)
            self.gpu.driver.memcpy_htod_async(into.pointer, values, self.native)
        return into

    def copy(self, source: DeviceArray, into: DeviceArray) -> DeviceArray:
        """Between any types and strides."""
        if not source.size:
            return into
        if source.strides is into.strides is None and source.dtype == into.dtype:
            self.gpu.driver.memcpy_dtod_async(
                into.pointer, source.pointer, into.nbytes, self.native
            )
            return into
        shape, reads, writes = _merge_axes(source.shape, source.strides, into.strides)
        if len(shape) > 3:  # the kernel takes three axes
            sources, targets = source.view(shape, reads), into.view(shape, writes)
            for index in range(shape[0]):
                self.copy(sources[index], targets[index])
            return into
        convert = self.gpu.kernel(
            "convert.cu", "convert", SOURCE=c_type(source.dtype), TARGET=c_type(into.dtype)
        )
        grid = (ceil_div(count := source.size, 256),)
        convert(self, grid, 256, count, *shape[1:], source, *reads, into, *writes)
        return into

    def contiguous(self, array: DeviceArray, dtype: np.dtype) -> DeviceArray:
        if array.strides is None and array.dtype == dtype:
            return array
        return self.copy(array, self.empty(array.shape, dtype))

    def download(self, array: DeviceArray, into: np.ndarray | None = None) -> np.ndarray:
        """Waits for the values. `into` may have any strides, and may be a memmap."""
        array = self.contiguous(array, array.dtype)
        if into is None:
            into = np.empty(array.shape, array.dtype)
        if self._is_large(array):
            self._transfer_in_stages(into, array, to_host=True)
        elif array.size:
            landing = into if into.flags.c_contiguous else np.empty_like(into, order="C")
            self.gpu.driver.memcpy_dtoh_async(landing, array.pointer, self.native)
            self.synchronize()
            if landing is not into:
                into[...] = landing
        return into

    def _is_large(self, array: DeviceArray) -> bool:
        return array.nbytes >= 3 * _STAGE_BYTES and array.nbytes // len(array) <= _STAGE_BYTES

    def _transfer_in_stages(self, host: np.ndarray, array: DeviceArray, to_host: bool) -> None:
        """Shares a copy among the cores, each with a page-locked stage of its own.

        One core alone reaches a fifth of the bus's rate, and less into fresh memory.
        """
        gpu, stages = self.gpu, self.gpu.transfer_stages
        row_bytes = array.nbytes // len(array)
        rows = _STAGE_BYTES // row_bytes
        starts = range(0, len(array), rows)
        workers = min(thread_count(), _MOST_STAGES, len(starts))

        def carry(worker: int) -> None:
            with gpu:
                for start in starts[
                    len(starts) * worker // workers : len(starts) * (worker + 1) // workers
                ]:
                    part, pointer = host[start : start + rows], array.pointer + start * row_bytes
                    stage = np.ndarray(part.shape, array.dtype, stages[worker])
                    if to_host:
                        gpu.driver.memcpy_dtoh(stage, pointer)
                        part[...] = stage
                    else:
                        stage[...] = part
                        gpu.driver.memcpy_htod(pointer, stage)

        self.synchronize()
        with gpu.transfer_lock:
            while len(stages) < workers:
                stages.append(gpu.driver.pagelocked_empty(_STAGE_BYTES, np.uint8))
            run_parallel(carry, range(workers))
