"""Which rows each network trains on, and which it is blind to."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from keras_eum._base.warn import warn

# Data is small up to the first size, and up to the second if a class has only so many rows.
_SMALL_ROWS, _MOST_CROSS_FITTED_ROWS, _FEW_ROWS_OF_A_CLASS = 50_000, 250_000, 2_000
_FEWEST_HELD_OUT = 10


class Fold(NamedTuple):
    train: np.ndarray
    held_out: np.ndarray


def split(
    strata: Any, groups: Any, folds: int | None, fraction: float, rng: np.random.Generator
) -> list[Fold]:
    """Folds that are stratified by class, or by a row's rarest label, and split no group.

    `strata` is each row's class, or a sparse matrix of labels. `folds` is chosen if None.
    """
    classes = _by_rarity(strata)
    units = np.arange(len(classes)) if groups is None else groups
    sizes = np.bincount(units)
    rarest = np.full(len(sizes), classes.max())
    np.minimum.at(rarest, units, classes)
    # Large groups are dealt first, so that small ones even the folds out.
    order = np.lexsort((rng.random(len(sizes)), -sizes, rarest))
    is_rare = strata.getnnz(axis=1) > 0 if sparse.issparse(strata) else classes < classes.max()
    rare_units = len(np.unique(units[is_rare]))
    if folds is None:
        folds = min(int(np.clip(round(1 / fraction), 2, 10)), rare_units)
        folds = folds if folds > 1 and _is_small(strata) else 1
    if folds > max(1, rare_units):
        raise ValueError(
            f"folds={folds} is more than the data can fill: only {rare_units} "
            f"{'rows' if groups is None else 'groups'} have a class but the commonest. "
            "Pass fewer folds, or folds='auto'."
        )
    fold_of = np.empty(len(sizes), int)
    fold_of[order] = _dealt(len(order), folds) if folds > 1 else _share(rarest[order], fraction)
    if folds == 1 and not positives_in(strata[fold_of[units] == 0]):
        fold_of[order[_ranks(rarest[order]) == 1]] = 0
    own = fold_of[units]
    found = [Fold(np.flatnonzero(own != k), np.flatnonzero(own == k)) for k in range(folds)]
    held_out = np.flatnonzero(own < folds)
    if not positives_in(strata[held_out]):
        raise ValueError(
            f"`y` has too few rows to set some aside for the rule. Received: {len(classes):,} "
            f"distinct rows{'' if groups is None else f' in {len(sizes):,} groups'}, of which "
            f"{positives_in(strata)} positive. It takes at least two of each class, in different "
            "groups: collect more."
        )
    check_tunable("y", strata[held_out])
    return found


def check_tunable(name: str, strata: Any) -> None:
    if not (positives := positives_in(strata)):
        raise ValueError(
            f"`{name}` must have positive and negative rows to tune the rule on. Received: no "
            f"positive row, or rows of one class only, among the {strata.shape[0]:,} that would. "
            "Pass more, of both kinds."
        )
    if positives < _FEWEST_HELD_OUT:
        warn(
            f"The rule is tuned on only {positives} positive held-out row(s), so it is mostly "
            "chance. Collect more."
        )


def _counts(strata: Any) -> np.ndarray:
    if sparse.issparse(strata):
        return strata.getnnz(axis=0)
    return np.unique(strata, return_counts=True)[1]


def positives_in(strata: Any) -> int:
    """Labels that are set, or rows outside the commonest class."""
    counts = _counts(strata)
    return int(counts.sum() - (0 if sparse.issparse(strata) else counts.max(initial=0)))


def _is_small(strata: Any) -> bool:
    counts = _counts(strata)
    has_rare_class = ((counts > 0) & (counts < _FEW_ROWS_OF_A_CLASS)).any()
    return strata.shape[0] <= (_MOST_CROSS_FITTED_ROWS if has_rare_class else _SMALL_ROWS)


def _by_rarity(strata: Any) -> np.ndarray:
    """The rank of each row's class, or of its rarest label, from the rarest."""
    ranks = np.argsort(np.argsort(_counts(strata), kind="stable"))
    if not sparse.issparse(strata):
        return ranks[np.unique(strata, return_inverse=True)[1]]
    rarity = strata.multiply(len(ranks) - ranks).tocsr().max(axis=1).toarray().ravel()
    return len(ranks) - rarity.astype(int)


def _dealt(count: int, folds: int) -> np.ndarray:
    """There and back again, so that no fold always gets the larger group."""
    turn, place = np.divmod(np.arange(count), folds)
    return np.where(turn % 2, folds - 1 - place, place)


def _share(classes: np.ndarray, fraction: float) -> np.ndarray:
    """0 for that share of each of these sorted classes, but never for a class's first."""
    rank = _ranks(classes)
    taken = np.floor((rank + 1) * fraction + 0.5) > np.floor(rank * fraction + 0.5)
    return np.where(taken & (rank > 0), 0, 1)


def _ranks(classes: np.ndarray) -> np.ndarray:
    """Each one's place within its class, of these sorted classes."""
    return np.arange(len(classes)) - np.searchsorted(classes, classes)
