"""Deciding, as pure functions of a state and checked rows."""

from typing import Any

import numpy as np

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, tf
from keras_eum._online import calibration, candidates, dense, drift, outliers
from keras_eum._online.policy import Policy, Walk, as_float64, countable
from keras_eum._online.requests import Batch
from keras_eum._online.state import FADING, RECENT, State
from keras_eum._rows.confusion import Counts

# A rule heeds its bounds once it has seen this many positives, and rows for as many capped flags.
_FEWEST_EVENTS = 10


def peek(policy: Policy, state: State, rows: Batch) -> Tensor:
    """Today's rule on every row."""
    rows = rows._replace(p=calibration.applied(policy.objective.task, state.line, rows))
    return tf.cast(_form(rows).choose(policy, Walk.of(state), rows), tf.float32)


def check_settled(policy: Policy, state: State) -> Tensor:
    """A new layer's rule is that of its objective alone, which may be to flag every row."""
    if policy.has_budget:
        problem = "A call that counts nothing cannot keep `flags_per_period`"
        remedy = "Call `decide` with `period`, or pass `stateful=True`."
        return require(state.clock < 0, 0 * state.clock + policy.flags_per_period, problem, remedy)
    objective, counts = policy.objective, Counts.unstacked(state.basis).cells
    tp, _, fn, _ = (
        one[-1 if objective.is_two_way and not objective.views else 0 :] for one in counts
    )
    events = (tp + fn)[0] if objective.views else tf.reduce_sum(tp + fn)
    rows = tf.reduce_sum(tf.stack(counts)[:, 0])
    if policy.caps:
        flags = rows * (1 if objective.is_two_way else objective.num_labels)
        events = tf.minimum(events, flags * tf.reduce_min(tf.gather(objective.bounds, policy.caps)))
    if policy.forgets:  # which keeps the counts small, however many rows there have been
        events *= tf.maximum((state.clock - state.changed) / tf.maximum(rows, 1), 1)
    is_settled = events >= _FEWEST_EVENTS
    problem = "OMMA has seen too few rows for a rule that keeps its bounds without counting"
    remedy = "Call `decide`, or pass `stateful=True`; or first `replay` some held-out rows."
    return require(is_settled, state.clock, problem, remedy)


def advance(policy: Policy, state: State, rows: Batch, length: Tensor) -> tuple[Tensor, State]:
    """Decides the first `length` rows in turn. Each is counted, as pending if it has no label."""
    task, start, seen = policy.objective.task, state, as_float64(length)
    if not policy.layout.calibrates:
        q = rows.p
    elif rows.labels is None:
        q = calibration.applied(task, state.line, rows)
    else:
        rate = policy.correction_rate
        q, state = calibration.learned(task, rate, state, rows, length, keeps_rows=True)
    walked = rows._replace(p=q, scores=rows.p if policy.has_budget else None)
    decisions, end = _form(rows).walker(policy, rows)(policy, Walk.of(state), walked, length)
    state = aged(policy, state, seen)
    added = tf.stack(end.counts) - state.basis
    own = {name: getattr(end, name) for name in policy.changing}
    state = state._replace(basis=tf.stack(end.counts), **own)
    ages = length - 1 - tf.range(tf.shape(rows.p)[0])[:, None]
    is_row = as_float64(ages >= 0)
    state = state._replace(scores=drift.with_rows(state.scores, rows, ages))

    def counts_of(targets: Tensor, shown: Tensor, policy: Policy, rows: Batch = rows) -> Tensor:
        return count(policy, rows, targets, decisions, shown * policy.fading(tf.nn.relu(ages)))

    unseen, known = is_row, 0.0
    if rows.labels is not None:
        observed = is_row if rows.observed is None else is_row * as_float64(rows.observed)
        is_all = rows.observed is None and rows.views is None
        known = added if is_all else counts_of(rows.labels, observed, policy)
        state, unseen = (
            state._replace(labelled=tf.nn.relu(state.labelled + known)),
            is_row - observed,
        )
        if policy.counts_recent:
            lately = counts_of(rows.labels, observed, recent(policy))
            state = state._replace(recent_labelled=state.recent_labelled + lately)
        if rows.observed is None:
            return decisions, state
    p, adjustment = countable(rows.p), 0.0
    is_plain = rows.views is None and not policy.layout.calibrates
    pending = added - known if is_plain else counts_of(p, unseen, policy)
    if policy.layout.calibrates and rows.views is None:
        adjustment = added - known - pending
    elif policy.layout.calibrates:
        cut = rows._replace(views=outliers.cut_down(policy.objective, end.counts, rows.views))
        adjustment = counts_of(countable(q), unseen, policy, cut) - counts_of(
            p, unseen, policy, cut
        )
    if policy.counts_recent:
        lately = counts_of(p, unseen, recent(policy))
        state = state._replace(recent_pending=state.recent_pending + lately)
    is_decide, unheard = rows.labels is None, sides(policy, as_float64(decisions), unseen)
    return decisions, state._replace(
        pending=tf.nn.relu(state.pending + pending),
        adjustment=state.adjustment + adjustment,
        waiting=start.waiting + seen - (0 if is_decide else tf.reduce_sum(any_label(observed))),
        announced=start.announced + seen * is_decide,
        awaiting=start.awaiting + unheard,
        backlog=start.backlog + unheard,
    )


def noted(policy: Policy, state: State, rows: Batch) -> State:
    """With rows that another rule has decided, for a policy without options."""
    size = tf.shape(rows.p)[0]
    shown, seen = tf.ones([size, 1], tf.float64), as_float64(size)
    pending = count(policy, rows, countable(rows.p), rows.decisions, shown)
    unheard = sides(policy, rows.decisions, shown)
    added = dict.fromkeys(("clock", "waiting", "announced"), seen)
    added |= {"pending": pending, "basis": pending, "awaiting": unheard, "backlog": unheard}
    return state._replace(**{name: getattr(state, name) + one for name, one in added.items()})


def aged(policy: Policy, state: State, rows: Tensor) -> State:
    """That many rows later."""
    state = state._replace(clock=state.clock + rows)
    for own, names in ((policy, FADING), (recent(policy), RECENT)):
        if own.forgets:
            factor = own.fading(rows)
            state = state._replace(**{name: factor * getattr(state, name) for name in names})
    return state


def utility(policy: Policy, state: State) -> Tensor:
    return policy.objective.value(Counts.unstacked(state.labelled))


def recent(policy: Policy) -> Policy:
    return policy._replace(decay=policy.recent_decay)


def count(policy: Policy, rows: Batch, *entries: Tensor) -> Tensor:
    """`entries` are the labels, the decisions and the weights."""
    return tf.stack(_form(rows).count(policy, rows, *map(as_float64, entries)))


def sides(policy: Policy, marks: Tensor, shown: Tensor) -> Tensor:
    """How many of the entries shown are marked, and how many not. Two classes are one entry."""
    objective = policy.objective
    if objective.is_two_way:
        marks, shown = marks[:, -1:], shown[:, -1:]
    entries = 1 if objective.is_two_way or shown.shape[1] > 1 else objective.num_labels
    return tf.reduce_sum(marks * shown) * np.array([1, -1]) + tf.reduce_sum(shown) * [0, entries]


def any_label(observed: Tensor) -> Tensor:
    return as_float64(tf.reduce_any(observed > 0, axis=-1))


def _form(rows: Batch) -> Any:
    return dense if rows.indices is None else candidates
