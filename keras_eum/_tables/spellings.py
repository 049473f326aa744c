"""Numbers and dates as people write them. A whole column has one way, and a doubt is refused."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from dateutil import parser

_GAPS = {"", "?", "-", "na", "n/a", "nan", "nat", "none", "null", "missing", "unknown", "<na>"}
_GAPS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a spreadsheet's
_TRUTHS = {"true": 1.0, "false": 0.0}
_AROUND = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?(?:[$€£¥] ?)?(?P<rest>.*?)(?: ?[$€£¥])?(?P<share> ?%)?(?(open)\))"
)
_DIGITS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '’][0-9]{{2,3}})*[{group} '’][0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?|[-+]?inf(?:inity)?"
    )
    for mark, group in (".,", ",.")
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?:\d{{4}}(?P<a>[-/.])\d\d?(?P=a)\d\d?"
    r"|(?P<first>\d\d?)(?P<b>[-/.])(?P<second>\d\d?)(?P=b)(?P<year>\d{4}|\d\d)"
    rf"|{_DAY}[-. ]+{_MONTH}[-, ]+\d{{4}}|{_MONTH} {_DAY},? \d{{4}})(?:(?:t|,? )\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_LONGEST = 60


class Unclear(ValueError):
    """Its arguments are the value, and what would be clear."""


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_gap(text: str) -> bool:
    return text.lower() in _GAPS


def number(text: str, mark: str) -> float | None:
    """With that decimal mark."""
    if (truth := _TRUTHS.get(text := text.lower().replace("−", "-"))) is not None:
        return truth
    around = _AROUND.fullmatch(text) if len(text) <= _LONGEST else None
    if not (around and _DIGITS[mark].fullmatch(around["rest"])):
        return None
    size = float(re.sub(rf"[^-+\w{mark}]", "", around["rest"]).replace(",", "."))
    is_negative = around["open"] or around["sign"] == "-"
    return (-size if is_negative else size) / (100 if around["share"] else 1)


def decimal_mark(texts: Iterable[str]) -> str:
    """The one that reads most of them. A point is taken for one unless other values rule it out."""
    marked = [text for text in texts if "," in text or "." in text]
    if not any("," in text for text in marked) and not any(one.count(".") > 1 for one in marked):
        return "."
    points, commas = (sum(number(text, mark) is not None for text in marked) for mark in ".,")
    if points == commas == len(marked):
        raise Unclear(marked[0], "numbers in which a comma is plainly a decimal mark, or is not")
    return "," if commas > points else "."


def is_date(text: str) -> bool:
    found = _DATE.fullmatch(text) if len(text) <= _LONGEST else None
    # As in a version, 1.2.10.
    return bool(found and not (found["b"] == "." and len(found["year"]) == 2 and len(text) < 8))


def day_is_first(texts: Iterable[str]) -> bool | None:
    """Of dates such as 01/02/2024. None if they do not tell."""
    for found in filter(None, map(_DATE.fullmatch, texts)):
        if found["first"] and (int(found["first"]) > 12) != (int(found["second"]) > 12):
            return int(found["first"]) > 12
    return None


def moment(text: str, day_first: bool | None) -> datetime:
    if not (is_date(text) and (found := _DATE.fullmatch(text))):
        raise Unclear(text, "dates, or text such as '2024-03-31'")
    whole = text
    if found["first"]:
        day, month = (int(found[key]) for key in ("first", "second")[:: 1 if day_first else -1])
        if len(found["year"]) == 2 or (day_first is None and day != month):
            raise Unclear(text, "dates that tell day, month and year apart, such as '2024-03-31'")
        whole = f"{found['year']}-{month:02}-{day:02}{text[found.end('year') :]}"
    try:
        return datetime.fromisoformat(whole)
    except ValueError:
        pass
    try:
        if (found["first"] and month > 12) or re.match(r"\d{4}\D(1[3-9]|[2-9]\d)\D", whole):
            raise ValueError  # dateutil would swap it with the day
        # It would also take GMT+3 for three hours behind, as POSIX does.
        return parser.parse(re.sub(r"(?:UTC|GMT)(?=[-+])", "", whole), tzinfos=_offset)
    except (ValueError, OverflowError):
        raise Unclear(text, "real dates in one order, and any zone as an offset") from None


def _offset(name: str | None, seconds: int | None) -> Any:
    if name and seconds is None:  # such as CST, which three zones go by
        raise ValueError
    return seconds
