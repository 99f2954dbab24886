"""Where a layer's windows lie on its input, and the shapes that follow."""

import math
from typing import Any, NamedTuple

from workbench.training.checks import one_of, whole

ACTIVATIONS = (
    *("linear", "relu", "leaky", "relie", "ramp", "logistic", "loggy", "tanh"),
    *("elu", "selu", "hardtan", "lhtan", "plse", "stair"),
)
MOST_VALUES = 2**31 - 1  # kernels count in 32 bits

Pair = tuple[int, int]


class Geometry(NamedTuple):
    """A layer's checked sizes, for any batch. Pairs are (vertical, horizontal)."""

    channels: int
    height: int
    width: int
    filters: int
    window: Pair
    stride: Pair
    dilation: Pair
    padding: Pair  # zeros above and to the left; the far sides follow from `output`
    output: Pair
    shared: bool = False  # one set of filters serves every position, as in a convolution

    @property
    def positions(self) -> int:
        return self.output[0] * self.output[1]

    @property
    def fan_in(self) -> int:
        return self.channels * self.window[0] * self.window[1]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.filters, *self.output

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return *(() if self.shared else self.output), self.filters, self.channels, *self.window

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.filters,) if self.shared else self.output_shape


def fit_window(
    input_shape: tuple[int, ...],
    filters: int,
    window: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    shared: bool = False,
) -> Geometry:
    """Checks a user's settings, each of which is one value or one for each axis.

    An axis's padding is pixels, (before, after), "valid", "same" or "causal".
    """
    if len(input_shape) != 3:
        raise ValueError(f"the input's shape must be (channels, height, width), not {input_shape}")
    channels, height, width = (whole("each size of the input", size, 1) for size in input_shape)
    filters = whole("filters", filters, 1)
    window, stride = _pixels("window", window, 1), _pixels("stride", stride, 1)
    dilation = _pixels("dilation", dilation, 1)
    axes = map(_fit_axis, (height, width), window, stride, dilation, _pair("padding", padding))
    before, output = zip(*axes, strict=True)
    layer = Geometry(
        channels, height, width, filters, window, stride, dilation, before, output, shared
    )
    check_size("one position's weights", (filters, channels, *window))
    check_batch(layer, 1)
    return layer


def check_batch(layer: Geometry, batch: int) -> None:
    check_size("the input", (batch, *layer.input_shape))
    check_size("the output", (batch, *layer.output_shape))


def check_size(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(f"{name} must hold under 2^31 values, but the shape is {shape}")


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or two, not {value!r}")
    return value[0], value[1]


def _pixels(name: str, value: Any, least: int) -> Pair:
    first, second = (whole(name, each, least) for each in _pair(name, value))
    return whole(name, first, least, MOST_VALUES), whole(name, second, least, MOST_VALUES)


def _fit_axis(size: int, window: int, stride: int, dilation: int, padding: Any) -> Pair:
    """The zeros before the first pixel, and the number of positions."""
    span = (window - 1) * dilation + 1
    if isinstance(padding, str):
        same = max(0, (size - 1) // stride * stride + span - size)
        named = {"valid": 0, "same": (same // 2, same - same // 2), "causal": (span - 1, 0)}
        padding = named[one_of("a named padding", padding, *named)]
    before, after = _pixels("padding", padding, 0)
    padded = before + size + after
    check_size("a padded axis", (padded,))
    if span > padded:
        raise ValueError(f"the window spans {span} pixels, but the padded input has only {padded}")
    return before, (padded - span) // stride + 1
