"""A cap on the flagged share needs no labels, so it is kept at every row."""

from collections.abc import Callable
from typing import Any

from keras_eum._base.backend import Tensor, tf, when
from keras_eum._goal.objective import Objective
from keras_eum._rows.confusion import Counts
from keras_eum.utilities._rates import FLAGGED_SHARE

# Rows that may be flagged beyond the cap, so that the first rows of a stream can be.
ALLOWANCE = 5.0


def kept(objective: Objective) -> list[int]:
    """The places of the limits that are such caps, if a flag can be withheld."""
    if objective.budget is not None and not objective.is_two_way:
        return []

    def is_flagged_share(part: Objective) -> bool:
        covers_all = objective.budget is None and (part.average or not part.built_in)
        return (part.averaged_rate if covers_all else part.rate) == FLAGGED_SHARE

    pairs = enumerate(objective.bounded)
    return [k for k, (cap, part) in pairs if not cap.is_floor and is_flagged_share(part.unweighted)]


def room(
    objective: Objective, counts: Counts, views: Any, rows: Tensor, fading: Tensor, decay: Tensor
) -> Tensor:
    """How many flags the next row may have, after these counts of rows that now weigh `rows`.

    Under forgetting the allowance is `fading` too, and the cap also holds on the unfaded count.
    """
    tp, fp, fn, tn = counts.cells
    # Feedback without a receipt can make faded counts too large, and a new label too small.
    seen = tf.minimum(tp + fp + fn + tn, rows)
    weight = unit = tf.ones_like(seen)
    if objective.views:
        weight = weight if views is None else views
        seen, unit = seen[:1], counts.mean_weights(weight)
    rooms = []
    for k in kept(objective):
        bound, view = objective.limits[k].bound, objective.parts[1 + k].view
        free = decay * (unit * (bound * seen + ALLOWANCE * fading) - tp - fp) + bound * weight
        if objective.is_two_way:
            column = view if objective.views else -1
            rooms.append(tf.where(weight[column] > 0, free[column] / weight[column], 1))
        else:
            rooms.append(tf.reduce_sum(free))
    return tf.floor(tf.reduce_min(rooms) + 1e-6)


def within(
    objective: Objective, decisions: Tensor, room: Tensor, gains: Callable[[], Tensor]
) -> Tensor:
    """One row's decisions, without the flags that gain least."""
    if objective.is_two_way:
        unflagged = tf.constant([0] if objective.task == "binary" else [1, 0], tf.float64)
        return tf.where(room < 1, unflagged, decisions)

    def trimmed() -> Tensor:
        ranks = tf.argsort(tf.argsort(-gains(), stable=True))
        return decisions * tf.cast(tf.cast(ranks, tf.float64) < room, tf.float64)

    return when(tf.reduce_sum(decisions) > tf.nn.relu(room), trimmed, decisions)
