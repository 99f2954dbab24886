"""A panel that compares distance metrics on labelled series."""

import time
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from workbench.distances import cdist, knn
from workbench.io import SeriesSet, datasets
from workbench.runtime import select_device
from workbench.ui.distance_plots import evenly_spaced, heatmap, take
from workbench.ui.panel import Panel, control, rows_of, weakly

METRICS = ("l1", "euclidean", "chebyshev", "cosine", "correlation", "dtw")


class DistancePanel(Panel):
    """Shows the heatmap, the 1-NN error and the time taken, again at each change of a control.

    `series` is what `wb.read_series` returns, a (train, test) pair of those, or a dict of either
    by name. Given a UCR set's name, it opens on that set and offers the bundled ones too.
    `errors` holds the latest count of wrong answers.
    """

    def __init__(self, series: Any = None, *, device: str | None = None) -> None:
        if series is None or isinstance(series, str):
            series = {name: name for name in [series or "GunPoint", *datasets.ucr_names()]}
        self._sets = dict(series) if isinstance(series, Mapping) else {"Your series": series}
        self._device = select_device(device).name
        self.controls = {
            "data": control(widgets.Dropdown, "Data set", options=list(self._sets)),
            "metric": control(widgets.Dropdown, "Metric", options=METRICS),
            "normalize": control(widgets.Checkbox, "Z-normalise"),
            "band": control(widgets.IntSlider, "DTW band %", value=10, continuous_update=False),
        }
        super().__init__(rows_of(*self.controls.values()))
        parts = filter(None, self._load(self.controls["data"].value))
        if len({length for part in parts for length in part.lengths}) > 1:
            self.controls["metric"].value = "dtw"  # no other compares unequal lengths
        self._run()  # in the foreground, so that a bad argument raises here
        for widget in self.controls.values():
            widget.observe(weakly(self._request_run), "value")

    def _run(self) -> None:
        name, metric, normalize, band = (widget.value for widget in self.controls.values())
        self.controls["band"].disabled = metric != "dtw"
        self.errors: int | None = None
        self._say("Computing...")
        train, test = self._load(name)
        options = {"metric": metric, "normalize": normalize, "device": self._device}
        options["radius"] = f"{band}%" if metric == "dtw" else None

        started = time.perf_counter()
        queries, among = (train, None) if test is None else (test, train)
        _, neighbors = knn(queries, among, k=1, **options)
        milliseconds = (time.perf_counter() - started) * 1e3

        rows, labels = evenly_spaced(len(train)), train.labels
        distances = cdist(take(train, rows), **options)
        classes = None if labels is None else labels[rows]
        title = f"{name}: {metric}" + f" ({len(rows)} of {len(train):,})" * (len(rows) < len(train))
        self.picture.value = heatmap(distances, classes, cluster=labels is None, title=title).png()
        score = "No labels, so no 1-NN error"
        if labels is not None and queries.labels is not None:
            wrong = labels[neighbors[:, 0]] != queries.labels
            self.errors = int(wrong.sum())
            protocol = "leave-one-out" if test is None else "test"
            score = f"1-NN {protocol} error {wrong.mean():.4f} ({self.errors} of {len(wrong):,})"
        self._say(f"{score}. The search took {milliseconds:,.1f} ms on {self._device}.")

    def _load(self, name: str) -> tuple[SeriesSet, SeriesSet | None]:
        given = self._sets[name]
        if isinstance(given, str):
            given = self._sets[name] = datasets.ucr(given)
        parts = list(given) if isinstance(given, tuple | list) else [given]
        if len(parts) not in (1, 2) or not all(isinstance(part, SeriesSet) for part in parts):
            raise TypeError("give what wb.read_series returns, or a (train, test) pair of those")
        return parts[0], parts[1] if len(parts) == 2 else None
