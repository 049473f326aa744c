"""From what a caller sends to checked rows, for every label or for candidates."""

from __future__ import annotations

from typing import Any, NamedTuple

from keras_eum._backend import Tensor, in_xla, tf
from keras_eum._checks import require, require_rows
from keras_eum._objective import Objective
from keras_eum._rows.arrays import as_tensor, warn_if_misaligned
from keras_eum._rows.checks import LABEL_REMEDY
from keras_eum._rows.labelled import align_labels, read_labels, with_same_rows
from keras_eum._rows.outputs import read_probabilities
from keras_eum._tasks import Task, column_count

# Any of: probabilities, indices, y_true, decisions, receipt. Each `(rows, columns)`.
Request = dict[str, Tensor]


class Batch(NamedTuple):
    """With candidates, a row's columns are its candidates, then its other true labels."""

    p: Tensor
    labels: Tensor | None = None
    observed: Tensor | None = None  # None where every label was
    indices: Tensor | None = None  # padding points one past the last label
    allowed: Tensor | None = None  # which columns are candidates


def from_arguments(given: dict[str, Any], task: Task | None) -> Request:
    for name in ("probabilities", "y_true", "decisions"):
        if name in given and given[name] is None:
            raise ValueError(f"`{name}` is None. Pass one for each row.")
    warn_if_misaligned(**given)
    request = {name: as_tensor(name, part) for name, part in given.items() if part is not None}
    shape = request["probabilities"].shape
    if task == "multilabel" and shape.rank == 1:
        raise ValueError(
            f"`probabilities` has shape {shape}, which could be one row or one label. Pass "
            "shape (rows, labels), even for one row."
        )
    ids = request.get("y_true") if "indices" in request else None
    if ids is not None and ids.shape.rank == shape.rank > 1 and ids.shape[-1] not in (None, 1):
        # Callers pad to each batch's longest row; a few widths keep the compilations few.
        extra = 2 ** max(3, (ids.shape[-1] - 1).bit_length()) - ids.shape[-1]
        ids = ids if ids.dtype == tf.int32 else tf.cast(ids, tf.float64)
        padding = [[0, 0]] * (shape.rank - 1) + [[0, extra]]
        request["y_true"] = tf.pad(ids, padding, constant_values=-1)
    return request


def flatten(request: Request, mask: Tensor | None) -> tuple[Request, Tensor | None]:
    """Makes every leading axis rows and drops masked ones. Also returns the kept places."""
    p = request["probabilities"]
    column_count("probabilities", p.shape)
    p = p[:, None] if p.shape.rank == 1 else p
    rows = {"probabilities": p}
    for name, values in request.items():
        if name == "y_true" and "indices" not in request:
            rows[name] = align_labels(values, p, "probabilities")
        elif name != "probabilities":
            rows[name] = _beside(name, values, p, same_width=name in ("indices", "decisions"))
    rows = {name: _as_rows(values) for name, values in rows.items()}
    if mask is None:
        return rows, None
    places = tf.where(tf.reshape(tf.broadcast_to(mask, tf.shape(p)[:-1]), [-1]))
    return {name: tf.gather_nd(values, places) for name, values in rows.items()}, places


def unflatten(values: Tensor, places: Tensor | None, like: Tensor, *, same_width: bool) -> Tensor:
    """Rows back in the leading shape of `like`, with zeros where they were masked."""
    leading = tf.shape(like) if like.shape.rank == 1 else tf.shape(like)[:-1]
    if places is not None:
        shape = tf.cast([tf.reduce_prod(leading), values.shape[-1]], tf.int64)
        values = tf.scatter_nd(places, values, shape)
    shape = tf.shape(like) if same_width else tf.concat([leading, [values.shape[-1]]], axis=0)
    return tf.reshape(values, shape)


def _as_rows(values: Tensor) -> Tensor:
    width = tf.shape(values)[-1] if values.shape[-1] is None else values.shape[-1]
    return tf.reshape(values, [tf.reduce_prod(tf.shape(values)[:-1]), width])


def _beside(name: str, values: Tensor, p: Tensor, *, same_width: bool) -> Tensor:
    given = values.shape
    values = values[..., None] if given.rank == p.shape.rank - 1 else values
    wanted = p.shape[:-1].concatenate([p.shape[-1] if same_width else None])
    if not values.shape.is_compatible_with(wanted):
        raise ValueError(
            f"`{name}` does not fit `probabilities`. Received: shapes {given} and {p.shape}. "
            "Pass the same rows of each."
        )
    return with_same_rows(name, values, p, "probabilities")


def read(
    request: Request,
    objective: Objective,
    *,
    from_logits: bool,
    ignore_class: int | None,
    active: Tensor | None = None,
) -> tuple[Batch, Tensor]:
    """The batch, and which rows are valid, `(n, 1)`. Rows that are not `active` are padding."""
    sparse = "indices" in request
    if sparse:
        _check_candidates_apply(objective, request["probabilities"].shape[-1], from_logits)
    p, valid = read_probabilities(
        "probabilities",
        request["probabilities"],
        objective.task,
        None if sparse else objective.num_labels,
        from_logits=from_logits,
    )
    if sparse:
        batch, sound = _read_candidates(request, p, objective.num_labels, active)
        if "y_true" in request:
            batch, labels_sound = _with_label_ids(
                batch, request["y_true"], objective, ignore_class, active
            )
            sound &= labels_sound
        return batch, valid & sound
    if "y_true" not in request:
        return Batch(p), valid
    factors = {"padding": active}
    rows = read_labels(request["y_true"], p, factors, objective.task, ignore_class, "probabilities")
    return Batch(p, rows.labels, None if ignore_class is None else rows.weights), valid & rows.valid


def read_decisions(request: Request) -> tuple[Tensor, Tensor]:
    decisions = tf.cast(request["decisions"], tf.float64)
    remedy = "Pass the decisions that were returned for these rows."
    holds = (decisions == 0) | (decisions == 1)
    return decisions, require(holds, decisions, "`decisions` must be 0 or 1", remedy)


def _check_candidates_apply(objective: Objective, width: int, from_logits: bool) -> None:
    if objective.average not in ("macro", "micro") or objective.task == "binary":
        raise ValueError(
            f"`indices` need a built-in macro or micro utility and several labels. Received: "
            f"utility={objective.utility.name!r}. Pass a probability for every label instead."
        )
    if (objective.budget or 0) > width:
        raise ValueError(f"top_k={objective.budget} needs as many candidates. Received: {width}.")
    if from_logits and objective.task == "multiclass":
        raise ValueError(
            "A softmax over candidates alone would be wrong. Received: from_logits=True with "
            "`indices`. Pass the candidates' probabilities."
        )


def _read_ids(name: str, ids: Tensor, m: int, skipped: Tensor | None) -> tuple[Tensor, Tensor]:
    """Label numbers, with `m` for padding and for rows that are skipped."""
    if not ids.dtype.is_integer or ids.dtype.size != 4 or ids.dtype.is_unsigned:
        ids = tf.cast(ids, tf.float64)
    if skipped is not None:
        ids = tf.where(skipped, -tf.ones_like(ids), ids)
    whole = tf.cast(ids, tf.int32)
    valid = require_rows(
        (whole >= -1) & (whole < m) & (tf.cast(whole, ids.dtype) == ids),
        ids,
        f"With candidates, `{name}` must hold label numbers from 0 to {m - 1}",
        "Pad short rows with -1.",
    )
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


def _read_candidates(
    request: Request, p: Tensor, m: int, active: Tensor | None
) -> tuple[Batch, Tensor]:
    skipped = None if active is None else ~active[:, None]
    indices, valid = _read_ids("indices", request["indices"], m, skipped)
    return Batch(tf.where(indices < m, p, 0.0), indices=indices, allowed=indices < m), valid


def _with_label_ids(
    batch: Batch,
    y_true: Tensor,
    objective: Objective,
    ignore_class: int | None,
    active: Tensor | None,
) -> tuple[Batch, Tensor]:
    assert batch.indices is not None
    m, multiclass = objective.num_labels, objective.task == "multiclass"
    skipped = tf.zeros_like(batch.p[:, :1], tf.bool) if active is None else ~active[:, None]
    observed = None
    if ignore_class is not None and (multiclass or ignore_class != -1):
        skipped |= tf.reduce_any(tf.cast(y_true, tf.float64) == ignore_class, -1, keepdims=True)
        observed = tf.cast(~skipped, tf.float32)
    ids, valid = _read_ids("y_true", y_true, m, skipped)
    if multiclass:
        classes = tf.reduce_sum(tf.cast(ids < m, tf.int32), axis=-1, keepdims=True)
        problem = "`y_true` must name one class in each row"
        valid &= require((classes == 1) | skipped, classes, problem, LABEL_REMEDY)
    same = (batch.indices[:, :, None] == ids[:, None, :]) & (ids < m)[:, None, :]
    missed = tf.where(tf.reduce_any(same, axis=1), m, ids)
    widened = Batch(
        p=tf.concat([batch.p, tf.zeros_like(missed, tf.float32)], axis=-1),
        labels=tf.cast(tf.concat([tf.reduce_any(same, axis=2), missed < m], axis=-1), tf.float32),
        observed=observed,
        indices=tf.concat([batch.indices, missed], axis=-1),
        allowed=tf.concat([batch.allowed, tf.zeros_like(missed, tf.bool)], axis=-1),
    )
    return widened, valid
