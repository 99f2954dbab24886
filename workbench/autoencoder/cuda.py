"""The autoencoder on the GPU: its arrays, and the order of its launches (kernels/autoencoder.cuh)."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit

from workbench.autoencoder.cuda_kernels import TILE, Kernels, Operand
from workbench.autoencoder.settings import Settings
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.graphs import Graph
from workbench.runtime.streams import ceil_div
from workbench.runtime.topk_cuda import Lists, smallest
from workbench.training.cuda import optimizer_fields
from workbench.training.optimizers import Optimizer

LARGEST_WEIGHT = 1023  # of W2, whose float16 copy is scaled by 64
RANKING_BYTES = 1 << 29  # of logits held at a time
TUNE = {"pieces": 4, "fork": True, "blocks": 8}

_STATE = struct.Struct("q5i2Ifi7f9f0q")
_GRAPH_STEPS = (16, 4)  # even, so that a graph leaves the two workspaces as it found them
_THREADS = 256
_PIECES = 4


class _Rows(NamedTuple):
    """A sparse matrix on the device."""

    starts: DeviceArray
    items: DeviceArray
    keep: DeviceArray | None = None


class _Batch:
    """What the forward pass of one batch fills."""

    def __init__(self, stream: Stream, kernels: Kernels, rows: int, width: int) -> None:
        self.operand = kernels.operand(stream, rows)
        self.lines = lines = len(self.operand.terms)
        self.splits = kernels.splits(self.operand.tile_count)
        self.state = stream.empty((_STATE.size,), np.uint8)
        self.piece_sums = stream.empty((lines, _PIECES, width))
        self.arrivals = stream.zeros((lines,), np.int32)
        self.hidden = stream.empty((lines, width))
        self.input_scales = stream.empty((lines,))
        self.normalisers = stream.empty((lines, self.splits))


class CudaEngine:
    """Parameters stay on the device, each followed by its optimiser state, a row for each slot."""

    def __init__(self, settings: Settings, optimizer: Optimizer, gpu: Gpu) -> None:
        self.settings, self.gpu = settings, gpu
        self._slots = ("", *optimizer.slots)
        self._kernels = kernels = Kernels(gpu, settings, optimizer.rule)
        self._stream = stream = gpu.default_stream
        self._width = width = 4 * ceil_div(settings.hidden, 4)
        self._snapshots: dict[str, list[DeviceArray]] = {}
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._parity = 0
        with gpu:
            # With several chunks, blocks read W2's copy while others write it, so there are two.
            copies = [
                kernels.operand(stream, settings.items) for _ in range(min(kernels.chunks, 2))
            ]
            self._copies = (copies[0], copies[-1])
            items = len(copies[0].terms)
            self._encoder = stream.zeros((len(self._slots), settings.items + 1, width))
            self._decoder = stream.zeros((len(self._slots), items * (kernels.padded_hidden + 1)))
            self._batch = batch = _Batch(stream, kernels, settings.batch_size, width)
            self._shares = stream.empty((batch.lines, batch.splits, kernels.padded_hidden))
            self._deltas = stream.empty((2, batch.lines, width))
            words = 3 * batch.lines * items // TILE + kernels.padded_hidden
            self._marks = [stream.zeros((words,), np.uint64) for _ in range(2)]
            self._totals = stream.zeros((2,), np.float64)
            self._pack()

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "W2" in arrays and max(arrays["W2"].max(), -arrays["W2"].min()) > LARGEST_WEIGHT:
            raise ValueError(f"on a GPU, W2's weights must lie within ±{LARGEST_WEIGHT}")
        with self.gpu:
            for name, values in arrays.items():
                home = self._home(name)
                if name.startswith("W2"):
                    self._arrange(self._stream.upload(np.asarray(values, np.float32)), home, False)
                    continue
                if values.shape[-1] < home.shape[-1]:
                    padding = [(0, 0)] * (values.ndim - 1) + [
                        (0, home.shape[-1] - values.shape[-1])
                    ]
                    values = np.pad(values, padding)
                self._stream.upload(values, home)
            self._pack()

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        arrays = {}
        with self.gpu:
            for name in names:
                array = home = self._home(name)
                if name.startswith("W2"):
                    array = self._stream.empty((self.settings.hidden, self.settings.items))
                    self._arrange(array, home, True)
                elif name.startswith("W1"):
                    array = home[:, : self.settings.hidden]
                elif name.startswith("b1"):
                    array = home[: self.settings.hidden]
                arrays[name] = self._stream.download(array)
        return arrays

    def snapshot(self, slot: str) -> None:
        live = (self._encoder, self._decoder)
        with self.gpu:
            if slot not in self._snapshots:
                self._snapshots[slot] = [self._stream.empty(array.shape) for array in live]
            for array, copy in zip(live, self._snapshots[slot], strict=True):
                self._stream.copy(array, copy)

    def restore(self, slot: str) -> None:
        with self.gpu:
            for array, copy in zip(
                (self._encoder, self._decoder), self._snapshots[slot], strict=True
            ):
                self._stream.copy(copy, array)
            self._pack()

    def bind(self, matrix: csr_array, keep: np.ndarray | None = None) -> None:
        s = self.settings
        self._graphs.clear()
        with self.gpu:
            self._rows = self._upload(matrix, keep)
            self._order = self._stream.empty((matrix.shape[0],), np.int32)
        longest = np.diff(matrix.indptr).max(initial=1)
        largest_delta = (
            longest if s.loss == "multinomial" else max(s.one_scale, s.zero_scale, 1e-20)
        )
        self._delta_scale = 2.0 ** (15 - math.ceil(math.log2(largest_delta)))

    def begin_epoch(self, order: np.ndarray, noise_key: int) -> None:
        self._noise_key = noise_key
        with self.gpu:
            self._stream.upload(order, self._order)

    def run(self, first_batch: int, count: int, step: int, optimizer: Optimizer) -> None:
        s, stream = self.settings, self._stream
        limits = np.array([-logit(s.one_target), logit(s.zero_target)]) / math.log(2)
        training = [
            *(s.sparsity or (0.5, 0)),
            *limits,
            s.one_scale,
            s.zero_scale,
            self._delta_scale,
        ]
        place = (step, first_batch * s.batch_size, len(self._order), s.batch_size)
        with self.gpu:
            floats = training + optimizer_fields(optimizer)
            self._set_state(self._batch, place, self._noise_key, s.noise, floats)
            for steps in _GRAPH_STEPS:
                for _ in range(count // steps):
                    if (steps, self._parity) not in self._graphs:
                        graph = Graph(self.gpu, partial(self._steps, steps))
                        self._graphs[steps, self._parity] = graph
                    self._graphs[steps, self._parity].replay(stream)
                count %= steps
            if count:
                self._steps(count, stream, stream)
                self._parity ^= count % 2

    def collect(self) -> tuple[float, float]:
        with self.gpu:
            loss, penalty = self._stream.download(self._totals)
            self._stream.clear(self._totals)
        return float(loss), float(penalty)

    def logits(self, matrix: csr_array) -> np.ndarray:
        result = np.empty(matrix.shape, np.float32)
        with self.gpu:
            for rows, ranked in self._predict(self._upload(matrix), normalise=False):
                self._stream.download(ranked, result[rows])
        return np.negative(result, out=result)

    def top_items(
        self, matrix: csr_array, k: int, seen: csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        stream, multinomial = self._stream, self.settings.loss == "multinomial"
        with self.gpu:
            given = self._upload(matrix)
            hidden = given if seen is matrix else self._upload(seen)
            best = Lists.empty(stream, matrix.shape[0], k, np.dtype(np.float32))
            for rows, ranked in self._predict(given, normalise=multinomial):
                arguments = (ranked, ranked.stride(0), hidden.starts[rows], hidden.items)
                self._kernels.support("hide_seen")(stream, (len(ranked),), 64, *arguments)
                smallest(stream, ranked, Lists(best.values[rows], best.indices[rows]))
            items = stream.empty(best.values.shape, np.int32)
            grid = (ceil_div(items.size, _THREADS) or 1,)
            score = self._kernels.support("score_ranking")
            score(stream, grid, _THREADS, *best, items, items.size, multinomial)
            return stream.download(items), stream.download(best.values)

    def _steps(self, count: int, main: Stream, side: Stream) -> None:
        kernels, batch, h = self._kernels, self._batch, self._batch.operand
        item_blocks = min(
            ceil_div(self.settings.items, 8), TUNE["blocks"] * self.gpu.multiprocessors
        )
        if not TUNE["fork"]:
            side = main
        for number in range(count):
            now = (self._parity + number) % 2
            where, marks, w2 = (batch.state, number), self._marks[now], self._copies[now]
            self._encode(
                main, batch, number, self._rows, self._order, (marks, self._marks[1 - now])
            )
            if self.settings.loss == "multinomial":
                self._normalise(main, batch, number, w2, self._order)
            kernels.decode(main, "HIDDEN_GRADIENT", where, h, w2, self._shares, marks)
            side.wait_for(main)
            parts = (
                self._shares,
                batch.splits,
                batch.hidden,
                batch.input_scales,
                marks,
                self._deltas,
            )
            kernels.encoder("hidden_delta")(main, (batch.lines,), _THREADS, *where, *parts)
            results = (*self._copies[1 - now], self._totals)
            kernels.decode(side, "WEIGHT_UPDATE", where, w2, h, self._decoder, marks, results)
            parts = (self._deltas, marks, self._encoder, self._totals)
            kernels.encoder("update_encoder")(main, (1 + item_blocks,), _THREADS, *where, *parts)
            main.wait_for(side)
        kernels.encoder("end_graph")(main, (1,), 1, batch.state, count)

    def _predict(self, rows: _Rows, normalise: bool) -> Iterator[tuple[slice, DeviceArray]]:
        """Minus the logits (or log-probabilities) of a strip of rows at a time."""
        stream, w2, count = self._stream, self._copies[self._parity], len(rows.starts) - 1
        row_bytes = 4 * (len(w2.terms) + 8 * self._kernels.padded_hidden)
        size = max(1, min(count, TILE * max(1, RANKING_BYTES // (TILE * row_bytes))))
        batch = _Batch(stream, self._kernels, size, self._width)
        ranked = stream.empty((batch.lines, len(w2.terms)))
        self._set_state(batch, (0, 0, count, size), 0, 0, [0] * 16)
        for number, start in enumerate(range(0, count, size)):
            self._encode(stream, batch, number, rows, None, (None, None))
            if normalise:
                self._normalise(stream, batch, number, w2, None)
            self._kernels.decode(stream, "LOGITS", (batch.state, number), batch.operand, w2, ranked)
            yield (
                slice(start, start + size),
                ranked[: min(size, count - start), : self.settings.items],
            )

    def _encode(
        self,
        stream: Stream,
        batch: _Batch,
        number: int,
        rows: _Rows,
        order: DeviceArray | None,
        marks: tuple[DeviceArray | None, ...],
    ) -> None:
        inputs = (batch.state, number, order, *rows, self._encoder, *marks)
        outputs = (
            batch.piece_sums,
            batch.arrivals,
            batch.hidden,
            batch.input_scales,
            *batch.operand,
        )
        self._kernels.encoder("encode")(
            stream, (batch.lines, TUNE["pieces"]), _THREADS, *inputs, *outputs
        )

    def _normalise(
        self, stream: Stream, batch: _Batch, number: int, w2: Operand, order: DeviceArray | None
    ) -> None:
        where = (batch.state, number)
        self._kernels.decode(stream, "NORMALISER", where, batch.operand, w2, batch.normalisers)
        starts = None if order is None else self._rows.starts
        arguments = (
            order,
            starts,
            batch.normalisers,
            batch.splits,
            batch.operand.terms,
            self._totals,
        )
        join = self._kernels.support("join_normalisers")
        join(stream, (batch.lines * 32 // _THREADS,), _THREADS, *where, *arguments)

    def _set_state(
        self,
        batch: _Batch,
        place: tuple[int, ...],
        noise_key: int,
        noise: float,
        floats: list[float],
    ) -> None:
        """`place` is the step, the position, the rows in all and the rows in a batch."""
        s = self.settings
        noising = (noise_key, int(noise * 2**32), 1 / (1 - noise), s.normalize)
        packed = _STATE.pack(*place, s.items, s.hidden, *noising, *floats)
        self._stream.upload(np.frombuffer(packed, np.uint8), batch.state)

    def _upload(self, matrix: csr_array, keep: np.ndarray | None = None) -> _Rows:
        upload = self._stream.upload
        starts, items = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
        return _Rows(upload(starts), upload(items), None if keep is None else upload(keep))

    def _home(self, name: str) -> DeviceArray:
        """Where a parameter, or a slot of its state such as "W1.v", lives."""
        parameter, _, slot = name.partition(".")
        encoder, decoder = (a[self._slots.index(slot)] for a in (self._encoder, self._decoder))
        weights = len(decoder) - len(self._copies[0].terms)
        return {
            "W1": encoder[:-1],
            "b1": encoder[-1],
            "W2": decoder[:weights],
            "b2": decoder[weights : weights + self.settings.items],
        }[parameter]

    def _arrange(self, plain: DeviceArray, tiled: DeviceArray, to_plain: bool) -> None:
        grid = (self._copies[0].tile_count * self._kernels.chunks,)
        arrange = self._kernels.support("arrange_decoder")
        arrange(self._stream, grid, _THREADS, plain, *plain.shape, tiled, to_plain)

    def _pack(self) -> None:
        pack = self._kernels.support("pack_decoder")
        for copy in self._copies:
            grid = (copy.tile_count * self._kernels.chunks,)
            pack(self._stream, grid, _THREADS, self._decoder, self.settings.items, *copy)
