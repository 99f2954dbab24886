"""Locally connected layers as functions: the checks on input, above both devices."""

from contextlib import nullcontext
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from workbench.networks import cuda
from workbench.networks.geometry import ACTIVATIONS, Geometry, check_batch, fit_window
from workbench.runtime import DeviceArray, Stream
from workbench.runtime.placement import bring, overlap, place, real_array, reshaped
from workbench.training.checks import one_of

Shape = tuple[int, ...]

_FLOAT32 = np.dtype(np.float32)
_ON_THE_CPU = nullcontext()
_cpu = cache(lambda: import_module("workbench.networks.cpu"))  # Numba is slow to import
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
        x, weight = real_array("x", x), real_array("weight", weight)
        settings = stride, padding, dilation, activation, precision
        layer, shape = _fit(x.shape, weight.shape, axes, settings)
        bias = None if bias is None else real_array("bias", bias, shape[1:])
        resident = [each for each in (x, weight, bias) if type(each) is DeviceArray]
        with place(resident, device, stream) or _ON_THE_CPU as queue:
            x, weight, bias = _take(queue, x, weight, bias)
            if not shape[0]:
                y = (queue or np).zeros(shape, _FLOAT32)
            elif queue:
                y = cuda.forward(queue, precision, layer, activation, x, weight, bias)
            else:
                y = _cpu().forward(layer, activation, x, weight, bias)
            y = reshaped(y, shape)
            return queue.download(y) if queue and not resident else y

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
        x, weight = real_array("x", x), real_array("weight", weight)
        settings = stride, padding, dilation, activation, precision
        layer, shape = _fit(x.shape, weight.shape, axes, settings)
        dy = real_array("dy", dy, shape)
        y = None if y is None and activation == "linear" else real_array("y", y, shape)
        shapes: tuple = x.shape if need_dx else None, weight.shape, shape[1:]
        sums = [] if accumulate is None else _sums(accumulate, shapes, [dy, x, weight, y])
        resident = [each for each in (dy, x, weight, y, *sums) if type(each) is DeviceArray]
        with place(resident, device, stream) or _ON_THE_CPU as queue:
            dy, x, weight, y, *into = _take(queue, dy, x, weight, y, *sums)
            job = layer, activation, dy, x, weight, dy if y is None else y, need_dx, tuple(into)
            if shape[0]:
                found = cuda.backward(queue, precision, *job) if queue else _cpu().backward(*job)
            else:
                found = [each and (queue or np).zeros(each, _FLOAT32) for each in shapes]
            for total, staged in zip(sums, into):
                if queue and isinstance(total, np.ndarray):
                    queue.download(staged, total)
            results = [*(accumulate or (None, None, None))]
            for index, new in enumerate(found):
                if results[index] is None and new is not None:
                    new = reshaped(new, shapes[index])
                    results[index] = queue.download(new) if queue and not resident else new
            return tuple(results)

    forward.__name__ = forward.__qualname__ = f"local{axes}d"
    backward.__name__ = backward.__qualname__ = f"local{axes}d_backward"
    return forward, backward


local1d, local1d_backward = _functions(1)
local2d, local2d_backward = _functions(2)


def _take(stream: Stream | None, *arrays: Any) -> list:
    """Backends read only the batch size from a shape, so 1-D arrays need no new axes."""
    return [None if each is None else bring(stream, each, _FLOAT32) for each in arrays]


def fit_layer(size: Shape, filters: int, window: Any, *settings: Any) -> Geometry:
    """`fit_window` for (channels, length) too, which is an image of one row."""
    if len(size) == 3:
        return fit_window(size, filters, window, *settings)
    stride, padding, dilation = (
        each[0] if isinstance(each, tuple | list) and len(each) == 1 else each for each in settings
    )
    row = size[0], 1, size[1]
    return fit_window(row, filters, (1, *window), (1, stride), (0, padding), (1, dilation))


def _fit(x: Shape, weight: Shape, axes: int, settings: tuple) -> tuple[Geometry, Shape]:
    """The layer and the shape of its result. The checks take longer than a small layer does."""
    try:
        return _check_once(axes, x, weight, *settings)
    except TypeError:  # a list, which cannot be a key; any other cause comes up again
        pass
    return _check(axes, x, weight, *settings)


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
        total = real_array(name, data, shape)
        usable = total.flags.carray if isinstance(total, np.ndarray) else total.strides is None
        # Asked of the original, as the view of a list or of a bfloat16 tensor is a copy.
        if not usable or not str(getattr(data, "dtype", "")).endswith("float32"):
            raise ValueError(f"{name} must be a writable, C-contiguous float32 array")
        if any(overlap(total, other) for other in inputs + sums):
            raise ValueError(f"{name} shares memory with another argument")
        sums[index] = total
    return sums
