"""Rows with a probability for every label. Each walk gives the decisions of one row at a time."""

from __future__ import annotations

from typing import Any

from keras_eum._base.backend import Tensor, in_xla, tf
from keras_eum._online.policy import Policy, Walk, as_float64, scan
from keras_eum._online.requests import Batch
from keras_eum._rows import confusion
from keras_eum._rows.confusion import Counts, add

# Beyond this, a pass over a block costs more than the loop's overhead that it saves.
_MOST_BLOCK_CELLS = 320
_BLOCK_ENTRIES = 4096
# A pass over a block costs as much as this many rows in turn. The first few need settle none.
_ROWS_FOR_A_PASS, _FREE_PASSES = 12, 16


def corrected(policy: Policy, offsets: Tensor, rows: Batch) -> Tensor:
    return policy.corrected(rows, offsets)


def choose(policy: Policy, walk: Walk, rows: Batch) -> Tensor:
    return policy.decide(walk, rows)


def count(policy: Policy, rows: Batch, *entries: Tensor) -> Counts:
    """`entries` are the labels, the decisions and the weights."""
    labels, decisions, weights = entries
    weights = weights if rows.views is None else weights * rows.views
    return confusion.count(labels, decisions, weights, full_matrix=policy.objective.full_matrix)


def by_label(policy: Policy, rows: Batch, values: Tensor) -> Tensor:
    return tf.reduce_sum(values, axis=0)


def walk(policy: Policy, start: Walk, rows: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """Decisions for the first `length` rows, and where they lead."""
    if rows.p.shape[0] == 1:
        row = rows.take(0)
        decisions = policy.decide_in_turn(start, row)
        return tf.cast(decisions[None], tf.float32), policy.counted(start, row, decisions)
    objective = policy.objective
    only_counts_change = not (objective.limits or policy.decay < 1 or policy.learns_offsets(rows))
    cells = objective.columns ** (2 if objective.full_matrix else 1)
    if only_counts_change and not in_xla() and cells <= _MOST_BLOCK_CELLS:
        return _by_blocks(policy, start, rows, length, min(2048, max(32, _BLOCK_ENTRIES // cells)))
    return _by_rows(policy, start, rows, length)


def _by_rows(policy: Policy, start: Walk, rows: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """Carries only what changes. True negatives cost nothing unless the utility reads them."""
    totals, cells = sum(start.counts), 4 if policy.objective.views else 3
    changing = ["counts"] + ["multipliers"] * bool(policy.objective.limits)
    changing += ["offsets"] * policy.learns_offsets(rows)

    def carried(walk: Walk) -> dict[str, Any]:
        return {name: getattr(walk._replace(counts=walk.counts[:cells]), name) for name in changing}

    def completed(carry: dict[str, Any], done: Tensor) -> Walk:
        counts, seen = carry["counts"], as_float64(done)
        if len(counts) == 3:
            new = seen if policy.decay == 1 else (1 - policy.fading(done)) / (1 - policy.decay)
            counts = *counts, tf.nn.relu(policy.aged(totals, done) + new - sum(counts))
        earlier = tuple(policy.aged(part, done) for part in start.earlier)
        walk = start._replace(**carry, clock=start.clock + seen, earlier=earlier)
        return walk._replace(counts=counts)

    def decide(carry: dict[str, Any], row: Batch, i: Tensor) -> Tensor:
        return policy.decide_in_turn(completed(carry, i), row)

    def counted(carry: dict[str, Any], row: Batch, i: Tensor, decisions: Tensor) -> dict[str, Any]:
        return carried(policy.counted(completed(carry, i), row, decisions))

    if not (policy.correction_rate or policy.objective.limits or in_xla()):  # each op tells
        rows = Batch(as_float64(rows.p), policy.targets(rows, as_float64(rows.p)), views=rows.views)
    decisions, carry = scan(decide, counted, carried(start), rows, length)
    return decisions, completed(carry, length)


def _by_blocks(
    policy: Policy, start: Walk, rows: Batch, length: Tensor, size: int
) -> tuple[Tensor, Walk]:
    """Guesses a block's decisions, and revises them from the counts before each row.

    Each pass puts at least the first wrong row right, so it ends at the sequential result.
    Among tied rows it gains no more than that, and the rest are then walked in turn.
    """

    def settle(done: Tensor, _: Tensor, counts: Counts, decided: Any) -> tuple[Any, ...]:
        block = rows.take(slice(done, tf.minimum(done + size, length)))
        p = policy.corrected(block, start.offsets)
        whole = tf.shape(p)[0]

        def revise(passes: Tensor, _: Tensor, guess: Tensor) -> tuple[Tensor, ...]:
            before = (tf.cumsum(part, exclusive=True) for part in policy.added(block, p, guess))
            revised = choose(policy, start._replace(counts=add(counts, tuple(before))), block)
            changed = tf.reduce_any(revised != guess, axis=-1)
            settled = tf.reduce_min(tf.where(changed, tf.range(whole), whole))
            return passes + 1, settled, tf.ensure_shape(revised, guess.shape)

        def pays(passes: Tensor, settled: Tensor, _: Tensor) -> Tensor:
            return (settled < whole) & (passes < _FREE_PASSES + settled // _ROWS_FOR_A_PASS)

        guess = choose(policy, start._replace(counts=counts), block)
        _, settled, decisions = tf.while_loop(pays, revise, (0, 0, guess))
        added = policy.added(block, p, decisions)
        counts = add(counts, tuple(tf.reduce_sum(part[:settled], axis=0) for part in added))
        decided = decided.write(done // size, tf.cast(decisions[:settled], tf.float32))
        return done + settled, settled == whole, counts, decided

    shape = [None, rows.p.shape[1]]
    decided = tf.TensorArray(tf.float32, 0, True, element_shape=shape, infer_shape=False)
    done, _, counts, decided = tf.while_loop(
        lambda done, quick, *_: quick & (done < length), settle, (0, True, start.counts, decided)
    )
    rest = rows.take(slice(done, length))
    decisions, end = _by_rows(policy, start._replace(counts=counts), rest, length - done)
    return tf.concat([decided.concat(), decisions], axis=0), end
