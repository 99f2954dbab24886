"""The whole capture, from CUPTI's callbacks to the table, on buffers built here."""

import ctypes
import struct
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import workbench as wb
from workbench.profiling import capture as capturing
from workbench.profiling import cupti, nvtx
from workbench.profiling.records import DRIVER, KERNEL, MARKER, MEMCPY, MEMSET, PEER_MEMCPY, RUNTIME
from workbench.runtime import DeviceError
from workbench.runtime.selection import NoGpuError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUPTI is used on Linux only")

UNASKED = 17
SIZES = {KERNEL: 216, MEMCPY: 96, PEER_MEMCPY: 96, MEMSET: 88, DRIVER: 40, RUNTIME: 40, UNASKED: 48}
SIZES[MARKER] = 56
CALLS = {
    (1, 7): b"cuLaunchKernel_ptsz",
    (2, 7): b"cudaLaunchKernel_v7000",
    (1, 8): b"cuMemAlloc_v2",
}
MANGLED, PLAIN = (ctypes.create_string_buffer(name) for name in (b"_Z5scalePfi", b"f"))


INSTANT, START, END = 1, 2, 4
ENTER, EXIT = 0, 1
text = cache(ctypes.create_string_buffer)  # kept alive, as CUPTI keeps its strings


def api(kind, callback, start, end, thread=1, call=0):
    return struct.pack("IIQQIIII", kind, callback, start, end, 99, thread, call, 0)


def activity(kind, start, end, direction=0, size=8, stream=7, call=0):
    ids = [0, 1, stream, *[0xEE] * 4 * (kind == PEER_MEMCPY), call]
    record = struct.pack(f"IB3xQQQ{len(ids)}I", kind, direction, size, start, end, *ids)
    return record.ljust(SIZES[kind], b"\xee")


def kernel(name, start, end, stream=7, call=0):
    record = bytearray(b"\xee" * SIZES[KERNEL])
    struct.pack_into("IHH", record, 0, KERNEL, 0, 40)
    struct.pack_into("QQQIII", record, 16, start, end, 0, 0, 1, stream)
    struct.pack_into("8i", record, 52, 100_000, 2, 3, 32, 4, 1, 1024, 512)
    struct.pack_into("I", record, 92, call)
    struct.pack_into("P", record, 104, ctypes.addressof(name))
    return bytes(record)


def marker(flags, time, number, name=None, thread=1):
    address = ctypes.addressof(text(name)) if name else 0
    return struct.pack("IIQ6IPP", MARKER, flags, time, number, 2, 99, thread, 0, 0, address, 0)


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
        self.cuptiActivityEnableRuntimeApi, self.cuptiActivityEnableDriverApi = Mock(), Mock()
        self.subscriber, self.heard, self.detachments = None, set(), 0
        self.finalize = ctypes.CFUNCTYPE(ctypes.c_int)(self.detach)

    def __getitem__(self, name):
        return {"cuptiActivityGetNextRecord": next_record, "cuptiFinalize": self.finalize}[name]

    def detach(self):
        self.detachments += not (self.enabled or self.buffers) and self.site == EXIT
        return self.cuptiUnsubscribe(None)

    def cuda_call(self, domain=1, call=17):
        for self.site in (ENTER, EXIT):
            if {domain, (domain, call)} & self.heard:
                callback, flags = self.subscriber
                callback(flags.data_as(callback.argtypes[0]), domain, call, ctypes.c_int(self.site))

    def cuptiSubscribe(self, handle, callback, flags):
        if self.subscriber:
            return 39
        self.subscriber = callback, flags
        return 0

    def cuptiUnsubscribe(self, handle):
        self.subscriber, self.heard = None, set()
        return 0

    def cuptiEnableCallback(self, on, handle, domain, call):
        self.heard.add((domain, call))

    def cuptiEnableDomain(self, on, handle, domain):
        self.heard.add(domain)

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
    monkeypatch.setattr(capturing, "start_driver", lambda: Mock(cuCtxSynchronize=library.cuda_call))
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    for module, *_ in nvtx._LIBRARIES.values():
        monkeypatch.delitem(sys.modules, module, raising=False)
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
    assert prof.dropped == 1002 and "1,002 records were dropped" in str(prof)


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


def test_cupti_is_detached_after_each_capture_at_the_exit_of_a_call(fake):
    for count in (1, 2):
        with wb.profile("cuda"):
            fake.cuda_call()
        assert fake.detachments == count and not fake.subscriber


@pytest.mark.parametrize("call", [(1, 514), (2, 311), (3, 18)])
def test_cupti_stays_for_good_once_it_has_met_a_graph(fake, call):
    with wb.profile("cuda"):
        fake.cuda_call(*call)
    capture()
    assert not fake.detachments and not fake.subscriber


def test_cupti_stays_if_another_thread_is_at_work(fake, monkeypatch):
    monkeypatch.setattr(nvtx, "unheard", lambda *_: fake.cuda_call() or [])  # while decoding
    capture()
    assert not fake.detachments and not fake.subscriber


def test_cupti_stays_if_told_to_or_after_a_cuda_error(fake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TEARDOWN_CUPTI", "0")
        capture()
    cupti.Attachment.cache_clear()
    monkeypatch.setattr(cupti, "_wait_for_contexts", lambda cuda: 700)
    assert "CUDA error 700" in str(capture()) and not fake.detachments


def test_another_subscriber_is_refused_unless_it_may_be_an_idle_torch_profiler(fake, monkeypatch):
    fake.subscriber = "theirs"
    monkeypatch.delitem(sys.modules, "torch.autograd.profiler", raising=False)
    with pytest.raises(RuntimeError, match="Another tool"):
        capture()
    assert not hasattr(fake, "lend")
    idle = SimpleNamespace(_is_profiler_enabled=False)
    monkeypatch.setitem(sys.modules, "torch.autograd.profiler", idle)
    capture()
    assert fake.subscriber == "theirs"


def test_missing_libcupti_names_the_package(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", Mock(side_effect=OSError))
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(RuntimeError, match="nvidia-cuda-cupti"):
        cupti.load_cupti.__wrapped__()


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(capturing, "start_driver", Mock(side_effect=NoGpuError("No driver")))
    with pytest.raises(DeviceError, match="No driver"):
        capture()


def test_a_broken_driver_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.delenv("WORKBENCH_DEVICE", raising=False)
    monkeypatch.setattr(capturing, "start_driver", Mock(side_effect=DeviceError("error 804")))
    with wb.profile() as prof:
        pass
    assert "error 804" in str(prof)


def test_events_hold_each_launch_and_copy_in_full(fake):
    fake.buffers = [[kernel(PLAIN, 10, 30, stream=9), activity(MEMCPY, 30, 1030, 1, size=5 << 30)]]
    prof = capture()
    launch, copy = prof.events.to_dict("records")
    expected = {"grid_x": 100_000, "grid_y": 2, "grid_z": 3, "block_x": 32, "block_y": 4}
    expected |= {"block_z": 1, "registers": 40, "shared_bytes": 1536, "stream": 9, "bytes": 0}
    assert {name: launch[name] for name in expected} == expected
    assert (copy["bytes"], copy["stream"], copy["start_ns"]) == (5 << 30, 7, launch["end_ns"])
    assert len(prof.launches) == len(prof.copies) == 1 and prof.wall_s > 0


def test_work_belongs_to_the_innermost_range_around_its_launch(fake):
    # Ranges on thread 1: step 100-900, and in it layer 200-300. On thread 2: load 0-500.
    markers = [marker(START, 100, 1, b"step"), marker(START, 200, 2, b"layer"), marker(END, 300, 2)]
    markers += [marker(END, 900, 1), marker(END, 20, 77), marker(INSTANT, 120, 4, b"mark")]
    markers += [marker(START, 110, 3, b"load", thread=2), marker(END, 500, 3, thread=1)]
    launches = [(50, 1, ""), (150, 1, "step"), (250, 1, "layer"), (350, 1, "step"), (950, 1, "")]
    launches += [(250, 2, "load"), (600, 2, ""), (250, 3, "layer")]
    records = []
    for call, (time, thread, _) in enumerate(launches, start=1):
        records += [api(RUNTIME, 7, time, time + 9, thread, call)]
        records += [api(DRIVER, 7, time + 1, time + 8, thread, call)]
        records += [kernel(PLAIN, 2000 + call, 2001 + call, call=call)]  # long after the range
    copies = [activity(kind, 3000, 3001, 1, call=3) for kind in (MEMCPY, PEER_MEMCPY, MEMSET)]
    fake.buffers = [markers, records + copies]
    events = capture().events.query("section == 'gpu'").sort_values("start_ns")
    assert list(events["range"]) == [name for *_, name in launches] + ["layer"] * 3


@pytest.mark.parametrize("heard", [True, False])
def test_a_library_that_cupti_cannot_hear_is_named(fake, monkeypatch, heard):
    def mark(name, domain):
        fake.buffers.append([marker(INSTANT, 1, 1, name.encode())] * heard)

    monkeypatch.setenv(nvtx.LISTENER, "libcupti.so.13")
    monkeypatch.setitem(sys.modules, "nvtx", SimpleNamespace(mark=mark))
    assert ("Ranges from nvtx are not seen" in str(capture())) is not heard
