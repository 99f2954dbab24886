"""The autoencoder on the CPU, beside eager PyTorch on the same cores."""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

import workbench as wb
from benchmarks.timing import Row, check, wall_time

# A step's cost does not depend on the number of users, so a few batches of ML-20M's shape will do.
BATCH, STEPS, ITEMS, ENTRIES_PER_USER = 256, 8, 26_744, 144


class EagerPeer:
    """The same model with autograd: a sparse first layer, a fused loss and a fused optimiser."""

    def __init__(self, model, matrix):
        import torch

        self.settings, ours = model.get_settings(), model.optimizer
        parameters = model.get_parameters()
        self.w = {name: torch.tensor(array).requires_grad_() for name, array in parameters.items()}
        groups = [
            {"params": [self.w["W1"], self.w["W2"]], "weight_decay": ours.weight_decay},
            {"params": [self.w["b1"], self.w["b2"]]},
        ]
        self.optimizer = getattr(torch.optim, type(ours).__name__)(groups, ours.lr, fused=True)
        # The batches are made ready outside the clock, dense targets included.
        batches = [matrix[start : start + BATCH] for start in range(0, matrix.shape[0], BATCH)]
        self.batches = [[*map(torch.tensor, (b.indices, b.indptr, b.toarray()))] for b in batches]

    def step(self, indices, indptr, target, noise):
        import torch
        from torch.nn import functional

        w, inputs = self.w, (torch.rand(len(indices)) >= noise) / (1 - noise)
        sums = functional.embedding_bag(
            indices, w["W1"], indptr[:-1], mode="sum", per_sample_weights=inputs
        )
        hidden = torch.sigmoid(sums + w["b1"])
        logits = torch.addmm(w["b2"], hidden, w["W2"])
        if self.settings["loss"] == "marginal":
            loss = functional.binary_cross_entropy_with_logits(logits, target, reduction="sum")
        else:
            loss = functional.cross_entropy(logits, target, reduction="sum")
        (p, beta), mean = self.settings["sparsity"], hidden.mean(dim=0)
        penalty = -beta * (p * mean.log() + (1 - p) * (1 - mean).log()).sum()
        self.optimizer.zero_grad()
        (loss / BATCH + penalty).backward()
        self.optimizer.step()

    def epoch(self):
        for batch in self.batches:
            self.step(*batch, self.settings["noise"])


def step_row(name: str, matrix, **settings) -> Row:
    model = wb.Autoencoder.dsstne(device="cpu", **settings).fit(matrix, epochs=0)
    theirs = None
    if find_spec("torch"):
        peer = EagerPeer(model, matrix)
        peer.step(*peer.batches[0], noise=0)
        clean = wb.Autoencoder.dsstne(device="cpu", noise=0, **settings)
        clean.step(matrix[:BATCH])
        check(clean.get_parameters()["W2"], peer.w["W2"].detach().numpy(), atol=1e-4)
        theirs = wall_time(peer.epoch, repeats=3) / STEPS
    ours = wall_time(lambda: model.fit(matrix, epochs=1), repeats=3) / STEPS
    return Row(
        f"autoencoder step, ML-20M's shape (synthetic), {name}", ours, "PyTorch eager", theirs
    )


def run() -> Iterator[Row]:
    users = BATCH * STEPS
    matrix = wb.datasets.synthetic_movielens(users, ITEMS, users * ENTRIES_PER_USER).matrix
    yield step_row("DSSTNE settings", matrix)
    yield step_row("Adam", matrix, optimizer=wb.Adam(0.001, weight_decay=1e-4), output_bias=-5)
    yield step_row("multinomial loss", matrix, loss="multinomial")

    train, test = wb.datasets.movielens().split(0.2)
    model = wb.Autoencoder(device="cpu")
    seconds = wall_time(lambda: model.configure().fit(train), repeats=1)
    ndcg = wb.evaluate(model, train, test).loc["ndcg@100", "mean"]
    np.testing.assert_array_less(0.365, ndcg)
    yield Row("autoencoder, default fit on MovieLens small", seconds, note=f"NDCG@100 {ndcg:.3f}")
