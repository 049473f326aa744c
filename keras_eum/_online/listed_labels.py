"""Rows that list a few candidate labels, and their true labels, by number."""

from keras_eum._base.assertions import require, require_rows
from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._rows.checks import LABEL_REMEDY


def read_ids(name: str, ids: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """Label numbers, with `m` for padding, and which rows are valid."""
    ids = _wide_enough(ids)
    whole = tf.cast(ids, tf.int32)
    holds = (whole >= -1) & (whole < m) & (tf.cast(whole, ids.dtype) == ids)
    problem = f"With candidates, `{name}` must hold label numbers from 0 to {m - 1}"
    valid = require_rows(holds, ids, problem, "Pad short rows with -1.")
    whole = tf.where((whole < 0) | (whole > m), m, whole)
    if in_xla() and (whole.shape[-1] or 0) <= 256:  # XLA sorts slowly, and compares fast
        twins = tf.reduce_sum(tf.cast(whole[:, :, None] == whole[:, None, :], tf.int32), axis=-1)
        shown, repeated = whole, twins > 1
    else:
        ordered = tf.sort(whole, axis=-1)
        shown, repeated = ordered[:, 1:], ordered[:, 1:] == ordered[:, :-1]
    problem = f"With candidates, `{name}` must list a label once in a row"
    remedy = "Pass label numbers, not 0/1 columns, and pad short rows with -1."
    return whole, valid & require_rows(~repeated | (shown == m), shown, problem, remedy)


def read_true_ids(
    y_true: Tensor, m: int, *, multiclass: bool, ignore_class: int | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """As `read_ids`, with the rows that were observed in between; None if all were."""
    ids, skipped, observed = _wide_enough(y_true), tf.constant(False), None
    if ignore_class is not None and (multiclass or ignore_class != -1):
        skipped = tf.reduce_any(tf.cast(ids, tf.float64) == ignore_class, -1, keepdims=True)
        ids, observed = tf.where(skipped, -tf.ones_like(ids), ids), tf.cast(~skipped, tf.float32)
    ids, valid = read_ids("y_true", ids, m)
    if multiclass:
        classes = tf.reduce_sum(tf.cast(ids < m, tf.int32), axis=-1, keepdims=True)
        problem = "`y_true` must name one class in each row"
        valid &= require((classes == 1) | skipped, classes, problem, LABEL_REMEDY)
    return ids, observed, valid


def with_missed(indices: Tensor, true_ids: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """The candidates and then the true labels that they miss, and which of all are true."""
    same = (indices[:, :, None] == true_ids[:, None, :]) & (true_ids < m)[:, None, :]
    missed = tf.where(tf.reduce_any(same, axis=1), m, true_ids)
    labels = tf.concat([tf.reduce_any(same, axis=2), missed < m], axis=-1)
    return tf.concat([indices, missed], axis=-1), tf.cast(labels, tf.float32)


def padded_ids(ids: Tensor) -> Tensor:
    """Callers pad to each batch's longest row; a few widths keep the compilations few."""
    extra = 2 ** max(3, (ids.shape[-1] - 1).bit_length()) - ids.shape[-1]
    padding = [[0, 0]] * (ids.shape.rank - 1) + [[0, extra]]
    return tf.pad(_wide_enough(ids), padding, constant_values=-1)


def _wide_enough(ids: Tensor) -> Tensor:
    return ids if ids.dtype == tf.int32 else tf.cast(ids, tf.float64)
