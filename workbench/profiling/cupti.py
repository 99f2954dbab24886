"""Records GPU activity through libcupti and the driver alone, so PyCUDA is not needed."""

import ctypes
import os
import struct
import sys
from contextlib import ExitStack, suppress
from ctypes import byref
from functools import cache
from typing import Any

import numba
import numpy as np
import pandas as pd

from workbench.profiling.records import API_KINDS, GPU_KINDS, RECORD, decode, to_events
from workbench.profiling.table import EVENT_COLUMNS

_BUFFER_BYTES = 8 << 20
_FORCED_FLUSH = 1
_SYSTEM_CLOCK = "_ZNSt6chrono3_V212system_clock3nowEv"  # nanoseconds, as CUPTI's default clock
_BUSY = (
    "Another tool holds CUPTI, which serves one at a time. End torch.profiler's block first, "
    "or start Python outside Nsight, compute-sanitizer and cuda-gdb."
)
_CURES = {
    15: "CUPTI did not start. The driver is probably older than libcupti: update the driver, or "
    "install the libcupti of the CUDA version that nvidia-smi shows.",
    39: _BUSY,
}


@cache
def driver() -> ctypes.CDLL | None:
    """NVIDIA's driver, if it is there and has a GPU to offer."""
    with suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) == 0:
            return cuda
    return None


@cache
def load_cupti() -> ctypes.CDLL:
    """The copy already in the process if there is one (PyTorch pins its own): two would clash."""
    for name in ("libcupti.so.13", "libcupti.so.12"):
        with suppress(OSError):
            return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            'GPU profiles need libcupti. Run `pip install "cuda-pathfinder>=1.4.1" '
            "nvidia-cuda-cupti` (nvidia-cuda-cupti-cu12 for CUDA 12), or time only the CPU with "
            'wb.profile(device="cpu").'
        ) from error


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

    def drain(self, cupti: ctypes.CDLL) -> np.ndarray:
        """Decodes and frees every buffer that has come back."""
        parts = [np.empty(0, RECORD)]
        with suppress(BlockingIOError):
            while True:
                address, used = struct.unpack("PN", os.read(self._queue, 16))
                if used:
                    contents = (ctypes.c_uint8 * used).from_address(address)
                    parts.append(decode(cupti, np.frombuffer(contents, np.uint8)))
                ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return np.concatenate(parts)


_buffers = cache(_Buffers)  # CUPTI keeps the callbacks' addresses for the life of the process


class Recording:
    """One capture. `events` and `notes` are filled in when its `with` block ends."""

    def __init__(self, cuda: ctypes.CDLL) -> None:
        self.events = pd.DataFrame(columns=EVENT_COLUMNS)
        self.notes: list[str] = []
        self._cuda, self._cupti = cuda, load_cupti()

    def __enter__(self) -> None:
        # Subscribing is no test of this: torch.profiler stays subscribed after it has stopped.
        torch_profiler = sys.modules.get("torch.autograd.profiler")
        if getattr(torch_profiler, "_is_profiler_enabled", False):
            raise RuntimeError(_BUSY)

        # Registered every time: torch.profiler leaves its own buffers, and a clock in CPU cycles.
        buffers = _buffers()
        self._call("RegisterCallbacks", buffers.lend.ctypes, buffers.take_back.ctypes)
        clock = ctypes.CDLL("libstdc++.so.6")[_SYSTEM_CLOCK]
        self._cupti.cuptiActivityRegisterTimestampCallback(clock)

        # Unwinds from the bottom, so that the profiler's own waiting is in no API row.
        with ExitStack() as stack:
            stack.callback(self._collect)
            self._enable(stack, GPU_KINDS)
            stack.callback(self._cupti.cuptiActivityFlushAll, _FORCED_FLUSH)
            stack.callback(self._synchronize)
            self._enable(stack, API_KINDS)
            self._ending = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._ending.close()

    def _enable(self, stack: ExitStack, kinds: tuple[int, ...]) -> None:
        for kind in kinds:
            self._call("Enable", kind)
            stack.callback(self._cupti.cuptiActivityDisable, kind)

    def _synchronize(self) -> None:
        """Waits for this thread's context, if any, and every primary context in use."""
        cuda = self._cuda
        context = ctypes.c_void_p()
        count, device, flags, active = (ctypes.c_int() for _ in range(4))
        cuda.cuCtxGetCurrent(byref(context))
        errors = [cuda.cuCtxSynchronize()] if context.value else []
        cuda.cuDeviceGetCount(byref(count))
        for ordinal in range(count.value):
            cuda.cuDeviceGet(byref(device), ordinal)
            cuda.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
            if active.value and cuda.cuDevicePrimaryCtxRetain(byref(context), device) == 0:
                cuda.cuCtxPushCurrent_v2(context)
                errors.append(cuda.cuCtxSynchronize())
                cuda.cuCtxPopCurrent_v2(byref(context))
                cuda.cuDevicePrimaryCtxRelease_v2(device)
        if any(errors):
            self.notes.append(f"The GPU reported CUDA error {max(errors)}: rows may be missing.")

    def _collect(self) -> None:
        dropped = ctypes.c_size_t()
        self._cupti.cuptiActivityFlushAll(_FORCED_FLUSH)  # other threads may have gone on
        self._cupti.cuptiActivityGetNumDroppedRecords(None, 0, byref(dropped))
        records = _buffers().drain(self._cupti)
        finished = (records["start"] > 0) & (records["end"] >= records["start"])
        self.events = to_events(self._cupti, records[finished])
        if lost := dropped.value + np.count_nonzero(~finished):
            self.notes.append(f"{lost:,} records were dropped or unfinished: totals are too low.")

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cupti, f"cuptiActivity{function}")(*arguments):
            name = ctypes.c_char_p(b"")
            self._cupti.cuptiGetResultString(status, byref(name))
            cure = _CURES.get(status, 'To time only the CPU, use wb.profile(device="cpu").')
            raise RuntimeError(f"{cure} ({function}: {(name.value or b'').decode()}, {status})")
