"""Ranking metrics, as the Mult-VAE paper (Liang et al., 2018) defines them."""

import math
import re
import threading
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from workbench.autoencoder.ranking import Recommender, Scorer
from workbench.autoencoder.rows import Rows, as_rows
from workbench.training.cpu import kernel
from workbench.training.loop import heeding

METRICS = ("recall@20", "ndcg@100", "precision@10", "coverage")
BLOCK_RANKS = 2**22  # places in users' lists held at once


def evaluate(
    model: Any,
    train: Any,
    test: Any,
    metrics: str | Iterable[str] = METRICS,
    per_user: bool = False,
) -> pd.DataFrame:
    """Shows the model each user's `train` items, and looks for their `test` items in its ranking.

    `model` is an Autoencoder, Popularity, or any function from sparse rows to dense scores.
    `metrics` are recall@k, ndcg@k, precision@k and coverage@k (the share of the catalogue that is
    in someone's top k; plain "coverage" has k = 10). Users with no test item are left out.
    Returns each metric's mean and standard error, or with `per_user` a row for each user.
    """
    if not isinstance(model, Recommender):
        if not callable(model):
            raise TypeError(
                f"model must be a recommender or a function, not {type(model).__name__}"
            )
        model = Scorer(model, as_rows(train))
    evaluation = Evaluation(model._rows(train), as_rows(test), metrics)
    values, coverage = evaluation.measure(model)
    table = pd.DataFrame(values, index=evaluation.users.rename("user"))
    if per_user:
        return table
    summary = pd.DataFrame({"mean": {**table.mean(), **coverage}, "stderr": table.sem()})
    return summary.reindex(pd.Index(list(evaluation.metrics), name="metric"))


class Evaluation:
    """Held-out data, checked and cut up once, so that a fit can measure it at every epoch."""

    def __init__(
        self,
        given: Rows,
        held_out: Rows,
        metrics: str | Iterable[str],
        most_users: float = math.inf,
    ) -> None:
        names = [metrics] if isinstance(metrics, str) else metrics
        self.metrics = {name: _parse(name) for name in names}
        if not self.metrics:
            raise ValueError("metrics is empty")
        wanted = held_out.beside(given).matrix
        (scored,) = np.nonzero(np.diff(wanted.indptr))
        if not len(scored):
            raise ValueError("no user has a held-out item to score")
        self.users = given.user_ids[scored]
        self._items = wanted.shape[1]
        self._depth = min(max(k for _, k in self.metrics.values()), self._items)
        size = max(1, int(min(BLOCK_RANKS / self._depth, most_users)))
        blocks = np.split(scored, range(size, len(scored), size))
        self._blocks = [(given.matrix[block], wanted[block]) for block in blocks]
        repeats = sum(
            seen.astype(bool).multiply(held).count_nonzero() for seen, held in self._blocks
        )
        if repeats == wanted.nnz:
            raise ValueError("every held-out item is also given, and given items are never ranked")
        if repeats:
            warnings.warn(
                f"{repeats:,} held-out items are also given, so they count as misses", stacklevel=3
            )

    def measure(
        self, model: Recommender, stop: threading.Event | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """The metrics that each user has, and the coverages."""
        values: dict[str, list[np.ndarray]] = {}
        listed: dict[str, np.ndarray] = {}
        for given, wanted in heeding(stop, self._blocks):
            items, _ = model._top_items(given, self._depth)
            hits = _hits(items, wanted.indptr, wanted.indices, self._items)
            for name, (kind, k) in self.metrics.items():
                if kind == "coverage":  # the spare place takes the -1 of short lists
                    listed.setdefault(name, np.zeros(self._items + 1, bool))[items[:, :k]] = True
                else:
                    values.setdefault(name, []).append(
                        _score(kind, k, hits, np.diff(wanted.indptr))
                    )
        per_user = {name: np.concatenate(parts) for name, parts in values.items()}
        return per_user, {name: float(flags[:-1].mean()) for name, flags in listed.items()}


def _parse(name: str) -> tuple[str, int]:
    text = str(name).lower()
    match = re.fullmatch(r"(recall|ndcg|precision|coverage)@([1-9]\d*)", text)
    if text == "coverage":
        return text, 10
    if not match:
        raise ValueError(
            f"unknown metric {name!r}: use recall@k, ndcg@k, precision@k or coverage@k"
        )
    return match[1], int(match[2])


def _score(kind: str, k: int, hits: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    hits = hits[:, :k]
    possible = np.minimum(held_out, hits.shape[1])
    if kind == "ndcg":
        gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
        return np.einsum("uk,k->u", hits, gains) / np.cumsum(gains)[possible - 1]
    return hits.sum(axis=1) / (possible if kind == "recall" else k)


@kernel
def _hits(items: np.ndarray, indptr: np.ndarray, indices: np.ndarray, width: int) -> np.ndarray:
    hits = np.empty(items.shape, np.bool_)
    last_wanted_by = np.full(width + 1, -1, np.int32)  # the spare place answers for item -1
    for row in range(len(items)):
        for item in indices[indptr[row] : indptr[row + 1]]:
            last_wanted_by[item] = row
        for rank in range(items.shape[1]):
            hits[row, rank] = last_wanted_by[items[row, rank]] == row
    return hits
