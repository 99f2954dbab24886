"""The k smallest values of each row, on the GPU (kernels/topk.cu)."""

from typing import NamedTuple

import numpy as np

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.streams import Stream, c_type, ceil_div

WARP_LIST = 32  # up to this k, a list is one entry in each lane of a warp
_THREADS = 256
_ROUND = 4 * _THREADS  # values that a block reads between two looks at its buffer


class Lists(NamedTuple):
    """For each row, values in rising order with NaN last, and ties by lower index."""

    values: DeviceArray
    indices: DeviceArray  # int64; -1 marks an unfilled place

    @classmethod
    def empty(cls, stream: Stream, rows: int, k: int, dtype: np.dtype) -> "Lists":
        return cls(stream.empty((rows, k), dtype), stream.empty((rows, k), np.int64))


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
    gpu = stream.gpu
    rows, columns = values.shape
    k = into.values.shape[1]
    # A few long rows are cut into pieces, so that the whole card reads them.
    workers = gpu.multiprocessors * (32 if k <= WARP_LIST else 4)
    pieces = max(1, min(workers // rows, columns // max(1024, 16 * k)))
    lists = into if pieces == 1 else Lists.empty(stream, rows, pieces * k, values.dtype)
    span = ceil_div(columns, pieces)
    arguments = (
        *(values, indices, values.stride(0), rows, columns, pieces, span),
        *(first, -rows - 1 if skip is None else skip, *lists, k, merge and pieces == 1),
    )
    real = c_type(values.dtype)
    if k <= WARP_LIST:
        select = gpu.kernel("topk.cu", "select_few", REAL=real)
        select(stream, (ceil_div(rows * pieces, _THREADS // 32),), _THREADS, *arguments)
    else:
        capacity = 1 << (k + min(span, max(k, _ROUND)) + _ROUND - 1).bit_length()
        nbytes = capacity * 2 * values.dtype.itemsize
        fits = nbytes < gpu.shared_bytes
        blocks = rows * pieces if fits else min(rows * pieces, workers, ceil_div(1 << 28, nbytes))
        buffers = None if fits else stream.empty((blocks, nbytes), np.uint8)
        select = gpu.kernel("topk.cu", "select_many", REAL=real)
        select(stream, (blocks,), _THREADS, *arguments, buffers, capacity, shared=nbytes * fits)
    if pieces > 1:
        smallest(stream, lists.values, into, indices=lists.indices, merge=merge)
