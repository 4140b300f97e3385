"""The running counts behind the Prometheus counters. Losing them is a counter reset."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct, field

from slurm_tpu.core.values.events import Event, EventKind
from slurm_tpu.reports.usage import times_to_ready

READY_BOUNDS = (15, 30, 60, 120, 180, 300, 450, 600, 900, 1200, 1800, 3600)
COUNTED = (EventKind.FAILED, EventKind.REFUSED, EventKind.ERROR)


class ReadyHistogram(Struct):
    """How many times to ready fell in each bucket. The last has no upper bound."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(READY_BOUNDS) + 1))
    seconds: float = 0


class Counters(Struct):
    troubles: dict[EventKind, dict[str, dict[str, int]]] = {}  # by kind, nodeset and class
    orphans: dict[str, int] = {}  # by nodeset
    waits: dict[str, ReadyHistogram] = {}  # by nodeset
    asked: dict[str, float] = {}  # wakes under way, by slice

    def add(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.event in COUNTED:
                classes = self.troubles.setdefault(event.event, {}).setdefault(event.nodeset, {})
                classes[event.failure] = classes.get(event.failure, 0) + 1
            elif event.event is EventKind.ORPHANED:
                self.orphans[event.nodeset] = self.orphans.get(event.nodeset, 0) + 1
        for event, wait in times_to_ready(events, self.asked):
            waits = self.waits.setdefault(event.nodeset, ReadyHistogram())
            waits.counts[bisect_left(READY_BOUNDS, wait)] += 1
            waits.seconds += max(wait, 0)
