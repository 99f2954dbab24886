"""The autoencoder: its settings, its defaults and its data."""

import math
import threading
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse

from workbench.autoencoder import ids
from workbench.autoencoder.cpu import CpuEngine
from workbench.autoencoder.evaluation import Evaluation
from workbench.autoencoder.ranking import Popularity, Recommender
from workbench.autoencoder.rows import Rows, as_rows
from workbench.autoencoder.settings import AutoencoderEngine, Settings
from workbench.runtime import Gpu
from workbench.runtime.cpu import run_parallel, thread_count
from workbench.training import SGD, Adam, DivergenceError, Model, Optimizer
from workbench.training.checkpoint import Arrays
from workbench.training.checks import number, one_of, whole
from workbench.training.loop import WEIGHT_STREAM, Job, Listener, Row
from workbench.training.model import Shapes

VALIDATION_METRICS = ("ndcg@100", "recall@20")
# Multiplications in a part of a validation pass: about 0.1 s for a core, or for a multiprocessor.
_WORK_PER_THREAD, _WORK_PER_MULTIPROCESSOR = 2**31, 2**34


class Autoencoder(Model[AutoencoderEngine], Recommender):
    """A denoising autoencoder, items -> hidden -> items, that learns to complete users' rows.

    hidden: the width of the hidden layer, 1 to 1024.
    activation: "logistic" or "tanh".
    loss: "marginal" (a sigmoid for each item) or "multinomial" (a softmax over the items).
    noise: the share of a row's items that is hidden from the input in training.
    sparsity: (p, beta) pulls each logistic unit's mean towards p, with strength beta.
    one_target, zero_target: an output beyond its target adds no marginal loss.
    one_scale, zero_scale: the weights of seen and unseen items in the marginal loss.
    normalize: scale input rows to unit length.
    output_bias, optimizer, batch_size: None chooses to suit the data; see `resolved`.
    precision: "mixed" multiplies on a GPU's tensor cores; "float32" is accurate to float32.
    seed: fixes the initial weights, the order of rows and the noise, alike on every device.
    """

    def __init__(
        self,
        hidden: int = 128,
        activation: str = "logistic",
        loss: str = "marginal",
        noise: float = 0.5,
        sparsity: tuple[float, float] | None = None,
        one_target: float = 1,
        zero_target: float = 0,
        one_scale: float = 1,
        zero_scale: float = 1,
        normalize: bool = False,
        output_bias: float | None = None,
        optimizer: Optimizer | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        precision: str = "mixed",
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        if sparsity is not None:
            if not isinstance(sparsity, tuple | list) or len(sparsity) != 2:
                raise TypeError(f"sparsity must be None or (p, beta), not {sparsity!r}")
            if activation != "logistic":
                raise ValueError('sparsity needs activation="logistic"')
            p, beta = sparsity
            sparsity = number("sparsity's p", p, "(0, 1)"), number("sparsity's beta", beta)
        if output_bias is not None:
            output_bias = number("output_bias", output_bias, "[-100, 100]")
        super().__init__(
            hidden=whole("hidden", hidden, 1, 1024),
            activation=one_of("activation", activation, "logistic", "tanh"),
            loss=one_of("loss", loss, "marginal", "multinomial"),
            noise=number("noise", noise, "[0, 1)"),
            sparsity=sparsity,
            one_target=number("one_target", one_target, "(0, 1]"),
            zero_target=number("zero_target", zero_target, "[0, 1)"),
            one_scale=number("one_scale", one_scale),
            zero_scale=number("zero_scale", zero_scale),
            normalize=one_of("normalize", normalize, True, False),
            output_bias=output_bias,
            optimizer=optimizer,
            batch_size=batch_size,
            shuffle=shuffle,
            precision=precision,
            seed=seed,
            device=device,
        )

    @classmethod
    def dsstne(cls, **overrides: Any) -> Self:
        """The settings of Amazon DSSTNE's MovieLens sample, which trains for 10 epochs."""
        published: dict[str, Any] = {
            "noise": 0.2,
            "sparsity": (0.5, 2),
            "output_bias": 0,
            "optimizer": SGD(0.025, weight_decay=1e-4),
            "batch_size": 256,
            "shuffle": False,
        }
        return cls(**published | overrides)

    @classmethod
    def mult_dae(cls, **overrides: Any) -> Self:
        """Mult-DAE (Liang et al., 2018) as its authors trained it on ML-20M, for 200 epochs."""
        published: dict[str, Any] = {
            "hidden": 200,
            "activation": "tanh",
            "loss": "multinomial",
            "normalize": True,
            "output_bias": 0,
            "optimizer": Adam(0.001, weight_decay=4e-5),
            "batch_size": 500,
        }
        return cls(**published | overrides)

    def resolved(self, train: Any) -> dict[str, Any]:  # type: ignore[override]
        """The settings, with those left as None filled in to suit this data."""
        return self._filled(self.get_settings(), _not_empty(as_rows(train)).matrix)

    def fit(
        self,
        train: Any,
        epochs: int | None = None,
        validation: Any = None,
        keep_best: bool = False,
        live: bool = False,
        callback: Listener | None = None,
        stop: threading.Event | None = None,
    ) -> Self:
        """Trains on Interactions or a users x items matrix. A further call goes on from there.

        epochs: how many more to run. None chooses to suit the data.
        validation: held-out items of the training users, or a pair (given, held out) for any
            users. It adds ndcg@100 and recall@20 to each epoch's row.
        keep_best: end with the weights of the epoch with the best ndcg@100.
        live: draw the loss in the notebook.
        callback: is called with each epoch's row.
        stop: setting this event ends the call soon. As with Ctrl-C, nothing is lost.
        """
        self._fit(lambda: self._job(train, validation), epochs, keep_best, live, callback, stop)
        return self

    def step(self, rows: Any, keep: Any = None) -> Row:
        """Makes one update on these rows, and returns their `loss` and `regularization` before it.

        `keep`, a flag for each stored entry of a CSR matrix, replaces the random noise.
        """
        with self._exclusive(), self._lock:
            batch = self._training_rows(rows)
            if keep is not None:
                keep, given = np.ascontiguousarray(keep, bool), getattr(rows, "matrix", rows)
                is_csr = issparse(given) and given.format == "csr"
                if not (is_csr and np.array_equal(given.indices, batch.matrix.indices)):
                    raise ValueError("keep needs CSR rows, sorted and free of zeros and duplicates")
                if keep.shape != (given.nnz,):
                    raise ValueError(f"keep must have shape ({given.nnz},), not {keep.shape}")
            self._bind(batch, keep, one_batch=True)
            return self._step(batch.matrix.shape[0])

    def baseline(self, train: Any, *, validation: Any) -> Row:
        """The held-out scores of recommending the most popular items."""
        return self._validator(as_rows(train), validation)(baseline=True)

    def scores(self, rows: Any) -> np.ndarray:
        """The output for a few rows, with a column for each item of the model's catalogue."""
        matrix = self._rows(rows).matrix
        if not matrix.shape[0]:
            return np.empty(matrix.shape, np.float32)
        with self._lock:
            return self._trained_engine().scores(matrix)

    @property
    def _width(self) -> int:  # type: ignore[override]
        self._trained_engine()
        return self._shapes["b2"][0]

    def _top_items(self, matrix: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            items, scores = self._trained_engine().top_items(matrix, k)
        has_unseen = np.diff(matrix.indptr) < matrix.shape[1]
        if (has_unseen & ((items[:, 0] < 0) | np.isnan(scores[:, 0]))).any():
            raise DivergenceError("the model's scores are NaN: train it again with a lower lr")
        return items, scores

    @staticmethod
    def _filled(settings: dict[str, Any], matrix: csr_array) -> dict[str, Any]:
        users, items = matrix.shape
        # The log-odds of a cell being set: the first steps need not learn that most are not.
        odds = (matrix.nnz + 1) / (users * items - matrix.nnz + 1)
        defaults = {
            "output_bias": round(math.log(odds), 2) if settings["loss"] == "marginal" else 0.0,
            # The loss is a mean over users, so a prior on the weights shrinks almost as 1 / users.
            "optimizer": Adam(_scaled(0.005, users, 0.25), weight_decay=_scaled(0.008, users, 0.8)),
            "batch_size": 2 ** min(max(round(math.log2(users) / 2 + 0.5), 6), 9),
        }
        return settings | {
            name: value for name, value in defaults.items() if settings[name] is None
        }

    def _training_rows(self, data: Any) -> Rows:
        return _not_empty(as_rows(data) if self._engine is None else self._rows(data))

    def _job(self, train: Any, validation: Any) -> Job:
        rows = self._training_rows(train)
        users, items = rows.matrix.shape
        if not rows.matrix.nnz:
            raise ValueError("the training data holds no interactions")
        validate = None if validation is None else self._validator(rows, validation)
        self._bind(rows)
        scales = {name: self._settings[name] for name in ("one_scale", "zero_scale")}
        _, beta = self._settings["sparsity"] or (0, 0)
        return Job(
            rows=users,
            sample=(rows.matrix.indptr, rows.matrix.indices[:: rows.matrix.nnz // 1000 + 1]),
            batch_size=self._engine_batch,
            default_epochs=max(round(_scaled(48, users, 0.2)), 15),
            chance_loss=max(1, *scales.values())
            * (rows.matrix.nnz / users + 1)
            * math.log1p(items),
            amplifiers=scales | {"sparsity's beta": beta},
            validate=validate,
            best_by=VALIDATION_METRICS[0],
        )

    def _validator(self, train: Rows, validation: Any) -> Callable[..., Row]:
        given = train
        if isinstance(validation, tuple | list):
            if len(validation) != 2:
                raise ValueError("validation must be held-out items, or a pair (given, held out)")
            given = as_rows(validation[0]).over(train.matrix.shape[1], train.items)
            validation = validation[1]
        if isinstance(self.device, Gpu):
            work = _WORK_PER_MULTIPROCESSOR * self.device.multiprocessors
        else:
            work = _WORK_PER_THREAD * thread_count()
        users = work / (train.matrix.shape[1] * max(self._settings["hidden"], 64))
        evaluation = Evaluation(given, as_rows(validation), VALIDATION_METRICS, users)

        def validate(stop: threading.Event | None = None, baseline: bool = False) -> Row:
            per_user, _ = evaluation.measure(Popularity(train.matrix) if baseline else self, stop)
            return {name: float(values.mean()) for name, values in per_user.items()}

        return validate

    def _bind(self, rows: Rows, keep: np.ndarray | None = None, one_batch: bool = False) -> None:
        """Settles the defaults and the catalogue, and gives the rows to an engine that suits."""
        users, items = rows.matrix.shape
        self._settings = self._filled(self._settings, rows.matrix)
        batch_size = users if one_batch else min(self._settings["batch_size"], users)
        if self._engine is None:
            self._shapes = self._shapes_for(items)
            self._start(self._initial_parameters(), batch_size)
        self._suit_engine(batch_size, users)
        self.items = rows.items
        self._trained_engine().bind(rows.matrix, keep)

    def _shapes_for(self, items: int) -> Shapes:
        hidden = self._settings["hidden"]
        return {"W1": (items, hidden), "b1": (hidden,), "W2": (hidden, items), "b2": (items,)}

    def _shapes_like(self, arrays: Arrays) -> Shapes:
        if not arrays.keys() >= {"W1", "b1", "W2", "b2"} or not arrays["b2"].size:
            raise ValueError("an untrained model needs all of W1, b1, W2 and b2")
        return self._shapes_for(arrays["b2"].size)

    def _new_engine(self, batch_size: int) -> AutoencoderEngine:
        values = self._settings.copy()
        values.update(items=self._shapes["b2"][0], batch_size=batch_size)
        settings = Settings(**{field.name: values[field.name] for field in fields(Settings)})
        optimizer = self.optimizer or SGD(0)  # until data decides, one that keeps no state
        if isinstance(self.device, Gpu):
            from workbench.autoencoder.cuda import CudaEngine

            return CudaEngine(settings, optimizer, self.device)
        return CpuEngine(settings, optimizer)

    def _initial_parameters(self) -> Arrays:
        """Weights are uniform over half of Glorot's range, as in DSSTNE."""
        items, hidden = self._shapes["W1"]
        limit = math.sqrt(6 / (items + hidden)) / 2
        weights = np.empty(2 * items * hidden, np.float32)
        size = 2**18  # fixed, so that the draws do not depend on the number of threads

        def draw(start: int) -> None:
            block = weights[start : start + size]
            self._random(WEIGHT_STREAM, start // size).random(dtype=np.float32, out=block)
            block -= 0.5
            block *= 2 * limit

        run_parallel(draw, range(0, len(weights), size))
        first, second = np.split(weights, 2)
        bias = np.full(items, self._settings["output_bias"], np.float32)
        return {"W1": first.reshape(items, hidden), "W2": second.reshape(hidden, items), "b2": bias}

    def _export(self) -> tuple[dict[str, Any], Arrays]:
        description, arrays = super()._export()
        if self.items is not None:
            arrays["items"] = ids.pack(self.items)
        return description, arrays

    @classmethod
    def _import(cls, description: dict[str, Any], arrays: Arrays, device: str | None) -> Self:
        packed = arrays.pop("items", None)
        model = super()._import(description, arrays, device)
        if packed is not None:
            model.items = ids.unpack(packed)
            if len(model.items) != model._width or not model.items.is_unique:
                raise ValueError(f"it must have {model._width} distinct item ids")
        return model


def _scaled(value: float, users: int, power: float) -> float:
    """Shrinks a setting that suits 700 users to suit more, and rounds it to two digits."""
    return float(f"{value * min(700 / users, 1) ** power:.2g}")


def _not_empty(rows: Rows) -> Rows:
    if 0 in rows.matrix.shape:
        raise ValueError(f"there is nothing to train on: the data has shape {rows.matrix.shape}")
    return rows
