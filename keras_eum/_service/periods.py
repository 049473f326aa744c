"""Spans of time, and the period of a budget that a moment is in."""

import re
from datetime import datetime, tzinfo
from typing import NamedTuple

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_FIRST_MONDAY = 4 * _UNITS["d"]


def seconds_in(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,5})([smhdw])", text)):
        raise ValueError(f"{text!r} is no span of time. Write it as 90s, 15m, 12h, 30d or 2w.")
    return int(found[1]) * _UNITS[found[2]]


class Period(NamedTuple):
    seconds: int
    zone: tzinfo

    def __str__(self) -> str:
        return f"{self.seconds}s in {self.zone}"

    def number(self, moment: float) -> int:
        """Its start, in milliseconds, and so above those of a warm start."""
        ahead = datetime.fromtimestamp(moment, self.zone).utcoffset()
        assert ahead is not None
        wall = int(moment + ahead.total_seconds())
        # The hour that comes twice in autumn has short periods of its own.
        clock = int(moment) if self.seconds <= _UNITS["h"] else wall
        return 1000 * (clock - (wall - _FIRST_MONDAY) % self.seconds)
