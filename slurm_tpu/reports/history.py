"""Reads the part of the event log that a report needs, and turns a slice's events into a timeline.

The log is not in order of time, since some events are dated back to when they happened.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct, structs

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.words import printable

# Seconds by which the order written may differ from that of the events' times.
_DISORDER = 2 * 3600
_NODE = re.compile(r"(.+)-([0-9]{1,9})")
_WAKE_OVER = {
    EventKind.REGISTERED,
    EventKind.FAILED,
    EventKind.RELEASING,
    EventKind.RELEASED,
    EventKind.REQUESTED,
}
_ATTEMPT_OVER = {*_WAKE_OVER, EventKind.READY, EventKind.REFUSED, EventKind.CREATE, EventKind.START}
_REMOVED = {
    EventKind.GONE,
    EventKind.STOPPED,
    EventKind.RELEASED,
    EventKind.CREATE,
    EventKind.START,
    EventKind.DELETE,
}
_ASKED = {EventKind.CREATE, EventKind.START, EventKind.CREATING, EventKind.STARTING}
_REMOVALS = {EventKind.STOP, EventKind.DELETE, EventKind.WITHDRAW}
_TROUBLE = {
    EventKind.FAILED,
    EventKind.PREEMPTED,
    EventKind.TERMINATED,
    EventKind.BROKEN,
    EventKind.REPAIRING,
    EventKind.ORPHANED,
}
_OWN_ENDS = ("COMPLETED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")
_SEEN_WITHIN = 60  # seconds
# The steps that last, and what ends each.
_ENDED_BY = {
    EventKind.REQUESTED: _WAKE_OVER,
    EventKind.CREATE: _ATTEMPT_OVER,
    EventKind.START: _ATTEMPT_OVER,
    EventKind.STAGE: {*_WAKE_OVER, EventKind.STAGE, EventKind.REFUSED},
    EventKind.JOB_STARTED: {
        EventKind.JOB_ENDED,
        EventKind.JOB_STARTED,
        EventKind.RELEASED,
        EventKind.REQUESTED,
    },
    EventKind.REPAIRING: {EventKind.READY, EventKind.FAILED, EventKind.BROKEN, EventKind.GONE},
    EventKind.BENCHED: {EventKind.RETURNED, EventKind.BENCHED, EventKind.REQUESTED},
    EventKind.KEPT: {EventKind.KEPT, EventKind.RETURNED, EventKind.RELEASING, *_REMOVED},
    EventKind.WARM: {
        EventKind.WARM_ENDED,
        EventKind.JOB_STARTED,
        EventKind.FAILED,
        EventKind.RELEASING,
        EventKind.RELEASED,
    },
    EventKind.STOP: _REMOVED,
    EventKind.DELETE: _REMOVED,
    EventKind.WITHDRAW: _REMOVED,
}
_WORDS = {
    EventKind.REQUESTED: "Slurm asked for the slice{for_job}",
    EventKind.CREATE: "create {type} {tier} in {zone}",
    EventKind.START: "start the stopped TPU in {zone}",
    EventKind.REFUSED: "{tier} in {zone} was refused ({failure})",
    EventKind.READY: "the TPU is ready",
    EventKind.STAGE: "",
    EventKind.KEPT: "",
    EventKind.WARM: "kept warm for the next job",
    EventKind.WARM_ENDED: "no longer kept warm",
    EventKind.BENCHED: "its nodes were drained",
    EventKind.RETURNED: "back in service",
    EventKind.ORPHANED: "no longer wanted",
    EventKind.REGISTERED: "every host has registered",
    EventKind.JOB_STARTED: "job {job} of {user} started",
    EventKind.JOB_ENDED: "job {job} ended{outcome}",
    EventKind.EARLIER_FREE: "an earlier capacity entry has room",
    EventKind.EARLIER_FULL: "no earlier capacity entry has room",
    EventKind.CHIP_ERROR: "libtpu reported an error",
    EventKind.IDLE_JOB: "job {job}",
    EventKind.FAILED: "failed ({failure})",
    EventKind.ERROR: "error ({failure})",
    EventKind.STOP: "stop the TPU",
    EventKind.DELETE: "delete the TPU",
    EventKind.WITHDRAW: "cancel the request for a TPU",
    EventKind.STOPPED: "the TPU is stopped",
    EventKind.GONE: "the TPU is gone",
    EventKind.PREEMPTED: "the TPU was preempted",
    EventKind.TERMINATED: "the TPU was terminated",
    EventKind.REPAIRING: "the TPU is in repair",
    EventKind.BROKEN: "the TPU could not be repaired",
    EventKind.UNKNOWN: "the TPU's state is unknown",
}


class Block(Protocol):
    """Some lines of the event log."""

    def events(self, slices: Collection[str] | None = None) -> list[Event]: ...

    def events_of_pools(self, pools: Collection[str]) -> list[Event]: ...


class Segment(Protocol):
    """One file of the event log."""

    def events(self, slices: Collection[str] | None = None) -> list[Event]: ...

    def events_of_jobs(self, ids: Collection[int]) -> list[Event]: ...

    def parts_of(self, leader: int) -> dict[int, str]: ...

    def slices(self) -> dict[str, int]: ...


class Log(Protocol):
    """The whole event log."""

    def read(self) -> Iterable[Event]: ...

    def read_backwards(self) -> Iterator[Block]: ...

    def segments(self) -> Sequence[Segment]: ...


class Entry(Struct, frozen=True):
    """One line of a timeline."""

    time: float
    slice: str
    event: EventKind
    text: str
    seconds: float | None  # how long it took, if it is a step that lasts
    ongoing: bool
    job: int
    zone: str
    tier: str
    failure: str
    state: str = ""  # of a job that has ended


def by_slice(events: Iterable[Event]) -> dict[str, list[Event]]:
    """Returns each slice's events, oldest first, without repeats. Ties stay as written."""
    found: dict[str, dict[Event, None]] = defaultdict(dict)
    for event in events:
        found[event.slice][event] = None
    return {name: sorted(group, key=lambda event: event.time) for name, group in found.items()}


def events_needed(
    since: float, newest_first: Iterator[Block], may_exist: Collection[str], is_complete: bool
) -> list[Event]:
    """Returns the events that a bill for the time from `since` needs, in the order written.

    A TPU may have come up long before. So the slices that `may_exist`, or that have later events,
    are followed further back. Unless that list `is_complete`, so is any slice with recent events.
    """
    cutoff, blocks = since - _DISORDER, []
    for block in newest_first:
        blocks.append(block.events())
        if blocks[-1] and all(event.time < cutoff for event in blocks[-1]):
            break
    recent = [event for events in blocks for event in events]
    wanted = {
        *may_exist,
        *(event.slice for event in recent if event.time >= since or not is_complete),
    }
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
    """Returns the pools that have an event before `since`.

    The `recent` events settle that for a pool in daily use. For any other, the blocks are searched.
    """
    wanted = set(pools) - _pools_before(since, recent) if pools else set()
    while wanted and (block := next(newest_first, None)):
        wanted -= _pools_before(since, block.events_of_pools(wanted))
    return set(pools) - wanted


def around_jobs(ids: Collection[int], segments: Sequence[Segment]) -> list[Event]:
    """Returns the events that these jobs' timelines and bills need, in the order written.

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


def timeline(events: Sequence[Event], now: float) -> list[Entry]:
    """Returns one slice's events, which are in order, as words with how long each took."""
    return [_entry(events, at, now) for at in range(len(events)) if not _is_redundant(events, at)]


def last_wake(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries from the last request on, with any WARM that led to the request."""
    starts = [at for at, entry in enumerate(entries) if entry.event is EventKind.REQUESTED]
    start = starts[-1] if starts else 0
    if start > 0 and entries[start - 1].event is EventKind.WARM:
        start -= 1
    return list(entries[start:])


def as_seen_by(jobs: Collection[int], events: Iterable[Event]) -> list[Event]:
    """Returns a slice's events as if these jobs had had its shared host to themselves."""
    seen = []
    for event in events:
        own = next((job for job in (event.job, *event.beside) if job in jobs), None)
        is_of_one_job = event.one_chip or event.event is EventKind.IDLE_JOB
        if own == event.job or (own is None and not event.one_chip):
            seen.append(event)
        elif own and not is_of_one_job:
            seen.append(structs.replace(event, job=own, job_name=""))
    return seen


def entries_of_jobs(entries: Sequence[Entry], jobs: Collection[int]) -> list[Entry]:
    """Returns these jobs' entries, up to each release, WARM or trouble that came after the job.

    Later entries are left out because events go on naming the last job until the next one comes.
    """
    found, released = [], False
    ended: Entry | None = None
    for entry in entries:
        if entry.event in (EventKind.REQUESTED, EventKind.JOB_STARTED):
            released, ended = False, None
        elif entry.event is EventKind.JOB_ENDED:
            ended = entry
        elif ended and entry.event in _TROUBLE and not _may_have_ended(ended, entry):
            released = True
        elif entry.event is EventKind.WARM and entry.job in jobs and not released:
            found.append(structs.replace(entry, seconds=None, ongoing=False))
            released = True
        if entry.job in jobs and not released:
            found.append(entry)
            released = entry.event is EventKind.RELEASED
    return found


def owned_by(
    user: str, ids: set[int], queued: set[int], events: list[Event]
) -> tuple[set[int], list[Event]]:
    """Returns those of the jobs that are the user's, and the events less any other's of those ids.

    `queued` are known to be the user's. Slurm uses an id again once its counter has wrapped.
    """
    own = queued | {event.job for event in events if event.job in ids and event.user == user}
    return own, [event for event in events if event.job not in own or event.user in ("", user)]


def outcome(state: str, exit_code: str) -> str:
    """Returns words such as `FAILED, with exit status 3`, from Slurm's STATUS:SIGNAL."""
    status, _, signal = exit_code.partition(":")
    if exit_code == "0:1" and state != "FAILED":  # Slurm's own mark on a job that it has ended
        return state
    if signal not in ("", "0"):
        return f"{state}, by signal {signal}"
    has_status = status not in ("", "0") or (status and state == "COMPLETED")
    return f"{state}, with exit status {status}" if has_status else state


def has_host(slice_name: str, hosts: int, node: str) -> bool:
    """Returns whether a slice of that name, with that many hosts, has the node."""
    asked, first = _NODE.fullmatch(node), _NODE.fullmatch(slice_name)
    if not asked or not first or asked[1] != first[1]:
        return False
    return 0 <= int(asked[2]) - int(first[2]) < max(hosts, 1)


def _until_fresh_starts(slices: set[str], segments: Iterable[Segment]) -> Iterator[list[Event]]:
    """Yields each segment's events, leaving out a slice once it has had a fresh start."""
    for segment in segments:
        if not slices:
            return
        events = segment.events(slices)
        slices = slices - {event.slice for event in events if _is_fresh_start(event)}
        yield events


def _is_fresh_start(event: Event) -> bool:
    """Returns whether what came before the event no longer affects its slice's bill."""
    return event.event is EventKind.RELEASED or (
        event.event is EventKind.JOB_STARTED and not event.beside
    )


def _ends_step(step: Event, later: Event) -> bool:
    """Returns whether an event ends a step that lasts. Jobs on a shared host end only their own."""
    is_neighbours = step.one_chip and later.one_chip and later.job != step.job
    goes_on = is_neighbours and (later.event is EventKind.JOB_ENDED or step.job in later.beside)
    return later.event in _ENDED_BY[step.event] and not goes_on


def _may_have_ended(job: Entry, trouble: Entry) -> bool:
    """Returns whether a slice's trouble may be why its job ended, which we may have seen first."""
    return job.state not in _OWN_ENDS and trouble.time <= job.time + _SEEN_WITHIN


def _pools_before(since: float, events: Iterable[Event]) -> set[str]:
    return {event.pool for event in events if event.time < since}


def _started_afresh(events: list[Event]) -> set[str]:
    return {
        event.slice
        for event in events
        if _is_fresh_start(event) or (event.event is EventKind.REGISTERED and event.job)
    }


def _slices_with(kind: EventKind, events: list[Event]) -> set[str]:
    return {event.slice for event in events if event.event is kind}


def _is_redundant(events: Sequence[Event], at: int) -> bool:
    """Returns whether the event at that position adds nothing to those before it."""
    event = events[at]
    if event.event is EventKind.GONE:
        return at > 0 and events[at - 1].event is EventKind.REFUSED
    if event.event is EventKind.WARM:
        earlier = (events[index].event for index in range(at - 1, -1, -1))
        changes = {EventKind.WARM, *_ENDED_BY[EventKind.WARM]}
        return next((kind for kind in earlier if kind in changes), None) is EventKind.WARM
    if event.event is EventKind.STAGE:
        if event.waiting_on or not event.cause:
            return event.waiting_on in (None, WaitingOn.CREATE, WaitingOn.START)
        # Older releases wrote only the words.
        return at > 0 and events[at - 1].event in _ASKED and events[at - 1].time == event.time
    return event.event in (
        EventKind.CHIP_USE,
        EventKind.CREATING,
        EventKind.STARTING,
        EventKind.STOPPING,
        EventKind.DELETING,
    )


def _entry(events: Sequence[Event], at: int, now: float) -> Entry:
    event, seconds, ongoing = events[at], None, False
    if event.event in _REMOVALS and event.cause == _last_failure(events, at):
        event = structs.replace(event, cause="")
    if event.event in _ENDED_BY:
        later = (events[index] for index in range(at + 1, len(events)))
        end = next((other.time for other in later if _ends_step(event, other)), None)
        seconds, ongoing = round((now if end is None else end) - event.time, 3), end is None
    return Entry(
        time=event.time,
        slice=event.slice,
        event=event.event,
        text=_text(event, event.event is EventKind.WITHDRAW and _had_tpu(events, at)),
        seconds=seconds,
        ongoing=ongoing,
        job=event.job,
        zone=event.zone,
        tier=event.tier,
        failure=event.failure,
        state=event.state,
    )


def _last_failure(events: Sequence[Event], at: int) -> str:
    earlier = (events[index] for index in range(at - 1, -1, -1))
    return next((each.cause for each in earlier if each.event in _WAKE_OVER), "")


def _had_tpu(events: Sequence[Event], at: int) -> bool:
    """Returns whether the slice had hosts at that event, rather than only a request for them."""
    earlier = (events[index].event for index in range(at - 1, -1, -1))
    last = next((kind for kind in earlier if kind in (*_ASKED, EventKind.READY)), None)
    return last is not EventKind.CREATE


def _text(event: Event, deletes_tpu: bool) -> str:
    kind = EventKind.DELETE if deletes_tpu else event.event
    words = _WORDS.get(kind, kind.value).format(
        for_job=f", for job {event.job_name or event.job}" if event.job else "",
        job=event.job_name or event.job,
        outcome=f" as {outcome(event.state, event.exit)}" if event.state else "",
        user=event.user,
        type=event.type,
        tier=event.tier,
        zone=event.zone,
        failure=event.failure,
    )
    return printable(": ".join(filter(None, (words, event.cause))))
