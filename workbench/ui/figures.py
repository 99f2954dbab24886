"""What all plots share. None uses pyplot, so any thread may draw one."""

import time
from collections.abc import Callable
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

# From Okabe and Ito's palette, which every kind of colour vision tells apart.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
GREY = "#777777"


class Plot(Figure):
    """A figure that displays itself, on an opaque ground so that it reads in any theme."""

    def png(self) -> bytes:
        self.savefig(file := BytesIO(), format="png", pil_kwargs={"compress_level": 3})
        return file.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": "<Plot>", "image/png": self.png()}


def plain(value: object) -> str:
    """A user's value as a label that matplotlib will not read as mathematics."""
    return (f"{value:g}" if isinstance(value, float) else str(value)).replace("$", r"\$")


def baseline_name(metric: object) -> str:
    return "popularity" if "@" in str(metric) else "baseline"


def throttled(draw: Callable[..., None], delay: float = 0.5) -> Callable[..., None]:
    """Skips calls so that drawing takes a twentieth of the time, however short an epoch is."""
    due = time.perf_counter() + delay

    def draw_if_due(*arguments: object) -> None:
        nonlocal due
        if (started := time.perf_counter()) >= due:
            draw(*arguments)
            due = started + min(max(20 * (time.perf_counter() - started), 0.1), 5)

    return draw_if_due
