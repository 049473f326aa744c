"""Lets an export see what enters a decision layer, wherever in a model it sits."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_eum._base.backend import Tensor


class Call(NamedTuple):
    layer: Any
    inputs: Any
    mask: Tensor | None
    decisions: Tensor


class Recording(NamedTuple):
    """While there is one, all decision layers are pure."""

    calls: list[Call]
    needs_decisions: bool


recording: ContextVar[Recording | None] = ContextVar("decision_layer_calls", default=None)


def recorded(call: Call) -> Tensor:
    current = recording.get()
    if current is not None:
        current.calls.append(call)
    return call.decisions
