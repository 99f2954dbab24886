"""Whole training runs against float64 PyTorch: each layer, optimiser, schedule and loss."""

import numpy as np
import pytest

import workbench as wb
from workbench.training.loop import EPOCH_STREAM

torch = pytest.importorskip("torch")
F = torch.nn.functional

ROWS, BATCH, SEED = 13, 5, 3  # so that an epoch's last batch is short
IMAGE = (2, 9, 8)
ACTIVATIONS = {"linear": lambda z: z, "leaky": lambda z: F.leaky_relu(z, 0.1), "tanh": torch.tanh}


def every_kind(frozen=()):
    return [
        wb.Conv(3, 3, padding=1, activation="leaky", trainable=1 not in frozen),
        wb.MaxPool(3, stride=2, padding=1),
        wb.Dropout(0.25),
        wb.Local(4, (2, 3), padding=(0, 1), activation="tanh", trainable=4 not in frozen),
        wb.AvgPool(2, stride=1, padding=1),
        wb.Dropout(0.5),
        wb.Dense(3, bias=False),
    ]


def mix(value):
    value = value.astype(np.uint32)
    value = (value ^ (value >> 16)) * np.uint32(0x85EBCA6B)
    value = (value ^ (value >> 13)) * np.uint32(0xC2B2AE35)
    return (value ^ (value >> 16)).astype(np.int64)


def forward(layers, parameters, x, rows=None, key=None):
    for index, layer in enumerate(layers):
        weight, bias = parameters.get(f"W{index + 1}"), parameters.get(f"b{index + 1}", 0)
        kind = type(layer)
        if kind is wb.Dropout and rows is not None:
            counter = (np.arange(x[0].numel()) + (index << 24)) * 0x9E3779B9
            stays = mix(mix(key + rows)[:, None] + counter) >= int(layer.probability * 2**32)
            x = x * torch.tensor(stays).reshape(x.shape) / (1 - layer.probability)
        elif kind is wb.MaxPool:
            x = F.max_pool2d(x, layer.window, layer.stride, layer.padding)
        elif kind is wb.AvgPool:
            x = F.avg_pool2d(x, layer.window, layer.stride, layer.padding, count_include_pad=False)
        elif kind is wb.Conv:
            x = F.conv2d(x, weight, bias, layer.stride, layer.padding)
        elif kind is wb.Local:
            patches = F.unfold(x, layer.window, layer.dilation, layer.padding, layer.stride)
            patches = patches.unflatten(2, weight.shape[:2])
            x = torch.einsum("nkij,ijfk->nfij", patches, weight.flatten(3)) + bias
        elif kind is wb.Dense:
            x = x.flatten(1) @ weight.T + bias
        x = ACTIVATIONS[getattr(layer, "activation", "linear")](x)
    return x.flatten(1)


def step_of(optimizer, g, state, t):
    """The change in a parameter at update t."""
    lr, (v, u), (mu, mu1) = optimizer.lr, state, optimizer.decays
    if isinstance(optimizer, wb.SGD):
        v.copy_(mu * v - lr * g)
        return mu * v - lr * g if optimizer.nesterov else v
    if isinstance(optimizer, wb.Adam):
        v.copy_(mu * v + (1 - mu) * g)
        u.copy_(mu1 * u + (1 - mu1) * g * g)
        return -lr * v / (1 - mu**t) / ((u / (1 - mu1**t)).sqrt() + 1e-8)
    v.copy_(v + g * g if isinstance(optimizer, wb.AdaGrad) else mu * v + (1 - mu) * g * g)
    return -lr * g / v.clamp(min=1e-9).sqrt()


def train(net, X, targets, epochs, factors):
    """What `fit` should make of this untrained network: its parameters and its losses."""
    layers, optimizer = net.get_settings()["layers"], net.optimizer
    start = net.get_parameters()
    parameters = {name: torch.tensor(x).double().requires_grad_() for name, x in start.items()}
    learners = {name: p for name, p in parameters.items() if layers[int(name[1:]) - 1].trainable}
    states = {name: torch.zeros(2, *p.shape).double() for name, p in learners.items()}
    weights = [p for name, p in learners.items() if name[0] == "W"]
    t, losses = 0, np.zeros(epochs)
    for epoch in range(epochs):
        random = np.random.default_rng([EPOCH_STREAM, epoch, SEED])
        key = int(random.integers(2**32))
        for rows in np.split(random.permutation(ROWS), range(BATCH, ROWS, BATCH)):
            y = forward(layers, parameters, torch.tensor(X[rows]), rows, key)
            truth, t = torch.tensor(targets[rows]), t + 1
            is_classes = truth.ndim == 1
            loss = F.cross_entropy(y, truth) if is_classes else ((y - truth) ** 2).sum(1).mean() / 2
            for w in weights:
                loss += optimizer.weight_decay / 2 * (w * w).sum() + optimizer.l1 * w.abs().sum()
            losses[epoch] += loss.item() * len(rows) / ROWS
            for name, g in zip(learners, torch.autograd.grad(loss, list(learners.values()))):
                learners[name].data += factors[t - 1] * step_of(optimizer, g, states[name], t)
    return {name: p.detach() for name, p in parameters.items()}, losses


def check(device, optimizer, frozen=(), factors=(1,) * 9, tolerance=2e-5, **settings):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, *IMAGE))
    is_squared = settings.get("loss") == "squared"
    targets = rng.normal(size=(ROWS, 3)) if is_squared else rng.integers(3, size=ROWS)
    settings = {"precision": "float32", "batch_size": BATCH, "seed": SEED} | settings
    layers = every_kind(frozen)
    net = wb.Network(IMAGE, layers, optimizer=optimizer, device=device, **settings)
    expected, losses = train(net, X, targets, 3, factors)
    net.fit(X, targets, epochs=3)

    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": False}
    np.testing.assert_allclose(net.history.loss, losses, **close)
    for name, value in net.get_parameters().items():
        np.testing.assert_allclose(value, expected[name], **close, err_msg=name)
    outputs = forward(layers, expected, torch.tensor(X))
    if is_squared:
        np.testing.assert_allclose(net.predict(X), outputs, **close)
    else:
        np.testing.assert_allclose(net.predict_proba(X), outputs.softmax(1), **close)


@pytest.mark.parametrize(
    "optimizer",
    [
        wb.SGD(0.05),
        wb.SGD(0.05, momentum=0.9, weight_decay=0.01),
        wb.SGD(0.05, momentum=0.8, nesterov=True, l1=0.001),
        wb.Adam(0.003, weight_decay=0.01),
        wb.RMSProp(0.001, weight_decay=0.01),
        wb.AdaGrad(0.01, weight_decay=0.01),
    ],
    ids=lambda optimizer: optimizer.rule,
)
def test_each_optimizer(optimizer, device):
    check(device, optimizer, tolerance=1e-4)


def test_squared_error(device):
    check(device, wb.SGD(0.02, momentum=0.9), loss="squared")


@pytest.mark.parametrize("frozen", [(1,), (4,), (1, 4)], ids=str)
def test_frozen_layers_pass_gradients_and_do_not_decay(frozen, device):
    check(device, wb.SGD(0.05, momentum=0.9, weight_decay=0.1), frozen)


@pytest.mark.parametrize("optimizer", [wb.SGD(0.05, momentum=0.9), wb.Adam(0.003)], ids=str)
@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (wb.Schedule(burn_in=4, power=2), [1 / 16, 4 / 16, 9 / 16, *[1] * 6]),
        (wb.Schedule(period=4, period_scale=0.5), [1, 1, 1, *[0.5] * 4, 0.25, 0.25]),
        (wb.Schedule(steps=(-1, 3, 7), scales=(0.5, 4, 0.1)), [0.5, 0.5, *[2] * 4, *[0.2] * 3]),
    ],
)
def test_schedules(schedule, factors, optimizer, device):
    check(device, optimizer, factors=factors, schedule=schedule, tolerance=1e-4)


def test_mixed_precision(device):
    check(device, wb.SGD(0.01, momentum=0.9), precision="mixed", tolerance=5e-3)


def test_a_tie_in_a_pool_goes_to_the_first_pixel(device):
    layers = [wb.Local(1, 1), wb.MaxPool()]
    net = wb.Network((1, 2, 2), layers, "squared", wb.SGD(1), precision="float32", device=device)
    net.set_parameters({"W1": np.zeros((2, 2, 1, 1, 1, 1)), "b1": [[[-5, -1], [-1, -1]]]})
    assert net.step(np.zeros((1, 1, 2, 2)), [2])["loss"] == 4.5
    assert net.get_parameters()["b1"].tolist() == [[[-5, 2], [-1, -1]]]


def test_one_dimension(device):
    layers = [wb.Local(3, 4, stride=2, dilation=2, padding="causal"), wb.AvgPool(2), wb.Dense(2)]
    net = wb.Network((2, 20), layers, "squared", precision="float32", device=device)
    X = np.random.default_rng(0).normal(size=(7, 2, 20))
    net.step(X, X[:, :, 0])
    p = net.get_parameters()
    assert [x.shape for x in p.values()] == [(10, 3, 2, 4), (3, 10), (2, 15), (2,)]
    patches = np.pad(X, [(0, 0), (0, 0), (6, 0)])[..., 2 * np.add.outer(range(10), range(4))]
    y = np.einsum("ncik,ifck->nfi", patches, p["W1"]) + p["b1"]
    expected = y.reshape(7, 15, 2).mean(axis=2) @ p["W3"].T + p["b3"]
    np.testing.assert_allclose(net.predict(X), expected, atol=1e-5, equal_nan=False)
