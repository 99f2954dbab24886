"""Every metric against its formula, on shapes that straddle the kernels' tiles and runs."""

import numpy as np
import pandas as pd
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
    z_normalised,
)
from scipy.spatial.distance import squareform

SHAPES = [
    (1, 1, 2),
    (1, 300, 7),
    (300, 1, 7),
    (3, 5, 1),
    (131, 67, 3),
    (67, 131, 33),
    (530, 1100, 9),
    *((5, 19, length) for length in (127, 128, 129, 1023, 1024, 1025, 4095, 4096, 4097)),
    (21, 70, 8300),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", LOCKSTEP, ids=name)
def test_awkward_shapes_match_scipy(on, options, dtype):
    for n, m, length in SHAPES:
        if length == 1 and options["metric"] == "correlation":
            continue
        X, Y = noise(n, length, dtype=dtype), noise(m, length, seed=1, dtype=dtype)
        D = on.cdist(X, Y, **options)
        assert D.dtype == dtype
        assert_close(D, expected(X, Y, **options), options["metric"])


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, 3.605551),
        ({"metric": "l1"}, 5),
        ({"metric": "manhattan"}, 5),
        ({"metric": "l2"}, 3.605551),
        ({"metric": "sqeuclidean"}, 13),
        ({"metric": "minkowski"}, 3.605551),
        ({"metric": "minkowski", "p": 1}, 5),
        ({"metric": "minkowski", "p": 3}, 3.271066),
        ({"metric": "minkowski", "p": np.inf}, 3),
        ({"metric": "cosine"}, 0.305121),
        ({"metric": "correlation"}, 1.240192),
    ],
)
def test_names_and_defaults(on, options, value):
    assert on.cdist([[1, 2, 3]], [[4, 0, 3]], **options).item() == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("options", EVERY, ids=name)
def test_a_pair_does_not_depend_on_its_batch(on, options):
    for length in (40, 600 if options["metric"] == "dtw" else 4200):
        X, Y = noise(37, length), noise(70, length, seed=1)
        D = on.cdist(X, Y, **options)
        assert_identical(on.cdist(Y, X, **options).T, D)
        for part in np.s_[5:6, 66:67], np.s_[36:, :], np.s_[:, 3:4], np.s_[2:9, 11:50]:
            assert_identical(on.cdist(X[part[0]], Y[part[1]], **options), D[part])


@pytest.mark.parametrize("options", EVERY, ids=name)
def test_one_triangle_gives_the_whole_matrix(on, options):
    for n in (1, 2, 150, 601):
        X = noise(n, 17)
        D = on.cdist(X, **options)
        assert_identical(D, on.cdist(X, X.copy(), **options))
        assert_identical(on.pdist(X, **options), squareform(D))  # which checks the symmetry


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("options", [LOCKSTEP[0], ANGULAR[1], EVERY[-1]], ids=name)
def test_blocks_change_nothing(on, cut_into_blocks, options, normalize):
    X, Y, options = noise(45, 20), noise(31, 20, seed=1), {**options, "normalize": normalize}

    def results():
        return on.cdist(X, Y, **options), on.cdist(X, **options), on.pdist(X, **options)

    whole = results()
    cut_into_blocks(11)
    for actual, wanted in zip(results(), whole):
        assert_identical(actual, wanted)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("options", EVERY, ids=name)
def test_channels_and_z_normalising(on, options, normalize):
    scales = np.float32([[1], [30], [0.01]])
    X, Y = noise(5, 3, 21) * scales + 4, noise(9, 3, 21, seed=1) * scales
    sides = map(z_normalised, (X, Y)) if normalize else (X, Y)
    D = on.cdist(X, Y, normalize=normalize, **options)
    assert_close(D, expected(*sides, **options), options["metric"])


def test_z_normalising_maps_a_constant_channel_to_zeros(on):
    X = np.float32([[[0.1] * 7, range(7)], [[-3e38] * 7, range(0, 14, 2)]])
    Y = np.float32([[[5] * 7, [0.7] * 7]])
    assert_close(on.cdist(X, Y, "sqeuclidean", normalize=True), [[7], [7]])


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        pd.DataFrame,
        list,
        lambda X: X.repeat(3, axis=1)[:, ::3],
        lambda X: X.repeat(2, axis=0)[1::2],
        lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
        lambda X: X.astype(">f4"),
        lambda X: np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),  # read-only
    ],
)
def test_layout_of_the_input_is_immaterial(on, disguise):
    X, Y = noise(19, 13), noise(23, 13, seed=1)
    for options in LOCKSTEP[0], ANGULAR[0], EVERY[-1]:
        assert_identical(on.cdist(disguise(X), disguise(Y), **options), on.cdist(X, Y, **options))


def test_input_is_left_untouched(on):
    X = noise(9, 12)
    on.cdist(X, metric="correlation", normalize=True)
    assert_identical(X, noise(9, 12))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int32])
def test_integers_never_wrap(on, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    X = np.array([[low, high], [high, low], [high, low + 1]], dtype)
    span = high - low
    assert_identical(on.pdist(X, "l1"), np.float64([2 * span, 2 * span - 1, 1]))


def test_precision_is_narrowed_only_on_request(on):
    X, Y = np.float32([[1]]), np.float64([[1 + 2**-40]])
    assert_identical(on.cdist(X, Y), np.float64([[2**-40]]))
    assert_identical(on.cdist(X, Y, dtype="float32"), np.float32([[0]]))
    assert on.cdist(X, dtype=np.float64).dtype == np.float64


def test_no_series_gives_an_empty_result(on):
    assert on.cdist(noise(0, 4), noise(3, 4)).shape == (0, 3)
    assert on.cdist(noise(3, 4), noise(0, 4)).shape == (3, 0)
    assert on.knn(noise(0, 4), noise(3, 4), k=2)[1].shape == (0, 2)


def test_out_may_be_a_memmap_filled_block_by_block(on, cut_into_blocks, tmp_path):
    X = noise(70, 9)
    wanted = on.cdist(X)
    cut_into_blocks(32)
    out = np.lib.format.open_memmap(tmp_path / "D.npy", "w+", np.float32, (70, 70))
    assert on.cdist(X, out=out) is out
    out.flush()
    assert_identical(np.load(tmp_path / "D.npy"), wanted)


@pytest.mark.parametrize("options", [LOCKSTEP[1], EVERY[-1]], ids=name)
def test_nothing_is_written_around_out(on, options):
    X = noise(37, 9)
    for Y in X, noise(21, 9), noise(2, 9):
        frame = np.full((len(X) + 8, len(Y) + 40), -1, np.float32)
        inside = frame[4:-4, 19:-21]
        on.cdist(X, Y, out=inside, **options)
        assert_identical(inside, on.cdist(X, Y, **options))
        assert (frame == -1).sum() == frame.size - inside.size


def test_masked_samples_are_nan_in_a_list_too(on):
    X = np.ma.masked_equal([[1, -999], [1, 2], [4, 6]], -999)
    for form in X, list(X):
        assert_identical(on.pdist(form), np.float64([np.nan, np.nan, 5]))
