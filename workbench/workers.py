"""What sweeps and distance jobs share when they run on Dask, which does all the scheduling."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Future, as_completed, get_worker

from workbench.runtime.cpu import thread_count


def checked_client(client: object) -> Client:
    if not isinstance(client, Client):
        raise TypeError(f"client must be a dask.distributed.Client, not {type(client).__name__}")
    return client


def share_cores() -> None:
    """Keeps a worker to its own threads, since others may be running on the same machine."""
    with suppress(ValueError):  # not on a worker
        worker = get_worker()
        if not (os.environ.get("WORKBENCH_THREADS") or worker.address.startswith("inproc:")):
            os.environ["WORKBENCH_THREADS"] = str(worker.state.nthreads)
            thread_count.cache_clear()


@contextmanager
def finishing(client: Client, futures: Sequence[Future]) -> Iterator[Iterator[tuple[int, Any]]]:
    """Each future and its number, as they finish. An error or Ctrl-C cancels the rest."""
    numbers = {future.key: number for number, future in enumerate(futures)}
    try:
        yield ((numbers[done.key], done) for done in as_completed(futures, loop=client.loop))
    finally:
        client.cancel(list(futures))
