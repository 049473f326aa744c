"""Lets a method that builds a graph for a request be called eagerly, and on replicas."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import Tensor, compiled, tf

Method = Callable[..., dict[str, Tensor]]
_MOST_GRAPHS = 64
_RECIPE = (
    "Let the model predict probabilities there, and call `decide` on them in one process, "
    "outside the strategy. To decide inside the model, put in the layer's `freeze()`."
)


class Traces:
    """The most recently traced graphs, each traced once even if several threads ask for it."""

    def __init__(self) -> None:
        self._graphs: dict[Any, Any] = {}
        self._tracing = threading.RLock()

    def get(self, key: Any, trace: Callable[[], Any]) -> Any:
        graph = self._graphs.get(key)
        if graph is None:
            with self._tracing:
                graph = self._graphs[key] = self._graphs.get(key) or trace()
                self._graphs = dict(list(self._graphs.items())[-_MOST_GRAPHS:])
        return graph


def traced(method: Method) -> Method:
    """Eagerly, runs one of the runner's `traces`, and turns a failure into a `ValueError`."""

    @wraps(method)
    def call(runner: Any, request: dict[str, Tensor], **options: Any) -> dict[str, Tensor]:
        if not tf.executing_eagerly():
            _refuse_tpu()
            return tf.autograph.experimental.do_not_convert(method)(runner, request, **options)
        kinds = kinds_of(request)

        def trace() -> Any:
            return compiled(lambda request: method(runner, request, **options), specs_of(kinds))

        try:
            return runner.traces.get((method, *options.items(), kinds), trace)(request)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            failure = error
        runner.check(request)
        raise ValueError(reason_of(failure)) from None

    return call


def on_all_replicas_rows(method: Method) -> Method:
    """Under a strategy, runs once on the replicas' rows in their order, and shares out the rest."""

    @wraps(method)
    def call(runner: Any, request: dict[str, Tensor], **options: Any) -> dict[str, Tensor]:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return method(runner, request, **options)
        _refuse_tpu()
        if context.num_replicas_in_sync > len(context.strategy.extended.worker_devices):
            raise ValueError(
                "OMMA decides rows in order, so its state cannot change on several workers. "
                f"{_RECIPE} Or give each worker a layer, and join them with `merge_states`."
            )

        def merged(strategy: Any, request: dict[str, Any]) -> dict[str, Any]:
            parts = {name: strategy.experimental_local_results(v) for name, v in request.items()}
            # TensorFlow hands over one tensor where all replicas passed the same.
            parts = {k: v * (strategy.num_replicas_in_sync // len(v)) for k, v in parts.items()}
            sizes = [tf.shape(part)[0] for part in parts["probabilities"]]
            outputs = method(runner, {k: tf.concat(v, 0) for k, v in parts.items()}, **options)
            shares = {name: tf.split(rows, sizes) for name, rows in outputs.items()}
            return strategy.experimental_distribute_values_from_function(
                lambda own: {k: v[own.replica_id_in_sync_group] for k, v in shares.items()}
            )

        return context.merge_call(merged, args=(request,))

    return call


def _refuse_tpu() -> None:
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and any("TPU" in d for d in strategy.extended.worker_devices):
        raise ValueError(f"OMMA needs float64 and a lock, which a TPU lacks. {_RECIPE}")


def kinds_of(request: dict[str, Tensor]) -> tuple[tuple[str, Any], ...]:
    """Each part's name, with the shape and the dtype that its graph is traced for."""
    return tuple((name, (_shape(name, part), part.dtype)) for name, part in request.items())


def specs_of(kinds: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    return {name: tf.TensorSpec(*kind) for name, kind in kinds}


def _shape(name: str, tensor: Tensor) -> tuple[int | None, ...]:
    """Any number of rows, but that one row has a graph of its own."""
    shape = tuple(tensor.shape)
    leading = len(shape) if name == "mask" or len(shape) < 2 else len(shape) - 1
    return shape if shape[:leading] == (1,) else (None,) * leading + shape[leading:]
