"""A built-in average over some of the classes or labels."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_eum._base.backend import Tensor
from keras_eum._base.ops import ops
from keras_eum._rows.confusion import Confusion, Counts
from keras_eum._rows.tasks import Task
from keras_eum.utilities import _formulas
from keras_eum.utilities._base import Utility
from keras_eum.utilities._rates import RateKind

# Without any price, a label that is left out would be predicted for every row.
_LEFT_OUT_WEIGHT = 1e-6


@keras.saving.register_keras_serializable(package="keras_eum")
class Subset(Utility):
    """As scikit-learn's `labels=`: errors on the other classes still count against these."""

    _built_in = True
    _lowest = 0.0

    def __init__(self, utility: Utility, labels: Any) -> None:
        if not utility._averages_classes():
            raise ValueError(
                f"`labels` needs a built-in average over classes. Received: utility="
                f"{utility.name!r}. Use one such as 'f1_macro', or pick columns in your function."
            )
        listed = np.asarray(list(labels) if isinstance(labels, set) else labels)
        if listed.ndim != 1 or not 0 < len(listed) == len(set(listed.tolist())):
            raise ValueError(
                f"`labels` must list one or more classes, each once. Received: labels={labels!r}."
            )
        self._utility, self._labels = utility, listed.tolist()
        self.name, self._maximize = utility.name, utility._maximize

    def compute(self, confusion: Confusion) -> Tensor:
        return self._utility.compute(self._selected(confusion))

    def _smooth(self, confusion: Confusion) -> Tensor:
        value = self._utility._smooth(self._selected(confusion))
        others = sorted(set(range(confusion.tp.shape[-1])) - set(self._labels))
        if confusion.task != "multilabel" or not others:
            return value
        accuracies = ops.take(_formulas.label_accuracy(confusion), others, axis=-1)
        return value + _LEFT_OUT_WEIGHT * ops.mean(accuracies, axis=-1)

    def _selected(self, confusion: Confusion) -> Confusion:
        c = _formulas.each_class(confusion)
        cells = Counts(ops.take(part, self._labels, axis=-1) for part in (c.tp, c.fp, c.fn, c.tn))
        # As labels, the listed classes count even where they do not occur.
        return cells.confusion("multilabel" if hasattr(self._utility, "average") else c.task)

    def _check(self, task: Task, num_labels: int, top_k: int | None) -> None:
        self._utility._check(task, num_labels, top_k)
        classes = 2 if task == "binary" else num_labels
        if not all(_is_whole(label) and 0 <= label < classes for label in self._labels):
            raise ValueError(
                f"`labels` must be class numbers from 0 to {classes - 1}. Received: labels="
                f"{self._labels}. Number them as the outputs' columns are."
            )

    def _rate(self) -> RateKind | None:
        return self._utility._rate()

    def _numbered(self, classes: Sequence[Any]) -> Utility:
        if unknown := [label for label in self._labels if label not in classes]:
            raise ValueError(f"`labels` has {unknown}, but the classes are {list(classes)}.")
        return Subset(self._utility, [classes.index(label) for label in self._labels])

    def _identity(self) -> str:
        return f"{self.name}{sorted(self._labels)}"

    def get_config(self) -> dict[str, Any]:
        return {"utility": self._utility._serialize(), "labels": self._labels}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Utility:
        from keras_eum.utilities._lookup import get  # which imports this module

        return cls(get(config["utility"]), config["labels"])


def _is_whole(label: Any) -> bool:
    return isinstance(label, numbers.Integral) and not isinstance(label, bool)
