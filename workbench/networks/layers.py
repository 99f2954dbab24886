"""The layers that users list, and the stages that they become on a given input."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from workbench.networks.geometry import ACTIVATIONS, Geometry, fit_window
from workbench.networks.stages import Drop, Filters, Pool, Stage
from workbench.training.checks import number, one_of, whole

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Local:
    """Filters of their own at each position. The arguments mean what they do in `wb.local2d`."""

    filters: int
    window: Any
    _: KW_ONLY
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    activation: str = "linear"
    bias: bool = True
    trainable: bool = True
    shared: ClassVar[bool] = False


class Conv(Local):
    """A local layer whose positions share one set of filters."""

    shared = True


@dataclass(frozen=True)
class Dense:
    """Each output sees all of the input, flattened in (channel, row, column) order."""

    outputs: int
    _: KW_ONLY
    activation: str = "linear"
    bias: bool = True
    trainable: bool = True


@dataclass(frozen=True)
class MaxPool:
    """By default the window is the whole image, and the stride is the window."""

    window: Any = None
    _: KW_ONLY
    stride: Any = None
    padding: Any = 0


class AvgPool(MaxPool):
    """The mean of each window's pixels, of which padding is none."""


@dataclass(frozen=True)
class Dropout:
    """In training, zeroes values at random and scales the others up to make good the loss."""

    probability: float = 0.5


Layer = Local | Dense | MaxPool | Dropout
LAYERS = {kind.__name__: kind for kind in (Local, Conv, Dense, MaxPool, AvgPool, Dropout)}


def as_stage(layer: Layer, name: str, shape: Shape, is_1d: bool = False) -> Stage:
    """Checks a layer against its input. A 1-D input is an image of one row."""

    def slide(filters: int, *settings: Any, shared: bool) -> Geometry:
        pairs = zip((1, 1, 0, 1), settings) if is_1d else settings
        return fit_window(shape, filters, *pairs, shared=shared)  # type: ignore[misc]

    if isinstance(layer, Dropout):
        return Drop(shape, number("probability", layer.probability, "[0, 1)"))
    if isinstance(layer, MaxPool):
        whole_image = shape[2] if is_1d else shape[1:]
        window = whole_image if layer.window is None else layer.window
        stride = window if layer.stride is None else layer.stride
        pool = slide(shape[0], window, stride, layer.padding, shared=True)
        axes = zip(shape[1:], pool.window, pool.stride, pool.padding, pool.output)
        if any(pad >= k or (count - 1) * step - pad >= size for size, k, step, pad, count in axes):
            raise ValueError("the padding leaves a window with no pixel in it")
        return Pool(pool, maximum=not isinstance(layer, AvgPool))
    if isinstance(layer, Dense):
        outputs = whole("outputs", layer.outputs, 1)
        geometry = fit_window((math.prod(shape), 1, 1), outputs, 1, shared=True)
    elif isinstance(layer, Local):
        settings = layer.window, layer.stride, layer.padding, layer.dilation
        geometry = slide(layer.filters, *settings, shared=layer.shared)
    else:
        raise TypeError(f"it must be made by one of wb.{', wb.'.join(LAYERS)}")
    activation = one_of("activation", layer.activation, *ACTIVATIONS)
    flags = (one_of(flag, getattr(layer, flag), True, False) for flag in ("bias", "trainable"))
    return Filters(name, geometry, activation, *flags)


def parameter_shapes(layer: Layer, stage: Stage, is_1d: bool) -> dict[str, tuple[int, ...]]:
    """As users see them: a dense layer's weights are a matrix, and 1-D layers have no H axes."""
    if not isinstance(stage, Filters):
        return {}
    weight, bias = stage.layer.weight_shape, stage.layer.bias_shape
    if isinstance(layer, Dense):
        weight = weight[:2]
    elif is_1d:
        weight, bias = (*weight[-5:-2], weight[-1]), bias[::2]
    return dict(zip(stage.shapes, (weight, bias)))
