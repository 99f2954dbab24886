"""Every public call through each way in, on the default device, beside its best peer.

A row is the usual size; its note gives a tiny one and ten times the work. Each time is the least of
a few calls. The last rows start new processes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from benchmarks.timing import Row, check, duration, wall_time
from benchmarks.wide_cases import ON_GPU, Case, Trial, computing, surroundings
from workbench.runtime.cpu import thread_count

SECONDS = 0.02  # for which a call is repeated
STEEP = 15  # times the time, for ten times the work
FAR_BEHIND = 4  # times the best peer's time; such a peer is not tried on the largest size

FIRST_RESULTS = {
    "cdist": "wb.cdist(wb.datasets.ucr('GunPoint')[0])",
    "DTW knn": "wb.knn(*wb.datasets.ucr('GunPoint'), metric='dtw', radius='10%')",
    "autoencoder": "d = wb.datasets.movielens(); wb.Autoencoder().fit(d, epochs=1).recommend(d)",
    "network": "X, y = wb.datasets.mnist(); layers = [wb.Local(8, 5, stride=2), wb.Dense(10)];"
    "wb.Network((1, 28, 28), layers).fit(X, y, epochs=1).predict(X)",
}


def run() -> Iterator[Row]:
    torch.set_num_threads(thread_count())
    with tempfile.TemporaryDirectory() as name:
        folder, cases = Path(name), computing()
        trials = [[case.make(size) for size in case.sizes] for case in cases]
        with ThreadPoolExecutor(thread_count()) as pool:  # kernels compile side by side
            list(pool.map(lambda sizes: [trial.ours() for trial in sizes], trials))
        yield from map(row, cases, trials)
        for case in surroundings(folder):
            with redirect_stdout(None), redirect_stderr(None):  # readers say what they found
                found = row(case, [case.make(size) for size in case.sizes])
            yield found
        yield from new_processes(folder)


def row(case: Case, trials: list[Trial]) -> Row:
    tiny, usual = (measure(trial, list(trial.peers)) for trial in trials[:2])
    best = min(usual[1].values(), default=0)
    close = [name for name, seconds in usual[1].items() if seconds < FAR_BEHIND * best]
    large = measure(trials[2], close)
    notes = [
        f"{size} {duration(ours)}" + (f" ({min(peers.values()) / ours:.2f}x)" if peers else "")
        for size, (ours, peers) in {"tiny": tiny, "tenfold": large}.items()
    ]
    if large[0] > STEEP * usual[0]:
        notes.append(f"**grows {large[0] / usual[0]:.0f}-fold**")
    peer = min(usual[1], key=usual[1].__getitem__, default="")
    return Row(case.work, usual[0], peer, best or None, "; ".join(notes))


def measure(trial: Trial, peers: list[str]) -> tuple[float, dict[str, float]]:
    ours, result = least_time(trial.ours)
    times = {}
    for name in peers:
        times[name], expected = least_time(trial.peers[name])
        if trial.tolerance:
            check(on_host(result), on_host(expected), trial.tolerance, trial.tolerance)
    return ours, times


def least_time(call: Callable[[], Any]) -> tuple[float, Any]:
    """The first call may be setting up, so it does not count towards SECONDS."""
    times: list[float] = []
    while sum(times[1:]) < SECONDS:
        start = time.perf_counter()
        result = call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result


def on_host(array: Any) -> Any:
    return array.detach().cpu() if isinstance(array, torch.Tensor) else array


def new_processes(folder: Path) -> Iterator[Row]:
    def python(*arguments: str, cache: str = "shared") -> float:
        caches = dict.fromkeys(["WORKBENCH_CACHE", "NUMBA_CACHE_DIR"], str(folder / cache))
        options: dict = {"env": os.environ | caches, "check": True, "stdout": subprocess.DEVNULL}
        return wall_time(lambda: subprocess.run([sys.executable, *arguments], **options), 1, 0)

    def first_result(name: str) -> Row:
        script = f"import workbench as wb; {FIRST_RESULTS[name]}"
        cold, warm = (python("-c", script, cache=name) for _ in range(2))
        note = f"target 2 s; with cold caches {duration(cold)}, target 10 s"
        return Row(f"first result from a new process: {name}", warm, note=note)

    def command(name: str, *arguments: object) -> Row:
        return Row(f"`workbench {name}`", python("-m", "workbench", name, *map(str, arguments)))

    (script := folder / "script.py").write_text("print('nothing to profile')")
    jobs = [partial(first_result, name) for name in FIRST_RESULTS]
    jobs += [partial(command, "devices"), partial(command, "profile", script)]
    jobs += [partial(command, "explain", wb.datasets.profile("dsstne-movielens"))]
    with ThreadPoolExecutor(max(1, thread_count() // 2)) as pool:
        yield from pool.map(lambda job: job(), jobs)
