"""Where `fit`'s batches come from: the user's arrays, read once, and any subset of their rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from keras_eum._base.backend import on_host, tf
from keras_eum._fit.predicting import for_keras
from keras_eum._rows.arrays import as_numeric_array, dense
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum._statistics.report import has_weights
from keras_eum.data import stratified_batches
from keras_eum.data._batches import counted_rows, read_head
from keras_eum.data._lookup import Lookup, lookup, uncopied

# Predicting keeps no activations, so this many batches fit where one trains.
PREDICTED_BATCHES = 4
# In an epoch, since starting one costs as much as several steps.
FEWEST_BATCHES = 30


@dataclass(frozen=True)
class Batches:
    """Some rows of a labelled table. All its subsets share one copy of the inputs."""

    x: Any  # as the user has it
    find: Lookup
    y: Any
    weights: np.ndarray
    has_weights: bool
    rows: np.ndarray
    size: int

    @classmethod
    def of(cls, name: str, x: Any, y: Any, sample_weight: Any, size: int) -> Self:
        check_paired(x=x, y=y, sample_weight=sample_weight)
        sample_weight = in_column_order("sample_weight", sample_weight, column_names(y))
        y = y.tocsr() if sparse.issparse(y) else np.atleast_1d(as_numeric_array("y", y))
        rows = np.arange(y.shape[0])
        weights = np.ones(len(rows)) if sample_weight is None else sample_weight
        weights = as_numeric_array("sample_weight", weights)
        if weights.shape[:1] != rows.shape:
            raise ValueError(
                f"`sample_weight` has shape {weights.shape}, but `{name}` has {len(rows)} labels. "
                "Pass one weight for each row, or for each label."
            )
        with on_host():
            find = lookup(name, x, len(rows))
        return cls(x, find, y, weights, has_weights(sample_weight), rows, size)

    def __iter__(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        for start in range(0, len(self.rows), self.size):
            rows = self.rows[start : start + self.size]
            with on_host():
                x = self.find(tf.constant(rows, tf.int64))
            yield for_keras(x), self.y[rows], self.weights[rows]

    def only(self, rows: np.ndarray, size: int | None = None) -> Self:
        return replace(self, rows=rows, size=size or self.size)

    def spread(self, size: int) -> tuple[Any, Any, np.ndarray]:
        """One batch from all over the rows."""
        return next(iter(self.only(self.rows[:: max(1, math.ceil(len(self.rows) / size))], size)))

    def sampled(self, task: Task, seed: int) -> Any:
        """Stratified batches without end."""
        rows = np.tile(self.rows, math.ceil(FEWEST_BATCHES * self.size / len(self.rows)))
        options = {"task": task, "sample_weight": self.weights[rows], "seed": seed}
        drawn = stratified_batches(rows, self.y[rows], batch_size=self.size, **options)
        batches = drawn.repeat().map(lambda at, y, weights: (self.find(at), y, weights))
        return uncopied(batches.prefetch(2))


def given_rows(name: str, x: Any, y: Any, sample_weight: Any, size: int) -> Batches:
    """Those that have weight."""
    if isinstance(x, tf.data.Dataset):
        raise TypeError(
            f"`{name}` is a tf.data.Dataset, which has no row numbers to make folds of. Use your "
            "own `model.fit`, with `data.stratified_stream` and `callbacks.BestRule`."
        )
    return _with_weight(Batches.of(name, x, y, sample_weight, size))


def given_validation(data: Any, x: Any, y: Any, groups: Any, size: int) -> Batches:
    """With its columns as in `x` and `y`."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        raise ValueError(
            "`validation_data` must be (x, y) or (x, y, sample_weight). Received: a "
            f"{type(data).__name__}. For a dataset, use `callbacks.BestRule`."
        )
    own_x, own_y, weights = (*data, None)[:3]
    check_paired(y=own_y, groups=groups)
    own_x = in_column_order("validation_data", own_x, column_names(x))
    own_y = in_column_order("validation_data", own_y, column_names(y))
    return given_rows("validation_data", own_x, own_y, weights, PREDICTED_BATCHES * size)


def without_class(given: Batches, ignored: int | None, task: Task | None) -> Batches:
    """A loss's `ignore_class` leaves those labels out of the tuning too."""
    if ignored is None:
        return given
    y = dense(given.y)
    if task == "multiclass" and y.ndim == 2 and y.shape[1] > 1:
        left_out = (y[:, ignored] == 1) if 0 <= ignored < y.shape[1] else (y == ignored).any(axis=1)
    else:
        left_out = y == ignored
        y = np.where(left_out, 0, y)
    weights = given.weights.reshape(len(y), -1) * ~left_out.reshape(len(y), -1)
    weights = weights[:, 0] if weights.shape[1] == 1 else weights
    return _with_weight(replace(given, y=y, weights=weights))


def _with_weight(batches: Batches) -> Batches:
    return batches.only(np.flatnonzero(counted_rows(batches.weights, read_head(batches.y).shape)))
