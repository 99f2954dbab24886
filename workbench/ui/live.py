"""`fit(live=True)`: curves drawn in the running cell, with no widget and no thread."""

from typing import Self

import pandas as pd
from IPython import get_ipython
from IPython.display import DisplayHandle

from workbench.ui.figures import throttled
from workbench.ui.training_plots import Curves, first_metric


class LiveLoss:
    """A context manager to call with each epoch's row. Outside IPython it draws nothing."""

    def __init__(self, baseline: float | None = None) -> None:
        self._baseline = baseline
        self._rows: list[dict[str, float]] = []
        self._chart: Curves | None = None
        self._output = DisplayHandle()
        self._draw_if_due = throttled(self._draw)

    def __enter__(self) -> Self:
        return self

    def __call__(self, row: dict[str, float]) -> None:
        self._rows.append(row)
        self._draw_if_due()

    def __exit__(self, *error: object) -> None:
        self._draw()

    def _draw(self) -> None:
        if not self._rows or get_ipython() is None:
            return
        send = self._output.update if self._chart else self._output.display
        self._chart = self._chart or Curves(first_metric(self._rows[0]), self._baseline)
        send(self._chart.show(pd.DataFrame(self._rows)))
