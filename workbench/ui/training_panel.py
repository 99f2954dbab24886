"""A panel that trains a model while its settings are changed."""

import atexit
import inspect
import threading
from contextlib import nullcontext
from dataclasses import replace
from html import escape
from typing import Any
from weakref import WeakSet

import ipywidgets as widgets
import pandas as pd

from workbench.profiling import profile
from workbench.training.loop import Row
from workbench.ui.figures import throttled
from workbench.ui.panel import Panel, control, rows_of, weakly
from workbench.ui.training_controls import as_python, changed_settings, make_controls, offers
from workbench.ui.training_plots import Curves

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
        names = [*inspect.signature(model.baseline).parameters][:-1]
        self._arguments = ", ".join(names)
        if len(data) != len(names):
            raise TypeError(
                f"pass the model, {self._arguments}, and any held-out data as validation="
            )
        # Every run starts from these, in which defaults that have no control still follow the rest.
        settled = model.resolved(*data)
        self._base = model.get_settings() | {"batch_size": settled["batch_size"]}
        self._base["optimizer"] = replace(model.optimizer or settled["optimizer"])
        self._epochs_before = len(model.history)
        self._earlier: list[dict[Any, Any]] = []
        self._task, self._is_reset, self._is_fitting = "", False, False
        self._notice = "The learning rate acts at once; other settings begin a new run."

        self.controls = make_controls(self._base)
        self._values = {name: widget.value for name, widget in self.controls.items()}
        for name, widget in self.controls.items():
            widget.observe(weakly(self._on_change, name), "value")
        self.controls["epochs"] = control(widgets.IntText, "Epochs", value=epochs)
        buttons = [widgets.Button(description=name.title(), icon=BUTTONS[name]) for name in BUTTONS]
        for name, button in zip(BUTTONS, buttons):
            button.on_click(weakly(getattr(self, name)))
            button.layout.width = "118px"
        super().__init__(rows_of(*self.controls.values()), rows_of(*buttons))
        start, stop, *_ = buttons
        start.button_style, stop.disabled = "primary", self._in_foreground
        self.table, self.details = (widgets.HTML().add_class("jp-RenderedHTMLCommon") for _ in "12")
        self.widget.children += self.table, self.details

        scores: Row = {} if validation is None else model.baseline(*data, validation=validation)
        self._metric, self._chart = next(iter(scores), None), Curves(scores)
        self._draw()
        self._report("Ready")
        _panels.add(self)

    def start(self) -> None:
        """Trains for `epochs` more. Use `wait()` before reading the model."""
        if not (self._is_training() and self._task == "start"):
            self._ask("start")

    def stop(self) -> None:
        """Pauses, and returns at once. The batch in hand ends first, as does any compiling."""
        with self._lock:
            super().stop()
            if self._is_fitting:
                self._say("Stopping...")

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
        rates = [self.model._rates[epoch] for epoch in self.model.history.epoch]
        code = as_python(type(self.model), self.model._settings, self._arguments, rates)
        if self._epochs_before:
            code += (
                f"\n# Epochs 1 to {self._epochs_before} ran before this panel, perhaps otherwise."
            )
        self.details.value = f'<pre style="white-space: pre; overflow: auto">{escape(code)}</pre>'
        return code

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its settings, and its last epoch's learning rate and scores."""
        last = self.model.history.tail(1).filter(["epoch", "loss", self._metric])
        rows = [*self._earlier]
        for scores in last.rename(columns={"loss": "training loss"}).to_dict("records"):
            used = {name: value for name, (*_, value) in offers(self.model._settings).items()}
            rows.append(
                {n: used.get(n) for n in self._values}
                | {"lr": self.model._rates[scores["epoch"]]}
                | scores
            )
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="run"))

    def _ask(self, task: str) -> None:
        for panel in list(_panels):
            panel.stop()
        self._task = task
        self._request_run()

    def _is_training(self) -> bool:
        with self._lock:
            return self._wanted or (self.running and not self._stop.is_set())

    def _changes(self) -> str:
        """The labels of the controls whose values the model has yet to get."""
        controls = {self.controls[name]: value for name, value in self._values.items()}
        return ", ".join(each.description for each in controls if each.value != controls[each])

    def _on_change(self, name: str) -> None:
        with self._lock:
            if name == "lr" and self.model.optimizer:
                self.model.optimizer.lr = self._values["lr"] = self.controls["lr"].value
            elif self._is_training():
                self._request_run()
            elif changes := self._changes():
                self._say(f"{changes} changed: Start begins again from new weights.")
            else:
                self._say("The settings are the model's again: Start goes on.")

    def _run(self) -> None:
        with _turn:
            task, self.details.value = self._task, ""
            self._apply_changes()
            try:
                if task != "reset":
                    self._train(task)
            except KeyboardInterrupt:
                self.stop()
            finally:
                with self._lock:
                    self._is_fitting = False
                self._draw()
            ending = "Stopped" if self._stop.is_set() else "Finished"
            self._report("Ready" if task == "reset" else ending)

    def _train(self, task: str) -> None:
        state = "Training (interrupt the kernel to stop)" if self._in_foreground else "Training"
        self._report(state)
        self._is_fitting = True
        draw, report = throttled(self._draw), throttled(self._report, delay=0)

        def on_epoch(row: Row) -> None:
            report(state, row)
            draw()

        epochs = self.controls["epochs"].value if task == "start" else 1
        options = {"validation": self._validation, "callback": on_epoch, "stop": self._stop}
        with profile(self.model.device.name) if task == "profile" else nullcontext() as kernels:
            self.model.fit(*self._data, epochs=epochs, **options)
        if kernels is not None:
            self.details.value = kernels._repr_html_()

    def _apply_changes(self) -> None:
        with self._lock:
            self._notice, changes = "", self._changes()
            if not (changes or self._is_reset):
                return
            values = {name: self.controls[name].value for name in self._values}
            settings, runs = changed_settings(self._base, values), self.runs
            self.model.configure(**settings)
            self._values, self._is_reset, self._epochs_before = values, False, 0
        if len(runs) > len(self._earlier):
            self._notice = f"{changes} changed: restarted from new weights." if changes else ""
            self._earlier = runs.to_dict("records")
            self._chart.new_run()

    def _draw(self) -> None:
        self.picture.value = self._chart.frame(self.model.history)
        if self._earlier:
            runs = self.runs
            alike = [name for name in self._values if runs[name].nunique() == 1]
            table = runs.drop(columns=alike).reset_index().tail(10)
            self.table.value = table.to_html(index=False, float_format="{:.4g}".format, border=0)

    def _report(self, state: str, row: Any = None) -> None:
        text = f"{state} on {self.model.device.name}"
        for last in [row] if row else self.model.history.tail(1).to_dict("records"):
            text += f": epoch {last['epoch']}, loss {last['loss']:.4g}"
            text += f", {self._metric} {last[self._metric]:.3f}" if self._metric in last else ""
        self._say(f"{text}. {self._notice}")
