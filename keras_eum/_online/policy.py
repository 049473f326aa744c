"""What OMMA does with one row: correct it, decide, and count it. Leading axes broadcast."""

from typing import Any, NamedTuple, Self

from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._goal.gains import over_views, select
from keras_eum._goal.objective import Objective
from keras_eum._online import caps, steering
from keras_eum._online.requests import Batch
from keras_eum._online.state import Layout, State
from keras_eum._rows.confusion import Counts, row_counts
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
    earlier: Counts = Counts()  # these three as in `Periods`
    started: Tensor = None
    changed: Tensor = None

    @classmethod
    def of(cls, state: State) -> Self:
        counts, periods = state.labelled + state.pending, state.periods
        rest = state.offsets, state.multipliers, state.clock
        if not periods:
            return cls(Counts.unstacked(counts), *rest)
        counts, earlier = map(Counts.unstacked, (counts + periods.earlier, periods.earlier))
        return cls(counts, *rest, earlier, periods.started, periods.changed)

    @property
    def bounded(self) -> Counts:
        """What counts toward the bounds."""
        return self.counts.plus(self.earlier, -1.0)


def as_float64(values: Tensor) -> Tensor:
    return tf.cast(values, tf.float64)


def countable(p: Tensor) -> Tensor:
    return tf.floor(p * (1 / _GRAIN) + 0.5) * _GRAIN


def empty_log(rows: Batch) -> Any:
    """For the decisions of a loop over rows."""
    return tf.TensorArray(tf.float32, tf.shape(rows.p)[0], element_shape=rows.p.shape[1:])


def logged(log: Any, i: Tensor, decisions: Tensor, length: Tensor) -> tuple[Any, Tensor]:
    """XLA would decide again for each count, unless they read a place that it cannot tell."""
    log = log.write(i, tf.cast(decisions, tf.float32))
    return log, as_float64(log.read(tf.minimum(i, length))) if in_xla() else decisions


class Policy(NamedTuple):
    """Its rates are floats, or tensors in a graph that serves any. One that is off is None."""

    objective: Objective
    smoothing: float  # as an input, it would split XLA's loop into a third more kernels
    decay: Any
    correction_rate: Any
    recent_decay: Any

    @property
    def options(self) -> tuple[str, ...]:
        """The rates that are on."""
        return tuple(name for name in self._fields[2:] if getattr(self, name) is not None)

    def numbers(self) -> Tensor:
        bounds = (one for limit in self.objective.limits for one in (limit.bound, limit.scale))
        own = (getattr(self, name) for name in self.options)
        return tf.convert_to_tensor([*own, *bounds], tf.float64)

    def given(self, numbers: Tensor) -> Self:
        values, objective = tf.unstack(numbers), self.objective
        if objective.limits:
            objective = objective.with_bounds(values[len(self.options) :])
        return self._replace(objective=objective, **dict(zip(self.options, values, strict=False)))

    @property
    def decays(self) -> tuple[Any, Any]:
        return self.decay, self.recent_decay

    @property
    def forgets(self) -> bool:
        return self.decay is not None

    @property
    def corrects(self) -> bool:
        return self.correction_rate is not None

    @property
    def counts_recent(self) -> bool:
        return self.recent_decay is not None

    @property
    def caps(self) -> list[int]:
        return caps.kept(self.objective)

    @property
    def layout(self) -> Layout:
        objective = self.objective
        form = objective.task, objective.columns, objective.full_matrix, self.corrects
        decay, recent_decay = self.decay or 1.0, self.recent_decay or 0.0
        return Layout(*form, len(objective.limits), decay, objective.goal, recent_decay)

    def decide(self, walk: Walk, rows: Batch) -> Tensor:
        """OMMA itself: decide by the gradient at the counts so far."""
        p, counts = self.corrected(rows, walk.offsets), self.smoothed(walk.counts)
        return self.chosen(self.objective.gains(counts, p, walk.multipliers), rows)

    def chosen(self, gains: Tensor, rows: Batch) -> Tensor:
        gains = over_views(gains, rows.views)
        if rows.allowed is None:
            return select(gains, self.objective.budget)
        gains = tf.where(rows.allowed, gains, tf.constant(float("-inf"), tf.float64))
        return select(gains, self.objective.budget, rows.indices) * as_float64(rows.allowed)

    def capped(self, walk: Walk, row: Batch, decisions: Tensor) -> Tensor:
        """For the one row that comes next."""
        if not self.caps:
            return decisions

        def gains() -> Tensor:
            p = self.corrected(row, walk.offsets)
            return self.objective.gains(self.smoothed(walk.counts), p, walk.multipliers)

        return caps.within(self.objective, decisions, self.room(walk, row.views), gains)

    def room(self, walk: Walk, views: Tensor | None = None) -> Tensor:
        rows, decay = walk.clock - walk.started, self.decay if self.forgets else 1.0
        faded = self.faded_weight(rows), self.fading(rows), decay
        return caps.room(self.objective, walk.bounded, views, *faded)

    def counted(self, walk: Walk, row: Batch, decisions: Tensor) -> Walk:
        p, offsets = self.corrected(row, walk.offsets), walk.offsets
        if self.learns_offsets(row):
            offsets = self.next_offsets(offsets, *self.surprises(row, p))
        counts = walk.counts.map(self.aged).plus(self.added(row, p, decisions))
        earlier = walk.earlier.map(self.aged)
        end = walk._replace(counts=counts, offsets=offsets, clock=walk.clock + 1, earlier=earlier)
        if not self.objective.limits:
            return end
        unlabelled = Batch(row.p, views=row.views)
        expected = wanted = self.added(unlabelled, p, decisions)
        if self.caps:
            wanted = self.added(unlabelled, p, self.decide(walk, row))
        labels = None if row.labels is None else as_float64(1)
        multipliers = self.next_multipliers(walk, end, expected, wanted, as_float64(1), labels)
        return end._replace(multipliers=multipliers)

    def learns_offsets(self, rows: Batch) -> bool:
        return self.corrects and rows.labels is not None

    def corrected(self, rows: Batch, offsets: Tensor) -> Tensor:
        p = as_float64(rows.p)
        if self.corrects and rows.indices is not None:
            offsets = tf.gather(offsets, tf.minimum(rows.indices, self.objective.num_labels - 1))
        return shift_logits(p, offsets, self.objective.task) if self.corrects else p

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
        if not self.forgets:
            return counts
        return counts * (self.decay if rows is None else self.fading(rows))

    def fading(self, rows: Tensor) -> Tensor:
        decay = tf.convert_to_tensor(self.decay if self.forgets else 1.0, tf.float64)
        return decay ** as_float64(rows)

    def faded_weight(self, rows: Tensor) -> Tensor:
        """Of that many latest rows together."""
        return (1 - self.fading(rows)) / (1 - self.decay) if self.forgets else as_float64(rows)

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
            return self._stepped_multipliers(start, wanted.plus(expected, -1.0), rows)
        middle = end._replace(counts=start.counts.map(lambda c: self.aged(c, rows)).plus(expected))
        stages = [(middle, wanted, rows)]
        if labels is not None:
            stages.append((end, end.counts.plus(middle.counts, -1.0), labels))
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
        memory = tf.minimum(seen, 1 / (1 - self.decay)) if self.forgets else seen
        step = tf.minimum(_MULTIPLIER_PACE * tf.math.log1p(rows / (memory + _WARM_UP_ROWS)), 1.0)
        multipliers = objective.next_multipliers(self.smoothed(walk.counts), walk.multipliers, step)
        if not (kept := self.caps):
            return multipliers
        # The counts never show a cap as broken, so the flags that it withheld must.
        own = [(k in kept) / limit.scale for k, limit in enumerate(objective.limits)]
        return multipliers + step * own * tf.reduce_mean(withheld[0] + withheld[1])
