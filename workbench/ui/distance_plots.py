"""Pictures of distance matrices and of nearest neighbours."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from workbench.distances import knn
from workbench.io import SeriesSet
from workbench.runtime.interop import device_view
from workbench.ui.figures import COLORS, Plot, plain

MOST_ROWS = 500  # a heatmap has no more pixels than this
MOST_CLASSES = 20
MOST_CHANNELS = 4


def heatmap(distances: Any, labels: Any = None, *, cluster: bool = False, title: str = "") -> Plot:
    """A distance matrix, its series grouped by class (`labels`) or by clustering, or both.

    Of a large matrix only evenly spaced rows and columns are read. NaN and infinity are grey.
    """
    matrix: Any = np.asarray(distances) if (view := device_view(distances)) is None else view
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"heatmap needs a matrix with rows and columns, not shape {matrix.shape}")
    if (cluster or labels is not None) and len(set(matrix.shape)) > 1:
        raise ValueError(f"ordering needs a set against itself, not shape {matrix.shape}")
    rows, columns = map(evenly_spaced, matrix.shape)
    if labels is not None:
        if np.shape(labels) != matrix.shape[:1]:
            raise ValueError(f"there are {np.size(labels)} labels for {len(matrix)} series")
        codes, classes = pd.factorize(np.asarray(labels), sort=True, use_na_sentinel=False)
        rows = columns = np.argsort(codes, kind="stable")[rows]
    shown = np.array([np.asarray(matrix[row])[columns] for row in rows.tolist()])
    if cluster:
        order = _cluster_order(shown)
        if labels is not None:
            order = order[np.argsort(codes[rows[order]], kind="stable")]
        shown = shown[np.ix_(order, order)]

    plot = Plot((5.6, 4.6), layout="constrained")
    axes = plot.subplots()
    height, width = matrix.shape
    image = axes.imshow(
        shown, "viridis", aspect="auto", interpolation="nearest", extent=(0, width, height, 0)
    )
    plot.colorbar(image, label="distance")
    name = "series" + (", by class" if labels is not None else ", by cluster" if cluster else "")
    for axis, count, total in ((axes.yaxis, len(rows), height), (axes.xaxis, len(columns), width)):
        axis.set_label_text(name + (f" ({count} of {total:,} shown)" if count < total else ""))
    axes.set(title=plain(title), facecolor="lightgrey")
    axes.locator_params(nbins=5, integer=True)
    if labels is not None and len(classes) <= MOST_CLASSES:
        _mark_classes(axes, classes, np.bincount(codes))
    return plot


def evenly_spaced(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, MOST_ROWS)).round().astype(int)


def _cluster_order(matrix: np.ndarray) -> np.ndarray:
    if len(matrix) < 3:
        return np.arange(len(matrix))
    finite = np.isfinite(matrix)
    pairs = squareform(np.where(finite, matrix, matrix[finite].max(initial=0)), checks=False)
    return hierarchy.leaves_list(hierarchy.linkage(pairs, "average", optimal_ordering=True))


def _mark_classes(axes: Axes, classes: np.ndarray, sizes: np.ndarray) -> None:
    ends = np.cumsum(sizes)
    names = [plain(name) for name in classes.tolist()]
    axes.set_xticks(ends - sizes / 2, names, rotation=90 * (sum(map(len, names)) > 30))
    axes.set_yticks(ends - sizes / 2, names)
    for end in ends[:-1]:
        axes.axhline(end, color="white", linewidth=1)
        axes.axvline(end, color="white", linewidth=1)


def nearest(series: Any, row: int, among: Any = None, k: int = 3, **options: Any) -> Plot:
    """Series number `row` with its k nearest neighbours in `among`, or in its own set.

    The options (metric, radius, normalize, ...) are those of `wb.knn`. Four channels at most show.
    """
    if not -len(series) <= row < len(series):
        raise ValueError(f"there is no row {row} among {len(series)} series")
    row %= len(series)
    query = take(series, [row])[0]
    own_set = among is None
    among = series if own_set else among
    distances, indices = knn([query], among, k=k + own_set, **options)
    found = [(i, d) for i, d in zip(indices[0], distances[0]) if not (own_set and i == row)][:k]

    channels = min(len(query), MOST_CHANNELS)
    plot = Plot((7.5, 1.4 + 1.5 * channels), layout="constrained")
    panes = plot.subplots(channels, sharex=True, squeeze=False)[:, 0]
    for channel, axes in enumerate(panes):
        axes.plot(query[channel], "k", linewidth=2.2, label=_describe(series, row))
        for (index, distance), color, dashes in zip(found, cycle(COLORS), cycle(["-", "--", ":"])):
            label = f"{_describe(among, index)}, at {distance:.3g}"
            axes.plot(take(among, [index])[0][channel], dashes, color=color, label=label)
        axes.set_ylabel("value" if len(query) == 1 else f"channel {channel}")
    panes[0].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    panes[-1].set_xlabel("time step")
    return plot


def take(series: Any, rows: Any) -> list[np.ndarray]:
    """Some series of a set, each (channels, its own length)."""
    if isinstance(series, SeriesSet):
        return [np.atleast_2d(series.values[row])[:, : series.lengths[row]] for row in rows]
    return [np.atleast_2d(getattr(series, "iloc", series)[int(row)]) for row in rows]


def _describe(series: Any, row: int) -> str:
    labels = series.labels if isinstance(series, SeriesSet) else None
    return f"series {row}" + ("" if labels is None else f", class {plain(labels[row])}")
