"""The layer's numbers, against Darknet's and against a float64 loop."""

from pathlib import Path

import numpy as np
import pytest
from local_formulas import ACTIVATIONS, Case, assert_close, assert_close_by_norm

import workbench as wb
from workbench.networks import geometry

GOLDEN = Path(__file__).parents[1] / "golden"
ONE = ((1, 1), (1, 1))
CASES = [
    Case((1, 1, 1, 1), 1, (1, 1)),
    Case((1, 3, 5, 4), 5, (3, 3), padding=ONE, activation="leaky"),
    Case((1, 130, 3, 3), 70, (3, 3), padding=ONE),
    Case((3, 2, 9, 7), 17, (2, 3), (3, 4), activation="tanh"),  # pixels that no window covers
    Case((3, 1, 1, 203), 1, (1, 10), (1, 10)),
    Case((3, 2, 3, 2), 5, (2, 2), padding=((3, 4), (5, 0))),  # windows wholly in the padding
    Case((3, 700, 1, 1), 150, (1, 1), activation="relu"),
    Case((8, 67, 3, 4), 150, (3, 3), padding=((1, 0), (0, 1)), activation="leaky"),
    Case((8, 3, 11, 9), 16, (3, 2), (2, 1), ((2, 2), (0, 3)), (2, 3), "logistic"),
    Case((8, 1, 2, 3), 1, (5, 7), padding=((2, 2), (3, 3))),  # a window larger than the image
    Case((9, 5, 6, 5), 70, (1, 1), (2, 2), activation="elu"),
    Case((9, 16, 10, 11), 16, (9, 9), activation="relu"),
    Case((9, 4, 17, 1), 5, (4, 1), (2, 1), ((6, 0), (0, 0)), (2, 1), "selu"),
    Case((33, 1, 12, 12), 5, (5, 5), (2, 2), activation="leaky"),
    Case((33, 1, 1, 95), 1, (1, 10), (1, 10), activation="loggy"),
    Case((33, 7, 5, 5), 17, (3, 3), (2, 2), ONE, activation="ramp"),
    Case((33, 37, 4, 4), 70, (4, 4), activation="relie"),  # one position
    Case((33, 2, 10, 9), 16, (2, 2), (3, 2), dilation=(3, 2)),
    Case((70, 16, 9, 9), 16, (7, 7), (2, 2), activation="relu"),
    Case((70, 9, 2, 3), 150, (2, 2), padding=((0, 1), (1, 0)), activation="plse"),
    Case((70, 3, 4, 6), 1, (3, 5), padding=ONE, activation="hardtan"),
    Case((130, 64, 3, 3), 17, (3, 3), padding=ONE, activation="leaky"),
    Case((130, 1, 7, 6), 5, (1, 2), (1, 3), activation="lhtan"),
    Case((130, 12, 3, 2), 70, (2, 2), dilation=(2, 1), activation="logistic"),
]


def run(case, x, weight, bias, dy, y, **options):
    options |= case.settings
    return wb.local2d(x, weight, bias, **options), *wb.local2d_backward(dy, x, weight, y, **options)


def with_expected(case, x, weight, bias, dy, **options):
    """Pairs of our result and the loop's. Both take their slopes from the loop's y."""
    y = case.forward(x, weight, bias)
    given = y.astype(np.float32)
    expected = y, *case.backward(dy, x, weight, given)
    return zip(run(case, x, weight, bias, dy, given, **options), expected, strict=True)


@pytest.mark.parametrize("name", ["same3_leaky", "stride2_logistic", "gaps_linear", "size5_tanh"])
def test_darknet_layer(device, name):
    golden = np.load(GOLDEN / f"local_{name}.npz")
    x, weight = golden["x"], golden["weights"]
    options = {"stride": int(golden["stride"]), "padding": int(golden["pad"]), "device": device}
    options["activation"] = str(golden["activation"])
    y = wb.local2d(x, weight, golden["biases"], **options)
    results = y, *wb.local2d_backward(golden["dy"], x, weight, y, **options)
    for result, key in zip(results, ["y", "dx", "dW", "db"], strict=True):
        np.testing.assert_allclose(result, golden[key], rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", geometry.ACTIVATIONS)
def test_darknet_activation(device, name):
    golden = np.load(GOLDEN / "local_activations.npz")
    large = np.float32([-1e30, -400, -90, 90, 400, 1e30])
    large_y = ACTIVATIONS[name][0](large.astype(np.float64))
    z, y = np.r_[golden["z"], large], np.r_[golden[f"{name}_y"], np.float32(large_y)]
    # The values go in as biases and come out as their gradients, so no product rounds them.
    x, weight = np.zeros((1, 1, 1)), np.zeros((1, len(z), 1, 1))
    options = {"activation": name, "device": device}
    result = wb.local1d(x, weight, z[:, None], **options)
    np.testing.assert_allclose(result.ravel(), y, rtol=1e-5, atol=1e-6, equal_nan=False)
    given = y.reshape(result.shape)
    slope = wb.local1d_backward(np.ones_like(given), x, weight, given, **options)[2].ravel()
    expected = np.r_[golden[f"{name}_slope"], ACTIVATIONS[name][1](large_y)]
    np.testing.assert_allclose(slope, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float32(device, case):
    for result, expected in with_expected(case, *case.arrays(), device=device):
        assert_close(result, expected)


@pytest.mark.parametrize("case", CASES[1:], ids=str)
def test_mixed(device, case):
    for result, expected in with_expected(case, *case.arrays(), precision="mixed", device=device):
        assert_close_by_norm(result, expected)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("scales", [(1e-8, 1), (1e8, 1), (1, 1e-8), (1, 1e8)], ids=str)
@pytest.mark.parametrize("case", [CASES[7], CASES[13], CASES[18]], ids=str)
def test_values_beyond_the_range_of_float16(device, case, scales, precision):
    x, weight, bias, dy = case.arrays()
    arrays = x * scales[0], weight, bias * scales[0], dy * scales[1]
    for result, expected in with_expected(case, *arrays, precision=precision, device=device):
        assert_close_by_norm(result, expected, 2e-3 if precision == "mixed" else 1e-5)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("poisoned", ["x", "weight", "dy"])
@pytest.mark.parametrize("case", [CASES[3], CASES[7], CASES[13], CASES[21]], ids=str)
def test_nan_stays_where_it_belongs(device, case, poisoned, precision):
    x, weight, bias, dy = case.arrays()
    y = case.forward(x, weight, bias).astype(np.float32)
    {"x": x[1, -1, 1], "weight": weight[-1, 0, -1], "dy": dy[-1, 0, 0]}[poisoned][...] = np.nan
    expected = case.forward(x, weight, bias), *case.backward(dy, x, weight, y)
    results = run(case, x, weight, bias, dy, y, precision=precision, device=device)
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(exact))
        assert_close_by_norm(np.nan_to_num(result), np.nan_to_num(exact))


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("case", [CASES[7], CASES[13], CASES[21]], ids=str)
def test_results_repeat_bit_for_bit(device, case, precision):
    arrays = case.arrays()
    y = case.forward(*arrays[:3])
    first, *others = (run(case, *arrays, y, precision=precision, device=device) for _ in range(3))
    for other in others:
        assert [each.tobytes() for each in other] == [each.tobytes() for each in first]


@pytest.mark.parametrize("case", [CASES[3], CASES[7], CASES[13], CASES[21]], ids=str)
def test_no_bias_no_dx_and_accumulation(device, case):
    x, weight, bias, dy = case.arrays()
    options = case.settings | {"device": device}
    y = wb.local2d(x, weight, **options)
    assert_close(y, case.forward(x, weight, None))
    expected = case.backward(dy, x, weight, y)

    dx, dweight, dbias = wb.local2d_backward(dy, x, weight, y, need_dx=False, **options)
    assert dx is None
    assert_close(dweight, expected[1])
    assert_close(dbias, expected[2])

    starts = x, weight, bias
    for wanted in (1, 1, 1), (0, 1, 0), (1, 0, 1):
        sums = [start.copy() if want else None for start, want in zip(starts, wanted)]
        results = wb.local2d_backward(dy, x, weight, y, accumulate=sums, **options)
        for result, total, start, exact in zip(results, sums, starts, expected, strict=True):
            assert total is None or result is total
            assert_close(result, exact if total is None else exact + start)


@pytest.mark.parametrize(
    ("padding", "pixels"),
    [("valid", (0, 0)), ("same", (2, 3)), ("causal", (6, 0)), (2, (2, 2)), ((1, 4), (1, 4))],
)
def test_one_dimension(device, padding, pixels):
    case = Case((3, 2, 1, 12), 5, (1, 4), (1, 2), ((0, 0), pixels), (1, 2), "tanh")
    x, weight, bias, dy = case.arrays()
    exact = case.forward(x, weight, bias)
    dx, dweight, dbias = case.backward(dy, x, weight, exact)
    expected = exact[:, :, 0], dx[:, :, 0], dweight[0, :, :, :, 0], dbias[:, 0]

    x, weight = x[:, :, 0], weight[0, :, :, :, 0]
    options = {"stride": 2, "padding": padding, "dilation": 2, "activation": "tanh"}
    y = wb.local1d(x, weight, bias[:, 0], device=device, **options)
    gradients = wb.local1d_backward(dy[:, :, 0], x, weight, y, device=device, **options)
    for result, exact in zip([y, *gradients], expected, strict=True):
        assert_close(result, exact)
