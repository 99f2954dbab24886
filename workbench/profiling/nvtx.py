"""NVTX ranges: whether CUPTI hears of them, and the one around each API call."""

import ctypes
import os
import sys
from contextlib import suppress

import numpy as np
import pandas as pd

LISTENER = "NVTX_INJECTION64_PATH"  # each library reads it once, at its first NVTX call
_INSTANT, _START, _END = 1, 2, 4
_LIBRARIES: dict = {  # as users know it: its module, the function that leaves a mark, its options
    "torch.cuda.nvtx": ("torch.cuda.nvtx", "mark", {}),
    "cupy.cuda.nvtx": ("cupy_backends.cuda.libs.nvtx", "Mark", {}),
    "nvtx": ("nvtx", "mark", {"domain": "workbench"}),  # CUPTI ignores its default domain
}


def probe() -> list[str]:
    """Has each loaded library leave a mark, which is the only way to learn if CUPTI hears it."""
    probed = []
    for library, (module, mark, options) in _LIBRARIES.items() if LISTENER in os.environ else ():
        with suppress(KeyError, AttributeError, RuntimeError):  # absent, or built without NVTX
            getattr(sys.modules[module], mark)(library, **options)
            probed.append(library)
    return probed


def unheard(probed: list[str], markers: pd.DataFrame) -> list[str]:
    """A note for each library whose mark never came."""
    heard = set(map(text_at, markers.key[markers["flags"] & _INSTANT > 0].unique().tolist()))
    return [
        f"Ranges from {library} are not seen, as it was used before the profiler was loaded. "
        "Restart Python, and run `%load_ext workbench` or an empty wb.profile() before any range."
        for library in probed
        if library not in heard
    ]


def text_at(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else ""


def ranges_of_calls(markers: pd.DataFrame, tables: list[pd.DataFrame]) -> pd.Series:
    """By call id, the address of the name of the innermost range open when the call began.

    A thread with no ranges of its own follows the first that has: PyTorch's backward pass and
    JAX launch from such threads.
    """
    changes: dict[int, list[tuple[int, int]]] = {}  # by thread: (time, the name from then on)
    opened: dict[int, dict[int, int]] = {}  # by thread: each open range's name, by its id
    owners: dict[int, int] = {}  # a range may end on another thread than it began on
    ordered = markers.sort_values("time", kind="stable")[["flags", "time", "id", "thread", "key"]]
    for flags, time, number, thread, name in ordered.itertuples(index=False):
        if flags & _START:
            owners[number] = thread
            opened.setdefault(thread, {})[number] = name
        elif flags & _END and number in owners:
            thread = owners.pop(number)
            del opened[thread][number]
        else:
            continue
        innermost = next(reversed(opened[thread].values()), 0)
        changes.setdefault(thread, [(0, 0)]).append((time, innermost))
    steps = {thread: np.array(pairs).T for thread, pairs in changes.items()}
    found = []
    for table in tables if steps else ():
        for thread, calls in table[["call", "start_ns"]].groupby(table.thread):
            times, names = steps.get(thread, next(iter(steps.values())))
            current = names[times.searchsorted(calls.start_ns, side="right") - 1]
            found.append(pd.Series(current, calls.call)[current != 0])
    ranges = pd.concat(found) if found else pd.Series(dtype=np.int64)
    return ranges[~ranges.index.duplicated()]
