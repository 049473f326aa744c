"""Block coordinate ascent: the best decisions for a known set of rows, without labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_eum import _arguments, utilities
from keras_eum._backend import Tensor, compiled, doubles, require_tensorflow, tf
from keras_eum._confusion import Counts, add, count, row_counts
from keras_eum._gains import Objective, select
from keras_eum._tasks import Task, as_tensor, check_task, read_outputs, resolve_task
from keras_eum.decisions._frank_wolfe import plain_line
from keras_eum.decisions._problem import unmet_limits, warn_if_unmet
from keras_eum.utilities._lookup import UtilityLike

_MOST_SWEEPS = 100
_TOLERANCE = 1e-6
_SMOOTHING = 1e-6


def block_coordinate_ascent(
    utility: UtilityLike,
    probabilities: Any,
    *,
    task: Task | None = None,
    top_k: int | None = None,
    seed: int = 0,
) -> np.ndarray:
    """0/1 decisions for these rows that maximize the utility of their expected counts.

    Use it to decide for a whole set at once. It needs no labels, and so relies wholly on
    calibration; a constraint is met in expectation, or a warning says how near it came.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        probabilities: Calibrated probabilities.
        task: Needed with several columns.
        top_k: Predict exactly this many labels for each row.
        seed: Sets the order in which rows are visited.
    """
    require_tensorflow("block_coordinate_ascent")
    shape = tuple(as_tensor("probabilities", probabilities).shape)
    p = tf.cast(read_outputs("probabilities", probabilities, from_logits=False)[0], tf.float64)
    top_k = _arguments.optional_integer("top_k", top_k, least=1)
    task = resolve_task(check_task(task), p.shape[1])
    objective = Objective(utilities.get(utility), task, p.shape[1], top_k)
    if p.shape[0] == 0:
        raise ValueError(
            f"`probabilities` is empty. Received: shape {shape}. Pass at least one row."
        )
    rng = np.random.default_rng(seed)
    rows, order_spec = doubles(*p.shape), tf.TensorSpec(p.shape[:1], tf.int32)
    specs = objective.counts_spec, doubles(objective.num_limits), rows, rows, order_spec
    sweep = compiled(lambda *arguments: _sweep(objective, *arguments), *specs, xla=True)

    def expected(decisions: Tensor) -> Counts:
        return count(p, decisions, 1.0, full_matrix=objective.full_matrix)

    decisions = best = select(plain_line(objective).gains(p), objective.budget)
    counts = expected(decisions)
    value = best_value = float(objective.value(counts))
    multipliers = tf.zeros(objective.num_limits, tf.float64)
    for _ in range(_MOST_SWEEPS):
        order = tf.constant(rng.permutation(p.shape[0]), tf.int32)
        decisions = sweep(counts, multipliers, p, decisions, order)
        counts, previous = expected(decisions), value
        value = float(objective.value(counts))
        if value > best_value:
            best, best_value = decisions, value
        if objective.constrained:
            broken = bool(unmet_limits(objective, counts))
            if not broken and abs(value - previous) < 100 * _TOLERANCE:
                break
            # The multipliers would only approach the bound; a nudge takes them inside it.
            multipliers = objective.next_multipliers(counts, multipliers, 1.0) * (1 + 0.02 * broken)
        elif not value - previous >= _TOLERANCE:
            break
    warn_if_unmet(objective, expected(best))
    return best.numpy().astype("float32").reshape(shape)


def _sweep(
    objective: Objective,
    counts: Counts,
    multipliers: Tensor,
    probabilities: Tensor,
    decisions: Tensor,
    order: Tensor,
) -> Tensor:
    def revisit(i: Tensor, counts: Counts, revised: Any) -> tuple[Tensor, Counts, Any]:
        row = order[i]
        p = probabilities[row]
        rest = add(
            counts, row_counts(p, decisions[row], 1.0, full_matrix=objective.full_matrix), -1.0
        )
        at = objective.smoothed(tuple(tf.nn.relu(part) for part in rest), _SMOOTHING)
        if objective.separable:
            gains = objective.greedy_gains(at, p)
        else:
            gains = objective.gains(at, p, multipliers)
        chosen = select(gains, objective.budget)
        counts = add(rest, row_counts(p, chosen, 1.0, full_matrix=objective.full_matrix))
        return i + 1, counts, revised.write(row, chosen)

    num_rows, num_labels = probabilities.shape
    revised = tf.TensorArray(tf.float64, num_rows, element_shape=[num_labels])
    return tf.while_loop(lambda i, *_: i < num_rows, revisit, (0, counts, revised))[-1].stack()
