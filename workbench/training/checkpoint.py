"""The checkpoint file: safetensors, with a JSON description in its metadata.

Nothing in a file is ever executed. safetensors checks every size in the header against the length
of the file, so reading one takes memory in proportion to that length, whatever it claims.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from workbench.files import replacing

FORMAT = "workbench"
VERSION = "1"

Arrays = dict[str, np.ndarray]


def write(path: str | os.PathLike[str], description: dict[str, Any], arrays: Arrays) -> None:
    """Replaces the file in one step: a crash leaves the old checkpoint or the new one."""
    text = json.dumps(description, default=_encode)
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    try:
        with replacing(path) as draft:
            save_file(arrays, draft, {"format": FORMAT, "version": VERSION, "description": text})
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"cannot save to {path}: {error}") from error


def read(
    path: str | os.PathLike[str], classes: Mapping[str, type]
) -> tuple[dict[str, Any], Arrays]:
    """`classes` are the only dataclasses that the description may name."""

    def decode(fields: dict[str, Any]) -> Any:
        if "class" not in fields:
            return fields
        return classes[fields.pop("class")](**{name: as_tuples(x) for name, x in fields.items()})

    if (path := Path(path).expanduser()).is_dir():
        raise ValueError("it is a folder")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("another program wrote it")
            if metadata["version"] != VERSION:
                raise ValueError(f"its format is version {metadata['version']}; upgrade Workbench")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"it is not a whole safetensors file ({error})") from error
    return json.loads(metadata["description"], object_hook=decode), arrays


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not is_dataclass(value) or isinstance(value, type):
        raise TypeError(f"a checkpoint cannot hold {value!r}")
    return {"class": type(value).__name__, **asdict(value)}


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value
