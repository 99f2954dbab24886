"""A picture of what ran when, with a lane per stream or thread."""

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from workbench.profiling.names import short_name
from workbench.profiling.table import Profile
from workbench.profiling.timeline import lanes
from workbench.ui.figures import COLORS, GREY, Plot, plain

MOST_LANES = 12
_COLUMNS = 700  # about a pixel each, so the cost of drawing does not grow with the events
_LEAST_HEIGHT = 0.12  # keeps a lone short kernel in sight
_API_COLOR = "#C4C4C4"


def timeline(prof: Profile, start: float = 0.0, end: float | None = None) -> Plot:
    """A bar's height is the share of that moment spent busy. Zoom with `start` and `end` (s)."""
    every = lanes(prof, details=False)
    origin = min(lane.start_ns.min() for lane in every.values())
    if end is None:
        end = max(1, *(lane.end_ns.max() - origin for lane in every.values())) / 1e9
    if not start < end:
        raise ValueError(f"start must come before end, but they are {start} s and {end} s")
    load = pd.Series({label: (lane.end_ns - lane.start_ns).sum() for label, lane in every.items()})
    shown = [label for label in every if label in load.nlargest(MOST_LANES)]
    dearest = prof.kernels.groupby("name").total_s.sum().nlargest(len(COLORS))
    colors = dict(zip(dearest.index, COLORS))

    plot = Plot((8, 1.9 + 0.4 * len(shown)), layout="constrained")
    axes = plot.subplots()
    scale, unit = (1, "s") if end >= 1 else (1e3, "ms") if end >= 1e-3 else (1e6, "µs")
    edges = np.linspace(start, end, _COLUMNS + 1)
    painted = set()
    for row, label in enumerate(shown):
        lane = every[label]
        rest = _API_COLOR if lane.section.iloc[0] == "api" else GREY
        parts = {color: lane["name"] == name for name, color in colors.items()}
        parts[rest] = ~lane["name"].isin(colors)
        times = (lane[["start_ns", "end_ns"]] - origin) / 1e9
        busy = np.array([_busy_share(times[part], edges) for part in parts.values()])
        total = busy.sum(axis=0).clip(1e-12)
        busy *= 0.8 * total.clip(_LEAST_HEIGHT, 1) / total
        for color, heights, tops in zip(parts, busy, row + 0.4 - busy.cumsum(axis=0)):
            if heights.any():
                bottoms = tops + heights
                axes.fill_between(edges[1:] * scale, bottoms, tops, step="pre", color=color, lw=0)
                painted.add(color)
    axes.set(xlabel=f"time ({unit})", xlim=(start * scale, end * scale))
    axes.set(ylim=(len(shown) - 0.5, -0.5))
    axes.set_yticks(range(len(shown)), map(plain, shown))
    axes.spines[["top", "right"]].set_visible(False)
    cut = f" (the {MOST_LANES} busiest of {len(every)} lanes)" * (len(every) > MOST_LANES)
    axes.set_title(f"Height is the share of time spent busy{cut}", loc="left", fontsize="medium")
    names = {color: plain(short_name(name)[:45]) for name, color in colors.items()}
    names |= {GREY: "other kernels and copies", _API_COLOR: "API calls"}
    keys = {Patch(color=color): name for color, name in names.items() if color in painted}
    plot.legend(keys, keys.values(), loc="outside lower center", ncols=2, frameon=False)
    return plot


def _busy_share(times: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    """How much of each span between two edges the events cover."""

    def time_since(moments: pd.Series) -> np.ndarray:
        ordered = np.sort(moments.clip(edges[0], edges[-1])) - edges[0]
        passed = np.searchsorted(ordered, edges - edges[0])
        return passed * (edges - edges[0]) - np.append(0, ordered.cumsum())[passed]

    share = np.diff(time_since(times.start_ns) - time_since(times.end_ns)) / np.diff(edges)
    return np.where(share > 1e-6, share, 0)  # less is rounding error
