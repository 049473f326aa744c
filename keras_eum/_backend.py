"""What `keras.ops` does not cover: gradients, replicas and run-time checks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

Tensor = Any


class _OnDemand:
    """A module imported at first use, so that a JAX install needs no TensorFlow."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__") and attribute != "__internal__":
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


tf: Any = _OnDemand("tensorflow")
jax: Any = _OnDemand("jax")


def on_tensorflow() -> bool:
    return keras.backend.backend() == "tensorflow"


def require_tensorflow(feature: str) -> None:
    if not on_tensorflow():
        raise RuntimeError(
            f"{feature} needs Keras's TensorFlow backend, but the backend is "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow."
        )


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def gradient(
    function: Callable[[tuple[Tensor, ...]], Tensor], at: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The gradient of the sum of `function(at)` for each tensor of `at`."""
    at = tuple(at)
    if keras.backend.backend() == "jax":
        return jax.grad(lambda point: function(point).sum())(at)
    require_tensorflow("Differentiating a utility outside JAX")
    # Identities keep apart two arguments that are the same tensor.
    at = tuple(tf.identity(tensor) for tensor in at)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    parts = tape.gradient(value, at)
    if all(part is None for part in parts):
        raise ValueError(
            "`utility` has no gradient with respect to the counts. Compute it from "
            "the Confusion with operators and `keras.ops`, not with NumPy."
        )
    return tuple(
        tf.zeros_like(tensor) if part is None else tf.convert_to_tensor(part)
        for tensor, part in zip(at, parts, strict=True)
    )


def compiled(function: Callable[..., Any], *specs: Any, xla: bool = False) -> Any:
    """`function` as a graph for these specs, traced now and never again."""
    traced = tf.function(function, autograph=False, jit_compile=xla or None)
    return traced.get_concrete_function(*specs)


def doubles(*shape: int | None) -> Any:
    return tf.TensorSpec(shape, tf.float64)


def replica_count() -> int:
    """How many replicas are running this code in step; 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context() if on_tensorflow() else None
    return 1 if context is None else context.num_replicas_in_sync


def sum_over_replicas(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Sums tensors of static shape over all replicas, in one all-reduce."""
    if replica_count() == 1:
        return tuple(tensors)
    packed = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)
    summed = tf.distribute.get_replica_context().all_reduce("SUM", packed)
    parts = tf.split(summed, [tensor.shape.num_elements() for tensor in tensors])
    return tuple(
        tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)
    )


def is_concrete(tensor: Tensor) -> bool:
    """Whether the tensor's value can be read now, as it cannot while tracing."""
    if keras.backend.backend() == "jax":
        return not isinstance(tensor, jax.core.Tracer)
    return not (on_tensorflow() and tf.is_symbolic_tensor(tensor))


class Check(NamedTuple):
    """The arguments of `require`."""

    holds: Tensor
    values: Tensor
    problem: str
    remedy: str

    def unless(self, exempt: Tensor) -> Check:
        return self._replace(holds=self.holds | exempt)


def require(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Tensor:
    """Checks that `holds` is true everywhere, and returns that as a scalar.

    A failure raises at once on concrete values, and at run time in a TensorFlow
    graph. XLA can do neither, so callers turn a false result into NaN.
    """
    if isinstance(holds, np.ndarray):
        if not holds.all():
            first = np.broadcast_to(values, holds.shape)[~holds][0]
            raise ValueError(f"{problem}. Received: {first:.7g}. {remedy}")
        return True
    if on_tensorflow() and len(holds.shape) == 2 and in_xla():
        return tf.reduce_sum(_failures_in_rows(holds)) == 0
    verdict = ops.all(holds)
    if is_concrete(verdict):
        if not bool(verdict):
            shown = ops.convert_to_numpy(ops.stop_gradient(values))
            require(ops.convert_to_numpy(holds), shown, problem, remedy)
    elif on_tensorflow() and not in_xla():
        verdict = after([assertion(holds, values, problem, remedy)], verdict)
    return verdict


def require_rows(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Tensor:
    """As `require`, with a verdict for each row: where nothing can raise, the rest are served."""
    if on_tensorflow() and in_xla():
        return _failures_in_rows(holds)[:, None] == 0
    verdict, rows = require(holds, values, problem, remedy), ops.all(holds, axis=-1, keepdims=True)
    return after([verdict], rows) if on_tensorflow() and not is_concrete(rows) else rows


def assertion(holds: Tensor, values: Tensor, problem: str, remedy: str) -> Any:
    """`require` as an operation of a TensorFlow graph."""
    # One of the two extremes is zero or both fail, so their larger shows a culprit.
    failing = tf.where(holds, tf.zeros_like(values), values)
    low, high = tf.reduce_min(failing), tf.reduce_max(failing)
    culprit = tf.where(-low > high, low, high)
    return tf.raw_ops.Assert(
        condition=tf.reduce_all(holds), data=[f"{problem}. Received:", culprit, remedy]
    )


def _failures_in_rows(holds: Tensor) -> Tensor:
    # On a CPU, XLA multiplies several times faster than it reduces.
    return tf.linalg.matvec(tf.cast(~holds, tf.float32), tf.ones(tf.shape(holds)[1:]))


@contextmanager
def eagerly() -> Iterator[None]:
    """Computes on constants now, even while a graph is being traced."""
    if keras.backend.backend() == "jax":
        scope = jax.ensure_compile_time_eval()
    else:
        scope = tf.init_scope() if on_tensorflow() else nullcontext()
    with scope:
        yield


def after(checks: Sequence[Any], values: Any) -> Any:
    """`values`, which a TensorFlow graph then computes only once the checks have passed."""
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(tf.identity, values)


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None
