"""A sweep's results on disk: a header, then a line of JSON for each finished setting."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.files import write_atomically
from workbench.training.fingerprints import fingerprint

_HEADER = json.dumps({"format": "workbench sweep", "version": 1})


class SweepFile:
    """A row belongs to a function, its inputs and a setting, and is never read for any other."""

    def __init__(
        self, path: str | os.PathLike[str], function: Any, inputs: Any, settings: Sequence[Any]
    ) -> None:
        self.path, self.settings = Path(path).expanduser().absolute(), settings
        self.experiment = fingerprint((function, sorted(inputs.items())))
        self.keys, repeats = [], Counter[str]()  # a setting that is listed twice is run twice
        for key in (fingerprint(sorted(setting.items())) for setting in settings):
            repeats[key] += 1
            self.keys.append(f"{key}-{repeats[key]}")

    def read(self) -> dict[int, Mapping[str, Any]]:
        """The saved results, by the number of their setting. Starts the file if there is none."""
        if not (self.path.exists() and self.path.stat().st_size):
            write_atomically(self.path, [_HEADER.encode()])
        rows = {}
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(100).strip() != _HEADER:
                raise ValueError(f"{self.path} is not a sweep's results file of version 1")
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # a torn row is run again
                    row = json.loads(line)
                    rows[row["experiment"], row["key"]] = {**row["result"]}
        if rows and all(experiment != self.experiment for experiment, _ in rows):
            message = f"the rows in {self.path} are of another function or inputs, and go unused"
            warnings.warn(message, stacklevel=3)
        mine = enumerate((self.experiment, key) for key in self.keys)
        return {number: rows[key] for number, key in mine if key in rows}

    def append(self, number: int, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the result as it will be read back, so that a resumed table is the same."""
        place = {"experiment": self.experiment, "key": self.keys[number]}
        row = {"setting": str(self.settings[number]), "result": result, **place}
        line = json.dumps(_with_plain_keys(row), default=_plain)
        with self.path.open("ab") as file:
            file.write(f"\n{line}".encode())  # the break comes first, to end a torn line
            file.flush()
            os.fsync(file.fileno())
        return json.loads(line)["result"]


def _with_plain_keys(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_with_plain_keys, value)]
    if not isinstance(value, Mapping):
        return value
    keys = (key if isinstance(key, str | int | float | None) else str(key) for key in value)
    return dict(zip(keys, map(_with_plain_keys, value.values())))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(
            f"with path, results must be numbers, text or lists, not {type(value).__name__}"
        )
    return value.tolist()
