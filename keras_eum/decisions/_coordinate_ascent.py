"""Block coordinate ascent: the best decisions for a known set of rows, without labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_eum import _arguments, utilities
from keras_eum._arrays import as_tensor
from keras_eum._backend import Tensor, compiled, doubles, require_tensorflow, tf
from keras_eum._confusion import Counts, add, count, row_counts
from keras_eum._gains import Objective, select
from keras_eum._tasks import Task, check_task, column_count, read_probabilities, resolve_task
from keras_eum._trade_offs import warn_if_gamed
from keras_eum.decisions._exchanges import Exchanges
from keras_eum.decisions._frank_wolfe import plain_line
from keras_eum.decisions._label_sweeps import LabelSweeps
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
    from_logits: bool = False,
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
        from_logits: Whether `probabilities` holds logits.
    """
    require_tensorflow("block_coordinate_ascent")
    shape = tuple(as_tensor("probabilities", probabilities).shape)
    task = resolve_task(check_task(task), column_count("probabilities", shape))
    p, _ = read_probabilities("probabilities", probabilities, task, None, from_logits=from_logits)
    p = tf.cast(p, tf.float64)
    top_k = _arguments.optional_integer("top_k", top_k, least=1)
    objective = Objective(utilities.get(utility), task, p.shape[1], top_k)
    if p.shape[0] == 0:
        raise ValueError(
            f"`probabilities` is empty. Received: shape {shape}. Pass at least one row."
        )
    warn_if_gamed(objective)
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
    best = best.numpy()
    if objective.constrained:
        gains = objective.gains(objective.smoothed(expected(best), _SMOOTHING), p, multipliers)
        best = _settled(objective, p.numpy(), best, gains.numpy())
    warn_if_unmet(objective, expected(best))
    return best.astype("float32").reshape(shape)


def _settled(
    objective: Objective, p: np.ndarray, best: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """The best of several starts, each improved by exchanges."""
    starts = [(best, gains)]
    if objective.budget is None:
        # Ranks in place of probabilities let a cut pass between equal rows.
        ranks = (np.argsort(np.argsort(p, axis=0, kind="stable"), axis=0) + 1) / (len(p) + 1)
        sweeps = LabelSweeps(objective, ranks, p, 1.0)
        margins = ranks - sweeps.ascend(sweeps.shared())
        starts.append(((margins >= 0).astype("float64"), margins))
    else:
        starts.append((select(p, objective.budget).numpy(), p))
    exchanges = Exchanges(objective, p)
    return max((exchanges.improved(*start) for start in starts), key=lambda found: found[0])[1]


def _sweep(
    objective: Objective,
    counts: Counts,
    multipliers: Tensor,
    probabilities: Tensor,
    decisions: Tensor,
    order: Tensor,
) -> Tensor:
    def revisit(i: Tensor, counts: Counts, revised: Any) -> tuple[Tensor, Counts, Any]:
        # Slicing would have XLA take `order` for a constant, and compile again for each sweep.
        row = tf.gather(order, i)
        p = tf.gather(probabilities, row)
        rest = add(
            counts,
            row_counts(p, tf.gather(decisions, row), 1.0, full_matrix=objective.full_matrix),
            -1.0,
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
