"""Rows with a probability for every label. Each walk gives the decisions of one row at a time.

Without XLA and for few labels, a block's decisions are guessed, and revised from cumulative counts
until none changes. Tied rows, where that is slow, are walked in turn.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._online.policy import Policy, Walk, as_float64, empty_log, logged
from keras_eum._online.requests import Batch
from keras_eum._rows import confusion
from keras_eum._rows.confusion import Counts

# Beyond this, a pass over a block costs more than the loop's overhead that it saves.
_MOST_BLOCK_CELLS = 320
_BLOCK_ENTRIES, _BLOCK_ROWS = 4096, (32, 2048)
# A pass over a block costs as much as this many rows in turn. The first few need settle none.
_ROWS_FOR_A_PASS, _FREE_PASSES = 12, 16
choose = Policy.decide


def count(policy: Policy, rows: Batch, *entries: Tensor) -> Counts:
    """`entries` are the labels, the decisions and the weights."""
    labels, decisions, weights = entries
    weights = weights if rows.views is None else weights * rows.views
    return confusion.count(labels, decisions, weights, full_matrix=policy.objective.full_matrix)


def walker(policy: Policy, rows: Batch) -> Callable[..., tuple[Tensor, Walk]]:
    """The quickest walk. Each gives decisions for the first `length` rows, and where they lead."""
    if rows.p.shape[0] == 1:
        return _one_row
    more_changes = policy.changing or policy.forgets or policy.objective.views
    is_wide = _cells(policy) > _MOST_BLOCK_CELLS
    return _by_rows if more_changes or is_wide or in_xla() else _by_blocks


def _cells(policy: Policy) -> int:
    return policy.objective.columns ** (2 if policy.objective.full_matrix else 1)


def _one_row(policy: Policy, start: Walk, rows: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    row = rows.take(0)
    decisions = policy.capped(start, row, policy.decide(start, row))
    return tf.cast(decisions[None], tf.float32), policy.counted(start, row, decisions)


def _by_rows(policy: Policy, start: Walk, rows: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """Carries only what changes. True negatives cost nothing unless the utility reads them."""
    totals, cells = sum(start.counts), 4 if policy.objective.views else 3
    changing = ["counts", *policy.changing]

    def carried(walk: Walk) -> dict[str, Any]:
        return {name: getattr(walk, name) for name in changing} | {"counts": walk.counts[:cells]}

    def completed(carry: dict[str, Any], done: Tensor) -> Walk:
        counts, clock = carry["counts"], start.clock + as_float64(done)
        if len(counts) == 3:
            rest = policy.aged(totals, done) + policy.faded_weight(done) - sum(counts)
            counts = *counts, tf.nn.relu(rest)
        earlier = start.earlier.map(lambda part: policy.aged(part, done))
        return start._replace(**carry | {"counts": Counts(counts)}, clock=clock, earlier=earlier)

    def next_row(i: Tensor, carry: dict[str, Any], log: Any) -> tuple[Any, ...]:
        walk, row = completed(carry, i), rows.take(i)
        log, decisions = logged(log, i, policy.capped(walk, row, policy.decide(walk, row)), length)
        return i + 1, carried(policy.counted(walk, row, decisions)), log

    if not (policy.changing or in_xla()):  # each op in the loop tells
        rows = Batch(as_float64(rows.p), policy.targets(rows), views=rows.views)
    first = 0, carried(start), empty_log(rows)
    _, carry, log = tf.while_loop(lambda i, *_: i < length, next_row, first)
    return log.stack(), completed(carry, length)


def _by_blocks(policy: Policy, start: Walk, rows: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """Guesses a block's decisions, and revises them from the counts before each row.

    Each pass puts at least the first wrong row right, so it ends at the sequential result.
    Among tied rows it gains no more than that, and the rest are then walked in turn.
    """
    size = int(np.clip(_BLOCK_ENTRIES // _cells(policy), *_BLOCK_ROWS))

    def settle(done: Tensor, _: Tensor, parts: Any, decided: Any) -> tuple[Any, ...]:
        counts, block = Counts(parts), rows.take(slice(done, tf.minimum(done + size, length)))
        whole = tf.shape(block.p)[0]

        def revise(passes: Tensor, _: Tensor, guess: Tensor) -> tuple[Tensor, ...]:
            before = policy.added(block, guess).map(lambda part: tf.cumsum(part, exclusive=True))
            revised = policy.decide(start._replace(counts=counts.plus(before)), block)
            changed = tf.reduce_any(revised != guess, axis=-1)
            settled = tf.reduce_min(tf.where(changed, tf.range(whole), whole))
            return passes + 1, settled, tf.ensure_shape(revised, guess.shape)

        def pays(passes: Tensor, settled: Tensor, _: Tensor) -> Tensor:
            return (settled < whole) & (passes < _FREE_PASSES + settled // _ROWS_FOR_A_PASS)

        guess = policy.decide(start._replace(counts=counts), block)
        _, settled, decisions = tf.while_loop(pays, revise, (0, 0, guess))
        added = policy.added(block, decisions)
        counts = counts.plus(added.map(lambda part: tf.reduce_sum(part[:settled], axis=0)))
        decided = decided.write(done // size, tf.cast(decisions[:settled], tf.float32))
        return done + settled, settled == whole, tuple(counts), decided

    shape = [None, rows.p.shape[1]]
    decided = tf.TensorArray(tf.float32, 0, True, element_shape=shape, infer_shape=False)
    first = 0, True, tuple(start.counts), decided
    done, _, parts, decided = tf.while_loop(
        lambda at, goes, *_: goes & (at < length), settle, first
    )
    rest = rows.take(slice(done, length))
    decisions, end = _by_rows(policy, start._replace(counts=Counts(parts)), rest, length - done)
    return tf.concat([decided.concat(), decisions], axis=0), end
