"""Putting the event log in order. Many processes write it, and some events are dated back."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

from slurm_tpu.core.model.events import Event, EventKind

# After one of these, what came before no longer bears on a slice's bill.
_FRESH_STARTS = (EventKind.JOB_STARTED, EventKind.RELEASED)
# Seconds by which the order written may differ from that of the events' times.
_DISORDER = 2 * 3600


class Block(Protocol):
    """Some lines of the event log."""

    def events(self, slices: Collection[str] | None = None) -> list[Event]: ...

    def events_of_pools(self, pools: Collection[str]) -> list[Event]: ...


class Segment(Protocol):
    """One file of the event log."""

    def events(self, slices: Collection[str] | None = None) -> list[Event]: ...

    def events_of_jobs(self, ids: Collection[int]) -> list[Event]: ...

    def slices(self) -> dict[str, int]: ...


def by_slice(events: Iterable[Event]) -> dict[str, list[Event]]:
    """Each slice's events, oldest first, once each. Those of one instant stay as written."""
    found: dict[str, dict[Event, None]] = defaultdict(dict)
    for event in events:
        found[event.slice][event] = None
    return {name: sorted(group, key=lambda event: event.time) for name, group in found.items()}


def bearing_on(
    since: float, newest_first: Iterator[Block], may_exist: Collection[str], sure: bool
) -> list[Event]:
    """The events that bear on the time from `since`, in the order written.

    A TPU may have come up long before. So the slices that `may_exist`, or that have later events,
    are followed further back. Unless that list is `sure`, so is any slice with recent events.
    """
    cutoff, blocks = since - _DISORDER, []
    for block in newest_first:
        blocks.append(block.events())
        if blocks[-1] and all(event.time < cutoff for event in blocks[-1]):
            break
    recent = [event for events in blocks for event in events]
    wanted = {*may_exist, *(event.slice for event in recent if event.time >= since or not sure)}
    newer = [event for event in recent if event.time < cutoff]
    wanted -= _started_afresh(newer)
    registered: set[str] = set()
    while wanted and (older := next(newest_first, None)):
        blocks.append(older.events(wanted))
        # A wake for no job may be for keep_warm. WARM is then at most a block before its request.
        registered |= _slices_with(EventKind.REGISTERED, newer)
        wanted -= registered & _slices_with(EventKind.REQUESTED, newer)
        newer = [event for event in blocks[-1] if event.time < cutoff]
        wanted -= _started_afresh(newer)
    return [event for events in reversed(blocks) for event in events]


def pools_older_than(
    since: float, pools: Collection[str], recent: Iterable[Event], newest_first: Iterator[Block]
) -> set[str]:
    """The pools that have an event before `since`.

    The `recent` events settle that for a pool in daily use. For any other, the blocks are searched.
    """
    wanted = set(pools) - _pools_before(since, recent) if pools else set()
    while wanted and (block := next(newest_first, None)):
        wanted -= _pools_before(since, block.events_of_pools(wanted))
    return set(pools) - wanted


def around_jobs(ids: Collection[int], segments: Sequence[Segment]) -> list[Event]:
    """Returns the events that bear on these jobs' timelines and bills, in the order written.

    They are those of the jobs' slices, from a fresh start before the jobs until one after them.
    """
    named = {at: {e.slice for e in each.events_of_jobs(ids)} for at, each in enumerate(segments)}
    places = [at for at, names in named.items() if names]
    if not places:
        return []
    slices, start, end = set[str]().union(*named.values()), places[0], places[-1] + 1
    parts = [
        *reversed(list(_until_fresh_starts(slices, reversed(segments[:start])))),
        *(segment.events(slices) for segment in segments[start:end]),
        *_until_fresh_starts(slices, segments[end:]),
    ]
    return [event for events in parts for event in events]


def _until_fresh_starts(slices: set[str], segments: Iterable[Segment]) -> Iterator[list[Event]]:
    """Yields each segment's events, of those slices that no segment so far has started afresh."""
    for segment in segments:
        if not slices:
            return
        events = segment.events(slices)
        slices = slices - {event.slice for event in events if event.event in _FRESH_STARTS}
        yield events


def _pools_before(since: float, events: Iterable[Event]) -> set[str]:
    return {event.pool for event in events if event.time < since}


def _started_afresh(events: list[Event]) -> set[str]:
    return {
        event.slice
        for event in events
        if event.event in _FRESH_STARTS or (event.event is EventKind.REGISTERED and event.job)
    }


def _slices_with(kind: EventKind, events: list[Event]) -> set[str]:
    return {event.slice for event in events if event.event is kind}
