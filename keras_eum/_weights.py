"""The weights that Keras keeps from a loss or a metric, and those that it must not give them.

On stratified batches the weights carry the priors, so counts without them are of another mix.
"""

from __future__ import annotations

from typing import Any

from keras_eum import _keras_private
from keras_eum._backend import Tensor, on_tensorflow, replica_count, tf


def for_loss() -> dict[str, Tensor | None]:
    """By name, those of the function or the `Loss` that ours is called in."""
    refuse_class_weight(_keras_private.running_fit().get("class_weight"))
    outer = _keras_private.enclosing_loss()
    if not outer:
        return {}
    if replica_count() > 1:
        # Keras would divide our part of the loss by the number of replicas again.
        raise _wrapped("on several replicas")
    if on_tensorflow() and not (tf.executing_eagerly() or _is_of_this_graph(outer["y_pred"])):
        raise _wrapped("in a `tf.function` of its own")
    return {
        "the outer loss's `sample_weight`": outer["sample_weight"],
        "its mask": outer["in_mask"],
    }


def for_metric() -> Tensor | None:
    """Those of the batch, unless they are `class_weight`, which is no part of any score."""
    fit = _keras_private.running_fit()
    if not fit.get("class_weight"):
        return _keras_private.withheld_weights()
    # Replicas run in threads of their own, which cannot see where their weights came from.
    if on_tensorflow() and fit["self"].distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            f"On several replicas, `class_weight` would enter a UtilityScore's counts. Received: "
            f"class_weight={fit['class_weight']}. Weigh the classes in the loss instead."
        )
    return None


def refuse_class_weight(class_weight: Any) -> None:
    if class_weight:
        raise ValueError(
            f"`class_weight` would make a UtilityLoss train for a mix of classes that does not "
            f"exist. Received: class_weight={class_weight!r:.200}. Drop it: the utility sets the "
            "cost of each error, and `stratified_batches` shows the rare class more often."
        )


def _is_of_this_graph(outputs: Any) -> bool:
    graphs = (getattr(one, "graph", None) for one in tf.nest.flatten(outputs))
    return all(graph is tf.compat.v1.get_default_graph() for graph in graphs)


def _wrapped(where: str) -> ValueError:
    return ValueError(
        f"A UtilityLoss inside another loss cannot be weighted rightly {where}. Compile with it "
        "directly, and pass the other loss as its `extra_loss`."
    )
