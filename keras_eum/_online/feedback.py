"""Late labels: they move rows from the pending counts to the labelled ones, and calibrate."""

import numpy as np

from keras_eum._base.backend import Tensor, after, tf
from keras_eum._online import calibration, mixing, outliers, repeats, selection, step
from keras_eum._online.policy import Policy, Walk, as_float64, countable
from keras_eum._online.requests import Batch
from keras_eum._online.state import State
from keras_eum._rows.confusion import Counts


def feedback(policy: Policy, state: State, rows: Batch) -> State:
    start, has_receipts = state, rows.receipt is not None
    if has_receipts:
        rows, is_first, answered = repeats.unrepeated(state, rows)
    shown = tf.ones([tf.shape(rows.p)[0], 1]) if rows.observed is None else rows.observed
    shown = observed = as_float64(shown)
    if has_receipts:
        decided_at = repeats.decided_at(rows.receipt)
        observed *= as_float64(decided_at > state.started)[:, None]
    seen = step.any_label(observed)
    labels = tf.reduce_sum(seen)
    # Rows that no `decide` announced, as after a pure call, take their turn on the clock now.
    is_unannounced = (state.announced == 0) & (not has_receipts)
    new_rows = tf.where(is_unannounced, tf.nn.relu(labels - state.waiting), 0)
    state = step.aged(policy, state, new_rows)._replace(unannounced=state.unannounced + new_rows)
    if has_receipts:
        ages = recent_ages = state.clock - decided_at
        late = tf.reduce_sum((step.any_label(shown) - seen) * is_first)
        state = state._replace(forgotten=tf.nn.relu(state.forgotten - late))
    else:
        ages = tf.cumsum(seen, exclusive=True, reverse=True)
        # Old rows that passed for the latest would hide a recent fall.
        recent_ages = tf.nn.relu(state.waiting + new_rows - tf.cumsum(seen))

    def counts_of(policy: Policy, rows: Batch, ages: Tensor, targets: Tensor) -> Tensor:
        weights = observed * policy.fading(ages)[:, None]
        return step.count(policy, rows, targets, rows.decisions, weights)

    def both(policy: Policy, rows: Batch, ages: Tensor) -> list[Tensor]:
        return [counts_of(policy, rows, ages, one) for one in (rows.labels, countable(rows.p))]

    known, implied = both(policy, rows, ages)
    if not has_receipts:
        takes_all = tf.reduce_all(abs(implied - state.pending) <= 1e-6 * (1 + implied))
        answered = repeats.check_new_call(start, rows, takes_all)
    sides = step.sides(policy, rows.decisions, observed)
    sides = after([repeats.check_awaited(state, sides, is_unannounced)], sides)
    state = state._replace(answered=answered, awaiting=tf.nn.relu(state.awaiting - sides))
    state = selection.tallied(policy, state, rows, observed, sides)
    is_selective = selection.is_selective(policy, start, state)
    if policy.counts_recent:
        lately, taken = both(step.recent(policy), rows, recent_ages)
        state = state._replace(
            recent_labelled=state.recent_labelled + lately,
            recent_pending=tf.nn.relu(state.recent_pending - taken),
        )
    cut = rows._replace(
        views=outliers.cut_down(policy.objective, Walk.of(start).counts, rows.views)
    )
    priced = [known, implied] if rows.views is None else both(policy, cut, ages)
    state = _moved(policy, state, [known, implied], priced, is_selective)
    firsts = tf.reduce_sum(seen * is_first) if has_receipts else labels
    state = state._replace(waiting=tf.nn.relu(state.waiting - firsts))
    if policy.objective.limits:
        q = countable(calibration.applied(policy.objective.task, state.line, rows))
        new = counts_of(policy, cut, ages, q) * tf.math.divide_no_nan(new_rows, labels)
        added = Counts.unstacked(new)
        end = policy.steered(Walk.of(start), Walk.of(state), added, added, new_rows, labels)
        state = state._replace(multipliers=end.multipliers, pivots=end.pivots)
    if not policy.layout.calibrates:
        return state
    if has_receipts:  # the errors of the model before say nothing about this one's
        shown *= as_float64(decided_at > state.changed)[:, None]
    flagged = rows.decisions[:, -1:] if policy.objective.is_two_way else rows.decisions
    teaches = tf.where(
        tf.where(flagged > 0, *tf.unstack(is_selective)), tf.zeros_like(shown), shown
    )
    task, rate, length = policy.objective.task, policy.correction_rate, tf.shape(rows.p)[0]
    parts = {"p": rows.p, "labels": rows.labels, "observed": teaches}
    if rows.indices is None and rows.p.shape[0] != 1:
        parts = mixing.mixed(mixing.are_sorted(rows.labels), parts)
    rows = rows._replace(**parts)
    return calibration.learned(task, rate, state, rows, length, keeps_rows=False)[1]


def relabel(policy: Policy, state: State, rows: Batch, before: Batch) -> State:
    """Only the counts change: whether the old label taught the calibration is not known."""
    decided_at = repeats.decided_at(rows.receipt)
    weights = as_float64(decided_at > state.started)[:, None]
    weights *= 1 if before.observed is None else as_float64(before.observed)

    def corrected(counts: Tensor, policy: Policy, views: Tensor) -> Tensor:
        faded = weights * policy.fading(state.clock - decided_at)[:, None]
        new, old = (
            step.count(policy, one._replace(views=views), one.labels, one.decisions, faded)
            for one in (rows, before)
        )
        return tf.nn.relu(counts + new - old)

    cut = outliers.cut_down(policy.objective, Walk.of(state).counts, rows.views)
    if policy.counts_recent:
        lately = corrected(state.recent_labelled, step.recent(policy), rows.views)
        state = state._replace(recent_labelled=lately)
    return state._replace(
        labelled=corrected(state.labelled, policy, rows.views),
        basis=corrected(state.basis, policy, cut),
    )


def _moved(
    policy: Policy,
    state: State,
    counts: list[Tensor],
    priced: list[Tensor],
    is_selective: Tensor,
) -> State:
    """`counts` are the rows' by their labels and by their probabilities; `priced`, cut down."""
    known, implied = counts
    pending = tf.nn.relu(state.pending - implied)
    # Rounded probabilities may take too much of one cell, but each side loses just its rows.
    pending *= tf.math.divide_no_nan(tf.nn.relu(_side(state.pending - implied)), _side(pending))
    taken = state.pending - pending
    # How a row was calibrated is not kept, so it takes its share of what its side was adjusted by.
    undone = state.adjustment * tf.math.divide_no_nan(_side(taken), _side(state.pending))
    surprise = priced[0] - undone
    surprise -= (
        priced[1] * tf.math.divide_no_nan(taken, implied) if policy.objective.views else taken
    )
    adjustment = state.adjustment - undone
    objective = policy.objective
    if objective.task != "multiclass" or objective.is_two_way:
        # Where only positives are reported, each is one of those that the waiting rows stand for.
        columns = slice(-1 if objective.task == "multiclass" else 0, None)
        excess, left = (
            tf.stack(Counts.unstacked(one).cells)[::2, columns]
            for one in (surprise, pending + adjustment)
        )
        foreseen = tf.where(is_selective[:, None], tf.nn.relu(tf.minimum(excess, left)), 0)
        cells = tf.repeat(foreseen, 2, axis=0) * np.array([[-1.0], [1.0], [-1.0], [1.0]])
        change = tf.stack(objective.from_cells(cells)) if objective.task == "multiclass" else cells
        surprise, adjustment = surprise + change, adjustment + change
    basis = tf.nn.relu(state.basis + surprise)
    return state._replace(
        labelled=state.labelled + known, pending=pending, adjustment=adjustment, basis=basis
    )


def _side(counts: Tensor) -> Tensor:
    """For each cell, the weight of all rows with its decision."""
    if counts.shape[0] == 1:
        return tf.reduce_sum(counts, axis=1, keepdims=True)
    return counts + tf.gather(counts, [1, 0, 3, 2])
