"""Locally connected layers as functions: the checks on input, above both devices."""

from contextlib import nullcontext
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from workbench.networks.geometry import ACTIVATIONS, Geometry, check_batch, fit_window
from workbench.runtime import DeviceArray
from workbench.runtime.interop import device_view
from workbench.runtime.placement import bring, overlap, place, reshaped
from workbench.training.checks import one_of

Shape = tuple[int, ...]

_FLOAT32 = np.dtype(np.float32)
_LAYOUTS = {
    1: "x must be (batch, channels, length) and weight (positions, filters, channels, window)",
    2: "x must be (batch, channels, H, W) and weight (OH, OW, filters, channels, kh, kw)",
}


def _functions(axes: int) -> tuple[Any, Any]:
    def forward(
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        activation: str = "linear",
        precision: str = "float32",
        stream: object = None,
        device: str | None = None,
    ) -> Any:
        """A convolution in which every output position has its own filters and biases.

        2-D: x (B, C, H, W), weight (OH, OW, F, C, kh, kw) and bias (F, OH, OW) give (B, F, OH, OW).
        1-D: x (B, C, L), weight (OL, F, C, k) and bias (F, OL) give (B, F, OL).
        Each axis's padding is pixels, (before, after), "valid", "same" or "causal".
        The result is float32: a device array if any input is one, else a NumPy array.
        """
        x, weight = _view("x", x), _view("weight", weight)
        layer, shape = _fit(axes, x, weight, stride, padding, dilation, activation, precision)
        bias = None if bias is None else _view("bias", bias, shape[1:])
        call = _Call([x, weight, bias], precision, device, stream)
        with call.order as call.stream:
            if not len(x):
                return call.give(call.zeros(shape), shape)
            inputs = call.take(x, weight, bias)
            return call.give(call.run("forward", layer, activation, *inputs), shape)

    def backward(
        dy: Any,
        x: Any,
        weight: Any,
        y: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        activation: str = "linear",
        precision: str = "float32",
        need_dx: bool = True,
        accumulate: Any = None,
        stream: object = None,
        device: str | None = None,
    ) -> tuple[Any, Any, Any]:
        """(dx, dweight, dbias), given the forward call's input, settings and result.

        `y` may be None for a linear layer. `accumulate` is three arrays to add the gradients to,
        which are then returned; None in place of one asks for a new array.
        """
        x, weight = _view("x", x), _view("weight", weight)
        layer, shape = _fit(axes, x, weight, stride, padding, dilation, activation, precision)
        dy = _view("dy", dy, shape)
        y = None if y is None and activation == "linear" else _view("y", y, shape)
        shapes = x.shape if need_dx else None, weight.shape, shape[1:]
        sums = [] if accumulate is None else _sums(accumulate, shapes, [dy, x, weight, y])
        call = _Call([dy, x, weight, y, *sums], precision, device, stream)
        with call.order as call.stream:
            into = call.take(*sums)
            if len(x):
                dy, x, weight, y = call.take(dy, x, weight, y)
                inputs = dy, x, weight, dy if y is None else y
                results = call.run("backward", layer, activation, *inputs, need_dx, into or None)
            else:
                results = [each and call.zeros(each) for each in shapes]
            if not into:
                return tuple(map(call.give, results, shapes))
            for total, staged in zip(sums, into, strict=True):
                if call.stream and isinstance(total, np.ndarray):
                    call.stream.download(staged, total)
            fates = zip(accumulate, results, shapes, strict=True)
            return tuple(call.give(*new) if old is None else old for old, *new in fates)

    forward.__name__ = forward.__qualname__ = f"local{axes}d"
    backward.__name__ = backward.__qualname__ = f"local{axes}d_backward"
    return forward, backward


local1d, local1d_backward = _functions(1)
local2d, local2d_backward = _functions(2)


class _Call:
    """Moves one call's arrays to the device that does its arithmetic, and its results back."""

    def __init__(self, arrays: list, precision: str, device: str | None, stream: object) -> None:
        self.resident = [array for array in arrays if type(array) is DeviceArray]
        self.order = place(self.resident, device, stream) or nullcontext()
        self.precision = precision
        self.stream: Any = None

    def take(self, *arrays: Any) -> list:
        """Backends read only the batch size from a shape, so 1-D arrays need no new axes."""
        return [None if each is None else bring(self.stream, each, _FLOAT32) for each in arrays]

    def zeros(self, shape: Shape) -> Any:
        return (self.stream or np).zeros(shape, _FLOAT32)

    def run(self, name: str, *arguments: Any) -> Any:
        if self.stream:
            return getattr(_backend("cuda"), name)(self.stream, self.precision, *arguments)
        return getattr(_backend("cpu"), name)(*arguments)

    def give(self, result: Any, shape: Any) -> Any:
        if result is None:
            return None
        result = reshaped(result, shape)
        return self.stream.download(result) if self.stream and not self.resident else result


@cache
def _backend(name: str) -> Any:
    return import_module(f"workbench.networks.{name}")  # Numba takes 0.4 s to import


def fit_layer(size: Shape, filters: int, window: Any, *settings: Any) -> Geometry:
    """`fit_window` for (channels, length) too, which is an image of one row."""
    if len(size) == 3:
        return fit_window(size, filters, window, *settings)
    stride, padding, dilation = (
        each[0] if isinstance(each, tuple | list) and len(each) == 1 else each for each in settings
    )
    row = size[0], 1, size[1]
    return fit_window(row, filters, (1, *window), (1, stride), (0, padding), (1, dilation))


def _fit(axes: int, x: Any, weight: Any, *settings: Any) -> tuple[Geometry, Shape]:
    """The layer and the shape of its result. The checks take longer than a small layer does."""
    try:
        hash(settings)
    except TypeError:  # a list
        return _check(axes, x.shape, weight.shape, *settings)
    return _check_once(axes, x.shape, weight.shape, *settings)


def _check(axes: int, x: Shape, weight: Shape, *settings: Any) -> tuple[Geometry, Shape]:
    *spacing, activation, precision = settings
    one_of("activation", activation, *ACTIVATIONS)
    one_of("precision", precision, "float32", "mixed")
    problem = f"{_LAYOUTS[axes]}, but x is {x} and weight is {weight}"
    if len(x) != axes + 2 or len(weight) != 2 * axes + 2 or x[1] != weight[axes + 1]:
        raise ValueError(problem)
    layer = fit_layer(x[1:], weight[axes], weight[-axes:], *spacing)
    output = layer.output[-axes:]
    if weight[:axes] != output:
        raise ValueError(f"{problem}; this stride, padding and dilation give positions {output}")
    check_batch(layer, x[0])
    return layer, (x[0], layer.filters, *output)


_check_once = lru_cache(maxsize=1024, typed=True)(_check)


def _view(name: str, data: Any, shape: Shape | None = None) -> Any:
    """A device or NumPy array, still in the caller's type and strides."""
    array = data if type(data) is np.ndarray else device_view(data)
    if array is None:
        if np.ma.is_masked(data):
            raise ValueError(f"{name} has masked values; fill them first")
        array = np.asarray(data.detach() if hasattr(data, "detach") else data)
    if array.dtype.kind not in "fiub":
        kind = "None" if data is None else array.dtype
        raise TypeError(f"{name} must be an array of real numbers, not {kind}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def _sums(accumulate: Any, shapes: tuple, inputs: list) -> list:
    """Views of the arrays to add to, once it is known that writing to them is safe."""
    if not isinstance(accumulate, tuple | list) or len(accumulate) != 3:
        raise TypeError("accumulate must be (dx, dweight, dbias), each an array or None")
    sums: list[Any] = [None] * 3
    for index, (data, shape) in enumerate(zip(accumulate, shapes, strict=True)):
        if data is None:
            continue
        name = f"accumulate[{index}]"
        if shape is None:
            raise ValueError(f"{name} must be None when need_dx is False")
        total = _view(name, data, shape)
        usable = total.flags.carray if isinstance(total, np.ndarray) else total.strides is None
        # Asked of the original, as the view of a list or of a bfloat16 tensor is a copy.
        if not usable or not str(getattr(data, "dtype", "")).endswith("float32"):
            raise ValueError(f"{name} must be a writable, C-contiguous float32 array")
        if any(overlap(total, other) for other in inputs + sums):
            raise ValueError(f"{name} shares memory with another argument")
        sums[index] = total
    return sums
