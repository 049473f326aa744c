"""Whether a table is sorted by time, and each row's moment if so."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from keras_eum._base.frames import is_pandas
from keras_eum._tables import frames
from keras_eum._tables.unusable import are_sorted, columns_in, is_row_number

# Rows are in order of time if it takes this many values, and follows their places so closely.
_FEWEST_TIMES, _IN_ORDER = 3, 0.95
_REAL_YEARS = np.array(["1901", "2200"], "M8[m]").astype("float64")  # others mark a gap
_UNIX_SECONDS = 6e8, 2.2e9  # 1989 to 2039
_MOST_MARKERS, _MOST_MISTAKES = 3, 0.02


class Order(NamedTuple):
    times: np.ndarray
    column: Any  # that gave them, or None for the index
    form: str  # "date", "day" as in 20240113, or "unix"


def order_of(x: Any, table: Any, kinds: frames.Kinds, y: Any) -> Order | None:
    """Either way round, and with some rows late. A row without a time takes its neighbours'."""
    is_by_label = are_sorted(y, strays=0)
    for times, column, form in chain(_candidates(table, kinds), _of_index(x)):
        known = np.flatnonzero(~np.isnan(times))
        if 2 * len(known) < len(times) or len(np.unique(times[known])) < _FEWEST_TIMES:
            continue
        if is_by_label and form != "date" and is_row_number(times, is_sorted=True):
            continue  # a long id
        ranks = stats.rankdata(times[known])
        in_order = np.sort(ranks)
        if max(np.corrcoef(ranks, [in_order, in_order[::-1]])[0, 1:]) > _IN_ORDER:
            nearest = np.searchsorted(known, np.arange(len(times))).clip(max=len(known) - 1)
            return Order(times[known[nearest]], column, form)
    return None


def check_no_id(order: Order, y: Any, name: Any) -> None:
    """Joined tables that were each sorted by label look like a sensor's log, second by second."""
    if order.form == "unix" and are_sorted(y) and is_row_number(order.times, is_sorted=False):
        where = "The index" if name is None else f"Column {name!r}"
        raise ValueError(
            f"{where} of `X` may be Unix time or an id, and the labels come in a few runs, so it "
            f"matters which. Received: {order.times[0]:.0f}. If it is a time, convert it to "
            "dates, and the latest rows are held out. If it is an id, drop it."
        )


def _candidates(table: Any, kinds: frames.Kinds) -> Iterator[Order]:
    for name in (name for name, kind in kinds.items() if kind.name == "date"):
        yield Order(_minutes(table[name]), name, "date")
    for key, values in columns_in(table).items() if kinds else ():
        if values.dtype == object or not np.fmax.reduce(values) > 1e5:
            continue
        digits = np.floor(np.log10(np.fmax(values, 1))) + 1
        seconds = values / 1000 ** ((digits - 9) // 3).clip(0)
        if _fill(is_day := _are_days(values, digits), values):
            yield Order(np.where(is_day, values, np.nan), key, "day")
        elif _fill(is_unix := _are_unix(seconds), values):
            yield Order(np.where(is_unix, values, np.nan), key, "unix")


def _of_index(x: Any) -> Iterator[Order]:
    for level in range(x.index.nlevels if is_pandas(x) else 0):
        frame = x.index.get_level_values(level).to_frame(index=False, name="index")
        try:
            kinds = frames.kinds_of(frame)
            table = frames.read(frame, kinds)
        except (ValueError, OverflowError):
            continue  # an index may hold anything, since nothing trains on it
        yield from (one._replace(column=None) for one in _candidates(table, kinds))


def _minutes(moments: np.ndarray) -> np.ndarray:
    minutes = moments.astype("M8[m]").astype("float64")
    is_real = (minutes > _REAL_YEARS[0]) & (minutes < _REAL_YEARS[1]) & (minutes != 0)
    return np.where(is_real, minutes, np.nan)


def _are_days(values: np.ndarray, digits: np.ndarray) -> np.ndarray:
    """Such as 202401, 20240113 or 20240113132000."""
    days = np.where(digits == 6, 100 * values + 1, values // 100 ** ((digits - 8) // 2))
    year, month, day = days // 10_000, days // 100 % 100, days % 100
    is_real = (abs(year - 2000) < 100) & (abs(month - 6.5) < 6) & (abs(day - 16) < 16)
    return is_real & (values % 1 == 0)


def _are_unix(seconds: np.ndarray) -> np.ndarray:
    """Prices may be as large, but are round in thousands and not in minutes."""
    fits = (seconds > _UNIX_SECONDS[0]) & (seconds < _UNIX_SECONDS[1])
    return fits & ((seconds[fits] % 1000).any() or not (seconds[fits] % 60).any())


def _fill(is_time: np.ndarray, values: np.ndarray) -> bool:
    """Whether the others are markers of a gap, or a few mistakes."""
    others = len(np.unique(values[~is_time]))
    return bool(is_time.any()) and others <= max(_MOST_MARKERS, _MOST_MISTAKES * len(values))
