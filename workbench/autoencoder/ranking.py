"""From scores to lists of recommendations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from workbench.autoencoder.rows import Rows, as_rows
from workbench.io.interactions import with_ones
from workbench.runtime.interop import host_view
from workbench.runtime.topk_cpu import smallest
from workbench.training.checks import whole
from workbench.training.cpu import kernel

BLOCK_SCORES = 2**23  # held at once


class Recommender(ABC):
    """Ranks a catalogue of items for any user, known or not, from the items they have seen."""

    items: pd.Index | None = None  # the catalogue's ids, unless it came as a bare matrix
    _width: int  # the size of the catalogue

    @abstractmethod
    def _top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's k best unseen columns (-1 pads a short list) and their scores."""

    def _rows(self, data: Any) -> Rows:
        return as_rows(data).over(self._width, self.items)

    def recommend(self, train: Any, k: int = 10, users: Any = None) -> pd.DataFrame:
        """The k best items that each user in `train` (or only those in `users`) has not seen.

        Columns: user, rank (from 1), item, score and, if the data has titles, title.
        """
        k = min(whole("k", k, 1), self._width)
        rows = self._rows(train) if users is None else self._rows(train).select(users)
        if rows.matrix.shape[0]:
            items, scores = self._top_items(rows.matrix, k)
        else:
            items, scores = np.empty((0, k), np.int32), np.empty((0, k), np.float32)
        listed = slice(None) if (items[:, -1] >= 0).all() else items.ravel() >= 0
        positions = items.ravel()[listed]
        columns = {
            "user": rows.user_ids.repeat(k)[listed],
            "rank": np.tile(np.arange(1, k + 1, dtype=np.int32), len(items))[listed],
            "item": rows.item_ids.array.take(positions),
            "score": scores.ravel()[listed],
        }
        if rows.titles is not None:
            columns["title"] = rows.titles.reindex(rows.items).array.take(positions)
        return pd.DataFrame(columns, copy=False)


class Scorer(Recommender):
    """Makes a recommender of any function from sparse rows to dense scores."""

    def __init__(self, function: Callable[[csr_array], Any], catalogue: Rows) -> None:
        self._function = function
        self._width = catalogue.matrix.shape[1]
        self.items = catalogue.items

    def scores(self, rows: Any) -> np.ndarray:
        """Dense scores for a few rows."""
        matrix = self._rows(rows).matrix
        scores = self._function(with_ones(matrix).copy())
        scores = host_view(scores.toarray() if hasattr(scores, "toarray") else scores)
        if scores.shape != matrix.shape:
            raise ValueError(f"expected scores of shape {matrix.shape}, not {scores.shape}")
        return scores if scores.dtype == np.float32 else scores.astype(np.float64, copy=False)

    def _top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        items, best = [], []
        size = max(1, BLOCK_SCORES // self._width)
        for start in range(0, matrix.shape[0], size):
            seen = matrix[start : start + size]
            costs = -self.scores(seen)
            if np.isnan(costs.min()):
                raise ValueError("the model's scores hold NaN")
            costs[seen.tocoo().coords] = np.nan  # which sorts last
            lowest, columns = smallest(costs, k)
            items.append(np.where(np.isnan(lowest), -1, columns))
            best.append(-lowest)
        return np.concatenate(items), np.concatenate(best)


class Popularity(Scorer):
    """The baseline: an item's score is the number of users in `train` who have it."""

    def __init__(self, train: Any) -> None:
        rows = as_rows(train)
        self.counts = np.bincount(rows.matrix.indices, minlength=rows.matrix.shape[1])
        super().__init__(self._repeat_counts, rows)

    def _repeat_counts(self, matrix: csr_array) -> np.ndarray:
        return np.broadcast_to(self.counts, matrix.shape)

    def _top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        # All users share one ranking, so a list is its first k places that the user has not seen.
        ranking = np.argsort(-self.counts, kind="stable")
        items = _first_unseen(ranking, k, matrix.indptr, matrix.indices)
        return items, self.counts.astype(np.float64)[items]


@kernel
def _first_unseen(
    ranking: np.ndarray, k: int, indptr: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    items = np.full((len(indptr) - 1, k), -1, np.int32)
    last_seen_by = np.full(len(ranking), -1)
    for row in range(len(items)):
        for item in indices[indptr[row] : indptr[row + 1]]:
            last_seen_by[item] = row
        found = 0
        for item in ranking:
            if last_seen_by[item] != row:
                items[row, found] = item
                found += 1
                if found == k:
                    break
    return items
