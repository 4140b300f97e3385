"""Hours of the week, written as in `Mon-Fri 08:00-19:00`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from slurm_tpu.config.document import Invalid, quoted

Span = tuple[int, int]  # from and to, in seconds since Monday began; it may end in the next week

_DAY = 86400
_WEEK = 7 * _DAY
_FIRST_MONDAY = 4 * _DAY  # of Unix time
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = r"([0-9]{1,2})(?::([0-5][0-9]))?"
_FORM = rf"([a-z, -]*?) *(?:{_TIME} *- *{_TIME})?"
_FIX = "write days, hours or both, as in Mon-Fri 08:00-19:00 or Mon,Wed 22:00-06:00"


def parse(written: str) -> tuple[Span, ...]:
    """Returns one span for each day. Hours past midnight belong to the day on which they begin."""
    match = re.fullmatch(_FORM, written[:200].lower().replace("\N{EN DASH}", "-"))
    if not match or len(written) > 200:
        raise Invalid(f"{quoted(written)} is not a time of the week", _FIX)
    start, end = _seconds(match[2] or "0", match[3]), _seconds(match[4] or "24", match[5])
    if start >= _DAY or end > _DAY or start == end:
        raise Invalid(f"{quoted(written)} has no hours between 00:00 and 24:00", _FIX)
    end += _DAY if end < start else 0
    days = _days(match[1]) if match[1] else range(7)
    return tuple((day * _DAY + start, day * _DAY + end) for day in days)


def cover(spans: Iterable[Span], local_time: float) -> bool:
    """Returns whether a Unix time, with the time zone's offset added, is in one of the spans."""
    return include(spans, local_time - _FIRST_MONDAY)


def include(spans: Iterable[Span], since_monday: float) -> bool:
    """Returns whether that second of the week is in one of the spans."""
    return any((since_monday - start) % _WEEK < end - start for start, end in spans)


def text(spans: Iterable[Span]) -> str:
    """Returns the spans as the config would have them, or "always" if there are none."""
    days: dict[str, list[int]] = defaultdict(list)
    for start, end in sorted(spans):
        days[f"{_clock(start % _DAY)}-{_clock(end % _DAY or _DAY)}"].append(start // _DAY)
    return "; ".join(f"{_days_text(each)} {times}" for times, each in days.items()) or "always"


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds % 3600 // 60:02}"


def _days_text(days: list[int]) -> str:
    runs = groupby(days, key=lambda day: day - days.index(day))
    names = ([_DAYS[day][:3].title() for day in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in names)


def _seconds(hours: str, minutes: str | None) -> int:
    return int(hours) * 3600 + int(minutes or 0) * 60


def _days(written: str) -> list[int]:
    days: list[int] = []
    for part in written.strip(", ").split(","):
        first, dash, last = part.partition("-")
        begin, end = _day(first), _day(last if dash else first)
        days += ((begin + step) % 7 for step in range((end - begin) % 7 + 1))
    return days


def _day(written: str) -> int:
    word = written.strip()
    found = [number for number, name in enumerate(_DAYS) if name.startswith(word)]
    if len(found) != 1:
        raise Invalid(f"{quoted(word)} is not a day of the week", _FIX)
    return found[0]
