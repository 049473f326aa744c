"""The layout of OMMA's state, one float64 vector, and how states merge.

Version 1 is, in order: the header (`_HEADER`), the labelled counts, the pending counts,
a logit offset for each label if there is a correction, and a multiplier for each limit.
Counts are tp, fp, fn and tn for all labels in turn, or the full matrix row by row.

Under bounds, counts and multipliers serve one goal only. Version 1 has no entry to name it, and
released exports refuse any other length or header, so the goal's checksum is in the decay's last
digits. A state without that mark, as release 0.1.0 wrote them, stays without.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_eum._backend import Tensor, after
from keras_eum._checks import require
from keras_eum._confusion import stacked_shape
from keras_eum._ops import constant, ops
from keras_eum._rows.arrays import as_numeric_array
from keras_eum._tasks import TASKS, Task

VERSION = 1
_HEADER = (
    "version",
    "task",
    "labels",
    "matrix",
    "corrected",
    "limits",
    "decay",
    "clock",
    "waiting",
)
_FIXED = _HEADER.index("decay")
_MARK_UNIT, _MARKS = 2.0**-46, 2**14
_MARK_RANGE = _MARK_UNIT * (_MARKS + 1)
_OTHER_GOAL = "was counted for another goal, and its rows would count against these bounds"
_OTHER_GOAL_REMEDY = "Use the same `Constrained` utility, or start afresh with `replay`."
_REMEDY = "Pass a state from `get_state` of a layer with the same task, labels and options."


class State(NamedTuple):
    labelled: Tensor  # counts, stacked
    pending: Tensor
    offsets: Tensor
    multipliers: Tensor
    clock: Tensor  # rows seen
    waiting: Tensor  # rows decided, and not yet labelled


@dataclass(frozen=True)
class Layout:
    task: Task
    num_labels: int
    full_matrix: bool
    corrected: bool
    num_limits: int
    # Recorded for merging. It is no part of the fit, so a half-life can be changed.
    decay: float = field(compare=False)
    goal: str = field(default="", compare=False)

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
        version, task, labels, matrix, corrected, limits, decay = values[: _FIXED + 1]
        if version != VERSION:
            raise ValueError(
                f"`{name}` has format version {version:g}, but this release reads {VERSION}. "
                f"Upgrade keras-eum if a later one wrote it. {_REMEDY}"
            )
        layout = cls(
            TASKS[int(task) % len(TASKS)],
            int(labels),
            bool(matrix),
            bool(corrected),
            int(limits),
            decay,
        )
        if labels < 1 or limits < 0 or len(values) != layout.size or not 0 < decay <= 1:
            raise ValueError(
                f"`{name}` does not match its own header {values[: _FIXED + 1]}. {_REMEDY}"
            )
        layout.adopt(name, values)
        return layout, values

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def initial(self) -> np.ndarray:
        return np.pad(np.append(self._fixed, self._marked), (0, self.size - _FIXED - 1))

    def accept(self, name: str, state: Any) -> np.ndarray:
        """The values of a stored state, if it has this layout."""
        layout, values = self.of(name, state)
        if layout != self:
            own, other = asdict(self), asdict(layout)
            keys = [key for key in own if own[key] != other[key] and key not in ("decay", "goal")]
            details = "; ".join(f"{key} is {other[key]!r}, not {own[key]!r}" for key in keys)
            raise ValueError(f"`{name}` does not fit: {details}. {_REMEDY}")
        return values

    def adopt(self, name: str, vector: Tensor) -> Tensor:
        """A vector from outside, checked, and with this layout's decay."""
        header, decay = vector[:_FIXED], vector[_FIXED]
        sound = ops.isfinite(vector) & (vector >= self._lowest)
        checks = [
            require(header == self._fixed, header, f"`{name}` has another header", _REMEDY),
            require(sound, vector, f"`{name}` must hold finite counts of 0 or more", _REMEDY),
        ]
        if self.goal:
            marked = (decay < self.decay) & (decay > self.decay - _MARK_RANGE)
            own = ~marked | (decay == self._marked)
            mark = (self.decay - decay) // _MARK_UNIT
            problem = f"`{name}` {_OTHER_GOAL}. Its goal's checksum differs"
            checks.append(require(own, mark, problem, _OTHER_GOAL_REMEDY))
        decay = ops.where(decay == self._marked, decay, constant(np.array([self.decay]), vector))
        return after(checks, ops.concatenate([header, decay, vector[_FIXED + 1 :]]))

    def is_marked(self, vector: np.ndarray) -> bool:
        return bool(self.goal) and vector[_FIXED] == self._marked

    def clipped(self, vector: Tensor) -> Tensor:
        """Calls that overlapped may each have taken the same rows off a count."""
        return ops.maximum(vector, constant(self._lowest, vector))

    def change(self, before: Tensor, new: Tensor, read_again: Callable[[], Tensor]) -> Tensor:
        """What to add for a call that led from `before` to `new`, even if others came between."""
        if self.decay == 1:
            return new - before
        clock = _HEADER.index("clock")
        forgotten = 1 - constant(np.array(self.decay), new) ** (new[clock] - before[clock])
        is_count = np.repeat([0.0, 1, 1, 0, 0], self._sizes)
        return new - before - forgotten * is_count * (read_again() - before)

    def unpack(self, vector: Tensor) -> State:
        ends = np.cumsum([_FIXED + 1, 1, 1, *self._sizes[1:-1]]).tolist()
        _, clock, waiting, *counts, offsets, multipliers = ops.split(vector, ends)
        labelled, pending = (ops.reshape(part, self._counts_shape) for part in counts)
        clock, waiting = (ops.reshape(part, ()) for part in (clock, waiting))
        return State(labelled, pending, offsets, multipliers, clock, waiting)

    def pack(self, state: State, origin: Tensor) -> Tensor:
        """`origin` is the vector that the state grew from, whose header it keeps."""
        parts = [state.clock, state.waiting, state.labelled, state.pending]
        flat = [ops.reshape(part, [-1]) for part in parts]
        return ops.concatenate([origin[: _FIXED + 1], *flat, state.offsets, state.multipliers])

    @property
    def _counts_shape(self) -> tuple[int, ...]:
        return stacked_shape(self.num_labels, self.full_matrix)

    @property
    def _sizes(self) -> list[int]:
        counts = math.prod(self._counts_shape)
        return [len(_HEADER), counts, counts, self.num_labels * self.corrected, self.num_limits]

    @property
    def _fixed(self) -> np.ndarray:
        flags = [self.full_matrix, self.corrected, self.num_limits]
        return np.array([VERSION, TASKS.index(self.task), self.num_labels, *flags], "float64")

    @property
    def _marked(self) -> float:
        if not self.goal:
            return self.decay
        mark = 1 + zlib.crc32(self.goal.encode()) % _MARKS
        return (math.floor(self.decay / _MARK_UNIT) - mark) * _MARK_UNIT

    @property
    def _lowest(self) -> np.ndarray:
        return np.repeat([0, 0, 0, -np.inf, 0], self._sizes)


def merge_states(common: Any, states: Sequence[Any]) -> np.ndarray:
    """One OMMA state with all that several replicas have counted since they shared one.

    Counts add. Logit offsets are averaged by the labels that each replica got, and
    constraint multipliers by the rows that it saw.
    With forgetting, the replicas' rows count as interleaved. Give the
    result to every replica, and keep it as `common` for the next merge.

    Args:
        common: The state that all replicas last started from.
        states: Each replica's state now.
    """
    layout, common = Layout.of("common", common)
    if len(states) == 0 or np.ndim(states[0]) == 0:
        raise ValueError(f"`states` must be a list of one or more states. Received: {states!r}.")
    base = layout.unpack(common)
    states = [layout.accept(f"states[{i}]", one) for i, one in enumerate(states)]
    decays = {one[_FIXED] for one in (common, *states)}
    marks = [decay for decay in decays if decay < 1 and decay % _MARK_UNIT == 0]
    if layout.num_limits and len(marks) > 1 and np.ptp(marks) < _MARK_RANGE:
        raise ValueError(f"One of `states` {_OTHER_GOAL}. {_OTHER_GOAL_REMEDY}")
    decay = 1.0 if layout.decay > 1 - _MARK_RANGE else layout.decay
    replicas = [layout.unpack(one) for one in states]
    rows = np.array([replica.clock - base.clock for replica in replicas])
    if (rows < 0).any():
        raise ValueError(
            f"`states[{rows.argmin()}]` has seen {-rows.min():g} rows fewer than `common`. Pass "
            "as `common` the state that every replica last started from."
        )
    kept, kept_overall = decay**rows, decay ** rows.sum()
    fading = (1 - kept_overall) / (1 - kept).sum() if kept_overall < 1 else 1.0

    def since_common(start: np.ndarray, ends: list[np.ndarray]) -> np.ndarray:
        return np.array(ends) - np.multiply.outer(kept, start)

    def added(start: np.ndarray, ends: list[np.ndarray]) -> np.ndarray:
        return np.maximum(kept_overall * start + fading * since_common(start, ends).sum(axis=0), 0)

    def averaged(parts: list[Tensor], weights: np.ndarray) -> np.ndarray:
        weights = weights if weights.sum() > 1e-6 else np.ones(len(parts))
        return weights / weights.sum() @ np.array(parts)

    labels = since_common(base.labelled, [one.labelled for one in replicas])
    merged = State(
        labelled=added(base.labelled, [one.labelled for one in replicas]),
        pending=added(base.pending, [one.pending for one in replicas]),
        offsets=averaged(
            [one.offsets for one in replicas], labels.reshape(len(rows), -1).sum(axis=1)
        ),
        multipliers=averaged([one.multipliers for one in replicas], rows),
        clock=base.clock + rows.sum(),
        waiting=np.maximum(base.waiting + sum(one.waiting - base.waiting for one in replicas), 0),
    )
    return layout.pack(merged, common)
