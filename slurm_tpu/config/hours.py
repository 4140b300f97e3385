"""Hours of the week, written as in `Mon-Fri 08:00-19:00`."""

import re
from collections.abc import Iterable

from slurm_tpu.config.problems import Invalid, quoted

Span = tuple[int, int]  # from and to, in seconds since Monday began; it may end in the next week

_DAY = 86400
_WEEK = 7 * _DAY
_FIRST_MONDAY = 4 * _DAY  # of Unix time
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = r"([0-9]{1,2})(?::([0-5][0-9]))?"
_FORM = re.compile(rf"([a-z, -]*?) *(?:{_TIME} *- *{_TIME})?")
_FIX = "write days, hours or both, as in Mon-Fri 08:00-19:00 or Mon,Wed 22:00-06:00"


def parse(text: str) -> tuple[Span, ...]:
    """One span a day. Hours that pass midnight belong to the day on which they begin."""
    match = _FORM.fullmatch(text[:200].lower().replace("\N{EN DASH}", "-"))
    if not match or len(text) > 200:
        raise Invalid(f"{quoted(text)} is not a time of the week", _FIX)
    start, end = _seconds(match[2] or "0", match[3]), _seconds(match[4] or "24", match[5])
    if start >= _DAY or end > _DAY or start == end:
        raise Invalid(f"{quoted(text)} has no hours between 00:00 and 24:00", _FIX)
    end += _DAY if end < start else 0
    days = _days(match[1]) if match[1] else range(7)
    return tuple((day * _DAY + start, day * _DAY + end) for day in days)


def cover(spans: Iterable[Span], local_time: float) -> bool:
    """Whether a Unix time, with the zone's offset added, is in one of the spans."""
    at = local_time - _FIRST_MONDAY
    return any((at - start) % _WEEK < end - start for start, end in spans)


def _seconds(hours: str, minutes: str | None) -> int:
    return int(hours) * 3600 + int(minutes or 0) * 60


def _days(text: str) -> list[int]:
    days: list[int] = []
    for part in text.strip(", ").split(","):
        first, dash, last = part.partition("-")
        begin, end = _day(first), _day(last if dash else first)
        days += ((begin + step) % 7 for step in range((end - begin) % 7 + 1))
    return days


def _day(text: str) -> int:
    word = text.strip()
    found = [number for number, name in enumerate(_DAYS) if name.startswith(word)]
    if len(found) != 1:
        raise Invalid(f"{quoted(word)} is not a day of the week", _FIX)
    return found[0]
