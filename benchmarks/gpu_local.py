"""Locally connected layers on the GPU, forward plus backward, beside PyTorch's unfold + bmm.

The peer is the fastest of three eager and two compiled forms, with TF32 against mixed precision.
Both sides are replayed as CUDA graphs; the note gives the time of ours when called from Python.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import workbench as wb
from benchmarks import timing
from benchmarks.local_shapes import (
    FORMS,
    SHAPES,
    Shape,
    check_step,
    our_step,
    peer_step,
    tensors,
    unfold_bmm,
)
from benchmarks.timing import Row, gpu_time, graphed, wall_time
from workbench.networks.geometry import fit_window
from workbench.runtime.interop import IN_PYTORCH
from workbench.torch import LocallyConnected2d

OTHER_SHAPES = [
    Shape("RGB, 64 x 64", 50, fit_window((3, 64, 64), 24, 5, 2, 2), "relu"),
    Shape("40 channels, 30 x 22", 100, fit_window((40, 30, 22), 56, 3, padding=1), "leaky"),
    Shape("1-D, 20,000 long", 256, fit_window((4, 1, 20000), 8, (1, 12), (1, 4)), "relu"),
]
FLOPS = {"float32": 67e12, "mixed": 400e12}


def floor(shape: Shape, precision: str) -> float:
    """The larger of the least memory traffic at 3 TB/s and the arithmetic at the card's rate."""
    x, weight, _, y = map(math.prod, shape.array_shapes)
    return max(12 * (x + weight + y) / 3e12, 6 * shape.batch * weight / FLOPS[precision])


def peer_forms(shape: Shape, precision: str, arrays: list[Any]) -> Iterator[Callable[[], Any]]:
    torch.backends.cuda.matmul.allow_tf32 = precision == "mixed"
    torch.compiler.reset()
    try:
        eager = [partial(unfold_bmm, form=form) for form in FORMS]
        for form in eager + [torch.compile(each, dynamic=False) for each in eager[1:]]:
            yield graphed(partial(peer_step, shape, *arrays, form))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def scratch_share(step: Callable[..., Any], arrays: list[Any]) -> float:
    """Of input plus output. PyTorch's allocator serves the step, and keeps the count."""
    torch.cuda.reset_peak_memory_stats()
    results = step(stream=IN_PYTORCH)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return scratch / (arrays[0].nbytes + results[0].nbytes)


def layer_row(shape: Shape, precision: str) -> Row:
    arrays = tensors(shape, "cuda")
    check_step(shape, arrays, 2e-3 if precision == "mixed" else 1e-5, precision=precision)
    step = partial(our_step, shape, *arrays, precision=precision)
    note = f"floor {floor(shape, precision) * 1e6:.0f} us; called, {gpu_time(step) * 1e6:.0f} us"
    note += f"; scratch {scratch_share(step, arrays):.2f}"
    ours = gpu_time(graphed(step))
    forms = peer_forms(shape, precision, arrays) if timing.run_gpu_peers else ()
    theirs = min((gpu_time(form, repeats=3) for form in forms), default=None)
    return Row(f"{shape}, {precision}", ours, "PyTorch", theirs, note)


def module_row(shape: Shape) -> Row:
    """Through autograd, and with no graph on either side."""
    layer, (x, weight, bias, dy) = shape.layer, tensors(shape, "cuda")
    sizes = (layer.channels, layer.filters, layer.input_shape[1:], layer.window, layer.stride)
    module = LocallyConnected2d(*sizes, layer.padding, activation=shape.activation, device="cuda")
    leaves = [x.requires_grad_(), *module.parameters()]
    ours = gpu_time(lambda: torch.autograd.grad(module(x), leaves, dy))
    step = partial(peer_step, shape, x, weight, bias, dy)
    theirs = min(gpu_time(partial(step, partial(unfold_bmm, form=form))) for form in FORMS)
    return Row(f"{shape}, as a PyTorch module", ours, "eager PyTorch", theirs)


def epoch_row() -> Row:
    """The tutorial's network on the bundled digits. The peer's data is already on the device."""
    X, labels = wb.datasets.mnist()
    layers = [wb.Local(8, 5, stride=2, activation="leaky"), wb.Dense(10)]
    network = wb.Network((1, 28, 28), layers, device="cuda")
    ours = wall_time(lambda: network.fit(X, labels, epochs=1))

    shape = Shape("", 32, fit_window((1, 28, 28), 8, 5, 2), "leaky")
    weight, bias = (each.requires_grad_() for each in tensors(shape, "cuda")[1:3])
    dense = torch.nn.Linear(bias.numel(), 10, device="cuda")
    optimizer = torch.optim.Adam([weight, bias, *dense.parameters()], fused=True)
    images = torch.as_tensor(X, device="cuda").view(-1, 1, 28, 28)
    classes = torch.as_tensor(labels, device="cuda").long()

    def epoch() -> None:
        for rows in torch.randperm(len(images), device="cuda").split(shape.batch):
            optimizer.zero_grad()
            logits = dense(unfold_bmm(shape, images[rows], weight, bias, FORMS[2]).flatten(1))
            torch.nn.functional.cross_entropy(logits, classes[rows]).backward()
            optimizer.step()
        torch.cuda.synchronize()

    return Row("an epoch of the tutorial's network", ours, "eager PyTorch", wall_time(epoch, 3))


def run() -> Iterator[Row]:
    for shape in SHAPES + OTHER_SHAPES:
        yield from (layer_row(shape, precision) for precision in FLOPS)
    yield from map(module_row, (SHAPES[2], SHAPES[6], SHAPES[8]))
    yield epoch_row()
