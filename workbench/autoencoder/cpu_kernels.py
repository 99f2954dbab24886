"""The loops behind the autoencoder's CPU engine.

Weights are items x hidden, W2 included. A kernel that takes `first` and `last` covers that range of
items, a chunk at a time so that it stays in cache, and threads run it on different ranges.
"""

import numpy as np
from numpy import float32
from scipy.sparse import csr_array

from workbench.runtime import topk_cpu
from workbench.runtime.cpu_vectors import transpose
from workbench.training import cpu
from workbench.training.cpu import ONE, ZERO, Update, helper, kernel, mix, multiply, update

CHUNK = 192  # items; fills a product's tiles either way round
LARGEST_CELL_LOSS = float32(-np.log(1e-12))

# A batch by item: where each item's entries start, their rows, and their inputs after the noise.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


@kernel
def load_batch(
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
        row_key = mix(noise_key + row)
        for entry in range(indptr[row], indptr[row + 1]):
            item = indices[entry]
            stays = keep[entry] if len(keep) else mix(row_key + item * 0x9E3779B9) >= threshold
            to = starts[item + 1]
            places[to], values[to] = place, inputs[place] if stays else ZERO
            starts[item + 1] += 1
    return starts, places, values


@helper
def _add_scaled(total: np.ndarray, scale: float32, vector: np.ndarray) -> None:
    if scale:
        for i in range(len(total)):
            total[i] += scale * vector[i]


@kernel
def encode(first: int, last: int, weights: np.ndarray, batch: Batch, rows: int) -> np.ndarray:
    starts, places, values = batch
    sums = np.zeros((rows, weights.shape[1]), float32)
    for item in range(first, last):
        for entry in range(starts[item], starts[item + 1]):
            _add_scaled(sums[places[entry]], values[entry], weights[item])
    return sums


@kernel
def update_encoder(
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
def log_totals(
    first: int,
    last: int,
    weights: np.ndarray,
    biases: np.ndarray,
    hidden: np.ndarray,
    products: np.ndarray,
) -> np.ndarray:
    """Each row's log of the sum of exp(logit). Fills `products` for `decode`, unless empty."""
    rows, turned = len(hidden), hidden.T.copy()
    cells, parts = np.empty((CHUNK, rows), float32), np.empty(rows, float32)
    peaks, totals = np.full(rows, -np.inf, float32), np.zeros(rows)
    for start in range(first, last, CHUNK):
        stop, earlier = min(start + CHUNK, last), peaks.copy()
        multiply(weights[start:stop], turned, cells, False)
        for i, bias in enumerate(biases[start:stop]):
            for row in range(rows):
                peaks[row] = max(peaks[row], cells[i, row] + bias)
        parts.fill(0)
        for i, bias in enumerate(biases[start:stop]):
            for row in range(rows):
                parts[row] += cpu.exp_negative(cells[i, row] + bias - peaks[row])
                if len(products):
                    products[start + i, row] = cells[i, row]
        for row in range(rows):
            totals[row] = totals[row] * cpu.exp_negative(earlier[row] - peaks[row]) + parts[row]
    return peaks + np.log(totals)


@helper
def _cell(
    wrong: float32, tail: float32, margin: float32, scale: float32
) -> tuple[float32, float32]:
    """A cell's loss and its slope, from the logit of the wrong answer and exp(-|that|)."""
    miss = (ONE if wrong > 0 else tail) / (ONE + tail)
    softplus = (ZERO if wrong < 0 else wrong) + cpu.log1p_unit(tail)
    scale = ZERO if miss <= margin else scale
    return scale * (LARGEST_CELL_LOSS if softplus > LARGEST_CELL_LOSS else softplus), scale * miss


@helper
def _marginal(
    cells: np.ndarray, bias: float32, ones: np.ndarray, margins: tuple, scratch: np.ndarray
) -> tuple[float32, float32]:
    """Turns one item's products into deltas. Returns the sums of the losses and of the deltas."""
    one_target, zero_target, one_scale, zero_scale = margins
    tails, one_deltas = scratch[0], scratch[1]
    loss = total = ZERO
    for row in range(len(cells)):  # a loop of its own, as two short chains overlap better than one
        cells[row] += bias
        tails[row] = cpu.exp_negative(-abs(cells[row]))
    for row in ones:
        part, one_deltas[row] = _cell(-cells[row], tails[row], ONE - one_target, one_scale)
        loss += part
        cells[row], tails[row] = -np.inf, ZERO  # a perfect zero, which adds nothing below
    for row in range(len(cells)):
        part, delta = _cell(cells[row], tails[row], zero_target, zero_scale)
        loss, total, cells[row] = loss + part, total + delta, delta
    for row in ones:
        cells[row] = -one_deltas[row]
        total += cells[row]
    return loss, total


@helper
def _multinomial(
    cells: np.ndarray, bias: float32, ones: np.ndarray, lengths: np.ndarray, log_totals: np.ndarray
) -> tuple[float32, float32]:
    """Does for the softmax what `_marginal` does for the sigmoid."""
    loss = total = ZERO
    for row in ones:
        loss += log_totals[row] - (cells[row] + bias)
    for row in range(len(cells)):
        cells[row] = lengths[row] * cpu.exp_negative(cells[row] + bias - log_totals[row])
        total += cells[row]
    for row in ones:
        cells[row] -= ONE
    return loss, total - float32(len(ones))


@kernel
def decode(
    first: int,
    last: int,
    state: np.ndarray,
    biases: np.ndarray,
    hidden: np.ndarray,
    batch: Batch,
    margins: tuple,
    softmax: tuple[np.ndarray, np.ndarray, np.ndarray],
    plan: Update,
    bias_gradient: np.ndarray,
) -> tuple[np.ndarray, float, float]:
    """Logits, loss, gradients and W2's update. With no softmax totals, the loss is marginal.

    Returns the range's share of the hidden layer's gradient, the loss and the regularisation.
    """
    starts, places, _ = batch
    lengths, totals, products = softmax
    rows, width = hidden.shape
    weights = state[0].reshape(len(biases), width)
    buffer, gradient = np.empty((CHUNK, rows), float32), np.empty((CHUNK, width), float32)
    back, turned = np.zeros((rows, width), float32), hidden.T.copy()
    scratch = np.empty((2, rows), float32)
    loss = penalty = 0.0
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        chunk = weights[start:stop]
        cells = products[start:stop] if len(products) else buffer[: len(chunk)]
        if not len(products):
            multiply(chunk, turned, cells, False)
        for item in range(start, stop):
            column, ones = cells[item - start], places[starts[item] : starts[item + 1]]
            if len(totals):
                part, bias_gradient[item] = _multinomial(
                    column, biases[item], ones, lengths, totals
                )
            else:
                part, bias_gradient[item] = _marginal(column, biases[item], ones, margins, scratch)
            loss += np.float64(part)
        multiply(cells.T, chunk, back, True)
        multiply(cells, hidden, gradient, False)
        penalty += update(state, start * width, gradient[: len(chunk)].ravel(), plan)
    return back, loss, penalty


def best_unseen(
    weights: np.ndarray, biases: np.ndarray, hidden: np.ndarray, seen: csr_array, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k highest logits and their items. Seen items come last, as NaN."""
    best, items = np.full((len(hidden), k), np.nan, float32), np.full((len(hidden), k), -1)
    places = seen.indptr[:-1].copy(), seen.indptr, seen.indices
    _offer_unseen(weights, biases, hidden, places, (best, items))
    topk_cpu.sort(best, items)
    return -best, items


@kernel
def _offer_unseen(
    weights: np.ndarray, biases: np.ndarray, hidden: np.ndarray, places: tuple, lists: tuple
) -> None:
    (rows, width), (next_seen, indptr, indices), (best, items) = hidden.shape, places, lists
    for start in range(0, len(weights), CHUNK):
        stop = min(start + CHUNK, len(weights))
        turned, chunk_biases = np.empty((width, stop - start), float32), biases[start:stop]
        costs = np.empty((rows, stop - start), float32)
        transpose(weights[start:stop], turned)
        multiply(hidden, turned, costs, False)
        for row in range(rows):
            for i in range(stop - start):
                costs[row, i] = -(costs[row, i] + chunk_biases[i])
            while next_seen[row] < indptr[row + 1] and indices[next_seen[row]] < stop:
                costs[row, indices[next_seen[row]] - start] = np.nan
                next_seen[row] += 1
        topk_cpu.offer(costs, best, items, start, -rows)
