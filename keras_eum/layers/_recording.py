"""Lets an export see what enters a decision layer, wherever in a model it sits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_eum._backend import Tensor


class Call(NamedTuple):
    layer: Any
    inputs: Any
    mask: Tensor | None
    decisions: Tensor


_calls: ContextVar[list[Call] | None] = ContextVar("decision_layer_calls", default=None)


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects the calls of decision layers, all of which are pure meanwhile."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def is_recording() -> bool:
    return _calls.get() is not None


def recorded(call: Call) -> Tensor:
    if (calls := _calls.get()) is not None:
        calls.append(call)
    return call.decisions
