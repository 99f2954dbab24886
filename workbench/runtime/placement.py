"""Decides where a call runs, and brings its arrays there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.gpu import Gpu
from workbench.runtime.interop import CallerOrder
from workbench.runtime.selection import select_device
from workbench.runtime.streams import Stream


def place(resident: Sequence[DeviceArray], device: str | None, stream: Any) -> CallerOrder | None:
    """The order for a call with these device arrays to work in, or None if it runs on the CPU."""
    target = resident[0].gpu if resident and device in (None, "cuda") else select_device(device)
    for array in resident:
        if array.gpu is not target:
            raise ValueError(f"an array is on {array.gpu.name}, but the call runs on {target.name}")
    if isinstance(target, Gpu):
        return CallerOrder(target, resident, stream)
    if stream is not None:
        raise ValueError("a stream was given, but the call runs on the CPU")
    return None


def bring(stream: Stream | None, array: Any, dtype: np.dtype) -> Any:
    """The array, C-contiguous and of this type, on the stream's GPU or else on the host."""
    if stream is None:
        return np.ascontiguousarray(array, dtype)
    if type(array) is not DeviceArray:
        return stream.upload(array, stream.empty(array.shape, dtype))
    if array.strides is None and array.dtype == dtype:
        return array
    # A copy handles three axes, which is all that most layouts have once neighbours are merged.
    shape, strides = [1], [0]
    for size, step in zip(array.shape, map(array.stride, range(array.ndim)), strict=True):
        if shape[-1] == 1 or strides[-1] == size * step:
            shape[-1], strides[-1] = shape[-1] * size, step
        elif size != 1:
            shape.append(size)
            strides.append(step)
    source, packed = array.view(tuple(shape), tuple(strides)), stream.empty(tuple(shape), dtype)
    for index in np.ndindex(*shape[:-3]):
        stream.copy(source[index], packed[index])
    return reshaped(packed, array.shape)


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """A view of a C-contiguous array on either device."""
    if array.shape == shape:
        return array
    if type(array) is DeviceArray:
        return DeviceArray(
            array.gpu, array.pointer, shape, array.dtype, array.owner, array.ready_on
        )
    return array.reshape(shape)


def overlap(a: Any, b: Any) -> bool:
    if type(a) is DeviceArray and type(b) is DeviceArray:
        (a_start, a_end), (b_start, b_end) = a.byte_bounds(), b.byte_bounds()
        return a_start < b_end and b_start < a_end
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
