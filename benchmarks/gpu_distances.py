"""Distances on the GPU beside compiled PyTorch and KeOps. float32, on the device unless stated."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist

import workbench as wb
from benchmarks import timing
from benchmarks.timing import Row, check, gpu_time, wall_time

# An H100's limits: two FP32 instructions for each pair of samples, and the measured copy rate.
PAIRS_PER_SECOND = 132 * 128 * 1.98e9 / 2
BYTES_PER_SECOND = 3.0e12

LARGE = [(8192, 8192, 512), (16384, 16384, 64), (2048, 2048, 8192), (32768, 32768, 16)]
OTHER = [
    (4096, 4096, 256),
    (1024, 1024, 128),
    (1, 1_000_000, 128),
    (32, 1_000_000, 128),
    (64, 64, 1_000_000),
]
AWKWARD = [(5001, 7003, 301), (1_000_000, 10, 100), (300, 300, 24)]
SEARCHES = [(10_000, 200_000, 128), (100_000, 100_000, 16)]
WARPINGS = [(1000, 100), (1024, 128), (1000, 170), (1024, 256), (1000, 301), (512, 512)]
WARPINGS += [(1024, 512, 51), (128, 2048)]


def data(n: int, m: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator("cuda").manual_seed(0)
    x, y = (torch.randn(rows, length, device="cuda", generator=generator) for rows in (n, m))
    return x, y


def sample(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, 8).astype(int)


def check_matrix(result: Any, x: torch.Tensor, y: torch.Tensor, reference: Callable) -> None:
    rows, columns = sample(len(x)), sample(len(y))
    corner = torch.as_tensor(result, device="cuda")[rows][:, columns]
    check(corner.cpu(), reference(x[rows].cpu().numpy(), y[columns].cpu().numpy()))


def compiled_l1() -> Callable:
    torch.compiler.reset()
    return torch.compile(
        lambda x, y: (x[:, None] - y[None]).abs().sum(-1),
        mode="max-autotune-no-cudagraphs",
        dynamic=False,
    )


def matrix_time(x: torch.Tensor, y: torch.Tensor, metric: str) -> float:
    check_matrix(wb.cdist(x, y, metric), x, y, partial(cdist, metric=metric))
    return gpu_time(lambda: wb.cdist(x, y, metric))


def l1_rows(n: int, m: int, length: int) -> Iterator[Row]:
    shape, (x, y) = f"{n} x {m} x {length}", data(n, m, length)
    ours = matrix_time(x, y, "cityblock")
    traffic = 4 * (n * m + (n + m) * length)
    limit = max(n * m * length / PAIRS_PER_SECOND, traffic / BYTES_PER_SECOND)
    note = f"{limit / ours:.0%} of an H100's limit"
    if (n, m, length) in AWKWARD:
        theirs = gpu_time(lambda: torch.cdist(x, y, p=1), repeats=1)
        yield Row(f"L1 {shape}", ours, "torch.cdist", theirs, note)
        return
    peer = compiled_l1() if timing.run_gpu_peers else None
    yield Row(f"L1 {shape}", ours, "compiled PyTorch", peer and gpu_time(lambda: peer(x, y)), note)
    if (n, m, length) == LARGE[0]:
        a, b = x.cpu().numpy(), y.cpu().numpy()
        check_matrix(wb.cdist(a, b, "l1"), x, y, partial(cdist, metric="cityblock"))
        theirs = peer and wall_time(
            lambda: peer(*(torch.from_numpy(v).cuda() for v in (a, b))).cpu()
        )
        hosted = wall_time(lambda: wb.cdist(a, b, "l1"))
        yield Row(f"L1 {shape}, NumPy in and out", hosted, "compiled PyTorch", theirs)
        yield Row(f"L1 {shape}, X against itself", gpu_time(lambda: wb.cdist(x, metric="l1")))
    if (n, m, length) in LARGE:
        for metric in ("euclidean", "chebyshev"):
            seconds = matrix_time(x, y, metric)
            yield Row(f"{metric} {shape}", seconds, note=f"{seconds / ours - 1:+.0%} on L1")


def keops_time(x: torch.Tensor, y: torch.Tensor) -> float | None:
    if not (timing.run_gpu_peers and find_spec("pykeops")):
        return None
    from pykeops.torch import LazyTensor

    def search() -> Any:
        return (LazyTensor(x[:, None]) - LazyTensor(y[None])).abs().sum(-1).Kmin_argKmin(10, dim=1)

    return gpu_time(search, repeats=3)


def search_row(n: int, m: int, length: int) -> Row:
    x, y = data(n, m, length)
    rows = sample(n)
    expected = torch.cdist(x[rows].double(), y.double(), p=1).cpu().numpy()
    distances, indices = (result.get()[rows] for result in wb.knn(x, y, 10, "l1"))
    check(distances, np.sort(expected)[:, :10])
    check(distances, np.take_along_axis(expected, indices, 1))
    ours = gpu_time(lambda: wb.knn(x, y, 10, "l1"))
    note = f"{n * m * length / PAIRS_PER_SECOND / ours:.0%} of an H100's limit"
    return Row(f"10-NN L1 {n} x {m} x {length}", ours, "KeOps", keops_time(x, y), note)


def dtw_row(n: int, length: int, radius: int | None = None) -> Row:
    x, y = data(n, n, length)
    on_cpu = partial(wb.cdist, metric="dtw", radius=radius, dtype="float64", device="cpu")
    check_matrix(wb.cdist(x, y, "dtw", radius=radius), x, y, on_cpu)
    ours = gpu_time(lambda: wb.cdist(x, y, "dtw", radius=radius))
    outside = 0 if radius is None else (length - radius) * (length - radius - 1)
    rate = n * n * (length * length - outside) / ours
    band = "no band" if radius is None else f"radius {radius}"
    return Row(f"DTW {n} x {n} x {length}, {band}", ours, note=f"{rate / 1e12:.2f}e12 cells/s")


def run() -> Iterator[Row]:
    for shape in LARGE + OTHER + AWKWARD:
        yield from l1_rows(*shape)
    for shape in SEARCHES:
        yield search_row(*shape)
    for job in WARPINGS:
        yield dtw_row(*job)
