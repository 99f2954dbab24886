"""What a distance job is made of: batches of series and a metric."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

Rescale = Literal["z", "unit", "centered"]

# A float32 DTW sum rounds once for each step of its path and each channel. While a pair's two
# lengths and its channels add up to no more than this, the distance is within 1e-5.
LONGEST_FLOAT32_PATH = 330


class Batch(NamedTuple):
    """Series as the kernels take them."""

    values: Any  # (n, channels, length), C-contiguous, float32 or float64, on either device
    lengths: np.ndarray | None = None  # int32, when they differ; the padding is never read

    @property
    def size(self) -> int:
        return self.values.shape[0]

    def rows(self, span: slice) -> "Batch":
        if span.stop - span.start == self.size:
            return self
        return Batch(self.values[span], None if self.lengths is None else self.lengths[span])


class Metric(NamedTuple):
    """A metric as the kernels see it.

    Cosine and correlation are "chord": half the squared distance between series rescaled to unit
    length. Unlike 1 - x.y, that is exactly 0 for equal series and never negative.
    """

    kind: str
    p: float = 2.0
    rescale: Rescale | None = None
    radius: int | Fraction | None = None  # samples, or a share of the pair's longer series

    def radius_for(self, x_length: int, y_length: int) -> int:
        longer = max(x_length, y_length)
        if isinstance(self.radius, Fraction):
            return math.ceil(self.radius * longer)
        return longer if self.radius is None else min(self.radius, longer)


_METRICS = {
    **dict.fromkeys(["cityblock", "l1", "manhattan"], Metric("cityblock")),
    **dict.fromkeys(["euclidean", "l2"], Metric("euclidean")),
    **{kind: Metric(kind) for kind in ["sqeuclidean", "chebyshev", "minkowski", "dtw"]},
    "cosine": Metric("chord", rescale="unit"),
    "correlation": Metric("chord", rescale="centered"),
}
_MINKOWSKI_ALIASES: dict[float, str] = {1: "cityblock", 2: "euclidean", math.inf: "chebyshev"}


def parse_metric(name: str, p: float, radius: int | str | None) -> Metric:
    if not isinstance(name, str):
        raise TypeError(f"metric must be a name, not {type(name).__name__}")
    metric = _METRICS.get(name.lower())
    if metric is None:
        raise ValueError(f"unknown metric {name!r}; choose from {', '.join(sorted(_METRICS))}")
    if radius is not None and metric.kind != "dtw":
        raise ValueError(f"radius applies to metric='dtw', not to {name!r}")
    if metric.kind == "minkowski":
        if not (isinstance(p, Real) and p >= 1):
            raise ValueError(f"minkowski needs p >= 1, not {p!r}")
        return Metric(_MINKOWSKI_ALIASES.get(p, "minkowski"), float(p))
    if p != 2:
        raise ValueError(f"p applies to metric='minkowski', not to {name!r}")
    return metric if radius is None else metric._replace(radius=_parse_radius(radius))


def _parse_radius(radius: object) -> int | Fraction:
    if isinstance(radius, Integral) and not isinstance(radius, bool) and int(radius) >= 0:
        return int(radius)
    # A fraction, because in floating point 7% of 100 rounds up to 8.
    percent = isinstance(radius, str) and re.fullmatch(r" *(\d{1,3}(\.\d{1,6})?) *% *", radius)
    if percent and Fraction(percent[1]) <= 100:
        return Fraction(percent[1]) / 100
    raise ValueError(
        f"radius must be a number of samples (30) or a percentage up to 100 ('7%'), not {radius!r}"
    )
