"""A profile: a row per kernel, copy or API call, shown as nvprof shows it."""

from html import escape

import pandas as pd

SECTIONS = {"gpu": "GPU activities", "cpu": "CPU kernels", "api": "API calls"}
EVENT_COLUMNS = ["section", "name", "ns"]
COLUMNS = ["section", "name", "share", "total_s", "calls", "avg_s", "min_s", "max_s"]

_LINE = "{:>16}  {:>7}  {:>8}  {:>8}  {:>8}  {:>8}  {:>8}  {}"
_STYLE = (
    "<style>.wb-profile td {white-space: nowrap} .wb-profile tr > :last-child "
    "{text-align: left; white-space: normal; overflow-wrap: anywhere; max-width: none}</style>"
)


def format_time(seconds: float) -> str:
    """As nvprof writes it: cut to whole nanoseconds, the unit chosen before rounding."""
    ns = int(round(seconds * 1e9, 3))
    if ns < 10**3:
        return f"{ns}ns"
    if ns < 10**6:
        return f"{ns / 1e3:#.5g}us"
    if ns < 10**9:
        return f"{ns / 1e6:#.5g}ms"
    return f"{ns / 1e9:#.6g}s" if ns < 10**12 else f"{ns / 1e9:.1e}s"


def summarize(events: pd.DataFrame) -> pd.DataFrame:
    """From a row per event to a row per name, the dearest first."""
    durations = events.astype({"ns": "int64"}).groupby(["section", "name"], observed=True).ns
    rows = durations.agg(total_s="sum", avg_s="mean", min_s="min", max_s="max") / 1e9
    rows = rows.assign(calls=durations.size()).reset_index().astype({"section": str, "name": str})
    rows["share"] = (rows.total_s / rows.groupby("section").total_s.transform("sum")).fillna(0.0)
    rows["place"] = rows.section.map(list(SECTIONS).index)
    rows = rows.sort_values(["place", "total_s"], ascending=[True, False], ignore_index=True)
    return rows[COLUMNS]


class Profile:
    """What `wb.profile()` recorded. `notes` holds what a reader of the table should know."""

    def __init__(self, rows: pd.DataFrame | None = None) -> None:
        self.rows = rows
        self.notes: list[str] = []

    def to_frame(self) -> pd.DataFrame:
        """Every row, in seconds. `share` is of its section's total: gpu, cpu or api."""
        if self.rows is None:
            raise RuntimeError("The profile is not finished: read it after the `with` block.")
        return self.rows.copy()

    @property
    def kernels(self) -> pd.DataFrame:
        """The work itself: GPU kernels, copies and memsets, and the workbench's CPU kernels."""
        return self.to_frame().query("section != 'api'").reset_index(drop=True)

    @property
    def api(self) -> pd.DataFrame:
        """Host time inside CUDA calls. It overlaps GPU time, so never add the two."""
        return self.to_frame().query("section == 'api'").reset_index(drop=True)

    def table(self) -> pd.DataFrame:
        """nvprof's columns, as text."""
        rows = self.to_frame()
        titles = rows.section.map(lambda section: f"{SECTIONS[section]}:")
        return pd.DataFrame(
            {
                "Type": titles.mask(titles.duplicated(), ""),
                "Time(%)": rows.share.map("{:.2%}".format),
                "Time": rows.total_s.map(format_time),
                "Calls": rows.calls,
                "Avg": rows.avg_s.map(format_time),
                "Min": rows.min_s.map(format_time),
                "Max": rows.max_s.map(format_time),
                "Name": rows["name"],
            }
        )

    def __repr__(self) -> str:
        if self.rows is None:
            return "Profile(recording)"
        table = self.table()
        lines = [] if table.empty else [table.columns, *table.itertuples(index=False)]
        notes = [f"======== {note}" for note in self.notes]
        return "\n".join(notes + [_LINE.format(*line) for line in lines])

    def _repr_html_(self) -> str | None:
        if self.rows is None:
            return None
        table = "" if self.rows.empty else self.table().to_html(index=False, border=0)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The last two classes keep MathJax away from names that hold dollar signs.
        return f'<div class="wb-profile tex2jax_ignore mathjax_ignore">{_STYLE}{notes}{table}</div>'
