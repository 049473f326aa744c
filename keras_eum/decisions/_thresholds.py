"""`tune_thresholds`: exact sweeps, one label or class at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from keras_eum import _arguments
from keras_eum._gains import Line
from keras_eum._tasks import Task
from keras_eum.decisions._problem import Problem, unmet_limits
from keras_eum.decisions._sweeps import ClassSweeps, LabelSweeps
from keras_eum.layers._rule import DecisionRule, make_rule
from keras_eum.utilities._lookup import UtilityLike


def tune_thresholds(
    utility: UtilityLike,
    y_true: Any,
    probabilities: Any,
    *,
    task: Task | None = None,
    shrinkage: float = 10.0,
    sample_weight: Any = None,
    ignore_class: int | None = None,
) -> DecisionRule:
    """The best threshold for each label, or offset for each class, on validation rows.

    One column gets the best of all thresholds. Several are swept in turn, starting from
    the best shared rule, until none improves: that is the optimum for macro and micro
    F-measures, and a local one otherwise. If a `Constrained` utility cannot be met, a
    warning says how near the returned rule comes.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        y_true: The labels.
        probabilities: A model's outputs for those rows. They need not be calibrated.
        task: Needed only where `y_true` has the shape of `probabilities`, with several
            columns.
        shrinkage: With several columns, a label with this many positives ends halfway
            between its own best logit and the shared one. 0 turns that off.
        sample_weight: A weight for each row, or for each label.
        ignore_class: A label value to leave out.
    """
    shrinkage = _arguments.number("shrinkage", shrinkage, least=0)
    problem = Problem(
        utility,
        y_true,
        probabilities,
        task=task,
        sample_weight=sample_weight,
        ignore_class=ignore_class,
    )
    resolved, ones = problem.objective.task, np.ones(problem.objective.num_labels)
    multiclass = resolved == "multiclass"
    sweeps = ClassSweeps(problem) if multiclass else LabelSweeps(problem)
    shared = sweeps.shared()
    own = sweeps.ascend(shared)

    def rule(levels: np.ndarray) -> DecisionRule:
        line = Line(np.exp(levels - levels.max()), 0 * ones) if multiclass else Line(ones, -levels)
        return make_rule([line], resolved)

    if len(ones) == 1 or shrinkage == 0:
        return problem.checked(rule(own))
    weights = problem.weights / problem.weights[problem.weights > 0].mean()
    positives = (weights * problem.labels).sum(axis=0)
    # Shrinking may break a constraint, which comes first.
    for strength in (shrinkage, shrinkage / 4, shrinkage / 16):
        trust = positives / (positives + strength)
        if multiclass:
            shrunk = shared + trust * (own - shared - np.average(own - shared, weights=trust))
        else:
            logits = special.logit(np.clip([own, shared], 1e-30, 1 - 1e-9))
            shrunk = special.expit(trust * logits[0] + (1 - trust) * logits[1])
        candidate = rule(shrunk)
        if not unmet_limits(problem.objective, problem.counts_of(candidate)):
            return problem.checked(candidate)
    return problem.checked(rule(own))
