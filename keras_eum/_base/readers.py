"""Models that read their inputs before Keras does."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import keras
import numpy as np

from keras_eum._base.backend import on_tensorflow, tf, to_numpy
from keras_eum._base.keras_private import MayPreprocess
from keras_eum._base.preprocessing import with_text_tensors

_DEFAULT_BATCH_SIZE = 32  # Keras's


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method, assigned=("__name__",))
    def read_first(self: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data := kwargs.get("validation_data"), tuple):
            kwargs["validation_data"] = self.read(data[0]), *data[1:]
        return getattr(super(ReadsInputs, self), method.__name__)(self.read(x), *args, **kwargs)

    return read_first


class ReadsInputs(MayPreprocess):
    """Takes lists and arrays of texts, and whatever else a subclass's `read` does."""

    def read(self, x: Any) -> Any:
        return with_text_tensors(x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.read(inputs), *args, **kwargs)

    @wraps(keras.Model.predict, assigned=())
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_beyond_backend(x := self.read(x)):
            return super().predict(x, *args, **kwargs)
        if not isinstance(x, tf.data.Dataset):
            given = inspect.signature(keras.Model.predict).bind(self, x, *args, **kwargs).arguments
            size = given.get("batch_size") or _DEFAULT_BATCH_SIZE
            x = tf.data.Dataset.from_tensor_slices((x,)).batch(size)
        batches = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in x)
        return np.concatenate([to_numpy(self(batch, training=False)) for batch in batches])

    fit = _reading(keras.Model.fit)
    evaluate = _reading(keras.Model.evaluate)
    train_on_batch = _reading(keras.Model.train_on_batch)
    test_on_batch = _reading(keras.Model.test_on_batch)
    predict_on_batch = _reading(keras.Model.predict_on_batch)

    def is_beyond_backend(self, x: Any) -> bool:
        # Only TensorFlow has tensors of strings, so the others must be called eagerly.
        if on_tensorflow() or not getattr(self, "preprocesses", False):
            return False
        parts = tf.nest.flatten(getattr(x, "element_spec", x))
        return any(getattr(part, "dtype", None) is tf.string for part in parts)
