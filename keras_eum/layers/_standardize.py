"""Standardizes in float64 and with no epsilon, which Keras's own layers cannot."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._backend import Tensor


@keras.saving.register_keras_serializable(package="keras_eum")
class Standardize(keras.layers.Layer):
    def __init__(self, *, centres: list[float], factors: list[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float64"})
        self._centres, self._factors = np.array(centres, "float64"), np.array(factors, "float64")

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor(inputs.shape, "float32")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast((inputs - self._centres) * self._factors, "float32")

    def get_config(self) -> dict[str, Any]:
        columns = {"centres": self._centres.tolist(), "factors": self._factors.tolist()}
        return {**super().get_config(), **columns}
