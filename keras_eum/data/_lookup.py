"""Row lookup in arrays, DataFrames, sparse matrices and memory maps."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._base.backend import Tensor, tf
from keras_eum._base.frames import unwrapped
from keras_eum._base.warn import warn
from keras_eum._rows.arrays import as_array
from keras_eum._rows.fingerprints import has_text_columns, is_list_of_inputs

Lookup = Callable[[Tensor], Any]

_LARGE_BYTES = 2**24
_ALIGNMENT = 64
_SAMPLED_ROWS = 4096


def lookup(name: str, table: Any, num_rows: int) -> Lookup:
    """A graph function from row numbers to those rows, in the structure of `table`."""
    if has_text_columns(table := unwrapped(table)):
        if len(set(columns := list(table.columns))) < len(columns):
            raise ValueError(f"`{name}` has columns of one name: {columns}. Rename them.")
        table = {column: table[column] for column in columns}
    if isinstance(table, Mapping):
        named = {key: lookup(f"{name}[{key!r}]", part, num_rows) for key, part in table.items()}
        return lambda rows: {key: find(rows) for key, find in named.items()}
    if isinstance(table, tuple) or is_list_of_inputs(table, num_rows):
        parts = [lookup(f"{name}[{i}]", part, num_rows) for i, part in enumerate(table)]
        return lambda rows: tuple(find(rows) for find in parts)
    if not hasattr(table, "shape"):
        table = as_array(name, table)
    if len(table.shape) == 0 or table.shape[0] != num_rows:
        raise ValueError(
            f"`{name}` has shape {tuple(table.shape)}, but `y` has {num_rows} rows. "
            "Pass one row for each label."
        )
    if sparse.issparse(table):
        return _sparse_lookup(table.tocsr())
    if isinstance(table, np.memmap):
        _check_rounding(name, table, table)
        return _mapped_lookup(table)
    if not tf.is_tensor(table):
        table = _constant(name, table)
    return lambda rows: tf.gather(table, rows)


def is_large(table: Any) -> bool:
    """Whether a copy of the rows that are held in memory would be felt."""
    held = (part for part in tf.nest.flatten(table) if not isinstance(part, np.memmap))
    sizes = (getattr(part, "size", 0) for part in held)
    return 4 * sum(size for size in sizes if isinstance(size, int)) >= _LARGE_BYTES // 2


def uncopied(batches: Any) -> Any:
    """Optimizing the pipeline's graph would copy the data again."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    return batches.with_options(options)


def batch_dtype(dtype: np.dtype) -> np.dtype:
    """Keras computes in `floatx`, so wider floats would only cost memory."""
    return np.dtype(keras.config.floatx()) if dtype == np.float64 else dtype


def _constant(name: str, table: Any) -> Tensor:
    array = as_array(name, table)
    if array.dtype.kind in "Mm":
        raise ValueError(
            f"`{name}` holds dates or durations, of dtype {array.dtype}. Encode them as numbers, "
            "such as the days since the first one."
        )
    if array.dtype.kind == "O" and not all(isinstance(v, str | bytes) for v in array.flat):
        if all(isinstance(v, os.PathLike) for v in array.flat):
            return tf.constant([os.fspath(v) for v in array.flat], shape=array.shape)
        array = _as_numbers(name, table, array)
    _check_rounding(name, table, array)
    dtype = batch_dtype(array.dtype)
    if array.nbytes < _LARGE_BYTES or dtype.kind not in "iuf" or not dtype.isnative:
        return tf.constant(array.astype(dtype, copy=False))
    # `tf.constant` would peak at two copies. TensorFlow adopts an aligned one as it is.
    raw = np.empty(array.size * dtype.itemsize + _ALIGNMENT, "uint8")
    start = -raw.ctypes.data % _ALIGNMENT
    copy = raw[start : start - _ALIGNMENT].view(dtype).reshape(array.shape)
    copy[...] = array
    return tf.experimental.dlpack.from_dlpack(copy.__dlpack__())


def _as_numbers(name: str, table: Any, array: np.ndarray) -> np.ndarray:
    # NumPy would read the text "02134" as the number 2134.
    if not any(isinstance(v, str | bytes) for v in array.flat):
        with suppress(TypeError, ValueError):
            gaps = np.asarray(table.isna()) if hasattr(table, "isna") else False
            return np.where(gaps, np.nan, array).astype("float64")
    kinds = sorted({type(v).__name__ for v in array.flat})
    raise ValueError(
        f"`{name}` must hold numbers only or text only. Received: values of types {kinds}. Fill "
        "in missing values, as with `fillna('')` for text, and encode dates as numbers."
    )


def _check_rounding(name: str, table: Any, array: np.ndarray) -> None:
    """Of columns that a batch's floats cannot hold: ids, or small changes of a large number."""
    if array.dtype != np.float64 or array.ndim > 2:
        return
    floatx, matrix = keras.config.floatx(), array.reshape(len(array), -1)
    keys = list(getattr(table, "columns", range(matrix.shape[1])))
    kinds = [
        getattr(one, "kind", "") for one in np.ravel(getattr(table, "dtypes", [None] * len(keys)))
    ]
    sample = np.ma.masked_invalid(matrix[:: len(matrix) // _SAMPLED_ROWS + 1])
    errors = abs(sample.astype(floatx) - sample).max(axis=0).filled(0)
    blurred = (errors > 0.01 * sample.std(axis=0).filled(0)) & (sample.ptp(axis=0).filled(0) > 0)
    whole = (errors >= 1) & (sample % 1 == 0).all(axis=0).filled(False)
    for j in np.flatnonzero(blurred | whole):
        values = np.unique(matrix[np.isfinite(matrix[:, j]), j])
        rounded = values.astype(floatx)
        kept = 0 if blurred[j] else len(np.unique(rounded)) / len(values)
        column = f"`{name}`" if array.ndim == 1 else f"Column {keys[j]!r} of `{name}`"
        problem = f"{column} does not survive {floatx}. Received: {values[-1]:.17g}"
        remedy = (
            "Pass ids as an integer array of their own in a dict; centre or rescale a measure, or "
            f"cast it to {floatx} if its last digits do not matter."
        )
        is_integer = kinds[j] in ("i", "u")
        if kept <= 0.5:
            raise ValueError(f"{problem}. {remedy}")
        # Scattered ids that change look just like revenues, which may be rounded.
        if kept < 0.99 or (is_integer and np.mean(rounded != values) > 0.5):
            warn(f"{problem}. {remedy}")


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
    dtype = batch_dtype(array.dtype)

    def find(rows: Tensor) -> Tensor:
        batch = tf.numpy_function(
            lambda at: np.asarray(array[at], dtype), [rows], tf.as_dtype(dtype), stateful=False
        )
        return tf.ensure_shape(batch, [rows.shape[0], *array.shape[1:]])

    return find
