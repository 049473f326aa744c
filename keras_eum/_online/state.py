"""The layout of OMMA's state, one float64 vector.

Version 1 is, in order: the header (`_HEADER`), the labelled counts, the pending counts,
a logit offset for each label if there is a correction, and a multiplier for each limit.
Counts are tp, fp, fn and tn for all labels in turn, or the full matrix row by row.
Version 2 goes on with the decay of the recent counts, and then the fields of `Periods`.

A layer that may come to need version 2 works in it, and writes version 1 while the rest is zero.

Under bounds, counts and multipliers serve one goal only. Version 1 has no entry to name it, and
released exports refuse any other length or header, so the goal's checksum is in the decay's last
digits. A state without that mark, as release 0.1.0 wrote them, gets it as it is loaded.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, after
from keras_eum._base.ops import constant, ops
from keras_eum._rows.arrays import as_numeric_array
from keras_eum._rows.confusion import Counts
from keras_eum._rows.tasks import TASKS, Task

_VERSIONS = (1, 2)
_HEADER: tuple[str, ...] = ("version", "task", "labels", "matrix", "corrected", "limits")
_HEADER += ("decay", "clock", "waiting")
DECAY = _HEADER.index("decay")
_PARTS: tuple[str, ...] = ("header", "labelled", "pending", "offsets", "multipliers")
_PARTS_OF_VERSION_1 = len(_PARTS)
_PARTS += ("periods_header", "earlier", "recent_labelled", "recent_pending")
# By the decay of all counts, and by that of the recent ones.
_FADING_PARTS = ("labelled", "pending", "earlier"), ("recent_labelled", "recent_pending")
_MARK_UNIT, _MARKS = 2.0**-46, 2**14
_MARK_RANGE = _MARK_UNIT * (_MARKS + 1)
_OTHER_GOAL = "was counted for another goal, with other bounds or weights"
_OTHER_GOAL_REMEDY = "Use the same utility, or start afresh with `replay`."
_REMEDY = "Pass a state from `get_state` of a layer with the same task, labels and options."


class Periods(NamedTuple):
    """Where the count and the model last began, and the counts before and lately. Version 2."""

    started: Tensor  # the clock at `restart_count`
    changed: Tensor  # the clock at `for_new_model`
    earlier: Tensor  # the counts before `started`, which only set prices
    recent_labelled: Tensor
    recent_pending: Tensor


class State(NamedTuple):
    labelled: Tensor  # counts, stacked
    pending: Tensor
    offsets: Tensor
    multipliers: Tensor
    clock: Tensor  # rows seen
    waiting: Tensor  # rows decided, and not yet labelled
    periods: Any = ()  # a `Periods`, where the layout keeps them


@dataclass(frozen=True)
class Layout:
    task: Task
    num_labels: int  # for a binary task, the number of views
    full_matrix: bool
    corrected: bool
    num_limits: int
    # Recorded for merging. It is no part of the fit, so a half-life can be changed.
    decay: float = field(compare=False)
    goal: str = field(default="", compare=False)
    recent_decay: float = field(default=0.0, compare=False)  # zero without recent counts

    @classmethod
    def of(cls, name: str, state: Any) -> tuple[Layout, np.ndarray]:
        """Checks a stored state, and returns its layout and values."""
        values = as_numeric_array(name, state)
        if values.ndim != 1 or len(values) < len(_HEADER) or not np.isfinite(values).all():
            raise ValueError(
                f"`{name}` must be a vector of finite numbers. Received: {values}, of shape "
                f"{values.shape}. {_REMEDY}"
            )
        if values.dtype.kind in "iu":  # as JSON may write whole numbers
            values = values.astype("float64")
        if values.dtype != np.float64:
            raise ValueError(f"`{name}` must stay float64. Received: {values.dtype}. {_REMEDY}")
        version, task, labels, matrix, corrected, limits, decay = values[: DECAY + 1]
        if version not in _VERSIONS:
            raise ValueError(
                f"`{name}` has format version {version:g}, but this release reads 1 and 2. "
                f"Upgrade keras-eum if a later one wrote it. {_REMEDY}"
            )
        kind = TASKS[int(task) % len(TASKS)]
        layout = cls(kind, int(labels), bool(matrix), bool(corrected), int(limits), decay)
        sound = labels >= 1 and limits >= 0 and len(values) == layout.size_of(int(version))
        if sound and version == 2:
            layout = replace(layout, recent_decay=values[layout.size_of(1)])
            sound = layout.keeps_periods and layout.recent_decay < 1
        if not (sound and 0 < decay <= 1):
            raise ValueError(
                f"`{name}` does not match its own header {values[: DECAY + 1]}. {_REMEDY}"
            )
        layout.adopt(name, values)
        return layout, values

    @property
    def keeps_periods(self) -> bool:
        """Whether the working vector is of version 2."""
        return bool(self.num_limits or self.corrected or self.recent_decay or self.has_views)

    @property
    def has_views(self) -> bool:
        return self.task == "binary" and self.num_labels > 1

    @property
    def outputs(self) -> int:
        return 1 if self.has_views else self.num_labels

    def size_of(self, version: int) -> int:
        return sum(self._sizes[: None if version == 2 else _PARTS_OF_VERSION_1])

    def initial(self) -> np.ndarray:
        header = np.append(self._fixed(1), self._marked)
        return self.widened(np.pad(header, (0, self.size_of(1) - len(header))))

    def accept(self, name: str, state: Any) -> np.ndarray:
        """The values of a stored state, if it has this layout."""
        layout, values = self.of(name, state)
        if layout != self:
            keys = [one.name for one in fields(self) if one.compare]
            pairs = ((key, getattr(layout, key), getattr(self, key)) for key in keys)
            details = "; ".join(f"{key} is {a!r}, not {b!r}" for key, a, b in pairs if a != b)
            raise ValueError(f"`{name}` does not fit: {details}. {_REMEDY}")
        if layout.keeps_periods and not self.keeps_periods:
            raise ValueError(
                f"`{name}` counts recent rows apart. Give the layer `recent_rows` too."
            )
        return values

    def adopt(self, name: str, vector: Tensor) -> Tensor:
        """A stored vector as a working one, checked, and with this layout's decays."""
        header, decay, size = vector[:DECAY], vector[DECAY], vector.shape[0]
        sound = ops.isfinite(vector) & (vector >= self._lowest[:size])
        fixed = self._fixed(1 if size == self.size_of(1) else 2)
        checks = [
            require(header == fixed, header, f"`{name}` has another header", _REMEDY),
            require(sound, vector, f"`{name}` must hold finite counts of 0 or more", _REMEDY),
        ]
        if self.goal:
            marked = (decay < self.decay) & (decay > self.decay - _MARK_RANGE)
            own = ~marked | (decay == self._marked)
            mark = (self.decay - decay) // _MARK_UNIT
            problem = f"`{name}` {_OTHER_GOAL}. Its goal's checksum differs"
            checks.append(require(own, mark, problem, _OTHER_GOAL_REMEDY))
        decay = ops.where(decay == self._marked, decay, constant(np.array([self.decay]), vector))
        return after(checks, self.widened(ops.concatenate([header, decay, vector[DECAY + 1 :]])))

    def widened(self, vector: Tensor) -> Tensor:
        """A stored vector in the working version. Recent counts stay only if they are kept up."""
        if not self.keeps_periods:
            return vector
        first, size = self.size_of(1), self.size_of(2)
        kept = min(vector.shape[0], size if self.recent_decay else size - 2 * self._sizes[-1])
        version, decay = (constant(np.array([one]), vector) for one in (2, self.recent_decay))
        rest = constant(np.zeros(size - max(kept, first + 1)), vector)
        return ops.concatenate([version, vector[1:first], decay, vector[first + 1 : kept], rest])

    def stored(self, vector: Tensor, version: int | None = None) -> Tensor:
        """A working vector in that version; unless given, in the first that loses nothing."""
        first = self.size_of(1)
        is_needed = (self.has_views or vector[first:].any()) if version is None else version == 2
        if is_needed or not self.keeps_periods:
            return vector
        return ops.concatenate([constant(np.ones(1), vector), vector[1:first]])

    def is_marked(self, vector: Tensor) -> Tensor:
        return bool(self.goal) and vector[DECAY] == self._marked

    def clipped(self, vector: Tensor) -> Tensor:
        """Calls that overlapped may each have taken the same rows off a count."""
        return ops.maximum(vector, constant(self._lowest[: vector.shape[0]], vector))

    def change(
        self, before: Tensor, new: Tensor, read_again: Callable[[], Tensor], decays: Any
    ) -> Tensor:
        """What to add for a call that led from `before` to `new`, even if others came between."""
        change, clock = new - before, _HEADER.index("clock")
        for decay, parts in zip(decays, _FADING_PARTS, strict=True):
            if decay is not None:
                fades = self._entries(0.0, **dict.fromkeys(parts, 1.0))[: new.shape[0]]
                forgotten = 1 - decay ** (new[clock] - before[clock])
                change -= forgotten * fades * (read_again() - before)
        return change

    def unpack(self, vector: Tensor) -> State:
        sizes = [DECAY + 1, 1, 1, *self._sizes[1:_PARTS_OF_VERSION_1]]
        sizes += [1, 1, 1, *self._sizes[-3:]] * self.keeps_periods
        _, clock, waiting, *parts = ops.split(vector, np.cumsum(sizes[:-1]).tolist())

        def shaped(shape: tuple[int, ...], *parts: Tensor) -> list[Tensor]:
            return [ops.reshape(part, shape) for part in parts]

        state = State(
            *shaped(self._counts_shape, *parts[:2]), *parts[2:4], *shaped((), clock, waiting)
        )
        if not self.keeps_periods:
            return state
        periods = *shaped((), *parts[5:7]), *shaped(self._counts_shape, *parts[7:])
        return state._replace(periods=Periods(*periods))

    def pack(self, state: State, header: Tensor = None) -> Tensor:
        header = constant(self.header, state.labelled) if header is None else header
        parts = [header[:-1], state.clock, state.waiting, *state[:4]]
        parts += [header[-1:], *state.periods] if self.keeps_periods else []
        flat = [part if len(part.shape) == 1 else ops.reshape(part, [-1]) for part in parts]
        return ops.concatenate(flat)

    @property
    def header(self) -> np.ndarray:
        """Of a working vector, up to the marked decay; and then the recent counts' decay."""
        return np.append(self._fixed(1 + self.keeps_periods), [self._marked, self.recent_decay])

    @property
    def _counts_shape(self) -> tuple[int, ...]:
        return Counts.stacked_shape(self.num_labels, self.full_matrix)

    @property
    def _sizes(self) -> list[int]:
        counts = math.prod(self._counts_shape)
        first = [len(_HEADER), counts, counts, self.outputs * self.corrected, self.num_limits]
        return [*first, 3, counts, counts, counts]

    def _entries(self, otherwise: float, **by_part: float) -> np.ndarray:
        """A number for each entry of a version 2 vector."""
        return np.repeat([by_part.get(part, otherwise) for part in _PARTS], self._sizes)

    def _fixed(self, version: int) -> np.ndarray:
        flags = [self.full_matrix, self.corrected, self.num_limits]
        return np.array([version, TASKS.index(self.task), self.num_labels, *flags], "float64")

    @property
    def _marked(self) -> float:
        if not self.goal:
            return self.decay
        mark = 1 + zlib.crc32(self.goal.encode()) % _MARKS
        return (math.floor(self.decay / _MARK_UNIT) - mark) * _MARK_UNIT

    @property
    def _lowest(self) -> np.ndarray:
        return self._entries(0, offsets=-np.inf)


def has_mark(state: np.ndarray) -> bool:
    """Of any goal."""
    decay = state[DECAY]
    if decay == 1 or decay % _MARK_UNIT:
        return False
    # One plain decay in 128 is such a multiple too, as that of half_life=5000 is.
    half_life = max(1, round(math.log(0.5) / math.log(decay)))
    return half_life > 1e6 or 0.5 ** (1 / half_life) != decay


def check_one_goal(states: list[np.ndarray]) -> None:
    """Of stored states with bounds, by their marks."""
    marks = {one[DECAY] for one in states if has_mark(one)}
    if len(marks) > 1 and max(marks) - min(marks) < _MARK_RANGE:
        raise ValueError(f"One of `states` {_OTHER_GOAL}. {_OTHER_GOAL_REMEDY}")


def unmarked(decay: float) -> float:
    return 1.0 if decay > 1 - _MARK_RANGE else decay
