"""From the networks' held-out rows to a calibration, a rule and a report."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from keras_eum._base.arguments import CONFIDENCE
from keras_eum._base.backend import to_numpy
from keras_eum._fit.plans import Plan
from keras_eum._fit.training import Predicted, Trained
from keras_eum._goal.objective import Objective
from keras_eum._rows.context import names_in
from keras_eum._rows.held_out import counted
from keras_eum._rows.rows import Rows
from keras_eum._rows.usable import is_at_chance, is_backwards
from keras_eum._statistics.estimates import check_views
from keras_eum._statistics.figures import Report
from keras_eum._statistics.report import report_on
from keras_eum.decisions._certify import final_rule, without_copies
from keras_eum.decisions._problem import Problem
from keras_eum.layers._calibration import Calibration, calibration_for
from keras_eum.layers._ensembles import mean_of
from keras_eum.layers._rule import DecisionRule

_TRUST = 2 / 3  # in the calibrated probabilities, beside the labels


class NothingLearned(ValueError):
    pass


class Blind(NamedTuple):
    """The rows that the networks were blind to, calibrated: all that a rule is tuned on."""

    held_out: Predicted
    apart: Predicted | None
    divided_rows: int
    copies: int
    has_weights: bool

    def with_context(self, context: dict[str, np.ndarray]) -> Self:
        """Which has a value for each place."""

        def joined(rows: Rows, places: np.ndarray) -> Predicted:
            own = {name: values[places] for name, values in context.items()}
            return Predicted(replace(rows, context=rows.context | own), places)

        return self._replace(
            held_out=joined(*self.held_out), apart=self.apart and joined(*self.apart)
        )


class Ruled(NamedTuple):
    rule: DecisionRule
    report: Report
    is_constant: bool  # whether the rule gives all held-out rows one decision


def calibrated(plan: Plan, trained: list[Trained]) -> tuple[Calibration, Blind]:
    held_out = held_out_of(plan, trained)
    calibration = calibration_of(held_out)

    def applied(rows: Rows, places: np.ndarray) -> Predicted:
        p = to_numpy(calibration(rows.outputs.astype("float32")))
        return Predicted(replace(rows.with_probabilities(p), units=plan.units_of(places)), places)

    apart = applied(*mean_apart(trained)) if trained[0].apart else None
    has_weights = plan.splits[0].held_out.has_weights
    return calibration, Blind(
        applied(*held_out), apart, plan.divided_rows, plan.copies, has_weights
    )


def calibration_of(held_out: Predicted) -> Calibration:
    return calibration_for(_with_weight(held_out.rows))


def mean_apart(trained: list[Trained]) -> Predicted:
    return _averaged([one.apart for one in trained if one.apart])


def steadied(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The best cut among a few dozen positives is partly chance, which these soft labels lack."""
    return labels + _TRUST * (probabilities - labels)


def ruled(
    objective: Objective, blind: Blind, confidence: float | None, *, steady: bool = False
) -> Ruled:
    def problem_on(rows: Rows) -> Problem:
        context = {name: rows.context[name] for name in names_in(objective.views)}
        return Problem.on(objective, replace(rows, context=context))

    tuning = problem_on(blind.held_out.rows)
    apart = blind.apart and without_copies(problem_on(blind.apart.rows))
    for problem in filter(None, (tuning, apart)):
        check_views(objective, problem.rows)
    aim, rows = tuning, tuning.rows
    if steady and not objective.limits:  # bounds are met on the labels themselves
        aim = problem_on(replace(rows, labels=steadied(rows.labels, rows.probabilities)))
    rule = final_rule(aim, apart if confidence else None, confidence, blind.divided_rows)
    judged = apart or tuning
    report = report_on(
        objective,
        judged.rows,
        judged.decisions_of(rule),
        confidence or CONFIDENCE,
        weighted=blind.has_weights,
        tuned_here=apart is None,
        copies=blind.copies,
    )
    decisions = tuning.decisions_of(rule)
    return Ruled(rule, report, bool((decisions == decisions[0]).all()))


def check_learned(plan: Plan, trained: list[Trained]) -> None:
    """Before a calibration, which would blame the order of the columns."""
    if is_at_chance(_with_weight(held_out_of(plan, trained).rows)):
        raise NothingLearned(
            "Training ended no better than a constant: the held-out rows rank as by chance. Check "
            "that `x` tells the labels apart, and is paired with them. If so, pass a lower "
            "`learning_rate` for a pretrained network, and a higher one or more `max_epochs` for a "
            "new one."
        )


def ranks_backwards(plan: Plan, trained: list[Trained]) -> bool:
    return is_backwards(_with_weight(held_out_of(plan, trained).rows))


def check_not_constant(objective: Objective, done: Ruled) -> None:
    if done.is_constant:
        raise NothingLearned(
            f"Training ended no better than a constant: for utility={objective.utility.name!r}, "
            "the best rule gives all held-out rows one decision. It takes a stronger network or "
            "more `max_epochs`, looser bounds, or a goal that values the rare class, such as F1."
        )


def held_out_of(plan: Plan, trained: list[Trained]) -> Predicted:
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
