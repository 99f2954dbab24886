"""Fits the distance kernels to a job and a card. The constants were tuned on an H100."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.distances.metrics import LONGEST_FLOAT32_PATH
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.gpu import Launcher
from workbench.runtime.sizes import ceil_div
from workbench.runtime.streams import c_type

RUN, SEGMENT = 128, 4096  # the levels of a sum; see pairwise.cu
SCRATCH_BYTES = 1 << 29
_WIDTHS = (4, 8, 12, *range(16, 33, 2))  # of a lane's share of a DTW table


class Tiling(NamedTuple):
    """A block of threads_y x threads_x threads, each holding rows x columns sums."""

    threads_y: int
    threads_x: int
    rows: int
    columns: int
    slab_bytes: int  # of each series, staged at a time
    stages: int
    resident: int  # blocks on a multiprocessor, which caps the registers
    packs_at_once: int  # 16-byte packs of each series in one turn of the inner loop
    ahead: int  # columns whose samples are read a turn ahead
    packed: bool = False  # slabs are laid out in advance for Hopper's copy engine

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads_y * self.rows, self.threads_x * self.columns

    def shared_bytes(self, list_bytes: int) -> int:
        stage = sum(self.shape) * (self.slab_bytes + 16)
        return self.stages * stage + self.shape[0] * list_bytes


LARGE = Tiling(8, 16, 8, 8, 128, 2, 3, 1, 3)
PACKED = Tiling(8, 16, 8, 8, 128, 2, 4, 1, 1, packed=True)
PACKED_LONG = Tiling(8, 16, 8, 8, 128, 2, 3, 2, 2, packed=True)  # with registers for several runs
LARGE_SHORT = Tiling(8, 8, 8, 8, 64, 2, 6, 2, 2)  # for short series, and for less shared memory
MEDIUM = Tiling(8, 16, 8, 4, 128, 2, 4, 2, 2)
MEDIUM_SHORT = Tiling(8, 16, 8, 4, 64, 2, 3, 1, 2)  # the same, and for float64
ROWS_32 = Tiling(4, 32, 8, 4, 128, 2, 4, 2, 2)
ROWS_16 = Tiling(4, 32, 4, 4, 128, 2, 4, 2, 2)
ROWS_8 = Tiling(1, 128, 8, 1, 128, 3, 3, 1, 0)
ROW = Tiling(1, 128, 1, 1, 128, 3, 3, 1, 0)


def choose_tiling(gpu: Gpu, n: int, m: int, length: int, itemsize: int, list_bytes: int) -> Tiling:
    """The largest tile that the job fills, that keeps the card busy, and that fits."""
    sums = n * m * ceil_div(length, SEGMENT) / (128 * gpu.multiprocessors)  # for each thread
    rows = min(n, 1 if sums < 2 else 8 if sums < 16 else n)
    if rows <= 32 and not list_bytes:
        return ROW if rows == 1 else ROWS_8 if rows <= 8 else ROWS_16 if rows <= 16 else ROWS_32
    if itemsize == 8:
        return MEDIUM_SHORT

    def suits(tiling: Tiling) -> bool:
        (height, width), segments = tiling.shape, ceil_div(length, SEGMENT)
        tiles = ceil_div(n, height) * ceil_div(m, width) * segments
        slots = gpu.multiprocessors * tiling.resident
        return n * m * segments > 0.75 * max(tiles, slots) * height * width

    roomy = LARGE.resident * LARGE.shared_bytes(list_bytes) < gpu.shared_bytes
    if length > 16 and roomy and suits(LARGE):
        # Packing saves 3% of the arithmetic's time, and costs a launch and a copy of the input.
        repaid = n * m >= 1000 * (n + m) and n * m * length > 2e9
        fits = 4.5 * (n + m + 192) * (length + 31) < SCRATCH_BYTES
        if repaid and fits and not list_bytes and gpu.target == "sm_90a":
            return PACKED_LONG if length > RUN else PACKED
        return LARGE
    if suits(LARGE_SHORT):
        return LARGE_SHORT
    return MEDIUM if length > 16 and roomy else MEDIUM_SHORT


class Plan(NamedTuple):
    kernel: Launcher
    grid: tuple[int, int]
    threads: int
    shared: int
    groups: int  # blocks that share a tile of X
    sizes: tuple[int, ...]  # the kernel's arguments from n to hop
    pack: Callable[..., DeviceArray] | None  # of (stream, x, y), if the kernel reads packed slabs


@lru_cache(maxsize=256)
def plan_pairwise(
    gpu: Gpu, kind: str, dtype: np.dtype, n: int, m: int, length: int, aligned: bool, k: int
) -> Plan:
    """How to launch `pairwise`: for a matrix, or with k > 0 for lists of neighbours."""
    list_bytes = (2 * k + 2) * dtype.itemsize if k else 0
    tiling = choose_tiling(gpu, n, m, length, dtype.itemsize, list_bytes)
    down, across = ceil_div(n, tiling.shape[0]), ceil_div(m, tiling.shape[1])
    slots = gpu.multiprocessors * tiling.resident
    if k:
        span, hop = _search_walk(down, across, slots, start_cost=1 + 40 * k / length)
    else:  # tiles of short series are quickly done, so a block takes several
        span, hop = max(1, min(down * across // (32 * slots), 256 // length, across)), 1
    defines: dict[str, int | str] = {
        "REAL": c_type(dtype),
        "METRIC": kind.upper(),
        "ALIGNED": aligned and length * dtype.itemsize % 16 == 0,
        "LONG": length > RUN and dtype.itemsize == 4 and kind != "chebyshev",
        "OUTPUT": "NEIGHBOURS" if k else "SUMS" if length > SEGMENT else "DISTANCES",
        **{name.upper(): value for name, value in tiling._asdict().items()},
    }
    groups, threads = ceil_div(across, span), tiling.threads_y * tiling.threads_x

    def pack(stream: Stream, x: DeviceArray, y: DeviceArray) -> DeviceArray:
        slabs = ceil_div(length * dtype.itemsize, tiling.slab_bytes)
        line, (height, width) = tiling.slab_bytes + 16, tiling.shape
        scratch = stream.empty((slabs, down * height + across * width, line), np.uint8)
        kernel, grid = gpu.kernel("pairwise.cu", "pack_slabs", **defines), (down + across, slabs)
        kernel(stream, grid, threads, x, y, n, m, length, scratch, shared=width * line)
        return scratch

    return Plan(
        gpu.kernel("pairwise.cu", "pairwise", **defines),
        (down * groups, ceil_div(length, SEGMENT)),
        threads,
        tiling.shared_bytes(list_bytes),
        groups,
        (n, m, length, groups, span, hop % across),
        pack if tiling.packed else None,
    )


def keeps_lists(n: int, m: int, length: int, k: int) -> bool:
    """Whether `pairwise` should rank as it goes, in place of storing strips of the matrix.

    That saves the strips' traffic, but is slow until the lists hold good neighbours.
    """
    return n * m > 2**27 and m > 32 * k * min(length, 100)


def _search_walk(down: int, across: int, slots: int, start_cost: float) -> tuple[int, int]:
    """How many tiles of Y a block searches, and the step from one to the next.

    More blocks fill the card better, but each starts with empty lists, which costs about as much as
    `start_cost` tiles. A step of the golden ratio keeps sorted input from displacing every list at
    every tile.
    """

    def duration(groups: int) -> float:
        return ceil_div(down * groups, slots) * (ceil_div(across, groups) + start_cost)

    groups = min(range(1, min(across, 2 * slots) + 1), key=duration)
    hops = range(int(0.618 * across), 2 * across + 1)
    return ceil_div(across, groups), next(hop for hop in hops if math.gcd(hop, across) == 1)


def dtw_cells(dtype: np.dtype, channels: int) -> list[tuple[str, int, int, int]]:
    """Each type of cell and its bytes, for pairs whose lengths add up to above a and at most b."""
    floating = LONGEST_FLOAT32_PATH - channels if dtype == np.float32 else 0
    # Fixed-point costs are float32 sums over the channels, and each step needs 2^15 of 2^30 units.
    fixed = 2**14 if dtype == np.float32 and channels <= 64 else floating
    return [
        ("float", 4, 0, floating),
        ("unsigned", 4, floating, fixed),
        ("double", 8, fixed, 2**30),
    ]


@lru_cache(maxsize=256)
def plan_wavefront(
    gpu: Gpu, pairs: int, length: int, radius: int, column_bytes: int
) -> tuple[int, int]:
    """For DTW, the lanes for each pair and the columns for each lane that make the least work."""
    card = gpu.multiprocessors * 256  # threads that it takes to keep the card busy

    def cost(choice: tuple[int, int]) -> float:
        lanes, width = choice
        strips = ceil_div(length, lanes * width)
        steps = min(length, 2 * radius + lanes * width) + lanes - 1
        # Of a step, in cells: edges go through memory, and a whole block needs a barrier.
        overhead = 6 + (strips > 1) * 12 / lanes + (lanes > 32) * 6
        crowding = max(pairs * lanes / card, lanes / 256, 1)
        # Each width is a build of its own, so a rare one must gain more than the estimate's error.
        rarity = 1.1 if width > 8 and width % 8 else 1
        return rarity * crowding * strips * steps * (width + overhead)

    widths = [width for width in _WIDTHS if width * column_bytes <= 256] or [4]
    choices = [(lanes, width) for lanes in (1, 2, 4, 8, 16, 32, 128) for width in widths]
    choices += [(512, width) for width in widths if width * column_bytes <= 128]  # fewer registers
    return min(choices, key=cost)
