"""Reads time series from the UCR archive's text forms, .ts, .arff, CSV, NumPy and parquet files."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from workbench.io import text
from workbench.io.series import SeriesSet
from workbench.io.series_tables import Choice, Choices, Table, has_role, to_series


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
    choices = Choices(labels, ids, time, columns, transpose)
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    with text.reading(path):
        if suffix in (".npy", ".npz"):
            series = _read_numpy(path, choices, key)
        elif suffix in READERS:
            series = to_series(READERS[suffix](path), choices)
        else:
            table, notes = _read_delimited(path, header)
            series = to_series(table, choices)
            series.notes += notes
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
        if not kept.all():
            return False
    return True


def _read_delimited(path: Path, header: bool | None) -> tuple[Table, list[str]]:
    layout = text.find_layout(path)
    first = layout.rows[0]
    if header is None:
        header = _has_header(layout)
    with path.open(encoding=text.ENCODING) as file:
        separator = layout.separator
        counts = (line.count(separator) + 1 if separator else len(line.split()) for line in file)
        width = max(counts)  # rows may be ragged
    # What may be a label or an id is kept as text, so that "007" survives.
    as_text = {0, 1, len(first) - 1} | {
        c for c, name in enumerate(first) if header and has_role(name)
    }
    frame = pd.read_csv(
        path,
        encoding=text.ENCODING,
        sep=separator or r"\s+",
        decimal=layout.decimal,
        skiprows=layout.skipped + header,
        names=range(width),
        dtype=dict.fromkeys(as_text, str),
        na_values=["", "NaN", "nan"],  # "NA" may be an id; among samples it is a gap all the same
        keep_default_na=False,
        skipinitialspace=True,
        low_memory=False,
    )
    filled = frame.notna().to_numpy()
    frame = frame.iloc[filled.any(axis=1), : np.flatnonzero(filled.any(axis=0)).max(initial=0) + 1]
    if header and frame.shape[1] == len(first) + 1:  # R writes no name above the row names
        first = ["", *first]
    if header and frame.shape[1] > len(first):
        raise ValueError(f"the header has {len(first)} names, but a row has {frame.shape[1]} cells")
    table = Table(frame, first if header else None, layout.decimal)
    is_ucr = not header and path.suffix.lower() in (".tsv", ".txt", "")
    if is_ucr and (table.is_whole(0) or table.is_words(0)):
        table.label_column = 0
    notes = ["first row is the header"] * header
    return table, notes + [f"skipped {layout.skipped} lines above the table"] * (layout.skipped > 0)


def _has_header(layout: text.Layout) -> bool:
    first, *rest = layout.rows
    numbers = [cell for cell in first if text.is_number(cell)]
    roles = [cell for cell in first if cell and has_role(cell)]
    if layout.starts_with_names or roles or not numbers:
        return True
    # Names may be numbers too: 0, 1, 2 or years. They go up evenly, as few series do.
    steps = set(np.diff([int(cell) for cell in numbers])) if all(map(str.isdigit, numbers)) else {0}
    if len(steps) != 1 or min(steps) < 1 or not rest or (len(numbers) < 3 and numbers[0] != "0"):
        return False
    if not first[0] or any(re.search(r"[.,]", cell) for row in rest for cell in row):
        return True
    raise ValueError(
        f"the first row ({text.sample(first)}) may be names or data; pass header=True or False"
    )


def _read_sections(path: Path) -> tuple[list[str], list[tuple[str, str]]]:
    """The lines before @data, and those after it, each with where it is."""
    with path.open(encoding=text.ENCODING) as file:
        lines = [(f"line {number}", line.strip()) for number, line in enumerate(file, 1)]
    lines = [(where, line) for where, line in lines if line and line[0] not in "#%"]
    for position, (_, line) in enumerate(lines):
        if line.lower() == "@data":
            return [line for _, line in lines[:position]], lines[position + 1 :]
    raise ValueError("there is no @data line")


def _read_ts(path: Path) -> Table:
    head, body = _read_sections(path)
    flags = dict(re.findall(r"^@(\w+)\s+(\w+)", "\n".join(head).lower(), re.MULTILINE))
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
    return Table(pd.DataFrame(rows), ["series", "label"])


def _read_arff(path: Path) -> Table:
    head, body = _read_sections(path)
    # A multichannel file has one relational attribute, whose inner attributes are the steps.
    outer = re.sub(r"(?is)(\srelational)\n.*?@end", r"\1\n", "\n".join(head))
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
    nominal = bool(kinds) and kinds[-1].startswith(("{", "string"))
    return Table(pd.DataFrame(rows), names, label_column=len(names) - 1 if nominal else None)


def _read_parquet(path: Path) -> Table:
    frame = pd.read_parquet(path)
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    return Table(frame.set_axis(range(len(names)), axis=1), names, from_text=False)


def _read_numpy(path: Path, choices: Choices, key: str | None) -> SeriesSet:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"values": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    candidates = [key] if key else [name for name, array in arrays.items() if array.ndim > 1]
    if len(arrays) == 1 and not key:
        candidates = list(arrays)
    if len(candidates) != 1 or candidates[0] not in arrays:
        raise ValueError(f"choose the array of series with key=: {text.sample(list(arrays))}")
    values = np.atleast_2d(arrays[key := candidates[0]])
    transpose = choices.transpose
    if transpose is None:
        transpose = values.ndim == 3 and values.shape[1] > values.shape[2]
    notes = ["last two axes swapped"] * transpose
    values = values.swapaxes(-1, -2) if transpose else values

    tags, columns = {}, []
    for role, usual in {
        "labels": ["labels", "y", re.sub("^[xX]", "y", key)],
        "ids": ["ids"],
    }.items():
        choice = getattr(choices, role)
        if choice == "auto":
            choice = next((name for name in usual if name in arrays and name != key), None)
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
