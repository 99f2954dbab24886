"""The one training loop: slices of work, stopping and resuming, and going back."""

import math
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from workbench.runtime.sizes import ceil_div
from workbench.training.checks import whole
from workbench.training.engine import Engine
from workbench.training.optimizers import Optimizer

# The host waits for the device this often, so that Stop and a new learning rate act soon.
SLICE_SECONDS = 0.1
# A loss has exploded when it is this many times both its lowest value and that of blind guessing.
EXPLOSION = 4
# One seed feeds several independent streams of random numbers.
WEIGHT_STREAM, EPOCH_STREAM, STEP_STREAM = range(3)

ModelEngine = TypeVar("ModelEngine", bound=Engine)
Part = TypeVar("Part")
Row = dict[str, float]
Listener = Callable[[Row], object]


class DivergenceError(ArithmeticError):
    """Training exploded, or gave NaN."""


class _Stopped(BaseException):
    """Leaves a validation pass as Ctrl-C would."""


def heeding(stop: threading.Event | None, parts: Iterable[Part]) -> Iterator[Part]:
    """The parts of a validation pass. Between two of them, `stop` ends the fit."""
    for number, part in enumerate(parts):
        if number and stop is not None and stop.is_set():
            raise _Stopped
        yield part


@dataclass(frozen=True)
class Position:
    """How far training has come. With the arrays and the seed, it fixes all that follows."""

    step: int = 0  # updates made
    epoch: int = 0  # epochs finished
    lowest_loss: float | None = None  # of the very first batch and of every epoch
    # The rest describes the unfinished epoch, which may lack only its validation.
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
    sample: tuple[Any, ...]  # small arrays that tell this data from other data
    batch_size: int
    default_epochs: int
    chance_loss: float  # roughly the loss of a row under blind guessing
    amplifiers: dict[str, float]  # settings that multiply the gradient, to blame for divergence
    validate: Callable[..., Row] | None  # of `stop`; baseline=True scores an unlearnt model
    best_by: str  # the metric that keep_best maximises

    @property
    def batches(self) -> int:
        return ceil_div(self.rows, self.batch_size)


class Loop(Generic[ModelEngine]):
    """Drives an engine. Of the settings it reads optimizer, shuffle and seed."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._engine: ModelEngine | None = None
        self._position = Position()
        self._history: list[Row] = []
        self._rates: dict[float, float] = {}  # by epoch, the learning rate that it ended with
        self._data_digest: list[int] = []
        self._has_new_data = False  # until an epoch ends on it
        self._snapshots: dict[str, Position] = {}  # the last two epochs' starts, oldest first
        self._lock = threading.RLock()  # held while the engine is in use
        self._busy = threading.Lock()  # held for the whole of a fit

    def _trained_engine(self) -> ModelEngine:
        if self._engine is None:
            raise ValueError("this model has no parameters yet: call fit first")
        return self._engine

    def _random(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([stream, index, self._settings["seed"]])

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
        callback: Listener | None,
        stop: threading.Event | None,
    ) -> None:
        """`prepare` gives the data to the engine. An unfinished epoch counts as one of `epochs`."""
        if epochs is not None:
            whole("epochs", epochs, 0)
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function, not {callback!r}")
        if not (stop is None or hasattr(stop, "is_set")):
            raise TypeError(f"stop must be a threading.Event, not {stop!r}")
        with self._exclusive(), suppress(_Stopped), ExitStack() as stack:
            with self._lock:
                job = prepare()
            if epochs is None:
                epochs = job.default_epochs - self._position.epoch % job.default_epochs
            self._meet_data(job)
            listeners = [stack.enter_context(self._keeping_best(job, stop))] if keep_best else []
            if live:
                from workbench.ui.training_plots import live_curves

                scores = job.validate(baseline=True) if job.validate else {}
                listeners.append(stack.enter_context(live_curves(self._history, scores)))
            if callback:
                listeners.append(callback)
            for row in self._epochs(job, epochs, stop or threading.Event()):
                for listener in listeners:
                    listener(dict(row))

    def _meet_data(self, job: Job) -> None:
        """Starts the epoch afresh if it was stopped in other data. A loaded model cannot tell."""
        known, now = self._data_digest, self._position
        self._data_digest = [zlib.crc32(np.ascontiguousarray(part).data) for part in job.sample]
        is_new = known != self._data_digest
        self._has_new_data |= is_new
        if (known and is_new) or now.rows != job.rows or now.batch > job.batches:
            self._position = now.at_epoch_start()

    def _epochs(self, job: Job, epochs: int, stop: threading.Event) -> Iterator[Row]:
        """Trains in slices of about SLICE_SECONDS, and yields each epoch's row of the history."""
        engine, optimizer = self._trained_engine(), self._settings["optimizer"]
        last_epoch = self._position.epoch + epochs
        begun, count = None, 1

        @lru_cache(maxsize=2)
        def plan(epoch: int) -> tuple[np.ndarray, int]:
            random = self._random(EPOCH_STREAM, epoch)
            noise_key = int(random.integers(2**32))
            arrange = random.permutation if self._settings["shuffle"] else np.arange
            return arrange(job.rows).astype(np.int32), noise_key

        def train_slice() -> None:
            nonlocal begun, count
            started, before = time.perf_counter(), self._position
            if before.batch == 0 or not self._snapshots:
                self._take_snapshot()
            if begun != before.epoch:
                engine.begin_epoch(*plan(before.epoch))
                begun = before.epoch
            batches = min(count, job.batches - before.batch)
            try:
                engine.run(before.batch, batches, before.step, optimizer)
                plan(before.epoch + 1)  # while the device works
                loss, regularization = engine.collect()
                seconds = time.perf_counter() - started
                self._advance(job, batches, loss, regularization, seconds)
            except MemoryError:  # some of the updates may have been made
                engine.collect()
                self._go_back([*self._snapshots][-1])
                raise
            count = max(1, min(16 * count, int(batches * SLICE_SECONDS / seconds)))

        while self._position.epoch < last_epoch and not stop.is_set():
            epoch = self._position.epoch
            with self._lock, _uninterrupted():
                if self._position.batch < job.batches:
                    train_slice()
                if self._position.batch == job.batches and not job.validate:
                    self._end_epoch({})
            if self._position.batch == job.batches and job.validate:
                try:
                    scores = job.validate(stop)
                except Exception:  # or the next fit would meet the same error before it could train
                    self._end_epoch({})
                    raise
                self._end_epoch(scores)
            if self._position.epoch > epoch:
                yield self._history[-1]

    def _advance(
        self, job: Job, batches: int, loss: float, regularization: float, seconds: float
    ) -> None:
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
        rows = min(now.batch * job.batch_size, job.rows)
        mean, row = now.loss / rows, _losses(now.loss, now.regularization, rows)
        if not math.isfinite(row["loss"]):
            raise self._recover(row["loss"], job)
        lowest = mean if now.lowest_loss is None else now.lowest_loss
        if rows == job.rows:  # rows differ so much that only an epoch's mean can show an explosion
            if self._is_sound(mean, job):
                lowest = min(lowest, mean)
            elif self._has_new_data and self._is_data_harder(mean, job):
                lowest = mean
            else:
                raise self._recover(row["loss"], job)
            self._has_new_data = False
        self._position = replace(now, lowest_loss=lowest)

    def _end_epoch(self, scores: Row) -> None:
        with self._lock, _uninterrupted():
            now = self._position
            losses = _losses(now.loss, now.regularization, now.rows)
            self._position = Position(now.step, now.epoch + 1, now.lowest_loss)
            self._rates[now.epoch + 1] = self._settings["optimizer"].lr
            row = {"epoch": now.epoch + 1, **losses, "seconds": now.seconds}
            self._history.append(row | scores)

    def _step(self, rows: int) -> Row:
        """One update on all the rows that the engine holds, outside any epoch."""
        engine, before = self._trained_engine(), self._position
        noise_key = int(self._random(STEP_STREAM, before.step).integers(2**32))
        with _uninterrupted():
            engine.begin_epoch(np.arange(rows, dtype=np.int32), noise_key)
            engine.run(0, 1, before.step, self._settings["optimizer"])
            self._position = replace(before, step=before.step + 1)
            self._snapshots.clear()
            return _losses(*engine.collect(), rows)

    def _take_snapshot(self) -> None:
        if len(self._snapshots) == 2:
            del self._snapshots[next(iter(self._snapshots))]
        slot = "also good" if "good" in self._snapshots else "good"
        self._trained_engine().snapshot(slot)
        self._snapshots[slot] = self._position

    def _go_back(self, slot: str) -> None:
        self._trained_engine().restore(slot)
        self._position = self._snapshots[slot]
        self._snapshots.clear()
        del self._history[self._position.epoch :]

    def _is_sound(self, loss: float, job: Job) -> bool:
        lowest = self._position.lowest_loss
        return loss < (math.inf if lowest is None else EXPLOSION * max(lowest, job.chance_loss))

    def _trial_loss(self, slot: str, batches: int, optimizer: Optimizer, job: Job) -> float:
        """A snapshot's mean loss on the epoch's first batches. It overwrites the weights."""
        engine = self._trained_engine()
        engine.restore(slot)
        engine.run(0, batches, self._position.step, optimizer)
        return engine.collect()[0] / min(batches * job.batch_size, job.rows)

    def _is_data_harder(self, loss: float, job: Job) -> bool:
        """Whether weights that were good do about as badly on this data, so that none exploded."""
        engine, still = self._trained_engine(), replace(self._settings["optimizer"], lr=0)
        engine.snapshot("on trial")
        earlier = self._trial_loss(next(iter(self._snapshots)), min(job.batches, 16), still, job)
        engine.restore("on trial")
        return loss < EXPLOSION * earlier and not self._is_sound(1.25 * earlier, job)  # for noise

    def _recover(self, loss: float, job: Job) -> DivergenceError:
        """Goes back to the last good epoch, and says what to change."""
        optimizer = self._settings["optimizer"]
        failure = f"the loss reached {loss:.3g} in epoch {self._position.epoch + 1}"
        *older, slot = self._snapshots
        # A loss is measured before its update, so no loss has yet vouched for the weights that an
        # epoch ends with. Try them on one batch.
        if older and not self._is_sound(self._trial_loss(slot, 1, optimizer, job), job):
            slot = older[0]
        self._go_back(slot)

        suspects = {name: value for name, value in job.amplifiers.items() if value >= 10}
        for name in ("weight_decay", "l1"):
            if optimizer.lr * getattr(optimizer, name) > 1:
                suspects[name] = getattr(optimizer, name)
        cause = f"the learning rate, lr={optimizer.lr:g}, is too high"
        if suspects:
            cause += " for " + " and ".join(f"{name}={x:g}" for name, x in suspects.items())
        return DivergenceError(
            f"{failure}: most likely {cause}. "
            f"The model is back where it stood after {self._position.epoch} epochs."
        )

    @contextmanager
    def _keeping_best(self, job: Job, stop: threading.Event | None) -> Iterator[Listener]:
        """Gives a listener that notes the best epoch. However the fit ends, goes back to that."""
        if job.validate is None:
            raise ValueError("keep_best needs validation data")
        engine = self._trained_engine()
        best_score, best_step = -math.inf, None

        def consider(row: Row) -> None:
            nonlocal best_score, best_step
            if row[job.best_by] > best_score:
                with self._lock, _uninterrupted():
                    engine.snapshot("best")
                    best_score, best_step = row[job.best_by], self._position.step

        if self._position.step:
            consider(job.validate(stop))  # a further fit must not lose what an earlier one found
        try:
            yield consider
        finally:
            if best_step is not None:
                with self._lock, _uninterrupted():
                    engine.restore("best")
                    self._position = replace(self._position.at_epoch_start(), step=best_step)
                    self._snapshots.clear()


def _losses(loss: float, regularization: float, rows: int) -> Row:
    return {"loss": (loss + regularization) / rows, "regularization": regularization / rows}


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
