"""Decodes CUPTI's activity buffers, with no Python work per record.

Kinds and offsets are those of cupti_activity.h, the same from CUDA 12.8 to 13.5.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import pandas as pd

MEMCPY, MEMSET, DRIVER, RUNTIME, KERNEL, PEER_MEMCPY = 1, 2, 4, 5, 10, 22
GPU_KINDS = (KERNEL, MEMCPY, PEER_MEMCPY, MEMSET)  # KERNEL is CUPTI's CONCURRENT_KERNEL
API_KINDS = (RUNTIME, DRIVER)

# `key` tells the names of one kind apart: a string's address, a callback id or a copy's direction.
RECORD = np.dtype([(field, np.int64) for field in ("kind", "key", "thread", "start", "end")])

_SMALLEST_RECORD = 40
_DIRECTIONS = dict(
    enumerate(
        ["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"], start=1
    )
)
_CALLBACK_DOMAINS = {DRIVER: 1, RUNTIME: 2}


@numba.njit(cache=True)
def _walk(next_record: Callable[..., int], buffer: np.ndarray, records: np.ndarray) -> int:
    u32, i64 = buffer.view(np.uint32), buffer.view(np.int64)
    cursor = np.zeros(1, np.intp)
    count = 0
    while count < len(records):
        if next_record(buffer.ctypes.data, len(buffer), cursor.ctypes.data):
            break
        at = cursor[0] - np.intp(buffer.ctypes.data)
        record = records[count]
        record.kind = kind = u32[at // 4]
        if kind in API_KINDS:
            record.key, record.thread = u32[(at + 4) // 4], u32[(at + 28) // 4]
            record.start, record.end = i64[(at + 8) // 8], i64[(at + 16) // 8]
            count += 1
        elif kind in GPU_KINDS:
            if kind != MEMSET:
                record.key = i64[(at + 104) // 8] if kind == KERNEL else buffer[at + 4]
            record.start, record.end = i64[(at + 16) // 8], i64[(at + 24) // 8]
            count += 1
    return count


def decode(cupti: ctypes.CDLL, buffer: np.ndarray) -> np.ndarray:
    """The records in a buffer's bytes. Their sizes vary by release, so CUPTI does the stepping."""
    next_record = cupti["cuptiActivityGetNextRecord"]
    next_record.argtypes = [ctypes.c_size_t] * 3
    records = np.zeros(len(buffer) // _SMALLEST_RECORD, RECORD)
    return records[: _walk(next_record, buffer, records)].copy()


def to_events(cupti: ctypes.CDLL, records: np.ndarray) -> pd.DataFrame:
    """A row per record (section, name, ns), each distinct name being looked up once."""
    records = records[~_made_by_runtime(records)]
    codes, pairs = pd.factorize(records["key"] << 8 | records["kind"])
    names = pd.Categorical([_name(cupti, pair & 255, pair >> 8) for pair in pairs.tolist()])
    is_api = np.isin(records["kind"], API_KINDS).astype(np.int8)
    return pd.DataFrame(
        {
            "section": pd.Categorical.from_codes(is_api, ["gpu", "api"]),
            "name": names[codes],
            "ns": records["end"] - records["start"],
        }
    )


def _made_by_runtime(records: np.ndarray) -> np.ndarray:
    """Marks driver calls inside a runtime call of the same thread, which would count twice."""
    inside = np.zeros(len(records), bool)
    is_runtime, is_driver = records["kind"] == RUNTIME, records["kind"] == DRIVER
    start, end = records["start"], records["end"]
    for thread in pd.unique(records["thread"][is_runtime]):
        here = records["thread"] == thread
        outer, inner = np.flatnonzero(here & is_runtime), np.flatnonzero(here & is_driver)
        outer = outer[np.argsort(start[outer], kind="stable")]
        latest = np.searchsorted(start[outer], start[inner], side="right") - 1
        inside[inner] = (latest >= 0) & (end[inner] <= end[outer[latest]])
    return inside


def _name(cupti: ctypes.CDLL, kind: int, key: int) -> str:
    if kind == KERNEL:
        return demangle(ctypes.string_at(key)) if key else "[unnamed kernel]"
    if kind == MEMSET:
        return "[CUDA memset]"
    if kind in GPU_KINDS:
        return f"[CUDA memcpy {_DIRECTIONS.get(key, 'unknown')}]"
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
