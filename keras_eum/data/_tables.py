"""Row lookup in arrays, DataFrames, sparse matrices and memory maps."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._backend import Tensor, tf

Lookup = Callable[[Tensor], Any]

_LARGE_BYTES = 2**24
_ALIGNMENT = 64


def lookup(name: str, table: Any, num_rows: int) -> Lookup:
    """A graph function from row numbers to those rows, in the structure of `table`."""
    if _has_text_columns(table):
        table = {column: table[column] for column in table.columns}
    if isinstance(table, Mapping):
        named = {key: lookup(f"{name}[{key!r}]", part, num_rows) for key, part in table.items()}
        return lambda rows: {key: find(rows) for key, find in named.items()}
    if isinstance(table, tuple) or _is_list_of_inputs(table, num_rows):
        parts = [lookup(f"{name}[{i}]", part, num_rows) for i, part in enumerate(table)]
        return lambda rows: tuple(find(rows) for find in parts)
    if not hasattr(table, "shape"):
        table = np.asarray(table)
    if len(table.shape) == 0 or table.shape[0] != num_rows:
        raise ValueError(
            f"`{name}` has shape {tuple(table.shape)}, but `y` has {num_rows} rows. "
            "Pass one row for each label."
        )
    if sparse.issparse(table):
        return _sparse_lookup(table.tocsr())
    if isinstance(table, np.memmap):
        return _mapped_lookup(table)
    if not tf.is_tensor(table):
        table = _constant(name, table)
    return lambda rows: tf.gather(table, rows)


def is_large(table: Any) -> bool:
    """Whether a copy of the rows that are held in memory would be felt."""
    held = (part for part in tf.nest.flatten(table) if not isinstance(part, np.memmap))
    sizes = (getattr(part, "size", 0) for part in held)
    return 4 * sum(size for size in sizes if isinstance(size, int)) >= _LARGE_BYTES // 2


def _has_text_columns(table: Any) -> bool:
    return hasattr(table, "columns") and any(dtype.kind not in "biuf" for dtype in table.dtypes)


def _is_list_of_inputs(table: Any, num_rows: int) -> bool:
    return isinstance(table, list) and all(
        tuple(getattr(part, "shape", ()))[:1] == (num_rows,) for part in table
    )


def _batch_dtype(dtype: np.dtype) -> np.dtype:
    """Keras computes in `floatx`, so wider floats would only cost memory."""
    return np.dtype(keras.config.floatx()) if dtype == np.float64 else dtype


def _constant(name: str, table: Any) -> Tensor:
    array = np.asarray(table)
    if array.dtype.kind == "O" and not all(isinstance(v, str | bytes) for v in array.flat):
        if all(isinstance(v, os.PathLike) for v in array.flat):
            return tf.constant([os.fspath(v) for v in array.flat], shape=array.shape)
        try:
            array = array.astype(keras.config.floatx())
        except (TypeError, ValueError):
            kinds = sorted({type(v).__name__ for v in array.flat})
            raise ValueError(
                f"`{name}` must hold numbers only or text only. Received: values of types "
                f"{kinds}. Fill in missing values, and encode dates as numbers."
            ) from None
    dtype = _batch_dtype(array.dtype)
    if array.nbytes < _LARGE_BYTES or dtype.kind not in "iuf" or not dtype.isnative:
        return tf.constant(array.astype(dtype, copy=False))
    # `tf.constant` would peak at two copies. TensorFlow adopts an aligned one as it is.
    raw = np.empty(array.size * dtype.itemsize + _ALIGNMENT, "uint8")
    start = -raw.ctypes.data % _ALIGNMENT
    copy = raw[start : start - _ALIGNMENT].view(dtype).reshape(array.shape)
    copy[...] = array
    return tf.experimental.dlpack.from_dlpack(copy.__dlpack__())


def _sparse_lookup(matrix: Any) -> Lookup:
    """Dense batches, which every layer and XLA take, from rows that stay sparse."""
    starts = tf.constant(matrix.indptr, tf.int64)
    columns = tf.constant(matrix.indices)
    values = tf.constant(matrix.data.astype(keras.config.floatx(), copy=False))
    width = matrix.shape[1]

    def find(rows: Tensor) -> Tensor:
        entries = tf.ragged.range(tf.gather(starts, rows), tf.gather(starts, rows + 1))
        at = tf.cast(tf.gather(columns, entries.values), tf.int64)
        places = tf.stack([entries.value_rowids(), at], axis=1)
        return tf.scatter_nd(places, tf.gather(values, entries.values), [rows.shape[0], width])

    return find


def _mapped_lookup(array: np.memmap) -> Lookup:
    """Reads only a batch's rows from disk."""
    dtype = _batch_dtype(array.dtype)

    def find(rows: Tensor) -> Tensor:
        batch = tf.numpy_function(
            lambda at: np.asarray(array[at], dtype), [rows], tf.as_dtype(dtype), stateful=False
        )
        return tf.ensure_shape(batch, [rows.shape[0], *array.shape[1:]])

    return find
