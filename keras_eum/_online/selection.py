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
# Where flagged rows go without them too, a smaller difference is enough.
_EVEN_COVERAGE = 0.7
# That is judged by about this many of the latest rows with labels, since a source may change.
_MEMORY = 500.0
# Positives that come by themselves are chosen too. Only labels that come mixed end their streak,
# or a nightly batch of the negatives would teach alone.
_STREAK, _LONGEST_STREAK = 20.0, 200.0
# But up to this many may come in a call of their own, once their negatives have followed at once.
_LARGEST_PAIR = 100.0


def tallied(policy: Policy, state: State, rows: Batch, observed: Tensor, sides: Tensor) -> State:
    """`sides` are the flagged and the other entries that the rows bring."""
    labels = as_float64(rows.labels)
    tp = step.sides(policy, labels * rows.decisions, observed)[0]
    positives, negatives = tf.unstack(step.sides(policy, labels, observed))
    heard = tf.stack([tp, sides[0] - tp, positives - tp, sides[1] - positives + tp])
    kept = _MEMORY / (_MEMORY + tf.reduce_sum(step.any_label(observed)))
    heard, backlog = kept * (state.heard + heard), kept * (state.backlog - sides)
    streak = _next_streak(state.streak, positives, negatives, _go_without(heard, backlog))
    return state._replace(heard=heard, backlog=backlog, streak=streak)


def is_selective(policy: Policy, before: State, state: State) -> Tensor:
    """For flagged entries, and for the others. Labels for flagged rows alone mislead nobody."""
    if policy.objective.task == "multiclass" and not policy.objective.is_two_way:
        return tf.constant([False, False])
    tp, fp, fn, tn = tf.unstack(state.heard)
    # Where labels are merely late, one side's backlog grows as the other's shrinks.
    flagged, others = tf.unstack(
        tf.nn.relu(tf.minimum(state.backlog, tf.reduce_sum(state.backlog)))
    )
    alike = tf.math.divide_no_nan(tp + fp, tp + fp + flagged) * (fn + tn + others)
    is_thin = fn + tn + _LEEWAY < _LEAST_COVERAGE * alike
    is_uneven = fn + tn < _EVEN_COVERAGE * alike
    are_reported = (others > _FEWEST_NEGATIVES * fn) & (tn < _FEWEST_NEGATIVES * fn)
    of_all = _go_without(state.heard, state.backlog) & (fp + tn <= _FEWEST_OF_ALL * (tp + fn))
    # Where misses are reported, so are the positives among the flagged rows that nobody reviews.
    are_unreviewed = flagged > _FEWEST_NEGATIVES * (tp + fp)
    hears_misses = (are_reported | is_uneven) & (fn > _FEWEST_OF_ALL * tp)
    is_streak = tf.maximum(before.streak[0], state.streak[0]) >= _STREAK
    of_both = (hears_misses & are_unreviewed) | is_streak
    return tf.stack([of_all, is_thin | are_reported]) | of_both


def _next_streak(stored: Tensor, positives: Tensor, negatives: Tensor, counts: Tensor) -> Tensor:
    was, after_negative, alone = tf.unstack(stored)
    breaks = tf.minimum(positives, negatives + after_negative)
    streak = was + positives * as_float64(counts) - _STREAK * breaks
    streak = tf.clip_by_value(streak, tf.minimum(was, 0), _LONGEST_STREAK)
    ends_pair = (positives == 0) & (negatives >= alone) & (alone > 0) & (was <= alone)
    streak = tf.where(ends_pair & (alone <= _LARGEST_PAIR), -2 * alone, streak)
    after_negative = tf.minimum(negatives + after_negative - breaks, 1)
    return tf.stack([streak, after_negative, positives * as_float64(negatives == 0)])


def _go_without(heard: Tensor, backlog: Tensor) -> Tensor:
    return tf.reduce_sum(backlog) > _FEWEST_NEGATIVES * tf.reduce_sum(heard[::2])
