"""What a state keeps when it is loaded, when its count starts afresh, and for another model."""

import numpy as np

from keras_eum import _stored
from keras_eum._base.backend import Tensor, tf
from keras_eum._base.warn import warn
from keras_eum._online.policy import Policy, Walk
from keras_eum._online.state import Layout, Periods, State
from keras_eum._online.steering import Steered

# In units of a bound's scale: 0.2 for a floor of 0.9, and 0.04 for a cap of 0.02.
_FAR_OFF = 2.0
_FEWEST_ROWS_IN_DEBT = 100


def loaded(policy: Policy, stored: Tensor) -> Tensor:
    layout = policy.layout
    vector = tf.convert_to_tensor(layout.adopt("state", stored))
    state, is_marked = layout.unpack(vector), layout.is_marked(vector)
    if policy.objective.limits and tf.executing_eagerly() and not is_marked:
        _warn_if_in_debt(policy, Walk.of(state))
    if isinstance(policy.objective, Steered):
        counts = policy.smoothed(Walk.of(state).counts)
        upgraded = _stored.steered_multipliers(policy.objective, counts, state.multipliers)
        state = state._replace(multipliers=tf.where(is_marked, state.multipliers, upgraded))
    return layout.pack(state)


def restarted(state: State) -> State:
    """The rows so far go on setting the prices, and count toward nothing else."""
    nothing, earlier = 0 * state.labelled, state.periods.earlier + state.labelled + state.pending
    periods = Periods(state.clock, state.periods.changed, earlier, nothing, nothing)
    return state._replace(
        labelled=nothing, pending=nothing, waiting=0 * state.waiting, periods=periods
    )


def for_new_model(state: State, layout: Layout) -> State:
    """The counts are what was decided, by whichever model. The offsets were the old one's."""

    def widened(counts: np.ndarray) -> np.ndarray:
        more = (0, layout.num_labels - counts.shape[-1])
        if layout.full_matrix:
            return np.pad(counts, [(0, 0), more, more])
        wide = np.pad(counts, [(0, 0), more])
        if layout.task == "multiclass":  # no row so far was of a new class
            wide[3, counts.shape[-1] :] = counts[:, 0].sum()
        return wide

    if periods := state.periods:
        counts = periods.earlier, periods.recent_labelled, periods.recent_pending
        periods = Periods(periods.started, state.clock, *map(widened, counts))
    labelled, pending = widened(state.labelled), widened(state.pending)
    offsets = np.zeros(layout.outputs * layout.corrected)
    return state._replace(labelled=labelled, pending=pending, offsets=offsets, periods=periods)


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
