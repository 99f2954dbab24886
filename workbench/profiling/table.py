"""A profile: a row per kernel, copy or API call, shown as nvprof shows it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench.files import write_atomically
from workbench.profiling.names import short_name

SECTIONS = {"gpu": "GPU activities", "cpu": "CPU kernels", "api": "API calls"}
COLUMNS = ["section", "name", "share", "total_s", "calls", "avg_s", "min_s", "max_s"]
SHAPE = [f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"]
FORMULA_STARTS = "=+-@\t\r'"  # a spreadsheet runs such a cell, unless an apostrophe comes first

_TITLES = {"section": "Type", "share": "Time(%)", "total_s": "Time", "calls": "Calls"}
_TITLES |= {"avg_s": "Avg", "min_s": "Min", "max_s": "Max", "name": "Name"}
_LINE = "{:>16}  {:>7}  {:>8}  {:>8}  {:>8}  {:>8}  {:>8}  {}"
_STYLE = (
    "<style>.wb-profile td {white-space: nowrap} .wb-profile tr > :last-child "
    "{text-align: left; white-space: normal; overflow-wrap: anywhere; max-width: none}</style>"
)


def format_time(seconds: float) -> str:
    """As nvprof writes it: cut to whole nanoseconds, the unit chosen before rounding."""
    if np.isnan(seconds):
        return "-"
    ns = int(round(seconds * 1e9, 3))
    if ns < 10**3:
        return f"{ns}ns"
    if ns < 10**6:
        return f"{ns / 1e3:#.5g}us"
    if ns < 10**9:
        return f"{ns / 1e6:#.5g}ms"
    return f"{ns / 1e9:#.6g}s" if ns < 10**12 else f"{ns / 1e9:.1e}s"


def format_bytes(count: float) -> str:
    power = min(int(np.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def summarize(events: pd.DataFrame, by: str = "section") -> pd.DataFrame:
    """From a row per event to a row per name."""
    keys = [events[by], events["name"]]
    durations = (events.end_ns - events.start_ns).groupby(keys, observed=True)
    rows = durations.agg(total_s="sum", avg_s="mean", min_s="min", max_s="max") / 1e9
    return rows.assign(calls=durations.size()).reset_index().astype({by: str, "name": str})


def idle_gaps(events: pd.DataFrame) -> pd.DataFrame:
    """Each stretch between the first event and the last in which none ran, and what it follows."""
    by_end = events.sort_values("end_ns", kind="stable")[:-1]
    idle_s = (np.sort(events.start_ns)[1:] - by_end.end_ns) / 1e9
    return pd.DataFrame({"idle_s": idle_s, "after": by_end["name"]})[idle_s > 0]


def span(events: pd.DataFrame) -> float:
    return float(events.end_ns.max() - events.start_ns.min()) / 1e9 if len(events) else 0.0


def busy_time(events: pd.DataFrame) -> float:
    return span(events) - float(idle_gaps(events).idle_s.sum())


@dataclass(eq=False, repr=False)
class Profile:
    """Where the time went. Made from summary rows, or empty until `fill` gives it events.

    `events` has a row per event: section, name, start_ns, end_ns and, where known, device, stream,
    thread, bytes, grid_x/y/z, block_x/y/z, registers, shared_bytes and range. `note` says why a
    profile is empty; `notes` holds all that a reader of the table should know.
    """

    rows: pd.DataFrame | None = None
    source: str = ""
    note: str = ""
    notes: list[str] = field(default_factory=list)
    dropped: int = 0
    wall_s: float | None = None
    events: pd.DataFrame | None = None

    def fill(self, events: pd.DataFrame) -> Self:
        self.rows, self.events = summarize(events), events
        return self

    def to_frame(self) -> pd.DataFrame:
        """Every row, in seconds. `share` is of its section's total: gpu, cpu or api."""
        if self.rows is None:
            raise RuntimeError("The profile is not finished: read it after the `with` block.")
        rows = self.rows.assign(place=self.rows.section.map(list(SECTIONS).index))
        rows["share"] = rows.total_s / rows.groupby("section").total_s.transform("sum")
        rows = rows.sort_values(["place", "total_s"], ascending=[True, False], ignore_index=True)
        return rows[COLUMNS].fillna({"share": 0.0})

    @property
    def kernels(self) -> pd.DataFrame:
        """The work itself: GPU kernels, copies and memsets, and the workbench's CPU kernels."""
        return self.to_frame().query("section != 'api'").reset_index(drop=True)

    @property
    def api(self) -> pd.DataFrame:
        """Host time inside CUDA calls. It overlaps GPU time, so never add the two."""
        return self.to_frame().query("section == 'api'").reset_index(drop=True)

    def gpu_events(self, *columns: str) -> pd.DataFrame:
        """The GPU's events, with times and these columns; none if the profile lacks any of them."""
        wanted = ["name", "start_ns", "end_ns", *columns]
        if self.events is None or not set(wanted) <= set(self.events):
            return pd.DataFrame(columns=wanted, dtype="int64")
        return self.events.loc[self.events.section == "gpu", wanted]

    @property
    def launches(self) -> pd.DataFrame:
        """A row per kernel launch, in order: its time, grid, block, registers and shared memory."""
        events = self.gpu_events(*SHAPE, "registers", "shared_bytes")
        events.insert(1, "start_s", (events.start_ns - events.start_ns.min()) / 1e9)
        events.insert(2, "time_s", (events.pop("end_ns") - events.pop("start_ns")) / 1e9)
        return events[events.grid_x > 0].sort_values("start_s", ignore_index=True)

    @property
    def copies(self) -> pd.DataFrame:
        """A row per direction of copy, and one for memsets, with bytes and bytes per second."""
        events = self.gpu_events("bytes").query("bytes > 0")
        events = events.assign(calls=1, total_s=(events.end_ns - events.start_ns) / 1e9)
        rows = events.groupby("name", observed=True)[["calls", "total_s", "bytes"]].sum()
        return rows.assign(bytes_per_s=rows.bytes / rows.total_s.clip(1e-9)).reset_index()

    @property
    def ranges(self) -> pd.DataFrame:
        """A row per NVTX range and kernel launched in it. The innermost range counts."""
        rows = summarize(self.gpu_events("range"), by="range").query("range != ''")
        rows = rows.assign(whole=rows.groupby("range").total_s.transform("sum"))
        rows = rows.sort_values(["whole", "range", "total_s"], ascending=False, ignore_index=True)
        return rows[["range", "name", *COLUMNS[3:]]]

    def findings(self) -> pd.DataFrame:
        """Warnings, then notes: level, rule, and a message with its numbers and what to try."""
        from workbench.profiling.findings import explain

        return explain(self)

    def plot(self, top: int = 10) -> Any:
        """Bars for the `top` rows of each section."""
        from workbench.ui.profile_plots import bars

        return bars(self.to_frame(), top)

    def timeline(self, start: float = 0.0, end: float | None = None) -> Any:
        """A plot of what ran when, by stream. `start` and `end` zoom in, in seconds."""
        from workbench.ui.timeline_plot import timeline

        return timeline(self, start, end)

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Writes the events as a trace that Perfetto opens."""
        from workbench.profiling.timeline import lanes, trace

        write_atomically(path, trace(lanes(self)))

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Writes `to_frame()` for a spreadsheet, or for `read_profile`."""
        rows = self.to_frame()
        rows["name"] = [f"'{name}" if name[:1] in FORMULA_STARTS else name for name in rows["name"]]
        write_atomically(path, [rows.to_csv(index=False).encode("utf-8-sig")])

    def table(self) -> pd.DataFrame:
        """nvprof's columns, as text."""
        return as_text(self.to_frame())

    def headlines(self) -> list[str]:
        """What is printed above the table: source, wall time, copies, ranges and notes."""
        lines = [f"Source: {self.source}"] if self.source else []
        if self.wall_s:
            busy = busy_time(self.gpu_events())
            share = f", GPU busy {format_time(busy)} ({busy / self.wall_s:.1%})" if busy else ""
            lines.append(f"Wall time {format_time(self.wall_s)}{share}")
        for name, size, rate in self.copies[["name", "bytes", "bytes_per_s"]].to_numpy():
            lines.append(f"{name} {format_bytes(size)} at {format_bytes(rate)}/s")
        ranges = self.ranges.groupby("range", sort=False)[["total_s", "calls"]].sum()
        for name, seconds, calls in ranges.head(10).itertuples():
            lines.append(f"Range {name!r}: {format_time(seconds)} on the GPU in {calls:,} calls")
        return lines + self.notes

    def __repr__(self) -> str:
        if self.rows is None:
            return "Profile(recording)"
        table = self.table()
        lines = [] if table.empty else [table.columns, *table.itertuples(index=False)]
        above = [f"======== {line}" for line in self.headlines()]
        return "\n".join(above + [_LINE.format(*line) for line in lines])

    def _repr_html_(self) -> str | None:
        return None if self.rows is None else as_html(self.to_frame(), self.headlines())


def as_text(rows: pd.DataFrame) -> pd.DataFrame:
    titles = rows.section.map(lambda section: f"{SECTIONS[section]}:")
    text = rows.assign(
        section=titles.mask(titles.duplicated(), ""),
        share=rows.share.map("{:.2%}".format),
        **rows.filter(regex="_s$").map(format_time),
    )
    return text[list(_TITLES)].rename(columns=_TITLES)


def as_html(rows: pd.DataFrame, above: Iterable[str] = ()) -> str:
    """Names are shortened; the full one shows on hovering."""
    table = as_text(rows)
    head = "".join(f"<th>{title}</th>" for title in table)
    body = "".join(
        f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}"
        f'<td title="{escape(name)}">{escape(short_name(name))}</td></tr>'
        for *cells, name in table.itertuples(index=False)
    )
    html = "".join(f"<div>{escape(line)}</div>" for line in above)
    if body:
        html += f'<table class="dataframe"><thead><tr>{head}</tr></thead>{body}</table>'
    # The last two classes keep MathJax away from names that hold dollar signs.
    return f'<div class="wb-profile tex2jax_ignore mathjax_ignore">{_STYLE}{html}</div>'
