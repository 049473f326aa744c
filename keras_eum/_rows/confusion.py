"""Confusion counts: how rows become them, and how a utility sees them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import Tensor, dtype_of, is_array, setting
from keras_eum._base.ops import constant, ops
from keras_eum._rows.arrays import as_tensor
from keras_eum._rows.tasks import TASKS, Task

# Below this a share counts as zero, which keeps float32 gradients finite.
NEGLIGIBLE = 1e-18
_may_be_empty = ContextVar("may_be_empty", default=True)


class MatrixNotBuilt(ValueError):
    """A utility read `Confusion.matrix` where only the four counts were kept."""


class Confusion:
    """What a utility is a function of.

    >>> shares = eum.utilities.Confusion(tp=[0.3], fp=[0.1], fn=[0.2], tn=[0.4], task="binary")
    >>> print(f"{eum.utilities.get('precision')(shares):.2f}")
    0.75

    Args:
        tp, fp, fn, tn: Shares of the total weight, each `(..., m)`: one column for a
            binary task, otherwise one for each class or label against the rest.
        task: `"binary"`, `"multiclass"` or `"multilabel"`.
        matrix: The multi-class matrix `(..., m, m)`, rows true and columns predicted.
            It is built only for a utility that reads it. A binary task always has one.
    """

    def __init__(
        self, *, tp: Any, fp: Any, fn: Any, tn: Any, task: Task, matrix: Any = None
    ) -> None:
        self.tp, self.fp = _as_float("tp", tp), _as_float("fp", fp)
        self.fn, self.tn = _as_float("fn", fn), _as_float("tn", tn)
        self.task: Task = arguments.one_of("task", task, TASKS)
        self._matrix = None if matrix is None else _as_float("matrix", matrix)

    @property
    def matrix(self) -> Tensor:
        if self._matrix is not None:
            return self._matrix
        if self.task == "binary":
            rows = ([self.tn, self.fp], [self.fn, self.tp])
            return ops.stack([ops.concatenate(row, axis=-1) for row in rows], axis=-2)
        if self.task == "multilabel":
            raise ValueError(
                "`utility` reads `Confusion.matrix`, which task='multilabel' does not have. "
                "Write it with `tp`, `fp`, `fn` and `tn`."
            )
        raise MatrixNotBuilt("This Confusion has no full matrix. Pass `matrix=` to build one.")


class Counts(tuple[Tensor, ...]):
    """Weights of rows in one of two forms, with any leading axes. Prices take the same forms.

    Cells are `(tp, fp, fn, tn)`, each `(..., m)`. With context, a binary task has a column for each
    view, which weighs the rows its own way. A matrix is one part, `(..., m, m)`, truth in rows.
    """

    __slots__ = ()

    @classmethod
    def unstacked(cls, stacked: Tensor) -> Counts:
        return cls(stacked if is_array(stacked) else ops.unstack(stacked))

    @classmethod
    def of(cls, confusion: Confusion) -> Counts:
        matrix = confusion._matrix  # noqa: SLF001
        cells = confusion.tp, confusion.fp, confusion.fn, confusion.tn
        return cls(cells if matrix is None else [matrix])

    @staticmethod
    def stacked_shape(columns: int, is_matrix: bool) -> tuple[int, ...]:
        return (1, columns, columns) if is_matrix else (4, columns)

    @property
    def is_matrix(self) -> bool:
        return len(self) == 1

    @property
    def cells(self) -> Counts:
        if not self.is_matrix:
            return self
        (matrix,) = self
        tp = ops.sum(matrix * constant(np.eye(matrix.shape[-1]), matrix), axis=-1)
        true, predicted = ops.sum(matrix, axis=-1), ops.sum(matrix, axis=-2)
        total = ops.sum(true, axis=-1, keepdims=True)
        return Counts((tp, predicted - tp, true - tp, total - true - predicted + tp))

    @property
    def total(self) -> Tensor:
        """The weight of all rows, with axes kept so that it divides each part."""
        if self.is_matrix:
            return ops.sum(self[0], axis=(-2, -1), keepdims=True)
        tp, fp, fn, tn = self
        return ops.mean(tp + fp + fn + tn, axis=-1, keepdims=True)

    @property
    def shares(self) -> Counts:
        total = self.total
        total = ops.where(total > 0, total, ops.ones_like(total))
        return self.map(lambda part: part / total)

    def map(self, function: Callable[[Tensor], Tensor]) -> Counts:
        return Counts(map(function, self))

    def plus(self, other: tuple[Tensor, ...], factor: Any = None) -> Counts:
        pairs = zip(self, other, strict=True)
        return Counts(a + (b if factor is None else factor * b) for a, b in pairs)

    def in_view(self, view: int) -> Counts:
        return self.map(lambda part: part[..., view : view + 1])

    def mean_weights(self, otherwise: Any) -> Tensor:
        """A row's mean weight in each view, if that view has any."""
        totals: Tensor = sum(self)
        means = totals / ops.maximum(totals[..., :1], NEGLIGIBLE)
        return ops.where(means > 1e-100, means, otherwise + 0 * means)

    def confusion(self, task: Task) -> Confusion:
        """Unlike its constructor, this leaves arrays as they are, for formulas to work in NumPy."""
        shown = object.__new__(Confusion)
        shown.tp, shown.fp, shown.fn, shown.tn = self.cells
        shown.task, shown._matrix = task, self[0] if self.is_matrix else None
        return shown


def _as_float(name: str, values: Any) -> Tensor:
    tensor = as_tensor(name, values)
    return tensor if "float" in dtype_of(tensor) else ops.cast(tensor, "float32")


def no_empty_cells() -> AbstractContextManager[Any]:
    """For smoothed counts. Formulas then skip their guards, which are most of their cost."""
    return setting(_may_be_empty, False)


def occurs(share: Tensor, above: float = NEGLIGIBLE) -> Tensor:
    return ops.cast(share > above, dtype_of(share)) if _may_be_empty.get() else ops.ones_like(share)


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """A quotient that is 0 for 0/0, with a finite gradient there."""
    safe = denominator
    if _may_be_empty.get():
        safe = ops.where(denominator > NEGLIGIBLE, denominator, ops.ones_like(denominator))
    if is_array(safe):
        return numerator / safe
    # The product's gradient takes one division, not three; the correction keeps 1 exactly 1.
    product = numerator * ops.reciprocal(safe)
    if not _may_be_empty.get():
        return product
    return product + ops.stop_gradient(numerator / safe - product)


def row_counts(labels: Tensor, decisions: Tensor, weights: Any, *, full_matrix: bool) -> Counts:
    """What each row adds to the counts. Labels and decisions may be soft."""
    positive = labels if weights is None else weights * labels
    if full_matrix:
        return Counts([positive[..., :, None] * decisions[..., None, :]])
    tp = positive * decisions
    fp = (decisions if weights is None else weights * decisions) - tp
    return Counts((tp, fp, positive - tp, (1 if weights is None else weights) - positive - fp))


def count(labels: Tensor, decisions: Tensor, weights: Any, *, full_matrix: bool) -> Counts:
    """The counts of `(n, m)` rows, in memory of rows x classes."""
    if full_matrix:
        return Counts([ops.matmul(ops.transpose(labels * weights), decisions)])
    cells = row_counts(labels, decisions, weights, full_matrix=False)
    return cells.map(lambda cell: ops.sum(cell, axis=0))
