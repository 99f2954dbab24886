"""The yardsticks: each metric's direct formula in float64."""

import numpy as np
from scipy.spatial import distance

LOCKSTEP = [
    {"metric": "cityblock"},
    {"metric": "euclidean"},
    {"metric": "sqeuclidean"},
    {"metric": "chebyshev"},
    {"metric": "minkowski", "p": 3},
    {"metric": "minkowski", "p": 1.7},
    {"metric": "cosine"},
    {"metric": "correlation"},
]
ANGULAR = LOCKSTEP[-2:]
EVERY = [*LOCKSTEP, {"metric": "dtw"}, {"metric": "dtw", "radius": 3}]


def name(options):
    return "-".join(map(str, options.values()))


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def z_normalised(series):
    series = np.asarray(series, np.float64)
    return (series - series.mean(-1, keepdims=True)) / series.std(-1, keepdims=True)


def dtw(x, y, radius=None):
    x, y = np.atleast_2d(x).astype(np.float64), np.atleast_2d(y).astype(np.float64)
    n, m = x.shape[1], y.shape[1]
    radius = max(n, m) if radius is None else radius
    above = [0.0] + [np.inf] * m
    for i in range(n):
        costs, row = ((y - x[:, i, None]) ** 2).sum(0).tolist(), [np.inf] * (m + 1)
        for j in range(max(0, i - radius - max(n - m, 0)), min(m, i + radius + max(m - n, 0) + 1)):
            row[j + 1] = costs[j] + min(above[j], above[j + 1], row[j])
        above = row
    return np.sqrt(above[m])


def expected(X, Y, metric, **options):
    if metric == "dtw":
        return np.array([[dtw(x, y, **options) for y in Y] for x in X])
    X, Y = (np.asarray(side, np.float64).reshape(len(side), -1) for side in (X, Y))
    return distance.cdist(X, Y, metric, **options)


def assert_close(actual, wanted, metric="euclidean"):
    """To the promised error: relative, but absolute for cosine and correlation. NaN fails."""
    assert actual.shape == np.shape(wanted)
    error = 1e-5 if actual.dtype == np.float32 else 1e-12
    rtol, atol = (0, error) if metric in ("cosine", "correlation") else (error, 0)
    np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=atol, equal_nan=False)


def assert_identical(actual, wanted):
    """Equal to the bit, with NaN in the same places."""
    np.testing.assert_array_equal(actual, wanted, strict=True)
