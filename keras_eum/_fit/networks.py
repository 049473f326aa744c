"""What the recipe must know about a user's network, and the model made of several."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._base import keras_private
from keras_eum._base.backend import Tensor, dtype_of, to_numpy
from keras_eum._export.model_inputs import find_inputs
from keras_eum._rows.pairing import in_column_order
from keras_eum._rows.tasks import Task

# The batch that a new network is built on, and tried with.
PROBED_ROWS = 64


def check_builder(name: str, build: Any, takes: str = "") -> None:
    if isinstance(build, keras.layers.Layer) or not callable(build):
        raise TypeError(
            f"`{name}` must be a function{takes} that returns a new Keras model, so that each "
            f"network starts afresh. Received: {name}={build!r}."
        )


def new_networks(build: Callable[[], Any], probe: Any) -> Iterator[keras.Model]:
    """Built networks that share nothing trainable, which would have seen their held-out rows."""
    taken: set[int] = set()
    while True:
        network = _built(build(), probe)
        if shared := [one.path for one in network.trainable_weights if id(one) in taken]:
            raise ValueError(
                f"Each network must be new, but two share the trainable weight {shared[0]!r}. Make "
                "the layers inside the function that builds the network, or freeze the shared ones."
            )
        taken.update(map(id, network.trainable_weights))
        yield network


def _built(network: Any, probe: Any) -> keras.Model:
    if not isinstance(network, keras.Model):
        raise TypeError(
            f"`build_network` must return a Keras model. Received: {network!r}. End it with "
            "`return keras.Model(inputs, outputs)`."
        )
    if keras.tree.is_nested(network(like_inputs(network, probe))):
        raise ValueError(
            f"The network must have one output, but {network.name!r} has several. Train several "
            "heads with your own `model.fit`."
        )
    return network


def gives_logits(network: keras.Model, outputs: Tensor) -> bool:
    if keras_private.logits_of(outputs) is not None or _ends_in_probabilities(network):
        return False
    values = to_numpy(outputs)
    if values.size > 20 and ((values > 0) & (values < 1)).all():
        raise ValueError(
            "The network does not end in a sigmoid or softmax, yet its outputs look like "
            "probabilities. Received: from_logits=None. Pass from_logits=True or False."
        )
    return True


def averaged(networks: list[keras.Model], inputs: list[Any], task: Task, logits: bool) -> Tensor:
    """The mean of the networks' probabilities for symbolic inputs, as logits if theirs are."""
    networks = _apart(networks)
    for number, network in enumerate(networks):
        network.name = f"member_{number}"
    outputs = [network(own) for network, own in zip(networks, inputs, strict=True)]
    each = [keras.Input(one.shape[1:], dtype=one.dtype) for one in outputs]
    return keras.Model(each, mean_of(each, task, logits), name="mean_of_members")(outputs)


def layers_in(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    inner = layer.layers if isinstance(layer, keras.Model) else []
    return [layer, *(one for part in inner for one in layers_in(part))]


def _apart(networks: list[keras.Model]) -> list[keras.Model]:
    """Keras cannot load a layer that nested models share, such as an adapted `Normalization`."""
    layers = [id(one) for network in networks for one in set(layers_in(network))]
    if len(set(layers)) < len(layers):
        # Networks that cannot be copied cannot be saved either.
        with suppress(NotImplementedError, TypeError, ValueError):
            return [copy.deepcopy(network) for network in networks]
    return networks


def mean_of(outputs: list[Tensor], task: Task, from_logits: bool) -> Tensor:
    stacked = ops.stack([one if one.ndim > 1 else one[:, None] for one in outputs], axis=1)
    stacked = ops.cast(stacked, "float32")
    if not from_logits or len(outputs) == 1:
        return ops.mean(stacked, axis=1)
    if task == "multiclass":
        return ops.logsumexp(ops.log_softmax(stacked), axis=1) - float(np.log(len(outputs)))
    positive, negative = (ops.logsumexp(ops.log_sigmoid(z), 1) for z in (stacked, -stacked))
    return positive - negative


@keras.saving.register_keras_serializable(package="keras_eum")
class Chain(keras.Sequential):
    """Unlike a stock `Sequential`, it knows several inputs, and a DataFrame's columns by name."""

    # As JSON, which Keras neither tracks nor misreads. The kinds are those of a `TableModel`.
    column_names = column_kinds = "null"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autocast = False

    @property
    def inputs(self) -> list[Any]:
        return self.layers[0].inputs

    def in_order(self, x: Any) -> Any:
        return in_column_order("x", x, json.loads(self.column_names))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.in_order(inputs), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self.in_order(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self.in_order(x))

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self.in_order(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self.in_order(x), *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": self.column_names, "kinds": self.column_kinds}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model = super().from_config(config, custom_objects)
        model.column_names = config.get("columns", cls.column_names)
        model.column_kinds = config.get("kinds", cls.column_kinds)
        return model


def chained(
    network: keras.Model, *layers: keras.layers.Layer, columns: Any, kind: type[Chain] = Chain
) -> Any:
    """Left to itself, a `Sequential` takes one input to be float32, and forgets its name."""
    inputs = like_inputs(network, None)
    if keras.tree.is_nested(inputs):
        model = kind([network, *layers])
        model.built = True
    elif columns is None and kind is Chain:
        return keras.Sequential([inputs, network, *layers])
    else:
        model = kind([inputs, network, *layers])
    model.column_names = json.dumps(columns)
    return model


def like_inputs(network: keras.Model, probe: Any) -> Any:
    """New inputs like the network's own or, if it declares none, like a batch."""

    def like(part: Any, name: str | None) -> Any:
        return keras.Input(tuple(part.shape[1:]), dtype=dtype_of(part), name=name)

    if (declared := find_inputs(network)) is not None:
        inputs = keras.tree.map_structure(lambda part: like(part, part.name), declared)
        return inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if isinstance(probe, dict):
        return {name: like(part, name) for name, part in probe.items()}
    return keras.tree.map_structure(lambda part: like(part, None), probe)


def _ends_in_probabilities(layer: Any) -> bool:
    """On JAX, a tensor cannot say that a sigmoid made it."""
    if isinstance(layer, keras.Sequential) or getattr(layer, "operations", None):
        return _ends_in_probabilities(getattr(layer, "operations", layer.layers)[-1])
    activations = (keras.activations.sigmoid, keras.activations.softmax)
    is_op = type(layer).__name__ in ("Sigmoid", "Softmax")
    return is_op or getattr(layer, "activation", None) in activations
