"""Carries a failed check out of a compiled training step, and ends `fit` with its error."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._base.assertions import Check
from keras_eum._base.backend import jax, on_tensorflow, tf


class Refusals(keras.callbacks.Callback):
    """Holds the first failure as two numbers: which check, from 1, and the offending value."""

    async_safe = True

    def __init__(self) -> None:
        super().__init__()
        self._checks: list[Check] = []
        self._first: Any = tf.Variable(tf.zeros(2), False) if on_tensorflow() else np.zeros(2)

    def note(self, checks: list[Check]) -> None:
        """Adds to the step being traced. Only a batch that fails pays for finding its culprit."""
        if not checks or keras.backend.backend() == "torch":  # whose checks raise by themselves
            return
        worded = [check._replace(holds=None, values=None) for check in checks]
        self._checks += [one for one in worded if one not in self._checks]

        def record() -> None:
            found = ops.zeros(2, "float32")
            for check, words in zip(checks[::-1], worded[::-1], strict=True):
                own = [self._checks.index(words) + 1.0, ops.cast(check.culprit(), "float32")]
                found = ops.where(ops.all(check.holds), found, ops.stack(own))
            if on_tensorflow():
                self._first.assign(tf.where(self._first[0] > 0, self._first, found))
            else:
                jax.debug.callback(self._keep, ops.stop_gradient(found))

        ops.cond(ops.all(ops.stack([ops.all(one.holds) for one in checks])), lambda: None, record)

    def on_train_begin(self, logs: Any = None) -> None:
        # On JAX, reading `model` syncs its state, which no other thread may do.
        self._fitted = self.model
        if on_tensorflow():
            self._first.assign([0, 0])
        else:
            self._first = np.zeros(2)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Raising here would lose the weights on JAX, which returns them at the epoch's end.
        if np.isnan((logs or {}).get("loss", 0)) and self._error():
            self._fitted.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if error := self._error():
            raise error

    def _keep(self, found: Any) -> None:
        self._first = self._first if self._first[0] else np.asarray(found)

    def _error(self) -> ValueError | None:
        if not self._checks:
            return None
        if on_tensorflow():
            copies = self._fitted.distribute_strategy.experimental_local_results(self._first)
        else:
            jax.effects_barrier()
            copies = [self._first]
        found = (self._checks[int(k) - 1].error(value) for k, value in map(np.array, copies) if k)
        return next(found, None)
