"""Fits the autoencoder's kernels to a model and a card, and lays out what they read."""

import math
import struct
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from workbench.autoencoder.settings import Settings
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.gpu import Launcher
from workbench.runtime.sizes import ceil_div
from workbench.training.cuda import optimizer_fields
from workbench.training.optimizers import Optimizer

TILE = 64
MARK_WORDS = 128  # for the cells of one tile by another
STATE = struct.Struct("q5i2Ifi8f9f0q")  # struct State of autoencoder.cuh

_STAGE_EXTRAS = 4 * (TILE + MARK_WORDS)  # bytes of terms and marks beside each streamed tile
_RESERVED = 1024  # the system's share of each block's shared memory
_TRAINING_PASSES = ("hidden_gradient", "update_decoder", "update_encoder")


class Operand(NamedTuple):
    """H, D1 or W2 as float16 tiles, with a float32 term for each row or item."""

    tiles: DeviceArray
    terms: DeviceArray

    @property
    def tile_count(self) -> int:
        return len(self.terms) // TILE


class _Schedule(NamedTuple):
    """How a pass uses a multiprocessor."""

    stages: int
    keeps_own: bool
    resident: int  # blocks, which caps the registers
    shared: int  # bytes for each


class Kernels:
    def __init__(self, gpu: Gpu, settings: Settings, rule: str) -> None:
        self.gpu, self.settings, self._rule = gpu, settings, rule.upper()
        self._parts = 2 if settings.precision == "float32" else 1
        # The widest chunk whose gradient fits the registers, and of which two tiles fit a block.
        room = gpu.shared_bytes - _STAGE_EXTRAS - _RESERVED
        widest = min(4, room // (4 * self._parts * TILE * TILE))
        blocks = ceil_div(settings.hidden, TILE)
        self.chunks = ceil_div(blocks, widest)
        self.chunk_width = TILE * ceil_div(blocks, self.chunks)
        self._tile_bytes = 2 * self._parts * TILE * self.chunk_width
        self._layout = {"CHUNKS": self.chunks, "WIDTH": self.chunk_width, "PARTS": self._parts}
        self.width = 4 * ceil_div(settings.hidden, 4)  # of a float32 row
        self.item_tiles = ceil_div(settings.items, TILE)

    def operand(self, stream: Stream, lines: int) -> Operand:
        tiles = ceil_div(lines, TILE)
        nbytes = tiles * self.chunks * self._tile_bytes
        return Operand(stream.zeros((nbytes,), "uint8"), stream.empty((tiles * TILE,)))

    def splits(self, row_tiles: int) -> int:
        """Among how many blocks the items are split, so that a batch of rows fills the card."""
        one_each = self.gpu.multiprocessors // (row_tiles * self.chunks)
        two_each = 2 * self.gpu.multiprocessors // (row_tiles * self.chunks)
        # Each split leaves a share to add up, so a second block needs a dozen tiles to pay.
        # But an update with state needs a whole multiprocessor, so this pass had best be brief.
        worth_it = self.item_tiles // 12 if self._rule == "SGD" else two_each
        most = max(1, one_each, min(two_each, worth_it))
        return ceil_div(self.item_tiles, ceil_div(self.item_tiles, most))

    def hidden(self, name: str) -> Launcher:
        """A kernel of hidden.cu."""
        tanh = self.settings.activation == "tanh"
        return self.gpu.kernel("hidden.cu", name, **self._layout, RULE="SGD", TANH=tanh)

    def output(self, name: str) -> Launcher:
        """A kernel of output.cu."""
        return self._dense("output.cu", name, "normalise")

    def run_pass(
        self, stream: Stream, name: str, grid: tuple[int, ...], *arguments: object, k: int = 0
    ) -> None:
        """Launches a pass of passes.cuh, with room for a list of k for each row."""
        trains = name in _TRAINING_PASSES
        file, schedule = (f"{name}.cu", name) if trains else ("output.cu", "normalise")
        shared = self._schedule(schedule).shared + (_list_bytes(k) if k else 0)
        self._dense(file, name, schedule)(stream, grid, 128, *arguments, shared=shared)

    def has_room_for_lists(self, k: int) -> bool:
        return self._schedule("normalise").shared + _list_bytes(k) <= self.gpu.shared_bytes

    def _dense(self, file: str, name: str, schedule: str) -> Launcher:
        """Each file gets only the settings that it reads, so that others cause no new build."""
        s = self.settings
        stages, keeps_own, resident, _ = self._schedule(schedule)
        has_loss = name in ("hidden_gradient", "update_decoder")
        weighted = (s.one_target, s.zero_target) != (1, 0) or s.one_scale != s.zero_scale
        return self.gpu.kernel(
            file,
            name,
            **self._layout,
            STAGES=stages,
            KEEPS_OWN=keeps_own,
            RESIDENT=resident,
            RULE=self._rule if name.startswith("update") else "SGD",
            MULTINOMIAL=has_loss and s.loss == "multinomial",
            WEIGHTED=has_loss and s.loss == "marginal" and weighted,
        )

    def _schedule(self, name: str) -> _Schedule:
        light = self.chunk_width <= 128 and self._parts == 1
        needs_registers = name.startswith("update") and self._rule != "SGD"  # for its state
        most = 4 if light and not needs_registers and name != "hidden_gradient" else 2
        depths = (3, 2, 1) if name == "hidden_gradient" and self._rule == "SGD" else (2, 1)

        def fit(stages: int, keeps_own: bool) -> _Schedule:
            own = 0 if name == "update_encoder" else self.chunks if keeps_own else stages
            shared = stages * (self._tile_bytes + _STAGE_EXTRAS) + own * self._tile_bytes
            resident = (self.gpu.shared_bytes + _RESERVED) // (shared + _RESERVED)
            return _Schedule(stages, keeps_own, min(resident, most), shared)

        # A second block gains more than keeping the own tile, and that more than a second stage.
        choices = [fit(stages, keeps_own) for keeps_own in (True, False) for stages in depths]
        return max(choices, key=lambda schedule: min(schedule.resident, 2))


def _list_bytes(k: int) -> int:
    return TILE * (k + 1) * 8


def pack_state(
    s: Settings,
    place: tuple[int, int, int, int],
    optimizer: Optimizer | None = None,
    noise_key: int = 0,
    longest_row: int = 1,
) -> np.ndarray:
    """`place` is the step, the first row, the rows in all and the rows in a batch.

    Without an optimiser it is the state for prediction, which has no noise.
    """
    noise = 0 if optimizer is None else s.noise
    marginal = s.loss == "marginal"
    loss_scale = max(s.one_scale, s.zero_scale) if marginal else 1
    largest_delta = 1 if marginal else longest_row
    state = STATE.pack(
        *(*place, s.items, s.hidden),
        *(noise_key, int(noise * 2**32), 1 / (1 - noise), s.normalize),
        *(s.sparsity or (0.5, 0)),
        *(logit(target) / math.log(2) for target in (s.one_target, s.zero_target)),
        *(scale / (loss_scale or 1) for scale in (s.one_scale, s.zero_scale)),
        loss_scale,
        2.0 ** (15 - math.ceil(math.log2(largest_delta))),
        *([0] * 9 if optimizer is None else optimizer_fields(optimizer)),
    )
    return np.frombuffer(state, np.uint8)
