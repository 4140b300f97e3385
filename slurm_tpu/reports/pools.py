"""Who holds each pool's chips just now."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct, structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.fleet.pools import Holder, Use, holders
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.states import SliceState
from slurm_tpu.reports import status
from slurm_tpu.reports.billed_time import Activity, SliceBill
from slurm_tpu.reports.charges import HOUR, Window, chips_of
from slurm_tpu.reports.partial_snapshot import PartialSnapshot

_NAMED = 6  # holders in one sentence


class HolderRow(Struct, frozen=True):
    slice: str
    chips: int
    busy: bool
    state: SliceState
    job: int | None
    user: str  # of its job, or of the last if it is idle; empty if it is warm or static
    job_name: str = ""  # as squeue shows it


class UserRow(Struct, frozen=True):
    user: str
    busy: int
    idle: int


class PoolRow(Struct, frozen=True):
    pool: str
    chips: int
    busy: int  # on slices that have a job
    idle: int  # on all other TPUs, those that are being deleted too
    free: int
    users: list[UserRow]
    holders: list[HolderRow]
    first_in_line: int | None  # of the jobs that wait in Slurm for its chips


def rows(observed: PartialSnapshot) -> list[PoolRow]:
    return [row(name, observed) for name in observed.snapshot.config.pools]


def drawn_on(nodesets: Collection[str], observed: PartialSnapshot) -> list[PoolRow]:
    chosen = (each for each in observed.snapshot.config.nodesets if each.name in nodesets)
    names = dict.fromkeys(pool for each in chosen for pool in each.pool_order if pool)
    return [row(name, observed) for name in names]


def row(pool: str, observed: PartialSnapshot) -> PoolRow:
    config = observed.snapshot.config
    found = holders(pool, observed.views, observed.fleet)
    held = [_holder_row(each, observed) for each in found]
    held.sort(key=lambda each: (-each.chips, each.slice))
    busy: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for each in held:
        (busy if each.busy else idle)[each.user] += each.chips
    firsts = (line.jobs[0].id for line in observed.license_lines if line.license.pool == pool)
    return PoolRow(
        pool=pool,
        chips=config.pools[pool].chips,
        busy=busy.total(),
        idle=idle.total(),
        free=int(max(0, observed.fleet.limits.room(observed.fleet.limits.pools[pool]))),
        users=[UserRow(user, busy[user], idle[user]) for user, _ in (busy + idle).most_common()],
        holders=held,
        first_in_line=next(firsts, None),
    )


def summary(pool: PoolRow) -> str:
    """In words: pool big, 64 chips: 32 busy (ada 32), 8 idle (bob 8), 24 free."""
    busy = _by_user(pool.busy, "busy", {each.user: each.busy for each in pool.users})
    idle = _by_user(pool.idle, "idle", {each.user: each.idle for each in pool.users})
    return f"pool {pool.pool}, {pool.chips} chips: {busy}, {idle}, {pool.free} free"


def who_holds(pool: PoolRow) -> str:
    """In words, the largest holders first."""
    named = [_holder_words(each) for each in pool.holders[:_NAMED]]
    if rest := pool.holders[_NAMED:]:
        named.append(f"{sum(each.chips for each in rest)} on {len(rest)} more slices")
    if pool.first_in_line:
        named.append(f"job {pool.first_in_line} is first in line")
    return "; ".join([f"pool {pool.pool} has {pool.free} of {pool.chips} chips free", *named])


def _holder_row(holder: Holder, observed: PartialSnapshot) -> HolderRow:
    view, told = holder.view, status.row(holder.view, observed)
    nobodys = view.record.warm or (view.slice is not None and view.slice.static)
    user = told.user or ("" if nobodys else view.record.last_job.user)
    busy = holder.use is Use.BUSY or told.job is not None
    return HolderRow(view.name, holder.chips, busy, told.state, told.job, user, told.job_name)


def _by_user(total: int, word: str, chips: dict[str, int]) -> str:
    shares = ", ".join(f"{user} {count}" for user, count in chips.items() if user and count)
    return f"{total} {word} ({shares})" if shares else f"{total} {word}"


def _holder_words(holder: HolderRow) -> str:
    doing = f"job {holder.job_name} of {holder.user}" if holder.job else holder.state.value
    return f"{holder.chips} on {holder.slice} ({doing})"


# MERGED: How much of each pool's chip time went to jobs, and where the rest went.

_ASKS = (EventKind.CREATE, EventKind.START)
_SIGHTINGS = (
    EventKind.CREATING,
    EventKind.STARTING,
    EventKind.READY,
    EventKind.REGISTERED,
    EventKind.JOB_STARTED,
)
_ENDS = (EventKind.GONE, EventKind.STOPPED, EventKind.REFUSED, EventKind.RELEASED)


class PoolUsage(Struct, frozen=True):
    """A pool's chip time at today's size. Shares are of 1, and None if no time is covered."""

    pool: str
    chips: int
    since: float
    until: float
    chip_hours: float
    job_chip_hours: float
    no_job_chip_hours: float  # a TPU had the chips, and ran no job
    no_tpu_chip_hours: float
    unused_share: float | None  # the sum of the next two
    no_job_share: float | None
    no_tpu_share: float | None


class _Claim(Struct, frozen=True):
    """The time for which one TPU had its chips: from its create until it was gone."""

    first: Event
    end: float
    pool: str
    seen: bool  # it was more than a request


def pool_usage(
    bills: Sequence[SliceBill], config: Config, window: Window, older: Collection[str]
) -> list[PoolUsage]:
    """Each pool of the config, from its first event. `older` ones have one before the window."""
    if not config.pools:
        return []
    firsts = _first_events(bills) | dict.fromkeys(older, window.since)
    periods = {name: window.from_(firsts.get(name, window.until)) for name in config.pools}
    claimed: dict[str, float] = defaultdict(float)
    in_jobs = claimed.copy()
    for bill in bills:
        claims = list(_claims(bill, window.until))
        for claim, start, end, is_job in _stretches(claims, bill):
            if period := periods.get(claim.pool):
                chips = chips_of(claim.first.type, claim.first.hosts)
                (in_jobs if is_job else claimed)[claim.pool] += chips * period.hours(start, end)
    return [
        _shares(name, pool.chips, periods[name], claimed[name], in_jobs[name])
        for name, pool in config.pools.items()
    ]


def _first_events(bills: Iterable[SliceBill]) -> dict[str, float]:
    firsts: dict[str, float] = {}
    for event in (event for bill in bills for event in bill.events if event.pool):
        firsts[event.pool] = min(firsts.get(event.pool, event.time), event.time)
    return firsts


def _claims(bill: SliceBill, until: float) -> Iterator[_Claim]:
    """Each TPU's claim, in order. Where the event log lacks the end, its last event stands for it."""
    claim: _Claim | None = None
    for event in bill.events:
        kind = event.event
        if claim and kind in _ASKS:
            yield claim
            claim = None
        if claim is None and (kind in _ASKS or kind in _SIGHTINGS):
            claim = _Claim(event, event.time, event.pool, kind in _SIGHTINGS)
        elif claim and kind not in (EventKind.REQUESTED, EventKind.WARM):
            # A pool that was added under a live TPU is named only by its later events.
            pool, seen = event.pool or claim.pool, claim.seen or kind in _SIGHTINGS
            claim = _Claim(claim.first, event.time, pool, seen)
            if kind in _ENDS or (kind is EventKind.FAILED and not seen):
                yield claim
                claim = None
    if claim:
        yield structs.replace(claim, end=max(until, claim.end)) if bill.exists else claim


def _stretches(
    claims: Sequence[_Claim], bill: SliceBill
) -> Iterator[tuple[_Claim, float, float, bool]]:
    """Each claim's start and end, then those of each job under one, with whether it is a job's."""
    yield from ((claim, claim.first.time, claim.end, False) for claim in claims)
    starts = [claim.first.time for claim in claims]
    for span in (span for tpu in bill.tpus for span in tpu.spans):
        if span.activity is Activity.RUNNING and (at := bisect_right(starts, span.start)):
            yield claims[at - 1], span.start, min(span.end, claims[at - 1].end), True


def _shares(name: str, chips: int, period: Window, claimed: float, in_jobs: float) -> PoolUsage:
    """The pool's figures. One that has shrunk may have had more in use than it now has room for."""
    whole = chips * (period.until - period.since) / HOUR
    unused, no_tpu = max(whole - in_jobs, 0.0), max(whole - claimed, 0.0)
    no_job = max(unused - no_tpu, 0.0)
    return PoolUsage(
        pool=name,
        chips=chips,
        since=period.since,
        until=period.until,
        chip_hours=round(whole, 6),
        job_chip_hours=round(in_jobs, 6),
        no_job_chip_hours=round(no_job, 6),
        no_tpu_chip_hours=round(no_tpu, 6),
        unused_share=_share(unused, whole),
        no_job_share=_share(no_job, whole),
        no_tpu_share=_share(no_tpu, whole),
    )


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 6) if whole else None
