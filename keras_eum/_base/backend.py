"""What `keras.ops` does not cover: gradients, compilation and replicas."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

Tensor = Any
Parts = TypeVar("Parts", bound=tuple[Tensor, ...])


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


class _OnDemand:
    """A module imported at first use, so that a backend loads only what it needs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__") and attribute != "__internal__":
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


tf: Any = _OnDemand("tensorflow")
jax: Any = _OnDemand("jax")
torch: Any = _OnDemand("torch")
_variables: Any = _OnDemand("tensorflow.python.ops.resource_variable_ops")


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


def is_array(values: Any) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.stop_gradient(tensor)))


def taking_arrays(tensor: Tensor) -> Tensor:
    """A tensor whose operators take NumPy arrays, as PyTorch's alone do not."""
    return tensor.as_subclass(_torch_operand()) if keras.backend.backend() == "torch" else tensor


@cache
def _torch_operand() -> type:
    def operator(name: str) -> Callable[[Tensor, Any], Tensor]:
        def apply(own: Tensor, other: Any) -> Tensor:
            other = own.new_tensor(np.asarray(other)) if is_array(other) else other
            return getattr(torch.Tensor, name)(own, other)

        return apply

    kinds = ("add", "sub", "mul", "truediv", "matmul", "pow")
    names = [f"__{side}{kind}__" for kind in kinds for side in ("", "r")]
    members = {name: operator(name) for name in names}
    return type("Tensor", (torch.Tensor,), {**members, "__array_ufunc__": None})


def gradient(function: Callable[[Parts], Tensor], at: Parts) -> Parts:
    """The gradient of the sum of `function(at)` for each tensor of `at`, in a tuple of its kind."""
    kind = type(at)
    if keras.backend.backend() == "jax":
        return kind(jax.grad(lambda point: function(kind(point)).sum())(tuple(at)))
    if keras.backend.backend() == "torch":
        if at[0].is_meta:  # Keras is only working out shapes
            return at
        at = kind(tensor.detach().requires_grad_() for tensor in at)
        with torch.enable_grad():
            value = function(at).sum()
        parts = torch.autograd.grad(value, at, allow_unused=True) if value.requires_grad else ()
    else:
        # Identities keep apart two arguments that are the same tensor.
        at = kind(tf.identity(tensor) for tensor in at)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(at))
            value = function(at)
        parts = tape.gradient(value, list(at))
    if all(part is None for part in parts):
        raise ValueError(
            "`utility` has no gradient with respect to the counts. Compute it from "
            "the Confusion with operators and `keras.ops`, not with NumPy."
        )
    return kind(
        ops.zeros_like(tensor) if part is None else ops.convert_to_tensor(part, sparse=False)
        for tensor, part in zip(at, parts, strict=True)
    )


class Graph:
    """`traced()` gives `function` as a graph for these specs, made once for all threads."""

    def __init__(
        self, function: Callable[..., Any], *specs: Any, xla: bool = False, inline: bool = True
    ) -> None:
        options = {} if inline else {"experimental_attributes": {"_noinline": True}}
        untraced = tf.function(function, autograph=False, jit_compile=xla or None, **options)
        self.traced: Callable[[], Any] = cache(partial(untraced.get_concrete_function, *specs))


def on_one_thread() -> Any:
    """Graphs that are traced and called in this scope skip the scheduler, as dear as a small op.

    They must hold no `tf.cond` and call no function. Either would block one thread of the pool
    until another is free, which on a small or busy machine is never. Use `when`.
    """
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def when(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`tf.cond`, as a loop of at most one turn."""

    def turn(_: Tensor, before: Any) -> tuple[bool, Any]:
        return False, shaped_like(compute(), before)

    return tf.while_loop(lambda due, _: due, turn, (condition, otherwise))[1]


def shaped_like(tensors: Any, others: Any) -> Any:
    def shaped(one: Tensor, other: Tensor) -> Tensor:
        return one if one.shape == other.shape else tf.ensure_shape(one, other.shape)

    return tf.nest.map_structure(shaped, tensors, others)


def on_host() -> Any:
    return tf.device("/device:CPU:0")


@contextmanager
def plain_variables() -> Iterator[None]:
    """Variables are made once and on the host, whatever the strategy or the default device."""

    def create(_: Any, initial_value: Any, dtype: Any, name: str, **others: Any) -> Any:
        with tf.init_scope(), on_host():
            return _variables.ResourceVariable(initial_value, False, dtype=dtype, name=name)

    with tf.variable_creator_scope(create):
        yield


class OnArrays:
    """A function of tensors as one of float64 arrays, compiled once for each kind of call.

    It takes a tuple of arrays with `axes` leading axes, which its results share, and others.
    On JAX a user's formula stays in float32: an array of theirs keeps the first precision it met.
    """

    def __init__(self, function: Callable[..., Any], *, built_in: bool) -> None:
        self._function = function
        self._dtype = "float64" if built_in or keras.backend.backend() != "jax" else "float32"
        self._compiled: dict[Any, Any] = {}

    def __call__(self, axes: int, batched: Sequence[np.ndarray], *others: np.ndarray) -> Any:
        leading = batched[0].shape[:axes]
        rows = math.prod(leading)
        if axes:
            batched = [part.reshape(rows, *part.shape[axes:]) for part in batched]
        if axes and keras.backend.backend() == "jax":  # which compiles for each length
            batched = [np.resize(p, (2 ** rows.bit_length(), *p.shape[1:])) for p in batched]
        as_array = partial(np.asarray, dtype=self._dtype)
        arrays = keras.tree.map_structure(as_array, (tuple(batched), *others))
        function = self._compile(bool(axes), *arrays)

        def restored(result: Tensor) -> np.ndarray:
            array = to_numpy(result).astype("float64", copy=False)
            return array[:rows].reshape(*leading, *array.shape[1:]) if axes else array

        wide = keras.backend.backend() == "jax" and self._dtype == "float64"
        with eagerly(), jax.enable_x64(True) if wide else nullcontext():
            tensor = partial(ops.convert_to_tensor, dtype=self._dtype)
            results = function(*keras.tree.map_structure(tensor, arrays))
            return keras.tree.map_structure(restored, results)

    def _compile(self, any_length: bool, batched: Sequence[np.ndarray], *others: Any) -> Any:
        if keras.backend.backend() == "jax":
            return self._compiled.setdefault(None, jax.jit(self._function))
        if not on_tensorflow():
            return self._function
        shapes = ((None, *part.shape[1:]) if any_length else part.shape for part in batched)
        specs = tuple(map(_doubles, shapes)), *(_doubles(other.shape) for other in others)
        if specs not in self._compiled:
            self._compiled[specs] = Graph(self._function, *specs).traced()
        return self._compiled[specs]


def _doubles(shape: Sequence[int | None]) -> Any:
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
    return not (tf.is_symbolic_tensor(tensor) if on_tensorflow() else tensor.is_meta)


@contextmanager
def eagerly() -> Iterator[None]:
    """Computes on constants now, even while a graph is being traced."""
    if on_tensorflow():
        scope = tf.init_scope() if in_graph() else nullcontext()
    elif is_concrete(ops.ones(())):
        scope = nullcontext()
    else:
        on_jax = keras.backend.backend() == "jax"
        scope = jax.ensure_compile_time_eval() if on_jax else keras.device("cpu")
    with scope:
        yield


def after(checks: Sequence[Any], values: Any) -> Any:
    """`values`, which a TensorFlow graph then computes only once the checks have passed."""
    if not in_graph() or is_array(values):
        return values
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(tf.identity, values)


def in_graph() -> bool:
    return on_tensorflow() and not tf.executing_eagerly()


def in_xla() -> bool:
    return in_graph() and tf.__internal__.get_enclosing_xla_context() is not None
