"""OMMA's calls as pure functions of a state and checked rows."""

from __future__ import annotations

from typing import Any

from keras_eum._backend import Tensor, tf
from keras_eum._gains import Line
from keras_eum._online import candidates, dense
from keras_eum._online.policy import Policy, Walk, countable, doubled
from keras_eum._online.state import State
from keras_eum._rows.requests import Batch


def peek(policy: Policy, state: State, rows: Batch) -> Tensor:
    """Today's rule on every row."""
    return tf.cast(_form(rows).choose(policy, _walk_of(state), rows), tf.float32)


def advance(policy: Policy, state: State, rows: Batch, length: Tensor) -> tuple[Tensor, State]:
    """Decides the first `length` rows in turn. Each is counted, as pending if it has no label."""
    decisions, end = _form(rows).walk(policy, _walk_of(state), rows, length)
    labelled, pending = policy.aged(state.labelled, length), policy.aged(state.pending, length)
    counts, waiting = tf.stack(end.counts), state.waiting
    if rows.labels is None:
        pending, waiting = tf.nn.relu(counts - labelled), waiting + doubled(length)
    elif rows.observed is None:
        labelled = tf.nn.relu(counts - pending)
    else:
        ages = length - 1 - tf.range(tf.shape(rows.p)[0])[:, None]
        observed = doubled(rows.observed) * doubled(ages >= 0)
        weights = observed * policy.fading(tf.nn.relu(ages))
        labelled += _count(policy, rows, rows.labels, decisions, weights)
        pending = tf.nn.relu(counts - labelled)
        waiting += doubled(length) - tf.reduce_sum(_any_label(observed))
    clock = state.clock + doubled(length)
    return decisions, State(labelled, pending, end.offsets, end.multipliers, clock, waiting)


def receipt(policy: Policy, state: State, rows: Batch) -> Tensor:
    """For rows about to be decided: when each was, and as what it was counted."""
    parts = [state.clock + doubled(tf.range(tf.shape(rows.p)[0])[:, None] + 1)]
    if policy.correction_rate:
        parts.append(_form(rows).corrected(policy, state.offsets, rows))
    return tf.concat(parts, axis=-1)


def feedback(policy: Policy, state: State, rows: Batch) -> State:
    """Moves rows from the pending counts to the labelled ones."""
    form = _form(rows)
    p = form.corrected(policy, state.offsets, rows)
    observed = tf.ones_like(p[:, :1]) if rows.observed is None else doubled(rows.observed)
    seen = _any_label(observed)
    # Rows that no `decide` announced, as after a pure call, take their turn on the clock now.
    new_rows = tf.nn.relu(tf.reduce_sum(seen) - state.waiting)
    if rows.decided_at is None:
        ages = tf.cumsum(seen, exclusive=True, reverse=True)
    else:
        ages = tf.nn.relu(state.clock + new_rows - rows.decided_at)
    weights = observed * policy.fading(ages)[:, None]
    counted_as = countable(p if rows.counted_as is None else rows.counted_as)
    labelled = _count(policy, rows, rows.labels, rows.decisions, weights)
    expected = _count(policy, rows, counted_as, rows.decisions, weights)
    offsets = state.offsets
    if policy.correction_rate:
        surprises = (form.by_label(policy, rows, part) for part in policy.surprises(rows, p))
        offsets = policy.next_offsets(offsets, *surprises)
    return State(
        labelled=policy.aged(state.labelled, new_rows) + labelled,
        pending=tf.nn.relu(policy.aged(state.pending, new_rows) - expected),
        offsets=offsets,
        multipliers=policy.next_multipliers(_walk_of(state), new_rows),
        clock=state.clock + new_rows,
        waiting=tf.nn.relu(state.waiting - tf.reduce_sum(seen)),
    )


def utility(policy: Policy, state: State) -> Tensor:
    return policy.objective.value(tuple(tf.unstack(state.labelled)))


def line(policy: Policy, state: State) -> Line:
    """Today's gains, on corrected probabilities."""
    return policy.objective.line(policy.smoothed(_walk_of(state).counts), state.multipliers)


def _form(rows: Batch) -> Any:
    return dense if rows.indices is None else candidates


def _walk_of(state: State) -> Walk:
    counts = tuple(tf.unstack(state.labelled + state.pending))
    return Walk(counts, state.offsets, state.multipliers, state.clock)


def _count(policy: Policy, rows: Batch, *entries: Tensor) -> Tensor:
    return tf.stack(_form(rows).count(policy, rows, *map(doubled, entries)))


def _any_label(observed: Tensor) -> Tensor:
    return doubled(tf.reduce_any(observed > 0, axis=-1))
