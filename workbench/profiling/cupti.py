"""Records GPU activity through libcupti and the driver alone, so PyCUDA is not needed."""

import ctypes
import os
import struct
import sys
import time
from contextlib import ExitStack, suppress
from ctypes import byref
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pandas as pd

from workbench.profiling import nvtx
from workbench.profiling.attachment import Attachment
from workbench.profiling.records import API_KINDS, GPU_KINDS, MARKER, Records, decode, to_tables
from workbench.profiling.table import Profile
from workbench.runtime.selection import opened

_BUFFER_BYTES = 8 << 20
_FORCED_FLUSH = 1
_SYSTEM_CLOCK = "_ZNSt6chrono3_V212system_clock3nowEv"  # nanoseconds, as CUPTI's default clock
# Queries that do no work, yet are most of PyTorch's calls. Recording them would slow each launch.
_UNRECORDED = {
    "Runtime": {"cudaGetLastError": 10, "cudaPeekAtLastError": 11, "cudaGetDevice": 17},
    "Driver": {"cuCtxGetDevice": 16, "cuCtxGetCurrent": 304, "cuDevicePrimaryCtxGetState": 392}
    | {"cuKernelGetAttribute": 686, "cuKernelGetName": 719},
}
_OLD_DRIVER, _TAKEN = 15, 39
_CURES = {
    _OLD_DRIVER: "CUPTI did not start. The driver is probably older than libcupti: update the "
    "driver, or install the libcupti of the CUDA version that nvidia-smi shows.",
    _TAKEN: "Another tool holds CUPTI, which serves one at a time. End the other profiler's block "
    "first, or start Python outside Nsight, compute-sanitizer and cuda-gdb.",
}


@cache
def load_cupti() -> ctypes.CDLL:
    """The copy already in the process if there is one (PyTorch pins its own): two would clash."""
    if not _loaded_name():
        with suppress(ImportError, RuntimeError, OSError):
            ctypes.CDLL(_installed_path())
    if not (name := _loaded_name()):
        raise RuntimeError(
            "GPU profiles need libcupti. Run `pip install nvidia-cuda-cupti` "
            "(nvidia-cuda-cupti-cu12 for CUDA 12), or time only the CPU with "
            'wb.profile(device="cpu").'
        )
    cupti, version = ctypes.CDLL(name), ctypes.c_uint32()
    cupti.cuptiGetVersion(byref(version))
    if version.value != 130000:  # the first CUPTI 13.0 crashes when NVTX names a thread
        os.environ.setdefault(nvtx.LISTENER, name)
    return cupti


def _loaded_name() -> str | None:
    for name in ("libcupti.so.13", "libcupti.so.12"):
        with suppress(OSError):
            ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
            return name
    return None


def _installed_path() -> str | None:
    """NVIDIA's wheel, which PyTorch and JAX bring, else a toolkit's or conda's copy."""
    for folder in getattr(find_spec("nvidia"), "submodule_search_locations", ()):
        if wheels := sorted(Path(folder).glob("*/lib/libcupti.so.1[23]")):
            return str(wheels[0])
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib("cupti").abs_path


@cache  # CUPTI keeps the callbacks' addresses for the life of the process
class _Buffers:
    """Lends CUPTI empty buffers, and queues the full ones in a pipe as (address, bytes used).

    The callbacks are compiled because CUPTI runs them inside CUDA calls on any thread. Python
    ones would wait there for the GIL, whose holder may be waiting for CUDA, and would eat Ctrl-C.
    """

    def __init__(self) -> None:
        self._queue, inlet = os.pipe()
        os.set_blocking(self._queue, False)
        word, pointer = numba.intp, numba.types.CPointer(numba.intp)
        from_libc: Any = numba.types.ExternalFunction
        malloc = from_libc("malloc", word(word))
        write = from_libc("write", word(numba.intc, numba.types.voidptr, word))

        @numba.cfunc(numba.void(pointer, pointer, pointer))
        def lend(address: Any, size: Any, most_records: Any) -> None:
            address[0], size[0], most_records[0] = malloc(_BUFFER_BYTES), _BUFFER_BYTES, 0

        @numba.cfunc(numba.void(word, numba.uint32, word, word, word))
        def take_back(context: int, stream: int, address: int, size: int, used: int) -> None:
            message = np.array((address, used))
            write(inlet, message.ctypes, message.nbytes)

        self.lend, self.take_back = lend, take_back

    def drain(self, cupti: ctypes.CDLL) -> Records:
        """Decodes and frees every buffer that has come back."""
        parts = [decode(cupti, np.empty(0, np.uint8))]
        with suppress(BlockingIOError):
            while True:
                address, used = struct.unpack("PN", os.read(self._queue, 16))
                if used:
                    contents = (ctypes.c_uint8 * used).from_address(address)
                    parts.append(decode(cupti, np.frombuffer(contents, np.uint8)))
                ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return {
            kind: pd.concat([part.pop(kind) for part in parts], ignore_index=True)
            for kind in list(parts[0])
        }


class Recording:
    """One capture. Its end sets `tables` and `ended_ns`, and tells `profile` of any trouble."""

    def __init__(self, cuda: ctypes.CDLL, profile: Profile) -> None:
        self._cuda, self._cupti, self._profile = cuda, load_cupti(), profile
        self._attachment = Attachment(self._cupti)
        self._probed: list[str] = []

    def start(self) -> ExitStack:
        """Closing the result ends the capture."""
        torch = sys.modules.get("torch.autograd.profiler")  # stays subscribed after it has stopped
        if getattr(torch, "_is_profiler_enabled", False):
            raise RuntimeError(_CURES[_TAKEN])
        buffers = _Buffers()
        buffers.drain(self._cupti)  # clears what Ctrl-C left, and compiles the decoder beforehand

        # Unwinds from the bottom, so that the profiler's own waiting is in no API row.
        with ExitStack() as stack, _between_graph_recordings():
            stack.callback(self._attachment.leave, self._cuda)
            if self._attachment.subscribe() == _TAKEN and not torch:
                raise RuntimeError(_CURES[_TAKEN])
            # Each time: detaching forgets these, and torch.profiler leaves its own in their place.
            self._call("RegisterCallbacks", buffers.lend.ctypes, buffers.take_back.ctypes)
            clock = ctypes.CDLL("libstdc++.so.6")[_SYSTEM_CLOCK]
            self._cupti.cuptiActivityRegisterTimestampCallback(clock)
            stack.callback(self._collect)
            self._enable(stack, (*GPU_KINDS, MARKER))
            self._probed = nvtx.probe()
            stack.callback(self._cupti.cuptiActivityFlushAll, _FORCED_FLUSH)
            stack.callback(self._synchronize)
            self._enable(stack, API_KINDS)
            for api, calls in _UNRECORDED.items():
                for call in calls.values():
                    getattr(self._cupti, f"cuptiActivityEnable{api}Api")(call, 0)
            return stack.pop_all()

    def _enable(self, stack: ExitStack, kinds: tuple[int, ...]) -> None:
        for kind in kinds:
            self._call("Enable", kind)
            stack.callback(self._cupti.cuptiActivityDisable, kind)

    def _synchronize(self) -> None:
        with _between_graph_recordings():
            error = _wait_for_contexts(self._cuda)
        self.ended_ns = time.time_ns()
        if error:
            self._attachment.stay()
            self._profile.notes.append(f"The GPU reported CUDA error {error}: rows may be missing.")

    def _collect(self) -> None:
        dropped, profile = ctypes.c_size_t(), self._profile
        self._cupti.cuptiActivityFlushAll(_FORCED_FLUSH)  # other threads may have gone on
        self._cupti.cuptiActivityGetNumDroppedRecords(None, 0, byref(dropped))
        self._attachment.expect_quiet()
        records = _Buffers().drain(self._cupti)
        profile.notes += nvtx.unheard(self._probed, records[MARKER])
        self.tables, unfinished = to_tables(self._cupti, records)
        if lost := dropped.value + unfinished:
            profile.dropped = lost
            profile.notes.append(f"{lost:,} records were dropped or unfinished: totals are low.")

    def card(self, ordinal: int) -> str:
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        self._cuda.cuDeviceGet(byref(device), ordinal)
        self._cuda.cuDeviceGetName(name, len(name), device)
        return name.value.decode()

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cupti, f"cuptiActivity{function}")(*arguments):
            name = ctypes.c_char_p(b"")
            self._cupti.cuptiGetResultString(status, byref(name))
            cure = _CURES.get(status, 'To time only the CPU, use wb.profile(device="cpu").')
            raise RuntimeError(f"{cure} ({function}: {(name.value or b'').decode()}, {status})")


def _between_graph_recordings() -> ExitStack:
    """Holds our GPUs' locks: waiting on a context spoils a graph that a thread is recording."""
    with ExitStack() as locks:
        for gpu in [*opened.values()]:
            locks.enter_context(gpu.lock)
        return locks.pop_all()


def _wait_for_contexts(cuda: ctypes.CDLL) -> int:
    """This thread's context, if any, and every primary context in use. Returns an error, or 0."""
    context = ctypes.c_void_p()
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    cuda.cuCtxGetCurrent(byref(context))
    errors = [cuda.cuCtxSynchronize() if context.value else 0]
    cuda.cuDeviceGetCount(byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGet(byref(device), ordinal)
        cuda.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
        if active.value and cuda.cuDevicePrimaryCtxRetain(byref(context), device) == 0:
            cuda.cuCtxPushCurrent_v2(context)
            errors.append(cuda.cuCtxSynchronize())
            cuda.cuCtxPopCurrent_v2(byref(context))
            cuda.cuDevicePrimaryCtxRelease_v2(device)
    return max(errors)
