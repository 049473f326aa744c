"""Numbers that stand for rows, so that equal rows are found by sorting, however wide they are."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from keras_eum._base.backend import tf
from keras_eum._base.frames import is_pandas, unwrapped
from keras_eum._rows.arrays import as_array

# A row's entries are dealt into this many parts, so that the cost does not grow with its width.
_PARTS = 16
_CHUNK_ENTRIES = 2**20
# Shorter texts are names of categories, whose words come together.
_FEWEST_WORDS = 5


class Prints(NamedTuple):
    """Equal rows have equal numbers, whatever their dtype, and however they are padded with 0."""

    rows: np.ndarray  # (n,)
    parts: np.ndarray  # (n, _PARTS)
    labels: np.ndarray  # (n,)

    @property
    def examples(self) -> np.ndarray:
        """Of each row with its label."""
        return self.rows + self.labels * _multipliers(np.zeros(1), salt=1)

    def take(self, places: np.ndarray) -> Prints:
        return Prints(*(part[places] for part in self))


def prints_of(x: Any, y: Any) -> Prints:
    """Each is an array, DataFrame, sparse matrix or tensor, or a dict or a tuple of them."""
    count = next(_leaves(y, -1)).shape[0]
    return Prints(*_hashed(x, count), _hashed(y, count)[0])


def fingerprint(table: Any) -> int:
    """Of all rows, in their order."""
    return zlib.crc32(_hashed(table, next(_leaves(table, -1)).shape[0])[0].tobytes())


def joined(prints: Sequence[Prints]) -> Prints:
    return Prints(*map(np.concatenate, zip(*prints, strict=True)))


def has_text_columns(table: Any) -> bool:
    return (
        is_pandas(table)
        and table.ndim == 2
        and any(dtype.kind not in "biuf" for dtype in table.dtypes)
    )


def is_list_of_inputs(table: Any, num_rows: int) -> bool:
    return isinstance(table, list) and all(
        tuple(getattr(part, "shape", ()))[:1] == (num_rows,) for part in table
    )


def _hashed(table: Any, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
    rows, parts = np.zeros(num_rows, "uint64"), np.zeros((num_rows, _PARTS), "uint32")
    for number, leaf in enumerate(_leaves(table, num_rows)):
        for start, chunk in _chunks(leaf):
            sums, at = _sums(chunk, number), slice(start, start + chunk.shape[0])
            rows[at] += sums.sum(axis=1)
            parts[at] += np.roll(sums >> np.uint64(32), number, axis=1).astype("uint32")
    return rows, parts


def _leaves(table: Any, num_rows: int) -> Iterator[Any]:
    """The arrays of a table, each with a row for each of its rows."""
    if isinstance(table := unwrapped(table), Mapping):
        parts = [table[key] for key in sorted(table, key=str)]
    elif has_text_columns(table):
        parts = [table[key] for key in sorted(table.columns, key=str)]
    elif isinstance(table, tuple) or is_list_of_inputs(table, num_rows):
        parts = list(table)
    else:
        yield _sliceable(table)
        return
    for part in parts:
        yield from _leaves(part, num_rows)


def _chunks(leaf: Any) -> Iterator[tuple[int, Any]]:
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
