"""A network on the GPU: its arrays and the order of its launches (see kernels/network.cu)."""

import itertools
import math
import struct
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from workbench.networks import cuda
from workbench.networks.stages import Blueprint, Drop, Filters, Pool
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.graphs import Graph
from workbench.runtime.interop import CallerOrder
from workbench.runtime.memory import Arena
from workbench.runtime.placement import bring
from workbench.runtime.sizes import ceil_div, spans
from workbench.training import Optimizer
from workbench.training.cuda import optimizer_fields

PREDICTED_VALUES = 2**24  # of the widest layer, at a time

_STATE = struct.Struct("4PqiiI9f")  # struct State
_FLOAT32 = np.dtype(np.float32)
_GRAPH_STEPS = 8
_THREADS = 256
# Engines take streams in turn, so that networks trained from several threads overlap on the card.
_stream_numbers = itertools.cycle(range(8))


class CudaEngine:
    """All parameters lie in one array, which one launch updates: the weights that learn, their
    biases, and then those of frozen layers. Each slot of the optimiser's state is a further row.
    """

    def __init__(self, blueprint: Blueprint, optimizer: Optimizer, gpu: Gpu) -> None:
        self._blueprint, self._stages, self.gpu = blueprint, blueprint.stages, gpu
        self._slots = ("", *optimizer.slots)
        self._kernel = partial(gpu.kernel, "network.cu", RULE=optimizer.rule.upper())
        self._stream = stream = gpu.stream(("network", next(_stream_numbers)))
        self._snapshots: dict[str, DeviceArray] = {}
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._arena = Arena(stream.pool)
        self.predicted_rows = 1 + PREDICTED_VALUES // max(blueprint.sizes)

        learners = blueprint.learners
        learning = sorted(name for s in learners.values() for name in s.shapes)  # W before b
        self._shapes = dict.fromkeys(learning, ()) | blueprint.shapes
        sizes = [4 * ceil_div(math.prod(shape), 4) for shape in self._shapes.values()]
        self._starts = dict(zip(self._shapes, itertools.accumulate(sizes, initial=0)))
        self._weight_count, self._learnt = sum(sizes[: len(learners)]), sum(sizes[: len(learning)])
        self._update_blocks = min(self._learnt // (4 * _THREADS) + 1, 8 * gpu.multiprocessors)
        with gpu:
            self._parameters = stream.zeros((len(self._slots), sum(sizes)))
            self._gradients = stream.zeros((self._learnt,))
            self._state = stream.empty((_STATE.size,), np.uint8)
            self._totals = stream.zeros((blueprint.batch_size + self._update_blocks,), np.float64)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        with self.gpu:
            for name, values in arrays.items():
                self._stream.upload(values.reshape(-1), self._flat(name))

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        with self.gpu:
            return {name: self._stream.download(self._flat(name)) for name in names}

    def snapshot(self, slot: str) -> None:
        with self.gpu:
            if slot not in self._snapshots:
                self._snapshots[slot] = self._stream.empty(self._parameters.shape)
            self._stream.copy(self._parameters, self._snapshots[slot])

    def restore(self, slot: str) -> None:
        with self.gpu:
            self._stream.copy(self._snapshots[slot], self._parameters)

    def bind(self, X: Any, targets: np.ndarray) -> None:
        with self._after(X) as stream:
            self._images, self._targets = bring(stream, X, _FLOAT32), stream.upload(targets)
            self._order = stream.empty((len(X),), np.int32)
            self._factors = stream.empty((ceil_div(len(X), self._blueprint.batch_size),))

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        self._noise_key = noise_key
        with self.gpu:
            self._stream.upload(order, self._order)

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        stream, size, end = self._stream, self._blueprint.batch_size, first_batch + count
        data = (self._images, self._targets, self._order, self._factors)
        place = (step, first_batch, size, self._noise_key)
        state = _STATE.pack(*(each.pointer for each in data), *place, *optimizer_fields(optimizer))
        factors = map(self._blueprint.schedule.factor, range(step + 1, step + count + 1))
        full = min(end, len(self._order) // size) - first_batch
        long, single = divmod(full, _GRAPH_STEPS)
        graphs = [(_GRAPH_STEPS, size)] * long + [(1, size)] * single
        graphs += [(1, len(self._order) % size)] * (count - full)
        with self.gpu:
            stream.upload(np.frombuffer(state, np.uint8), self._state)
            stream.upload(np.fromiter(factors, np.float32), self._factors[first_batch:end])
            for key in graphs:
                if key not in self._graphs:
                    self._graphs[key] = Graph(self.gpu, partial(self._steps, *key))
                self._graphs[key].replay(stream)

    def collect(self) -> tuple[float, float]:
        with self.gpu:
            totals = self._stream.download(self._totals)
            self._stream.clear(self._totals)
        losses, penalties = np.split(totals, [self._blueprint.batch_size])
        return float(losses.sum()), float(penalties.sum())

    @np.errstate(over="ignore")
    def outputs(self, X: Any, probabilities: bool = False) -> Any:
        with self._after(X) as stream:
            result = stream.empty((len(X), self._blueprint.outputs))
            flawed, finish = stream.zeros((1,), np.int32), self._kernel("finish_outputs")
            for rows in spans(len(X), self.predicted_rows):
                x, part = bring(stream, X[rows], _FLOAT32), result[rows]
                _for_each(x, self._kernel("find_non_finite"), stream, x, x.size, flawed)
                for stage in self._stages:
                    x = x if isinstance(stage, Drop) else self._forward(stream, stage, x)[0]
                finish(
                    stream, _warps(len(x)), _THREADS, *part.shape, probabilities, x, part, flawed
                )
            if stream.download(flawed)[0]:
                return None
            return result if type(X) is DeviceArray else stream.download(result)

    def _after(self, X: Any) -> CallerOrder:
        return CallerOrder(self.gpu, [X] if type(X) is DeviceArray else [], self._stream.handle)

    def _steps(self, count: int, rows: int, main: Stream, side: Stream) -> None:
        for number in range(count):
            self._step(main.drawing_on(self._arena), (self._state, number), rows)
        self._kernel("end_graph")(main, (1,), 1, self._state, count)

    def _step(self, stream: Stream, where: tuple[DeviceArray, int], rows: int) -> None:
        blueprint, stages = self._blueprint, self._stages
        x = stream.empty((rows, *blueprint.input_shape))
        _for_each(x, self._kernel("take_batch"), stream, *where, x.size, x.size // rows, x)
        passes: list[tuple[DeviceArray, Any]] = [(x, None)]
        for at, stage in enumerate(stages):
            if isinstance(stage, Drop):
                passes.append((self._drop(stream, where, at, stage, passes[-1][0]), None))
            else:
                passes.append(self._forward(stream, stage, passes[-1][0]))

        delta: Any = stream.empty((rows, blueprint.outputs))
        scores = (rows, blueprint.outputs, blueprint.loss == "softmax", passes[-1][0], delta)
        self._kernel("loss")(stream, _warps(rows), _THREADS, *where, *scores, self._totals)

        for at in blueprint.backward:
            stage, (x, _), (y, winners) = stages[at], passes[at], passes[at + 1]
            if isinstance(stage, Drop):
                delta = self._drop(stream, where, at, stage, delta)
            elif isinstance(stage, Pool):
                dy, delta = delta, stream.empty(x.shape)
                _for_each(x, self._pool(stage, "pool_backward"), stream, dy, winners, x.size, delta)
            else:
                dweight, dbias = self._views(stage, self._gradients if stage.trainable else None)
                job = (stream, blueprint.precision, stage.layer, stage.activation)
                weight, into = self._flat(f"W{stage.name}"), (None, dweight, dbias)
                need_dx = at != blueprint.backward[-1]
                delta = cuda.backward(*job, delta, x, weight, y, need_dx, into, add=False)[0]

        sizes, slot_stride = (rows, self._learnt, self._weight_count), self._parameters.shape[1]
        totals = (slot_stride, self._totals[blueprint.batch_size :])
        arguments = (*where, *sizes, self._gradients, self._parameters, *totals)
        self._kernel("update")(stream, (self._update_blocks,), _THREADS, *arguments)

    def _forward(self, stream: Stream, stage: Filters | Pool, x: DeviceArray) -> tuple[Any, Any]:
        """The stage's values, and for pooling the pixels that they came from."""
        if isinstance(stage, Filters):
            job = (stream, self._blueprint.precision, stage.layer, stage.activation)
            return cuda.forward(*job, x, *self._views(stage, self._parameters)), None
        y = stream.empty((len(x), *stage.layer.output_shape))
        winners = stream.empty(y.shape, np.int32) if stage.maximum else None
        _for_each(y, self._pool(stage, "pool"), stream, x, y.size, y, winners)
        return y, winners

    def _drop(self, stream: Stream, where: tuple, at: int, stage: Drop, x: DeviceArray) -> Any:
        y = stream.empty(x.shape)
        mask = (at, int(stage.probability * 2**32), 1 / (1 - stage.probability))
        _for_each(x, self._kernel("dropout"), stream, *where, x.size, x.size // len(x), *mask, x, y)
        return y

    def _pool(self, stage: Pool, name: str) -> Any:
        defines = cuda.geometry_defines(stage.layer)
        return self.gpu.kernel("pool.cu", name, THREADS=_THREADS, MAXIMUM=stage.maximum, **defines)

    def _views(self, stage: Filters, array: DeviceArray | None) -> list[Any]:
        """A layer's weights and biases in an array laid out as the parameters are, or Nones."""
        views = [] if array is None else [self._flat(name, array) for name in stage.shapes]
        return [*views, None, None][:2]

    def _flat(self, name: str, array: DeviceArray | None = None) -> DeviceArray:
        """A parameter, or a slot of its state such as "W1.v"."""
        parameter, _, slot = name.partition(".")
        start = self._slots.index(slot) * self._parameters.shape[1] + self._starts[parameter]
        size = math.prod(self._shapes[parameter])
        return (self._parameters if array is None else array).view((size,), (1,), start)


def checked_float32(array: DeviceArray) -> DeviceArray | None:
    """The array as contiguous float32, or None if a value is then not finite."""
    with CallerOrder(array.gpu, [array]) as stream:
        values, flawed = bring(stream, array, _FLOAT32), stream.zeros((1,), np.int32)
        if values.size:
            kernel = array.gpu.kernel("network.cu", "find_non_finite", RULE="ADAM")
            _for_each(values, kernel, stream, values, values.size, flawed)
        return None if stream.download(flawed)[0] else values


def _warps(count: int) -> tuple[int]:
    return (ceil_div(32 * count, _THREADS),)


def _for_each(values: DeviceArray, kernel: Any, stream: Stream, *arguments: object) -> None:
    kernel(stream, (ceil_div(values.size, _THREADS),), _THREADS, *arguments)
