"""What a capture costs, beside torch.profiler. Run it alone, in a process that never profiled."""

import re
import resource
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cupy
import numpy as np
import pandas as pd
import torch

import workbench as wb
from benchmarks.timing import Row, check, wall_time

PEER = "torch.profiler"


def launches(count: int) -> float:
    """The time of so many tiny PyTorch kernels."""
    x = torch.ones(16, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        x.neg_()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def mixed_cell() -> Callable[[], None]:
    """PyTorch with cuBLAS, CuPy, and the workbench's PyCUDA kernels, warmed up."""
    a, b = torch.ones(2048, 2048, device="cuda"), cupy.ones(1 << 25, "float32")
    series = np.ones((2048, 512), np.float32)

    def cell() -> None:
        for _ in range(5):
            (a @ a).relu_().sum().item()
            cupy.sqrt(b).sum().get()
            wb.cdist(series, series[:1000], "l1", device="cuda")
        torch.cuda.synchronize()

    cell()
    return cell


def side_by_side(cell: Callable[[], None]) -> pd.DataFrame:
    """Each GPU row's calls and time by both profilers. A row that one lacks has NaN."""
    with wb.profile("cuda") as ours:
        cell()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as peer:
        cell()
    on_gpu = [event for event in peer.events() if event.device_type.name == "CUDA"]
    names = [re.sub(r"^Mem(set|cpy \w+) .*", r"[CUDA mem\1]", event.name) for event in on_gpu]
    seconds = pd.Series([event.time_range.elapsed_us() / 1e6 for event in on_gpu], names)
    theirs = seconds.groupby(level=0).agg(their_calls="size", their_s="sum")
    return ours.kernels.set_index("name")[["calls", "total_s"]].join(theirs, how="outer")


def captured(count: int) -> tuple[float, float]:
    """The cell's time, and the time from its end to the printed table."""
    with wb.profile("cuda") as prof:
        cell = launches(count)
        ended = time.perf_counter()
    str(prof)
    table = time.perf_counter() - ended
    assert prof.kernels.calls.max() == count and not prof.dropped
    return cell, table


def with_peak_memory(call: Callable[[], tuple[float, float]]) -> tuple[float, float, int]:
    """Adds how far the process's resident memory rose, sampled every 10 ms."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(resident())

    samples, done = [resident()], threading.Event()
    threading.Thread(target=watch).start()
    try:
        return *call(), max(samples) - samples[0]
    finally:
        done.set()


def run(million: bool = True) -> Iterator[Row]:
    count = 100_000
    before = wall_time(partial(launches, count // 4))
    cells, tables = zip(*(captured(count) for _ in range(3)))
    after = wall_time(partial(launches, count // 4))
    yield Row("100,000 launches after a capture", 4 * after, "before any", 4 * before)

    if million:
        cell, table, memory = with_peak_memory(partial(captured, 10 * count))
        yield Row("a million launches", cell, note=f"{memory / 1e6:.0f} MB; table in {table:.2f} s")

    rows = side_by_side(mixed_cell())  # also the peer's first start, which is slow
    check(rows.calls, rows.their_calls, rtol=0)
    kernels = rows[~rows.index.str.startswith("[CUDA")]
    note = f"calls equal; kernels within {(kernels.total_s / kernels.their_s - 1).abs().max():.1%}"
    yield Row(
        "kernel time of a mixed cell", kernels.total_s.sum(), PEER, kernels.their_s.sum(), note
    )

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as peer:
        their_cell = launches(count)
        ended = time.perf_counter()
    peer.key_averages().table()
    their_table = time.perf_counter() - ended
    yield Row("100,000 launches, the cell", statistics.median(cells), PEER, their_cell)
    yield Row("100,000 launches, the first table", tables[0], PEER, their_table)
