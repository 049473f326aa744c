"""scikit-learn's labels as ours, and utilities as its scorers."""

from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.utils.multiclass import type_of_target, unique_labels
from sklearn.utils.validation import column_or_1d

from keras_eum import utilities
from keras_eum._base import arguments
from keras_eum._goal.examples import objective_for
from keras_eum._goal.objective import needs_matrix, with_numbered_labels, without_context
from keras_eum._rows.arrays import as_array, check_no_gap
from keras_eum._rows.held_out import read_held_out
from keras_eum._rows.labelled import read_rows
from keras_eum._rows.pairing import check_paired, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum.decisions._problem import Problem
from keras_eum.utilities import Utility
from keras_eum.utilities._lookup import UtilityLike


def make_scorer(utility: UtilityLike, *, pos_label: Any = None, labels: Any = None) -> Any:
    """A scorer for `scoring=`, of the utility of an estimator's `predict`.

    >>> from sklearn.dummy import DummyClassifier
    >>> from keras_eum.sklearn import make_scorer
    >>> x, y = [[0]] * 4, [1, 1, 1, 0]
    >>> print(f"{make_scorer('f1')(DummyClassifier().fit(x, y), x, y):.3f}")
    0.857

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        pos_label: The positive class of a binary task. Needed unless the labels are 0 and
            1 or -1 and 1, or the utility treats both classes alike.
        labels: All classes, in the order that a cost matrix has them. Otherwise the
            estimator's, and any others that occur. Of two, the second is the positive one.
    """
    without_context(utilities.get(utility))
    if pos_label is None and labels is not None and len(labels) == 2:
        pos_label = labels[1]
    chosen = {} if pos_label is None else {"pos_label": pos_label}
    if labels is not None:
        return metrics.make_scorer(utility_score, utility=utility, classes=labels, **chosen)
    return _OnTheEstimatorsClasses(utility_score, 1, {"utility": utility, **chosen}, "predict")


# Threshold tuning takes a scorer apart, so it must be of scikit-learn's own, private class.
_Scorer: Any = type(metrics.make_scorer(metrics.accuracy_score))


class _OnTheEstimatorsClasses(_Scorer):
    """A fold may lack a class, which must change neither the task nor a cost matrix's order."""

    def _score(self, method_caller: Any, estimator: Any, X: Any, y_true: Any, **kwargs: Any) -> Any:
        check_labels("y", y_true)
        check_paired(X=X, y=y_true)
        y_true = in_column_order("y", y_true, _label_names(estimator))
        known = getattr(estimator, "classes_", None)
        if known is not None and type_of_target(y_true) != "multilabel-indicator":
            kwargs["classes"] = scored_classes(self._kwargs["utility"], known, y_true)
        return super()._score(method_caller, estimator, X, y_true, **kwargs)


def _label_names(estimator: Any) -> Any:
    """The tags that our estimator was fitted to, also inside a search or a pipeline."""
    if hasattr(estimator, "best_estimator_"):
        return _label_names(estimator.best_estimator_)
    if hasattr(estimator, "steps"):
        return _label_names(estimator.steps[-1][1])
    return getattr(estimator, "_label_names", None)


def check_labels(name: str, y: Any) -> None:
    """scikit-learn would stumble over pandas' `NA` without naming it."""
    if (
        y is not None
        and not hasattr(y, "toarray")
        and (values := as_array(name, y)).dtype == object
    ):
        check_no_gap(name, values)


def scored_classes(utility: UtilityLike, known: np.ndarray, y: Any) -> np.ndarray:
    """A class that training never saw counts as missed, where the utility allows it."""
    every = np.union1d(known, y)
    return known if len(known) > 2 and needs_matrix(utilities.get(utility), len(known)) else every


def numbered(utility: UtilityLike, classes: Any, positive: Any = None) -> Utility:
    """The utility with any `labels=` turned from classes into the outputs' columns."""
    listed = np.asarray(classes).tolist()
    if positive is not None:
        listed = [next((one for one in listed if one != positive), None), positive]
    return with_numbered_labels(utilities.get(utility), listed)


def utility_score(
    y_true: Any,
    y_pred: Any,
    *,
    utility: UtilityLike,
    pos_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
    context: Any = None,
) -> float:
    task: Task = "multilabel"
    check_paired(y_true=y_true, y_pred=y_pred, sample_weight=sample_weight)
    check_labels("y_true", y_true)
    if type_of_target(y_true) != "multilabel-indicator":
        y_true, y_pred = column_or_1d(y_true), column_or_1d(y_pred)
        classes = unique_labels(y_true, y_pred) if classes is None else np.asarray(classes)
        task = "binary" if len(classes) <= 2 else "multiclass"
        if task == "binary":
            if len(classes) == 2 or pos_label is None:
                pos_label = positive_class(utility, classes, pos_label)
            if len(classes) == 2:
                class_flags(y_true, classes)
            y_true, y_pred = y_true == pos_label, y_pred == pos_label
        else:
            y_true, y_pred = class_flags(y_true, classes), class_flags(y_pred, classes)
        utility = numbered(utility, classes, pos_label if task == "binary" else None)
    if context:
        given = y_true, y_pred, sample_weight, task
        problem = Problem.of(utilities.get(utility), read_held_out(*given, context=context))
        return problem.value_at(problem.rows.outputs)
    rows = read_rows(y_true, y_pred, sample_weight, task=task, on_host=True)
    objective = objective_for(utilities.get(utility), task, rows.num_labels, has_positions=False)
    return float(objective.value(objective.count(rows, rows.outputs)))


def class_flags(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    arguments.check_class_count("y", len(y), len(classes))
    flags = y[:, None] == classes
    if not (known := flags.any(axis=1)).all():
        raise ValueError(
            f"`y` has the class {y[~known].tolist()[0]!r}, which is not among "
            f"{classes.tolist()}. Fit on rows of every class, or list them all in `labels`."
        )
    return flags


def positive_class(utility: UtilityLike, classes: np.ndarray, pos_label: Any) -> Any:
    listed = classes.tolist()
    if pos_label is not None:
        if pos_label not in listed:
            raise ValueError(f"pos_label={pos_label!r} is not a class. Pass one of {listed}.")
        return pos_label
    if set(listed) <= {0, 1} or set(listed) <= {-1, 1}:
        return 1
    cells = {"tp": [0.1], "fp": [0.05], "fn": [0.25], "tn": [0.6]}
    swapped = dict(zip(cells, reversed(cells.values()), strict=True))
    one_way, other_way = (
        float(numbered(utility, classes, positive)(utilities.Confusion(**counts, task="binary")))
        for positive, counts in ((listed[-1], cells), (listed[0], swapped))
    )
    if not np.isclose(one_way, other_way):
        raise ValueError(
            f"utility={utilities.get(utility).name!r} depends on which class is positive. "
            f"Received: pos_label=None, with the classes {listed}. Pass one as `pos_label`."
        )
    return listed[-1]
