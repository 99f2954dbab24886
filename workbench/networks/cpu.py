"""A layer on the CPU: its activation, and its products shared among the cores."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy import float32, maximum, minimum

from workbench.networks.cpu_kernels import COLUMNS, DWEIGHT, DX, FORWARD, walk, walk_directly
from workbench.networks.geometry import Geometry, Pair
from workbench.runtime.cpu import run_parallel, thread_count, timed
from workbench.runtime.cpu_vectors import transposer
from workbench.runtime.sizes import ceil_div

_SLICE = 1 << 15  # values that stay in cache between the steps of an activation
_TASK = 1 << 23  # multiplications that repay the waking of a thread
_NO_DWEIGHT = np.empty((0, 0, 0), float32)
_L, _LA = float32(1.0507), float32(1.0507 * 1.6732)


def _bent(low: float, high: float, slope: float, z: np.ndarray, scale: float = 1) -> np.ndarray:
    inner = z.clip(low, high)
    return scale * inner + slope * (z - inner)


def _either(condition: np.ndarray, high: float, low: float) -> np.ndarray:
    return maximum(condition * float32(high), float32(low))  # np.where is five times slower


# Each activation, and its slope as a function of its result.
_RULES: dict[str, tuple[Callable, Callable]] = {
    "linear": (lambda z: z, lambda y: 1),
    "relu": (lambda z: maximum(z, 0), lambda y: y > 0),
    "leaky": (lambda z: maximum(z, 0.1 * z), lambda y: _either(y > 0, 1, 0.1)),
    "relie": (lambda z: maximum(z, 0.01 * z), lambda y: _either(y > 0, 1, 0.01)),
    "ramp": (lambda z: maximum(z, 0) + 0.1 * z, lambda y: _either(y > 0, 1.1, 0.1)),
    "logistic": (lambda z: 1 / (1 + np.exp(-z)), lambda y: y * (1 - y)),
    "loggy": (lambda z: np.tanh(z / 2), lambda y: (1 - y * y) / 2),
    "tanh": (np.tanh, lambda y: 1 - y * y),
    "elu": (lambda z: maximum(z, np.expm1(minimum(z, 0))), lambda y: minimum(y, 0) + 1),
    "selu": (
        lambda z: _L * maximum(z, 0) + _LA * np.expm1(minimum(z, 0)),
        lambda y: np.where(y >= 0, _L, y + _LA),
    ),
    "hardtan": (lambda z: z.clip(-1, 1), lambda y: abs(y) < 1),
    "lhtan": (lambda z: _bent(0, 1, 0.001, z), lambda y: _either((y > 0) & (y < 1), 1, 0.001)),
    "plse": (
        lambda z: _bent(-4, 4, 0.01, z, 1 / 8) + 0.5,
        lambda y: _either((y >= 0) & (y <= 1), 1 / 8, 0.01),
    ),
    "stair": (lambda z: z // 2 + maximum(z % 2 - 1, 0), lambda y: y != np.floor(y)),
}


@timed("local_forward")
def forward(
    layer: Geometry, activation: str, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    y = np.empty((len(x), layer.filters * layer.positions), float32)
    direct, x = _is_direct(layer, len(x)), x.reshape(len(x), -1)
    z = y.T if direct else np.empty(y.shape[::-1], float32)
    _product(FORWARD, layer, x.T if direct else transposed(x), weight, z)
    biases = None if bias is None else bias.repeat(len(z) // bias.size)

    def finish(part: slice) -> None:
        sums = z[part] if biases is None else z[part] + biases[part, None]
        _transpose(_RULES[activation][0](sums), y[:, part], direct)

    _in_slices(finish, *z.shape)
    return y.reshape(len(x), *layer.output_shape)


@timed("local_backward")
def backward(
    layer: Geometry,
    activation: str,
    dy: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    y: np.ndarray,
    need_dx: bool,
    into: tuple[Any, ...] | None = None,
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    dx, dweight, dbias = into or (None, None, None)
    dy, y = dy.reshape(len(x), -1), y.reshape(len(x), -1)
    direct, sums = _is_direct(layer, len(x)), np.empty(y.shape[1], float32)
    g = np.empty(y.shape[::-1], float32, "F" if direct else "C")
    turned: Callable = np.transpose if direct else transposed

    def begin(part: slice) -> None:
        values = dy[:, part] * _RULES[activation][1](y[:, part])
        sums[part] = values.sum(0)
        _transpose(values, g[part], direct)

    _in_slices(begin, *g.shape)
    total = sums.reshape(*layer.bias_shape, -1).sum(-1)
    dbias = total if dbias is None else np.add(dbias, total.reshape(dbias.shape), dbias)

    image, add = turned(x.reshape(len(x), -1)), dweight is not None
    dweight = dweight if add else np.empty(layer.weight_shape, float32)
    _product(DWEIGHT, layer, image, weight, g, dweight, add)
    if need_dx:
        image = np.empty_like(image) if direct else image  # the view is of x
        image.fill(0)
        _product(DX, layer, image, weight, g)
        change = turned(image).reshape(x.shape)
        dx = change if dx is None else np.add(dx, change, dx)
    return dx if need_dx else None, dweight, dbias


def _is_direct(layer: Geometry, batch: int) -> bool:
    """Moving the batch last is not repaid if it fills no vector, or if pixels are hardly reused."""
    is_thin = layer.filters == 1 and layer.positions * layer.fan_in <= 2 * prod(layer.input_shape)
    return not layer.shared and (batch < 8 or is_thin)


def _in_slices(function: Callable[[slice], None], count: int, batch: int) -> None:
    def run(task: int) -> None:
        with np.errstate(all="ignore"):  # an overflow gives the limit, and NaN speaks for itself
            for start in starts[len(starts) * task // tasks : len(starts) * (task + 1) // tasks]:
                function(slice(start, start + starts.step))

    starts = range(0, count, 16 * ceil_div(_SLICE, 16 * batch))
    tasks = min(thread_count(), ceil_div(len(starts), 8))
    run_parallel(run, range(tasks))


def _transpose(source: np.ndarray, target: np.ndarray, direct: bool) -> None:
    if direct:
        target[...] = source.T
    else:
        transposer(source.dtype)(source, target)


def transposed(matrix: np.ndarray) -> np.ndarray:
    rows, columns = matrix.shape
    result, copy = np.empty((columns, rows), float32), transposer(matrix.dtype)
    if rows < columns:
        _in_slices(lambda part: copy(matrix[:, part], result[part]), columns, rows)
    else:
        _in_slices(lambda part: copy(matrix[part], result[:, part]), rows, columns)
    return result


def _product(
    role: int,
    layer: Geometry,
    image: np.ndarray,
    weight: np.ndarray,
    output: np.ndarray,
    dweight: np.ndarray = _NO_DWEIGHT,
    add: bool = False,
) -> None:
    shape, batch = (-1, layer.filters, layer.fan_in), image.shape[1]
    weight, dweight, columns = (
        weight.reshape(shape),
        dweight.reshape(shape),
        layer.positions * batch,
    )
    weight.flags.writeable = False  # or Numba would compile again for weights that are read-only
    if _is_direct(layer, batch):
        x, dx = image.T, image.T if role == DX else np.empty((batch, 0), float32)
        x.flags.writeable = False
        arrays = x, weight, output.T.reshape(batch, layer.filters, -1), dweight, dx
        tasks = min(thread_count(), ceil_div(columns * (shape[1] + 16) * shape[2], _TASK))
        run_parallel(
            lambda task: walk_directly(role, layer, arrays, add, task, tasks), range(tasks)
        )
        return
    image = image.reshape(layer.channels * layer.height, -1)
    output = output.reshape(layer.filters, -1)
    tasks = min(thread_count(), ceil_div(columns * (shape[1] + 16) * (shape[2] + 16), _TASK))
    run_parallel(
        lambda share: walk(role, layer, image, weight, output, dweight, add, *share),
        _shares(role, layer, len(weight), columns, tasks),
    )


@lru_cache(maxsize=256)
def _shares(role: int, layer: Geometry, sets: int, columns: int, tasks: int) -> list[list[Pair]]:
    """Each task's tiles, filters and taps. No sum is cut, so threads do not affect the bits."""
    per_set = ceil_div(columns // sets, COLUMNS)
    sizes = sets * per_set, layer.filters, layer.fan_in
    if role == FORWARD:
        axis, unit = (0, 1) if sizes[0] >= tasks else (1, 6)
    elif role == DWEIGHT:
        axis, unit = (0, per_set) if sets >= tasks else (2, 16)
    else:
        axis, unit = 2, layer.fan_in // layer.channels
    units = ceil_div(sizes[axis], unit)
    cuts = sorted({min(sizes[axis], units * task // tasks * unit) for task in range(tasks + 1)})
    return [
        [span if each == axis else (0, size) for each, size in enumerate(sizes)]
        for span in pairwise(cuts)
    ]
