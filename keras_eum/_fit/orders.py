"""Rows that are held out by time, or by the user's own splitter."""

import warnings
from typing import Any

import numpy as np

from keras_eum._fit.folds import Fold
from keras_eum._fit.halves import drawn_apart

_LEAST_OF_A_SHARE = 0.25


def can_divide(times: np.ndarray, share: float, cuts: int) -> bool:
    """Whether the moments are many and even enough to cut off about that share so many times."""
    for _ in range(cuts):
        if not np.ptp(times):
            return False
        is_late = latest(times, np.arange(len(times)), share)
        if min(is_late.mean() / share, (1 - is_late.mean()) / (1 - share)) < _LEAST_OF_A_SHARE:
            return False
        times = times[~is_late]
    return True


def can_follow(times: np.ndarray, units: np.ndarray, shares: list[float]) -> bool:
    """Whether whole groups make up about each of those shares of the latest rows."""
    for share in shares:
        if len(np.unique(_starts(times, units))) <= len(shares):
            return False
        by_group, by_row = (latest(times, one, share) for one in (units, np.arange(len(units))))
        if (by_group & by_row).sum() < max(by_group.sum(), by_row.sum()) / 2:
            return False
    return True


def latest(times: np.ndarray, units: np.ndarray, share: float) -> np.ndarray:
    """Which rows are about that share. A group goes by its first row, and no moment is split."""
    own = _starts(times, units)
    cuts, rows = np.unique(own, return_counts=True)
    if len(cuts) < 2:
        raise ValueError(
            "The rows are in order of time, but all `groups` begin at one moment, so none is later "
            "than the others. Drop `groups`, or pass a splitter as `folds`, such as GroupKFold()."
        )
    later = len(own) - np.cumsum(rows)[:-1]
    return own >= cuts[1 + abs(later - share * len(own)).argmin()]


def _starts(times: np.ndarray, units: np.ndarray) -> np.ndarray:
    numbers = np.unique(units, return_inverse=True)[1]
    starts = np.full(numbers.max() + 1, np.inf)
    np.minimum.at(starts, numbers, times)
    return starts[numbers]


def folds_of(splitter: Any, x: Any, y: Any, ids: np.ndarray | None) -> list[Fold]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        found = [Fold(*map(np.asarray, pair)) for pair in splitter.split(x, y, ids)]
    units = np.arange(y.shape[0]) if ids is None else ids
    if not found:
        raise ValueError("`folds` has no fold. A generator is spent after one fit: pass a list.")
    if any(np.isin(units[own], units[train]).any() for train, own in found):
        raise ValueError(
            f"`folds` must hold out rows, and put no row or group on both sides. Received: "
            f"folds={splitter!r:.200}. Beside `groups`, pass one such as GroupKFold()."
        )
    return found


def apart_from(
    folds: list[Fold], rows: np.ndarray, units: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Which of `rows` to keep apart: some that are held out, and the last if those look ahead."""
    is_tested = np.isin(rows, np.concatenate([fold.held_out for fold in folds]))
    share, own = min(0.5, share / is_tested.mean()), units[is_tested]
    looks_ahead = all(train.max() < held_out.min() for train, held_out in folds)
    drawn = (
        latest(rows[is_tested] * 1.0, own, share) if looks_ahead else drawn_apart(own, share, rng)
    )
    return np.isin(units, own[drawn])
