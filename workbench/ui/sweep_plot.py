"""A sweep's results as curves."""

from itertools import cycle

import pandas as pd

from workbench.ui.figures import COLORS, Plot, plain


def sweep_curves(results: pd.DataFrame, x: str, value: str, by: str | None = None) -> Plot:
    """A column of `wb.sweep`'s results over a setting, as a mean over any others.

    Each value of the setting `by` gets a curve. Settings that failed leave a gap.
    """
    if missing := [name for name in (x, value, by or x) if name not in results]:
        raise ValueError(f"the results have no column {missing[0]!r}, only {list(results)}")
    means = results.groupby([x, by] if by else x, dropna=False)[value].mean()
    curves = means.unstack() if by else means.to_frame()
    if not pd.api.types.is_numeric_dtype(results[x]):  # keep the grid's order: "2%" before "10%"
        curves = curves.reindex(pd.Index(results[x].unique()))
    plot = Plot((6.0 if by else 5.0, 3.0), layout="constrained")
    axes = plot.subplots()
    styles = zip(curves, cycle(COLORS), cycle("osD^v"))
    lines = [
        axes.plot(curves[c].to_numpy(float), color=color, marker=m)[0] for c, color, m in styles
    ]
    ticks = range(0, len(curves), len(curves) // 10 + 1)
    axes.set_xticks(ticks, [plain(curves.index[tick]) for tick in ticks])
    axes.set(xlabel=plain(x), ylabel=plain(value))
    axes.spines[["top", "right"]].set_visible(False)
    if by:
        plot.legend(lines, map(plain, curves), title=plain(by), loc="outside right upper")
    return plot
