"""The estimator's own network, which follows the kind and the size of the table."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_eum._fit.batches import Batches
from keras_eum._rows.arrays import dense
from keras_eum._tables.encoding import Encoders, encoded, rows_of
from keras_eum._tables.layers.bins import Bins, fitted_bins
from keras_eum._tables.layers.standardize import Standardize

_SAMPLED_ROWS = 50_000
_FEWEST_BINS, _MOST_BINS, _MOST_BINS_IN_ALL = 8, 128, 768
# Bins overfit unless there are this many rows outside the commonest class, and rows for each bin.
_FEWEST_POSITIVES_FOR_BINS, _ROWS_FOR_EACH_BIN = 3000, 32
_FEWEST_WIDE_COLUMNS, _MOST_WIDE_ROWS_FOR_A_COLUMN = 30, 25


def builder(
    table: Any, each: list[Encoders], trains: list[Batches], outputs: int, units: int
) -> Callable[[], keras.Model]:
    """Each call builds the network for the next of these encoders, and of their training rows."""
    scaling, y = each[0][-1], trains[0].y
    is_bag, columns = isinstance(scaling, Standardize) and scaling.has_bag, scaling.width
    is_wide = columns >= max(_FEWEST_WIDE_COLUMNS, len(y) / _MOST_WIDE_ROWS_FOR_A_COLUMN)
    dropout = float(np.clip(20 / np.sqrt(len(y)), 0.1, 0.5))
    every_bins = iter([] if is_bag else _bins_of_one_size(table, each, trains))

    def build() -> keras.Model:
        layers = [keras.Input((columns,), name="features")]
        if bins := next(every_bins, None):
            layers.append(Bins(count=len(bins[0])))
            layers[-1].set_weights(bins)
        if is_bag or is_wide:
            layers.append(keras.layers.Dropout(0.2))
        if is_bag:
            layers += [keras.layers.Dense(2 * units, "relu"), keras.layers.Dropout(0.5)]
        for width in () if is_bag else (2 * units, units):
            layers += [
                keras.layers.Dense(width),
                keras.layers.BatchNormalization(momentum=0.9),
                keras.layers.ReLU(),
                keras.layers.Dropout(dropout),
            ]
        return keras.Sequential([*layers, keras.layers.Dense(outputs, dtype="float32")])

    return build


def _bins_of_one_size(table: Any, each: list[Encoders], trains: list[Batches]) -> list[Any]:
    y, found = trains[0].y, []
    counts = np.sort(np.bincount(y))[:-1] if y.ndim == 1 else y.sum(axis=0)
    if np.median(counts) < _FEWEST_POSITIVES_FOR_BINS:
        return []
    for encoders, train in zip(each, trains, strict=True):
        rows = np.random.default_rng(0).permutation(train.rows)[:_SAMPLED_ROWS]
        if (bins := _earned_bins(encoded(encoders, rows_of(table, rows)), len(y))) is None:
            return []
        found.append(bins)
    # A bin without a slope gives zero.
    size = max(len(bins[0]) for bins in found)
    return [[np.pad(part, (0, size - len(part))) for part in bins] for bins in found]


def _earned_bins(sample: Any, rows: int) -> list[np.ndarray] | None:
    sample = sample.tocsc() if hasattr(sample, "tocsc") else sample
    room, columns = min(_MOST_BINS_IN_ALL, rows // _ROWS_FOR_EACH_BIN), {}
    for j in range(sample.shape[1]):
        if len(np.unique(values := dense(sample[:, [j]]).ravel())) > 2:
            columns[j] = values
        if len(columns) * _FEWEST_BINS > room:
            return None
    return fitted_bins(columns, min(_MOST_BINS, room // len(columns))) if columns else None
