"""What every benchmark shares: clocks, the result check and the table's rows."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

run_gpu_peers = True


class Row(NamedTuple):
    """One line of the table. Times are in seconds; a peer that is not installed has None."""

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    note: str = ""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "not run"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def wall_time(call: Callable[[], Any], repeats: int = 5, warm_ups: int = 1) -> float:
    """The median time of a call that returns when its work is done."""
    for _ in range(warm_ups):
        call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def gpu_time(call: Callable[[], Any], seconds: float = 0.02, repeats: int = 5) -> float:
    """The median time per call over bursts of calls, each burst ending when the GPU is idle.

    The clock is the host's, so a call that Python cannot issue fast enough is charged for that.
    """
    import torch

    def burst(calls: int) -> None:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()

    calls = max(1, int(seconds / wall_time(lambda: burst(1), repeats=1)))
    return wall_time(lambda: burst(calls), repeats, warm_ups=0) / calls


def graphed(call: Callable[[], Any]) -> Callable[[], Any]:
    """The call, warmed up and then recorded as a CUDA graph."""
    import torch

    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        call()
    with torch.cuda.graph(graph):
        call()
    return lambda: (graph.replay(), call)  # holding `call` keeps its tensors alive


def check(actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 0) -> None:
    """A fast wrong answer is not timed. NaN fails."""
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)
