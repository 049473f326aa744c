"""A stream's report, from its counts alone and in a graph, so that an export gives it too."""

from __future__ import annotations

from typing import Any

from keras_eum._base.backend import Tensor, gradient, tf
from keras_eum._goal.objective import Objective, squared
from keras_eum._online import caps
from keras_eum._online.policy import Policy, as_float64
from keras_eum._online.state import State
from keras_eum._rows.confusion import Counts, four_cells, in_view, to_shares, total_weight
from keras_eum._statistics.figures import Quantity, quantities, unknown_unless
from keras_eum._statistics.intervals import (
    Approximate,
    Estimate,
    Rate,
    are_lopsided,
    reads_flagged_rows_only,
)
from keras_eum.utilities._rates import FLAGGED_SHARE

_SMOOTHING = 0.5


def of_state(policy: Policy, state: State, confidence: float) -> dict[str, Any]:
    objective, periods = policy.objective, state.periods
    found = _of_counts(objective, state.labelled, state.pending, confidence, policy.decay == 1)
    found["rows"] = state.clock - periods.started if periods else state.clock
    decided, kept = tuple(tf.unstack(state.labelled + state.pending)), caps.kept(objective)
    for name, quantity in quantities(objective).items():
        if any(quantity.limits == [objective.limits[k]] for k in kept):
            # It is kept row by row, so it needs no test.
            rows = tf.reduce_mean(total_weight(_plain(objective, decided)))
            beyond = (found[name]["value"] - quantity.limits[0].bound) * rows - caps.ALLOWANCE
            found[name]["holds"] = as_float64(beyond < 1e-6) + 0 * beyond  # NaN before any row
    if policy.recent_decay:
        recent = _of_counts(
            objective, periods.recent_labelled, periods.recent_pending, confidence, False
        )
        rows = tf.minimum(found["rows"], 1 / (1 - policy.recent_decay))
        found["recent"] = {"rows": rows, **recent}
    return {
        "confidence": tf.constant(confidence, tf.float64),
        "awaiting_labels": state.waiting,
        **found,
    }


def estimate_from(objective: Objective, counts: Counts) -> Estimate:
    return Rate.of(objective, counts) or _linearized(objective, tuple(map(as_float64, counts)))


def _of_counts(
    objective: Objective, labelled: Tensor, pending: Tensor, confidence: float, unfaded: bool
) -> dict[str, Any]:
    known, decided = tuple(tf.unstack(labelled)), tuple(tf.unstack(labelled + pending))
    alike = _labelled_alike(_plain(objective, known), _plain(objective, decided))
    found = {}
    for name, quantity in quantities(objective).items():
        part, view = quantity.objective.unweighted, quantity.objective.view
        needs_labels = part.averaged_rate != FLAGGED_SHARE
        counts, squares, is_known = known if needs_labels else decided, None, alike
        if view:
            squares = in_view(counts, objective.views.index(squared(objective.views[view])))
            own = in_view(known, view)
            is_known &= _labelled_alike(own, in_view(decided, view)) | ~_is_group(own, squares)
        counts = in_view(counts, view) if objective.views else counts
        if reads_flagged_rows_only(part):
            is_known = tf.reduce_sum(_sides(counts)[0]) > 1e-6
        elif not needs_labels:
            is_known = True
        rate = Rate.of(part, counts)
        is_known &= (rate.hits + rate.misses if rate else tf.reduce_sum(counts)) > 0
        figures = _figures(quantity, counts, squares, confidence, unfaded)
        found[name] = unknown_unless(is_known, figures)
    return found


def _plain(objective: Objective, counts: Counts) -> Counts:
    return in_view(counts, 0) if objective.views else counts


def _figures(
    quantity: Quantity, counts: Counts, squares: Counts | None, confidence: float, unfaded: bool
) -> dict[str, Tensor]:
    """`squares` are the counts by squared weights, which for a group are the counts."""
    part = quantity.objective.unweighted
    estimate = estimate_from(part, counts)
    figures = quantity.figures(estimate, confidence, unfaded and isinstance(estimate, Rate))
    if squares is None:
        return figures
    weighted = quantity.figures(_linearized(part, counts, squares), confidence, False)
    is_group = _is_group(counts, squares)
    return {key: tf.where(is_group, one, weighted[key]) for key, one in figures.items()}


def _is_group(counts: Counts, squares: Counts) -> Tensor:
    return tf.reduce_all(tf.stack(counts) == tf.stack(squares))


def _sides(counts: Counts) -> tuple[Tensor, Tensor]:
    tp, fp, fn, tn = four_cells(counts)
    return tp + fp, fn + tn


def _labelled_alike(known: Counts, decided: Counts) -> Tensor:
    """Whether the rows that are not flagged get labels as the flagged ones do."""
    labelled, all_rows = _sides(known), _sides(decided)
    return (tf.reduce_sum(labelled[1]) > 1e-6) & ~are_lopsided(labelled, all_rows)


def _linearized(objective: Objective, counts: Counts, squares: Counts | None = None) -> Approximate:
    """Counts do not show how a row's labels go together, so this allows for the worst."""
    size = 1.0
    if squares is not None:  # of a heavy row
        size = tf.maximum(tf.reduce_max(tf.math.divide_no_nan(squares, counts)), 1e-100)
    smoothed = objective.smoothed(counts, _SMOOTHING * size)
    prices = tf.stack(gradient(lambda at: objective.smooth_value(to_shares(at)), smoothed))
    cells = tf.stack(smoothed)
    axes = None if objective.full_matrix else 0
    prices -= tf.reduce_sum(cells * prices, axes) / tf.reduce_sum(cells, axes)
    spread = cells if squares is None else tf.stack(squares) + _SMOOTHING * size**2
    variances = tf.reduce_sum(spread * prices**2, axes)
    variance = tf.reduce_sum(tf.sqrt(variances)) ** 2
    if objective.budget == 1 and not objective.full_matrix:  # a row touches two classes at most
        variance = tf.minimum(variance, 2 * tf.reduce_sum(variances))
    fall, rise = size * tf.reduce_max(-prices), size * tf.reduce_max(prices)
    value = objective.value(counts)
    return Approximate(value, tf.zeros_like(value), variance, fall, rise, objective.range)
