"""`wb.profile()`: CUPTI's records and the workbench's own CPU timings, in one table."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from workbench.profiling.cupti import Recording
from workbench.profiling.records import Timing, cpu_table, to_events
from workbench.profiling.table import Profile
from workbench.runtime import Cpu, DeviceError, cpu
from workbench.runtime.selection import NoGpuError, parse_device, start_driver

_open = threading.Lock()
_CPU_ONLY = "CPU time is recorded only for the workbench's own kernels."
_UNSEEN = "Work in a child process, or under a profiler started inside this one, is not seen."


@contextmanager
def profile(device: str | None = None) -> Iterator[Profile]:
    """Times all CUDA work in the process, from any library or thread, during a `with` block.

    The workbench's own CPU kernels are listed too. With no GPU, or with device="cpu", they are
    all that is listed. The profile is filled in when the block ends, even by an exception.
    Queries that do no work, such as cudaGetDevice and cudaGetLastError, are left out.
    """
    result = Profile()
    gpu = _gpu_recording(device, result)
    timings: list[Timing] = []
    to_wall_clock = time.time_ns() - time.perf_counter_ns()  # which CUPTI's records follow

    def listen(name: str, start: int, end: int) -> None:
        timings.append((name, threading.get_ident(), start + to_wall_clock, end + to_wall_clock))

    if not _open.acquire(blocking=False):
        raise RuntimeError("Profiles do not nest: end the open wb.profile() or %%nvprof first.")
    with ExitStack() as stack:
        stack.callback(_open.release)
        capturing = stack.enter_context(gpu.start() if gpu else ExitStack())
        cpu.listeners.append(listen)
        capturing.callback(cpu.listeners.remove, listen)
        started = time.time_ns()
        try:
            yield result
        finally:
            capturing.close()
            _fill(result, started, timings, gpu)


def _gpu_recording(device: str | None, result: Profile) -> Recording | None:
    """Asks the driver and not `select_device`, which would want PyCUDA."""
    choice = parse_device(device)
    try:
        return None if choice == "cpu" else Recording(start_driver(), result)
    except DeviceError as error:
        if choice is not None:
            raise
        if not isinstance(error, NoGpuError):
            result.notes.append(f"The GPU was not recorded. {error}")
        return None


def _fill(result: Profile, started: int, timings: list[Timing], gpu: Recording | None) -> None:
    result.wall_s = ((gpu.ended_ns if gpu else time.time_ns()) - started) / 1e9
    result.fill(to_events([*(gpu.tables if gpu else ()), cpu_table(timings)], started))
    if timings:
        result.source = Cpu().model
        result.notes.append("CPU kernels show CPU time, in the workbench's own code only.")
    if gpu and (cards := result.gpu_events("device").device.unique().tolist()):
        result.source = ", ".join(map(gpu.card, cards))
    elif not timings:
        result.note = f"No kernels were profiled. {_UNSEEN if gpu else _CPU_ONLY}"
        result.notes.append(result.note)
