"""From the networks' held-out rows to a calibration, a rule and a report."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_eum._base.arguments import CONFIDENCE
from keras_eum._base.backend import to_numpy
from keras_eum._fit.plans import Plan
from keras_eum._fit.training import Predicted, Trained
from keras_eum._goal.objective import Objective
from keras_eum._rows.held_out import counted
from keras_eum._rows.rows import Rows
from keras_eum._rows.usable import is_at_chance
from keras_eum._statistics.figures import Report
from keras_eum._statistics.report import report_on
from keras_eum.decisions._certify import final_rule, without_copies
from keras_eum.decisions._problem import Problem
from keras_eum.layers._calibration import Calibration, calibration_for
from keras_eum.layers._ensembles import mean_of
from keras_eum.layers._rule import DecisionRule


class NothingLearned(ValueError):
    pass


class Finished(NamedTuple):
    calibration: Calibration
    rule: DecisionRule
    report: Report
    places: np.ndarray  # of the held-out examples, ascending
    held_out: Rows  # with their calibrated probabilities
    is_constant: bool  # whether the rule gives them all one decision


def finished(objective: Objective, plan: Plan, trained: list[Trained]) -> Finished:
    held_out, places = _held_out(plan, trained)
    calibration = calibration_for(_with_weight(held_out))

    def calibrated(rows: Rows, places: np.ndarray) -> Rows:
        probabilities = to_numpy(calibration(rows.outputs.astype("float32")))
        return replace(rows.with_probabilities(probabilities), units=plan.units_of(places))

    held_out = calibrated(held_out, places)
    tuning, apart = Problem.on(objective, held_out), None
    if kept := [one.apart for one in trained if one.apart]:
        apart = without_copies(Problem.on(objective, calibrated(*_averaged(kept))))
    rule, judged = final_rule(tuning, apart, plan.confidence, plan.divided_rows), apart or tuning
    report = report_on(
        objective,
        judged.rows,
        judged.decisions_of(rule),
        plan.confidence or CONFIDENCE,
        weighted=plan.splits[0].held_out.has_weights,
        tuned_here=apart is None,
        copies=plan.copies,
    )
    decisions = tuning.decisions_of(rule)
    is_constant = bool((decisions == decisions[0]).all())
    return Finished(
        calibration, rule, report, places[held_out.example_starts], held_out, is_constant
    )


def check_learned(plan: Plan, trained: list[Trained]) -> None:
    """Before a calibration, which would blame the order of the columns."""
    if is_at_chance(_with_weight(_held_out(plan, trained).rows)):
        raise NothingLearned(
            "Training ended no better than a constant: the held-out rows rank as by chance. Check "
            "that `x` tells the labels apart, and is paired with them. If so, pass a lower "
            "`learning_rate` for a pretrained network, and a higher one or more `max_epochs` for a "
            "new one."
        )


def check_not_constant(objective: Objective, done: Finished) -> None:
    if done.is_constant:
        raise NothingLearned(
            f"Training ended no better than a constant: for utility={objective.utility.name!r}, "
            "the best rule gives all held-out rows one decision. It takes a stronger network or "
            "more `max_epochs`, looser bounds, or a goal that values the rare class, such as F1."
        )


def _held_out(plan: Plan, trained: list[Trained]) -> Predicted:
    """Examples with weight, by place, with the outputs of all networks that were blind to each."""
    parts = [one.held_out for one in trained]
    is_first: Any = True
    if all(np.array_equal(one.held_out.rows, plan.splits[0].held_out.rows) for one in plan.splits):
        rows, places = _averaged(parts)
    else:
        rows = Rows.joined([part.rows for part in parts])
        places = np.concatenate([part.places for part in parts])
        # A splitter may hold a row out several times.
        networks = np.repeat(np.arange(len(parts)), [len(part.places) for part in parts])
        _, firsts, examples = np.unique(places, return_index=True, return_inverse=True)
        is_first = networks == networks[firsts][examples]
    order = np.flatnonzero(rows.are_in_counted_example & is_first)
    order = order[np.argsort(places[order], kind="stable")]
    return Predicted(rows.take(order), places[order])


def _with_weight(rows: Rows) -> Rows:
    return counted(replace(rows, seen=None))


def _averaged(each: list[Predicted]) -> Predicted:
    outputs = [ops.convert_to_tensor(one.rows.outputs.astype("float32")) for one in each]
    first, places = each[0]
    mean = mean_of(outputs, first.task, first.from_logits)
    return Predicted(replace(first, outputs=to_numpy(mean).astype("float64")), places)
