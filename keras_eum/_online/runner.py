"""Runs OMMA's steps, for the layer and the export: check, lock and chunk, on the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from keras_eum._base.assertions import all_hold, require, unraised_checks
from keras_eum._base.backend import (
    Tensor,
    after,
    compiled,
    on_host,
    on_one_thread,
    shaped_like,
    tf,
    when,
)
from keras_eum._online import candidates, step
from keras_eum._online.policy import Policy
from keras_eum._online.requests import Batch, Reader, Request, flatten, unflatten
from keras_eum._online.state import State
from keras_eum._online.stores import Locked, Named, Passed, Turn
from keras_eum._online.tracing import Traces, kinds_of, on_all_replicas_rows, specs_of, traced

# The most entries and rows. XLA compiles for each size, and short requests need a short one.
_SMALL_CHUNK, _LARGE_CHUNK, _PLAIN_CHUNK = (2**14, 2**10), (2**19, 2**16), (2**18, 2**15)
_SHARED = Traces()
Advanced = tuple[Tensor, State, Tensor]  # decisions, the next state, and whether rows were valid


class Runner:
    """Not a Keras or TensorFlow object, so that neither tries to save its graphs."""

    def __init__(self, policy: Policy, reader: Reader, store: Locked | Passed) -> None:
        self.policy, self.reader, self.store = policy, reader, store
        self.traces = Traces()

    @traced
    def peek(self, request: Request) -> Named:
        """Today's rule, which changes nothing."""
        with on_host():
            flat, places = flatten(request)
            rows, valid = self._read(flat)
            decisions = tf.where(valid, step.peek(self.policy, self.state(), rows), float("nan"))
            return _shaped_as(request, {"decisions": decisions}, places)

    @on_all_replicas_rows
    @traced
    def advance(self, request: Request, *, xla: bool, with_receipt: bool = False) -> Named:
        """`decide`, or `replay` if the request has labels."""
        with on_host():
            turn = self._begin(request)
            flat, places = flatten(turn.inputs)
            if xla and flat["probabilities"].shape[0] != 1:
                decisions, state = self._shared(self._compiled_chunks, turn.state, flat)
            else:
                # A user's formula may hold anything.
                with on_one_thread() if self.policy.objective.settings else nullcontext():
                    decisions, state = self._shared(self._plain_chunks, turn.state, flat)
            outputs = {"decisions": decisions}
            if with_receipt:
                outputs["receipt"] = step.receipt(self.policy, turn.state, self._read(flat)[0])
            state = self._with_finite_prices(state)
            return self.store.commit(turn, state, _shaped_as(turn.inputs, outputs, places))

    @on_all_replicas_rows
    @traced
    def feedback(self, request: Request, *, with_utility: bool = False) -> Named:
        with on_host():
            turn = self._begin(request)
            rows, valid = self._read(flatten(turn.inputs)[0])
            state = after([valid], step.feedback(self.policy, turn.state, rows))
            outputs = {"utility": step.utility(self.policy, state)} if with_utility else {}
            return self.store.commit(turn, state, outputs)

    def state(self) -> State:
        vector = self.store.vector()
        return self._resumed(self.store.layout.unpack(vector), vector)

    def change(self, edit: Callable[[State], State]) -> None:
        """In one turn, so that no call's rows are lost."""

        def edited() -> Named:
            with on_host():
                turn = self._begin({})
                return self.store.commit(turn, edit(turn.state), {"before": turn.vector})

        self.traces.get(edit, partial(compiled, edited))()

    def check(self, request: Request) -> None:
        """Raises the error of a bad request, with the offending value."""
        self._read(flatten(request)[0])

    def _begin(self, request: Request) -> Turn:
        turn = self.store.begin(request)
        return turn._replace(state=self._resumed(turn.state, turn.vector))

    def _resumed(self, state: State, vector: Tensor) -> State:
        return step.resumed(self.policy, state, self.store.layout.is_marked(vector))

    def _read(self, flat: Request) -> tuple[Batch, Tensor]:
        if "indices" in flat:
            candidates.check(self.policy.objective, flat["probabilities"].shape[-1])
        return self.reader.read(flat)

    def _shared(self, method: Callable[..., Any], state: State, flat: Request) -> Any:
        """Runs a pure method from a graph that all layers with these settings share."""
        policy, kinds = self.policy, kinds_of(flat)
        settings = policy.objective.settings
        key = method.__name__, kinds, settings, policy[1:], self.reader
        trace = partial(compiled, method, _spec_of(state), specs_of(kinds), inline=False)
        return (_SHARED if settings else self.traces).get(key, trace)(state, flat)

    def _chunk(self, state: State, flat: Request, length: Tensor) -> Advanced:
        with unraised_checks(never_raise=True) as checks:
            rows, _ = self._read(flat)
        decisions, new = step.advance(self.policy, state, rows, length)
        return decisions[:, : flat["probabilities"].shape[1]], new, all_hold(checks)

    def _plain_chunks(self, state: State, flat: Request) -> tuple[Tensor, State]:
        """One row needs no loop, and only a bad request pays for the words of its error."""

        def single() -> Advanced:
            # From `ensure_shape`, the graph optimizer would infer that all requests have one row.
            row = {name: tf.gather(part, [0]) for name, part in flat.items()}
            return self._chunk(state, row, tf.constant(1))

        def several() -> Advanced:
            size = _chunk_rows(flat, *_PLAIN_CHUNK)
            return _in_chunks(self._chunk, state, flat, size, padded=False)

        if flat["probabilities"].shape[0] == 1:
            decisions, new, valid = single()
        else:
            is_single = tf.shape(flat["probabilities"])[0] == 1
            unset = tf.zeros_like(flat["probabilities"], tf.float32), state, tf.constant(True)
            decisions, new, valid = when(~is_single, several, when(is_single, single, unset))
        checked = when(~valid, lambda: tf.reduce_all(self._read(flat)[1]), valid)
        return decisions, after([checked], new)

    def _compiled_chunks(self, state: State, flat: Request) -> tuple[Tensor, State]:
        chunk = compiled(self._chunk, *_spec_of((state, flat, tf.constant(0))), xla=True)
        small, large = _chunk_rows(flat, *_SMALL_CHUNK), _chunk_rows(flat, *_LARGE_CHUNK)
        size = tf.where(tf.shape(flat["probabilities"])[0] <= 8 * small, small, large)
        decisions, new, valid = _in_chunks(chunk, state, flat, size, padded=True)
        problem = "The request holds NaN, or a probability, label or index out of range."
        return decisions, after([tf.raw_ops.Assert(condition=valid, data=[problem])], new)

    def _with_finite_prices(self, state: State) -> State:
        """A user's utility with NaN prices would otherwise just stop predicting."""
        if self.policy.objective.built_in:
            return state
        slope = step.line(self.policy, state).slope
        problem = "`utility` must have a finite gradient"
        finite = require(tf.math.is_finite(slope), slope, problem, "Guard its divisions and roots.")
        return after([finite], state)


def _spec_of(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape, part.dtype), tensors)


def _chunk_rows(flat: Request, entries: int, rows: int) -> int:
    """A multiple of 16, so that a chunk is aligned in memory and needs no copy."""
    most = min(rows, candidates.MOST_ROWS) if "indices" in flat else rows
    return 16 * max(1, min(most, entries // flat["probabilities"].shape[1]) // 16)


def _in_chunks(
    advance: Callable[..., Any], state: State, flat: Request, size: Tensor, *, padded: bool
) -> Advanced:
    """Bounds the working memory."""
    num_rows, width = tf.shape(flat["probabilities"])[0], flat["probabilities"].shape[1]
    chunks = (num_rows + size - 1) // size

    def next_chunk(i: Tensor, state: State, valid: Tensor, decided: Any) -> tuple[Any, ...]:
        length = tf.minimum(size, num_rows - i * size)
        chunk = {name: part[i * size : i * size + length] for name, part in flat.items()}
        if padded:
            chunk = tf.cond(length == size, lambda: chunk, lambda: _padded(chunk, size))
        decisions, new, sound = advance(state, chunk, length)
        return i + 1, shaped_like(new, state), valid & sound, decided.write(i, decisions[:length])

    decided = tf.TensorArray(tf.float32, chunks, element_shape=[None, width], infer_shape=False)
    _, state, valid, decided = tf.while_loop(
        lambda i, *_: i < chunks, next_chunk, (0, state, True, decided), parallel_iterations=2
    )
    return decided.concat(), state, valid


def _padded(chunk: Request, size: Tensor) -> Request:
    """Repeats the last row, which is as valid as the request."""
    places = tf.minimum(tf.range(size), tf.shape(chunk["probabilities"])[0] - 1)
    return {name: tf.gather(part, places) for name, part in chunk.items()}


def _shaped_as(request: Request, outputs: Named, places: Tensor | None) -> Named:
    like = request["probabilities"]
    return {
        name: unflatten(rows, places, like, same_width=name == "decisions")
        for name, rows in outputs.items()
    }
