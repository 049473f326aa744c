"""The time zone of a date column, on whose clocks all its dates are read."""

import re
from collections import Counter
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

_DAY, _QUARTER_HOUR, _YEARS = 1440, 15, 130


def name_of(moments: list[datetime]) -> str | None:
    """Of moments that all have a zone: its name if they share one, or the commonest offset."""
    names = {getattr(one.tzinfo, "key", getattr(one.tzinfo, "zone", None)) for one in moments}
    if len(names) == 1 and None not in names:
        return names.pop()
    return Counter(one.strftime("%z") for one in moments).most_common(1)[0][0]


def named(zone: Any) -> tzinfo:
    """Release 0.2.0 pickled the zone itself."""
    if isinstance(zone, tzinfo):
        return zone
    if offset := re.fullmatch(r"(?:UTC)?([-+]\d\d:?\d\d)", zone):
        return datetime.strptime(offset[1], "%z").tzinfo or UTC
    return ZoneInfo(zone)


@cache
def offsets(zone: str) -> tuple[list[int], list[int]]:
    """In minutes: when the zone's offset changes after 1970, and what it is between."""
    clock, start = named(zone), datetime(1970, 1, 1, tzinfo=UTC)

    def at(minute: int) -> int:
        offset = (start + timedelta(minutes=minute)).astimezone(clock).utcoffset() or timedelta()
        return round(offset.total_seconds() / 60)

    changes, values = [], [at(0)]
    for end in range(_DAY, 366 * _YEARS * _DAY, _DAY):
        if at(end) != values[-1]:
            day = range(end - _DAY, end + 1, _QUARTER_HOUR)
            changes.append(next(minute for minute in day if at(minute) != values[-1]))
            values.append(at(end))
    return changes, values
