"""A panel that trains a model while its settings are changed."""

import atexit
import threading
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import ipywidgets as widgets

from workbench.autoencoder import Autoencoder, Popularity, evaluate
from workbench.training.optimizers import OPTIMIZERS
from workbench.ui.figures import throttled
from workbench.ui.panel import Panel, control, rows_of, weakly
from workbench.ui.training_plots import Curves

METRIC = "ndcg@100"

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
    """Trains `model`, in place and in the background, for `epochs` more at each press of Start.

    The learning rate acts on a run in flight. Any other setting starts again from new weights.
    `controls` holds the inputs by name, for use from code.
    """

    def __init__(
        self, model: Autoencoder, train: Any, *, validation: Any = None, epochs: int = 40
    ) -> None:
        _stop_all()
        self.model, self._train, self._validation = model, train, validation
        self._settings = model.resolved(train)
        self._optimizer = model.optimizer or self._settings["optimizer"]
        self._changed: dict[str, str] = {}  # labels, by name, of settings the model has yet to get
        self.controls = self._make_controls(epochs)
        for name, widget in self.controls.items():
            if name != "epochs":
                widget.observe(weakly(self._on_change, name), "value")
        start = widgets.Button(description="Start", icon="play", button_style="primary")
        stop = widgets.Button(description="Stop", icon="stop")
        start.on_click(weakly(self.start))
        stop.on_click(weakly(self.stop))
        super().__init__(rows_of(*self.controls.values()), widgets.HBox([start, stop]))

        if validation is None:
            self._chart = Curves(None)
        else:
            pair = validation if isinstance(validation, tuple | list) else (train, validation)
            popularity = evaluate(Popularity(train), pair[0], pair[1], METRIC)
            self._chart = Curves(METRIC, popularity["mean"].item())
        self._notice = ""
        self._show("Ready")
        _panels.add(self)

    def start(self) -> None:
        """Presses Start. Use `wait()` before reading the model."""
        if self._is_training():
            return
        for panel in list(_panels):
            panel.stop()
        self._request_run()

    def _is_training(self) -> bool:
        with self._lock:
            return self._wanted or (self.running and not self._stop.is_set())

    def _make_controls(self, epochs: int) -> dict[str, Any]:
        def choice(label: str, value: Any, *options: Any) -> Any:
            is_text = isinstance(value, str)
            kind = widgets.Dropdown if is_text else widgets.SelectionSlider
            # Only on release, or a drag would restart the run at every notch.
            traits = {} if is_text else {"continuous_update": False}
            return control(kind, label, options=sorted({value, *options}), value=value, **traits)

        settings, optimizer = self._settings, self._optimizer
        rates = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 3)]
        return {
            "lr": choice("Learning rate", optimizer.lr, *rates),
            "hidden": choice("Hidden units", settings["hidden"], *(2**n for n in range(1, 11))),
            "weight_decay": choice("Weight decay", optimizer.weight_decay, 0, *rates[:-2]),
            "noise": choice("Noise", settings["noise"], *(n / 10 for n in range(10))),
            "batch_size": choice(
                "Batch size", settings["batch_size"], *(8 << n for n in range(10))
            ),
            "epochs": control(widgets.IntText, "Epochs", value=epochs),
            "optimizer": choice("Optimiser", type(optimizer).__name__, *OPTIMIZERS),
            "loss": choice("Loss", settings["loss"], "marginal", "multinomial"),
        }

    def _on_change(self, name: str) -> None:
        widget = self.controls[name]
        with self._lock:
            if name == "lr" and self.model.optimizer:
                self.model.optimizer.lr = widget.value
                return
            self._changed[name] = widget.description
            if self._is_training():
                self._request_run()
            else:
                self._say(f"{widget.description} changed: Start begins again from new weights.")

    def _run(self) -> None:
        with _turn:
            self._apply_changes()
            self._say(f"Training on {self.model.device.name}. {self._notice}")
            try:
                self.model.fit(
                    self._train,
                    epochs=self.controls["epochs"].value,
                    validation=self._validation,
                    callback=throttled(lambda: self._show("Training")),
                    stop=self._stop,
                )
            finally:
                self._show("Stopped" if self._stop.is_set() else "Finished")

    def _apply_changes(self) -> None:
        with self._lock:
            self._notice = ""
            if not self._changed:
                return
            values = {name: widget.value for name, widget in self.controls.items()}
            kind = OPTIMIZERS[values["optimizer"]]
            optimizer = self._optimizer if isinstance(self._optimizer, kind) else kind(values["lr"])
            tuning: dict[str, Any] = {name: values[name] for name in ("lr", "weight_decay")}
            settings = {name: values[name] for name in self._changed if name not in tuning}
            had_trained = len(self.model.history) > 0
            self.model.configure(**settings | {"optimizer": replace(optimizer, **tuning)})
            changed, self._changed = ", ".join(self._changed.values()), {}
        if had_trained:
            self._notice = f"{changed} changed: restarted from new weights."
            self._chart.new_run()

    def _show(self, state: str) -> None:
        history = self.model.history
        self.picture.value = self._chart.show(history).png()
        text = f"{state} on {self.model.device.name}"
        if len(history):
            last = history.iloc[-1]
            text += f": epoch {last.epoch:.0f}, loss {last.loss:.4g}"
            text += f", {METRIC} {last[METRIC]:.3f}" if METRIC in last else ""
        self._say(f"{text}. {self._notice}")
