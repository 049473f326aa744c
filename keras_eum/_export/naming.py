"""What a model's one output is, read off the graph that computes it."""

import math
from functools import cache
from typing import Any

import numpy as np

from keras_eum._base.backend import Tensor, tf

_UNKNOWN = (-math.inf, math.inf)
_ROUNDING = 1e-6
# These give values from within the range of their first input, and the next from that of any.
_ARRANGING = {"Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose"}
_ARRANGING |= {"StridedSlice", "Slice", "GatherV2", "Unpack", "StopGradient", "Mean", "Max", "Min"}
_ARRANGING |= {"MaxPool", "AvgPool", "ResizeBilinear", "ResizeNearestNeighbor", "BroadcastTo"}
_JOINING = {"Pack", "ConcatV2", "Select", "SelectV2"}
_COMBINING = {"AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply}
_COMBINING |= {"Maximum": np.maximum, "Minimum": np.minimum}
_LINEAR = ("BiasAdd", "MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum", "Add", "Sub")
_DEEPEST = 100


def name_of(outputs: Tensor) -> str:
    """They are probabilities only if they cannot leave 0 to 1, and logits if a linear head's."""

    @cache
    def span(reference: Any, depth: int) -> tuple[float, float]:
        op = reference.deref().op
        if op.type in ("Sigmoid", "Softmax"):
            return 0.0, 1.0
        if depth > _DEEPEST:
            return _UNKNOWN
        if (constant := tf.get_static_value(reference.deref())) is not None:
            # NaN stands for a refused row, and widens nothing.
            values = np.asarray(constant, "float64")
            return np.nanmin(values, initial=math.inf), np.nanmax(values, initial=-math.inf)
        if op.type not in (*_ARRANGING, *_JOINING, *_COMBINING, "RealDiv"):
            return _UNKNOWN
        inputs = op.inputs[:1] if op.type in _ARRANGING else op.inputs
        spans = [span(one.ref(), depth + 1) for one in inputs if one.dtype.is_floating]
        if not spans or (op.type == "RealDiv" and not spans[1][0] > 0):
            return _UNKNOWN
        if op.type in _ARRANGING | _JOINING:
            return min(low for low, _ in spans), max(high for _, high in spans)
        with np.errstate(invalid="ignore"):
            ends = _COMBINING.get(op.type, np.divide).outer(*spans)
        return _UNKNOWN if np.isnan(ends).any() else (ends.min(), ends.max())

    if not (isinstance(outputs, tf.Tensor) and outputs.dtype.is_floating):
        return "outputs"
    low, high = span(outputs.ref(), 0)
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return "probabilities"
    op = outputs.op
    while op.type in _ARRANGING or op.type == "Pack":
        op = op.inputs[0].op
    return "logits" if (low, high) == _UNKNOWN and op.type.startswith(_LINEAR) else "outputs"
