"""A set of time series, with whatever the file said about each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class SeriesSet:
    """Series as one array, (n, L) or (n, channels, L), with NaN after the end of a short one.

    `lengths` defaults to what comes before each series' trailing NaN. `labels` and `ids` are
    arrays or None. `notes` says how a file was read.
    """

    def __init__(
        self,
        values: ArrayLike,
        lengths: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        array = np.asarray(values)
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            rule = "series must be real numbers, shaped (n, L) or (n, channels, L), and not empty"
            raise ValueError(f"{rule}; got {array.dtype} shaped {array.shape}")
        count, longest = len(array), array.shape[-1]
        if lengths is None:
            known = ~np.isnan(array).reshape(count, -1, longest).all(axis=1)
            lengths = np.where(known.any(axis=1), longest - known[:, ::-1].argmax(axis=1), 0)
        self.lengths = np.asarray(lengths, np.int64)
        self.labels = None if labels is None else np.asarray(labels)
        self.ids = None if ids is None else np.asarray(ids)
        for name in ("lengths", "labels", "ids"):
            if (column := getattr(self, name)) is not None and column.shape != (count,):
                raise ValueError(f"{count} series, but {name} of shape {column.shape}")
        if len(odd := np.flatnonzero((self.lengths < 1) | (self.lengths > longest))):
            raise ValueError(f"series {odd[0]} has {self.lengths[odd[0]]} of {longest} values")
        self.values = np.ascontiguousarray(array[..., : self.lengths.max()])
        self.notes = list(notes)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        span = " to ".join(map(str, sorted({self.lengths.min(), self.lengths.max()})))
        channels = f", {self.values.shape[1]} channels" if self.values.ndim == 3 else ""
        shape = f"{len(self):,} series of length {span}{channels}, {self.values.dtype}"
        return f"SeriesSet({'; '.join([shape, *self.notes])})"


def pad(series: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """(values, lengths) from each series' list of channels. A single channel gets no axis."""
    channels = sorted({len(one) for one in series})
    if len(channels) != 1:
        raise ValueError(f"the series differ in their number of channels: {channels}")
    lengths = np.array([max(map(len, one)) for one in series])
    values = np.full((len(series), channels[0], lengths.max()), np.nan)
    for rows, one in zip(values, series):
        for row, channel in zip(rows, one):
            row[: len(channel)] = channel
    return (values[:, 0] if channels == [1] else values), lengths
