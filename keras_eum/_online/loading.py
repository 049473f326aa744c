"""A stored state on its way into a layer or an export: checked, and brought up to date."""

from __future__ import annotations

import numpy as np

from keras_eum import _stored
from keras_eum._base.backend import Tensor, tf
from keras_eum._base.warn import warn
from keras_eum._online.policy import Policy, Walk
from keras_eum._online.steering import Steered

# In units of a bound's scale: 0.2 for a floor of 0.9, and 0.04 for a cap of 0.02.
_FAR_OFF = 2.0
_FEWEST_ROWS_IN_DEBT = 100


def loaded(policy: Policy, stored: Tensor) -> Tensor:
    layout = policy.layout
    vector = tf.convert_to_tensor(layout.adopt("state", stored))
    is_marked, vector = layout.is_marked(vector), layout.marked(vector)
    if not policy.objective.limits:
        return vector
    state = layout.unpack(vector)
    if tf.executing_eagerly() and not is_marked:
        _warn_if_in_debt(policy, Walk.of(state))
    if not isinstance(policy.objective, Steered):
        return vector
    counts = policy.smoothed(Walk.of(state).counts)
    upgraded = _stored.steered_multipliers(policy.objective, counts, state.multipliers)
    multipliers = tf.where(is_marked, state.multipliers, upgraded)
    return layout.pack(state._replace(multipliers=multipliers), vector)


def _warn_if_in_debt(policy: Policy, walk: Walk) -> None:
    """A state that does not name its goal may be another's, or have gone beyond a cap."""
    if walk.clock - walk.started < _FEWEST_ROWS_IN_DEBT:
        return
    over_cap = policy.caps and policy.room(walk) < 0
    if over_cap or np.max(policy.objective.violations(walk.bounded)) > _FAR_OFF:
        warn(
            "The rows in `state` break this layer's bounds by far, and the layer will make up for "
            "them first; beyond a cap, it flags nothing. Call `restart_count` to forgive them, or "
            "`reset_state` if they were counted for another goal."
        )
