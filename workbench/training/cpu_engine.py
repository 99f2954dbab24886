"""The part of an `Engine` on the CPU that is the same for every model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from workbench.runtime.cpu import run_parallel, timed
from workbench.training.cpu import Update, plan_update
from workbench.training.optimizers import Optimizer


class CpuTrainer(ABC):
    """A parameter's state has a row for its values and one for each slot, as `update` wants."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], optimizer: Optimizer, batch_size: int
    ) -> None:
        self._shapes, self._slots, self._batch_size = shapes, ["", *optimizer.slots], batch_size
        self._state = {
            name: np.zeros((len(self._slots), math.prod(shape)), np.float32)
            for name, shape in shapes.items()
        }
        self._snapshots: dict[str, dict[str, np.ndarray]] = {}
        self._loss = self._regularization = 0.0

    @abstractmethod
    def _step(self, rows: np.ndarray, plan: Update) -> None:
        """Makes one update, and adds to the two losses."""

    def _plan(self, optimizer: Optimizer, step: int, rows: int) -> Update:
        return plan_update(optimizer, step, rows)

    def _view(self, name: str) -> np.ndarray:
        parameter, _, slot = name.partition(".")
        return self._state[parameter][self._slots.index(slot)].reshape(self._shapes[parameter])

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            view = self._view(name)
            view[...] = array.reshape(view.shape)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self._view(name).copy() for name in names}

    @timed("snapshot")
    def snapshot(self, slot: str) -> None:
        if slot not in self._snapshots:
            self._snapshots[slot] = {name: np.empty_like(a) for name, a in self._state.items()}
        run_parallel(lambda n: np.copyto(self._snapshots[slot][n], self._state[n]), self._state)

    def restore(self, slot: str) -> None:
        for name, array in self._state.items():
            array[...] = self._snapshots[slot][name]

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        self._order, self._noise_key = order, int(noise_key)

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        # Divergence is for the loop to report, from the loss.
        with np.errstate(all="ignore"):
            for done, batch in enumerate(range(first_batch, first_batch + count)):
                rows = self._order[batch * self._batch_size : (batch + 1) * self._batch_size]
                self._step(rows, self._plan(optimizer, step + done, len(rows)))

    def collect(self) -> tuple[float, float]:
        totals = self._loss, self._regularization
        self._loss = self._regularization = 0.0
        return totals
