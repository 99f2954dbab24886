"""What the training loop asks of a device."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from workbench.training.optimizers import Optimizer


class Engine(Protocol):
    """One model's parameters, optimiser state and arithmetic, on one device.

    Arrays are float32 and start at zero. Parameters go by name ("W1"), and their optimiser state
    by name and slot ("W1.v"). How training data reaches an engine is each model's own affair.
    """

    def write(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]: ...

    def snapshot(self, slot: str) -> None:
        """Copies every array to a place of that name on the device."""

    def restore(self, slot: str) -> None: ...

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        """Sets the order of the rows (int32) and the key (32 bits) of the epoch's random draws."""

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        """Starts training on `count` batches, `step` updates having been made. Need not wait."""

    def collect(self) -> tuple[float, float]:
        """Waits. Returns the data loss and the regularisation, summed over the rows since run."""
