"""Refuses NaN and infinite features, unless the model deals with them itself.

They need not show in the outputs: a ReLU or a max-pool may turn NaN into an ordinary number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from keras_eum._backend import Tensor, tf

_TESTS = {"IsNan", "IsFinite"}
_CHOICES = {"Select", "SelectV2"}
_MIXING = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum")


def checks(inputs: dict[str, Tensor]) -> list[Any]:
    """Assertions for the graph that has just been traced from these inputs."""
    found = []
    for name, features in inputs.items():
        if not features.dtype.is_floating:
            continue
        early = _reached(features.consumers(), lambda op: [] if _mixes(op) else _readers(op))
        tests = [op for op in early if _tests_for_nan(op)]
        masks = _reached(tests, lambda op: [] if op.type in _CHOICES else _flag_readers(op))
        choices = [op for op in masks if op.type in _CHOICES]
        # Whatever is computed before such a choice may be thrown away by it.
        covered = _reached(choices, lambda op: [part.op for part in op.inputs])
        own = {features.ref(), *(part.ref() for op in early for part in op.outputs)}
        mixed = [
            part
            for op in early
            if _mixes(op) and op not in covered
            for part in op.inputs
            if part.ref() in own and part.dtype.is_floating
        ]
        if not tests and not any(op.type in _CHOICES for op in early):
            found.append((name, tf.reduce_any(tf.math.is_nan(features))))
        if mixed:
            spoiled = tf.reduce_any([_has_gap(part) for part in mixed])
            found.append((name, _has_gap(features) & spoiled))
    remedy = "Fill in the gap, or impute it in the model, as with `keras.ops.nan_to_num`."
    assertions = [
        tf.raw_ops.Assert(condition=~bad, data=[f"Input `{name}` holds NaN or infinity. {remedy}"])
        for name, bad in found
    ]
    # The layers' own checks may fail too, with words that name no input. These go first.
    for op in assertions:
        op.graph.experimental_acd_manager.run_independently(op)
    earlier = _reached(assertions, lambda op: [*(one.op for one in op.inputs), *op.control_inputs])
    for op in assertions[0].graph.get_operations() if assertions else ():
        if op.type == "Assert" and op not in earlier:
            op._add_control_inputs(assertions)
    return assertions


def _reached(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> dict[Any, None]:
    seen, waiting = dict.fromkeys(start), list(start)
    while waiting:
        new = [op for op in dict.fromkeys(neighbours(waiting.pop())) if op not in seen]
        seen |= dict.fromkeys(new)
        waiting += new
    return seen


def _readers(op: Any) -> list[Any]:
    return [one for part in op.outputs if part.dtype.is_floating for one in part.consumers()]


def _flag_readers(op: Any) -> list[Any]:
    return [one for part in op.outputs if part.dtype == tf.bool for one in part.consumers()]


def _mixes(op: Any) -> bool:
    return op.type.startswith(_MIXING)


def _tests_for_nan(op: Any) -> bool:
    if op.type in ("Equal", "NotEqual"):
        return op.inputs[0] is op.inputs[1]
    if not op.type.endswith("PartitionedCall"):
        return op.type in _TESTS
    # A `tf.function` inside the model, or a loaded SavedModel.
    bodies = {one.signature.name: one for one in op.graph.as_graph_def().library.function}

    def called(name: str) -> list[str]:
        return [node.attr["f"].func.name for node in bodies[name].node_def if "f" in node.attr]

    names = _reached([op.get_attr("f").name], called)
    return any(node.op in _TESTS for name in names for node in bodies[name].node_def)


def _has_gap(values: Tensor) -> Tensor:
    return ~tf.reduce_all(tf.math.is_finite(values))
