"""Refuses NaN and infinite features, unless the model deals with them itself.

They need not show in the outputs: a ReLU or a max-pool may turn NaN into an ordinary number.
"""

from collections.abc import Callable, Iterable
from typing import Any

from keras_eum._base.backend import Tensor, tf

_TESTS = {"IsNan", "IsFinite"}
_CHOICES = {"Select", "SelectV2"}
_MIXING = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum")
# These pass on some of their input, or none, so that a column that is dropped may hold anything.
_SELECTING = {"Identity", "EnsureShape", "StridedSlice", "Slice", "GatherV2", "Split", "SplitV"}
_SELECTING |= {"Unpack", "Reshape", "Squeeze", "ExpandDims", "Shape"}


def checks(inputs: dict[str, Tensor]) -> list[Any]:
    """Assertions for the graph that has just been traced from these inputs."""
    found, spoilers = [], {}
    for name, features in inputs.items():
        if not features.dtype.is_floating:
            continue
        early = reached(features.consumers(), lambda op: [] if _mixes(op) else _readers(op))
        tests = [op for op in early if _tests_for_nan(op)]
        masks = reached(tests, lambda op: [] if op.type in _CHOICES else _flag_readers(op))
        choices = [op for op in masks if op.type in _CHOICES]
        # Whatever is computed before such a choice may be thrown away by it.
        covered = reached(choices, lambda op: [part.op for part in op.inputs])
        own = {features.ref(), *(part.ref() for op in early for part in op.outputs)}
        mixed = [
            part
            for op in early
            if _mixes(op) and op not in covered
            for part in op.inputs
            if part.ref() in own and part.dtype.is_floating
        ]
        if not tests and not any(op.type in _CHOICES for op in early):
            read = [tf.reduce_any(tf.math.is_nan(part)) for part in _parts_read(features)]
            found.append((name, tf.reduce_any([False, *read])))
        if mixed:
            spoilers[name] = _has_gap(features) & tf.reduce_any([_has_gap(one) for one in mixed])
    found += _likeliest(spoilers, inputs).items()
    remedy = (
        "Fill in the gap, or impute it in the model, as with `keras.ops.nan_to_num`. If the "
        "model does deal with it, export with check_features=False."
    )
    assertions = [
        tf.raw_ops.Assert(condition=~bad, data=[f"Input `{name}` holds NaN or infinity. {remedy}"])
        for name, bad in found
    ]
    # The layers' own checks may fail too, with words that name no input. These go first.
    for op in assertions:
        op.graph.experimental_acd_manager.run_independently(op)
    earlier = reached(assertions, lambda op: [*(one.op for one in op.inputs), *op.control_inputs])
    for op in assertions[0].graph.get_operations() if assertions else ():
        if op.type == "Assert" and op not in earlier:
            op._add_control_inputs(assertions)  # noqa: SLF001
    return assertions


def _likeliest(spoilers: dict[str, Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Beside an infinity in one input, another's NaN may well have been filled in."""
    if len(spoilers) < 2:
        return spoilers
    infinite = {k: one & tf.reduce_any(tf.math.is_inf(inputs[k])) for k, one in spoilers.items()}
    has_none = ~tf.reduce_any(list(infinite.values()))
    return {name: infinite[name] | (one & has_none) for name, one in spoilers.items()}


def reached(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> dict[Any, None]:
    seen, waiting = dict.fromkeys(start), list(start)
    while waiting:
        new = [op for op in dict.fromkeys(neighbours(waiting.pop())) if op not in seen]
        seen |= dict.fromkeys(new)
        waiting += new
    return seen


def _readers(op: Any) -> list[Any]:
    carriers = (part for part in op.outputs if part.dtype.is_floating or part.dtype == tf.variant)
    return [one for part in carriers for one in part.consumers()]


def _parts_read(features: Tensor) -> list[Tensor]:
    ops = reached([features.op], lambda op: [o for o in _readers(op) if o.type in _SELECTING])
    parts = [part for op in ops for part in op.outputs if part.dtype.is_floating]
    return [one for one in parts if any(op.type not in _SELECTING for op in one.consumers())]


def _flag_readers(op: Any) -> list[Any]:
    return [one for part in op.outputs if part.dtype == tf.bool for one in part.consumers()]


def _mixes(op: Any) -> bool:
    return op.type.startswith(_MIXING)


def _tests_for_nan(op: Any) -> bool:
    """Also inside a `tf.function`, a loop, a branch or a loaded SavedModel."""
    nodes = [op.node_def]
    if _called(op.node_def):
        functions = op.graph.as_graph_def().library.function
        bodies = {one.signature.name: one.node_def for one in functions}
        names = reached(
            _called(op.node_def), lambda name: [f for node in bodies[name] for f in _called(node)]
        )
        nodes = [node for name in names for node in bodies[name]]
    return any(
        node.op in _TESTS or (node.op in ("Equal", "NotEqual") and node.input[0] == node.input[1])
        for node in nodes
    )


def _called(node: Any) -> list[str]:
    return [value.func.name for value in node.attr.values() if value.func.name]


def _has_gap(values: Tensor) -> Tensor:
    return ~tf.reduce_all(tf.math.is_finite(values))
