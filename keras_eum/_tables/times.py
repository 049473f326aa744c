"""Whether a table is sorted by time, and each row's moment if so."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from keras_eum._base.frames import is_pandas
from keras_eum._tables import frames
from keras_eum._tables.unusable import columns_in

# Rows are in order of time if it takes this many values, and follows their places so closely.
_FEWEST_TIMES, _IN_ORDER = 3, 0.95
_REAL_YEARS = np.array(["1901", "2200"], "M8[m]").astype("float64")  # others mark a gap
_UNIX_SECONDS = 6e8, 2.2e9  # 1989 to 2039
_MOST_MARKERS = 3  # of a gap


class Order(NamedTuple):
    times: np.ndarray | None = None
    column: Any = None  # that gave them


def order_of(x: Any, table: Any, kinds: frames.Kinds, skipped: Sequence[Any]) -> Order:
    """Either way round, and with some rows late. A row without a time takes its neighbours'."""
    for column, times in chain(_candidates(table, kinds), _of_index(x)):
        known = np.flatnonzero(~np.isnan(times))
        if column in skipped or 2 * len(known) < len(times):
            continue
        if len(np.unique(times[known])) < _FEWEST_TIMES:
            continue
        ranks = stats.rankdata(times[known])
        in_order = np.sort(ranks)
        if max(np.corrcoef(ranks, [in_order, in_order[::-1]])[0, 1:]) > _IN_ORDER:
            nearest = np.searchsorted(known, np.arange(len(times))).clip(max=len(known) - 1)
            return Order(times[known[nearest]], column)
    return Order()


def _candidates(table: Any, kinds: frames.Kinds) -> Iterator[tuple[Any, np.ndarray]]:
    yield from ((name, _minutes(table[name])) for name, one in kinds.items() if one.name == "date")
    for key, values in columns_in(table).items() if kinds else ():
        if values.dtype != object and (is_time := _are_times(values)).any():
            yield key, np.where(is_time, values, np.nan)


def _of_index(x: Any) -> Iterator[tuple[None, np.ndarray]]:
    for level in range(x.index.nlevels if is_pandas(x) else 0):
        frame = x.index.get_level_values(level).to_frame(index=False, name="index")
        try:
            kinds = frames.kinds_of(frame)
            table = frames.read(frame, kinds)
        except ValueError:  # an index may hold anything, since nothing trains on it
            continue
        yield from ((None, times) for _, times in _candidates(table, kinds))


def _minutes(moments: np.ndarray) -> np.ndarray:
    minutes = moments.astype("M8[m]").astype("float64")
    is_real = (minutes > _REAL_YEARS[0]) & (minutes < _REAL_YEARS[1]) & (minutes != 0)
    return np.where(is_real, minutes, np.nan)


def _are_times(values: np.ndarray) -> np.ndarray:
    """Numbers such as 202401, 20240113 or 20240113132000, and Unix time in any unit."""
    if not (np.fmax.reduce(values) > 1e5):
        return np.zeros(len(values), bool)
    digits = np.floor(np.log10(np.fmax(values, 1))) + 1
    days = np.where(digits == 6, 100 * values + 1, values // 100 ** ((digits - 8) // 2))
    year, month, day = days // 10_000, days // 100 % 100, days % 100
    is_day = (abs(year - 2000) < 100) & (abs(month - 6.5) < 6) & (abs(day - 16) < 16)
    seconds = values / 1000 ** ((digits - 9) // 3)
    is_unix = (seconds > _UNIX_SECONDS[0]) & (seconds < _UNIX_SECONDS[1])
    # Prices may be as large. They are round in thousands and not in minutes, or go beyond.
    is_unix &= (seconds[is_unix] % 1000).any() or not (seconds[is_unix] % 60).any()
    is_time = (is_day & (values % 1 == 0)) | is_unix
    return is_time & (len(np.unique(values[~is_time])) <= _MOST_MARKERS)
