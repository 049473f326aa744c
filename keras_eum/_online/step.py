"""OMMA's calls as pure functions of a state and checked rows."""

from typing import Any

from keras_eum._base.backend import Tensor, tf
from keras_eum._goal.gains import Line
from keras_eum._online import candidates, dense
from keras_eum._online.policy import Policy, Walk, as_float64, countable
from keras_eum._online.requests import Batch
from keras_eum._online.state import State
from keras_eum._rows.confusion import Counts


def peek(policy: Policy, state: State, rows: Batch) -> Tensor:
    """Today's rule on every row."""
    return tf.cast(_form(rows).choose(policy, Walk.of(state), rows), tf.float32)


def advance(policy: Policy, state: State, rows: Batch, length: Tensor) -> tuple[Tensor, State]:
    """Decides the first `length` rows in turn. Each is counted, as pending if it has no label."""
    decisions, end = _form(rows).walker(policy, rows)(policy, Walk.of(state), rows, length)
    labelled, pending = policy.aged(state.labelled, length), policy.aged(state.pending, length)
    counts, waiting = tf.stack(end.counts), state.waiting
    periods = _aged(policy, state.periods, length)
    counts = counts - periods.earlier if periods else counts

    def counts_where(shown: Tensor, targets: Tensor, policy: Policy) -> Tensor:
        weights = shown * as_float64(ages >= 0) * policy.fading(tf.nn.relu(ages))
        return _count(policy, rows, targets, decisions, weights)

    if rows.observed is not None or policy.counts_recent:
        ages = length - 1 - tf.range(tf.shape(rows.p)[0])[:, None]
        observed = as_float64(rows.labels is not None if rows.observed is None else rows.observed)
    if rows.labels is None:
        pending, waiting = tf.nn.relu(counts - labelled), waiting + as_float64(length)
    elif rows.observed is None:
        labelled = tf.nn.relu(counts - pending)
    else:
        labelled += counts_where(observed, rows.labels, policy)
        pending = tf.nn.relu(counts - labelled)
        waiting += as_float64(length) - tf.reduce_sum(_any_label(observed * as_float64(ages >= 0)))
    if policy.counts_recent:
        recent, p = _recent(policy), policy.corrected(rows, state.offsets)
        known = 0 if rows.labels is None else counts_where(observed, rows.labels, recent)
        periods = periods._replace(
            recent_labelled=recent.aged(periods.recent_labelled, length) + known,
            recent_pending=recent.aged(periods.recent_pending, length)
            + counts_where(1 - observed, p, recent),
        )
    clock = state.clock + as_float64(length)
    return decisions, State(
        labelled, pending, end.offsets, end.multipliers, clock, waiting, periods
    )


def receipt(policy: Policy, state: State, rows: Batch) -> Tensor:
    """For rows about to be decided: when each was, and as what it was counted."""
    parts = [state.clock + as_float64(tf.range(tf.shape(rows.p)[0])[:, None] + 1)]
    if policy.corrects:
        parts.append(policy.corrected(rows, state.offsets))
    return tf.concat(parts, axis=-1)


def feedback(policy: Policy, state: State, rows: Batch) -> State:
    """Moves rows from the pending counts to the labelled ones."""
    p = policy.corrected(rows, state.offsets)
    observed = tf.ones_like(p[:, :1]) if rows.observed is None else as_float64(rows.observed)
    if state.periods and rows.decided_at is not None:
        observed *= as_float64(rows.decided_at > state.periods.started)[:, None]
    seen = _any_label(observed)
    # Rows that no `decide` announced, as after a pure call, take their turn on the clock now.
    new_rows = tf.nn.relu(tf.reduce_sum(seen) - state.waiting)
    if rows.decided_at is None:
        ages = tf.cumsum(seen, exclusive=True, reverse=True)
        # Old rows that passed for the latest would hide a recent fall.
        recent_ages = state.waiting + new_rows - tf.cumsum(seen)
    else:
        ages = recent_ages = tf.nn.relu(state.clock + new_rows - rows.decided_at)
    counted_as = countable(p if rows.counted_as is None else rows.counted_as)

    def moved(policy: Policy, ages: Tensor, labelled: Tensor, pending: Tensor) -> Any:
        weights = observed * policy.fading(ages)[:, None]
        known = _count(policy, rows, rows.labels, rows.decisions, weights)
        expected = _count(policy, rows, counted_as, rows.decisions, weights)
        labelled, pending = policy.aged(labelled, new_rows), policy.aged(pending, new_rows)
        return labelled + known, tf.nn.relu(pending - expected), expected

    labelled, pending, expected = moved(policy, ages, state.labelled, state.pending)
    periods = _aged(policy, state.periods, new_rows)
    if policy.counts_recent:
        recent = moved(
            _recent(policy), recent_ages, periods.recent_labelled, periods.recent_pending
        )
        periods = periods._replace(recent_labelled=recent[0], recent_pending=recent[1])
    new = state._replace(
        labelled=labelled, pending=pending, clock=state.clock + new_rows, periods=periods
    )
    new = new._replace(waiting=tf.nn.relu(state.waiting - tf.reduce_sum(seen)))
    if policy.corrects:
        # The errors of the model before say nothing about this one's.
        at, by_label = rows.decided_at, _form(rows).by_label
        own = 1.0 if at is None else as_float64(at > periods.changed)[:, None]
        surprises = (by_label(policy, rows, own * one) for one in policy.surprises(rows, p))
        new = new._replace(offsets=policy.next_offsets(state.offsets, *surprises))
    if policy.objective.limits:
        labels, start, end = tf.reduce_sum(seen), Walk.of(state), Walk.of(new)
        added = Counts.unstacked(expected * tf.math.divide_no_nan(new_rows, labels))
        multipliers = policy.next_multipliers(start, end, added, added, new_rows, labels)
        new = new._replace(multipliers=multipliers)
    return new


def utility(policy: Policy, state: State) -> Tensor:
    return policy.objective.value(Counts.unstacked(state.labelled))


def line(policy: Policy, state: State) -> Line:
    """Today's gains, on corrected probabilities."""
    return policy.objective.line(policy.smoothed(Walk.of(state).counts), state.multipliers)


def _form(rows: Batch) -> Any:
    return dense if rows.indices is None else candidates


def _aged(policy: Policy, periods: Any, rows: Tensor) -> Any:
    return periods and periods._replace(earlier=policy.aged(periods.earlier, rows))


def _recent(policy: Policy) -> Policy:
    return policy._replace(decay=policy.recent_decay)


def _count(policy: Policy, rows: Batch, *entries: Tensor) -> Tensor:
    return tf.stack(_form(rows).count(policy, rows, *map(as_float64, entries)))


def _any_label(observed: Tensor) -> Tensor:
    return as_float64(tf.reduce_any(observed > 0, axis=-1))
