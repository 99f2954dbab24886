"""The update rules on the CPU, and the other arithmetic that every model's CPU engine needs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that Numba calls, so that it can be limited)
from numba import njit
from numpy import float32
from threadpoolctl import ThreadpoolController

from workbench.training.optimizers import SLOTS, Optimizer

# Sums may be reordered, which lets loops vectorise, but NaN must survive to show divergence.
kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

SGD, MOMENTUM, NESTEROV, ADAGRAD, RMSPROP, ADAM = range(len(SLOTS))
ZERO, ONE = float32(0), float32(1)

_blas_lock = threading.RLock()
_blas = cache(ThreadpoolController)


@contextmanager
def serial_blas() -> Iterator[None]:
    """For products made inside the thread pool, where BLAS's own threads would fight with ours."""
    with _blas_lock, _blas().limit(limits=1, user_api="blas"):
        yield


class Update(NamedTuple):
    """One step's numbers, in the form that `update` takes."""

    rule: int
    per_row: float32
    lr: float32
    weight_decay: float32
    l1: float32
    v_kept: float32
    v_added: float32
    u_kept: float32
    u_added: float32
    u_correction: float32

    def for_biases(self) -> "Update":
        return self._replace(weight_decay=ZERO, l1=ZERO)


def plan_update(optimizer: Optimizer, step: int, rows: int) -> Update:
    """`step` updates came before this one, whose gradient is a sum over `rows` rows."""
    rule, (mu, mu1) = optimizer.rule, optimizer.decays
    lr = optimizer.lr / (1 - mu ** (step + 1)) if rule == "adam" else optimizer.lr
    numbers = [1 / rows, lr, optimizer.weight_decay, optimizer.l1, mu, 1 - mu, mu1, 1 - mu1]
    return Update(list(SLOTS).index(rule), *map(float32, [*numbers, 1 / (1 - mu1 ** (step + 1))]))


@kernel
def _flushed(value: float32, least: float) -> float32:
    """Decay would lead unused weights and their state into subnormal numbers, which are slow."""
    return ZERO if abs(value) < float32(least) else value


@kernel
def update(state: np.ndarray, start: int, g: np.ndarray, plan: Update) -> float:
    """Updates a run of one parameter, and returns its regularisation term before the update.

    The rows of `state` are the flattened parameter and its slots. `g` is the gradient from column
    `start` on, and is overwritten. It should be short enough to stay in cache.
    """
    rule, per_row, lr, l2, l1, v_kept, v_added, u_kept, u_added, u_correction = plan
    stop = start + len(g)
    w, v, u = state[0, start:stop], state[min(1, len(state) - 1), start:stop], state[-1, start:stop]

    squares = sizes = ZERO
    for i in range(len(g)):
        squares += w[i] * w[i]
        sizes += abs(w[i])
        pull = l1 if w[i] > 0 else -l1 if w[i] < 0 else ZERO
        g[i] = _flushed(g[i] * per_row + l2 * w[i] + pull, 1e-15)

    if rule == SGD:
        for i in range(len(g)):
            w[i] -= lr * g[i]
    elif rule == MOMENTUM or rule == NESTEROV:  # noqa: SIM109
        look_ahead = v_kept if rule == NESTEROV else ZERO
        for i in range(len(g)):
            velocity = _flushed(v_kept * v[i] - lr * g[i], 1e-30)
            w[i] += velocity + look_ahead * (velocity - v[i])
            v[i] = velocity
    elif rule == ADAGRAD or rule == RMSPROP:  # noqa: SIM109
        if rule == ADAGRAD:
            v_kept = v_added = ONE
        for i in range(len(g)):
            v[i] = _flushed(v_kept * v[i] + v_added * g[i] * g[i], 1e-35)
            w[i] -= lr * g[i] / np.sqrt(max(v[i], float32(1e-9)))
    else:
        for i in range(len(g)):
            mean = _flushed(v_kept * v[i] + v_added * g[i], 1e-30)
            square = _flushed(u_kept * u[i] + u_added * g[i] * g[i], 1e-35)
            w[i] -= lr * mean / (np.sqrt(square * u_correction) + float32(1e-8))
            v[i], u[i] = mean, square
    return float(0.5 * l2 * squares + l1 * sizes)


@kernel
def exp_negative(x: float32) -> float32:
    """exp(x) for x <= 0, in a form that vectorises. Stops at exp(-40), clear of subnormals."""
    twos = (float32(-40) if x < float32(-40) else x) * float32(1 / np.log(2))
    nearest = np.rint(twos)
    r = (twos - nearest) * float32(np.log(2))
    series = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = ONE + r * (ONE + r * (float32(1 / 2) + r * (float32(1 / 6) + r * series)))
    return series * np.int32((nearest + float32(127)) * float32(2**23)).view(float32)


@kernel
def log1p_unit(x: float32) -> float32:
    """log(1 + x) for x in [0, 1], in a form that vectorises: the series of 2 artanh(s)."""
    s = x / (float32(2) + x)
    q = s * s
    series = float32(2 / 7) + q * (float32(2 / 9) + q * (float32(2 / 11) + q * float32(2 / 13)))
    return s * (float32(2) + q * (float32(2 / 3) + q * (float32(2 / 5) + q * series)))
