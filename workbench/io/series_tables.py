"""Turns a table into series: which columns are labels, ids and time, and which way series run."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from workbench.io import text
from workbench.io.series import SeriesSet, pad

Choice = str | int | None
# The first three are matched against simplified names.
INDEX_NAMES = ("", "unnamed0", "index")  # what pandas calls an index
ROLE_NAMES = {
    "labels": r"(class)?labels?|class(val|id)?|target|category",
    "ids": r"(series|sample|unique|item|case)?(id|name)|series|sample|" + "|".join(INDEX_NAMES),
    "time": r"(time|date|datetime|timestamp)(s|ms|sec|utc)?|t|ds|(time)?step|year|month|week|day",
}
ANY_ROLE = re.compile("|".join(f"(?P<{role}>{names})" for role, names in ROLE_NAMES.items()))
TIME_LIKE = re.compile(rf"({ROLE_NAMES['time']}|zeit|elapsed)[\W_]*([(\[]\D*|_[mun]s)?", re.I)
CHANNEL = re.compile("ch(an|annel)?|sensor|electrode|e[cem]g")
DATE = re.compile(
    r"(?!(\d{1,3}\.){3}\d)\d+[-/.]\d+[-/.]\d+|\d+:\d\d|\d+ days\b"  # but no IP address
    r"|(19|20)\d\d(-0[1-9]|-1[012]|[- ]?Q[1-4])$"
    r"|(\d\d?[- ])?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[- ]\d\d"
)
Table = tuple[list["Column"], "Column | None"]  # and the label, if the format has a place for it
MAY_BE_LONG = "this may be a long table, a row per time step; name its columns, as ids=0, time=1"


@dataclass(eq=False)
class Column:
    name: str | int  # its position, if the table has no header
    fetch: Callable[[], np.ndarray]  # lazy, as the text of most columns is never needed
    first: object  # a cell is a number, text, or a whole series as a list
    decimal: str | None = None  # None unless the cells are a text file's

    def __str__(self) -> str:
        return f"column {self.name!r}"

    @cached_property
    def cells(self) -> np.ndarray:
        return self.fetch()

    @cached_property
    def numbers(self) -> np.ndarray:
        return text.to_numbers(self.cells, str(self), self.decimal or ".")

    @cached_property
    def kind(self) -> str:
        """lists, dates, words, whole or numbers. A word among numbers is a bad cell."""
        if is_list_like(self.first):
            return "lists"
        if DATE.match(str(self.first)):
            return "dates"
        with suppress(ValueError):
            is_whole = not self.has_fractions() and np.isnan(self.numbers).mean() <= 0.5
            return "whole" if is_whole else "numbers"
        return "numbers" if any(map(text.is_number, {*self.cells} - text.GAPS)) else "words"

    @cached_property
    def distinct(self) -> int:
        return len({*self.cells})

    def has_fractions(self) -> bool:
        return bool((self.numbers > np.floor(self.numbers)).any())

    def counts_up(self) -> bool:
        steps = np.diff(self.numbers if self.kind in ("whole", "numbers") else [])
        return len(steps) > 2 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.01)

    def tags(self, labels: bool = False) -> np.ndarray:
        """As ids or labels: text stays text unless it is plainly numbers."""
        codes, distinct = pd.factorize(self.cells.astype(object))
        if len(absent := np.flatnonzero(np.append(distinct == "", True)[codes])):  # -1: a null
            raise ValueError(f"{self} is empty in data row {absent[0] + 1}")
        return text.to_ids(distinct, str(self), labels)[codes] if self.decimal else self.cells


def role_named(name: str | int) -> str | None:
    if name != "T" and (usual := ANY_ROLE.fullmatch(text.simplify(name))):  # see _may_be_time
        return usual.lastgroup
    return "ids" if re.search(r"([ _][iI]|[a-z]I)[dD]$", str(name)) else None


def to_series(
    found: Table, choices: text.Choices, chosen: Sequence[str | int], transpose: bool | None
) -> SeriesSet:
    """The user's choices are `read_series`'s."""
    table, label = found
    if not table or not len(table[0].cells):
        raise ValueError("there are no data rows")
    roles, samples = _assign_roles(table, label, choices, chosen)
    if not samples:
        raise ValueError("no column is left for the values; see labels=, ids= and time=")
    if not chosen and transpose is None and samples[0].kind != "lists":
        _refuse_doubts(table, roles, samples, choices)
    labels = roles["labels"].tags(labels=True) if "labels" in roles else None
    ids = roles["ids"].tags() if "ids" in roles else None
    time, lengths = roles.get("time"), None

    if samples[0].kind == "lists":
        rows = zip(*(column.cells for column in samples))
        values, lengths = pad([[c for cell in row for c in _channels(cell)] for row in rows])
        shape = "a series per row"
    elif ids is not None and len({*ids}) < len(ids) and (time or transpose or len(samples) == 1):
        groups = _steps_of_each(ids, time)
        if labels is not None and any(len({*labels[rows]}) > 1 for rows in groups):
            raise ValueError("the label changes within a series; pass labels=None if it is a value")
        before = table[: 0 if chosen else min(map(table.index, roles.values()))]
        row_numbers = [c for c in before if c.kind == "whole" and (np.diff(c.numbers) > 0).all()]
        samples = [column for column in samples if column not in row_numbers] or samples
        values, lengths = pad([[column.numbers[rows] for column in samples] for rows in groups])
        firsts = [rows[0] for rows in groups]
        labels, ids = None if labels is None else labels[firsts], ids[firsts]
        shape = "a row per time step"
    elif _runs_down(roles, samples) if transpose is None else transpose:
        words = [*filter(re.compile(r"\D*").fullmatch, map(str, time.cells if time else []))]
        if words and (len(words) < len(table[0].cells) or text.TOTAL.fullmatch(words[-1])):
            raise ValueError(f"{time} holds {words[-1]!r}, which is no time")
        values = np.stack([column.numbers for column in samples])
        if time and re.match(r"\d{4}-", str(time.first)) and time.distinct > 1:  # ISO dates sort
            newest_first = pd.Index(time.cells, time.cells.dtype).is_monotonic_decreasing
            values = values[:, ::-1] if newest_first else values
        labels, ids = None, np.array([column.name for column in samples])
        roles, shape = {"time": time} if time else {}, "a series per column"
    else:
        values, shape = np.stack([column.numbers for column in samples], 1), "a series per row"

    used = {*samples, *roles.values()}
    notes = [f"{role} from {column}" for role, column in roles.items()]
    notes += ["no labels"] * (labels is None)
    if unused := [column.name for column in table if column not in used]:
        notes.append(f"left out {text.sample(unused)}")
    return SeriesSet(values, lengths, labels, ids, [*notes, shape])


def _assign_roles(
    table: list[Column], label: Column | None, choices: text.Choices, chosen: Sequence[str | int]
) -> tuple[dict[str, Column], list[Column]]:
    """The column of each role, and the columns that look like samples."""
    names = [column.name for column in table]
    given = {role: choice for role, choice in choices.items() if choice not in ("auto", None)}
    roles = {role: table[text.locate(choice, names)] for role, choice in given.items()}
    samples = [table[text.locate(choice, names)] for choice in chosen]
    taken = {*roles.values(), *samples}
    free = [column for column in table if column not in taken]

    def claim(role: str, column: Column | None) -> None:
        if choices[role] and role not in roles and column in free:
            roles[role] = free.pop(free.index(column))

    def role_by_cells(column: Column) -> str:
        rows = len(column.cells)
        shares_times = "time" in roles and roles["time"].distinct < rows
        return "ids" if column.distinct == rows or shares_times else "labels"

    untagged = [c for c in free[:3] if not re.search("(?i)(id|label|class)$", str(c.name))]
    claim("time", next((column for column in untagged if column.kind == "dates"), None))
    named = {c: role_named(c.name) for c in free if c.kind != "lists" and (c.name or c is table[0])}
    id_columns = [column for column in named if named[column] == "ids" and choices["ids"]]
    free = [column for column in free if column not in id_columns]
    for column, role in named.items():
        if role == "time" or (role == "labels" and (chosen or len(free) > 1)):
            claim(role, column)  # but a lone "target" is the values
    if "time" not in roles and len(free) > 1 < len(table[0].cells):
        claim("time", next((column for column in free if _may_be_time(column, table)), None))
    for column in id_columns:
        numbers_rows = text.simplify(column.name) in INDEX_NAMES and column.kind == "whole"
        if not numbers_rows or ("time" not in roles and column is id_columns[-1]):
            roles.setdefault("ids", column)
    claim("labels", label)
    if chosen:
        return roles, samples

    odd = _not_samples(free, "time" in roles)
    for column in odd:
        if column.kind in ("words", "whole") and column.distinct > 1 and column is not label:
            claim(role_by_cells(column), column)
    free = [column for column in free if column not in odd]

    # With no name to go by, a column at either end may stand out by its numbers.
    if len(free) > 1 and free[0].kind != "lists" and not _numbered(free):
        first, last = table[0], table[-1]
        has_fractions = any(column.has_fractions() for column in free)
        if first is free[0] and first.counts_up() and not free[1].counts_up():
            claim("ids" if first.kind == "whole" else "time", first)
        elif has_fractions and first.kind == "whole" and first.distinct > 1:
            claim(role_by_cells(first), first)
        repeats = last.kind == "whole" and 1 < last.distinct <= len(last.cells) / 2
        if has_fractions and repeats and "time" not in roles:
            claim("labels", last)
    return roles, free


def _refuse_doubts(
    table: list[Column], roles: dict[str, Column], samples: list[Column], choices: text.Choices
) -> None:
    """Where names are no guide, ids, times and labels can pass for samples."""
    nameless = all(c.name == str(n) or isinstance(c.name, int) for n, c in enumerate(samples))
    is_split = nameless and len(table) == 2 and table[1].decimal and table[1].kind == "whole"
    hint = "if its commas are decimal commas, change them to points. If not, " if is_split else ""
    if "time" not in roles and choices["time"] and (nameless or not _numbered(samples)):
        times = [c for c in table[:4] if c in samples or (c.kind == "whole" and not c.counts_up())]
        keys = [c for c in table[:4] if c.kind in ("whole", "words") and len(samples) > 1]
        lone = table[0].name == 0 and roles and not samples[1:] and {*choices.values()} == {"auto"}
        if lone or any(_is_long(key, time, len(table) <= 8) for key in keys for time in times):
            raise ValueError(f"{hint}{MAY_BE_LONG}, or time=0 alone; time=None if rows are series")
    if nameless and choices["labels"] == "auto" and len(samples) > 1 < len(table[0].cells):
        doubts = [c for c in (samples[0], samples[-1]) if c.kind == "whole" and c.numbers.any()]
        for end, beside in (samples[:2], samples[:-3:-1]):  # a few fractions, such as 0.5 and 1.5
            is_full = end.kind == "numbers" and not np.isnan(end.numbers).any()
            doubts += [end] if is_full and 1 < end.distinct <= min(beside.distinct / 2, 10) else []
        if label := roles.get("labels"):  # as in a UCR file, unless it is like the samples
            doubts = [label] if _passes_for(label, samples[0]) else []
        if doubts:
            doubt = min(doubts, key=lambda column: column.distinct)
            options = f"labels={doubt.name!r}, ids={doubt.name!r} or labels=None"
            raise ValueError(f"{hint}{doubt} may hold labels, ids or samples; pass {options}")


def _is_long(ids: Column, time: Column, narrow: bool = True) -> bool:
    """Whether the two columns tell the rows apart in a way that samples would not by chance."""
    rows, series, times = len(ids.cells), ids.distinct, time.distinct
    is_full = rows > (0.5 if narrow else 0.75) * series * times
    is_grid = min(series, times) > 1 and (is_full or (rows / series - 1) * (rows / times - 1) > 20)
    steps = pd.Series(time.numbers).groupby(ids.cells.astype(object)).diff().dropna()
    rises = (steps > 0).all() and len(steps) >= (2 if steps.nunique() == 1 else 8)
    return (is_grid and len({*zip(ids.cells, time.cells)}) == rows) or (narrow and rises)


def _may_be_time(column: Column, table: list[Column]) -> bool:
    """A name such as "T" or "Day (kWh)" may be a sensor's, so the cells must rise too."""
    if not TIME_LIKE.fullmatch(str(column.name)) or column.kind not in ("whole", "numbers"):
        return False
    keys = (key for key in table[:4] if key.kind in ("whole", "words") and key is not column)
    return (np.diff(column.numbers) > 0).mean() > 0.9 or any(_is_long(k, column) for k in keys)


def _passes_for(label: Column, sample: Column) -> bool:
    """Whether both hold whole numbers, and the first's are no class numbers and vary as much."""
    if not label.kind == sample.kind == "whole":
        return False
    repeats = label.distinct < len(label.cells)
    most = min(max(label.distinct, 10 * repeats), 100)
    is_code = label.numbers.min() >= -1 and label.numbers.max() <= most
    return not is_code and (not repeats or 0.5 < label.distinct / sample.distinct < 2)


def _not_samples(free: list[Column], has_time: bool) -> list[Column]:
    if any(column.kind == "lists" for column in free):
        return [column for column in free if column.kind != "lists"]
    # Beside a time column the others are sensors, whose names follow no pattern.
    if not has_time and (steps := _numbered(free)):
        return [column for column in free if column not in steps]
    odd = [c for c in free if c.kind in ("words", "dates") or text.TOTAL.fullmatch(str(c.name))]
    # If most are words, they are values written some other way, which reading them will quote.
    return odd if 2 * len(odd) <= len(free) else []


def _numbered(columns: list[Column]) -> set[Column]:
    """The columns named like t0, t1, t2..., if most are."""
    number = re.compile(r"[-+]?\d[\d.]*(e[-+]\d+)?")
    stems = {c: number.sub("#", c.name.lower()) for c in columns if isinstance(c.name, str)}
    commonest, count = max(Counter(stems.values()).items(), key=lambda p: p[1], default=("", 0))
    return {c for c in stems if stems[c] == commonest and count > max(1, len(columns) / 2)}


def _runs_down(roles: dict[str, Column], samples: list[Column]) -> bool:
    """Whether each column is a series, as in a sensor's export."""
    if "time" not in roles:
        is_single = len(samples) == 1 and "labels" not in roles
        if not is_single and _may_be_channels(samples, roles.get("ids")):
            raise ValueError(f"{MAY_BE_LONG}, or say if time runs down: transpose=True or False")
        return is_single
    time, tagged = roles["time"], len(roles) > 1
    if tagged and _numbered(samples):
        return False
    if tagged or time.distinct < 0.9 * len(time.cells):  # clocks go back, so a few may repeat
        ways = "each column (transpose=True), each row (transpose=False), or the rows that share"
        raise ValueError(f"with times in {time}, say what a series is: {ways} the column ids=")
    return True


def _may_be_channels(samples: list[Column], ids: Column | None) -> bool:
    """Whether the columns are few or named like sensors, with too many rows for a series each."""
    stem, rows = re.sub(r"\d", "", str(samples[0].name)), len(samples[0].cells)
    are_steps = stem != samples[0].name and role_named(stem.lower()) == "time"
    are_many = len(samples) >= 10 and not CHANNEL.fullmatch(text.simplify(stem))
    if are_steps or (are_many and (not stem or _numbered(samples))):
        return False
    if ids is None or (ids.counts_up() and text.simplify(ids.name) != "id"):  # the rows' numbers
        return rows > 2 * len(samples)
    return rows >= 2 * ids.distinct


def _channels(cell: Sequence) -> list[np.ndarray]:
    if not is_list_like(cell):
        raise ValueError(f"a series is missing: found {cell!r} in place of a list")
    nested = len(cell) and is_list_like(cell[0])
    return [np.asarray(channel, np.float64) for channel in (cell if nested else [cell])]


def _steps_of_each(ids: np.ndarray, time: Column | None) -> list[np.ndarray]:
    """Each series' rows of a long table, in order of time."""
    steps = pd.DataFrame({"series": pd.factorize(ids)[0], "time": range(len(ids))})
    if time and time.kind in ("dates", "words") and time.cells.dtype.kind != "m":
        cells = time.cells.astype(str if time.cells.dtype.kind == "M" else object)
        steps["time"] = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        if steps["time"].isna().any():
            raise ValueError(f"write the dates in {time} as 2024-12-31 23:59")
    elif time:
        steps["time"] = time.numbers
    if len(bad := np.flatnonzero(steps.duplicated() | steps["time"].isna())):
        raise ValueError(f"series {ids[bad[0]]} has a repeated or no time in data row {bad[0] + 1}")
    order = steps.sort_values(["series", "time"]).index.to_numpy()
    return np.split(order, np.bincount(steps["series"]).cumsum()[:-1])
