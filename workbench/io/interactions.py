"""Who interacted with what, and the two ways of holding some of it out."""

import re
from hashlib import sha256
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse


class Interactions:
    """A users x items matrix of ones, with the id of every row and column.

    `matrix` is canonical CSR: float32, sorted indices, no repeats. Any positive entry of the
    matrix given counts as one interaction. A DataFrame's index and columns are its ids. `titles`,
    if known, is a Series indexed by item id.
    """

    def __init__(
        self,
        matrix: Any,
        users: ArrayLike | None = None,
        items: ArrayLike | None = None,
        titles: pd.Series | None = None,
    ) -> None:
        if isinstance(matrix, pd.DataFrame):
            is_bare = items is None and isinstance(matrix.index, pd.RangeIndex)
            if is_bare and any(map(_names_users, matrix.columns)):
                raise ValueError("this table lists pairs; pass it to wb.read_interactions")
            users = matrix.index if users is None else users
            items = matrix.columns if items is None else items
        given = sparse.csr_array(matrix, copy=True)  # or the caller's edits would reach into ours
        if not np.isfinite(given.data).all():
            raise ValueError("the matrix holds NaN or infinity; use 0 for no interaction")
        self.matrix = with_ones(canonical(given))
        self.users = _index(users, given.shape[0], "user")
        self.items = _index(items, given.shape[1], "item")
        self.titles = titles if isinstance(titles, pd.Series | None) else pd.Series(titles)
        self._times_split = 0

    def __repr__(self) -> str:
        users, items = self.matrix.shape
        return f"Interactions({users:,} users, {items:,} items, {self.matrix.nnz:,} pairs)"

    def split(self, fraction: float = 0.2, seed: int = 0) -> tuple["Interactions", "Interactions"]:
        """(train, test), with the same rows and columns and `fraction` of the pairs in test.

        A pair's side depends only on its two ids and the seed, so it stays put when data is added
        or reordered. Items left with no training pair are dropped from both.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction!r}")
        # A part that is split again needs fresh hashes: its own are no longer uniform.
        salt = f"{seed}:{self._times_split}:" if seed or self._times_split else ""
        # The last digit leads, so that 0.2 means the hashes that end in 0 or 1.
        rest, digit = np.divmod(self._hash_pairs(salt), 10)
        held_out = (digit + rest / (2**32 // 10 + 1)) / 10 < fraction
        if held_out.all() or not held_out.any():
            raise ValueError(
                f"every pair of {self} fell on one side: too few pairs, or they were already "
                f"split with seed={seed} (try another)"
            )
        train, test = _partition(self.matrix, held_out)
        catalogue = train.sum(axis=0) > 0
        return self._part(train, self.users, catalogue), self._part(test, self.users, catalogue)

    def split_users(
        self, n_validation: int, n_test: int, seed: int = 0
    ) -> tuple["Interactions", "GivenAndScored", "GivenAndScored"]:
        """The Mult-VAE protocol: train, (given, scored) to validate, (given, scored) to test.

        Held-out users are unseen in training. Of each one's items in the training catalogue, a
        fifth (rounded down) is scored and the rest is given to the model.
        """
        if not (isinstance(n_validation, Integral) and isinstance(n_test, Integral)):
            raise TypeError(f"give whole numbers of users, not {n_validation!r} and {n_test!r}")
        if min(n_validation, n_test) < 0 or n_validation + n_test >= len(self.users):
            raise ValueError(
                f"cannot hold out {n_validation} + {n_test} of {len(self.users)} users "
                "and leave some to train on"
            )
        rng = np.random.default_rng(seed)
        groups = np.split(rng.permutation(len(self.users)), [n_validation, n_validation + n_test])
        validation_rows, test_rows, train_rows = map(np.sort, groups)
        train = self.matrix[train_rows]
        catalogue = train.sum(axis=0) > 0

        def hold_out(rows: np.ndarray) -> GivenAndScored:
            matrix = self.matrix[rows]
            known = catalogue[matrix.indices]
            matrix = _partition(matrix, known)[1]
            counts = np.diff(matrix.indptr)
            row = np.repeat(np.arange(len(rows)), counts)
            rank = np.lexsort((rng.random(matrix.nnz), row)) - matrix.indptr[row]
            given, scored = _partition(matrix, rank < counts[row] // 5)
            users = self.users[rows]
            return self._part(given, users, catalogue), self._part(scored, users, catalogue)

        training = self._part(train, self.users[train_rows], catalogue)
        return training, hold_out(validation_rows), hold_out(test_rows)

    def _part(self, matrix: Any, users: pd.Index, catalogue: np.ndarray) -> "Interactions":
        part = Interactions(matrix[:, catalogue], users, self.items[catalogue], self.titles)
        part._times_split = self._times_split + 1
        return part

    def _hash_pairs(self, salt: str) -> np.ndarray:
        """The first four bytes of SHA-256 of "user:item", for every stored pair."""
        items = np.array([str(item).encode() for item in self.items], dtype=object)
        hashes = np.empty(self.matrix.nnz, np.uint32)
        for user, start, stop in zip(self.users, self.matrix.indptr, self.matrix.indptr[1:]):
            prefix = f"{salt}{user}:".encode()
            row = items[self.matrix.indices[start:stop]].tolist()
            digests = b"".join([sha256(prefix + item).digest() for item in row])
            hashes[start:stop] = np.frombuffer(digests, ">u4")[::8]
        return hashes


GivenAndScored = tuple[Interactions, Interactions]


def canonical(data: Any) -> sparse.csr_array:
    """Checked, with sorted int32 indices and no zeros or repeats. Copies only if it must."""
    matrix = sparse.csr_array(data)
    matrix.check_format()
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        raise ValueError("a matrix must have fewer than 2^31 rows, columns and entries")
    least = matrix.data.min() if matrix.nnz else 1
    if not least >= 0:
        raise ValueError(f"interactions must be positive numbers, but the matrix holds {least}")
    if least == 0 or not matrix.has_canonical_format:
        matrix = matrix.astype(bool, copy=True)  # in which repeats cannot add up to an overflow
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
    matrix.indices = np.ascontiguousarray(matrix.indices, np.int32)
    matrix.indptr = np.ascontiguousarray(matrix.indptr, np.int32)
    return matrix


def with_ones(matrix: sparse.csr_array) -> sparse.csr_array:
    ones = np.ones(matrix.nnz, np.float32)
    return sparse.csr_array((ones, matrix.indices, matrix.indptr), shape=matrix.shape)


def _names_users(column: Any) -> bool:
    return bool(re.fullmatch(r"(user|customer)[ _]?(id|name)?", str(column), re.IGNORECASE))


def _index(ids: ArrayLike | None, size: int, name: str) -> pd.Index:
    index = pd.Index(range(size) if ids is None else ids, name=name, tupleize_cols=False)
    if len(index) != size or not index.is_unique:
        raise ValueError(f"the matrix needs {size} distinct {name} ids; got {index.nunique()}")
    return index


def _partition(matrix: Any, mask: np.ndarray) -> tuple[Any, Any]:
    """The stored entries where the mask is false, and those where it is true."""
    parts = matrix.copy(), matrix.copy()
    for part, kept in zip(parts, (~mask, mask)):
        part.data *= kept
        part.eliminate_zeros()
    return parts
