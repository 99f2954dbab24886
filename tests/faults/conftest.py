import numpy as np
import pytest
from scipy import sparse

import workbench as wb


@pytest.fixture(params=["autoencoder", "network"])
def training(request):
    """A maker of small models, and data that gives them three batches and a short one."""
    rng = np.random.default_rng(0)
    if request.param == "autoencoder":
        rows = sparse.csr_array(rng.random((52, 70)) < 0.2)
        return lambda **settings: wb.Autoencoder(33, batch_size=16, **settings), (rows,)
    layers = [wb.Local(4, 3, activation="leaky"), wb.MaxPool(2), wb.Dropout(0.2), wb.Dense(3)]
    data = rng.normal(size=(52, 2, 6, 6)), np.arange(52) % 3
    return lambda **settings: wb.Network((2, 6, 6), layers, batch_size=16, **settings), data


@pytest.fixture
def assert_same_model():
    def check(model, expected):
        found = model.get_parameters()
        for name, values in expected.get_parameters().items():
            assert np.array_equal(found[name], values), name
        assert model.history["loss"].tolist() == pytest.approx(expected.history["loss"].tolist())

    return check
