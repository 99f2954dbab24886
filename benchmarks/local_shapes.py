"""Locally connected layers from the literature, and PyTorch's way to compute them."""

from typing import Any, NamedTuple

import numpy as np

import workbench as wb
from benchmarks.timing import check
from workbench.networks.geometry import Geometry, fit_window


class Shape(NamedTuple):
    name: str
    batch: int
    layer: Geometry
    activation: str

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch}"

    @property
    def array_shapes(self) -> list[tuple[int, ...]]:
        """Those of x, weight, bias and dy."""
        layer = self.layer
        x, y = (self.batch, *layer.input_shape), (self.batch, *layer.output_shape)
        return [x, layer.weight_shape, layer.bias_shape, y]


FORMS = ["unfold", "packed unfold", "strided view"]
_YOLO = fit_window((1024, 7, 7), 256, 3, padding=1)
SHAPES = [
    Shape("YOLOv1", 1, _YOLO, "leaky"),
    Shape("YOLOv1", 8, _YOLO, "leaky"),
    Shape("YOLOv1", 64, _YOLO, "leaky"),
    Shape("DeepFace L4", 128, fit_window((16, 63, 63), 16, 9), "relu"),
    Shape("DeepFace L5", 128, fit_window((16, 55, 55), 16, 7, 2), "relu"),
    Shape("DeepFace L6", 128, fit_window((16, 25, 25), 16, 5), "relu"),
    Shape("CIFAR local3", 128, fit_window((64, 6, 6), 64, 3, padding=1), "relu"),
    Shape("CIFAR local4", 128, fit_window((64, 6, 6), 32, 3, padding=1), "relu"),
    Shape("28 x 28", 64, fit_window((1, 28, 28), 16, 5, 2), "leaky"),
    Shape("genomics", 32, fit_window((1, 1, 34595), 1, (1, 10), (1, 10)), "linear"),
]


def tensors(shape: Shape, device: str) -> list[Any]:
    """Seeded x, weight, bias and dy, scaled so that outputs are of order 1."""
    import torch

    seeded = torch.Generator(device).manual_seed(0)
    x, weight, bias, dy = (
        torch.randn(size, generator=seeded, device=device) for size in shape.array_shapes
    )
    return [x, weight.mul_(shape.layer.fan_in**-0.5), bias, dy]


def our_step(shape: Shape, x: Any, weight: Any, bias: Any, dy: Any, **options: Any) -> tuple:
    """y, dx, dweight and dbias."""
    layer = shape.layer
    options |= {"stride": layer.stride, "padding": layer.padding, "activation": shape.activation}
    y = wb.local2d(x, weight, bias, **options)
    return y, *wb.local2d_backward(dy, x, weight, y, **options)


def unfold_bmm(shape: Shape, x: Any, weight: Any, bias: Any, form: str = "unfold") -> Any:
    """In one of FORMS, which differ in how each position's patches are brought together."""
    import torch.nn.functional as F

    layer = shape.layer
    filters = weight.view(layer.positions, layer.filters, layer.fan_in)
    if form == "strided view":
        (top, left), (down, across) = layer.padding, layer.stride
        x = F.pad(x, (left, left, top, top)) if top or left else x
        windows = x.unfold(2, layer.window[0], down).unfold(3, layer.window[1], across)
        patches = windows.permute(2, 3, 0, 1, 4, 5).reshape(layer.positions, len(x), -1)
    else:
        patches = F.unfold(x, layer.window, 1, layer.padding, layer.stride).permute(2, 0, 1)
    if form == "unfold":
        z = filters.bmm(patches.mT).permute(2, 1, 0)
    else:
        z = patches.contiguous().bmm(filters.mT).permute(1, 2, 0)
    z = z.unflatten(2, layer.output) + bias
    if shape.activation == "linear":
        return z
    return F.relu(z) if shape.activation == "relu" else F.leaky_relu(z, 0.1)


def peer_step(
    shape: Shape, x: Any, weight: Any, bias: Any, dy: Any, forward: Any = unfold_bmm
) -> tuple:
    """The same as `our_step`, by autograd."""
    import torch

    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    y = forward(shape, *leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def check_step(shape: Shape, arrays: list[Any], tolerance: float = 1e-5, **options: Any) -> None:
    """Compares by norm. Outputs near the kink get no gradient, as either slope is fair."""
    import torch

    x, weight, bias, dy = arrays
    clear = unfold_bmm(shape._replace(activation="linear"), x, weight, bias).abs() > 10 * tolerance
    arrays = [x, weight, bias, dy * clear]
    for ours, theirs in zip(our_step(shape, *arrays, **options), peer_step(shape, *arrays)):
        error = torch.as_tensor(ours, device=x.device).sub_(theirs).norm() / theirs.norm()
        check(np.float32(error.item()), 0, atol=tolerance)
