"""Runs OMMA's steps, for the layer and the export: check, lock and commit, on the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from keras_eum._base.assertions import reason_of, require
from keras_eum._base.backend import Graph, Tensor, after, on_host, on_one_thread, replica_count, tf
from keras_eum._online import candidates, replicas, step
from keras_eum._online.chunks import Chunks
from keras_eum._online.policy import Policy
from keras_eum._online.requests import Batch, Reader, Request, flatten, unflatten
from keras_eum._online.state import State
from keras_eum._online.stores import Locked, Named, Passed
from keras_eum._online.tracing import Graphs, kinds_of, specs_of


class Runner:
    """Not a Keras or TensorFlow object, so that neither tries to save its graphs."""

    def __init__(self, policy: Policy, reader: Reader, store: Locked | Passed) -> None:
        self.policy, self.reader, self.store = policy, reader, store
        self._graphs = Graphs()

    def run(self, call: Callable[..., Named], request: Request, **options: Any) -> Named:
        """`peek`, `advance` or `feedback`: inside the caller's graph, or else as one of its own."""

        def with_options(request: Request) -> Named:
            return call(request, **options)

        if call != self.peek and replica_count() > 1:
            return replicas.on_all_rows(partial(self.run, call, **options), request)
        if not tf.executing_eagerly():
            replicas.refuse_tpu()
            return tf.autograph.experimental.do_not_convert(with_options)(request)
        kinds = kinds_of(request)
        key = call, kinds, *options.items()
        graph = self._graphs.get(key, lambda: Graph(with_options, specs_of(kinds)))
        try:
            return graph.traced()(request)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            failure = error
        self.check(request)
        raise ValueError(reason_of(failure)) from None

    def peek(self, request: Request) -> Named:
        """Today's rule, which changes nothing."""
        with on_host():
            flat, places = flatten(request)
            rows, valid = self._read(flat)
            decisions = tf.where(valid, step.peek(self.policy, self.state(), rows), float("nan"))
            return _shaped_as(request, {"decisions": decisions}, places)

    def advance(self, request: Request, *, xla: bool, with_receipt: bool = False) -> Named:
        """`decide`, or `replay` if the request has labels."""
        with on_host():
            turn = self.store.begin(request)
            flat, places = flatten(turn.inputs)
            self._check_candidates(flat)
            xla = xla and flat["probabilities"].shape[0] != 1
            chunks = Chunks(self.policy, self.reader).graph(turn.state, flat, xla=xla)
            # A user's formula may hold anything.
            with on_one_thread() if self.policy.objective.settings and not xla else nullcontext():
                decisions, state = chunks.traced()(self.policy.numbers(), turn.state, flat)
            outputs = {"decisions": decisions}
            if with_receipt:
                outputs["receipt"] = step.receipt(self.policy, turn.state, self._read(flat)[0])
            state = self._with_finite_prices(state)
            return self.store.commit(turn, state, _shaped_as(turn.inputs, outputs, places))

    def feedback(self, request: Request, *, with_utility: bool = False) -> Named:
        with on_host():
            turn = self.store.begin(request)
            rows, valid = self._read(flatten(turn.inputs)[0])
            state = after([valid], step.feedback(self.policy, turn.state, rows))
            outputs = {"utility": step.utility(self.policy, state)} if with_utility else {}
            return self.store.commit(turn, state, outputs)

    def state(self) -> State:
        return self.store.layout.unpack(self.store.vector())

    def change(self, edit: Callable[[State], State]) -> None:
        """In one turn, so that no call's rows are lost."""

        def edited() -> Named:
            with on_host():
                turn = self.store.begin({})
                return self.store.commit(turn, edit(turn.state), {"before": turn.vector})

        self._graphs.get(edit, partial(Graph, edited)).traced()()

    def check(self, request: Request) -> None:
        """Raises the error of a bad request, with the offending value."""
        self._read(flatten(request)[0])

    def _read(self, flat: Request) -> tuple[Batch, Tensor]:
        self._check_candidates(flat)
        return self.reader.read(flat)

    def _check_candidates(self, flat: Request) -> None:
        if "indices" in flat:
            candidates.check(self.policy.objective, flat["probabilities"].shape[-1])

    def _with_finite_prices(self, state: State) -> State:
        """A user's utility with NaN prices would otherwise just stop predicting."""
        if self.policy.objective.built_in:
            return state
        slope = step.line(self.policy, state).slope
        problem = "`utility` must have a finite gradient"
        finite = require(tf.math.is_finite(slope), slope, problem, "Guard its divisions and roots.")
        return after([finite], state)


def _shaped_as(request: Request, outputs: Named, places: Tensor | None) -> Named:
    like = request["probabilities"]
    return {
        name: unflatten(rows, places, like, same_width=name == "decisions")
        for name, rows in outputs.items()
    }
