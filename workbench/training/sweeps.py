"""Running one experiment over a grid of settings."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

import pandas as pd

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


def sweep(
    function: Callable[..., Mapping[str, Any]], grid: Grid, inputs: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Calls `function(**inputs, **setting)` for each setting; a row holds it and the dict returned.

    `grid` maps names to values, of which every combination is tried, or lists the settings.
    A setting that raises gets its message in an `error` column, and the others go on.
    """
    inputs = inputs or {}
    rows = []
    for setting in _settings(grid):
        try:
            result = function(**inputs, **setting)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        if not isinstance(result, Mapping):
            raise TypeError(f"the function must return a dict, not {type(result).__name__}")
        rows.append({**setting, **result})
    return pd.DataFrame(rows)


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
