"""From the networks' held-out rows to a calibration, a rule and a report."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_eum._base.arguments import CONFIDENCE
from keras_eum._base.backend import to_numpy
from keras_eum._fit.members import Trained
from keras_eum._fit.networks import mean_of
from keras_eum._fit.plans import Plan
from keras_eum._goal.objective import Objective
from keras_eum._rows.held_out import counted
from keras_eum._rows.rows import Rows
from keras_eum._statistics.figures import Report
from keras_eum._statistics.report import report_on
from keras_eum.decisions._certify import final_rule, without_copies
from keras_eum.decisions._problem import Problem
from keras_eum.layers._calibration import Calibration, calibration_for
from keras_eum.layers._rule import DecisionRule


class Finished(NamedTuple):
    calibration: Calibration
    rule: DecisionRule
    report: Report
    places: np.ndarray  # of the held-out rows, ascending
    probabilities: np.ndarray  # theirs


def finished(objective: Objective, plan: Plan, trained: list[Trained]) -> Finished:
    places, held_out = _held_out(plan, trained)
    has_weight = held_out.weights.any(axis=1)
    places, held_out = places[has_weight], held_out.take(has_weight)
    calibration = calibration_for(counted(held_out))

    def calibrated(rows: Rows, places: np.ndarray) -> Rows:
        probabilities = to_numpy(calibration(rows.outputs.astype("float32")))
        return replace(rows.with_probabilities(probabilities), units=plan.units_of(places))

    held_out = calibrated(held_out, places)
    tuning, apart = Problem(objective, counted(held_out)), None
    if (kept := plan.splits[0].apart) is not None:
        rows = calibrated(_averaged([one.apart for one in trained if one.apart]), kept.rows)
        apart = without_copies(Problem(objective, counted(rows)))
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
    return Finished(calibration, rule, report, places, held_out.outputs.astype("float32"))


def _held_out(plan: Plan, trained: list[Trained]) -> tuple[np.ndarray, Rows]:
    """Each row has the outputs of all the networks that were blind to it."""
    places, parts = [one.held_out.rows for one in plan.splits], [one.held_out for one in trained]
    if all(np.array_equal(own, places[0]) for own in places):
        return places[0], _averaged(parts)
    order = np.argsort(joined := np.concatenate(places))
    return joined[order], Rows.joined(parts).take(order)


def _averaged(each: list[Rows]) -> Rows:
    outputs = [ops.convert_to_tensor(rows.outputs.astype("float32")) for rows in each]
    mean = mean_of(outputs, each[0].task, each[0].from_logits)
    return replace(each[0], outputs=to_numpy(mean).astype("float64"))
