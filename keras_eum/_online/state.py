"""OMMA's state: named parts, stored as one float64 vector.

The vector is the header, and then the parts of `State` in their order. No entry is read by its last
digits, which a JSON parser may change.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, after
from keras_eum._base.ops import constant, ops
from keras_eum._rows.confusion import Counts
from keras_eum._rows.tasks import TASKS, Task

VERSION = 3
REMEMBERED, SCORE_BINS, OPEN_PERIODS = 1024, 512, 8
NO_PERIOD = -(2.0**45)
OTHER_GOAL = "was counted for another goal, with other bounds or weights"
OTHER_GOAL_REMEDY = "Load it into a layer with that goal, and call `for_new_goal`."
REMEDY = "Pass a state from `get_state` of a layer with the same task, labels and options."
# What is left of a zero whose last digit has changed.
_NEGLIGIBLE = 1e-300


class State(NamedTuple):
    """Counts are stacked. A part that a layer's options do not need is empty."""

    clock: Tensor  # rows seen
    waiting: Tensor  # rows decided, and not yet labelled
    started: Tensor  # the clock at `restart_count`
    changed: Tensor  # the clock at `for_new_model`
    announced: Tensor  # rows that `decide` has counted
    forgotten: Tensor  # rows that awaited labels at `restart_count`, and may yet get them
    lessons: Tensor  # rows whose labels the calibration has been shown
    merges: Tensor  # that led to this state
    sharers: Tensor  # replicas at the last merge
    upgrade_due: Tensor  # as `_stored` numbers them, until a layer has read the state
    labelled: Tensor  # counts
    pending: Tensor  # counts of the other rows, with the model's probabilities for labels
    adjustment: Tensor  # what calibration and reported misses add to those
    basis: Tensor  # the counts that set prices: of all rows, with outsize weights cut down
    earlier: Tensor  # the part of `basis` that no longer counts toward the bounds
    recent_labelled: Tensor
    recent_pending: Tensor
    multipliers: Tensor
    pivots: Tensor  # the probability below which a flag harms a floor on precision
    saved: Tensor  # flags that a cap has left unspent, and that this replica may spend
    set_aside: Tensor  # those that the other replicas may
    line: Tensor  # the calibration: what it adds to a logit, and for each unit of that logit
    trial: Tensor  # the best line, even where it is not applied, and its lead over the identity
    usual: Tensor  # its mean in the long run, and the curvature that this remembers
    evidence: Tensor  # the curvature of the log loss, and that times the best line
    fresh: Tensor  # the same, of the labels since the line last moved
    scores: Tensor  # sums of the probabilities, and last their number: replayed, and decided lately
    awaiting: Tensor  # entries without labels: flagged, and others
    heard: Tensor  # entries that `feedback` has brought lately, by cell
    backlog: Tensor  # what `awaiting` has grown by in that time
    streak: Tensor  # of positives among them; whether a negative followed; how many came alone
    unannounced: Tensor  # rows that `feedback` alone has counted
    answered: Tensor  # fingerprints of the latest feedback
    periods: Tensor  # `budget.Periods`
    pace: Tensor  # a `budget.Pace`
    worths: Tensor  # a histogram of what the rows of recent periods were worth


_SCALARS = State._fields.index("labelled")
_WHOLE = (*State._fields[:_SCALARS], "awaiting", "unannounced", "answered", "periods")
CALIBRATION = ("line", "trial", "usual", "evidence", "fresh")
SIGNED = ("adjustment", "saved", "set_aside", *CALIBRATION, "backlog", "streak", "periods")
# Those that are no sums. Of calls that overlap, the last one's stand.
BUDGET, AVERAGED = ("periods", "pace", "worths"), ("multipliers", "pivots", "scores")
LATELY = ("heard", "backlog", "streak")
_REPLACED = (*AVERAGED, *CALIBRATION, *LATELY, "answered", *BUDGET)
FADING = ("labelled", "pending", "adjustment", "basis", "earlier", "saved", "set_aside")
RECENT = ("recent_labelled", "recent_pending")


@dataclass(frozen=True)
class Layout:
    """The header, after the version. Two states fit each other if their `form` is equal."""

    task: Task
    num_labels: int  # for a binary task, the number of views
    full_matrix: bool
    num_limits: int
    calibrates: bool = False
    has_budget: bool = False
    goal: int = 0  # a checksum of any bounds and weights
    half_life: float = 0.0  # these two are zero where they are off
    recent_rows: float = 0.0

    @classmethod
    def from_header(cls, values: np.ndarray) -> Layout:
        task, labels, matrix, limits, calibrates, budget, goal = map(round, values[1:_FIXED])
        rates = (float(one) if one >= 0.5 else 0.0 for one in values[_FIXED:HEADER])
        form = TASKS[task % len(TASKS)], labels, bool(matrix), limits
        return cls(*form, bool(calibrates), bool(budget), goal, *rates)

    @property
    def header(self) -> np.ndarray:
        return np.array([VERSION, TASKS.index(self.task), *astuple(self)[1:]], "float64")

    @property
    def form(self) -> dict[str, object]:
        return {one.name: getattr(self, one.name) for one in fields(self)[:4]}

    @property
    def options(self) -> dict[str, bool]:
        """Which of those that need parts of their own are on."""
        own = self.calibrates, self.has_budget, bool(self.recent_rows)
        return dict(zip(("calibrate", "flags_per_period", "recent_rows"), own, strict=True))

    @property
    def decays(self) -> tuple[float | None, float | None]:
        """Of all counts, and of the recent ones."""
        decay = 0.5 ** (1 / self.half_life) if self.half_life else 1.0
        return decay if decay < 1 else None, 1 - 1 / self.recent_rows if self.recent_rows else None

    @property
    def has_views(self) -> bool:
        return self.task == "binary" and self.num_labels > 1

    @property
    def outputs(self) -> int:
        return 1 if self.has_views else self.num_labels

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        counts, limits = Counts.stacked_shape(self.num_labels, self.full_matrix), (self.num_limits,)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(State._fields[:_SCALARS], ())
        shapes |= dict.fromkeys(("labelled", "pending", "adjustment", "basis"), counts)
        shapes |= dict.fromkeys(("multipliers", "pivots", "saved", "set_aside"), limits)
        shapes |= {"scores": (2, self.outputs + 1), "awaiting": (2,), "heard": (4,)}
        shapes |= {"backlog": (2,), "streak": (3,), "unannounced": (1,), "answered": (REMEMBERED,)}
        shapes |= {"earlier": counts} if self.num_limits else {}
        shapes |= dict.fromkeys(RECENT, counts) if self.recent_rows else {}
        if self.calibrates:
            pairs = zip(CALIBRATION, (2, 3, 3, 5, 5), strict=True)
            shapes |= {name: (rows, self.outputs) for name, rows in pairs}
        if self.has_budget:
            shapes |= {"periods": (4, OPEN_PERIODS), "pace": (7,), "worths": (SCORE_BINS,)}
        return {name: shapes.get(name, (0,)) for name in State._fields}

    @property
    def size(self) -> int:
        return HEADER + sum(self._sizes)

    def filled(self, parts: dict[str, Tensor]) -> State:
        """Those of the parts that this layout has, and the rest as before any row."""
        own = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        own["sharers"] += 1
        own["periods"][:1] = NO_PERIOD
        fitting = {k: v for k, v in parts.items() if math.prod(v.shape) and own[k].size}
        like = next(iter(fitting.values()), np.zeros(0))
        return State(**{name: constant(one, like) for name, one in own.items()} | fitting)

    def initial(self) -> np.ndarray:
        return self.pack(self.filled({}))

    def checked(self, name: str, vector: Tensor) -> Tensor:
        """A stored vector of this layout's size, with its whole numbers whole again."""
        header, goal = ops.round(vector[:GOAL]), ops.round(vector[GOAL])
        is_sound = ops.isfinite(vector) & (vector >= self._lowest - _NEGLIGIBLE)
        is_own = (goal == self.goal) | (vector[_UPGRADE_DUE] > 0.5)
        checks = [
            require(header == self.header[:GOAL], header, f"`{name}` has another header", REMEDY),
            require(is_own, goal, f"`{name}` {OTHER_GOAL}", OTHER_GOAL_REMEDY),
            require(is_sound, vector, f"`{name}` must hold finite counts of 0 or more", REMEDY),
        ]
        is_whole = self._entries(_WHOLE) > 0
        vector = ops.where(is_whole | (abs(vector) < _NEGLIGIBLE), ops.round(vector), vector)
        return after(checks, vector)

    def clipped(self, vector: Tensor) -> Tensor:
        """Calls that overlapped may each have taken the same rows off a count."""
        return ops.maximum(vector, constant(self._lowest, vector))

    def change(
        self, before: Tensor, new: Tensor, read_again: Callable[[], Tensor], decays: tuple
    ) -> Tensor:
        """What to add for a call that led from `before` to `new`, even if others came between."""
        undone = self._entries(_REPLACED)
        for decay, parts in zip(decays, (FADING, RECENT), strict=True):
            if decay is not None:
                undone += (1 - decay ** (new[HEADER] - before[HEADER])) * self._entries(parts)
        return new - before - undone * (read_again() - before)

    def unpack(self, vector: Tensor) -> State:
        ends = np.cumsum([HEADER, _SCALARS, *self._sizes[_SCALARS:-1]]).tolist()
        _, scalars, *parts = ops.split(vector, ends)
        pairs = zip(parts, list(self.shapes.values())[_SCALARS:], strict=True)
        shaped = (part if len(shape) == 1 else ops.reshape(part, shape) for part, shape in pairs)
        return State(*ops.unstack(scalars), *shaped)

    def pack(self, state: State, header: Tensor = None) -> Tensor:
        header = constant(self.header, state.labelled) if header is None else header
        parts = (one for one in state[_SCALARS:] if math.prod(one.shape))
        flat = [one if len(one.shape) == 1 else ops.reshape(one, [-1]) for one in parts]
        return ops.concatenate([header, ops.stack(list(state[:_SCALARS])), *flat])

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def _entries(self, names: tuple[str, ...]) -> np.ndarray:
        """One for each entry of those parts."""
        chosen = [0.0, *(float(name in names) for name in State._fields)]
        return np.repeat(chosen, [HEADER, *self._sizes])

    @property
    def _lowest(self) -> np.ndarray:
        return np.where(self._entries(SIGNED), -np.inf, 0.0)


HEADER = 1 + len(fields(Layout))
_FIXED = HEADER - 2  # the rates may change
GOAL = _FIXED - 1
_UPGRADE_DUE = HEADER + State._fields.index("upgrade_due")
