"""recommend and evaluate against plain loops, and the matching of ids."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import workbench as wb
from workbench.autoencoder import evaluation, ranking

USERS, ITEMS = 40, 301
USER_IDS = [f"user {number:03}" for number in range(USERS)]
ITEM_IDS = [f"{number:04}é" for number in range(ITEMS)]

draws = np.random.default_rng(0).random((USERS, ITEMS))
SEEN, HELD_OUT = draws < 0.2, draws > 0.9
SEEN[0], SEEN[1], SEEN[2], HELD_OUT[:2] = False, True, ~HELD_OUT[2], False
SEEN[3], HELD_OUT[3] = np.arange(ITEMS) >= 3, np.arange(ITEMS) < 2
TRAIN, TEST = (wb.Interactions(x, USER_IDS, ITEM_IDS) for x in (SEEN, HELD_OUT))


def trained(device, **settings):
    model = wb.Autoencoder(33, precision="float32", device=device, **settings)
    return model.fit(TRAIN, epochs=2)


def ranked(scores, user):
    return [item for item in np.argsort(-scores[user], kind="stable") if not SEEN[user, item]]


@pytest.mark.parametrize("loss", ["marginal", "multinomial"])
@pytest.mark.parametrize("k", [5, 1000])
def test_recommend_lists_the_best_unseen_items(loss, k, device, monkeypatch):
    monkeypatch.setattr("workbench.autoencoder.cpu.RANKED_ROWS", (1, 17))
    model = trained(device, loss=loss)
    scores, table = model.scores(TRAIN), model.recommend(TRAIN, k)
    assert list(table) == ["user", "rank", "item", "score"]
    for user, name in enumerate(USER_IDS):
        listed, best = table[table["user"] == name], ranked(scores, user)[:k]
        items = TRAIN.items.get_indexer(listed["item"])
        assert listed["rank"].tolist() == list(range(1, len(best) + 1))
        assert len(set(items)) == len(best)
        assert not SEEN[user, items].any()
        for actual in (listed["score"], scores[user, items]):
            np.testing.assert_allclose(actual, scores[user, best], rtol=1e-5, equal_nan=False)


def test_ties_go_to_the_lower_item_and_saturated_scores_still_rank(device):
    model = trained(device)
    bias = np.where(np.arange(ITEMS) == 70, 60, 50)
    model.set_parameters({"W2": np.zeros((33, ITEMS)), "b2": bias})
    assert model.recommend(SEEN[:1], 4)["item"].tolist() == [ITEM_IDS[i] for i in (70, 0, 1, 2)]


def test_a_ruined_model_neither_recommends_nor_saves(device, tmp_path):
    model = wb.Autoencoder(
        33, optimizer=wb.SGD(1e30, weight_decay=1), precision="float32", device=device
    )
    for _ in range(4):
        model.step(TRAIN)
    with pytest.raises(wb.DivergenceError, match="NaN"):
        model.recommend(TRAIN)
    with pytest.raises(ValueError, match="finite"):
        model.save(tmp_path / "model")


def test_recommend_for_chosen_users_with_titles(device):
    titles = pd.Series({item: f"Film {item}" for item in reversed(ITEM_IDS)})
    data, model = wb.Interactions(SEEN, USER_IDS, ITEM_IDS, titles), trained(device)
    table = model.recommend(data, 2, users=["user 009", "user 004"])
    assert table["user"].tolist() == ["user 009"] * 2 + ["user 004"] * 2
    assert table["title"].tolist() == [f"Film {item}" for item in table["item"]]
    assert model.recommend(data, 2, users="user 009")["item"].equals(table["item"][:2])
    assert model.recommend(data, users=[]).empty
    with pytest.raises(ValueError, match="no user 'nobody'"):
        model.recommend(data, users=["nobody"])


def test_new_users_items_are_matched_by_id(device):
    model = trained(device)
    newcomer = wb.Interactions([[1, 1, 1]], ["new"], [ITEM_IDS[90], "unknown", ITEM_IDS[7]])
    with pytest.warns(UserWarning, match="1 interactions with unknown items"):
        table = model.recommend(newcomer)
    expected = model.recommend(np.isin(np.arange(ITEMS), [7, 90])[None])
    assert table[["item", "score"]].equals(expected[["item", "score"]])
    with pytest.raises(ValueError, match="no item id matches"):
        model.recommend(wb.Interactions([[1, 1]], items=[7, 90]))
    with pytest.raises(ValueError, match="expected 301 items"):
        model.recommend(SEEN[:, :-1])


def test_metrics_follow_their_definitions_across_blocks(monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_RANKS", 17 * ITEMS)
    monkeypatch.setattr(ranking, "BLOCK_SCORES", 7 * ITEMS)
    similarity = np.random.default_rng(1).integers(3, size=(ITEMS, ITEMS))  # many ties
    expected, listed = {}, set()
    for user in np.flatnonzero(HELD_OUT.any(axis=1)):
        items = ranked(SEEN @ similarity, user)
        hits, count = HELD_OUT[user, items], HELD_OUT[user].sum()
        gains = 1 / np.log2(np.arange(ITEMS) + 2)
        listed.update(items[:10])
        expected[USER_IDS[user]] = {
            "recall@5": hits[:5].sum() / min(5, count),
            "ndcg@10": gains[np.flatnonzero(hits[:10])].sum() / gains[: min(10, count)].sum(),
            "ndcg@500": gains[np.flatnonzero(hits)].sum() / gains[:count].sum(),
            "precision@10": hits[:10].sum() / 10,
        }
    expected = pd.DataFrame(expected).T.rename_axis("user")

    arguments = lambda rows: rows @ similarity, TRAIN, TEST, [*expected, "coverage"]
    pd.testing.assert_frame_equal(wb.evaluate(*arguments, per_user=True), expected)
    summary = wb.evaluate(*arguments)
    assert summary["mean"].tolist() == pytest.approx([*expected.mean(), len(listed) / ITEMS])
    errors = expected.std() / np.sqrt(len(expected))
    assert summary["stderr"].tolist()[:-1] == pytest.approx(errors.tolist())


def test_a_model_and_its_score_function_evaluate_alike(device):
    for model in (trained(device), wb.Popularity(TRAIN)):
        direct, as_function = (wb.evaluate(m, TRAIN, TEST) for m in (model, model.scores))
        pd.testing.assert_frame_equal(direct, as_function, atol=1e-3)


def test_held_out_data_is_matched_by_id():
    model = wb.Popularity(TRAIN)
    shuffled = wb.Interactions(HELD_OUT[:1:-1, ::-1], USER_IDS[:1:-1], ITEM_IDS[::-1])
    assert wb.evaluate(model, TRAIN, shuffled).equals(wb.evaluate(model, TRAIN, TEST))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"metrics": ["auc"]}, ValueError, "unknown metric 'auc'"),
        ({"metrics": "recall@0"}, ValueError, "unknown metric"),
        ({"model": "popular"}, TypeError, "recommender or a function"),
        ({"model": lambda rows: np.full(rows.shape, np.nan)}, ValueError, "NaN"),
        ({"model": lambda rows: np.zeros(ITEMS)}, ValueError, "scores of shape"),
        ({"test": csr_array((USERS, ITEMS))}, ValueError, "no user has a held-out item"),
        ({"test": HELD_OUT[1:]}, ValueError, "expected 40 users"),
    ],
)
def test_evaluate_refuses_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        wb.evaluate(**{"model": wb.Popularity(TRAIN), "train": TRAIN, "test": TEST} | arguments)


def test_held_out_items_that_were_given_are_pointed_out():
    given = np.eye(4)
    with pytest.raises(ValueError, match="also given"):
        wb.evaluate(wb.Popularity(given), given, given)
    with pytest.warns(UserWarning, match="4 held-out items are also given"):
        wb.evaluate(wb.Popularity(given), given, np.ones((4, 4)))


def test_a_scorer_may_return_a_tensor_that_needs_gradients():
    scores = pytest.importorskip("torch").arange(SEEN.shape[1]).float().requires_grad_()
    tensors = wb.evaluate(lambda rows: scores.expand(rows.shape), TRAIN, TEST)
    arrays = wb.evaluate(lambda rows: np.indices(rows.shape)[1], TRAIN, TEST)
    assert tensors.equals(arrays)
