"""The parameters of a user's kernel, and the check of each argument against them."""

import re
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.interop import device_view


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype  # void for a struct or a type that NumPy lacks
    is_array: bool
    is_written: bool  # a pointer without const

    def accept(self, value: Any) -> np.ndarray | DeviceArray | None:
        """The array itself, or a value as an array of the parameter's type."""
        if not self.is_array:
            return self._value(value)
        if value is None:
            return None
        array = value if isinstance(value, np.ndarray) else device_view(value)
        if array is None:
            kind = type(value).__name__
            raise TypeError(f"{self.name} must be a NumPy or device array, not {kind}")
        if getattr(value, "itemsize", array.dtype.itemsize) != array.dtype.itemsize:
            raise TypeError(f"{self.name} is {value.dtype}: pass a view of it as whole numbers")
        if array.dtype.hasobject or (self.dtype.kind != "V" and array.dtype != self.dtype):
            raise TypeError(f"{self.name} must be an array of {self.dtype}, not {array.dtype}")
        if isinstance(array, DeviceArray) and array.strides is not None:
            raise ValueError(f"{self.name} must be C-contiguous, as a kernel gets only its address")
        if isinstance(array, np.ndarray) and self.is_written and not array.flags.writeable:
            raise ValueError(f"{self.name} is read-only: copy it, or make the pointer const")
        return array

    def _value(self, value: Any) -> np.ndarray:
        kind, size = self.dtype.kind, self.dtype.itemsize
        if kind == "V":
            if not isinstance(value, np.ndarray | np.generic) or value.nbytes != size:
                raise TypeError(f"{self.name} is a struct: pass a NumPy value of {size} bytes")
            return np.array(value, order="C")
        accepted: Any = Real if kind == "f" else Integral
        if not isinstance(value, accepted | np.bool_):
            raise TypeError(f"{self.name} must be one {self.dtype}, not {type(value).__name__}")
        try:
            with np.errstate(over="raise"):
                return np.array(float(value) if kind == "f" else int(value), self.dtype)
        except (OverflowError, FloatingPointError):
            raise ValueError(f"{self.name} is {self.dtype}, which cannot hold {value}") from None


def read_parameters(symbol: str, declarations: list[str]) -> list[Parameter]:
    """Types come from the codes that kernels/lab.cuh puts in a symbol; names, from the source."""
    codes = [int(code) for code in re.findall(r"Lx(\d+)E", symbol)]
    if len(declarations) != len(codes):  # a macro or a template's commas hide the names
        declarations = [""] * len(codes)
    parameters = []
    for place, (code, declaration) in enumerate(zip(codes, declarations), start=1):
        size, kind, access = code // 10_000, chr(code // 10 % 1000), code % 10
        name = re.search(r"[\s*](\w+)\s*(\[.*)?$", declaration)
        label = name[1] if name else f"argument {place}"
        parameters.append(Parameter(label, np.dtype(f"{kind}{size}"), access > 0, access == 2))
    return parameters
