"""Binds the engine to a variable: locked, traced once for each kind of request.

TensorFlow's mutex lets the next caller in when a call that waits for it is cancelled, by a
client's deadline or by any failing operation of the same call. So nothing runs beside a waiting
lock; and since deadlines remain, a call adds its change to the state, never writes over it.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable
from typing import Any

from keras_eum._backend import Tensor, after, compiled, tf
from keras_eum._online import requests
from keras_eum._online.engine import Engine
from keras_eum._online.requests import Request
from keras_eum._online.state import State

# From a state, a request and its mask, to named outputs and the next state.
Operation = Callable[[State, Request, Tensor | None], tuple[dict[str, Tensor], State]]


def peek(engine: Engine, state: State, request: Request, mask: Tensor | None) -> Tensor:
    rows, places = requests.flatten(request, mask)
    return requests.unflatten(
        engine.peek(state, rows), places, request["probabilities"], same_width=True
    )


def advancing(engine: Engine, *, xla: bool, with_receipt: bool = False) -> Operation:
    def advance(
        state: State, request: Request, mask: Tensor | None
    ) -> tuple[dict[str, Tensor], State]:
        rows, places = requests.flatten(request, mask)
        like = request["probabilities"]
        decisions, new = engine.advance(state, rows, xla=xla)
        outputs = {"decisions": requests.unflatten(decisions, places, like, same_width=True)}
        if with_receipt:
            receipt = engine.receipt(state, rows)
            outputs["receipt"] = requests.unflatten(receipt, places, like, same_width=False)
        return outputs, new

    return advance


def feeding_back(engine: Engine) -> Operation:
    def feedback(
        state: State, request: Request, mask: Tensor | None
    ) -> tuple[dict[str, Tensor], State]:
        return {}, engine.feedback(state, requests.flatten(request, mask)[0])

    return feedback


class Service:
    """Not a Keras or TensorFlow object, so that neither tries to save its functions."""

    def __init__(self, engine: Engine, variable: Any) -> None:
        self.engine, self._variable = engine, variable
        self._lock_name = f"omma_{uuid.uuid4().hex}"
        self._functions: dict[Any, Any] = {}
        self._tracing = threading.Lock()

    def vector(self) -> Tensor:
        return self.engine.layout.clipped(self._variable.value)

    def state(self) -> State:
        return self.engine.layout.unpack(self.vector())

    def apply(
        self, operation: Operation, request: Request, mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Adds the locked operation to the graph being traced."""
        layout, variable = self.engine.layout, self._variable.value
        lock = self._acquire([*request.values(), *([] if mask is None else [mask])])
        with tf.control_dependencies([lock]):
            before = variable.read_value()
        request, mask = after([lock], request), None if mask is None else after([lock], mask)
        outputs, state = operation(layout.unpack(layout.clipped(before)), request, mask)
        new = layout.pack(state, before)
        with tf.control_dependencies([*outputs.values(), new]):
            variable.assign_add(layout.change(before, new, variable.read_value))
        return self._release(lock, outputs)

    def overwrite(self, vector: Tensor) -> Tensor:
        """Adds a locked write to the graph being traced."""
        lock = self._acquire([vector])
        self._variable.value.assign(after([lock], vector))
        return self._release(lock, vector)

    def set(self, vector: Any) -> None:
        spec = tf.TensorSpec([self.engine.layout.size], tf.float64)
        self._function("set", self.overwrite, spec)(tf.constant(vector))

    def run(
        self, key: Any, operation: Operation, request: Request, mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Runs the operation now. `key` tells it from other operations."""
        arguments = request if mask is None else {**request, "mask": mask}
        specs = {name: _any_rows(part, name == "mask") for name, part in arguments.items()}

        def apply(arguments: Request) -> dict[str, Tensor]:
            request = {name: part for name, part in arguments.items() if name != "mask"}
            return self.apply(operation, request, arguments.get("mask"))

        try:
            return self._function((key, *specs.items()), apply, specs)(arguments)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            failure = error
        # Reading the request again, eagerly, raises an error with the offending value.
        self.engine.read(requests.flatten(request, mask)[0])
        raise ValueError(_reason(failure)) from None

    def _acquire(self, inputs: list[Tensor]) -> Tensor:
        """A call that fails drops the handle that this returns, which releases the lock."""
        with tf.control_dependencies(inputs):
            return tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=self._lock_name))

    def _release(self, lock: Tensor, outputs: Any) -> Any:
        with tf.control_dependencies([self._variable.value.read_value()]):
            return after([tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)], outputs)

    def _function(self, key: Any, function: Callable[..., Any], spec: Any) -> Any:
        if key not in self._functions:
            with self._tracing:
                if key not in self._functions:
                    self._functions[key] = compiled(function, spec)
        return self._functions[key]


def _any_rows(tensor: Tensor, no_columns: bool) -> Any:
    columns = [] if no_columns or tensor.shape.rank < 2 else [tensor.shape[-1]]
    return tf.TensorSpec([None] * (tensor.shape.rank - len(columns)) + columns, tensor.dtype)


def _reason(error: Exception) -> str:
    """An assertion's own words, without TensorFlow's stack of nodes."""
    _, found, rest = str(error).rpartition("assertion failed: ")
    return rest.splitlines()[0].strip("[]").replace("] [", " ") if found else str(error)
