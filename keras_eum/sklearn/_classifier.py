"""`EUMClassifier`."""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from keras_eum import _stored, utilities
from keras_eum._base import arguments
from keras_eum._base.backend import to_numpy
from keras_eum._base.keras_private import seeded_layers
from keras_eum._fit import networks, plans
from keras_eum._fit.batches import Batches, given_rows
from keras_eum._fit.finishing import Blind, calibrated, ruled
from keras_eum._fit.fitted import warm_omma
from keras_eum._fit.recipe import Recipe
from keras_eum._fit.sources import Source
from keras_eum._rows.arrays import dense
from keras_eum._rows.fingerprints import fingerprint
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._tables import encoding, fold_encoders
from keras_eum._tables.ensemble import Choice, shortened, trained_network, training_beside_partners
from keras_eum._tables.model import TableModel
from keras_eum._tables.unusable import blanked
from keras_eum.data._batches import counted_rows
from keras_eum.layers._rule import margins
from keras_eum.sklearn import _scoring
from keras_eum.sklearn._features import ReadsFeatures, weight_names
from keras_eum.sklearn._labels import ReadsLabels
from keras_eum.utilities._lookup import UtilityLike

_RATE, _PATIENCE = 3e-3, 10


class EUMClassifier(ReadsFeatures, ReadsLabels, ClassifierMixin, BaseEstimator):
    """Cross-fitted networks and boosted trees, averaged, calibrated, and with a tuned rule.

    It is `keras_eum.fit` with a network that suits the table, and a partner for it. `X` may be a
    raw DataFrame, with text, categories, booleans, dates and gaps. `predict` decides for the
    utility, so it need not be the argmax of `predict_proba`.

    >>> from keras_eum.sklearn import EUMClassifier
    >>> x, y = [[0.0]] * 80 + [[1.0]] * 20, ["ok"] * 80 + ["fraud"] * 20
    >>> classifier = EUMClassifier("f2", pos_label="fraud", max_epochs=5, random_state=0)
    >>> classifier.fit(x, y).predict([[0.0], [1.0]]).tolist()
    ['ok', 'fraud']

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`. `Weighted(..., by=name)` reads
            that column of `X`.
        pos_label: The positive class of a binary task. Needed unless the labels are 0 and
            1 or -1 and 1, or the utility treats both classes alike.
        model: A function `(n_features, n_outputs)` that returns a Keras model with logits,
            or a sigmoid or softmax, as outputs. It gets numeric `X` as it is, and other
            DataFrames encoded. Otherwise a network is built, which scales its inputs itself.
        from_logits: Whether that model's outputs are logits. Unless given, they are taken to
            be if its last step is no Keras sigmoid or softmax.
        hidden_units: The built network has a layer of twice this many units and then, unless
            the rows are wide and sparse, one of this many.
        top_k: For multi-label targets, predict exactly this many labels for each row.
        batch_size: Rows in a batch.
        learning_rate: AdamW's first learning rate; it falls as the validation score stalls.
            Unless given, 0.006 with `blend`, and otherwise 0.003.
        weight_decay: AdamW's weight decay, of kernels alone.
        max_epochs: The most epochs. An epoch is one pass, but 30 to 1,000 steps.
        patience: Stop after this many epochs without a better validation score. Unless given, 3
            or 6 with `blend`, and otherwise 10.
        validation_fraction: The share of the rows that a network is blind to.
        random_state: Makes the fit repeatable.
        verbose: 1 shows a line for each network, and 2 for each epoch.
        folds: The number of networks, or a scikit-learn splitter, as in `keras_eum.fit`. Without a
            splitter, a table that is sorted by a date has its latest rows held out.
        confidence: The bounds of a `Constrained` utility hold on new rows with this probability.
            `"auto"` is 0.95 for a goal with bounds, as in `keras_eum.fit`.
        find_copies: Copies of a row count once, as in `keras_eum.fit`.
        blend: Averages the built networks with boosted trees or, for wide sparse rows or over 30
            outputs, with a linear model.

    Attributes:
        model_: The Keras model from features to decisions, for `export_saved_model`. Its
            `layers` are the network, the `Calibration` and the `DecisionRule`. Its columns
            follow `classes_`; a binary task has one, for the positive class.
        classes_: The classes, or for multi-label targets the column numbers.
        validation_scores_: The first network's held-out utility after each epoch.
        report_: The `report` of `keras_eum.fit`.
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
        learning_rate: float | None = None,
        weight_decay: float = 0.1,
        max_epochs: int = 60,
        patience: int | None = None,
        validation_fraction: float = 0.2,
        random_state: Any = None,
        verbose: int = 0,
        folds: Any = "auto",
        confidence: float | str | None = "auto",
        find_copies: bool = True,
        blend: bool = True,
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
        self.folds = folds
        self.confidence = confidence
        self.find_copies = find_copies
        self.blend = blend

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        validation_data: Any = None,
    ) -> Self:
        """Trains, calibrates and tunes the rule. A failure keeps the last fit.

        `groups` has an id for each row, such as its customer's. No group is split between folds.
        `validation_data` is `(X, y)` or `(X, y, sample_weight)`, to hold out in place of any fold.
        """
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight, groups, validation_data)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The decisions that are best for the utility."""
        table = self._read(X)
        chosen = to_numpy(self.model_.layers[2](self.model_.scored(table)))
        if self._task == "multilabel":
            return chosen.astype(self._label_dtype)
        if self._task == "binary":
            return self.classes_[np.where(chosen[:, 0] == 1, self._positive, 1 - self._positive)]
        return self.classes_[chosen.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, with a column for each of `classes_`."""
        table = self._read(X)
        p = self.model_.probabilities(table)
        if self._task != "binary":
            return p
        return np.hstack([1 - p, p] if self._positive == 1 else [p, 1 - p])

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores that give `predict`: positive for `classes_[1]` or a label, highest for a class.

        scikit-learn's wrappers, such as `OneVsRestClassifier`, decide by these.
        """
        table = self._read(X)
        scores = margins(self.model_.layers[2], self.model_.scored(table))
        return scores[:, 0] * (2 * self._positive - 1) if self._task == "binary" else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The utility of `predict` on these rows."""
        check_paired(X=X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X)
        _scoring.check_labels("y", y)
        y, classes = in_column_order("y", y, self._label_names), self.classes_
        pos_label = classes[self._positive] if self._task == "binary" else None
        if self._task == "multiclass":
            classes = _scoring.scored_classes(self.utility, classes, y)
        options = {"pos_label": pos_label, "classes": classes, "sample_weight": sample_weight}
        if names := weight_names(self.utility):
            options["context"] = encoding.context_in(self._read(X), names, self.model_.columns)
        return _scoring.utility_score(y, predicted, utility=self.utility, **options)

    def online(self, **options: Any) -> keras.Sequential:
        """`model_` with an `OMMA` in the rule's place, warm from the held-out rows.

        Its bounds and its report count from the next row on. It takes OMMA's options, but for
        `flags_per_period`.
        """
        rows = self._blind_rows().held_out.rows
        goal = self._goal(options.pop("utility", self.utility))
        context = {name: rows.context[name] for name in self._known_weights(goal, rows.context)}
        options = {"utility": goal, "task": self._task, "top_k": self.top_k, **options}
        p = rows.outputs.astype("float32")
        return self.model_.deciding_by(warm_omma(options, p, rows.labels, rows.weights, context))

    def for_new_goal(
        self, utility: UtilityLike, X: Any = None, *, confidence: float | str | None = "auto"
    ) -> Self:
        """A copy whose rule is tuned for that goal, on the same held-out rows. Nothing trains.

        Args:
            utility: The new goal.
            X: The table of `fit`, or of its `validation_data`, if the goal reads a column that
                the old one did not.
            confidence: As the estimator's. Bounds need the rows that `fit` has kept apart for it.
        """
        blind, goal = self._blind_rows(), self._goal(utility)
        level = plans.Holding.of(utilities.get(goal), "auto", 0.5, confidence, True).confidence
        if level and blind.apart is None:
            raise ValueError(
                f"confidence={level} needs rows that `fit` has kept apart, and it kept none. Fit "
                f"with confidence={level}, or pass confidence=None here."
            )
        if X is not None:
            table = self._read(X)
            if fingerprint(table) != self._blind_table:
                raise ValueError("`X` must be the table of `fit`, or of its `validation_data`.")
            blind = blind.with_context(self._context(table, goal, self.model_.columns))
        self._known_weights(goal, blind.held_out.rows.context)
        done = ruled(self._objective(goal), blind, level, steady=self._has_partners())
        new = copy.copy(self)
        new.utility, new.confidence, new._blind = utility, confidence, blind  # noqa: SLF001
        new.model_, new.report_ = self.model_.deciding_by(done.rule), done.report
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_stored.estimator_state(state, TableModel))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.model is None
        tags.classifier_tags.multi_label = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, later: Any) -> None:
        arguments.integer("hidden_units", self.hidden_units, least=1, most=arguments.MOST_UNITS)
        if self.model is not None:
            networks.check_builder("model", self.model, " (n_features, n_outputs)")
        options = self.folds, self.validation_fraction, self.confidence, self.find_copies
        holding = plans.Holding.of(utilities.get(self.utility), *options)
        check_paired(X=X, y=y, sample_weight=sample_weight, groups=groups)
        _scoring.check_labels("y", y)
        self._label_names, y = column_names(y), dense(validate_data(self, y=y, multi_output=True))
        table, kinds = self._table(X)
        check_consistent_length(X if self._kinds else table, y)
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        if y.ndim > 1 and np.shape(weights) == y.shape:
            raise ValueError(
                f"`sample_weight` must have one weight for each row. Received: shape {y.shape}. "
                "For a weight on each label, use `keras_eum.fit`."
            )
        counted = counted_rows(weights, y.shape[:1])
        # A row without weight makes no class.
        known, objective = self._encode(y[counted])
        y = np.zeros((len(y), *known.shape[1:]), known.dtype)
        y[counted], recipe = known, self._recipe(known)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        rng = np.random.default_rng(seed)
        # Until there are encoders, a batch holds its rows' numbers.
        given = given_rows("X", np.arange(len(y)), y, sample_weight, recipe.rows_in_batch)
        validation = None if later is None else self._validation(X, later, recipe.rows_in_batch)
        divides = validation is None and holding.splitter is None
        unused, times = self._unused_and_times(X, table, kinds, y, divides=divides)
        divided = validation.x if validation else table
        given = replace(given, x=blanked(table, unused))
        validation = validation and replace(validation, x=blanked(divided, unused))
        context = self._context(divided, self.utility, column_names(X))
        # Networks only have to give probabilities, which the rule then weighs.
        plain = self._objective("f1") if context else objective
        plan = plans.make_plan(given, validation, groups, plain, holding, rng, times=times, x=X)
        if self._has_partners() and not (holding.folds or holding.splitter):
            plan = shortened(plan, plain)
        plans.check_certifiable(objective, plan, context)
        with seeded_layers(seed):
            each: list[encoding.Encoders] = [[] for _ in plan.splits]
            if self.model is None or self._kinds:
                each = fold_encoders.fitted_encoders(given.x, kinds, plan.splits, unused)
            choice = Choice(self.model, self.from_logits, self.hidden_units, self._has_partners())
            network, trained = trained_network(each, plan, plain, recipe, choice, rng)
        calibration, blind = calibrated(plan, trained)
        self._blind, self._blind_table = blind.with_context(context), fingerprint(divided)
        done = ruled(objective, self._blind, plan.confidence, steady=self._has_partners())
        network = encoding.giving(network, list(context), None)
        self.model_ = TableModel.of((network, calibration, done.rule), column_names(X), self._kinds)
        if self._task != "multilabel":
            in_order = self.classes_[:: -1 if self._task == "binary" and not self._positive else 1]
            self.model_.class_names = json.dumps(in_order.tolist(), default=str)
        self.validation_scores_, self.report_ = trained[0].scores, done.report

    def _has_partners(self) -> bool:
        return bool(self.blend) and self.model is None

    def _recipe(self, y: np.ndarray) -> Recipe:
        loss, rate, patience = None, _RATE, _PATIENCE
        if self._has_partners():
            loss, rate, patience = training_beside_partners(self._task, y)
        rate = rate if self.learning_rate is None else self.learning_rate
        rates = self.batch_size, rate, self.weight_decay
        lengths = self.max_epochs, patience if self.patience is None else self.patience
        # On a CPU that is no XLA, which gains these networks little, and never frees its code.
        return Recipe(loss, *rates, *lengths, "auto", min(int(self.verbose), 2))

    def _validation(self, X: Any, data: Any, size: int) -> Batches:
        given = Source("X", X).beside(data)
        check_paired(X=given.x, y=given.y, sample_weight=given.weights)
        _scoring.check_labels(given.name, given.y)
        y = dense(in_column_order(given.name, given.y, self._label_names))
        table = self._later_table(given.x)
        check_consistent_length(given.x, y)
        rows = given_rows(given.name, np.arange(len(y)), self._later_labels(y), given.weights, size)
        return replace(rows, x=table)

    def _blind_rows(self) -> Blind:
        check_is_fitted(self)
        if not hasattr(self, "_blind"):
            raise ValueError(
                "An earlier release fitted this, and kept no held-out rows. Fit again."
            )
        return self._blind

    def _known_weights(self, goal: UtilityLike, known: dict[str, Any]) -> list[str]:
        if lacking := [name for name in weight_names(goal) if name not in known]:
            raise ValueError(
                f"The goal reads {lacking[0]!r}, which `fit` did not keep for the held-out rows. "
                "Call `for_new_goal(utility, X)` with the table of `fit`."
            )
        return weight_names(goal)
