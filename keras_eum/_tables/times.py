"""Whether a table is sorted by time, and each row's moment if so."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_eum._base.frames import is_pandas
from keras_eum._tables.frames import Kinds
from keras_eum._tables.unusable import columns_in

# Rows are in order of time if it takes this many values, and follows their places so closely.
_FEWEST_TIMES, _IN_ORDER = 3, 0.95
_REAL_YEARS = np.array(["1901", "2200"], "M8[m]").astype("float64")  # others mark a gap
_UNIX_SECONDS = 6e8, 2.2e9  # 1989 to 2039


def times_in_order(x: Any, table: Any, kinds: Kinds, unused: Sequence[Any]) -> np.ndarray | None:
    """Either way round, and with some rows late. A row without a time takes its neighbours'."""
    for times in _candidates(x, table, kinds, unused):
        known = np.flatnonzero(~np.isnan(times))
        if 2 * len(known) < len(times) or len(np.unique(times[known])) < _FEWEST_TIMES:
            continue
        ranks = stats.rankdata(times[known])
        in_order = np.sort(ranks)
        if max(np.corrcoef(ranks, [in_order, in_order[::-1]])[0, 1:]) > _IN_ORDER:
            return times[
                known[np.searchsorted(known, np.arange(len(times))).clip(max=len(known) - 1)]
            ]
    return None


def _candidates(x: Any, table: Any, kinds: Kinds, unused: Sequence[Any]) -> Iterator[np.ndarray]:
    columns = columns_in(table) if kinds else {}
    yield from (_minutes(table[name]) for name, kind in kinds.items() if kind.name == "date")
    if is_pandas(x) and x.index.dtype.kind == "M":
        yield _minutes(x.index.to_numpy("M8[ms]"))
    for key, values in columns.items():
        if key not in unused and values.dtype != object and (is_time := _are_times(values)).any():
            yield np.where(is_time, values, np.nan)


def _minutes(moments: np.ndarray) -> np.ndarray:
    minutes = moments.astype("M8[m]").astype("float64")
    is_real = (minutes > _REAL_YEARS[0]) & (minutes < _REAL_YEARS[1]) & (minutes != 0)
    return np.where(is_real, minutes, np.nan)


def _are_times(values: np.ndarray) -> np.ndarray:
    """Numbers such as 20240113 or 202401, and Unix seconds or milliseconds."""
    days = np.where(values < 1e6, 100 * values + 1, values)
    year, month, day = days // 10_000, days // 100 % 100, days % 100
    is_day = (
        (abs(year - 2000) < 100) & (abs(month - 6.5) < 6) & (abs(day - 16) < 16) & (day % 1 == 0)
    )
    seconds = np.where(values > 1e11, values / 1000, values)
    return is_day | ((seconds > _UNIX_SECONDS[0]) & (seconds < _UNIX_SECONDS[1]))
