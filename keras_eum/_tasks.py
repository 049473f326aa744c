"""Turns outputs, labels, weights and masks of any accepted shape into checked rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_eum import _arguments, _keras_private, _labels
from keras_eum._arrays import as_tensor, warn_if_misaligned
from keras_eum._backend import (
    Check,
    Tensor,
    after,
    dtype_of,
    on_tensorflow,
    replica_count,
    require,
    require_rows,
    tf,
)

Task = Literal["binary", "multiclass", "multilabel"]
TASKS: tuple[Task, ...] = ("binary", "multiclass", "multilabel")
LABEL_REMEDY = "Encode the labels that way, or set `ignore_class` for those to leave out."
_ROUNDING = 1e-6
# What an infinite logit, as of a probability of exactly 0 or 1, is read as.
LARGEST_LOGIT = 2.0**100


@dataclass(frozen=True)
class Rows:
    """A batch with all leading axes flattened. Ignored entries have zero weight."""

    task: Task
    labels: Tensor  # (n, m), from 0 to 1
    outputs: Tensor  # (n, m), probabilities or logits
    weights: Tensor  # (n, 1), or (n, m) for multi-label entries
    valid: Tensor  # scalar; false only under XLA, which cannot raise
    by_index: bool  # whether the labels came as class indices

    @property
    def num_labels(self) -> int:
        return self.outputs.shape[-1]


def check_task(task: str | None) -> Task | None:
    return _arguments.one_of("task", task, (None, *TASKS))


def column_count(name: str, shape: tuple[int | None, ...]) -> int:
    """The number of output columns. A vector is one column."""
    columns = shape[-1] if len(shape) > 1 else 1
    if len(shape) == 0 or not columns:
        raise ValueError(
            f"`{name}` must have shape (rows,) or (..., columns) with a known, positive "
            f"number of columns. Received: shape {tuple(shape)}."
        )
    if keras.config.image_data_format() == "channels_first" and _may_be_channels_first(shape):
        raise ValueError(
            f"`{name}` must have its classes on the last axis, but Keras is set to "
            f"'channels_first'. Received: shape {tuple(shape)}. End the network with "
            "`keras.layers.Permute`, transpose the labels alike, and once it is built call "
            "keras.config.set_image_data_format('channels_last')."
        )
    return columns


def _may_be_channels_first(shape: tuple[int | None, ...]) -> bool:
    """False only where the last axis is far too short to be a side of an image."""
    return any(size is not None and size < 2 * (shape[-1] or 0) for size in shape[1:-1])


def resolve_task(task: Task | None, columns: int, *, index_labels: bool = False) -> Task:
    """The task, from static shapes alone."""
    if task is None and columns > 1 and not index_labels:
        raise ValueError(
            f"`task` cannot be told from {columns} columns. Received: task=None. Pass "
            "task='multiclass' if each row has one class, or task='multilabel'."
        )
    task = task or ("binary" if columns == 1 else "multiclass")
    if (task == "binary" and columns > 1) or (task == "multiclass" and columns == 1):
        raise ValueError(
            f"task={task!r} does not fit {columns} column(s). 'binary' takes one column, "
            "of shape (rows,) or (..., 1); 'multiclass' takes one column for each class."
        )
    if task == "multilabel" and index_labels and columns > 1:
        raise ValueError(
            f"task='multilabel' needs `y_true` with {columns} columns of 0 or 1. Received: "
            "one value a row. Pass multi-hot labels, or task='multiclass'."
        )
    return task


def activate(logits: Tensor, task: Task) -> Tensor:
    return ops.softmax(logits, axis=-1) if task == "multiclass" else ops.sigmoid(logits)


def shift_logits(probabilities: Tensor, shift: Tensor, task: Task) -> Tensor:
    """The probabilities after adding `shift` to their logits."""
    raised, rest = probabilities * ops.exp(shift), 1 - probabilities
    if task != "multiclass":
        return raised / (raised + rest)
    # Candidates may leave some of the mass to classes that are not listed.
    unlisted = ops.relu(1 - ops.sum(probabilities, axis=-1, keepdims=True))
    return raised / (ops.sum(raised, axis=-1, keepdims=True) + unlisted)


def _saturated(logits: Tensor) -> Tensor:
    """Unlike a clip, this keeps NaN on every device."""
    return ops.where(ops.abs(logits) > LARGEST_LOGIT, ops.sign(logits) * LARGEST_LOGIT, logits)


def _outputs_check(name: str, outputs: Tensor, from_logits: bool) -> Check:
    if from_logits:
        return Check(
            ~ops.isnan(outputs) & (outputs < np.inf),
            outputs,
            f"`{name}` must hold finite logits",
            "Look for NaN in the model's inputs, or lower the learning rate.",
        )
    return Check(
        (outputs >= -_ROUNDING) & (outputs <= 1 + _ROUNDING),
        outputs,
        f"`{name}` must hold probabilities between 0 and 1",
        "For logits, pass from_logits=True to the function, layer or loss that reads them, or "
        "that made the rule. For NaN, look at the model's inputs.",
    )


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
    outputs = _saturated(outputs) if from_logits else outputs
    return outputs, require_rows(*_outputs_check(name, outputs, from_logits))


def read_probabilities(
    name: str, values: Any, task: Task, columns: int | None, *, from_logits: bool
) -> tuple[Tensor, Tensor]:
    """As `read_outputs`, with logits activated."""
    outputs, valid = read_outputs(name, values, columns, from_logits=from_logits)
    return activate(outputs, task) if from_logits else ops.clip(outputs, 0.0, 1.0), valid


def read_rows(
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
    *,
    task: Task | None,
    from_logits: bool = False,
    ignore_class: int | None = None,
    dtype: str | None = None,
    name: str = "y_pred",
    whole_rows: bool = False,
    saturate: bool = False,
) -> Rows:
    """Checks a batch and flattens it. `name` is what the caller calls `y_pred`.

    Outputs without weight become zero; with `whole_rows`, only where all of a row's do.
    An infinite logit is taken for a model that diverged, unless `saturate`.
    """
    warn_if_misaligned(**{name: y_pred}, y_true=y_true, sample_weight=sample_weight)
    outputs = as_tensor(name, y_pred)
    dtype = dtype or ("float64" if dtype_of(outputs) == "float64" else "float32")
    column_count(name, outputs.shape)
    if 0 in tuple(outputs.shape) and replica_count() == 1:
        raise ValueError(
            f"`{name}` is empty. Received: shape {tuple(outputs.shape)}. Pass at least one row."
        )
    outputs = ops.cast(outputs if len(outputs.shape) > 1 else outputs[:, None], dtype)
    weights = {"sample_weight": sample_weight, "the Keras mask": _keras_private.mask_of(y_pred)}
    rows = read_labels(y_true, outputs, weights, task, ignore_class, name)
    # Padding may hold anything, and NaN times a zero weight is still NaN.
    counted = ops.any(rows.weights > 0, axis=-1, keepdims=True) if whole_rows else rows.weights > 0
    outputs = ops.where(counted, rows.outputs, ops.zeros_like(rows.outputs))
    outputs = _saturated(outputs) if from_logits and saturate else outputs
    valid = require(*_outputs_check(name, outputs, from_logits))
    return replace(rows, outputs=outputs, valid=rows.valid & valid)


def read_labels(
    y_true: Any,
    outputs: Tensor,
    factors: dict[str, Any],
    task: Task | None,
    ignore_class: int | None,
    name: str,
) -> Rows:
    """Rows whose labels are checked, but not their `outputs`. `factors` multiply into weights."""
    dtype, columns = dtype_of(outputs), outputs.shape[-1]
    labels = align_labels(as_tensor("y_true", y_true), outputs, name)
    task = resolve_task(task, columns, index_labels=labels.shape[-1] == 1)
    weights, valid = ops.ones_like(outputs[..., :1]), ops.convert_to_tensor(True)
    for factor_name, factor in factors.items():
        if factor is not None:
            weights = weights * _align_weights(factor_name, factor, outputs, dtype)
    weights = ops.reshape(weights, (-1, weights.shape[-1]))
    if factors.get("sample_weight") is not None:
        valid = require(*_labels.weights("sample_weight", weights))
    # float32 holds every class index below 2**24 exactly; half precision would not.
    labels = ops.reshape(ops.cast(labels, dtype), (-1, labels.shape[-1]))
    read, by_index = _read_flags, task == "multiclass" and labels.shape[-1] == 1
    if task == "multiclass":
        read = _read_indices if by_index else _read_distributions
    labels, weights, labels_valid = read(labels, weights, columns, ignore_class)
    outputs = ops.reshape(outputs, (-1, columns))
    return Rows(task, labels, outputs, weights, valid & labels_valid, by_index)


def _fits(shape: tuple[int | None, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        a is None or b is None or a == b for a, b in zip(shape, wanted, strict=True)
    )


def align_labels(labels: Tensor, outputs: Tensor, name: str) -> Tensor:
    """Labels with the outputs' leading axes, and one column or all of them."""
    shape, (*leading, columns) = tuple(labels.shape), tuple(outputs.shape)
    if _fits(shape, tuple(leading)):
        width = 1
    elif _fits(shape, (*leading, columns)):
        width = columns
    elif _fits(shape, (*leading, 1)):
        width = 1
    else:
        raise ValueError(
            f"`y_true` has shape {shape}, which does not fit `{name}` of shape "
            f"{tuple(outputs.shape)}. Pass one label for each row, or labels of the same shape."
        )
    if on_tensorflow() and None in (*shape[: len(leading)], *leading):
        labels = with_same_rows("y_true", labels, outputs, name)
    # XLA drops that check, but fails here rather than broadcast.
    return ops.reshape(labels, (*ops.shape(outputs)[:-1], width))


def with_same_rows(name: str, values: Tensor, outputs: Tensor, outputs_name: str) -> Tensor:
    """`values`, once a graph has checked lengths that are unknown until it runs."""
    wanted = tf.shape(outputs)[:-1]
    sizes = tf.shape(values)[: len(outputs.shape) - 1]
    problem = f"The length of `{name}` does not fit `{outputs_name}`"
    return after([require(sizes == wanted, sizes, problem, "Pass the same rows of each.")], values)


def _align_weights(name: str, values: Any, outputs: Tensor, dtype: str) -> Tensor:
    """Weights that broadcast from the left: for each image, pixel or label."""
    weights = ops.cast(as_tensor(name, values), dtype)
    shape, wanted = tuple(weights.shape), tuple(outputs.shape)
    stretched = tuple(None if size == 1 else size for size in shape)
    if not _fits(stretched, wanted[: len(shape)]):
        raise ValueError(
            f"`{name}` has shape {shape}, which does not fit outputs of shape {wanted}. "
            "Pass one weight for each row, or for each label."
        )
    for _ in range(len(wanted) - len(shape)):
        weights = ops.expand_dims(weights, -1)
    return weights


def _read_flags(
    labels: Tensor, weights: Tensor, columns: int, ignore_class: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if ignore_class is not None:
        weights = weights * ops.cast(labels != ignore_class, dtype_of(weights))
    check = _labels.flags("y_true", labels, LABEL_REMEDY)
    valid = require(*check.unless(weights == 0))
    return ops.where(check.holds, ops.minimum(labels, 1), 0), weights, valid


def _read_indices(
    labels: Tensor, weights: Tensor, columns: int, ignore_class: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = dtype_of(weights)
    check = _labels.indices("y_true", labels, columns, LABEL_REMEDY)
    one_hot = ops.cast(labels == ops.arange(columns, dtype=dtype), dtype)
    if weights.shape[-1] > 1:
        own = ops.sum(weights * one_hot, axis=-1, keepdims=True)
        weights = ops.where(check.holds, own, ops.max(weights, axis=-1, keepdims=True))
    if ignore_class is not None:
        weights = weights * ops.cast(labels != ignore_class, dtype)
    return one_hot, weights, require(*check.unless(weights == 0))


def _read_distributions(
    labels: Tensor, weights: Tensor, columns: int, ignore_class: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A soft row counts as one row of each class, weighted by that class's share."""
    dtype = dtype_of(weights)
    skipped = ops.all(weights == 0, axis=-1, keepdims=True)
    if ignore_class not in (None, 0, 1):
        skipped = skipped | ops.any(labels == ignore_class, axis=-1, keepdims=True)
    entries = _labels.flags("y_true", labels, LABEL_REMEDY)
    labels = ops.where(entries.holds & ~skipped, labels, 0)
    sums = ops.sum(labels, axis=-1, keepdims=True)
    total = _labels.distributions("y_true", sums, LABEL_REMEDY)
    # A bad entry also spoils its row's sum, and is the better one to report.
    spoiled = ~ops.all(entries.holds, axis=-1, keepdims=True)
    valid = require(*entries.unless(skipped)) & require(*total.unless(skipped | spoiled))
    if ignore_class is not None:
        weights = weights * ops.cast(ops.arange(columns) != ignore_class, dtype)
    masses = labels * weights
    mass = ops.sum(masses, axis=-1, keepdims=True)
    return ops.divide_no_nan(masses, mass), ops.divide_no_nan(mass, sums), valid
