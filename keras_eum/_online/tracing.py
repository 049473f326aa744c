"""OMMA's graphs: one for each kind of request, shared where layers compute the same."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

from keras_eum._base.backend import Graph, Tensor, tf

_MOST_GRAPHS = 64


class Graphs:
    """The most recently made ones."""

    def __init__(self) -> None:
        self._graphs: dict[Any, Graph] = {}

    def get(self, key: Any, make: Callable[[], Graph]) -> Graph:
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs.setdefault(key, make())
            for old in list(self._graphs)[:-_MOST_GRAPHS]:
                self._graphs.pop(old, None)
        return graph


_SHARED = Graphs()


def shared(settings: str | None, key: Any, make: Callable[[], Graph]) -> Graph:
    """TensorFlow never frees what XLA has compiled, nor all of each graph that calls it.

    So layers share graphs, which take bounds and rates as inputs. A user's formula has no
    `settings`, since it may read anything: only its trace tells whether it is an earlier one.
    """
    if settings:
        return _SHARED.get((settings, key), make)
    graph = make()
    traced = graph.traced()
    graph.traced = lambda: traced  # which lets go of the formula, and of all that it holds
    if traced.captured_inputs:
        return graph
    return _SHARED.get((_fingerprint(traced), key), lambda: graph)


def _fingerprint(function: Any) -> str:
    """Equal for traced functions that have the same operations and constants."""
    whole = function.graph.as_graph_def()
    bodies = {one.signature.name: one for one in whole.library.function}

    def digest(part: Any, nodes: Any) -> str:
        for called in (value.func for node in nodes for value in node.attr.values()):
            if called.name in bodies:  # and is numbered by when it was traced
                called.name = digest_of(called.name)
        return hashlib.sha256(part.SerializeToString(deterministic=True)).hexdigest()

    @cache
    def digest_of(name: str) -> str:
        signature = bodies[name].signature
        for named in (signature, *(one for one in signature.input_arg if "_redundant" in one.name)):
            named.name = ""
        return digest(bodies[name], bodies[name].node_def)

    top = type(whole)(node=whole.node)
    return digest(top, top.node)


def call_flat(traced: Any, tensors: list[Tensor]) -> Any:
    """Eagerly. Matching arguments to a signature would take longer than one row's decision."""
    outputs = traced.inference_fn.call_flat(*tensors, *traced.captured_inputs)
    return tf.nest.pack_sequence_as(traced.structured_outputs, outputs or [])


def kinds_of(request: dict[str, Tensor]) -> tuple[tuple[str, Any], ...]:
    """Each part's name, with the shape and the dtype that its graph is traced for."""
    return tuple((name, (_shape(name, part), part.dtype)) for name, part in request.items())


def specs_of(kinds: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    return {name: tf.TensorSpec(*kind) for name, kind in kinds}


def specs_like(tensors: Any) -> Any:
    return tf.nest.map_structure(tf.type_spec_from_value, tensors)


def _shape(name: str, tensor: Tensor) -> tuple[int | None, ...]:
    """Any number of rows, but that one row has a graph of its own."""
    shape = tuple(tensor.shape)
    leading = len(shape) if name == "mask" or len(shape) < 2 else len(shape) - 1
    return shape if shape[:leading] == (1,) else (None,) * leading + shape[leading:]
