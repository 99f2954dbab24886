"""Takes in other libraries' device arrays and streams, and keeps their order of work."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.errors import checked
from workbench.runtime.gpu import Gpu
from workbench.runtime.selection import open_gpu
from workbench.runtime.sizes import ceil_div
from workbench.runtime.streams import Stream

# In place of a stream's handle: the array belongs to another context, such as pycuda.autoinit's.
_OTHER_CONTEXT = -1
# PyTorch never destroys a stream, so a result may name one. Others may die before the result does.
_pytorch_streams: set[int] = set()
# In place of a stream: work on PyTorch's current one, in memory from its allocator.
IN_PYTORCH = object()


def device_view(array: Any) -> DeviceArray | None:
    """The array's memory, with no copy; None if it is not on a GPU."""
    if type(array) is DeviceArray:
        return array
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        interface = getattr(array, "__cuda_array_interface__", None)
        return None if interface is None else _interface_view(array, interface)
    # PyTorch's interface names no stream and refuses tensors that need gradients.
    if not array.is_cuda:
        return None
    if (dtype := _tensor_dtype(array.dtype)) is None:
        return device_view(array.detach().float())
    gpu, stream = open_gpu(index := array.get_device()), torch._C._cuda_getCurrentRawStream(index)
    _pytorch_streams.add(stream)
    strides = None if array.is_contiguous() else array.stride()
    return DeviceArray(gpu, array.data_ptr(), tuple(array.shape), dtype, array, stream, strides)


def host_view(data: Any) -> np.ndarray:
    """`np.asarray`, also of a tensor that needs gradients or whose type NumPy lacks."""
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.float() if _tensor_dtype(data.dtype) is None else data
    return np.asarray(data)


@cache
def _tensor_dtype(dtype: object) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return None if name.startswith(("bfloat", "float8")) else np.dtype(name)


def _interface_view(owner: object, interface: dict[str, Any]) -> DeviceArray:
    from cuda.bindings import driver

    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported")
    pointer, dtype = int(interface["data"][0] or 0), np.dtype(interface["typestr"])
    stream = stream_handle(interface.get("stream") or 0)
    query, about = driver.cuPointerGetAttribute, driver.CUpointer_attribute
    gpu = open_gpu(
        checked(query(about.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)) if pointer else 0
    )
    if pointer:
        context = int(checked(query(about.CU_POINTER_ATTRIBUTE_CONTEXT, pointer)))
        if context not in (0, gpu.context.handle):  # stream-ordered allocations have none
            checked(driver.cuCtxPushCurrent(context))
            status = driver.cuCtxSynchronize()
            checked(driver.cuCtxPopCurrent())
            checked(status)
            stream = _OTHER_CONTEXT
    array = DeviceArray(gpu, pointer, tuple(interface["shape"]), dtype, owner, stream)
    strides = interface.get("strides")
    if strides is None:
        return array
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError("a device array's strides must be whole elements")
    return array.view(array.shape, tuple(stride // dtype.itemsize for stride in strides))


def stream_handle(stream: Any) -> int:
    """The handle of a PyCUDA, PyTorch or CuPy stream. The default stream is 0."""
    if hasattr(stream, "cuda_stream"):
        _pytorch_streams.add(stream.cuda_stream)
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "ptr", "handle"):
        stream = getattr(stream, attribute, stream)
    if not isinstance(stream, int):
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    return 0 if stream == 1 else stream


class PyTorchBlock(NamedTuple):
    pointer: int
    tensor: Any


class _PyTorchPool:
    """Holds its blocks until the call ends: PyTorch orders their reuse only on its own stream."""

    def __init__(self, stream: Stream, handle: int) -> None:
        self._stream, self._handle = stream, handle
        self._held: list[Any] = []

    def allocate(self, nbytes: int) -> PyTorchBlock:
        torch, stream = sys.modules["torch"], self._stream
        tensor = torch.empty(ceil_div(nbytes, 4), dtype=torch.float32, device=stream.gpu.index)
        if self._handle != stream.handle:
            self._held.append(tensor)
            stream.link(earlier=self._handle, later=stream.handle)
        return PyTorchBlock(tensor.data_ptr(), tensor)


class CallerOrder:
    """`with CallerOrder(...) as stream:` puts a call's work in line with the caller's.

    The caller's stream is the one given, else that of the first array. PyCUDA launches only on
    streams of its own, so any other has a twin that waits for it on the way in, and that it waits
    for on the way out. Neither wait involves the host.
    """

    def __init__(self, gpu: Gpu, arrays: Sequence[DeviceArray], stream: object = None) -> None:
        self.gpu = gpu
        self.handle = 0
        self.others = {array.ready_on for array in arrays}
        self.in_pytorch = stream is IN_PYTORCH
        if stream is not None and not self.in_pytorch:
            self.handle = stream_handle(stream)
            self.others.add(self.handle)
        elif arrays and arrays[0].ready_on > 0:
            self.handle = arrays[0].ready_on

    def __enter__(self) -> Stream:
        self.stream = stream = self.gpu.stream(self.handle)
        stream.ready_on = self.handle if self.handle in _pytorch_streams else stream.handle
        self.others.discard(stream.handle)
        self.gpu.__enter__()
        try:
            if self.in_pytorch or (self.handle != stream.handle and self._is_recording()):
                self.stream = stream = stream.drawing_on(_PyTorchPool(stream, self.handle))
            for other in self.others:
                if other != _OTHER_CONTEXT:
                    stream.link(earlier=other, later=stream.handle)
        except BaseException:
            self.gpu.__exit__(*sys.exc_info())
            raise
        return stream

    def _is_recording(self) -> bool:
        """A graph needs memory that lives as long as it does, which PyTorch's allocator gives."""
        recording = self.gpu.is_recording(self.handle)
        if recording and self.handle not in _pytorch_streams:
            raise ValueError("this stream is recording a graph; only torch.cuda.graph can do that")
        return recording

    def __exit__(self, *error: Any) -> None:
        try:
            # The inputs' streams wait too, or they could reuse memory that is still being read.
            for other in self.others:
                if other == _OTHER_CONTEXT:
                    self.stream.synchronize()
                else:
                    self.stream.link(earlier=self.stream.handle, later=other)
        finally:
            self.gpu.__exit__(*error)
