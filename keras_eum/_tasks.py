"""Turns outputs, labels, weights and masks of any accepted shape into checked rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from keras import ops

from keras_eum import _arguments, _keras_private
from keras_eum._backend import Tensor, after, dtype_of, on_tensorflow, replica_count, require, tf

Task = Literal["binary", "multiclass", "multilabel"]
TASKS: tuple[Task, ...] = ("binary", "multiclass", "multilabel")
LABEL_REMEDY = "Encode the labels that way, or set `ignore_class` for those to leave out."
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Rows:
    """A batch with all leading axes flattened. Ignored entries have zero weight."""

    task: Task
    labels: Tensor  # (n, m), 0 or 1
    outputs: Tensor  # (n, m), probabilities or logits
    weights: Tensor  # (n, 1), or (n, m) for multi-label entries
    valid: Tensor  # scalar; false only under XLA, which cannot raise

    @property
    def num_labels(self) -> int:
        return self.outputs.shape[-1]


def check_task(task: str | None) -> Task | None:
    return _arguments.one_of("task", task, (None, *TASKS))


def as_tensor(name: str, values: Any) -> Tensor:
    """A numeric tensor of `values`, in the dtype that they have."""
    if not ops.is_tensor(values):
        if hasattr(values, "toarray"):
            values = values.toarray()
        values = as_numeric_array(name, values)
        return ops.convert_to_tensor(values, dtype=values.dtype.name)
    if dtype_of(values) == "string":
        raise ValueError(_not_numbers(name, "a string tensor"))
    return ops.convert_to_tensor(values, sparse=False)


def as_numeric_array(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind == "O" and not any(isinstance(v, str | bytes) for v in array.flat):
        try:
            return array.astype("float64")
        except (TypeError, ValueError):
            pass
    if array.dtype.kind in "OUSMm":
        raise ValueError(_not_numbers(name, f"values such as {array.ravel()[:3].tolist()}"))
    return array


def _not_numbers(name: str, received: str) -> str:
    return (
        f"`{name}` must hold numbers. Received: {received}. Encode text labels as class "
        "indices first, for example with scikit-learn's LabelEncoder."
    )


def column_count(name: str, shape: tuple[int | None, ...]) -> int:
    """The number of output columns. A vector is one column."""
    columns = shape[-1] if len(shape) > 1 else 1
    if len(shape) == 0 or not columns:
        raise ValueError(
            f"`{name}` must have shape (rows,) or (..., columns) with a known, positive "
            f"number of columns. Received: shape {tuple(shape)}."
        )
    return columns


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


def to_logits(probabilities: Tensor, task: Task) -> Tensor:
    """Finite logits: a float32 probability saturates at 0, and much sooner at 1."""
    logits = ops.log(ops.maximum(probabilities, 1e-12))
    if task == "multiclass":
        return logits
    return logits - ops.log(ops.maximum(1 - probabilities, 3e-8))


def shift_logits(probabilities: Tensor, shift: Tensor, task: Task) -> Tensor:
    """The probabilities after adding `shift` to their logits."""
    raised, rest = probabilities * ops.exp(shift), 1 - probabilities
    if task != "multiclass":
        return raised / (raised + rest)
    # Candidates may leave some of the mass to classes that are not listed.
    unlisted = ops.relu(1 - ops.sum(probabilities, axis=-1, keepdims=True))
    return raised / (ops.sum(raised, axis=-1, keepdims=True) + unlisted)


def check_outputs(name: str, outputs: Tensor, from_logits: bool) -> Tensor:
    if from_logits:
        return require(
            ~ops.isnan(outputs) & (outputs < np.inf),
            outputs,
            f"`{name}` must hold finite logits",
            "Look for NaN in the model's inputs, or lower the learning rate.",
        )
    return require(
        (outputs >= -_ROUNDING) & (outputs <= 1 + _ROUNDING),
        outputs,
        f"`{name}` must hold probabilities between 0 and 1",
        "Pass from_logits=True for logits; for NaN, look at the model's inputs.",
    )


def read_outputs(name: str, values: Any, *, from_logits: bool) -> tuple[Tensor, Tensor]:
    """Outputs without labels as float32 `(n, m)` rows, and whether they are valid."""
    outputs = ops.cast(as_tensor(name, values), "float32")
    outputs = ops.reshape(outputs, (-1, column_count(name, outputs.shape)))
    return outputs, check_outputs(name, outputs, from_logits)


def read_probabilities(
    name: str, values: Any, task: Task, columns: int | None, *, from_logits: bool
) -> tuple[Tensor, Tensor]:
    """As `read_outputs`, with logits activated and the number of columns checked."""
    outputs, valid = read_outputs(name, values, from_logits=from_logits)
    if columns not in (None, outputs.shape[-1]):
        raise ValueError(
            f"`{name}` has {outputs.shape[-1]} column(s), but this layer decides for {columns}. "
            f"Pass shape (rows, {columns}), even for one row."
        )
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
) -> Rows:
    """Checks a batch and flattens it. `name` is what the caller calls `y_pred`.

    Outputs without weight become zero; with `whole_rows`, only where all of a row's do.
    """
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
    return replace(
        rows, outputs=outputs, valid=rows.valid & check_outputs(name, outputs, from_logits)
    )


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
        valid = require(
            (weights >= 0) & (weights < np.inf),
            weights,
            "`sample_weight` must be finite and not negative",
            "Use a weight of zero to leave a row out.",
        )
    # float32 holds every class index below 2**24 exactly; half precision would not.
    labels = ops.reshape(ops.cast(labels, dtype), (-1, labels.shape[-1]))
    read = _read_classes if task == "multiclass" else _read_flags
    labels, weights, labels_valid = read(labels, weights, columns, ignore_class)
    return Rows(task, labels, ops.reshape(outputs, (-1, columns)), weights, valid & labels_valid)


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
    valid = require(
        (labels == 0) | (labels == 1) | (weights == 0),
        labels,
        "`y_true` must hold 0 or 1",
        LABEL_REMEDY,
    )
    return ops.cast(labels == 1, dtype_of(weights)), weights, valid


def _read_classes(
    labels: Tensor, weights: Tensor, columns: int, ignore_class: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = dtype_of(weights)
    problem = f"`y_true` must hold class indices from 0 to {columns - 1}"
    if labels.shape[-1] > 1:
        problem = "`y_true` must be one-hot, so that the squares in each row sum to 1"
        shown = ops.sum(labels * labels, axis=-1, keepdims=True)
        well_formed = (shown == 1) & (ops.max(labels, axis=-1, keepdims=True) == 1)
        indices = ops.cast(ops.expand_dims(ops.argmax(labels, axis=-1), -1), dtype)
        indices = ops.where(well_formed, indices, np.nan)
        if ignore_class not in (None, 0, 1):
            marked = ops.any(labels == ignore_class, axis=-1, keepdims=True)
            indices = ops.where(marked, ops.cast(ignore_class, dtype), indices)
    else:
        indices = shown = labels
        well_formed = (labels >= 0) & (labels < columns) & (labels == ops.floor(labels))
    one_hot = ops.cast(indices == ops.arange(columns, dtype=dtype), dtype)
    if weights.shape[-1] > 1:
        own = ops.sum(weights * one_hot, axis=-1, keepdims=True)
        weights = ops.where(well_formed, own, ops.max(weights, axis=-1, keepdims=True))
    if ignore_class is not None:
        weights = weights * ops.cast(indices != ignore_class, dtype)
    return one_hot, weights, require(well_formed | (weights == 0), shown, problem, LABEL_REMEDY)
