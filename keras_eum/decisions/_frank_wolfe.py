"""Frank-Wolfe over the confusion counts that some classifier can reach."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_eum._backend import Tensor, compiled, doubles, tf
from keras_eum._confusion import Counts, add, count, to_shares
from keras_eum._gains import Line, Objective, select
from keras_eum._tasks import Task
from keras_eum._trade_offs import warn_if_gamed
from keras_eum.decisions._offset_sweeps import OffsetSweeps
from keras_eum.decisions._problem import Problem, unmet_limits
from keras_eum.decisions._thresholds import SHRINKAGE, tuned_rule
from keras_eum.layers._picks import turns_for
from keras_eum.layers._rule import DecisionRule, make_rule
from keras_eum.utilities._lookup import UtilityLike

_MOST_STEPS = 100
_STEP_SIZES = np.concatenate([[0], np.geomspace(1e-3, 0.04, 12), np.linspace(0.05, 1, 39)])
_STEPS_FOR_EACH_MULTIPLIER = 4
_SMOOTHING = 0.3  # rows
# A swept rule fits these rows more closely, so a small lead says nothing about new ones.
_CLEAR_LEAD = 0.02


def frank_wolfe(
    utility: UtilityLike,
    y_true: Any,
    probabilities: Any,
    *,
    task: Task | None = None,
    top_k: int | None = None,
    sample_weight: Any = None,
    ignore_class: int | None = None,
    from_logits: bool = False,
) -> DecisionRule:
    """A mixture of cost-sensitive rules that maximizes the utility on validation rows.

    Use it with a budget, or for a cost matrix. It needs calibrated probabilities. Where
    one of its rules alone beats the mixture, that rule is returned. If a `Constrained`
    utility cannot be met, a warning says how near the returned rule comes.

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        y_true: The labels.
        probabilities: Calibrated probabilities for those rows.
        task: Needed only where `y_true` has the shape of `probabilities`, with several
            columns.
        top_k: Predict exactly this many labels for each row.
        sample_weight: A weight for each row, or for each label.
        ignore_class: A label value to leave out.
        from_logits: Whether `probabilities` holds logits. The rule then takes logits too.
    """
    problem = Problem(
        utility,
        y_true,
        probabilities,
        task=task,
        top_k=top_k,
        sample_weight=sample_weight,
        ignore_class=ignore_class,
        from_logits=from_logits,
    )
    objective = problem.objective
    warn_if_gamed(objective)
    solver = FrankWolfe(objective, _SMOOTHING)
    lines, mixture, reached = solver.solve(problem.labels, problem.probabilities, problem.weights)
    best_single = int(np.nan_to_num(objective.value(reached), nan=-np.inf).argmax())
    alone = np.eye(len(lines))
    mixtures = [alone[best_single], mixture]
    if objective.constrained:
        # The mixture ends on the boundary, give or take; a little of the safest rule decides.
        safest = alone[objective.violations(reached).numpy().max(axis=-1).argmin()]
        mixtures += [mixture + part * (safest - mixture) for part in np.geomspace(0.005, 1, 12)]
    rules = (
        mixed_rule(
            lines,
            weights,
            objective.task,
            problem.top_k,
            problem.probabilities,
            problem.from_logits,
        )
        for weights in mixtures
    )
    rule = max(rules, key=problem.value_of)
    if objective.constrained:
        # Prices trust the probabilities, so they cannot find a bound that only the labels reach.
        swept = _swept_rule(problem, lines[best_single])
        value = problem.value_of(rule)
        lead = 0 if unmet_limits(objective, problem.counts_of(rule)) else _CLEAR_LEAD * abs(value)
        rule = swept if problem.value_of(swept) > value + lead else rule
    return problem.checked(rule)


def _swept_rule(problem: Problem, start: Line) -> DecisionRule:
    if problem.top_k is None or start.offset is None:
        return tuned_rule(problem, SHRINKAGE)
    objective, zeros = problem.objective, np.zeros(problem.objective.num_labels)
    gains = np.asarray(start.gains(problem.probabilities))
    scale = abs(gains).max() or 1.0
    offsets = scale * OffsetSweeps(problem, gains / scale).ascend(zeros)
    line = Line(start.slope, start.offset + offsets)
    return make_rule([line], objective.task, problem.top_k, from_logits=problem.from_logits)


def mixed_rule(
    lines: list[Line],
    mixture: np.ndarray,
    task: Task,
    top_k: int | None,
    probabilities: np.ndarray,
    from_logits: bool,
) -> DecisionRule:
    used = np.flatnonzero(mixture > 1e-6)
    return make_rule(
        [lines[i] for i in used],
        task,
        top_k,
        mixture=mixture[used] / mixture[used].sum(),
        turns=turns_for(probabilities) if len(used) > 1 else None,
        from_logits=from_logits,
    )


def plain_line(objective: Objective) -> Line:
    """The rule of 0.5, or of the most probable labels."""
    m = objective.num_labels
    return Line(np.eye(m), None) if objective.full_matrix else Line(np.ones(m), np.full(m, -0.5))


class FrankWolfe:
    """Traced once, so that it can solve again as rows arrive."""

    def __init__(self, objective: Objective, smoothing: float) -> None:
        self._objective, self._smoothing = objective, smoothing
        rows = doubles(None, objective.num_labels)
        specs = objective.counts_spec, doubles(objective.num_limits), rows, rows, rows
        self._compiled_step = compiled(self._step, *specs)

    def solve(
        self, labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
    ) -> tuple[list[Line], np.ndarray, Counts]:
        """The rules visited, their weights in the mixture, and the counts of each."""
        objective = self._objective
        weights = np.broadcast_to(weights, labels.shape)
        rows = tuple(tf.constant(part, tf.float64) for part in (labels, probabilities, weights))
        lines, mixture = [plain_line(objective)], np.ones(1)
        current = self._counts(lines[0], *rows)
        reached = [current]
        multipliers = tf.zeros(objective.num_limits, tf.float64)
        for step in range(_MOST_STEPS * (2 if objective.constrained else 1)):
            line, counts, size, gain, current = self._compiled_step(current, multipliers, *rows)
            lines.append(line)
            reached.append(counts)
            mixture = np.append(mixture * (1 - float(size)), float(size))
            stalled = not gain > 1e-6
            if objective.constrained is None:
                if stalled:
                    break
            elif stalled or step % _STEPS_FOR_EACH_MULTIPLIER == 0:
                multipliers = objective.next_multipliers(current, multipliers, 1.0)
        return lines, mixture, tuple(tf.stack(part) for part in zip(*reached, strict=True))

    def _counts(self, line: Line, labels: Tensor, p: Tensor, weights: Tensor) -> Counts:
        decisions = select(line.gains(p), self._objective.budget)
        return count(labels, decisions, weights, full_matrix=self._objective.full_matrix)

    def _step(self, current: Counts, multipliers: Tensor, *rows: Tensor) -> tuple[Any, ...]:
        objective = self._objective
        line = objective.line(objective.smoothed(current, self._smoothing), multipliers)
        counts = self._counts(line, *rows)
        direction = add(counts, current, -1.0)
        sizes = tf.constant(_STEP_SIZES.reshape(-1, *[1] * len(current[0].shape)))
        # A trace of smoothing only, so that a product of recalls can leave zero.
        trials = objective.smoothed(add(current, direction, sizes), 1e-6)
        values = objective.smooth_value(to_shares(trials), multipliers)
        size = tf.gather(_STEP_SIZES, tf.argmax(values))
        gain = (tf.reduce_max(values) - values[0]) / (tf.abs(values[0]) + 1e-30)
        return line, counts, size, gain, add(current, direction, size)
