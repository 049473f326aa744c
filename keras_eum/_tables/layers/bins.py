"""A piecewise-linear encoding, with which a network can tell close values apart."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._base.backend import Tensor


@keras.saving.register_keras_serializable(package="keras_eum")
class Bins(keras.layers.Layer):
    """Adds, for each bin, how far through it the column's value is, less the usual share."""

    def __init__(self, *, count: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._count = count
        self._columns, self._lows, self._slopes, self._means = (
            self.add_weight(shape=(count,), initializer="zeros", trainable=False, name=name)
            for name in ("columns", "lows", "slopes", "means")
        )
        self.built = True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], input_shape[1] + self._count

    def call(self, inputs: Tensor) -> Tensor:
        values = ops.take(inputs, ops.cast(self._columns, "int32"), axis=1)
        shares = ops.clip((values - self._lows) * self._slopes, 0, 1)
        return ops.concatenate([inputs, shares - self._means], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self._count}


def fitted_bins(columns: dict[int, np.ndarray], most: int) -> list[np.ndarray]:
    """The weights for up to `most` bins of each column."""
    found = []
    for number, values in columns.items():
        edges = np.unique(values)
        if len(edges) > most + 1:
            # Quantiles of the rows alone would spend all bins on a column's commonest values.
            marks = np.linspace(0, 1, most // 2 + 1)
            edges = np.unique(
                [np.quantile(one, marks, method="nearest") for one in (values, edges)]
            )
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-6]
        lows, slopes = edges[:-1], 1 / np.diff(edges)
        means = np.clip((values[:, None] - lows) * slopes, 0, 1).mean(axis=0)
        found.append([np.full(len(lows), number), lows, slopes, means])
    return [np.concatenate(part).astype("float32") for part in zip(*found, strict=True)]
