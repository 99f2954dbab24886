"""Decides where a call runs, and brings its arrays there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.gpu import Gpu
from workbench.runtime.interop import CallerOrder, device_view, host_view
from workbench.runtime.selection import select_device
from workbench.runtime.streams import Stream

_WORTH_TRANSPOSING = 1 << 14  # values; the host turns fewer in less time than a launch takes


def real_array(name: str, data: Any, shape: tuple[int, ...] | None = None) -> Any:
    """A user's numbers as a device or NumPy array, still in their own type and strides."""
    array = data if type(data) in (DeviceArray, np.ndarray) else device_view(data)
    if array is None:
        if np.ma.is_masked(data):
            raise ValueError(f"{name} has masked values; fill them first")
        array = host_view(data)
    if array.dtype.kind not in "fiub":
        kind = "None" if data is None else array.dtype
        raise TypeError(f"{name} must be an array of real numbers, not {kind}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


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
    if type(array) is DeviceArray:
        return stream.contiguous(array, dtype)
    result = stream.empty(array.shape, dtype)
    if is_by_column(array) and result.nbytes < stream.gpu.memory_bytes // 32:
        turned = stream.upload(array.T, stream.empty(array.shape[::-1], dtype))
        strides = tuple(map(turned.stride, reversed(range(array.ndim))))
        return stream.copy(turned.view(array.shape, strides), result)
    return stream.upload(array, result)


def is_by_column(array: np.ndarray) -> bool:
    """Whether it lies as a DataFrame's values do, which NumPy is slow to put in order of rows."""
    is_turned = array.size >= _WORTH_TRANSPOSING and array.strides[0] == array.itemsize
    return is_turned and not array.flags.c_contiguous


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """A view of a C-contiguous array on either device."""
    return array if array.shape == shape else array.reshape(shape)


def overlap(a: Any, b: Any) -> bool:
    if type(a) is DeviceArray and type(b) is DeviceArray:
        (a_start, a_end), (b_start, b_end) = a.byte_bounds(), b.byte_bounds()
        return a_start < b_end and b_start < a_end
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
