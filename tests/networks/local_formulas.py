"""The locally connected layer as a plain float64 loop, and seeded cases to compare with it."""

from typing import NamedTuple

import numpy as np

L, A = 1.0507, 1.6732


def _logistic(z):
    return np.exp(-np.logaddexp(0, -z))


def _leaky(a):
    return lambda z: np.where(z > 0, z, a * z), lambda y: np.where(y > 0, 1, a)


# Each activation, and its slope as a function of its result.
ACTIVATIONS = {
    "linear": _leaky(1),
    "relu": _leaky(0),
    "leaky": _leaky(0.1),
    "relie": _leaky(0.01),
    "ramp": (lambda z: np.maximum(z, 0) + 0.1 * z, lambda y: np.where(y > 0, 1.1, 0.1)),
    "logistic": (_logistic, lambda y: y * (1 - y)),
    "loggy": (lambda z: 2 * _logistic(z) - 1, lambda y: (1 - y**2) / 2),
    "tanh": (np.tanh, lambda y: 1 - y**2),
    "elu": (lambda z: np.where(z >= 0, z, np.expm1(-abs(z))), lambda y: np.where(y >= 0, 1, y + 1)),
    "selu": (
        lambda z: L * np.where(z >= 0, z, A * np.expm1(-abs(z))),
        lambda y: np.where(y >= 0, L, y + L * A),
    ),
    "hardtan": (lambda z: np.clip(z, -1, 1), lambda y: 1.0 * (abs(y) < 1)),
    "lhtan": (
        lambda z: np.select([z < 0, z > 1], [0.001 * z, 1 + 0.001 * (z - 1)], z),
        lambda y: np.where((y > 0) & (y < 1), 1, 0.001),
    ),
    "plse": (
        lambda z: np.select([z < -4, z > 4], [0.01 * (z + 4), 1 + 0.01 * (z - 4)], z / 8 + 0.5),
        lambda y: np.where((y >= 0) & (y <= 1), 1 / 8, 0.01),
    ),
    "stair": (
        lambda z: np.floor(z / 2) + np.where(np.floor(z) % 2 == 1, z - np.floor(z), 0),
        lambda y: 1.0 * (y != np.floor(y)),
    ),
}


class Case(NamedTuple):
    x: tuple  # batch, channels, height, width
    filters: int
    window: tuple
    stride: tuple = (1, 1)
    padding: tuple = ((0, 0), (0, 0))
    dilation: tuple = (1, 1)
    activation: str = "linear"

    def __str__(self):
        return "-".join(map(str, ["x".join(map(str, self.x)), self.filters, self.activation]))

    @property
    def settings(self):
        return {name: getattr(self, name) for name in self._fields[3:]}

    @property
    def output(self):
        axes = zip(self.x[2:], self.window, self.stride, self.padding, self.dilation)
        return tuple((size + sum(p) - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)

    def arrays(self, seed=0):
        """x, weight, bias and dy, scaled so that outputs are of order 1."""
        random, one = np.random.default_rng(seed), (self.x[1], *self.window)
        y = (self.x[0], self.filters, *self.output)
        shapes = self.x, (*self.output, self.filters, *one), y[1:], y
        x, weight, bias, dy = (random.standard_normal(shape, np.float32) for shape in shapes)
        return x, weight / np.float32(np.sqrt(np.prod(one))), bias, dy

    def _padded(self, x):
        return np.pad(x.astype(np.float64), ((0, 0), (0, 0), *self.padding))

    def _windows(self):
        for position in np.ndindex(self.output):
            axes = zip(position, self.window, self.stride, self.dilation)
            yield *position, (..., *(slice(i * s, i * s + k * d, d) for i, k, s, d in axes))

    def forward(self, x, weight, bias):
        padded, z = self._padded(x), np.empty((len(x), self.filters, *self.output))
        for i, j, window in self._windows():
            z[:, :, i, j] = np.einsum("ncuv,fcuv->nf", padded[window], weight[i, j])
        return ACTIVATIONS[self.activation][0](z if bias is None else z + bias)

    def backward(self, dy, x, weight, y):
        g = dy.astype(np.float64) * ACTIVATIONS[self.activation][1](y.astype(np.float64))
        padded = self._padded(x)
        dx, dweight = np.zeros_like(padded), np.empty(weight.shape)
        for i, j, window in self._windows():
            dweight[i, j] = np.einsum("nf,ncuv->fcuv", g[:, :, i, j], padded[window])
            dx[window] += np.einsum("nf,fcuv->ncuv", g[:, :, i, j], weight[i, j])
        (top, _), (left, _) = self.padding
        return dx[:, :, top : top + x.shape[2], left : left + x.shape[3]], dweight, g.sum(0)


def assert_close(actual, expected, tolerance=1e-5):
    """Every value is within the tolerance, as a share of the largest one."""
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    limit = tolerance * abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False)


def assert_close_by_norm(actual, expected, tolerance=2e-3):
    assert actual.shape == expected.shape
    assert np.linalg.norm(np.asarray(actual) - expected) <= tolerance * np.linalg.norm(expected)
