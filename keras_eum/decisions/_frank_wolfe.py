"""Frank-Wolfe over the confusion counts that some classifier can reach.

Under bounds, or where the probabilities are far off, a swept rule replaces the mixture if it alone
meets the bounds, or leads by 2%.
"""

import numpy as np

from keras_eum._goal.gains import Line, select
from keras_eum._goal.objective import SMOOTHING, TRACE, Objective
from keras_eum._rows.confusion import Counts, count
from keras_eum._rows.rows import Rows
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._sweeps import OffsetSweeps, sweeps_for
from keras_eum.layers._picks import turns_for
from keras_eum.layers._rule import DecisionRule, make_rule

_MOST_STEPS = 100
_STEP_SIZES = np.concatenate([[0], np.geomspace(1e-3, 0.04, 12), np.linspace(0.05, 1, 39)])
_STEPS_FOR_EACH_MULTIPLIER = 4
# A swept rule fits these rows more closely, so a small lead says nothing about new ones.
_CLEAR_LEAD = 0.02
# Miscalibration that matters: beyond this many standard errors, by this share of the positives.
_CHANCE, _FAR_OFF = 3.0, 0.1


def mixture_rule(problem: Problem) -> DecisionRule:
    objective, rows, p = problem.objective, problem.rows, problem.rows.probabilities
    lines, mixture, reached = solve(objective, rows.labels, p, rows.weights, SMOOTHING)
    best_single = int(np.nan_to_num(objective.value(reached), nan=-np.inf).argmax())
    alone = np.eye(len(lines))
    mixtures = [alone[best_single], mixture]
    if objective.limits:
        # The mixture ends on the boundary, give or take; a little of the safest rule decides.
        safest = alone[objective.violations(reached).max(axis=-1).argmin()]
        mixtures += [mixture + part * (safest - mixture) for part in np.geomspace(0.005, 1, 12)]
    rules = (mixed_rule(lines, weights, objective, p, rows.from_logits) for weights in mixtures)
    rule = max(rules, key=problem.value_of)
    if objective.limits or _is_miscalibrated(rows):
        # Prices trust the probabilities, so they cannot find a rule that only the labels show.
        swept = _swept_rule(problem, lines[best_single])
        value = problem.value_of(rule)
        lead = 0 if objective.unmet(problem.counts_of(rule)) else _CLEAR_LEAD * abs(value)
        rule = swept if problem.value_of(swept) > value + lead else rule
    return rule


def _is_miscalibrated(rows: Rows) -> bool:
    """Whether the expected positives, or those among the likelier rows, are far off."""
    p, weights = rows.probabilities, rows.weights
    errors = weights * (p - rows.labels)
    sides = (p >= p.mean(axis=0), p < p.mean(axis=0))
    gaps, noise = (
        np.array([(one * side).sum(axis=0) for side in sides]) for one in (errors, errors**2)
    )
    beyond_chance = (abs(gaps) - _CHANCE * np.sqrt(noise)).clip(0).sum()
    return bool(beyond_chance > _FAR_OFF * (weights * rows.labels).sum())


def _swept_rule(problem: Problem, start: Line) -> DecisionRule:
    if problem.objective.top_k is None or start.offset is None:
        return sweeps_for(problem).best_rule()
    objective, zeros = problem.objective, np.zeros(problem.objective.num_labels)
    gains = start.gains(problem.rows.probabilities)
    scale = abs(gains).max() or 1.0
    offsets = scale * OffsetSweeps(problem, gains / scale).ascend(zeros)
    line = Line(start.slope, start.offset + offsets)
    return make_rule([line], objective.task, objective.top_k, from_logits=problem.rows.from_logits)


def mixed_rule(
    lines: list[Line], mixture: np.ndarray, objective: Objective, p: np.ndarray, from_logits: bool
) -> DecisionRule:
    used = np.flatnonzero(mixture > 1e-6)
    return make_rule(
        [lines[i] for i in used],
        objective.task,
        objective.top_k,
        mixture=mixture[used] / mixture[used].sum(),
        turns=turns_for(p) if len(used) > 1 else None,
        from_logits=from_logits,
    )


def plain_line(objective: Objective) -> Line:
    """The rule of 0.5, or of the most probable labels."""
    m = objective.num_labels
    return Line(np.eye(m), None) if objective.full_matrix else Line(np.ones(m), np.full(m, -0.5))


def solve(
    objective: Objective, labels: np.ndarray, p: np.ndarray, weights: np.ndarray, smoothing: float
) -> tuple[list[Line], np.ndarray, Counts]:
    """The rules visited, their weights in the mixture, and the counts of each."""

    def counts_of(line: Line) -> Counts:
        decisions = select(line.gains(p), objective.budget)
        return count(labels, decisions, weights, full_matrix=objective.full_matrix)

    lines, mixture = [plain_line(objective)], np.ones(1)
    current = counts_of(lines[0])
    reached, multipliers = [current], np.zeros(len(objective.limits))
    for step in range(_MOST_STEPS * (2 if objective.limits else 1)):
        lines.append(objective.line(objective.smoothed(current, smoothing), multipliers))
        reached.append(counts_of(lines[-1]))
        direction = reached[-1].plus(current, -1.0)
        size, stalled = _best_step(objective, current, direction, multipliers)
        current, mixture = current.plus(direction, size), np.append(mixture * (1 - size), size)
        if stalled and not objective.limits:
            break
        if objective.limits and (stalled or step % _STEPS_FOR_EACH_MULTIPLIER == 0):
            multipliers = objective.next_multipliers(current, multipliers, 1.0)
    return lines, mixture, Counts(np.stack(part) for part in zip(*reached, strict=True))


def _best_step(
    objective: Objective, counts: Counts, direction: Counts, multipliers: np.ndarray
) -> tuple[float, bool]:
    """How far to go, and whether that gains next to nothing."""
    sizes = _STEP_SIZES.reshape(-1, *[1] * counts[0].ndim)
    trials = objective.smoothed(counts.plus(direction, sizes), TRACE)
    values = objective.smooth_value(trials.shares, multipliers)
    best = np.nan_to_num(values, nan=-np.inf).argmax()
    return _STEP_SIZES[best], not values[best] - values[0] > 1e-6 * (abs(values[0]) + 1e-30)
