"""`wb.profile()`: CUPTI's records and the workbench's own CPU timings, in one table."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pandas as pd

from workbench.profiling import cupti
from workbench.profiling.table import EVENT_COLUMNS, Profile, summarize
from workbench.runtime import DeviceError, cpu

_open = threading.Lock()


@contextmanager
def profile(device: str | None = None) -> Iterator[Profile]:
    """Times all CUDA work in the process, from any library or thread, during a `with` block.

    The workbench's own CPU kernels are listed too. With no GPU, or with device="cpu", they are
    all that is listed. The profile is filled in when the block ends, even by an exception.
    """
    recording = _gpu_recording(device)
    result = Profile()
    timings: list[tuple[str, str, int]] = []

    def listen(name: str, start: int, end: int) -> None:
        timings.append(("cpu", name, end - start))

    if not _open.acquire(blocking=False):
        raise RuntimeError("Profiles do not nest: end the open wb.profile() or %%nvprof first.")
    with ExitStack() as stack:
        stack.callback(_open.release)
        stack.callback(_fill, result, timings, recording)
        if recording:
            stack.enter_context(recording)
        cpu.listeners.append(listen)
        stack.callback(cpu.listeners.remove, listen)
        yield result


def _gpu_recording(device: str | None) -> cupti.Recording | None:
    """Asks the driver and not `select_device`, which would want PyCUDA."""
    device = device or os.environ.get("WORKBENCH_DEVICE")
    if device and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if device == "cpu":
        return None
    if cuda := cupti.driver():
        return cupti.Recording(cuda)
    if device:
        raise DeviceError("There is no NVIDIA driver or GPU to profile. wb.devices() says more.")
    return None


def _fill(
    result: Profile, timings: list[tuple[str, str, int]], recording: cupti.Recording | None
) -> None:
    events = pd.DataFrame(timings, columns=EVENT_COLUMNS)
    if recording:
        events = pd.concat([events, recording.events]) if timings else recording.events
        result.notes += recording.notes
    result.rows = summarize(events)
    if timings:
        result.notes.append("CPU kernels show CPU time, in the workbench's own code only.")
    elif result.kernels.empty:
        unseen = (
            "Work in a child process, or under a profiler started inside this one, is not seen."
            if recording
            else "CPU time is recorded only for the workbench's own kernels."
        )
        result.notes.append(f"No kernels were profiled. {unseen}")
