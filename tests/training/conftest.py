import threading

import numpy as np
import pytest

import workbench as wb
from workbench.training import loop


@pytest.fixture
def data():
    """Training and held-out items of 100 users in two camps, with text ids."""
    rng = np.random.default_rng(0)
    liked = (np.arange(100)[:, None] % 2 == np.arange(70) % 2) & (rng.random((100, 70)) < 0.4)
    held_out = rng.random(liked.shape) < 0.2
    items = [f"{number:03}" for number in range(70)]
    return tuple(wb.Interactions(liked & part, items=items) for part in (~held_out, held_out))


@pytest.fixture
def new_model(device):
    """Makes models whose epoch on `data` is seven batches."""
    common = {"hidden": 33, "batch_size": 16, "precision": "float32", "device": device}
    return lambda **settings: wb.Autoencoder(**common | settings)


@pytest.fixture
def stop_after(monkeypatch):
    """Makes an event that counts as set once so many batches have run."""
    monkeypatch.setattr(loop, "SLICE_SECONDS", 0)

    class Countdown(threading.Event):
        def __init__(self, batches):
            super().__init__()
            self.batches = batches

        def is_set(self):
            self.batches -= 1
            return self.batches < 0

    return Countdown


@pytest.fixture
def assert_same_run():
    """One device repeats a run bit for bit. Two differ by rounding."""

    def check(model, expected):
        exact = model.device.name == expected.device.name
        close = {"atol": 0 if exact else 1e-4, "rtol": 0, "equal_nan": False}
        for name, value in expected.get_parameters().items():
            np.testing.assert_allclose(model.get_parameters()[name], value, **close, err_msg=name)
        losses = model.history["loss"].tolist()
        assert losses == pytest.approx(expected.history["loss"].tolist(), rel=1e-5)

    return check
