"""Darknet's files: a .cfg describes a network, and .weights holds its bare arrays."""

import math
import os
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from workbench.files import write_atomically
from workbench.io.text import ENCODING, reading
from workbench.networks import layers
from workbench.networks.geometry import check_size
from workbench.networks.stages import Schedule, output_shape
from workbench.training import SGD
from workbench.training.checks import whole

MOST_CFG_BYTES = 2**20
MOST_PARAMETERS = 2**30  # four times YOLOv1's

ALIASES = {"network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool"}
ALIASES |= {"avg": "avgpool", "soft": "softmax"}
# Keys that are supported only at the value with which they do nothing.
NEUTRAL = dict.fromkeys(["groups", "temperature", "scale", "time_steps", "dilation"], 1)
NEUTRAL |= dict.fromkeys(["batch_normalize", "binary", "xnor", "flipped", "noloss", "adam"], 0)
NEUTRAL |= dict.fromkeys(["stopbackward", "dontload", "dontsave"], 0) | {"learning_rate": 1}
AUGMENTATION = "angle", "aspect", "saturation", "exposure", "hue", "min_crop", "max_crop", "flip"
# Of no effect here: `fit` decides how long to train, and the rest serve other policies or Adam.
IDLE = "max_batches", "step", "scale", "steps", "scales", "gamma", "b1", "b2", "eps", "inputs"


class Section:
    def __init__(self, name: str, line: int) -> None:
        self.name, self.line = ALIASES.get(name, name), line
        self.unread: dict[str, tuple[str, int]] = {}  # each key's text and line
        self.lines: dict[str, int] = {}

    def take(self, key: str, default: Any) -> Any:
        """The value has the default's type. A list is of the type of the default's one item."""
        if key not in self.unread:
            return () if isinstance(default, list) else default
        text, self.lines[key] = self.unread.pop(key)
        kind = type(default[0] if isinstance(default, list) else default)
        try:
            if isinstance(default, list):
                return tuple(map(kind, text.rstrip(",").split(",")))
            return kind(text)
        except ValueError:
            example = "3" if kind is int else "0.5"
            raise ValueError(f"{key}={text[:40]} is not a number written like {example}") from None

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Refuses keys left unread, and gives an error the line of the key that it starts with."""
        try:
            yield
            for key, (text, _) in list(self.unread.items()):
                if key not in NEUTRAL or self.take(key, 0.0) != NEUTRAL[key]:
                    self.take(key, "")
                    raise ValueError(f"{key}={text[:40]} is not supported")
        except ValueError as error:
            line = self.lines.get(re.split(r"[= ]", str(error))[0], self.line)
            raise ValueError(f"line {line}, [{self.name}]: {error}") from None


def read_cfg(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`Network`'s settings. What is overridden need not be supported."""
    with reading(path := Path(path).expanduser()):
        net, *sections = _sections(path)
        with net.checked():
            settings = _settings(net, overrides)
        shape, stack, parameters = settings["input_shape"], [], 0
        values = math.prod(shape)
        for section in sections:
            with section.checked():
                if "loss" in settings:
                    raise ValueError("no section may follow [softmax] or [cost]; delete this one")
                if section.name in ("softmax", "cost"):
                    settings["loss"] = "softmax" if section.name == "softmax" else "squared"
                    if (kind := section.take("type", "sse")) != "sse":
                        raise ValueError(f"type={kind} is not supported, only sse")
                    continue
                stack.append(_layer(section, shape))
                stage = layers.as_stage(stack[-1], "", shape)
                shape = output_shape(stage)
                parameters += getattr(stage, "size", 0)
                values += math.prod(shape)
                check_size("a batch's layers", (settings["batch_size"], values))
                if parameters > MOST_PARAMETERS:
                    raise ValueError(f"{parameters:,} parameters pass the limit of 2^30")
    return {"layers": stack, "loss": "squared"} | settings | dict(overrides)


def _sections(path: Path) -> list[Section]:
    if path.stat().st_size > MOST_CFG_BYTES:
        raise ValueError("a cfg file must be under 1 MiB")
    sections: list[Section] = []
    for number, line in enumerate(path.read_text(ENCODING).lower().split("\n"), 1):
        text = re.sub(r"^;.*|#.*", "", "".join(line.split()))
        key, equals, value = text.partition("=")
        if re.fullmatch(r"\[\w+\]", text):
            sections.append(Section(text[1:-1], number))
        elif equals and sections:
            sections[-1].unread.setdefault(key, (value, number))  # the first of two wins
        elif text:
            raise ValueError(f"line {number}, {line[:40]!r}, is no [section], nor key=value in one")
    if not sections or sections[0].name != "net":
        raise ValueError("the first section must be [net]")
    return sections


def _settings(net: Section, overrides: Mapping[str, Any]) -> dict[str, Any]:
    take = net.take
    if "inputs" in net.unread and "width" not in net.unread:
        shape = [whole("inputs", take("inputs", 0), 1), 1, 1]
    else:
        shape = [whole(key, take(key, 0), 1) for key in ("channels", "height", "width")]
    # Darknet sums the gradients of equal pieces, which is one batch without the remainder.
    batch = whole("batch", take("batch", 1), 1)
    batch -= batch % whole("subdivisions", take("subdivisions", 1), 1, batch)
    rate, momentum = take("learning_rate", 0.001), take("momentum", 0.9)
    optimizer = SGD(rate, momentum, weight_decay=take("decay", 0.0001))
    schedule = Schedule(take("burn_in", 0), take("power", 4.0))
    if (policy := take("policy", "constant")) == "step":
        period = whole("step", take("step", 1), 1)
        schedule = schedule._replace(period=period, period_scale=take("scale", 1.0))
    elif policy == "steps":
        schedule = schedule._replace(steps=take("steps", [0]), scales=take("scales", [0.0]))
        if not schedule.steps:
            raise ValueError("policy=steps needs steps and scales")
    elif policy != "constant" and "schedule" not in overrides:
        raise ValueError(f"policy={policy} is not supported; pass schedule=None, or a wb.Schedule")
    if ignored := [key for key in AUGMENTATION if take(key, "")]:
        warnings.warn(f"images are not augmented: ignoring {', '.join(ignored)}", stacklevel=4)
    for key in (*IDLE, *["adam"] * ("optimizer" in overrides)):
        take(key, "")
    return {
        "input_shape": tuple(shape),
        "optimizer": optimizer,
        "batch_size": whole("batch_size", overrides.get("batch_size", batch), 1),
        "schedule": schedule.checked(),
    }


def _layer(section: Section, shape: tuple[int, ...]) -> layers.Layer:
    take = section.take
    if section.name == "dropout":
        return layers.Dropout(take("probability", 0.5))
    if section.name == "avgpool":
        return layers.AvgPool()
    if section.name == "maxpool":
        size = take("size", stride := take("stride", 1))
        total = take("padding", size - 1)
        return layers.MaxPool(size, stride=stride, padding=((total // 2, (total + 1) // 2),) * 2)
    if section.name not in ("connected", "convolutional", "local"):
        raise ValueError("this section is not supported")
    if (rate := take("learning_rate", 1.0)) not in (0, 1):
        raise ValueError(f"learning_rate={rate} is not supported in a layer, only 0 or 1")
    common = {"activation": take("activation", "logistic"), "trainable": rate == 1}
    if section.name == "connected":
        return layers.Dense(take("output", 1), **common)
    filters, size, pad = take("filters", 1), take("size", 1), take("pad", 0)
    common["stride"] = stride = whole("stride", take("stride", 1), 1)
    if section.name == "convolutional":
        padding = take("padding", 0)
        return layers.Conv(filters, size, padding=size // 2 if pad else padding, **common)
    # Darknet sizes a local layer as if pad were a flag, but cuts patches as if it were pixels.
    if pad and any((n - 1) // stride != (n + 2 * pad - size) // stride for n in shape[1:]):
        raise ValueError(f"pad={pad} makes Darknet scramble patches; use 0, or (size - 1) / 2")
    return layers.Local(filters, size, padding=pad, **common)


def _file_order(names: Any) -> list[str]:
    return [kind + name[1:] for name in names if name[0] == "W" for kind in "bW"]


def read_weights(
    path: str | os.PathLike[str], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, np.ndarray], int]:
    """The parameters, and the count of images that they were trained on."""
    path, arrays = Path(path).expanduser(), {}
    with reading(path), path.open("rb") as file:
        major, minor, _ = struct.unpack("<3i", file.read(12).ljust(12))
        is_new = 10 * major + minor >= 2 and max(major, minor) < 1000
        seen = int.from_bytes(file.read(8 if is_new else 4), "little")
        size, start = path.stat().st_size, 20 if is_new else 16
        needed = start + 4 * sum(map(math.prod, shapes.values()))
        for name in _file_order(shapes):
            count = math.prod(shapes[name])
            if size < (start := start + 4 * count) or size > needed:
                fault = "is too long" if size > needed else f"ends within layer {name[1:]}"
                raise ValueError(f"it {fault}: the cfg needs {needed:,} bytes, not {size:,}")
            arrays[name] = np.fromfile(file, "<f4", count).reshape(shapes[name])
            if max(major, minor) > 1000 and len(shapes[name]) == 2:  # dense, and transposed
                arrays[name] = arrays[name].reshape(shapes[name][::-1]).T
    return arrays, seen


def write_weights(path: str | os.PathLike[str], arrays: Mapping[str, Any], seen: int) -> None:
    for name in _file_order(arrays):
        if name not in arrays or not np.isfinite(arrays[name]).all():
            raise ValueError(f"Darknet needs layer {name[1:]} to have finite weights and biases")
    parts = (np.ascontiguousarray(arrays[name], "<f4").data for name in _file_order(arrays))
    write_atomically(path, [struct.pack("<3iQ", 0, 2, 0, seen), *parts])
