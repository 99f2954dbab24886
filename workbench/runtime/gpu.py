"""One GPU: its primary context, its compiled kernels and its streams."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Hashable
from typing import Any

from workbench.runtime import compiler
from workbench.runtime.arrays import DeviceArray
from workbench.runtime.errors import DeviceError, checked
from workbench.runtime.streams import Stream

# The shared memory that a block may use on the cards that WORKBENCH_CUDA_ARCH stands in for.
_FORCED_SHARED_BYTES = {"compute_75": 64 << 10, "compute_80": 163 << 10, "compute_86": 99 << 10}
_NON_BLOCKING = 1


class Gpu:
    """`with gpu:` makes the context current in this thread, and restores the caller's afterwards.

    It is the primary context, which PyTorch and CuPy use too.
    """

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver as bindings
        from pycuda import driver

        self.driver, self.bindings = driver, bindings
        card = driver.Device(index)
        attribute = driver.device_attribute
        major, minor = card.compute_capability()
        self.index = index
        self.name = f"cuda:{index}"
        self.model: str = card.name()
        self.memory_bytes: int = card.total_memory()
        self.multiprocessors: int = card.get_attribute(attribute.MULTIPROCESSOR_COUNT)
        self.shared_bytes: int = card.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.target = compiler.native_target(10 * major + minor)
        if forced := os.environ.get("WORKBENCH_CUDA_ARCH"):
            if forced not in _FORCED_SHARED_BYTES:
                choices = ", ".join(_FORCED_SHARED_BYTES)
                raise ValueError(f"WORKBENCH_CUDA_ARCH must be one of {choices}, not {forced!r}")
            self.target = forced
            self.shared_bytes = min(self.shared_bytes, _FORCED_SHARED_BYTES[forced])
        try:
            self.context = card.retain_primary_context()
        except driver.Error as error:
            raise DeviceError(f"{self.model} is busy or out of memory ({error}).") from error
        self.lock = threading.RLock()
        self.streams: dict[Hashable, Stream] = {}
        self.transfer_stages: list[Any] = []  # page-locked, so made once and only when needed
        self.transfer_lock = threading.Lock()
        self._kernels: dict[Hashable, Launcher] = {}
        self._modules: dict[Hashable, Any] = {}
        with self:
            self.default_stream = self.streams[0] = Stream(self, None)
        # PyCUDA can destroy its objects only in the thread that opened the context. They all hang
        # from this one, so it is made immortal and the driver cleans up at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def __enter__(self) -> "Gpu":
        self.context.push()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.context.pop()
        if error is None:
            return
        if isinstance(error, self.driver.MemoryError):
            raise MemoryError(
                f"{self.model} is out of memory. Use smaller inputs or batches, or delete the "
                "device arrays and models that you no longer need."
            ) from error
        if isinstance(error, self.driver.Error):
            raise DeviceError(
                f"{self.model}: {error}. If later calls fail too, restart the Python kernel."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        from workbench.runtime.selection import open_gpu

        return open_gpu, (self.index,)

    def synchronize(self) -> None:
        with self:
            self.context.synchronize()

    def is_recording(self, stream_handle: int) -> bool:
        return int(checked(self.bindings.cuStreamIsCapturing(stream_handle))) != 0

    def stream(self, key: Hashable) -> Stream:
        """The stream kept under this key, or with this handle. 0 is CUDA's default stream."""
        if key not in self.streams:
            with self.lock, self:
                if key not in self.streams:
                    stream = Stream(self, self.driver.Stream(_NON_BLOCKING))
                    self.streams[key] = self.streams[stream.handle] = stream
        return self.streams[key]

    def kernel(self, file: str, name: str, **defines: int | str) -> "Launcher":
        """A kernel of kernels/<file>, compiled on first use with these macros."""
        build = (file, *defines.items())
        if (name, build) not in self._kernels:
            code = compiler.compile_kernels(file, defines, self.target)
            with self.lock, self:
                if build not in self._modules:
                    self._modules[build] = self.driver.module_from_buffer(code)
                function = self._modules[build].get_function(name)
                function.set_attribute(
                    self.driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    self.shared_bytes - function.shared_size_bytes,
                )
                self._kernels[name, build] = Launcher(
                    function, compiler.argument_format(file, name)
                )
        return self._kernels[name, build]


class Launcher:
    """A loaded kernel. PyCUDA checks each launch, and raises if the driver refuses it."""

    def __init__(self, function: Any, argument_format: str) -> None:
        # What prepared_async_call ends in; the rest of that costs as much as the launch itself.
        self._launch = function._launch_kernel
        self._pack = struct.Struct(argument_format).pack

    def __call__(
        self, stream: Stream, grid: tuple[int, ...], threads: int, *args: object, shared: int = 0
    ) -> None:
        self.bind(grid, threads, shared)(stream, *args)

    def bind(self, grid: tuple[int, ...], threads: int, shared: int = 0) -> Callable[..., None]:
        """A function of (stream, *arguments). Arrays pass as pointers, and None as a null one."""
        start, pack, block = self._launch, self._pack, (threads, 1, 1)

        def launch(stream: Stream, *args: object) -> None:
            values = [arg.pointer if type(arg) is DeviceArray else arg or 0 for arg in args]
            start(grid, block, pack(*values), shared, stream.native)

        return launch
