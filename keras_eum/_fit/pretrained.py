"""Which of a network's weights have been trained before.

A layer is new if its weights are what its initializers give, or if it is a `Dense` whose bias is
still zero.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_eum._base import keras_private
from keras_eum._base.backend import to_numpy
from keras_eum.layers._ensembles import is_adapter

# In kernels, so that a table of word vectors under a new network does not count. A KerasHub
# preset counts at any size.
_FEWEST_WEIGHTS = 500_000


class Pretrained(NamedTuple):
    new: list[Any]  # the trainable weights that are not: a head, or LoRA's
    tuned_size: int  # of its kernels that train, by themselves or through LoRA
    spread: float  # of a typical one of those


def is_kernel(weight: Any) -> bool:
    """An attention layer's bias has several axes too."""
    others = ("bias", "embed", "token", "gamma", "beta")
    return len(weight.shape) > 1 and not any(word in weight.name for word in others)


def pretrained_part(network: keras.Model) -> Pretrained | None:
    """None for a network that is small, or still as its initializers made it."""
    layers = list(keras_private.weights_by_layer(network))
    presets = [one for one, _ in layers if isinstance(one, keras.Model) and hasattr(one, "presets")]
    if _size(network.weights) < _FEWEST_WEIGHTS and not presets:
        return None
    frozen = {id(one) for one in keras_private.frozen_weights(network)}
    old, tuned, new, has_trained = list[Any](), [], [], False
    for layer, weights in layers:
        adapters = [one for one in weights if is_adapter(one)]
        own = [one for one in weights if one.trainable or id(one) in frozen]
        own = [one for one in own if not is_adapter(one)]
        changed = _first_changed(layer, own)
        if changed is None and not any(id(one) in frozen for one in own):
            new += own + adapters
            continue
        old, new = old + own, new + adapters
        tuned += [one for one in own if one.trainable or adapters]
        # A copy of a new network has other kernels than its initializers give, but no biases yet.
        is_bias = changed is not None and changed.name in ("bias", "gamma", "beta")
        has_trained |= is_bias and _initializer(layer, changed) is not None

    def size_among(weights: list[Any], ids: set[int]) -> int:
        return _size([one for one in weights if id(one) in ids])

    is_loaded = any(
        2 * size_among(old, {*map(id, one.weights)}) > _size(one.weights) for one in presets
    )
    if not is_loaded and (_size(old) if has_trained else size_among(old, frozen)) < _FEWEST_WEIGHTS:
        return None
    spreads = [to_numpy(one).std(dtype="float32") for one in tuned if _is_float_kernel(one)]
    return Pretrained(new, _size(tuned), float(np.median(spreads or 0)))


def _first_changed(layer: Any, weights: list[Any]) -> Any:
    """The smallest that may not be as it was made."""
    changed = next((w for w in sorted(weights, key=_entries) if not _is_initial(layer, w)), None)
    # A checkpoint may hold a pooler that nothing has trained, whose bias is still zero.
    is_dense = type(layer) is keras.layers.Dense and layer.use_bias
    return None if is_dense and changed is not None and changed.name == "kernel" else changed


def _initializer(layer: Any, weight: Any) -> Any:
    name = weight.name.replace("_kernel", "")
    found = getattr(layer, f"{name}_initializer", getattr(layer, "initializer", None))
    return found if isinstance(found, keras.Initializer) else None


def _is_initial(layer: Any, weight: Any) -> bool:
    """A Keras initializer gives the same values at each call."""
    values = to_numpy(weight).astype("float32")
    if not is_kernel(weight) and ((values == values.min()) | (values == values.max())).all():
        return True
    if (initializer := _initializer(layer, weight)) is None:
        return False
    initial = to_numpy(initializer(tuple(weight.shape), dtype="float32")).ravel()
    # Some layers rescale them, by their own count of inputs.
    lengths = np.linalg.norm(initial) * np.linalg.norm(values)
    return bool(initial @ values.ravel() >= 0.9999 * lengths and initial.any() == values.any())


def _is_float_kernel(weight: Any) -> bool:
    return is_kernel(weight) and "float" in weight.dtype


def _entries(weight: Any) -> int:
    return math.prod(weight.shape)


def _size(weights: list[Any]) -> int:
    return sum(_entries(one) for one in weights if is_kernel(one))
