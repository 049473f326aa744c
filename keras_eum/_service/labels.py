"""An id's label, as JSON has it: a number, a list of tags, or an array for an image or a text."""

from typing import Any, NamedTuple

import numpy as np

from keras_eum._rows.tasks import Task
from keras_eum._service.refusal import Refusal, shown

Shape = tuple[int, ...]  # of one id's probabilities


class Labelling(NamedTuple):
    """Without a task, labels are only kept."""

    task: Task | None = None
    num_labels: int = 0
    ignore_class: int | None = None
    classes: list[Any] | None = None  # an estimator's, which labels then name

    @property
    def has_negatives(self) -> bool:
        return self.task != "multiclass" or self.num_labels == 2

    def lists_tags(self, shape: Shape) -> bool:
        return self.task == "multilabel" and len(shape) == 1

    def negative(self, shape: Shape) -> Any:
        return [] if self.lists_tags(shape) else np.zeros(self._shape(shape), int).tolist()

    def read(self, row_id: str, label: Any, shape: Shape) -> Any:
        """In one spelling, so that a repeat is equal."""
        if self.classes is not None:
            if isinstance(label, list | dict) or label not in self.classes:
                raise Refusal(
                    f"In `labels`, that of {row_id!r} must be one of the classes "
                    f"{shown(self.classes)}. Received: {shown(label)}."
                )
            return self.classes.index(label)
        classes = 2 if self.task == "binary" or self._is_marks(shape) else self.num_labels
        wanted = self._shape(shape)
        if type(label) is int and not wanted and 0 <= label < classes:
            return label
        values = np.array(label, object)
        flat = values.ravel().tolist()
        is_sound = all(type(one) in (int, bool, float) and one % 1 == 0 for one in flat)
        if self.task is None:
            rule = "a whole number, or a list of them"
        elif self.lists_tags(shape):
            rule = f"a list of distinct tags from 0 to {classes - 1}, and not a 0 or 1 for each"
            is_sound = is_sound and values.ndim == 1 and len(set(flat)) == len(flat)
            is_sound = is_sound and all(type(t) is not bool and 0 <= t < classes for t in flat)
        else:
            rule = f"an array of shape {wanted} of numbers" if wanted else "one number"
            rule += f" from 0 to {classes - 1}"
            rule += "" if self.ignore_class is None else f", or {self.ignore_class} if unknown"
            is_sound = is_sound and values.shape in (wanted, (*wanted, 1))
            is_sound = is_sound and all(0 <= k < classes or k == self.ignore_class for k in flat)
        if not is_sound:
            raise Refusal(
                f"In `labels`, that of {row_id!r} must be {rule}. Received: {shown(label)}."
            )
        if self.task is None:
            return label
        whole = values.astype(int)
        return sorted(whole.tolist()) if self.lists_tags(shape) else whole.reshape(wanted).tolist()

    def named(self, label: Any) -> Any:
        is_class = self.classes and type(label) is int and 0 <= label < len(self.classes)
        return self.classes[label] if self.classes and is_class else label

    def as_array(self, labels: list[Any], shape: Shape, *, has_candidates: bool) -> np.ndarray:
        """As `feedback` takes them."""
        if not self.lists_tags(shape):
            array = np.array(labels, "float32")
            if self.task == "binary":
                return array.reshape(-1, *shape)
            return widened(array, self.num_labels) if self._is_marks(shape) else array
        if has_candidates:  # in a few widths, since each needs a graph
            width = 2 ** max(3, max(map(len, labels)).bit_length())
            return np.array([tags + [-1] * (width - len(tags)) for tags in labels], "float32")
        marks = np.zeros((len(labels), self.num_labels), "float32")
        for row, tags in zip(marks, labels, strict=True):
            row[tags] = 1
        return marks

    def _is_marks(self, shape: Shape) -> bool:
        return self.task == "multilabel" and len(shape) > 1

    def _shape(self, shape: Shape) -> Shape:
        return shape if self.task == "multilabel" else shape[:-1]


def widened(columns: np.ndarray, width: int) -> np.ndarray:
    """With zeros for the labels that a later model added."""
    return np.pad(columns, [(0, 0)] * (columns.ndim - 1) + [(0, width - columns.shape[-1])])
