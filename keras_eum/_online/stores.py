"""Where a state lives between calls: in a variable behind a lock, or with the caller.

TensorFlow's mutex lets the next caller in when a call that waits for it is cancelled, by a
client's deadline or by any failing operation of the same call. So nothing runs beside a waiting
lock; and since deadlines remain, a call adds its change to the state, never writes over it.
"""

from __future__ import annotations

import uuid
from typing import Any, NamedTuple

from keras_eum._base.backend import Graph, Tensor, after, on_host, tf
from keras_eum._online.loading import loaded
from keras_eum._online.policy import Policy
from keras_eum._online.state import Layout, State

Named = dict[str, Tensor]


class Turn(NamedTuple):
    """A call between `begin` and `commit`. It must compute from these inputs alone."""

    state: State
    inputs: Named
    vector: Tensor
    lock: Tensor | None = None


class Locked:
    def __init__(self, layout: Layout, variable: Any) -> None:
        self.layout, self._variable = layout, variable
        self._lock_name = f"omma_{uuid.uuid4().hex}"
        self._overwriting = Graph(self.overwrite, tf.TensorSpec(variable.shape, tf.float64))

    def vector(self) -> Tensor:
        with on_host():
            return self.layout.clipped(self._variable.value)

    def begin(self, inputs: Named) -> Turn:
        lock = self._acquire(list(inputs.values()))
        with tf.control_dependencies([lock]):
            before = self._variable.value.read_value()
        state = self.layout.unpack(self.layout.clipped(before))
        return Turn(state, after([lock], inputs), before, lock)

    def commit(self, turn: Turn, state: State, outputs: Named) -> Named:
        new, variable = self.layout.pack(state, turn.vector), self._variable.value
        with tf.control_dependencies([*outputs.values(), new]):
            variable.assign_add(self.layout.change(turn.vector, new, variable.read_value))
        return self._release(turn.lock, outputs)

    def overwrite(self, vector: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return self._overwriting.traced()(tf.convert_to_tensor(vector))
        with on_host():
            lock = self._acquire([vector])
            self._variable.value.assign(after([lock], vector))
            return self._release(lock, vector)

    def _acquire(self, inputs: list[Tensor]) -> Tensor:
        """A call that fails drops the handle that this returns, which releases the lock."""
        with tf.control_dependencies(inputs):
            return tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=self._lock_name))

    def _release(self, lock: Tensor, outputs: Any) -> Any:
        with tf.control_dependencies([self._variable.value.read_value()]):
            return after([tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)], outputs)


class Passed:
    """A state that comes with the call, and goes back among its outputs."""

    def __init__(self, policy: Policy, vector: Tensor) -> None:
        self.layout, self._policy, self._vector = policy.layout, policy, vector

    def vector(self) -> Tensor:
        return loaded(self._policy, self._vector)

    def begin(self, inputs: Named) -> Turn:
        vector = self.vector()
        return Turn(self.layout.unpack(vector), inputs, vector)

    def commit(self, turn: Turn, state: State, outputs: Named) -> Named:
        version = 1 if self._vector.shape[0] == self.layout.size_of(1) else 2
        return {
            **outputs,
            "state": self.layout.stored(self.layout.pack(state, turn.vector), version),
        }
