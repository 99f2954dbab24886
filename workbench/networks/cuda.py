"""A local layer on the GPU: its launches and their scratch memory (see kernels/local.cuh)."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from workbench.networks import cuda_plans
from workbench.networks.cuda_tilings import Forward, Input, Weights
from workbench.networks.geometry import Geometry
from workbench.runtime import DeviceArray, Gpu, Stream
from workbench.runtime.gpu import Launcher
from workbench.runtime.sizes import ceil_div

Gradients = tuple[DeviceArray | None, DeviceArray | None, DeviceArray | None]
Launch = Callable[..., None]  # of a stream and the kernel's arguments

_LAYOUT_THREADS, _LAYOUT_VALUES = 256, 2048  # of a block of local_layout.cu
_WORTH_A_FORK = 4e8  # multiplications; outside a graph, fewer take less time than the host does


def forward(
    stream: Stream,
    precision: str,
    layer: Geometry,
    activation: str,
    x: DeviceArray,
    weight: DeviceArray,
    bias: DeviceArray | None,
) -> DeviceArray:
    batch = x.shape[0]
    plan = _plan(stream.gpu, precision, layer, activation, batch, weight.pointer % 16 == 0)
    y = stream.empty(plan.output_shape)
    if plan.thin:
        plan.thin_launch("thin_forward", False)(stream, x, weight, bias, batch, y)
        return y
    (multiply, splits, turns), pitch = plan.product(Forward), plan.pitch
    packed, _ = _pack(stream, plan, x, None, None)
    sums = stream.empty((splits, plan.outputs, pitch))
    multiply(stream, packed, weight, pitch, turns, sums)
    finish = plan.layout("finish", plan.output_blocks, splits)
    finish(
        stream, batch, pitch, sums, plan.outputs, bias, layer.positions if layer.shared else 1, y
    )
    return y


def backward(
    stream: Stream,
    precision: str,
    layer: Geometry,
    activation: str,
    dy: DeviceArray,
    x: DeviceArray,
    weight: DeviceArray,
    y: DeviceArray,
    need_dx: bool,
    into: Gradients | None = None,
    add: bool = True,
) -> Gradients:
    """The gradients are added to the arrays of `into`, or replace their values."""
    batch, (dx, dweight, dbias) = x.shape[0], into or (None, None, None)
    add_dx, add_dweight, add_dbias = [add and array is not None for array in (dx, dweight, dbias)]
    dx = stream.empty(x.shape) if dx is None and need_dx else dx
    dweight = stream.empty(layer.weight_shape) if dweight is None else dweight
    dbias = stream.empty(layer.bias_shape) if dbias is None else dbias
    aligned = (weight.pointer | dweight.pointer) % 16 == 0
    plan = _plan(stream.gpu, precision, layer, activation, batch, aligned)
    targets = (dweight, add_dweight, dbias, add_dbias)
    if plan.thin:
        launch = plan.thin_launch("thin_backward", need_dx)
        launch(stream, dy, x, weight, y, batch, dx, add_dx, *targets)
        return dx, dweight, dbias
    packed, g = _pack(stream, plan, x, dy, y)
    multiply, splits, turns = plan.product(Weights)
    parts = [stream.empty((splits, array.size)) for array in (dweight, dbias) if splits > 1]
    # Neither gradient needs the other, and each leaves the card idle as it starts and ends.
    is_repaid = batch * layer.positions * layer.filters * layer.fan_in > _WORTH_A_FORK
    with stream.fork(need_dx and (is_repaid or stream.gpu.is_recording(stream.handle))) as side:
        if need_dx:
            plan.product(Input).launch(stream, g, weight, plan.pitch, batch, dx, add_dx)
        if parts:
            multiply(side, packed, g, plan.pitch, turns, parts[0], False, parts[1], False)
            blocks = ceil_div(dweight.size + dbias.size, _LAYOUT_THREADS // 8)
            sums = (splits, parts[0], dweight.size, parts[1], dbias.size)
            plan.layout("join_splits", blocks)(side, *sums, *targets)
        else:
            multiply(side, packed, g, plan.pitch, turns, *targets)
    return dx, dweight, dbias


def _pack(
    stream: Stream, plan: "_Plan", x: DeviceArray, dy: DeviceArray | None, y: DeviceArray | None
) -> tuple[DeviceArray, DeviceArray | None]:
    packed = stream.empty((plan.inputs, plan.pitch))
    g = None if dy is None else stream.empty((plan.outputs, plan.pitch))
    pack = plan.layout("pack", plan.input_blocks + (dy is not None) * plan.output_blocks)
    sizes = (plan.batch, plan.pitch, plan.input_blocks)
    pack(stream, *sizes, x, plan.inputs, packed, dy, y, plan.outputs, g)
    return packed, g


def geometry_defines(layer: Geometry) -> dict[str, int | str]:
    """The macros of geometry.cuh."""
    settings = layer.window, layer.stride, layer.dilation, layer.padding, layer.output
    down, across = (",".join(map(str, axis)) for axis in zip(layer.input_shape[1:], *settings))
    sizes = {"CHANNELS": layer.channels, "FILTERS": layer.filters, "SHARED": layer.shared}
    return {"DOWN": down, "ACROSS": across, **sizes}


class _Product(NamedTuple):
    launch: Launch
    splits: int
    turns: int  # of each split


class _Plan:
    """One layer at one batch size. Each launch is worked out, and compiled, when first needed."""

    def __init__(
        self, gpu: Gpu, precision: str, layer: Geometry, activation: str, batch: int, aligned: bool
    ) -> None:
        self.gpu, self.layer, self.activation, self.batch = gpu, layer, activation, batch
        self.mixed, self.output_shape = precision == "mixed", (batch, *layer.output_shape)
        self.inputs, self.outputs = math.prod(layer.input_shape), math.prod(layer.output_shape)
        self.batch_unit = 4 if batch > 2 else batch
        self.weight_unit = 4 if aligned and layer.fan_in % 4 == 0 else 1
        self.pitch = ceil_div(batch, self.batch_unit) * self.batch_unit
        # Batches of about one size share their kernels, so that few need compiling.
        self.typical = 1 << (batch - 1).bit_length()
        self.tile_images = images = min(self.typical, 32)
        self.input_blocks, self.output_blocks = (
            ceil_div(self.pitch, images) * ceil_div(values, _LAYOUT_VALUES // images)
            for values in (self.inputs, self.outputs)
        )
        self.thin: Any = cuda_plans.choose_thin(gpu, layer, self.typical)
        self.product, self.layout = cache(self._product), cache(self._layout)
        self.thin_launch = cache(self._thin_launch)

    def _layout(self, name: str, blocks: int, splits: int = 1) -> Launch:
        settings: dict = {"ACTIVATION": self.activation, "MIXED": self.mixed, "SPLITS": splits}
        kernel = self.gpu.kernel("local_layout.cu", name, IMAGES=self.tile_images, **settings)
        return kernel.bind((blocks,), _LAYOUT_THREADS)

    def _product(self, kind: Any) -> _Product:
        job = (self.layer, self.typical, self.mixed, self._most_splits(kind))
        choice, name = cuda_plans.choose(self.gpu, kind, *job), f"local_{kind.__name__.lower()}"
        work = choice.tiling.work(self.layer, self.pitch)
        turns = ceil_div(work.turns, choice.splits)
        kernel = self._kernel(
            *(f"{name}.cu", name, choice.tiling),
            THREADS=32 * work.warps,
            STAGES=choice.stages,
            RESIDENT=choice.resident,
            MIXED=self.mixed,
            LONG=turns > 1024,
            BATCH_UNIT=self.batch_unit,
            WEIGHT_UNIT=self.weight_unit,
        )
        splits, shared = ceil_div(work.turns, turns), work.shared_bytes(min(choice.stages, turns))
        return _Product(kernel.bind((work.blocks, splits), 32 * work.warps, shared), splits, turns)

    def _most_splits(self, kind: Any) -> int:
        """Each split of a sum leaves a copy. Scratch stays under twice the input plus output."""
        allowed = self.batch * (2 * self.inputs + self.outputs)
        spare = max(allowed - self.pitch * (self.inputs + self.outputs) - 1, 0)
        if kind is Forward:
            return min(1 + spare // (self.pitch * self.outputs), 16)
        copy = math.prod(self.layer.weight_shape) + math.prod(self.layer.bias_shape)
        return min(max(spare // copy, 1), 1024) if kind is Weights else 1

    def _thin_launch(self, name: str, need_dx: bool) -> Launch:
        thin, back = self.thin, name == "thin_backward"
        kernel = self._kernel("local_thin.cu", name, thin, ACTIVATION=self.activation)
        outputs, weights, inputs = thin.blocks(self.layer, self.batch)
        blocks = weights + need_dx * inputs if back else outputs
        return kernel.bind((blocks,), thin.threads, thin.shared_bytes(self.layer)[back])

    def _kernel(self, file: str, name: str, tiling: Any, **defines: int | str) -> Launcher:
        macros = {field.upper(): value for field, value in tiling._asdict().items()}
        return self.gpu.kernel(file, name, **geometry_defines(self.layer), **macros, **defines)


_plan = lru_cache(maxsize=256)(_Plan)
