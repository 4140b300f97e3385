"""Putting the ledger in order. Many processes write it, and some events are dated back."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

from slurm_tpu.core.values.events import Event, EventKind

# After one of these, what came before no longer bears on a slice's bill.
_FRESH_STARTS = (EventKind.REGISTERED, EventKind.JOB_STARTED, EventKind.RELEASED)
# Seconds by which the order written may differ from that of the events' times.
_DISORDER = 2 * 3600


class Block(Protocol):
    def events(self, slices: Collection[str] | None = None) -> list[Event]: ...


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
    wanted -= _started_afresh(recent, cutoff)
    while wanted and (older := next(newest_first, None)):
        blocks.append(older.events(wanted))
        wanted -= _started_afresh(blocks[-1], cutoff)
    return [event for events in reversed(blocks) for event in events]


def _started_afresh(events: list[Event], before: float) -> set[str]:
    return {event.slice for event in events if event.event in _FRESH_STARTS and event.time < before}
