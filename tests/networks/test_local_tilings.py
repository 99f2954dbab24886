"""Every tiling that the planner could choose is right, not only those it does choose here."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from local_formulas import assert_close_by_norm

from workbench.networks import cpu, cuda, cuda_plans
from workbench.networks.cuda_tilings import Forward, Input, Weights
from workbench.networks.geometry import fit_window


def random_layer(draw, sizes, widths):
    def pair(*values):
        return draw.choice(values), draw.choice(values)

    while True:
        shape, filters = (draw.choice(widths), *pair(*sizes)), draw.choice(widths)
        window, stride, dilation = pair(1, 2, 3, 3, 7), pair(1, 1, 2, 3), pair(1, 1, 1, 2, 5)
        padding = pair(0, 0, 1, 3), pair(0, 0, 1, 2)
        try:
            return fit_window(
                shape, filters, window, stride, padding, dilation, draw.random() < 0.3
            )
        except ValueError:
            continue


@pytest.fixture
def fresh_plans():
    cuda._plan.cache_clear()
    yield
    cuda._plan.cache_clear()


@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_gives_the_cpus_result(gpu, monkeypatch, fresh_plans, seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    layer = random_layer(draw, range(1, 13), [1, 3, 4, 16, 20, 40])
    batch, precision = draw.choice([1, 2, 3, 8, 13, 36]), draw.choice(["mixed", "float32"])

    def choose(*job):
        choices = list(cuda_plans.estimate(*job[:-1], 1 if job[1] is Input else 3))
        bar = 2.5 * min(choices).cycles
        return draw.choice([choice for choice in choices if choice.cycles < bar])

    monkeypatch.setattr(cuda_plans, "choose", choose)
    monkeypatch.setattr(cuda_plans, "choose_thin", lambda *job: None)
    shapes = (batch, *layer.input_shape), layer.weight_shape, layer.bias_shape
    x, weight, bias = (numbers.standard_normal(shape, np.float32) for shape in shapes)
    y = cpu.forward(layer, "leaky", x, weight, bias)
    dy = numbers.standard_normal(y.shape, np.float32)
    expected = y, *cpu.backward(layer, "leaky", dy, x, weight, y, True)
    with gpu:
        stream, job = gpu.default_stream, (gpu.default_stream, precision, layer, "leaky")
        x, weight, bias, dy, y = map(stream.upload, (x, weight, bias, dy, y))
        results = cuda.forward(*job, x, weight, bias), *cuda.backward(*job, dy, x, weight, y, True)
    for result, exact in zip(results, expected, strict=True):
        assert_close_by_norm(result.get(), exact, 1e-3 if precision == "mixed" else 2e-6)


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_has_a_tiling_that_fits_a_t4(seed):
    draw, t4 = random.Random(seed), SimpleNamespace(multiprocessors=40, shared_bytes=64 << 10)
    layer = random_layer(draw, [1, 7, 30, 500], [1, 5, 64, 1000])
    batch = draw.choice([1, 4, 64, 4096])
    for kind in (Forward, Weights, Input):
        choice = next(cuda_plans.estimate(t4, kind, layer, batch, False, 1))
        work = choice.tiling.work(layer, batch)
        assert work.shared_bytes(min(choice.stages, work.turns)) <= t4.shared_bytes
