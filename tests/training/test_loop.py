"""The shared loop, driven through the autoencoder."""

import copy
import signal
import threading

import numpy as np
import pytest

import workbench as wb


def test_history_and_callback(new_model, data):
    rows = []
    model = new_model().fit(data[0], epochs=3, validation=data[1], callback=rows.append)
    history = model.history
    assert list(history) == ["epoch", "loss", "regularization", "ndcg@100", "recall@20", "seconds"]
    assert history.to_dict("records") == rows
    assert history["epoch"].tolist() == [1, 2, 3]
    assert history["loss"].is_monotonic_decreasing
    assert rows[-1]["ndcg@100"] == pytest.approx(wb.evaluate(model, *data).loc["ndcg@100", "mean"])


def test_an_unshuffled_epoch_is_its_steps(new_model, data):
    matrix = data[0].matrix
    model = new_model(noise=0, shuffle=False).fit(matrix, epochs=1)
    stepped = new_model(noise=0).fit(matrix, epochs=0)
    batches = [matrix[start : start + 16] for start in range(0, 100, 16)]
    total = sum(stepped.step(batch)["loss"] * batch.shape[0] for batch in batches)
    assert model.history["loss"][0] == pytest.approx(total / 100, rel=1e-5)


def test_a_further_fit_goes_on_and_the_seed_matters(new_model, data, assert_same_run):
    whole = new_model().fit(data[0], epochs=3)
    assert_same_run(new_model().fit(data[0], epochs=1).fit(data[0], epochs=2), whole)
    assert_same_run(copy.deepcopy(new_model().fit(data[0], epochs=1)).fit(data[0], epochs=2), whole)
    with pytest.raises(AssertionError):
        assert_same_run(new_model(seed=1).fit(data[0], epochs=3), whole)


def test_a_stop_in_mid_epoch_loses_nothing(new_model, data, stop_after, assert_same_run):
    model = new_model().fit(data[0], epochs=3, stop=stop_after(10))
    assert len(model.history) == 1
    model.recommend(data[0])
    assert_same_run(model.fit(data[0], epochs=2), new_model().fit(data[0], epochs=3))


@pytest.mark.parametrize("looks", [8, 12, 17])
def test_a_stop_in_mid_validation_loses_nothing(
    new_model, data, stop_after, assert_same_run, monkeypatch, tmp_path, looks
):
    monkeypatch.setattr("workbench.autoencoder.evaluation.BLOCK_RANKS", 70 * 8)
    options = {"train": data[0], "validation": data[1]}
    stopped = new_model().fit(epochs=2, stop=stop_after(looks), **options)
    assert stopped.history.empty and stopped._position.step == 7
    stopped.save(tmp_path / "model")
    whole = new_model().fit(epochs=2, **options)
    for model in (stopped, wb.load(tmp_path / "model", stopped.device.name)):
        assert_same_run(model.fit(epochs=2, **options), whole)
        assert model.history["ndcg@100"].tolist() == whole.history["ndcg@100"].tolist()


def test_an_error_in_validation_ends_the_epoch(new_model, data, monkeypatch):
    model = new_model()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model, "_top_items", lambda *_: 1 / 0)
        model.fit(data[0], epochs=2, validation=data[1])
    model.fit(data[0], epochs=1, validation=data[1])
    assert model.history["ndcg@100"].notna().tolist() == [False, True]


def test_other_data_starts_its_epoch_afresh(new_model, data, stop_after):
    model = new_model().fit(data[0], stop=stop_after(5)).fit(data[0].matrix[:20], epochs=1)
    assert model.history["epoch"].tolist() == [1]


def test_ctrl_c_in_mid_step_loses_nothing(new_model, data, assert_same_run, monkeypatch):
    model = new_model().fit(data[0], epochs=1)
    run, handler = model._engine.run, signal.getsignal(signal.SIGINT)

    def interrupted_run(*arguments):
        run(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._engine, "run", interrupted_run)
        model.fit(data[0], epochs=2)
    assert signal.getsignal(signal.SIGINT) is handler
    assert_same_run(model.fit(data[0], epochs=2), new_model().fit(data[0], epochs=3))


def test_a_model_trains_in_a_thread_and_refuses_a_second_loop(new_model, data):
    model, running, stop = new_model(), threading.Event(), threading.Event()

    def pause(row):
        running.set()
        stop.wait(60)

    thread = threading.Thread(target=lambda: model.fit(data[0], callback=pause, stop=stop))
    thread.start()
    try:
        assert running.wait(60)
        assert len(model.recommend(data[0])) == 1000
        with pytest.raises(RuntimeError, match="being trained"):
            model.fit(data[0])
    finally:
        stop.set()
        thread.join()
    assert len(model.history) == 1


def test_the_learning_rate_changes_in_flight(new_model, data, assert_same_run):
    optimizer = wb.Adam(0.01)
    model = new_model(optimizer=optimizer)
    model.fit(data[0], epochs=3, callback=lambda row: setattr(model.optimizer, "lr", 0))
    expected = new_model(optimizer=optimizer).fit(data[0], epochs=1)
    np.testing.assert_allclose(model.scores(data[0]), expected.scores(data[0]), rtol=1e-4)
    assert optimizer.lr == model.get_settings()["optimizer"].lr == 0.01


def test_configure_starts_again_unless_the_settings_are_bad(new_model, data, assert_same_run):
    model = new_model().fit(data[0], epochs=1)
    with pytest.raises(ValueError, match="noise"):
        model.configure(noise=2)
    assert len(model.history) == 1
    model.configure(noise=0.1).fit(data[0], epochs=2)
    assert_same_run(model, new_model(noise=0.1).fit(data[0], epochs=2))


def test_keep_best_ends_with_the_best_epoch_even_of_an_earlier_fit(new_model, data):
    model = new_model(optimizer=wb.Adam(0.03), noise=0)
    for epochs in (30, 3):
        model.fit(data[0], epochs, validation=data[1], keep_best=True)
        scores = model.history["ndcg@100"]
        assert scores.iloc[-1] < scores.max()
        assert wb.evaluate(model, *data).loc["ndcg@100", "mean"] == pytest.approx(scores.max())
    with pytest.raises(ValueError, match="keep_best needs validation"):
        model.fit(data[0], keep_best=True)


@pytest.mark.parametrize("loss", ["marginal", "multinomial"])
@pytest.mark.parametrize("lr", [1e3, 1e30])
def test_divergence_goes_back_to_the_last_good_epoch(new_model, data, assert_same_run, loss, lr):
    model, steady = (new_model(loss=loss, optimizer=wb.SGD(0.01, momentum=0.9)) for _ in range(2))
    model.fit(data[0], epochs=2).optimizer.lr = lr
    with pytest.raises(wb.DivergenceError, match=r"epoch 3: .* lr=1.* after 2 epochs"):
        model.fit(data[0], epochs=5)
    model.optimizer.lr = 0.01
    assert_same_run(model.fit(data[0], epochs=1), steady.fit(data[0], epochs=3))


def test_an_epoch_ruined_by_its_last_update_is_not_good(new_model, data, assert_same_run):
    settings = {"batch_size": 100, "optimizer": wb.SGD(1e6)}
    model = new_model(**settings)
    with pytest.raises(wb.DivergenceError, match="after 0 epochs"):
        model.fit(data[0], epochs=5)
    assert_same_run(model, new_model(**settings).fit(data[0], epochs=0))


@pytest.mark.parametrize(
    ("settings", "blamed"),
    [
        ({"optimizer": wb.SGD(0.1, weight_decay=100)}, "weight_decay=100"),
        ({"optimizer": wb.SGD(0.1), "one_scale": 1e6, "zero_scale": 1e6}, "zero_scale=1e"),
    ],
)
def test_divergence_names_the_likely_setting(new_model, data, settings, blamed):
    with pytest.raises(wb.DivergenceError, match=blamed):
        new_model(**settings).fit(data[0], epochs=20)
