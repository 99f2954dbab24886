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
from workbench.runtime.streams import ceil_div

Tiling = Forward | Weights | Input


class Choice(NamedTuple):
    cycles: float
    tiling: Tiling
    stages: int
    splits: int
    resident: int  # blocks on a multiprocessor, which caps the registers


def shared_bytes(work: Work, stages: int, turns: float) -> int:
    return 4 * max(min(stages, math.ceil(turns)) * work.stage_floats, work.final_floats)


def estimate(
    gpu: Gpu, kind: Any, layer: Geometry, pitch: int, mixed: bool, most_splits: int
) -> Iterator[Choice]:
    for tiling in kind.choices(layer, pitch):
        work = tiling.work(layer, pitch)
        registers = work.sums + (56 if mixed else 88)
        most_resident = min(2048 // (registers * work.warps), 48 // work.warps)
        if work.warps > 16 or registers > 232 or not most_resident:
            continue
        for stages in (2, 3, 4):
            room = (gpu.shared_bytes + 1024) // (shared_bytes(work, stages, work.turns) + 1024)
            resident = min(most_resident, room, 16)
            if not resident or stages > max(work.turns, 2):
                break
            slots = gpu.multiprocessors * resident
            fills = (
                {waves * slots // work.blocks for waves in (1, 2, 3)}
                if work.blocks < slots
                else {1}
            )
            for splits in {max(1, min(n, most_splits, int(work.turns) // 2)) for n in {1, *fills}}:
                cycles = _cycles(gpu, work, stages, splits, resident, mixed)
                yield Choice(cycles, tiling, stages, splits, resident)


def _cycles(gpu: Gpu, work: Work, stages: int, splits: int, resident: int, mixed: bool) -> float:
    turns = math.ceil(work.turns / splits)
    queued = ceil_div(work.blocks * splits, gpu.multiprocessors)
    together = min(queued, resident)
    copying = (work.weight_floats + work.packed_floats) / 10
    tensor = work.products * (1.7 if mixed else 5.5)
    reading = work.reads + (work.weight_floats + work.packed_floats) / 32
    busy = (copying**2 + tensor**2 + reading**2) ** 0.5
    alone = 150 + (tensor + reading) * 4 / min(work.warps, 4)
    turn = ((together * busy) ** 3 + alone**3 + (900 / (stages - 1)) ** 3) ** (1 / 3)
    storing = work.sums * work.warps * 32 / 8 * (2 if splits > 1 else 1)
    return ceil_div(queued, resident) * (turns * turn + 1500) + queued * storing


@lru_cache(maxsize=256)
def choose(
    gpu: Gpu, kind: Any, layer: Geometry, pitch: int, mixed: bool, most_splits: int
) -> Choice:
    return min(estimate(gpu, kind, layer, pitch, mixed, most_splits))


@lru_cache(maxsize=256)
def choose_thin(gpu: Gpu, layer: Geometry, batch: int) -> Thin | None:
    """None unless the layer has few enough weights at each position."""
    weights = layer.filters * (layer.fan_in + 1)
    if layer.shared or weights > 512:
        return None
    thin = Thin(256, 8, 2, 1, 16, min(layer.height, 8), min(layer.width, 8), 1)
    return thin if max(thin.shared_bytes(layer)) <= 48 << 10 else None
