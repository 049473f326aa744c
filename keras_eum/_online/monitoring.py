"""A stream's report, from its counts alone and in a graph, so that an export gives it too."""

from typing import Any, NamedTuple

import numpy as np

from keras_eum._base.backend import Tensor, gradient, tf
from keras_eum._goal.objective import Objective, squared
from keras_eum._online import caps, drift
from keras_eum._online.budget import Budget
from keras_eum._online.policy import Policy, as_float64
from keras_eum._online.state import State
from keras_eum._rows.confusion import Counts
from keras_eum._statistics import intervals
from keras_eum._statistics.figures import Evidence, Report, figures_of, quantities
from keras_eum._statistics.intervals import Approximate, Estimate, Rate
from keras_eum.utilities._rates import FLAGGED_SHARE

# Jeffreys's prior, which gives an empty cell a variance.
_HALF_A_ROW = 0.5
_UNKNOWN = (
    "A figure is unknown while it has no rows to count, or while flagged and other rows have "
    "labels at different rates. If late labels will not even that out, label a random sample of "
    "the rows, and pass it to `keras_eum.report`."
)
_FADED = "`half_life` makes old rows count less in these figures."
_NO_RECENT = "`recent_rows` would show the latest rows apart."
_UNSPENT = (
    "{:,.0f} of the {:,.0f} flags allowed are unspent. The other rows would harm the goal, or "
    "came while no flags were left."
)
_MOVED = "The mean score{} has moved from {:.3g} in the warm start to {:.3g} lately."
_MUCH_UNSPENT = 0.2


class _GroupOrAmount(NamedTuple):
    """Only the counts show which a weight is, so a graph holds the estimates for both."""

    is_group: Tensor
    of_group: Estimate
    of_amount: Estimate

    @property
    def value(self) -> Tensor:
        return tf.where(self.is_group, self.of_group.value, self.of_amount.value)

    def limits(self, risk: float) -> Any:
        both = self.of_group.limits(risk), self.of_amount.limits(risk)
        return tf.unstack(tf.where(self.is_group, *both))


def report_of(policy: Policy, state: State, confidence: float, *, by_label: bool) -> Report:
    found = figures(policy, state, confidence)
    each = [one for one in found.values() if isinstance(one, dict)]
    notes = [_UNKNOWN] * any(np.isnan(one.get("value", 0)) for one in each)
    notes += [_FADED] * policy.forgets + [_NO_RECENT] * (not policy.counts_recent)
    for one in each:
        if (unspent := float(one.get("unspent", 0))) > _MUCH_UNSPENT * float(one.get("allowed", 0)):
            notes += [_UNSPENT.format(unspent, float(one["allowed"]))] * (
                unspent > 2 * caps.ALLOWANCE
            )
    if (scores := found["scores"])["moved"] == 1:
        whose = f" of label {float(scores['label']):.0f}" * (policy.layout.outputs > 1)
        notes.append(_MOVED.format(whose, float(scores["warm_mean"]), float(scores["recent_mean"])))
    return Report(found | ({"labels": _by_label(policy, state)} if by_label else {}), notes)


def figures(policy: Policy, state: State, confidence: float) -> dict[str, Any]:
    objective = policy.objective
    found = _of_counts(objective, state.labelled, state.pending, confidence, not policy.forgets)
    found["rows"] = state.clock - state.started
    decided, expected = Counts.unstacked(state.labelled + state.pending), _expected(state)
    for name, quantity in quantities(objective).items():
        part, own = quantity.objective, found[name]
        has_rows = tf.reduce_sum(_in_own_view(part, expected)) > 0
        own["expected"] = tf.where(has_rows, part.value(expected), np.nan)
        needs_labels = part.unweighted.averaged_rate != FLAGGED_SHARE
        counts = Counts.unstacked(state.labelled) if needs_labels else decided
        if (kind := part.unweighted.rate) is not None and not kind.doubles_hits:
            cells = _in_own_view(part, counts)[:, -1]
            own["count"], own["out_of"] = (
                sum(cells[i] for i in one) for one in (kind.hits, kind.among)
            )
        if any(quantity.limits == [objective.limits[k]] for k in policy.caps):
            # It is kept row by row, so it needs no test.
            bound, rows = quantity.limits[0].bound, tf.reduce_mean(_plain(objective, decided).total)
            beyond = (own["value"] - bound) * rows - caps.ALLOWANCE
            own["holds"] = as_float64(beyond < 1e-6) + 0 * beyond  # NaN before any row
            cells = _in_own_view(part, decided)[:, -1 if objective.is_two_way else 0 :]
            own["allowed"] = bound * tf.reduce_sum(cells)
            own["unspent"] = tf.nn.relu(own["allowed"] - tf.reduce_sum(cells[:2]))
    if policy.counts_recent:
        lately = state.recent_labelled, state.recent_pending
        rows = tf.minimum(found["rows"], 1 / (1 - policy.recent_decay))
        found["recent"] = {"rows": rows, **_of_counts(objective, *lately, confidence, False)}
    if policy.has_budget:
        found["budget"] = Budget.of(state).figures(policy.flags_per_period)
    own = {"confidence": tf.constant(confidence, tf.float64), "awaiting_labels": state.waiting}
    return own | found | {"scores": drift.figures(state.scores)}


def _expected(state: State) -> Counts:
    """Of all rows, with calibrated probabilities for the labels that have not come."""
    return Counts.unstacked(state.labelled + tf.nn.relu(state.pending + state.adjustment))


def _by_label(policy: Policy, state: State) -> dict[str, Any]:
    known, decided = (
        Counts(np.asarray(one)) for one in (state.labelled, state.labelled + state.pending)
    )
    own = known, decided, Counts(np.asarray(_expected(state)))
    known, decided, expected = (_plain(policy.objective, one).cells for one in own)

    def rates(cells: Counts) -> dict[str, np.ndarray]:
        tp, fp, fn, _ = cells
        with np.errstate(invalid="ignore"):
            return {
                "precision": tp / (tp + fp),
                "recall": tp / (tp + fn),
                "f1": 2 * tp / (2 * tp + fp + fn),
            }

    columns = {"flagged": decided[0] + decided[1], "positives": known[0] + known[2], **rates(known)}
    if not _labelled_alike(known, decided):
        columns |= dict.fromkeys(("recall", "f1"), np.nan * known[0])
    columns |= {f"expected_{name}": one for name, one in rates(expected).items()}
    return {str(j): {name: one[j] for name, one in columns.items()} for j in range(len(known[0]))}


def estimate_from(objective: Objective, counts: Counts) -> Estimate:
    return Rate.of(objective, counts) or _linearized(objective, counts.map(as_float64))


def _of_counts(
    objective: Objective, labelled: Tensor, pending: Tensor, confidence: float, unfaded: bool
) -> dict[str, Any]:
    known, decided = Counts.unstacked(labelled), Counts.unstacked(labelled + pending)
    alike = _labelled_alike(_plain(objective, known), _plain(objective, decided))

    def evidence_for(weighted: Objective) -> Evidence:
        part, view, is_known = weighted.unweighted, weighted.view, alike
        needs_labels = part.averaged_rate != FLAGGED_SHARE
        each_view = known if needs_labels else decided
        counts = each_view.in_view(view) if objective.views else each_view
        estimate: Any = estimate_from(part, counts)
        rows = estimate.hits + estimate.misses if isinstance(estimate, Rate) else sum(counts)
        is_exact = as_float64(unfaded and isinstance(estimate, Rate))
        if view:
            squares = each_view.in_view(objective.views.index(squared(objective.views[view])))
            own = known.in_view(view)
            is_known &= _labelled_alike(own, decided.in_view(view)) | ~_is_group(own, squares)
            is_group = _is_group(counts, squares)
            estimate = _GroupOrAmount(is_group, estimate, _linearized(part, counts, squares))
            is_exact *= as_float64(is_group)
        if intervals.reads_flagged_rows_only(part):
            is_known = tf.reduce_sum(_sides(counts)[0]) > 1e-6
        elif not needs_labels:
            is_known = True
        return Evidence(estimate, is_exact, is_known & (tf.reduce_sum(rows) > 0))

    return figures_of(objective, confidence, evidence_for)


def _plain(objective: Objective, counts: Counts) -> Counts:
    return counts.in_view(0) if objective.views else counts


def _in_own_view(part: Objective, counts: Counts) -> Tensor:
    """As stacked cells."""
    return tf.stack((counts.in_view(part.view) if part.views else counts).cells)


def _is_group(counts: Counts, squares: Counts) -> Tensor:
    """Weights of 0 and 1 are their own squares."""
    return tf.reduce_all(abs(tf.stack(counts) - tf.stack(squares)) <= 1e-12 * tf.stack(counts))


def _sides(counts: Counts) -> tuple[Tensor, Tensor]:
    tp, fp, fn, tn = counts.cells
    return tp + fp, fn + tn


def _labelled_alike(known: Counts, decided: Counts) -> Tensor:
    """Whether the rows that are not flagged get labels as the flagged ones do."""
    labelled, all_rows = _sides(known), _sides(decided)
    return (tf.reduce_sum(labelled[1]) > 1e-6) & ~intervals.are_lopsided(labelled, all_rows)


def _linearized(objective: Objective, counts: Counts, squares: Counts | None = None) -> Approximate:
    """Counts do not show how a row's labels go together, so this allows for the worst."""
    size = 1.0
    if squares is not None:  # of a heavy row
        size = tf.maximum(tf.reduce_max(tf.math.divide_no_nan(squares, counts)), 1e-100)
    smoothed = objective.smoothed(counts, _HALF_A_ROW * size)
    prices = tf.stack(gradient(lambda at: objective.smooth_value(at.shares), smoothed))
    cells = tf.stack(smoothed)
    axes = None if objective.full_matrix else 0
    prices -= tf.reduce_sum(cells * prices, axes) / tf.reduce_sum(cells, axes)
    spread = cells if squares is None else tf.stack(squares) + _HALF_A_ROW * size**2
    variances = tf.reduce_sum(spread * prices**2, axes)
    variance = tf.reduce_sum(tf.sqrt(variances)) ** 2
    if objective.budget == 1 and not objective.full_matrix:  # a row touches two classes at most
        variance = tf.minimum(variance, 2 * tf.reduce_sum(variances))
    fall, rise = size * tf.reduce_max(-prices), size * tf.reduce_max(prices)
    value = objective.value(counts)
    return Approximate(value, tf.zeros_like(value), variance, fall, rise, objective.range)
