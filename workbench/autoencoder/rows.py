"""Users' data as checked sparse rows over a model's catalogue."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse

from workbench.io.interactions import Interactions, canonical


@dataclass(frozen=True)
class Rows:
    """A canonical matrix. Ids are None if it came bare: then position is all there is."""

    matrix: csr_array
    users: pd.Index | None = None
    items: pd.Index | None = None
    titles: pd.Series | None = None

    @property
    def user_ids(self) -> pd.Index:
        return pd.RangeIndex(self.matrix.shape[0]) if self.users is None else self.users

    @property
    def item_ids(self) -> pd.Index:
        return pd.RangeIndex(self.matrix.shape[1]) if self.items is None else self.items

    def over(self, width: int, items: pd.Index | None) -> "Rows":
        """The same users over another catalogue, matched by id if both sides have ids."""
        if items is None or self.items is None:
            if self.matrix.shape[1] != width:
                raise ValueError(f"expected {width} items (columns), not {self.matrix.shape[1]}")
            return self if items is None else replace(self, items=items)
        if self.items.equals(items):
            return self
        matrix = self.matrix @ _matching("item", self.items, items)
        if lost := self.matrix.nnz - matrix.nnz:
            warnings.warn(f"{lost:,} interactions with unknown items are left out", stacklevel=4)
        return replace(self, matrix=canonical(matrix), items=items)

    def beside(self, other: "Rows") -> "Rows":
        """These interactions, laid out in the rows and columns of `other`."""
        rows = self.over(other.matrix.shape[1], other.items)
        if self.users is None or other.users is None or self.users.equals(other.users):
            if (count := self.matrix.shape[0]) != other.matrix.shape[0]:
                raise ValueError(f"expected {other.matrix.shape[0]} users (rows), not {count}")
            return rows
        matrix = _matching("user", self.users, other.users).T @ rows.matrix
        if lost := rows.matrix.nnz - matrix.nnz:
            warnings.warn(f"{lost:,} interactions of unknown users are left out", stacklevel=4)
        return replace(rows, matrix=canonical(matrix), users=other.users)

    def select(self, users: Any) -> "Rows":
        wanted = pd.Index(list(users) if pd.api.types.is_list_like(users) else [users])
        positions = self.user_ids.get_indexer(wanted)
        if (positions < 0).any():
            raise ValueError(f"the data has no user {wanted[positions < 0].tolist()[0]!r}")
        return replace(self, matrix=self.matrix[positions], users=self.user_ids[positions])


def as_rows(data: Any) -> Rows:
    if isinstance(data, Interactions):
        return Rows(data.matrix, data.users, data.items, data.titles)
    if not (issparse(data) or isinstance(data, np.ndarray)):
        raise TypeError(
            "expected Interactions (see wb.read_interactions) or a users x items matrix, "
            f"not {type(data).__name__}"
        )
    if data.ndim != 2:
        raise ValueError(f"expected a users x items matrix, not shape {data.shape}")
    return Rows(canonical(data))


def _matching(kind: str, ids: pd.Index, known: pd.Index) -> csr_array:
    """Has a one wherever ids[row] is known[column]."""
    columns = known.get_indexer(ids)
    (rows,) = np.nonzero(columns >= 0)
    if len(ids) and not len(rows):
        raise ValueError(
            f"no {kind} id matches: the data has {ids[:3].tolist()}, "
            f"where ids such as {known[:3].tolist()} are expected"
        )
    return csr_array(
        (np.ones(len(rows), np.float32), (rows, columns[rows])), (len(ids), len(known))
    )
