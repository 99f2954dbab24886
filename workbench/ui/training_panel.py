"""A panel that trains a model while its settings are changed."""

import atexit
import inspect
import threading
from contextlib import nullcontext
from html import escape
from typing import Any
from weakref import WeakSet

import ipywidgets as widgets
import pandas as pd

from workbench.profiling import profile
from workbench.training.loop import Row
from workbench.ui.figures import throttled
from workbench.ui.panel import Panel, control, rows_of, weakly
from workbench.ui.training_controls import as_python, changed_settings, make_controls
from workbench.ui.training_plots import Curves, first_metric

# Each button's method and icon.
BUTTONS = {"start": "play", "stop": "pause", "step": "step-forward", "reset": "undo"}
BUTTONS |= {"profile": "clock-o", "python": "code"}

# One panel trains at a time, so that rerunning a cell cannot leave an unseen loop behind.
_panels: WeakSet["TrainingPanel"] = WeakSet()
_turn = threading.Lock()


@atexit.register
def _stop_all() -> None:
    for panel in list(_panels):
        panel.stop()
    with _turn:
        pass


class TrainingPanel(Panel):
    """Trains `model` on `data`, which is what its `fit` takes, in place and in the background.

    The learning rate acts on a run in flight. Any other setting starts again from new weights.
    Each button is a method, and `controls` holds the inputs by name, for use from code.
    """

    def __init__(self, model: Any, *data: Any, validation: Any = None, epochs: int = 40) -> None:
        _stop_all()
        self.model, self._data, self._validation = model, data, validation
        names = inspect.signature(model.baseline).bind(*data, validation=validation).arguments
        self._arguments = ", ".join(list(names)[:-1])
        self._settings = model.resolved(*data)
        self._settings["optimizer"] = model.optimizer or self._settings["optimizer"]
        self._changed: dict[str, str] = {}  # labels, by name, of settings the model has yet to get
        self._earlier: list[dict[str, Any]] = []
        self._rates = [self._settings["optimizer"].lr] * len(model.history)
        self._task, self._notice, self._is_reset = "", "", False

        self.controls = make_controls(self._settings)
        self._values = {name: widget.value for name, widget in self.controls.items()}
        for name, widget in self.controls.items():
            widget.observe(weakly(self._on_change, name), "value")
        self.controls["epochs"] = control(widgets.IntText, "Epochs", value=epochs)
        buttons = [widgets.Button(description=name.title(), icon=BUTTONS[name]) for name in BUTTONS]
        for name, button in zip(BUTTONS, buttons):
            button.on_click(weakly(getattr(self, name)))
            button.layout.width = "118px"
        buttons[0].button_style = "primary"
        super().__init__(rows_of(*self.controls.values()), rows_of(*buttons))
        self.table, self.details = (widgets.HTML().add_class("jp-RenderedHTMLCommon") for _ in "12")
        self.widget.children += self.table, self.details

        scores: Row = {} if validation is None else model.baseline(*data, validation=validation)
        self._metric = first_metric(scores)
        self._chart = Curves(self._metric, scores.get(self._metric or ""))
        self._show("Ready")
        _panels.add(self)

    def start(self) -> None:
        """Trains for `epochs` more. Use `wait()` before reading the model."""
        if not (self._is_training() and self._task == "start"):
            self._ask("start")

    def step(self) -> None:
        """Trains for one epoch."""
        self._ask("step")

    def profile(self) -> None:
        """Trains for one epoch, and shows its kernel table."""
        self._ask("profile")

    def reset(self) -> None:
        """Stops, and goes back to new weights. The run stays in grey and in `runs`."""
        self._is_reset = True
        self._ask("reset")

    def python(self) -> str:
        """Shows and returns the code that repeats the run's finished epochs from new weights."""
        code = as_python(type(self.model), self._settings, self._arguments, list(self._rates))
        self.details.value = f"<pre>{escape(code)}</pre>"
        return code

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its settings, and its last epoch's scores."""
        rows = self._earlier + [self._values | last for last in self._last_scores()]
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="run"))

    def _last_scores(self) -> list[dict[Any, Any]]:
        last = self.model.history.tail(1).filter(["epoch", "loss", self._metric])
        return last.rename(columns={"loss": "training loss"}).to_dict("records")

    def _ask(self, task: str) -> None:
        for panel in list(_panels):
            panel.stop()
        self._task = task
        self._request_run()

    def _is_training(self) -> bool:
        with self._lock:
            return self._wanted or (self.running and not self._stop.is_set())

    def _on_change(self, name: str) -> None:
        widget = self.controls[name]
        with self._lock:
            if name == "lr" and self.model.optimizer:
                self.model.optimizer.lr = self._values["lr"] = widget.value
                return
            self._changed[name] = widget.description
            if self._is_training():
                self._request_run()
            else:
                self._say(f"{widget.description} changed: Start begins again from new weights.")

    def _run(self) -> None:
        with _turn:
            task = self._task
            self._apply_changes()
            if task == "reset":
                return self._show("Ready")
            self._say(f"Training on {self.model.device.name}. {self._notice}")
            draw = throttled(lambda: self._show("Training"))

            def on_epoch(row: Row) -> None:
                self._rates[int(row["epoch"]) - 1 :] = [self.model.optimizer.lr]
                draw()

            capture = profile(self.model.device.name) if task == "profile" else nullcontext()
            try:
                with capture as kernels:
                    self.model.fit(
                        *self._data,
                        epochs=self.controls["epochs"].value if task == "start" else 1,
                        validation=self._validation,
                        callback=on_epoch,
                        stop=self._stop,
                    )
                if kernels is not None:
                    self.details.value = kernels._repr_html_() or escape(repr(kernels))
            finally:
                del self._rates[len(self.model.history) :]  # divergence undoes epochs
                self._show("Stopped" if self._stop.is_set() else "Finished")

    def _apply_changes(self) -> None:
        with self._lock:
            self._notice = ""
            if not (self._changed or self._is_reset):
                return
            values = {name: self.controls[name].value for name in self._values}
            settings = changed_settings(self._settings, values)
            finished = [self._values | last for last in self._last_scores()]
            self.model.configure(**settings)
            self._settings, self._values, self._rates = settings, values, []
            changed, self._changed, self._is_reset = ", ".join(self._changed.values()), {}, False
        if finished:
            self._notice = f"{changed} changed: restarted from new weights." if changed else ""
            self._earlier += finished
            self._chart.new_run()

    def _show(self, state: str) -> None:
        self.picture.value = self._chart.show(self.model.history).png()
        text = f"{state} on {self.model.device.name}"
        for last in self._last_scores():
            text += f": epoch {last['epoch']}, loss {last['training loss']:.4g}"
            text += f", {self._metric} {last[self._metric]:.3f}" if self._metric in last else ""
        if self._earlier:
            runs = self.runs
            alike = [name for name in self._values if runs[name].nunique() == 1]
            table = runs.drop(columns=alike).reset_index().tail(10)
            self.table.value = table.to_html(index=False, float_format="{:.4g}".format, border=0)
        self._say(f"{text}. {self._notice}")
