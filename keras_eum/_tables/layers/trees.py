"""Boosted trees as plain operations, so that a model with them saves and exports like any other."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum._base.backend import Tensor, on_tensorflow, tf

Tree = dict[str, Any]  # a node, as LightGBM's `dump_model` has it


@keras.saving.register_keras_serializable(package="keras_eum")
class Trees(keras.layers.Layer):
    """For each output, the sum of its trees' leaves. All rows go down all trees a level at a time.

    The first nodes are the roots. A node's children are neighbours, and a leaf is its own child.
    Each column is there twice: with gaps that go left, and with gaps that go right.
    """

    def __init__(self, *, outputs: int, trees: int, nodes: int, depth: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._sizes = {"outputs": outputs, "trees": trees, "nodes": nodes, "depth": depth}
        dtypes = {"columns": "int32", "children": "int32", "thresholds": None, "values": None}
        self._columns, self._children, self._thresholds, self._values = (
            self.add_weight(
                shape=(nodes,), initializer="zeros", dtype=dtype, trainable=False, name=name
            )
            for name, dtype in dtypes.items()
        )
        self.width, self.built = outputs * trees, True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], self._sizes["outputs"]

    def call(self, inputs: Tensor) -> Tensor:
        at = ops.zeros_like(inputs[:, :1], "int32") + ops.arange(self.width, dtype="int32")
        ends = [ops.where(ops.isnan(inputs), end, inputs) for end in (-np.inf, np.inf)]
        twice = ops.reshape(ops.stack(ends, axis=2), (-1,))
        starts = 2 * inputs.shape[1] * ops.arange(ops.shape(inputs)[0], dtype="int32")[:, None]
        for _ in range(self._sizes["depth"]):
            values = _take(twice, starts + _take(self._columns, at))
            at = _take(self._children, at) + ops.cast(values > _take(self._thresholds, at), "int32")
        shape = -1, self._sizes["outputs"], self._sizes["trees"]
        return ops.sum(ops.reshape(_take(self._values, at), shape), axis=2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._sizes}


def trees_layer(each_output: Sequence[Sequence[Tree]]) -> Trees:
    most, nothing = max(map(len, each_output)), {"leaf_value": 0.0}
    roots = [root for own in each_output for root in (*own, *[nothing] * (most - len(own)))]
    nodes: list[tuple[Any, ...]] = []
    waiting, depth = deque((root, 0) for root in roots), 0
    while waiting:
        node, depth = waiting.popleft()
        if "leaf_value" in node:
            nodes.append((0, len(nodes), np.inf, node["leaf_value"]))
            continue
        threshold, child = node["threshold"], len(nodes) + len(waiting) + 1
        # Where it saw no gap, LightGBM takes one for a zero.
        goes_left = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
        nodes.append((2 * node["split_feature"] + (not goes_left), child, threshold, 0.0))
        waiting += [(node[side], depth + 1) for side in ("left_child", "right_child")]
    columns, children, thresholds, values = np.array(nodes, "float64").T
    layer = Trees(outputs=len(each_output), trees=most, nodes=len(nodes), depth=depth)
    layer.set_weights([columns, children, _rounded_down(thresholds), values])
    return layer


def _take(values: Any, places: Tensor) -> Tensor:
    """For single numbers, TensorFlow's `gather_nd` is twice as fast as Keras's `take`."""
    values = ops.convert_to_tensor(values)
    return tf.gather_nd(values, places[..., None]) if on_tensorflow() else ops.take(values, places)


def _rounded_down(thresholds: np.ndarray) -> np.ndarray:
    """So that no float32 changes sides."""
    # LightGBM splits below zero at -1e-35, and takes that value itself for a zero.
    thresholds = thresholds - 1e-40 * (thresholds < 0)
    with np.errstate(over="ignore"):
        rounded = thresholds.astype("float32")
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
