"""What OMMA does with one calibrated row: decide, and count it. Leading axes broadcast."""

import zlib
from typing import Any, NamedTuple, Self

from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._goal.gains import Line, over_views, select
from keras_eum._goal.objective import Objective
from keras_eum._online import caps, outliers, steering
from keras_eum._online.budget import Budget
from keras_eum._online.requests import Batch
from keras_eum._online.state import BUDGET, Layout, State
from keras_eum._rows.confusion import Counts, row_counts
from keras_eum._rows.tasks import logits_of

# Pending probabilities are multiples of this, so that their sums are exact in any order.
_GRAIN = 2.0**-30
# Multipliers move in log time, as running counts do: by this much while rows grow e-fold.
_MULTIPLIER_PACE = 1.5
_WARM_UP_ROWS = 1000.0
# Scores are unproven until this many labels have come, or for so many rows if labels never do.
_PROOF, _PROBATION = 200, 1500


class Walk(NamedTuple):
    """The parts of the state that decisions depend on."""

    counts: Counts  # its `basis`
    earlier: Counts
    clock: Tensor
    started: Tensor
    changed: Tensor
    sharers: Tensor
    lessons: Tensor
    multipliers: Tensor
    pivots: Tensor
    saved: Tensor
    periods: Tensor
    pace: Tensor
    worths: Tensor

    @classmethod
    def of(cls, state: State) -> Self:
        earlier = Counts.unstacked(state.earlier) if state.earlier.shape[0] else Counts()
        rest = (getattr(state, name) for name in cls._fields[2:])
        return cls(Counts.unstacked(state.basis), earlier, *rest)

    @property
    def bounded(self) -> Counts:
        """What counts toward the bounds."""
        return self.counts.plus(self.earlier, -1.0)


def as_float64(values: Tensor) -> Tensor:
    return tf.cast(values, tf.float64)


def countable(p: Tensor) -> Tensor:
    return tf.floor(as_float64(p) * (1 / _GRAIN) + 0.5) * _GRAIN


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
    layout: Layout
    smoothing: float  # as an input, it would split XLA's loop into a third more kernels
    decay: Any
    recent_decay: Any
    correction_rate: Any
    flags_per_period: Any

    @classmethod
    def of(
        cls,
        objective: Objective,
        smoothing: float,
        correction_rate: float | None,
        flags_per_period: int | None,
        **options: Any,
    ) -> Self:
        """`options` are the layout's."""
        form = objective.task, objective.columns, objective.full_matrix, len(objective.limits)
        goal = 1 + zlib.crc32(objective.goal.encode()) if objective.goal else 0
        layout = Layout(*form, has_budget=bool(flags_per_period), goal=goal, **options)
        return cls(objective, layout, smoothing, *layout.decays, correction_rate, flags_per_period)

    @property
    def options(self) -> tuple[str, ...]:
        """The rates that are on."""
        return tuple(name for name in self._fields[3:] if getattr(self, name) is not None)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Beside the objective's settings, what policies have in common that can share a graph."""
        return self.smoothing, self.options, self.layout.calibrates

    def numbers(self) -> Tensor:
        own, objective = [getattr(self, name) for name in self.options], self.objective
        own = tf.convert_to_tensor(own, tf.float64)
        return tf.concat([own, objective.bounds, objective.scales], 0) if objective.limits else own

    def given(self, numbers: Tensor) -> Self:
        count, objective = len(self.options), self.objective
        if objective.limits:
            objective = objective.with_bounds(*tf.split(numbers[count:], 2))
        rates = {name: numbers[i] for i, name in enumerate(self.options)}
        return self._replace(objective=objective, **rates)

    @property
    def decays(self) -> tuple[Any, Any]:
        return self.decay, self.recent_decay

    @property
    def forgets(self) -> bool:
        return self.decay is not None

    @property
    def counts_recent(self) -> bool:
        return self.recent_decay is not None

    @property
    def has_budget(self) -> bool:
        return self.layout.has_budget

    @property
    def has_bounds(self) -> bool:
        return bool(self.objective.limits) or self.has_budget

    @property
    def caps(self) -> list[int]:
        return caps.kept(self.objective)

    @property
    def changing(self) -> list[str]:
        """What of a `Walk` a row changes, beside the counts and the clock."""
        names = ["multipliers", "pivots"] * bool(self.objective.limits)
        return names + ["saved"] * bool(self.caps) + [*BUDGET] * self.has_budget

    def line(self, walk: Walk) -> Line:
        return self.objective.line(self.smoothed(walk.counts), self._pressure(walk))

    def decide(self, walk: Walk, rows: Batch) -> Tensor:
        """OMMA itself: decide by the gradient at the counts so far."""
        return self.chosen(self._gains(walk, rows), rows)

    def chosen(self, gains: Tensor, rows: Batch) -> Tensor:
        gains = over_views(gains, rows.views)
        if rows.allowed is None:
            return select(gains, self.objective.budget)
        gains = tf.where(rows.allowed, gains, tf.constant(float("-inf"), tf.float64))
        return select(gains, self.objective.budget, rows.indices) * as_float64(rows.allowed)

    def capped(self, walk: Walk, row: Batch, decisions: Tensor) -> Tensor:
        """For the one row that comes next."""
        rooms = []
        if self.caps:
            allowance = caps.ALLOWANCE * self.fading(walk.clock - walk.started + 1) / walk.sharers
            saved = self.aged(walk.saved)
            rooms.append(caps.room(self.objective, saved, walk.bounded, row.views, allowance))
        if self.has_budget:
            allows = self._budget(walk, row).allows(self._worth(walk, row), self.flags_per_period)
            rooms.append(as_float64(allows))
        for room in rooms:
            decisions = caps.within(self.objective, decisions, room, lambda: self._gains(walk, row))
        return decisions

    def counted(self, walk: Walk, row: Batch, decisions: Tensor) -> Walk:
        walk = walk._replace(
            counts=outliers.with_first_row_cut(self.objective, walk.counts, row.views)
        )
        views = outliers.cut_down(self.objective, walk.counts, row.views)
        counts = walk.counts.map(self.aged).plus(self.added(row._replace(views=views), decisions))
        end = walk._replace(
            counts=counts, clock=walk.clock + 1, earlier=walk.earlier.map(self.aged)
        )
        if self.has_budget:
            own = self._budget(walk, row).counted(self._worth(walk, row), decisions[-1])
            end = end._replace(**own)
        if not self.objective.limits:
            return end
        unlabelled = Batch(row.p, views=views)
        expected = wanted = self.added(unlabelled, decisions)
        if self.caps:
            saved = self.aged(walk.saved) + caps.saving(self.objective, decisions, row.views)
            end = end._replace(saved=saved)
            if not self.has_budget:
                wanted = self.added(unlabelled, self.decide(walk, row))
        labels = None if row.labels is None else as_float64(1)
        return self.steered(walk, end, expected, wanted, as_float64(1), labels)

    def smoothed(self, counts: Counts) -> Counts:
        return self.objective.smoothed(counts, self.smoothing)

    def targets(self, rows: Batch) -> Tensor:
        """The labels, with the probability in place of each that is unknown."""
        if rows.labels is None:
            return countable(rows.p)
        if rows.observed is None:
            return as_float64(rows.labels)
        observed = as_float64(rows.observed)
        return observed * as_float64(rows.labels) + (1 - observed) * countable(rows.p)

    def added(self, rows: Batch, decisions: Tensor) -> Counts:
        full_matrix = self.objective.full_matrix
        return row_counts(self.targets(rows), decisions, rows.views, full_matrix=full_matrix)

    def aged(self, counts: Tensor, rows: Tensor | None = None) -> Tensor:
        if not self.forgets:
            return counts
        return counts * (self.decay if rows is None else self.fading(rows))

    def fading(self, rows: Tensor) -> Tensor:
        if not self.forgets:
            return tf.ones_like(rows, tf.float64)
        return tf.convert_to_tensor(self.decay, tf.float64) ** as_float64(rows)

    def faded_weight(self, rows: Tensor) -> Tensor:
        """Of that many latest rows together."""
        return (1 - self.fading(rows)) / (1 - self.decay) if self.forgets else as_float64(rows)

    def steered(
        self,
        start: Walk,
        end: Walk,
        expected: Counts,
        wanted: Counts,
        rows: Tensor,
        labels: Tensor | None,
    ) -> Walk:
        """`end` with its multipliers, after `rows` new rows and then the labels of `labels` rows.

        The new rows' counts are `expected` from their probabilities; without a cap, `wanted`.
        """
        objective = self.objective
        if not isinstance(objective, steering.Steered):
            withheld = wanted.plus(expected, -1.0)
            return end._replace(multipliers=self._stepped_multipliers(start, withheld, rows))
        middle = end._replace(counts=start.counts.map(lambda c: self.aged(c, rows)).plus(expected))
        stages = [(middle, wanted, rows)]
        if labels is not None:
            stages.append((end, end.counts.plus(middle.counts, -1.0), labels))
        lacks_labels = (start.lessons < _PROOF) & (start.clock > 2 * start.lessons + 1)
        calibrates = self.layout.calibrates
        trust = lacks_labels & (start.clock < _PROBATION) & calibrates, calibrates
        pressure, last = self._pressure(start), start
        before = steering.PricedCounts.at(objective, self.smoothed(start.counts))
        for walk, change, size in stages:
            after = steering.PricedCounts.at(objective, self.smoothed(walk.counts))
            parts = change, walk.bounded, last.counts, walk.counts
            change, counted, *both = (steering.cells_of(objective, one) for one in parts)
            totals = tf.reduce_sum(both[0], 0), tf.reduce_sum(both[1], 0)
            age = end.clock - end.changed
            move = steering.Move(change, size, walk is end, counted, age, totals, *trust)
            pressure = steering.next_pressure(objective, before, after, pressure, move)
            before, last = after, walk
        return end._replace(**pressure._asdict())

    def _pressure(self, walk: Walk) -> Any:
        if isinstance(self.objective, steering.Steered):
            return steering.Pressure(walk.multipliers, walk.pivots)
        return walk.multipliers

    def _gains(self, walk: Walk, rows: Batch) -> Tensor:
        counts = self.smoothed(walk.counts)
        return self.objective.gains(counts, as_float64(rows.p), self._pressure(walk))

    def _budget(self, walk: Walk, row: Batch) -> Budget:
        return Budget.of(walk).at(row.period[0], self.flags_per_period)

    def _worth(self, walk: Walk, row: Batch) -> Tensor:
        """What a budget ranks by, on a scale that stays as counts grow and a calibration moves."""
        if row.views is None:
            score = tf.clip_by_value(as_float64(row.scores[-1]), 1e-30, 1 - 1e-12)
            return logits_of(score, "binary")
        line = self.line(walk)
        unit = tf.reduce_sum(abs(line.slope) * walk.counts.mean_weights(row.views))
        gain = over_views(line.gains(as_float64(row.p)), row.views)[0]
        return tf.math.log(tf.maximum(tf.math.divide_no_nan(gain, unit), 1e-30))

    def _stepped_multipliers(self, walk: Walk, withheld: Counts, rows: Tensor) -> Tensor:
        objective, seen = self.objective, walk.clock - walk.changed
        memory = tf.minimum(seen, 1 / (1 - self.decay)) if self.forgets else seen
        step = tf.minimum(_MULTIPLIER_PACE * tf.math.log1p(rows / (memory + _WARM_UP_ROWS)), 1.0)
        multipliers = objective.next_multipliers(self.smoothed(walk.counts), walk.multipliers, step)
        if not self.caps:
            return multipliers
        # The counts never show a cap as broken, so the flags that it withheld must.
        own = caps.is_kept(objective) / objective.scales
        return multipliers + step * own * tf.reduce_mean(withheld[0] + withheld[1])
