"""The tables of pandas, polars and pyarrow, seen through narwhals."""

from collections import Counter
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies


def is_frame(x: Any) -> bool:
    if not hasattr(type(x), "columns"):  # AutoGraph could not follow a tensor into narwhals
        return False
    if dependencies.is_polars_lazyframe(x):
        raise ValueError("A table must hold its rows. Received: a LazyFrame. Call `collect()`.")
    return dependencies.is_into_dataframe(x)


def is_pandas(x: Any) -> bool:
    """Which NumPy and Keras know, and whose rows have labels."""
    return hasattr(x, "iloc")


def names_of(frame: Any) -> list[str]:
    names = frame.column_names if dependencies.is_pyarrow_table(frame) else frame.columns
    return list(map(str, names))


def columns_of(frame: Any, argument: str = "X") -> dict[str, nw.Series]:
    if twice := [name for name, count in Counter(names_of(frame)).items() if count > 1]:
        raise ValueError(f"`{argument}` has several columns called {twice[0]!r}. Rename them.")
    return {str(column.name): column for column in nw.from_native(frame).iter_columns()}


def columns_at(frame: Any, places: list[int]) -> Any:
    return (
        frame.iloc[:, places] if is_pandas(frame) else nw.from_native(frame)[:, places].to_native()
    )


def holds_numbers(column: nw.Series) -> bool:
    return column.dtype.is_integer() or column.dtype.is_float() or column.dtype == nw.Boolean


def as_floats(column: nw.Series) -> np.ndarray:
    """With NaN for a gap."""
    if is_pandas(native := column.to_native()):
        return native.to_numpy("float64", na_value=np.nan)
    return np.asarray(column.to_numpy(), "float64")


def unwrapped(x: Any) -> Any:
    """What pandas' would stand for: one array, or one for each column if some hold no numbers."""
    if is_pandas(x):
        return x
    if hasattr(x, "to_numpy") and dependencies.is_into_series(x):
        return nw.from_native(x, series_only=True).to_numpy()
    if not is_frame(x):
        return x
    columns = columns_of(x, "x")
    arrays = {name: column.to_numpy() for name, column in columns.items()}
    is_matrix = all(map(holds_numbers, columns.values()))
    return np.column_stack(list(arrays.values())) if is_matrix else arrays
