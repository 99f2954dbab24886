"""The whole capture, from CUPTI's callbacks to the table, on buffers built here."""

import ctypes
import struct
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import workbench as wb
from workbench.profiling import cupti
from workbench.profiling.records import DRIVER, KERNEL, MEMCPY, MEMSET, PEER_MEMCPY, RUNTIME

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUPTI is used on Linux only")

UNASKED = 17
SIZES = {KERNEL: 216, MEMCPY: 96, PEER_MEMCPY: 96, MEMSET: 88, DRIVER: 40, RUNTIME: 40, UNASKED: 48}
CALLS = {
    (1, 7): b"cuLaunchKernel_ptsz",
    (2, 7): b"cudaLaunchKernel_v7000",
    (1, 8): b"cuMemAlloc_v2",
}
MANGLED, PLAIN = (ctypes.create_string_buffer(name) for name in (b"_Z5scalePfi", b"f"))


def api(kind, callback, start, end, thread=1):
    return struct.pack("IIQQIIII", kind, callback, start, end, 99, thread, 0, 0)


def activity(kind, start, end, direction=0):
    return struct.pack("IB11xQQ", kind, direction, start, end).ljust(SIZES[kind], b"\xee")


def kernel(name, start, end):
    record = bytearray(activity(KERNEL, start, end))
    struct.pack_into("P", record, 104, ctypes.addressof(name))
    return bytes(record)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
def next_record(buffer, size, cursor_address):
    cursor = ctypes.c_size_t.from_address(cursor_address)
    at = cursor.value
    cursor.value = at + SIZES[ctypes.c_uint32.from_address(at).value] if at else buffer
    return 0 if cursor.value < buffer + size else 12


class FakeCupti:
    """Hands over `buffers` when flushed, through the callbacks that were registered."""

    def __init__(self):
        self.buffers, self.enabled, self.dropped, self.refusals = [], set(), 0, {}

    def __getitem__(self, name):
        return {"cuptiActivityGetNextRecord": next_record}[name]

    def cuptiActivityRegisterCallbacks(self, lend, take_back):
        self.lend, self.take_back = lend, take_back

    def cuptiActivityRegisterTimestampCallback(self, clock):
        clock.restype = ctypes.c_uint64
        self.clock = clock

    def cuptiActivityEnable(self, kind):
        return self.refusals.get(kind) or self.enabled.add(kind)

    def cuptiActivityDisable(self, kind):
        self.enabled.remove(kind)

    def cuptiActivityFlushAll(self, flags):
        while self.buffers:
            contents = b"".join(self.buffers.pop())
            address, size, most = (ctypes.c_ssize_t(-1) for _ in range(3))
            self.lend(address, size, most)
            assert (address.value % 8, most.value) == (0, 0) and size.value > len(contents)
            ctypes.memmove(address.value, contents, len(contents))
            self.take_back(0, 0, address, size, len(contents))

    def cuptiActivityGetNumDroppedRecords(self, context, stream, dropped):
        dropped._obj.value = self.dropped

    def cuptiGetCallbackName(self, domain, callback, name):
        name._obj.value = CALLS.get((domain, callback))

    def cuptiGetResultString(self, status, name):
        name._obj.value = b"CUPTI_ERROR"


@pytest.fixture
def fake(monkeypatch):
    library = FakeCupti()
    monkeypatch.setattr(cupti, "driver", Mock)
    monkeypatch.setattr(cupti, "load_cupti", lambda: library)
    return library


def capture():
    with wb.profile("cuda") as prof:
        pass
    return prof


def totals(rows):
    return {row.name: (row.calls, round(row.total_s * 1e9)) for row in rows.itertuples()}


def test_gpu_records_are_named_and_summed_across_buffers(fake):
    now = 1_800_000_000 * 10**9  # too large for float64 to hold nanoseconds
    fake.buffers = [
        [kernel(MANGLED, now, now + 101), activity(UNASKED, 1, 2), activity(MEMCPY, 5, 8, 1)],
        [],
        [activity(MEMCPY, 5, 9, 2), activity(PEER_MEMCPY, 1, 6, 10), activity(MEMSET, 1, 7, 3)],
        [kernel(PLAIN, 10, 30), kernel(MANGLED, 40, 50)],
    ]
    prof = capture()
    assert totals(prof.kernels) == {
        "scale(float*, int)": (2, 111),
        "f": (1, 20),
        "[CUDA memcpy HtoD]": (1, 3),
        "[CUDA memcpy DtoH]": (1, 4),
        "[CUDA memcpy PtoP]": (1, 5),
        "[CUDA memset]": (1, 6),
    }
    assert not prof.notes and not fake.enabled
    assert capture().to_frame().empty


def test_a_driver_call_made_by_the_runtime_counts_once(fake):
    fake.buffers = [
        [
            api(RUNTIME, 7, 300, 400),
            api(DRIVER, 7, 300, 400),
            api(DRIVER, 7, 110, 190),
            api(RUNTIME, 7, 100, 200),
            api(DRIVER, 7, 120, 127, thread=2),
            api(DRIVER, 8, 10, 20),
            api(DRIVER, 8, 200, 250),
            api(DRIVER, 9, 500, 501),
        ]
    ]
    assert totals(capture().api) == {
        "cudaLaunchKernel": (2, 200),
        "cuLaunchKernel": (1, 7),
        "cuMemAlloc": (2, 60),
        "[API call 9]": (1, 1),
    }


def test_dropped_and_unfinished_records_are_reported(fake):
    fake.dropped = 1000
    fake.buffers = [[kernel(PLAIN, 0, 0), kernel(PLAIN, 5, 0), kernel(PLAIN, 5, 6)]]
    prof = capture()
    assert totals(prof.kernels) == {"f": (1, 1)}
    assert "1,002 records were dropped" in str(prof)


@pytest.mark.parametrize(("status", "cure"), [(39, "Another tool"), (15, "update the driver")])
def test_a_refusal_names_the_cure_and_leaves_nothing_on(fake, status, cure):
    fake.refusals = {DRIVER: status}
    with pytest.raises(RuntimeError, match=cure):
        capture()
    assert not fake.enabled
    fake.refusals = {}
    assert capture().to_frame().empty


def test_a_recording_torch_profiler_is_not_displaced(fake, monkeypatch):
    recording = SimpleNamespace(_is_profiler_enabled=True)
    monkeypatch.setitem(sys.modules, "torch.autograd.profiler", recording)
    with pytest.raises(RuntimeError, match="Another tool"):
        capture()
    assert not hasattr(fake, "lend")


def test_missing_libcupti_names_the_package(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", Mock(side_effect=OSError))
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(RuntimeError, match="nvidia-cuda-cupti"):
        cupti.load_cupti.__wrapped__()


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(cupti, "driver", lambda: None)
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        capture()
