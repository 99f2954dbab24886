"""Bad input gets an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

GOOD = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("X", "error", "cause"),
    [
        ([["1", "2", "3"]], TypeError, "text"),
        (pd.DataFrame({"name": ["a"], "x": [1.0], "y": [2.0]}), TypeError, "'name'"),
        (GOOD * 1j, TypeError, "complex"),
        (sparse.csr_array(GOOD), TypeError, "sparse"),
        (np.ones(3), ValueError, "single series"),
        (np.ones((2, 1, 1, 3)), ValueError, r"\(2, 1, 1, 3\)"),
        (np.ones((2, 0)), ValueError, "no samples"),
        ([[1, 2, 3], []], ValueError, "no samples"),
        (np.ones((2, 4)), ValueError, "lengths differ"),
        (np.ones((2, 3, 1)), ValueError, "channel"),
        ([np.ones((2, 3)), np.ones((1, 3))], ValueError, "channels"),
        (np.array([[2**53 + 1, 0, 0]]), ValueError, r"2\*\*53"),
    ],
)
def test_bad_series(on, X, error, cause):
    for call in on.cdist, on.knn:
        for sides in (X, GOOD), (GOOD, X):
            with pytest.raises(error, match=cause):
                call(*sides)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"metric": "euclidian"}, ValueError, "unknown metric 'euclidian'.*euclidean"),
        ({"metric": len}, TypeError, "metric"),
        ({"metric": "minkowski", "p": 0.5}, ValueError, "p >= 1"),
        ({"metric": "minkowski", "p": np.nan}, ValueError, "p >= 1"),
        ({"metric": "l1", "p": 3}, ValueError, "minkowski"),
        ({"radius": 3}, ValueError, "dtw"),
        *(({"metric": "dtw", "radius": r}, ValueError, "radius") for r in (-1, 0.1, "7", "101%")),
        ({"dtype": np.int32}, ValueError, "dtype"),
    ],
)
def test_bad_options(on, options, error, cause):
    for call in on.cdist, on.pdist, on.knn:
        with pytest.raises(error, match=cause):
            call(GOOD, **options)


@pytest.mark.parametrize(
    ("Y", "k", "error"),
    [(GOOD, 3, ValueError), (None, 2, ValueError), (GOOD, 0, ValueError), (GOOD, 1.5, TypeError)],
)
def test_bad_k(on, Y, k, error):
    with pytest.raises(error, match="k must"):
        on.knn(GOOD, Y, k)


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (np.zeros((2, 3), np.float32), ValueError, r"\(2, 2\)"),
        (np.zeros((2, 2)), ValueError, "float32"),
        (np.zeros((2, 4), np.float32)[:, ::2], ValueError, "contiguous"),
        (np.broadcast_to(np.zeros(2, np.float32), (2, 2)), ValueError, "read-only"),
        (GOOD[:, :2], ValueError, "shares memory"),
        ([[0, 0], [0, 0]], TypeError, "list"),
    ],
)
def test_bad_out(on, out, error, cause):
    with pytest.raises(error, match=cause):
        on.cdist(GOOD, out=out)
