"""How the estimator reads `y`, and the goal in terms of its classes."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import (
    column_or_1d,
)

from keras_eum import utilities
from keras_eum._base import arguments
from keras_eum._goal.examples import objective_for
from keras_eum._goal.objective import Objective, views_of
from keras_eum._rows.tasks import Task
from keras_eum.sklearn import _scoring
from keras_eum.utilities._lookup import UtilityLike


class ReadsLabels:
    utility: UtilityLike
    pos_label: Any
    top_k: int | None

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

    def _later_labels(self, y: np.ndarray) -> np.ndarray:
        """Those of `validation_data`."""
        if self._task != "multilabel":
            if len(unknown := np.setdiff1d(y := column_or_1d(y), self.classes_)):
                raise ValueError(
                    f"`validation_data` has the class {unknown.tolist()[0]!r}, which `y` lacks. "
                    "Leave its rows out, or move some to `X`."
                )
            y = np.searchsorted(self.classes_, y)
            y = y == self._positive if self._task == "binary" else y
        return y.astype("int32")
