"""The update rules on the CPU, and the other arithmetic that every model's CPU engine needs."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.core.codegen import get_host_cpu_features
from numpy import float32, uint32

from workbench.jit import cached_njit
from workbench.runtime.cpu_vectors import INNER, full, load, multiply_add, store
from workbench.training.optimizers import SLOTS, Optimizer

# Sums may be reordered, which lets loops vectorise, but NaN must survive to show divergence.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}}
kernel = cached_njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **_OPTIONS)
helper = njit(**INNER, **_OPTIONS)

SGD, MOMENTUM, NESTEROV, ADAGRAD, RMSPROP, ADAM = range(len(SLOTS))
ZERO, ONE = float32(0), float32(1)

# A product's tile is six rows of two registers. Its size has no effect on the result's bits.
_LANES = 32 if "+avx512f" in get_host_cpu_features() else 16
_DEPTH = 256  # of a panel, which stays in the level 1 cache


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
    factor: float32 = ONE  # on the finished step, so that the state does not depend on it

    def for_biases(self) -> "Update":
        return self._replace(weight_decay=ZERO, l1=ZERO)


def plan_update(optimizer: Optimizer, step: int, rows: int) -> Update:
    """`step` updates came before this one, whose gradient is a sum over `rows` rows."""
    rule, (mu, mu1) = optimizer.rule, optimizer.decays
    lr = optimizer.lr / (1 - mu ** (step + 1)) if rule == "adam" else optimizer.lr
    numbers = [1 / rows, lr, optimizer.weight_decay, optimizer.l1, mu, 1 - mu, mu1, 1 - mu1]
    return Update(list(SLOTS).index(rule), *map(float32, [*numbers, 1 / (1 - mu1 ** (step + 1))]))


@helper
def _flushed(value: float32, least: float) -> float32:
    """Decay would lead unused weights and their state into subnormal numbers, which are slow."""
    return ZERO if abs(value) < float32(least) else value


@kernel
def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool) -> None:
    """Writes or adds a @ b to the top of out. The rows of b and of out must be contiguous.

    For operands that are in cache, where BLAS would lose time by copying both of them.
    """
    scratch = np.empty((6 + min(len(b), _DEPTH), _LANES), float32)
    tile, panel, zero = scratch[:6], scratch[6:], full(ZERO, _LANES)
    for start in range(0, len(b), _DEPTH):
        steps = panel[: len(b) - start]
        for j in range(0, b.shape[1], _LANES):
            lanes = min(b.shape[1] - j, _LANES)
            for u in range(len(steps)):
                store(steps, u, 0, load(b, start + u, j, zero) if lanes == _LANES else zero, 1)
                for t in range(lanes % _LANES):
                    steps[u, t] = b[start + u, np.uint64(j + t)]
            for i in range(0, len(a), 6):
                _product(a, i, start, steps, tile)
                for r in range(min(6, len(a) - i)):
                    _put(tile, r, out, i + r, j, lanes, add or start > 0)


@helper
def _put(tile: np.ndarray, r: int, out: np.ndarray, i: int, j: int, lanes: int, add: bool) -> None:
    if lanes == _LANES:
        sums = load(tile, r, 0, full(ZERO, _LANES))
        store(out, i, j, sums + load(out, i, j, sums) if add else sums, 1)
    for t in range(lanes % _LANES):
        out[i, j + t] = tile[r, t] + out[i, j + t] if add else tile[r, t]


@helper
def _product(a: np.ndarray, i: int, start: int, panel: np.ndarray, tile: np.ndarray) -> None:
    """Six rows of a, from [i, start] on, times the panel."""
    zero, last = full(ZERO, _LANES), len(a) - 1
    i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
    i4, i5 = min(i + 4, last), min(i + 5, last)
    s0 = s1 = s2 = s3 = s4 = s5 = zero
    for u in range(len(panel)):
        step, t = load(panel, u, 0, zero), np.uint64(start + u)
        s0, s1 = multiply_add(step, a[i, t], s0), multiply_add(step, a[i1, t], s1)
        s2, s3 = multiply_add(step, a[i2, t], s2), multiply_add(step, a[i3, t], s3)
        s4, s5 = multiply_add(step, a[i4, t], s4), multiply_add(step, a[i5, t], s5)
    sums = s0, s1, s2, s3, s4, s5
    for r in range(6):
        store(tile, r, 0, sums[r], 1)


@kernel
def update(state: np.ndarray, start: int, g: np.ndarray, plan: Update) -> float:
    """Updates a run of one parameter, and returns its regularisation term before the update.

    The rows of `state` are the flattened parameter and its slots. `g` is the gradient from column
    `start` on, and is overwritten. It should be short enough to stay in cache.
    """
    rule, per_row, lr, l2, l1, v_kept, v_added, u_kept, u_added, u_correction, factor = plan
    stop, rate = start + len(g), factor * lr
    w, v, u = state[0, start:stop], state[min(1, len(state) - 1), start:stop], state[-1, start:stop]

    squares = sizes = ZERO
    for i in range(len(g)):
        squares += w[i] * w[i]
        sizes += abs(w[i])
        pull = l1 if w[i] > 0 else -l1 if w[i] < 0 else ZERO
        g[i] = _flushed(g[i] * per_row + l2 * w[i] + pull, 1e-15)

    if rule == SGD:
        for i in range(len(g)):
            w[i] -= rate * g[i]
    elif rule == MOMENTUM or rule == NESTEROV:  # noqa: SIM109
        look_ahead = v_kept if rule == NESTEROV else ZERO
        for i in range(len(g)):
            velocity = _flushed(v_kept * v[i] - lr * g[i], 1e-30)
            w[i] += factor * (velocity + look_ahead * (velocity - v[i]))
            v[i] = velocity
    elif rule == ADAGRAD or rule == RMSPROP:  # noqa: SIM109
        if rule == ADAGRAD:
            v_kept = v_added = ONE
        for i in range(len(g)):
            v[i] = _flushed(v_kept * v[i] + v_added * g[i] * g[i], 1e-35)
            w[i] -= rate * g[i] / np.sqrt(max(v[i], float32(1e-9)))
    else:
        for i in range(len(g)):
            mean = _flushed(v_kept * v[i] + v_added * g[i], 1e-30)
            square = _flushed(u_kept * u[i] + u_added * g[i] * g[i], 1e-35)
            w[i] -= rate * mean / (np.sqrt(square * u_correction) + float32(1e-8))
            v[i], u[i] = mean, square
    return float(0.5 * l2 * squares + l1 * sizes)


@helper
def mix(value: int) -> int:
    """The 32-bit finaliser of MurmurHash3."""
    h = uint32(value)
    h = uint32((h ^ (h >> 16)) * 0x85EBCA6B)
    h = uint32((h ^ (h >> 13)) * 0xC2B2AE35)
    return int(h ^ (h >> 16))


@helper
def exp_negative(x: float32) -> float32:
    """exp(x) for x <= 0, in a form that vectorises. Stops at exp(-40), clear of subnormals."""
    twos = (float32(-40) if x < float32(-40) else x) * float32(1 / np.log(2))
    nearest = np.rint(twos)
    r = (twos - nearest) * float32(np.log(2))
    q = r * r  # Estrin's scheme, as the length of the chain is what takes the time
    series = float32(1 / 24) + r * float32(1 / 120) + q * float32(1 / 720)
    series = ONE + r + q * (float32(1 / 2) + r * float32(1 / 6) + q * series)
    return series * np.int32((nearest + float32(127)) * float32(2**23)).view(float32)


@helper
def log1p_unit(x: float32) -> float32:
    """log(1 + x) for x in [0, 1], in a form that vectorises: the series of 2 artanh(s)."""
    s = x / (float32(2) + x)
    q = s * s
    series = float32(2 / 7) + q * (float32(2 / 9) + q * (float32(2 / 11) + q * float32(2 / 13)))
    return s * (float32(2) + q * (float32(2 / 3) + q * (float32(2 / 5) + q * series)))
