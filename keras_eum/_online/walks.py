"""Three ways to walk a batch. Each gives exactly the decisions of one row at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keras_eum._backend import Tensor, in_xla, tf
from keras_eum._confusion import Counts, add
from keras_eum._online.policy import Policy, Walk, doubled
from keras_eum._online.requests import Batch

# Beyond this, a pass over a block costs more than the loop's overhead that it saves.
_MOST_BLOCK_CELLS = 320
# Up to this, the cost of each operation outweighs the work, so the counts share one tensor.
_MOST_STACKED_LABELS = 256
_BLOCK_ENTRIES = 4096
# A pass over a block costs as much as this many rows in turn. The first few need settle none.
_ROWS_FOR_A_PASS, _FREE_PASSES = 12, 16


def walk_batch(
    policy: Policy, walk: Walk, batch: Batch, length: Tensor, *, xla: bool
) -> tuple[Tensor, Walk]:
    """Decisions for the first `length` rows, and where they lead."""
    objective = policy.objective
    if batch.indices is not None:
        return _by_candidates(policy, walk, batch, length)
    only_counts_change = not (
        objective.limits
        or policy.decay < 1
        or (policy.correction_rate and batch.labels is not None)
    )
    cells = objective.num_labels ** (2 if objective.full_matrix else 1)
    if only_counts_change and not xla and cells <= _MOST_BLOCK_CELLS:
        return _by_blocks(policy, walk, batch, length, min(2048, max(32, _BLOCK_ENTRIES // cells)))
    return _by_rows(policy, walk, batch, length)


def _take(batch: Batch, at: Any) -> Batch:
    return tf.nest.map_structure(lambda part: None if part is None else tf.gather(part, at), batch)


def _scan(
    step: Callable[[Any, Batch, Tensor], tuple[Tensor, Any]],
    carry: Any,
    batch: Batch,
    length: Tensor,
) -> tuple[Tensor, Any]:
    def body(i: Tensor, carry: Any, decided: Any) -> tuple[Tensor, Any, Any]:
        decisions, carry = step(carry, _take(batch, i), i)
        return i + 1, carry, decided.write(i, tf.cast(decisions, batch.p.dtype))

    decided = tf.TensorArray(batch.p.dtype, tf.shape(batch.p)[0], element_shape=batch.p.shape[1:])
    _, carry, decided = tf.while_loop(lambda i, *_: i < length, body, (0, carry, decided))
    return tf.cast(decided.stack(), tf.float32), carry


def _by_rows(policy: Policy, walk: Walk, batch: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """True negatives are left out of the loop, and cost nothing unless the utility reads them.

    Only without XLA and for few labels is it cheaper to carry them than to work them out.
    """
    totals = sum(walk.counts)
    stacked = (
        policy.objective.num_labels <= _MOST_STACKED_LABELS and not policy.objective.full_matrix
    )
    cells = 4 if stacked and not in_xla() else 3

    def pack(counts: Counts) -> Counts:
        return (tf.stack(counts),) if stacked else counts

    def unpack(counts: Counts) -> Counts:
        return tuple(tf.unstack(counts[0])) if stacked else counts

    def completed(counts: Counts, rows: Tensor) -> Counts:
        if len(counts) != 3:
            return counts
        seen = (
            doubled(rows) if policy.decay == 1 else (1 - policy.fading(rows)) / (1 - policy.decay)
        )
        return *counts, tf.nn.relu(policy.aged((totals,), rows)[0] + seen - sum(counts))

    def step(carry: dict[str, Any], row: Batch, i: Tensor) -> tuple[Tensor, dict[str, Any]]:
        now = walk._replace(**carry, clock=walk.clock + doubled(i))
        now = now._replace(counts=completed(unpack(now.counts), i))
        p = policy.corrected(row, now.offsets)
        smoothed = (
            unpack(policy.smoothed(carry["counts"])) if cells == 4 else policy.smoothed(now.counts)
        )
        decisions = policy.choose(smoothed, now.multipliers, p, row)
        added = pack(policy.added(row, p, decisions)[:cells])
        changed = {"counts": add(policy.aged(carry["counts"]), added)}
        if "offsets" in carry:
            changed["offsets"] = policy.next_offsets(now.offsets, *policy.surprises(row, p))
        if "multipliers" in carry:
            changed["multipliers"] = policy.next_multipliers(now, 1.0)
        return decisions, changed

    # Without XLA each operation and loop variable costs about a microsecond a row.
    start = {"counts": pack(walk.counts[:cells])}
    if policy.objective.limits:
        start["multipliers"] = walk.multipliers
    if policy.correction_rate and batch.labels is not None:
        start["offsets"] = walk.offsets
    elif not policy.correction_rate and not in_xla():
        p = doubled(batch.p)
        batch = Batch(p, policy.targets(batch, p))
    decisions, end = _scan(step, start, batch, length)
    return decisions, walk._replace(**{**end, "counts": completed(unpack(end["counts"]), length)})


def _by_blocks(
    policy: Policy, walk: Walk, batch: Batch, length: Tensor, size: int
) -> tuple[Tensor, Walk]:
    """Guesses a block's decisions, and revises them from the counts before each row.

    Each pass puts at least the first wrong row right, so it ends at the sequential result.
    Among tied rows it gains no more than that, and the rest are then walked in turn.
    """

    def settle(done: Tensor, _: Tensor, counts: Counts, decided: Any) -> tuple[Any, ...]:
        rows = _take(batch, tf.range(done, tf.minimum(done + size, length)))
        p, start = policy.corrected(rows, walk.offsets), policy.smoothed(counts)
        whole = tf.shape(p)[0]

        def revise(passes: Tensor, _: Tensor, guess: Tensor) -> tuple[Tensor, ...]:
            before = tuple(tf.cumsum(part, exclusive=True) for part in policy.added(rows, p, guess))
            revised = policy.choose(policy.smoothed(add(counts, before)), walk.multipliers, p, rows)
            changed = tf.reduce_any(revised != guess, axis=-1)
            settled = tf.reduce_min(tf.where(changed, tf.range(whole), whole))
            return passes + 1, settled, tf.ensure_shape(revised, guess.shape)

        def pays(passes: Tensor, settled: Tensor, _: Tensor) -> Tensor:
            return (settled < whole) & (passes < _FREE_PASSES + settled // _ROWS_FOR_A_PASS)

        guess = policy.choose(start, walk.multipliers, p, rows)
        _, settled, decisions = tf.while_loop(pays, revise, (0, 0, guess))
        added = policy.added(rows, p, decisions)
        counts = add(counts, tuple(tf.reduce_sum(part[:settled], axis=0) for part in added))
        decided = decided.write(done // size, tf.cast(decisions[:settled], tf.float32))
        return done + settled, settled == whole, counts, decided

    shape = [None, batch.p.shape[1]]
    decided = tf.TensorArray(tf.float32, 0, True, element_shape=shape, infer_shape=False)
    done, _, counts, decided = tf.while_loop(
        lambda done, quick, *_: quick & (done < length), settle, (0, True, walk.counts, decided)
    )
    rest = _take(batch, tf.range(done, length))
    decisions, end = _by_rows(policy, walk._replace(counts=counts), rest, length - done)
    return tf.concat([decided.concat(), decisions], axis=0), end


def label_offsets(policy: Policy, offsets: Tensor, rows: Batch) -> Tensor:
    """The offsets of the rows' own columns."""
    if rows.indices is None or not policy.correction_rate:
        return offsets
    return tf.gather(offsets, tf.minimum(rows.indices, policy.objective.num_labels - 1))


def candidate_counts(policy: Policy, own: Tensor, totals: Tensor) -> Counts:
    """What candidates are priced at: their `own` counts `(..., 4)`, or the sum of all."""
    if policy.objective.average == "micro":
        return tuple(tf.unstack(totals[:, None] + policy.smoothing * policy.objective.num_labels))
    return policy.smoothed(tuple(tf.unstack(own, axis=-1)))


def _by_candidates(policy: Policy, walk: Walk, batch: Batch, length: Tensor) -> tuple[Tensor, Walk]:
    """Touches only a row's own labels.

    What happens to all the others, a true negative and some decay, is kept in two scalars:
    a label's counts are `scale * (table + rows_seen * true_negative)`.
    """
    m = policy.objective.num_labels
    true_negative = tf.constant([0, 0, 0, 1], tf.float64)

    def step(carry: tuple[Tensor, ...], row: Batch, _: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        table, totals, scale, rows_seen, offsets = carry
        assert row.indices is not None
        places = row.indices[:, None]
        own = scale * (tf.gather(table, row.indices) + rows_seen * true_negative)
        own_offsets = tf.gather(offsets, row.indices) if policy.correction_rate else offsets
        p = policy.corrected(row, own_offsets)
        decisions = policy.choose(candidate_counts(policy, own, totals), walk.multipliers, p, row)
        if policy.correction_rate and row.labels is not None:
            own_offsets = policy.next_offsets(own_offsets, *policy.surprises(row, p))
            offsets = tf.tensor_scatter_nd_update(offsets, places, own_offsets)
        change = tf.stack(policy.added(row, p, decisions), axis=-1) - true_negative
        if policy.objective.average == "micro":
            totals = policy.decay * totals + tf.reduce_sum(change, axis=0) + m * true_negative
        scale *= policy.decay
        table = tf.tensor_scatter_nd_add(table, places, change / scale)
        return decisions, (table, totals, scale, rows_seen + 1 / scale, offsets)

    table = tf.pad(tf.stack(walk.counts, axis=-1), [[0, 1], [0, 0]])
    start = (
        table,
        tf.reduce_sum(table, axis=0),
        doubled(1),
        doubled(0),
        tf.pad(walk.offsets, [[0, 1]]),
    )
    decisions, (table, _, scale, rows_seen, offsets) = _scan(step, start, batch, length)
    counts = tf.unstack(scale * (table[:m] + rows_seen * true_negative), axis=-1)
    return decisions, walk._replace(counts=tuple(counts), offsets=offsets[:-1])
