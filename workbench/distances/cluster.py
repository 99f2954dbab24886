"""A distance job as a Dask graph: shards of X and Y, and an ordinary job for each pair of them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import dask.array as da
import distributed
import numpy as np
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from workbench.distances import blocks
from workbench.distances.inputs import is_lazy
from workbench.distances.job import Job
from workbench.distances.metrics import Batch
from workbench.runtime import topk_cpu
from workbench.runtime.cpu import thread_count
from workbench.runtime.interop import device_view
from workbench.runtime.progress import progress_bar
from workbench.runtime.sizes import spans
from workbench.workers import checked_client, finishing, share_cores

Lists = tuple[np.ndarray, np.ndarray]  # the distances and indices of each row's neighbours

_TILES_PER_THREAD = 16  # enough to even out the workers, and few enough for the scheduler
_LISTS_PER_MERGE = 8


class Shard(NamedTuple):
    rows: slice
    series: Delayed


class ClusterJob(Job):
    """Checks the input here, without opening a GPU, and leaves the arithmetic to the workers."""

    def __init__(self, client: Any, X: Any, Y: Any, *options: Any) -> None:
        metric, normalize, dtype, device, stream, out = options
        if stream is not None or any(device_view(a) is not None for a in (X, Y, out)):
            raise ValueError("Dask's workers cannot use this process's device arrays or streams")
        self.lazy = is_lazy(X) or is_lazy(Y)
        if self.lazy and out is not None:
            raise ValueError("a lazy result cannot fill out; use its store or to_zarr method")
        x, y = _unread(X, "X"), None if Y is None or Y is X else _unread(Y, "Y")
        super().__init__(x, y, metric, normalize, dtype, "cpu", None, out)
        self.client = None if client is None else checked_client(client)
        threads = thread_count() if client is None else sum(client.nthreads().values())
        self.tiles = _TILES_PER_THREAD * max(threads, 1)
        self.chunk_bytes = parse_bytes(dask.config.get("array.chunk-size"))
        self.options = (metric, normalize, dtype, device, None)

    def matrix(self, progress: bool) -> Any:
        n, m, symmetric = self.x.size, self.y.size, self.x is self.y
        if self.lazy:
            return self._lazy_matrix() if n and m else da.from_array(self.result((n, m)), -1)
        result = self.result((n, m))
        pairs = product(*self._cut(self.chunk_bytes // 4))
        places = [(x, y) for x, y in pairs if not symmetric or x.rows.start <= y.rows.start]
        tiles = (delayed(self._task(x, y))(x.series, y.series) for x, y in places)
        for number, tile in self._run(tiles, len(places), 2 * self.tiles, progress):
            x, y = places[number]
            result[x.rows, y.rows] = tile
            if symmetric:
                result[y.rows, x.rows] = tile.T
        return result

    def _lazy_matrix(self) -> da.Array:
        (xs, ys), name = self._cut(self.chunk_bytes), f"cdist-{uuid4().hex}"
        layer: dict[Any, Any] = {
            (name, i, j): (np.transpose, (name, j, i))
            if xs is ys and i > j
            else (self._task(x, y), x.series.key, y.series.key)
            for (i, x), (j, y) in product(enumerate(xs), enumerate(ys))
        }
        graph = HighLevelGraph.from_collections(name, layer, [shard.series for shard in xs + ys])
        chunks = [tuple(rows.stop - rows.start for rows, _ in side) for side in (xs, ys)]
        return da.Array(graph, name, chunks, self.dtype)

    def neighbours(self, k: int, skip_own: bool, progress: bool) -> Lists:
        best, indices = np.empty((self.x.size, k), self.dtype), np.empty((self.x.size, k), np.int64)
        wanted = k + skip_own  # a series is dropped from its own list at the end
        xs, ys = self._cut(None, wanted)

        def searches() -> Iterator[Delayed]:
            for x in xs:
                lists = [delayed(self._task(x, y, wanted))(x.series, y.series) for y in ys]
                yield from map(delayed(len), lists)  # ticks for the bar, which keep no list alive
                while len(lists) > 1:
                    groups = spans(len(lists), _LISTS_PER_MERGE)
                    lists = [delayed(_merge)(wanted, *lists[group]) for group in groups]
                yield lists[0]

        steps = len(ys) + 1
        at_once = steps * math.ceil(4 * self.tiles / steps)
        for number, lists in self._run(searches(), len(xs) * steps, at_once, progress):
            if number % steps == len(ys):
                rows = xs[number // steps].rows
                best[rows], indices[rows] = _without_own(lists, rows) if skip_own else lists
        return best, indices

    def _task(self, x: Shard, y: Shard, k: int = 0) -> Callable[[Any, Any], Any]:
        origins = {"X": ("X", x.rows.start), "Y": ("X" if self.x is self.y else "Y", y.rows.start)}
        return partial(_tile, self.options, origins, k)

    def _cut(self, tile_bytes: int | None, k: int = 0) -> tuple[list[Shard], list[Shard]]:
        if not (self.x.size and self.y.size):
            return [], []
        symmetric, shard_bytes = self.x is self.y, self.chunk_bytes // 4
        budget = (blocks.WORK_PER_THREAD, shard_bytes, tile_bytes, self.tiles)
        height, width = blocks.block_shape(*self.layout, symmetric, k, *budget)
        if k:  # its lists must fit too
            height = max(1, min(height, shard_bytes // (8 * k)))
        xs = _shards(self.x, height)
        return xs, xs if symmetric and height == width else _shards(self.y, width)

    def _run(
        self, tasks: Iterator[Delayed], total: int, at_once: int, progress: bool
    ) -> Iterator[tuple[int, Any]]:
        """Numbered results. Going in passes bounds the graph, and what the workers must hold."""
        with progress_bar(total, "tile", progress) as bar:
            for first in range(0, total, at_once):
                batch = list(islice(tasks, at_once))
                if self.client is None:
                    yield from enumerate(dask.compute(*batch), first)
                    bar.update(len(batch))
                    continue
                # Host data goes in the graph, because scattered data is lost with its worker.
                with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
                    futures = self.client.compute(batch)
                with finishing(self.client, futures) as finished:
                    for number, future in finished:
                        yield first + number, future.result()
                        future.release()
                        bar.update()


class _Tile(Job):
    """A worker's part of a job, which warns the client in terms of the whole input."""

    origins: dict[str, tuple[str, int]]

    def _warn(self, name: str, row: int, warn: Callable[..., None] = distributed.warn) -> None:
        name, first = self.origins[name]
        super()._warn(name, first + row, warn)


def _tile(options: tuple[Any, ...], origins: dict[str, Any], k: int, x: Any, y: Any) -> Any:
    """The distances between two shards, or with k > 0 their lists of neighbours."""
    share_cores()
    with _Tile(x, y, *options) as job:
        job.origins = origins
        if not k:
            return np.asarray(job.matrix(progress=False))
        best, indices = job.neighbours(min(k, job.y.size), skip_own=False, progress=False)
        return np.asarray(best), np.asarray(indices) + origins["Y"][1]


def _merge(k: int, *parts: Lists) -> Lists:
    """The parts come in the order of their shards, so a tie goes to the lower index."""
    share_cores()
    values, indices = map(np.hstack, zip(*parts, strict=True))
    best, places = topk_cpu.smallest(values, min(k, values.shape[1]))
    return best, np.take_along_axis(indices, places, axis=1)


def _without_own(lists: Lists, rows: slice) -> list[np.ndarray]:
    keep = lists[1] != np.arange(rows.start, rows.stop)[:, None]
    keep[keep.all(axis=1), -1] = False  # duplicates or NaN crowded the series out of its own list
    return [part[keep].reshape(len(keep), -1) for part in lists]


def _unread(data: Any, name: str) -> Any:
    if is_lazy(data) and math.isnan(data.size):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes()")
    return Batch(data) if is_lazy(data) else data


def _shards(batch: Batch, height: int) -> list[Shard]:
    if not is_lazy(batch.values):
        cuts = spans(batch.size, height)
        return [Shard(rows, delayed(partial(Batch, *batch.rows(rows)))()) for rows in cuts]
    stored = batch.values.chunksize[0]
    height = height // stored * stored or height  # so that a stored chunk goes to one shard
    parts = batch.values.rechunk((height, -1, -1), method="tasks").to_delayed().ravel()
    return list(map(Shard, spans(batch.size, height), parts))
