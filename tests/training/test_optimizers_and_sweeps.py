import numpy as np
import pytest
from numba import njit

import workbench as wb
from workbench.training import cpu


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (wb.SGD, {"lr": -1}),
        (wb.SGD, {"lr": "0.1"}),
        (wb.SGD, {"momentum": 1}),
        (wb.Adam, {"betas": 0.9}),
        (wb.Adam, {"betas": (0.9, 1)}),
        (wb.RMSProp, {"alpha": 2}),
        (wb.AdaGrad, {"weight_decay": float("nan")}),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        kind(**{"lr": 0.1} | settings)


def test_changes_in_flight_are_checked():
    optimizer = wb.SGD(0.1)
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.lr = float("inf")
    with pytest.raises(ValueError, match="change the update rule"):
        optimizer.momentum = 0.9
    with pytest.raises(AttributeError, match="learning_rate"):
        optimizer.learning_rate = 0.2
    assert optimizer == wb.SGD(0.1)


@pytest.mark.parametrize(
    "optimizer",
    [wb.SGD(0.5, 0.5, weight_decay=1), wb.Adam(0.01, (0.9, 0.9), weight_decay=0.01)],
    ids=str,
)
def test_decay_never_reaches_subnormal_numbers(optimizer):
    state = np.zeros((1 + len(optimizer.slots), 8), np.float32)
    state[0] = np.linspace(-0.1, 0.1, 8)
    for step in range(3000):
        plan = cpu.plan_update(optimizer, step, rows=1)
        cpu.update(state, 0, np.zeros(8, np.float32), plan)
        assert ((state == 0) | (abs(state) >= np.finfo(np.float32).tiny)).all()


def test_the_vectorised_functions_are_accurate_to_float32():
    log1p_unit = njit(lambda x: cpu.log1p_unit(x))
    exp_negative = njit(lambda x: cpu.exp_negative(x))
    x = np.linspace(0, 1, 1001, dtype=np.float32)
    np.testing.assert_allclose([*map(log1p_unit, x)], np.log1p(x.astype(float)), rtol=3e-7)
    x *= -40
    np.testing.assert_allclose([*map(exp_negative, x)], np.exp(x.astype(float)), rtol=3e-6)
    assert np.isnan(exp_negative(np.float32("nan")))


@pytest.mark.parametrize(("n", "depth", "m"), [(1, 1, 1), (12, 256, 64), (13, 515, 37)])
@pytest.mark.parametrize("add", [False, True])
def test_a_product_fills_the_top_of_its_output_and_no_more(n, depth, m, add):
    random = np.random.default_rng(0)
    shapes = (n, depth), (depth, m), (n + 7, m)
    a, b, out = (random.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    expected = np.vstack([a @ b + add * out[:n], out[n:]])
    cpu.multiply(a, b, out, add)
    assert np.array_equal(out, expected)


def divide(a, b, scale=1):
    return {"ratio": scale * a / b}


def test_sweep_tries_every_combination():
    table = wb.sweep(divide, {"a": [1, 2], "b": np.array([1, 4])}, inputs={"scale": 8})
    assert table.to_dict("list") == {"a": [1, 1, 2, 2], "b": [1, 4, 1, 4], "ratio": [8, 2, 16, 4]}


def test_a_setting_that_fails_becomes_a_row():
    table = wb.sweep(divide, [{"a": 1, "b": 0}, {"a": 1, "b": 2}])
    assert table["error"][0].startswith("ZeroDivisionError")
    assert table["ratio"][1] == 0.5


def test_sweep_refuses_bad_input():
    with pytest.raises(TypeError, match=r"grid\['a'\] must be a list"):
        wb.sweep(divide, {"a": "tanh"})
    with pytest.raises(TypeError, match="must return a dict"):
        wb.sweep(lambda a: a, {"a": [1]})


def test_a_result_never_hides_a_setting():
    table = wb.sweep(lambda loss: {"loss": 0.5}, {"loss": ["marginal"]})
    assert table.to_dict("records") == [{"loss": "marginal", "loss_result": 0.5}]
