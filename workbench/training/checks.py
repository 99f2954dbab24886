"""Checks on settings. Each returns a plain Python value, which a checkpoint can hold."""

import math
from numbers import Integral, Real
from typing import Any, TypeVar

Choice = TypeVar("Choice")


def whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, not {value}")
    return int(value)


def number(name: str, value: Any, interval: str = "[0, inf)") -> float:
    """`interval` is in the usual notation: a square bracket includes its end."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    low, high = map(float, interval[1:-1].split(","))
    is_end = (value == low and interval[0] == "[") or (value == high and interval[-1] == "]")
    if not (low < float(value) < high or is_end):
        raise ValueError(f"{name} must be in {interval}, not {value}")
    return float(value)


def one_of(name: str, value: Any, *choices: Choice) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return choices[choices.index(value)]
