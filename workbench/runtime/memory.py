"""A pool of GPU memory.

PyCUDA's own pool aborts the process if a block is dropped while no context is current, which is
where results usually die.
"""

from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.runtime.sizes import ceil_div

if TYPE_CHECKING:
    from workbench.runtime.gpu import Gpu


@lru_cache(maxsize=1024)
def _rounded_up(nbytes: int) -> int:
    step = max(512, 1 << nbytes.bit_length() >> 5)  # wastes at most a sixteenth
    return ceil_div(nbytes, step) * step or step


class Block:
    """Goes back to its pool when dropped. That needs neither a context nor a lock."""

    __slots__ = ("_allocation", "_shelf", "pointer")

    def __init__(self, allocation: Any, shelf: list[Any]) -> None:
        self._allocation, self._shelf = allocation, shelf
        self.pointer = int(allocation)

    def __int__(self) -> int:
        return self.pointer

    def __del__(self) -> None:
        self._shelf.append(self._allocation)


class Pool:
    """Serves one stream, whose order makes it safe to reuse a block that is still being read."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._shelves: defaultdict[int, list[Any]] = defaultdict(list)
        # Or the collector, finding a block in a cycle, would finalise the memory under it too.
        self._owned: dict[int, Any] = {}

    def allocate(self, nbytes: int) -> Block:
        size = _rounded_up(nbytes)
        shelf = self._shelves[size]
        try:
            return Block(shelf.pop(), shelf)
        except IndexError:
            allocation = self._from_driver(size)
            self._owned[id(allocation)] = allocation
            return Block(allocation, shelf)

    def release(self) -> None:
        """Gives the idle blocks back to the driver."""
        for shelf in list(self._shelves.values()):
            with suppress(IndexError):
                while True:
                    self._owned.pop(id(shelf.pop())).free()

    def _from_driver(self, size: int) -> Any:
        gpu = self._gpu
        # Other libraries share the card, so the pool does not grow while much of it lies idle.
        if (
            sum(each * len(shelf) for each, shelf in list(self._shelves.items()))
            > gpu.memory_bytes / 8
        ):
            self.release()
        try:
            return gpu.driver.mem_alloc(size)
        except gpu.driver.MemoryError:
            for stream in list(gpu.streams.values()):
                stream.pool.release()
            return gpu.driver.mem_alloc(size)


class Arena(Pool):
    """Keeps all that it has ever handed out, as a graph goes on using its blocks once recorded."""

    def __init__(self, source: Pool) -> None:
        super().__init__(source._gpu)
        self._source = source

    def _from_driver(self, size: int) -> Block:
        return self._source.allocate(size)
