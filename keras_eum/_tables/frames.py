"""What each column of a table is, and its values as the `Columns` layer takes them."""

import numbers
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from keras_eum._base.frames import as_floats, columns_of, holds_numbers, is_frame, names_of
from keras_eum._rows.arrays import is_gap
from keras_eum._tables import spellings, zones
from keras_eum._tables.layers.dates import LENIENT
from keras_eum._tables.spellings import Unclear

_CATEGORIES = nw.Categorical, nw.Enum
_WORDY = ("Interval", "time", "UUID")
_SIGN = re.compile(r"[^\w.+-]")  # such as $, % or a comma
_EXACT_DIGITS = 15  # in a float64
# With this share of numbers or dates among its values, a column's others are mistakes.
_MOSTLY, _FEWEST_VALUES = 0.9, 10
_MOST_MEASURES = 50


class Kind(NamedTuple):
    """Release 0.2.0 stored the first two."""

    name: str  # "number", "code", "date" or "text"
    zone: Any = None
    is_strict: bool = False
    decimal_mark: str | None = None  # these two as the training text had them
    day_is_first: bool | None = None
    largest_share: float | None = None  # of those that were written with %
    has_separators: bool = False  # beyond a decimal point


Kinds = dict[str, Kind]


def kinds_from(stored: dict[str, Any] | None) -> Kinds:
    return {name: Kind(*kind) for name, kind in (stored or {}).items()}


def kinds_of(frame: Any) -> Kinds:
    kinds = {}
    for name, series in columns_of(frame).items():
        with _named(name, may_be_names=series.dtype not in _CATEGORIES):
            kinds[name] = _Column(series).kind()._replace(is_strict=True)
    # In an otherwise numeric table, text such as "02134" is one of the `features`.
    is_numeric = all(one.name in ("number", "code", "digits") for one in kinds.values())
    digits = Kind("code" if is_numeric else "text", is_strict=True)
    return {name: digits if one.name == "digits" else one for name, one in kinds.items()}


def needs_names(kinds: Kinds) -> bool:
    """Whether new rows cannot be read as one matrix, without these."""
    return any(
        one.name in ("date", "text") or one.has_separators or one.largest_share
        for one in kinds.values()
    )


def as_numeric(frame: Any) -> np.ndarray:
    return np.column_stack(
        list(read(frame, dict.fromkeys(names_of(frame), Kind("number"))).values())
    )


def read(frame: Any, kinds: Kinds) -> dict[str, np.ndarray]:
    """Float64 numbers with NaN for a gap, and text, also for dates, with "" for a gap."""
    columns: Any = (
        frame if isinstance(frame, dict) else columns_of(frame) if is_frame(frame) else {}
    )
    if lacking := [name for name in kinds if name not in columns]:
        others = [name for name in columns if name not in kinds]
        raise ValueError(
            f"`X` must be a DataFrame with the columns of `fit`. Received: a "
            f"{type(frame).__name__} without {lacking[:10]}, and with {others[:10]}. Rename "
            "those that differ in case or spaces, and add the others."
        )
    if not columns or not len(next(iter(columns.values()))):
        raise ValueError("`X` has no rows. Pass at least one.")
    table = {}
    for name, kind in kinds.items():
        with _named(name):
            column = _Column(columns[name])
            table[name] = {"date": column.dates, "text": column.text}.get(
                kind.name, column.numbers
            )(kind)
    return table


def holds_text(frame: Any, name: str) -> bool:
    column = _Column(frame[name] if isinstance(frame, dict) else columns_of(frame)[name])
    return not column.is_numeric and any(isinstance(one, str) for one in column.distinct)


class _Column:
    """Unless it holds plain numbers, each distinct value is read once."""

    def __init__(self, values: nw.Series | np.ndarray) -> None:
        self._values = values = np.ravel(values) if isinstance(values, np.ndarray) else values
        if isinstance(values, np.ndarray):
            self.is_numeric, self._is_category = values.dtype.kind in "biuf", False
        else:
            self.is_numeric = holds_numbers(values)
            self._is_category = values.dtype in _CATEGORIES

    def kind(self) -> Kind:
        if self.is_numeric:
            is_long = (abs(self._floats()) > 2**53).any() and isinstance(self.distinct[0] or 0, int)
            # Nanoseconds are as long as ids, but round.
            is_id = is_long and self._recurs() and any((one or 0) % 1000 for one in self.distinct)
            return Kind("text" if is_id else "number")
        typed = [one for one in self.distinct if not (one is None or isinstance(one, str))]
        if spellings.are_seasons(self._texts):
            return Kind("text")
        if any(isinstance(one, datetime) for one in typed) or self._spells_dates():
            return self._date_kind()
        if any(type(one).__name__ in _WORDY for one in typed):
            return Kind("text")
        readings = (partial(spellings.is_number, mark=one) for one in ".,")
        if not any(self._mostly(one, typed, wholly=self._is_category) for one in readings):
            self._check_no_unit()
            return Kind("text")
        are_codes = self._is_category and not any(map(_SIGN.search, self._texts))
        are_names = spellings.in_doubt(self._texts) if are_codes else self._is_a_few_names
        if are_names:
            return Kind("text")
        return self._number_kind(typed, are_codes)

    def _number_kind(self, typed: list[Any], are_codes: bool) -> Kind:
        mark = spellings.decimal_mark(self._texts)
        whole = [str(one) for one in typed if isinstance(one, int)]
        whole += [text for text in self._texts if text.isascii() and text.isdigit()]
        is_long = any(len(one) > _EXACT_DIGITS for one in whole) and self._recurs()
        is_padded = any(re.match(r"0\d", one) for one in whole)
        codes = set(self._texts if are_codes else whole if is_padded else ())
        # Such as "01" and "1", or "250.1" and "250.10".
        if is_long or len({spellings.number(one, mark) for one in codes}) < len(codes):
            return Kind("text")
        if codes:
            return Kind("digits")
        has_marks = any("," in text or "." in text for text in self._texts)
        shares = (abs(spellings.number(one, mark) or 0) for one in self._texts if "%" in one)
        return Kind(
            "code" if are_codes else "number",
            decimal_mark=mark if has_marks else None,
            largest_share=max(shares, default=None),
            has_separators=mark == "," or any("," in text for text in self._texts),
        )

    def _check_no_unit(self) -> None:
        """With few values, such as "36 months", they do as categories."""
        is_measured = len(self._texts) > _MOST_MEASURES and not self._is_category
        if is_measured and self._mostly(spellings.unit_of) and spellings.share_units(self._texts):
            raise Unclear(next(filter(spellings.unit_of, self._texts)), "numbers without a unit")

    def numbers(self, kind: Kind) -> np.ndarray:
        if self.is_numeric:
            values = self._floats()
        else:
            mark = self._mark(kind.decimal_mark)
            spellings.check_one_currency(self._texts)
            values = self._each(lambda one: _number(one, mark), np.nan, "float64")
        if np.isinf(values).any():
            raise Unclear(values[np.isinf(values)][0].item(), "finite numbers")
        if kind.largest_share:
            for place in np.flatnonzero(abs(values) > max(1, kind.largest_share)):
                if "%" not in str(given := self.distinct[self._factors[1][place]]):
                    raise Unclear(given, "shares, as '12%' or 0.12, since some had a % sign")
        return values

    def text(self, kind: Kind) -> np.ndarray:
        def word(value: Any) -> str:
            if isinstance(value, str):
                return unicodedata.normalize("NFC", value) if kind.is_strict else value
            if (
                isinstance(value, float) and value.is_integer()
            ):  # pandas makes 7.0 of 7 beside a gap
                return str(int(value))
            return str(value)

        return self._each(word, "", object)

    def dates(self, kind: Kind) -> np.ndarray:
        """On the clocks of the kind's zone."""
        if (order := kind.day_is_first) is None:
            order = spellings.day_is_first(self._texts)
        clock = kind.zone and zones.named(kind.zone)

        def written(value: Any) -> str:
            # Release 0.2.0 trained on the text up to the minutes, and took 01:20 PM for 01:20.
            if not (kind.is_strict or clock) and re.fullmatch(LENIENT, str(value).strip()):
                return str(value)
            if (found := _moment(value, order)) is None:
                return ""
            if found.tzinfo and clock is None and kind.is_strict:
                raise Unclear(
                    value, "dates without a time zone, as its others are, or were in `fit`"
                )
            if found.tzinfo and clock and 1 < found.year < 9999:  # which are markers, and overflow
                found = found.astimezone(clock)
            return found.replace(tzinfo=None).isoformat(timespec="minutes")

        return self._each(written, "", object)

    @cached_property
    def distinct(self) -> list[Any]:
        """Text, numbers, durations and moments, with None for a gap."""
        return list(map(_basic, self._factors[0]))

    @cached_property
    def _factors(self) -> tuple[list[Any], np.ndarray]:
        values: Any = self._values
        if isinstance(values, np.ndarray):
            is_time = values.dtype.kind in "Mm"
            values = (values.astype(f"{values.dtype.kind}8[us]") if is_time else values).tolist()
        else:
            values = values.to_list()
        numbered: dict[Any, int] = {}
        try:
            places = [numbered.setdefault(one, len(numbered)) for one in values]
        except TypeError:
            raise _unusable(next(one for one in values if not one.__hash__)) from None
        return list(numbered), np.array(places, int)

    @cached_property
    def _texts(self) -> list[str]:
        tidied = (spellings.tidy(one) for one in self.distinct if isinstance(one, str))
        return [text for text in tidied if not spellings.is_gap(text)]

    @property
    def _is_a_few_names(self) -> bool:
        """Many dates or amounts are categorical only to save memory."""
        return self._is_category and len(self._texts) <= _MOST_MEASURES

    def _floats(self) -> np.ndarray:
        values = self._values
        return values.astype("float64") if isinstance(values, np.ndarray) else as_floats(values)

    def _each(self, read: Any, gap: Any, dtype: Any) -> np.ndarray:
        found = [gap if one is None else read(one) for one in self.distinct]
        return np.array(found, dtype)[self._factors[1]]

    def _recurs(self) -> bool:
        return 2 * len(self._factors[0]) < len(self._values)

    def _spells_dates(self) -> bool:
        return bool(self._texts) and self._mostly(spellings.is_date, wholly=self._is_a_few_names)

    def _mostly(self, fits: Any, others: Any = (), *, wholly: bool = False) -> bool:
        """Whether the texts fit, or so many that the rest must be refused. `others` do."""
        count = len(self._texts) + len(others)
        most = 0 if wholly or count <= _FEWEST_VALUES else (1 - _MOSTLY) * count
        misfits = accumulate(0 if fits(text) else 1 for text in self._texts)
        return all(so_far <= most for so_far in misfits)

    def _mark(self, trained: str | None) -> str:
        """New rows may be written in the other way, if they leave no doubt."""
        if trained and all(spellings.is_number(text, trained) for text in self._texts):
            return trained
        return spellings.decimal_mark(self._texts)

    def _date_kind(self) -> Kind:
        order = spellings.day_is_first(self._texts)
        try:
            moments = [found for one in self.distinct if (found := _moment(one, order))]
        except Unclear:
            if self._is_a_few_names:
                return Kind("text")
            raise
        zoned = [one for one in moments if one.tzinfo]
        is_zoned = 2 * len(zoned) > len(moments)
        return Kind("date", zones.name_of(zoned) if is_zoned else None, day_is_first=order)


def _basic(value: Any) -> Any:
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, tuple | complex):
        raise _unusable(value)
    if is_gap(value):
        return None
    if isinstance(value, numbers.Number | timedelta | datetime) or type(value).__name__ in _WORDY:
        return value
    if isinstance(value, date):
        return datetime.combine(value, time())
    if isinstance(value, np.datetime64):
        return value.astype("M8[us]").item()
    if type(value).__name__ == "Period":
        return value.start_time
    raise _unusable(value)


def _number(value: Any, mark: str) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Number):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, str) and spellings.is_gap(text := spellings.tidy(value)):
        return np.nan
    if not isinstance(value, str) or (found := spellings.number(text, mark)) is None:
        raise Unclear(value, "numbers")
    return found


def _moment(value: Any, day_first: bool | None) -> datetime | None:
    if value is None or isinstance(value, datetime):
        return value
    text = spellings.tidy(str(value))
    return None if spellings.is_gap(text) else spellings.moment(text, day_first)


def _unusable(value: Any) -> Unclear:
    return Unclear(value, "numbers, text, categories, booleans or dates")


@contextmanager
def _named(name: str, *, may_be_names: bool = True) -> Iterator[None]:
    try:
        yield
    except Unclear as error:
        value, wanted = error.args
        otherwise = " If its values are names, make it categorical." if may_be_names else ""
        raise ValueError(
            f"Column {name!r} of `X` must hold {wanted}. Received: {value!r:.80}. Mend that row, "
            f"or convert or drop the column.{otherwise}"
        ) from None
