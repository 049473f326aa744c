"""`EUMClassifier`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from keras_eum import _arguments, _keras_private, decisions
from keras_eum._backend import require_tensorflow, to_numpy
from keras_eum._confusion import count
from keras_eum._gains import select
from keras_eum._objective import Objective
from keras_eum._rows.arrays import warn_if_misaligned
from keras_eum._rows.labelled import read_rows
from keras_eum._tasks import Task, activate
from keras_eum.data import stratified_batches
from keras_eum.data._batches import check_weights
from keras_eum.layers import Calibration
from keras_eum.layers._rule import margins
from keras_eum.losses import UtilityLoss
from keras_eum.sklearn import _scaling, _training
from keras_eum.sklearn._scoring import (
    dense,
    numbered,
    positive_class,
    scored_classes,
    utility_score,
)
from keras_eum.utilities._lookup import UtilityLike

_EPOCH_STEPS = (30, 1000)
_FEWEST_ROWS_FOR_XLA = 1000
_FLOATS = [np.float64, np.float32]


class EUMClassifier(ClassifierMixin, BaseEstimator):
    """A network trained for a utility, then calibrated, with a decision rule tuned for it.

    Validation rows, taken from those passed to `fit`, stop the training and fit the
    calibration and the rule. `predict` decides for the utility, so it need not be the
    argmax of `predict_proba`.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        pos_label: The positive class of a binary task. Needed unless the labels are 0 and
            1 or -1 and 1, or the utility treats both classes alike.
        model: A function `(n_features, n_outputs)` that returns a Keras model with logits,
            or a sigmoid or softmax, as outputs. Otherwise the EUM paper's network is
            built, which standardizes dense inputs itself.
        from_logits: Whether that model's outputs are logits. Unless given, they are taken to
            be if its last step is no Keras sigmoid or softmax.
        hidden_units: The width of the built network's two hidden layers.
        top_k: For multi-label targets, predict exactly this many labels for each row.
        batch_size: Rows in a batch.
        learning_rate: AdamW's first learning rate; it falls as the validation score stalls.
        weight_decay: AdamW's weight decay.
        max_epochs: The most epochs. An epoch is one pass, but 30 to 1,000 steps.
        patience: Stop after this many epochs without a better validation score.
        validation_fraction: The share of rows that validate.
        random_state: Makes the fit repeatable.
        verbose: Keras's `verbose`: 1 shows a progress bar, 2 a line for each epoch.

    Attributes:
        model_: The Keras model from features to decisions, for `export_saved_model`. Its
            `layers` are the network, the `Calibration` and the `DecisionRule`. Its columns
            follow `classes_`; a binary task has one, for the positive class.
        classes_: The classes, or for multi-label targets the column numbers.
        validation_scores_: The validation utility after each epoch.
    """

    def __init__(
        self,
        utility: UtilityLike,
        *,
        pos_label: Any = None,
        model: Callable[[int, int], keras.Model] | None = None,
        from_logits: bool | None = None,
        hidden_units: int = 128,
        top_k: int | None = None,
        batch_size: int = 256,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        max_epochs: int = 60,
        patience: int = 10,
        validation_fraction: float = 0.2,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.utility = utility
        self.pos_label = pos_label
        self.model = model
        self.from_logits = from_logits
        self.hidden_units = hidden_units
        self.top_k = top_k
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.max_epochs = max_epochs
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> EUMClassifier:
        """Trains, calibrates and tunes the rule. A failure keeps the last fit."""
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The decisions that are best for the utility."""
        x = self._features(X)
        chosen = _training.outputs_of(self.model_, x)
        if self._task == "multilabel":
            return chosen.astype(self._label_dtype)
        if self._task == "binary":
            return self.classes_[np.where(chosen[:, 0] == 1, self._positive, 1 - self._positive)]
        return self.classes_[chosen.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, with a column for each of `classes_`."""
        x = self._features(X)
        network, calibration, _ = self.model_.layers
        p = to_numpy(calibration(_training.outputs_of(network, x)))
        if self._task != "binary":
            return p
        return np.hstack([1 - p, p] if self._positive == 1 else [p, 1 - p])

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores that give `predict`: positive for `classes_[1]` or a label, highest for a class.

        scikit-learn's wrappers, such as `OneVsRestClassifier`, decide by these.
        """
        x = self._features(X)
        network, calibration, rule = self.model_.layers
        scores = margins(rule, calibration(_training.outputs_of(network, x)))
        return scores[:, 0] * (2 * self._positive - 1) if self._task == "binary" else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The utility of `predict` on these rows."""
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X)
        return utility_score(
            y,
            predicted,
            utility=self.utility,
            pos_label=self.classes_[self._positive] if self._task == "binary" else None,
            classes=scored_classes(self.utility, self.classes_, y)
            if self._task == "multiclass"
            else self.classes_,
            sample_weight=sample_weight,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags

    def _features(self, X: Any) -> Any:
        check_is_fitted(self)
        dtype = self.model_.inputs[0].dtype
        return validate_data(self, X, accept_sparse="csr", dtype=dtype, reset=False)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        require_tensorflow("EUMClassifier")
        for name in ("hidden_units", "batch_size", "max_epochs", "patience"):
            _arguments.integer(name, getattr(self, name), least=1)
        _arguments.number("learning_rate", self.learning_rate, above=0)
        _arguments.number("weight_decay", self.weight_decay, least=0)
        fraction = _arguments.number(
            "validation_fraction", self.validation_fraction, above=0, below=1
        )
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        x, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS, multi_output=True)
        y = dense(y)
        weights = (
            np.ones(len(y)) if sample_weight is None else check_weights(sample_weight, y.shape[:1])
        )
        if not weights.any():
            raise ValueError("`sample_weight` is all zero. Give some rows a weight above zero.")
        if not weights.all():
            x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        y, objective = self._encode(y)

        x, standardize, dtype = _scaling.prepared(x, rescale=self.model is None)

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        train, validation = (
            (x[rows], y[rows], weights[rows]) for rows in _training.split_rows(y, fraction, seed)
        )
        with _training.seeded_layers(seed):
            network, from_logits = self._network(train[0], objective.num_labels)
            self._train(network, from_logits, objective, train, validation, seed)

        x, y, weights = validation
        outputs = _training.outputs_of(network, x)
        calibration = Calibration(task=self._task, from_logits=from_logits)
        calibration.adapt(outputs, y, sample_weight=weights)
        options: dict[str, Any] = {"task": self._task, "sample_weight": weights}
        if self.top_k or objective.full_matrix:
            rule = decisions.frank_wolfe(
                objective.utility, y, calibration(outputs), top_k=self.top_k, **options
            )
        else:
            rule = decisions.tune_thresholds(objective.utility, y, calibration(outputs), **options)
        if standardize is not None:
            raw = keras.Input((x.shape[1],), dtype=dtype, name="features")
            network = keras.Sequential([raw, standardize, *network.layers], name="network")
        features = keras.Input((x.shape[1],), dtype=dtype, name="features")
        self.model_ = keras.Sequential([features, network, calibration, rule])

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, Objective]:
        check_classification_targets(y)
        task: Task = "multilabel"
        if type_of_target(y) == "multilabel-indicator":
            self.classes_, self._label_dtype = np.arange(y.shape[1]), y.dtype
        else:
            self.classes_, y = np.unique(column_or_1d(y, warn=True), return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError(
                    f"`y` has only one class, {self.classes_.tolist()}. Pass at least two."
                )
            task = "binary" if len(self.classes_) == 2 else "multiclass"
        positive = None
        if task == "binary":
            positive = positive_class(self.utility, self.classes_, self.pos_label)
            self._positive = self.classes_.tolist().index(positive)
            y = y == self._positive
        elif self.pos_label is not None:
            raise ValueError(
                f"pos_label={self.pos_label!r} needs two classes, but `y` is {task}. Drop it."
            )
        top_k = _arguments.optional_integer("top_k", self.top_k, least=1)
        if top_k and task != "multilabel":
            raise ValueError(
                f"top_k={top_k} needs multi-label targets, but `y` is {task}. Drop it."
            )
        self._task = task
        columns = 1 if task == "binary" else len(self.classes_)
        return y.astype("int32"), Objective(
            numbered(self.utility, self.classes_, positive), task, columns, top_k
        )

    def _network(self, x: Any, columns: int) -> tuple[keras.Model, bool]:
        if self.model is None:
            return _training.paper_network(x, columns, self.hidden_units), True
        if isinstance(self.model, keras.layers.Layer) or not callable(self.model):
            raise TypeError(
                "`model` must be a function (n_features, n_outputs) that returns a new Keras "
                f"model, so that each fit starts afresh. Received: model={self.model!r}."
            )
        network = self.model(x.shape[1], columns)
        outputs = network(dense(x[:: max(1, x.shape[0] // 200)]), training=False)
        if tuple(outputs.shape[1:]) != (columns,):
            raise ValueError(
                f"`model` must return {columns} output(s) for each row. Received: shape "
                f"{tuple(outputs.shape)}. Size its last layer by `n_outputs`."
            )
        if self.from_logits is not None:
            return network, bool(self.from_logits)
        from_logits, values = _keras_private.logits_of(outputs) is None, np.asarray(outputs)
        if from_logits and values.size > 20 and ((values > 0) & (values < 1)).all():
            raise ValueError(
                "`model` does not end in a sigmoid or softmax, yet its outputs look like "
                "probabilities. Received: from_logits=None. Pass from_logits=True or False."
            )
        return network, from_logits

    def _train(
        self,
        network: keras.Model,
        from_logits: bool,
        objective: Objective,
        train: tuple[Any, np.ndarray, np.ndarray],
        validation: tuple[Any, np.ndarray, np.ndarray],
        seed: int,
    ) -> None:
        x, y, weights = train
        steps = int(np.clip(math.ceil(len(y) / self.batch_size), *_EPOCH_STEPS))
        # A wrapper takes the optimizer, so that the network is saved without it.
        trainer = keras.Sequential([keras.Input((x.shape[1],)), network])
        trainer.compile(
            keras.optimizers.AdamW(self.learning_rate, weight_decay=self.weight_decay),
            loss=UtilityLoss(objective.utility, task=self._task, from_logits=from_logits),
            jit_compile=len(y) >= _FEWEST_ROWS_FOR_XLA,
            steps_per_execution=_EPOCH_STEPS[0],
        )
        batches = stratified_batches(
            x, y, batch_size=self.batch_size, task=self._task, sample_weight=weights, seed=seed
        )
        keep_best = _training.KeepBest(
            lambda: _validation_score(network, from_logits, objective, *validation),
            self.patience,
            objective.utility.name,
        )
        trainer.fit(
            batches.repeat(),
            steps_per_epoch=steps - steps % _EPOCH_STEPS[0],
            epochs=self.max_epochs,
            callbacks=[keep_best],
            shuffle=False,
            verbose=int(self.verbose),
        )
        self.validation_scores_ = keep_best.scores


def _validation_score(
    network: keras.Model,
    from_logits: bool,
    objective: Objective,
    x: Any,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[float, float]:
    """The hard and the soft utility. A constraint is judged at a tuned rule, as it will be used."""
    rows = read_rows(
        y, _training.outputs_of(network, x), weights, task=objective.task, from_logits=from_logits
    )
    p = activate(rows.outputs, rows.task) if from_logits else rows.outputs
    chosen = select(p - 0.5, objective.budget)
    if objective.limits and (objective.budget is None or objective.task == "multiclass"):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            chosen = decisions.tune_thresholds(
                objective.utility, y, p, task=rows.task, sample_weight=weights
            )(p)
    hard, soft = (
        float(
            objective.value(count(rows.labels, d, rows.weights, full_matrix=objective.full_matrix))
        )
        for d in (chosen, p)
    )
    return hard, soft
