"""Sweeps for a rule whose gain is a sum over views: `weight * (slope * p + offset)` for each.

Levels are `(1, 2, views)`: the slopes, and the offsets. Along any line through them, rows change
sides one at a time, so a sweep is as exact as that of a threshold.
"""

import numpy as np

from keras_eum._goal.gains import Line
from keras_eum._goal.objective import SMOOTHING, Objective
from keras_eum._rows.confusion import Counts
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._sweeps.base import MOST_ROUNDS, Sweeps, best_place
from keras_eum.decisions._sweeps.thresholds import ProbabilityScale, cuts_of
from keras_eum.layers._rule import DecisionRule, make_rule

# Turns of pricing: until the prices count as settled though the rule still flickers, and in all.
_SETTLING, _MOST_PRICINGS = 10, 40
# The counts go this part of the way in a turn, or a rule and its prices could chase each other.
_DAMPING = 0.6
# Of the largest price. What is left of terms that cancel would be swept as if it meant something.
_CANCELLED = 1e-6
# The rule computes in float32, so it cannot cut between gains that are closer than this.
_ROUNDING = 4e-7


class ViewSweeps(Sweeps):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._p, self._labels = self._rows.probabilities[:, 0], self._rows.labels[:, 0]
        self._views, self._weights = self._rows.weights_in(self._objective.views), problem.weights
        self._kinds: dict[str | int, Objective] = {}

    def shared(self) -> np.ndarray:
        """The best threshold that reads no context."""
        cuts, cells = cuts_of(self._p, self._labels, self._weights.T, ProbabilityScale())
        distances = abs(cuts - 0.5)
        distances[np.sum(np.unique(self._p) >= 0.5)] = -1
        cut = cuts[best_place(self._objective.value(Counts(cells.swapaxes(1, 2))), distances)]
        return np.outer([1, -cut], np.eye(len(self._objective.views))[0])[None]

    def ascend(self, start: np.ndarray) -> np.ndarray:
        """`start` stands unless something is better, so weights of 1 change nothing."""
        found = [self._polished(levels) for levels in (start, self._priced(start))]
        values = np.array([self._objective.value(self._counts(one)) for one in found])
        return found[best_place(values, np.arange(2))]

    def decisions(self, levels: np.ndarray) -> np.ndarray:
        return (self._gains(levels) >= 0).astype("float64")[:, None]

    def rule(self, levels: np.ndarray, reused: DecisionRule | None = None) -> DecisionRule:
        line, logits, views = Line(*levels[0]), self._rows.from_logits, self._objective.views
        return make_rule([line], "binary", from_logits=logits, views=views, reused=reused)

    def between(self, start: np.ndarray, end: np.ndarray, part: np.ndarray) -> np.ndarray:
        start, end = (one / (self._gains(abs(one)).mean() or 1) for one in (start, end))
        return super().between(start, end, part)

    def _priced(self, start: np.ndarray) -> np.ndarray:
        """Descends on the multipliers: each by itself, and then along their joint move."""
        objective, counts, tried = self._objective, self._counts(start), []
        multipliers, margins = np.zeros((2, len(objective.limits)))
        for turn in range(_MOST_PRICINGS):
            lines, before = np.array(self._lines(counts)), multipliers
            for move in np.eye(len(multipliers)):
                multipliers = self._moved(lines, multipliers * (1 - move), move, margins)
            if turn and len(multipliers) > 1:
                multipliers = self._moved(lines, multipliers, multipliers - before, margins)
            levels = np.tensordot([1, *multipliers], lines, 1)
            tried.append((levels, reached := self._counts(levels)))
            shortfalls = self._shortfalls(reached, np.arange(len(margins))).clip(0)
            is_settled = turn > _SETTLING or (turn > 1 and np.array_equal(reached, tried[-2][1]))
            if is_settled and not shortfalls.any():
                break
            # Whole rows rarely meet all bounds at once, so those that stay missed aim further.
            margins = margins + is_settled * shortfalls
            counts = counts.plus(reached.plus(counts, -1.0), _DAMPING)
        values = np.array([objective.value(reached) for _, reached in tried])
        return tried[best_place(values, -np.arange(len(tried)))][0]

    def _moved(
        self, lines: np.ndarray, multipliers: np.ndarray, move: np.ndarray, margins: np.ndarray
    ) -> np.ndarray:
        """The multipliers, as far along `move` as the bounds that it serves need."""
        if not move.any():
            return multipliers
        levels, direction = np.tensordot([[1, *multipliers], [0, *move]], lines, 1)
        steps, options = self._sweep(levels, direction)
        served = np.flatnonzero(move)
        excess = (self._shortfalls(options, served) + margins[served]) @ move[served]
        excess = excess.clip(1e-12 * abs(move).sum())
        return (multipliers + move * steps[np.argmin(np.where(steps < 0, np.inf, excess))]).clip(0)

    def _shortfalls(self, counts: Counts, places: np.ndarray) -> np.ndarray:
        pairs = map(self._objective.bounded.__getitem__, places)
        return np.transpose([limit.shortfall(part.value(counts)) for limit, part in pairs])

    def _polished(self, levels: np.ndarray) -> np.ndarray:
        """Trusts the labels over the probabilities, but only along what the goal prices."""
        for _ in range(MOST_ROUNDS):
            before, counts = levels, self._counts(levels)
            own, *lines = self._lines(counts)
            offsets = (line * [[0], [1]] for line in (own, *lines) if line[:, 0].any())
            for direction in [*lines, *(line for line in offsets if line.any())]:
                steps, options = self._sweep(levels, direction)
                values = np.append(self._objective.value(counts), self._objective.value(options))
                if best := best_place(values, np.append(-1, abs(steps))):
                    levels = levels + steps[best - 1] * direction
                    counts = self._counts(levels)
            if levels is before:
                break
        return levels

    def _lines(self, counts: Counts) -> list[np.ndarray]:
        """The gains of the objective, and of each bound."""
        objective, found = self._objective, []
        smoothed = objective.smoothed(counts, SMOOTHING)
        for sign, part in objective.signed_parts:
            # Bounds of one kind share a gradient's graph.
            kind = part.unweighted.identity if part.built_in else id(part)
            own = self._kinds.setdefault(kind, part.unweighted)
            line = sign * np.array(own.line(smoothed.in_view(part.view), np.zeros(0)))
            line = line * (np.arange(len(objective.views)) == part.view)
            found.append(np.where(abs(line) > _CANCELLED * abs(line).max(), line, 0)[None])
        return found

    def _sweep(self, levels: np.ndarray, direction: np.ndarray) -> tuple[np.ndarray, Counts]:
        """A step for each set of decisions along `direction`, ascending, and its counts."""
        gains, rates = self._gains(levels), self._gains(direction)
        moving = np.flatnonzero(rates)
        turns = -gains[moving] / rates[moving]
        order = np.argsort(turns, kind="stable")
        moving, turns = moving[order], turns[order]
        sizes = self._gains(abs(levels))[moving] + abs(turns) * self._gains(abs(direction))[moving]
        blur = _ROUNDING * sizes / abs(rates[moving])
        low = np.append(-np.inf, np.maximum.accumulate(turns + blur))
        high = np.append(np.minimum.accumulate((turns - blur)[::-1])[::-1], np.inf)
        cuts = np.flatnonzero(low < high)
        low, high, reach = low[cuts], high[cuts], abs(turns).max(initial=0) or 1.0
        middles = (np.maximum(low, -2 * reach) + np.minimum(high, 2 * reach)) / 2
        first = self._counts_at(np.where(rates == 0, gains >= 0, rates < 0))
        signed = np.sign(rates[moving])[:, None] * self._weights[moving]
        tp, fp = (
            np.pad(np.cumsum(signed * side[moving, None], axis=0), [(1, 0), (0, 0)])[cuts]
            for side in (self._labels, 1 - self._labels)
        )
        counts = first.plus((tp, fp, -tp, -fp)).map(lambda part: part.clip(0))
        return np.where((low < 0) & (high > 0), 0, middles), counts

    def _gains(self, levels: np.ndarray) -> np.ndarray:
        slopes, offsets = levels[0]
        return self._views @ slopes * self._p + self._views @ offsets

    def _counts(self, levels: np.ndarray) -> Counts:
        return self._counts_at(self._gains(levels) >= 0)

    def _counts_at(self, flags: np.ndarray) -> Counts:
        """One product, where a pass over each view's rows would cost ten times as much."""
        y = self._labels
        cells = np.array([y * flags, (1 - y) * flags, y * ~flags, (1 - y) * ~flags])
        return Counts(cells @ self._weights)
