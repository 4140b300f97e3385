"""A slice's events in words, each with how long it took."""

import re
from collections.abc import Collection, Sequence

from msgspec import Struct, structs

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.words import printable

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
    EventKind.JOB_ENDED: "job {job} ended",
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


class Entry(Struct, frozen=True):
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


def entries(events: Sequence[Event], now: float) -> list[Entry]:
    """The timeline of one slice's events, which are in order."""
    return [_entry(events, at, now) for at in range(len(events)) if not _echoes(events, at)]


def last_wake(timeline: Sequence[Entry]) -> list[Entry]:
    """The entries from the last request on, and before it the WARM that it was made for."""
    starts = [at for at, entry in enumerate(timeline) if entry.event is EventKind.REQUESTED]
    start = starts[-1] if starts else 0
    for_warmth = start > 0 and timeline[start - 1].event is EventKind.WARM
    return list(timeline[start - for_warmth :])


def of_jobs(timeline: Sequence[Entry], jobs: Collection[int]) -> list[Entry]:
    """These jobs' entries, up to each release or WARM: events name the last job until the next."""
    found, released = [], False
    for entry in timeline:
        if entry.event in (EventKind.REQUESTED, EventKind.JOB_STARTED):
            released = False
        elif entry.event is EventKind.WARM and entry.job in jobs and not released:
            found.append(structs.replace(entry, seconds=None, ongoing=False))
            released = True
        if entry.job in jobs and not released:
            found.append(entry)
            released = entry.event is EventKind.RELEASED
    return found


def has_host(slice_name: str, hosts: int, node: str) -> bool:
    """Returns whether a slice of that name, with that many hosts, has the node."""
    asked, first = _NODE.fullmatch(node), _NODE.fullmatch(slice_name)
    if not asked or not first or asked[1] != first[1]:
        return False
    return 0 <= int(asked[2]) - int(first[2]) < max(hosts, 1)


def _echoes(events: Sequence[Event], at: int) -> bool:
    """Whether an earlier event has said as much."""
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
        EventKind.CREATING,
        EventKind.STARTING,
        EventKind.STOPPING,
        EventKind.DELETING,
    )


def _entry(events: Sequence[Event], at: int, now: float) -> Entry:
    event, seconds, ongoing = events[at], None, False
    if event.event in _REMOVALS and event.cause == _last_failure(events, at):
        event = structs.replace(event, cause="")
    if enders := _ENDED_BY.get(event.event):
        later = (events[index] for index in range(at + 1, len(events)))
        end = next((other.time for other in later if other.event in enders), None)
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
    )


def _last_failure(events: Sequence[Event], at: int) -> str:
    earlier = (events[index] for index in range(at - 1, -1, -1))
    return next((each.cause for each in earlier if each.event in _WAKE_OVER), "")


def _had_tpu(events: Sequence[Event], at: int) -> bool:
    """Whether the slice had hosts at that event, rather than only a request for them."""
    earlier = (events[index].event for index in range(at - 1, -1, -1))
    last = next((kind for kind in earlier if kind in (*_ASKED, EventKind.READY)), None)
    return last is not EventKind.CREATE


def _text(event: Event, deletes_tpu: bool) -> str:
    kind = EventKind.DELETE if deletes_tpu else event.event
    words = _WORDS.get(kind, kind.value).format(
        for_job=f", for job {event.job}" if event.job else "",
        job=event.job,
        user=event.user,
        type=event.type,
        tier=event.tier,
        zone=event.zone,
        failure=event.failure,
    )
    return printable(": ".join(filter(None, (words, event.cause))))
