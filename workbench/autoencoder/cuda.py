"""The autoencoder on the GPU: its arrays and the order of its launches (see autoencoder.cuh)."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from workbench.autoencoder.cuda_kernels import MARK_WORDS, STATE, TILE, Kernels, Operand, pack_state
from workbench.autoencoder.settings import Settings
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.graphs import Graph
from workbench.runtime.sizes import ceil_div
from workbench.runtime.topk_cuda import WARP_LIST, Lists, smallest
from workbench.training.optimizers import Optimizer

LARGEST_WEIGHT = 1023  # of W2, whose float16 copy is scaled by 64
RANKING_BYTES = 1 << 29  # of scratch memory for prediction

_GRAPH_STEPS = (16, 2)  # even, so that a graph leaves the alternating arrays as it found them
_THREADS = 256
_TASK_WORDS = 8  # struct Task of hidden.cu


class _Rows(NamedTuple):
    """A sparse matrix on the device."""

    starts: DeviceArray
    items: DeviceArray
    keep: DeviceArray | None = None
    order: DeviceArray | None = None  # None in prediction


class _Batch:
    """What the forward pass of one batch fills."""

    def __init__(self, stream: Stream, kernels: Kernels, rows: int, masks: int) -> None:
        self.hidden_tiles = kernels.operand(stream, rows)
        self.row_tiles = self.hidden_tiles.tile_count
        self.lines = lines = self.row_tiles * TILE
        self.slots = lines + max(lines, 2 * kernels.gpu.multiprocessors)  # for the pieces of rows
        self.splits = kernels.splits(self.row_tiles)
        self.marks = stream.zeros((masks, self.row_tiles * kernels.item_tiles * MARK_WORDS), "u4")
        self.piece_sums = stream.empty((self.slots, kernels.width))
        self.arrivals = stream.zeros((lines,), np.int32)
        self.hidden = stream.empty((lines, kernels.width))
        self.input_scales = stream.empty((lines,))
        self.normalisers = stream.empty((lines, self.splits))


class CudaEngine:
    """Each layer is one array: its weights and then its biases, with a further row for each slot of
    the optimiser's state.

    The decoder's update runs beside the rest of the step, and on into the next. So what it reads,
    the batch and the float16 copy of W2, comes in twos that alternate.
    """

    def __init__(self, settings: Settings, optimizer: Optimizer, gpu: Gpu) -> None:
        self.settings, self.gpu = settings, gpu
        self._slots = ("", *optimizer.slots)
        self._kernels = kernels = Kernels(gpu, settings, optimizer.rule)
        self._stream = stream = gpu.default_stream
        self._snapshots: dict[str, list[DeviceArray]] = {}
        self._graphs: dict[int, Graph] = {}
        self._parity = 0
        items, width, size = settings.items, kernels.width, settings.batch_size
        with gpu:
            self._encoder = stream.zeros((len(self._slots), items * width + width))
            self._decoder = stream.zeros((len(self._slots), items * width + 4 * ceil_div(items, 4)))
            self._layers = self._encoder, self._decoder
            self._copies = [kernels.operand(stream, items) for _ in range(2)]
            self._batches = [_Batch(stream, kernels, size, masks=3) for _ in range(2)]
            batch = self._batches[0]
            self._state = stream.empty((STATE.size,), np.uint8)
            self._tasks = stream.empty((_GRAPH_STEPS[0], batch.slots, _TASK_WORDS), np.int32)
            self._shares = stream.empty((batch.lines, batch.splits, width))
            self._penalties = stream.zeros((width,))
            self._deltas = stream.empty((batch.lines, width))
            self._delta_tiles = kernels.operand(stream, size)
            self._totals = stream.zeros((2, 64), np.float64)  # struct Totals
            self._pack()

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "W2" in arrays and max(arrays["W2"].max(), -arrays["W2"].min()) > LARGEST_WEIGHT:
            raise ValueError(f'W2 has weights beyond ±{LARGEST_WEIGHT}, which need device="cpu"')
        with self.gpu:
            for name, values in arrays.items():
                self._stream.copy(self._stream.upload(values), self._home(name))
            self._pack()

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        with self.gpu:
            return {name: self._stream.download(self._home(name)) for name in names}

    def snapshot(self, slot: str) -> None:
        with self.gpu:
            if slot not in self._snapshots:
                self._snapshots[slot] = [self._stream.empty(layer.shape) for layer in self._layers]
            for layer, copy in zip(self._layers, self._snapshots[slot], strict=True):
                self._stream.copy(layer, copy)

    def restore(self, slot: str) -> None:
        with self.gpu:
            for layer, copy in zip(self._layers, self._snapshots[slot], strict=True):
                self._stream.copy(copy, layer)
            self._pack()

    def bind(self, matrix: csr_array, keep: np.ndarray | None = None) -> None:
        self._graphs.clear()
        self._longest_row = int(np.diff(matrix.indptr).max(initial=1))
        with self.gpu:
            self._order = self._stream.empty((matrix.shape[0],), np.int32)
            flags = None if keep is None else self._stream.upload(keep)
            self._rows = self._upload(matrix)._replace(keep=flags, order=self._order)

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        self._noise_key = noise_key
        with self.gpu:
            self._stream.upload(order, self._order)

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        stream, size = self._stream, self.settings.batch_size
        place = (step, first_batch * size, len(self._order), size)
        state = pack_state(self.settings, place, optimizer, self._noise_key, self._longest_row)
        with self.gpu:
            stream.upload(state, self._state)
            while count:
                # Graphs start from parity 0 only, which halves the number to be recorded.
                steps = 1 if self._parity else next(n for n in (*_GRAPH_STEPS, 1) if n <= count)
                if steps == 1:
                    self._steps(1, stream, stream)
                    self._parity ^= 1
                else:
                    if steps not in self._graphs:
                        self._graphs[steps] = Graph(self.gpu, partial(self._steps, steps))
                    self._graphs[steps].replay(stream)
                count -= steps

    def collect(self) -> tuple[float, float]:
        with self.gpu:
            loss, penalty = self._stream.download(self._totals).sum(axis=1)
            self._stream.clear(self._totals)
        return float(loss), float(penalty)

    def scores(self, matrix: csr_array) -> np.ndarray:
        result = np.empty(matrix.shape, np.float32)
        with self.gpu:
            for rows, batch in self._encoded_strips(matrix, stores_costs=True):
                costs = self._stream.contiguous(self._costs(batch, rows, None), result.dtype)
                self._score(costs, None)
                self._stream.download(costs, result[rows])
        return result

    def top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        stream, fused = self._stream, k <= WARP_LIST and self._kernels.has_room_for_lists(k)
        with self.gpu:
            best = Lists.empty(stream, matrix.shape[0], k, np.dtype(np.float32))
            for rows, batch in self._encoded_strips(matrix, stores_costs=not fused):
                lists = best.rows(rows)
                if fused:
                    costs, indices = self._candidates(batch, rows, k)
                    smallest(stream, costs, lists, indices=indices)
                else:
                    smallest(stream, self._costs(batch, rows, batch.marks), lists)
            self._score(*best)
            return stream.download(best.indices), stream.download(best.values)

    def _score(self, costs: DeviceArray, items: DeviceArray | None) -> None:
        grid, multinomial = (ceil_div(costs.size, _THREADS),), self.settings.loss == "multinomial"
        score = self._kernels.output("score_costs")
        score(self._stream, grid, _THREADS, costs, items, costs.size, multinomial)

    def _steps(self, count: int, main: Stream, side: Stream) -> None:
        self._plan(main, self._state, count, self._rows, self._batches[0], self._tasks)
        for number in range(count):
            self._step(number, main, side)
        main.wait_for(side)
        self._kernels.hidden("end_graph")(main, (1,), 1, self._state, count)

    def _step(self, number: int, main: Stream, side: Stream) -> None:
        kernels, now = self._kernels, (self._parity + number) % 2
        batch, w2, stale = self._batches[now], self._copies[now], self._batches[1 - now].marks
        h, d1, masks = batch.hidden_tiles, self._delta_tiles, [batch.marks[i] for i in range(3)]
        by_row, by_item, kept = masks
        where, chunks, item_tiles = (self._state, number), kernels.chunks, kernels.item_tiles

        self._encode(main, self._state, self._tasks[number], self._rows, batch, *masks)
        if number:
            main.wait_for(side)  # for the previous step's W2
        if self.settings.loss == "multinomial":
            self._normalise(main, where, self._rows, batch, w2)
        side.wait_for(main)
        if self.settings.sparsity:
            sparseness = kernels.hidden("sparseness")
            sparseness(side, (kernels.width // 4,), 32, *where, batch.hidden, self._penalties)
        kernels.run_pass(
            *(main, "hidden_gradient", (batch.row_tiles, batch.splits, chunks)),
            *(*h, *w2, item_tiles, by_row, self._state, self._shares),
        )
        main.wait_for(side)  # for the penalties
        kernels.hidden("hidden_delta")(
            *(main, (batch.lines,), _THREADS, *where, self._shares, batch.splits, kernels.width),
            *(batch.hidden, batch.input_scales, self._penalties),
            *(self._deltas, *d1, stale, stale.size // 4),
        )
        kernels.run_pass(
            *(main, "update_encoder", (item_tiles + kernels.chunk_width // 16, 1, chunks)),
            *(*d1, batch.row_tiles, kept, self._deltas, *where),
            *(self._encoder, self._encoder.shape[1], self._totals),
        )
        kernels.run_pass(
            *(side, "update_decoder", (item_tiles, 1, chunks)),
            *(*w2, *h, batch.row_tiles, by_item, *where),
            *(self._decoder, self._decoder.shape[1], *self._copies[1 - now], self._totals),
        )

    def _encoded_strips(
        self, matrix: csr_array, *, stores_costs: bool
    ) -> Iterator[tuple[slice, _Batch]]:
        """The hidden layer of a strip of rows at a time, with no noise.

        The rows' items are marked, and multinomial logits become log-probabilities.
        """
        stream, kernels, count = self._stream, self._kernels, matrix.shape[0]
        cell_bits = 33 if stores_costs else 1
        row_bytes = kernels.item_tiles * TILE * cell_bits // 8 + 32 * kernels.width
        strips = ceil_div(count, TILE * max(1, RANKING_BYTES // (TILE * row_bytes)))
        size = ceil_div(count, strips)
        rows, batch = self._upload(matrix), _Batch(stream, kernels, size, masks=1)
        state = stream.upload(pack_state(self.settings, (0, 0, count, size)))
        tasks = stream.empty((strips, batch.slots, _TASK_WORDS), np.int32)
        self._plan(stream, state, strips, rows, batch, tasks)
        for number, start in enumerate(range(0, count, size)):
            if number:
                stream.clear(batch.marks)
            self._encode(stream, state, tasks[number], rows, batch, batch.marks, None, None)
            if self.settings.loss == "multinomial":
                self._normalise(stream, (state, number), rows, batch, self._copies[self._parity])
            yield slice(start, min(start + size, count)), batch

    def _costs(self, batch: _Batch, rows: slice, seen: DeviceArray | None) -> DeviceArray:
        """Minus the logits."""
        tiles = self._kernels.item_tiles
        costs = self._stream.empty((batch.lines, tiles * TILE))
        arguments = (*batch.hidden_tiles, *self._copies[self._parity], tiles, seen, costs)
        self._kernels.run_pass(
            self._stream, "store_costs", (batch.row_tiles, batch.splits), *arguments
        )
        return costs[: rows.stop - rows.start, : self.settings.items]

    def _candidates(self, batch: _Batch, rows: slice, k: int) -> Lists:
        """The k lowest costs among the unseen items of each split."""
        kernels, count = self._kernels, rows.stop - rows.start
        found = Lists.empty(self._stream, batch.lines, batch.splits * k, np.dtype(np.float32))
        w2, grid = self._copies[self._parity], (batch.row_tiles, batch.splits)
        operands = (*batch.hidden_tiles, *w2, kernels.item_tiles, batch.marks)
        arguments = (*operands, count, self.settings.items, k, *found)
        kernels.run_pass(self._stream, "rank_items", grid, *arguments, k=k)
        return found.rows(slice(count))

    def _plan(
        self,
        stream: Stream,
        state: DeviceArray,
        count: int,
        rows: _Rows,
        batch: _Batch,
        tasks: DeviceArray,
    ) -> None:
        arguments = (state, rows.order, rows.starts, batch.lines, batch.slots, tasks)
        self._kernels.hidden("plan_batches")(stream, (count,), _THREADS, *arguments)

    def _encode(
        self,
        stream: Stream,
        state: DeviceArray,
        tasks: DeviceArray,
        rows: _Rows,
        batch: _Batch,
        *masks: DeviceArray | None,
    ) -> None:
        inputs = (state, tasks, rows.items, rows.keep, self._encoder, *masks, batch.row_tiles)
        outputs = (batch.piece_sums, batch.arrivals, batch.hidden, batch.input_scales)
        encode = self._kernels.hidden("encode")
        encode(stream, (batch.slots,), _THREADS, *inputs, *outputs, *batch.hidden_tiles)

    def _normalise(
        self, stream: Stream, where: tuple, rows: _Rows, batch: _Batch, w2: Operand
    ) -> None:
        kernels, h = self._kernels, batch.hidden_tiles
        arguments = (h.tiles, *w2, kernels.item_tiles, batch.normalisers)
        kernels.run_pass(stream, "normalise", (batch.row_tiles, batch.splits), *arguments)
        sums = (rows.order, rows.starts, batch.normalisers, batch.splits, h.terms, self._totals)
        join = kernels.output("join_normalisers")
        join(stream, (batch.lines * 32 // _THREADS,), _THREADS, *where, *sums)

    def _upload(self, matrix: csr_array) -> _Rows:
        indices = (np.asarray(array, np.int32) for array in (matrix.indptr, matrix.indices))
        return _Rows(*map(self._stream.upload, indices))

    def _home(self, name: str) -> DeviceArray:
        """A view of a parameter, or of a slot of its state such as "W1.v", in the model's shape."""
        parameter, _, slot = name.partition(".")
        items, hidden, width = self.settings.items, self.settings.hidden, self._kernels.width
        layer = (self._encoder if parameter[1] == "1" else self._decoder)[self._slots.index(slot)]
        return {
            "W1": layer.view((items, hidden), (width, 1)),
            "W2": layer.view((hidden, items), (1, width)),
            "b1": layer.view((hidden,), (1,), items * width),
            "b2": layer.view((items,), (1,), items * width),
        }[parameter]

    def _pack(self) -> None:
        kernels = self._kernels
        grid = (kernels.item_tiles, 1, kernels.chunks)
        layer = (self._decoder, self.settings.items, kernels.width)
        for copy in self._copies:
            kernels.output("pack_decoder")(self._stream, grid, 128, *layer, *copy)
