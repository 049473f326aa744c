"""Which rows train each network, which judge it, and which are kept for the guarantee."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.model_selection import check_cv

from keras_eum._base import arguments
from keras_eum._base.warn import warn
from keras_eum._fit import orders
from keras_eum._fit.batches import PREDICTED_BATCHES, Batches
from keras_eum._fit.folds import Fold, check_tunable, positives_in, split
from keras_eum._fit.halves import drawn_apart
from keras_eum._goal.objective import Objective
from keras_eum._rows import copies
from keras_eum._rows.arrays import as_array, read_groups
from keras_eum._rows.held_out import read_held_out
from keras_eum.data._strata import read_strata
from keras_eum.decisions._certify import check_enough_rows
from keras_eum.decisions._problem import Problem
from keras_eum.utilities import Constrained, Utility

_ROWS_OF_A_NEW_CLASS = 20


class Holding(NamedTuple):
    """The user's options for holding rows out."""

    folds: int | None
    fraction: float
    confidence: float | None
    find_copies: bool
    splitter: Any = None  # scikit-learn's, in place of a number of folds

    @classmethod
    def of(cls, utility: Utility, folds: Any, fraction: Any, confidence: Any, find: Any) -> Self:
        if isinstance(confidence, str) and confidence == "auto":
            confidence = arguments.CONFIDENCE if isinstance(utility, Constrained) else None
        most, is_listed = arguments.MOST_FOLDS, isinstance(folds, list | Iterator)
        is_own = is_listed or (hasattr(folds, "split") and not isinstance(folds, str))
        return cls(
            None
            if is_own or folds == "auto"
            else arguments.integer("folds", folds, least=1, most=most),
            arguments.number("validation_fraction", fraction, above=0, below=1),
            None if confidence is None else arguments.confidence(confidence),
            bool(find),
            check_cv(folds) if is_own else None,
        )


class Split(NamedTuple):
    """One network's rows."""

    train: Batches
    held_out: Batches  # which stop its training, and then tune the rule
    apart: Batches | None  # which choose nothing but a certified rule, and are the same for all


class Plan(NamedTuple):
    splits: list[Split]
    groups: np.ndarray | None  # by a held-out row's place
    divided_rows: int  # that the held-out ones and those apart were taken from
    copies: int  # of those, that were left out
    confidence: float | None

    def units_of(self, places: np.ndarray) -> np.ndarray | None:
        return None if self.groups is None else self.groups[places]


def make_plan(
    given: Batches,
    validation: Batches | None,
    groups: Any,
    objective: Objective,
    holding: Holding,
    rng: np.random.Generator,
    *,
    times: np.ndarray | None = None,
    x: Any = None,
) -> Plan:
    """`times` take the place of `validation` or a splitter: the latest rows are held out.

    `x` is what a splitter is shown.
    """

    def strata(batches: Batches) -> Any:
        task = batches.strata_task(objective.task)
        return read_strata("y", batches.y[batches.rows], task, objective.num_labels)

    if (own := strata(given)).ndim == 1 and (own == own[0]).all():
        raise ValueError(f"`y` has only one class, {int(own[0])}. Pass at least two.")
    if given.positions and not own.nnz:
        raise ValueError("`y` has only one class, at all positions. Pass at least two.")
    divided, size, apart = validation or given, PREDICTED_BATCHES * given.size, None
    divided_rows, is_promise = len(divided.rows), bool(holding.confidence and objective.limits)
    ids = None if groups is None else _held_out_groups(groups, given, validation)
    own_folds = _own_folds(holding, given, validation, x, ids)
    if holding.find_copies:
        given, divided = _without_copies(given, validation, is_promise)
    left_out = divided_rows - len(divided.rows)
    units = np.arange(len(divided.rows)) if ids is None else ids[divided.rows]
    if ids is None and (given.positions or not holding.find_copies):
        ids = np.arange(divided.y.shape[0])
    if times is not None and not _can_go_by_time(times[divided.rows], units, holding):
        times = None
    if holding.confidence is not None:
        if own_folds:
            drawn = orders.apart_from(own_folds, divided.rows, units, holding.fraction, rng)
        elif times is not None:
            drawn = orders.latest(times[divided.rows], units, holding.fraction)
        else:
            drawn = drawn_apart(units, holding.fraction if validation is None else 0.5, rng)
        apart, units = divided.only(divided.rows[drawn], size), units[~drawn]
        divided = divided.only(divided.rows[~drawn])
    if validation is not None:
        check_tunable("validation_data", strata(divided))
        splits = [Split(given, divided.only(divided.rows, size), apart)] * (holding.folds or 1)
        return Plan(splits, ids, divided_rows, left_out, holding.confidence)
    if own_folds:
        folds = [
            Fold(*(np.flatnonzero(np.isin(divided.rows, part)) for part in one))
            for one in own_folds
        ]
        folds = [fold for fold in folds if len(fold.train) and len(fold.held_out)]
    elif times is not None:
        is_late = orders.latest(times[divided.rows], units, holding.fraction)
        folds = [Fold(np.flatnonzero(~is_late), np.flatnonzero(is_late))] * (holding.folds or 1)
    else:
        units = None if groups is None else np.unique(units, return_inverse=True)[1]
        folds = split(strata(divided), units, holding.folds, holding.fraction, rng)
    if own_folds or times is not None:
        _check_sides(strata(divided), folds, holding.splitter)
    if times is not None:
        _check_no_class_is_new(given.y[given.rows], given.y[divided.rows[folds[0].train]])
    splits = [
        Split(divided.only(divided.rows[train]), divided.only(divided.rows[own], size), apart)
        for train, own in folds
    ]
    return Plan(splits, ids, divided_rows, left_out, holding.confidence)


def check_certifiable(
    objective: Objective, plan: Plan, context: dict[str, np.ndarray] | None = None
) -> None:
    """What cannot work should not cost a training run. `context` has a value for each place."""
    if plan.confidence is not None and (apart := plan.splits[0].apart) and objective.limits:
        y, weights = apart.labels()
        axes = len(apart.positions.outputs) - 1 if apart.positions else 1
        blank = np.zeros((*y.shape[:axes], objective.num_labels))
        own = {name: values[apart.rows] for name, values in (context or {}).items()}
        units = plan.units_of(apart.rows)
        rows = read_held_out(y, blank, weights, objective.task, groups=units, context=own)
        check_enough_rows(Problem(objective, rows), plan.confidence, plan.divided_rows)


def _own_folds(
    holding: Holding, given: Batches, validation: Batches | None, x: Any, ids: np.ndarray | None
) -> list[Fold]:
    if holding.splitter is None:
        return []
    if validation is not None:
        raise ValueError(
            f"`validation_data` is held out in place of any fold. Received: "
            f"folds={holding.splitter!r:.200} beside it. Drop one of the two."
        )
    x = x if hasattr(x, "shape") else np.zeros((given.y.shape[0], 1))
    return orders.folds_of(holding.splitter, x, given.y, ids)


def _can_go_by_time(times: np.ndarray, units: np.ndarray, holding: Holding) -> bool:
    shares = [holding.fraction, holding.fraction * (2 - holding.fraction)]
    shares = shares[: 2 if holding.confidence else 1]
    if not orders.can_divide(times, holding.fraction, len(shares)):
        cause = (
            "too many of them have one date to hold out the latest, so they are drawn at random: "
            "the report then speaks of the same period. For later rows, pass `validation_data`."
        )
    elif not orders.can_follow(times, units, shares):
        cause = (
            "`groups` last through most of it, so whole groups are held out: the report then "
            "speaks of new groups in the same period. If new rows will be later ones of these "
            "groups, drop `groups`."
        )
    else:
        return True
    warn(f"The rows are in order of time, but {cause}")
    return False


def _check_sides(strata: Any, folds: list[Fold], splitter: Any) -> None:
    held_out = np.unique(np.concatenate([np.zeros(0, int), *(fold.held_out for fold in folds)]))
    if not all(positives_in(strata[rows]) for rows in (held_out, *(fold.train for fold in folds))):
        cause = f"folds={splitter!r:.200}" if splitter else "The rows' order of time"
        raise ValueError(
            f"{cause} leaves only one class to train on, or to tune the rule on. Pass another "
            "`validation_fraction`; or if the order does not matter, "
            "folds=StratifiedKFold(shuffle=True)."
        )
    check_tunable("y", strata[held_out])


def _check_no_class_is_new(y: np.ndarray, trained: np.ndarray) -> None:
    if y.ndim > 1:
        unseen = y.sum(axis=0) * ~trained.any(axis=0)
    else:
        unseen = np.bincount(y[~np.isin(y, trained)], minlength=1)
    if unseen.max() >= _ROWS_OF_A_NEW_CLASS:
        raise ValueError(
            f"The latest rows are held out, and `classes_[{unseen.argmax()}]` has all of "
            f"its {unseen.max():,} rows there, so nothing would learn it. Pass a lower "
            "`validation_fraction`; or if the order does not matter, folds=KFold(shuffle=True)."
        )


def _without_copies(
    given: Batches, validation: Batches | None, is_promise: bool
) -> tuple[Batches, Batches]:
    """The training rows, and those that are divided."""
    given = replace(given, prints=given.all_prints())
    prints = given.own_prints()
    if given.later is None:
        first = copies.originals(prints, for_promise=is_promise and validation is None)
        weights = given.weights.astype("float64")
        weights[given.rows] = copies.weights_of_originals(first, weights[given.rows])
        given = replace(given, weights=weights, rows=given.rows[np.unique(first)])
    if validation is None:
        return given, given
    counted = copies.unseen(prints, validation.own_prints(), for_promise=is_promise)
    return given, validation.only(validation.rows[counted])


def _held_out_groups(groups: Any, known: Batches, validation: Batches | None) -> np.ndarray:
    trained = known.rows_of_a_pass if known.later else known.y.shape[0]
    if validation is None:
        return read_groups(groups, trained)
    held_out, given = validation.y.shape[0], as_array("groups", groups)
    if given.shape[:1] == (held_out,):
        return read_groups(groups, held_out)
    if given.shape[:1] != (trained + held_out,):
        raise ValueError(
            f"Beside `validation_data`, `groups` must have an id for each of its {held_out:,} "
            f"rows, or for those of `x` and then for those. Received: shape {given.shape}."
        )
    ids = read_groups(groups, len(given))
    if (shared := np.isin(ids[trained:], ids[:trained])).any():
        raise ValueError(
            f"`groups` must not split a group between `x` and `validation_data`. Received: "
            f"{given.ravel().tolist()[trained + shared.argmax()]!r} on both sides. Split by group, "
            "as scikit-learn's GroupShuffleSplit does."
        )
    return ids[trained:]
