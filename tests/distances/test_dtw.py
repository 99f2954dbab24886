import numpy as np
import pytest
from distance_formulas import assert_close, assert_identical, expected, noise, z_normalised

import workbench as wb
from workbench.distances import cpu
from workbench.io import SeriesSet


def ragged(lengths, *channels, seed=0):
    return [noise(*channels, length, seed=seed + 100 * i) for i, length in enumerate(lengths)]


@pytest.mark.parametrize(("radius", "squared"), [(0, 19), (1, 19), (2, 1), (10**12, 1), (None, 1)])
def test_worked_example(on, radius, squared):
    D = on.cdist([[0, 0, 0, 3, 0, 0]], [[0, 3, 0, 0, 0, 1]], "dtw", radius=radius)
    assert_close(D, [[np.sqrt(squared)]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("radius", [None, 0, 1, 5])
def test_awkward_shapes_match_the_recurrence(on, radius, dtype):
    shapes = [(2, 3, 1, 1), (3, 35, 1, 9), (35, 3, 14, 2), (2, 17, 33, 31), (1, 2, 127, 129)]
    for n, m, x_length, y_length in shapes:
        X, Y = noise(n, x_length, dtype=dtype), noise(m, y_length, seed=1, dtype=dtype)
        D = on.cdist(X, Y, "dtw", radius=radius)
        assert D.dtype == dtype
        assert_close(D, expected(X, Y, "dtw", radius=radius))


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "radius"),
    [
        ((512,), (512,), None),
        ((512,), (513,), 40),
        ((4097,), (4095,), 9),
        ((2, 4100), (2, 4096), 0),
        ((8300,), (20,), None),
        ((400, 420), (400, 410), 5),
    ],
)
def test_long_series_alone_and_in_company(on, x_shape, y_shape, radius):
    X, Y = noise(1, *x_shape), noise(9, *y_shape, seed=1)
    alone = on.cdist(X, Y[:1], "dtw", radius=radius)
    assert_close(alone, expected(X, Y[:1], "dtw", radius=radius))
    assert_identical(on.cdist(X, Y, "dtw", radius=radius)[:, :1], alone)
    assert_identical(on.cdist(Y[:1], X, "dtw", radius=radius), alone)


def test_threads_that_share_each_pair_give_the_same_values(monkeypatch):
    X = noise(5, 2100)
    wanted = wb.cdist(X, metric="dtw", radius=30, device="cpu")
    monkeypatch.setattr(cpu, "WORK_PER_THREAD", 1000)
    assert_identical(wb.cdist(X, metric="dtw", radius=30, device="cpu"), wanted)


def test_a_path_far_from_the_diagonal_of_a_long_pair(on):
    X = np.zeros((2, 7000), np.float32)
    X[0, 100], X[1, 6100] = 3, 4
    assert on.pdist(X, "dtw").item() == on.pdist(X, "dtw", radius=6000).item() == 1
    assert on.pdist(X, "dtw", radius=5999).item() == 5


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("channels", [(), (2,)])
@pytest.mark.parametrize("radius", [None, 0, 2])
def test_ragged_series(on, radius, channels, normalize):
    X = ragged([17, 2, 9, 9], *channels)
    Y = ragged(np.random.default_rng(0).integers(2, 25, 40), *channels, seed=1)
    sides = ([z_normalised(series) for series in side] if normalize else side for side in (X, Y))
    wanted = expected(*sides, "dtw", radius=radius)
    D = on.cdist(X, Y, "dtw", radius=radius, normalize=normalize)
    np.testing.assert_allclose(D, wanted, rtol=1e-5, atol=1e-6 * normalize, equal_nan=False)


@pytest.mark.parametrize("radius", [None, "7%"])
def test_a_ragged_pair_does_not_depend_on_its_batch(on, cut_into_blocks, radius):
    X = ragged([700, 1, 229, 230, 100, 164, 30, 165, 100, 64])  # on both sides of float32's limit
    D = on.cdist(X, metric="dtw", radius=radius)
    alone = [[on.cdist([x], [y], "dtw", radius=radius).item() for y in X] for x in X]
    assert_identical(D, np.float32(alone))
    cut_into_blocks(3)
    assert_identical(on.cdist(X, metric="dtw", radius=radius), D)


def test_padding_is_not_a_gap(on):
    values = np.float32([[1, 2, np.nan, np.nan], [1, 1, 2, 4], [1, np.nan, 2, np.nan]])
    series = SeriesSet(values, lengths=np.array([2, 4, 3]), labels=None, ids=None)
    assert_identical(on.pdist(series, "dtw"), np.float32([2, np.nan, np.nan]))


@pytest.mark.parametrize(
    ("length", "band", "reach"),
    [(100, "29%", 29), (100, "7%", 7), (427, "7%", 30), (100, "0%", 0), (200, "2.5%", 5)],
)
def test_a_percentage_is_rounded_up_exactly(on, length, band, reach):
    spikes = np.eye(length, dtype=np.float32)[[10, 10 + reach, 11 + reach]]
    assert_close(on.cdist(spikes[:1], spikes[1:], "dtw", radius=band), [[0, np.sqrt(2)]])


def test_a_percentage_is_of_each_pairs_longer_series(on):
    X = ragged([10, 41, 20, 33])
    wanted = [
        [expected([x], [y], "dtw", radius=-(-max(len(x), len(y)) // 10)).item() for y in X]
        for x in X
    ]
    assert_close(on.cdist(X, metric="dtw", radius="10%"), wanted)


def test_the_band_widens_by_the_difference_in_length(on):
    short, long = [[0, 2, 0]], [[0, 0, 0, 0, 0, 2, 0]]
    assert on.cdist(short, long, "dtw", radius=1).item() == 0
    assert on.cdist(long, short, "dtw", radius=0).item() == 0


# Squares around half a unit in the last place of a sum near 1, for cells of 23 to 33 bits.
SMALL = np.sqrt(np.outer([0.99, 1.01], 2.0 ** -np.arange(23, 35)).ravel())


def in_float64(X, Y, radius):
    """A quick yardstick, which the tests above hold to the recurrence."""
    return wb.cdist(X, Y, "dtw", radius=radius, dtype=np.float64, device="cpu")


def spiked(length, place, channels=1, small=SMALL):
    """Series of equal small values, and a 1 at this share of the way through the first channel."""
    series = np.float32(small)[:, None, None] * np.ones((channels, length), np.float32)
    series[:, 0, round(place * (length - 1))] = 1
    return series


@pytest.mark.parametrize("radius", [None, 20])
@pytest.mark.parametrize("place", [0, 0.5, 1])
@pytest.mark.parametrize("length", [160, 164, 165, 256, 329, 400, 512, 600])
def test_small_differences_count_beside_a_spike(on, length, place, radius):
    Y = spiked(length, place)
    wanted = np.linalg.norm(np.float64(Y[:, 0]), axis=1)  # against zeros, warping gains nothing
    for x_length in (length, 1):
        X = np.zeros((1, 1, x_length), np.float32)
        D = on.cdist(X, Y, "dtw", radius=radius)
        assert_close(D, [wanted])
        assert_identical(on.cdist(Y, X, "dtw", radius=radius), D.T)
        assert_identical(on.cdist(X, Y[1:2], "dtw", radius=radius), D[:, 1:2])


@pytest.mark.parametrize("radius", [None, 3])
@pytest.mark.parametrize(
    ("channels", "length"), [(70, 129), (70, 130), (70, 131), (400, 1), (400, 9)]
)
def test_small_differences_count_in_many_channels(on, channels, length, radius):
    within_a_cell, along_the_path = SMALL, SMALL / np.sqrt(channels)
    Y = spiked(length, 0, channels, np.r_[within_a_cell[::3], along_the_path[::3]])
    X = np.zeros((1, channels, length), np.float32)
    D = on.cdist(X, Y, "dtw", radius=radius)
    assert_close(D, [np.linalg.norm(np.float64(Y), axis=(1, 2))])
    assert_identical(on.cdist(X, Y[:1], "dtw", radius=radius), D[:, :1])


@pytest.mark.parametrize("radius", [None, 0, "10%"])
def test_spikes_in_a_ragged_batch_on_both_sides_of_float32s_limit(on, radius):
    X = [np.zeros((1, length), np.float32) for length in (1, 100, 164, 165, 520)]
    Y = [
        y for n in (2, 164, 165, 229, 230, 328, 329, 600) for y in spiked(n, 0, small=SMALL[1::12])
    ]
    D = on.cdist(X, Y, "dtw", radius=radius)
    assert_close(D, in_float64(X, Y, radius))
    alone = [[on.cdist([x], [y], "dtw", radius=radius).item() for y in Y] for x in X]
    assert_identical(D, np.float32(alone))


@pytest.mark.parametrize("radius", [None, 8])
@pytest.mark.parametrize("length", [100, 200, 512])
def test_distances_far_below_the_lock_step_distance(on, length, radius):
    shares = np.r_[10.0 ** -np.arange(1, 21), 0]
    X = np.zeros((1, length), np.float32)
    Y = np.float32(shares[:, None] * noise(len(shares), length) / np.sqrt(length))
    X[0, 40:50] = Y[:, 45:55] = noise(10)  # the same shape, a little later
    D = on.cdist(X, Y, "dtw", radius=radius)
    assert_close(D, in_float64(X, Y, radius))
    assert D[0, -1] == 0 < D[0, -2] < 1e-19
    assert_identical(on.cdist(X, Y[3:4], "dtw", radius=radius), D[:, 3:4])


@pytest.mark.parametrize("radius", [None, 10])
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-19, 1e19, 1e30, 1e36])
@pytest.mark.parametrize("length", [100, 200])
def test_any_scale(on, length, scale, radius):
    X, Y = (np.float32(scale * noise(n, length, dtype=np.float64)) for n in (2, 9))
    D, step = on.cdist(X, Y, "dtw", radius=radius), np.finfo(np.float32).smallest_subnormal
    wanted = in_float64(X, Y, radius)
    np.testing.assert_allclose(D, wanted, rtol=1e-5, atol=step, equal_nan=False)


@pytest.mark.parametrize("radius", [None, 10])
@pytest.mark.parametrize("place", [0, 77, 199])
def test_nan_and_infinities_in_longer_series(on, place, radius):
    X, nan, inf = noise(9, 200), np.nan, np.inf
    X[:3, place] = nan, inf, -inf
    wanted = in_float64(noise(9, 200), noise(9, 200), radius)
    wanted[:3] = wanted[:, :3] = inf
    wanted[0] = wanted[:, 0] = wanted[1, 1] = wanted[2, 2] = nan
    D = on.cdist(X, X.copy(), "dtw", radius=radius)
    np.testing.assert_allclose(D, wanted, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("radius", [None, 0, 7])
@pytest.mark.parametrize("shape", [(100,), (200,), (512,), (3, 200)])
def test_small_whole_numbers_give_exact_results(on, shape, radius):
    X, Y = np.split(np.random.default_rng(0).integers(-9, 10, (12, *shape)).astype("f4"), [3])
    assert_identical(on.cdist(X, Y, "dtw", radius=radius), np.float32(in_float64(X, Y, radius)))
