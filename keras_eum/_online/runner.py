"""Runs OMMA's steps, for the layer and the export: check, lock and commit, on the host."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from keras_eum._base.assertions import reason_of, require
from keras_eum._base.backend import Graph, Tensor, after, on_host, on_one_thread, replica_count, tf
from keras_eum._online import candidates, feedback, mixing, repeats, replicas, step
from keras_eum._online.budget import Budget
from keras_eum._online.chunks import Chunks
from keras_eum._online.policy import Policy, Walk
from keras_eum._online.requests import Batch, Reader, Request, unflatten
from keras_eum._online.state import State
from keras_eum._online.stores import Locked, Named, Passed
from keras_eum._online.tracing import Graphs, call_flat, kinds_of, shared, specs_like, specs_of


class Runner:
    """Not a Keras or TensorFlow object, so that neither tries to save its graphs."""

    def __init__(self, policy: Policy, reader: Reader, store: Locked | Passed) -> None:
        self.policy, self.reader = policy, reader
        self.store: Any = store
        self._graphs = Graphs()

    def run(self, call: Callable[..., Named], request: Request, **options: Any) -> Named:
        """Calls `Runner.peek`, `advance` or `feedback`: in the caller's graph, or in its own."""
        if call is not Runner.peek and replica_count() > 1:
            return replicas.on_all_rows(partial(self.run, call, **options), request)
        # In Keras's stateless scope, the state may be a plain tensor.
        variable: Any = self.store.variable() if tf.executing_eagerly() else None
        if not hasattr(variable, "handle"):
            replicas.refuse_tpu()
            return tf.autograph.experimental.do_not_convert(call)(self, request, **options)
        key = call, kinds_of(request), tuple(options.items())
        try:
            graph = self._graphs.get(key, partial(self._graph, *key)).traced()
            return call_flat(graph, [variable.handle, *self._own, *tf.nest.flatten(request)])
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            failure = error
        self.check(request)
        raise ValueError(reason_of(failure)) from None

    def peek(self, request: Request, *, must_be_settled: bool = True) -> Named:
        """Today's rule, which changes nothing."""
        with on_host():
            (flat, places), state = self.reader.flatten(request), self.state()
            rows, valid = self._read(flat)
            if must_be_settled and self.policy.has_bounds:
                valid &= step.check_settled(self.policy, state)
            decisions = tf.where(valid, step.peek(self.policy, state, rows), float("nan"))
            return _shaped_as(request, {"decisions": decisions}, places)

    def advance(self, request: Request, *, xla: bool, with_receipt: bool = False) -> Named:
        """`decide`, or `replay` if the request has labels."""
        with on_host():
            turn = self.store.begin(request)
            flat, places = self.reader.flatten(turn.inputs)
            self._check_candidates(flat)
            is_many = flat["probabilities"].shape[0] != 1
            xla, is_sorted = xla and is_many, None
            layout = self.policy.layout
            if layout.has_budget and "period" not in flat:
                raise ValueError(
                    "`flags_per_period` needs each row's `period`, such as its day. Pass "
                    "`period=`, or call the layer on a dict of that and 'probabilities'."
                )
            if is_many and layout.calibrates and "y_true" in flat and not layout.has_budget:
                is_sorted = mixing.are_sorted(flat["y_true"])
                flat = mixing.mixed(is_sorted, flat)
            chunks = Chunks(self.policy, self.reader).graph(turn.state, flat, xla=xla)
            # A user's formula may hold anything.
            with on_one_thread() if self.policy.objective.settings and not xla else nullcontext():
                decisions, state = chunks.traced()(self.policy.numbers(), turn.state, flat)
            outputs = {"decisions": decisions}
            if is_sorted is not None:
                outputs = mixing.mixed(is_sorted, outputs, back=True)
            if with_receipt:
                outputs["receipt"] = repeats.receipts(turn.state, flat["probabilities"])
            if layout.has_budget:
                state = after([Budget.of(state).check(flat["period"])], state)
            state = self._with_finite_prices(state)
            return self.store.commit(turn, state, _shaped_as(turn.inputs, outputs, places))

    def feedback(self, request: Request, *, with_utility: bool = False) -> Named:
        with on_host():
            turn = self.store.begin(request)
            rows, valid = self._read(self.reader.flatten(turn.inputs)[0])
            state = after([valid], feedback.feedback(self.policy, turn.state, rows))
            outputs = {"utility": step.utility(self.policy, state)} if with_utility else {}
            return self.store.commit(turn, state, outputs)

    def relabel(self, request: Request) -> Named:
        """`y_true` replaces `y_before`. The caller must see to it that this happens once."""
        with on_host():
            turn = self.store.begin(request)
            given = dict(turn.inputs)
            replaced = given.pop("y_before")
            (rows, valid), (before, _) = (
                self._read(self.reader.flatten(one)[0])
                for one in (given, given | {"y_true": replaced})
            )
            state = after([valid], feedback.relabel(self.policy, turn.state, rows, before))
            return self.store.commit(turn, state, {})

    def note(self, request: Request) -> Named:
        """Counts the decisions of another rule as pending, and gives their receipts."""
        with on_host():
            turn = self.store.begin(request)
            flat, places = self.reader.flatten(turn.inputs)
            rows, valid = self._read(flat)
            outputs = {"receipt": repeats.receipts(turn.state, rows.p)}
            state = after([valid], step.noted(self.policy, turn.state, rows))
            return self.store.commit(turn, state, _shaped_as(turn.inputs, outputs, places))

    def state(self) -> State:
        return self.store.layout.unpack(self.store.vector())

    def change(self, edit: Callable[[State], State]) -> None:
        """In one turn, so that no call's rows are lost."""

        def edited() -> Named:
            with on_host():
                turn = self.store.begin({})
                return self.store.commit(turn, edit(turn.state), {"before": turn.vector})

        self._graphs.get(edit, partial(Graph, edited)).traced()()

    def overwrite(self, vector: Tensor) -> None:
        make = partial(Graph, self.store.overwrite, tf.TensorSpec(vector.shape, tf.float64))
        self._graphs.get(None, make).traced()(tf.convert_to_tensor(vector))

    def check(self, request: Request) -> Tensor:
        """Raises the error of a bad request, with the offending value."""
        return self._read(self.reader.flatten(request)[0])[1]

    @cached_property
    def _own(self) -> tuple[Tensor, ...]:
        """Beside its variable, all that tells this layer from others that share its graphs."""
        with on_host():
            return self.policy.numbers(), self.store.mutex(), tf.constant(self.store.layout.header)

    def _graph(self, call: Callable[..., Named], kinds: Any, options: Any) -> Graph:
        policy, reader, layout = self.policy, self.reader, self.store.layout

        def for_any_layer(variable: Any, own: tuple[Tensor, ...], request: Request) -> Named:
            given, mutex, header = policy.given(own[0]), *own[1:]
            store = Locked(layout, given.decays, lambda: variable, lambda: mutex, header)
            return call(Runner(given, reader, store), request, **dict(options))

        specs = *specs_like((self.store.variable(), self._own)), specs_of(kinds)
        key = call, kinds, options, policy.kind, reader
        return shared(policy.objective.settings, key, partial(Graph, for_any_layer, *specs))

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
        slope = self.policy.line(Walk.of(state)).slope
        problem = "`utility` must have a finite gradient"
        finite = require(tf.math.is_finite(slope), slope, problem, "Guard its divisions and roots.")
        return after([finite], state)


def _shaped_as(request: Request, outputs: Named, places: Tensor | None) -> Named:
    like = request["probabilities"]
    return {
        name: unflatten(rows, places, like, same_width=name == "decisions")
        for name, rows in outputs.items()
    }
