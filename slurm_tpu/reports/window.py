"""The period that a report covers."""

from msgspec import Struct

HOUR = 3600


class Window(Struct, frozen=True):
    since: float
    until: float

    def __contains__(self, time: float) -> bool:
        return self.since <= time < self.until

    def hours(self, start: float, end: float) -> float:
        """How much of the time from `start` to `end` is inside it."""
        return max(0, min(end, self.until) - max(start, self.since)) / HOUR

    def from_(self, time: float) -> "Window":
        """The part of it that is not before `time`, which may be empty."""
        return Window(min(max(self.since, time), self.until), self.until)
