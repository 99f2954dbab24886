"""Locally connected layers as PyTorch modules. They share its memory and its streams."""

import math
from typing import Any, ClassVar

import numpy as np
import torch

from workbench.networks import local
from workbench.networks.geometry import ACTIVATIONS
from workbench.runtime import DeviceArray
from workbench.runtime.interop import IN_PYTORCH
from workbench.training.checks import one_of

_FUNCTIONS = {
    3: (local.local1d, local.local1d_backward),
    4: (local.local2d, local.local2d_backward),
}


def _tensor(array: Any) -> torch.Tensor:
    if type(array) is DeviceArray:  # resizing makes no view, so in-place operations may follow
        return array.owner.tensor.resize_(array.shape)
    return torch.from_numpy(array)


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, settings: dict) -> torch.Tensor:
        y = _tensor(_FUNCTIONS[x.ndim][0](x, weight, bias, **settings))
        # A linear layer's result is not kept, so an in-place activation may follow it.
        context.save_for_backward(x, weight, None if settings["activation"] == "linear" else y)
        context.settings = settings
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: torch.Tensor) -> tuple:
        needed, function = context.needs_input_grad, _FUNCTIONS[dy.ndim][1]
        gradients = function(dy, *context.saved_tensors, need_dx=needed[0], **context.settings)
        return *(_tensor(each) if need else None for each, need in zip(gradients, needed)), None


class _LocallyConnected(torch.nn.Module):
    axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Any,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: bool = True,
        *,
        activation: str = "linear",
        precision: str = "float32",
        device: Any = None,
    ) -> None:
        super().__init__()
        size, window = (
            tuple(each) if isinstance(each, tuple | list) else (each,) * self.axes
            for each in (input_size, kernel_size)
        )
        if not len(size) == len(window) == self.axes:
            raise ValueError(f"input_size and kernel_size must be for {self.axes}-D input")
        self.input_shape = in_channels, *size
        layer = local.fit_layer(self.input_shape, out_channels, window, stride, padding, dilation)
        self.settings = {"stride": stride, "padding": padding, "dilation": dilation}
        self.settings["activation"] = one_of("activation", activation, *ACTIVATIONS)
        self.settings["precision"] = one_of("precision", precision, "float32", "mixed")
        output, new = layer.output[-self.axes :], torch.empty(0, device=device).new_empty
        self.weight = torch.nn.Parameter(new(*output, out_channels, in_channels, *window))
        self.bias = torch.nn.Parameter(new(out_channels, *output)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Scales by one position's fan-in, which torch.nn.init would misread from this shape."""
        bound = math.sqrt(2 / math.prod(self.weight.shape[self.axes + 1 :]))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    @torch.compiler.disable
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, None if self.bias is None else self.bias.float()
        if isinstance(x, np.ndarray):
            raise TypeError("x must be a tensor; for NumPy arrays, use wb.local1d or wb.local2d")
        if x.shape[1:] != self.input_shape:
            raise ValueError(f"x must be a batch of {self.input_shape}, not {tuple(x.shape)}")
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}, but the layer is on {weight.device}")
        if weight.dtype == torch.float64:
            raise TypeError("a locally connected layer computes in float32, not float64")
        settings = self.settings | ({"stream": IN_PYTORCH} if x.is_cuda else {"device": "cpu"})
        if torch.is_autocast_enabled(x.device.type):
            settings["precision"] = "mixed"
        return _Local.apply(x.float(), weight.float(), bias, settings).to(weight.dtype)

    def extra_repr(self) -> str:
        (channels, *size), shape = self.input_shape, self.weight.shape
        sizes = {"input_size": tuple(size), "kernel_size": tuple(shape[-self.axes :])}
        named = sizes | self.settings | {"bias": self.bias is not None}
        settings = ", ".join(f"{name}={value!r}" for name, value in named.items())
        return f"{channels}, {shape[self.axes]}, {settings}"


class LocallyConnected1d(_LocallyConnected):
    """`wb.local1d` with its parameters, for input of shape (batch, in_channels, input_size)."""

    axes = 1


class LocallyConnected2d(_LocallyConnected):
    """`wb.local2d` with its parameters, for input of shape (batch, in_channels, *input_size)."""

    axes = 2
