"""The autoencoder's engine on the CPU. Each thread owns a range of items."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy import float32
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from workbench.autoencoder import cpu_kernels as kernels
from workbench.autoencoder.settings import Settings
from workbench.io.interactions import with_ones
from workbench.runtime.cpu import run_parallel, thread_count, timed
from workbench.runtime.sizes import ceil_div, spans
from workbench.training import Optimizer
from workbench.training.cpu import ONE, Update, update
from workbench.training.cpu_engine import CpuTrainer

# The softmax needs the output twice. Up to this many cells it is kept; beyond, it is made again.
KEPT_CELLS = 2**24
RANKED_ROWS = 32, 256  # the fewest and the most that one thread takes at a time


class CpuEngine(CpuTrainer):
    """See `AutoencoderEngine`."""

    def __init__(self, settings: Settings, optimizer: Optimizer) -> None:
        self._settings = settings
        items, hidden = settings.items, settings.hidden
        shapes = {"W1": (items, hidden), "b1": (hidden,), "W2": (items, hidden), "b2": (items,)}
        super().__init__(shapes, optimizer, settings.batch_size)
        margins = settings.one_target, settings.zero_target, settings.one_scale, settings.zero_scale
        self._margins = tuple(map(float32, margins))
        cells = items * settings.batch_size
        kept = settings.loss == "multinomial" and cells <= KEPT_CELLS
        self._products = np.empty(cells if kept else 0, float32)
        threads = min(thread_count(), ceil_div(items, kernels.CHUNK))
        self._ranges = list(pairwise(items * part // threads for part in range(threads + 1)))

    def _view(self, name: str) -> np.ndarray:
        array = super()._view(name)
        return array.T if name.startswith("W2") else array

    def bind(self, matrix: csr_array, keep: np.ndarray | None = None) -> None:
        self._matrix = matrix
        self._keep = np.empty(0, bool) if keep is None else keep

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
            batch = kernels.load_batch(
                matrix.indptr, matrix.indices, rows, settings.items, inputs, *noise
            )
        with timed("encode"):
            parts = self._over_items(kernels.encode, self._view("W1"), batch, len(rows))
            hidden = self._activate(sum(parts[1:], parts[0]))

        weights, biases, totals = self._view("W2").T, self._view("b2"), np.empty(0, float32)
        products = self._products[: settings.items * len(rows)].reshape(-1, len(rows))
        if settings.loss == "multinomial":
            with timed("softmax_normalizer"):
                parts = self._over_items(kernels.log_totals, weights, biases, hidden, products)
                totals = np.logaddexp.reduce(parts).astype(float32)
        with timed("decode_and_update"):
            bias_gradient = np.empty(settings.items, float32)
            loss = batch, self._margins, (lengths, totals, products)
            parts = self._over_items(
                kernels.decode, state["W2"], biases, hidden, *loss, plan, bias_gradient
            )
            deltas, losses, penalties = zip(*parts, strict=True)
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
            penalty = sum(self._over_items(kernels.update_encoder, state["W1"], delta, batch, plan))
        self._loss += sum(losses)
        self._regularization += len(rows) * (penalty + sum(penalties))

    def _input_scales(self, lengths: np.ndarray) -> np.ndarray:
        if self._settings.normalize:
            return 1 / np.sqrt(np.maximum(lengths, 1), dtype=float32)
        return np.ones(len(lengths), float32)

    def _clean_hidden(self, matrix: csr_array) -> np.ndarray:
        sums = with_ones(matrix) @ self._view("W1")
        return self._activate(sums * self._input_scales(np.diff(matrix.indptr))[:, None])

    @timed("scores")
    def scores(self, matrix: csr_array) -> np.ndarray:
        logits = self._clean_hidden(matrix) @ self._view("W2")
        logits += self._view("b2")
        if self._settings.loss == "multinomial":
            return softmax(logits, axis=1)
        with np.errstate(over="ignore"):  # in place, which is four times as fast as SciPy's expit
            np.exp(np.negative(logits, logits), logits)
        return np.reciprocal(np.add(logits, 1, logits), logits)

    @timed("top_items")
    def top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        layer = self._view("W2").T, self._view("b2")

        def rank(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            hidden = self._clean_hidden(seen := matrix[rows])
            logits, items = kernels.best_unseen(*layer, hidden, seen, k)
            items[np.isnan(logits)] = -1
            if self._settings.loss == "marginal":
                return items, expit(logits)
            totals = kernels.log_totals(0, seen.shape[1], *layer, hidden, np.empty((0, 0), float32))
            return items, np.exp(logits - totals[:, None], dtype=float32)

        (fewest, most), users = RANKED_ROWS, matrix.shape[0]
        tasks = thread_count() * ceil_div(users, most * thread_count())  # as many for each thread
        items, scores = zip(*run_parallel(rank, spans(users, max(ceil_div(users, tasks), fewest))))
        return np.concatenate(items), np.concatenate(scores)
