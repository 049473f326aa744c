"""Whether the rows that get labels are chosen by their outcome, as chargebacks are."""

from keras_eum._base.backend import Tensor, tf
from keras_eum._online import step
from keras_eum._online.policy import Policy, as_float64
from keras_eum._online.requests import Batch
from keras_eum._online.state import State

# They are if negatives are this rare while rows go without: among unflagged rows, or among all.
_FEWEST_NEGATIVES, _FEWEST_OF_ALL = 0.1, 0.03
# They may be if unflagged rows get them less than this often beside flagged ones, beyond some rows.
_LEAST_COVERAGE, _LEEWAY = 0.5, 10.0
# That is judged by about this many of the latest rows with labels, since a source may change.
_MEMORY = 500.0
# Positives that come by themselves are chosen too. Only labels that come mixed end their streak,
# or a nightly batch of the negatives would teach alone.
_STREAK, _LONGEST_STREAK = 20.0, 200.0


def tallied(policy: Policy, state: State, rows: Batch, observed: Tensor) -> State:
    labels = as_float64(rows.labels)
    sides = step.sides(policy, rows.decisions, observed)
    tp = step.sides(policy, labels * rows.decisions, observed)[0]
    positives, negatives = tf.unstack(step.sides(policy, labels, observed))
    heard = tf.stack([tp, sides[0] - tp, positives - tp, sides[1] - positives + tp])
    kept = _MEMORY / (_MEMORY + tf.reduce_sum(step.any_label(observed)))
    heard, backlog = kept * (state.heard + heard), kept * (state.backlog - sides)
    streak, after_negative = tf.unstack(state.streak)
    breaks = tf.minimum(positives, negatives + after_negative)
    streak += positives * as_float64(_go_without(heard, backlog)) - _STREAK * breaks
    after_negative = tf.minimum(negatives + after_negative - breaks, 1)
    streak = tf.stack([tf.clip_by_value(streak, 0, _LONGEST_STREAK), after_negative])
    return state._replace(heard=heard, backlog=backlog, streak=streak)


def is_selective(policy: Policy, state: State) -> Tensor:
    """For flagged entries, and for the others. Labels for flagged rows alone mislead nobody."""
    if policy.objective.task == "multiclass" and not policy.objective.is_two_way:
        return tf.constant([False, False])
    tp, fp, fn, tn = tf.unstack(state.heard)
    # Where labels are merely late, one side's backlog grows as the other's shrinks.
    flagged, others = tf.unstack(
        tf.nn.relu(tf.minimum(state.backlog, tf.reduce_sum(state.backlog)))
    )
    coverage = tf.math.divide_no_nan(tp + fp, tp + fp + flagged)
    is_thin = fn + tn + _LEEWAY < _LEAST_COVERAGE * coverage * (fn + tn + others)
    are_reported = (others > _FEWEST_NEGATIVES * fn) & (tn < _FEWEST_NEGATIVES * fn)
    of_flagged = _go_without(state.heard, state.backlog) & (fp + tn <= _FEWEST_OF_ALL * (tp + fn))
    # Where misses are reported, so are the positives among the flagged rows that nobody reviews.
    are_unreviewed = flagged > _FEWEST_NEGATIVES * fp + _LEEWAY
    of_flagged |= are_reported & (fn > _FEWEST_OF_ALL * tp) & are_unreviewed
    return tf.stack([of_flagged, is_thin | are_reported]) | (state.streak[0] >= _STREAK)


def _go_without(heard: Tensor, backlog: Tensor) -> Tensor:
    return tf.reduce_sum(backlog) > _FEWEST_NEGATIVES * tf.reduce_sum(heard[::2])
