"""Matches a DataFrame's columns to those that a network was trained on."""

from typing import Any

import pandas as pd

from workbench.io.text import sample


def column_names(data: Any) -> list[str] | None:
    is_named = isinstance(data, pd.DataFrame) and data.columns.inferred_type == "string"
    return data.columns.tolist() if is_named and data.columns.is_unique else None


def arranged(data: Any, columns: list[str] | None) -> Any:
    """The same columns go by name, and others by position."""
    if not columns or not (names := column_names(data)) or names == columns:
        return data
    known = set(columns)
    if known == set(names):
        return data[columns]
    if any(name != wanted and name in known for name, wanted in zip(names, columns)):
        odd = sample(sorted(known ^ set(names)))
        raise ValueError(f"this data and the training data differ in the columns {odd}")
    return data
