"""`merge_states`."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from keras_eum._online.state import DECAY, Layout, State, check_one_goal, has_mark, unmarked


def merge_states(common: Any, states: Sequence[Any]) -> np.ndarray:
    """One OMMA state with all that several replicas have counted since they shared one.

    Counts add. Logit offsets are averaged by the labels that each replica got, and
    constraint multipliers by the rows that it saw.
    With forgetting, the replicas' rows count as interleaved. Give the
    result to every replica, and keep it as `common` for the next merge.

    >>> first, second = (eum.layers.OMMA("f1", num_labels=1) for _ in range(2))
    >>> common = first.get_state()
    >>> _ = first.replay([0.9], [1]), second.replay([0.9], [0])
    >>> first.set_state(eum.merge_states(common, [first.get_state(), second.get_state()]))
    >>> print(f"{first.running_utility():.3f}")
    0.667

    Args:
        common: The state that all replicas last started from.
        states: Each replica's state now.
    """
    layout, common = Layout.of("common", common)
    if len(states) == 0 or np.ndim(states[0]) == 0:
        raise ValueError(f"`states` must be a list of one or more states. Received: {states!r}.")
    named = {f"states[{i}]": one for i, one in enumerate(states)}
    recent_decay = max(Layout.of(*pair)[0].recent_decay for pair in named.items())
    layout = replace(layout, recent_decay=recent_decay or layout.recent_decay)
    vectors = [common, *(layout.accept(*pair) for pair in named.items())]
    if layout.num_limits or layout.has_views:
        check_one_goal(vectors)
    base, *replicas = (layout.unpack(layout.widened(one)) for one in vectors)
    rows = np.array([replica.clock - base.clock for replica in replicas])
    if (rows < 0).any():
        raise ValueError(
            f"`states[{rows.argmin()}]` has seen {-rows.min():g} rows fewer than `common`. Pass "
            "as `common` the state that every replica last started from."
        )
    handovers = attrgetter("periods.started", "periods.changed")
    if base.periods and any(handovers(replica) != handovers(base) for replica in replicas):
        raise ValueError(
            "One of `states` had `restart_count` or `for_new_model` since `common`. Merge first, "
            "do that to the merged state, and give the result to every replica."
        )
    decay = unmarked(layout.decay)

    def since_common(part: str, decay: float) -> np.ndarray:
        ends = np.array([attrgetter(part)(replica) for replica in replicas])
        return ends - np.multiply.outer(decay**rows, attrgetter(part)(base))

    def added(part: str, decay: float) -> np.ndarray:
        kept = decay ** rows.sum()
        fading = (1 - kept) / (1 - decay**rows).sum() if kept < 1 else 1.0
        new = fading * since_common(part, decay).sum(axis=0)
        return np.maximum(kept * attrgetter(part)(base) + new, 0)

    def averaged(parts: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
        weights = weights if weights.sum() > 1e-6 else np.ones(len(parts))
        return weights / weights.sum() @ np.array(parts)

    labels = since_common("labelled", decay).reshape(len(rows), -1).sum(axis=1)
    if periods := base.periods:
        periods = periods._replace(
            earlier=periods.earlier * decay ** rows.sum(),
            recent_labelled=added("periods.recent_labelled", layout.recent_decay),
            recent_pending=added("periods.recent_pending", layout.recent_decay),
        )
    merged = State(
        labelled=added("labelled", decay),
        pending=added("pending", decay),
        offsets=averaged([one.offsets for one in replicas], labels),
        multipliers=averaged([one.multipliers for one in replicas], rows),
        clock=base.clock + rows.sum(),
        waiting=np.maximum(base.waiting + sum(one.waiting - base.waiting for one in replicas), 0),
        periods=periods,
    )
    # The multipliers are the replicas', and so must be the mark that tells how to read them.
    origin = next((one for one in vectors if has_mark(one)), common)
    return layout.stored(replace(layout, decay=origin[DECAY]).pack(merged))
