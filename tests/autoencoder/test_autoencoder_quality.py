"""Recommendations on real ratings: MovieLens latest-small, split by the hash of each pair."""

from functools import cache

import pytest

import workbench as wb


@cache
def ratings():
    return wb.datasets.movielens().split(0.2)


@cache
def trained(device, precision):
    return wb.Autoencoder(precision=precision, device=device).fit(ratings()[0])


def means(model):
    return wb.evaluate(model, *ratings())["mean"]


def test_popularity_has_its_known_figures():
    figures = means(wb.Popularity(ratings()[0]))[["recall@20", "ndcg@100", "precision@10"]]
    assert figures.tolist() == pytest.approx([0.1670, 0.2052, 0.1471], abs=1e-4)


def test_defaults_learn_personal_recommendations(device):
    model = trained(device, "mixed")
    figures = means(model)
    assert figures["ndcg@100"] >= 0.365
    assert figures["recall@20"] >= 0.315
    assert model.recommend(ratings()[0])["item"].nunique() >= 400


def test_mixed_precision_ranks_as_well_as_float32(gpu):
    mixed, exact = (means(trained("cuda", precision)) for precision in ("mixed", "float32"))
    assert mixed["ndcg@100"] == pytest.approx(exact["ndcg@100"], abs=0.005)


def test_dsstne_settings_only_tie_with_popularity_on_small_data(device):
    model = wb.Autoencoder.dsstne(device=device).fit(ratings()[0], epochs=10)
    assert means(model)["ndcg@100"] == pytest.approx(0.205, abs=0.005)


def test_mult_dae_serves_users_it_never_saw(device):
    train, validation, _ = wb.datasets.movielens().split_users(150, 0)
    optimizer = wb.Adam(0.003, weight_decay=0.01)
    model = wb.Autoencoder.mult_dae(optimizer=optimizer, batch_size=64, device=device)
    model.fit(train, epochs=15, validation=validation)
    baseline = wb.evaluate(wb.Popularity(train), *validation).loc["ndcg@100", "mean"]
    assert model.history["ndcg@100"].iloc[-1] > baseline + 0.05
