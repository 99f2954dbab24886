"""Settings, defaults and the forms that data may take."""

import numpy as np
import pytest
from scipy import sparse

import workbench as wb

X = np.random.default_rng(0).random((20, 30)) < 0.2


def model_on(device, **settings):
    return wb.Autoencoder(33, precision="float32", device=device, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": 0},
        {"hidden": 1025},
        {"hidden": 8.5},
        {"activation": "relu"},
        {"loss": "l2"},
        {"noise": 1},
        {"noise": float("nan")},
        {"sparsity": 0.5},
        {"sparsity": (0, 1)},
        {"sparsity": (0.5, 2), "activation": "tanh"},
        {"one_target": 2},
        {"zero_scale": -1},
        {"normalize": "no"},
        {"output_bias": float("inf")},
        {"optimizer": "adam"},
        {"batch_size": 0},
        {"precision": "half"},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        wb.Autoencoder(device="cpu", **settings)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("ratings.csv", "read_interactions"),
        (X[0], "users x items"),
        (X[:0], "nothing to train on"),
        (X * 0, "no interactions"),
        (X * -1.0, "positive"),
        (np.where(X, np.nan, 0), "nan"),
        (sparse.csr_array(([1], [30], [0, 1]), shape=(1, 30)), "< 30"),
    ],
)
def test_bad_data_is_refused_before_anything_changes(data, message):
    model = model_on("cpu")
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(data)
    assert model.optimizer is None


def test_every_form_of_a_matrix_trains_alike_and_is_left_alone(device):
    clean = sparse.csr_array(X)
    rows = np.split(clean.indices, clean.indptr[1:-1])
    # Each row is reversed, then repeated, then given an explicit zero.
    indices = np.concatenate([[*row[::-1], *row, 0] for row in rows]).astype(np.int64)
    values = np.concatenate([[*np.full(2 * len(row), 4.5), 0] for row in rows])
    indptr = 2 * clean.indptr + np.arange(len(X) + 1)
    messy = sparse.csr_matrix((values.copy(), indices.copy(), indptr), X.shape)

    expected = model_on(device).fit(clean, epochs=2).scores(clean)
    for form in (X, X * 3, sparse.coo_matrix(X), sparse.csc_array(X), messy, wb.Interactions(X)):
        scores = model_on(device).fit(form, epochs=2).scores(form)
        np.testing.assert_allclose(scores, expected, rtol=1e-5, equal_nan=False)
    assert np.array_equal(messy.indices, indices)
    assert np.array_equal(messy.data, values)
    with pytest.raises(ValueError, match="keep needs CSR"):
        model_on(device).step(messy, keep=np.ones(messy.nnz))
    with pytest.raises(ValueError, match="keep must have shape"):
        model_on(device).step(clean, keep=[True])


def test_defaults_scale_with_the_data_and_yield_to_given_settings():
    model = model_on("cpu")
    small, large = (model.resolved(sparse.eye_array(users, 500)) for users in (600, 100_000))
    assert small["batch_size"] < large["batch_size"]
    assert small["optimizer"].weight_decay > 10 * large["optimizer"].weight_decay
    assert small["output_bias"] > large["output_bias"]
    assert model.get_settings()["batch_size"] is None
    preset = wb.Autoencoder.dsstne(hidden=8, device="cpu")
    assert preset.resolved(X) == preset.get_settings()


def test_parameters_set_before_any_data_are_the_starting_point(device):
    start = model_on(device, seed=7).fit(X, epochs=0).get_parameters()
    model = model_on(device)
    with pytest.raises(ValueError, match="call fit first"):
        model.recommend(X)
    with pytest.raises(ValueError, match="needs all of"):
        model.set_parameters({"W1": start["W1"]})
    model.set_parameters(start)
    for bad, message in [({"W2": start["W1"]}, "shape"), ({"b1": [np.nan] * 33}, "finite")]:
        with pytest.raises(ValueError, match=message):
            model.set_parameters(bad)
    assert np.array_equal(model.fit(X, epochs=0).get_parameters()["W1"], start["W1"])
    assert len(model.fit(X, epochs=1).history) == 1


def test_a_step_larger_than_the_batch_keeps_the_optimisers_state(device):
    models = [model_on(device, batch_size=size) for size in (2, 10**9)]
    for model in models:
        model.fit(X, epochs=0)
        for rows in (X[:2], X, X[:1] * 0):
            model.step(rows)
    narrow, wide = (model.scores(X) for model in models)
    np.testing.assert_allclose(narrow, wide, rtol=1e-4, equal_nan=False)
