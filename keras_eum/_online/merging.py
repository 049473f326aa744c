"""`merge_states`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_eum import _stored
from keras_eum._online import loading
from keras_eum._online.state import (
    AVERAGED,
    CALIBRATION,
    FADING,
    LATELY,
    OTHER_GOAL,
    OTHER_GOAL_REMEDY,
    RECENT,
    REMEMBERED,
    SIGNED,
    Layout,
    State,
)

_TALLIES = ("clock", "waiting", "announced", "forgotten", "lessons", "awaiting", "unannounced")


def merge_states(common: Any, states: Sequence[Any]) -> np.ndarray:
    """One OMMA state with all that several replicas have counted since they shared one.

    Counts add, and the flags saved under a cap are divided among the replicas. Calibrations are
    averaged by the labels that each replica got, and multipliers by the rows that it saw. With
    forgetting, the replicas' rows count as interleaved. Give the result to every replica, and keep
    it as `common` for the next merge. Their goals and restarts must be the same, and a budget is
    refused.

    >>> first, second = (eum.layers.OMMA("f1", num_labels=1) for _ in range(2))
    >>> common = first.get_state()
    >>> _ = first.replay([0.9], [1]), second.replay([0.9], [0])
    >>> first.set_state(eum.merge_states(common, [first.get_state(), second.get_state()]))
    >>> print(f"{first.running_utility():.3f}")
    0.667

    Args:
        common: The state that all replicas last started from.
        states: Each replica's state now, also of those that have seen no rows since.
    """
    layout, base, replicas = _read(common, states)
    _check_since(base, replicas)
    rows = np.array([replica.clock - base.clock for replica in replicas])

    def each(name: str) -> np.ndarray:
        return np.array([getattr(replica, name) for replica in replicas])

    def added(name: str, decay: float | None) -> np.ndarray:
        decay, before = decay or 1.0, getattr(base, name)
        kept = decay ** rows.sum()
        fading = (1 - kept) / (1 - decay**rows).sum() if kept < 1 else 1.0
        new = each(name) - np.multiply.outer(decay**rows, before)
        total = kept * before + fading * new.sum(axis=0)
        return total if name in SIGNED else np.maximum(total, 0)

    def averaged(name: str, weights: np.ndarray) -> np.ndarray:
        weights = weights if weights.sum() > 0 else np.ones(len(replicas))
        return np.tensordot(weights / weights.sum(), each(name), 1)

    parts = {name: added(name, None) for name in _TALLIES}
    for names, decay in zip((FADING, RECENT), layout.decays, strict=True):
        parts |= {name: added(name, decay) for name in names}
    parts |= {name: averaged(name, rows) for name in AVERAGED}
    parts |= {name: averaged(name, each("lessons") - base.lessons) for name in CALIBRATION}
    parts |= {name: averaged(name, np.ones(len(replicas))) for name in LATELY}
    # Each replica may spend all that it knows to be saved, so it gets only its share.
    saved = parts["saved"] + parts["set_aside"]
    parts["saved"] = saved / len(replicas)
    parts["set_aside"] = saved - parts["saved"]
    latest = each("answered").T.ravel()[::-1]
    latest = latest[np.sort(np.unique(latest, return_index=True)[1])][:REMEMBERED]
    parts["answered"] = np.pad(latest, (0, REMEMBERED - len(latest)))[::-1]
    due = replicas[0].upgrade_due or (_stored.OF_CAPS if base.upgrade_due else 0)
    own = {"merges": base.merges + 1, "sharers": len(replicas), "upgrade_due": due}
    return layout.pack(base._replace(**parts, **{k: np.float64(v) for k, v in own.items()}))


def _read(common: Any, states: Sequence[Any]) -> tuple[Layout, State, list[State]]:
    if len(states) == 0 or np.ndim(states[0]) == 0:
        raise ValueError(f"`states` must be a list of one or more states. Received: {states!r}.")
    named = {"common": common} | {f"states[{i}]": one for i, one in enumerate(states)}
    layouts, read = zip(*(loading.read(*pair) for pair in named.items()), strict=True)
    layout = layouts[1]
    if any(one.has_budget for one in layouts):
        raise ValueError(
            "`states` have `flags_per_period`, which replicas would each spend in full. Give each "
            "replica its part of that budget and do not merge them, or let them share one state."
        )
    if layout.num_limits and len({float(one.upgrade_due) for one in read[1:]}) > 1:
        raise ValueError(
            "`states` have bounds, and are of different releases. Pass each through `set_state` "
            "and `get_state` first."
        )
    goals = {one.goal for one in layouts} - {0}
    if any(one.upgrade_due for one in read):
        goals = set(map(_stored.mark_of, goals))
    if len(goals) > 1:
        raise ValueError(f"One of `states` {OTHER_GOAL}. {OTHER_GOAL_REMEDY}")
    calibrates, recent = (
        any(one.calibrates for one in layouts),
        max(one.recent_rows for one in layouts),
    )
    layout = replace(layout, calibrates=calibrates, recent_rows=recent)
    base, *replicas = (
        loading.fitted(*own, layout) for own in zip(named, layouts, read, strict=True)
    )
    return layout, base, replicas


def _check_since(base: State, replicas: list[State]) -> None:
    """Rows that two of them share would count twice."""
    remedy = "Pass as `common` the state that every replica last started from"
    for i, one in enumerate(replicas):
        if one.clock < base.clock:
            raise ValueError(
                f"`states[{i}]` has seen {base.clock - one.clock:g} rows fewer than `common`. "
                f"{remedy}."
            )
        if one.merges != base.merges:
            raise ValueError(
                f"`states[{i}]` has been through {one.merges:g} merge(s), but `common` through "
                f"{base.merges:g}. {remedy}: the last merge's result. Merge all replicas in one "
                "call."
            )
        if (one.started, one.changed) != (base.started, base.changed):
            raise ValueError(
                "One of `states` had `restart_count` or `for_new_model` since `common`. Merge "
                "first, do that to the merged state, and give the result to every replica."
            )
        others_decided = any(other.announced for other in replicas if other is not one)
        if one.unannounced > base.unannounced and others_decided:
            raise ValueError(
                f"`states[{i}]` took feedback before it had decided a row, so those rows are "
                "another replica's, and would count twice. Pass `common` in its place. Send each "
                "row's feedback to the replica that decided it, or wait until after a merge."
            )
        twins = (j for j in range(i) if _are_alike(one, replicas[j]))
        if not _are_alike(one, base) and (twin := next(twins, None)) is not None:
            raise ValueError(f"`states[{i}]` is `states[{twin}]` again. Pass each replica's once.")


def _are_alike(one: State, other: State) -> bool:
    """As a state and its copy through JSON are."""
    return all(np.allclose(a, b, rtol=1e-12, atol=0) for a, b in zip(one, other, strict=True))
