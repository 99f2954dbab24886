"""A sweep's settings as tasks on Dask's workers."""

from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any
from uuid import uuid4

from distributed import KilledWorker, WorkerPlugin, get_worker

from workbench.workers import checked_client, finishing, share_cores


class Experiment(WorkerPlugin):
    """The function and its inputs. Dask hands a plugin once to every worker, even a later one."""

    def __init__(self, trial: Callable[[Any], Any]) -> None:
        self.trial = trial


def spread(
    client: Any, trial: Callable[[Any], Any], settings: Mapping[int, Any]
) -> Generator[tuple[int, Any], None, None]:
    """Each setting's number and result, as they finish."""
    client, name = checked_client(client), f"sweep-{uuid4().hex}"
    rounds = [list(settings)] if settings else []
    try:
        if settings:
            client.register_plugin(Experiment(trial), name)
        for numbers in rounds:
            # As partials, so that Dask does not look inside the settings for tasks of its own.
            calls = [partial(_run, name, settings[number]) for number in numbers]
            futures = client.map(call, calls, key="sweep", pure=False)
            with finishing(client, futures) as finished:
                for place, future in finished:
                    if not isinstance(future.exception(), KilledWorker):
                        yield numbers[place], future.result()
                    elif len(numbers) > 1:  # Dask blames all that the worker held; try it alone
                        rounds.append([numbers[place]])
                    else:
                        yield numbers[0], {"error": "KilledWorker: it crashed or ran out of memory"}
    finally:
        with suppress(Exception):  # it never arrived, or a worker is just now dying
            client.unregister_worker_plugin(name)


def _run(name: str, setting: Any) -> Any:
    share_cores()
    experiment: Any = get_worker().plugins[name]
    return experiment.trial(setting)
