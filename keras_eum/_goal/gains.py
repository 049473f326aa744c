"""From the prices of errors to each label's gain, and from gains to decisions."""

from typing import NamedTuple

import numpy as np

from keras_eum._base.backend import Tensor, dtype_of, is_array
from keras_eum._base.ops import ops
from keras_eum._rows.confusion import Counts
from keras_eum._rows.tasks import Task

# An exact tie at zero must predict 1 however the two terms were rounded.
_TIE = 1e-13
# Up to this many, repeated argmax beats a sort.
_FEW = 8


class Line(NamedTuple):
    """The gain of predicting each label, as `slope * p + offset`.

    For a utility of the full matrix, `slope` is a matrix and the gain is `p @ slope`.
    """

    slope: Tensor
    offset: Tensor | None

    def gains(self, probabilities: Tensor) -> Tensor:
        if self.offset is None:
            if len(self.slope.shape) == 2:
                return ops.tensordot(probabilities, self.slope, axes=1)
            return ops.sum(probabilities[..., :, None] * self.slope, axis=-2)
        return probabilities * self.slope + self.offset


def over_views(gains: Tensor, views: Tensor | None) -> Tensor:
    """A row's gain is the sum of its weight in each view times that view's gain."""
    if views is None:
        return gains
    total = ops.sum(views * gains, axis=-1, keepdims=True)
    # A tie is flagged, but not a row that counts for nothing.
    is_idle = (total == 0) & (ops.sum(views[..., 1:], axis=-1, keepdims=True) == 0)
    return total - ops.cast(is_idle, dtype_of(total))


def line_of(prices: Counts) -> Line:
    if prices.is_matrix:
        return Line(prices[0], None)
    tp, fp, fn, tn = prices
    offset = fp - tn
    return tie_tolerant(tp - fn - offset, offset)


def tie_tolerant(slope: Tensor, offset: Tensor) -> Line:
    return Line(slope, offset * (1 - _TIE))


def budget_of(task: Task, num_labels: int, top_k: int | None) -> int | None:
    """How many labels each row gets, or None where each label is decided alone."""
    if top_k is not None and (task == "binary" or top_k > num_labels):
        raise ValueError(
            f"top_k={top_k} does not fit task={task!r} with {num_labels} column(s). Use at "
            "most the number of columns, and no `top_k` for a binary task."
        )
    return top_k or (1 if task == "multiclass" else None)


def select(gains: Tensor, budget: int | None, indices: Tensor | None = None) -> Tensor:
    """0/1 decisions: the `budget` largest gains, lowest index first, or all gains >= 0.

    `indices` are the labels that the columns stand for, where they are not in order.
    """
    dtype = dtype_of(gains)
    if budget is None:
        return ops.cast(gains >= 0, dtype)
    if is_array(gains):
        return _marked(_leaders(gains, budget), gains)
    if budget > _FEW and indices is None:
        last = ops.top_k(gains, budget)[0][..., -1:]
        above, level = ops.cast(gains > last, "int32"), ops.cast(gains == last, "int32")
        room = budget - ops.sum(above, axis=-1, keepdims=True)
        return ops.cast(above + level * ops.cast(ops.cumsum(level, -1) <= room, "int32"), dtype)
    columns = ops.arange(gains.shape[-1], dtype="int32") if indices is None else indices
    chosen = ops.zeros_like(gains, dtype="bool")
    for _ in range(budget):
        left = ops.where(chosen, float("-inf"), gains)
        is_best = (left == ops.max(left, axis=-1, keepdims=True)) & ~chosen
        first = ops.min(ops.where(is_best, columns, np.iinfo("int32").max), axis=-1, keepdims=True)
        chosen = chosen | (columns == first)
    return ops.cast(chosen, dtype)


def _leaders(gains: np.ndarray, budget: int) -> np.ndarray:
    if budget > _FEW:
        return np.argsort(-gains, axis=-1, kind="stable")[..., :budget]
    left, leaders = gains.copy(), []
    for _ in range(budget):
        leaders.append(left.argmax(axis=-1, keepdims=True))
        np.put_along_axis(left, leaders[-1], -np.inf, axis=-1)
    return np.concatenate(leaders, axis=-1)


def _marked(places: np.ndarray, like: np.ndarray) -> np.ndarray:
    marks = np.zeros_like(like)
    np.put_along_axis(marks, places, 1, axis=-1)
    return marks
