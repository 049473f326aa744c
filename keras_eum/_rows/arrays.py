"""From the lists, tables and tensors that people pass to arrays of numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from keras_eum._base.backend import Tensor, dtype_of, is_array, to_numpy
from keras_eum._base.frames import unwrapped
from keras_eum._base.preprocessing import is_texts


def as_tensor(name: str, values: Any) -> Tensor:
    """A numeric tensor of `values`, in the dtype that they have."""
    if not ops.is_tensor(values) or _is_ragged(values):
        values = as_host_array(name, values)
        return ops.convert_to_tensor(values, dtype=values.dtype.name)
    if dtype_of(values) == "string":
        raise _not_numbers(name, "a string tensor")
    return ops.convert_to_tensor(values, sparse=False)


def as_host_array(name: str, values: Any) -> np.ndarray:
    """A dense numeric array, also of a sparse matrix or of a tensor on any device."""
    if ops.is_tensor(values) and not _is_ragged(values):
        values = to_numpy(as_tensor(name, values))
    return as_numeric_array(name, values.toarray() if hasattr(values, "toarray") else values)


def dense(table: Any) -> np.ndarray:
    return table.toarray() if hasattr(table, "toarray") else np.asarray(table)


def as_like(name: str, values: Any, like: Tensor) -> Tensor:
    return (as_host_array if is_array(like) else as_tensor)(name, values)


def as_numeric_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Mapping):
        raise ValueError(
            f"`{name}` must be one array. Received: a dict with the keys {list(values)}. Pass "
            "the array of one head."
        )
    array = as_array(name, values)
    if array.dtype.kind == "O" and not any(isinstance(v, str | bytes) for v in array.flat):
        try:
            return array.astype("float64")
        except (TypeError, ValueError):
            check_no_gap(name, array)
    if array.dtype.kind in "OUSMm":
        raise _not_numbers(name, f"values such as {array.ravel()[:3].tolist()}")
    return array


def check_no_gap(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "Of":
        return
    gaps = np.isnan(values) if values.dtype.kind == "f" else np.vectorize(is_gap, "?")(values)
    if gaps.any():
        raise ValueError(
            f"`{name}` has a gap: a missing value. Received: {values[gaps][0]} in row "
            f"{np.argwhere(np.atleast_1d(gaps))[0, 0]}. Fill it in, as with `fillna`, or drop "
            "that row."
        )


def as_array(name: str, values: Any) -> np.ndarray:
    """An array of any dtype. A column that holds lists of one length gives a matrix."""
    if _is_ragged(values):
        raise _unequal_rows(name, "a ragged tensor")
    if not isinstance(values, Mapping) and isinstance(values := unwrapped(values), dict):
        values = np.column_stack([one.astype(object) for one in values.values()])
    try:
        # As NumPy's own strings, each text would take the room of the longest.
        dtype = object if isinstance(values, list) and is_texts(values) else None
        array = to_numpy(values) if ops.is_tensor(values) else np.asarray(values, dtype)
        nested = array.dtype.kind == "O" and array.size and np.ndim(array.flat[0]) > 0
        return np.array(array.tolist()) if nested else array
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise _unequal_rows(name, "rows of several lengths") from None


def read_groups(groups: Any, num_rows: int) -> np.ndarray:
    """Each row's group, as a number."""
    ids = as_array("groups", groups)
    if ids.shape not in ((num_rows,), (num_rows, 1)):
        raise ValueError(
            f"`groups` has shape {ids.shape}, but there are {num_rows} rows. Pass one id for each."
        )
    if (gaps := np.array([is_gap(one) for one in ids.ravel().tolist()])).any():
        raise ValueError(
            f"`groups` has no id in row {gaps.argmax()}, but a missing value. Give each such row "
            "an id of its own."
        )
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(one, len(numbers)) for one in ids.ravel().tolist()])


def is_gap(value: Any) -> bool:
    """pandas' `NA` is neither equal nor unequal to itself."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _is_ragged(values: Any) -> bool:
    return hasattr(values, "ragged_rank")


def _unequal_rows(name: str, received: str) -> ValueError:
    return ValueError(
        f"`{name}` must have rows of one length. Received: {received}. Pad sequences, their "
        "labels with -1 and ignore_class=-1; turn lists of tags into 0/1 columns, for example "
        "with scikit-learn's MultiLabelBinarizer."
    )


def _not_numbers(name: str, received: str) -> ValueError:
    return ValueError(
        f"`{name}` must hold numbers. Received: {received}. Encode text first: labels as class "
        "indices, with scikit-learn's LabelEncoder, and groups as 0/1 columns, with get_dummies."
    )
