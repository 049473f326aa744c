"""`flags_per_period`: a row is flagged if fewer better ones are to come than flags are left."""

from typing import Any, NamedTuple, Self

import numpy as np

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, tf
from keras_eum._online.state import NO_PERIOD, OPEN_PERIODS, SCORE_BINS

# The histogram spans logits, or logarithms of gains, up to this size.
_SPAN = 16.0
_WIDTH = 2 * _SPAN / SCORE_BINS
_UPPER_EDGES = -_SPAN + _WIDTH * np.arange(1, SCORE_BINS + 1)
# Lengths and worths are those of about this many periods.
_MEMORY = 8.0
# Nothing tells how long the first period is. It is taken to go on this many times as long.
_FIRST_PERIOD = 2.0
# Lengths vary by at least this share.
_LEAST_SPREAD = 0.02
_REMEDY = "Pass a whole number for each row, such as its day, and the rows in order of time."
_REOPEN = (
    "Pass the rows in order of time. To forget all periods and their flags, call "
    "`for_new_goal(flags_per_period=None)`, and then once more with the budget."
)


class Periods(NamedTuple):
    """The last few, so that neither a straggler nor a mistyped number disturbs the others."""

    numbers: Tensor
    is_running: Tensor  # 1 for that of the last row
    rows: Tensor
    flags: Tensor

    def running(self, each: Tensor) -> Tensor:
        return tf.reduce_sum(self.is_running * each)


class Pace(NamedTuple):
    ended: Tensor  # how many periods have
    length: Tensor  # their mean
    variance: Tensor
    allowed: Tensor  # flags, in those that have ended since the count began
    spent: Tensor  # in those and the running one
    closed: Tensor  # by how much the highest period whose flags are forgotten is above `NO_PERIOD`
    too_late: Tensor  # the same, of the latest row that is not above that one


class Budget(NamedTuple):
    periods: Periods
    pace: Pace
    worths: Tensor

    @classmethod
    def of(cls, state: Any) -> Self:
        periods, pace = Periods(*tf.unstack(state.periods)), Pace(*tf.unstack(state.pace))
        return cls(periods, pace, state.worths)

    def at(self, number: Tensor, size: Tensor) -> Self:
        """As a row of the period `number` finds it."""
        old, pace, height = self.periods, self.pace, number - NO_PERIOD
        is_own = tf.cast(old.numbers == number, tf.float64)
        begins = 1 - tf.reduce_max(is_own)
        # One without flags, as most mistyped ones are, can be forgotten and stay open.
        has_flags, heights = tf.sign(old.flags), old.numbers - NO_PERIOD
        order = heights - 2 * NO_PERIOD * tf.maximum(has_flags, old.is_running)
        freed = begins * tf.one_hot(tf.argmin(order), OPEN_PERIODS, dtype=tf.float64)
        numbers, kept = tf.where(freed > 0, number, old.numbers), 1 - freed
        periods = Periods(numbers, is_own + freed, kept * old.rows, kept * old.flags)
        ends = begins * tf.reduce_max(old.is_running)
        # The first may have begun at any time, so the second replaces it.
        part = ends / tf.clip_by_value(pace.ended, 1, _MEMORY)
        surprise = old.running(old.rows) - pace.length
        is_late = (begins > 0) & (height < pace.closed + 0.5) & (pace.too_late == 0)
        pace = pace._replace(
            ended=pace.ended + ends,
            length=pace.length + part * surprise,
            variance=(1 - part) * (pace.variance + part * surprise * surprise),
            allowed=pace.allowed + ends * size,
            closed=tf.maximum(pace.closed, tf.reduce_sum(freed * has_flags * heights)),
            too_late=tf.where(is_late, height, pace.too_late),
        )
        return type(self)(periods, pace, self.worths * (1 - ends / _MEMORY))

    def left(self, size: Tensor) -> Tensor:
        return size - self.periods.running(self.periods.flags)

    def figures(self, size: Tensor) -> dict[str, Tensor]:
        pace, left = self.pace, self.left(size)
        unspent = tf.nn.relu(pace.allowed - pace.spent + size - left)
        return {"left": tf.nn.relu(left), "allowed": pace.allowed, "unspent": unspent}

    def allows(self, worth: Tensor, size: Tensor) -> Tensor:
        above = tf.clip_by_value((_UPPER_EDGES - _clipped(worth)) / _WIDTH, 0, 1)
        share = (tf.reduce_sum(self.worths * above) + 0.5) / (tf.reduce_sum(self.worths) + 1)
        left = self.left(size)
        # A Poisson number of better rows is as likely to reach `left` as not at this mean.
        return (left >= 1) & (share * self._rows_to_come() < left - 1 / 3)

    def counted(self, worth: Tensor, flag: Tensor) -> dict[str, Tensor]:
        """As parts of the state."""
        numbers, own, rows, flags = self.periods
        place = tf.cast((_clipped(worth) + _SPAN) / _WIDTH, tf.int32)
        return {
            "periods": tf.stack([numbers, own, rows + own, flags + own * flag]),
            "pace": tf.stack(self.pace._replace(spent=self.pace.spent + flag)),
            "worths": self.worths + tf.one_hot(place, SCORE_BINS, dtype=tf.float64),
        }

    def restarted(self) -> Tensor:
        """The pace. Each period keeps its flags, so a new count buys none."""
        spent = self.periods.running(self.periods.flags)
        return tf.stack(self.pace._replace(allowed=0 * spent, spent=spent))

    def check(self, numbers: Tensor) -> Tensor:
        """Of the periods of the request that led here."""
        is_whole = (numbers == tf.round(numbers)) & (abs(numbers) < -NO_PERIOD)
        whole = require(is_whole, numbers, "`period` must be whole numbers within ±2⁴⁵", _REMEDY)
        is_open = (self.pace.too_late == 0) | ~tf.reduce_all(is_whole)
        problem = f"`period` is closed, since only the highest {OPEN_PERIODS} with flags are kept"
        return whole & require(is_open, self.pace.too_late + NO_PERIOD, problem, _REOPEN)

    def _rows_to_come(self) -> Tensor:
        """About the mean of what a normal length exceeds the rows so far by, given that it does."""
        pace, rows = self.pace, self.periods.running(self.periods.rows)
        variance, left = pace.variance + (_LEAST_SPREAD * pace.length) ** 2, pace.length - rows
        usual = (left + tf.sqrt(left * left + 2.5 * variance)) / 2
        # One that is far longer than any before may go on for as long again.
        overdue = tf.nn.relu(-left - 3 * tf.sqrt(variance))
        return tf.where(pace.ended > 0, usual + overdue, _FIRST_PERIOD * (rows + 1))


def _clipped(worth: Tensor) -> Tensor:
    return tf.clip_by_value(worth, -_SPAN, _SPAN - _WIDTH / 2)
