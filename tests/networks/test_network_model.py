import copy
import datetime
import enum
import pickle
import signal
import threading
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.training import loop

CODES = np.arange(60) % 3
X = np.random.default_rng(0).normal(size=(60, 12)) + 4 * np.eye(12)[CODES]
DAYS = pd.date_range("2020-01-01", periods=3)


@pytest.fixture
def new(device):
    def make(outputs=3, **settings):
        layers = [wb.Local(2, 3, stride=3, activation="tanh"), wb.Dropout(0.1), wb.Dense(outputs)]
        common = {"optimizer": wb.Adam(0.03), "batch_size": 8, "device": device}
        return wb.Network((12,), layers, **common | settings)

    return make


def same_parameters(a, b):
    return all(
        np.array_equal(x, b.get_parameters()[name]) for name, x in a.get_parameters().items()
    )


@pytest.mark.parametrize(
    "labels",
    [
        np.array([7, -1, 2**60])[CODES],
        np.array([0, 1, 2], np.uint8)[CODES],
        np.array([0.5, 1, 2])[CODES],
        np.array(["007", "7", "é"])[CODES],
        [[1, "1", 2.5][code] for code in CODES],
        [[(1, 2), b"x", Decimal("0.1")][code] for code in CODES],
        [datetime.date(2020, 1, 1 + code) for code in CODES],
        DAYS.to_numpy()[CODES],
        pd.Series(DAYS.tz_localize("Asia/Tokyo")[CODES], index=range(100, 160)),
        pd.Categorical.from_codes(CODES, ["low", "mid", "high"], ordered=True),
        pd.cut(CODES, 3),
        pd.array(CODES + 5, "Int16"),
    ],
    ids=lambda labels: repr(next(iter(labels))),
)
def test_labels_come_back_as_given(labels, new, device, tmp_path):
    net = new().fit(X, labels, epochs=15)
    net.save(tmp_path / "net")
    for model in (net, wb.load(tmp_path / "net", device), pickle.loads(pickle.dumps(net))):
        assert model.score(X, labels) > 0.9
        predicted, given = pd.Series(model.predict(X[:3])), pd.Series(labels).head(3)
        pd.testing.assert_series_equal(predicted, given, check_index=False)
        assert list(map(type, predicted)) == list(map(type, given))


def test_bools_and_labels_that_only_pickle_can_hold(new, tmp_path):
    assert new(2).fit(X, CODES == 0).predict(X[:2]).tolist() == [True, False]
    colors = list(enum.Enum("Color", "red green blue"))
    net = new().fit(X, [colors[code] for code in CODES], epochs=15)
    assert copy.deepcopy(net).predict(X[:3]).tolist() == colors
    with pytest.raises(TypeError, match="cannot hold these labels"):
        net.save(tmp_path / "net")


def test_a_first_batch_need_not_show_every_class(new):
    for labels in (CODES, pd.Categorical.from_codes(CODES, ["a", "b", "c"])):
        net = new()
        net.step(X[1:2], labels[1:2])
        assert net.fit(X, labels).score(X, labels) > 0.9


def test_stop_save_load_and_go_on_bit_for_bit(new, device, monkeypatch, tmp_path):
    class AfterElevenBatches(threading.Event):
        answers = iter([False] * 11)

        def is_set(self):
            return next(self.answers, True)

    monkeypatch.setattr(loop, "SLICE_SECONDS", 0)
    net = new(schedule=wb.Schedule(burn_in=5, steps=(14,), scales=(0.5,)))
    net.fit(X, CODES, stop=AfterElevenBatches()).save(tmp_path / "net")
    loaded = wb.load(tmp_path / "net", device)
    assert loaded.get_settings() == net.get_settings() and len(loaded.history) == 1
    assert same_parameters(loaded.fit(X, CODES, epochs=2), net.configure().fit(X, CODES, epochs=3))


def test_validation_changes_nothing_and_keep_best_keeps_the_best(new):
    held_out = X[:25], np.roll(CODES[:25], 1)  # wrong labels, so that training does harm
    net = new().fit(X, CODES, epochs=5, validation=held_out)
    assert same_parameters(net, new().fit(X, CODES, epochs=5))
    assert net.history.accuracy.iloc[-1] == net.score(*held_out)
    truth = net.predict_proba(X[:25])[range(25), held_out[1]]
    assert net.history.validation_loss.iloc[-1] == pytest.approx(-np.log(truth).mean(), rel=1e-4)
    best = new().fit(X, CODES, epochs=5, validation=held_out, keep_best=True)
    assert best.score(*held_out) == net.history.accuracy.max() > net.score(*held_out)


def test_stop_acts_between_the_parts_of_a_validation_pass(new, monkeypatch):
    net, stop, parts = new().fit(X, CODES, epochs=0), threading.Event(), []
    outputs, net._engine.predicted_rows = net._engine.outputs, 16
    monkeypatch.setattr(net._engine, "outputs", lambda *a: parts.append(stop.set()) or outputs(*a))
    assert net.fit(X, CODES, validation=(X, CODES), stop=stop).history.empty and len(parts) == 1
    net.fit(X, CODES, epochs=1, validation=(X, CODES))
    assert len(parts) == 5 and net.history.accuracy.tolist() == [net.score(X, CODES)]
    assert same_parameters(net, new().fit(X, CODES, epochs=1))


def test_regression(new):
    y = X[:, 0] / 4
    net = new(1, loss="squared").fit(X, y, epochs=30, validation=(X, y))
    r2 = 1 - np.mean((net.predict(X) - y) ** 2) / y.var()
    assert net.score(X, y) == pytest.approx(r2, abs=1e-5) and net.history.r2.iloc[-1] > 0.8
    assert net.baseline(X, y, validation=(X, y))["r2"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="softmax"):
        net.predict_proba(X)


def test_divergence_goes_back(new):
    net = new(1, loss="squared", optimizer=wb.SGD(0.01)).fit(X, X[:, 0], epochs=2)
    before = copy.deepcopy(net)
    net.optimizer.lr = 1e4
    with pytest.raises(wb.DivergenceError, match="lr=10000"):
        net.fit(X, X[:, 0])
    assert same_parameters(net, before)


def test_ways_to_pass_x(new):
    net = new().fit(X, CODES, epochs=1)
    expected = net.predict_proba(X)
    for form in (pd.DataFrame(X), X.tolist(), X[:, None], np.asfortranarray(X)):
        assert np.array_equal(net.predict_proba(form), expected)
    assert net.predict(X[:0]).shape == (0,)
    many = net.predict_proba(np.tile(X, (1500, 1)))
    np.testing.assert_allclose(many[-60:], expected, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f4"])
def test_a_large_array_in_column_order_gives_the_same_bits(new, dtype):
    rows = np.random.default_rng(1).normal(size=(3001, 12)).astype(dtype)
    columns, labels = np.asfortranarray(rows), np.arange(3001) % 3
    net, twin = (new(batch_size=1000).fit(each, labels, epochs=1) for each in (rows, columns))
    assert same_parameters(net, twin)
    for part in (slice(None), slice(7, 2000), (slice(None), None)):
        assert np.array_equal(net.predict_proba(columns[part]), net.predict_proba(rows[part]))


@pytest.mark.parametrize("flaw", [np.nan, -np.inf, 1e300])
def test_a_flaw_that_no_window_reads_is_still_refused(flaw, device):
    net = wb.Network((12,), [wb.Local(2, 1, stride=2), wb.Dense(3)], device=device)
    flawed = X.copy()
    flawed[41, 1] = flaw
    for call in (net.predict, net.predict_proba, lambda rows: net.score(rows, CODES)):
        with pytest.raises(ValueError, match="row 41 of X"):
            call(flawed)
    assert net.predict(X).shape == (60,)


def test_frames_of_nullable_and_mixed_types(new):
    frame = pd.DataFrame(X).convert_dtypes().astype({0: bool})
    plain = np.c_[X[:, 0] != 0, X[:, 1:]]
    assert same_parameters(new().fit(frame, CODES, 1), new().fit(plain, CODES, 1))
    frame.iloc[4, 2] = pd.NA
    with pytest.raises(ValueError, match="row 4 of X"):
        new().fit(frame, CODES)
    with pytest.raises(TypeError, match="real numbers"):
        new().fit(pd.DataFrame(X).astype({3: str}), CODES)


def test_labels_in_other_wrappings(new):
    column = pd.DataFrame({"label": pd.Categorical(CODES + 5, [5, 6, 7, 8])})
    assert new(4).fit(X, column, 1).classes.tolist() == [5, 6, 7, 8]
    assert new().fit(X, (CODES + 5).astype(">i4"), 1).classes.tolist() == [5, 6, 7]
    with pytest.raises(ValueError, match="masked"):
        new().fit(X, np.ma.masked_equal(CODES, 2))


def test_a_wrong_stop_or_schedule_is_named(new):
    with pytest.raises(TypeError, match=r"stop must be a threading\.Event"):
        new().fit(X, CODES, stop=True)
    with pytest.raises(TypeError, match="steps and scales must be lists"):
        new(schedule=wb.Schedule(steps=5))


def test_device_arrays(gpu):
    def upload(values):
        with gpu:
            return gpu.stream(0).upload(values)

    layers = [wb.Local(2, 3, stride=3, activation="tanh"), wb.Dropout(0.1), wb.Dense(3)]
    nets = [wb.Network((12,), layers, batch_size=8, device="cuda") for _ in range(2)]
    assert same_parameters(nets[0].fit(X, CODES), nets[1].fit(upload(X), upload(CODES)))
    assert np.array_equal(nets[0].predict(upload(X)[::2]), nets[0].predict(X[::2]))
    probabilities = nets[0].predict_proba(upload(X))
    assert hasattr(probabilities, "__cuda_array_interface__")
    assert np.array_equal(probabilities.get(), nets[0].predict_proba(X))
    assert nets[0].predict_proba(upload(X[:0])).shape == (0, 3)
    with pytest.raises(ValueError, match="not finite"):
        nets[0].predict(upload(X * np.inf))


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (np.where(np.arange(60)[:, None] == 4, np.nan, X), CODES, "row 4 of X is not finite"),
        (X * 1e300, CODES, "not finite in float32"),
        (X[:, :11], CODES, r"shape \(rows, 12\)"),
        (X.astype(str), CODES, "real numbers"),
        (X[:0], CODES[:0], "no rows"),
        (X, CODES[:59], "60 rows, but there are 59"),
        (X, np.eye(3)[CODES], "one value for each row"),
        (X, [None, *CODES[1:]], "row 0 is missing"),
        (X, np.arange(60) % 4, "4 classes|label 3 is not among"),
        (X, ["a", "b"] * 30, "2 classes|label 'a' is not among"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(data, labels, message, new):
    for net in (new(), new().fit(X, CODES, epochs=1)):
        before = copy.deepcopy(net)
        with pytest.raises((TypeError, ValueError), match=message):
            net.fit(data, labels)
        assert same_parameters(net.fit(X, CODES, epochs=1), before.fit(X, CODES, epochs=1))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([wb.Dense(4), wb.Local(2, 3)], "layer 2, .*spans 3 pixels"),
        ([wb.Conv(2, 3, activation="swish")], "layer 1, .*activation must be"),
        ([wb.MaxPool(2, padding=2), wb.Dense(2)], "no pixel"),
        ([wb.Dropout(1), wb.Dense(2)], "probability"),
        ([wb.Dense], "layer 1, .*made by one of"),
        ([wb.MaxPool(2)], "at least one"),
        ([wb.Dense(1)], "squared"),
    ],
)
def test_bad_layers_are_refused(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Network((1, 8, 8), layers, device="cpu")


def test_summary_and_initial_weights(device):
    net = wb.Network(
        (1, 28, 28), [wb.Local(8, 5, stride=2, activation="leaky"), wb.Dense(10)], device=device
    )
    expected = [["Local", (8, 12, 12), 29_952], ["Dense", (10, 1, 1), 11_530]]
    assert net.summary().to_numpy().tolist() == expected
    largest = np.abs(net.get_parameters()["W1"]).max(axis=(2, 3, 4, 5))
    np.testing.assert_allclose(largest, (2 / 25) ** 0.5, rtol=0.1)  # at every position


def test_digits(device):
    images, digits = wb.datasets.mnist()
    assert images.shape == (5000, 1, 28, 28) and images.dtype == np.float32 and images.max() == 1
    test = np.arange(5000) % 5 == 4

    def accuracy(trainable):
        local = wb.Local(8, 5, stride=2, activation="leaky", trainable=trainable)
        net = wb.Network((1, 28, 28), [local, wb.Dense(10)], device=device)
        return net.fit(images[~test], digits[~test]).score(images[test], digits[test])

    assert accuracy(True) >= 0.935
    assert accuracy(False) == pytest.approx(0.924, abs=0.01)


@pytest.mark.parametrize("reloaded", [False, True])
def test_other_data_with_a_higher_loss_is_no_divergence(new, reloaded):
    net = new(optimizer=wb.Adam(0.1)).fit(X, CODES, epochs=20)
    net, other = copy.deepcopy(net) if reloaded else net, (CODES + 1) % 3
    net.optimizer.lr = 0.01
    losses = net.fit(X, other, epochs=2).history.loss
    assert len(losses) == 22 and losses.iloc[-1] < losses.iloc[-2] > loop.EXPLOSION * np.log(3)


def test_divergence_is_seen_when_every_call_brings_new_data(device):
    net = wb.Network((12,), [wb.Dense(1)], "squared", wb.SGD(0.5), batch_size=60, device=device)
    random = np.random.default_rng(0)
    with pytest.raises(wb.DivergenceError, match=r"after [01] epochs"):
        for _ in range(8):
            net.fit(X + random.normal(0, 0.01, X.shape), X[:, 0], epochs=1)


def test_ctrl_c_in_an_epochs_last_batch_ends_the_epoch(new, monkeypatch):
    net = new(batch_size=60).fit(X, CODES, epochs=0)
    collect = net._engine.collect
    monkeypatch.setattr(net._engine, "collect", lambda: signal.raise_signal(2) or collect())
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, CODES)
    assert len(net.history) == 1


def test_other_data_of_the_same_size_gets_a_whole_epoch(new):
    net, stop = new().fit(X, CODES, epochs=0), threading.Event()
    run = net._engine.run
    net._engine.run = lambda *arguments: (stop.set(), run(*arguments))
    net.fit(X, CODES, stop=stop).fit(-X, CODES, epochs=1)
    assert net._position.step == 1 + 8


def test_targets_go_by_name_and_a_refused_fit_names_nothing(new):
    frame = pd.DataFrame(X, columns=[*"abcdefghijkl"])
    net = new(2, loss="squared").fit(X, X[:, :2], epochs=1)
    score = net.score(X, X[:, :2])
    with pytest.raises(ValueError, match="5 labels"):
        net.fit(frame[frame.columns[::-1]], X[:5, :2])
    assert net.score(frame, frame[["a", "b"]]) == score
    net.fit(frame, frame[["a", "b"]], epochs=1)
    assert net.score(frame, frame[["b", "a"]]) == net.score(X, X[:, :2])


def test_named_columns_are_matched_to_those_of_training(new, device, tmp_path):
    frame = pd.DataFrame(X, columns=[*"abcdefghijkl"])
    turned = frame[frame.columns[::-1]]
    net = new().fit(frame, CODES, epochs=2, validation=(turned, CODES))
    assert net.history.accuracy.iloc[-1] == net.score(X, CODES)
    net.save(tmp_path / "net")
    for model in (net, wb.load(tmp_path / "net", device), copy.deepcopy(net)):
        for same in (turned, frame.add_prefix("x"), frame.rename(columns={"c": "z"})):
            assert np.array_equal(model.predict_proba(same), net.predict_proba(X))
        with pytest.raises(ValueError, match="columns 'id', 'l'"):
            model.predict(frame.set_axis(["id", *"abcdefghijk"], axis=1))
    assert same_parameters(net.fit(turned, CODES, epochs=1), new().fit(X, CODES, epochs=3))


def test_bfloat16_tensors_on_the_host(new, device):
    rows = pytest.importorskip("torch").tensor(X).bfloat16().requires_grad_()
    plain = rows.detach().float().numpy()
    assert np.array_equal(new().predict_proba(rows), new().predict_proba(plain))
    assert np.array_equal(wb.cdist(rows, device=device), wb.cdist(plain, device=device))
