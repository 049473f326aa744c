"""From held-out outputs to a calibration, a rule and a report."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import to_numpy
from keras_eum._fit.members import Trained
from keras_eum._fit.plans import Plan
from keras_eum._fit.predicting import Batches
from keras_eum._goal.objective import Objective
from keras_eum._rows.arrays import as_host_array
from keras_eum._statistics.figures import Report
from keras_eum._statistics.report import report_on
from keras_eum.decisions._certify import certified_rule, check_enough_rows, without_copies
from keras_eum.decisions._choice import best_rule
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._tuner import SHRINKAGE
from keras_eum.layers import Calibration, DecisionRule


class Finished(NamedTuple):
    calibration: Calibration
    rule: DecisionRule
    probabilities: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    report: Report


def check_certifiable(objective: Objective, plan: Plan) -> None:
    """What cannot work should not cost a training run."""
    if plan.confidence is not None and plan.apart is not None and objective.limits:
        blank = np.zeros((len(plan.apart.rows), objective.num_labels))
        sample = _problem(objective, plan.apart, blank, plan).sample
        check_enough_rows(objective, sample, plan.confidence, plan.divided_rows)


def finished(
    objective: Objective,
    plan: Plan,
    trained: list[Trained],
    mean_outputs: Callable[[Batches], np.ndarray],
    from_logits: bool,
) -> Finished:
    """`mean_outputs` are those of all networks together, for rows that none has trained on."""
    held_out = plan.folds[0][1]
    if len(plan.folds) > 1 and all(own is held_out for _, own in plan.folds):
        outputs = mean_outputs(held_out)
    else:
        places = np.concatenate([own.rows for _, own in plan.folds])
        held_out = held_out.only(np.sort(places))
        outputs = np.concatenate([one.outputs for one in trained])[np.argsort(places)]
    labels, weights = as_host_array("y", held_out.y[held_out.rows]), held_out.weights[held_out.rows]
    calibration = Calibration(task=objective.task, from_logits=from_logits)
    calibration.adapt(outputs, labels, sample_weight=weights)
    probabilities = to_numpy(calibration(outputs.reshape(len(labels), -1)))
    judged = tuning = _problem(objective, held_out, probabilities, plan)
    if plan.apart is not None:
        new = calibration(mean_outputs(plan.apart))
        judged = without_copies(_problem(objective, plan.apart, new, plan))
    if plan.confidence is not None and objective.limits:
        rule = certified_rule(judged, plan.confidence, SHRINKAGE, tuning, plan.divided_rows)
    else:
        rule = tuning.checked(best_rule(tuning))
    report = report_on(
        judged.sample,
        objective,
        judged.decisions_of(rule),
        plan.confidence or arguments.CONFIDENCE,
        weighted=plan.has_weights,
        tuned_here=plan.apart is None,
        copies=plan.copies,
    )
    return Finished(calibration, rule, probabilities, labels, held_out.rows, report)


def _problem(objective: Objective, batches: Batches, probabilities: Any, plan: Plan) -> Problem:
    y, weights = batches.y[batches.rows], batches.weights[batches.rows]
    groups = None if plan.groups is None else plan.groups[batches.rows]
    goal, task, top_k = objective.utility, objective.task, objective.top_k
    return Problem(goal, y, probabilities, task, weights, top_k=top_k, groups=groups)
