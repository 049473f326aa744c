"""A second loss beside the utility's, on the same checked and weighted rows."""

from __future__ import annotations

import inspect
from typing import Any

import keras
from keras import ops

from keras_eum._backend import Tensor, dtype_of
from keras_eum._tasks import Rows


def read(given: Any, from_logits: bool) -> Any:
    if given is None:
        return None
    is_config = isinstance(given, dict)
    loss = keras.saving.deserialize_keras_object(given) if is_config else keras.losses.get(given)
    if isinstance(loss, keras.losses.Loss):
        own = vars(loss).get("from_logits")
    else:
        own = getattr(inspect.signature(loss).parameters.get("from_logits"), "default", None)
    if own not in (None, from_logits):
        raise ValueError(
            f"`extra_loss` has from_logits={own}, but this loss has from_logits={from_logits}. "
            f"Pass one such as keras.losses.BinaryCrossentropy(from_logits={from_logits})."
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
    labels, outputs, weights = rows.labels, rows.outputs, rows.weights
    if weights.shape[-1] > 1:  # each label has its own weight, so each is a row
        weights = weights / weights.shape[-1]
        labels, outputs, weights = (ops.reshape(one, (-1, 1)) for one in (labels, outputs, weights))
    # Rows without weight hold zeros, on which a loss may divide by zero.
    outputs = ops.where(weights > 0, outputs, 0.5)
    if "sparse" in getattr(loss, "__name__", type(loss).__name__).lower():
        labels = ops.argmax(labels, axis=-1)
    values = getattr(loss, "call", loss)(labels, outputs)
    if len(values.shape) == 0:
        raise ValueError(
            f"`extra_loss` must give a value for each row, so that rows can be weighted. Received: "
            f"one number from {loss!r}. For Dice or Jaccard, add a UtilityLoss('f1') or 'jaccard'."
        )
    values = ops.mean(values, axis=-1) if len(values.shape) == 2 else values
    return ops.sum(weights[:, 0] * ops.cast(values, dtype_of(weights)))
