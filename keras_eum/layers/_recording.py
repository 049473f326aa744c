"""Lets an export see what enters a decision layer, wherever in a model it sits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_eum._base.backend import Tensor


class Call(NamedTuple):
    layer: Any
    inputs: Any
    mask: Tensor | None
    decisions: Tensor


class Recording(NamedTuple):
    calls: list[Call]
    needs_decisions: bool


_recording: ContextVar[Recording | None] = ContextVar("decision_layer_calls", default=None)


@contextmanager
def recording(*, needs_decisions: bool) -> Iterator[list[Call]]:
    """Collects the calls of decision layers, all of which are pure meanwhile."""
    calls: list[Call] = []
    token = _recording.set(Recording(calls, needs_decisions))
    try:
        yield calls
    finally:
        _recording.reset(token)


def is_recording() -> bool:
    return _recording.get() is not None


def needs_decisions() -> bool:
    current = _recording.get()
    return current is None or current.needs_decisions


def recorded(call: Call) -> Tensor:
    current = _recording.get()
    if current is not None:
        current.calls.append(call)
    return call.decisions
