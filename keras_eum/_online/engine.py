"""Each of OMMA's calls as a pure function from a state and a request to the next state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keras_eum._backend import Tensor, after, compiled, tf
from keras_eum._checks import require
from keras_eum._confusion import Counts, add, count, row_counts
from keras_eum._online import requests, walks
from keras_eum._online.policy import Policy, Walk, countable, doubled
from keras_eum._online.requests import Batch, Request
from keras_eum._online.state import Layout, State

# XLA compiles once for a fixed chunk. A small one wastes little on a one-row call.
_XLA_CHUNK_ENTRIES = 2**16
_GRAPH_CHUNK_ENTRIES = 2**17
# Keeps `decay ** rows` within float64 at the shortest half-life.
_MOST_CANDIDATE_ROWS = 512


class Engine:
    def __init__(self, policy: Policy, *, from_logits: bool, ignore_class: int | None) -> None:
        self.policy, self.objective = policy, policy.objective
        self.from_logits, self.ignore_class = from_logits, ignore_class
        self.layout = Layout(
            self.objective.task,
            self.objective.num_labels,
            self.objective.full_matrix,
            policy.correction_rate > 0,
            len(self.objective.limits),
            policy.decay,
            self.objective.goal,
        )

    @property
    def needs_receipt(self) -> bool:
        return self.policy.decay < 1 or self.policy.correction_rate > 0

    def read(self, request: Request, active: Tensor | None = None) -> tuple[Batch, Tensor]:
        return requests.read(
            request,
            self.objective,
            from_logits=self.from_logits,
            ignore_class=self.ignore_class,
            active=active,
        )

    def peek(self, state: State, request: Request) -> Tensor:
        """Today's rule on every row."""
        batch, valid = self.read(request)
        counts = add(state.labelled, state.pending)
        if batch.indices is None:
            counts = self.policy.smoothed(counts)
        else:
            table = tf.pad(tf.stack(counts, axis=-1), [[0, 1], [0, 0]])
            own, totals = tf.gather(table, batch.indices), tf.reduce_sum(table, axis=0)
            counts = walks.candidate_counts(self.policy, own, totals)
        decisions = self.policy.choose(
            counts, state.multipliers, self._corrected(state, batch), batch
        )
        return tf.where(valid, tf.cast(decisions, tf.float32), float("nan"))

    def receipt(self, state: State, request: Request) -> Tensor:
        """For rows about to be decided: when each was, and as what it was counted."""
        parts = [
            state.clock + doubled(tf.range(tf.shape(request["probabilities"])[0])[:, None] + 1)
        ]
        if self.policy.correction_rate:
            parts.append(self._corrected(state, self.read(request)[0]))
        return tf.concat(parts, axis=-1)

    def advance(self, state: State, request: Request, *, xla: bool) -> tuple[Tensor, State]:
        """`decide`, or `replay` if the request has labels."""
        num_rows, width = tf.shape(request["probabilities"])[0], request["probabilities"].shape[1]
        size = (
            max(8, min(4096, _XLA_CHUNK_ENTRIES // width))
            if xla
            else _GRAPH_CHUNK_ENTRIES // width + 1
        )
        size = min(size, _MOST_CANDIDATE_ROWS) if "indices" in request else size
        process: Callable[..., Any] = lambda *arguments: self._advance_chunk(*arguments, xla=xla)  # noqa: E731
        if xla:
            chunk_spec = {k: tf.TensorSpec([size, v.shape[1]], v.dtype) for k, v in request.items()}
            state_spec = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), state)
            process = compiled(
                process, state_spec, chunk_spec, tf.TensorSpec([], tf.int32), xla=True
            )

        def next_chunk(i: Tensor, state: State, valid: Tensor, decided: Any) -> tuple[Any, ...]:
            length = tf.minimum(size, num_rows - i * size)
            chunk = {name: part[i * size : i * size + length] for name, part in request.items()}
            if xla:
                chunk = {
                    name: tf.concat([part, tf.zeros([size - length, part.shape[1]], part.dtype)], 0)
                    for name, part in chunk.items()
                }
            decisions, new, sound = process(state, chunk, length)
            new = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), new, state)
            return i + 1, new, valid & sound, decided.write(i, decisions[:length, :width])

        chunks = (num_rows + size - 1) // size
        decided = tf.TensorArray(tf.float32, chunks, element_shape=[None, width], infer_shape=False)
        _, state, valid, decided = tf.while_loop(
            lambda i, *_: i < chunks, next_chunk, (0, state, True, decided), parallel_iterations=1
        )
        check = tf.raw_ops.Assert(
            condition=valid,
            data=["The request holds NaN, or a probability, label or index out of range."],
        )
        return decided.concat(), after([check, self._check_utility(state)], state)

    def feedback(self, state: State, request: Request) -> State:
        policy = self.policy
        batch, valid = self.read(request)
        decisions, sound = requests.read_decisions(request)
        valid &= sound
        p = counted = self._corrected(state, batch)
        observed = tf.ones_like(p[:, :1]) if batch.observed is None else doubled(batch.observed)
        seen = _any_label(observed)
        # Rows that no `decide` announced, as after a pure call, take their turn on the clock now.
        new_rows = tf.nn.relu(tf.reduce_sum(seen) - state.waiting)
        ages = tf.cumsum(seen, exclusive=True, reverse=True)
        if "receipt" in request:
            receipt, sound = self._read_receipt(request)
            ages, valid = tf.nn.relu(state.clock + new_rows - receipt[:, 0]), valid & sound
            counted = _widened(receipt[:, 1:], p) if policy.correction_rate else p
        weights = observed * policy.fading(ages)[:, None]
        decisions = _widened(decisions, p)
        labelled = self._count(batch, doubled(batch.labels), decisions, weights)
        expected = self._count(batch, countable(counted), decisions, weights)
        offsets = state.offsets
        if policy.correction_rate:
            surprises = (self._by_label(batch, part) for part in policy.surprises(batch, p))
            offsets = policy.next_offsets(offsets, *surprises)
        new = State(
            labelled=add(policy.aged(state.labelled, new_rows), labelled),
            pending=_at_least_zero(add(policy.aged(state.pending, new_rows), expected, -1.0)),
            offsets=offsets,
            multipliers=policy.next_multipliers(_walk_of(state), new_rows),
            clock=state.clock + new_rows,
            waiting=tf.nn.relu(state.waiting - tf.reduce_sum(seen)),
        )
        return after([valid], new)

    def utility(self, state: State) -> Tensor:
        return self.objective.value(state.labelled)

    def _advance_chunk(
        self, state: State, request: Request, length: Tensor, *, xla: bool
    ) -> tuple[Tensor, State, Tensor]:
        policy = self.policy
        places = tf.range(tf.shape(request["probabilities"])[0])
        batch, valid = self.read(request, places < length if xla else None)
        start = _walk_of(state)
        decisions, end = walks.walk_batch(policy, start, batch, length, xla=xla)
        labelled, pending = policy.aged(state.labelled, length), policy.aged(state.pending, length)
        waiting = state.waiting
        if batch.labels is None:
            pending, waiting = add(end.counts, labelled, -1.0), waiting + doubled(length)
        elif batch.observed is None:
            labelled = add(end.counts, pending, -1.0)
        else:
            observed = doubled(batch.observed)
            weights = observed * policy.fading(tf.nn.relu(length - 1 - places))[:, None]
            labelled = add(
                labelled, self._count(batch, doubled(batch.labels), doubled(decisions), weights)
            )
            pending = add(end.counts, labelled, -1.0)
            waiting += doubled(length) - tf.reduce_sum(_any_label(observed))
        new = State(
            _at_least_zero(labelled),
            _at_least_zero(pending),
            end.offsets,
            end.multipliers,
            state.clock + doubled(length),
            waiting,
        )
        return decisions, new, tf.reduce_all(valid)

    def _corrected(self, state: State, batch: Batch) -> Tensor:
        return self.policy.corrected(batch, walks.label_offsets(self.policy, state.offsets, batch))

    def _count(self, batch: Batch, labels: Tensor, decisions: Tensor, weights: Tensor) -> Counts:
        if batch.indices is None:
            return count(labels, decisions, weights, full_matrix=self.objective.full_matrix)
        cells = row_counts(labels, decisions, weights, full_matrix=False)[:3]
        tp, fp, fn = (self._by_label(batch, cell) for cell in cells)
        return tp, fp, fn, tf.nn.relu(tf.reduce_sum(weights) - tp - fp - fn)

    def _by_label(self, batch: Batch, values: Tensor) -> Tensor:
        if batch.indices is None:
            return tf.reduce_sum(values, axis=0)
        return tf.math.unsorted_segment_sum(values, batch.indices, self.objective.num_labels + 1)[
            :-1
        ]

    def _read_receipt(self, request: Request) -> tuple[Tensor, Tensor]:
        receipt = request["receipt"]
        width = 1 + (request["probabilities"].shape[1] if self.policy.correction_rate else 0)
        remedy = "Pass the receipt that `decide` returned for these rows, unchanged."
        if receipt.shape[1] != width or receipt.dtype != tf.float64:
            raise ValueError(
                f"`receipt` must be float64, with {width} column(s). Received: "
                f"{receipt.dtype.name}, with {receipt.shape[1]}. {remedy}"
            )
        sound = (receipt >= 0) & (receipt <= [2.0**53] + [1.0] * (width - 1))
        return receipt, require(sound, receipt, "`receipt` is out of range", remedy)

    def _check_utility(self, state: State) -> Tensor:
        """A user's utility with NaN prices would otherwise just stop predicting."""
        if self.objective.built_in:
            return tf.constant(True)
        counts = self.policy.smoothed(add(state.labelled, state.pending))
        slope = self.objective.line(counts, state.multipliers).slope
        problem = "`utility` must have a finite gradient"
        return require(tf.math.is_finite(slope), slope, problem, "Guard its divisions and roots.")


def _walk_of(state: State) -> Walk:
    return Walk(add(state.labelled, state.pending), state.offsets, state.multipliers, state.clock)


def _any_label(observed: Tensor) -> Tensor:
    return doubled(tf.reduce_any(observed > 0, axis=-1))


def _at_least_zero(counts: Counts) -> Counts:
    return tuple(tf.nn.relu(part) for part in counts)


def _widened(values: Tensor, like: Tensor) -> Tensor:
    """Zeros for the true labels that follow a row's candidates."""
    return tf.concat([values, tf.zeros_like(like[:, values.shape[1] :])], axis=-1)
