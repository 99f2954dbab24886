"""One table of a profiler's log: its header says what each cell of a row means.

Every pattern here and in reader.py is bounded or possessive, so a line costs only its length.
"""

import csv
import re
from math import nan

from workbench.profiling.names import API_NAME
from workbench.profiling.table import FORMULA_STARTS

UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0}
_TITLES = {
    "share": "time%|share|self cuda %",
    "type": "type|category|section",
    "start": "start",
    "total": "time|total time|total|duration|self cuda",
    "calls": "calls|num calls|# of calls|instances|operations|count",
    "avg": "avg|average|cuda time avg",
    "min": "min|minimum",
    "max": "max|maximum",
    "name": "name|nam|operation",  # an 80-column terminal wraps nvprof's last letter
    "host": "self cpu",
    "host_total": "cpu total",
}
_ROLES = {title: role for role, titles in _TITLES.items() for title in titles.split("|")}
_TITLE = re.compile(
    r"(?:self )?(?:cpu|cuda)(?: time avg| total| mem)?(?: %)?|(?:total time|num calls|# of )?\S*+"
)
_NUMBER = re.compile(
    r"((?:[1-9]\d{0,2}(?:[,'’ ]\d{2,3}){1,5}|\d{1,16})(?:\.\d*+)?(?:[eE][-+]?\d\d?)?)(%|[nuµm]?s|)"  # noqa: RUF001
)
_SWAP_MARKS = str.maketrans(",.", ".,")
# A trace's columns vary and hold spaces. The name follows the last of them that is a number.
_UP_TO_STREAM = re.compile(r".*\s\d++\s++\d++\s")
_UP_TO_NUMBER = re.compile(r".*\s(?:\d++|-|0x\w++)\s")

Row = tuple[str, str, int, float, float, float, float, float]
ROW_FIELDS = ["section", "name", "calls", "total_s", "avg_s", "min_s", "max_s", "percent"]


class Columns:
    def __init__(self, header: str, unit: str = "") -> None:
        header = re.sub(r" ?\((\w{1,3})\)", r"_\1", re.sub(" ++", " ", header.lower()))
        header = re.sub(r" ?\(%\)", "%", header)
        self.separator = next((mark for mark in "|;\t," if header.count(mark) > 1), "")
        if self.separator:
            titles = [title.strip('" ') for title in header.split(self.separator)]
        else:  # nvprof's Type is on few rows, so the reader takes it off
            header = header.removeprefix("type ").replace("xyz", "x y z")
            titles = [*filter(None, _TITLE.findall(header))]
        self.titles = [title.partition("_")[0] for title in titles[:100]]
        self.at = {_ROLES[title]: at for at, title in enumerate(self.titles) if title in _ROLES}
        units = {role: titles[at].partition("_")[2] for role, at in self.at.items()}
        self.units = {role: own or units.get("total") or unit for role, own in units.items()}
        self.is_trace = "duration" in self.titles and "start" in self.at
        is_summary = "calls" in self.at and ("share" in self.at or units.get("total") == "s")
        self.is_timed = {"total", "name"} <= set(self.at) and (self.is_trace or is_summary)
        self._comma = self.separator == ";"

    def take_units(self, line: str) -> bool:
        """Reads the row of units that follows nvprof's header, if this is one."""
        cells = re.findall(r'[^\s,;"|]++', line)
        units = [cell for cell in cells if cell in UNITS]
        roles = [role for role in self.at if role in ("start", "total", "avg", "min", "max")]
        if found := len(units) == len(roles) and cells[0] in ("%", *UNITS):
            self.units.update(zip(roles, units))
        return found

    def read(self, line: str) -> Row:
        """The row's own label, if any, then its figures. A ValueError means that it is no row."""
        texts = self._split(line)
        cells = {role: texts[at].strip() for role, at in self.at.items() if at < len(texts)}
        if len(cells) < len(self.at) or not (name := cells["name"]):
            raise ValueError("too few cells")
        if any(texts[len(self.titles) :]) or (name[0].isdigit() and not self.separator):
            raise ValueError("too many cells")
        if self.is_trace:
            _, time = self._seconds(cells, "start"), self._seconds(cells, "total")
            if name.startswith("cu") and API_NAME.fullmatch(call := name.split(None, 1)[0]):
                name = call  # a launch is followed by its kernel's name
            return "", name, 1, time, time, time, time, nan

        share = cells.get("share", "")
        comma = re.search(r",(\d\d?|\d{4,}+)$", cells.get("avg", ""))  # 1,234 may be a thousand
        self._comma = "," in share or bool(comma) or (self._comma and "." not in share)
        percent = self._number(share)[0] if share and "share" not in self.titles else nan
        calls, unit = self._number(cells["calls"])
        if unit or calls % 1 or not 0 < calls < 1e15:
            raise ValueError("not a count")
        total, avg, low, high = (self._seconds(cells, r) for r in ("total", "avg", "min", "max"))
        label = cells.get("type", "")
        if "host" in cells:  # torch.profiler, whose operators repeat their kernels' time
            if API_NAME.fullmatch(name):
                total = self._seconds(cells, "host")
                return "api", name, int(calls), total, total / calls, nan, nan, nan
            label = "operator" if self._seconds(cells, "host_total") or not total else "gpu"
        elif "share" in self.titles and name[0] == "'" and name[1:2] in FORMULA_STARTS:
            name = name[1:]
        return label, name, int(calls), total, avg, low, high, percent

    def _split(self, line: str) -> list[str]:
        if self.separator:
            return next(csv.reader([line], delimiter=self.separator, strict=True))
        if self.is_trace and self.at["name"] > 2:
            ends_in_stream = self.titles[-2] in ("stream", "strm")
            middle = (_UP_TO_STREAM if ends_in_stream else _UP_TO_NUMBER).match(line)
            if not middle:
                return []
            return [*line.split(None, 2)[:2], *[""] * (self.at["name"] - 2), line[middle.end() :]]
        if "host" in self.at and (percent := re.search(r"\s\d++\.\d++%", line)):
            figures = re.sub(r" [KMG]?[bB]\b", "", line[percent.start() :]).split()
            return [line[: percent.start()], *figures][: len(self.titles)]
        return line.split(None, self.at["name"])

    def _number(self, cell: str) -> tuple[float, str]:
        match = _NUMBER.fullmatch(cell.translate(_SWAP_MARKS) if self._comma else cell)
        if not match:
            raise ValueError("not a number")
        return float(re.sub("[,'’ ]", "", match[1])), match[2]  # noqa: RUF001

    def _seconds(self, cells: dict[str, str], role: str) -> float:
        if role in ("avg", "min", "max") and cells.get(role, "") in ("", "-"):
            return nan
        value, unit = self._number(cells.get(role, ""))
        if (unit := unit or self.units[role]) not in UNITS:
            raise ValueError("no unit")
        return value * UNITS[unit]
