"""What the layers that learn from a stream share."""

from typing import Any, TypeVar

import keras
import numpy as np

from keras_eum import utilities
from keras_eum._base import arguments, backend
from keras_eum._goal.objective import Objective, pooled_only, serialize
from keras_eum._rows.confusion import Counts
from keras_eum._rows.tasks import Task, check_task, resolve_task
from keras_eum.utilities._lookup import UtilityLike


class StreamingLayer(keras.layers.Layer):
    """Subclasses have `get_state` and `set_state`."""

    _OPTIONS: tuple[str, ...] = ("task", "top_k", "from_logits", "ignore_class", "smoothing")

    def __init__(
        self,
        utility: UtilityLike,
        task: Task | None,
        top_k: int | None,
        from_logits: bool,
        ignore_class: int | None,
        smoothing: float,
        **kwargs: Any,
    ) -> None:
        backend.require_tensorflow(type(self).__name__)
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.utility, self.task = (
            pooled_only(utilities.get(utility), type(self).__name__),
            check_task(task),
        )
        self.top_k = arguments.optional_integer("top_k", top_k, least=1)
        self.from_logits = bool(from_logits)
        self.ignore_class = arguments.optional_integer("ignore_class", ignore_class)
        self.smoothing = arguments.number("smoothing", smoothing, above=0)

    def running_utility(self) -> float:
        """The utility of the rows whose labels have arrived."""
        objective, counts = self._labelled()
        return float(objective.value(counts))

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            store["0"] = self.get_state()

    def load_own_variables(self, store: Any) -> None:
        if "0" in store.keys():  # noqa: SIM118 (not a dict)
            self.set_state(np.asarray(store["0"]))

    def get_config(self) -> dict[str, Any]:
        base = {"name": self.name, "trainable": self.trainable}
        return {**base, "utility": serialize(self.utility), **self._options()}

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._OPTIONS}

    def _objective(self, num_labels: int) -> Objective:
        return Objective(self.utility, resolve_task(self.task, num_labels), num_labels, self.top_k)

    def _labelled(self) -> tuple[Objective, Counts]:
        raise NotImplementedError


Layer = TypeVar("Layer", bound=StreamingLayer)


def options_of(layer: StreamingLayer) -> dict[str, Any]:
    return layer._options()  # noqa: SLF001


def copy_of(layer: Layer) -> Layer:
    """Unlike a copy from the config, this takes any function as the utility."""
    copy = type(layer)(layer.utility, **options_of(layer))
    if layer.built:
        copy.set_state(layer.get_state())
    return copy


def labelled_counts(layer: StreamingLayer) -> tuple[Objective, Counts]:
    return layer._labelled()  # noqa: SLF001
