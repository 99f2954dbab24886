"""Fits the autoencoder's kernels to a model and a card, and launches the dense passes."""

from functools import cache
from typing import NamedTuple

from workbench.autoencoder.settings import Settings
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.gpu import Launcher
from workbench.runtime.streams import ceil_div

TILE = 64
_SHARED_EXTRAS = 2048  # a block's terms, reductions and the system's own share


class Operand(NamedTuple):
    """H or W2 as float16 tiles, with the term that each row or item adds to its logits."""

    tiles: DeviceArray
    terms: DeviceArray

    @property
    def tile_count(self) -> int:
        return len(self.terms) // TILE


class Schedule(NamedTuple):
    groups: int  # of four warps in a block, sharing the streamed tiles
    stages: int  # streamed tiles in shared memory
    resident: int  # blocks on a multiprocessor, which caps the registers


# The first that fits in shared memory is used. Keyed on whether the pass owns items, and on whether
# a thread's sums leave room for three groups on a multiprocessor.
SCHEDULES = {
    (False, True): [Schedule(2, 3, 1), Schedule(2, 2, 1)],
    (True, True): [Schedule(1, 2, 3)],
    (False, False): [Schedule(2, 2, 1)],
    (True, False): [Schedule(1, 2, 2), Schedule(2, 2, 1), Schedule(2, 1, 1)],
}
_SMALLEST = [Schedule(1, 2, 1), Schedule(1, 1, 1)]
EXTRA = {"PREFETCH": 1}


class Kernels:
    def __init__(self, gpu: Gpu, settings: Settings, rule: str) -> None:
        self.gpu, self.settings, self.rule = gpu, settings, rule.upper()
        self.parts = 2 if settings.precision == "float32" else 1
        # The widest chunk whose gradient fits the registers, and of which two tiles fit the block.
        widest = min(4, (gpu.shared_bytes - _SHARED_EXTRAS) // (4 * self.parts * TILE * TILE))
        blocks = ceil_div(settings.hidden, TILE)
        self.chunks = ceil_div(blocks, widest)
        self.width = TILE * ceil_div(blocks, self.chunks)
        self.padded_hidden = self.chunks * self.width
        self.tile_bytes = 2 * self.parts * TILE * self.width
        self._layout = {"CHUNKS": self.chunks, "WIDTH": self.width, "PARTS": self.parts}

    def encoder(self, name: str) -> Launcher:
        tanh = self.settings.activation == "tanh"
        return self.gpu.kernel("encoder.cu", name, **self._layout, RULE=self.rule, TANH=tanh)

    def support(self, name: str) -> Launcher:
        return self.gpu.kernel("decoder_support.cu", name, **self._layout, RULE="SGD")

    def operand(self, stream: Stream, lines: int) -> Operand:
        tiles = ceil_div(lines, TILE)
        nbytes = tiles * self.chunks * self.tile_bytes
        return Operand(stream.empty((nbytes,), "uint8"), stream.empty((tiles * TILE,)))

    def splits(self, row_tiles: int) -> int:
        """Among how many blocks the items are split, so that a batch of rows fills the card."""
        schedule = self._schedule(owns_items=False)
        blocks = ceil_div(row_tiles, schedule.groups) * self.chunks
        item_tiles = ceil_div(self.settings.items, TILE)
        most = max(1, self.gpu.multiprocessors * schedule.resident // blocks)
        return ceil_div(item_tiles, ceil_div(item_tiles, most))

    def decode(
        self,
        stream: Stream,
        name: str,
        where: tuple[DeviceArray, int],
        own: Operand,
        streamed: Operand,
        out: DeviceArray,
        marks: DeviceArray | None = None,
        results: tuple[DeviceArray | None, ...] = (None, None, None),
    ) -> None:
        """One pass of decoder.cu. `where` is the state and the batch's number."""
        s, owns_items = self.settings, name == "WEIGHT_UPDATE"
        schedule = self._schedule(owns_items)
        trains = marks is not None
        kernel = self.gpu.kernel(
            "decoder.cu",
            "decode",
            **self._layout,
            **{field.upper(): value for field, value in schedule._asdict().items()},
            **EXTRA,
            PASS=name,
            RULE=self.rule if owns_items else "SGD",
            MULTINOMIAL=trains and s.loss == "multinomial",
            MARGINS=trains and (s.one_target, s.zero_target) != (1, 0),
        )
        grid = (
            ceil_div(own.tile_count, schedule.groups),
            1 if owns_items else self.splits(own.tile_count),
            self.chunks if trains else 1,
        )
        operands = (*own, own.tile_count, *streamed, streamed.tile_count)
        shared = _shared_bytes(schedule, self.chunks, self.tile_bytes)
        kernel(
            stream,
            grid,
            128 * schedule.groups,
            *where,
            *operands,
            marks,
            out,
            *results,
            shared=shared,
        )

    def _schedule(self, owns_items: bool) -> Schedule:
        light = self.width <= 128 and self.parts == 1
        choices = (*SCHEDULES[owns_items, light], *_SMALLEST)
        return _first_that_fits(choices, self.chunks, self.tile_bytes, self.gpu.shared_bytes)


def _shared_bytes(schedule: Schedule, chunks: int, tile_bytes: int) -> int:
    own = schedule.groups * (1 if chunks == 1 else schedule.stages)
    return (own + schedule.stages) * tile_bytes + schedule.stages * 4 * TILE


@cache
def _first_that_fits(
    choices: tuple[Schedule, ...], chunks: int, tile_bytes: int, room: int
) -> Schedule:
    return next(
        schedule
        for schedule in choices
        if schedule.resident * (_shared_bytes(schedule, chunks, tile_bytes) + 1024) <= room
    )
