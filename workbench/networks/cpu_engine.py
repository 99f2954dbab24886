"""A network's engine on the CPU: pooling, dropout, losses and updates, around cpu.py's layer."""

from typing import Any

import numpy as np
from numpy import float32
from scipy.special import softmax

from workbench.networks.cpu import backward, forward, transposed
from workbench.networks.geometry import Geometry
from workbench.networks.stages import Blueprint, Drop, Filters, Pool, Stage
from workbench.runtime.cpu import run_parallel, timed
from workbench.runtime.placement import is_by_column
from workbench.runtime.sizes import spans
from workbench.training import Optimizer
from workbench.training.cpu import ONE, ZERO, Update, kernel, mix, update
from workbench.training.cpu_engine import CpuTrainer

PREDICTED_VALUES = 2**20  # of the widest layer, at a time
UPDATED_VALUES = 2**17  # by one thread at a time


class CpuEngine(CpuTrainer):
    """See `NetworkEngine`."""

    def __init__(self, blueprint: Blueprint, optimizer: Optimizer) -> None:
        super().__init__(blueprint.shapes, optimizer, blueprint.batch_size)
        self._blueprint, self._stages = blueprint, blueprint.stages
        self._backward = blueprint.backward
        self.predicted_rows = 1 + PREDICTED_VALUES // max(blueprint.sizes)

    def bind(self, X: np.ndarray, targets: np.ndarray) -> None:
        self._X, self._targets = _row_by_row(X).reshape(-1, *self._blueprint.input_shape), targets

    @np.errstate(over="ignore", invalid="ignore")
    def outputs(self, X: np.ndarray, probabilities: bool = False) -> np.ndarray | None:
        result = np.empty((len(X), self._blueprint.outputs), float32)
        for rows in spans(len(X), self.predicted_rows):
            if not np.isfinite(x := _row_by_row(X[rows])).all():
                return None
            for stage in self._stages:
                x = x if isinstance(stage, Drop) else self._forward(stage, x)
            result[rows] = x.reshape(len(x), -1)
        result = softmax(result, axis=1) if probabilities else result
        return result if np.isfinite(result).all() else None

    def _plan(self, optimizer: Optimizer, step: int, rows: int) -> Update:
        factor = float32(self._blueprint.schedule.factor(step + 1))
        return super()._plan(optimizer, step, rows)._replace(factor=factor)

    def _step(self, rows: np.ndarray, plan: Update) -> None:
        values = [self._X[rows]]
        for number, stage in enumerate(self._stages):
            values.append(self._forward(stage, values[-1], rows, number))
        delta = self._loss_gradient(values[-1].reshape(len(rows), -1), self._targets[rows])
        for number in self._backward:
            stage, (x, y) = self._stages[number], values[number : number + 2]
            dy = delta.reshape(y.shape)
            if isinstance(stage, Drop):
                delta = self._forward(stage, dy, rows, number)
            elif isinstance(stage, Pool):
                with timed("pool_backward"):
                    delta = _pool(stage, x, dy)
            else:
                delta = self._learn(stage, dy, x, y, number != self._backward[-1], plan)

    def _forward(self, stage: Stage, x: np.ndarray, rows: Any = None, at: int = 0) -> np.ndarray:
        if isinstance(stage, Drop):
            with timed("dropout"):
                return _drop(x, rows, self._noise_key, at, stage.probability)
        x = x.reshape(len(x), *stage.layer.input_shape)
        if isinstance(stage, Pool):
            with timed("pool"):
                return _pool(stage, x)
        weight, bias, *_ = *map(self._view, stage.shapes), None
        return forward(stage.layer, stage.activation, x, weight, bias)

    def _loss_gradient(self, y: np.ndarray, targets: np.ndarray) -> np.ndarray:
        with timed("loss"):
            if self._blueprint.loss == "softmax":
                self._loss += _cross_entropy(y, targets, delta := np.empty_like(y))
            else:
                self._loss += float(np.square(delta := y - targets).sum(dtype=float)) / 2
        return delta

    def _learn(self, stage: Filters, dy: Any, x: Any, y: Any, need_dx: bool, plan: Update) -> Any:
        """Passes the gradient back through a layer, and then updates the layer."""
        x, weight = x.reshape(len(x), *stage.layer.input_shape), self._view(f"W{stage.name}")
        dx, *gradients = backward(stage.layer, stage.activation, dy, x, weight, y, need_dx)
        if stage.trainable:
            with timed("update"):
                for name, gradient, rule in zip(stage.shapes, gradients, (plan, plan.for_biases())):
                    self._regularization += len(x) * _update(self._state[name], gradient, rule)
        return dx


def _row_by_row(X: np.ndarray) -> np.ndarray:
    X = X.astype(float32, copy=False)
    return transposed(X.T) if X.ndim == 2 and is_by_column(X) else np.ascontiguousarray(X)


def _update(state: np.ndarray, gradient: Any, plan: Update) -> float:
    def part(start: int) -> float:
        return update(state, start, gradient.ravel()[start : start + UPDATED_VALUES], plan)

    return sum(run_parallel(part, range(0, gradient.size, UPDATED_VALUES)))


@kernel
def _cross_entropy(logits: np.ndarray, classes: np.ndarray, delta: np.ndarray) -> float:
    """In plain loops, as Numba takes 3 s to compile the same in terms of arrays."""
    loss = 0.0
    for row, truth in enumerate(classes):
        peak, total = logits[row, 0], ZERO
        for value in logits[row]:
            peak = max(peak, value)
        for value in logits[row]:
            total += np.exp(value - peak)
        total = np.log(total)
        for column, value in enumerate(logits[row]):  # -40 keeps clear of subnormal numbers
            delta[row, column] = np.exp(np.maximum(value - peak - total, float32(-40)))
        delta[row, truth] -= ONE
        loss += total - (logits[row, truth] - peak)
    return loss


@kernel
def _drop(x: np.ndarray, rows: np.ndarray, key: int, stage: int, probability: float) -> np.ndarray:
    y = x.copy()
    threshold, scale = int(probability * 2**32), float32(1 / (1 - probability))
    for row, values in zip(rows, y.reshape(len(y), -1)):
        row_key = mix(key + row)
        for v in range(len(values)):
            stays = mix(row_key + (v + (stage << 24)) * 0x9E3779B9) >= threshold
            values[v] = values[v] * scale if stays else ZERO
    return y


def _pool(stage: Pool, x: np.ndarray, dy: np.ndarray | None = None) -> np.ndarray:
    """y, or dx if given dy. Each column is one channel of one image, so that loops vectorise."""
    layer, planes = stage.layer, len(x) * stage.layer.channels
    image = transposed(x.reshape(planes, -1))
    if dy is None:
        y = np.empty((layer.positions, planes), float32)
        _pool_columns(layer, stage.maximum, image, y, y, False)
        return transposed(y).reshape(len(x), *layer.output_shape)
    dx = np.zeros_like(image)
    _pool_columns(layer, stage.maximum, image, transposed(dy.reshape(planes, -1)), dx, True)
    return transposed(dx).reshape(x.shape)


@kernel
def _pool_columns(layer: Geometry, maximum: bool, x: Any, y: Any, dx: Any, back: bool) -> None:
    """Fills y. Going back, y is a gradient instead, which it adds to dx."""
    planes = x.shape[1]
    found, winners = np.empty(planes, float32), np.empty(planes, np.int32)
    for position in range(len(y)):
        i, j = divmod(position, layer.output[1])
        top, left = i * layer.stride[0] - layer.padding[0], j * layer.stride[1] - layer.padding[1]
        top, bottom = max(top, 0), min(top + layer.window[0], layer.height)
        left, right = max(left, 0), min(left + layer.window[1], layer.width)
        share = ONE if maximum else ONE / float32((bottom - top) * (right - left))
        found.fill(-np.inf if maximum else 0)
        winners.fill(top * layer.width + left)
        for r in range(top, bottom):
            for pixel in range(r * layer.width + left, r * layer.width + right):
                for p in range(planes):
                    value = x[pixel, p]
                    if maximum:
                        wins = (value > found[p]) | np.isnan(value)
                        found[p] = value if wins else found[p]
                        winners[p] = np.int32(pixel) if wins else winners[p]
                    elif back:
                        dx[pixel, p] += y[position, p] * share
                    else:
                        found[p] += value
        for p in range(planes):
            if not back:
                y[position, p] = found[p] * share
            elif maximum:
                dx[winners[p], p] += y[position, p]
