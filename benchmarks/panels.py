"""What panels cost, on the default device and with no browser: drawing, stopping, heatmaps."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import workbench as wb
from benchmarks.timing import Row, wall_time
from workbench.runtime import Gpu, select_device
from workbench.runtime.interop import CallerOrder

RUN_SECONDS = 4
SIDE = 20_000


def run() -> Iterator[Row]:
    train, test = wb.datasets.movielens().split(0.2)
    yield from training(wb.Autoencoder(), [train], test)
    X, y = wb.datasets.mnist()
    net = wb.Network((1, 28, 28), [wb.Local(8, 5, stride=2, activation="leaky"), wb.Dense(10)])
    yield from training(net, [X[:4000], y[:4000]], (X[4000:], y[4000:]))
    yield long_validation()
    yield from heatmaps()


def training(model: Any, data: list[Any], validation: Any) -> Iterator[Row]:
    """The panel's time includes its first frames, which are the dearest, and its last."""

    def fit(epochs: int) -> None:
        model.fit(*data, epochs=epochs, validation=validation)

    def press_start() -> None:
        panel.start()
        panel.wait()

    name = type(model).__name__
    fit(2)
    epochs = round(RUN_SECONDS * 5 / wall_time(lambda: fit(5), repeats=1, warm_ups=0)) + 1
    bare = once(lambda: fit(epochs))
    panel = wb.ui.TrainingPanel(model, *data, validation=validation, epochs=epochs)
    frames: list[object] = []
    panel.picture.observe(frames.append, "value")
    ours = once(press_start)
    note = f"{ours / bare - 1:+.1%}, with {len(frames)} frames"
    yield Row(f"{name}: {epochs} epochs in a panel", ours, "fit", bare, note)

    yield stopping(f"{name}: Stop", panel, (0.05, 0.1, 0.2))


def long_validation() -> Row:
    """An epoch is one batch, so nearly all the time goes to ranking for the held-out users."""
    train, held_out, _ = wb.datasets.synthetic_movielens().split_users(130_000, 0)
    model = wb.Autoencoder().fit(few := train.matrix[:64], epochs=1)
    model.recommend(few, 100)  # compiles
    panel = wb.ui.TrainingPanel(model, few, validation=held_out)
    return stopping("Stop while validating on 130,000 users", panel, (0.05, 0.5, 0.8, 1.1))


def stopping(work: str, panel: Any, pauses: tuple[float, ...]) -> Row:
    panel.controls["epochs"].value, delays = 10**9, []
    for pause in pauses:
        panel.start()
        time.sleep(pause)
        panel.stop()
        delays.append(once(panel.wait))
    return Row(work, statistics.median(delays), note=f"at most {max(delays):.2f} s")


def heatmaps() -> Iterator[Row]:
    random = np.random.default_rng(0)
    series = random.normal(size=(SIDE, 4)).astype(np.float32)
    orders = {"": {}, ", by class": {"labels": random.integers(5, size=SIDE)}}
    orders[", by cluster"] = {"cluster": True}
    with tempfile.TemporaryFile() as file:
        matrices = {"NumPy": wb.cdist(series, progress=False)}
        matrices["NumPy"].tofile(file)
        matrices["memmap"] = np.memmap(file, np.float32, "r", shape=(SIDE, SIDE))
        if isinstance(device := select_device(), Gpu):
            with CallerOrder(device, []) as stream:
                resident = stream.upload(series)
            matrices["device array"] = wb.cdist(resident)
        for kind, matrix in matrices.items():
            for order, options in orders.items():
                seconds = once(lambda m=matrix, o=options: wb.ui.heatmap(m, **o).png())
                yield Row(f"heatmap of {SIDE:,} x {SIDE:,}, {kind}{order}", seconds)


def once(call: Callable[[], Any]) -> float:
    return wall_time(call, repeats=1, warm_ups=0)
