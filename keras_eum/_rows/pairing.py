"""pandas pairs rows and columns by their labels, so its users do not expect pairing by position."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from keras_eum._base.frames import columns_at, is_frame, is_pandas, names_of

_MOST_INPUTS = 100


def check_paired(**given: Any) -> None:
    """Refuses indexes that pair the rows otherwise than their positions do.

    Either may be the right pairing: `pd.Series(scores)` numbers shuffled rows afresh.
    """
    indexes = [
        (name, part.index)
        for argument, parts in given.items()
        for name, part in _named_parts(argument, parts)
        if hasattr(part, "iloc")
    ]
    distinct: list[tuple[str, Any]] = []
    for name, index in indexes:
        if not any(index.equals(other) for _, other in distinct):
            distinct.append((name, index))
    for (first_name, first), (name, index) in combinations(distinct, 2):
        row = _first_disagreement(first, index)
        if row is not None:
            raise ValueError(
                f"The pandas indexes of `{first_name}` and `{name}` disagree. Received: "
                f"{first.tolist()[row]!r} and {index.tolist()[row]!r} in row {row}. To pair rows "
                f"by index, pass the two results of `{first_name}.align({name}, join='inner', "
                f"axis=0)`; by position, pass `{name}.to_numpy()`."
            )


def column_names(table: Any) -> Any:
    """For a DataFrame its names as text, and so for each in a dict or a tuple. Otherwise None."""
    if is_frame(table):
        return names_of(table)
    if isinstance(table, Mapping):
        parts = {str(key): column_names(part) for key, part in table.items()}
    elif _holds_tables(table):
        parts = {str(i): column_names(part) for i, part in enumerate(table)}
    else:
        return None
    return {key: names for key, names in parts.items() if names} or None


def in_column_order(name: str, table: Any, names: Any, *, trusts_numbers: bool = False) -> Any:
    """`table`, with the columns of each DataFrame as in `names`, which `column_names` gave.

    With `trusts_numbers`, names 0, 1, 2 were those of the same table, and not of a fresh one.
    """
    if isinstance(names, Mapping) and isinstance(table, Mapping):
        return {k: in_column_order(name, part, names.get(str(k))) for k, part in table.items()}
    if isinstance(names, Mapping) and isinstance(table, tuple | list):
        ordered = (in_column_order(name, p, names.get(str(i))) for i, p in enumerate(table))
        return type(table)(ordered)
    own = column_names(table) if names and is_frame(table) else None
    places = {column: place for place, column in enumerate(own or ())}
    if own is None or own == list(names) or not places.keys() & set(names):
        return table
    is_complete = len(places) == len(own) and len(places.keys() & set(names)) == len(names)
    is_numbered = _are_numbered(own) or _are_numbered(names)
    if is_numbered and len(own) == len(names) and not is_complete:
        return table
    if is_complete and not (_are_numbered(own) if trusts_numbers else is_numbered):
        return columns_at(table, [places[column] for column in names])
    if len(own) == len(names) and all(places.get(one, j) == j for j, one in enumerate(names)):
        return table
    raise ValueError(
        f"The columns of `{name}` must be {list(names)!r:.200}. Received: {own!r:.200}. Select "
        f"them in that order, or pass `{name}.to_numpy()` if their positions are right."
    )


def in_one_column_order(outputs: Any, y_true: Any, sample_weight: Any) -> tuple[Any, Any]:
    names = column_names(outputs) or column_names(y_true)
    y_true = in_column_order("y_true", y_true, names)
    return y_true, in_column_order("sample_weight", sample_weight, names)


def _holds_tables(parts: Any) -> bool:
    """A model has a few inputs. A longer list is a list of rows."""
    is_short = isinstance(parts, tuple | list) and len(parts) <= _MOST_INPUTS
    return is_short and any(is_pandas(part) or is_frame(part) for part in parts)


def _named_parts(name: str, parts: Any) -> list[tuple[str, Any]]:
    if isinstance(parts, Mapping):
        pairs = list(parts.items())
    elif _holds_tables(parts):
        pairs = list(enumerate(parts))
    else:
        return [(name, parts)]
    return [one for key, part in pairs for one in _named_parts(f"{name}[{key!r}]", part)]


def _first_disagreement(first: Any, second: Any) -> int | None:
    if (len(first), first.nlevels) != (len(second), second.nlevels):
        return None
    shared = np.asarray(second.isin(first))
    is_complete = shared.all() and first.isin(second).all()
    if not is_complete and (not shared.any() or _may_be_renumbered(first, second)):
        return None
    moved = np.flatnonzero(first.to_numpy(object) != second.to_numpy(object))
    return int(moved[0]) if len(moved) else None


def _may_be_renumbered(*indexes: Any) -> bool:
    """As `reset_index` leaves one side, also after a split, and as a lag does."""
    try:
        first, second = (one.argsort() for one in indexes)
    except TypeError:  # labels of mixed types
        return False
    is_fresh = any(one.equals(one.to_frame().reset_index(drop=True).index) for one in indexes)
    return is_fresh or np.array_equal(first, second)


def _are_numbered(names: Sequence[str]) -> bool:
    """As pandas names the columns of an array, whatever their order was."""
    return all(name == str(place) for place, name in enumerate(names))
