"""From a slice's events to the spans of time in which its TPU was billed.

Google bills a TPU while it is READY. Where the event log has a gap, we charge only for the
time that other events vouch for.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from math import inf

from msgspec import Struct, structs

from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.states import Failure

# MERGED: From a slice's events to the periods for which `keep_warm` pays, rather than a job.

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


# A TPU that is still there this long after it was given up has leaked.
RELEASE_ALLOWANCE = 60

# READY comes at most this long after the hosts have registered. If later, nobody was looking.
_READY_WITHIN = 900

_USES = (EventKind.REGISTERED, EventKind.JOB_STARTED, EventKind.JOB_ENDED)
_ASKS = (EventKind.CREATE, EventKind.START)
_COMING = (EventKind.CREATING, EventKind.STARTING)
_PROOFS = (EventKind.READY, EventKind.REGISTERED, EventKind.JOB_STARTED)
_SIGNS = (
    EventKind.JOB_ENDED,
    EventKind.RELEASING,
    EventKind.FAILED,
    EventKind.ORPHANED,
    EventKind.REPAIRING,
    EventKind.STAGE,
    EventKind.KEPT,
)
_REMOVALS = (EventKind.STOP, EventKind.DELETE, EventKind.WITHDRAW)
_DEATHS = (EventKind.PREEMPTED, EventKind.TERMINATED, EventKind.BROKEN)
_ENDS = (
    *_DEATHS,
    EventKind.STOPPING,
    EventKind.STOPPED,
    EventKind.DELETING,
    EventKind.GONE,
    EventKind.RELEASED,
)


class Activity(str, Enum):
    BOOTING = "booting"
    RUNNING = "running"
    IDLE = "idle"
    LEAKED = "leaked"


class BilledSpan(Struct, frozen=True):
    start: float
    end: float
    activity: Activity
    payer: Event  # names the job, the user and the account
    warm: bool = False  # keep_warm is charged for it instead


@dataclass
class BilledTpu:
    """One TPU, from READY until it was stopped, deleted or lost."""

    first: Event
    spans: list[BilledSpan] = field(default_factory=list)
    death: EventKind | None = None
    preempted_at: float | None = None
    end_missing: bool = False
    ongoing: bool = False


class SliceBill(Struct, frozen=True):
    events: list[Event]  # in order
    tpus: list[BilledTpu]
    exists: bool  # as far as anyone knows, the slice has a TPU now


def slices_with_tpus(cache_state: CacheState, now: float) -> set[str] | None:
    """The slices that have a TPU now, or None where the cache is too new to tell."""
    if cache_state.born_at == now:
        return None
    return {name for name, record in cache_state.records.items() if record.tpu.ref}


def slice_bills(
    histories: Mapping[str, list[Event]], now: float, existing: Collection[str] | None
) -> Iterator[SliceBill]:
    """Each slice's bill. `existing`: the slices that have a TPU now, if that is known."""
    for name, events in histories.items():
        exists = existing is None or name in existing
        yield SliceBill(events, billed_tpus(events, now, exists), exists)


def billed_tpus(events: Sequence[Event], now: float, exists: bool = True) -> list[BilledTpu]:
    """Each TPU that the slice has had. `exists`: as far as anyone knows, it still has one."""
    billing = _BillingState()
    for event in _in_billed_order(events):
        billing.read(event)
    billing.finish(now, exists)
    if edges := [edge for period in warm_periods(events) for edge in period]:
        for tpu in billing.tpus:
            tpu.spans = [part for span in tpu.spans for part in _split_by_warmth(span, edges)]
    return billing.tpus


def _split_by_warmth(span: BilledSpan, edges: Sequence[float]) -> Iterator[BilledSpan]:
    """The span, cut where warmth begins and ends, as it does by turns at the `edges`."""
    if span.activity is Activity.RUNNING:
        yield span
        return
    first, last = bisect_right(edges, span.start), bisect_right(edges, span.end)
    cuts = pairwise((span.start, *edges[first:last], span.end))
    for passed, (start, end) in enumerate(cuts, first):
        if end > start:
            yield structs.replace(span, start=start, end=end, warm=passed % 2 == 1)


def _in_billed_order(events: Iterable[Event]) -> Iterator[Event]:
    """The events, with any use of hosts before their TPU was READY moved to that time."""
    coming = False
    early: list[Event] = []
    for event in events:
        if coming and event.event in _USES:
            early.append(event)
            continue
        if early and event.event is EventKind.READY and event.time < early[0].time + _READY_WITHIN:
            yield event
            yield from (structs.replace(each, time=event.time) for each in early)
        else:
            yield from () if event.event is EventKind.REFUSED else early
            yield event
        coming = event.event in _COMING or (coming and event.event is EventKind.STAGE)
        early = []
    yield from early


class _BillingState:
    def __init__(self) -> None:
        self.tpus: list[BilledTpu] = []
        self._ended_at = -inf
        self._booting = False
        self._tpu: BilledTpu | None = None
        self._reset()

    def _reset(self) -> None:
        self._payer: Event | None = None  # the last event charged up to
        self._job: int | None = None
        self._leaks_at = inf
        self._repairing = False
        self._removed = False  # a stop or delete was sent, and may yet turn out to have failed

    def read(self, event: Event) -> None:
        kind = event.event
        if (
            kind in _ENDS
            or kind is EventKind.REFUSED
            or event.failure in (Failure.PREEMPTED, Failure.LOST)
        ):
            self._end(event)
        elif kind in _ASKS or (kind in _COMING and self._job is None):
            self._cut_short()
            self._booting = True
        elif kind is EventKind.REQUESTED:
            self._booting = self._booting or self._tpu is None
        elif self._tpu is None:
            self._maybe_begin(event)
        elif kind in _REMOVALS or (kind is EventKind.ERROR and self._removed):
            self._charge(event)
            # What is deleted under a job is a second TPU of the same name.
            self._removed = self._job is None
        elif kind in _PROOFS or (kind in _SIGNS and not self._removed):
            self._charge(event)
            self._follow(event)

    def finish(self, now: float, exists: bool) -> None:
        if self._tpu and exists and not self._removed:
            self._charge_until(now)
            self._tpu.ongoing = True
        self._cut_short()

    def _maybe_begin(self, event: Event) -> None:
        # Slurm may be seen to start a job in the very pass that finds the TPU dead.
        if event.event is EventKind.READY or (
            event.event in _PROOFS and event.time > self._ended_at
        ):
            self._tpu = BilledTpu(event)
            self.tpus.append(self._tpu)
            self._payer = event
            self._follow(event)

    def _follow(self, event: Event) -> None:
        kind = event.event
        if kind in _PROOFS:
            self._repairing = self._removed = False
        if kind in (EventKind.REGISTERED, EventKind.JOB_STARTED):
            self._booting, self._leaks_at = False, inf
        if kind is EventKind.JOB_STARTED:
            self._job = event.job
        elif kind is EventKind.JOB_ENDED and self._job in (None, event.job):
            self._job, self._booting = None, False
            self._leaks_at = max(self._leaks_at, event.time + RELEASE_ALLOWANCE)
        elif kind is EventKind.ORPHANED:
            self._job, self._leaks_at = None, min(self._leaks_at, event.time)
        elif kind in (EventKind.RELEASING, EventKind.FAILED):
            self._leaks_at = min(self._leaks_at, event.time + RELEASE_ALLOWANCE)
        elif kind is EventKind.KEPT:
            self._booting, self._leaks_at = False, inf
        elif kind is EventKind.REPAIRING:
            self._repairing = True

    def _end(self, event: Event) -> None:
        if self._tpu and not self._removed:
            self._charge_until(event.time)
        if self._tpu or event.time == self._ended_at or event.event is EventKind.FAILED:
            self._note_death(event)
        if self._tpu:
            self._ended_at = event.time
        self._tpu, self._booting = None, False
        self._reset()

    def _note_death(self, event: Event) -> None:
        """Records how the last TPU died. Of a queued one, only the failure that follows says so."""
        tpu = self.tpus[-1] if self.tpus else None
        if tpu is None or tpu.death:
            return
        if event.event in _DEATHS:
            tpu.death = event.event
        elif event.failure == Failure.PREEMPTED:
            tpu.death = EventKind.PREEMPTED
        if tpu.death is EventKind.PREEMPTED:
            tpu.preempted_at = event.time

    def _cut_short(self) -> None:
        if self._tpu:
            self._tpu.end_missing = not (self._removed or self._tpu.ongoing)
        self._tpu = None
        self._reset()

    def _charge(self, event: Event) -> None:
        self._charge_until(event.time)
        # The end of one job may be written after the start of the next.
        late = event.event is EventKind.JOB_ENDED and self._job not in (None, event.job)
        if not late:
            self._payer = event

    def _charge_until(self, end: float) -> None:
        tpu, payer = self._tpu, self._payer
        assert tpu
        assert payer
        if self._repairing:
            return
        start = max(payer.time, tpu.spans[-1].end if tpu.spans else -inf)
        if self._job is not None:
            parts = [(start, end, Activity.RUNNING)]
        else:
            turn = min(max(self._leaks_at, start), end)
            waiting = Activity.BOOTING if self._booting else Activity.IDLE
            parts = [(start, turn, waiting), (turn, end, Activity.LEAKED)]
        tpu.spans += [BilledSpan(*part, payer) for part in parts if part[1] > part[0]]
