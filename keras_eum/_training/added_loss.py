"""A second loss beside the utility's, on the same checked and weighted rows."""

import inspect
from typing import Any

import keras
from keras import ops

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, dtype_of
from keras_eum._base.keras_private import settings_of
from keras_eum._rows.rows import Rows

# Means over the columns, so that each entry can stand as a row with a weight of its own.
_ENTRYWISE = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.huber,
    keras.losses.log_cosh,
    keras.losses.mean_absolute_error,
    keras.losses.mean_squared_error,
    keras.losses.poisson,
)


def read(given: Any, **shared: Any) -> Any:
    """The loss, if it agrees with the options by which its rows are read."""
    if given is None:
        return None
    is_config = isinstance(given, dict)
    loss = keras.saving.deserialize_keras_object(given) if is_config else keras.losses.get(given)
    own = settings_of(loss)
    for name, value in shared.items():
        if own.get(name) not in (None, value):
            raise ValueError(
                f"`extra_loss` has {name}={own[name]!r}, but this loss has {name}={value!r}. Give "
                "both the same, with a loss object such as keras.losses.BinaryCrossentropy(...)."
            )
    if own.get("axis") not in (None, -1):
        raise ValueError(
            f"`extra_loss` sees each pixel or step as a row. Received: axis={own['axis']}. Leave "
            "`axis` out. For Dice or Jaccard, add a UtilityLoss('f1') or 'jaccard'."
        )
    return loss


def serialize(loss: Any) -> Any:
    if inspect.isfunction(loss) and (loss.__name__ == "<lambda>" or loss.__closure__):
        raise ValueError(
            f"`extra_loss` cannot be saved: {loss!r} is a lambda or a closure. Use a Keras loss, "
            "or a top-level function under `@keras.saving.register_keras_serializable()`."
        )
    return keras.saving.serialize_keras_object(loss)


def weighted_sum(loss: Any, rows: Rows) -> Tensor:
    """Like the counts, a plain sum over rows, so that replicas add up to one device."""
    labels, outputs, weights = rows.labels, rows.outputs, rows.weights / rows.weights.shape[-1]
    function = getattr(loss, "fn", loss)
    if weights.shape[-1] > 1 and function in _ENTRYWISE:
        labels, outputs, weights = (ops.reshape(one, (-1, 1)) for one in (labels, outputs, weights))
    # Rows without weight hold zeros, on which a loss may divide by zero.
    outputs = ops.where(weights > 0, outputs, 0.5)
    # A user's own loss gets the labels as the user has them.
    as_given = rows.by_index and not _is_stock(function)
    if function is keras.losses.sparse_categorical_crossentropy or as_given:
        labels = ops.argmax(labels, axis=-1)
    values = ops.cast(getattr(loss, "call", loss)(labels, outputs), dtype_of(weights))
    if len(values.shape) == 0:
        raise ValueError(
            f"`extra_loss` must give a value for each row, so that rows can be weighted. Received: "
            f"one number from {loss!r}. For Dice or Jaccard, add a UtilityLoss('f1') or 'jaccard'."
        )
    values = values if len(values.shape) == 2 else values[:, None]
    if weights.shape[-1] == 1:
        return ops.sum(weights * ops.mean(values, axis=-1, keepdims=True))
    problem = "`extra_loss` gives one value a row, so a row's labels must have one weight"
    remedy = "Make it return a value for each label, without a mean over the last axis."
    alike = values.shape[1] > 1 or require(weights == weights[:, :1], rows.weights, problem, remedy)
    return ops.where(alike, ops.sum(weights * values), float("nan"))


def _is_stock(loss: Any) -> bool:
    return loss.__module__.startswith("keras.")
