"""Pictures of training: learning curves, a local layer's filters, and a sweep's results."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from workbench.training.checks import whole
from workbench.ui.figures import COLORS, GREY, Plot, plain

EARLIER_RUNS = 5
# These baselines lie so far below any model that a line for them would flatten the curves.
GUESSES = {"accuracy": "commonest class", "r2": "mean"}


class Curves:
    """The loss and a held-out metric by epoch. The figure is kept, since redrawing is cheap."""

    def __init__(self, metric: str | None, baseline: float | None = None) -> None:
        self.plot = Plot((7.6 if metric else 5.0, 2.9))
        columns = ["loss", metric] if metric else ["loss"]
        # Fixed margins: working them out would take longer than the rest of a frame.
        left = 0.7 / self.plot.get_figwidth()
        margins = {"left": left, "right": 0.98, "bottom": 0.17, "top": 0.89, "wspace": 0.28}
        panes = self.plot.subplots(1, len(columns), squeeze=False, gridspec_kw=margins)[0]
        self._panes = dict(zip(columns, panes))
        self._runs: list[list[Line2D]] = []  # for each run, its line in each pane
        for column, axes in self._panes.items():
            axes.set(xlabel="epoch", ylabel=plain(column))
            axes.set_title("Training" if column == "loss" else "Held out", loc="left", y=1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if baseline is not None and metric in GUESSES:
            panes[-1].set_title(f"Held out ({GUESSES[metric]}: {baseline:.2f})", loc="left", y=1)
        elif baseline is not None:
            self._draw_baseline(panes[-1], baseline)
        self.new_run()

    @staticmethod
    def _draw_baseline(axes: Axes, value: float) -> None:
        axes.axhline(value, color="black", linestyle="--", linewidth=1)
        # Unseen, but it widens the axis, so that a tie is not magnified into a win.
        axes.plot([0, 0], [0.8 * value, 1.2 * value], linestyle="")
        place = axes.get_yaxis_transform()
        axes.annotate("popularity", (1, value), (0, -18), place, "offset points", ha="right")

    def new_run(self) -> None:
        """Turns the latest few runs to grey, and drops those before them."""
        if len(self._runs) > EARLIER_RUNS:
            for line in self._runs.pop(0):
                line.remove()
        for line in chain(*self._runs):
            line.set(color=GREY, alpha=0.6, linewidth=1, marker="")
        self._runs.append([axes.plot([], "o-", color=COLORS[0])[0] for axes in self.plot.axes])

    def show(self, history: pd.DataFrame) -> Plot:
        """Sets the latest run's data."""
        for (column, axes), line in zip(self._panes.items(), self._runs[-1]):
            points = history.reindex(columns=["epoch", column]).dropna().to_numpy(float)
            line.set(data=points.T, markevery=[-1] if len(points) else None)
            axes.relim()
            axes.update_datalim([(0, 0), (1, 0)], updatey=False)
            axes.autoscale_view()
        return self.plot


def first_metric(columns: Iterable[str]) -> str | None:
    bookkeeping = ("epoch", "loss", "regularization", "seconds")
    return next((column for column in columns if column not in bookkeeping), None)


def curves(history: pd.DataFrame, metric: str | None = None, baseline: float | None = None) -> Plot:
    """A model's `history`. `baseline` is the metric's value for `model.baseline`."""
    metric = metric or first_metric(history)
    if (metric or baseline is not None) and metric not in history:
        raise ValueError(f"the history has no {metric or 'metric'}: fit with validation data")
    return Curves(metric, baseline).show(history)


def local_filters(weight: Any, filter: int = 0, channel: int = 0) -> Plot:
    """One filter of a 2-D local layer, drawn at each position (past 32 a side, at every nth)."""
    if np.ndim(weight) != 6:
        raise ValueError(f"weight must be (OH, OW, filters, channels, kh, kw): {np.shape(weight)}")
    down, across, filters, channels, kh, kw = weight.shape
    chosen = whole("filter", filter, 0, filters - 1), whole("channel", channel, 0, channels - 1)
    skip = -(-max(down, across) // 32)
    tiles = np.asarray(weight[::skip, ::skip, chosen[0], chosen[1]], float)
    rows, columns, limit = *tiles.shape[:2], np.abs(tiles).max()
    picture = tiles.transpose(0, 2, 1, 3).reshape(rows * kh, columns * kw)
    plot = Plot((5.6, 4.7), layout="constrained")
    axes = plot.subplots(subplot_kw={"xlabel": "output column", "ylabel": "output row"})
    xs, ys = (skip * (np.arange(count + 1) - 0.5) for count in (columns, rows))
    image = axes.imshow(picture, "RdBu_r", extent=(xs[0], xs[-1], ys[-1], ys[0]))
    image.set(clim=(-limit, limit), interpolation="nearest")
    axes.vlines(xs, ys[0], ys[-1], GREY, linewidth=0.6)
    axes.hlines(ys, xs[0], xs[-1], GREY, linewidth=0.6)
    axes.locator_params(integer=True)
    axes.set_title(f"Filter {filter}, channel {channel}, at each position", loc="left")
    plot.colorbar(image, label="weight")
    return plot


def sweep_heatmap(
    results: pd.DataFrame, x: str, y: str, value: str, baseline: float | None = None
) -> Plot:
    """One column of `wb.sweep`'s results over two settings, as a mean over any others."""
    if missing := [name for name in (x, y, value) if name not in results]:
        raise ValueError(f"the results have no column {missing[0]!r}, only {list(results)}")
    grid = results.groupby([y, x], dropna=False)[value].mean().unstack()
    cells = grid.to_numpy(float)
    plot = Plot((2.4 + 0.8 * grid.shape[1], 1.3 + 0.55 * grid.shape[0]), layout="constrained")
    axes = plot.subplots()
    image = axes.imshow(cells, "viridis", aspect="auto", origin="lower")
    if baseline is not None:
        low, high = image.get_clim()
        image.set_clim(min(low, baseline), max(high, baseline))
        axes.set_title(f"Popularity scores {baseline:.3f}", loc="left", fontsize="medium")
    plot.colorbar(image, label=plain(value))
    for (row, column), cell in np.ndenumerate(cells):
        text = "failed" if np.isnan(cell) else f"{cell:#.3g}"
        color = "white" if cell < np.mean(image.get_clim()) else "black"
        axes.text(column, row, text, color=color, ha="center", va="center")
    axes.set_xticks(range(grid.shape[1]), map(plain, grid.columns))
    axes.set_yticks(range(grid.shape[0]), map(plain, grid.index))
    axes.set(xlabel=plain(x), ylabel=plain(y))
    return plot
