"""A slice's events as a story: each step in words, with how long it took."""

import re
from collections.abc import Collection, Sequence

from msgspec import Struct

from slurm_tpu.core.acquiring import STARTING
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.text import printable

_NODE = re.compile(r"(.+)-([0-9]{1,9})")
_WAKE_OVER = {Kind.REGISTERED, Kind.FAILED, Kind.RELEASING, Kind.RELEASED, Kind.REQUESTED}
_ATTEMPT_OVER = {*_WAKE_OVER, Kind.READY, Kind.REFUSED, Kind.CREATE, Kind.START}
_REMOVED = {Kind.GONE, Kind.STOPPED, Kind.RELEASED, Kind.CREATE, Kind.START, Kind.DELETE}

# The steps that last, and what ends each.
_ENDED_BY = {
    Kind.REQUESTED: _WAKE_OVER,
    Kind.CREATE: _ATTEMPT_OVER,
    Kind.START: _ATTEMPT_OVER,
    Kind.STAGE: {*_WAKE_OVER, Kind.STAGE, Kind.REFUSED},
    Kind.JOB_STARTED: {Kind.JOB_ENDED, Kind.JOB_STARTED, Kind.RELEASED, Kind.REQUESTED},
    Kind.REPAIRING: {Kind.READY, Kind.FAILED, Kind.BROKEN, Kind.GONE},
    Kind.BENCHED: {Kind.RETURNED, Kind.BENCHED, Kind.REQUESTED},
    Kind.KEPT: {Kind.KEPT, Kind.RETURNED, Kind.RELEASING, *_REMOVED},
    Kind.STOP: _REMOVED,
    Kind.DELETE: _REMOVED,
    Kind.WITHDRAW: _REMOVED,
}
_WORDS = {
    Kind.REQUESTED: "Slurm asked for the slice{for_job}",
    Kind.CREATE: "create {type} {tier} in {zone}",
    Kind.START: "start the stopped TPU in {zone}",
    Kind.REFUSED: "{tier} in {zone} was refused ({failure})",
    Kind.READY: "the TPU is ready",
    Kind.STAGE: "",
    Kind.KEPT: "",
    Kind.REGISTERED: "every host has registered",
    Kind.JOB_STARTED: "job {job} of {user} started",
    Kind.JOB_ENDED: "job {job} ended",
    Kind.FAILED: "failed ({failure})",
    Kind.ERROR: "error ({failure})",
    Kind.STOP: "stop the TPU",
    Kind.DELETE: "delete the TPU",
    Kind.WITHDRAW: "withdraw the queued resource",
    Kind.STOPPED: "the TPU is stopped",
    Kind.GONE: "the TPU is gone",
    Kind.PREEMPTED: "the TPU was preempted",
    Kind.TERMINATED: "the TPU was terminated",
    Kind.REPAIRING: "the TPU is in repair",
    Kind.BROKEN: "the TPU could not be repaired",
    Kind.UNKNOWN: "the TPU's state is unknown",
}


class Entry(Struct, frozen=True):
    time: float
    slice: str
    event: Kind
    text: str
    seconds: float | None  # how long it took, if it is a step that lasts
    ongoing: bool
    job: int
    zone: str
    tier: str
    failure: str


def entries(events: Sequence[Event], now: float) -> list[Entry]:
    """Of one slice's events, in order."""
    return [_entry(events, at, now) for at in range(len(events)) if not _echoes(events, at)]


def last_wake(timeline: Sequence[Entry]) -> list[Entry]:
    starts = [at for at, entry in enumerate(timeline) if entry.event is Kind.REQUESTED]
    return list(timeline[starts[-1] if starts else 0 :])


def of_jobs(timeline: Sequence[Entry], jobs: Collection[int]) -> list[Entry]:
    """Events name the slice's last job until the next comes, so the story ends at the release."""
    story, released = [], False
    for entry in timeline:
        if entry.event in (Kind.REQUESTED, Kind.JOB_STARTED):
            released = False
        if entry.job in jobs and not released:
            story.append(entry)
            released = entry.event is Kind.RELEASED
    return story


def has_host(event: Event, node: str) -> bool:
    """By the event's own account, as the config may have changed since."""
    asked, first = _NODE.fullmatch(node), _NODE.fullmatch(event.slice)
    if not asked or not first or asked[1] != first[1]:
        return False
    return 0 <= int(asked[2]) - int(first[2]) < max(event.hosts, 1)


def _echoes(events: Sequence[Event], at: int) -> bool:
    """The event before it has said as much."""
    event = events[at]
    if event.event is Kind.GONE:
        return at > 0 and events[at - 1].event is Kind.REFUSED
    if event.event is Kind.STAGE:
        return not event.cause or event.cause.startswith(("creating ", STARTING))
    return event.event in (Kind.CREATING, Kind.STARTING, Kind.STOPPING, Kind.DELETING)


def _entry(events: Sequence[Event], at: int, now: float) -> Entry:
    event, seconds, ongoing = events[at], None, False
    if enders := _ENDED_BY.get(event.event):
        later = (events[index] for index in range(at + 1, len(events)))
        end = next((other.time for other in later if other.event in enders), None)
        seconds, ongoing = round((now if end is None else end) - event.time, 3), end is None
    return Entry(
        time=event.time,
        slice=event.slice,
        event=event.event,
        text=_text(event),
        seconds=seconds,
        ongoing=ongoing,
        job=event.job,
        zone=event.zone,
        tier=event.tier,
        failure=event.failure,
    )


def _text(event: Event) -> str:
    words = _WORDS.get(event.event, event.event.value).format(
        for_job=f", for job {event.job}" if event.job else "",
        job=event.job,
        user=event.user,
        type=event.type,
        tier=event.tier,
        zone=event.zone,
        failure=event.failure,
    )
    return printable(": ".join(filter(None, (words, event.cause))))
