"""From a slice's events to the periods for which `keep_warm` pays, rather than a job."""

from collections.abc import Iterable, Iterator
from math import inf

from slurm_tpu.core.values.events import Event, EventKind

Period = tuple[float, float]

_UP = (EventKind.READY, EventKind.REGISTERED, EventKind.JOB_STARTED)
_STILL_WAKING = (EventKind.REQUESTED, EventKind.REFUSED)
_TPU_ENDS = (
    EventKind.GONE,
    EventKind.STOPPED,
    EventKind.PREEMPTED,
    EventKind.TERMINATED,
    EventKind.BROKEN,
)
_TAKEN = (EventKind.JOB_STARTED, EventKind.KEPT, EventKind.RELEASED)


def warm_periods(events: Iterable[Event]) -> Iterator[Period]:
    """Each period, in order, from WARM until a job or an admin takes the slice or its TPU ends.

    A slice that is merely no longer held idles until Slurm powers it down. That stays in the
    period, or it would fall to a job that may have ended hours before.
    """
    began: Event | None = None
    held = up = False
    for event in events:
        kind = event.event
        held = kind is EventKind.WARM or (held and kind is not EventKind.WARM_ENDED)
        if kind is EventKind.WARM:
            began = began or event
        elif began and (_is_taken(event, began, held) or (up and kind in _TPU_ENDS)):
            yield began.time, event.time
            began = None
        up = kind in _UP or (up and kind not in _STILL_WAKING and kind not in _TPU_ENDS)
    if began:
        yield began.time, inf


def _is_taken(event: Event, began: Event, held: bool) -> bool:
    """Whether the slice is now another's. Events name its last job until the next one comes."""
    if event.event is EventKind.REQUESTED:
        return bool(event.job) or not held
    return event.event in _TAKEN or (not held and event.job not in (0, began.job))
