"""A CUDA stream with its memory pool: allocation, copies and ordering.

Everything here needs the GPU's context to be current (`with gpu:`).
"""

import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.cpu import run_parallel, thread_count
from workbench.runtime.errors import checked

if TYPE_CHECKING:
    from workbench.runtime.gpu import Gpu

_STAGE_BYTES = 32 << 20
_LARGE_BYTES = 4 << 20
_C_TYPES = {
    **{"float16": "Half", "float32": "float", "float64": "double", "bool": "bool"},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def c_type(dtype: np.dtype) -> str:
    return _C_TYPES[dtype.name]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Stream:
    """Freed memory returns to this stream's pool, so that stream order makes its reuse safe."""

    def __init__(self, gpu: "Gpu", native: Any) -> None:
        self.gpu = gpu
        self.native = native  # PyCUDA's stream; None is the default stream
        self.handle: int = 0 if native is None else native.handle
        self.ready_on = self.handle  # the stream on which a consumer finds our results ready
        self._pool = gpu.driver.DeviceMemoryPool()
        no_timing = gpu.bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = checked(gpu.bindings.cuEventCreate(no_timing))
        self._lock = threading.Lock()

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

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> DeviceArray:
        dtype = np.dtype(dtype)
        block = self._allocate(math.prod(shape) * dtype.itemsize or 1)
        return DeviceArray(self.gpu, int(block), shape, dtype, block, self.ready_on)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.clear(array)
        return array

    def clear(self, array: DeviceArray) -> None:
        self.gpu.driver.memset_d8_async(array.pointer, 0, array.nbytes, self.native)

    def upload(self, values: np.ndarray, into: DeviceArray | None = None) -> DeviceArray:
        """The driver has read `values` by the time this returns, unless they are page-locked."""
        if into is None:
            into = self.empty(values.shape, values.dtype)
        if values.size:
            values = np.ascontiguousarray(values, into.dtype)
            self.gpu.driver.memcpy_htod_async(into.pointer, values, self.native)
        return into

    def copy(self, source: DeviceArray, into: DeviceArray) -> DeviceArray:
        """Into a contiguous array, from any type and any strides over up to three axes."""
        if not source.size:
            return into
        if source.strides is None and source.dtype == into.dtype:
            self.gpu.driver.memcpy_dtod_async(
                into.pointer, source.pointer, into.nbytes, self.native
            )
            return into
        source = source[(None,) * (3 - source.ndim)]
        gather = self.gpu.kernel(
            "gather.cu", "gather", SOURCE=c_type(source.dtype), TARGET=c_type(into.dtype)
        )
        layout = (*source.shape[1:], *map(source.stride, range(3)))
        gather(self, (ceil_div(source.size, 256),), 256, source, into, source.size, *layout)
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
        if array.nbytes > _LARGE_BYTES and array.nbytes // len(array) <= _STAGE_BYTES:
            self._download_in_stages(array, into)
        elif array.size:
            landing = into if into.flags.c_contiguous else np.empty_like(into, order="C")
            self.gpu.driver.memcpy_dtoh_async(landing, array.pointer, self.native)
            self.synchronize()
            if landing is not into:
                into[...] = landing
        return into

    def _download_in_stages(self, array: DeviceArray, into: np.ndarray) -> None:
        """Page faults on fresh memory cost ten times the transfer, so every core takes a share.

        The card fills one page-locked stage while the cores empty the other.
        """
        driver, stages = self.gpu.driver, self.gpu.download_stages
        rows = _STAGE_BYTES // (array.nbytes // len(array))

        def fetch(start: int) -> np.ndarray:
            piece = array[start : start + rows]
            stage = stages[start // rows % 2][: piece.nbytes]
            driver.memcpy_dtoh_async(stage, piece.pointer, self.native)
            return stage.view(piece.dtype).reshape(piece.shape)

        with self.gpu.lock:
            if not stages:
                stages += [driver.pagelocked_empty(_STAGE_BYTES, np.uint8) for _ in range(2)]
            following = fetch(0)
            for start in range(0, len(array), rows):
                self.synchronize()
                piece = following
                if start + rows < len(array):
                    following = fetch(start + rows)
                shares = min(thread_count(), ceil_div(piece.nbytes, 1 << 20))
                targets = np.array_split(into[start : start + rows], shares)
                pairs = zip(targets, np.array_split(piece, shares), strict=True)
                run_parallel(lambda pair: np.copyto(*pair), pairs)

    def _allocate(self, nbytes: int) -> Any:
        pool = self._pool
        try:
            block = pool.allocate(nbytes)
        except self.gpu.driver.MemoryError:
            for stream in list(self.gpu.streams.values()):
                stream._pool.free_held()
            block = pool.allocate(nbytes)
        # Other libraries share the card, so a pool keeps at most a quarter of it idle.
        if (
            nbytes > _LARGE_BYTES
            and pool.managed_bytes - pool.active_bytes > self.gpu.memory_bytes / 4
        ):
            pool.free_held()
        return block
