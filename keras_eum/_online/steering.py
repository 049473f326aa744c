"""Keeps the bounds of a two-way decision by steering its threshold.

A fixed step in a multiplier moves the threshold by an unknown amount, and the counts move it
too: for precision, the way it has just gone. So the step is taken in the threshold's logit, and
the multiplier is whatever gives that threshold at the new counts. With context, each row has a
threshold of its own, and a bound steers that of a row which is typical for it.

No multiplier of a floor on precision lifts the threshold above the precision so far, which is
too low for a model that has become overconfident. So whatever of it exceeds the largest
multiplier prices false positives alone.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base.backend import Tensor, gradient, tf
from keras_eum._base.ops import ops
from keras_eum._goal.objective import Objective, squared
from keras_eum._online import caps
from keras_eum._rows.confusion import Counts, no_empty_cells
from keras_eum.utilities._rates import PRECISION

# Time is counted in a bound's rarer events, such as the misses that a floor on recall allows.
# An error in the threshold is undone over the first span, and a debt is repaid over the second.
_SETTLING, _SETTLING_SHARE = 1.0, 0.08
_REPAYING, _REPAYING_SHARE = 10.0, 0.25
# Until there are about this many events, the probabilities are trusted more than the labels.
_DOUBT = 10.0
# A new stream has no threshold to steer from. This one flags enough rows to learn from.
_FIRST_THRESHOLD = 0.25
# Rarer than float32 outputs resolve near 1, and it keeps the logit finite.
_LEAST_THRESHOLD = 1e-7
# Here the objective no longer moves the threshold, so a larger multiplier would change nothing.
_LARGEST_MULTIPLIER = 1e4
# At this log odds ratio between the classes, a unit of error takes a step of one logit.
_USUAL_SEPARATION = 3.0
# A lifted threshold sinks this fast, against repayment, or it could stay above every score.
_SINKING = 0.1
_FALSE_POSITIVES = np.eye(4)[1]


class Pressure(NamedTuple):
    """The two prices that each stored multiplier holds."""

    usual: Tensor
    on_false_positives: Tensor  # of a floor on precision: what is stored beyond the largest

    @classmethod
    def of(cls, objective: Steered, multipliers: Tensor) -> Pressure:
        beyond = objective.on_precision * tf.nn.relu(multipliers - _LARGEST_MULTIPLIER)
        return cls(multipliers - beyond, beyond)


class Steered(Objective):
    """The plain Lagrangian, since a penalty on the rows so far would fight the steering."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        floors = (one.is_floor and part.unweighted.rate == PRECISION for one, part in self.bounded)
        self.on_precision = np.array(list(floors))
        self._derive(np.array([(limit.bound, limit.scale) for limit in self.limits]))

    def with_bounds(self, numbers: list[Tensor]) -> Objective:
        other: Any = super().with_bounds(numbers)
        other._derive(tf.reshape(numbers, [-1, 2]))  # noqa: SLF001
        return other

    def _derive(self, limits: Tensor) -> None:
        """Once, and not for each row of a loop."""
        bounds, scales = limits[:, 0], limits[:, 1]
        self.setbacks_of_precision = bounds[:, None] * [1, 1, 0, 0] - [1, 0, 0, 0]
        # Of a rate at its bound. Other utilities count an event for each unit of their scale.
        variances = bounds * (1 - bounds) / scales
        self.variances = ops.where(variances > 0, variances, ops.ones_like(variances))

    def smooth_value(self, shares: Counts, multipliers: Tensor | None = None) -> Tensor:
        pressure = Pressure.of(self, multipliers)
        penalty = tf.reduce_sum(pressure.usual * self.violations(shares), axis=-1)
        for k in np.flatnonzero(self.on_precision):
            tp, fp, _, _ = tf.unstack(cells_of(self, shares)[:, self.parts[1 + k].view])
            harm = tf.stop_gradient(tp / (tp + fp) ** 2) / self.limits[k].scale
            penalty += pressure.on_false_positives[k] * harm * fp
        return self.parts[0].smooth_value(shares) - self.penalty_unit(shares) * penalty


class PricedCounts(NamedTuple):
    """Counts as cells `(4, views)`, and what one more unit of weight in each is worth."""

    cells: Tensor  # smoothed
    totals: Tensor  # (views,), not smoothed
    objective: Tensor  # (4, views)
    violations: Tensor  # (limits,)
    harms: Tensor  # (limits, 4, views): how much each violation grows

    @classmethod
    def at(cls, objective: Objective, raw: Counts, smoothing: float) -> PricedCounts:
        def value(at: tuple[Tensor]) -> Tensor:
            shares = objective.from_cells(*at).shares
            return objective.parts[0].smooth_value(shares) / objective.penalty_unit(shares)

        def violation(place: int, at: tuple[Tensor]) -> Tensor:
            return objective.violation(place, objective.from_cells(*at))

        smoothed = objective.smoothed(raw, smoothing)
        cells, totals = cells_of(objective, smoothed), tf.reduce_sum(cells_of(objective, raw), 0)
        with no_empty_cells():
            places = range(len(objective.limits))
            harms = [gradient(partial(violation, place), (cells,))[0] for place in places]
            violations = objective.violations(smoothed)
            return cls(cells, totals, gradient(value, (cells,))[0], violations, tf.stack(harms))

    def for_rows(self, weights: Tensor, pressure: Pressure) -> tuple[Tensor, Tensor]:
        """For each bound's typical row, `(limits, 4)`: all prices together, and its own harms."""
        of_cells = pressure.usual[:, None] + pressure.on_false_positives[:, None] * _FALSE_POSITIVES
        prices = self.objective - tf.reduce_sum(of_cells[..., None] * self.harms, axis=0)
        return tuple(tf.reduce_sum(one * weights[:, None], axis=-1) for one in (prices, self.harms))


class Move(NamedTuple):
    """What happened between two `PricedCounts`, as cells."""

    change: Tensor
    rows: Tensor  # that it is about
    is_news: bool  # labels for rows that were counted before, in place of new rows
    counted: Tensor  # all that counts toward the bounds
    since_new_model: Tensor  # rows


def cells_of(objective: Objective, counts: Counts) -> Tensor:
    return tf.stack(counts.cells)[:, 0 if objective.views else -1 :]


def next_multipliers(
    objective: Steered, before: PricedCounts, after: PricedCounts, multipliers: Tensor, move: Move
) -> Tensor:
    weights, own = _typical_rows(objective, after.cells), _own_views(objective)
    pressure = Pressure.of(objective, multipliers)
    prices, harms = before.for_rows(weights, pressure)
    at_zero, at_one = _gain(prices, 0.0), _gain(prices, 1.0)
    threshold = tf.math.divide_no_nan(at_zero, at_zero - at_one)
    threshold = tf.clip_by_value(threshold, _LEAST_THRESHOLD, 1 - _LEAST_THRESHOLD)
    # 1 where a bound gains by a lower threshold.
    lowers = (_gain(harms, threshold) < 0) & ~objective.on_precision
    sides = 2 * tf.cast(lowers, tf.float64) - 1
    was_seen, is_seen = (tf.linalg.matvec(own, one.totals) > 0 for one in (before, after))
    threshold = tf.where(was_seen | move.is_news, threshold, np.float64(_FIRST_THRESHOLD))
    steps = _steps(objective, after, move, own * weights, pressure.on_false_positives > 0)
    wanted = 1 / (1 + (1 / threshold - 1) * tf.exp(sides * steps))
    prices, harms = after.for_rows(weights, pressure)
    gain, harm = _gain(prices, wanted), _gain(harms, wanted)
    helps = sides * tf.maximum(-sides * harm, 1e-100)
    solved = tf.clip_by_value(multipliers - gain / helps, 0, _LARGEST_MULTIPLIER)
    if (on_precision := objective.on_precision).any():
        of_false = _gain(harms * _FALSE_POSITIVES, wanted)
        unbounded = gain + pressure.usual * harm + pressure.on_false_positives * of_false
        beyond = tf.nn.relu(unbounded - _LARGEST_MULTIPLIER * harm) / of_false
        beyond = tf.minimum(beyond, _LARGEST_MULTIPLIER**2)
        needed = tf.minimum(unbounded / tf.maximum(harm, 1e-100), _LARGEST_MULTIPLIER) + beyond
        solved = tf.where(on_precision, tf.where(unbounded > 0, needed, 0), solved)
    return tf.where(is_seen & (move.rows > 0), solved, multipliers)


def _own_views(objective: Objective) -> np.ndarray:
    """`(limits, views)`, with a 1 for the view that each bound reads."""
    return np.eye(len(objective.views) or 1)[[part.view for part in objective.parts[1:]]]


def _typical_rows(objective: Objective, cells: Tensor) -> Tensor:
    """For each bound, the weights of a flagged row that matters to it and to the objective."""
    own, views = _own_views(objective), objective.views
    if not views:
        return tf.constant(own)
    flagged = cells[0] + cells[1]
    squares = [views.index(squared(view)) if squared(view) in views else 0 for view in views]
    # Weighing each row by its weight gives 1 for a group, and a large amount for amounts.
    heavy, mean = tf.gather(flagged, squares) / flagged, flagged / flagged[0]
    matters = own + np.eye(len(views))[[0, objective.parts[0].view]].sum(axis=0)
    return tf.where(matters > 0, heavy, own[:, :1] * mean)


def _steps(
    objective: Steered, now: PricedCounts, move: Move, weights: Tensor, is_lifted: Tensor
) -> Tensor:
    """For each bound, a Newton step in the threshold's logit; positive toward safety.

    `weights` are those of its typical row in its own view, in units of which it counts rows.
    """
    cells, change, counted_cells = (
        tf.matmul(tf.math.reciprocal_no_nan(weights), one, transpose_b=True)
        for one in (now.cells, move.change, move.counted)
    )
    harms = tf.reduce_sum(now.harms * weights[:, None], axis=-1)
    rows, all_rows = tf.reduce_sum(cells, axis=1), tf.reduce_sum(now.cells[:, 0])
    spread = tf.reduce_max(harms, axis=1) - tf.reduce_min(harms, axis=1) + 1e-100
    # In rows, such as missed positives, by which each kind of row sets a bound back.
    setbacks = (harms + (now.violations / rows)[:, None]) / spread[:, None]
    if (on_precision := objective.on_precision).any():  # which only a flag can set back
        setbacks = tf.where(on_precision[:, None], objective.setbacks_of_precision, setbacks)
    events = objective.variances / spread
    error = tf.reduce_sum(setbacks * change, axis=1)
    if move.is_news:
        error *= events / (events + _DOUBT)
    else:
        counted = events * tf.reduce_sum(counted_cells, axis=1) / rows
        # A cap withholds flags once it is reached, so it saves some for a busy spell.
        saving = np.isin(range(len(objective.limits)), caps.kept(objective)).astype("float64")
        debt = tf.reduce_sum(setbacks * counted_cells, 1) + saving * tf.sqrt(tf.nn.relu(counted))
        repaid = tf.clip_by_value(debt / (_REPAYING + _REPAYING_SHARE * counted), -1, 1)
        passed = move.rows / all_rows
        if on_precision.any():
            # Only flags repay this debt, so a threshold that rose with every row would end them.
            flags = (change[:, 0] + change[:, 1]) / (cells[:, 0] + cells[:, 1])
            lifted = repaid * flags - _SINKING * passed
            error += events * tf.where(is_lifted & (repaid > 0), lifted, repaid * passed)
        else:
            error += repaid * events * passed
    memory = _SETTLING_SHARE * tf.minimum(move.since_new_model, all_rows)
    pace = tf.maximum(_SETTLING + events * memory / all_rows, events * move.rows / all_rows)
    # The better the classes are told apart, the further a threshold must go to change a rate.
    tp, fp, fn, tn = tf.unstack(cells, axis=1)
    reach = tf.maximum(tf.math.log(tp * tn / (fp * fn)), 1) / _USUAL_SEPARATION
    return tf.clip_by_value(reach * error / pace, -1, 1)


def _gain(prices: Tensor, p: Tensor | float) -> Tensor:
    """Of flagging a row of probability `p`."""
    tp, fp, fn, tn = tf.unstack(prices, axis=-1)
    return p * (tp - fn) + (1 - p) * (fp - tn)
