"""A catalogue's ids as JSON, for a checkpoint."""

import json
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from workbench.training.checkpoint import as_tuples

# The types that JSON lacks, each of which is kept as its name and its text.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "UUID": UUID,
    "Decimal": Decimal,
    "date": date.fromisoformat,
    "Timestamp": pd.Timestamp,
}


def pack(ids: pd.Index) -> np.ndarray:
    """As an array, since a file's header is limited to 100 MB."""
    return np.frombuffer(json.dumps(ids.tolist(), default=_named).encode(), np.uint8)


def unpack(content: np.ndarray) -> pd.Index:
    ids = json.loads(content.tobytes(), object_hook=lambda id: _PARSERS[id["type"]](id["text"]))
    return pd.Index([*map(as_tuples, ids)], tupleize_cols=False)


def _named(id: Any) -> Any:
    if isinstance(id, np.number | np.bool_):
        return id.item()
    if (kind := type(id).__name__) not in _PARSERS:
        kinds = ", ".join(["numbers", "text", "tuples", *_PARSERS])
        raise TypeError(f"a checkpoint cannot hold item ids of type {kind}, only {kinds}")
    return {"type": kind, "text": str(id)}
