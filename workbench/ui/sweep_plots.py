"""Pictures of a sweep's results."""

import textwrap
from dataclasses import fields
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.networks.layers import Layer
from workbench.training import Optimizer
from workbench.ui.figures import COLORS, Plot, baseline_name, plain

_SHORT = 9  # characters of a label that fit under a column


def sweep_curves(results: pd.DataFrame, x: str, value: str, by: str | None = None) -> Plot:
    """A column of `wb.sweep`'s results over a setting, as a mean over any others.

    Each value of the setting `by` gets a curve. Settings that failed leave a gap.
    """
    curves = _means(results, value, x, by).unstack() if by else _means(results, value, x).to_frame()
    plot = Plot((6.0 if by else 5.0, 3.0), layout="constrained")
    axes = plot.subplots()
    styles = zip(curves, cycle(COLORS), cycle("osD^v"))
    lines = [
        axes.plot(curves[c].to_numpy(float), color=color, marker=m)[0] for c, color, m in styles
    ]
    ticks = range(0, len(curves), len(curves) // 10 + 1)
    _name_columns(axes, ticks, [_label(curves.index[tick]) for tick in ticks])
    axes.set(xlabel=plain(x), ylabel=plain(value))
    axes.spines[["top", "right"]].set_visible(False)
    if by:  # without the space, matplotlib before 3.10 hides a label that starts with "_"
        plot.legend(
            lines, [f" {_label(c)}" for c in curves], title=plain(by), loc="outside right upper"
        )
    return plot


def sweep_heatmap(
    results: pd.DataFrame, x: str, y: str, value: str, baseline: float | None = None
) -> Plot:
    """One column of `wb.sweep`'s results over two settings, as a mean over any others."""
    grid = _means(results, value, y, x).unstack()
    cells = grid.to_numpy(float)
    down, across = [*map(_label, grid.index)], [*map(_label, grid.columns)]
    room = [1.1 * (max(map(len, labels)) > _SHORT) for labels in (down, across)]
    size = 2.4 + 0.8 * len(across) + room[0], 1.3 + 0.55 * len(down) + room[1]
    plot = Plot(size, layout="constrained")
    axes = plot.subplots()
    image = axes.imshow(cells, "viridis", aspect="auto", origin="lower")
    if baseline is not None:
        low, high = image.get_clim()
        image.set_clim(min(low, baseline), max(high, baseline))
        title = f"{baseline_name(value).title()} scores {baseline:.3f}"
        axes.set_title(title, loc="left", fontsize="medium")
    plot.colorbar(image, label=plain(value))
    for (row, column), cell in np.ndenumerate(cells):
        text = "failed" if np.isnan(cell) else f"{cell:#.3g}"
        color = "white" if cell < np.mean(image.get_clim()) else "black"
        axes.text(column, row, text, color=color, ha="center", va="center")
    _name_columns(axes, range(grid.shape[1]), across)
    axes.set_yticks(range(grid.shape[0]), down)
    axes.set(xlabel=plain(x), ylabel=plain(y))
    return plot


def _means(results: pd.DataFrame, value: str, *settings: str) -> pd.Series:
    if missing := [name for name in (*settings, value) if name not in results]:
        raise ValueError(f"the results have no column {missing[0]!r}, only {list(results)}")
    keys = [results[name] for name in settings]
    for number, key in enumerate(keys):
        if key.dtype.kind == "O":  # as text, in the grid's order: "2%" before "10%"
            keys[number] = pd.Categorical(text := [*map(_brief, key)], [*dict.fromkeys(text)])
    return results[value].groupby(keys, dropna=False, observed=False).mean()


def _brief(value: Any) -> str:
    """An optimiser or a layer, less the settings that are at their defaults."""
    if not isinstance(value, Optimizer | Layer):
        return str(value)
    given = [(f.name, x) for f in fields(value) if (x := getattr(value, f.name)) != f.default]
    return " ".join([type(value).__name__, *(f"{name}={x}" for name, x in given)])


def _label(value: object) -> str:
    return textwrap.fill(plain(value), 22, max_lines=3, placeholder="...")


def _name_columns(axes: Axes, ticks: range, labels: list[str]) -> None:
    axes.set_xticks(ticks, labels)
    for label in axes.get_xticklabels() if max(map(len, labels)) > _SHORT else ():
        label.set(rotation=40, ha="right", rotation_mode="anchor", fontsize="small")
