"""The k smallest values of each row, on the GPU (kernels/topk.cu)."""

from typing import NamedTuple

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.sizes import ceil_div
from workbench.runtime.streams import Stream, c_type

WARP_LIST = 32  # up to this k, a list is one entry in each lane of a warp
_THREADS = 256
_ROUND = 4 * _THREADS  # values that a block reads between two looks at its buffer
_RUN = 512
_SORTED_AT_ONCE = 1 << 24  # values, which bounds the scratch memory of a merge sort


class Lists(NamedTuple):
    """For each row, values in rising order with NaN last, and ties by lower index."""

    values: DeviceArray
    indices: DeviceArray  # int64; -1 marks an unfilled place

    @classmethod
    def empty(cls, stream: Stream, rows: int, k: int, dtype: np.dtype) -> "Lists":
        return cls(stream.empty((rows, k), dtype), stream.empty((rows, k), np.int64))

    def rows(self, span: slice) -> "Lists":
        return Lists(self.values[span], self.indices[span])


class _Source(NamedTuple):
    values: DeviceArray
    indices: DeviceArray | None
    first: int
    skip: int | None


def smallest(
    stream: Stream,
    values: DeviceArray,
    into: Lists,
    *,
    indices: DeviceArray | None = None,
    first: int = 0,
    skip: int | None = None,
    merge: bool = False,
) -> None:
    """Column j has index first + j, unless `indices` gives each value's own.

    Row i passes over index skip + i. With `merge`, the entries already in `into` compete too.
    """
    (rows, columns), k = values.shape, into.values.shape[1]
    if _buffer_bytes(k, columns, values.dtype) >= stream.gpu.shared_bytes:
        for top in range(0, rows, step := max(1, _SORTED_AT_ONCE // max(columns, k))):
            part = slice(top, top + step)
            source = _Source(
                values[part], indices and indices[part], first, skip if skip is None else skip + top
            )
            _merge_sort(stream, source, into.rows(part), merge)
        return
    # A few long rows are cut into pieces, so that the whole card reads them.
    workers = stream.gpu.multiprocessors * (32 if k <= WARP_LIST else 4)
    pieces = max(1, min(workers // rows, columns // max(1024, 16 * k)))
    source = _Source(values, indices, first, skip)
    if pieces == 1:
        _select(stream, source, 1, into, merge)
    else:
        lists = Lists.empty(stream, rows, pieces * k, values.dtype)
        _select(stream, source, pieces, lists, merge=False)
        smallest(stream, lists.values, into, indices=lists.indices, merge=merge)


def _buffer_bytes(k: int, columns: int, dtype: np.dtype) -> int:
    """Room for a list, about as many entries again, and a round; the sort needs a power of two."""
    entries = k + min(columns, max(k, _ROUND)) + _ROUND
    return 2 * dtype.itemsize << (entries - 1).bit_length()


def _select(stream: Stream, source: _Source, pieces: int, into: Lists, merge: bool) -> None:
    """`into` gets the list of each piece of each row."""
    values, indices, first, skip = source
    (rows, columns), k = values.shape, into.values.shape[1] // pieces
    span, real = ceil_div(columns, pieces), c_type(values.dtype)
    layout = (values.stride(0), rows, columns, pieces, span)
    own = -rows - 1 if skip is None else skip
    arguments = (values, indices, *layout, first, own, *into, k, merge)
    if k <= WARP_LIST:
        select = stream.gpu.kernel("topk.cu", "select_few", REAL=real)
        select(stream, (ceil_div(rows * pieces, _THREADS // 32),), _THREADS, *arguments)
    else:
        nbytes = _buffer_bytes(k, span, values.dtype)
        capacity = nbytes // (2 * values.dtype.itemsize)
        select = stream.gpu.kernel("topk.cu", "select_many", REAL=real)
        select(stream, (rows * pieces,), _THREADS, *arguments, capacity, shared=nbytes)


def _merge_sort(stream: Stream, source: _Source, into: Lists, merge: bool) -> None:
    """Sorts short runs, then merges them in pairs, keeping the first k of each."""
    (rows, columns), dtype, k = source.values.shape, source.values.dtype, into.values.shape[1]
    merge_runs = stream.gpu.kernel("topk.cu", "merge_runs", REAL=c_type(dtype))

    def halve(lists: Lists, runs: int, length: int, merged: Lists) -> None:
        pairs = ceil_div(runs, 2)
        grid, kept = ceil_div(rows * 2 * pairs * length, _THREADS), merged.values.shape[1] // pairs
        merge_runs(stream, (grid,), _THREADS, *lists, rows, runs, length, *merged, kept)

    runs, length = ceil_div(columns, _RUN), _RUN
    lists = Lists.empty(stream, rows, runs * length, dtype)
    _select(stream, source, runs, lists, merge=False)
    while runs > 1 or length != k:
        merged = Lists.empty(stream, rows, ceil_div(runs, 2) * min(2 * length, k), dtype)
        halve(lists, runs, length, merged)
        lists, runs, length = merged, ceil_div(runs, 2), min(2 * length, k)
    if not merge:
        for found, target in zip(lists, into, strict=True):
            stream.copy(found, target)
        return
    both = Lists.empty(stream, rows, 2 * k, dtype)
    for found, earlier, side_by_side in zip(lists, into, both, strict=True):
        stream.copy(found, side_by_side[:, :k])
        stream.copy(earlier, side_by_side[:, k:])
    halve(both, 2, k, into)
