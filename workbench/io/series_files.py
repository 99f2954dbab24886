"""Reads time series from the UCR archive's text forms, .ts, .arff, CSV, NumPy and parquet files."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from workbench.io import text
from workbench.io.series import SeriesSet
from workbench.io.series_tables import Choice, Column, role_named, to_series

Table = tuple[list[Column], Column | None]  # and the label, if the format has a place for it
_BREAK = "\r"  # which no cell holds, as reading a file turns it into "\n"


def read_series(
    path: str | os.PathLike,
    *,
    labels: Choice = "auto",
    ids: Choice = "auto",
    time: Choice = "auto",
    columns: Sequence[str | int] = (),
    header: bool | None = None,
    transpose: bool | None = None,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    quiet: bool = False,
) -> SeriesSet:
    """Reads a file of series, and prints its shape and what was taken as labels and ids.

    `labels`, `ids` and `time` each choose a column by name or position; None says there is none.
    `columns` lists a table's columns of values. `header` says whether a text table's first row
    holds names. `transpose` says whether time runs down the rows (in a 3-D array: whether channels
    come last). `key` picks the array in an .npz. Values are float32 unless that loses digits;
    `dtype` decides instead.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    choices = {"labels": labels, "ids": ids, "time": time}
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    with text.reading(path):
        if suffix in (".npy", ".npz"):
            series = _read_numpy(path, labels, ids, transpose, key)
        else:
            table = READERS[suffix](path) if suffix in READERS else _read_delimited(path, header)
            series = to_series(*table, choices, columns, transpose)
    if dtype is None:
        dtype = np.float32 if _fits_float32(series.values) else np.float64
    series.values = series.values.astype(dtype, copy=False)
    if not quiet:
        print(f"{path.name}: {series}")
    return series


@np.errstate(all="ignore")
def _fits_float32(values: np.ndarray) -> bool:
    """Whether every value is a float32, or is its nearest float32 written to 6 to 9 digits."""
    for part in np.array_split(values.ravel(), values.size // 65536 + 1):
        narrow = part.astype(np.float32).astype(np.float64)
        kept = (narrow == part) | np.isnan(part)
        unit = 10 ** np.floor(np.log10(np.abs(narrow)))
        for decimals in range(5, 9):
            kept |= np.abs(np.round(narrow / unit, decimals) * unit / part - 1) < 1e-15
            if kept.all():
                break
        else:
            return False
    return True


def _read_delimited(path: Path, header: bool | None) -> Table:
    layout = text.find_layout(path)
    header = _has_header(layout) if header is None else header
    names: list = layout.rows[0] if header else []
    heading = _BREAK.join(names) if header else None  # joined files repeat it
    rows = [row.rstrip(_BREAK) for row in _rows(path, layout, header) if row != heading]
    breaks = [row.count(_BREAK) for row in rows]  # rows may be ragged
    width = max(breaks) + 1 if any(rows) else 0
    if header and width == len(names) + 1:  # R writes no name above the row names
        names = ["", *names]
    if header and width > len(names):
        raise ValueError(f"the header has {len(names)} names, but a row has {width} cells")
    padded = (row + _BREAK * (width - 1 - count) for row, count in zip(rows, breaks))
    cells = pc.split_pattern(pa.array(padded, pa.large_string()), _BREAK).flatten()
    table = _grid_columns(names[:width] or range(width), cells, len(rows), layout.decimal)
    is_ucr = not header and path.suffix.lower() in (".tsv", ".txt", "")
    is_label = is_ucr and (table[0].kind in ("words", "dates") or not table[0].has_fractions())
    return table, table[0] if is_label else None


def _rows(path: Path, layout: text.Layout, header: bool) -> Iterator[str]:
    """Each row's cells joined by _BREAK, as a Python object for each cell is slow and large."""
    with path.open(encoding=text.ENCODING) as file:
        for line in islice(file, layout.skipped + header, None):
            cells = [line.rstrip("\n").replace(layout.separator, _BREAK)]
            if '"' in line or " " in line or layout.separator == "::":
                cells = next(text.split(chain([line], file), layout.separator, strict=True))
            is_gap = cells == [""] and line != "\n" and len(layout.rows[0]) == 1  # as in pandas
            if (row := _BREAK.join(cells)).strip(_BREAK) or is_gap:
                yield row


def _grid_columns(names: Sequence, cells: pa.Array, rows: int, decimal: str) -> list[Column]:
    """Those that start with a number or a gap are converted all at once, if they can be."""
    firsts = cells[: len(names)].to_pylist()
    plain = np.array(
        [decimal == "." and (c in text.GAPS or text.is_number(c)) for c in firsts], bool
    )
    cells = cells.take(np.arange(rows * len(names)).reshape(rows, len(names)).ravel("F"))
    table = [Column(name, cells.slice(n * rows, rows), decimal) for n, name in enumerate(names)]
    cells = cells.filter(plain.repeat(rows))
    with suppress(pa.ArrowInvalid):  # each column will then find its bad cell, if it is asked
        cells = pc.if_else(pc.is_in(cells, pa.array(text.GAPS)), None, cells)
        numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if np.isnan(numbers).sum() == cells.null_count:  # Arrow has more ways to spell NaN
            for n, column in enumerate(compress(table, plain)):
                column.numbers = numbers[n * rows : (n + 1) * rows]
    return table


def _has_header(layout: text.Layout) -> bool:
    first, *rest = layout.rows
    numbers = [cell for cell in first if text.is_number(cell)]
    if not numbers or any(map(role_named, filter(None, first))):
        return True
    # Names may be numbers too: 0, 1, 2, years or wavelengths. They run one way, as few series do.
    steps = np.diff(text.to_numbers(numbers, "the first row", layout.decimal))
    is_ordered = (steps > 0).all() or (steps < 0).all()
    has_corner = layout.starts_with_names or (rest and not first[0])  # a heading, or a bad cell
    is_run = rest and is_ordered and (len(steps) > 1 or {*numbers} == {"0", "1"})
    only_whole_row = all(map(str.isdigit, numbers)) and re.search("[.,]", "".join(chain(*rest)))
    if (has_corner and is_ordered) or (is_run and only_whole_row):
        return True
    if not has_corner and not (is_run and np.allclose(steps, steps[0])):
        return False
    raise ValueError(
        f"the first row ({text.sample(first)}) may be names or data; pass header=True or False"
    )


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
    return [Column(name, np.fromiter(cells, object), ".") for name, cells in zip(names, zip(*rows))]


def _read_parquet(path: Path) -> Table:
    frame = pd.read_parquet(path)
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    return [Column(str(name), cells.to_numpy()) for name, cells in frame.items()], None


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
