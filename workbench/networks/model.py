"""A network of layers: its settings, its data and its predictions."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from workbench.networks import darknet
from workbench.networks.columns import arranged, column_names
from workbench.networks.cuda_engine import CudaEngine, checked_float32
from workbench.networks.geometry import MOST_VALUES, check_size
from workbench.networks.labels import as_labels, class_numbers, find_classes, pack, unpack
from workbench.networks.layers import Conv, Layer, as_stage, parameter_shapes
from workbench.networks.stages import Blueprint, Filters, NetworkEngine, Schedule, output_shape
from workbench.runtime import DeviceArray, Gpu
from workbench.runtime.placement import place, real_array
from workbench.runtime.sizes import spans
from workbench.training import Adam, DivergenceError, Model, Optimizer, checkpoint
from workbench.training.checkpoint import Arrays
from workbench.training.checks import one_of, whole
from workbench.training.loop import WEIGHT_STREAM, Job, Listener, Position, Row, heeding
from workbench.training.model import Shapes

File = str | os.PathLike[str]
METRICS = {"softmax": "accuracy", "squared": "r2"}


@np.errstate(over="ignore")
def _finite(name: str, array: Any) -> Any:
    """The array as float32, on the device where it lies."""
    if type(array) is DeviceArray and (checked := checked_float32(array)) is not None:
        return checked
    values = np.asarray(array, np.float32)
    if not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0, 0]
        raise ValueError(f"row {row} of {name} is not finite in float32")
    return values


class Network(Model[NetworkEngine]):
    """Layers in a row. Layer n, counted from 1, owns the parameters f"W{n}" and f"b{n}".

    input_shape: (channels, height, width), (channels, length) or (length,).
    loss: "softmax" classifies; "squared" fits numbers, by half the sum of squared errors.
    optimizer: by default, Adam(0.001).
    schedule: how the learning rate changes with the count of updates.
    precision: "mixed" multiplies on a GPU's tensor cores; "float32" is accurate to float32.
    seed: fixes the initial weights, the order of rows and the dropout, alike on every device.
    """

    classes: pd.Series | None = None  # the label of each output, from the first training data

    def __init__(
        self,
        input_shape: tuple[int, ...],
        layers: Iterable[Layer],
        loss: str = "softmax",
        optimizer: Optimizer | None = None,
        batch_size: int = 32,
        schedule: Schedule | None = None,
        shuffle: bool = True,
        precision: str = "mixed",
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        if not isinstance(input_shape, tuple | list) or not 1 <= len(input_shape) <= 3:
            raise ValueError(f"input_shape must be a tuple of 1 to 3 sizes, not {input_shape!r}")
        if not isinstance(schedule, tuple | list | None):
            raise TypeError(f"schedule must be a wb.Schedule, not {schedule!r}")
        sizes = tuple(whole("each size in input_shape", size, 1) for size in input_shape)
        super().__init__(
            input_shape=sizes,
            layers=list(layers),
            loss=one_of("loss", loss, *METRICS),
            optimizer=Adam(0.001) if optimizer is None else optimizer,
            batch_size=whole("batch_size", batch_size, 1),
            schedule=None if schedule is None else Schedule(*schedule).checked(),
            shuffle=shuffle,
            precision=precision,
            seed=seed,
            device=device,
        )
        self._columns: dict[str, Any] = {}  # the names in X and in labels, if those were DataFrames
        is_1d, stages = len(sizes) < 3, []
        shape = image = (math.prod(sizes[:-1][:1]), math.prod(sizes[1:-1]), sizes[-1])
        for number, layer in enumerate(self._settings["layers"], 1):
            try:
                stages.append(as_stage(layer, str(number), shape, is_1d))
            except (TypeError, ValueError) as error:
                raise type(error)(f"layer {number}, {layer!r}: {error}") from None
            shape = output_shape(stages[-1])
            self._shapes |= parameter_shapes(layer, stages[-1], is_1d)
        if not self._shapes:
            raise ValueError("a network needs at least one Local, Conv or Dense layer")
        if loss == "softmax" and math.prod(shape) < 2:
            raise ValueError('softmax needs an output for each class; or pass loss="squared"')
        rates = self._settings["schedule"] or Schedule()
        self._blueprint = Blueprint(
            tuple(stages), image, math.prod(shape), loss, precision, batch_size, rates
        )

    @classmethod
    def from_darknet(cls, cfg: File, weights: File | None = None, **overrides: Any) -> Self:
        """The network and training settings of a .cfg file, under any overrides of settings."""
        network = cls(**darknet.read_cfg(cfg, overrides))
        if weights is not None:
            arrays, seen = darknet.read_weights(weights, network._shapes)
            network.set_parameters(arrays)
            network._position = Position(step=seen // network._settings["batch_size"])
        return network

    def save_darknet(self, weights_path: File) -> None:
        """Writes the parameters as Darknet reads them, given a .cfg of the same layers."""
        with self._lock:
            seen = self._position.step * self._settings["batch_size"]
            darknet.write_weights(weights_path, self.get_parameters(), seen)

    def summary(self) -> pd.DataFrame:
        """A row for each layer: its kind, its output's shape and its count of parameters."""
        rows = [
            (type(layer).__name__, output_shape(stage), getattr(stage, "size", 0))
            for layer, stage in zip(self._settings["layers"], self._blueprint.stages)
        ]
        return pd.DataFrame(rows, range(1, len(rows) + 1), ["layer", "output", "parameters"])

    def fit(
        self,
        X: Any,
        labels: Any,
        epochs: int | None = None,
        validation: tuple[Any, Any] | None = None,
        keep_best: bool = False,
        live: bool = False,
        callback: Listener | None = None,
        stop: threading.Event | None = None,
    ) -> Self:
        """Trains for 10 epochs by default. A further call goes on from there.

        validation: a pair (X, labels). It adds `score` and `validation_loss` to each epoch's row,
            the former as `accuracy` or `r2`.
        keep_best: end with the weights of the epoch with the best score.
        live, callback, stop: as in `Autoencoder.fit`.
        """
        self._fit(lambda: self._job(X, labels, validation), epochs, keep_best, live, callback, stop)
        return self

    def step(self, X: Any, labels: Any) -> Row:
        """Makes one update on these rows; returns their `loss` and `regularization` before it."""
        with self._exclusive(), self._lock:
            return self._step(self._job(X, labels, None, one_batch=True).rows)

    def predict(self, X: Any) -> Any:
        """The likeliest labels; under the squared loss, the outputs (a vector, if one each)."""
        outputs = self._outputs(self._images(X))
        if self._blueprint.loss == "squared":
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs
        labels = self._classes().take(np.asarray(outputs).argmax(axis=1))
        is_plain = isinstance(labels.dtype, np.dtype | pd.StringDtype)
        return labels.to_numpy(copy=True) if is_plain else labels.array

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes`. A device array gives a device array."""
        one_of("for probabilities, the loss", self._blueprint.loss, "softmax")
        return self._outputs(self._images(X), probabilities=True)

    def score(self, X: Any, labels: Any) -> float:
        """The accuracy; under the squared loss, R^2 over all outputs together."""
        X, targets, _ = self._examples(X, labels, self._classes())
        return self._measure(self._outputs(X), targets)[METRICS[self._blueprint.loss]]

    def baseline(self, X: Any, labels: Any, *, validation: Any) -> Row:
        """The held-out scores of guessing from the training labels alone."""
        _, targets, classes = self._examples(X, labels, self.classes)
        return self._validator(validation, targets, classes)(baseline=True)

    def _classes(self) -> pd.Series:
        return pd.Series(range(self._blueprint.outputs)) if self.classes is None else self.classes

    def _numbers(self, name: str, data: Any) -> Any:
        data = arranged(data, self._columns.get(name))
        if isinstance(data, pd.DataFrame) and all(kind.kind in "fiub" for kind in {*data.dtypes}):
            data = data.to_numpy(np.float32, na_value=np.nan)  # else nullable types give objects
        if type(array := real_array(name, data)) is DeviceArray:
            place([array], self.device.name, None)  # which refuses an array on another device
        return array

    def _images(self, X: Any) -> Any:
        """X as an engine takes it. Rows may be flat, and need no axis for a single channel."""
        X, image = self._numbers("X", X), self._blueprint.input_shape
        given, wanted = ([n for n in shape if n != 1] for shape in (X.shape[1:], image))
        if not X.ndim or (given != wanted and X.shape[1:] != (math.prod(image),)):
            sizes = ", ".join(map(str, self._settings["input_shape"]))
            raise ValueError(f"X must have shape (rows, {sizes}), not {X.shape}")
        return X

    def _outputs(self, X: Any, probabilities: bool = False) -> Any:
        with self._lock:
            outputs = self._trained_engine().outputs(X, probabilities)
        if outputs is None:
            _finite("X", X)
            raise DivergenceError("the outputs are not finite: scale X down, or use a lower lr")
        return outputs

    def _examples(self, X: Any, labels: Any, classes: Any) -> tuple[Any, np.ndarray, Any]:
        """Images, targets and classes. With no classes given, the labels decide them."""
        X, outputs = self._images(X), self._blueprint.outputs
        if not len(X):
            raise ValueError("X has no rows")
        if self._blueprint.loss == "softmax":
            labels = as_labels(labels)
            classes = find_classes(labels, outputs) if classes is None else classes
            targets = class_numbers(labels, classes)
        else:
            targets = _finite("labels", np.asarray(self._numbers("labels", labels)))
            if math.prod(targets.shape[1:]) != outputs:
                raise ValueError(f"labels must have shape (rows, {outputs}), not {targets.shape}")
            targets = np.ascontiguousarray(targets.reshape(len(targets), outputs))
        if len(targets) != len(X):
            raise ValueError(f"X has {len(X)} rows, but there are {len(targets)} labels")
        return X, targets, classes

    def _measure(self, outputs: Any, targets: np.ndarray) -> Row:
        outputs = np.asarray(outputs)
        if self._blueprint.loss == "softmax":
            score = np.mean(outputs.argmax(axis=1) == targets)
            loss = -log_softmax(outputs, axis=1)[np.arange(len(targets)), targets].mean(dtype=float)
        else:
            loss = np.square(outputs - targets, dtype=float).sum() / 2 / len(targets)
            spread = targets.var(axis=0, dtype=float).sum() / 2
            score = 1 - loss / spread if spread else loss == 0
        return {METRICS[self._blueprint.loss]: float(score), "validation_loss": float(loss)}

    def _validator(self, validation: Any, trained: np.ndarray, classes: Any) -> Callable[..., Row]:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise ValueError("validation must be a pair (X, labels)")
        X, targets, _ = self._examples(validation[0], validation[1], classes)
        X = _finite("X", X)
        if classes is None:
            guess = trained.mean(axis=0, dtype=float)
        else:
            guess = np.log1p(np.bincount(trained, minlength=len(classes)))

        def validate(stop: threading.Event | None = None, baseline: bool = False) -> Row:
            if baseline:
                return self._measure(np.tile(guess, (len(X), 1)), targets)
            parts = heeding(stop, spans(len(X), self._trained_engine().predicted_rows))
            return self._measure(
                np.concatenate([self._outputs(X[rows]) for rows in parts]), targets
            )

        return validate

    def _job(self, X: Any, labels: Any, validation: Any, one_batch: bool = False) -> Job:
        known, given = self._columns, {"X": X, "labels": labels}
        named = {key: names for key, data in given.items() if (names := column_names(data))}
        self._columns = named | known if self._position.step else named
        try:
            X, targets, classes = self._examples(X, labels, self.classes)
            X = _finite("X", X)
            validate = None if validation is None else self._validator(validation, targets, classes)
        except BaseException:
            self._columns = known
            raise
        batch_size = len(X) if one_batch else min(self._settings["batch_size"], len(X))
        if self._engine is None:
            self._start({}, batch_size)
        self._suit_engine(batch_size, len(X))
        self._trained_engine().bind(X, targets)
        self.classes = classes
        if classes is None:
            chance = np.square(targets, dtype=float).sum() / 2 / len(X) + 1e-6
        else:
            chance = math.log(len(classes))
        metric = METRICS[self._blueprint.loss]
        some = targets, X[:: len(X) // 3 + 1]
        return Job(len(X), some, self._engine_batch, 10, chance, {}, validate, best_by=metric)

    def _trained_engine(self) -> NetworkEngine:
        """The shapes need no data, so the first use of any kind draws the weights."""
        if self._engine is None:
            self._start({})
        return super()._trained_engine()

    def _start(self, arrays: Arrays, batch_size: int | None = None) -> None:
        """Draws any missing weights as Darknet means to, at every position. Biases are zero."""
        arrays, values = dict(arrays), sum(self._blueprint.sizes)
        rows = batch_size or min(self._settings["batch_size"], 4096, MOST_VALUES // values or 1)
        check_size("a batch's layers", (rows, values))
        for layer, stage in zip(self._settings["layers"], self._blueprint.stages):
            if isinstance(stage, Filters) and (name := f"W{stage.name}") not in arrays:
                random, shape = self._random(WEIGHT_STREAM, int(stage.name)), self._shapes[name]
                if isinstance(layer, Conv):
                    arrays[name] = random.standard_normal(shape, np.float32)
                else:
                    arrays[name] = 2 * random.random(shape, np.float32) - 1
                arrays[name] *= math.sqrt(2 / stage.layer.fan_in)
        super()._start(arrays, rows)

    def _shapes_like(self, arrays: Arrays) -> Shapes:
        return self._shapes

    def _new_engine(self, batch_size: int) -> NetworkEngine:
        blueprint = self._blueprint._replace(batch_size=batch_size)
        if isinstance(self.device, Gpu):
            return CudaEngine(blueprint, self._settings["optimizer"], self.device)
        from workbench.networks.cpu_engine import CpuEngine

        return CpuEngine(blueprint, self._settings["optimizer"])

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"classes": self.classes}  # any that pickle can hold

    def _export(self) -> tuple[dict[str, Any], Arrays]:
        description, arrays = super()._export()
        # Left out when empty, since a sweep knows its saved rows by the description of its inputs.
        return description | ({"columns": self._columns} if self._columns else {}), arrays

    def save(self, path: File) -> None:
        description, arrays = self._export()
        labels = {} if self.classes is None else {"classes": pack(self.classes)}
        checkpoint.write(path, description, arrays | labels)

    @classmethod
    def _import(cls, description: dict[str, Any], arrays: Arrays, device: str | None) -> Self:
        packed = arrays.pop("classes", None)
        network = super()._import(description, arrays, device)
        columns = dict(description.get("columns", {}))
        network._columns = {key: [*map(str, names)] for key, names in columns.items()}
        network.classes = None if packed is None else unpack(packed)
        if network.classes is not None and network.classes.nunique() != network._blueprint.outputs:
            raise ValueError(f"it must have {network._blueprint.outputs} distinct classes")
        return network
