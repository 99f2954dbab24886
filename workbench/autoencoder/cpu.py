"""The autoencoder's arithmetic on the CPU.

Everything is laid out by item, W2 and the batch included, and each thread owns a range of items.
It takes them a chunk at a time through logits, loss, both gradients and the update, so the chunk
stays in cache and the batch x items output never exists.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy import float32, uint32
from scipy.sparse import csr_array
from scipy.special import expit, logsumexp

from workbench.autoencoder.ranking import best_unseen, row_blocks
from workbench.autoencoder.rows import with_ones
from workbench.autoencoder.settings import Settings
from workbench.runtime.cpu import run_parallel, thread_count, timed
from workbench.training import Optimizer
from workbench.training.cpu import (
    ONE,
    ZERO,
    Update,
    exp_negative,
    kernel,
    log1p_unit,
    plan_update,
    serial_blas,
    update,
)

CHUNK = 256  # items
LARGEST_CELL_LOSS = float32(-np.log(1e-12))

# A batch by item: where each item's entries start, their rows, and their inputs after the noise.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class CpuEngine:
    """See `AutoencoderEngine`."""

    def __init__(self, settings: Settings, optimizer: Optimizer) -> None:
        self._settings = settings
        self._layers = ["", *optimizer.slots]
        items, hidden = settings.items, settings.hidden
        self._shapes = {
            "W1": (items, hidden),
            "b1": (hidden,),
            "W2": (items, hidden),
            "b2": (items,),
        }
        self._state = {
            name: np.zeros((len(self._layers), np.prod(shape)), float32)
            for name, shape in self._shapes.items()
        }
        margins = settings.one_target, settings.zero_target, settings.one_scale, settings.zero_scale
        self._margins = tuple(map(float32, margins))
        self._snapshots: dict[str, dict[str, np.ndarray]] = {}
        self._loss = self._regularization = 0.0
        threads = min(thread_count(), -(-items // CHUNK))
        self._ranges = list(pairwise(items * part // threads for part in range(threads + 1)))

    def _view(self, name: str) -> np.ndarray:
        parameter, _, slot = name.partition(".")
        array = self._state[parameter][self._layers.index(slot)].reshape(self._shapes[parameter])
        return array.T if parameter == "W2" else array

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self._view(name)[...] = array

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self._view(name).copy() for name in names}

    @timed("snapshot")
    def snapshot(self, slot: str) -> None:
        if slot not in self._snapshots:
            self._snapshots[slot] = {name: np.empty_like(a) for name, a in self._state.items()}
        for name, array in self._state.items():
            self._snapshots[slot][name][...] = array

    def restore(self, slot: str) -> None:
        for name, array in self._state.items():
            array[...] = self._snapshots[slot][name]

    def bind(self, matrix: csr_array, keep: np.ndarray | None = None) -> None:
        self._matrix = matrix
        self._keep = np.empty(0, bool) if keep is None else keep

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        self._order, self._noise_key = order, int(noise_key)

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        size = self._settings.batch_size
        # Divergence is for the loop to report, from the loss.
        with serial_blas(), np.errstate(all="ignore"):
            for done, batch in enumerate(range(first_batch, first_batch + count)):
                rows = self._order[batch * size : (batch + 1) * size]
                self._step(rows, plan_update(optimizer, step + done, len(rows)))

    def collect(self) -> tuple[float, float]:
        totals = self._loss, self._regularization
        self._loss = self._regularization = 0.0
        return totals

    def _over_items(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return run_parallel(lambda items: function(*items, *arguments), self._ranges)

    def _activate(self, sums: np.ndarray) -> np.ndarray:
        sums += self._view("b1")
        if self._settings.activation == "tanh":
            return np.tanh(sums)
        return ONE / (ONE + np.exp(-np.maximum(sums, -40)))  # clear of subnormal numbers

    def _step(self, rows: np.ndarray, plan: Update) -> None:
        settings, state, matrix = self._settings, self._state, self._matrix
        with timed("load_noisy_batch"):
            lengths = (matrix.indptr[rows + 1] - matrix.indptr[rows]).astype(float32)
            inputs = self._input_scales(lengths) / float32(1 - settings.noise)
            noise = self._keep, self._noise_key, int(settings.noise * 2**32)
            batch = _load_batch(matrix.indptr, matrix.indices, rows, settings.items, inputs, *noise)
        with timed("encode"):
            hidden = self._activate(_encode(self._view("W1"), batch, len(rows)))

        log_totals = np.empty(0, float32)
        if settings.loss == "multinomial":
            with timed("softmax_normalizer"):
                parts = self._over_items(_log_totals, self._view("W2").T, self._view("b2"), hidden)
                log_totals = np.logaddexp.reduce(parts).astype(float32)
        with timed("decode_and_update"):
            bias_gradient = np.empty(settings.items, float32)
            targets = batch, self._margins, lengths, log_totals
            arguments = state["W2"], self._view("b2"), hidden, *targets, plan, bias_gradient
            deltas, losses, penalties = zip(*self._over_items(_decode, *arguments), strict=True)
            update(state["b2"], 0, bias_gradient, plan.for_biases())

        with timed("hidden_delta"):
            delta = sum(deltas[1:], deltas[0])
            if settings.sparsity:
                p, beta = settings.sparsity
                mean = hidden.mean(axis=0, dtype=np.float64).clip(1e-6, 0.999999)
                delta += (beta * ((1 - p) / (1 - mean) - p / mean)).astype(float32)
            delta *= 1 - hidden**2 if settings.activation == "tanh" else hidden * (1 - hidden)
        with timed("update_encoder"):
            update(state["b1"], 0, delta.sum(axis=0), plan.for_biases())
            penalty = sum(self._over_items(_update_encoder, state["W1"], delta, batch, plan))
        self._loss += sum(losses)
        self._regularization += len(rows) * (penalty + sum(penalties))

    def _input_scales(self, lengths: np.ndarray) -> np.ndarray:
        if self._settings.normalize:
            return 1 / np.sqrt(np.maximum(lengths, 1), dtype=float32)
        return np.ones(len(lengths), float32)

    @timed("logits")
    def logits(self, matrix: csr_array) -> np.ndarray:
        sums = with_ones(matrix) @ self._view("W1")
        sums *= self._input_scales(np.diff(matrix.indptr))[:, None]
        logits = self._activate(sums) @ self._view("W2")
        logits += self._view("b2")
        return logits

    def top_items(
        self, matrix: csr_array, k: int, seen: csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        items = np.empty((matrix.shape[0], k), np.int32)
        scores = np.empty(items.shape, float32)
        for block in row_blocks(matrix):
            logits = self.logits(matrix[block])
            items[block] = best_unseen(logits, k, seen[block])
            best = np.take_along_axis(logits, items[block], axis=1)
            if self._settings.loss == "marginal":
                scores[block] = expit(best)
            else:
                scores[block] = np.exp(best - logsumexp(logits, axis=1, keepdims=True))
        return items, scores


@kernel
def _mix(value: int) -> int:
    h = uint32(value)
    h = uint32((h ^ (h >> 16)) * 0x85EBCA6B)
    h = uint32((h ^ (h >> 13)) * 0xC2B2AE35)
    return int(h ^ (h >> 16))


@kernel
def _load_batch(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    items: int,
    inputs: np.ndarray,
    keep: np.ndarray,
    noise_key: int,
    threshold: int,
) -> Batch:
    """A counting sort of the rows' entries by item. Dropped entries stay, as they are targets."""
    starts = np.zeros(items + 2, np.int32)
    for row in rows:
        for item in indices[indptr[row] : indptr[row + 1]]:
            starts[item + 2] += 1
    for item in range(items):
        starts[item + 2] += starts[item + 1]
    places, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], float32)
    for place, row in enumerate(rows):
        row_key = _mix(noise_key + row)
        for entry in range(indptr[row], indptr[row + 1]):
            item = indices[entry]
            stays = keep[entry] if len(keep) else _mix(row_key + item * 0x9E3779B9) >= threshold
            to = starts[item + 1]
            places[to], values[to] = place, inputs[place] if stays else ZERO
            starts[item + 1] += 1
    return starts, places, values


@kernel
def _add_scaled(total: np.ndarray, scale: float32, vector: np.ndarray) -> None:
    if scale:
        for i in range(len(total)):
            total[i] += scale * vector[i]


@kernel
def _encode(weights: np.ndarray, batch: Batch, rows: int) -> np.ndarray:
    starts, places, values = batch
    sums = np.zeros((rows, weights.shape[1]), float32)
    for item in range(len(weights)):
        for entry in range(starts[item], starts[item + 1]):
            _add_scaled(sums[places[entry]], values[entry], weights[item])
    return sums


@kernel
def _update_encoder(
    first: int, last: int, state: np.ndarray, delta: np.ndarray, batch: Batch, plan: Update
) -> float:
    starts, places, values = batch
    width = delta.shape[1]
    chunk = max(1, 2048 // width)
    buffer = np.empty(chunk * width, float32)
    penalty = 0.0
    for start in range(first, last, chunk):
        count = min(chunk, last - start)
        buffer.fill(0)
        for i in range(count):
            for entry in range(starts[start + i], starts[start + i + 1]):
                _add_scaled(
                    buffer[i * width : (i + 1) * width], values[entry], delta[places[entry]]
                )
        penalty += update(state, start * width, buffer[: count * width], plan)
    return penalty


@kernel
def _log_totals(
    first: int, last: int, weights: np.ndarray, biases: np.ndarray, hidden: np.ndarray
) -> np.ndarray:
    """Each row's log of the sum of exp(logit) over a range of items."""
    rows = len(hidden)
    buffer, result = np.empty((CHUNK, rows), float32), np.full(rows, -np.inf)
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        logits = np.dot(weights[start:stop], hidden.T, buffer[: stop - start])
        peaks, totals = np.full(rows, -np.inf, float32), np.zeros(rows, float32)
        for i, bias in enumerate(biases[start:stop]):
            for row in range(rows):
                peaks[row] = max(peaks[row], logits[i, row] + bias)
        for i, bias in enumerate(biases[start:stop]):
            for row in range(rows):
                totals[row] += exp_negative(logits[i, row] + bias - peaks[row])
        for row in range(rows):
            result[row] = np.logaddexp(result[row], peaks[row] + np.log(np.float64(totals[row])))
    return result


@kernel
def _marginal(
    cells: np.ndarray, bias: float32, ones: np.ndarray, margins: tuple[float32, ...]
) -> tuple[float32, float32]:
    """Turns one item's products into deltas. Returns the sums of the losses and of the deltas."""
    one_target, zero_target, one_scale, zero_scale = margins
    loss = total = ZERO
    for row in range(len(cells)):
        one = ones[row] > 0
        wrong = -(cells[row] + bias) if one else cells[row] + bias  # the wrong answer's logit
        tail = exp_negative(-abs(wrong))
        miss = (ONE if wrong > 0 else tail) / (ONE + tail)
        inactive = miss <= (ONE - one_target if one else zero_target)
        scale = ZERO if inactive else one_scale if one else zero_scale
        softplus = (ZERO if wrong < 0 else wrong) + log1p_unit(tail)
        loss += scale * (LARGEST_CELL_LOSS if softplus > LARGEST_CELL_LOSS else softplus)
        cells[row] = -scale * miss if one else scale * miss
        total += cells[row]
    return loss, total


@kernel
def _multinomial(
    cells: np.ndarray, bias: float32, ones: np.ndarray, lengths: np.ndarray, log_totals: np.ndarray
) -> tuple[float32, float32]:
    """Does for the softmax what `_marginal` does for the sigmoid."""
    loss = total = ZERO
    for row in range(len(cells)):
        log_share = cells[row] + bias - log_totals[row]
        loss -= ones[row] * log_share
        cells[row] = lengths[row] * exp_negative(log_share) - ones[row]
        total += cells[row]
    return loss, total


@kernel
def _decode(
    first: int,
    last: int,
    state: np.ndarray,
    biases: np.ndarray,
    hidden: np.ndarray,
    batch: Batch,
    margins: tuple[float32, ...],
    lengths: np.ndarray,
    log_totals: np.ndarray,
    plan: Update,
    bias_gradient: np.ndarray,
) -> tuple[np.ndarray, float, float]:
    """Trains W2 on a range of items. Given `log_totals`, the loss is the multinomial one.

    Returns the range's share of the hidden layer's gradient, the loss and the regularisation.
    """
    starts, places, _ = batch
    rows, width = hidden.shape
    weights = state[0].reshape(len(biases), width)
    buffer, gradient = np.empty((CHUNK, rows), float32), np.empty((CHUNK, width), float32)
    back, share = np.zeros((rows, width), float32), np.empty((rows, width), float32)
    ones = np.zeros(rows, float32)  # one item's targets
    loss = penalty = 0.0
    for start in range(first, last, CHUNK):
        chunk = weights[start : min(start + CHUNK, last)]
        cells = np.dot(chunk, hidden.T, buffer[: len(chunk)])
        for item in range(start, start + len(chunk)):
            column, bias = cells[item - start], biases[item]
            for entry in range(starts[item], starts[item + 1]):
                ones[places[entry]] = ONE
            if len(log_totals):
                part, bias_gradient[item] = _multinomial(column, bias, ones, lengths, log_totals)
            else:
                part, bias_gradient[item] = _marginal(column, bias, ones, margins)
            loss += np.float64(part)
            for entry in range(starts[item], starts[item + 1]):
                ones[places[entry]] = ZERO
        _add_scaled(back.ravel(), ONE, np.dot(cells.T, chunk, share).ravel())
        chunk_gradient = np.dot(cells, hidden, gradient[: len(chunk)])
        penalty += update(state, start * width, chunk_gradient.ravel(), plan)
    return back, loss, penalty
