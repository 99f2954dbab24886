"""Running one experiment over a grid of settings."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from workbench.runtime.progress import progress_bar
from workbench.training.sweep_file import SweepFile

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
Values = Mapping[str, Any]


def sweep(
    function: Callable[..., Values],
    grid: Grid,
    inputs: Values | None = None,
    path: str | os.PathLike[str] | None = None,
    client: Any = None,
    *,
    progress: bool = True,
    callback: Callable[[Values], object] | None = None,
) -> pd.DataFrame:
    """Calls `function(**inputs, **setting)` for each setting; a row holds it and the dict returned.

    `grid` maps names to values, of which every combination is tried, or lists the settings.
    A result that would hide a setting, such as `loss`, becomes `loss_result`.
    A setting that raises gets its message in an `error` column, and the others go on.
    Ctrl-C returns the rows that are done.

    path: a file that keeps each row as it finishes, so that a rerun does only the missing ones.
    client: a Dask client, whose workers share the settings.
    progress: show a bar once the sweep has run for two seconds.
    callback: is given each new row as it finishes.
    """
    if not (callable(function) and (callback is None or callable(callback))):
        raise TypeError("function and callback must be functions, not the results of calling them")
    settings, inputs = _settings(grid), dict(inputs or {})
    file = None if path is None else SweepFile(path, function, inputs, settings)
    results = file.read() if file else {}
    missing = {number: one for number, one in enumerate(settings) if number not in results}
    trial = partial(_attempt, function, inputs)
    arrivals = ((number, trial(setting)) for number, setting in missing.items())
    if client is not None:
        from workbench.training.sweep_cluster import spread

        arrivals = spread(client, trial, missing)
    bar = progress_bar(len(settings), "setting", progress, done=len(results))
    try:
        with bar, closing(arrivals):
            for number, result in arrivals:
                results[number] = file.append(number, result) if file else result
                bar.update()
                if callback:
                    callback({**settings[number], **results[number]})
    except KeyboardInterrupt:
        warnings.warn(
            f"interrupted with {len(results)} of {len(settings)} settings done", stacklevel=2
        )
    table = pd.DataFrame(rows := [{**settings[n], **results[n]} for n in sorted(results)])
    for name in {name for one in settings for name in one if one[name] is None} & {*table}:
        table[name] = pd.Series([row.get(name) for row in rows], dtype=object)  # or 3 becomes 3.0
    return table


def _attempt(function: Callable[..., Values], inputs: Values, setting: Values) -> Values:
    try:
        result = function(**inputs, **setting)
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    if not isinstance(result, Mapping):
        raise TypeError(f"the function must return a dict, not {type(result).__name__}")
    return {key if setting.get(key, x) is x else f"{key}_result": x for key, x in result.items()}


def _settings(grid: Grid) -> list[Mapping[str, Any]]:
    if not isinstance(grid, Mapping):
        settings = list(grid)
        if not all(isinstance(setting, Mapping) for setting in settings):
            raise TypeError("grid must be a dict of lists or a list of dicts")
        return settings
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
