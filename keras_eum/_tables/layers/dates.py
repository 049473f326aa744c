"""From ISO text to the parts of a date, in plain operations."""

import math
from collections.abc import Sequence

from keras_eum._base.backend import Tensor, after, tf

PARTS = 14
# In fewer days, a season could only stand for the trend, and would be wrong on all later rows.
FEWEST_DAYS_FOR_SEASONS = 270
_DAY = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME, _SECONDS = r"[T ]([01]\d|2[0-3]):[0-5]\d", r"(:[0-5]\d(\.\d+)?)?"
_OFFSET = r" ?(Z|[-+][01]\d:?[0-5]\d)"
# Release 0.2.0 read nothing beyond the minutes.
LENIENT = f"{_DAY}({_TIME}.*)?"
NAIVE, ZONED = (f"{_DAY}({_TIME}{_SECONDS}{end})?" for end in ("", f"({_OFFSET})?"))
# The minutes since 1970 at which a zone's offset changes, and the offsets around those.
Zone = Sequence[Sequence[int]]


def refuse(is_wrong: Tensor, text: Tensor, words: str) -> Tensor:
    wrong = tf.boolean_mask(text, is_wrong)
    return tf.raw_ops.Assert(condition=tf.size(wrong) == 0, data=[f"{words} Received:", wrong[:1]])


def minutes_of(name: str, text: Tensor, form: str = NAIVE, zone: Zone | None = None) -> Tensor:
    """Since 1970, on the clocks of `zone`. NaN for empty text."""
    text = tf.strings.strip(text)
    given = text != ""
    words = f"Input `{name}` must hold dates such as 2024-03-31 or 2024-03-31T14:05"
    words += ", with or without an offset." if zone else ", without a time zone."
    check = refuse(given & ~tf.strings.regex_full_match(text, form), text, words)
    whole = tf.where(given, after([check], text), "1970-01-01") + "T00:00"
    year, month, day, hour, minute = _numbers(whole, (0, 4), (5, 2), (8, 2), (11, 2), (14, 2))
    # In a year that starts in March, the leap day comes last.
    year -= tf.cast(month <= 2, tf.float64)
    leap_days = year // 4 - year // 100 + year // 400
    days = 365 * year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469
    if form != LENIENT:
        days = after([refuse(_day_of_month(days) != day, text, words)], days)
    minutes = 1440 * days + 60 * hour + minute
    if zone:
        minutes = _on_clocks(after([check], text), minutes, zone)
    return tf.where(given, minutes, math.nan)


def parts_of(minutes: Tensor, first: float, last: float, *, has_seasons: bool = True) -> Tensor:
    """The trend stops at the ends of the training rows, beyond which it is not known."""
    days = minutes / 1440
    turns = [2 * math.pi * days / period for period in (1, 365.2425 if has_seasons else math.inf)]
    waves = [tf.round(1e6 * wave(turn)) / 1e6 for turn in turns for wave in (tf.sin, tf.cos)]
    weekdays = [tf.cast(tf.floor(days) % 7 == day, tf.float64) for day in range(7)]
    trend = tf.where(days < first, tf.constant(first, tf.float64), days)
    trend = tf.where(days > last, tf.constant(last, tf.float64), trend)
    return tf.stack([trend, _day_of_month(tf.floor(days)), days % 1, *waves, *weekdays], axis=1)


def _numbers(text: Tensor, *places: tuple[int, int]) -> list[Tensor]:
    return [tf.strings.to_number(tf.strings.substr(text, *one), tf.float64) for one in places]


def _day_of_month(days: Tensor) -> Tensor:
    of_era = (days + 719_468) % 146_097
    year = (of_era - of_era // 1460 + of_era // 36_524 - of_era // 146_096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    return of_year - (153 * ((5 * of_year + 2) // 153) + 2) // 5 + 1


def _on_clocks(text: Tensor, minutes: Tensor, zone: Zone) -> Tensor:
    """Text without an offset is on them already."""
    has_offset = tf.strings.regex_full_match(text, f"{_DAY}{_TIME}{_SECONDS}{_OFFSET}")
    offset = tf.where(has_offset, tf.strings.regex_replace(text, "Z$", "+0000"), "+0000")
    offset = tf.strings.regex_replace(offset, r"^.*([-+])(\d\d):?(\d\d)$", r"\11\2\3")
    sign, hours, rest = _numbers(offset, (0, 2), (2, 2), (4, 2))
    in_utc = minutes - sign * (60 * hours + rest)
    changes, offsets = (tf.constant(one, tf.float64) for one in ([*zone[0], math.inf], zone[1]))
    own = in_utc + tf.gather(offsets, tf.searchsorted(changes, in_utc, side="right"))
    return tf.where(has_offset & (minutes < 4.2e9), own, minutes)  # the year 9999 is a marker
