"""Checks results, then times the product beside its peers, and prints a table.

python -m benchmarks [SUITE ...] [--no-peers]
"""

import argparse
from importlib import import_module

from benchmarks import timing
from benchmarks.timing import duration
from workbench.runtime import Cpu, Gpu, select_device

SUITES = [
    "gpu_distances",
    "gpu_autoencoder",
    "gpu_local",
    "gpu_profiler",
    "gpu_endurance",
    "cpu_distances",
    "cpu_autoencoder",
    "cpu_profiles",
    "cpu_local",
    "cluster",
    "panels",
    "wide",
]
HEADER = "| work | ours | peer | speed-up | note |\n|---|---|---|---|---|"


def line(row: timing.Row) -> str:
    theirs = f"{row.peer}: {duration(row.theirs)}" if row.peer else ""
    ratio = f"{row.theirs / row.ours:.2f}x" if row.theirs else ""
    return f"| {row.work} | {duration(row.ours)} | {theirs} | {ratio} | {row.note} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"{', '.join(SUITES)}; by default, all that can run"
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="skip the GPU peers, which compile slowly"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    timing.run_gpu_peers = not arguments.no_peers
    device = select_device()
    runnable = [
        suite
        for suite in SUITES
        if isinstance(device, Gpu) or suite.startswith(("cpu", "panels", "wide"))
    ]
    for suite in arguments.suites or runnable:
        model = device.model if suite.startswith(("gpu", "panels", "wide")) else Cpu().model
        print(f"\n{suite} on {model}\n\n{HEADER}")
        for row in import_module(f"benchmarks.{suite}").run():
            print(line(row), flush=True)


if __name__ == "__main__":
    main()
