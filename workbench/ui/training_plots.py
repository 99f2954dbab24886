"""Pictures of training: learning curves, and a local layer's filters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import display
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.ticker import MaxNLocator
from PIL import Image

from workbench.runtime.placement import real_array
from workbench.runtime.sizes import ceil_div
from workbench.training.checks import whole
from workbench.training.loop import Row
from workbench.ui.figures import COLORS, GREY, Plot, baseline_name, plain, throttled

EARLIER_RUNS = 5
STEPS = [1, 2, 5, 10]  # between ticks
# These baselines lie so far below any model that a line for them would flatten the curves.
GUESSES = {"accuracy": "commonest class", "r2": "mean"}


class Curves:
    """The loss and a held-out metric by epoch, for one run after another."""

    def __init__(self, baselines: Mapping[str, float | None]) -> None:
        """The metric is the first of `baselines`, if any."""
        metric, baseline = next(iter(baselines.items()), (None, None))
        self.plot = Plot((7.6 if metric else 5.0, 2.9))
        self._columns = ["loss", metric] if metric else ["loss"]
        # Fixed margins: working them out would take longer than the rest of a frame.
        left = 0.8 / self.plot.get_figwidth()
        self.plot.subplots_adjust(left, bottom=0.17, right=0.96, top=0.89, wspace=0.3)
        panes = self.plot.subplots(1, len(self._columns), squeeze=False)[0]
        for column, axes in zip(self._columns, panes):
            axes.set(xlabel="epoch", ylabel=plain(column))
            axes.set_title("Training" if column == "loss" else "Held out", loc="left", y=1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=STEPS))
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=STEPS))
        if baseline is not None and metric in GUESSES:
            axes.set_title(f"Held out ({GUESSES[metric]}: {baseline:.2f})", loc="left", y=1)
        elif baseline is not None:
            axes.axhline(baseline, color="black", linestyle="--", linewidth=1)
            axes.set_title(f"Held out (dashed: {baseline_name(metric)})", loc="left", y=1)
            # Unseen, but it widens the axis, so that a tie is not magnified into a win.
            axes.plot([0, 0], [0.8 * baseline, 1.2 * baseline], linestyle="")
        self._runs: list[list[Any]] = []  # for each run, its line in each pane
        self.new_run()

    def new_run(self) -> None:
        """Turns the latest run to grey, and drops the oldest of too many."""
        if len(self._runs) > EARLIER_RUNS:
            for line in self._runs.pop(0):
                line.remove()
        for line in self._runs[-1] if self._runs else ():
            line.set(color=GREY, alpha=0.6, linewidth=1, marker="", animated=False)
        self._limits: object = None
        look: dict[str, Any] = {"color": COLORS[0], "clip_on": False}
        self._runs.append([axes.plot([], "o-", **look)[0] for axes in self.plot.axes])

    def show(self, history: pd.DataFrame) -> Plot:
        """Sets the latest run's data. The axes end on ticks, so that they seldom move."""
        for column, axes, line in zip(self._columns, self.plot.axes, self._runs[-1]):
            points = history.reindex(columns=["epoch", column]).to_numpy(float)
            points = points[np.isfinite(points[:, 1])]
            line.set(data=points.T, markevery=[-1] if len(points) else None)
            axes.relim()
            box = np.nan_to_num(axes.dataLim.get_points(), posinf=0, neginf=1)  # if it is empty
            axes.set_xlim(0, axes.xaxis.get_major_locator().tick_values(0, max(box[1, 0], 1))[-1])
            ticks = axes.yaxis.get_major_locator().tick_values(*box[:, 1])
            axes.set_ylim(ticks[0], ticks[-1])
        return self.plot

    def frame(self, history: pd.DataFrame) -> bytes:
        """A PNG in a fifth of the usual time: until an axis moves, only the run is drawn anew."""
        canvas = FigureCanvasAgg(self.show(history))
        if (limits := [axes.viewLim.bounds for axes in self.plot.axes]) != self._limits:
            for line in self._runs[-1]:
                line.set_animated(True)  # which leaves it out of the ground
            canvas.draw()
            self._limits, self._ground = limits, canvas.copy_from_bbox(self.plot.bbox)
        canvas.restore_region(self._ground)
        for line in self._runs[-1]:
            self.plot.draw_artist(line)
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        picture.save(file := BytesIO(), "png", compress_level=1)
        return file.getvalue()


@contextmanager
def live_curves(history: list[Row], baselines: Row) -> Iterator[Callable[[Row], None]]:
    """For `fit(live=True)`: gives a listener that draws in the running cell, if there is one."""
    chart = Curves(baselines)

    def picture() -> dict[str, Any]:
        return {"text/plain": "<Plot>", "image/png": chart.frame(pd.DataFrame(history))}

    def draw(*_: Row) -> None:
        if output:
            output.update(picture(), raw=True)

    output = get_ipython() and display(picture(), raw=True, display_id=True)
    try:
        yield throttled(draw)
    finally:
        draw()


def curves(history: pd.DataFrame, metric: str | None = None, baseline: Any = None) -> Plot:
    """A model's `history`. `baseline` is what `model.baseline` returns, or one score of it."""
    bookkeeping = ("epoch", "loss", "regularization", "seconds")
    metric = metric or next((column for column in history if column not in bookkeeping), None)
    if (metric or baseline is not None) and metric not in history:
        raise ValueError(f"the history has no {metric or 'metric'}: fit with validation data")
    baseline = baseline.get(metric) if isinstance(baseline, Mapping) else baseline
    return Curves({metric: baseline} if metric else {}).show(history)


def local_filters(weight: Any, filter: int = 0, channel: int = 0) -> Plot:
    """One filter of a 2-D local layer, drawn at each position (past 32 a side, at every nth)."""
    if (weight := real_array("weight", weight)).ndim != 6:
        raise ValueError(f"weight must be (OH, OW, filters, channels, kh, kw): {weight.shape}")
    down, across, filters, channels, kh, kw = weight.shape
    chosen = whole("filter", filter, 0, filters - 1), whole("channel", channel, 0, channels - 1)
    skip = ceil_div(max(down, across), 32)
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
