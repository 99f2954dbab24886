"""What an autoencoder's engine is built from, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.sparse import csr_array

from workbench.training.engine import Engine


@dataclass(frozen=True)
class Settings:
    """`Autoencoder`'s settings, checked and with every default filled in."""

    items: int
    hidden: int
    activation: str
    loss: str
    noise: float
    sparsity: tuple[float, float] | None
    one_target: float
    zero_target: float
    one_scale: float
    zero_scale: float
    normalize: bool
    precision: str
    batch_size: int


class AutoencoderEngine(Engine, Protocol):
    """Matrices have sorted int32 indices and no duplicates. Their values are ignored."""

    def bind(self, matrix: csr_array, keep: np.ndarray | None = None) -> None:
        """Sets the training rows. `keep`, a flag per entry, replaces the draw of the noise.

        In that draw an entry stays if mix(mix(noise_key + row) + item * 0x9e3779b9) is at least
        noise * 2^32, rounded down, where mix is the 32-bit finaliser of MurmurHash3.
        """

    def scores(self, matrix: csr_array) -> np.ndarray:
        """The output layer after its sigmoid or softmax, with no noise."""

    def top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's k best items that are not in it, and their scores. -1 pads a short list."""
