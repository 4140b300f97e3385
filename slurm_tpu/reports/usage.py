"""Builds the report of `usage`: chip-hours and cost, and the record of each zone and pool."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import ceil
from sys import intern

from msgspec import Struct, structs

from slurm_tpu.config.model import Config
from slurm_tpu.config.prices import chip_price
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.reports import billed_time, history
from slurm_tpu.reports.billed_time import (
    HOUR,
    TOTAL,
    Activity,
    BilledTpu,
    JobLine,
    SliceBill,
    UsageLine,
    Window,
    charges,
    chips_of,
    lines_by,
    summed,
)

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


class _Holding(Struct, frozen=True):
    """The time for which one TPU had its chips: from its create until it was gone."""

    first: Event
    end: float
    pool: str
    seen: bool  # it was more than a request


class Zone(Struct, frozen=True):
    zone: str
    tier: str
    starts: int
    refusals: int
    preemptions: int
    slice_hours: float
    preemptions_per_100_hours: float | None
    ready_median: float | None  # seconds from Slurm's request until every host had registered
    ready_p90: float | None


class Usage(Struct, frozen=True):
    by: str
    since: float
    until: float
    lines: list[UsageLine]
    total: UsageLine
    zones: list[Zone]
    still_running: int  # TPUs, charged up to now
    ends_missing: int  # TPUs, charged up to their last event
    pools: list[PoolUsage] = []
    unlogged: int = 0  # slices that have a TPU of which the event log says nothing
    private: bool = False  # PrivateData has hidden what other users spent


class UsageByJob(Usage, frozen=True):
    """The type by which a report is decoded if its lines are jobs'."""

    lines: list[JobLine]  # type: ignore[assignment]


def usage(
    events: Iterable[Event],
    config: Config,
    by: str,
    window: Window,
    now: float,
    existing: Collection[str] | None = None,
    older_pools: Collection[str] = (),
    only_user: str | None = None,
) -> Usage:
    """Returns the report, with the charges summed by the field `by`.

    `existing` names the slices that have a TPU now, if that is known. `older_pools` were in use
    before the window, which the events may not reach back far enough to show.
    """
    histories = history.by_slice(map(_with_shared_strings, events))
    bills = list(billed_time.slice_bills(histories, now, existing))
    tpus = [tpu for bill in bills for tpu in bill.tpus]
    charged = list(charges(tpus, window))
    past = Window(window.since, min(window.until, now))
    if only_user is not None:
        own = [each for each in charged if each.span.payer.user == only_user and not each.span.warm]
        since = past.from_(min((each.span.start for each in own), default=now)).since
        lines, total = lines_by(by, own), summed(TOTAL, own)
        return Usage(by, since, past.until, lines, total, [], 0, 0, private=True)
    counted = [tpu for tpu in tpus if tpu.first.time in window or _hours(tpu, window)]
    first = min((own[0].time for own in histories.values()), default=now)
    return Usage(
        by=by,
        since=past.from_(first).since,
        until=past.until,
        lines=lines_by(by, charged),
        total=summed(TOTAL, charged),
        zones=_zones(histories.values(), tpus, window),
        still_running=sum(tpu.ongoing for tpu in counted),
        ends_missing=sum(tpu.end_missing for tpu in counted),
        pools=_pool_usage(bills, config, past, older_pools),
        unlogged=len(set(existing or ()) - histories.keys()) if window.until > now else 0,
    )


def with_estimated_prices(events: Iterable[Event], config: Config) -> Iterator[Event]:
    """Yields the events, with today's price on each that was recorded with none."""
    for event in events:
        if event.price is None:
            price = chip_price(config, event.type, event.tier, event.zone)
            yield structs.replace(event, price=price)
        else:
            yield event


def times_to_ready(
    events: Iterable[Event], asked: dict[str, float]
) -> Iterator[tuple[Event, float]]:
    """Yields each registration with its wait. It keeps the wakes under way in `asked`."""
    for event in events:
        if event.event is EventKind.REQUESTED:
            asked[event.slice] = event.time
        elif event.event in (EventKind.FAILED, EventKind.RELEASING, EventKind.RELEASED):
            asked.pop(event.slice, None)
        elif event.event is EventKind.REGISTERED and event.slice in asked:
            yield event, event.time - asked.pop(event.slice)


def events_since(
    since: float, log: history.Log, existing: Collection[str] | None, config: Config
) -> tuple[Iterable[Event], set[str]]:
    """Returns the events that matter from `since` on, and the pools that were in use before it."""
    if not since:
        return log.read(), set()
    may_exist = all_slices(config) if existing is None else existing
    events = history.events_needed(since, log.read_backwards(), may_exist, existing is not None)
    return events, history.pools_older_than(since, config.pools, events, log.read_backwards())


def _pool_usage(
    bills: Sequence[SliceBill], config: Config, window: Window, older: Collection[str]
) -> list[PoolUsage]:
    """Returns each pool's usage from its first event, which for `older` precedes the window."""
    if not config.pools:
        return []
    firsts = _first_events(bills) | dict.fromkeys(older, window.since)
    periods = {name: window.from_(firsts.get(name, window.until)) for name in config.pools}
    held: dict[str, float] = defaultdict(float)
    in_jobs = held.copy()
    for bill in bills:
        holdings = list(_holdings(bill, window.until))
        for holding, start, end, job_share in _periods(holdings, bill):
            if period := periods.get(holding.pool):
                chips = chips_of(holding.first.type, holding.first.hosts) * (job_share or 1)
                (in_jobs if job_share else held)[holding.pool] += chips * period.hours(start, end)
    return [
        _shares(name, pool.chips, periods[name], held[name], in_jobs[name])
        for name, pool in config.pools.items()
    ]


def _first_events(bills: Iterable[SliceBill]) -> dict[str, float]:
    firsts: dict[str, float] = {}
    for event in (event for bill in bills for event in bill.events if event.pool):
        firsts[event.pool] = min(firsts.get(event.pool, event.time), event.time)
    return firsts


def _holdings(bill: SliceBill, until: float) -> Iterator[_Holding]:
    """Yields each TPU's holding, in order. If the log lacks its end, it ends at its last event."""
    holding: _Holding | None = None
    for event in bill.events:
        kind = event.event
        if holding and kind in _ASKS:
            yield holding
            holding = None
        if holding is None and (kind in _ASKS or kind in _SIGHTINGS):
            holding = _Holding(event, event.time, event.pool, kind in _SIGHTINGS)
        elif holding and kind not in (EventKind.REQUESTED, EventKind.WARM):
            # A pool that was added under a live TPU is named only by its later events.
            pool, seen = event.pool or holding.pool, holding.seen or kind in _SIGHTINGS
            holding = _Holding(holding.first, event.time, pool, seen)
            if kind in _ENDS or (kind is EventKind.FAILED and not seen):
                yield holding
                holding = None
    if holding:
        yield structs.replace(holding, end=max(until, holding.end)) if bill.exists else holding


def _periods(
    holdings: Sequence[_Holding], bill: SliceBill
) -> Iterator[tuple[_Holding, float, float, float]]:
    """Yields the start and end of each holding, then of each job, with the job's share or 0."""
    yield from ((holding, holding.first.time, holding.end, 0) for holding in holdings)
    starts = [holding.first.time for holding in holdings]
    for span in (span for tpu in bill.tpus for span in tpu.spans):
        if span.activity is Activity.RUNNING and (at := bisect_right(starts, span.start)):
            yield holdings[at - 1], span.start, min(span.end, holdings[at - 1].end), span.share


def _shares(name: str, chips: int, period: Window, held: float, in_jobs: float) -> PoolUsage:
    """Returns a pool's figures. One that has shrunk may have used more than its size today."""
    whole = chips * (period.until - period.since) / HOUR
    unused, no_tpu = max(whole - in_jobs, 0.0), max(whole - held, 0.0)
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


def _with_shared_strings(event: Event) -> Event:
    """Returns the event with its strings interned, as the whole log may be in memory at once."""
    return structs.replace(
        event,
        cause="",
        slice=intern(event.slice),
        user=intern(event.user),
        account=intern(event.account),
        nodeset=intern(event.nodeset),
        zone=intern(event.zone),
        tier=intern(event.tier),
        type=intern(event.type),
        pool=intern(event.pool),
        chips=event.chips and structs.replace(event.chips, duty_series=(), hbm_series=()),
    )


def _hours(tpu: BilledTpu, window: Window) -> float:
    return sum(span.share * window.hours(span.start, span.end) for span in tpu.spans)


def _zones(
    histories: Iterable[list[Event]], tpus: Iterable[BilledTpu], window: Window
) -> list[Zone]:
    starts: Counter[tuple[str, str]] = Counter()
    refusals, preemptions = starts.copy(), starts.copy()
    hours: dict[tuple[str, str], float] = defaultdict(float)
    waits: dict[tuple[str, str], list[float]] = defaultdict(list)
    for events in histories:
        refusals.update(
            _zone_and_tier(e) for e in events if e.event is EventKind.REFUSED and e.time in window
        )
        for event, wait in times_to_ready(events, {}):
            if event.time in window:
                waits[_zone_and_tier(event)].append(wait)
    for tpu in tpus:
        place = _zone_and_tier(tpu.first)
        starts[place] += tpu.first.time in window
        preemptions[place] += tpu.preempted_at is not None and tpu.preempted_at in window
        hours[place] += _hours(tpu, window)
    return [
        Zone(
            *place,
            starts=starts[place],
            refusals=refusals[place],
            preemptions=preemptions[place],
            slice_hours=round(hours[place], 6),
            preemptions_per_100_hours=_per_100(preemptions[place], hours[place]),
            ready_median=_percentile(waits[place], 50),
            ready_p90=_percentile(waits[place], 90),
        )
        for place in sorted({*starts, *refusals})
        if starts[place] or refusals[place] or hours[place]
    ]


def _zone_and_tier(event: Event) -> tuple[str, str]:
    return event.zone, event.tier


def _per_100(number: int, hours: float) -> float | None:
    return round(100 * number / hours, 3) if hours else None


def _percentile(values: Sequence[float], percent: int) -> float | None:
    """Returns the percentile by nearest rank, so that it is a wait that someone really had."""
    return round(sorted(values)[ceil(len(values) * percent / 100) - 1], 3) if values else None
