"""Both engines against the model written out densely in float64, at sizes that span many tiles."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import expit, log_softmax, softmax

import workbench as wb
from workbench.autoencoder.cpu import CpuEngine
from workbench.autoencoder.settings import Settings

LR, L2, L1 = 0.05, 0.01, 0.001
MARGINAL = {"sparsity": (0.3, 0.5), "one_scale": 2, "zero_scale": 0.5}
MULT_DAE = {"loss": "multinomial", "activation": "tanh", "normalize": True}

# hidden, batch, items, settings
CASES = [
    pytest.param(1, 65, 1001, MARGINAL, id="1-marginal"),
    pytest.param(33, 1, 131, MARGINAL, id="33-one-row"),
    pytest.param(33, 65, 10_007, MULT_DAE, id="33-long-row"),
    pytest.param(128, 300, 10_007, MARGINAL, id="128-long-row"),
    pytest.param(128, 65, 1001, {"loss": "multinomial"}, id="128-multinomial"),
    pytest.param(200, 300, 1001, MULT_DAE, id="200-mult-dae"),
    pytest.param(300, 65, 1001, {"activation": "tanh", "normalize": True}, id="300-tanh"),
    pytest.param(1024, 65, 333, MARGINAL, id="1024-marginal"),
    pytest.param(1024, 300, 333, MULT_DAE, id="1024-mult-dae"),
]


def random_problem(hidden, batch, items):
    """Rows of very uneven length, among them an empty one and one that is nearly full."""
    rng = np.random.default_rng(hidden + batch)
    x = rng.random((batch, items)) < rng.uniform(0.1, 0.4, (batch, 1)) ** 3
    x[batch // 2] = False
    x[-1] = rng.permutation(items) >= 7
    keep = x & (rng.random(x.shape) < 0.5)
    parameters = {
        "W1": rng.normal(0, items**-0.5, (items, hidden)),
        "b1": rng.normal(0, 0.5, hidden),
        "W2": rng.normal(0, hidden**-0.5, (hidden, items)),
        "b2": rng.normal(-2, 1, items),
    }
    return x, keep, {name: a.astype(np.float32).astype(float) for name, a in parameters.items()}


def forward(w, x, inputs, settings):
    if settings["normalize"]:
        inputs = inputs / np.sqrt(np.maximum(x.sum(axis=1, keepdims=True), 1))
    activation = np.tanh if settings["activation"] == "tanh" else expit
    hidden = activation(inputs @ w["W1"] + w["b1"])
    return inputs, hidden, hidden @ w["W2"] + w["b2"]


def loss_and_gradients(w, x, keep, settings):
    """The loss per row, and the gradients of that plus the sparseness penalty."""
    inputs, hidden, z = forward(w, x, keep / (1 - settings["noise"]), settings)
    if settings["loss"] == "multinomial":
        loss = -(x * log_softmax(z, axis=1)).sum()
        delta = x.sum(axis=1, keepdims=True) * softmax(z, axis=1) - x
    else:
        scale = np.where(x, settings["one_scale"], settings["zero_scale"])
        loss = (scale * np.minimum(np.logaddexp(0, np.where(x, -z, z)), -np.log(1e-12))).sum()
        delta = scale * (expit(z) - x)
    back = delta @ w["W2"].T
    if settings["sparsity"]:
        (p, beta), mean = settings["sparsity"], hidden.mean(axis=0)
        back += beta * ((1 - p) / (1 - mean) - p / mean)
    back *= 1 - hidden**2 if settings["activation"] == "tanh" else hidden * (1 - hidden)
    sums = {"W1": inputs.T @ back, "b1": back.sum(0), "W2": hidden.T @ delta, "b2": delta.sum(0)}
    return loss / len(x), {name: total / len(x) for name, total in sums.items()}


def assert_close_by_norm(actual, expected, tolerance, name):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), name


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize(("hidden", "batch", "items", "options"), CASES)
def test_a_step_and_the_scores(hidden, batch, items, options, precision, device):
    tolerance = 1e-5 if precision == "float32" else 5e-3
    x, keep, w = random_problem(hidden, batch, items)
    optimizer = wb.SGD(LR, weight_decay=L2, l1=L1)
    model = wb.Autoencoder(
        hidden, optimizer=optimizer, precision=precision, device=device, **options
    )
    model.set_parameters(w)
    settings = model.get_settings()

    z = forward(w, x, x, settings)[2]
    scores = softmax(z, axis=1) if settings["loss"] == "multinomial" else expit(z)
    np.testing.assert_allclose(model.scores(csr_array(x)), scores, rtol=4 * tolerance)

    loss, gradients = loss_and_gradients(w, x, keep, settings)
    penalty = sum((L2 / 2 * w[name] ** 2 + L1 * abs(w[name])).sum() for name in ("W1", "W2"))
    expected = {"loss": loss + penalty, "regularization": penalty}
    assert model.step(csr_array(x), keep[x]) == pytest.approx(expected, rel=tolerance)
    for name, value in model.get_parameters().items():
        decay = L2 * w[name] + L1 * np.sign(w[name]) if name[0] == "W" else 0
        change = -LR * (gradients[name] + decay)
        # The change is compared, since a wrong gradient would hide in the parameter itself.
        rounding = 2**-23 * np.linalg.norm(w[name]) / np.linalg.norm(change)
        assert_close_by_norm(value - w[name], change, tolerance + rounding, name)


@pytest.mark.parametrize("options", [MARGINAL, MULT_DAE])
def test_the_reference_agrees_with_autograd(options):
    torch = pytest.importorskip("torch")
    x, keep, w = random_problem(33, 65, 1001)
    settings = wb.Autoencoder(device="cpu", **options).get_settings()
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in w.items()}
    target, inputs = torch.tensor(x).double(), torch.tensor(keep).double() / 0.5
    if options is MULT_DAE:
        inputs = inputs / target.norm(dim=1, keepdim=True).clamp(min=1)
        hidden = torch.tanh(inputs @ leaves["W1"] + leaves["b1"])
        logits = hidden @ leaves["W2"] + leaves["b2"]
        objective = loss = -(target * logits.log_softmax(dim=1)).sum() / len(x)
    else:
        hidden = torch.sigmoid(inputs @ leaves["W1"] + leaves["b1"])
        logits, mean = hidden @ leaves["W2"] + leaves["b2"], hidden.mean(dim=0)
        cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits
        loss = cross_entropy(logits, target, 0.5 + 1.5 * target, reduction="sum") / len(x)
        objective = loss + 0.5 * (0.3 * (0.3 / mean).log() + 0.7 * (0.7 / (1 - mean)).log()).sum()
    objective.backward()

    our_loss, gradients = loss_and_gradients(w, x, keep, settings)
    assert our_loss == pytest.approx(loss.item(), rel=1e-12)
    for name, leaf in leaves.items():
        assert_close_by_norm(gradients[name], leaf.grad.numpy(), 1e-12, name)


@pytest.mark.parametrize("loss", ["marginal", "multinomial"])
def test_saturated_outputs(loss, device):
    x, keep, w = random_problem(33, 65, 131)
    w["b2"] = np.linspace(-200, 200, 131).round()
    model = wb.Autoencoder(33, loss=loss, optimizer=wb.SGD(1), precision="float32", device=device)
    model.set_parameters(w)
    expected, gradients = loss_and_gradients(w, x, keep, model.get_settings())
    assert model.step(csr_array(x), keep[x])["loss"] == pytest.approx(expected, rel=1e-5)
    assert_close_by_norm(w["W2"] - model.get_parameters()["W2"], gradients["W2"], 1e-4, "W2")


def test_a_softmax_too_large_to_keep_is_made_again_alike(monkeypatch):
    x = random_problem(33, 65, 1001)[0]
    kept = wb.Autoencoder(33, device="cpu", **MULT_DAE).fit(x, epochs=2)
    monkeypatch.setattr("workbench.autoencoder.cpu.KEPT_CELLS", 0)
    remade = wb.Autoencoder(33, device="cpu", **MULT_DAE).fit(x, epochs=2)
    assert np.array_equal(remade.scores(x), kept.scores(x))


def test_the_noise_is_the_documented_hash():
    def mix(h):
        h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
        h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
        return h ^ h >> 16

    x, _, w = random_problem(4, 65, 131)
    rows, items = (index.astype(np.uint32) for index in x.nonzero())
    key = np.uint32(2**32 - 9)
    keep = mix(mix(key + rows) + items * np.uint32(0x9E3779B9)) >= int(0.3 * 2**32)
    assert keep.mean() == pytest.approx(0.7, abs=0.06)

    settings = Settings(131, 4, "logistic", "marginal", 0.3, None, 1, 0, 1, 1, False, "float32", 16)
    weights = []
    for mask in (None, keep):
        engine = CpuEngine(settings, wb.SGD(LR))
        engine.write(w)
        engine.bind(csr_array(x), mask)
        engine.begin_epoch(np.arange(65, dtype=np.int32)[::-1], key)
        engine.run(0, 5, 0, wb.SGD(LR))
        weights.append(engine.read(["W1"])["W1"])
    assert np.array_equal(*weights)


@pytest.mark.parametrize("options", [MARGINAL, MULT_DAE])
def test_a_seed_gives_the_same_run_on_both_devices(options, gpu):
    x = csr_array(random_problem(33, 300, 1001)[0])
    settings = {"optimizer": wb.SGD(0.01), "batch_size": 65, "precision": "float32", "seed": 5}
    cpu, cuda = (
        wb.Autoencoder(33, device=device, **settings, **options).fit(x, epochs=3)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda.history["loss"], cpu.history["loss"], rtol=1e-5)
    for name, value in cuda.get_parameters().items():
        assert_close_by_norm(value, cpu.get_parameters()[name], 1e-4, name)


def test_a_million_items(gpu):
    rng, items = np.random.default_rng(0), 1_000_003
    columns = np.append(rng.integers(items, size=69 * 50), np.arange(items - 50, items))
    x = csr_array((np.ones(len(columns)), (np.repeat(np.arange(70), 50), columns)), (70, items))
    cpu, cuda = (
        wb.Autoencoder(1, optimizer=wb.SGD(0.1), precision="float32", device=device).fit(
            x, epochs=1
        )
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda.history["loss"], cpu.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(cuda.recommend(x)["score"], cpu.recommend(x)["score"], rtol=1e-4)


@pytest.mark.parametrize("options", [MARGINAL, MULT_DAE])
def test_a_run_repeats_bit_for_bit_however_it_is_sliced(options, device, monkeypatch):
    """On a GPU, long slices replay graphs on two streams, and single steps are plain launches."""
    x = csr_array(random_problem(33, 300, 1001)[0])

    def run():
        model = wb.Autoencoder(33, optimizer=wb.Adam(0.01), batch_size=4, device=device, **options)
        return model.fit(x, epochs=2).get_parameters()

    in_long_slices = run()
    monkeypatch.setattr("workbench.training.loop.SLICE_SECONDS", 0)
    for name, value in run().items():
        assert np.array_equal(value, in_long_slices[name]), name
