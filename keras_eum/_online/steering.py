"""Keeps the bounds of a two-way decision by steering its threshold.

A fixed step in a multiplier moves the threshold by an unknown amount, and the counts move it
too: for precision, the way it has just gone. So the step is taken in the threshold's logit, and
the multiplier is whatever gives that threshold at the new counts. With context, each row has a
threshold of its own, and a bound steers that of a row which is typical for it.

Bounds of one kind are computed together, so a graph does not grow with the number of groups.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base.backend import Tensor, gradient, tf
from keras_eum._goal.gains import Line, line_of, tie_tolerant
from keras_eum._goal.objective import Objective, squared
from keras_eum._online import caps
from keras_eum._rows.confusion import Counts, no_empty_cells
from keras_eum.utilities._rates import PRECISION

# Time is counted in a bound's rarer events, such as the misses that a floor on recall allows.
# An error in the threshold is undone over the first span, and a debt is repaid over the second.
_SETTLING, _SETTLING_SHARE = 1.0, 0.12
_REPAYING, _REPAYING_SHARE, _CAPS_SHARE = 10.0, 0.4, 0.2
# More events would hardly steady a threshold, and it would overshoot each change of season.
_LONGEST_SETTLING = 100.0
# Until there are about this many events, the probabilities are trusted more than the labels.
_DOUBT = 10.0
# Of a surprise in the labels. The calibration answers it too.
_NEWS_SHARE = 0.7
# A new stream has no threshold to steer from. This one flags enough rows to learn from.
_FIRST_THRESHOLD = 0.25
# Rarer than float32 outputs resolve near 1, and it keeps the logit finite.
_LEAST_THRESHOLD = 1e-7
# Here the objective no longer moves the threshold, so a larger multiplier would change nothing.
_LARGEST_MULTIPLIER = 1e4
# At this log odds ratio between the classes, a unit of error takes a step of one logit.
_USUAL_SEPARATION = 3.0
# Calibrated flags above a floor on precision can only help it. So a threshold up there sinks, and
# rises by one logit at most while the rows grow e-fold. Far below, it would be slow to come back.
_SINKING, _LOWEST_SHARE = 0.4, 0.05
# Without a calibration, the debt lifts it against this, or it could stay above every score.
_SLOW_SINKING = 0.1
# Until labels have vouched for the scores, that threshold has this many times the floor's odds.
_CAUTION = 2.5
# No multiplier lifts a threshold past the pivot, so that keeps its odds this many times as high.
_HEADROOM = 1.5


class Pressure(NamedTuple):
    multipliers: Tensor
    pivots: Tensor


class Steered(Objective):
    """The plain Lagrangian, since a penalty on the rows so far would fight the steering."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        floors = (one.is_floor and part.unweighted.rate == PRECISION for one, part in self.bounded)
        self.on_precision = np.array(list(floors))
        # `(limits, views)`, with a 1 for the view that each bound reads.
        self.own_views = np.eye(len(self.views) or 1)[[part.view for part in self.parts[1:]]]

    def line(self, counts: Counts, multipliers: Pressure | None = None) -> Line:
        assert multipliers is not None
        prices = PricedCounts.at(self, counts).together(self, multipliers)
        line = line_of(Counts.unstacked(prices))
        if self.task == "binary":
            return line
        slope, offset = line.slope, prices[1] - prices[3]
        return tie_tolerant(tf.tile(slope, [2]), tf.concat([-slope - offset, offset], 0))


class PricedCounts(NamedTuple):
    """Smoothed counts as cells `(4, views)`, and what one more unit of weight in each is worth."""

    cells: Tensor
    objective: Tensor  # (4, views)
    violations: Tensor  # (limits,)
    harms: Tensor  # (limits, 4): how much each violation grows, in its own view

    @classmethod
    def at(cls, objective: Steered, smoothed: Counts) -> PricedCounts:
        def value(at: tuple[Tensor]) -> Tensor:
            shares = objective.from_cells(*at).shares
            return objective.parts[0].smooth_value(shares) / objective.penalty_unit(shares)

        cells = cells_of(objective, smoothed)
        signs = np.array([-1.0 if limit.is_floor else 1.0 for limit in objective.limits])
        with no_empty_cells():
            values, slopes = _bounded_values(objective, cells)
            prices = gradient(value, (cells,))[0]
        units = signs / objective.scales
        return cls(cells, prices, (values - objective.bounds) * units, slopes * units[:, None])

    def charges(self, objective: Steered, pivots: Tensor) -> Tensor:
        """The harms, but that a floor on precision charges for flags below its pivot.

        Its own gradient turns at the precision so far, and no threshold could rise above that.
        """
        if not objective.on_precision.any():
            return self.harms
        flagged = tf.linalg.matvec(objective.own_views, self.cells[0] + self.cells[1])
        own = (pivots[:, None] * [1, 1, 0, 0] - [1, 0, 0, 0]) / (flagged * objective.scales)[
            :, None
        ]
        return tf.where(objective.on_precision[:, None], own, self.harms)

    def together(self, objective: Steered, pressure: Pressure) -> Tensor:
        """`(4, views)`: the objective's prices, less what the bounds charge."""
        charges = pressure.multipliers[:, None] * self.charges(objective, pressure.pivots)
        return self.objective - _product(tf.transpose(charges), objective.own_views)


class Move(NamedTuple):
    """What happened between two `PricedCounts`, as cells."""

    change: Tensor
    rows: Tensor  # that it is about
    is_news: bool  # labels for rows that were counted before, in place of new rows
    counted: Tensor  # all that counts toward the bounds
    since_new_model: Tensor  # rows
    totals: tuple[Tensor, Tensor]  # of each view before and after, not smoothed
    is_unproven: Tensor
    calibrates: bool


def cells_of(objective: Objective, counts: Counts) -> Tensor:
    return tf.stack(counts.cells)[:, 0 if objective.views else -1 :]


def next_pressure(
    objective: Steered, before: PricedCounts, after: PricedCounts, pressure: Pressure, move: Move
) -> Pressure:
    weights, own = _typical_rows(objective, after.cells), objective.own_views
    in_own_view = tf.reduce_sum(own * weights, axis=1)

    def for_rows(priced: PricedCounts, pressure: Pressure) -> Tensor:
        """All prices together for each bound's typical row, `(limits, 4)`."""
        return _product(weights, tf.transpose(priced.together(objective, pressure)))

    prices = for_rows(before, pressure)
    at_zero, at_one = _gain(prices, 0.0), _gain(prices, 1.0)
    threshold = tf.math.divide_no_nan(at_zero, at_zero - at_one)
    threshold = tf.clip_by_value(threshold, _LEAST_THRESHOLD, 1 - _LEAST_THRESHOLD)
    # 1 where a bound gains by a lower threshold.
    lowers = (_gain(before.harms, threshold) < 0) & ~objective.on_precision
    sides = 2 * tf.cast(lowers, tf.float64) - 1
    was_seen, is_seen = (tf.linalg.matvec(own, one) > 0 for one in move.totals)
    goes_on = was_seen | move.is_news
    threshold = tf.where(goes_on, threshold, np.float64(_FIRST_THRESHOLD))
    steps = _steps(objective, after, move, in_own_view, threshold)
    wanted = _with_odds(threshold, tf.exp(-sides * steps))
    pivots = pressure.pivots
    if objective.on_precision.any():
        floors, passed = objective.bounds, move.rows / tf.reduce_sum(after.cells[:, 0])
        highest = tf.maximum(floors, _with_odds(threshold, 1 + passed))
        kept = tf.minimum(wanted, highest) if move.calibrates else wanted
        lowest = floors * (0 if objective.views else _LOWEST_SHARE)
        kept = tf.maximum(kept, tf.where(move.is_unproven, _with_odds(floors, _CAUTION), lowest))
        wanted = tf.where(objective.on_precision, tf.minimum(kept, 1 - _LEAST_THRESHOLD), wanted)
        pivots = objective.on_precision * tf.maximum(floors, _with_odds(wanted, _HEADROOM))
    prices = for_rows(after, Pressure(pressure.multipliers, pivots))
    charges = after.charges(objective, pivots)
    gain = _gain(prices, wanted)
    if len(objective.limits) > 1:
        # Bounds on the same rows would each undo all that the counts have moved.
        shares = _shares(objective, weights, charges, pressure.multipliers, threshold)
        gain -= tf.where(goes_on, 1 - shares, 0) * _gain(prices, threshold)
    helps = sides * tf.maximum(-sides * in_own_view * _gain(charges, wanted), 1e-100)
    solved = tf.clip_by_value(pressure.multipliers - gain / helps, 0, _LARGEST_MULTIPLIER)
    moves = is_seen & (move.rows > 0)
    pairs = zip((solved, pivots), pressure, strict=True)
    return Pressure(*(tf.where(moves, new, old) for new, old in pairs))


def _bounded_values(objective: Steered, cells: Tensor) -> tuple[Tensor, Tensor]:
    """What each limit bounds, and its gradient `(limits, 4)` for the cells of its own view."""

    def value(part: Objective, at: tuple[Tensor]) -> Tensor:
        return part.smooth_value(part.from_cells(*at).shares)

    kinds: dict[Any, list[int]] = {}
    parts = objective.parts[1:]
    for k, part in enumerate(parts):
        # A user's formula may sum over all axes.
        kinds.setdefault(part.unweighted.identity if part.built_in else k, []).append(k)
    values, slopes = [], []
    for places in kinds.values():
        views = [parts[k].view for k in places]
        own = tf.gather(cells, views, axis=1) if objective.views else cells
        own = own[..., None] if own.shape[1] > 1 else own
        of_kind = partial(value, parts[places[0]].unweighted)
        values.append(tf.broadcast_to(tf.reshape(of_kind((own,)), [-1]), [len(places)]))
        slope = tf.transpose(tf.reshape(gradient(of_kind, (own,))[0], [4, -1]))
        slopes.append(tf.broadcast_to(slope, [len(places), 4]))
    if len(kinds) == 1:
        return values[0], slopes[0]
    order = np.argsort(np.concatenate(list(kinds.values())))
    return tf.gather(tf.concat(values, 0), order), tf.gather(tf.concat(slopes, 0), order)


def _typical_rows(objective: Steered, cells: Tensor) -> Tensor:
    """For each bound, the weights of a flagged row that matters to it and to the objective."""
    own, views = objective.own_views, objective.views
    if not views:
        return tf.constant(own)
    flagged = cells[0] + cells[1]
    squares = [views.index(squared(view)) if squared(view) in views else 0 for view in views]
    # Weighing each row by its weight gives 1 for a group, and a large amount for amounts.
    heavy, mean = tf.gather(flagged, squares) / flagged, flagged / flagged[0]
    matters = own + np.eye(len(views))[[0, objective.parts[0].view]].sum(axis=0)
    return tf.where(matters > 0, heavy, own[:, :1] * mean)


def _shares(
    objective: Steered, weights: Tensor, charges: Tensor, multipliers: Tensor, threshold: Tensor
) -> Tensor:
    """Each bound's part in what all of them charge its typical row."""
    each = multipliers * abs(_gain(charges, threshold[:, None]))
    each *= tf.gather(weights, objective.own_views.argmax(axis=1), axis=1)
    own = tf.reduce_sum(each * np.eye(len(objective.limits)), axis=1)
    return tf.math.divide_no_nan(own, tf.reduce_sum(each, axis=1))


def _steps(
    objective: Steered, now: PricedCounts, move: Move, weight: Tensor, threshold: Tensor
) -> Tensor:
    """For each bound, a Newton step in the threshold's logit; positive toward safety.

    `weight` is that of its typical row in its own view, in units of which it counts rows.
    """
    bounds, on_precision = objective.bounds, objective.on_precision
    cells, change, counted_cells = (
        _product(objective.own_views, tf.transpose(one)) / weight[:, None]
        for one in (now.cells, move.change, move.counted)
    )
    harms = now.harms * weight[:, None]
    rows, all_rows = tf.reduce_sum(cells, axis=1), tf.reduce_sum(now.cells[:, 0])
    spread = tf.reduce_max(harms, axis=1) - tf.reduce_min(harms, axis=1) + 1e-100
    # In rows, such as missed positives, by which each kind of row sets a bound back.
    setbacks = (harms + (now.violations / rows)[:, None]) / spread[:, None]
    if on_precision.any():  # which only a flag can set back
        of_flags = bounds[:, None] * [1, 1, 0, 0] - [1, 0, 0, 0]
        setbacks = tf.where(on_precision[:, None], of_flags, setbacks)
    # Of a rate at its bound. Other utilities count an event for each unit of their scale.
    variances = bounds * (1 - bounds) / objective.scales
    events = tf.where(variances > 0, variances, 1) / spread
    error = tf.reduce_sum(setbacks * change, axis=1)
    if move.is_news:
        error *= _NEWS_SHARE * events / (events + _DOUBT)
    else:
        counted = events * tf.reduce_sum(counted_cells, axis=1) / rows
        # A cap withholds flags once it is reached, so it saves some for a busy spell.
        saving = caps.is_kept(objective) * tf.sqrt(tf.nn.relu(counted))
        debt = tf.reduce_sum(setbacks * counted_cells, 1) + saving
        share = np.where(caps.is_kept(objective), _CAPS_SHARE, _REPAYING_SHARE)
        repaid = tf.clip_by_value(debt / (_REPAYING + share * counted), -1, 1)
        passed = move.rows / all_rows
        pull = repaid * passed
        if on_precision.any():
            # Only flags repay this debt, so a threshold that rose with every row would end them.
            flags = (change[:, 0] + change[:, 1]) / (cells[:, 0] + cells[:, 1])
            above = (
                -_SINKING * passed if move.calibrates else repaid * flags - _SLOW_SINKING * passed
            )
            pull = tf.where(on_precision & (threshold > bounds) & (repaid > 0), above, pull)
        error += events * pull
    memory = _SETTLING_SHARE * events * tf.minimum(move.since_new_model / all_rows, 1)
    # A cap holds at every row anyway, and its events are so many that it would chase each day.
    memory /= 1 + (1 - caps.is_kept(objective)) * memory / _LONGEST_SETTLING
    pace = tf.maximum(_SETTLING + memory, events * move.rows / all_rows)
    # The better the classes are told apart, the further a threshold must go to change a rate.
    tp, fp, fn, tn = tf.unstack(cells, axis=1)
    reach = tf.maximum(tf.math.log(tp * tn / (fp * fn)), 1) / _USUAL_SEPARATION
    return tf.clip_by_value(reach * error / pace, -1, 1)


def _with_odds(p: Tensor, factor: Tensor | float) -> Tensor:
    return factor * p / (1 + (factor - 1) * p)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Of matrices, often of one row or column."""
    return left * right if left.shape[1] == 1 else tf.matmul(left, right)


def _gain(prices: Tensor, p: Tensor | float) -> Tensor:
    """Of flagging a row of probability `p`."""
    tp, fp, fn, tn = tf.unstack(prices, axis=-1)
    return p * (tp - fn) + (1 - p) * (fp - tn)
