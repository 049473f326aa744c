"""The labelled rows that a rule or a calibration is fitted to or judged on, as float64 arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_eum._base import arguments, keras_private
from keras_eum._base.assertions import require
from keras_eum._rows import checks
from keras_eum._rows.arrays import as_host_array, read_groups
from keras_eum._rows.context import read_weights
from keras_eum._rows.labelled import read_rows
from keras_eum._rows.outputs import LARGEST_LOGIT, saturated
from keras_eum._rows.pairing import in_one_column_order
from keras_eum._rows.rows import Rows
from keras_eum._rows.tasks import Task, check_task

_SMALLEST_FLOAT32 = np.finfo("float32").tiny
# From here on, float32 makes every weight whole. Larger multiples are more likely sampling weights.
_LARGEST_WHOLE, _FEW_REPEATS = 1e7, 10


def read_held_out(
    y_true: Any,
    outputs: Any,
    sample_weight: Any,
    task: Task | None,
    from_logits: bool = False,
    ignore_class: int | None = None,
    groups: Any = None,
    context: Mapping[str, Any] | None = None,
    name: str = "probabilities",
    mask: Any = None,
    whole_examples: bool = False,
) -> Rows:
    rows = read_rows(
        y_true,
        outputs,
        sample_weight,
        task=check_task(task),
        from_logits=from_logits,
        ignore_class=arguments.optional_integer("ignore_class", ignore_class),
        on_host=True,
        name=name,
        whole_rows=True,
        whole_examples=whole_examples,
        saturate=True,
        factors={"the mask": mask},
    )
    given, found = np.shape(outputs)[0], len(rows.labels)
    if groups is not None or found > given:  # an image's pixels are one unit
        units = np.arange(given) if groups is None else read_groups(groups, given)
        rows = replace(rows, units=np.repeat(units, found // given))
    return counted(replace(rows, context=read_context(context or {}, name, outputs, found)))


def counted(rows: Rows) -> Rows:
    """Those that matter, with weights in rows, and with outputs as a float32 layer gets them."""
    if not (kept := rows.matter).any():
        raise ValueError("No row has weight. Check `sample_weight` and `ignore_class`.")
    rows = rows if kept.all() else rows.take(kept)
    unrounded = saturated(rows.outputs) if rows.from_logits else rows.outputs.clip(0, 1)
    rounded = unrounded.astype("float32").astype("float64")
    rounded[abs(rounded) < _SMALLEST_FLOAT32] = 0  # as processors flush them
    weights = rows.weights / _weight_of_one_row(rows.weights, rows.labels)
    return replace(rows, outputs=rounded, weights=weights, unrounded=unrounded)


def read_decided_rows(
    y_true: Any,
    decisions: Any,
    sample_weight: Any,
    task: Task | None,
    ignore_class: int | None,
    groups: Any,
    context: Mapping[str, Any],
) -> Rows:
    """Rows whose `outputs` are 0/1 decisions."""
    y_true, sample_weight = in_one_column_order(decisions, y_true, sample_weight)
    given, labels = as_host_array("decisions", decisions), as_host_array("y_true", y_true)
    known = labels[np.isfinite(labels) & (labels != ignore_class)]
    # One-hot labels have no value above 1.
    is_map = given.shape == labels.shape and given.shape[-1:] > (1,) and known.max(initial=0) > 1
    if task == "multiclass" and (given.ndim == 1 or is_map) and given.size:
        require(*checks.indices("decisions", given, None, "Number the classes from 0."))
        is_one_hot = labels.shape[given.ndim :] > (1,)
        classes = labels.shape[-1] if is_one_hot else known.max(initial=1) + 1
        name = "y_true" if classes > given.max() else "decisions"
        classes = max(int(classes), int(given.max()) + 1)
        arguments.check_class_count(name, given.size, classes)
        given = given[..., None] == np.arange(classes)
    remedy = "Apply a rule to probabilities first. For class indices, pass task='multiclass'."
    require((given == 0) | (given == 1), given, "`decisions` must be 0 or 1", remedy)
    mask = keras_private.mask_of(decisions)
    return read_held_out(
        labels, given, sample_weight, task, False, ignore_class, groups, context, "decisions", mask
    )


def read_context(context: Mapping[str, Any], name: str, outputs: Any, rows: int) -> dict[str, Any]:
    if not context:
        return {}
    like = np.zeros(np.shape(outputs))
    if like.size != rows:
        raise ValueError(
            f"`context` needs a binary task. Received: `{name}` of shape {like.shape}. Pass one "
            "column, for the positive class."
        )
    columns = read_weights(context, [(key,) for key in context], like)[0]
    return dict(zip(context, columns.T, strict=True))


def finite_range(logits: np.ndarray) -> tuple[float, float]:
    """A little below the lowest finite logit, and above the highest."""
    finite = logits[abs(logits) < LARGEST_LOGIT]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    margin = (high - low) / 4 or abs(high) + 1
    return low - margin, high + margin


def _weight_of_one_row(weights: np.ndarray, labels: np.ndarray) -> float:
    """Priors and smoothing are measured in rows, whatever the unit of the weights.

    Whole numbers are repeats, and so are small multiples of the least weight. Otherwise it is the
    mean weight of the lighter classes: negatives that stand for hundreds make positives no fewer.
    """
    used = weights[weights > 0]
    if used.max() < _LARGEST_WHOLE and (used == used.round()).all():
        return float(np.gcd.reduce(used.astype("int64")))
    repeats = used / used.min()
    if np.median(repeats) < _FEW_REPEATS and np.allclose(repeats, repeats.round(), 0, 1e-4):
        return float(used.min())
    sides = [(labels * (weights > 0)), (1 - labels) * (weights > 0)]
    means = [(side * weights).sum(0)[side.any(0)] / side.sum(0)[side.any(0)] for side in sides]
    return float(min(np.quantile(one, 0.5, method="lower") for one in means if one.size))
