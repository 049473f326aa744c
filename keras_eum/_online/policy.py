"""What OMMA does with one row: correct it, decide, and count it. Leading axes broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._goal.gains import over_views, select
from keras_eum._goal.objective import Objective
from keras_eum._online import caps, steering
from keras_eum._online.requests import Batch
from keras_eum._online.state import Layout
from keras_eum._rows.confusion import Counts, add, row_counts
from keras_eum._rows.tasks import shift_logits

# Pending probabilities are multiples of this, so that their sums are exact in any order.
_GRAIN = 2.0**-30
# Multipliers move in log time, as running counts do: by this much while rows grow e-fold.
_MULTIPLIER_PACE = 1.5
_WARM_UP_ROWS = 1000.0
_LARGEST_OFFSET = 30.0


class Walk(NamedTuple):
    """The part of the state that decisions depend on."""

    counts: Counts  # labelled, pending and earlier together
    offsets: Tensor
    multipliers: Tensor
    clock: Tensor
    earlier: Counts = ()  # these three as in `Periods`
    started: Tensor = None
    changed: Tensor = None

    @property
    def bounded(self) -> Counts:
        """What counts toward the bounds."""
        return add(self.counts, self.earlier, -1.0)


def as_float64(values: Tensor) -> Tensor:
    return tf.cast(values, tf.float64)


def countable(p: Tensor) -> Tensor:
    return tf.floor(p * (1 / _GRAIN) + 0.5) * _GRAIN


def scan(
    decide: Callable[[Any, Batch, Tensor], Tensor],
    counted: Callable[[Any, Batch, Tensor, Tensor], Any],
    carry: Any,
    rows: Batch,
    length: Tensor,
) -> tuple[Tensor, Any]:
    """Decides and counts the first `length` rows in turn. Returns decisions and the last carry."""

    def body(i: Tensor, carry: Any, decided: Any) -> tuple[Tensor, Any, Any]:
        row = rows.take(i)
        decisions = decide(carry, row, i)
        decided = decided.write(i, tf.cast(decisions, tf.float32))
        if in_xla():
            # It would decide again for each count, unless they read a place that it cannot tell.
            decisions = as_float64(decided.read(tf.minimum(i, length)))
        return i + 1, counted(carry, row, i, decisions), decided

    decided = tf.TensorArray(tf.float32, tf.shape(rows.p)[0], element_shape=rows.p.shape[1:])
    _, carry, decided = tf.while_loop(lambda i, *_: i < length, body, (0, carry, decided))
    return decided.stack(), carry


class Policy(NamedTuple):
    objective: Objective
    smoothing: float
    decay: float
    correction_rate: float
    recent_decay: float

    @property
    def layout(self) -> Layout:
        objective = self.objective
        return Layout(
            objective.task,
            objective.columns,
            objective.full_matrix,
            self.correction_rate > 0,
            len(objective.limits),
            self.decay,
            objective.goal,
            self.recent_decay,
        )

    def decide(self, walk: Walk, rows: Batch) -> Tensor:
        """OMMA itself: decide by the gradient at the counts so far."""
        p = self.corrected(rows, walk.offsets)
        return self.choose(self.smoothed(walk.counts), walk.multipliers, p, rows)

    def decide_in_turn(self, walk: Walk, row: Batch) -> Tensor:
        """For the one row that comes next, which a cap may overrule."""
        objective, decisions = self.objective, self.decide(walk, row)
        if not caps.kept(objective):
            return decisions

        def gains() -> Tensor:
            p = self.corrected(row, walk.offsets)
            return objective.gains(self.smoothed(walk.counts), p, walk.multipliers)

        room = caps.room(objective, walk.bounded, walk.clock - walk.started, self.decay, row.views)
        return caps.within(objective, decisions, room, gains)

    def counted(self, walk: Walk, row: Batch, decisions: Tensor) -> Walk:
        p, learns = self.corrected(row, walk.offsets), self.learns_offsets(row)
        end = walk._replace(
            counts=add(tuple(map(self.aged, walk.counts)), self.added(row, p, decisions)),
            offsets=self.next_offsets(walk.offsets, *self.surprises(row, p))
            if learns
            else walk.offsets,
            clock=walk.clock + 1,
            earlier=tuple(map(self.aged, walk.earlier)),
        )
        if not self.objective.limits:
            return end
        unlabelled = Batch(row.p, views=row.views)
        expected = wanted = self.added(unlabelled, p, decisions)
        if caps.kept(self.objective):
            wanted = self.added(unlabelled, p, self.decide(walk, row))
        labels = None if row.labels is None else as_float64(1)
        multipliers = self.next_multipliers(walk, end, expected, wanted, as_float64(1), labels)
        return end._replace(multipliers=multipliers)

    def learns_offsets(self, rows: Batch) -> bool:
        return self.correction_rate > 0 and rows.labels is not None

    def corrected(self, rows: Batch, offsets: Tensor) -> Tensor:
        """`offsets` are those of the rows' own columns."""
        p = as_float64(rows.p)
        return shift_logits(p, offsets, self.objective.task) if self.correction_rate else p

    def choose(self, counts: Counts, multipliers: Tensor, p: Tensor, rows: Batch) -> Tensor:
        gains = over_views(self.objective.gains(counts, p, multipliers), rows.views)
        if rows.allowed is None:
            return select(gains, self.objective.budget)
        gains = tf.where(rows.allowed, gains, tf.constant(float("-inf"), tf.float64))
        return select(gains, self.objective.budget, rows.indices) * as_float64(rows.allowed)

    def smoothed(self, counts: Counts) -> Counts:
        return self.objective.smoothed(counts, self.smoothing)

    def targets(self, rows: Batch, p: Tensor) -> Tensor:
        """The labels, with `p` in place of each that is unknown."""
        if rows.labels is None:
            return countable(p)
        if rows.observed is None:
            return as_float64(rows.labels)
        observed = as_float64(rows.observed)
        return observed * as_float64(rows.labels) + (1 - observed) * countable(p)

    def added(self, rows: Batch, p: Tensor, decisions: Tensor) -> Counts:
        full_matrix = self.objective.full_matrix
        return row_counts(self.targets(rows, p), decisions, rows.views, full_matrix=full_matrix)

    def aged(self, counts: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.decay == 1:
            return counts
        return counts * (self.decay if rows is None else self.fading(rows))

    def fading(self, rows: Tensor) -> Tensor:
        return tf.constant(self.decay, tf.float64) ** as_float64(rows)

    def surprises(self, rows: Batch, p: Tensor) -> tuple[Tensor, Tensor]:
        """How far each observed label was above its probability, and how far below."""
        labels = as_float64(rows.labels)
        seen = tf.ones_like(labels) if rows.allowed is None else as_float64(rows.allowed)
        seen = seen if rows.observed is None else seen * as_float64(rows.observed)
        return seen * labels * (1 - p), seen * (1 - labels) * p

    def next_offsets(self, offsets: Tensor, above: Tensor, below: Tensor) -> Tensor:
        """A gradient step for one row; for very many, the log odds ratio, with no overshoot."""
        # A softmax moves a class twice: by its own offset, and by the others'.
        sides = 2 if self.objective.task == "multiclass" else 1
        rate = sides * self.correction_rate
        step = (tf.math.log1p(rate * above) - tf.math.log1p(rate * below)) / sides
        return tf.clip_by_value(offsets + step, -_LARGEST_OFFSET, _LARGEST_OFFSET)

    def next_multipliers(
        self,
        start: Walk,
        end: Walk,
        expected: Counts,
        wanted: Counts,
        rows: Tensor,
        labels: Tensor | None,
    ) -> Tensor:
        """After `rows` new rows, and then the labels of `labels` rows, new or not.

        The new rows' counts are `expected` from their probabilities; without a cap, `wanted`.
        """
        objective, multipliers = self.objective, start.multipliers
        if not isinstance(objective, steering.Steered):
            return self._stepped_multipliers(start, add(wanted, expected, -1.0), rows)
        middle = end._replace(counts=add(tuple(self.aged(c, rows) for c in start.counts), expected))
        stages = [(middle, wanted, rows)]
        if labels is not None:
            stages.append((end, add(end.counts, middle.counts, -1.0), labels))
        before = steering.PricedCounts.at(objective, start.counts, self.smoothing)
        for walk, change, size in stages:
            after = steering.PricedCounts.at(objective, walk.counts, self.smoothing)
            change, counted = (steering.cells_of(objective, one) for one in (change, walk.bounded))
            move = steering.Move(change, size, walk is end, counted, end.clock - end.changed)
            multipliers = steering.next_multipliers(objective, before, after, multipliers, move)
            before = after
        return multipliers

    def _stepped_multipliers(self, walk: Walk, withheld: Counts, rows: Tensor) -> Tensor:
        objective, seen = self.objective, walk.clock - walk.changed
        memory = seen if self.decay == 1 else tf.minimum(seen, 1 / (1 - self.decay))
        step = tf.minimum(_MULTIPLIER_PACE * tf.math.log1p(rows / (memory + _WARM_UP_ROWS)), 1.0)
        multipliers = objective.next_multipliers(self.smoothed(walk.counts), walk.multipliers, step)
        if not (kept := caps.kept(objective)):
            return multipliers
        # The counts never show a cap as broken, so the flags that it withheld must.
        own = [(k in kept) / limit.scale for k, limit in enumerate(objective.limits)]
        return multipliers + step * own * tf.reduce_mean(withheld[0] + withheld[1])
