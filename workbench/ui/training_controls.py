"""A model's settings as controls, the controls as settings again, and a run as Python."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import ipywidgets as widgets

from workbench.networks.geometry import ACTIVATIONS
from workbench.training.optimizers import OPTIMIZERS
from workbench.ui.panel import control

RATES = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 3)]
WIDTHS, SHARES = [2**n for n in range(1, 11)], [n / 10 for n in range(10)]
# Labels and options. A model gets a control for each of these that is among its settings.
SETTINGS: dict[str, tuple[str, list[Any]]] = {
    "lr": ("Learning rate", RATES),
    "hidden": ("Hidden units", WIDTHS),
    "weight_decay": ("Weight decay", [0, *RATES[:-2]]),
    "noise": ("Noise", SHARES),
    "batch_size": ("Batch size", [8 << n for n in range(10)]),
    "optimizer": ("Optimiser", list(OPTIMIZERS)),
    "activation": ("Activation", ["logistic", "tanh"]),
    "loss": ("Loss", ["marginal", "multinomial"]),
}
LAYER_FIELDS: dict[str, Any] = {"filters": WIDTHS, "outputs": WIDTHS, "probability": SHARES}
LAYER_FIELDS["activation"] = ACTIVATIONS


def offers(settings: Mapping[str, Any]) -> dict[str, tuple[str, Any, Any]]:
    """Each control's label, options and value. A layer's go by number and field: "1.filters"."""
    optimizer = settings["optimizer"]
    values = {**settings, **vars(optimizer), "optimizer": type(optimizer).__name__}
    found = {name: (*offer, values[name]) for name, offer in SETTINGS.items() if name in values}
    for number, layer in enumerate(settings.get("layers", [])[:-1], 1):  # labels fix the last
        for field in filter(vars(layer).__contains__, LAYER_FIELDS):
            label = f"{type(layer).__name__} {number} {field}"
            found[f"{number}.{field}"] = label, LAYER_FIELDS[field], getattr(layer, field)
    return found


def make_controls(settings: Mapping[str, Any]) -> dict[str, Any]:
    controls = {}
    for name, (label, options, value) in offers(settings).items():
        if not isinstance(value, str):  # on release only, or a drag would restart at every notch
            traits = {"options": sorted({value, *options}), "continuous_update": False}
            controls[name] = control(widgets.SelectionSlider, label, value=value, **traits)
        elif value in options:  # a network's loss follows from its labels
            controls[name] = control(widgets.Dropdown, label, options=options, value=value)
    return controls


def changed_settings(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under the controls' values."""
    result = {name: values.get(name, value) for name, value in settings.items()}
    kind, optimizer = OPTIMIZERS[values["optimizer"]], settings["optimizer"]
    optimizer = optimizer if isinstance(optimizer, kind) else kind(values["lr"])
    result["optimizer"] = replace(optimizer, lr=values["lr"], weight_decay=values["weight_decay"])
    if "layers" in settings:
        result["layers"] = [
            replace(layer, **{f: values.get(f"{number}.{f}", x) for f, x in vars(layer).items()})
            for number, layer in enumerate(settings["layers"], 1)
        ]
    return result


def as_python(kind: type, settings: Mapping[str, Any], data: str, rates: list[float]) -> str:
    """`rates` holds the learning rate with which each epoch ended."""
    first = replace(settings["optimizer"], lr=rates[0]) if rates else settings["optimizer"]
    lines = [f"    {name}={value!r}," for name, value in {**settings, "optimizer": first}.items()]
    arguments = re.sub(r"\b(?=[A-Z]\w*\()", "wb.", "\n".join(lines))
    arguments = arguments.replace("), wb.", "),\n" + " " * len("    layers=[") + "wb.")
    lines = ["import workbench as wb", f"model = wb.{kind.__name__}(", arguments, ")"]
    for index, (rate, epochs) in enumerate(groupby(rates)):
        if index:
            lines.append(f"model.optimizer.lr = {rate}  # the panel may have set it mid-epoch")
        lines.append(f"model.fit({data}, epochs={len(list(epochs))})")
    return "\n".join(lines)
