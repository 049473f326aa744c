"""A KerasHub task preprocesses in its `fit` and `predict`, but not when it is called."""

import inspect
import operator
from typing import Any

import keras
import numpy as np

from keras_eum._base.backend import dtype_of, tf
from keras_eum._base.frames import columns_of, is_frame, unwrapped

_GLANCE = 32


def preprocessor_of(model: Any) -> Any:
    """None for any other model."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def takes_raw_inputs(model: Any) -> bool:
    """Whether it is such a task, or a model of ours that preprocesses when it is called."""
    return preprocessor_of(model) is not None or getattr(model, "preprocesses", False) is True


def preprocessed(preprocessor: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    """It may change labels too, as it resizes masks with their images."""
    if preprocessor is None:
        return x, y
    if tf.executing_eagerly() and len(getattr(x, "shape", ())) == 4 and "int" in dtype_of(x):
        # Outside a graph, resized pixels would be rounded, which in `predict` they are not.
        x = keras.ops.cast(x, "float32")
    if "y" not in inspect.signature(getattr(preprocessor, "call", preprocessor)).parameters:
        return preprocessor(x), y
    # Without the keyword, a pair of texts would be taken for a text and its label.
    return keras.utils.unpack_x_y_sample_weight(preprocessor(x, y=y))[:2]


def raw_inputs(task: Any) -> Any:
    """One text, or one image, for each row. None if the preprocessor does not tell."""
    texts, images = (
        getattr(task.preprocessor, part, None) is not None
        for part in ("tokenizer", "image_converter")
    )
    if texts and not images:
        return tf.TensorSpec([None], tf.string)
    shape: Any = getattr(getattr(task, "input", None), "shape", ())
    return tf.TensorSpec([None, None, None, shape[-1]]) if len(shape) == 4 else None


def is_texts(values: Any) -> bool:
    """By the first few, since some may be missing."""
    if isinstance(values, list):
        return any(isinstance(one, str | bytes) for one in values[:_GLANCE])
    if hasattr(values, "iloc") and values.ndim == 1:
        return is_texts(values.iloc[:_GLANCE].tolist())
    return isinstance(values, np.ndarray) and is_texts(values.flat[:_GLANCE].tolist())


def lone_texts(x: Any) -> Any:
    """The column of a DataFrame that has only texts, and anything else as it is."""
    if not (is_frame(x) and x.shape[1] == 1):
        return x
    column = unwrapped(next(iter(columns_of(x).values())).to_native())
    return column if is_texts(column) else x


def with_text_tensors(x: Any) -> Any:
    """Keras takes no lists or arrays of strings."""
    if isinstance(x, dict | tuple) or (
        isinstance(x, list) and x and hasattr(x[0], "shape") and not is_texts(x)
    ):
        parts = list(x.values() if isinstance(x, dict) else x)
        found = [with_text_tensors(part) for part in parts]
        if all(map(operator.is_, found, parts)):
            return x
        if isinstance(x, dict):
            return dict(zip(x, found, strict=True))
        return getattr(x, "_make", type(x))(found)
    if not is_texts(x):
        return x
    texts = np.asarray(x, object)
    for row, text in enumerate(texts.flat):
        if not isinstance(text, str | bytes):
            raise ValueError(
                f"`x` must hold a text in each row. Received: {text!r} in row {row}. Fill in "
                "missing values, as with `fillna('')`."
            )
    return tf.constant(texts)
