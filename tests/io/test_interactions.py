from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import workbench as wb
from workbench.resources import resource_dir


@pytest.fixture(scope="module")
def data():
    return wb.datasets.movielens()


def pair_set(data):
    rows, columns = data.matrix.nonzero()
    return set(zip(data.users[rows], data.items[columns]))


def test_seed_zero_is_the_published_split(data):
    golden = np.load(Path(__file__).parents[1] / "golden/autoencoder_split.npz")
    ratings = pd.read_csv(resource_dir("data") / "movielens/ratings.csv.xz")
    held_out = np.unpackbits(golden["test_bits"], count=len(ratings)).astype(bool)
    train, test = data.split(0.2, seed=0)
    scored = ratings[held_out & ratings["movieId"].isin(train.items)]
    assert pair_set(train) == set(zip(ratings["userId"][~held_out], ratings["movieId"][~held_out]))
    assert pair_set(test) == set(zip(scored["userId"], scored["movieId"]))
    assert train.matrix.shape == test.matrix.shape == (671, 8395)


@pytest.mark.parametrize("fraction", [0.05, 0.25])
def test_any_fraction_seed_and_depth(data, fraction):
    train = data.split(fraction, seed=1)[0]
    inner = train.split(fraction, seed=1)[0]
    assert train.matrix.nnz / data.matrix.nnz == pytest.approx(1 - fraction, abs=0.005)
    assert inner.matrix.nnz / train.matrix.nnz == pytest.approx(1 - fraction, abs=0.005)
    assert pair_set(train) != pair_set(data.split(fraction, seed=2)[0])


def test_split_users(data):
    train, validation, test = data.split_users(50, 70)
    assert sorted([*train.users, *validation[0].users, *test[0].users]) == data.users.tolist()
    assert (len(validation[0].users), len(test[0].users)) == (50, 70)
    assert train.matrix.sum(axis=0).min() == 1
    for given, scored in (validation, test):
        assert given.users.equals(scored.users) and given.items.equals(train.items)
        users, items = set(given.users), set(train.items)
        expected = {
            (user, item) for user, item in pair_set(data) if user in users and item in items
        }
        assert pair_set(given) | pair_set(scored) == expected
        counts = (given.matrix + scored.matrix).sum(axis=1)
        assert given.matrix.nnz + scored.matrix.nnz == len(expected)
        np.testing.assert_array_equal(scored.matrix.sum(axis=1), counts // 5)
    assert pair_set(data.split_users(50, 70)[2][1]) == pair_set(test[1])


def test_any_matrix_becomes_canonical_and_is_left_alone():
    matrix = sparse.csr_array(([2.0, 0.0, 3.0, 4.0], [2, 1, 0, 2], [0, 4]), shape=(1, 3))
    data = wb.Interactions(matrix, ["u"], ["a", "b", "c"])
    assert (data.matrix.indices.tolist(), data.matrix.data.tolist()) == ([0, 2], [1, 1])
    assert matrix.indices.tolist() == [2, 1, 0, 2]


def test_bad_arguments(data):
    with pytest.raises(ValueError, match="between 0 and 1"):
        data.split(20)
    with pytest.raises(ValueError, match="already split"):
        train = data.split()[0]
        wb.Interactions(train.matrix, train.users, train.items).split()
    with pytest.raises(ValueError, match="of 671 users"):
        data.split_users(10_000, 10_000)
    with pytest.raises(ValueError, match="2 distinct user ids"):
        wb.Interactions(np.eye(2), ["a", "a"])
    with pytest.raises(ValueError, match="NaN"):
        wb.Interactions(np.array([[np.nan]]))


def test_a_wrapped_matrix_is_checked_like_a_bare_one():
    with pytest.raises(ValueError, match="positive"):
        wb.Interactions(np.array([[1, -1]]))  # a dislike must not count as a like
    with pytest.raises(ValueError, match="< 30"):
        wb.Interactions(sparse.csr_array(([1], [30], [0, 1]), shape=(1, 30)))


def test_a_frame_keeps_its_ids_and_a_list_of_pairs_is_sent_to_its_reader():
    pairs = pd.DataFrame({"userId": [1, 1, 2, 3], "item": [70, 50, 50, 90]})
    data = wb.Interactions(pd.crosstab(pairs.userId, pairs.item), titles={90: "Up"})
    assert pair_set(data) == {*zip(pairs.userId, pairs.item)}
    assert wb.Popularity(data).recommend(data, users=[1]).title.tolist() == ["Up"]
    with pytest.raises(ValueError, match="read_interactions"):
        wb.Interactions(pairs)


def test_later_edits_to_the_matrix_given_change_nothing():
    matrix = sparse.csr_array(np.arange(12.0).reshape(3, 4))
    before = pair_set(data := wb.Interactions(matrix))
    matrix.data[::2] = 0
    matrix.eliminate_zeros()
    assert pair_set(data) == before


def test_parts_share_the_titles(data):
    assert all(part.titles is data.titles for part in data.split_users(5, 5)[1])


def test_users_are_held_out_by_count(data):
    with pytest.raises(TypeError, match="whole numbers of users"):
        data.split_users(0.1, 0.1)
