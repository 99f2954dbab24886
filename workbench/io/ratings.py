"""Reads interactions from MovieLens files, DSSTNE's text format, CSV, parquet and DataFrames."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv
from scipy import sparse

from workbench.io import text
from workbench.io.interactions import Interactions

# In order of preference. An "id" ending is optional, and wins over the bare name.
NAMES = {
    "user": ["user", "u", "customer", "reviewer", "visitor", "member", "session"],
    "item": ["item", "i", "movie", "product", "asin", "book", "isbn", "track", "song", "artist"],
    "rating": ["rating", "score", "stars", "value", "weight", "count"],
}
Choices = dict[str, str | int | None]


def read_interactions(
    source: str | os.PathLike | pd.DataFrame,
    min_rating: float | None = None,
    min_per_user: int = 1,
    *,
    user: str | int | None = None,
    item: str | int | None = None,
    rating: str | int | None = None,
) -> Interactions:
    """Reads (user, item) pairs. Repeats merge; rows and columns go by ascending id.

    Ratings below `min_rating` are dropped first, then users with fewer than `min_per_user` items.
    `user`, `item` and `rating` choose columns, by name or position, where the names are unusual.
    """
    choices: Choices = {"user": user, "item": item}
    if min_rating is not None:
        choices["rating"], min_rating = rating, float(min_rating)
    if isinstance(source, pd.DataFrame):
        return _collect(_select(source, choices), min_rating, min_per_user)
    path = Path(source).expanduser()
    with text.reading(path):
        if path.suffix.lower() in (".parquet", ".pq"):
            return _collect(_select(pd.read_parquet(path), choices), min_rating, min_per_user)
        frame, decimal = _read_text(path, choices)
        return _collect(frame, min_rating, min_per_user, decimal)


def _usual_column(role: str, names: Sequence[Any]) -> int | None:
    simple = [text.simplify(name) for name in names]
    usual = (stem + ending for ending in ("id", "") for stem in NAMES[role])
    return next((simple.index(name) for name in usual if name in simple), None)


def _find_columns(names: Sequence[Any], choices: Choices) -> dict[str, int]:
    found: dict[str, int] = {}
    for role, choice in choices.items():
        position = _usual_column(role, names) if choice is None else text.locate(choice, names)
        if position is None or position in found.values():
            raise ValueError(
                f"found no {role} column among {text.sample(names)}; "
                f"choose it with {role}=, by name or position"
            )
        found[role] = position
    return found


def _select(frame: pd.DataFrame, choices: Choices) -> pd.DataFrame:
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    columns = _find_columns(list(frame.columns), choices)
    return frame.iloc[:, list(columns.values())].set_axis(list(columns), axis=1)


def _read_text(path: Path, choices: Choices) -> tuple[pd.DataFrame, str]:
    layout = text.find_layout(path)
    first, decimal = layout.rows[0], layout.decimal
    named = any(_usual_column(role, first) is not None for role in ("user", "item"))
    chosen = [choice for choice in choices.values() if choice is not None]
    in_pairs = layout.separator == "\t" and all(not any(row[2:]) for row in layout.rows)
    marks = re.findall("[:,] ?", "\n".join("".join(row[1:]) for row in layout.rows))
    if in_pairs and marks and {*marks} <= {":", ","} and not (named or chosen):  # no titles' ", "
        table, decimal = _read_dsstne(path), "."
    elif named or layout.starts_with_names or any(isinstance(choice, str) for choice in chosen):
        table = _read_columns(path, layout, _find_columns(first, choices), header=True)
    else:
        # MovieLens's order is assumed for numbers only: words, or 0, 1, 2, may be a header.
        usual = all(map(text.is_number, first[:2])) and (not any(first[4:]) or chosen)
        if first[:3] == ["0", "1", "2"] and not chosen:
            raise ValueError('if row 1 is data, pass user=0, item=1; if names, user="0", item="1"')
        names = list(NAMES) + first[3:] if usual else first
        table = _read_columns(path, layout, _find_columns(names[: len(first)], choices))

    # Every column is categorical, so each distinct text is parsed once, however often it occurs.
    frame = table.select(list(choices)).to_pandas(self_destruct=True)
    if named and all(column.cat.categories.isin(first).any() for _, column in frame.items()):
        raise ValueError("the header is repeated further down; remove that row")
    return frame, decimal


def _read_columns(path: Path, layout: text.Layout, columns: dict, header: bool = False) -> pa.Table:
    step = 2 if layout.separator == "::" else 1  # read as ":", with empty columns between
    names = [str(position) for position in range(step * (len(layout.rows[0]) - 1) + 1)]
    for role, position in columns.items():
        names[step * position] = role
    return csv.read_csv(
        path,
        csv.ReadOptions(skip_rows=layout.skipped + header, column_names=names),
        csv.ParseOptions(
            delimiter=layout.separator[0],
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        csv.ConvertOptions(
            include_columns=list(columns),
            null_values=["", " "],
            strings_can_be_null=True,
            column_types=dict.fromkeys(columns, pa.dictionary(pa.int32(), pa.string())),
        ),
    )


def _read_dsstne(path: Path) -> pa.Table:
    """One user a line: user<TAB>item[,value]:item[,value]..."""
    users, lists = [], []
    with path.open(encoding=text.ENCODING) as file:
        for number, line in enumerate(file, 1):
            user, tab, items = line.rstrip("\n").partition("\t")
            if tab and user:
                users.append(user)
                lists.append(items.strip())
            elif line.strip():
                warnings.warn(f"{path.name}: skipped line {number}: no user and tab", stacklevel=2)
    fields = compute.split_pattern(pa.array(lists, pa.large_string()), ":")
    pairs = compute.extract_regex(fields.flatten(), "(?P<item>[^,]*),?(?P<rating>.*)")
    columns = {role: pairs.field(role).dictionary_encode() for role in ("item", "rating")}
    columns["user"] = pa.array(users).dictionary_encode().take(fields.value_parent_indices())
    return pa.table(columns).filter(compute.not_equal(pairs.field("item"), ""))


def _collect(
    frame: pd.DataFrame, min_rating: float | None, min_per_user: int, decimal: str | None = None
) -> Interactions:
    """With a `decimal` mark, the cells are a text file's and have yet to be parsed."""
    frame = frame.reset_index(drop=True).dropna(how="all")
    kept: Any = slice(None)
    if min_rating is not None:
        codes, cells = pd.factorize(frame["rating"], use_na_sentinel=False)
        ratings = text.to_numbers(cells, "the rating column", decimal or ".")
        frame["rating"] = frame["rating"].mask(np.isnan(ratings)[codes])
        kept = (ratings >= min_rating)[codes]
    for role, absent in frame.isna().items():
        if absent.any():
            raise ValueError(f"the {role} is missing in data row {absent.idxmax() + 1:,}")

    (rows, users), (columns, items) = (_number(frame[role], decimal) for role in ("user", "item"))
    pairs = rows[kept], columns[kept]
    matrix = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), (len(users), len(items)))
    active = np.diff(matrix.indptr) >= max(min_per_user, 1)
    if not active.any():
        raise ValueError(
            f"no interactions are left of {len(frame):,} rows ({min_rating=}, {min_per_user=})"
        )
    matrix = matrix[active]
    used = matrix.sum(axis=0) > 0
    return Interactions(matrix[:, used], users[active], items[used])


def _number(ids: pd.Series, decimal: str | None) -> tuple[np.ndarray, pd.Index]:
    """Each id's rank among the distinct ids, and those ids in ascending order."""
    codes, cells = pd.factorize(ids)
    distinct = text.to_ids(cells, f"the {ids.name} column") if decimal else np.asarray(cells)
    ranks, ordered = pd.factorize(distinct, sort=True)
    if ordered.dtype.kind == "f" and (ordered % 1 == 0).all():  # pandas' integers, once beside NaN
        ordered = ordered.astype(np.int64)
    return ranks.astype(np.int32)[codes], pd.Index(ordered)
