"""Columns that would mislead: the rows' own numbers, and those that come empty."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._rows.arrays import dense
from keras_eum._tables import spellings

_FEWEST_ROWS = 50
_STRAY_CHANGES = 9
_DAYS_OF_A_YEAR = 365, 366
_NEARLY_ALL = 0.9  # since rows get copied, and numbers lost


def row_numbers(columns: dict[Any, np.ndarray], y: Any) -> list[Any]:
    """They tell where a row stood, which new rows do not repeat."""
    if len(columns) < 2:
        return []
    is_sorted = are_sorted(y)
    return [name for name, values in columns.items() if is_row_number(values, is_sorted)]


def is_row_number(values: np.ndarray, is_sorted: bool) -> bool:
    """Whole numbers that count through the rows, fill a range, or rise in rows sorted by label."""
    if values.dtype == object or (values[:_FEWEST_ROWS] % 1 > 0).any():
        return False
    fewest, values = max(_FEWEST_ROWS, len(values) / 4), values[~np.isnan(values)]
    distinct, rows = np.unique(values, return_counts=True)
    # A count may start again, where a few tables were joined.
    if len(distinct) < fewest or (distinct % 1).any():
        return False
    if len(distinct) in _DAYS_OF_A_YEAR and distinct[-1] <= max(_DAYS_OF_A_YEAR) < len(values):
        return False
    steps = np.diff(values)
    counts = max(np.mean(steps == 1), np.mean(steps == -1)) > 0.5
    fills = np.ptp(distinct) < 2 * len(distinct) and (rows == 1).sum() > _NEARLY_ALL * len(values)
    return bool(counts or fills or (is_sorted and abs(np.sign(steps).mean()) > _NEARLY_ALL))


def are_sorted(y: Any, strays: int = _STRAY_CHANGES) -> bool:
    """With `strays` further changes of label, as where a few sorted tables were joined."""
    return y.ndim == 1 and bool(np.count_nonzero(np.diff(y)) < len(np.unique(y)) + strays)


def blanked(table: Any, keys: list[Any]) -> Any:
    """With zeros in those columns, so that they neither teach anything nor hide a copy."""
    if not keys:
        return table
    if isinstance(table, dict):
        return table | {key: np.zeros_like(table[key]) for key in keys}
    table = np.array(dense(table))
    table[:, keys] = 0
    return table


def columns_in(table: Any) -> dict[Any, np.ndarray]:
    if sparse.issparse(table):
        return {}
    return table if isinstance(table, dict) else dict(enumerate(table.T))


def are_gaps(values: np.ndarray) -> Iterable[bool]:
    """For each distinct text, or each number."""
    if values.dtype == object:
        return (spellings.is_gap(spellings.tidy(text)) for text in set(values))
    return np.unique(np.isnan(values))
