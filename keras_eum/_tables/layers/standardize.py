"""Brings numeric columns of any unit and origin to the scale that a network trains on."""

import json
from collections import Counter
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_eum._base.backend import Tensor, after, in_graph, on_tensorflow, tf
from keras_eum._tables.layers.columns import EMPTY, FEWEST_EMPTY_ROWS
from keras_eum._tables.layers.dates import refuse

# Values are linear up to about this many spreads, and logarithmic beyond.
_KNEE = 3.0
_BAG_LENGTH = 3.0


@keras.saving.register_keras_serializable(package="keras_eum")
class Standardize(keras.layers.Layer):
    """Keras's `Normalization` has an epsilon, is float32, and lets outliers and gaps through.

    Args:
        centres: Subtracted from each column.
        factors: What it is then multiplied by.
        bag: Columns of counts, which are scaled together so that all rows have one length.
        levels: `(column, value)` pairs. Each adds a 0/1 column.
        gaps: Columns that each add a 0/1 column for NaN. Unless this is None, NaN in any
            column becomes its centre.
        markers: `(column, value)` pairs among the levels. Such a value becomes its centre.
        complete: Columns that had no gap. A graph refuses one that comes empty.
        padding: Columns of zeros to end with.
    """

    def __init__(
        self,
        *,
        centres: list[float],
        factors: list[float],
        bag: list[int],
        levels: list[tuple[int, float]],
        gaps: list[int] | None,
        markers: list[tuple[int, float]] | None = None,
        complete: list[int] | None = None,
        padding: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        settings = {"centres": centres, "factors": factors, "bag": bag, "levels": levels}
        later = {"gaps": gaps, "markers": markers, "complete": complete}
        self._settings, self.complete = json.dumps(settings | later), complete or []
        self._markers = _by_column(markers or [], len(centres), self.dtype)
        self._centres, self._factors = (np.array(one, self.dtype) for one in (centres, factors))
        self._in_bag = np.isin(np.arange(len(centres)), bag).astype("float32")
        self._coded = np.array([column for column, _ in levels], "int32")
        self._codes = np.array([value for _, value in levels], self.dtype)
        self._gaps = np.array(gaps or [], "int32")
        self.fills_gaps, self.has_bag = gaps is not None, bool(bag)
        self._padding, self.width = padding, len(centres) + len(levels) + len(self._gaps) + padding

    def padded_to(self, width: int) -> Self:
        padding = self._padding + width - self.width
        return Standardize(**json.loads(self._settings), padding=padding, dtype=self.dtype)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((inputs.shape[0], self.width), "float32")

    def call(self, inputs: Tensor) -> Tensor:
        if self.complete and on_tensorflow() and in_graph():  # the estimator checks whole tables
            gaps = tf.math.is_nan(tf.gather(inputs, self.complete, axis=1))
            is_empty = tf.reduce_all(gaps, axis=0) & (tf.shape(gaps)[0] >= FEWEST_EMPTY_ROWS)
            words = f"A column of `features` {EMPTY}"
            inputs = after([refuse(is_empty, tf.constant(self.complete), words)], inputs)
        return self._scaled(ops, lambda values: ops.cast(values, "float32"), inputs)

    def on_host(self, rows: np.ndarray) -> np.ndarray:
        """The same in NumPy, which has float64 on any backend."""
        return self._scaled(np, np.float32, rows.astype(self.dtype, copy=False))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **json.loads(self._settings), "padding": self._padding}

    def _scaled(self, xp: Any, narrow: Any, x: Tensor) -> Tensor:
        filled = xp.where(xp.isnan(x), self._centres, x) if self.fills_gaps else x
        measured = filled
        for values in self._markers:
            measured = xp.where(xp.equal(filled, values), self._centres, measured)
        z = narrow(_KNEE * _arcsinh(xp, (measured - self._centres) * (self._factors / _KNEE)))
        if self.has_bag:
            length = xp.sqrt(xp.sum(xp.square(z * self._in_bag), axis=1, keepdims=True))
            z = z * (1 - self._in_bag + self._in_bag * _BAG_LENGTH / xp.maximum(length, 1e-6))
        parts = [z]
        if self._coded.size:
            parts.append(narrow(xp.equal(xp.take(filled, self._coded, axis=1), self._codes)))
        if self._gaps.size:
            parts.append(narrow(xp.isnan(xp.take(x, self._gaps, axis=1))))
        z = xp.concatenate(parts, axis=1)
        return xp.pad(z, [(0, 0), (0, self._padding)]) if self._padding else z


def _by_column(pairs: list[tuple[int, float]], width: int, dtype: str) -> np.ndarray:
    """Rows with at most one value for each column, and NaN for none."""
    places = Counter(column for column, _ in pairs)
    rows = np.full((max(places.values(), default=0), width), np.nan, dtype)
    for column, value in pairs:
        places[column] -= 1
        rows[places[column], column] = value
    return rows


def _arcsinh(xp: Any, x: Tensor) -> Tensor:
    """TensorFlow's own is not vectorized, and would take as long as the network."""
    size, squarable = xp.abs(x), xp.minimum(xp.abs(x), 1e9)
    return xp.sign(x) * xp.log(size + (size - squarable) + xp.sqrt(squarable * squarable + 1))
