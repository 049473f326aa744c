"""A model's outputs, without labels."""

from typing import Any

from keras_eum._base.assertions import require_rows
from keras_eum._base.backend import Tensor
from keras_eum._base.ops import ops
from keras_eum._rows import checks
from keras_eum._rows.arrays import as_tensor
from keras_eum._rows.tasks import Task, activate, column_count

# What an infinite logit, as of a probability of exactly 0 or 1, is read as.
LARGEST_LOGIT = 2.0**100


def saturated(logits: Tensor) -> Tensor:
    """Unlike a clip, this keeps NaN on every device."""
    return ops.where(ops.abs(logits) > LARGEST_LOGIT, ops.sign(logits) * LARGEST_LOGIT, logits)


def read_outputs(
    name: str, values: Any, columns: int | None = None, *, from_logits: bool
) -> tuple[Tensor, Tensor]:
    """Outputs without labels as float32 `(n, m)` rows, and which are valid, `(n, 1)`."""
    outputs = ops.cast(as_tensor(name, values), "float32")
    outputs = ops.reshape(outputs, (-1, column_count(name, outputs.shape)))
    if columns not in (None, outputs.shape[-1]):
        raise ValueError(
            f"`{name}` has {outputs.shape[-1]} column(s), but this layer decides for {columns}. "
            f"Pass shape (rows, {columns}), even for one row."
        )
    outputs = saturated(outputs) if from_logits else outputs
    return outputs, require_rows(*checks.outputs(name, outputs, from_logits))


def read_probabilities(
    name: str, values: Any, task: Task, columns: int | None, *, from_logits: bool
) -> tuple[Tensor, Tensor]:
    """As `read_outputs`, with logits activated."""
    outputs, valid = read_outputs(name, values, columns, from_logits=from_logits)
    return _activated(outputs, task, from_logits), valid


def as_probabilities(outputs: Tensor, task: Task, *, from_logits: bool) -> Tensor:
    """As `read_probabilities`, in their own shape, for outputs that are checked elsewhere."""
    outputs = ops.cast(outputs, "float32")
    return _activated(saturated(outputs) if from_logits else outputs, task, from_logits)


def _activated(outputs: Tensor, task: Task, from_logits: bool) -> Tensor:
    return activate(outputs, task) if from_logits else ops.clip(outputs, 0.0, 1.0)
