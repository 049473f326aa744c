"""Checks of values that work on arrays, in graphs and under XLA, which cannot raise."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_eum._base import backend
from keras_eum._base.backend import Tensor, after, in_xla, setting, tf, to_numpy
from keras_eum._base.keras_private import is_inferring_shapes

_unraised: ContextVar[_Unraised | None] = ContextVar("unraised_checks", default=None)


class Check(NamedTuple):
    """The arguments of `require`."""

    holds: Tensor
    values: Tensor
    problem: str
    remedy: str

    def unless(self, exempt: Tensor) -> Check:
        return self._replace(holds=self.holds | exempt)

    def culprit(self) -> Tensor:
        # One of the two extremes is zero or both fail, so their larger shows a culprit.
        failing = ops.where(self.holds, ops.zeros_like(self.values), self.values)
        low, high = ops.min(failing, initial=0), ops.max(failing, initial=0)
        return ops.where(-low > high, low, high)

    def error(self, culprit: float) -> ValueError:
        received = "nan, a missing value" if np.isnan(culprit) else f"{culprit:.7g}"
        return ValueError(f"{self.problem}. Received: {received}. {self.remedy}")


class _Unraised(NamedTuple):
    checks: list[Check]
    never_raise: bool


def require(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Tensor:
    """Checks that `holds` is true everywhere, and returns that as a scalar.

    A failure raises at once on concrete values, and at run time in a TensorFlow
    graph. XLA can do neither, so callers turn a false result into NaN.
    """
    check = Check(holds, values, problem, remedy)
    if backend.is_array(holds):
        if not holds.all():
            raise check.error(np.broadcast_to(values, holds.shape)[~holds][0])
        return True
    verdict = _everywhere(holds)
    if backend.is_concrete(verdict):
        # Where PyTorch cannot infer shapes without values, Keras makes some up.
        if verdict or is_inferring_shapes():
            return verdict
        return require(to_numpy(holds), to_numpy(values), problem, remedy)
    unraised = _unraised.get()
    if backend.on_tensorflow() and not in_xla() and not (unraised and unraised.never_raise):
        return after([assertion(*check)], verdict)
    if unraised:
        unraised.checks.append(check)
    return verdict


def require_rows(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Tensor:
    """As `require`, with a verdict for each row: where nothing can raise, the rest are served."""
    verdict = require(holds, values, problem, remedy)
    if in_xla():
        return _failures_in_rows(holds)[:, None] == 0
    return after([verdict], ops.all(holds, axis=-1, keepdims=True))


def all_hold(checks: list[Check]) -> Tensor:
    """One verdict for checks of the same rows, with one pass for all that have the same shape."""
    by_shape: dict[tuple[int | None, ...], Tensor] = {}
    for check in checks:
        shape = tuple(check.holds.shape)
        by_shape[shape] = by_shape[shape] & check.holds if shape in by_shape else check.holds
    return reduce(and_, map(_everywhere, by_shape.values()))


def assertion(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Any:
    """`require` as an operation of a TensorFlow graph."""
    culprit = Check(holds, values, problem, remedy).culprit()
    return tf.raw_ops.Assert(
        condition=tf.reduce_all(holds), data=[f"{problem}. Received:", culprit, remedy]
    )


def reason_of(error: Exception) -> str:
    """An assertion's own words, without TensorFlow's stack of nodes."""
    _, found, rest = str(error).rpartition("assertion failed: ")
    if not found:
        return str(error)
    return rest.splitlines()[0].strip("[]").replace("] [", " ").replace("\\'", "'")


def _everywhere(holds: Tensor) -> Tensor:
    if len(holds.shape) == 2 and in_xla():
        return tf.reduce_sum(_failures_in_rows(holds)) == 0
    return ops.all(holds)


def _failures_in_rows(holds: Tensor) -> Tensor:
    # On a CPU, XLA multiplies several times faster than it reduces.
    return tf.linalg.matvec(tf.cast(~holds, tf.float32), tf.ones(tf.shape(holds)[1:]))


def unraised_checks(*, never_raise: bool = False) -> AbstractContextManager[_Unraised]:
    """Collects a graph's checks that could not raise, or all, for a caller to report later."""
    return setting(_unraised, _Unraised([], never_raise))
