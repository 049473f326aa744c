"""Dropout from a few random numbers: under XLA on a CPU, one for each entry triples a step."""

from __future__ import annotations

import keras
from keras import ops

from keras_eum._base.backend import Tensor

_TURNS = 64.0


@keras.saving.register_keras_serializable(package="keras_eum")
class QuickDropout(keras.layers.Dropout):
    """For `(rows, units)`. A row turns a wheel by each unit's number, at its own speed."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        rows, units = ops.shape(inputs)[0], inputs.shape[1]
        drawn = keras.random.uniform((2 * rows + units,), dtype="float32", seed=self.seed_generator)
        starts, speeds, numbers = drawn[:rows], drawn[rows : 2 * rows], drawn[2 * rows :]
        turns = starts[:, None] + _TURNS * (1 + speeds[:, None]) * numbers
        return ops.where(turns - ops.floor(turns) < self.rate, 0.0, inputs / (1 - self.rate))
