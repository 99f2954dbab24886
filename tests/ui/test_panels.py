import _thread
import gc
import io
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from PIL import Image

import workbench as wb
from workbench.ui import panel as base
from workbench.ui import training_plots

ENDLESS = 10**9
TRAIN, TEST = wb.Interactions(scipy.sparse.random(80, 50, 0.3, random_state=0)).split(0.2)


@pytest.fixture
def model(device):
    yield wb.Autoencoder(hidden=32, batch_size=32, device=device)
    for thread in workers():
        thread.join(10)
    assert not workers()


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "workbench-panel"]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def endless_panel(model):
    panel = wb.ui.TrainingPanel(model, TRAIN, epochs=ENDLESS)
    panel.start()
    until(lambda: len(model.history) > 2)
    return panel


def test_the_panel_trains_the_given_model_as_fit_would(model):
    twin = wb.Autoencoder(**model.get_settings()).fit(TRAIN, epochs=6)
    panel = wb.ui.TrainingPanel(model, TRAIN, validation=TEST, epochs=3)
    empty = panel.picture.value
    for _ in range(2):
        panel.start()
        panel.wait()
    np.testing.assert_allclose(model.history.loss, twin.history.loss, rtol=1e-3, equal_nan=False)
    assert "Finished" in panel.status.value and "epoch 6" in panel.status.value
    assert panel.picture.value != empty
    assert repr(panel) == "<TrainingPanel>"


def test_the_rate_changes_in_flight_and_other_settings_restart(model):
    panel = endless_panel(model)
    first_epoch = model.history.iloc[0]
    panel.controls["lr"].value = 0.001
    assert model.optimizer.lr == 0.001
    assert model.history.iloc[0].equals(first_epoch)

    panel.controls["optimizer"].value = "SGD"
    until(lambda: "Optimiser changed: restarted" in panel.status.value)
    panel.stop()
    panel.wait()
    assert (model.optimizer.rule, model.optimizer.lr) == ("sgd", 0.001)
    assert "Stopped" in panel.status.value


def test_stop_shows_at_once_while_a_batch_or_a_compiler_is_busy(model, monkeypatch):
    begun, done = threading.Event(), threading.Event()
    run = model.fit(TRAIN, epochs=0)._engine.run
    monkeypatch.setattr(model._engine, "run", lambda *a: (begun.set(), done.wait(60), run(*a)))
    panel = wb.ui.TrainingPanel(model, TRAIN)
    panel.start()
    assert begun.wait(60)
    panel.stop()
    shown = panel.status.value
    done.set()
    assert "Stopping" in shown and "Stopped" in panel.wait().status.value


def test_a_change_while_idle_spares_the_model_until_start(model):
    panel = wb.ui.TrainingPanel(model.fit(TRAIN, epochs=5), TRAIN, epochs=2)
    panel.controls["hidden"].value = 16
    assert "new weights" in panel.status.value and len(model.history) == 5
    panel.start()
    panel.wait()
    assert model.get_parameters()["b1"].shape == (16,) and len(model.history) == 2


def test_a_change_that_is_taken_back_spares_the_model(model):
    panel = wb.ui.TrainingPanel(model.fit(TRAIN, epochs=5), TRAIN, epochs=2)
    for hidden in (16, 32):
        panel.controls["hidden"].value = hidden
    panel.start()
    assert len(panel.wait().model.history) == 7
    model.fit(TRAIN, epochs=1)
    assert "epochs=8" in panel.python()


def test_step_reset_profile_and_the_table_of_runs(model):
    panel = wb.ui.TrainingPanel(model, TRAIN, validation=TEST)
    for press in (panel.step, panel.profile):
        press()
        panel.wait()
    assert len(model.history) == 2 and "Calls" in panel.details.value
    score = model.history["ndcg@100"].iloc[-1]
    panel.controls["noise"].value = 0.1
    panel.reset()
    assert "Ready" in panel.wait().status.value and model.history.empty
    panel.step()
    runs = panel.wait().runs
    assert runs[["noise", "epoch"]].to_numpy().tolist() == [[0.5, 2], [0.1, 1]]
    assert runs["ndcg@100"][1] == score
    assert "noise" in panel.table.value and "hidden" not in panel.table.value


def test_the_table_has_the_settings_that_each_run_used(model):
    panel = wb.ui.TrainingPanel(model, TRAIN)
    panel.step()
    first = panel.wait().controls["lr"].value
    panel.python()
    panel.controls["lr"].value = 0.03
    for press in (panel.reset, panel.step):
        press()
        panel.wait()
    assert panel.runs.lr.tolist() == [first, 0.03] and not panel.details.value
    model.configure(hidden=64).fit(TRAIN, epochs=1)
    assert panel.runs.hidden.tolist() == [32, 64] and "hidden=64" in panel.python()


def test_a_run_does_not_depend_on_the_controls_before_it(model):
    start = model.get_settings() | {"optimizer": wb.SGD(0.01, momentum=0.9)}
    panel = wb.ui.TrainingPanel(model.configure(**start | {"loss": "multinomial"}), TRAIN)
    for name, value in [("optimizer", "Adam"), ("loss", "marginal"), ("optimizer", "SGD")]:
        panel.controls[name].value = value
        panel.step()
        panel.wait()
    expected = wb.Autoencoder(**start).fit(TRAIN, epochs=1)
    assert model.history.loss[0] == pytest.approx(expected.history.loss[0], rel=1e-5)


def test_a_loaded_models_epochs_keep_its_rate_and_data_is_counted(model, tmp_path):
    model.fit(TRAIN, epochs=2).save(tmp_path / "model")
    loaded = wb.load(tmp_path / "model", model.device.name)
    loaded.optimizer.lr = 0.3
    panel = wb.ui.TrainingPanel(loaded, TRAIN)
    assert panel.runs.lr.tolist() == [model.optimizer.lr] and "Epochs 1 to 2" in panel.python()
    with pytest.raises(TypeError, match="validation="):
        wb.ui.TrainingPanel(model, TRAIN, TEST)


def test_the_python_knows_the_rates_of_epochs_before_the_panel(model):
    model.fit(TRAIN, epochs=1).optimizer.lr = 0.1
    model.fit(TRAIN, epochs=2)
    exec(wb.ui.TrainingPanel(model, TRAIN).python(), space := {"train": TRAIN})
    assert np.array_equal(space["model"].get_parameters()["W1"], model.get_parameters()["W1"])


@pytest.mark.parametrize("kind", ["autoencoder", "network"])
def test_the_python_repeats_the_run(kind, model, device):
    data, change = {"train": TRAIN}, "hidden"
    if kind == "network":
        layers = [wb.Local(2, 3, stride=3, activation="tanh"), wb.Dropout(0.1), wb.Dense(3)]
        model = wb.Network((12,), layers, batch_size=8, schedule=wb.Schedule(3), device=device)
        data = {"X": np.random.default_rng(0).normal(size=(60, 12)), "labels": [*"abc"] * 20}
        change = "1.filters"
    panel = wb.ui.TrainingPanel(model, *data.values(), epochs=2)
    panel.controls[change].value = 16
    for rate in (0.01, 0.003):
        panel.controls["lr"].value = rate
        panel.start()
        panel.wait()
    exec(code := panel.python(), data)
    assert "=16" in code and "wb.Adam" in panel.details.value and len(model.history) == 4
    for name, value in model.get_parameters().items():
        assert np.array_equal(data["model"].get_parameters()[name], value)


def test_fast_clicks_and_a_rerun_cell_leave_one_loop(model):
    panel = endless_panel(model)
    for _ in range(50):
        panel.stop()
        panel.start()
        panel.start()
    assert panel.running
    rerun = wb.ui.TrainingPanel(model, TRAIN, epochs=1)
    panel.wait()
    epochs = len(model.history)
    rerun.start()
    rerun.wait()
    assert list(model.history.epoch) == list(range(1, epochs + 2))


def test_a_panel_and_its_model_live_until_their_cell_runs_again(device, monkeypatch):
    def run_cell(cell, run):
        request = {"metadata": {"cellId": cell}, "header": {"msg_id": run}}
        monkeypatch.setattr(base, "get_ipython", lambda: SimpleNamespace(parent_header=request))
        panel = wb.ui.TrainingPanel(wb.Autoencoder(device=device).fit(TRAIN, epochs=1), TRAIN)
        panel._ipython_display_()
        gc.collect()
        return weakref.ref(panel.model), panel.picture

    monkeypatch.setattr(base, "_on_screen", {})
    first, picture = run_cell("a", 1)
    others = [run_cell("a", 1)[0], run_cell("b", 2)[0]]
    assert first() and picture.comm
    run_cell("a", 3)
    assert not (first() or picture.comm or others[0]()) and others[1]()


def test_an_error_is_shown_as_text_and_raised_by_wait(model, monkeypatch):
    def fail(*args, **kwargs):
        raise ValueError("<b>bad</b>")

    panel = wb.ui.TrainingPanel(model, TRAIN, epochs=1)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="bad"):
        patch.setattr(model, "fit", fail)
        panel.start()
        panel.wait()
    assert "ValueError: &lt;b&gt;bad" in panel.status.value
    panel.start()
    panel.wait()
    assert len(model.history) == 1


def test_ctrl_c_in_wait_stops_the_training(model):
    panel = endless_panel(model)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, _thread.interrupt_main).start()
        panel.wait()
    assert not panel.running


def test_colab_trains_in_the_foreground_until_interrupted(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", sys)
    panel = wb.ui.TrainingPanel(model, TRAIN, epochs=2)
    threads = set()
    panel.status.observe(lambda _: threads.add(threading.current_thread()), "value")
    panel.start()
    assert not panel.running and len(model.history) == 2

    panel.controls["epochs"].value = ENDLESS
    threading.Timer(0.5, _thread.interrupt_main).start()
    panel.start()
    assert f"Stopped on {model.device.name}: epoch {len(model.history)}," in panel.status.value
    assert threads == {threading.main_thread()}


def test_frames_are_the_pictures_that_a_full_drawing_gives(model):
    def pixels(png):
        return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)

    history = model.fit(TRAIN, epochs=30, validation=TEST).history
    chart = training_plots.Curves(model.baseline(TRAIN, validation=TEST))
    for epochs in (3, 29, 30, 0, 1):
        if not epochs:
            chart.new_run()
        difference = pixels(chart.frame(history[:epochs])) - pixels(chart.plot.png())
        assert np.count_nonzero(difference.any(axis=2)) < 40  # where the run crosses an axis


def test_live_fit_ends_with_every_epoch_in_one_output(model, monkeypatch):
    sent = []
    monkeypatch.setattr(training_plots, "get_ipython", object)
    output = SimpleNamespace(update=lambda data, raw: sent.append(data))
    monkeypatch.setattr(training_plots, "display", lambda *_, **__: output)
    model.fit(TRAIN, epochs=20, live=True)
    assert sent[-1]["image/png"] == training_plots.Curves({}).frame(model.history)


def test_distance_panel_follows_its_controls(device):
    panel = wb.ui.DistancePanel({"a": "GunPoint", "b": wb.datasets.ucr("Trace")}, device=device)
    assert panel.errors == 7
    for name, value in {"data": "b", "metric": "dtw", "band": 3}.items():
        panel.controls[name].value = value
    assert panel.wait().errors == 1
    assert "test error 0.0100 (1 of 100)" in panel.status.value


def test_distance_panel_on_one_set(device):
    values = [[0, 0], [0, 1], [5, 5], [5, 7]]
    assert wb.ui.DistancePanel(wb.SeriesSet(values, labels=[1, 1, 1, 2]), device=device).errors == 2
    assert "No labels" in wb.ui.DistancePanel(wb.SeriesSet(values), device=device).status.value
    ragged = wb.SeriesSet(values, [1, 2, 2, 2], [1, 1, 2, 2])
    assert wb.ui.DistancePanel(ragged, device=device).errors == 0
    with pytest.raises(TypeError, match="read_series"):
        wb.ui.DistancePanel(np.array(values), device=device)
