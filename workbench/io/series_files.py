"""Reads time series from the UCR archive's text forms, .ts, .arff, CSV, NumPy and parquet files."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, dropwhile, islice, repeat
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from workbench.io import text
from workbench.io.series import SeriesSet
from workbench.io.series_tables import Choice, Column, Table, role_named, to_series

_BREAK = "\r"  # which no cell holds, as reading a file turns it into "\n"
_GROUPED = re.compile(r"(?<![^\r])-?\d{1,3}(\.\d{3})+(?![^\r,])")
# A spreadsheet saves a lone column's empty cell as a blank line. Double spacing does not match.
_BLANK_CELL = re.compile(r"\n[-\d.].*+\n([-\d.].*+\n\n++[-\d.]|\n++[-\d.].*+\n.)")
_POWERS = 10.0 ** np.arange(-45, 39)  # all that float32 spans


def read_series(
    path: str | os.PathLike,
    *,
    labels: Choice = "auto",
    ids: Choice = "auto",
    time: Choice = "auto",
    columns: Sequence[str | int] = (),
    header: bool | None = None,
    transpose: bool | None = None,
    decimal: str | None = None,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    quiet: bool = False,
) -> SeriesSet:
    """Reads a file of series, and prints its shape and what was taken as labels and ids.

    `labels`, `ids` and `time` each choose a column by name or position; None says there is none.
    `columns` lists a table's columns of values. `header` says whether a text table's first row
    holds names. `transpose` says whether time runs down the rows (in a 3-D array: whether channels
    come last). With `decimal=","`, 1.234 is over a thousand. `key` picks the array in an .npz.
    Values are float32 unless that loses digits; `dtype` decides instead.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    choices = {"labels": labels, "ids": ids, "time": time}
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    with text.reading(path):
        if suffix in (".npy", ".npz"):
            series = _read_numpy(path, labels, ids, transpose, key)
        else:
            read = READERS.get(suffix, partial(_read_delimited, header=header, decimal=decimal))
            series = to_series(read(path), choices, columns, transpose)
    if dtype is None:
        dtype = np.float32 if _fits_float32(series.values) else np.float64
    series.values = series.values.astype(dtype, copy=False)
    if not quiet:
        print(f"{path.name}: {series}")
    return series


@np.errstate(all="ignore")
def _fits_float32(values: np.ndarray) -> bool:
    """Whether every value is a float32, or is its nearest float32 written to 6 to 9 digits."""
    for part in np.array_split(values.ravel(), values.size // 16384 + 1):
        narrow = part.astype(np.float32).astype(np.float64)
        kept = (narrow == part) | np.isnan(part)
        unit = _POWERS.take(np.floor(np.log10(np.abs(narrow))).astype(int) + 45, mode="clip")
        written = (np.round(narrow / unit, decimals) * unit for decimals in range(5, 9))
        if not any((kept := kept | (abs(value / part - 1) < 1e-15)).all() for value in written):
            return False
    return True


def _read_delimited(path: Path, header: bool | None, decimal: str | None) -> Table:
    layout = text.find_layout(path)
    header = _has_header(layout) if header is None else header
    if len(layout.rows[0]) == 1 and _BLANK_CELL.search(path.read_text(text.ENCODING)):
        raise ValueError("a blank line in its one column may be a gap; write NaN, or remove it")
    rows = _rows(path, layout, header)
    if decimal == ",":
        rows = (_GROUPED.sub(lambda number: number[0].replace(".", ""), row) for row in rows)
    cells = pc.split_pattern(pa.array(rows, pa.large_string()), _BREAK)
    table = _grid_columns(layout.rows[0] if header else [], cells, decimal or layout.decimal)
    if not (header or any(any(column.cells) for column in table[1::2])):  # doubled, to line up
        table = table[::2]
    fractions = (column.cells for column in table if column.kind == "numbers")
    if not decimal and (cell := layout.thousands_point(fractions, alone=layout.separator == ";")):
        raise ValueError(f'if {cell!r} is over a thousand, pass decimal=","; if not, decimal="."')
    is_ucr = not header and path.suffix.lower() in (".tsv", ".txt", "")
    is_label = is_ucr and (table[0].kind in ("words", "dates") or not table[0].has_fractions())
    return table, table[0] if is_label else None


def _rows(path: Path, layout: text.Layout, header: bool) -> Iterator[str]:
    """Each row's cells joined by _BREAK, as a Python object for each cell is slow and large."""
    mark, heading = layout.separator, header and _BREAK.join(layout.rows[0])  # which may recur
    with path.open(encoding=text.ENCODING) as file:
        for line in islice(file, layout.skipped + header, None):
            cells = [line.lstrip("\ufeff").rstrip("\n").replace(mark, _BREAK)]
            if '"' in line or (" " in line and (" " in (mark, line[0]) or f"{mark} " in line)):
                cells = next(text.split(chain([line], file), mark, strict=True))
            is_gap = cells == [""] and line != "\n" and len(layout.rows[0]) == 1  # as in pandas
            if (row := _BREAK.join(cells)) != heading and ((row := row.rstrip(_BREAK)) or is_gap):
                yield row


def _grid_columns(names: list, rows: pa.Array, decimal: str) -> list[Column]:
    """Those that start with a number or a gap are converted all at once, if they can be."""
    cells, starts, counts = rows.values, rows.offsets.to_numpy()[:-1], np.diff(rows.offsets)
    present = np.arange(width := counts.max(initial=0)) < counts[:, None]  # rows may be ragged
    if names and width == len(names) + 1:  # R writes no name above the row names
        names = ["", *names]
    if names and width > len(names):
        raise ValueError(f"the header has {len(names)} names, but a row has {width} cells")

    def fetch(n: int) -> np.ndarray:
        return np.asarray(cells.take(pa.array(starts + n, mask=~present[:, n])).fill_null(""))

    heads = zip(range(width), names or range(width), chain(rows[:1].flatten().tolist(), repeat("")))
    table = [Column(name, partial(fetch, n), first, decimal) for n, name, first in heads]
    plain = np.array([c.first in text.GAPS or text.is_number(c.first) for c in table], bool)
    wanted = (present & plain)[present] & ~np.asarray(pc.is_in(cells, pa.array(text.GAPS)))
    numbers = pc.if_else(wanted, cells, None)
    if decimal == ",":  # and a point must fail
        numbers = pc.replace_substring(pc.replace_substring(numbers, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):  # each column will then find its bad cell, if it is asked
        numbers = numbers.cast(pa.float64())
        if not pc.any(pc.is_nan(numbers)).as_py():  # Arrow has more ways to spell NaN
            grid = np.full(present.shape, np.nan, order="F")
            grid[present] = numbers
            for n in np.flatnonzero(plain):
                table[n].numbers = grid[:, n]
    return [*dropwhile(lambda c: c.name == "" and not any(c.cells), table)]  # a sheet's margin


def _has_header(layout: text.Layout) -> bool:
    first, *rest = layout.rows
    numbers = [cell for cell in first if text.is_number(cell)]
    others = (row for row in rest if row != first)  # "Target" is a label if it comes again
    named = numbers and any(map(role_named, {*first}.difference([""], numbers, *others)))
    is_whole = all(map(str.isdigit, numbers))
    if not numbers or (named and (is_whole or len(numbers) < 3)):
        return True
    # Names may be numbers too: 0, 1, 2, years or wavelengths. They run one way, as few series do.
    rows = ([*filter(text.is_number, row)] for row in layout.rows)
    each = (np.diff(text.to_numbers(row, "a row", layout.decimal)) for row in rows)
    is_ordered = ((steps := next(each)) > 0).all() or (steps < 0).all()
    has_corner = named or layout.starts_with_names or (rest and not first[0])  # or a bad cell
    is_run = rest and is_ordered and (len(steps) > 1 or {*numbers} == {"0", "1"})
    only_whole_row = is_whole and re.search("[.,]", "".join(chain(*rest)))
    if (has_corner and is_ordered) or (is_run and only_whole_row):
        return True
    turns = ({-1, 1} <= {*np.sign(below[2:])} for below in each)  # past any id and label
    only_run = is_run and len(steps) > 5 and first[0] in numbers and np.mean([*turns]) > 0.8
    only_zero = first == ["0"] and only_whole_row and not any(row[0].isdigit() for row in rest)
    if not (has_corner or only_run or only_zero or (is_run and np.allclose(steps, steps[0]))):
        return False
    shown = text.sample(first)
    raise ValueError(f"the first row ({shown}) may be names or data; pass header=True or False")


def _read_sections(path: Path) -> tuple[str, list[tuple[str, str]]]:
    """The text before @data, and the lines after it, each with where it is."""
    numbered = enumerate(map(str.strip, path.read_text(text.ENCODING).split("\n")), 1)
    lines = [(f"line {number}", line) for number, line in numbered if line and line[0] not in "#%"]
    for position, (_, line) in enumerate(lines):
        if line.lower() == "@data":
            return "\n".join(line for _, line in lines[:position]), lines[position + 1 :]
    raise ValueError("there is no @data line")


def _read_ts(path: Path) -> Table:
    head, body = _read_sections(path)
    flags = dict(re.findall(r"^@(\w+)\s+(\w+)", head.lower(), re.MULTILINE))
    labelled = "true" in (flags.get("classlabel"), flags.get("targetlabel"))
    rows = []
    for where, line in body:
        if flags.get("timestamps") == "true":
            line = re.sub(r"\([^()]*,([^(),]*)\)", r"\1", line)
        fields = line.split(":")
        if labelled and (len(fields) < 2 or "," in fields[-1]):
            raise ValueError(f"{where} does not end in a colon and a label")
        channels = [text.to_numbers(f.split(","), where) for f in fields[: len(fields) - labelled]]
        rows.append([channels, fields[-1]] if labelled else [channels])
    return _columns(["series", "label"], rows), None


def _read_arff(path: Path) -> Table:
    head, body = _read_sections(path)
    # A multichannel file has one relational attribute, whose inner attributes are the steps.
    outer = re.sub(r"(?is)(\srelational)\n.*?@end", r"\1\n", head)
    attributes = re.findall(r"""(?im)^@attribute\s+('.*?'|".*?"|\S+)\s*(\S+)""", outer)
    names = [name.strip("'\"") for name, _ in attributes]
    kinds = [kind.lower() for _, kind in attributes]
    rows = []
    for where, line in body:
        quote = '"' if line[0] == '"' or line[-1] == '"' else "'"
        if "relational" in kinds and line[0] == quote:  # too long for the csv module
            case, _, rest = line[1:].partition(quote)
            channels = [text.to_numbers(part.split(","), where) for part in case.split(r"\n")]
            # Short series are padded with gaps.
            end = max(np.flatnonzero(~np.isnan(part)).max(initial=-1) for part in channels) + 1
            tags = next(csv.reader([rest], quotechar=quote, skipinitialspace=True))[1:]
            cells = [[channel[:end] for channel in channels], *tags]
        else:
            cells = list(next(csv.reader([line], quotechar=quote, skipinitialspace=True)))
        if len(cells) != len(names):
            raise ValueError(f"{where} has {len(cells)} values for {len(names)} attributes")
        rows.append(cells)
    table = _columns(names, rows)
    return table, table[-1] if table and kinds[-1].startswith(("{", "string")) else None


def _columns(names: list[str], rows: list[list]) -> list[Column]:
    columns = zip(names, zip(*rows))
    return [Column(name, partial(np.fromiter, c, object), c[0], ".") for name, c in columns]


def _read_parquet(path: Path) -> Table:
    frame = pd.read_parquet(path)
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    return [Column(str(n), c.to_numpy, next(iter(c.dropna()), "")) for n, c in frame.items()], None


def _read_numpy(
    path: Path, labels: Choice, ids: Choice, transpose: bool | None, key: str | None
) -> SeriesSet:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"values": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    keys = [key] if key else [name for name in arrays if arrays[name].ndim > 1] or list(arrays)
    if len(keys) != 1 or keys[0] not in arrays:
        raise ValueError(f"choose the array of series with key=: {text.sample(list(arrays))}")
    values = np.atleast_2d(arrays.pop(key := keys[0]))
    if transpose is None:
        transpose = values.ndim == 3 and values.shape[1] > values.shape[2]
    notes = ["last two axes swapped"] * transpose
    values = values.swapaxes(-1, -2) if transpose else values

    tags, columns = {}, []
    usual = {"labels": ["labels", "y", re.sub("^[xX]", "y", key)], "ids": ["ids"]}
    for role, choice in (("labels", labels), ("ids", ids)):
        if choice == "auto":
            choice = next((name for name in usual[role] if name in arrays), None)
        if isinstance(choice, int) and values.ndim == 2:
            columns.append(text.locate(choice, range(values.shape[1])))
            tags[role] = values[:, columns[-1]]
            notes.append(f"{role} from column {choice}")
        elif choice is not None:
            tags[role] = list(arrays.values())[text.locate(choice, list(arrays))]
            notes.append(f"{role} from array {choice!r}")
    values = np.delete(values, columns, axis=1) if columns else values
    notes += ["no labels"] * ("labels" not in tags)
    return SeriesSet(values, None, tags.get("labels"), tags.get("ids"), notes)


READERS = {".ts": _read_ts, ".arff": _read_arff, ".parquet": _read_parquet, ".pq": _read_parquet}
