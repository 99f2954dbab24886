"""Reading logs, large and odd, and summarising events. Each is timed at two sizes: a pattern that
backtracks, or anything else that is not linear, shows as a ratio well over 10."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from benchmarks.timing import Row, check
from workbench.profiling import Profile

SAMPLES = Path(__file__).parent.parent / "tests/profiling/samples"
TABLES = ["nvprof-new.txt", "nvprof-gpu-trace.txt", "nsys-csv.csv", "torch-profiler.txt"]
ROW = "100.00% 1ms 1 1ms 1ms 1ms "
FILLERS = [*" 1a,(<>=-|", "1 ", "1,", "1% ", "1ms ", "a::", "Name ", "Time(%) ", "\x1b[", "<\n"]


def run() -> Iterator[Row]:
    yield _scaling("Read a trace log of 100 MB", _trace, 10**8)
    with warnings.catch_warnings(action="ignore"):
        odd = [
            _scaling(f"The slowest odd line of 200 kB: {filler!r}", partial(_odd, filler), 200_000)
            for filler in FILLERS
        ]
    yield max(odd, key=lambda row: row.ours)
    yield _scaling("Summarise a million events", partial(_events, Profile.to_frame), 10**6)
    yield _scaling("The same, with findings", partial(_events, Profile.findings), 10**6)


def _scaling(work: str, seconds_at: Callable[[int], float], size: int) -> Row:
    small, large = seconds_at(size // 10), seconds_at(size)
    return Row(work, large, note=f"{large / small:.1f} times the time for a tenth")


def _cpu_time(call: Callable[[], object]) -> tuple[float, object]:
    started = time.process_time()
    result = call()
    return time.process_time() - started, result


def _trace(size: int) -> float:
    lines = (SAMPLES / "nvprof-gpu-trace.txt").read_text().splitlines(keepends=True)
    head, body = "".join(lines[:4]), "".join(lines[4:18])
    repeats = size // len(body)
    seconds, prof = _cpu_time(partial(wb.parse_profile, head + body * repeats))
    check(prof.kernels.calls.sum(), 14 * repeats, rtol=0)
    return seconds


def _odd(filler: str, size: int) -> float:
    """The worst over each kind of table, with the filler as a line, in a name and after `==`."""
    odd = filler * (size // len(filler))
    tables = ["\n".join((SAMPLES / name).read_text().split("\n")[:8]) for name in TABLES]
    logs = [f"{table}\n{start}{odd}x" for table in tables for start in ("", ROW, "==1== ")]
    return max(_cpu_time(lambda log=log: wb.parse_profile(log).findings())[0] for log in logs)


def _events(then: Callable[[Profile], object], count: int) -> float:
    codes, start = np.random.default_rng(0).integers(0, 100, count), 5000 * np.arange(count)
    events = pd.DataFrame({"start_ns": start, "end_ns": start + 30 * codes})
    events["section"] = pd.Categorical.from_codes(codes % 2, ["gpu", "api"])
    events["name"] = pd.Categorical.from_codes(codes, [f"name{code}" for code in range(100)])
    check(Profile().fill(events).to_frame().calls.sum(), count, rtol=0)
    return _cpu_time(lambda: then(Profile().fill(events)))[0]
