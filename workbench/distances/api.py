"""cdist, pdist and knn."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from workbench.distances.job import Job
from workbench.distances.metrics import parse_metric


def cdist(
    X: Any,
    Y: Any = None,
    metric: str = "euclidean",
    *,
    p: float = 2,
    radius: int | str | None = None,
    normalize: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
    progress: bool = True,
    stream: object = None,
    device: str | None = None,
) -> Any:
    """The (n, m) distances from each series of X to each of Y, or of X if Y is left out.

    X, Y: (n, length), (n, channels, length), a list of series, or what read_series returns.
        Host data gives a NumPy array; device data gives a device array.
    metric: cityblock (l1, manhattan), euclidean (l2), sqeuclidean, chebyshev, minkowski (with p),
        cosine, correlation or dtw.
    radius: DTW's band, in samples (30) or as a share of the length ("7%", rounded up).
    normalize: z-normalise each channel of each series first.
    dtype: float32 or float64. By default float32 input stays float32, and the rest is float64.
    out: an array to fill and return, such as a memmap larger than memory.
    progress: show a bar once a job has run for two seconds.
    stream: the CUDA stream to order the work on; by default, that of the input.
    """
    with Job(X, Y, parse_metric(metric, p, radius), normalize, dtype, device, stream, out) as job:
        result = job.result((job.x.size, job.y.size))
        symmetric = job.x is job.y
        for rows, columns, x, y in job.blocks(progress, triangle=symmetric, in_place=job.on_device):
            block = result if (x.size, y.size) == result.shape else result[rows, columns]
            mirror = block if x is y else result[columns, rows] if symmetric else None
            job.backend.distances(x, y, job.metric, block, mirror)
    return result if out is None else out


def pdist(
    X: Any,
    metric: str = "euclidean",
    *,
    p: float = 2,
    radius: int | str | None = None,
    normalize: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
    progress: bool = True,
    stream: object = None,
    device: str | None = None,
) -> Any:
    """The distances between the series of X, in SciPy's condensed form. Arguments are cdist's."""
    with Job(
        X, None, parse_metric(metric, p, radius), normalize, dtype, device, stream, out
    ) as job:
        n = job.x.size
        result = job.result((n * (n - 1) // 2,))
        for rows, columns, x, y in job.blocks(progress, triangle=True):
            block = job.empty((x.size, y.size), job.dtype)
            job.backend.distances(x, y, job.metric, block, block if x is y else None)
            if job.on_device:
                job.backend.condense(block, result, n, rows.start, columns.start)
            else:
                _condense(block, result, n, rows.start, columns.start)
    return result if out is None else out


def _condense(block: np.ndarray, result: np.ndarray, n: int, top: int, left: int) -> None:
    """Copies the part of a block that lies above the diagonal to its condensed place."""
    for row, values in enumerate(block, top):
        first = max(left, row + 1)
        start = row * (2 * n - row - 3) // 2 + first - 1
        above = values[first - left :]
        result[start : start + len(above)] = above


def knn(
    X: Any,
    Y: Any = None,
    k: int = 5,
    metric: str = "euclidean",
    *,
    p: float = 2,
    radius: int | str | None = None,
    normalize: bool = False,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    stream: object = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """(distances, indices), each (n, k): the k series of Y nearest to each of X.

    Nearest come first, ties go to the lower index, and NaN comes last. If Y is left out, X is
    searched and no series is its own neighbour. The matrix is never held. The rest is as in cdist.
    """
    with Job(X, Y, parse_metric(metric, p, radius), normalize, dtype, device, stream) as job:
        if not isinstance(k, Integral) or isinstance(k, bool):
            raise TypeError(f"k must be a whole number, not {k!r}")
        candidates = job.y.size - (Y is None)
        if not 1 <= k <= candidates:
            others = "other series in X" if Y is None else "series in Y"
            raise ValueError(f"k must be from 1 to the {max(candidates, 0)} {others}, not {k}")
        shape = (job.x.size, int(k))
        best, indices = job.empty(shape, job.dtype), job.empty(shape, np.int64)
        for rows, columns, x, y in job.blocks(progress, in_place=True, k=int(k)):
            skip = rows.start if Y is None else None
            job.backend.nearest(x, y, job.metric, best[rows], indices[rows], columns.start, skip)
    return best, indices
