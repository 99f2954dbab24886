"""What every reader needs for text: where a table starts, and cells as numbers or as ids."""

import csv
import re
import statistics
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

Choices = dict[str, str | int | None]  # the column of each role, by name or position
ENCODING = "utf-8-sig"
GAPS = {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL"}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?[iI]nf|NaN|nan|NA|\?")
# No leading zeros: "007" is a name. The exponent is how R and the UCR archive write some ids.
PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d\d)?")
TOTAL = re.compile(r"(grand |sub)?total(s|e)?:?|sum|summe|somme|gesamt", re.IGNORECASE)
ROUNDED = re.compile(r"\d([.,]\d+)?E\+[1-9]\d")  # what Excel makes of a long id
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,\s]\d{3})+")
# "1,234" might be a thousand, so it is no evidence either way.
DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+([eE][-+]?\d+)?")


class Layout(NamedTuple):
    """How a delimited file is written, as its first lines show."""

    separator: str
    decimal: str
    skipped: int  # lines above the table
    rows: list[list[str]]  # the table's first rows, header included

    @property
    def starts_with_names(self) -> bool:
        """Whether the first row has text above a column of numbers."""
        # Past the first column, a word among numbers is more likely a bad cell.
        columns = islice(zip(*self.rows), 1 if any(map(is_number, self.rows[0])) else None)
        tops = (top for top, *below in columns if below and all(map(is_number, below)))
        return not all(map(is_number, tops))

    def thousands_point(self, more: Iterable[Collection[str]], alone: bool = False) -> str | None:
        """A cell like 1.234, if all points are such and, unless `alone`, mix with integers."""
        found: list[str] = []
        for cells in chain(zip(*self.rows[1:]), more):  # whole columns, beyond the first rows
            pointed = [cell.strip() for cell in cells if "." in cell and is_number(cell)]
            if "," in (self.separator, self.decimal) or not all(map(THOUSANDS.fullmatch, pointed)):
                return None
            found += pointed[:1] if pointed and (alone or any(map(str.isdigit, cells))) else []
        return found[0] if found else None


def find_layout(path: Path) -> Layout:
    with path.open(encoding=ENCODING) as file:
        lines = [line.removeprefix("# ").rstrip("\n") for line in islice(file, 50)]
    unquoted = [re.sub(r'"[^"]*"', "x", line) for line in lines if line.strip()]
    uses = {mark: sum(mark in line for line in unquoted) for mark in ("::", "\t", ";", ",", "|")}
    commonest = max(uses, key=uses.__getitem__)
    separator = commonest if 2 * uses[commonest] >= len(unquoted) else " "

    rows = [[cell.strip() for cell in next(split([line], separator))] for line in lines]
    filled = {number: [*filter(None, row)] for number, row in enumerate(rows) if any(row)}
    if not filled:
        raise ValueError("the file is empty")
    # Titles and export details are short rows of words; a short row of numbers is data.
    width = statistics.median_low(map(len, filled.values()))
    start = next(
        number
        for number, cells in filled.items()
        if 2 * len(cells) > width
        or 2 * sum(map(is_number, cells)) > len(cells)
        or (width == 2 and rows[number] == ["", *cells])  # the header of an index and one column
    )
    table = [rows[number] for number in filled if number >= start]
    commas = any(DECIMAL_COMMA.fullmatch(cell) for row in table for cell in row if "," in cell)
    return Layout(separator, "," if commas else ".", start, table)


def split(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    if separator == "::":
        lines, separator = (line.replace("::", "\t") for line in lines), "\t"
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def is_number(cell: Any) -> bool:
    return bool(NUMBER.fullmatch(str(cell).strip()))


def simplify(name: Any) -> str:
    """A column's name without its spelling: "User ID", "user_id" and "userId" are all "userid"."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def locate(choice: str | int, names: Sequence[Any]) -> int:
    """The position of the column that the user chose by name or by position."""
    if type(choice) is int and -len(names) <= choice < len(names):
        return choice % len(names)
    for spelling in (str, simplify):
        if spelling(choice) in (spelt := [spelling(name) for name in names]):
            return spelt.index(spelling(choice))
    raise ValueError(f"there is no column {choice!r} among {sample(names)}")


def sample(values: Sequence[Any]) -> str:
    return ", ".join(map(repr, values[:8])) + (", ..." if len(values) > 8 else "")


def to_numbers(cells: Collection[Any], where: str, decimal: str = ".") -> np.ndarray:
    """Cells as float64, with NaN for gaps."""
    if decimal == ".":
        with suppress(ValueError, TypeError):  # the loop below finds which cell it was
            return np.array(cells, np.float64)
    swap = str.maketrans(",.", ".,") if decimal == "," else {}
    numbers = []
    for cell in cells:
        text = str(cell).strip() if pd.notna(cell) else ""
        try:
            numbers.append(np.nan if text in GAPS else float(text.translate(swap)))
        except ValueError:
            why = f"which is not a number written like 1234{decimal}5"
            raise ValueError(f"{where} holds {text[:40]!r}, {why}") from None
    return np.array(numbers)


def to_ids(cells: Any, where: str, labels: bool = False) -> np.ndarray:
    """Distinct cells, in order of appearance, as numbers if all plainly are, else as text."""
    cells = pa.array(cells)
    with suppress(pa.ArrowInvalid):  # most ids are integers, which need none of the checks below
        if (whole := cells.cast(pa.int64())).cast(cells.type).equals(cells):
            return np.array(whole)
    texts = [unicodedata.normalize("NFC", cell.strip()) for cell in cells.tolist()]
    if any(map(str.isdigit, texts)) and (marked := next(filter(THOUSANDS.fullmatch, texts), None)):
        raise ValueError(f"{where} holds {marked!r}; export it with no thousands separator")
    words = [text for text in texts if not PLAIN_NUMBER.fullmatch(text)]
    if not words:
        numbers = [Decimal(text) for text in texts]
        if all(abs(number) < 2**63 and number % 1 == 0 for number in numbers):
            return np.array([int(number) for number in numbers], np.int64)
        return np.array(texts, np.float64 if labels else object)
    is_lone = len(words) == 1 < len(texts) - 1 and not re.search(r"\d", words[0])
    is_gap = GAPS.issuperset(words) and (labels or len(words) < len(texts))
    if TOTAL.fullmatch(words[-1]) or (is_lone and not labels) or is_gap:
        why = "which looks like a total, a heading or a gap; remove that row, or rename it"
        raise ValueError(f"{where} holds {words[-1]!r}, {why}")
    if rounded := next(filter(ROUNDED.fullmatch, words), None):
        raise ValueError(f"{where} holds {rounded!r}, rounded by a spreadsheet; export it as text")
    return np.array(texts, object)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Puts the file's name on whatever is wrong with it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 text; unpack it, or save it as such") from error
    except (ValueError, EOFError, BadZipFile, csv.Error) as error:
        raise ValueError(f"{path.name}: {error}") from error
