"""OMMA under a strategy: one call for the rows of all replicas, in their order."""

from collections.abc import Callable
from typing import Any

from keras_eum._base.backend import tf
from keras_eum._online.stores import Named

_RECIPE = (
    "Let the model predict probabilities there, and call `decide` on them in one process, "
    "outside the strategy. To decide inside the model, put in the layer's `freeze()`."
)


def on_all_rows(call: Callable[[Named], Named], request: Named) -> Named:
    """Each replica gets its own rows of the outputs."""
    context = tf.distribute.get_replica_context()
    refuse_tpu()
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
        outputs = call({name: tf.concat(part, 0) for name, part in parts.items()})
        shares = {name: tf.split(rows, sizes) for name, rows in outputs.items()}
        return strategy.experimental_distribute_values_from_function(
            lambda own: {k: v[own.replica_id_in_sync_group] for k, v in shares.items()}
        )

    return context.merge_call(merged, args=(request,))


def refuse_tpu() -> None:
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and any("TPU" in d for d in strategy.extended.worker_devices):
        raise ValueError(f"OMMA needs float64 and a lock, which a TPU lacks. {_RECIPE}")
