"""`wb.Kernel`: the user's own CUDA C++ as a function, checked, launched and timed."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from workbench.runtime import compiler, lab_build
from workbench.runtime.arrays import DeviceArray
from workbench.runtime.errors import DeviceError, checked
from workbench.runtime.gpu import Gpu
from workbench.runtime.graphs import Graph
from workbench.runtime.parameters import read_parameters
from workbench.runtime.placement import place
from workbench.runtime.selection import select_device
from workbench.runtime.streams import Stream

Size = int | Sequence[int]

_FATAL = r"(?i)illegal.(address|memory|instruction)|misaligned|launch.fail|assert|invalid.address"
_OUR_CHECKS = (AssertionError, TypeError, ValueError)
_BURST_SECONDS, _LONGEST_BURST = 1e-3, 200


class Kernel:
    """Compiles one `__global__` function of `source`, with `defines` as macros.

    `resources` holds its registers and its bytes of shared, spilled and local memory on `target`:
    by default the GPU's own, or sm_80 where there is none. `warnings` are the compiler's.
    """

    def __init__(
        self,
        source: str,
        name: str | None = None,
        defines: Mapping[str, Any] | None = None,
        *,
        device: str | None = None,
        target: str | None = None,
    ) -> None:
        if not (isinstance(source, str) and isinstance(name, str | None)):
            raise TypeError("source and name must be text; macros go in defines={...}")
        declared = compiler.signatures(source)
        if name is None and len(declared) != 1:
            raise ValueError(f"name the kernel: the source defines {', '.join(declared) or 'none'}")
        self.source, self.name = source, name or next(iter(declared))
        self.defines, self.device = dict(defines or {}), device
        target = target or getattr(select_device(device), "target", "sm_80")
        self.target = str(target).replace("compute_", "sm_")  # only machine code has registers
        built = self._build(self.target)
        self.resources = lab_build.resources(built)
        self.warnings = re.findall(r"(?m)^line \d+: warning.*", built.log)
        self.short_name = self.name.partition("<")[0].rpartition(":")[2]
        self.parameters = read_parameters(built.symbols[1], declared.get(self.short_name, []))

    def with_defines(self, **defines: Any) -> "Kernel":
        """The same source, compiled with these macros changed."""
        changed = self.defines | defines
        return Kernel(self.source, self.name, changed, device=self.device, target=self.target)

    def __repr__(self) -> str:
        use = "{registers} registers, {shared_bytes} bytes of shared memory, {spill_bytes} bytes"
        return f"{self.name} for {self.target}: {use.format(**self.resources)} spilled"

    def __call__(
        self, *args: Any, grid: Size, block: Size, shared: int = 0, stream: Any = None
    ) -> None:
        """Launches, and waits unless given a `stream`. NumPy arrays not const are copied back."""
        with self._session(args, stream) as (queue, values):
            resident = self._bring(queue, values, copy_written=False)
            self._launcher(queue.gpu, resident, grid, block, shared)(queue)
            for parameter, value, array in zip(self.parameters, values, resident):
                if parameter.is_written and isinstance(value, np.ndarray):
                    queue.download(array, into=value)
            if stream is None:
                queue.synchronize()

    def benchmark(
        self,
        *args: Any,
        grid: Size,
        block: Size,
        shared: int = 0,
        expected: Mapping[str, Any] | None = None,
        rtol: float = 1e-4,
        atol: float = 0.0,
    ) -> dict[str, float]:
        """The GPU's time for one launch, `time_s`, with `resources`. It changes no argument.

        `expected` maps parameters' names to what one launch must leave in them. A kernel that
        leaves anything else raises AssertionError, and is not timed.
        """
        with self._session(args, None) as (queue, values):
            resident = self._bring(queue, values, copy_written=True)
            launch = self._launcher(queue.gpu, resident, grid, block, shared)
            written = {p.name: a for p, a in zip(self.parameters, resident) if p.is_written}
            for name, answer in (expected := expected or {}).items():
                if written.get(name) is None:
                    raise ValueError(f"{self.name} writes {', '.join(written)}, not {name!r}")
                if not _mismatch(queue.download(written[name]), answer, rtol, atol):
                    raise ValueError(f"{name} is right before the launch: clear it, to test it")
            launch(queue)
            for name, answer in expected.items():
                if mismatch := _mismatch(queue.download(written[name]), answer, rtol, atol):
                    raise AssertionError(f"{name} is wrong: {mismatch}")
            # Replayed as a graph, since Python issues launches slower than a short kernel runs.
            count = int(np.clip(_BURST_SECONDS / _elapsed(queue, launch), 1, _LONGEST_BURST))

            def burst(main: Stream, side: Stream) -> None:
                for _ in range(count):
                    launch(main)

            graph = Graph(queue.gpu, burst)
            times = [_elapsed(queue, graph.replay) / count for _ in range(7)]
        return {"time_s": float(np.median(times)), **self.resources}

    def _build(self, target: str) -> compiler.Build:
        macros = "".join(f"#define {name} {text}\n" for name, text in compiler.macros(self.defines))
        return lab_build.build(self.source, self.name, macros, target)

    @contextmanager
    def _session(self, args: Sequence[Any], stream: Any) -> Iterator[tuple[Stream, list[Any]]]:
        """Checks the arguments, and explains a fault that leaves the GPU unusable."""
        if len(args) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            count = len(self.parameters)
            raise TypeError(f"{self.name}({names}) takes {count} arguments, not {len(args)}")
        try:
            values = [parameter.accept(arg) for parameter, arg in zip(self.parameters, args)]
            order = place([v for v in values if type(v) is DeviceArray], self.device, stream)
            if order is None:
                raise DeviceError("Running a kernel needs a GPU. wb.devices() says more.")
            with order as queue:
                yield queue, values
        except Exception as error:
            if isinstance(error, _OUR_CHECKS) or not re.search(_FATAL, str(error)):
                raise
            raise DeviceError(
                "A CUDA kernel made an illegal access or failed an assertion, and no GPU call in "
                "this process can work again. Restart the notebook's kernel (Kernel > Restart "
                f"Kernel), then check the indices and bounds in {self.name}."
            ) from error

    def _bring(self, queue: Stream, values: list[Any], copy_written: bool) -> list[Any]:
        """Puts arrays on the GPU. One that is passed twice is still one array there."""
        keys = [(v.pointer, v.shape) if type(v) is DeviceArray else id(v) for v in values]
        places = {}
        for parameter, value, key in zip(self.parameters, values, keys):
            if parameter.is_array and isinstance(value, np.ndarray) and key not in places:
                places[key] = queue.upload(value)
            elif copy_written and parameter.is_written and type(value) is DeviceArray:
                places[key] = queue.copy(value, queue.empty(value.shape, value.dtype))
        return list(map(places.get, keys, values))

    def _launcher(
        self, gpu: Gpu, values: list[Any], grid: Size, block: Size, shared: int
    ) -> Callable[[Stream], None]:
        built = self._build(gpu.target)
        function = _load(gpu, built.code, built.symbols[0])
        shape = (*_three("grid", grid), *_three("block", block))
        cells = [
            np.array(value.pointer if value is not None else 0, np.uint64) if p.is_array else value
            for p, value in zip(self.parameters, values)
        ]

        def launch(stream: Stream) -> None:
            table = np.array([cell.ctypes.data for cell in cells], np.uint64)
            (status,) = gpu.bindings.cuLaunchKernel(
                function, *shape, shared, stream.handle, table.ctypes.data if cells else 0, 0
            )
            if status:
                raise DeviceError(
                    f"{gpu.model} refused grid={grid}, block={block}, shared={shared} "
                    f"({status.name}). A block has at most 1,024 threads, 65,536 registers and "
                    f"{gpu.shared_bytes:,} bytes of shared memory; a grid's y and z end at 65,535."
                )

        return launch


@cache
def _load(gpu: Gpu, code: bytes, symbol: str) -> Any:
    """Not through PyCUDA, whose modules would be unloaded at exit with no context current."""
    cuda, attribute = gpu.bindings, gpu.bindings.CUfunction_attribute
    module = checked(cuda.cuModuleLoadData(code))
    function = checked(cuda.cuModuleGetFunction(module, symbol.encode()))
    used = checked(cuda.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    most_dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cuda.cuFuncSetAttribute(function, most_dynamic, gpu.shared_bytes - used))
    return function


def _three(name: str, size: Size) -> list[int]:
    sizes = np.atleast_1d(size)
    if sizes.dtype.kind not in "iu" or sizes.shape > (3,) or sizes.ndim > 1 or sizes.min() < 1:
        raise ValueError(f"{name} must be one to three positive whole numbers, not {size!r}")
    return [*sizes.tolist(), 1, 1][:3]


def _elapsed(stream: Stream, work: Callable[[Stream], None]) -> float:
    cuda = stream.gpu.bindings
    with ExitStack() as stack:
        start, end = events = [checked(cuda.cuEventCreate(0)) for _ in range(2)]
        for event in events:
            stack.callback(cuda.cuEventDestroy, event)
        checked(cuda.cuEventRecord(start, stream.handle))
        work(stream)
        checked(cuda.cuEventRecord(end, stream.handle))
        checked(cuda.cuEventSynchronize(end))
        return max(checked(cuda.cuEventElapsedTime(start, end)) / 1e3, 1e-9)


def _mismatch(actual: np.ndarray, expected: Any, rtol: float, atol: float) -> str:
    """Empty if they agree. NaN agrees with nothing, and whole numbers must be equal."""
    expected = np.asarray(expected)
    if expected.shape != actual.shape:
        raise ValueError(f"expected has shape {expected.shape}, but the array has {actual.shape}")
    inexact = actual.dtype.kind in "fc"
    wrong = ~np.isclose(actual, expected, rtol, atol) if inexact else actual != expected
    if not wrong.any():
        return ""
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return f"{wrong.sum():,} of {wrong.size:,} values; {at} is {actual[at]}, not {expected[at]}"
