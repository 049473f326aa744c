"""What each column of a pandas DataFrame is, and its values as the `Columns` layer takes them."""

import numbers
from collections import Counter
from typing import Any

import numpy as np

from keras_eum._base.backend import tf
from keras_eum._base.warn import warn
from keras_eum._rows.fingerprints import has_text_columns
from keras_eum._tables.layers.columns import ISO_DATE, Columns, day_numbers, plain, spaced

# For each column: "number", "code", "date" or "text"; and a date's time zone.
Kinds = dict[str, tuple[str, Any]]

_GAPS = ("", "?", "-", "na", "n/a", "nan", "nat", "none", "null", "missing", "unknown")
_NUMBER_OR_DATE = r"[-+$€£]?[\d,.]+%?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?"
_OFFSET = r".*:\d\d(\.\d+)? ?(Z|[-+]\d\d:?\d\d)"
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")
_DURATIONS, _DATES = ("timedelta64", "timedelta"), ("datetime64", "datetime", "date", "period")
_WORDY = ("Interval", "time", "UUID")
_FEWEST_ROWS_OF_A_VALUE, _MOST_FLAGS = 3, 2000


def kinds_of(frame: Any) -> Kinds:
    """Empty for a frame of plain numbers."""
    if not has_text_columns(frame):
        return {}
    kinds = {name: _kind(name, column) for name, column in _columns(frame).items()}
    # In an otherwise numeric table, text such as "02134" is one of the `features`.
    zero_led = (
        "code" if all(kind in ("number", "code", "digits") for kind in kinds.values()) else "text"
    )
    return {
        name: (zero_led if kind == "digits" else kind, getattr(column.dtype, "tz", None))
        for (name, kind), column in zip(kinds.items(), _columns(frame).values(), strict=True)
    }


def as_numeric(frame: Any) -> Any:
    """The same frame, with numbers in place of any text and categories."""
    if not has_text_columns(frame):
        return frame
    frame = frame.copy()
    for place, (name, column) in enumerate(frame.items()):
        frame.isetitem(place, _numbers(name, column))
    return frame


def read(frame: Any, kinds: Kinds) -> dict[str, np.ndarray]:
    """Float64 numbers with NaN for a gap, and text, also for dates, with "" for a gap."""
    columns = _columns(frame) if hasattr(frame, "iloc") else {}
    if lacking := [name for name in kinds if name not in columns]:
        raise ValueError(
            f"`X` must be a DataFrame with the columns of `fit`. Received: a "
            f"{type(frame).__name__} without {lacking[:10]}. Add them, with gaps if need be."
        )
    if not len(frame):
        raise ValueError("`X` has no rows. Pass at least one.")
    readers = {"number": _numbers, "code": _numbers, "text": _text}
    return {
        name: _dates(name, columns[name], zone)
        if kind == "date"
        else readers[kind](name, columns[name])
        for name, (kind, zone) in kinds.items()
    }


def fitted_columns(table: dict[str, np.ndarray], kinds: Kinds) -> Columns:
    def named(*wanted: str) -> list[str]:
        return [name for name, (kind, _) in kinds.items() if kind in wanted]

    days = {name: day_numbers(name, table[name])[0].numpy() for name in named("date")}
    counts, words = {}, {}
    for name in named("text"):
        counts[name] = Counter(map(bytes.decode, plain(table[name]).numpy()))
        given = {value: rows for value, rows in counts[name].items() if value}
        rare = [value for value, rows in given.items() if rows < _FEWEST_ROWS_OF_A_VALUE]
        if sum(map(given.__getitem__, rare)) > sum(given.values()) / 2:
            if sum(" " in value for value in rare) > len(rare) / 2:
                words[name] = _word_counts(counts.pop(name))
            else:
                warn(
                    f"Column {name!r} of `X` is text whose values are mostly too rare to learn "
                    f"from, such as {rare[0]!r}. Drop it if it holds ids; convert numbers with "
                    "pandas.to_numeric, and dates with pandas.to_datetime."
                )
    layer = Columns(
        numbers=named("number", "code"),
        dates=[(name, np.nanmin(one), np.nanmax(one)) for name, one in days.items()],
        categories=commonest(counts),
        words=commonest(words),
    )
    if not layer.width:
        raise ValueError(f"No column of `X` has a value that recurs: {list(kinds)}. Add others.")
    return layer


def commonest(counts: dict[Any, Counter[Any]]) -> list[tuple[Any, list[Any]]]:
    """For each column, its values among the commonest of all columns."""
    pairs = Counter({(key, v): n for key, own in counts.items() for v, n in own.items()})
    kept: dict[Any, list[Any]] = {}
    for (key, value), rows in pairs.most_common(_MOST_FLAGS):
        if rows >= _FEWEST_ROWS_OF_A_VALUE:
            kept.setdefault(key, []).append(value)
    return list(kept.items())


def _word_counts(texts: Counter[str]) -> Counter[str]:
    rows = spaced(tf.constant(list(texts))).numpy()
    return Counter(word for row in rows for word in dict.fromkeys(row.decode().split()))


def _columns(frame: Any) -> dict[str, Any]:
    names = Counter(map(str, frame.columns))
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"`X` has several columns called {twice[0]!r}. Rename them.")
    return {str(name): column for name, column in frame.items()}


def _inferred(column: Any) -> str:
    import pandas as pd

    values = column.dropna()
    values = values.astype(object) if column.dtype.name == "category" else values
    return pd.api.types.infer_dtype(values) if len(values) else "empty"


def _kind(name: str, column: Any) -> str:
    inferred, is_category = _inferred(column), column.dtype.name == "category"
    if inferred in (*_NUMBERS, *_DURATIONS):
        return "code" if is_category else "number"
    if inferred in _DATES:
        return "date"
    values = _given(name, column.drop_duplicates()).dropna()
    if len(values) and values.str.fullmatch(ISO_DATE).all():
        return "date"
    if _parsed(values).isna().any():
        if (
            not is_category
            and len(values) > 10
            and values.str.fullmatch(_NUMBER_OR_DATE).mean() > 0.9
        ):
            odd = values[_parsed(values).isna() & ~values.str.fullmatch(ISO_DATE)]
            example = (odd if len(odd) else values).iloc[0]
            warn(
                f"Column {name!r} of `X` looks like numbers or dates, but holds {example!r}, "
                "so its values are taken as unordered categories. Convert it with "
                "pandas.to_numeric or pandas.to_datetime, or give it the dtype 'category'."
            )
        return "text"
    return "digits" if values.str.match(r"0\d").any() or is_category else "number"


def _parsed(text: Any) -> Any:
    import pandas as pd

    return pd.to_numeric(text, errors="coerce")


def _given(name: str, column: Any) -> Any:
    """The column as trimmed text, with NaN for the usual ways to write a gap."""
    import pandas as pd

    text = pd.Series(_text(name, column), dtype=object).str.strip()
    return text.mask(text.str.lower().isin(_GAPS))


def _text(name: str, column: Any) -> np.ndarray:
    values = np.where(column.isna(), "", column.astype(object))
    if _inferred(column) in ("string", "empty"):
        return values
    return np.array([_word(name, value) for value in values], dtype=object)


def _word(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():  # pandas makes 7.0 of 7 beside a gap
        return str(int(value))
    if isinstance(value, complex) or not (
        isinstance(value, str | np.bool_ | numbers.Number) or type(value).__name__ in _WORDY
    ):
        raise _unusable(name, "numbers, text, categories, booleans or dates", value)
    return str(value)


def _numbers(name: str, column: Any) -> np.ndarray:
    import pandas as pd

    inferred = _inferred(column)
    if inferred in _DURATIONS:
        column = pd.to_timedelta(column).dt.total_seconds()
    elif inferred not in _NUMBERS:
        text = _given(name, column)
        column = _parsed(text)
        if (wrong := text[column.isna() & text.notna()]).size:
            raise _unusable(name, "numbers", wrong.iloc[0])
    elif column.dtype.kind not in "biuf":
        column = column.astype(object).where(column.notna(), np.nan)
    values = column.to_numpy("float64", na_value=np.nan)
    if np.isinf(values).any():
        raise _unusable(name, "finite numbers", values[np.isinf(values)][0].item())
    return values


def _dates(name: str, column: Any, zone: Any) -> np.ndarray:
    """The time on the clocks of `zone`, or as it is written."""
    import pandas as pd

    inferred = _inferred(column)
    if inferred in _DATES:
        column = column.dt.start_time if inferred == "period" else column
        column = column.astype(str).where(column.notna())
    text = _given(name, column).fillna("")
    if (wrong := text[~text.str.fullmatch(f"({ISO_DATE})?")]).size:
        raise _unusable(name, "dates, or text such as '2024-03-31'", wrong.iloc[0])
    if zone is not None and (zoned := text.str.fullmatch(_OFFSET)).any():
        moments = pd.to_datetime(text[zoned], utc=True, format="ISO8601")
        text[zoned] = moments.dt.tz_convert(zone).astype(str)
    return text.to_numpy(object)


def _unusable(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} of `X` must hold {wanted}. Received: {value!r:.80}. Convert the "
        "column, or drop it."
    )
