"""Decodes CUPTI's activity buffers into events, with no Python work per launch.

Kinds and offsets are those of cupti_activity.h, the same from CUDA 12.8 to 13.5.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from workbench.jit import cached_njit
from workbench.profiling import nvtx
from workbench.profiling.table import SHAPE

MEMCPY, MEMSET, DRIVER, RUNTIME, KERNEL, MARKER, PEER_MEMCPY = 1, 2, 4, 5, 10, 12, 22
GPU_KINDS = (KERNEL, MEMCPY, PEER_MEMCPY, MEMSET)  # KERNEL is CUPTI's CONCURRENT_KERNEL
API_KINDS = (RUNTIME, DRIVER)

_NUMBERS = dict.fromkeys(["start_ns", "end_ns", "bytes"], "i8") | dict.fromkeys(
    ["device", "stream", "thread", *SHAPE, "registers", "shared_bytes"], "i4"
)

# Each field's type and offset. `key` tells the names of one kind apart: a string's address, a
# callback id or a copy's direction. `call` ties GPU work to the API call that started it.
_ON_GPU = {"start_ns": ("i8", 16), "end_ns": ("i8", 24)}
_COPY = _ON_GPU | {"key": ("u1", 4), "bytes": ("i8", 8), "device": ("i4", 32), "stream": ("i4", 40)}
_CALL = {"key": ("u4", 4), "start_ns": ("i8", 8), "end_ns": ("i8", 16), "thread": ("i4", 28)}
LAYOUTS = {
    KERNEL: _ON_GPU
    | {"registers": ("u2", 6), "device": ("i4", 40), "stream": ("i4", 48)}
    | {field: ("i4", 52 + 4 * i) for i, field in enumerate([*SHAPE, "static", "dynamic"])}
    | {"call": ("u4", 92), "key": ("u8", 104)},
    MEMCPY: _COPY | {"call": ("u4", 44)},
    PEER_MEMCPY: _COPY | {"call": ("u4", 60)},
    MEMSET: _COPY | {"call": ("u4", 44)},
    RUNTIME: _CALL | {"call": ("u4", 32)},
    DRIVER: _CALL | {"call": ("u4", 32)},
    MARKER: {"flags": ("u4", 4), "time": ("i8", 8), "id": ("u4", 16)}
    | {"thread": ("i4", 28), "key": ("u8", 40)},
}

_SMALLEST_RECORD = 16
_DIRECTIONS = ["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"]
_CALLBACK_DOMAINS = {DRIVER: 1, RUNTIME: 2}

Records = dict[int, pd.DataFrame]  # by kind
Timing = tuple[str, int, int, int]  # of a CPU kernel: name, thread, start, end


@cached_njit()
def _offsets(next_record: Callable[..., int], buffer: np.ndarray) -> np.ndarray:
    offsets = np.empty(len(buffer) // _SMALLEST_RECORD, np.intp)
    cursor = np.zeros(1, np.intp)
    for count in range(len(offsets)):
        if next_record(buffer.ctypes.data, len(buffer), cursor.ctypes.data):
            return offsets[:count]
        offsets[count] = cursor[0] - np.intp(buffer.ctypes.data)
    return offsets


def decode(cupti: ctypes.CDLL, buffer: np.ndarray) -> Records:
    """The records in a buffer's bytes. Their sizes vary by release, so CUPTI does the stepping."""
    next_record = cupti["cuptiActivityGetNextRecord"]
    next_record.argtypes = [ctypes.c_size_t] * 3
    offsets = _offsets(next_record, buffer)

    def read(starts: np.ndarray, dtype: str, offset: int) -> np.ndarray:
        return buffer.view(dtype)[(starts + offset) // np.dtype(dtype).itemsize]

    kinds, records = read(offsets, "u4", 0), {}
    for kind, layout in LAYOUTS.items():
        starts = offsets[kinds == kind]
        fields = {field: read(starts, *place) for field, place in layout.items()}
        records[kind] = pd.DataFrame(fields, copy=False)
    return records


def to_tables(cupti: ctypes.CDLL, records: Records) -> tuple[list[pd.DataFrame], int]:
    """Names the records, in place. Returns each kind's table, and how many were unfinished."""
    unfinished = 0
    for kind in (*GPU_KINDS, *API_KINDS):
        finished = (records[kind].start_ns > 0) & (records[kind].end_ns >= records[kind].start_ns)
        if not finished.all():
            unfinished += int((~finished).sum())
            records[kind] = records[kind][finished].copy()
    ranges = nvtx.ranges_of_calls(records.pop(MARKER), [records[kind] for kind in API_KINDS])
    records[DRIVER] = records[DRIVER][~_made_by_runtime(records[DRIVER], records[RUNTIME])].copy()
    records[KERNEL]["shared_bytes"] = records[KERNEL].pop("static") + records[KERNEL].pop("dynamic")
    for kind, table in records.items():
        table["name"] = _labels(table.pop("key"), partial(_name, cupti, kind))
        table["section"] = _same("api" if kind in API_KINDS else "gpu", len(table))
        calls = table.pop("call")
        if kind in GPU_KINDS:
            table["range"] = _labels(ranges.reindex(calls, fill_value=0), nvtx.text_at)
    return list(records.values()), unfinished


def cpu_table(timings: list[Timing]) -> pd.DataFrame:
    """Thread ids are cut to 32 bits, as CUPTI cuts them."""
    table = pd.DataFrame(timings, columns=["name", "thread", "start_ns", "end_ns"])
    table = table.assign(name=_labels(table["name"], str), section=_same("cpu", len(table)))
    return table.astype({"thread": "i4", "start_ns": "i8", "end_ns": "i8"})


def to_events(tables: list[pd.DataFrame], origin: int) -> pd.DataFrame:
    """One table, with times from `origin`, threads numbered from 1, and 0 for what does not apply.

    Most rows are API calls, whose zeros are never written and so take no memory.
    """
    columns: dict[str, Any] = {
        column: union_categoricals([table.get(column, _same("", len(table))) for table in tables])
        for column in ("section", "name", "range")
    }
    edges = np.cumsum([0, *map(len, tables)])
    threads = np.unique(np.concatenate([t.thread.unique() for t in tables if "thread" in t]))
    for column, dtype in _NUMBERS.items():
        columns[column] = values = np.zeros(edges[-1], dtype)
        for table, start, end in zip(tables, edges, edges[1:]):
            if column in table:
                part = table.pop(column)
                values[start:end] = threads.searchsorted(part) + 1 if column == "thread" else part
    columns["start_ns"] -= origin
    columns["end_ns"] -= origin
    return pd.DataFrame(columns, copy=False)


def _labels(keys: pd.Series, name_of: Callable[[Any], str]) -> pd.Categorical:
    """Looks each distinct key up once."""
    codes, distinct = pd.factorize(keys)
    return pd.Categorical(pd.Index(map(name_of, distinct.tolist()), dtype=str))[codes]


def _same(label: str, count: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(count, np.int8), [label])


def _made_by_runtime(driver: pd.DataFrame, runtime: pd.DataFrame) -> np.ndarray:
    """Marks driver calls inside a runtime call of the same thread, which would count twice."""
    inside = np.zeros(len(driver), bool)
    for thread in np.intersect1d(driver.thread.unique(), runtime.thread.unique()):
        here, there = (driver.thread == thread).to_numpy(), (runtime.thread == thread).to_numpy()
        starts, ends = (runtime[time].to_numpy()[there] for time in ("start_ns", "end_ns"))
        starts.sort()
        ends.sort()
        # Begun before it and not ended before it: the runtime calls around each driver call.
        begun = starts.searchsorted(driver.start_ns[here], side="right")
        inside[here] = begun > ends.searchsorted(driver.end_ns[here])
    return inside


def _name(cupti: ctypes.CDLL, kind: int, key: int) -> str:
    if kind == KERNEL:
        return demangle(ctypes.string_at(key)) if key else "[unnamed kernel]"
    if kind == MEMSET:
        return "[CUDA memset]"
    if kind in GPU_KINDS:
        return f"[CUDA memcpy {dict(enumerate(_DIRECTIONS, start=1)).get(key, 'unknown')}]"
    name = ctypes.c_char_p()
    cupti.cuptiGetCallbackName(_CALLBACK_DOMAINS[kind], key, ctypes.byref(name))
    if not name.value:  # a driver newer than libcupti has calls that it cannot name
        return f"[API call {key}]"
    return re.sub(r"(_v\d+|_ptsz|_ptds)+$", "", name.value.decode())


@cache
def demangle(symbol: bytes) -> str:
    """A C++ symbol's readable form. Plain names stay: "f" would otherwise read as "float"."""
    if symbol.startswith(b"_Z"):
        library = ctypes.CDLL("libstdc++.so.6")
        library.__cxa_demangle.restype = ctypes.c_void_p
        if text := library.__cxa_demangle(symbol, None, None, None):
            symbol = ctypes.string_at(text)
            library.free(ctypes.c_void_p(text))
    return symbol.decode(errors="replace")
