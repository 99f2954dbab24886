"""cdist, pdist and knn."""

from typing import Any

from numpy.typing import DTypeLike

from workbench.distances.inputs import checked_k, is_lazy
from workbench.distances.job import Job, matrix_at_once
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
    client: Any = None,
) -> Any:
    """The (n, m) distances from each series of X to each of Y, or of X if Y is left out.

    X, Y: (n, length), (n, channels, length), a list of series, or what read_series returns.
        Host data gives a NumPy array; device data gives a device array; a Dask array gives a
        lazy Dask array.
    metric: cityblock (l1, manhattan), euclidean (l2), sqeuclidean, chebyshev, minkowski (with p),
        cosine, correlation or dtw.
    radius: DTW's band, in samples (30) or as a share of the length ("7%", rounded up).
    normalize: z-normalise each channel of each series first.
    dtype: float32 or float64. By default float32 input stays float32, and the rest is float64.
    out: an array to fill and return, such as a memmap larger than memory.
    progress: show a bar once a job has run for two seconds.
    stream: the CUDA stream to order the work on; by default, that of the input.
    client: a Dask client, whose workers share the job, each on its own `device`.
    """
    chosen = parse_metric(metric, p, radius)
    as_given = client is None and out is None and dtype is None and device is None and not normalize
    if as_given and (result := matrix_at_once(X, Y, chosen, stream)) is not None:
        return result
    with _job(client, X, Y, chosen, normalize, dtype, device, stream, out) as job:
        result = job.matrix(progress)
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
    chosen = parse_metric(metric, p, radius)
    with Job(X, None, chosen, normalize, dtype, device, stream, out) as job:
        result = job.condensed(progress)
    return result if out is None else out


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
    client: Any = None,
) -> tuple[Any, Any]:
    """(distances, indices), each (n, k): the k series of Y nearest to each of X.

    Nearest come first, ties go to the lower index, and NaN comes last. If Y is left out, X is
    searched and no series is its own neighbour. At most 512 MB of the matrix is held at a time.
    The rest is as in cdist.
    """
    chosen = parse_metric(metric, p, radius)
    with _job(client, X, Y, chosen, normalize, dtype, device, stream, None) as job:
        return job.neighbours(checked_k(k, job.y.size, Y is None), Y is None, progress)


def _job(client: Any, X: Any, Y: Any, *options: Any) -> Job:
    if client is None and not (is_lazy(X) or is_lazy(Y)):
        return Job(X, Y, *options)
    from workbench.distances.cluster import ClusterJob

    return ClusterJob(client, X, Y, *options)
