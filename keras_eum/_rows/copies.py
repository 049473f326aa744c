"""Finds rows that are copies of others, as over-sampling or a careless join makes them.

Rows also repeat by chance, as in a table of flags. A repeat is a copy only if chance would hardly
give that row twice, and if repeated rows agree in their labels.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from keras_eum._backend import tf
from keras_eum._rows.arrays import as_array

# A row's entries are dealt into this many parts, so that the cost does not grow with its width.
_PARTS = 16
_CHUNK_ENTRIES = 2**20
# Shorter texts are names of categories, whose words come together.
_FEWEST_WORDS = 5
# With fewer distinct rows, a table is a list of cases that keep recurring.
_FEWEST_DISTINCT_ROWS = 50
# Flags and codes often imply each other, so a part with only this many values counts half.
_FEW_VALUES = 32
# The most times that chance may be expected to repeat a row which is taken for a copy.
_MOST_EXPECTED_REPEATS = 0.01
# Copies all agree. Beyond this share of repeated rows with several labels, repeats are natural.
_MOST_DISAGREEMENT = 0.2
# Real data has a few duplicates. Up to this share of any class, they are left out, not refused.
_MOST_SHARED = 0.01
# Scores alone show less: ties must agree this often where their neighbours do not, ...
_FEWEST_TELLING_TIES = 10
# ... and make a class's counts this much less certain. A tie this many times the usual size is a
# score that many rows reach, such as a forest's 1.
_LEAST_INFLATION, _LARGEST_TIE = 1.2, 10


class Prints(NamedTuple):
    """Equal rows have equal numbers, whatever their dtype, and however they are padded with 0."""

    rows: np.ndarray  # (n,)
    parts: np.ndarray  # (n, _PARTS)

    def take(self, places: np.ndarray) -> Prints:
        return Prints(self.rows[places], self.parts[places])


def fingerprints(table: Any, num_rows: int) -> Prints:
    """Of an array, DataFrame, sparse matrix or tensor, or of a dict or a tuple of them."""
    rows, parts = np.zeros(num_rows, "uint64"), np.zeros((num_rows, _PARTS), "uint32")
    for number, leaf in enumerate(leaves_of(table, num_rows)):
        for start, chunk in chunks_of(leaf):
            sums, at = _sums(chunk, number), slice(start, start + chunk.shape[0])
            rows[at] += sums.sum(axis=1)
            parts[at] += np.roll(sums >> np.uint64(32), number, axis=1).astype("uint32")
    return Prints(rows, parts)


def joined(prints: Sequence[Prints]) -> Prints:
    return Prints(*map(np.concatenate, zip(*prints, strict=True)))


def originals(prints: Prints, labels: np.ndarray) -> np.ndarray:
    """For each row, the place of the first that it is a copy of, or else its own.

    `labels` are the fingerprints of the rows' labels.
    """
    own = np.arange(len(labels))
    first, kinds, sizes, is_mixed = _repeats(prints.rows, labels)
    if len(first) == len(own) or len(first) < _FEWEST_DISTINCT_ROWS:
        return own
    expected = np.log(len(own)) + _log_chances(prints.parts[first])
    is_unlikely = (sizes > 1) & (expected < np.log(_MOST_EXPECTED_REPEATS))
    # Rows of the commonest label would mostly agree anyway.
    values, counts = np.unique(labels[first], return_counts=True)
    telling = is_unlikely & (is_mixed | (labels[first] != values[counts.argmax()]))
    if is_mixed[telling].sum() > _MOST_DISAGREEMENT * telling.sum():
        return own
    return np.where((is_unlikely & ~is_mixed)[kinds], first[kinds], own)


def unseen(known: Prints, known_labels: np.ndarray, new: Prints, labels: np.ndarray) -> np.ndarray:
    """Which validation rows count: those that copy no other. Refuses rows that also train."""
    count = len(known_labels)
    first = originals(joined([known, new]), np.concatenate([known_labels, labels]))[count:]
    is_seen = first < count
    if np.array_equal(np.sort(known.rows), np.sort(new.rows)):
        is_seen[:] = True
    classes = np.unique(labels, return_inverse=True)[1]
    # Among many labels, a class of one row would refuse any duplicate.
    classes = np.where(np.bincount(classes)[classes] < 10, classes.max() + 1, classes)
    if (np.bincount(classes, is_seen) > _MOST_SHARED * np.bincount(classes)).any():
        raise ValueError(
            f"`validation_data` must hold rows that no network trains on. Received: "
            f"{is_seen.sum():,} of its {len(labels):,} rows are training rows, such as row "
            f"{is_seen.argmax()}. Drop them from one side, and split before you over-sample. If "
            "new rows will repeat old ones as often, pass find_copies=False."
        )
    return first == np.arange(count, count + len(labels))


def scored_once(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows count, where only a model's scores can show that some are copies."""
    count = len(scores)
    labels = fingerprints(labels, count).rows
    first, kinds, sizes, is_mixed = _repeats(fingerprints(scores, count).rows, labels)
    order = np.argsort(scores[first, 0], kind="stable")
    differs = labels[first][order][1:] != labels[first][order][:-1]
    telling = ((sizes[order][1:] > 1) | (sizes[order][:-1] > 1))[differs].sum()
    is_copied = (sizes > 1) & ~is_mixed
    if (
        len(first) < _FEWEST_DISTINCT_ROWS
        or telling < _FEWEST_TELLING_TIES
        or is_mixed.sum() > _MOST_DISAGREEMENT * telling / 2
        or not is_copied.any()
    ):
        return np.ones(count, bool)
    classes = np.unique(labels[first], return_inverse=True)[1]
    logs, ties = (np.bincount(classes, one * is_copied) for one in (np.log(sizes), 1))
    is_copied &= sizes <= _LARGEST_TIE * np.exp(logs / np.maximum(ties, 1))[classes]
    inflation = np.bincount(classes, sizes * np.where(is_copied, sizes, 1))
    if (inflation < _LEAST_INFLATION * np.bincount(classes, sizes)).all():
        return np.ones(count, bool)
    return ~is_copied[kinds] | (first[kinds] == np.arange(count))


def leaves_of(table: Any, num_rows: int) -> Iterator[Any]:
    """The arrays of a table, each with a row for each of its rows."""
    if isinstance(table, Mapping):
        parts = [table[key] for key in sorted(table, key=str)]
    elif hasattr(table, "columns") and any(one.kind not in "biuf" for one in table.dtypes):
        parts = [table[key] for key in sorted(table.columns, key=str)]
    elif isinstance(table, tuple) or is_list_of_inputs(table, num_rows):
        parts = list(table)
    else:
        yield _sliceable(table)
        return
    for part in parts:
        yield from leaves_of(part, num_rows)


def is_list_of_inputs(table: Any, num_rows: int) -> bool:
    return isinstance(table, list) and all(
        tuple(getattr(part, "shape", ()))[:1] == (num_rows,) for part in table
    )


def chunks_of(leaf: Any) -> Iterator[tuple[int, Any]]:
    entries = leaf.nnz if sparse.issparse(leaf) else leaf.size
    step = max(1, _CHUNK_ENTRIES // max(_PARTS, entries // max(1, leaf.shape[0])))
    return ((start, leaf[start : start + step]) for start in range(0, leaf.shape[0], step))


def _sliceable(table: Any) -> Any:
    if sparse.issparse(table):
        return table.tocsr()
    if hasattr(table, "iloc") and all(
        one.kind in "biuf" for one in (table.dtypes if table.ndim == 2 else [table.dtype])
    ):
        return table.to_numpy("float32", na_value=np.nan)
    if hasattr(table, "dense_shape"):
        table = tf.sparse.to_dense(table)
    return as_array("x", table.to_tensor() if hasattr(table, "ragged_rank") else table)


def _sums(chunk: Any, salt: int) -> np.ndarray:
    """For each row and part, the sum of its entries' bits, each times a number for its place."""
    count = chunk.shape[0]
    if sparse.issparse(chunk):
        entries, sums = chunk.tocoo(), np.zeros((count, _PARTS), "uint64")
        entries.sum_duplicates()
        terms = _bits(entries.data) * _multipliers(entries.col, salt)
        np.add.at(sums, (entries.row, entries.col % _PARTS), terms)
        return sums
    is_text = chunk.dtype.kind in "OUSMm"
    bits = np.array([_pieces(one) for one in chunk.flat], "uint64") if is_text else _bits(chunk)
    bits = bits.reshape(count, -1)
    bits = np.pad(bits, [(0, 0), (0, -bits.shape[1] % _PARTS)])
    bits *= _multipliers(np.arange(bits.shape[1]), salt)
    return bits.reshape(count, -1, _PARTS).sum(axis=1)


def _bits(values: np.ndarray) -> np.ndarray:
    """Of the float32 that a network sees. A gap is 0, so that blank rows tell nothing."""
    with np.errstate(over="ignore"):
        values = values.astype("float32") + np.float32(0)
    return np.where(np.isnan(values), 0, values.view("uint32")).astype("uint64")


def _pieces(value: Any) -> list[int]:
    text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    if len(words := text.split()) < _FEWEST_WORDS:
        return [zlib.crc32(text)] + [0] * (_PARTS - 1)
    return [zlib.crc32(b" ".join(words[part::_PARTS])) for part in range(_PARTS)]


def _multipliers(places: np.ndarray, salt: int) -> np.ndarray:
    """Odd numbers that look unrelated, by the mixing steps of SplitMix64."""
    mixed = (places.astype("uint64") + np.uint64((salt << 40) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)


def _repeats(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each distinct row its first place, then each row's kind, its size, and mixed labels."""
    _, first, kinds, sizes = np.unique(rows, True, True, True)
    return first, kinds, sizes, np.bincount(kinds, labels != labels[first][kinds]) > 0


def _log_chances(parts: np.ndarray) -> np.ndarray:
    """Of drawing each of these distinct rows, if its parts were independent."""
    total = np.zeros(len(parts))
    for part in parts.T:
        _, kinds, sizes = np.unique(part, return_inverse=True, return_counts=True)
        weight = 0.5 if len(sizes) <= _FEW_VALUES else 1.0
        total += weight * np.where(part == 0, 0, np.log(sizes[kinds] / len(parts)))
    return total
