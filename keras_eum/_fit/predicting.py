"""Rows a batch at a time, and a model's outputs for them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._base import keras_private
from keras_eum._base.backend import Tensor, on_host, on_tensorflow, tf
from keras_eum._rows.arrays import as_numeric_array
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum.data import stratified_batches
from keras_eum.data._lookup import Lookup, lookup, uncopied

_FEWEST_BATCHES = 30


class Predictor:
    """Unlike Keras's `predict`, it keeps the mask, and under a strategy runs each row once."""

    def __init__(self, model: keras.layers.Layer) -> None:
        def forward(x: Any) -> tuple[Any, Any]:
            outputs = model(x, training=False)
            if keras.tree.is_nested(outputs):
                raise ValueError(
                    f"A rule is tuned for one output, but model {model.name!r} has several. "
                    "Pass a model of that output alone."
                )
            return outputs, keras_private.mask_of(outputs)

        compiles = on_tensorflow() and not getattr(model, "run_eagerly", False)
        self._forward = tf.function(forward, reduce_retracing=True) if compiles else forward

    def __call__(self, x: Any) -> Tensor:
        outputs, mask = self._forward(for_keras(x))
        keras_private.set_mask(outputs, mask)
        return outputs


@dataclass(frozen=True)
class Batches:
    """Some rows of a labelled table. All its subsets share one copy of the inputs."""

    find: Lookup
    y: Any
    weights: np.ndarray
    rows: np.ndarray
    size: int

    @classmethod
    def of(cls, name: str, x: Any, y: Any, sample_weight: Any, size: int) -> Batches:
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
            return cls(lookup(name, x, len(rows)), y, weights, rows, size)

    def __iter__(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        for start in range(0, len(self.rows), self.size):
            rows = self.rows[start : start + self.size]
            with on_host():
                x = self.find(tf.constant(rows, tf.int64))
            yield for_keras(x), self.y[rows], self.weights[rows]

    def only(self, rows: np.ndarray, size: int | None = None) -> Batches:
        return replace(self, rows=rows, size=size or self.size)

    def sampled(self, task: Task, seed: int) -> Any:
        """Stratified batches without end."""
        # Starting an epoch costs as much as several steps.
        rows = np.tile(self.rows, math.ceil(_FEWEST_BATCHES * self.size / len(self.rows)))
        options = {"task": task, "sample_weight": self.weights[rows], "seed": seed}
        drawn = stratified_batches(rows, self.y[rows], batch_size=self.size, **options)
        batches = drawn.repeat().map(lambda at, y, weights: (self.find(at), y, weights))
        return uncopied(batches.prefetch(2))


def for_keras(batch: Any) -> Any:
    """Other backends take TensorFlow's tensors as arrays."""
    if on_tensorflow():
        return batch
    return keras.tree.map_structure(
        lambda part: part.numpy() if isinstance(part, tf.Tensor) else part, batch
    )
