"""Where a state lives between calls: in a variable behind a lock, or with the caller.

TensorFlow's mutex lets the next caller in when a call that waits for it is cancelled, by a
client's deadline or by any failing operation of the same call. So nothing runs beside a waiting
lock; and since deadlines remain, a call adds its change to the state, never writes over it.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self

from keras_eum._base.backend import Tensor, after, on_host, tf
from keras_eum._online.loading import passed
from keras_eum._online.policy import Policy
from keras_eum._online.state import Layout, State

Named = dict[str, Tensor]


class Turn(NamedTuple):
    """A call between `begin` and `commit`. It must compute from these inputs alone."""

    state: State
    inputs: Named
    vector: Tensor
    lock: Tensor | None = None


@dataclass(frozen=True)
class Locked:
    layout: Layout
    decays: tuple[Any, Any]  # the policy's two
    variable: Callable[[], Any]  # Keras may make it later
    mutex: Callable[[], Tensor]
    header: Tensor = None  # the layout's, unless given

    @classmethod
    def around(cls, variable: Any, policy: Policy) -> Self:
        mutex = partial(tf.raw_ops.MutexV2, shared_name=f"omma_{uuid.uuid4().hex}")
        return cls(policy.layout, policy.decays, lambda: variable.value, mutex)

    def vector(self) -> Tensor:
        with on_host():
            return self.layout.clipped(self.variable())

    def begin(self, inputs: Named) -> Turn:
        lock = self._acquire(list(inputs.values()))
        with tf.control_dependencies([lock]):
            before = self.variable().read_value()
        state = self.layout.unpack(self.layout.clipped(before))
        return Turn(state, after([lock], inputs), before, lock)

    def commit(self, turn: Turn, state: State, outputs: Named) -> Named:
        new, variable = self.layout.pack(state, self.header), self.variable()
        with tf.control_dependencies([*outputs.values(), new]):
            change = self.layout.change(turn.vector, new, variable.read_value, self.decays)
            variable.assign_add(change)
        return self._release(turn.lock, outputs)

    def overwrite(self, vector: Tensor) -> Tensor:
        with on_host():
            lock = self._acquire([vector])
            self.variable().assign(after([lock], vector))
            return self._release(lock, vector)

    def _acquire(self, inputs: list[Tensor]) -> Tensor:
        """A call that fails drops the handle that this returns, which releases the lock."""
        with tf.control_dependencies(inputs):
            return tf.raw_ops.MutexLock(mutex=self.mutex())

    def _release(self, lock: Tensor, outputs: Any) -> Any:
        with tf.control_dependencies([self.variable().read_value()]):
            return after([tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)], outputs)


class Passed:
    """A state that comes with the call, and goes back among its outputs."""

    def __init__(self, policy: Policy, vector: Tensor) -> None:
        self.layout = layout = policy.layout
        # Checked once, however often the call reads it.
        self.vector = cache(lambda: layout.clipped(passed(layout, vector)))

    def begin(self, inputs: Named) -> Turn:
        vector = self.vector()
        return Turn(self.layout.unpack(vector), inputs, vector)

    def commit(self, turn: Turn, state: State, outputs: Named) -> Named:
        return {**outputs, "state": self.layout.pack(state)}
