"""Turns what users pass as X and Y into batches, or says why it cannot."""

import sys
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from workbench.distances.metrics import Batch, Metric
from workbench.runtime import DeviceArray
from workbench.runtime.interop import device_view, host_view

# The kernels count series, and the samples of one series, in 32 bits.
MOST_SERIES = 2_000_000_000
MOST_SAMPLES = 250_000_000

FLOATS = _FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_EXACT_INTEGERS = 2**53
_NOT_NUMBERS = dict.fromkeys("SUT", "text") | {"O": "text, None or other objects"}


def is_lazy(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def as_batch(data: Any, name: str) -> Batch:
    """A view shaped (n, channels, length), still in the caller's type and strides."""
    lengths = None
    values: Any = data if type(data) is np.ndarray else device_view(data)
    if values is None:
        values, lengths = _host_values(data, name)
    dtype, shape = values.dtype, values.shape
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        kind = _NOT_NUMBERS.get(dtype.kind, dtype.name)
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, not {kind}")
    if len(shape) == 2:
        is_dense = type(values) is DeviceArray and not values.strides  # for which this is quicker
        values = values.reshape((shape[0], 1, shape[1])) if is_dense else values[:, None]
    elif len(shape) != 3:
        raise ValueError(
            f"{name} must be (series, length) or (series, channels, length), not {shape}"
            + (f"; for a single series, pass {name}[None]" if len(shape) == 1 else "")
        )
    count, channels, length = values.shape
    if channels * length == 0 or (lengths is not None and not lengths.all()):
        raise ValueError(f"{name} holds a series with no samples")
    if count > MOST_SERIES or channels * length > MOST_SAMPLES:
        raise ValueError(
            f"{name} is too large: the limit is {MOST_SERIES:,} series of {MOST_SAMPLES:,} samples"
        )
    if lengths is not None and count and lengths.min() == lengths.max():
        return Batch(values[:, :, : lengths[0]])
    return Batch(values, lengths)


def _host_values(data: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    if type(data) is Batch:
        return data
    if hasattr(data, "lengths") and hasattr(data, "labels"):  # from read_series
        return data.values, np.asarray(data.lengths, np.int32)
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray()")
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return _frame_values(data, name), None
    if pandas and isinstance(data, pandas.Series) and data.dtype == object:
        data = list(data)
    if isinstance(data, list | tuple) and data:
        return _stack([*map(_unmasked, data)], name)
    return _unmasked(data), None


def _unmasked(data: Any) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    return host_view(data)


def _frame_values(frame: Any, name: str) -> np.ndarray:
    for dtype in set(frame.dtypes):
        if dtype.kind not in "fiub":
            column = frame.columns[frame.dtypes == dtype][0]
            raise TypeError(
                f"{name} must hold numbers, but column {column!r} holds text or {dtype}"
            )
    values = frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan) if values.dtype == object else values


def _stack(series: list[np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray | None]:
    shapes = {one.shape for one in series}
    if len(shapes) == 1:
        return np.array(series), None
    if () in shapes or len({shape[:-1] for shape in shapes}) > 1:
        raise ValueError(f"the series of {name} must all have the same number of channels")
    lengths = np.array([one.shape[-1] for one in series], np.int32)
    dtype = np.result_type(*{one.dtype for one in series})
    values = np.zeros((len(series), *series[0].shape[:-1], lengths.max()), dtype)
    for row, one in zip(values, series, strict=True):
        row[..., : one.shape[-1]] = one
    return values, lengths


def check_comparable(x: Batch, y: Batch, metric: Metric) -> None:
    (_, x_channels, x_length), (_, y_channels, y_length) = x.values.shape, y.values.shape
    if x_channels != y_channels:
        raise ValueError(f"X has {x_channels} channel(s) but Y has {y_channels}")
    if metric.kind == "dtw" or (x_length == y_length and x.lengths is y.lengths is None):
        return
    cure = "only metric='dtw' compares series of unequal length"
    for name, lengths in (("X", x.lengths), ("Y", y.lengths)):
        if lengths is not None:
            raise ValueError(f"{name} has lengths from {lengths.min()} to {lengths.max()}; {cure}")
    raise ValueError(f"lengths differ: {x_length} in X and {y_length} in Y; {cure}")


def checked_k(k: object, candidates: int, skip_own: bool) -> int:
    if not isinstance(k, Integral) or isinstance(k, bool):
        raise TypeError(f"k must be a whole number, not {k!r}")
    if not 1 <= int(k) <= candidates - skip_own:
        others = "other series in X" if skip_own else "series in Y"
        raise ValueError(
            f"k must be from 1 to the {max(candidates - skip_own, 0)} {others}, not {k}"
        )
    return int(k)


def working_dtype(x: Batch, y: Batch, requested: DTypeLike | None) -> np.dtype:
    """float32 if both sides are floats that fit it, else float64. Only `requested` narrows."""
    if requested is not None:
        dtype = np.dtype(requested)
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be float32 or float64, not {dtype}")
        return dtype
    dtype = _FLOAT32
    for values in (x.values,) if x is y else (x.values, y.values):
        kind, wide = values.dtype.kind, values.dtype.itemsize == 8
        if wide or kind != "f":
            dtype = _FLOAT64
        if wide and kind != "f" and values.size and not is_lazy(values):  # its tiles check
            _check_exact(values)
    return dtype


def _check_exact(integers: np.ndarray | DeviceArray) -> None:
    values = np.asarray(integers)
    if max(int(values.max()), -int(values.min())) > _EXACT_INTEGERS:
        raise ValueError(
            "integers beyond 2**53 do not fit float64 exactly; "
            "subtract an offset, or pass dtype='float64' to round them"
        )
