"""Turns a table into series: which columns are labels, ids and time, and which way series run."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from workbench.io import text
from workbench.io.series import SeriesSet, pad

Choice = str | int | None
# Matched against simplified names. pandas writes an unnamed index with an empty header.
ROLE_NAMES = {
    "labels": re.compile(r"(class)?labels?|class(val|id)?|target|category"),
    "ids": re.compile(r"(series|sample|unique|item|case)?(id|name)|series|sample|index|unnamed0|"),
    "time": re.compile(r"(time|date|datetime|timestamp)(s|ms|sec|utc)?|t|ds|step|timestep"),
}


@dataclass
class Choices:
    """The user's overrides, as `read_series` describes them."""

    labels: Choice
    ids: Choice
    time: Choice
    columns: Sequence[str | int]
    transpose: bool | None


@dataclass
class Table:
    """`frame`'s columns are numbered. A cell is a number, text, or a whole series as a list."""

    frame: pd.DataFrame
    names: list[str] | None = None
    decimal: str = "."
    label_column: int | None = None  # where the file's format puts the label, if it has one
    from_text: bool = True

    def __post_init__(self) -> None:
        # Found once, as there may be a million columns and pandas is slow to hand over each.
        self.numeric = {c for c, dtype in self.frame.dtypes.items() if dtype.kind in "biuf"}

    def title(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.names else f"column {column}"

    def is_nested(self, column: int) -> bool:
        return column not in self.numeric and is_list_like(self.frame[column].iloc[0])

    def is_words(self, column: int) -> bool:
        if column in self.numeric or self.is_nested(column):
            return False
        cells = self.frame[column].dropna().astype(str).tolist()
        filled = [cell for cell in cells if cell.strip() not in text.GAPS]
        return bool(filled) and not any(map(text.is_number, filled))

    def is_dates(self, column: int) -> bool:
        return bool(re.match(r"\d+[-/.]\d+[-/.]\d+|\d+:\d\d", str(self.frame[column].iloc[0])))

    def is_whole(self, column: int) -> bool:
        cells = self.frame[column].dropna()
        return all(map(text.is_number, cells)) and not (self.numbers(column) % 1 > 0).any()

    def numbers(self, column: int) -> np.ndarray:
        if column in self.numeric:
            return self.frame[column].to_numpy(np.float64, na_value=np.nan)
        return text.to_numbers(self.frame[column].tolist(), self.title(column), self.decimal)

    def matrix(self, columns: list[int]) -> np.ndarray:
        frame = self.frame.reindex(columns=columns)
        for column in sorted(set(columns) - self.numeric):
            frame[column] = self.numbers(column)
        return frame.to_numpy(np.float64, na_value=np.nan)

    def tags(self, column: int | None, fractions: bool = False) -> np.ndarray | None:
        """A column of labels or ids: text stays text unless it is plainly numbers."""
        if column is None:
            return None
        cells = self.frame[column]
        if len(absent := np.flatnonzero(cells.isna())):
            raise ValueError(f"{self.title(column)} is empty in data row {absent[0] + 1}")
        if not self.from_text:
            return cells.to_numpy()
        codes, distinct = pd.factorize(cells.astype(str))
        tags = text.to_ids(distinct, self.title(column))
        if fractions and tags.dtype == object and all(map(text.PLAIN_NUMBER.fullmatch, tags)):
            tags = tags.astype(np.float64)
        return tags[codes]


def to_series(table: Table, choices: Choices) -> SeriesSet:
    if table.frame.empty:
        raise ValueError("there are no data rows")
    roles, samples, unused = _assign_roles(table, choices)
    if not samples:
        raise ValueError("no column is left for the values; see labels=, ids= and time=")
    labels, ids = table.tags(roles.get("labels"), fractions=True), table.tags(roles.get("ids"))
    notes = [f"{role} from {table.title(column)}" for role, column in roles.items()]
    notes += ["no labels"] * (labels is None) + [f"left out {table.title(c)}" for c in unused]

    if table.is_nested(samples[0]):
        rows = table.frame[samples].itertuples(index=False)
        values, lengths = pad([[c for cell in row for c in _channels(cell)] for row in rows])
        return SeriesSet(values, lengths, labels, ids, notes)
    values = table.matrix(samples)
    if ids is not None and pd.Index(ids).has_duplicates and ("time" in roles or len(samples) == 1):
        order = _times(table, roles["time"]) if "time" in roles else np.arange(len(ids))
        return _from_long(values, labels, ids, order, [*notes, "a row per time step"])
    transpose = choices.transpose
    if transpose is None:
        is_log = "time" in roles and (ids is None or np.array_equal(ids, np.arange(len(ids))))
        transpose = labels is None and (is_log or len(samples) == 1)
    if transpose:
        for cell in table.frame[roles["time"]] if "time" in roles else []:
            if not re.search(r"\d", str(cell)):
                raise ValueError(f"{table.title(roles['time'])} holds {cell!r}, which is no time")
        names = np.array(table.names, dtype=object)[samples] if table.names else None
        notes = [re.sub("^(ids|labels) from", "left out", note) for note in notes]
        return SeriesSet(values.T, ids=names, notes=[*notes, "a series per column"])
    return SeriesSet(values, None, labels, ids, notes)


def has_role(name: Any) -> bool:
    return any(pattern.fullmatch(text.simplify(name)) for pattern in ROLE_NAMES.values())


def _assign_roles(table: Table, choices: Choices) -> tuple[dict[str, int], list[int], list[int]]:
    """The column of each role, the columns of samples, and those left out."""
    columns = list(table.frame.columns)
    roles = {
        role: text.locate(choice, table.names or columns)
        for role in ROLE_NAMES
        if (choice := getattr(choices, role)) not in ("auto", None)
    }
    chosen = [text.locate(choice, table.names or columns) for choice in choices.columns]
    taken = {*roles.values(), *chosen}
    free = [column for column in columns if column not in taken]

    def claim(role: str, column: int) -> None:
        if getattr(choices, role) == "auto" and role not in roles and column in free:
            roles[role] = column
            free.remove(column)

    if table.is_dates(0):
        claim("time", 0)
    if table.names:
        names = {c: text.simplify(table.names[c]) for c in free if not table.is_nested(c)}
        for column in sorted(names, key=lambda column: names[column] in ("", "unnamed0", "index")):
            for role, pattern in ROLE_NAMES.items():
                if pattern.fullmatch(names[column]):
                    claim(role, column)
    if table.label_column is not None:
        claim("labels", table.label_column)
    if chosen:
        return roles, chosen, []

    # Beside a time column the others are sensors, whose names follow no pattern.
    odd, certain = _odd_columns(table, free, by_name="time" not in roles)
    for column in odd:
        is_unique = table.frame[column].is_unique
        if column == table.label_column or (not is_unique and table.frame[column].nunique() == 1):
            continue
        if "time" in roles and not is_unique:
            claim("ids", column)
        if table.is_words(column) or table.is_whole(column):
            claim("ids" if is_unique else "labels", column)
    unused = [column for column in odd if column in free and (certain or table.is_words(column))]
    if len(unused) > 1 and not certain:
        table.numbers(unused[0])  # raises: these are more likely values written in some other way
    return roles, [column for column in free if column not in unused], unused


def _odd_columns(table: Table, free: list[int], by_name: bool) -> tuple[list[int], bool]:
    """The columns that do not look like samples, and whether their names or types prove it."""
    if any(map(table.is_nested, free)):
        return [column for column in free if not table.is_nested(column)], True
    if by_name and table.names and free:
        stems = {
            c: re.sub(r"[-+]?\d[\d.]*(e[-+]\d+)?", "#", table.names[c].casefold()) for c in free
        }
        stem, count = Counter(stems.values()).most_common(1)[0]
        if count > max(1, len(free) / 2):  # t0, t1, t2...
            return [column for column in free if stems[column] != stem], True
    odd = [column for column in free if table.is_words(column)]
    if 0 in free and table.is_whole(0) and not all(map(table.is_whole, free)):
        odd.insert(0, 0)
    return odd, False


def _channels(cell: Any) -> list[np.ndarray]:
    if not is_list_like(cell):
        raise ValueError(f"a series is missing: found {cell!r} in place of a list")
    nested = len(cell) and is_list_like(cell[0])
    return [np.asarray(channel, np.float64) for channel in (cell if nested else [cell])]


def _times(table: Table, column: int) -> np.ndarray:
    if not table.is_dates(column):
        return table.numbers(column)
    times = pd.to_datetime(table.frame[column], format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():
        raise ValueError(f"write the dates in {table.title(column)} as 2024-12-31 23:59")
    return times.to_numpy("datetime64[ns]")


def _from_long(
    values: np.ndarray, labels: np.ndarray | None, ids: np.ndarray, times: Any, notes: list[str]
) -> SeriesSet:
    steps = pd.DataFrame({"series": pd.factorize(ids)[0], "time": times})
    if len(bad := np.flatnonzero(steps.duplicated() | steps["time"].isna())):
        raise ValueError(f"series {ids[bad[0]]} has a repeated or no time in data row {bad[0] + 1}")
    order = steps.sort_values(["series", "time"]).index.to_numpy()
    groups = np.split(order, np.bincount(steps["series"]).cumsum()[:-1])
    if labels is not None and any((labels[rows] != labels[rows[0]]).any() for rows in groups):
        raise ValueError("the label changes within a series; pass labels=None if it is a value")
    firsts = [rows[0] for rows in groups]
    padded, lengths = pad([list(values[rows].T) for rows in groups])
    labels = None if labels is None else labels[firsts]
    return SeriesSet(padded, lengths, labels, ids[firsts], notes)
