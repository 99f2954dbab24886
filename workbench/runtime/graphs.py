"""CUDA graphs: launches recorded once and replayed with one call."""

import weakref
from collections.abc import Callable
from typing import Any

from workbench.runtime.errors import checked
from workbench.runtime.gpu import Gpu
from workbench.runtime.streams import Stream


class Graph:
    """Records what `launches(main, side)` queues on two streams, without running it.

    Work on `side` must be linked from `main` and back to it. Arguments are frozen, so whatever
    changes between replays has to live in device memory, and the arrays have to outlive the graph.
    """

    def __init__(self, gpu: Gpu, launches: Callable[[Stream, Stream], None]) -> None:
        cuda = gpu.bindings
        with gpu.lock, gpu:
            main, side = gpu.stream("capture"), gpu.stream("capture side")
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(cuda.cuStreamBeginCapture(main.handle, relaxed))
            try:
                launches(main, side)
            finally:
                reply = cuda.cuStreamEndCapture(main.handle)
            graph = checked(reply)
            try:
                self._executable = checked(cuda.cuGraphInstantiate(graph, 0))
            finally:
                cuda.cuGraphDestroy(graph)
        weakref.finalize(self, _destroy, gpu, self._executable).atexit = False

    def replay(self, stream: Stream) -> None:
        checked(stream.gpu.bindings.cuGraphLaunch(self._executable, stream.handle))


def _destroy(gpu: Gpu, executable: Any) -> None:
    """The driver lets replays in flight finish."""
    gpu.bindings.cuGraphExecDestroy(executable)
