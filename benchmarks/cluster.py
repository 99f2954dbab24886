"""How a kNN and a sweep scale over CPU workers of one thread, and a kNN beyond their memory."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import workbench as wb
from benchmarks.timing import Row, check

OPTIONS = {"metric": "l1", "device": "cpu", "progress": False}
WORKER_BYTES = 600_000_000


@contextmanager
def start(workers: int, **options: Any) -> Iterator[Client]:
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            env={"WORKBENCH_THREADS": "1"},
            silence_logs=logging.ERROR,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    begun = time.perf_counter()
    return call(), time.perf_counter() - begun


def spacing(x: np.ndarray, y: np.ndarray, k: int) -> dict[str, float]:
    return {"distance": wb.knn(x, y, k, **OPTIONS)[0][:, -1].mean()}


def warm_up() -> None:
    series = np.ones((99, 128), np.float32)
    wb.sweep(spacing, {"k": [1]}, {"x": series, "y": series}, progress=False)


def scaling_rows() -> Iterator[Row]:
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((n, 128), np.float32) for n in (32_000, 50_000))
    grid, inputs = {"k": range(1, 33)}, {"x": x[:2000], "y": y[:16_000]}
    jobs = {
        f"10-NN L1 {len(x)} x {len(y)} x 128": partial(wb.knn, x, y, 10, **OPTIONS),
        "Sweep of 32 kNN settings": partial(wb.sweep, spacing, grid, inputs, progress=False),
    }
    expected = {work: job() for work, job in jobs.items()}
    counts = [8, 2, 1] if (os.cpu_count() or 1) >= 16 else [2, 1]
    seconds = {}
    with start(counts[0]) as client:
        client.run(warm_up)
        wb.knn(x[:4000], y, 10, client=client, **OPTIONS)
        for count in counts:
            client.cluster.scale(count)
            while len(client.nthreads()) > count:
                time.sleep(0.05)
            for work, job in jobs.items():
                result, seconds[work, count] = timed(partial(job, client=client))
                check(result, expected[work], rtol=0)
                for many in counts[:-1] if count == 1 else ():
                    yield Row(
                        f"{work}, {many} workers", seconds[work, many], "one", seconds[work, 1]
                    )


def zarr_row() -> Row:
    import zarr

    chunk, chunks, length = 16_384, 430, 128
    queries = np.random.default_rng(0).standard_normal((chunks, length), np.float32)
    planted = np.arange(chunks) * (chunk + 1)
    with tempfile.TemporaryDirectory() as folder:
        shape = (chunks * chunk, length)
        stored = zarr.create_array(folder, shape=shape, chunks=(chunk, length), dtype="float32")
        for number, query in enumerate(queries):  # each chunk holds one query among distant rows
            block = np.full((chunk, length), 9, np.float32)
            block[number] = query
            stored.blocks[number] = block
        with start(2, memory_limit=WORKER_BYTES) as client:
            processes = client.run(os.getpid)
            search = partial(wb.knn, queries[::16], da.from_zarr(folder), 10, **OPTIONS)
            (_, indices), seconds = timed(partial(search, client=client))
            assert client.run(os.getpid) == processes, "a worker was restarted"
    check(indices[:, 0], planted[::16], rtol=0)
    note = f"{stored.nbytes / (2 * WORKER_BYTES):.1f} times the memory of 2 workers; none restarted"
    return Row(f"10-NN L1 among {stored.nbytes / 1e9:.1f} GB in Zarr", seconds, note=note)


def run() -> Iterator[Row]:
    yield from scaling_rows()
    if find_spec("zarr"):
        yield zarr_row()
