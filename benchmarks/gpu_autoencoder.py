"""The autoencoder on the GPU, on synthetic data of MovieLens-20M's shape, beside compiled PyTorch.

Ours is timed through fit(), over whole epochs. The peer is compiled with its gradients written out
and replayed as a CUDA graph, on one batch that stays on the device, which flatters it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

import workbench as wb
from benchmarks import timing
from benchmarks.timing import Row, check, gpu_time, graphed, wall_time

VARIANTS: dict[str, dict[str, Any]] = {
    "mixed": {},
    "float32": {"precision": "float32"},
    "Adam": {"optimizer": wb.Adam(0.001, weight_decay=1e-4)},
    "multinomial": {"loss": "multinomial"},
    **{f"hidden {hidden}": {"hidden": hidden} for hidden in (64, 200, 512)},
    **{f"batch {size}": {"batch_size": size} for size in (64, 4096)},
}


def typical_batch(matrix: csr_array, size: int) -> csr_array:
    starts = np.arange(0, matrix.shape[0] - size, size)
    entries = matrix.indptr[starts + size] - matrix.indptr[starts]
    start = starts[np.argsort(entries)[len(entries) // 2]]
    return matrix[start : start + size]


def peer_step(settings: dict[str, Any], batch: csr_array) -> Callable[[], Any]:
    size, hidden, optimizer = batch.shape[0], settings["hidden"], settings["optimizer"]
    items = -(-batch.shape[1] // 64) * 64  # padded, as cuBLAS prefers
    low = torch.bfloat16 if settings["precision"] == "mixed" else torch.float32
    rows, columns = (torch.tensor(index, device="cuda").long() for index in batch.nonzero())
    target = torch.zeros(size, items, dtype=torch.bool, device="cuda")
    target[rows, columns] = True
    counts = target.sum(1, keepdim=True)
    shapes = [(items, hidden), (hidden,), (hidden, items), (items,)]
    w1, b1, w2, b2 = weights = [0.01 * torch.randn(shape, device="cuda") for shape in shapes]
    moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in weights]
    steps, lr, decay = torch.zeros((), device="cuda"), optimizer.lr, optimizer.weight_decay

    def step() -> torch.Tensor:
        keep = (torch.rand(len(rows), 1, device="cuda") >= 0.2) / 0.8
        h = torch.sigmoid(b1.expand(size, hidden).index_add(0, rows, w1[columns] * keep))
        w2_low = w2.to(low)
        z = (h.to(low) @ w2_low).float() + b2
        if settings["loss"] == "multinomial":
            log_p = z.log_softmax(1)
            loss, delta = -(log_p * target).sum(), counts * log_p.exp() - target.float()
        else:
            loss = (torch.nn.functional.softplus(z) - z * target).sum()
            delta = z.sigmoid() - target.float()
        mean, delta_low = h.mean(0), delta.to(low)
        d1 = ((delta_low @ w2_low.T).float() + 1 / (1 - mean) - 1 / mean) * h * (1 - h) / size
        g2 = (h.to(low).T @ delta_low).float() / size + decay * w2
        if isinstance(optimizer, wb.SGD):
            w1.mul_(1 - lr * decay).index_add_(0, columns, d1[rows] * keep * -lr)
            for w, g in ((b1, d1.sum(0)), (w2, g2), (b2, delta.mean(0))):
                w.sub_(lr * g)
            return loss
        steps.add_(1)
        gradients = (
            (decay * w1).index_add(0, columns, d1[rows] * keep),
            d1.sum(0),
            g2,
            delta.mean(0),
        )
        for w, g, (v, u) in zip(weights, gradients, moments, strict=True):
            v.lerp_(g, 0.1)
            u.lerp_(g * g, 0.001)
            w.sub_(lr * v / (1 - 0.9**steps) / ((u / (1 - 0.999**steps)).sqrt() + 1e-8))
        return loss

    torch.compiler.reset()
    return graphed(torch.compile(step, dynamic=False))


def step_row(name: str, data: wb.Interactions) -> Row:
    matrix = data.matrix
    model = wb.Autoencoder.dsstne(device="cuda", **VARIANTS[name])
    settings = model.get_settings()
    size = settings["batch_size"]
    ours, reference = (
        wb.Autoencoder.dsstne(device=device, **VARIANTS[name]).fit(matrix[: 2 * size], epochs=1)
        for device in ("cuda", "cpu")
    )
    check(ours.history["loss"], reference.history["loss"], rtol=1e-3)
    epochs = 10
    steps = epochs * -(-matrix.shape[0] // size)
    seconds = wall_time(lambda: model.fit(data, epochs=epochs), repeats=3) / steps
    theirs = (
        gpu_time(peer_step(settings, typical_batch(matrix, size))) if timing.run_gpu_peers else None
    )
    peer = "compiled PyTorch, " + ("float32" if name == "float32" else "bfloat16")
    return Row(f"step, {name}", seconds, peer, theirs)


def peer_top_items(model: wb.Autoencoder, matrix: csr_array) -> Callable[[], torch.Tensor]:
    """Product, mask and topk in bfloat16, from hidden units and indices already on the device."""
    w = {name: torch.tensor(array, device="cuda") for name, array in model.get_parameters().items()}
    padding = (0, -matrix.shape[1] % 64)
    w2 = torch.nn.functional.pad(w["W2"], padding).bfloat16()
    b2 = torch.nn.functional.pad(w["b2"], padding, value=-torch.inf).bfloat16()
    strips = []
    for start in range(0, matrix.shape[0], 8192):
        strip = matrix[start : start + 8192]
        rows, columns = (torch.tensor(index, device="cuda").long() for index in strip.nonzero())
        hidden = w["b1"].expand(strip.shape[0], -1).index_add(0, rows, w["W1"][columns]).sigmoid()
        strips.append((hidden.bfloat16(), rows, columns))

    def top(hidden: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        scores = torch.addmm(b2, hidden, w2)
        scores[rows, columns] = -torch.inf
        return scores.topk(10).indices

    return lambda: torch.cat([top(*strip) for strip in strips]).cpu()


def run() -> Iterator[Row]:
    data = wb.datasets.synthetic_movielens()
    matrix = data.matrix
    wb.Autoencoder.dsstne(device="cuda").fit(matrix[:64], epochs=1)  # opens the GPU
    free = torch.cuda.mem_get_info()[0]
    model = wb.Autoencoder.dsstne(device="cuda").fit(matrix, epochs=10)
    note = f"holds {(free - torch.cuda.mem_get_info()[0]) / 1e6:.0f} MB of GPU memory"
    whole = wall_time(
        lambda: wb.Autoencoder.dsstne(device="cuda").fit(matrix, epochs=10), repeats=3
    )
    yield Row("10 epochs from a host matrix", whole, note=note)

    scores = np.where(matrix[:50].toarray(), 0, model.scores(matrix[:50]))
    check(model.recommend(data)["score"][:500], -np.sort(-scores)[:, :10].ravel(), rtol=1e-4)
    ours, theirs = (
        wall_time(lambda: model.recommend(data)),
        wall_time(peer_top_items(model, matrix)),
    )
    yield Row("top 10 for every user", ours, "PyTorch, bfloat16", theirs)
    for name in VARIANTS:
        yield step_row(name, data)
