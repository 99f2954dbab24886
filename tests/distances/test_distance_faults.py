"""Inputs on which well-known libraries go wrong, each widened to its whole kind.

Faults of neighbour searches are in test_knn.py, and those of bands in test_dtw.py.
"""

import numpy as np
import pytest
from distance_formulas import (
    ANGULAR,
    EVERY,
    LOCKSTEP,
    assert_close,
    assert_identical,
    expected,
    name,
    noise,
)

BY_MAGNITUDE = [options for options in EVERY if options not in ANGULAR]
NORMS = [options for options in BY_MAGNITUDE if options["metric"] != "sqeuclidean"]
FLOATS = [np.float32, np.float64]


def test_air_pressure_does_not_cancel(on):
    X = np.float32([101325, 101326, 101324, 101325]) + np.arange(30, dtype=np.float32)[:, None]
    assert on.cdist(X)[0, :4].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("options", EVERY, ids=name)
def test_a_large_offset_costs_no_accuracy(on, options):
    X, Y = noise(6, 30) + 1e5, noise(20, 30, seed=1) + 1e5
    assert_close(on.cdist(X, Y, **options), expected(X, Y, **options), options["metric"])


@pytest.mark.parametrize("options", EVERY, ids=name)
def test_equal_series_are_at_exactly_zero_and_none_below(on, options):
    i, t = np.ogrid[:30, :24]
    X = np.float32(20 + (7 * i + 3 * t) % 11 / 10)
    D = on.cdist(X, X.copy(), **options)
    assert (D[i % 11 == i.T % 11] == 0).all()
    assert (D >= 0).all()


def test_cosine_stays_within_zero_and_two(on):
    assert on.cdist([[1, 1]], [[1, 1]], "cosine").item() == 0
    X = noise(200, 5)
    opposite = on.cdist(X, -X, "cosine").diagonal()
    assert opposite.max() <= 2
    assert_close(opposite, np.full(200, 2), "cosine")


def test_chebyshev_keeps_nan(on):
    assert np.isnan(on.cdist([[1, np.nan, 3]], [[0, 0, 0]], "chebyshev").item())


@pytest.mark.filterwarnings("ignore:.*undefined")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("options", EVERY, ids=name)
def test_nan_spoils_its_own_series_and_no_other(on, options, normalize):
    for length in (5, 200 if options["metric"] == "dtw" else 4200):
        X, Y = noise(9, length), noise(35, length, seed=1)
        wanted = on.cdist(X, Y, normalize=normalize, **options)
        X[1, 0] = X[8, -1] = Y[3, length // 2] = Y[34, 1] = np.nan
        wanted[[1, 8]] = wanted[:, [3, 34]] = np.nan
        assert_identical(on.cdist(X, Y, normalize=normalize, **options), wanted)
        assert np.isnan(on.cdist(X, normalize=normalize, **options)[1]).all()


@pytest.mark.parametrize("options", BY_MAGNITUDE, ids=name)
def test_infinity_is_infinitely_far_from_all_but_itself(on, options):
    X = np.float32([[1, np.inf, 3], [1, 2, 3], [1, -np.inf, 3]])
    nan, inf = np.nan, np.inf
    wanted = np.float32([[nan, inf, inf], [inf, 0, inf], [inf, inf, nan]])
    assert_identical(on.cdist(X.repeat(7, 0), **options), wanted.repeat(7, 0).repeat(7, 1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("metric", "flawed"),
    [
        ("correlation", [0.1] * 3),
        ("correlation", [0.7] * 1001),
        ("correlation", [5] * 3),
        ("correlation", [5]),
        ("cosine", [0] * 3),
        ("cosine", [1, np.inf, 2]),
    ],
)
def test_an_undefined_angle_is_nan_with_a_warning(on, metric, flawed, dtype):
    X = np.array([flawed], dtype)
    with pytest.warns(RuntimeWarning, match=f"{metric} distance is undefined"):
        D = on.cdist(X, np.vstack([noise(1, len(flawed)), X, 7 * X]), metric)
    assert np.isnan(D).all()


def test_correlation_sees_a_change_in_the_last_bit(on):
    for dtype in FLOATS:
        X = np.full((2, 3), 0.1, dtype)
        X[0, 0] = X[1, 2] = np.nextafter(X[0, 0], dtype(1))
        assert_close(on.pdist(X, "correlation"), [1.5], "correlation")


@pytest.mark.parametrize("options", [*LOCKSTEP, {"metric": "dtw", "radius": 0}], ids=name)
def test_a_million_equal_terms_add_up(on, options):
    X, Y = np.full((1, 1_000_000), 0.1, np.float32), np.zeros((1, 1_000_000), np.float32)
    if options in ANGULAR:
        X[0, ::2], Y[0, ::3] = 0.3, 0.7
    formula = {"metric": "euclidean"} if options["metric"] == "dtw" else options
    wanted = expected(X, Y, **formula)
    assert_close(on.cdist(X, Y, **options), wanted, options["metric"])


def test_squares_beyond_float32(on):
    assert_close(on.cdist(np.float32([[3e19, 0]]), np.float32([[0, 4e19]])), [[5e19]])


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(np.float32, e) for e in (120, 64, -70, -110)] + [(np.float64, e) for e in (1000, -530, -990)],
)
@pytest.mark.parametrize("options", NORMS + ANGULAR, ids=name)
def test_any_result_that_fits_is_returned(on, options, dtype, exponent):
    X, Y, scale = noise(5, 9, dtype=dtype), noise(18, 9, seed=1, dtype=dtype), 2.0**exponent
    wanted = expected(X, Y, **options) * (1 if options in ANGULAR else scale)
    assert_close(on.cdist(X * scale, Y * scale, **options), wanted, options["metric"])


@pytest.mark.parametrize("options", NORMS, ids=name)
def test_a_tiny_difference_between_huge_series(on, options):
    X = np.float32([[1e30, 1e-30, -1e30], [1e30, 0, -1e30]])
    assert_close(on.pdist(X, **options), [1e-30])


@pytest.mark.parametrize("p", [40, 1000.5])
def test_high_powers_stay_in_range(on, p):
    X = np.float32([[300, 300, 1], [0, 0, 0], [0.003, 0.003, 0]])
    wanted = np.array([300, 299.997, 0.003]) * 2 ** (1 / p)
    assert_close(on.pdist(X, "minkowski", p=p), wanted)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 2.0**120), (np.float64, 2.0**-1000)])
def test_z_normalising_at_the_ends_of_the_range(on, dtype, scale):
    X = noise(6, 11, dtype=dtype)
    assert_close(on.pdist(X * scale, normalize=True), on.pdist(X, normalize=True))


@pytest.mark.parametrize("options", LOCKSTEP, ids=name)
def test_unequal_lengths_are_never_truncated(on, options):
    short, long = [1, 2, 3], [1, 2, 3, 50]
    for X, Y in ([short], [long]), ([long], [short]), ([short, long], None):
        with pytest.raises(ValueError, match="length"):
            on.cdist(X, Y, **options)
