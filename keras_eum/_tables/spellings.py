"""Numbers and dates as people write them. A whole column has one way, and a doubt is refused."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from dateutil import parser

GAPS = {"", "?", "-", "na", "n/a", "nan", "nat", "none", "null", "missing", "unknown", "<na>"}
GAPS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a spreadsheet's
_TRUTHS = {"true": 1.0, "false": 0.0}
_CURRENCY = re.compile(r"(?:[a-z]{0,2}\$|[£¥฿₠-₿])")
_AROUND = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?:{_CURRENCY.pattern} ?)?(?P<rest>.*?)(?P<owed>-)?"
    rf"(?: ?{_CURRENCY.pattern})?(?P<share> ?%)?(?(open)\))"
)
_DIGITS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '’][0-9]{{2,3}})*[{group} '’][0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?|[-+]?inf(?:inity)?"
    )
    for mark, group in (".,", ",.")
}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_MONTH = r"(?:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
_MONTH += r"|oct(?:ober)?|(?:sept?|nov|dec)(?:ember)?)\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DATE = re.compile(
    rf"{_WEEKDAY}{_MONTH} \d\d? [\d:]{{8}} (?:[-+]\d{{4}} )?\d{{4}}"
    rf"|(?:{_WEEKDAY})?(?:\d{{4}}(?P<a>[-/.])(?:\d\d?|{_MONTH})(?P=a)\d\d?"
    r"|(?P<first>\d\d?)(?P<b>[-/.])(?P<second>\d\d?)(?P=b)(?P<year>\d{4}|\d\d)"
    rf"|(?:{_DAY}[-/. ]*{_MONTH}[-/, ]*|{_MONTH} {_DAY},? )(?P<named_year>\d{{4}}|\d\d))"
    r"(?P<clock>(?:t|,? |:| at | - )\d\d?(?:[:.]\d\d.*| ?[ap]m))?"
    r"|(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0[1-9]|1[0-2])/(?:19|20)\d\d"
    rf"|{_MONTH}[- ]\d{{4}}|\d{{8}}(?:t\d{{4,6}}z?| \d\d:[\d:]+)",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"[-+$€£¥]*\d[\d., ]* (\D{1,8})|([A-Z]{3}|Rs\.?) -?[\d.,]+[.,]\d+")
_DOLLARS_WITH_A_POINT = re.compile(r"[-(+−]*(?:US|AU?|CA?|HK|NZ|S)?\$")
_MOST_UNITS, _MANY = 20, 20
_LONGEST = 60
_APART = "dates that tell day, month and year apart, such as '2024-03-31'"
_FIRST_DAY = datetime(2000, 1, 1)  # for a month alone, where dateutil would take today's day


class Unclear(ValueError):
    """Its arguments are the value, and what would be clear."""


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_gap(text: str) -> bool:
    return text.lower() in GAPS


def number(text: str, mark: str) -> float | None:
    """With that decimal mark."""
    if (truth := _TRUTHS.get(text := text.lower().replace("−", "-"))) is not None:
        return truth
    around = _AROUND.fullmatch(text) if len(text) <= _LONGEST else None
    if not (around and _DIGITS[mark].fullmatch(around["rest"])):
        return None
    size = float(re.sub(rf"[^-+\w{mark}]", "", around["rest"]).replace(",", "."))
    is_negative = around["open"] or around["owed"] or around["sign"] == "-"
    return (-size if is_negative else size) / (100 if around["share"] else 1)


def decimal_mark(texts: list[str]) -> str:
    """The one that reads most of them. A point is taken for one unless other values rule it out."""
    marked = [text for text in texts if "," in text or "." in text]
    # Beside 980, one would not write a fraction as 1.250.
    padded = [text for text in marked if text.endswith("0")]
    if padded and len(marked) < len(texts) and all(map(_GROUPED.fullmatch, marked)):
        raise Unclear(padded[0], "numbers in which a point is plainly a decimal mark, or is not")
    if not any("," in text for text in marked) and not any(one.count(".") > 1 for one in marked):
        return "."
    points, commas = (sum(is_number(text, mark) for text in marked) for mark in ".,")
    if points == commas == len(marked):
        # So many fractions would not all have three digits, beside whole numbers in the hundreds.
        hundreds = sum(100 <= (number(text, ".") or 0) < 1000 for text in texts)
        if _DOLLARS_WITH_A_POINT.match(marked[0]) or (hundreds and len(marked) >= _MANY):
            return "."
        raise Unclear(marked[0], "numbers in which a comma is plainly a decimal mark, or is not")
    return "," if commas > points else "."


def in_doubt(texts: list[str]) -> bool:
    """Whether a point may be anything but a decimal mark."""
    try:
        return decimal_mark(texts) != "."
    except Unclear:
        return True


def is_number(text: str, mark: str) -> bool:
    return number(text, mark) is not None


def unit_of(text: str) -> str | None:
    found = _WITH_UNIT.fullmatch(text) if len(text) <= _LONGEST else None
    return (found[1] or found[2]) if found else None


def share_units(texts: list[str]) -> bool:
    """As postcodes such as 1062 AB do not, nor a few streets."""
    units = set(filter(None, map(unit_of, texts)))
    may_be_streets = any(" " in one and one.istitle() for one in units)
    return len(units) <= (1 if may_be_streets else min(_MOST_UNITS, len(texts) / 10))


def check_one_currency(texts: list[str]) -> None:
    by_sign = {sign: text for text in texts for sign in _CURRENCY.findall(text.lower())}
    if len(by_sign) > 1:
        raise Unclear(list(by_sign.values())[1], "amounts in one currency")


def is_date(text: str) -> bool:
    found = _DATE.fullmatch(text) if len(text) <= _LONGEST else None
    # As in a version, 1.2.10.
    return bool(found and not (found["b"] == "." and len(found["year"]) == 2 and len(text) < 8))


def are_seasons(texts: list[str]) -> bool:
    """Such as 2010/11, which only other values tell from a month."""
    found = (re.fullmatch(r"(\d{4})[-/](\d\d)", text) for text in texts)
    return bool(texts) and all(one and (int(one[1]) + 1) % 100 == int(one[2]) for one in found)


def day_is_first(texts: Iterable[str]) -> bool | None:
    """Of dates such as 01/02/2024. None if they do not tell."""
    for found in filter(None, map(_DATE.fullmatch, texts)):
        if found["first"] and (int(found["first"]) > 12) != (int(found["second"]) > 12):
            return int(found["first"]) > 12
    return None


def moment(text: str, day_first: bool | None) -> datetime:
    if not (is_date(text) and (found := _DATE.fullmatch(text))):
        raise Unclear(text, "dates, or text such as '2024-03-31'")
    if len(found["named_year"] or "") == 2:
        raise Unclear(text, _APART)
    whole = text
    if found["clock"]:  # which may be written 13.20
        clock = re.sub(r"^\D+(\d\d?)(?:[:.](\d\d))?(?:[:.](\d\d))?", _with_colons, found["clock"])
        whole = text[: found.start("clock")] + clock
    if found["first"]:
        day, month = (int(found[key]) for key in ("first", "second")[:: 1 if day_first else -1])
        if len(found["year"]) == 2 or (day_first is None and day != month):
            raise Unclear(text, _APART)
        whole = f"{found['year']}-{month:02}-{day:02}{whole[found.end('year') :]}"
    try:
        return datetime.fromisoformat(whole)
    except ValueError:
        pass
    try:
        if (found["first"] and month > 12) or re.match(r"\d{4}\D(1[3-9]|[2-9]\d)\D", whole):
            raise ValueError  # dateutil would swap it with the day
        # It would also take GMT+3 for three hours behind, as POSIX does.
        whole = re.sub(r"(?:UTC|GMT)(?=[-+])", "", whole)
        return parser.parse(whole, default=_FIRST_DAY, tzinfos=_offset)
    except (ValueError, OverflowError):
        raise Unclear(text, "real dates in one order, and any zone as an offset") from None


def _with_colons(found: re.Match[str]) -> str:
    return " " + ":".join(filter(None, found.groups()))


def _offset(name: str | None, seconds: int | None) -> Any:
    if name and seconds is None:  # such as CST, which three zones go by
        raise ValueError
    return seconds
