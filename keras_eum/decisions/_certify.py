"""A rule whose bounds hold on new rows, by Learn then Test.

Candidates are tested in an order that the tested labels did not choose, from safe to bold, until
one fails. A wrong one is then passed only if the first wrong one is, which one test controls.

The surest few rows are too few to pass a test of precision, so the sequence has several starts,
which share the risk and hand it on. Bounds that pull opposite ways share it too.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base import arguments
from keras_eum._goal.examples import ExampleObjective
from keras_eum._goal.objective import Objective, is_per_example
from keras_eum._rows.confusion import Counts
from keras_eum._rows.copies import scored_once
from keras_eum._statistics.estimates import estimate
from keras_eum._statistics.figures import Quantity
from keras_eum._statistics.intervals import Estimate, Rate
from keras_eum.decisions._choice import best_rule
from keras_eum.decisions._frank_wolfe import mixture_rule
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._sweeps import ThresholdSweeps, sweeps_for
from keras_eum.decisions._sweeps.base import SHRINKAGE, best_place
from keras_eum.layers._rule import DecisionRule
from keras_eum.utilities import Constrained, Utility
from keras_eum.utilities._rates import PRECISION

# The surest few rows are too few to pass a test of precision, so it starts at several sizes.
_FEWEST_FLAGGED, _GROWTHS = 20, (1, 3, 9, 27)
# Of the way from a bound to a perfect score: rules are tuned for each, and mixed in between.
# The last is looser than the bound, since the tested rows may show room that the tuned ones lack.
_TIGHTENINGS, _STEPS_BETWEEN = (1.0, 0.8, 0.55, 0.3, 0.1, -0.15), 8
# The safest rule may flag too few rows to pass, so the tests start at this many of the tuned ones.
_STARTS = 3
# Rules under a budget cannot be mixed that way, so they are tuned at closer steps.
_BUDGETED_TIGHTENINGS, _BUDGETED_STARTS = (0.55, 0.3, 0.2, 0.1, 0.05, 0.0), [0, 2]
# Of the rows, that propose rules. Only the others narrow the margin, so they are the larger part.
_TUNING_SHARE = 1 / 3
# Where each test takes a jackknife, only this many thresholds are tried.
_TRIED_THRESHOLDS = 48
# For an error's estimate of the rows needed: the factors tried, and on how many thresholds.
_GROWTHS_OF_ROWS, _THRESHOLDS_FOR_ADVICE = 1.1 ** np.arange(150), 2000
_OR_NONE = "With confidence=None, only the given rows must meet them."


class _Path(NamedTuple):
    """Rules from safe to bold, each made when it is needed, and good until the next is."""

    rule: Callable[[int], DecisionRule]
    length: int
    starts: list[int]


def confidence_for(utility: Utility, confidence: Any) -> float | None:
    """None where nothing is to be certified. The default suits any goal, other values do not."""
    if confidence is None:
        return None
    confidence = arguments.confidence(confidence)
    if isinstance(utility, Constrained):
        return confidence
    if confidence != arguments.CONFIDENCE:
        raise ValueError(
            f"confidence={confidence} makes bounds hold, but utility={utility.name!r} "
            "has none. Pass a `Constrained` utility, or get an interval from `report`."
        )
    return None


def certified_rule(
    problem: Problem,
    confidence: float,
    shrinkage: float,
    others: Problem | None = None,
    rows: int | None = None,
) -> DecisionRule:
    """`others` are rows that propose rules, and choose among those that pass.

    `problem` can then report on the rule. Without them, some of its own rows propose, if needed.
    An error counts in `rows`, those that the user gave.
    """
    objective, risk, rows = problem.objective, 1 - confidence, rows or problem.rows.num_examples
    problem, bounded = without_copies(problem), _bounded(objective)
    has_one_threshold = objective.task == "binary" and not (objective.views or objective.by_example)
    directions = set(map(_direction, bounded)) if has_one_threshold else {0}
    if 0 not in directions and problem.rows.are_trials:
        return _among_all_thresholds(problem, others, risk, rows)
    if directions in ({1}, {-1}) and not any(map(_is_precision, bounded)):
        check_enough_rows(problem, confidence, rows)
        path = _threshold_path(problem, directions.pop())
        return _along(path, problem, others or problem, risk, rows)
    if objective.by_example and objective.top_k:
        return _along(_Path(lambda _: best_rule(problem), 1, [0]), problem, problem, risk, rows)
    tuning = others
    if tuning is None:
        units = problem.rows.num_units
        if units < 3:
            raise _too_few(problem, risk, rows, 30 / units)
        drawn = np.random.default_rng(0).permutation(units)[problem.rows.unit_numbers]
        tunes = drawn < _TUNING_SHARE * units
        tuning, problem = problem.only(tunes), problem.only(~tunes)
    check_enough_rows(problem, confidence, rows)
    path = _budgeted_path(tuning) if objective.top_k else _swept_path(tuning, shrinkage)
    return _along(path, problem, others or problem, risk, rows)


def final_rule(tuning: Problem, apart: Problem | None, confidence: Any, rows: int) -> DecisionRule:
    """Of a training run, whose rows `apart` certify any bounds."""
    if apart is None or not tuning.objective.limits:
        return tuning.checked(best_rule(tuning))
    return certified_rule(apart, confidence, SHRINKAGE, tuning, rows)


def without_copies(problem: Problem) -> Problem:
    """Each row is then a unit of its own, so that none is looked for again."""
    rows = problem.rows
    if rows.units is not None:
        return problem
    counted = scored_once(rows.outputs, rows.labels)
    problem = Problem(problem.objective, replace(rows, units=rows.unit_numbers))
    return problem if counted.all() else problem.only(counted)


def check_enough_rows(problem: Problem, confidence: float, rows: int) -> None:
    """Raises if neither a perfect rule nor an empty one could pass, on its part of the `rows`."""
    objective, labels = problem.objective, problem.rows.labels
    if not labels.any():
        raise _too_few(problem, 1 - confidence, rows, _FEWEST_FLAGGED)
    if isinstance(objective, ExampleObjective) and (
        reasons := objective.out_of_reach(objective.count(problem.rows, labels))
    ):
        raise ValueError(f"{_none_shown(objective, 1 - confidence)}: {'; '.join(reasons)}.")
    for quantity in _bounded(objective):
        trials = (labels, 0 * labels)[: 1 if objective.budget else 2]
        found = [[estimate(quantity.objective, problem.rows, decisions)] for decisions in trials]
        factor = min(_growth_needed([quantity], one, 1 - confidence) for one in found)
        if 1 < factor < math.inf:
            raise _too_few(problem, 1 - confidence, rows, factor)


def _among_all_thresholds(
    problem: Problem, others: Problem | None, risk: float, rows: int
) -> DecisionRule:
    """Bounds that want more flags are tested from the lowest threshold up, and others down."""
    objective, sweeps = problem.objective, ThresholdSweeps(problem)
    bounded, (thresholds, cells) = _bounded(objective), sweeps.cuts[0]
    counts, flagged = Counts(cells[..., None]), cells[0] + cells[1]
    directions = {_direction(quantity) for quantity in bounded}
    passed, share = np.ones(len(thresholds), bool), risk / len(directions)
    for direction in directions:
        own = [quantity for quantity in bounded if _direction(quantity) == direction]

        def passes(places: np.ndarray, risk: float, own: list[Quantity] = own) -> np.ndarray:
            return _pass(own, _rates(own, Counts(cells[:, places, None])), risk)

        order, starts = np.arange(len(thresholds))[::-direction], [0]
        if floors := [one.limits[0].bound for one in own if _is_precision(one)]:
            fewest = math.log(share / len(_GROWTHS)) / math.log(
                np.clip(max(floors), 0.01, 1 - 1e-9)
            )
            sizes = max(_FEWEST_FLAGGED, fewest) * np.array(_GROWTHS)
            starts = np.searchsorted(flagged, sizes[sizes <= flagged[-1]]).tolist() or [0]
        passed &= _in_sequence(passes, order, starts, share, chunk=4096)
    if not passed.any():
        level = share / (len(_GROWTHS) if any(map(_is_precision, bounded)) else 1)
        spread = np.unique(np.geomspace(1, len(thresholds), _THRESHOLDS_FOR_ADVICE).astype(int)) - 1
        some = _rates(bounded, Counts(cells[:, spread, None]))
        raise _not_shown(problem, risk, rows, _growth_needed(bounded, some, level))
    judged = counts if others is None else ThresholdSweeps(others).counts_at_each(thresholds)
    values = np.where(passed, objective.parts[0].value(judged), -np.inf)
    # Among equals, the one that leaves the bounds the most room.
    chosen = best_place(values, objective.violations(counts).max(axis=-1))
    return sweeps.rule(thresholds[chosen : chosen + 1])


def _threshold_path(problem: Problem, direction: int) -> _Path:
    """Bounds that all want more flags, or all fewer, give the order, so no rows need propose it."""
    sweeps = ThresholdSweeps(problem)
    thresholds, cells = sweeps.cuts[0]
    safest = len(thresholds) - 1 if direction > 0 else 0
    is_met = problem.objective.violations(Counts(cells[..., None])).max(axis=-1) <= 0
    # They are spread evenly over the positives that may be missed, or the rows that may be flagged.
    amounts = cells[0] if direction > 0 else cells[0] + cells[1]
    allowed = np.append(amounts[is_met], amounts[safest])
    places = np.searchsorted(amounts, np.linspace(allowed.min(), allowed.max(), _TRIED_THRESHOLDS))
    path = thresholds[np.union1d(places, [safest])][::-direction]
    return _Path(lambda place: sweeps.trial(path[place : place + 1]), len(path), [0])


def _swept_path(tuning: Problem, shrinkage: float) -> _Path:
    plain = sweeps_for(tuning)
    tuned = [(one.best_levels(shrinkage), one) for one in map(plain.tightened, _TIGHTENINGS)]
    anchors = [levels for levels, one in tuned if one.meets(levels)]
    if len(anchors) <= _STARTS:
        # With little room to spare, the safest rule is one that came nearest to a tighter bound.
        nearest = [levels for levels, one in tuned if not one.meets(levels) and plain.meets(levels)]
        anchors = nearest[-1:] + anchors or [tuned[-1][0]]
    parts = np.arange(_STEPS_BETWEEN) / _STEPS_BETWEEN
    path = [plain.between(safe, bold, part) for safe, bold in pairwise(anchors) for part in parts]
    path.append(anchors[-1])
    # Each example is a trial of a mean, however few entries are flagged.
    are_means = all(is_per_example(limit.utility) for limit in tuning.objective.limits)
    starts = list(range(0, len(path), _STEPS_BETWEEN)[: 1 if are_means else _STARTS])
    return _Path(lambda place: plain.trial(path[place]), len(path), starts)


def _budgeted_path(tuning: Problem) -> _Path:
    rule = cache(lambda place: mixture_rule(tuning.tightened(_BUDGETED_TIGHTENINGS[place])))
    return _Path(rule, len(_BUDGETED_TIGHTENINGS), _BUDGETED_STARTS)


def _along(path: _Path, problem: Problem, judge: Problem, risk: float, rows: int) -> DecisionRule:
    objective, bounded = problem.objective, _bounded(problem.objective)
    values = np.full(path.length, -np.inf)

    @cache
    def estimates(place: int) -> list[Estimate]:
        rule = path.rule(place)
        decisions = problem.decisions_of(rule)
        counts = problem.counts_at(decisions) if judge is problem else judge.counts_of(rule)
        values[place] = objective.parts[0].value(counts)
        return [estimate(one.objective, problem.rows, decisions) for one in bounded]

    def passes(places: np.ndarray, risk: float) -> np.ndarray:
        return np.array([_pass(bounded, estimates(int(place)), risk) for place in places])

    order = np.arange(path.length)
    passed = _in_sequence(passes, order, path.starts, risk, chunk=1)
    if not passed.any():
        level = risk / len(path.starts)
        factor = min(_growth_needed(bounded, estimates(i), level) for i in range(path.length))
        raise _not_shown(problem, risk, rows, factor)
    return path.rule(best_place(np.where(passed, values, -np.inf), order))


def _in_sequence(
    passes: Callable[[np.ndarray, float], np.ndarray],
    order: np.ndarray,
    starts: list[int],
    risk: float,
    chunk: int,
) -> np.ndarray:
    """Which candidates pass. Each start has a share of the risk, and hands it on if it gets far."""
    passed, level, starts = np.zeros(len(order), bool), 0.0, sorted(set(starts))
    for start, end in pairwise([*starts, len(order)]):
        level += risk / len(starts)
        for places in np.split(order[start:end], range(chunk, end - start, chunk)):
            passed[places] = np.logical_and.accumulate(passes(places, level))
            if not passed[places].all():
                level = 0.0
                break
    return passed


def _bounded(objective: Objective) -> list[Quantity]:
    return [Quantity(part, [limit]) for limit, part in objective.bounded]


def _is_precision(quantity: Quantity) -> bool:
    return quantity.objective.rate == PRECISION


def _direction(quantity: Quantity) -> int:
    """1 if the bound wants more flags, -1 if fewer, and 0 if that depends."""
    rate, is_floor = quantity.objective.rate, quantity.limits[0].is_floor
    rises = rate and rate.rises_with_flags
    if rises is None or (_is_precision(quantity) and not is_floor):
        return 0
    return 1 if rises == is_floor else -1


def _rates(bounded: list[Quantity], counts: Counts) -> list[Estimate]:
    return [rate for one in bounded if (rate := Rate.of(one.objective, counts))]


def _pass(bounded: list[Quantity], estimates: Sequence[Estimate], risk: float) -> np.ndarray:
    """All must pass, so none needs a smaller share of the risk."""
    pairs = zip(bounded, estimates, strict=True)
    return np.all([one.is_within(*found.limits(risk)) for one, found in pairs], axis=0)


def _growth_needed(bounded: list[Quantity], estimates: Sequence[Estimate], risk: float) -> float:
    """By what factor the rows must grow for some candidate to pass."""

    def suffices(factor: float) -> bool:
        return bool(_pass(bounded, [one.with_more_rows(factor) for one in estimates], risk).any())

    return [*_GROWTHS_OF_ROWS, math.inf][bisect.bisect_left(_GROWTHS_OF_ROWS, True, key=suffices)]


def _not_shown(problem: Problem, risk: float, rows: int, factor: float) -> ValueError:
    objective = problem.objective
    if factor < math.inf:
        return _too_few(problem, risk, rows, factor)
    if unmet := objective.unmet(problem.counts_of(best_rule(problem))):
        return ValueError(
            f"{_none_shown(objective, risk)}, and they cannot be met even on the rows tested. At "
            f"the nearest rule found, {'; '.join(unmet)}. Loosen the bounds beyond that, or "
            "improve the model."
        )
    noun = _noun(problem)
    return ValueError(
        f"{_none_shown(objective, risk)}: on these {rows:,} {noun}s, none that was tried has any "
        f"room to spare. Loosen the bounds, improve the model, or collect more {noun}s. {_OR_NONE}"
    )


def _too_few(problem: Problem, risk: float, rows: int, factor: float) -> ValueError:
    needed, noun = float(f"{rows * (factor if factor > 1 else 2):.2g}"), _noun(problem)
    copies = "" if problem.rows.has_positions else "; copies of a row count once"
    return ValueError(
        f"{_none_shown(problem.objective, risk)} on {rows:,} {noun}s. It takes about "
        f"{needed:,.0f} such {noun}s, or more{copies}. Collect them, or lower `confidence`, or "
        f"loosen the bounds. {_OR_NONE}"
    )


def _noun(problem: Problem) -> str:
    """An image's pixels are no evidence of their own."""
    return "example" if problem.rows.has_positions else "row"


def _none_shown(objective: Objective, risk: float) -> str:
    bounds = " and ".join(map(str, objective.limits))
    return f"No rule can be shown to keep {bounds} with confidence={1 - risk:g}"
