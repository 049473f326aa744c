"""A utility's gradient as prices for errors, and the decisions that follow from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_eum import _backend
from keras_eum._backend import Tensor, dtype_of
from keras_eum._confusion import Counts, no_empty_cells, stacked_shape, to_confusion, to_shares
from keras_eum._tasks import Task
from keras_eum.utilities._averaged import Averaged
from keras_eum.utilities._base import Utility
from keras_eum.utilities._constrained import STIFFNESS, Constrained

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


def line_of(prices: Counts) -> Line:
    if len(prices) == 1:
        return Line(prices[0], None)
    tp, fp, fn, tn = prices
    offset = fp - tn
    return tie_tolerant(tp - fn - offset, offset)


def tie_tolerant(slope: Tensor, offset: Tensor) -> Line:
    return Line(slope, offset * (1 - _TIE))


class Objective:
    """A utility bound to a task, a number of labels and a budget."""

    def __init__(
        self, utility: Utility, task: Task, num_labels: int, top_k: int | None = None
    ) -> None:
        self.utility, self.task, self.num_labels = utility, task, num_labels
        self.budget = budget_of(task, num_labels, top_k)
        utility._check(task, num_labels, top_k)
        self.full_matrix = task == "multiclass" and utility._needs_matrix(num_labels)
        if self.full_matrix and self.budget != 1:
            raise utility._undefined(
                f"top_k={top_k}", "The full matrix needs one class a row: drop `top_k`."
            )
        self.constrained = utility if isinstance(utility, Constrained) else None
        self.num_limits = len(self.constrained._limits) if self.constrained else 0

    @property
    def goal(self) -> str:
        """What the bounds are, as text that is the same in any process. Empty without any."""
        return self.constrained._identity() if self.constrained else ""

    @property
    def counts_shape(self) -> tuple[int, ...]:
        return stacked_shape(self.num_labels, self.full_matrix)

    @property
    def counts_spec(self) -> Counts:
        parts, *shape = self.counts_shape
        return (_backend.doubles(*shape),) * parts

    def smoothed(self, counts: Counts, smoothing: float) -> Counts:
        """Counts with `smoothing` more in each label's tp, fp and fn, and at least that in tn."""
        if not self.full_matrix:
            return tuple(part + smoothing for part in counts)
        diagonal = np.eye(self.num_labels)
        return (counts[0] + smoothing * (diagonal + (1 - diagonal) / (self.num_labels - 1)),)

    def value(self, counts: Counts) -> Tensor:
        return self.utility(to_confusion(to_shares(counts), self.task))

    def smooth_value(self, shares: Counts, multipliers: Tensor | None = None) -> Tensor:
        confusion = to_confusion(shares, self.task)
        if self.constrained and multipliers is not None:
            return self.constrained._smooth(confusion, multipliers)
        return self.utility._smooth(confusion)

    def prices(self, shares: Counts, multipliers: Tensor | None = None) -> Counts:
        """What one more unit of share in each cell is worth."""
        return _backend.gradient(lambda at: self.smooth_value(at, multipliers), shares)

    def line(self, counts: Counts, multipliers: Tensor | None = None) -> Line:
        """The gains at smoothed counts."""
        # The scale of the counts changes no decision of a built-in utility.
        shares = counts if self.utility._built_in else to_shares(counts)
        with no_empty_cells():
            return line_of(self.prices(shares, multipliers))

    def gains(self, counts: Counts, p: Tensor, multipliers: Tensor | None = None) -> Tensor:
        return self.line(counts, multipliers).gains(p)

    @property
    def average(self) -> str | None:
        """How a built-in utility averages over labels, if it does."""
        return self.utility.average if isinstance(self.utility, Averaged) else None

    @property
    def separable(self) -> bool:
        """Whether each label has a utility of its own, as `greedy_gains` needs."""
        return not self.constrained and (self.task == "binary" or self.average == "macro")

    def greedy_gains(self, counts: Counts, p: Tensor) -> Tensor:
        """What predicting each label adds to its utility, with `p` in place of the label."""
        tp, fp, fn, tn = counts

        def of_each_label(*cells: Tensor) -> Tensor:
            cells = tuple(cell + ops.zeros_like(p) for cell in cells)
            if self.task == "binary":
                return self.smooth_value(to_shares(cells))[..., None]
            return self.utility(
                to_confusion(tuple(cell[..., None] for cell in cells), "multilabel")
            )

        return of_each_label(tp + p, fp + 1 - p, fn, tn) - of_each_label(tp, fp, fn + p, tn + 1 - p)

    def next_multipliers(self, counts: Counts, multipliers: Tensor, step: Tensor) -> Tensor:
        """Moves the Lagrange multipliers `step` of the way to today's pressure."""
        return multipliers + step * ops.maximum(STIFFNESS * self.violations(counts), -multipliers)

    def violations(self, counts: Counts) -> Tensor:
        """`(..., limits)`, each in its bound's scale, and positive where the bound is broken."""
        assert self.constrained is not None
        return self.constrained._violations(to_confusion(to_shares(counts), self.task))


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
