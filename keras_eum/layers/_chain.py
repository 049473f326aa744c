"""`Chain`: the `Sequential` that a network and its decision layers are put in."""

import json
from functools import wraps
from typing import Any

import keras

from keras_eum._base import keras_private
from keras_eum._base.frames import unwrapped
from keras_eum._base.preprocessing import (
    lone_texts,
    preprocessed,
    preprocessor_of,
    takes_raw_inputs,
)
from keras_eum._base.readers import ReadsInputs
from keras_eum._rows.pairing import in_column_order
from keras_eum.layers._calibration import Calibration
from keras_eum.layers._omma import OMMA
from keras_eum.layers._rule import DecisionRule


@keras.saving.register_keras_serializable(package="keras_eum")
class Chain(ReadsInputs, keras.Sequential):
    """Unlike a stock one, it knows several inputs, columns by name, texts and KerasHub tasks."""

    # As JSON, which Keras neither tracks nor misreads. The last two are a `TableModel`'s.
    column_names = column_kinds = class_names = "null"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autocast = False

    @property
    def inputs(self) -> list[Any]:
        return self.layers[0].inputs

    @property
    def preprocesses(self) -> bool:
        return bool(self.layers) and takes_raw_inputs(self.layers[0])

    @property
    def columns(self) -> Any:
        return json.loads(self.column_names)

    def read(self, x: Any) -> Any:
        x = in_column_order("x", x, self.columns)
        return super().read(unwrapped(lone_texts(x) if self.preprocesses else x))

    def add(self, layer: Any, rebuild: bool = True) -> None:
        super().add(layer, rebuild)
        self._take_raw_inputs()

    def build(self, input_shape: Any = None) -> None:
        # Keras would wire the layers to what the task takes after its preprocessor.
        if self.preprocesses:
            self.built = True
        else:
            super().build(input_shape)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not self.preprocesses:
            return super().call(inputs, training=training, mask=mask)
        # Left open, `training` would become the default of the preprocessor's layers, which is on.
        inputs = preprocessed(preprocessor_of(self.layers[0]), inputs)[0]
        return super().call(inputs, training=bool(training))

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if preprocessor_of(first := self.layers[0]) is not None:
            inputs = first.input
        for layer in self.layers:
            inputs = layer(inputs)
        return inputs

    def get_config(self) -> dict[str, Any]:
        own = {
            "columns": self.column_names,
            "kinds": self.column_kinds,
            "classes": self.class_names,
        }
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model = super().from_config(config, custom_objects)
        model.column_names = config.get("columns", cls.column_names)
        model.column_kinds = config.get("kinds", cls.column_kinds)
        model.class_names = config.get("classes", cls.class_names)
        return model

    def _take_raw_inputs(self) -> None:
        if self.preprocesses:
            self.autocast, self.supports_jit, self.built = False, False, True
            keras_private.leave_inputs_alone(self)


def chain_tasks_with_decision_layers() -> None:
    """Makes a `Chain` of each `keras.Sequential([task, rule])`, which would skip the preprocessor.

    Keras fails on a task's texts before it calls a rule, so only `add` can see this in time.
    """
    stock_add = keras.Sequential.add

    @wraps(stock_add)
    def add(self: Any, layer: Any, rebuild: bool = True) -> None:
        if (
            type(self) is keras.Sequential
            and isinstance(layer, Calibration | DecisionRule | OMMA)
            and any(map(takes_raw_inputs, self.layers[:1]))
            and not keras_private.is_loading_sequential()  # which stays as it was stored
        ):
            self.__class__ = Chain
            del vars(self)["build"]  # the stock one, which Keras has wrapped
            self.add(layer, rebuild)
        else:
            stock_add(self, layer, rebuild)

    keras.Sequential.add = add
