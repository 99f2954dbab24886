"""Arrays in GPU memory."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from workbench.runtime.gpu import Gpu


class DeviceArray:
    """A strided view of GPU memory, which PyTorch and CuPy accept without a copy.

    `torch.as_tensor(array, device="cuda")` and `cupy.asarray(array)` share its memory;
    `array.get()` copies it to the host.
    """

    __slots__ = ("dtype", "gpu", "owner", "pointer", "ready_on", "shape", "strides")

    def __init__(
        self,
        gpu: "Gpu",
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        owner: Any,
        ready_on: int = 0,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.gpu = gpu
        self.pointer = pointer
        self.shape = shape
        self.dtype = dtype
        self.owner = owner  # keeps the memory alive
        self.ready_on = ready_on  # handle of the stream whose work produces the values
        self.strides = strides  # in elements; None when C-contiguous

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :]) if self.strides is None else self.strides[axis]

    def view(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0
    ) -> "DeviceArray":
        """The same memory under another layout; strides and offset count elements."""
        pointer = self.pointer + offset * self.dtype.itemsize
        view = DeviceArray(self.gpu, pointer, shape, self.dtype, self.owner, self.ready_on)
        if any(size != 1 and strides[axis] != view.stride(axis) for axis, size in enumerate(shape)):
            view.strides = strides
        return view

    def reshape(self, shape: tuple[int, ...]) -> "DeviceArray":
        """A view of a C-contiguous array under another shape of the same size."""
        if self.strides or math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"an array of shape {self.shape} has no contiguous view as {shape}")
        return DeviceArray(self.gpu, self.pointer, shape, self.dtype, self.owner, self.ready_on)

    def byte_bounds(self) -> tuple[int, int]:
        """The first address that the view touches, and the one after its last."""
        if self.strides is None:
            return self.pointer, self.pointer + self.nbytes
        reach = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach) + 1
        return self.pointer + low * self.dtype.itemsize, self.pointer + high * self.dtype.itemsize

    def __getitem__(self, key: int | slice | tuple[int | slice | None, ...]) -> "DeviceArray":
        """NumPy's basic indexing: whole numbers, slices and None."""
        if type(key) is slice and key.indices(len(self)) == (0, len(self), 1):
            return self
        parts = key if isinstance(key, tuple) else (key,)
        axes = iter(range(self.ndim))
        shape, strides, offset = [], [], 0
        for part in (*parts, *[slice(None)] * (self.ndim + parts.count(None) - len(parts))):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            axis = next(axes, None)
            if axis is None:
                raise IndexError(f"too many indices for an array of shape {self.shape}")
            picked = range(self.shape[axis])[part]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(picked.step * self.stride(axis))
                picked = picked.start
            offset += picked * self.stride(axis)
        return self.view(tuple(shape), tuple(strides), offset)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.gpu.name!r})"

    def get(self) -> np.ndarray:
        """Waits for the values and copies them to the host."""
        from workbench.runtime.interop import CallerOrder

        with CallerOrder(self.gpu, [self]) as stream:
            return stream.download(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot be read on the host without a copy")
        return np.asarray(self.get(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, False),
            "strides": self.strides and tuple(step * self.dtype.itemsize for step in self.strides),
            "stream": max(self.ready_on, 1),  # the protocol's name for the default stream
        }
