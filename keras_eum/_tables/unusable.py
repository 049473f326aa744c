"""Columns that would mislead: the rows' own numbers, and those that come empty."""

from typing import Any

import numpy as np
from scipy import sparse

_FEWEST_ROWS = 50


def row_numbers(columns: dict[Any, np.ndarray], y: Any) -> list[Any]:
    """Distinct whole numbers that fill most of a range, or rise through rows sorted by label.

    They tell where a row stood, which new rows do not repeat.
    """
    if len(columns) < 2 or y.shape[0] < _FEWEST_ROWS:
        return []
    is_sorted = y.ndim == 1 and np.count_nonzero(np.diff(y)) < len(np.unique(y))

    def is_number(values: np.ndarray) -> bool:
        if values.dtype == object or len(np.unique(values[:_FEWEST_ROWS])) < _FEWEST_ROWS:
            return False
        if not (values % 1 == 0).all() or len(np.unique(values)) < len(values):
            return False
        rises = abs(np.sign(np.diff(values)).sum()) == len(values) - 1
        return bool(np.ptp(values) < 2 * len(values) or (rises and is_sorted))

    return [name for name, values in columns.items() if is_number(values)]


def columns_in(table: Any) -> dict[Any, np.ndarray]:
    return (
        {}
        if sparse.issparse(table)
        else table
        if isinstance(table, dict)
        else dict(enumerate(table.T))
    )


def gaps_in(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else np.isnan(values)
