import numpy as np
import pytest
from distance_formulas import EVERY, assert_identical, name, noise

import workbench as wb
from workbench.runtime.topk_cpu import smallest


def assert_sorts(found, D, k, itself=False):
    """The neighbours are the head of a stable sort of the matrix."""
    order = np.argsort(D, axis=1, kind="stable")
    if itself:
        order = order[order != np.arange(len(D))[:, None]].reshape(len(D), -1)
    assert_identical(found[1], order[:, :k].astype(np.int64))
    assert_identical(found[0], np.take_along_axis(D, order[:, :k], axis=1))


def coarse(n, length, seed=0, dtype=np.float32):
    """Series with many ties, and some with NaN or infinity."""
    X = noise(n, length, seed=seed, dtype=dtype).round()
    X[1::7, 0], X[5::31, 1] = np.nan, np.inf
    return X


@pytest.mark.filterwarnings("ignore:.*undefined")
@pytest.mark.parametrize("options", EVERY, ids=name)
@pytest.mark.usefixtures("each_search")
def test_neighbours_are_the_sorted_matrix(on, options):
    X, Y = coarse(70, 6), coarse(203, 6, seed=1)
    D = on.cdist(X, Y, **options)
    for k in (1, 10, 32, 33, 203):
        assert_sorts(on.knn(X, Y, k, **options), D, k)


@pytest.mark.parametrize(
    ("n", "m", "length", "k", "dtype"),
    [
        (1, 1, 3, 1, np.float32),
        (3, 900_000, 2, 10, np.float32),
        (2, 20_000, 3, 20_000, np.float32),
        (700, 2, 3, 2, np.float32),
        (130, 33_000, 2, 10, np.float32),
        (600, 5000, 5, 100, np.float64),
        (5, 40, 4200, 7, np.float32),
    ],
)
@pytest.mark.usefixtures("each_search")
def test_awkward_shapes(on, n, m, length, k, dtype):
    X, Y = coarse(n, length, dtype=dtype), coarse(m, length, seed=1, dtype=dtype)
    assert_sorts(on.knn(X, Y, k, "l1"), on.cdist(X, Y, "l1"), k)


@pytest.mark.parametrize("side", [None, 13])
@pytest.mark.parametrize("metric", ["l1", "dtw"])
@pytest.mark.usefixtures("each_search")
def test_a_set_against_itself_drops_each_row_by_index(on, cut_into_blocks, metric, side):
    X = coarse(90, 2)
    D = on.cdist(X, metric=metric)
    if side:
        cut_into_blocks(side)
    for k in (1, 13, 33, 89):
        assert_sorts(on.knn(X, k=k, metric=metric), D, k, itself=True)
    assert_sorts(on.knn(X, X, 90, metric), D, 90)


def test_ragged_neighbours(on):
    X = [noise(length) for length in range(3, 40)]
    options = {"metric": "dtw", "radius": "10%", "normalize": True}
    assert_sorts(on.knn(X, k=4, **options), on.cdist(X, **options), 4, itself=True)


def test_ties_go_to_the_lower_index(on):
    assert on.knn([[0]], [[1], [-1]] * 10, k=3)[1].tolist() == [[0, 1, 2]]


def test_every_candidate_may_be_an_improvement(on):
    Y = np.arange(3000, 0, -1, dtype=np.float32)[:, None]
    assert on.knn(Y[:1] * 0, Y, k=40)[1].tolist() == [list(range(2999, 2959, -1))]


@pytest.mark.parametrize("k", [1, 7, 1000])
def test_the_selection_on_its_own(k):
    values = coarse(1000, 600).T
    assert_sorts(smallest(values, k), values, k)


@pytest.mark.parametrize(
    ("dataset", "band", "errors"),
    [  # Euclidean, DTW with the learned band and DTW, as the UCR archive publishes them; then L1
        ("GunPoint", "0%", [13, 13, 14, 7]),
        ("ItalyPowerDemand", "0%", [46, 46, 51, 39]),
        ("Trace", "3%", [24, 1, 0, 24]),
        ("ArrowHead", "0%", [35, 35, 52, 36]),
        ("Coffee", "0%", [0, 0, 0, 1]),
        ("OSULeaf", "7%", [116, 94, 99, 110]),
        ("ACSF1", "4%", [46, 38, 36, 16]),
    ],
)
def test_ucr_error_counts(on, dataset, band, errors):
    train, test = wb.datasets.ucr(dataset)

    def count(metric, **options):
        _, nearest = on.knn(test, train, 1, metric, **options)
        return (np.asarray(train.labels)[nearest[:, 0]] != np.asarray(test.labels)).sum()

    assert [count("euclidean"), count("dtw", radius=band), count("dtw"), count("l1")] == errors
