"""scikit-learn's labels as ours, and utilities as its scorers."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import metrics
from sklearn.utils.multiclass import type_of_target, unique_labels
from sklearn.utils.validation import column_or_1d

from keras_eum import utilities
from keras_eum._confusion import count
from keras_eum._gains import Objective
from keras_eum._tasks import Task, read_rows
from keras_eum.utilities._lookup import UtilityLike


def make_scorer(utility: UtilityLike, *, pos_label: Any = None, labels: Any = None) -> Any:
    """A scorer for `scoring=`, of the utility of an estimator's `predict`.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        pos_label: The positive class of a binary task. Needed unless the labels are 0 and
            1 or -1 and 1, or the utility treats both classes alike.
        labels: All classes, in the order that a cost matrix has them. Otherwise those
            that occur, sorted. Of two, the second is the positive one.
    """
    utilities.get(utility)
    if pos_label is None and labels is not None and len(labels) == 2:
        pos_label = labels[1]
    chosen = {} if pos_label is None else {"pos_label": pos_label}
    return metrics.make_scorer(utility_score, utility=utility, classes=labels, **chosen)


def utility_score(
    y_true: Any,
    y_pred: Any,
    *,
    utility: UtilityLike,
    pos_label: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> float:
    task: Task = "multilabel"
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
    rows = read_rows(y_true, y_pred, sample_weight, task=task, dtype="float64")
    objective = Objective(utilities.get(utility), task, rows.num_labels)
    counts = count(rows.labels, rows.outputs, rows.weights, full_matrix=objective.full_matrix)
    return float(objective.value(counts))


def class_flags(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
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
    resolved = utilities.get(utility)
    one_way, other_way = (
        float(resolved(utilities.Confusion(tp=[tp], fp=[fp], fn=[fn], tn=[tn], task="binary")))
        for tp, fp, fn, tn in ((0.1, 0.05, 0.25, 0.6), (0.6, 0.25, 0.05, 0.1))
    )
    if not np.isclose(one_way, other_way):
        raise ValueError(
            f"utility={resolved.name!r} depends on which class is positive. Received: "
            f"pos_label=None, with the classes {listed}. Pass one of them as `pos_label`."
        )
    return listed[-1]


def dense(table: Any) -> np.ndarray:
    return table.toarray() if sparse.issparse(table) else np.asarray(table)
