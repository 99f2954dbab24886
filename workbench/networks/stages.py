"""What a network's engine is built from, and what it must do."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.networks.geometry import Geometry
from workbench.training.checks import number, whole
from workbench.training.engine import Engine


class Filters(NamedTuple):
    """A local, convolutional or dense layer, whose parameters are f"W{name}" and f"b{name}"."""

    name: str
    layer: Geometry
    activation: str
    bias: bool
    trainable: bool

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        bias = {f"b{self.name}": self.layer.bias_shape} if self.bias else {}
        return {f"W{self.name}": self.layer.weight_shape} | bias

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


class Pool(NamedTuple):
    """Pixels outside the image never win or count. A tie goes to the first in row order."""

    layer: Geometry
    maximum: bool


class Drop(NamedTuple):
    """Value v of data row r stays in stage s, and is divided by 1 - probability, if

    mix(mix(noise_key + r) + (v + (s << 24)) * 0x9e3779b9) >= floor(probability * 2^32),
    where mix is the 32-bit finaliser of MurmurHash3.
    """

    shape: tuple[int, int, int]
    probability: float


Stage = Filters | Pool | Drop


def output_shape(stage: Stage) -> tuple[int, int, int]:
    return stage.shape if isinstance(stage, Drop) else stage.layer.output_shape


class Schedule(NamedTuple):
    """A factor on each finished step, so that momentum remembers gradients, as in Darknet."""

    burn_in: int = 0
    power: float = 4
    period: int = 0
    period_scale: float = 1
    steps: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()

    def checked(self) -> "Schedule":
        if np.ndim(self.steps) != 1 or np.ndim(self.scales) != 1:
            raise TypeError("steps and scales must be lists, as in steps=[500], scales=[0.1]")
        steps = tuple(whole("steps", step, -1, 2**31 - 1) for step in self.steps)
        if len(steps) != len(self.scales) or list(steps) != sorted(steps):
            raise ValueError("steps must rise, and have one of scales each")
        return Schedule(
            whole("burn_in", self.burn_in, 0, 2**31 - 1),
            number("power", self.power),
            whole("period", self.period, 0, 2**31 - 1),
            number("period_scale", self.period_scale),
            steps,
            tuple(number("scales", scale) for scale in self.scales),
        )

    def factor(self, update: int) -> float:
        """Updates count from 1."""
        if update < self.burn_in:
            return (update / self.burn_in) ** self.power
        passed = math.prod(x for step, x in zip(self.steps, self.scales) if step <= update)
        return passed * self.period_scale ** (update // self.period if self.period else 0)


class Blueprint(NamedTuple):
    stages: tuple[Stage, ...]
    input_shape: tuple[int, int, int]
    outputs: int
    loss: str  # "softmax", or "squared": half the sum of a row's squared errors
    precision: str
    batch_size: int
    schedule: Schedule

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every parameter, frozen or not."""
        layers = [stage for stage in self.stages if isinstance(stage, Filters)]
        return {name: shape for stage in layers for name, shape in stage.shapes.items()}

    @property
    def sizes(self) -> list[int]:
        """The values of one row, in the input and after each stage."""
        return [math.prod(shape) for shape in (self.input_shape, *map(output_shape, self.stages))]

    @property
    def learners(self) -> dict[int, Filters]:
        """The stages that learn, by their place."""
        return {n: s for n, s in enumerate(self.stages) if type(s) is Filters and s.trainable}

    @property
    def backward(self) -> range:
        """The places that a gradient passes, from the last stage to the first that learns."""
        return range(min(self.learners, default=len(self.stages)), len(self.stages))[::-1]


class NetworkEngine(Engine, Protocol):
    """X has an image in each row, in any shape, type and strides, on the host or on its GPU."""

    predicted_rows: int  # at a time

    def bind(self, X: Any, targets: np.ndarray) -> None:
        """Targets are int32 class numbers for softmax, else float32 (n, outputs)."""

    def outputs(self, X: Any, probabilities: bool = False) -> Any:
        """The last stage's values or their softmax, (n, outputs), with no dropout, where X lies.

        None if any of those, or of X's values, is not finite in float32.
        """
