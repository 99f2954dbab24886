"""Pictures of profiles: where the time went, and how two differ."""

import pandas as pd
from matplotlib.axes import Axes

from workbench.profiling.names import short_name
from workbench.profiling.table import SECTIONS, format_time
from workbench.ui.figures import COLORS, GREY, Plot, plain


def bars(rows: pd.DataFrame, top: int) -> Plot:
    """A pane for each section of a profile's rows, as their times must not be added."""
    parts = [part.nlargest(top, "total_s") for _, part in rows.groupby("section", sort=False)]
    if not parts:
        raise ValueError("there are no rows to plot: see the profile's notes, and `top`")
    heights = [len(part) + 0.5 for part in parts]
    plot = Plot((8.4, 0.5 + 0.6 * len(parts) + 0.23 * sum(heights)), layout="constrained")
    panes = plot.subplots(len(parts), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, part, color in zip(panes, parts, COLORS):
        drawn = axes.barh(range(len(part)), 100 * part.share, color=color)
        axes.bar_label(drawn, part.total_s.map(format_time), padding=3, fontsize="small")
        axes.set_title(SECTIONS[part.section.iloc[0]], loc="left")
        axes.margins(x=0.2)
        _name_rows(axes, part["name"])
    panes[-1].set_xlabel("share of the section's time (%)")
    return plot


def before_and_after(comparison: pd.DataFrame, top: int) -> Plot:
    rows = comparison[comparison.section != "api"].set_index("name")
    totals = rows[["total_s_before", "total_s_after"]].where(lambda seconds: seconds > 0)
    if totals.isna().all().any():
        raise ValueError("both profiles need kernels for a plot")
    shown = totals[(totals.rank(method="first", ascending=False) <= top).any(axis=1)]
    shown = pd.concat([totals.sum().to_frame("All kernels and copies").T, shown])
    plot = Plot((8.4, 1.2 + 0.26 * len(shown)), layout="constrained")
    axes, places = plot.subplots(), range(len(shown))
    axes.hlines(places, shown.min(axis=1), shown.max(axis=1), GREY)
    axes.plot(shown.total_s_before, places, "s", color=COLORS[1], label="before")
    axes.plot(shown.total_s_after, places, "o", color=COLORS[0], label="after")
    axes.set(xscale="log", xlabel="total time in seconds (log scale)")
    axes.grid(color="0.92")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    _name_rows(axes, shown.index)
    return plot


def _name_rows(axes: Axes, names: pd.Series | pd.Index) -> None:
    labels = [plain(short_name(name, 48)) for name in names]
    axes.set_yticks(range(len(names)), labels, fontsize="small")
    axes.set(ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
