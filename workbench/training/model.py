"""The training loop, as the base class of every model."""

import math
import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd

from workbench.runtime import select_device
from workbench.training import checkpoint
from workbench.training.checkpoint import Arrays
from workbench.training.checks import one_of, whole
from workbench.training.engine import Engine
from workbench.training.optimizers import Optimizer

# The host waits for the device this often, so that Stop and a new learning rate act soon.
SLICE_SECONDS = 0.1
# A loss has exploded when it is this many times both its lowest value and that of blind guessing.
EXPLOSION = 4
# One seed feeds several independent streams of random numbers.
WEIGHT_STREAM, EPOCH_STREAM, STEP_STREAM = range(3)

ModelEngine = TypeVar("ModelEngine", bound=Engine)
Row = dict[str, float]


class DivergenceError(ArithmeticError):
    """The loss became NaN or exploded. The model is back at its last good epoch."""


@dataclass(frozen=True)
class Position:
    """How far training has come. With the arrays and the seed, it fixes all that follows."""

    step: int = 0  # updates made
    epoch: int = 0  # epochs finished
    lowest_loss: float | None = None  # of the very first batch and of every epoch
    # The rest describes the unfinished epoch.
    rows: int = 0
    batch: int = 0
    loss: float = 0.0
    regularization: float = 0.0
    seconds: float = 0.0

    def __post_init__(self) -> None:
        for name in ("step", "epoch", "rows", "batch"):
            whole(name, getattr(self, name), 0, 2**53)

    def at_epoch_start(self) -> "Position":
        return Position(self.step, self.epoch, self.lowest_loss)


@dataclass(frozen=True)
class Job:
    """What the loop needs to know about the data that a model has given to its engine."""

    rows: int
    batch_size: int
    default_epochs: int
    chance_loss: float  # roughly the loss of a row under blind guessing
    validate: Callable[[], Row] | None  # keep_best maximises the first metric

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_size)


class Model(ABC, Generic[ModelEngine]):
    """Settings, history, parameters, checkpoints and the loop. A subclass adds data and engines."""

    def __init__(
        self,
        *,
        optimizer: Optimizer | None,
        batch_size: int | None,
        shuffle: bool,
        precision: str,
        seed: int,
        device: str | None,
        **settings: Any,
    ) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be one such as wb.Adam(0.001), not {optimizer!r}")
        settings.update(
            optimizer=deepcopy(optimizer),
            batch_size=None if batch_size is None else whole("batch_size", batch_size, 1),
            shuffle=one_of("shuffle", shuffle, True, False),
            precision=one_of("precision", precision, "mixed", "float32"),
            seed=whole("seed", seed, 0),
            device=device,
        )
        self.device = select_device(device)
        self._given = settings
        self._settings = deepcopy(settings)  # the first data seen fills in its defaults
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._engine: ModelEngine | None = None
        self._engine_rule = ""
        self._position = Position()
        self._history: list[Row] = []
        self._snapshots: dict[str, Position] = {}  # the last two epochs' starts, oldest first
        self._lock = threading.RLock()  # held while the engine is in use
        self._busy = threading.Lock()  # held for the whole of a fit

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}({settings})"

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimiser in use (the default waits for data). `optimizer.lr = x` acts at once."""
        return self._settings["optimizer"]

    @property
    def history(self) -> pd.DataFrame:
        """A row per finished epoch. `loss` is the mean per row, and includes `regularization`."""
        rows = list(self._history)
        metrics = dict.fromkeys(name for row in rows for name in row if name != "seconds")
        return pd.DataFrame(rows, columns=[*(metrics or ["epoch", "loss"]), "seconds"])

    def get_settings(self) -> dict[str, Any]:
        """The constructor's keywords, as given."""
        return deepcopy(self._given)

    def configure(self, **settings: Any) -> Self:
        """Changes settings in place, and makes the model untrained again."""
        with self._exclusive():
            self.__dict__ = type(self)(**{**self._given, **settings}).__dict__
        return self

    def get_parameters(self) -> Arrays:
        with self._lock:
            return self._trained_engine().read(list(self._shapes))

    def set_parameters(self, arrays: Mapping[str, Any]) -> None:
        """Replaces the named parameters, and leaves the optimiser's state as it is."""
        values = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        with self._exclusive(), self._lock:
            shapes = self._shapes or self._shapes_like(values)
            _check_arrays(values, shapes)
            if self._engine is None:
                self._shapes = shapes
                self._start()
            self._trained_engine().write(values)
            self._snapshots.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint from which `wb.load` goes on exactly where this model stands."""
        checkpoint.write(path, *self._export())

    # Hooks for subclasses.

    @abstractmethod
    def _shapes_like(self, arrays: Arrays) -> dict[str, tuple[int, ...]]:
        """The shape of every parameter, for a model of these settings that holds these arrays."""

    @abstractmethod
    def _start(self) -> None:
        """Calls `_install` with an engine for `_shapes`, before any data is known."""

    # Engines and checkpoints.

    def _trained_engine(self) -> ModelEngine:
        if self._engine is None:
            raise ValueError("this model has no parameters yet: call fit first")
        return self._engine

    def _array_shapes(self) -> dict[str, tuple[int, ...]]:
        slots = self.optimizer.slots if self.optimizer else ()
        state = {f"{name}.{slot}": shape for name, shape in self._shapes.items() for slot in slots}
        return self._shapes | state

    def _install(self, engine: ModelEngine, rule: str, initial: Callable[[], Arrays]) -> None:
        """Moves into a new engine, with the old one's arrays if there is one."""
        if self._engine is None:
            engine.write(initial())
        else:
            names = self._array_shapes() if rule == self._engine_rule else self._shapes
            engine.write(self._engine.read(list(names)))
        self._engine, self._engine_rule = engine, rule
        self._snapshots.clear()

    def _export(self) -> tuple[dict[str, Any], Arrays]:
        with self._lock:
            description = {
                "model": type(self).__name__,
                "given": {**self._given, "device": None},
                "settings": {**self._settings, "device": None},
                "position": asdict(self._position),
                "history": list(self._history),
            }
            return description, self._trained_engine().read(list(self._array_shapes()))

    @classmethod
    def _import(cls, description: dict[str, Any], arrays: Arrays, device: str | None) -> Self:
        """The inverse of `_export`. All is checked before an engine allocates anything."""
        model = cls(**{**description["settings"], "device": device})
        model._given = cls(**{**description["given"], "device": device})._given
        model._position = Position(**description["position"])
        model._history = [dict(row) for row in description["history"]]
        model._shapes = model._shapes_like(arrays)
        if missing := model._array_shapes().keys() - arrays.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        _check_arrays(arrays, model._array_shapes())
        model._start()
        model._trained_engine().write(arrays)
        return model

    # The loop.

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        busy = self._busy
        if not busy.acquire(blocking=False):
            raise RuntimeError("this model is being trained: stop that first")
        try:
            yield
        finally:
            busy.release()

    def _fit(
        self,
        prepare: Callable[[], Job],
        epochs: int | None,
        keep_best: bool,
        live: bool,
        callback: Callable[[Row], object] | None,
        stop: threading.Event | None,
    ) -> Self:
        """`prepare` gives the data to the engine. An unfinished epoch counts as one of `epochs`."""
        if epochs is not None:
            whole("epochs", epochs, 0)
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function, not {callback!r}")
        with self._exclusive(), ExitStack() as stack:
            with self._lock:
                job = prepare()
            if epochs is None:
                epochs = job.default_epochs - self._position.epoch % job.default_epochs
            if self._position.rows != job.rows or self._position.batch >= job.batches:
                self._position = self._position.at_epoch_start()  # it stopped in other data
            listeners = [stack.enter_context(self._keeping_best(job))] if keep_best else []
            if live:
                from workbench.ui.live import LiveLoss

                listeners.append(stack.enter_context(LiveLoss()))
            if callback:
                listeners.append(callback)
            for row in self._epochs(job, epochs, stop or threading.Event()):
                for listener in listeners:
                    listener(dict(row))
        return self

    def _epochs(self, job: Job, epochs: int, stop: threading.Event) -> Iterator[Row]:
        """Trains in slices of about SLICE_SECONDS, and yields each epoch's row."""
        engine = self._trained_engine()
        last_epoch = self._position.epoch + epochs
        begun, count = None, 1

        @lru_cache(maxsize=2)
        def plan(epoch: int) -> tuple[np.ndarray, int]:
            random = np.random.default_rng([EPOCH_STREAM, epoch, self._settings["seed"]])
            noise_key = int(random.integers(2**32))
            order = (
                random.permutation(job.rows) if self._settings["shuffle"] else np.arange(job.rows)
            )
            return order.astype(np.int32), noise_key

        while self._position.epoch < last_epoch and not stop.is_set():
            with self._lock, _uninterrupted():
                started, before = time.perf_counter(), self._position
                if before.batch == 0 or not self._snapshots:
                    self._take_snapshot()
                if begun != before.epoch:
                    engine.begin_epoch(*plan(before.epoch))
                    begun = before.epoch
                batches = min(count, job.batches - before.batch)
                self._run(before.batch, batches)
                plan(before.epoch + 1)  # while the device works
                loss, regularization = engine.collect()
                seconds = time.perf_counter() - started
                count = max(1, min(16 * count, int(batches * SLICE_SECONDS / seconds)))
                row = self._advance(job, batches, loss + regularization, regularization, seconds)
            if row is not None:
                row.update(job.validate() if job.validate else {})
                yield row

    def _run(self, first_batch: int, count: int) -> None:
        optimizer = self._settings["optimizer"]
        if optimizer.rule != self._engine_rule:
            raise ValueError(
                f"the optimiser changed from {self._engine_rule} to {optimizer.rule} during "
                "training: undo that, or start again with configure(optimizer=...)"
            )
        self._trained_engine().run(first_batch, count, self._position.step, optimizer)

    def _advance(
        self, job: Job, batches: int, loss: float, regularization: float, seconds: float
    ) -> Row | None:
        """Books a slice, and returns the epoch's row if the slice finished it."""
        before = self._position
        now = replace(
            before,
            step=before.step + batches,
            rows=job.rows,
            batch=before.batch + batches,
            loss=before.loss + loss,
            regularization=before.regularization + regularization,
            seconds=before.seconds + seconds,
        )
        mean = now.loss / min(now.batch * job.batch_size, job.rows)
        finished = now.batch == job.batches
        # Rows differ so much that only a whole epoch's mean can show an explosion.
        if not math.isfinite(mean) or (finished and not self._is_sound(mean, job)):
            raise self._recover(mean, job)
        lowest = mean if now.lowest_loss is None else now.lowest_loss
        if not finished:
            self._position = replace(now, lowest_loss=lowest)
            return None
        self._position = Position(now.step, now.epoch + 1, min(lowest, mean))
        row = {
            "epoch": now.epoch + 1,
            "loss": mean,
            "regularization": now.regularization / job.rows,
            "seconds": now.seconds,
        }
        self._history.append(row)
        return row

    def _step(self, rows: int) -> Row:
        """One update on all the rows that the engine holds, outside any epoch."""
        engine, before = self._trained_engine(), self._position
        random = np.random.default_rng([STEP_STREAM, before.step, self._settings["seed"]])
        with _uninterrupted():
            engine.begin_epoch(np.arange(rows, dtype=np.int32), int(random.integers(2**32)))
            self._run(0, 1)
            loss, regularization = engine.collect()
            self._position = replace(before, step=before.step + 1)
            self._snapshots.clear()
        return {"loss": (loss + regularization) / rows, "regularization": regularization / rows}

    # Going back.

    def _take_snapshot(self) -> None:
        slot = next(iter(self._snapshots)) if len(self._snapshots) == 2 else None
        slot = slot or ("also good" if "good" in self._snapshots else "good")
        self._snapshots.pop(slot, None)
        self._trained_engine().snapshot(slot)
        self._snapshots[slot] = self._position

    def _is_sound(self, loss: float, job: Job) -> bool:
        lowest = self._position.lowest_loss
        return loss < (math.inf if lowest is None else EXPLOSION * max(lowest, job.chance_loss))

    def _recover(self, loss: float, job: Job) -> DivergenceError:
        """Goes back to the last good epoch, and says what to change."""
        engine, failed_epoch = self._trained_engine(), self._position.epoch + 1
        *older, slot = self._snapshots
        if older:
            # A loss is measured before its update, so no loss has yet vouched for the weights
            # that an epoch ends with. Try them on one batch.
            engine.restore(slot)
            self._run(0, 1)
            if not self._is_sound(sum(engine.collect()) / min(job.batch_size, job.rows), job):
                slot = older[0]
        engine.restore(slot)
        self._position = self._snapshots[slot]
        self._snapshots.clear()
        del self._history[self._position.epoch :]

        optimizer = self._settings["optimizer"]
        cause = f"the learning rate, lr={optimizer.lr:g}, is too high"
        if optimizer.weight_decay > 1 and optimizer.lr * optimizer.weight_decay > 2:
            cause = f"weight_decay={optimizer.weight_decay:g} is too high for lr={optimizer.lr:g}"
        if (
            math.isnan(loss)
            and self.device.name != "cpu"
            and self._settings["precision"] == "mixed"
        ):
            cause += ' (or, if weights must exceed about 1000, they need precision="float32")'
        return DivergenceError(
            f"the loss {'exploded to' if math.isfinite(loss) else 'became'} {loss:.3g} in epoch "
            f"{failed_epoch}: most likely {cause}. The model is back where it stood after "
            f"{self._position.epoch} epochs."
        )

    @contextmanager
    def _keeping_best(self, job: Job) -> Iterator[Callable[[Row], object]]:
        """Gives a listener that notes the best epoch. However the fit ends, goes back to that."""
        if job.validate is None:
            raise ValueError("keep_best needs validation data")
        engine, at_start = self._trained_engine(), job.validate()
        metric = next(iter(at_start))
        best_score, best_step = -math.inf, None

        def consider(row: Row) -> None:
            nonlocal best_score, best_step
            if row[metric] > best_score:
                with self._lock, _uninterrupted():
                    engine.snapshot("best")
                    best_score, best_step = row[metric], self._position.step

        if self._position.step:
            consider(at_start)  # a further fit must not lose what an earlier one found
        try:
            yield consider
        finally:
            if best_step is not None:
                with self._lock, _uninterrupted():
                    engine.restore("best")
                    self._position = replace(self._position.at_epoch_start(), step=best_step)
                    self._snapshots.clear()


def _check_arrays(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, array in arrays.items():
        if name not in shapes:
            raise ValueError(f"there is no parameter {name!r}, only {', '.join(shapes)}")
        if array.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, not {array.shape}")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite float32 numbers")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, so that the position always matches the weights."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
