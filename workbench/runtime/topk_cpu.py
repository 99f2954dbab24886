"""The k smallest of each row on the CPU: ties by lower index, NaN last.

A row's running list is a heap with its worst entry at the end. A sorted list is such a heap, so a
finished list can take further candidates. An unfilled place holds NaN and index -1.
"""

import numpy as np

from workbench.jit import cached_njit
from workbench.runtime.cpu import run_parallel, thread_count, timed
from workbench.runtime.cpu_vectors import helper
from workbench.runtime.sizes import ceil_div, spans

_GROUP = 32  # candidates dismissed by one vectorised test
_VALUES_PER_TASK = 1 << 18


@helper
def _precedes(value: float, index: int, other: float, other_index: int) -> bool:
    if value < other or value > other:
        return value < other
    if np.isnan(value) != np.isnan(other):
        return np.isnan(other)
    return bool(np.uint64(index) < np.uint64(other_index))  # unsigned, so that -1 comes last


@helper
def _replace_worst(
    best: np.ndarray, indices: np.ndarray, size: int, value: float, index: int
) -> None:
    """Puts an entry in place of the worst, in the heap made of the list's last `size` places."""
    k = len(best)
    place = k - 1
    while 2 * place >= 2 * k - size:
        child = 2 * place - k
        if child > k - size:
            child -= _precedes(best[child], indices[child], best[child - 1], indices[child - 1])
        if not _precedes(value, index, best[child], indices[child]):
            break
        best[place], indices[place] = best[child], indices[child]
        place = child
    best[place], indices[place] = value, index


@cached_njit(nogil=True)
def offer(values: np.ndarray, best: np.ndarray, indices: np.ndarray, first: int, skip: int) -> None:
    """Offers values[i, j] to list i under index first + j, unless that index is skip + i.

    Successive calls must come in rising `first`.
    """
    n, m = values.shape
    for i in range(n):
        row, heap, heap_indices = values[i], best[i], indices[i]
        for start in range(0, m, _GROUP):
            worst = heap[-1]
            if start + _GROUP <= m:
                dismissed = True
                for j in range(_GROUP):
                    dismissed &= row[np.uint64(start + j)] >= worst
                if dismissed:
                    continue
            for j in range(start, min(start + _GROUP, m)):
                value, index = row[np.uint64(j)], first + j
                if value >= worst or index == skip + i:
                    continue
                if _precedes(value, index, worst, heap_indices[-1]):
                    _replace_worst(heap, heap_indices, len(heap), value, index)
                    worst = heap[-1]


@cached_njit(nogil=True)
def sort(best: np.ndarray, indices: np.ndarray) -> None:
    """Turns each heap into a sorted list."""
    n, k = best.shape
    for i in range(n):
        heap, heap_indices = best[i], indices[i]
        for place in range(k - 1):
            value, index = heap[place], heap_indices[place]
            heap[place], heap_indices[place] = heap[-1], heap_indices[-1]
            _replace_worst(heap, heap_indices, k - 1 - place, value, index)
        for place in range(k // 2):
            other = k - 1 - place
            heap[place], heap[other] = heap[other], heap[place]
            heap_indices[place], heap_indices[other] = heap_indices[other], heap_indices[place]


def row_spans(n: int, m: int) -> list[slice]:
    """Shares n rows of m values among the threads, where that is worth waking them."""
    return spans(n, max(ceil_div(n, 4 * thread_count()), _VALUES_PER_TASK // max(m, 1), 1))


def select(
    values: np.ndarray,
    best: np.ndarray,
    indices: np.ndarray,
    first: int,
    skip: int,
    *,
    finish: bool,
    threaded: bool,
) -> None:
    """`offer`, then `sort` if these are the last candidates, perhaps on all threads."""

    def task(rows: slice) -> None:
        offer(values[rows], best[rows], indices[rows], first, skip + rows.start)
        if finish:
            sort(best[rows], indices[rows])

    run_parallel(task, row_spans(*values.shape) if threaded else [slice(0, len(values))])


@timed("top_k")
def smallest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k smallest values of each row of a float matrix, in order, and their columns."""
    values = np.ascontiguousarray(values)
    n, m = values.shape
    if not 1 <= k <= m:
        raise ValueError(f"k must be between 1 and {m}, not {k}")
    best, indices = np.full((n, k), np.nan, values.dtype), np.full((n, k), -1, np.int64)
    select(values, best, indices, 0, -n, finish=True, threaded=True)
    return best, indices
