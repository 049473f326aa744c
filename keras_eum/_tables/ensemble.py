"""Trains the estimator's networks and their partners, and joins them into one network."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base.backend import Tensor, to_numpy
from keras_eum._fit import networks
from keras_eum._fit.finishing import (
    NothingLearned,
    calibration_of,
    held_out_of,
    mean_apart,
    ranks_backwards,
)
from keras_eum._fit.members import averaged, new_members
from keras_eum._fit.plans import Plan, Split
from keras_eum._fit.recipe import Recipe
from keras_eum._fit.training import Predicted, Run, Trained, train_all
from keras_eum._goal.objective import Objective
from keras_eum._rows.arrays import dense
from keras_eum._rows.tasks import Task
from keras_eum._tables import default_network, encoding, fold_encoders, partners
from keras_eum._tables.layers.standardize import Standardize
from keras_eum.layers._ensembles import MeanOfMembers
from keras_eum.layers._gap_check import GapCheck

# Further folds add little once these many hold out so many rows of each class or label.
_FEWEST_FOLDS, _ENOUGH_HELD_OUT = 3, 500
_RATE, _SHORT_PATIENCE, _PATIENCE = 6e-3, 3, 6
# A small table is soon learned, and with this many rows of each class a stall is no chance.
_SMALL_ROWS, _STEADY_ROWS = 50_000, 750
_HANDFUL, _LONG_TAIL = 20, 0.25  # rows of a class, and the share of such classes


class Choice(NamedTuple):
    """The estimator's options for its members."""

    model: Callable[[int, int], keras.Model] | None
    from_logits: bool | None
    hidden_units: int
    has_partners: bool


def training_beside_partners(task: Task, y: np.ndarray) -> tuple[Any, float, int]:
    """The networks' loss, or None for the utility's own; their learning rate; and the patience."""
    if task == "multilabel":
        return None, _RATE, _SHORT_PATIENCE
    counts = np.bincount(y)
    is_quick = task == "binary" and len(y) <= _SMALL_ROWS and counts.min() >= _STEADY_ROWS
    # The utility's prices would have a network learn a class of a handful of rows by heart.
    has_tail = task == "multiclass" and np.mean(counts < _HANDFUL) >= _LONG_TAIL
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if has_tail else None
    return loss, _RATE, _SHORT_PATIENCE if is_quick else _PATIENCE


def shortened(plan: Plan, objective: Objective) -> Plan:
    """Without the folds that the rule has no need of."""
    y = plan.splits[0].held_out.labels()[0]
    counts = y.sum(axis=0) if y.ndim > 1 else np.bincount(y, minlength=max(2, objective.num_labels))
    needed = math.ceil(_ENOUGH_HELD_OUT / max(1, counts.min()))
    return plan._replace(splits=plan.splits[: max(_FEWEST_FOLDS, needed)])


def trained_network(
    each: list[encoding.Encoders],
    plan: Plan,
    objective: Objective,
    recipe: Recipe,
    choice: Choice,
    rng: np.random.Generator,
) -> tuple[keras.Model, list[Trained]]:
    """From the raw rows; and what each fold's members gave for the rows that they were blind to."""
    trains, columns = [split.train for split in plan.splits], objective.num_labels
    table = trains[0].x
    some = encoding.rows_of(table, trains[0].rows[: networks.PROBED_ROWS])
    probe = dense(encoding.encoded(each[0], some)).astype("float32")
    if choice.model is None:
        build = default_network.builder(table, each, trains, columns, choice.hidden_units)
    else:
        build = partial(fold_encoders.own_network, choice.model, probe.shape[1], columns)
    first = networks.built(build(), probe)
    members = new_members(first, build, len(trains), probe)
    logits = choice.model is None or choice.from_logits
    if logits is None:
        logits = networks.gives_logits(first, first(probe, training=False))
    splits = fold_encoders.encoded_splits(each, plan.splits)
    trained = train_all(members, splits, Run(objective, logits, recipe), rng)
    inputs = [keras.Input(probe.shape[1:]) for _ in members]
    kinds = [(averaged(members, inputs, objective.task, logits), trained)]
    if choice.has_partners:
        layers, others = zip(*_partners(each, plan.splits, trained, objective, rng), strict=True)
        joined = MeanOfMembers(task=objective.task, from_logits=True, name="mean_of_partners")
        mean = joined([layer(one) for layer, one in zip(layers, inputs, strict=True)])
        kinds.append((mean, [one._replace(scores=trained[0].scores) for one in others]))
    if not (kinds := [one for one in kinds if not ranks_backwards(plan, one[1])]):
        raise NothingLearned(
            "What the training rows teach is reversed on the held-out ones, where positives score "
            "lower than the others. If those rows are later, drop the columns that drift with "
            "time, such as levels in place of changes; or train on a longer period."
        )
    mean, trained = kinds[0] if len(kinds) == 1 else _blended(kinds, plan, objective)
    mean = GapCheck(inputs=[("features", [])])([mean, inputs[0]])
    together = keras.Model(inputs if len(inputs) > 1 else inputs[0], mean)
    return encoding.behind(each, together, table), trained


def _partners(
    each: list[encoding.Encoders],
    splits: list[Split],
    trained: list[Trained],
    objective: Objective,
    rng: np.random.Generator,
) -> Iterator[tuple[keras.layers.Layer, Trained]]:
    # A raw table's flags are sparse too, but its other columns need trees.
    is_bag = isinstance(first := each[0][0], Standardize) and first.has_bag
    for number, (encoders, (train, held_out, _)) in enumerate(zip(each, splits, strict=True)):
        x = encoding.encoded(encoders, train.x, as_sparse=is_bag)
        later = (
            x if held_out.x is train.x else encoding.encoded(encoders, held_out.x, as_sparse=is_bag)
        )
        parts = (x[train.rows], *train.labels()), (later[held_out.rows], *held_out.labels())
        seed = int(rng.integers(2**31))
        layer = partners.fitted_partner(*parts, objective, seed, is_bag=is_bag)
        layer.name = f"partner_{number}"
        yield layer, partners.in_place_of(trained[number], layer, later)


def _blended(
    members: list[tuple[Tensor, list[Trained]]], plan: Plan, objective: Objective
) -> tuple[Tensor, list[Trained]]:
    """The plain mean of each kind's calibrated probabilities. A fitted weight did worse."""
    means, kinds = zip(*members, strict=True)
    blind = [held_out_of(plan, one) for one in kinds]
    calibrations = list(map(calibration_of, blind))

    def mean_for(*each: Predicted) -> Predicted:
        pairs = zip(calibrations, each, strict=True)
        p = np.mean([to_numpy(own(one.rows.outputs.astype("float32"))) for own, one in pairs], 0)
        rows = replace(each[0].rows, outputs=p.astype("float64"), from_logits=False)
        return Predicted(rows, each[0].places)

    apart = kinds[0][0].apart and mean_for(*(mean_apart(one) for one in kinds))
    calibrated = [layer(one) for layer, one in zip(calibrations, means, strict=True)]
    joined = MeanOfMembers(task=objective.task, from_logits=False, name="mean_of_kinds")
    return joined(calibrated), [Trained(mean_for(*blind), apart, kinds[0][0].scores)]
