"""The CPU as a device: one thread pool, and the clock that the profiler reads."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# Each is called with a kernel's name and its start and end in nanoseconds.
listeners: list[Callable[[str, int, int], None]] = []


class Cpu:
    name = "cpu"

    @property
    def model(self) -> str:
        return f"{platform.machine()}, {thread_count()} threads"


@cache
def thread_count() -> int:
    """WORKBENCH_THREADS, else every core that this process may use."""
    setting = os.environ.get("WORKBENCH_THREADS")
    if setting:
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"WORKBENCH_THREADS must be a positive whole number, not {setting!r}")
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed on the process, because a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="workbench")


def run_parallel(function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Maps a function that releases the GIL over tasks. No task outlives the call."""
    tasks = list(tasks)
    if len(tasks) < 2 or thread_count() == 1:
        return [function(task) for task in tasks]
    futures = [_pool(os.getpid()).submit(function, task) for task in tasks]
    try:
        return [future.result() for future in futures]
    except BaseException:
        wait([future for future in futures if not future.cancel()])
        raise


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Marks a block or a function as one CPU kernel in profiles."""
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        for listener in tuple(listeners):
            listener(name, start, time.perf_counter_ns())
