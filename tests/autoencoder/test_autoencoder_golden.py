"""Three steps against float64 results whose gradients were checked by automatic differentiation."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

import workbench as wb

GOLDEN = Path(__file__).parents[1] / "golden"
NAMES = ("W1", "b1", "W2", "b2")


def optimizer_for(rule, hyper):
    lr, mu, decay = hyper["alpha"], hyper["mu"], {"weight_decay": hyper["lam"], "l1": hyper["lam1"]}
    return {
        "sgd": wb.SGD(lr, **decay),
        "momentum": wb.SGD(lr, momentum=mu, **decay),
        "nesterov": wb.SGD(lr, momentum=mu, nesterov=True, **decay),
        "adagrad": wb.AdaGrad(lr, **decay),
        "rmsprop": wb.RMSProp(lr, alpha=mu, **decay),
        "adam": wb.Adam(lr, betas=(mu, hyper["mu1"]), **decay),
    }[rule]


def replay(case, rule, device):
    """The golden file, a model at its starting point, and its batches with their noise masks."""
    golden = dict(np.load(GOLDEN / f"autoencoder_{case}.npz"))
    hyper = json.loads(str(golden["hyper"]))
    margins = ("one_target", "zero_target", "one_scale", "zero_scale")
    model = wb.Autoencoder(
        hidden=hyper["n_hidden"],
        noise=hyper["denoise_p"],
        sparsity=(hyper["sparse_p"], hyper["sparse_beta"]),
        optimizer=optimizer_for(rule, hyper),
        precision="float32",
        device=device,
        **{name: hyper[name] for name in margins},
    )
    model.set_parameters({name: golden[name] for name in NAMES})
    indptr, indices, offsets = golden["indptr"], golden["indices"], golden["batch_offsets"]
    matrix = csr_array((np.ones(len(indices)), indices, indptr), (offsets[-1], hyper["n_items"]))
    batches = [
        (matrix[start:stop], golden["keep"][indptr[start] : indptr[stop]])
        for start, stop in pairwise(offsets)
    ]
    return golden, model, batches


def assert_parameters(model, golden, prefix, tolerance):
    for name, value in model.get_parameters().items():
        expected = golden[f"{prefix}_{name}"]
        np.testing.assert_allclose(value, expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("case", ["seed", "margins"])
def test_sgd_losses_parameters_and_scores(case, device):
    golden, model, batches = replay(case, "sgd", device)
    for step, (rows, keep) in enumerate(batches):
        _, _, error, regularization, _ = golden["loss"][step]
        expected = {
            "loss": error / rows.shape[0] + regularization,
            "regularization": regularization,
        }
        assert model.step(rows, keep) == pytest.approx(expected, rel=1e-5)
        if step == 0:
            assert_parameters(model, golden, "sgd1", 1e-5)
    assert_parameters(model, golden, "sgd3", 1e-5)
    np.testing.assert_allclose(model.scores(batches[0][0]), golden["scores"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("rule", ["momentum", "nesterov", "adagrad", "rmsprop", "adam"])
def test_update_rules(rule, device):
    golden, model, batches = replay("margins", rule, device)
    for rows, keep in batches:
        model.step(rows, keep)
    assert_parameters(model, golden, f"{rule}3", 1e-5 if rule in ("momentum", "nesterov") else 1e-4)
