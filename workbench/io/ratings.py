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

# In order of preference. Each is tried with the ending "id", then bare, then with "name".
NAMES = {
    "user": ["user", "u", "customer", "reviewer", "visitor", "member", "session"],
    "item": ["item", "i", "movie", "product", "asin", "book", "isbn", "track", "song", "artist"],
    "rating": ["rating", "stars", "score", "value", "weight", "count"],
}
NO_LISTS = re.compile(r"[:,] |://|\A([a-z]+:)[^,\n]*\n(\1[^,\n]*\n)+\Z")  # titles, or URIs
VALUED = re.compile(r"[^:, ]+:[\d.]+([, ]+[^:, ]+:[\d.]+)*")  # as LIBSVM writes
HIDDEN = '^[\ufeff ]+"(.*)"$|^\ufeff'  # a joined file's byte-order mark, or quotes behind a space
Coded = dict[str, tuple[np.ndarray, Any]]  # each row's place among the distinct cells; -1 if empty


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
    choices: text.Choices = {"user": user, "item": item}
    if min_rating is not None:
        choices["rating"], min_rating = rating, float(min_rating)
    if isinstance(source, pd.DataFrame):
        return _collect(_select(source, choices), None, min_rating, min_per_user)
    path = Path(source).expanduser()
    with text.reading(path):
        if path.suffix.lower() in (".parquet", ".pq"):
            return _collect(_select(pd.read_parquet(path), choices), None, min_rating, min_per_user)
        return _collect(*_read_text(path, choices), min_rating, min_per_user)


def _usual_column(role: str, names: Sequence[Any]) -> int | None:
    simple = [text.simplify(name) for name in names]
    usual = [stem + ending for ending in ("id", "", "name") for stem in NAMES[role]]
    usual.sort(key=lambda name: name.startswith(("session", "artist")))  # only for want of others
    return next((simple.index(name) for name in usual if name in simple), None)


def _find_columns(names: Sequence[Any], choices: text.Choices) -> dict[str, int]:
    found: dict[str, int] = {}
    for role, choice in choices.items():
        position = _usual_column(role, names) if choice is None else text.locate(choice, names)
        if position is None or position in found.values():
            advice = f"choose it with {role}=, by name or position"
            raise ValueError(f"found no {role} column among {text.sample(names)}; {advice}")
        found[role] = position
    return found


def _select(frame: pd.DataFrame, choices: text.Choices) -> Coded:
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    columns = _find_columns(list(frame.columns), choices)
    try:
        return {role: pd.factorize(frame.iloc[:, n]) for role, n in columns.items()}
    except (TypeError, pa.ArrowNotImplementedError) as error:
        raise ValueError("a column holds lists; make a row of each pair with explode()") from error


def _read_text(path: Path, choices: text.Choices) -> tuple[Coded, str]:
    layout = text.find_layout(path)
    (first, *rest), decimal = layout.rows, layout.decimal
    named = any(_usual_column(role, first) is not None for role in ("user", "item"))
    chosen = [choice for choice in choices.values() if choice is not None]
    numbered = any(all(row[0] == str(n) for n, row in enumerate(rest, k)) for k in (1, 2))
    in_pairs = layout.separator == "\t" and all(not any(row[2:]) for row in layout.rows)
    lists = "".join(f"{row[1]}\n" for row in layout.rows if row[1:])
    if in_pairs and re.search("[:,]", lists) and not (named or chosen or NO_LISTS.search(lists)):
        table, decimal = _read_dsstne(path), "."
    elif named or layout.starts_with_names or any(isinstance(choice, str) for choice in chosen):
        if numbered and any(any(row[len(first) :]) for row in rest):
            first.insert(0, "")  # R writes no name above the row names
        table = _read_columns(path, layout, _find_columns(first, choices), header=True)
    else:
        # MovieLens's order is assumed for numbers only: words, or 0, 1, 2, may be a header.
        usual = all(map(text.is_number, first[:2])) and (not any(first[4:]) or chosen)
        if first[:3] in (["0", "1", "2"], ["0", "1"]) and not chosen:
            raise ValueError('if row 1 is data, pass user=0, item=1; if names, user="0", item="1"')
        rated = all(re.fullmatch(r"(-?\d|10)([.,]\d+)?|", "".join(row[2:3])) for row in rest)
        if numbered and len(rest) > 2 and not (rated or chosen):
            raise ValueError("if column 0 numbers the rows, pass user=1, item=2; if not, user=0")
        names = list(NAMES) + first[3:] if usual else first
        table = _read_columns(path, layout, _find_columns(names[: len(first)], choices))

    # Every column is a dictionary, so each distinct text is parsed once, however often it occurs.
    coded, repeats = {}, named
    for role in choices:
        column, table = table[role].combine_chunks(), table.drop_columns(role)
        cells = compute.replace_substring_regex(column.dictionary, HIDDEN, r"\1")
        coded[role] = column.indices.fill_null(-1).to_numpy(), cells
        repeats = repeats and compute.is_in(cells, pa.array(first)).true_count > 0
    if repeats:
        raise ValueError("the header is repeated further down; remove that row")
    is_grouped = "rating" in coded and layout.thousands_point([coded["rating"][1].tolist()])
    return coded, "," if is_grouped else decimal


def _read_columns(path: Path, layout: text.Layout, columns: dict, header: bool = False) -> pa.Table:
    step = 2 if layout.separator == "::" else 1  # read as ":", with empty columns between
    names = [str(position) for position in range(step * (len(layout.rows[0]) - 1) + 1)]
    for role, position in columns.items():
        names[step * position] = role
    return csv.read_csv(
        _fit_for_arrow(path, layout),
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


def _fit_for_arrow(path: Path, layout: text.Layout) -> Path | pa.Buffer:
    """Arrow lets an unclosed quote swallow the rows below it, and parts cells at every space."""
    data = pa.memory_map(str(path)).read_buffer()
    ends, titles = rf"{layout.separator[0]}\r\n", r"[^\r\n]*+\r?+\n?+" * layout.skipped
    closed = rf'(?:"[^"]*+"[{ends}])++|(?:"[^"]*+")++(?![^{ends}])'
    harmless = rf'(?<=[^{ends}])"|{closed}|(?:"[^"\r\n]*+")++(?!")'  # or within a cell, or a line
    if stray := re.match(f'{titles}(?:[^"]++|{harmless})*+"'.encode(), data):
        line, advice = stray[0].count(b"\n") + 1, "pass the frame of pandas.read_csv(quoting=3)"
        raise ValueError(f"the quote on line {line:,} is not closed; remove it, or {advice}")
    is_aligned = layout.separator == " " and data[0] == ord(" ")  # as MATLAB writes
    return pa.py_buffer(re.sub(rb"(?m)^ +| +(?= |\r?$)", b"", data)) if is_aligned else path


def _read_dsstne(path: Path) -> pa.Table:
    """One user a line: user<TAB>item[,value]:item[,value]..."""
    users, lists = [], []
    with path.open(encoding=text.ENCODING) as file:
        for number, line in enumerate(file, 1):
            user, tab, items = line.rstrip("\n").partition("\t")
            if user and items.strip().strip(":"):
                users.append(user)
                lists.append(items.strip())
            elif line.strip() and not (user and tab):
                warnings.warn(f"{path.name}: skipped line {number}: no user and tab", stacklevel=2)
    fields = compute.split_pattern(pa.array(lists, pa.large_string()), ":")
    pairs = compute.extract_regex(fields.flatten(), "(?P<item>[^,]*),?(?P<rating>.*)")
    if len(pairs) == len(lists) and any(items.count(",") > 1 for items in lists):
        raise ValueError("part the items with colons; if a list is one id, pass user=0, item=1")
    if all(map(VALUED.fullmatch, lists)) and any(items.count(":") > 1 for items in lists):
        raise ValueError("its lists are item:value pairs; write them as item,value:item,value")
    pairs = pairs.filter(kept := compute.not_equal(pairs.field("item"), ""))
    columns = {role: pairs.field(role).dictionary_encode() for role in ("item", "rating")}
    owners = fields.value_parent_indices().filter(kept)
    return pa.table(columns | {"user": pa.array(users).dictionary_encode().take(owners)})


def _collect(
    coded: Coded, decimal: str | None, min_rating: float | None, min_per_user: int
) -> Interactions:
    """With a `decimal` mark, the cells are a text file's and have yet to be parsed."""
    absent = {role: codes < 0 for role, (codes, _) in coded.items()}
    kept = filled = ~np.all(list(absent.values()), axis=0)
    if min_rating is not None:
        codes, cells = coded.pop("rating")
        ratings = text.to_numbers([*cells.tolist(), np.nan], "the rating column", decimal or ".")
        absent["rating"], kept = np.isnan(ratings)[codes], (ratings >= min_rating)[codes]
    for role, rows in absent.items():
        if (rows := rows & filled).any():
            raise ValueError(f"the {role} is missing in data row {rows.argmax() + 1:,}")

    (rows, users), (columns, items) = (_rank(role, coded, kept, decimal) for role in [*coded])
    pa.default_memory_pool().release_unused()  # the matrix needs that room, and is not Arrow's
    matrix = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(users), len(items)))
    active = np.diff(matrix.indptr) >= max(min_per_user, 1)
    if not active.any():
        filters = f"{min_rating=}, {min_per_user=}"
        raise ValueError(f"no interactions are left of {filled.sum():,} rows ({filters})")
    matrix = matrix if active.all() else matrix[active]
    used = np.bincount(matrix.indices, minlength=len(items)) > 0
    return Interactions(matrix if used.all() else matrix[:, used], users[active], items[used])


def _rank(role: str, coded: Coded, kept: np.ndarray, decimal: str | None) -> tuple[Any, np.ndarray]:
    """Each kept row's rank among the distinct ids, and those ids in ascending order."""
    codes, cells = coded.pop(role)
    distinct = text.to_ids(cells, f"the {role} column") if decimal else np.asarray(cells)
    ranks, ordered = pd.factorize(distinct, sort=True)
    if ordered.dtype.kind == "f" and (ordered % 1 == 0).all():  # pandas' integers, once beside NaN
        ordered = ordered.astype(np.int64)
    return ranks.astype(np.int32)[codes[kept]], ordered
