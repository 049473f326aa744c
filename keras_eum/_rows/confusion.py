"""Confusion counts: how rows become them, and how a utility sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import Tensor, dtype_of, is_array
from keras_eum._base.ops import constant, ops
from keras_eum._rows.arrays import as_tensor
from keras_eum._rows.tasks import TASKS, Task

# `(tp, fp, fn, tn)`, each `(..., m)`; or `(matrix,)`, `(..., m, m)`, truth in rows.
# A binary task with context has a column for each view, which weighs the rows its own way.
Counts = tuple[Tensor, ...]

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


class _OfCounts(Confusion):
    """Holds counts as they are, so that built-in formulas can work in NumPy."""

    def __init__(self, counts: Counts, task: Task) -> None:
        self.tp, self.fp, self.fn, self.tn = four_cells(counts)
        self.task, self._matrix = task, counts[0] if len(counts) == 1 else None


def _as_float(name: str, values: Any) -> Tensor:
    tensor = as_tensor(name, values)
    return tensor if "float" in dtype_of(tensor) else ops.cast(tensor, "float32")


@contextmanager
def no_empty_cells() -> Iterator[None]:
    """For smoothed counts. Formulas then skip their guards, which are most of their cost."""
    token = _may_be_empty.set(False)
    try:
        yield
    finally:
        _may_be_empty.reset(token)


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


def stacked_shape(num_labels: int, full_matrix: bool) -> tuple[int, ...]:
    return (1, num_labels, num_labels) if full_matrix else (4, num_labels)


def four_cells(counts: Counts) -> Counts:
    if len(counts) == 4:
        return counts
    (matrix,) = counts
    tp = ops.sum(matrix * constant(np.eye(matrix.shape[-1]), matrix), axis=-1)
    true, predicted = ops.sum(matrix, axis=-1), ops.sum(matrix, axis=-2)
    total = ops.sum(true, axis=-1, keepdims=True)
    return tp, predicted - tp, true - tp, total - true - predicted + tp


def in_view(counts: Counts, view: int) -> Counts:
    return tuple(part[..., view : view + 1] for part in counts)


def mean_weights(counts: Counts, otherwise: Any) -> Tensor:
    """A row's mean weight in each view, if that view has any."""
    totals: Tensor = sum(counts)
    means = totals / ops.maximum(totals[..., :1], NEGLIGIBLE)
    return ops.where(means > 1e-100, means, otherwise + 0 * means)


def to_confusion(counts: Counts, task: Task) -> Confusion:
    return _OfCounts(counts, task)


def to_counts(confusion: Confusion) -> Counts:
    if confusion._matrix is not None:  # noqa: SLF001
        return (confusion._matrix,)  # noqa: SLF001
    return confusion.tp, confusion.fp, confusion.fn, confusion.tn


def total_weight(counts: Counts) -> Tensor:
    """The weight of all rows, with axes kept so that it divides each count."""
    if len(counts) == 1:
        return ops.sum(counts[0], axis=(-2, -1), keepdims=True)
    tp, fp, fn, tn = counts
    return ops.mean(tp + fp + fn + tn, axis=-1, keepdims=True)


def to_shares(counts: Counts) -> Counts:
    total = total_weight(counts)
    total = ops.where(total > 0, total, ops.ones_like(total))
    return tuple(count / total for count in counts)


def row_counts(labels: Tensor, decisions: Tensor, weights: Any, *, full_matrix: bool) -> Counts:
    """What each row adds to the counts. Labels and decisions may be soft."""
    positive = labels if weights is None else weights * labels
    if full_matrix:
        return (positive[..., :, None] * decisions[..., None, :],)
    tp = positive * decisions
    fp = (decisions if weights is None else weights * decisions) - tp
    return tp, fp, positive - tp, (1 if weights is None else weights) - positive - fp


def count(labels: Tensor, decisions: Tensor, weights: Any, *, full_matrix: bool) -> Counts:
    """The counts of `(n, m)` rows, in memory of rows x classes."""
    if full_matrix:
        return (ops.matmul(ops.transpose(labels * weights), decisions),)
    cells = row_counts(labels, decisions, weights, full_matrix=False)
    return tuple(ops.sum(cell, axis=0) for cell in cells)


def add(first: Counts, second: Counts, factor: Any = None) -> Counts:
    """`first + factor * second`."""
    pairs = zip(first, second, strict=True)
    return tuple(a + (b if factor is None else factor * b) for a, b in pairs)
