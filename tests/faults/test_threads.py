"""Four threads at once get, bit for bit, what each gets alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import workbench as wb

SEEDS = range(4)


def at_once(work):
    start = threading.Barrier(len(SEEDS))

    def together(seed):
        start.wait()
        return work(seed)

    with ThreadPoolExecutor(len(SEEDS)) as pool:
        return list(pool.map(together, SEEDS))


def functions(seed, device):
    """Shapes are alike in all threads, so that they share plans and pooled memory."""
    rng = np.random.default_rng(seed)
    shapes = (40, 24), (70, 24), (16, 2, 6, 6), (4, 4, 4, 2, 3, 3), (16, 2, 9), (7, 4, 2, 3)
    X, Y, x, weight, line, taps = (rng.standard_normal(shape, np.float32) for shape in shapes)
    y = wb.local2d(x, weight, activation="tanh", device=device)
    return [
        y,
        *wb.local2d_backward(y, x, weight, y, activation="tanh", device=device),
        wb.local1d(line, taps, device=device),
        wb.cdist(X, Y, "correlation", device=device),
        wb.cdist(X[:8], Y[:8], "dtw", radius=3, device=device),
        *wb.knn(X, Y, device=device),
    ]


def assert_same_arrays(found, expected):
    assert all(np.array_equal(a, b) for a, b in zip(found, expected, strict=True))


def test_functions(device):
    rounds = at_once(lambda seed: [functions(seed, device) for _ in range(5)])
    for seed, results in enumerate(rounds):
        for found in results:
            assert_same_arrays(found, functions(seed, device))


def test_fits_beside_functions(device, training, assert_same_model):
    new, data = training

    def work(seed):
        model = new(seed=seed, device=device).fit(*data, 2)
        results = functions(seed, device)
        return model.fit(*data, 2), results

    for seed, (model, results) in enumerate(at_once(work)):
        assert_same_model(model, new(seed=seed, device=device).fit(*data, 4))
        assert_same_arrays(results, functions(seed, device))


def test_one_model_serves_them_all(device, training):
    new, data = training
    model = new(device=device).fit(*data, 1)
    predict = model.scores if isinstance(model, wb.Autoencoder) else model.predict_proba

    def work(seed):
        return predict(data[0][10 * seed : 10 * seed + 10])

    assert_same_arrays(at_once(work), map(work, SEEDS))
