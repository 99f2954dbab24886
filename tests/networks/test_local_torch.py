"""The PyTorch modules, against autograd on a float64 formula."""

import copy

import pytest
from local_formulas import assert_close, assert_close_by_norm

torch = pytest.importorskip("torch")

from workbench.torch import LocallyConnected1d, LocallyConnected2d  # noqa: E402


@pytest.fixture
def device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    return device


@pytest.fixture
def layer(device):
    layer = LocallyConnected2d(7, 17, 5, 3, stride=2, padding=1, activation="tanh", device=device)
    torch.nn.init.normal_(layer.bias)
    return layer


@pytest.fixture
def x(device):
    return torch.randn(33, 7, 5, 5, device=device, requires_grad=True)


def formula(layer, x):
    patches = torch.nn.functional.pad(x.double(), [1] * 4).unfold(2, 3, 2).unfold(3, 3, 2)
    return (torch.einsum("ncijuv,ijfcuv->nfij", patches, layer.weight.double()) + layer.bias).tanh()


def outcome(y, layer, x, loss=lambda y: y.square().sum()):
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(loss(y), leaves)]


def assert_same(ours, theirs, compare=assert_close):
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.device == other.device
        compare(mine.cpu().numpy(), other.cpu().numpy())


@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.transpose(1, 3).cumsum(1).square().sum()])
def test_gradients(layer, x, loss):
    x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    assert_same(outcome(layer(x), layer, x, loss), outcome(formula(layer, x), layer, x, loss))


def test_one_dimension_before_an_activation_in_place(device):
    layer = LocallyConnected1d(2, 5, 12, 4, 2, "causal", 2, bias=False).to(device)
    x = torch.randn(3, 2, 12, device=device, requires_grad=True)
    patches = torch.nn.functional.pad(x.double(), [6, 0]).unfold(2, 7, 2)[..., ::2]
    expected = torch.einsum("ncpk,pfck->nfp", patches, layer.weight.double()).relu()
    assert_same(outcome(layer(x).relu_(), layer, x), outcome(expected, layer, x))
    assert list(layer.state_dict()) == ["weight"]


@pytest.mark.parametrize("frozen", ["x", "weight", "bias"])
def test_frozen_tensors(layer, x, frozen):
    getattr(layer, frozen, x).requires_grad_(False)
    assert_same(outcome(layer(x), layer, x), outcome(formula(layer, x), layer, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(layer, x, mode):
    with mode():
        assert_same([layer(x)], [formula(layer, x)])
        assert layer(x[:0]).shape == (0, 17, 3, 3)


def test_autocast(device, layer, x):
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.bfloat16())
    ours, theirs = outcome(y, layer, x), outcome(formula(layer, x.bfloat16()), layer, x)
    assert y.dtype == torch.float32
    assert_same(ours, theirs, lambda a, b: assert_close_by_norm(a, b, 1e-2))


def test_every_position_starts_with_its_own_fan_in():
    torch.manual_seed(0)
    weight = LocallyConnected2d(8, 50, (6, 7), (3, 2)).weight.detach()
    largest = weight.abs().amax((2, 3, 4, 5)) / (2 / (8 * 3 * 2)) ** 0.5
    assert ((largest > 0.99) & (largest < 1.0001)).all()


def test_state_and_description(layer, x):
    twin = copy.deepcopy(layer)
    twin.reset_parameters()
    assert not torch.equal(twin(x), layer(x))
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(twin(x), layer(x))
    assert repr(layer).startswith(
        "LocallyConnected2d(7, 17, input_size=(5, 5), kernel_size=(3, 3), stride=2, padding=1"
    )


def test_inside_a_compiled_model(layer, x):
    model = torch.compile(torch.nn.Sequential(layer, torch.nn.Tanh()), backend="eager")
    assert_same(outcome(model(x), layer, x), outcome(formula(layer, x).tanh(), layer, x))


def test_bad_input_is_refused_by_name(layer, x):
    with pytest.raises(ValueError, match=r"a batch of \(7, 5, 5\)"):
        layer(x[0])
    with pytest.raises(ValueError, match="x is on meta"):
        layer(x.to("meta"))
    with pytest.raises(TypeError, match="not float64"):
        layer.double()(x.double())
    with pytest.raises(ValueError, match="1-D input"):
        LocallyConnected1d(1, 1, (5, 5), 3)


on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@on_gpu
def test_work_follows_the_current_stream(gpu):
    layer = LocallyConnected2d(7, 17, 5, 3, 2, 1, activation="tanh", device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        x = torch.zeros(33, 7, 5, 5, device="cuda", requires_grad=True)
        outcome(layer(x), layer, x)  # compiles, which would outlast the delay
        torch.cuda._sleep(50_000_000)
        x.detach().normal_()
        assert_same(outcome(layer(x), layer, x), outcome(formula(layer, x), layer, x))


@on_gpu
def test_replayed_as_a_graph(gpu):
    layer = LocallyConnected2d(7, 17, 5, 3, 2, 1, activation="tanh", device="cuda")
    x = torch.randn(33, 7, 5, 5, device="cuda", requires_grad=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outcome(layer(x), layer, x)
    with torch.cuda.graph(graph, stream=stream):
        results = outcome(layer(x), layer, x)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_same(results, outcome(formula(layer, x), layer, x))
