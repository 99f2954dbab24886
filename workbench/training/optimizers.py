"""Optimisers describe an update rule; each device's engine carries it out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from workbench.training.checks import number, one_of

# The arrays of state that each rule keeps beside a parameter.
SLOTS = {
    "sgd": (),
    "momentum": ("v",),
    "nesterov": ("v",),
    "adagrad": ("v",),
    "rmsprop": ("v",),
    "adam": ("v", "u"),
}


@dataclass
class Optimizer(ABC):
    """`weight_decay` (L2) and `l1` join the gradient of every weight, and of no bias.

    Fields are checked whenever they are set, since they may change while a model trains.
    """

    lr: float

    weight_decay = 0.0
    l1 = 0.0

    @property
    @abstractmethod
    def rule(self) -> str: ...

    @property
    def decays(self) -> tuple[float, float]:
        """How much of each slot is kept from one step to the next."""
        return 0.0, 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return SLOTS[self.rule]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        if name == "nesterov":
            value = one_of(name, value, True, False)
        elif name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"betas must be a pair of numbers, not {value!r}")
            value = tuple(number(name, beta, "[0, 1)") for beta in value)
        else:
            value = number(name, value, "[0, 1)" if name in ("momentum", "alpha") else "[0, inf)")
        if name in vars(self) and replace(self, **{name: value}).rule != self.rule:
            raise ValueError(f"{name}={value} would change the update rule: make a new optimiser")
        super().__setattr__(name, value)


@dataclass
class SGD(Optimizer):
    """v <- momentum v - lr g; w += v. Nesterov's form looks one step ahead."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    l1: float = 0.0

    @property
    def rule(self) -> str:
        return "sgd" if not self.momentum else "nesterov" if self.nesterov else "momentum"

    @property
    def decays(self) -> tuple[float, float]:
        return self.momentum, 0.0


@dataclass
class Adam(Optimizer):
    """w -= lr v / (sqrt(u) + 1e-8), for bias-corrected running means v of g and u of g^2."""

    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    l1: float = 0.0

    rule = "adam"

    @property
    def decays(self) -> tuple[float, float]:
        return self.betas


@dataclass
class RMSProp(Optimizer):
    """v <- alpha v + (1 - alpha) g^2; w -= lr g / sqrt(max(v, 1e-9))."""

    alpha: float = 0.99
    weight_decay: float = 0.0
    l1: float = 0.0

    rule = "rmsprop"

    @property
    def decays(self) -> tuple[float, float]:
        return self.alpha, 0.0


@dataclass
class AdaGrad(Optimizer):
    """v += g^2; w -= lr g / sqrt(max(v, 1e-9))."""

    weight_decay: float = 0.0
    l1: float = 0.0

    rule = "adagrad"


OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adam, RMSProp, AdaGrad)}
