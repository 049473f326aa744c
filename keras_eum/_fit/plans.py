"""Which rows train each network, which judge it, and which are kept for the guarantee."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import tf
from keras_eum._fit.folds import check_tunable, split
from keras_eum._fit.halves import drawn_apart
from keras_eum._fit.predicting import Batches
from keras_eum._goal.objective import Objective
from keras_eum._rows import copies
from keras_eum._rows.arrays import as_array, dense, read_groups
from keras_eum._rows.fingerprints import Prints, prints_of
from keras_eum._rows.pairing import check_paired, column_names, in_column_order
from keras_eum._rows.tasks import Task
from keras_eum._statistics.report import has_weights
from keras_eum.data._batches import counted_rows, read_head
from keras_eum.data._strata import read_strata
from keras_eum.utilities import Constrained, Utility

# Predicting keeps no activations, so this many batches fit where one trains.
_PREDICTED_BATCHES = 4


class Holding(NamedTuple):
    """The user's options for holding rows out."""

    folds: int | None
    fraction: float
    confidence: float | None
    find_copies: bool

    @classmethod
    def of(cls, utility: Utility, folds: Any, fraction: Any, confidence: Any, find: Any) -> Holding:
        if isinstance(confidence, str) and confidence == "auto":
            confidence = arguments.CONFIDENCE if isinstance(utility, Constrained) else None
        most = arguments.MOST_FOLDS
        return cls(
            None if folds == "auto" else arguments.integer("folds", folds, least=1, most=most),
            arguments.number("validation_fraction", fraction, above=0, below=1),
            None if confidence is None else arguments.confidence(confidence),
            bool(find),
        )


class Given(NamedTuple):
    x: Any  # as the user has it
    batches: Batches  # of the rows that have weight
    has_weights: bool


class Plan(NamedTuple):
    folds: list[tuple[Batches, Batches]]  # for each network: its rows, and those it is blind to
    apart: Batches | None  # rows that choose nothing but a certified rule
    groups: np.ndarray | None  # by a held-out row's place
    divided_rows: int  # that the held-out ones and those apart were taken from
    copies: int  # of those, that were left out
    has_weights: bool
    confidence: float | None


def given_rows(name: str, x: Any, y: Any, sample_weight: Any, size: int) -> Given:
    if isinstance(x, tf.data.Dataset):
        raise TypeError(
            f"`{name}` is a tf.data.Dataset, which has no row numbers to make folds of. Use your "
            "own `model.fit`, with `data.stratified_stream` and `callbacks.BestRule`."
        )
    return Given(
        x, _with_weight(Batches.of(name, x, y, sample_weight, size)), has_weights(sample_weight)
    )


def given_validation(data: Any, x: Any, y: Any, groups: Any, size: int) -> Given:
    """With its columns as in `x` and `y`."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        raise ValueError(
            "`validation_data` must be (x, y) or (x, y, sample_weight). Received: a "
            f"{type(data).__name__}. For a dataset, use `callbacks.BestRule`."
        )
    own_x, own_y, weights = (*data, None)[:3]
    check_paired(y=own_y, groups=groups)
    own_x = in_column_order("validation_data", own_x, column_names(x))
    own_y = in_column_order("validation_data", own_y, column_names(y))
    return given_rows("validation_data", own_x, own_y, weights, _PREDICTED_BATCHES * size)


def without_class(given: Given, ignored: int | None, task: Task | None) -> Given:
    """A loss's `ignore_class` leaves those labels out of the tuning too."""
    if ignored is None:
        return given
    y, weights = dense(given.batches.y), given.batches.weights
    if task == "multiclass" and y.ndim == 2 and y.shape[1] > 1:
        left_out = (y[:, ignored] == 1) if 0 <= ignored < y.shape[1] else (y == ignored).any(axis=1)
    else:
        left_out = y == ignored
        y = np.where(left_out, 0, y)
    kept, weights = (one.reshape(len(y), -1) for one in (~left_out, weights))
    weights = weights * kept
    batches = replace(
        given.batches, y=y, weights=weights[:, 0] if weights.shape[1] == 1 else weights
    )
    return given._replace(batches=_with_weight(batches))


def make_plan(
    given: Given,
    validation: Given | None,
    groups: Any,
    objective: Objective,
    holding: Holding,
    rng: np.random.Generator,
) -> Plan:
    def strata(batches: Batches) -> Any:
        return read_strata("y", batches.y[batches.rows], objective.task, objective.num_labels)

    known, size, apart = given.batches, _PREDICTED_BATCHES * given.batches.size, None
    if (own := strata(known)).ndim == 1 and (own == own[0]).all():
        raise ValueError(f"`y` has only one class, {int(own[0])}. Pass at least two.")
    source = validation or given
    divided, divided_rows = source.batches, len(source.batches.rows)
    ids = None if groups is None else _held_out_groups(groups, known, validation)
    if holding.find_copies:
        prints, for_promise = _prints(given), holding.confidence is not None and objective.limits
        first = copies.originals(prints, for_promise=bool(for_promise) and validation is None)
        known = _originals_of(known, first)
        if validation is None:
            divided = known
        else:
            counted = copies.unseen(prints, _prints(validation), for_promise=bool(for_promise))
            divided = divided.only(divided.rows[counted])
    elif ids is None:
        ids = np.arange(divided.y.shape[0])
    left_out = divided_rows - len(divided.rows)
    units = divided.rows if ids is None else ids[divided.rows]
    if holding.confidence is not None:
        drawn = drawn_apart(units, holding.fraction if validation is None else 0.5, rng)
        apart, units = divided.only(divided.rows[drawn], size), units[~drawn]
        divided = divided.only(divided.rows[~drawn])
    if validation is None:
        units = None if groups is None else np.unique(units, return_inverse=True)[1]
        folds = [
            (divided.only(divided.rows[train]), divided.only(divided.rows[held_out], size))
            for train, held_out in split(
                strata(divided), units, holding.folds, holding.fraction, rng
            )
        ]
    else:
        check_tunable("validation_data", strata(divided))
        folds = [(known, divided)] * (holding.folds or 1)
    return Plan(folds, apart, ids, divided_rows, left_out, source.has_weights, holding.confidence)


def _with_weight(batches: Batches) -> Batches:
    return batches.only(np.flatnonzero(counted_rows(batches.weights, read_head(batches.y).shape)))


def _prints(given: Given) -> Prints:
    return prints_of(given.x, given.batches.y).take(given.batches.rows)


def _originals_of(batches: Batches, first: np.ndarray) -> Batches:
    weights = batches.weights.astype("float64")
    weights[batches.rows] = copies.weights_of_originals(first, weights[batches.rows])
    return replace(batches, weights=weights, rows=batches.rows[np.unique(first)])


def _held_out_groups(groups: Any, known: Batches, validation: Given | None) -> np.ndarray:
    trained = known.y.shape[0]
    if validation is None:
        return read_groups(groups, trained)
    held_out, given = validation.batches.y.shape[0], as_array("groups", groups)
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
