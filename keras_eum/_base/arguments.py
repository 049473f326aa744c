"""Checks of the plain arguments that several public names share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

CONFIDENCE = 0.95
# Sizes beyond these are slips, and are refused before anything is allocated.
MOST_LABELS, MOST_BATCH_ROWS, MOST_FOLDS, MOST_UNITS, MOST_BINS = 2**22, 2**20, 100, 4096, 10_000
MOST_CLASSES, MOST_ROWS_TIMES_CLASSES = 10_000, 10**8


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}.")
    return value


def integer(name: str, value: Any, *, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise ValueError(f"`{name}` must be an integer{bound}. Received: {name}={value!r}.")
    if int(value) > most:
        raise ValueError(
            f"`{name}` is limited to {most:,}, since more would exhaust time or memory. Received: "
            f"{name}={value!r}. Pass at most that."
        )
    return int(value)


def optional_integer(name: str, value: Any, **limits: float) -> int | None:
    return None if value is None else integer(name, value, **limits)


def number(
    name: str,
    value: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (
        real
        and math.isfinite(value)
        and (least is None or value >= least)
        and (above is None or value > above)
        and (most is None or value <= most)
        and (below is None or value < below)
    ):
        limits = {">=": least, ">": above, "<=": most, "<": below}
        wanted = " and".join(f" {sign} {at}" for sign, at in limits.items() if at is not None)
        raise ValueError(f"`{name}` must be a finite number{wanted}. Received: {name}={value!r}.")
    return float(value)


def check_class_count(name: str, rows: int, classes: int) -> None:
    """Where labels alone say how many classes there are, and each then takes a column."""
    if classes > MOST_CLASSES or rows * classes > MOST_ROWS_TIMES_CLASSES:
        raise ValueError(
            f"`{name}` has too many classes. Received: {classes:,} in {rows:,} rows. The limits "
            f"are {MOST_CLASSES:,} classes, and {MOST_ROWS_TIMES_CLASSES:,} rows times classes. "
            "Number the classes from 0 without gaps, and leave out a marker with `ignore_class`; "
            "or pass a sample of the rows."
        )


def confidence(value: Any) -> float:
    return number("confidence", value, least=0.5, below=1)
