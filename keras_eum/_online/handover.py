"""What a state keeps when its count starts afresh, and when another model takes over."""

from __future__ import annotations

import numpy as np

from keras_eum._online.state import Layout, Periods, State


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
