"""The weights that Keras keeps from a loss or a metric, and those that it must not give them.

On stratified batches the weights carry the priors, so counts without them are of another mix.
"""

from typing import Any

from keras_eum._base import keras_private
from keras_eum._base.backend import Tensor, on_tensorflow, replica_count, tf


def for_loss(y_pred: Any) -> dict[str, Tensor | None]:
    """By name, those of the function or the `Loss` that ours is called in."""
    refuse_class_weight(_watched_fit(by_loss=True).get("class_weight"))
    outer = keras_private.enclosing_loss()
    if not outer:
        return {}
    if replica_count() > 1:
        # Keras would divide our part of the loss by the number of replicas again.
        raise _wrapped("on several replicas")
    if on_tensorflow() and not (tf.executing_eagerly() or _is_of_this_graph(outer["y_pred"])):
        raise _wrapped("in a `tf.function` of its own")
    found = {
        "the outer loss's `sample_weight`": outer["sample_weight"],
        "its mask": outer["in_mask"],
    }
    if any(one is not None for one in found.values()) and _is_flattened(y_pred, outer["y_pred"]):
        raise ValueError(
            "A UtilityLoss inside another loss takes that one's weights and mask, which do not fit "
            f"flattened rows. Received: shape {tuple(y_pred.shape)}, from "
            f"{tuple(outer['y_pred'].shape)}. Drop the reshape: it takes any leading axes."
        )
    return found


def for_metric() -> Tensor | None:
    """Those of the batch, unless they are `class_weight`, which is no part of any score."""
    fit = _watched_fit()
    if not fit.get("class_weight"):
        return keras_private.withheld_weights()
    _refuse_on_replicas(fit["self"], fit["class_weight"])
    return None


def refuse_class_weight(class_weight: Any) -> None:
    if class_weight:
        raise ValueError(
            f"`class_weight` would make a UtilityLoss train for a mix of classes that does not "
            f"exist. Received: class_weight={class_weight!r:.200}. Drop it: the utility sets the "
            "cost of each error, and `stratified_batches` shows the rare class more often."
        )


def _watched_fit(*, by_loss: bool = False) -> dict[str, Any]:
    fit = keras_private.running_fit()
    if fit:
        model = fit["self"]
        watch = vars(model).get("make_train_function")
        if not (isinstance(watch, _ClassWeightWatch) and watch.is_current()):
            watch = _ClassWeightWatch(model, bool(fit.get("class_weight")))
            vars(model)["make_train_function"] = watch
        watch.has_our_loss |= by_loss
    return fit


class _ClassWeightWatch:
    """Keras traces a step once, though each `fit` may change `class_weight`.

    So this stands in for the model's `make_train_function`, which each `fit` begins with.
    """

    def __init__(self, model: Any, has_class_weight: bool) -> None:
        self._model, self._compiled = model, keras_private.compile_record(model)
        self._had_class_weight, self.has_our_loss = has_class_weight, False

    def is_current(self) -> bool:
        return keras_private.compile_record(self._model) is self._compiled

    def __call__(self, force: bool = False) -> Any:
        class_weight = keras_private.running_fit().get("class_weight")
        if self.is_current() and bool(class_weight) != self._had_class_weight:
            # Not left to the trace, where an error would cost a JAX model its weights.
            refuse_class_weight(self.has_our_loss and class_weight)
            _refuse_on_replicas(self._model, class_weight)
            self._had_class_weight, force = bool(class_weight), True
        return type(self._model).make_train_function(self._model, force)


def _refuse_on_replicas(model: Any, class_weight: Any) -> None:
    """They run in threads of their own, which cannot see where their weights came from."""
    if class_weight and on_tensorflow() and model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            f"On several replicas, `class_weight` would enter a utility's counts. Received: "
            f"class_weight={class_weight}. Drop it, or weigh the classes in your loss."
        )


def _is_flattened(own: Any, outer: Any) -> bool:
    shape, whole = (tuple(getattr(one, "shape", ())) for one in (own, outer))
    return 0 < len(shape) < len(whole) > 2 and (len(shape) == 1 or shape != whole[: len(shape)])


def _is_of_this_graph(outputs: Any) -> bool:
    graphs = (getattr(one, "graph", None) for one in tf.nest.flatten(outputs))
    return all(graph is tf.compat.v1.get_default_graph() for graph in graphs)


def _wrapped(where: str) -> ValueError:
    return ValueError(
        f"A UtilityLoss inside another loss cannot be weighted rightly {where}. Compile with it "
        "directly, and pass the other loss as its `extra_loss`."
    )
