"""Chooses a tiling for each of a local layer's kernels, by estimating how long each would take.

The estimate's constants were fitted on an H100.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.networks.cuda_tilings import Forward, Input, Thin, Weights, Work
from workbench.networks.geometry import Geometry
from workbench.runtime import Gpu
from workbench.runtime.sizes import ceil_div

Tiling = Forward | Weights | Input

_THIN_BYTES = 40 << 10  # of shared memory


class Choice(NamedTuple):
    cycles: float
    tiling: Tiling
    stages: int
    splits: int
    resident: int  # blocks on a multiprocessor, which caps the registers


def estimate(
    gpu: Gpu, kind: Any, layer: Geometry, pitch: int, mixed: bool, most_splits: int
) -> Iterator[Choice]:
    """Every way to launch one of the three products."""
    weights = math.prod(layer.weight_shape)
    for tiling in kind.choices(layer, pitch, mixed):
        work = tiling.work(layer, pitch)
        for stages in range(2, min(work.turns + 1, 5) + 1):
            resident = _resident(gpu, work, stages, mixed)
            if not resident:
                break
            slots = gpu.multiprocessors * resident
            filling = [waves * slots // work.blocks for waves in (1, 2)] * (work.blocks < slots)
            for splits in {max(1, min(n, most_splits, work.turns // 2)) for n in (1, *filling)}:
                choice = Choice(0, tiling, stages, splits, resident)
                yield choice._replace(cycles=_cycles(gpu, work, choice, weights, mixed))


def _resident(gpu: Gpu, work: Work, stages: int, mixed: bool) -> int:
    """Blocks that fit on a multiprocessor with no registers spilt."""
    addresses = (work.packed_floats + work.weight_floats / 2) / work.warps / 64
    registers = work.sums + 44 + addresses + (0 if mixed else 44)
    if work.warps > 16 or registers > 255:
        return 0
    warps = min(4 * (512 // (8 * math.ceil(registers / 8))), 32)
    room = (gpu.shared_bytes + 1024) // (work.shared_bytes(min(stages, work.turns)) + 1024)
    return min(warps // work.warps, room, 16)


def _cycles(gpu: Gpu, work: Work, choice: Choice, weights: int, mixed: bool) -> float:
    """A soft maximum of the time that each resource of a multiprocessor is in use."""
    queued = ceil_div(work.blocks * choice.splits, gpu.multiprocessors)
    together = min(queued, choice.resident)
    # Short blocks save time only where others are waiting to take their place.
    saved = (1 - work.fullness) * (1 - together / queued)
    turns = ceil_div(work.turns, choice.splits) * (1 - saved)

    tensor = turns * work.products * (2.2 if mixed else 8.5)
    issue = turns * (1.7 * work.reads + 24 * work.warps)
    copying = turns * (work.weight_floats + work.packed_floats) / 7.5
    storing = max(6.4 * work.sums * work.warps, 1.6 * work.final_floats)
    memory = 0.22 * weights / gpu.multiprocessors * (1 + 21 / (work.run + 6))
    waiting = 1360 * math.ceil(turns / (choice.stages - 1))
    alone = math.hypot(300 * turns + 4 * (tensor + issue) / work.warps, waiting)
    alone += 2.4 * storing / work.warps

    times = [queued * each for each in (tensor, issue + storing, copying, alone / together)]
    last_wave = (ceil_div(queued, together) * together / queued) ** 0.15
    few_copies_in_flight = 1.1 if (choice.stages - 1) * together < min(turns, 3) else 1
    return sum(time**4 for time in [*times, memory]) ** 0.25 * last_wave * few_copies_in_flight


@lru_cache(maxsize=256)
def choose(
    gpu: Gpu, kind: Any, layer: Geometry, pitch: int, mixed: bool, most_splits: int
) -> Choice:
    return min(estimate(gpu, kind, layer, pitch, mixed, most_splits))


@lru_cache(maxsize=256)
def choose_thin(gpu: Gpu, layer: Geometry, batch: int) -> Thin | None:
    """None unless the layer has few weights at each position.

    Starts from small blocks, and doubles each size while they fit and still fill the card.
    """
    weights, quads = layer.filters * (layer.fan_in + 1), ceil_div(batch, 4)
    thin = Thin(256, 8, 1, 1, 1, min(layer.height, 4), min(layer.width, 32), 1)
    lopsided = batch > max(256, 8 * layer.positions)  # only positions share out the work of dW
    if layer.shared or lopsided or weights > 512 or max(thin.shared_bytes(layer)) > _THIN_BYTES:
        return None
    limits = [
        ("strip", 0, 32),
        ("quads", 0, min(quads, 8)),
        ("weight_quads", None, min(quads, 16)),
        ("weight_strip", 1, min(2048 // weights, 32)),
        ("tile_w", 2, min(layer.width, 1024)),
        ("tile_h", 2, layer.height),
        ("input_quads", 2, min(quads, 4)),
    ]
    for size, part, limit in limits:
        while getattr(thin, size) < limit:
            larger = thin._replace(**{size: min(2 * getattr(thin, size), limit)})
            sparse = part is not None and larger.blocks(layer, batch)[part] < gpu.multiprocessors
            if sparse or max(larger.shared_bytes(layer)) > _THIN_BYTES:
                break
            thin = larger
    return thin
