"""Turns a slice's events into the time for which its TPU was billed, and sums that by payer.

Google bills a TPU while it is READY. Where the event log has a gap, we charge only for the time
that other events confirm.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from itertools import pairwise
from math import inf

from msgspec import Struct, structs

from slurm_tpu.config import accelerators
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.chips import STATES, ChipUse
from slurm_tpu.core.model.events import OF_CHIPS, Event, EventKind
from slurm_tpu.core.model.jobs import array_of
from slurm_tpu.core.model.slices import Failure

# A TPU that is still there this long after it was given up has leaked.
RELEASE_ALLOWANCE = 60
HOUR = 3600
TOTAL = "total"
WARM = "(warm)"
BY_JOB = ("job", "task")  # the groupings whose lines are JobLines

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
# READY comes at most this long after the hosts have registered. A later one was only seen late.
_READY_WITHIN = 900
_USES = (EventKind.REGISTERED, EventKind.JOB_STARTED, EventKind.JOB_ENDED)
_ASKS = (EventKind.CREATE, EventKind.START)
_COMING = (EventKind.CREATING, EventKind.STARTING)
_SIGNS_OF_LIFE = (
    EventKind.JOB_ENDED,
    EventKind.RELEASING,
    EventKind.FAILED,
    EventKind.ORPHANED,
    EventKind.REPAIRING,
    EventKind.STAGE,
    EventKind.KEPT,
    EventKind.EARLIER_FREE,
    EventKind.EARLIER_FULL,
)
_REMOVALS = (EventKind.STOP, EventKind.DELETE, EventKind.WITHDRAW)
_LOSSES = (EventKind.PREEMPTED, EventKind.TERMINATED, EventKind.BROKEN)
_ENDS = (
    *_LOSSES,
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
    use: ChipUse | None = None  # of the run that it is part of
    share: float = 1  # of the TPU, where jobs share a host
    avoidable: bool = False  # an earlier capacity entry had room for the TPU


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


class Window(Struct, frozen=True):
    """The period that a report covers."""

    since: float
    until: float

    def __contains__(self, time: float) -> bool:
        return self.since <= time < self.until

    def hours(self, start: float, end: float) -> float:
        """Returns the hours between `start` and `end` that are inside the window."""
        return max(0, min(end, self.until) - max(start, self.since)) / HOUR

    def from_(self, time: float) -> "Window":
        """Returns the part of the window that is not before `time`, which may be empty."""
        return Window(min(max(self.since, time), self.until), self.until)


class UsageLine(Struct, frozen=True):
    """The sums for one user, account, nodeset or tier: of each activity, and their total."""

    name: str
    chip_hours: dict[str, float]
    cost: dict[str, float | None]  # None wherever some of the chip-hours have no price
    known_cost: float
    unpriced_chip_hours: float
    warm: bool = False  # the line of keep_warm, whose time is on no other line
    chip_use: dict[str, float] = {}  # the chip-hours of `running`, by the chips' state
    unused_cost: float | None = None  # of the unopened and idle ones; None if that is unknown
    known_unused_cost: float = 0
    avoidable_chip_hours: float = 0  # on a later capacity entry, while an earlier one had room
    avoidable_cost: float | None = 0


class JobLine(UsageLine, frozen=True):
    job: int = 0  # 0: the line of keep_warm, or of time with no job to charge
    user: str = ""
    account: str = ""
    tasks: int = 0  # of the array that `job` is, where they share one line


class JobCost(Struct, frozen=True):
    lines: list[JobLine]  # one for each component or task that has been charged
    total: UsageLine


class Charge(Struct, frozen=True):
    span: BilledSpan
    chip_hours: float
    cost: float | None


def slices_with_tpus(cache_state: CacheState, now: float) -> set[str] | None:
    """Returns the slices that have a TPU now, or None if the cache is too new to tell."""
    if cache_state.born_at == now:
        return None
    return {name for name, record in cache_state.records.items() if record.tpu.ref}


def slice_bills(
    histories: Mapping[str, list[Event]], now: float, existing: Collection[str] | None
) -> Iterator[SliceBill]:
    """Yields each slice's bill. `existing` names the slices that have a TPU now, if known."""
    for name, history in histories.items():
        exists = existing is None or name in existing
        events = [event for event in history if event.event not in OF_CHIPS]
        tpus = _billed_tpus(events, now, exists)
        if len(events) < len(history):
            _add_chip_use(tpus, (event for event in history if event.chips))
        yield SliceBill(events, tpus, exists)


@cache
def chips_of(accelerator_type: str, hosts: int) -> int:
    """Returns a slice's chips by its type, as its nodeset may have changed or left the config."""
    found = accelerators.find(accelerator_type)
    return (found or accelerators.unlisted(accelerator_type, hosts)).chips


def charges(tpus: Iterable[BilledTpu], window: Window) -> Iterator[Charge]:
    """Yields what each span used and cost within the window, at the price recorded when it began.

    An event that names no TPU, or a second one of the slice, leaves the price as it was.
    """
    for tpu in tpus:
        chips, price = chips_of(tpu.first.type, tpu.first.hosts), tpu.first.price
        for span in tpu.spans:
            if _priced_for(span.payer) == _priced_for(tpu.first):
                price = span.payer.price
            if chip_hours := chips * span.share * window.hours(span.start, span.end):
                yield Charge(span, chip_hours, None if price is None else price * chip_hours)


def lines_by(by: str, charged: Sequence[Charge]) -> list[UsageLine]:
    """Returns a line for each value of the field `by`, and one for warm time, largest first."""
    paid = [each for each in charged if not each.span.warm]
    of_jobs = by in BY_JOB
    lines = list[UsageLine](_job_lines(paid, by == "job") if of_jobs else _named_lines(by, paid))
    if warm := [each for each in charged if each.span.warm]:
        line = structs.replace(summed(WARM, warm), warm=True)
        lines.append(JobLine(**structs.asdict(line)) if of_jobs else line)
    return sorted(lines, key=lambda line: (-line.chip_hours[TOTAL], line.name))


def job_cost(ids: Collection[int], charged: Iterable[Charge]) -> JobCost:
    """Returns these jobs' lines, as `lines_by` gives them, and their total."""
    own = [each for each in charged if each.span.payer.job in ids and not each.span.warm]
    return JobCost(
        sorted(_job_lines(own, whole_arrays=False), key=lambda line: line.job), summed(TOTAL, own)
    )


def summed(name: str, charged: Sequence[Charge]) -> UsageLine:
    """Returns a line with the chip-hours and the cost of the charges, by activity."""
    hours = dict.fromkeys([*(activity.value for activity in Activity), TOTAL], 0.0)
    cost, unpriced = hours.copy(), hours.copy()
    for charge in charged:
        for key in (charge.span.activity.value, TOTAL):
            hours[key] += charge.chip_hours
            if charge.cost is None:
                unpriced[key] += charge.chip_hours
            else:
                cost[key] += charge.cost
    chip_use, unused_costs = _chip_use(charged)
    known_unused = round(sum(filter(None, unused_costs), 0.0), 6)
    is_unknown = None in unused_costs or (chip_use["unknown"] and not unused_costs)
    avoidable = [each for each in charged if each.span.avoidable]
    avoidable_costs = [each.cost for each in avoidable]
    return UsageLine(
        name=name,
        chip_hours={key: round(each, 6) for key, each in hours.items()},
        cost={key: None if unpriced[key] else round(each, 6) for key, each in cost.items()},
        known_cost=round(cost[TOTAL], 6),
        unpriced_chip_hours=round(unpriced[TOTAL], 6),
        chip_use={state: round(each, 6) for state, each in chip_use.items()},
        unused_cost=None if is_unknown else known_unused,
        known_unused_cost=known_unused,
        avoidable_chip_hours=round(sum((each.chip_hours for each in avoidable), 0.0), 6),
        avoidable_cost=(
            None if None in avoidable_costs else round(sum(filter(None, avoidable_costs), 0.0), 6)
        ),
    )


def _chip_use(charged: Iterable[Charge]) -> tuple[dict[str, float], list[float | None]]:
    """Returns the chip-hours in jobs by state, and what each charge's unused chips cost, if known.

    Any part of a run is taken to have the shares of the whole run.
    """
    hours, costs = dict.fromkeys(STATES, 0.0), list[float | None]()
    for charge in (each for each in charged if each.span.activity is Activity.RUNNING):
        use = charge.span.use
        if use is None or not use.known:
            hours["unknown"] += charge.chip_hours
            continue
        whole = use.known + use.unknown
        for state in STATES:
            hours[state] += charge.chip_hours * getattr(use, state) / whole
        unused = (use.unopened + use.idle) / whole
        costs.append(None if unused and charge.cost is None else unused * (charge.cost or 0))
    return hours, costs


def _add_chip_use(tpus: Iterable[BilledTpu], summaries: Iterable[Event]) -> None:
    """Gives each span in which a job ran the summary of that run, if it has one."""
    by_job = defaultdict(list)
    for event in summaries:
        by_job[event.job].append(event)
    for tpu in tpus:
        for at, span in enumerate(tpu.spans):
            runs = by_job.get(span.payer.job, ()) if span.activity is Activity.RUNNING else ()
            if run := next(
                (e for e in runs if e.started_at < span.end and span.start < e.time), None
            ):
                tpu.spans[at] = structs.replace(span, use=run.chips)


class _BillingState:
    """Reads one slice's events in order, and collects its TPUs with their billed spans."""

    def __init__(self) -> None:
        self.tpus: list[BilledTpu] = []
        self._ended_at = -inf
        self._booting = False
        self._tpu: BilledTpu | None = None
        self._reset()

    def _reset(self) -> None:
        self._payer: Event | None = None  # the last event charged up to
        self._jobs: dict[int, Event] = {}  # the start of each that runs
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
        elif kind in _ASKS or (kind in _COMING and not self._jobs):
            self._close_tpu()
            self._booting = True
        elif kind is EventKind.REQUESTED:
            self._booting = self._booting or self._tpu is None
        elif self._tpu is None:
            self._maybe_begin(event)
        elif kind in _REMOVALS or (kind is EventKind.ERROR and self._removed):
            self._charge(event)
            # What is deleted under a job is a second TPU of the same name.
            self._removed = not self._jobs
        elif kind in _UP or (kind in _SIGNS_OF_LIFE and not self._removed):
            self._charge(event)
            self._update_activity(event)

    def finish(self, now: float, exists: bool) -> None:
        if self._tpu and exists and not self._removed:
            self._charge_until(now)
            self._tpu.ongoing = True
        self._close_tpu()

    def _maybe_begin(self, event: Event) -> None:
        # Slurm may be seen to start a job in the very pass that finds the TPU dead.
        if event.event is EventKind.READY or (event.event in _UP and event.time > self._ended_at):
            self._tpu = BilledTpu(event)
            self.tpus.append(self._tpu)
            self._payer = event
            self._update_activity(event)

    def _update_activity(self, event: Event) -> None:
        kind = event.event
        if kind in _UP:
            self._repairing = self._removed = False
        if kind in (EventKind.REGISTERED, EventKind.JOB_STARTED):
            self._booting, self._leaks_at = False, inf
        if kind is EventKind.JOB_STARTED:
            beside = {job: start for job, start in self._jobs.items() if job in event.beside}
            self._jobs = beside | {event.job: event}
        elif kind is EventKind.JOB_ENDED and not self._is_late(event):
            self._jobs.pop(event.job, None)
            self._booting = False
            self._leaks_at = max(self._leaks_at, event.time + RELEASE_ALLOWANCE)
        elif kind is EventKind.ORPHANED:
            self._jobs, self._leaks_at = {}, min(self._leaks_at, event.time)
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
            self._record_loss(event)
        if self._tpu:
            self._ended_at = event.time
        self._tpu, self._booting = None, False
        self._reset()

    def _record_loss(self, event: Event) -> None:
        """Records how the last TPU was lost. For a queued one, only the later failure says so."""
        tpu = self.tpus[-1] if self.tpus else None
        if tpu is None or tpu.death:
            return
        if event.event in _LOSSES:
            tpu.death = event.event
        elif event.failure == Failure.PREEMPTED:
            tpu.death = EventKind.PREEMPTED
        if tpu.death is EventKind.PREEMPTED:
            tpu.preempted_at = event.time

    def _close_tpu(self) -> None:
        if self._tpu:
            self._tpu.end_missing = not (self._removed or self._tpu.ongoing)
        self._tpu = None
        self._reset()

    def _charge(self, event: Event) -> None:
        self._charge_until(event.time)
        if not self._is_late(event):
            self._payer = event

    def _is_late(self, event: Event) -> bool:
        """Returns whether this is the end of one job, written after the start of the next."""
        return (
            event.event is EventKind.JOB_ENDED and bool(self._jobs) and event.job not in self._jobs
        )

    def _charge_until(self, end: float) -> None:
        tpu, payer = self._tpu, self._payer
        assert tpu
        assert payer
        if self._repairing:
            return
        start = max(payer.time, tpu.spans[-1].end if tpu.spans else -inf)
        if self._jobs:
            parts = [(start, end, Activity.RUNNING)]
        else:
            turn = min(max(self._leaks_at, start), end)
            waiting = Activity.BOOTING if self._booting else Activity.IDLE
            parts = [(start, turn, waiting), (turn, end, Activity.LEAKED)]
        spans = [BilledSpan(*p, payer, avoidable=payer.earlier_free) for p in parts if p[1] > p[0]]
        is_shared = len(self._jobs) > 1 or any(job.one_chip for job in self._jobs.values())
        tpu.spans += _shares(spans[0], self._jobs.values()) if spans and is_shared else spans


def _shares(span: BilledSpan, starts: Collection[Event]) -> Iterator[BilledSpan]:
    """Yields the span in equal shares for the jobs on a shared host.

    A job's own chip is running time. The rest of its share is for chips that had no job.
    """
    share = 1 / len(starts)
    for job in starts:
        own = min(share, 1 / chips_of(job.type, job.hosts)) if job.one_chip else share
        yield structs.replace(span, payer=job, share=own)
        if own < share:
            yield structs.replace(span, payer=job, share=share - own, activity=Activity.IDLE)


def _warm_periods(events: Iterable[Event]) -> Iterator[tuple[float, float]]:
    """Yields each period that keep_warm pays for: from WARM until the slice is taken or ends.

    A slice that is no longer held idles until Slurm powers it down. That time stays in the period,
    or it would be charged to a job that may have ended hours before.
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
    """Returns whether a new job or an admin has taken the warm slice.

    Events go on naming the slice's last job until the next one comes.
    """
    if event.event is EventKind.REQUESTED:
        return bool(event.job) or not held
    return event.event in _TAKEN or (not held and event.job not in (0, began.job))


def _billed_tpus(events: Sequence[Event], now: float, exists: bool = True) -> list[BilledTpu]:
    """Returns each TPU that the slice has had. `exists` says whether it may still have one."""
    billing = _BillingState()
    for event in _in_billed_order(events):
        billing.read(event)
    billing.finish(now, exists)
    if edges := [edge for period in _warm_periods(events) for edge in period]:
        for tpu in billing.tpus:
            tpu.spans = [part for span in tpu.spans for part in _split_at_warm_periods(span, edges)]
    return billing.tpus


def _split_at_warm_periods(span: BilledSpan, edges: Sequence[float]) -> Iterator[BilledSpan]:
    """Yields the span in parts. `edges` holds the start and end of each warm period in turn."""
    if span.activity is Activity.RUNNING:
        yield span
        return
    first, last = bisect_right(edges, span.start), bisect_right(edges, span.end)
    cuts = pairwise((span.start, *edges[first:last], span.end))
    for passed, (start, end) in enumerate(cuts, first):
        if end > start:
            yield structs.replace(span, start=start, end=end, warm=passed % 2 == 1)


def _in_billed_order(events: Iterable[Event]) -> Iterator[Event]:
    """Yields the events, moving any use of hosts before their TPU was READY to that time."""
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
            if event.event is not EventKind.REFUSED:
                yield from early
            yield event
        coming = event.event in _COMING or (coming and event.event is EventKind.STAGE)
        early = []
    yield from early


def _priced_for(event: Event) -> tuple[str, str, str]:
    return event.type, event.tier, event.zone


def _named_lines(by: str, charged: Iterable[Charge]) -> Iterator[UsageLine]:
    groups: dict[str, list[Charge]] = defaultdict(list)
    for charge in charged:
        groups[getattr(charge.span.payer, by)].append(charge)
    return (summed(name, group) for name, group in groups.items())


def _job_lines(charged: Sequence[Charge], whole_arrays: bool) -> Iterator[JobLine]:
    """Yields a line for each job id and user, as Slurm reuses ids. A boot may lack the user."""
    payers = [charge.span.payer for charge in charged]
    users = {payer.job: payer.user for payer in payers if payer.job and payer.user}
    task_names = {(p.job, p.user): p.job_name for p in payers if array_of(p.job_name)}
    arrays = {key: array_of(name) for key, name in task_names.items() if whole_arrays}
    groups: dict[tuple[int, str], list[Charge]] = defaultdict(list)
    tasks = defaultdict(set)
    for charge, payer in zip(charged, payers, strict=True):
        user = payer.user or users.get(payer.job, "")
        if array := arrays.get((payer.job, user)):
            tasks[array, user].add(payer.job)
        groups[array or payer.job, user].append(charge)
    for (job, user), group in groups.items():
        latest = max(group, key=lambda each: (bool(each.span.payer.user), each.span.start))
        count = len(tasks.get((job, user), ()))
        name = str(job) if count else task_names.get((job, user), str(job or ""))
        sums = structs.asdict(summed(name, group))
        yield JobLine(**sums, job=job, user=user, account=latest.span.payer.account, tasks=count)
