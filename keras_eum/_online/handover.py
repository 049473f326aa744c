"""What a state keeps when its count starts afresh, and for another model or goal."""

import numpy as np

from keras_eum._goal.objective import Objective
from keras_eum._online.budget import Budget
from keras_eum._online.policy import Policy
from keras_eum._online.state import BUDGET, CALIBRATION, LATELY, RECENT, Layout, State
from keras_eum._rows.confusion import Counts
from keras_eum.utilities._constrained import Limit

_COUNTS = ("labelled", "pending", "adjustment", "basis", "earlier", *RECENT)
_OF_A_COUNT = ("labelled", "pending", "adjustment", *RECENT, "waiting", "awaiting", *LATELY)


def restarted(state: State, *, expects_labels: bool) -> State:
    """The rows so far go on setting the prices, and count toward nothing else."""
    cleared = {name: 0 * getattr(state, name) for name in (*_OF_A_COUNT, "saved", "set_aside")}
    return state._replace(
        **cleared,
        started=state.clock,
        forgotten=(state.forgotten + state.waiting) * expects_labels,
        earlier=state.basis if state.earlier.shape[0] else state.earlier,
        pace=Budget.of(state).restarted() if state.pace.shape[0] else state.pace,
    )


def for_new_model(state: State, layout: Layout) -> State:
    """The counts are what was decided, by whichever model. The calibration was the old one's."""
    added = layout.num_labels - state.labelled.shape[-1]

    def widened(counts: np.ndarray) -> np.ndarray:
        if layout.full_matrix:
            return np.pad(counts, [(0, 0), (0, added), (0, added)])
        wide = np.pad(counts, [(0, 0), (0, added)])
        if layout.task == "multiclass":  # no row so far was of a new class
            wide[3, counts.shape[-1] :] = counts[:, 0].sum()
        return wide

    parts = state._asdict() | {"changed": state.clock}
    parts |= {name: widened(parts[name]) for name in _COUNTS if parts[name].size}
    if added:
        # Two classes were tallied as one entry, which flags every row once there are three.
        was_two_way = layout.task == "multiclass" and state.labelled.shape[-1] == 2
        rows = state.awaiting.sum() if was_two_way else state.waiting
        more = [state.awaiting[1], rows * layout.num_labels] if was_two_way else [0, rows * added]
        parts["awaiting"] = state.awaiting + more
        parts |= {name: 0 * parts[name] for name in LATELY}
    return layout.filled({k: v for k, v in parts.items() if k not in (*CALIBRATION, "scores")})


def for_other_periods(state: State, layout: Layout) -> State:
    """The old ones' numbers and lengths say nothing about the new."""
    return layout.filled({k: v for k, v in state._asdict().items() if k not in BUDGET})


def for_new_goal(state: State, old: Policy, new: Policy, *, expects_labels: bool) -> State:
    """The calibration holds for any goal. A bound of a new kind has to find its threshold."""
    parts, before, after = state._asdict(), old.objective, new.objective
    if before.identity == after.identity and old.layout.form == new.layout.form:
        return new.layout.filled(parts)
    basis = state.basis
    if before.views != after.views:
        views = list(before.views or [()])
        columns = [
            basis[:, views.index(v)] if v in views else np.zeros(4) for v in after.views or [()]
        ]
        basis = np.stack(columns, axis=1)
    elif basis.shape != after.counts_shape:
        is_matrix = len(basis) == 1
        basis = np.array(Counts(basis).cells) if is_matrix else np.zeros(after.counts_shape)
    places = {_kind(*pair): k for k, pair in enumerate(before.bounded)}
    is_alike = before.parts[0].identity == after.parts[0].identity
    found = [places.get(_kind(*pair), -1) if is_alike else -1 for pair in after.bounded]
    # A multiplier is the price of a miss as large as its bound's scale.
    multipliers = np.append(state.multipliers / before.scales, 0.0)[found] * after.scales
    own = {"multipliers": multipliers, "pivots": np.append(state.pivots, 0.0)[found]}
    kept = {k: v for k, v in parts.items() if k not in (*_COUNTS, "saved", "set_aside")}
    # Old counts would slow its steps, and let a rule that ignores it pass for settled.
    own |= {"changed": state.clock} if -1 in found else {"basis": basis}
    return restarted(new.layout.filled(kept | own), expects_labels=expects_labels)


def _kind(limit: Limit, part: Objective) -> tuple[bool, str]:
    return limit.is_floor, part.identity
