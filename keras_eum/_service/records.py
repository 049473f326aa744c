"""Between arrays and the JSON that the ledger keeps for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from keras_eum._service.export import Arrays
from keras_eum._service.labels import Shape

Record = dict[str, Any]


def encoded(value: Any) -> bytes:
    """NaN becomes null."""
    return orjson.dumps(value, default=lambda text: text.decode(errors="replace"))


def as_text(value: Any) -> str:
    return encoded(value).decode()


def as_lists(arrays: Arrays) -> dict[str, Any]:
    return {
        name: (one.astype("int8") if name == "decisions" else one).tolist()
        for name, one in arrays.items()
    }


def by_row(columns: dict[str, list[Any]]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def stacked(records: Sequence[Record]) -> Arrays:
    return {name: np.array([record[name] for record in records]) for name in records[0]}


def shape_of(values: Any) -> Shape:
    return (len(values), *shape_of(values[0] if values else 0)) if type(values) is list else ()
