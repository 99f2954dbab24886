"""The base class of every model: settings, parameters and checkpoints, around the loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench.runtime import select_device
from workbench.training import checkpoint
from workbench.training.checkpoint import Arrays
from workbench.training.checks import one_of, whole
from workbench.training.loop import Loop, ModelEngine, Position
from workbench.training.optimizers import Optimizer

Shapes = dict[str, tuple[int, ...]]


class Model(Loop[ModelEngine], ABC):
    """A subclass checks its own settings, builds engines and gives them data."""

    def __init__(self, **settings: Any) -> None:
        optimizer, batch_size = settings["optimizer"], settings["batch_size"]
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be one such as wb.Adam(0.001), not {optimizer!r}")
        self._given = deepcopy(settings) | {
            "batch_size": None if batch_size is None else whole("batch_size", batch_size, 1),
            "shuffle": one_of("shuffle", settings["shuffle"], True, False),
            "precision": one_of("precision", settings["precision"], "mixed", "float32"),
            "seed": whole("seed", settings["seed"], 0),
        }
        super().__init__(deepcopy(self._given))  # the first data seen fills in this copy's defaults
        self.device = select_device(settings["device"])
        self._shapes: Shapes = {}  # of the parameters
        self._held: Shapes = {}  # of the engine's arrays, optimiser state included

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}({settings})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies go the way of checkpoints, as neither a lock nor device memory can be copied."""
        if self._engine is None:
            return partial(type(self), **self._given), ()
        return self._import, (*self._export(), self._given["device"])

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimiser in use (the default waits for data). `optimizer.lr = x` acts at once."""
        return self._settings["optimizer"]

    @property
    def history(self) -> pd.DataFrame:
        """A row per finished epoch. `loss` is the mean per row, and includes `regularization`."""
        rows = [dict(row) for row in self._history]
        names = dict.fromkeys(name for row in rows for name in row if name != "seconds")
        return pd.DataFrame(rows, columns=[*(names or ["epoch", "loss"]), "seconds"])

    def get_settings(self) -> dict[str, Any]:
        """The constructor's keywords, as given."""
        return deepcopy(self._given)

    def resolved(self, *data: Any) -> dict[str, Any]:
        """The settings, with any that wait for data filled in to suit this data."""
        return self.get_settings()

    def configure(self, **settings: Any) -> Self:
        """Changes settings in place, and makes the model untrained again."""
        with self._exclusive():
            self.__dict__ = type(self)(**self._given | settings).__dict__
        return self

    def get_parameters(self) -> Arrays:
        with self._lock:
            return self._read(self._shapes)

    def set_parameters(self, arrays: Mapping[str, Any]) -> None:
        """Replaces the named parameters, and leaves the optimiser's state as it is."""
        values = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        with self._exclusive(), self._lock:
            if self._engine is None:
                self._shapes = self._shapes_like(values)
            _check_arrays(values, self._shapes)
            if self._engine is None:
                self._start(values)
            else:
                self._engine.write(values)
            self._position = replace(self._position, lowest_loss=None)
            self._snapshots.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint from which `wb.load` goes on exactly where this model stands."""
        checkpoint.write(path, *self._export())

    @abstractmethod
    def _shapes_like(self, arrays: Arrays) -> Shapes:
        """The shape of every parameter, for a model of these settings that holds these arrays."""

    @abstractmethod
    def _new_engine(self, batch_size: int) -> ModelEngine: ...

    def _start(self, arrays: Arrays, batch_size: int | None = None) -> None:
        """Moves into a new engine, with a modest batch if there is no data yet to warrant more."""
        batch_size = batch_size or min(self._settings["batch_size"] or 256, 4096)
        engine = self._new_engine(batch_size)
        engine.write(arrays)
        self._engine, self._engine_batch, self._held = engine, batch_size, self._array_shapes()
        self._snapshots.clear()

    def _suit_engine(self, batch_size: int, rows: int) -> None:
        """Makes sure of an engine that cuts so many rows into such batches, with the optimiser."""
        batch_size = min(batch_size, rows)
        if min(self._engine_batch, rows) != batch_size or self._held != self._array_shapes():
            self._start(self._read(self._held), batch_size)

    def _read(self, shapes: Shapes) -> Arrays:
        arrays = self._trained_engine().read(list(shapes))
        return {name: arrays[name].reshape(shape) for name, shape in shapes.items()}

    def _array_shapes(self) -> Shapes:
        slots = self.optimizer.slots if self.optimizer else ()
        state = {f"{name}.{slot}": shape for name, shape in self._shapes.items() for slot in slots}
        return self._shapes | state

    def _export(self) -> tuple[dict[str, Any], Arrays]:
        with self._lock:
            self._trained_engine()
            arrays = self._read(self._held)
            _check_arrays(arrays, self._held)  # NaN must not replace a good checkpoint
            description = {
                "model": type(self).__name__,
                "given": self._given | {"device": None},
                "settings": self._settings | {"device": None},
                "position": asdict(self._position),
                "history": list(self._history),
            }
        return description, arrays

    @classmethod
    def _import(cls, description: dict[str, Any], arrays: Arrays, device: str | None) -> Self:
        """The inverse of `_export`. All is checked before an engine allocates anything."""
        model = cls(**description["settings"] | {"device": device})
        model._given = cls(**description["given"] | {"device": device})._given
        model._position = Position(**description["position"])
        model._history = [dict(row) for row in description["history"]]
        if model.optimizer:  # a checkpoint keeps only the last rate
            model._rates = {row["epoch"]: model.optimizer.lr for row in model._history}
        model._shapes = model._shapes_like(arrays)
        if missing := model._array_shapes().keys() - arrays.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        _check_arrays(arrays, model._array_shapes())
        model._start(arrays)
        return model


def _check_arrays(arrays: Arrays, shapes: Shapes) -> None:
    for name, array in arrays.items():
        if name not in shapes:
            raise ValueError(f"there is no parameter {name!r}, only {', '.join(shapes)}")
        if array.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, not {array.shape}")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite float32 numbers")
