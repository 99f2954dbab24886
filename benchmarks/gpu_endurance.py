"""1,000 rounds of cdist, fit and profile must leave GPU and host memory flat.

python -m benchmarks.gpu_endurance [--device cpu] [--rounds N] [--profile-all]

The GPU's figure is the whole card's, so nothing else may be using it.
"""

import argparse
import gc
import math
import mmap
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from scipy import sparse

import workbench as wb
from benchmarks.timing import Row, check
from workbench.runtime import Gpu, select_device

PROFILING_SECONDS = 6  # starting a capture can take longer than many rounds
MOST_GROWTH_MIB = 8

_rng = np.random.default_rng(0)
SERIES = _rng.standard_normal((64, 50), np.float32)
ROWS = sparse.csr_array(_rng.random((96, 70)) < 0.2)
IMAGES, LABELS = _rng.standard_normal((40, 2, 6, 6), np.float32), np.arange(40) % 3
LAYERS = wb.Local(4, 3, activation="leaky"), wb.Dense(3)


def one_round(device: str) -> list[float]:
    """New models each time, with enough batches to record graphs."""
    autoencoder = wb.Autoencoder(33, batch_size=16, device=device).fit(ROWS, epochs=1)
    network = wb.Network((2, 6, 6), LAYERS, batch_size=16, device=device).fit(IMAGES, LABELS, 1)
    losses = [model.history["loss"].item() for model in (autoencoder, network)]
    return [wb.cdist(SERIES, device=device).sum(), *losses]


def memory_mib(device: str) -> dict[str, float]:
    gc.collect()
    used = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    if isinstance(gpu := select_device(device), Gpu):
        gpu.synchronize()
        with gpu:
            free, total = gpu.driver.mem_get_info()
        used["GPU"] = total - free
    return {name: size / 2**20 for name, size in used.items()}


def run(
    device: str = "cuda", rounds: int = 1000, profiling_seconds: float = PROFILING_SECONDS
) -> Iterator[Row]:
    """Profiled rounds are spread evenly. The first tenth of the rounds fills pools and caches."""
    expected = one_round(device)
    with wb.profile(device):
        one_round(device)
    started, profiled, spent = time.perf_counter(), 0, 0.0
    for number in range(rounds):
        if number == rounds // 10:
            early = memory_mib(device)
        begun, is_profiled = time.perf_counter(), spent < profiling_seconds * (number + 1) / rounds
        with wb.profile(device) if is_profiled else nullcontext() as profile:
            check(one_round(device), expected)
        if is_profiled:
            assert len(profile.to_frame()), "the profile is empty"
            profiled, spent = profiled + 1, spent + time.perf_counter() - begun
    seconds = time.perf_counter() - started
    work = f"{rounds:,} rounds of cdist and two fits, {profiled:,} profiled"
    for name, late in memory_mib(device).items():
        verdict = "flat" if late - early[name] < MOST_GROWTH_MIB else "GROWS"
        note = f"{name} memory: {early[name]:.1f} MiB early, {late:.1f} MiB at the end: {verdict}"
        yield Row(work, seconds, note=note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--profile-all", action="store_true", help="however long that takes")
    options = parser.parse_args()
    limit = math.inf if options.profile_all else PROFILING_SECONDS
    for row in run(options.device, options.rounds, limit):
        print(f"{row.work}, in {row.ours:.1f} s; {row.note}")
