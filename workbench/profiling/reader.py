"""Finds the timing tables in a log of nvprof, Nsight Systems or torch.profiler, however pasted."""

import csv
import re
import warnings
from os import PathLike
from pathlib import Path

import pandas as pd

from workbench.profiling.columns import ROW_FIELDS, Columns
from workbench.profiling.names import API_NAME
from workbench.profiling.table import SECTIONS, Profile

_NVPROF = Columns("Time(%) Time Calls Avg Min Max Name")
_HEADER = re.compile(r"\b(?:name?|operation|max|maximum)\b", re.I)
_SECTION = re.compile(r"(?P<gpu>Profiling result)|(?P<api>API calls|CUDA.API.S)", re.I)
_LABELS = {label.lower(): key for key, title in SECTIONS.items() for label in (key, title)}
_LABELS |= {"cuda_api": "api", "cuda_kernel": "gpu", "memory_oper": "gpu", "operator": "operator"}
_LABEL = re.compile(r"(GPU activities|API calls|CPU kernels|Range|Open\w++ \(\w++\)):", re.I)
_TITLE = re.compile(  # nvprof's status line; the name of Nsight's report; its heading
    r"==\d*+=++ (?!Warning|Error)([\w ()]{1,40}):\W*+$|.*(?:reports/|Executing ')(\w++)(?:\.py|')"
    r"|\W*+((?=CUDA|NVTX|OS |Op|MPI|Vulkan|Unified)[\w /()-]{1,60} (?:Statistics|Summary).*)"
)
_NOT_CUDA = re.compile(r"nvtx|osrt|os runtime|operating sys|open[a-z]|mpi|vulkan|unified|^um", re.I)
_NOT_TIMES = re.compile(r"\b([kmg]?i?b|size|metric|event|range)\b", re.I)
_REMARK = re.compile(  # our own lines above a table, and nvprof's complaints
    r"(?:={8} (?!NVPROF|Profiling |Device |.*(?:result|calls):$)|==\d++== (?=Warning|Error)"
    r"|(?=No kernels were profiled\.$))(.++)"
)
_FIGURES = re.compile(r"\d% ++\d|\d[num]?s ++\d[\d.]*+[num]?s? ++\d")
_REST_OF_NAME = re.compile(r"(?:\w++ (?=\w))?[\w:]*+[(<]")
_NO_TABLE = "No timings found: no table of nvprof, Nsight Systems or torch.profiler (with CUDA)."


def read_profile(path: str | PathLike[str]) -> Profile:
    """A saved log, or a CSV file from a profiler or from `Profile.to_csv`. See `parse_profile`."""
    path = Path(path).expanduser()
    text = path.read_text("utf-8-sig", errors="replace")  # the program's output may be anything
    if "\0" in text[:1000]:
        raise ValueError(
            f"{path.name} is not UTF-8 text. Save it as such; for a profiler's own file, save "
            "what `nsys stats FILE` or `nvprof -i FILE` prints."
        )
    profile = parse_profile(text)
    profile.source = profile.source or path.name
    return profile


def parse_profile(text: str) -> Profile:
    """The timings in a log's text. Processes, devices and the lines of a trace are added up.

    Damaged rows are left out, with a warning; `notes` names them and `dropped` counts them.
    """
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}: wb.read_profile reads files")
    log = _Log()
    for log.number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        log.feed(line)
    log.end_name()
    rows = pd.DataFrame(log.rows, columns=[*ROW_FIELDS, "table", "rank"])
    rows = rows.astype({"name": str, "calls": "int64"} | dict.fromkeys(ROW_FIELDS[3:], float))
    faults = log.damaged[:5]
    if len(log.damaged) > 5:
        faults.append(f"So were {len(log.damaged) - 5:,} more lines.")
    rows = _counted_once(rows)
    for fault in (faults := faults + _doubts(rows)):
        warnings.warn(fault, stacklevel=2)
    note = next((remark for remark in log.remarks if remark.startswith("No ")), _NO_TABLE)
    if re.search("(Metric|Event) result:", text):
        note = "This log holds nvprof's metrics or events, which are not timings."
    note = note if rows.empty else ""
    notes = [*dict.fromkeys(filter(None, [note, *faults, *list(log.remarks)[:30]]))]
    return Profile(_merged(rows), log.source, note, notes, dropped=len(log.damaged))


class _Log:
    """Takes a log line by line. Until a header says otherwise, a table is taken to be nvprof's."""

    def __init__(self) -> None:
        self.rows: list[list] = []
        self.damaged: list[str] = []
        self.remarks: dict[str, None] = {}
        self.source = self._title = ""
        self.number = self._quotes = self._depth = self._width = self._widest = 0
        self._pieces: list[str] = []  # of the latest row's name, which may go on
        self._begin(None)

    def feed(self, raw: str) -> None:
        if not raw.isascii() or "\x1b" in raw:  # colours, and no-break spaces within numbers
            raw = re.sub(r"\x1b\[[\d;]*+m|\u202f", "", raw)
            raw = re.sub(r"(?<=\d)\xa0(?=\d{3})", "", raw) if " " in raw else raw
            raw = raw.replace("\xa0", " ")
        if "\t" not in raw.strip("> \t"):  # an indent, not cells
            raw = raw.replace("\t", " ")
        line = raw.lstrip("> ").rstrip(" ")
        quotes = raw.count(">", 0, raw.find(line[:1]))
        before, glued, header = line.partition("Time(%) ")
        if glued and before.strip("|,; \t") not in ("", "Type"):
            self.feed(raw[: raw.index(glued)].rstrip().removesuffix(" Type"))
            line = glued + header
        if not line.strip(",;|\t"):
            return
        if self._take_row(line):
            self._quotes = quotes
        elif self._take_heading(line) or self._take_damage(line):
            self.end_name()
        else:
            self._continue_name(">" * (quotes - self._quotes) + line.strip("\t"))
        self._width, self._widest = len(raw), max(len(raw), self._widest)

    def end_name(self) -> None:
        if len(self._pieces) > 1 and self._depth <= 0:  # else what followed was not its rest
            self.rows[-1][1] = "".join(self._pieces)
        self._pieces = []

    def _begin(self, header: Columns | None) -> None:
        self._header, self._table = header, self.number
        self._columns = header or _NVPROF
        self._width = self._widest = 0
        self._is_skipped = bool(_NOT_CUDA.search(self._title) or (header and not header.is_timed))
        self._section = ""
        if header and {"instances", "operations", "count"} & set(header.titles):
            self._section = "gpu"
        elif header and not header.is_trace and (title := _SECTION.match(self._title)):
            self._section = title.lastgroup or ""
        if header and self._title != "NVTX result":  # the only title with several tables
            self._title = ""

    def _take_row(self, line: str) -> bool:
        columns = self._columns
        if self._is_skipped:
            return False
        if label := _LABEL.match(line):
            self._section = _LABELS.get(label[1].lower(), "other")
            line = line[label.end() :]
        try:
            own_label, name, *figures = columns.read(line)
        except (ValueError, csv.Error):
            return False
        section = self._section
        if own_label:
            if not (own_label.lower() in _LABELS or _LABEL.match(f"{own_label}:")):
                return False
            section = _LABELS.get(own_label.lower(), "other")
        elif not section:  # with no title, only its names tell Nsight's CUDA table from its OS one
            rest = "other" if "total time" in columns.titles else "gpu"
            section = "api" if API_NAME.fullmatch(name) else rest
        self.end_name()
        rank = 2 if columns.is_trace else int("category" in columns.titles)  # for _counted_once
        self.rows.append([section, name, *figures, self._table, rank])
        self._pieces = [name]
        return True

    def _take_heading(self, line: str) -> bool:
        if remark := _REMARK.match(line):
            if remark[1].startswith("Source: "):
                self.source = remark[1].removeprefix("Source: ")
            else:
                self.remarks[remark[1]] = None
        elif title := _TITLE.match(line):
            self._title = title[1] or title[2] or title[3]
            self._begin(None)
        elif _HEADER.search(line):
            unit = "ns" if "nanoseconds" in self._title else ""
            header = Columns(line, unit)
            if not (header.is_timed or {"avg", "min", "max"} <= set(header.at)):
                return False
            if not (header.is_timed or _NOT_TIMES.search(f"{self._title} {line}")):
                self._leave_out(f"{line[:60]} (and the rows under this header)")
            self._begin(header)
        elif not (self._header and self._header.take_units(line)):
            return line.startswith(("==", "```", "~~~"))
        return True

    def _take_damage(self, line: str) -> bool:
        if self._pieces and re.match(r"[\w:*=() ]{0,20}(, |>)", line):
            return False  # the numbers of a wrapped template
        words = re.split(r'[\s,;|"]++', _LABEL.sub("", line[:200]).strip('"| '))
        figures = [word[:1].isdigit() for word in words[:9]]
        starts_as_row = all(figures[:2]) and (len(words) > 1 or "." in line)
        has_figures = sum(figures) > (1 if self._columns.is_trace else 4)
        has_cells = self._columns.separator and re.search(r"[,;|\t] *+\d", line)
        expected = (self._header or self._title) and (starts_as_row or has_figures or has_cells)
        if is_row := bool(expected or _FIGURES.search(line)):
            self._leave_out(line)
        return is_row

    def _leave_out(self, line: str) -> None:
        if not self._is_skipped:
            self.damaged.append(f"Line {self.number} is damaged and was left out: {line[:100]!r}")

    def _continue_name(self, piece: str) -> None:
        """Joins a line to the name above it if a terminal seems to have wrapped that name."""
        if not self._pieces:
            return
        last = self._pieces[-1]
        if len(self._pieces) == 1:
            self._depth = _depth(last)
        filled_line = self._width >= max(self._widest, 79) and re.fullmatch(r"\w++", piece)
        opens = _REST_OF_NAME.match(piece) and (_depth(piece) > 0 or piece.endswith((")", "]")))
        is_whole = self._depth <= 0 and (last.endswith((")", "]")) or not (filled_line or opens))
        if is_whole or last.endswith(("...", "…")):
            self.end_name()
        else:
            self._pieces.append(" " * last.endswith((",", "unsigned", "void")) + piece)
            self._depth += _depth(piece)


def _depth(text: str) -> int:
    return sum(map(text.count, "([<")) - sum(map(text.count, ")]>"))


def _counted_once(rows: pd.DataFrame) -> pd.DataFrame:
    """Without annotations, and without traces or combined reports that repeat a summary."""
    operators = rows["name"][rows.section == "operator"]
    repeats = rows["name"].isin(operators) | rows["name"].str.match(r"ProfilerStep|Optimizer\.")
    rows = rows.assign(name=rows["name"].str.replace(r" \[\d+\]$", "", regex=True))  # a trace's id
    rows = rows[rows.section.isin(SECTIONS) & ~repeats]
    return rows[rows["rank"] == rows.groupby(["section", "name"])["rank"].transform("min")]


def _doubts(rows: pd.DataFrame) -> list[str]:
    """Checks the tables against themselves, which finds lost digits and lost rows."""
    ratio = rows.total_s / (rows.calls * rows.avg_s)  # rounding can make it 1/2 or 2
    odd = rows["name"][(rows.avg_s * rows.total_s > 0) & ~ratio.between(0.45, 2.2)]
    doubts = [f"The total of {name[:100]!r} is not calls times average." for name in odd[:5]]
    printed = rows[rows["rank"] == 0].dropna(subset="percent")
    slack = 0.1 + 0.9 * (printed.percent % 1 == 0)  # some versions of Nsight cut off the decimals
    sums = printed.assign(slack=slack).groupby(["table", "section"])[["percent", "slack"]].sum()
    off = sums.percent[(sums.percent - 100).abs() > sums.slack + 0.1]
    return doubts + [
        f"A table's {section} rows add up to {percent:.4g}%: it is not whole."
        for (_, section), percent in off.head(5).items()
    ]


def _merged(rows: pd.DataFrame) -> pd.DataFrame:
    groups = rows.groupby(["section", "name"], sort=False)
    merged = groups.agg(
        {"calls": "sum", "total_s": "sum", "avg_s": "first", "min_s": "min", "max_s": "max"}
    )
    as_printed = (groups.size() == 1) & merged.avg_s.notna()
    merged["avg_s"] = merged.avg_s.where(as_printed, merged.total_s / merged.calls)
    return merged.reset_index()
