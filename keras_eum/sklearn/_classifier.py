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
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from keras_eum import _stored, utilities
from keras_eum._base import arguments
from keras_eum._base.backend import to_numpy
from keras_eum._base.frames import is_frame
from keras_eum._base.keras_private import seeded_layers
from keras_eum._base.warn import warn
from keras_eum._fit import networks, plans
from keras_eum._fit.batches import Batches, given_rows
from keras_eum._fit.finishing import Blind, calibrated, ruled
from keras_eum._fit.fitted import warm_omma
from keras_eum._fit.recipe import Recipe
from keras_eum._fit.sources import Source
from keras_eum._goal.examples import objective_for
from keras_eum._goal.objective import Objective, views_of
from keras_eum._rows.arrays import dense
from keras_eum._rows.context import names_in
from keras_eum._rows.fingerprints import fingerprint
from keras_eum._rows.held_out import read_context
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum._tables import encoding, fold_encoders, frames, unusable
from keras_eum._tables.ensemble import Choice, trained_network
from keras_eum._tables.model import TableModel, check_complete
from keras_eum.data._batches import counted_rows
from keras_eum.layers._rule import margins
from keras_eum.sklearn import _scoring
from keras_eum.utilities._lookup import UtilityLike

_FLOATS = [np.float64, np.float32]


class EUMClassifier(ClassifierMixin, BaseEstimator):
    """Cross-fitted networks for a utility, averaged, calibrated, and with a rule tuned for it.

    It is `keras_eum.fit` with a network that suits the table. `X` may be a raw DataFrame, with
    text, categories, booleans, dates and gaps. `predict` decides for the utility, so it need
    not be the argmax of `predict_proba`.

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
        weight_decay: AdamW's weight decay, of kernels alone.
        max_epochs: The most epochs. An epoch is one pass, but 30 to 1,000 steps.
        patience: Stop after this many epochs without a better validation score.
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
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        max_epochs: int = 60,
        patience: int = 10,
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
        if names := _weight_names(self.utility):
            options["context"] = encoding.context_in(self._read(X), names, self.model_.columns)
        return _scoring.utility_score(y, predicted, utility=self.utility, **options)

    def online(self, **options: Any) -> keras.Sequential:
        """`model_` with an `OMMA` in the rule's place, warm from the held-out rows.

        Its bounds and its report count from the next row on. The options are OMMA's.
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
        done, new = ruled(self._objective(goal), blind, level), copy.copy(self)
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

    def _read(self, X: Any) -> Any:
        check_is_fitted(self)
        if self._kinds is not None:
            return self.model_.table_of(X, self._kinds)
        X = in_column_order("X", X, self.model_.columns, trusts_numbers=True)
        table = self._numbers(X, self.model_.inputs[0].dtype, reset=False)
        self.model_.check_gaps(table, X)
        return table

    def _numbers(self, X: Any, dtype: Any, *, reset: bool) -> Any:
        options = {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": "allow-nan"}
        if not is_frame(X):
            return validate_data(self, X, reset=reset, **options)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return check_array(frames.as_numeric(X), **options)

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
        counted = counted_rows(weights, y.shape[:1])
        # A row without weight makes no class.
        known, objective = self._encode(y[counted])
        y = np.zeros((len(y), *known.shape[1:]), known.dtype)
        y[counted], recipe = known, self._recipe()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        rng = np.random.default_rng(seed)
        # Until there are encoders, a batch holds its rows' numbers.
        given = given_rows("X", np.arange(len(y)), y, sample_weight, recipe.rows_in_batch)
        validation = None if later is None else self._validation(X, later, recipe.rows_in_batch)
        given, times = replace(given, x=table), frames.times_in_order(table, kinds)
        divided = (validation or given).x
        context = self._context(divided, self.utility, column_names(X))
        # Networks only have to give probabilities, which the rule then weighs.
        plain = self._objective("f1") if context else objective
        plan = plans.make_plan(given, validation, groups, plain, holding, rng, times=times, x=X)
        plans.check_certifiable(plain, plan)
        unused = self._unused(table, y, column_names(X))
        with seeded_layers(seed):
            each: list[encoding.Encoders] = [[] for _ in plan.splits]
            if self.model is None or self._kinds:
                each = fold_encoders.fitted_encoders(table, kinds, plan.splits, unused)
            has_partners = bool(self.blend) and self.model is None
            choice = Choice(self.model, self.from_logits, self.hidden_units, has_partners)
            network, trained = trained_network(each, plan, plain, recipe, choice, rng)
        calibration, blind = calibrated(plan, trained)
        self._blind, self._blind_table = blind.with_context(context), fingerprint(divided)
        done = ruled(objective, self._blind, plan.confidence)
        network = encoding.giving(network, list(context), None)
        self.model_ = TableModel.of((network, calibration, done.rule), column_names(X), self._kinds)
        if self._task != "multilabel":
            in_order = self.classes_[:: -1 if self._task == "binary" and not self._positive else 1]
            self.model_.class_names = json.dumps(in_order.tolist(), default=str)
        self.validation_scores_, self.report_ = trained[0].scores, done.report

    def _recipe(self) -> Recipe:
        rates = self.batch_size, self.learning_rate, self.weight_decay
        lengths = self.max_epochs, self.patience
        # On a CPU that is no XLA, which gains these networks little, and never frees its code.
        return Recipe(None, *rates, *lengths, "auto", min(int(self.verbose), 2))

    def _table(self, X: Any) -> tuple[Any, frames.Kinds]:
        """The rows as `model_` takes them, and what their columns are."""
        kinds = frames.kinds_of(X) if is_frame(X) else {}
        is_named = frames.needs_names(kinds) or _weight_names(self.utility)
        self._kinds = kinds if kinds and is_named else None
        if self._kinds:
            validate_data(self, X, skip_check_array=True)
            return frames.read(X, kinds), kinds
        table = self._numbers(X, _FLOATS, reset=True)
        if self.model is not None:
            check_complete(table, X, "`model` gets numbers as they are")
        return table, kinds

    def _validation(self, X: Any, data: Any, size: int) -> Batches:
        given = Source("X", X).beside(data)
        check_paired(X=given.x, y=given.y, sample_weight=given.weights)
        _scoring.check_labels(given.name, given.y)
        y = dense(in_column_order(given.name, given.y, self._label_names))
        if self._kinds:
            table = frames.read(given.x, self._kinds)
        else:
            table = self._numbers(given.x, _FLOATS, reset=False)
        if self.model is not None and not self._kinds:
            check_complete(table, given.x, "`model` gets numbers as they are")
        check_consistent_length(given.x, y)
        if self._task != "multilabel":
            if len(unknown := np.setdiff1d(y := column_or_1d(y), self.classes_)):
                raise ValueError(
                    f"`validation_data` has the class {unknown.tolist()[0]!r}, which `y` lacks. "
                    "Leave its rows out, or move some to `X`."
                )
            y = np.searchsorted(self.classes_, y)
            y = y == self._positive if self._task == "binary" else y
        rows = given_rows(given.name, np.arange(len(y)), y.astype("int32"), given.weights, size)
        return replace(rows, x=table)

    def _unused(self, table: Any, y: np.ndarray, names: list[str] | None) -> list[Any]:
        found = unusable.row_numbers(unusable.columns_in(table), y)
        for key in found:
            name = names[key] if names and not self._kinds else key
            problem = f"Column {name!r} of `X` numbers the rows, which tells nothing about new ones"
            if self.model is not None and not self._kinds:
                raise ValueError(f"{problem}, and `model` gets numbers as they are. Drop it.")
            warn(f"{problem}. It is not used; drop it.")
        return found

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
            arguments.check_class_count("y", len(y), len(self.classes_))
        if task == "binary":
            positive = _scoring.positive_class(self.utility, self.classes_, self.pos_label)
            self._positive = self.classes_.tolist().index(positive)
            y = y == self._positive
        elif self.pos_label is not None:
            raise ValueError(
                f"pos_label={self.pos_label!r} needs two classes, but `y` is {task}. Drop it."
            )
        top_k = arguments.optional_integer("top_k", self.top_k, least=1)
        if top_k and task != "multilabel":
            raise ValueError(
                f"top_k={top_k} needs multi-label targets, but `y` is {task}. Drop it."
            )
        self._task = task
        return y.astype("int32"), self._objective(self._goal(self.utility))

    def _goal(self, utility: UtilityLike) -> UtilityLike:
        positive = self.classes_[self._positive] if self._task == "binary" else None
        return _scoring.numbered(utility, self.classes_, positive)

    def _objective(self, goal: UtilityLike) -> Objective:
        goal, columns = utilities.get(goal), 1 if self._task == "binary" else len(self.classes_)
        options = self._task, columns, self.top_k and int(self.top_k), views_of(goal)
        return objective_for(goal, *options, has_positions=False)

    def _blind_rows(self) -> Blind:
        check_is_fitted(self)
        if not hasattr(self, "_blind"):
            raise ValueError(
                "An earlier release fitted this, and kept no held-out rows. Fit again."
            )
        return self._blind

    def _context(self, table: Any, goal: UtilityLike, columns: Any) -> dict[str, np.ndarray]:
        names, numeric = _weight_names(goal), columns or []
        if self._kinds:
            numeric = [name for name, one in table.items() if one.dtype != object]
        if lacking := [name for name in names if name not in numeric]:
            raise ValueError(
                f"`Weighted` reads {lacking[0]!r}, so `X` must be a DataFrame with such a column, "
                f"of numbers or booleans. Received: the numeric columns {numeric!r:.200}."
            )
        context = encoding.context_in(table, names, columns)
        rows = len(context[names[0]]) if names else 0
        return read_context(context, "X", np.zeros((rows, 1)), rows)

    def _known_weights(self, goal: UtilityLike, known: dict[str, Any]) -> list[str]:
        if lacking := [name for name in _weight_names(goal) if name not in known]:
            raise ValueError(
                f"The goal reads {lacking[0]!r}, which `fit` did not keep for the held-out rows. "
                "Call `for_new_goal(utility, X)` with the table of `fit`."
            )
        return _weight_names(goal)


def _weight_names(utility: UtilityLike) -> list[str]:
    return names_in(views_of(utilities.get(utility)))
