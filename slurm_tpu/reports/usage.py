"""Chip-hours and list-price cost, and how each zone has served us."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import ceil
from sys import intern

from msgspec import Struct, structs

from slurm_tpu.config.model import Config
from slurm_tpu.config.prices import chip_price
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.reports import billed_time, history
from slurm_tpu.reports.billed_time import BilledTpu
from slurm_tpu.reports.charges import TOTAL, UsageLine, Window, charges, lines_by, summed
from slurm_tpu.reports.pools import PoolUsage, pool_usage

GROUPINGS = ("user", "account", "nodeset", "tier", "job")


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


def usage(
    events: Iterable[Event],
    config: Config,
    by: str,
    window: Window,
    now: float,
    existing: Collection[str] | None = None,
    older_pools: Collection[str] = (),
) -> Usage:
    """Sums the events by `by`.

    `existing`: the slices that have a TPU now, if that is known. `older_pools`: those that were in
    use before the window, which the events need not reach back far enough to show.
    """
    histories = history.by_slice(map(_slim, events))
    bills = list(billed_time.slice_bills(histories, now, existing))
    tpus = [tpu for bill in bills for tpu in bill.tpus]
    charged = list(charges(tpus, window))
    counted = [tpu for tpu in tpus if tpu.first.time in window or _hours(tpu, window)]
    first = min((own[0].time for own in histories.values()), default=now)
    past = Window(window.since, min(window.until, now))
    return Usage(
        by=by,
        since=past.from_(first).since,
        until=past.until,
        lines=lines_by(by, charged),
        total=summed(TOTAL, charged),
        zones=_zones(histories.values(), tpus, window),
        still_running=sum(tpu.ongoing for tpu in counted),
        ends_missing=sum(tpu.end_missing for tpu in counted),
        pools=pool_usage(bills, config, past, older_pools),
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
    """Each registration, with its wait. `asked` holds the wakes under way, and is kept current."""
    for event in events:
        if event.event is EventKind.REQUESTED:
            asked[event.slice] = event.time
        elif event.event in (EventKind.FAILED, EventKind.RELEASING, EventKind.RELEASED):
            asked.pop(event.slice, None)
        elif event.event is EventKind.REGISTERED and event.slice in asked:
            yield event, event.time - asked.pop(event.slice)


def _slim(event: Event) -> Event:
    """The event with its strings shared, as the whole event log may be held at once."""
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
    )


def _hours(tpu: BilledTpu, window: Window) -> float:
    return sum(window.hours(span.start, span.end) for span in tpu.spans)


def _zones(
    histories: Iterable[list[Event]], tpus: Iterable[BilledTpu], window: Window
) -> list[Zone]:
    starts: Counter[tuple[str, str]] = Counter()
    refusals, preemptions = starts.copy(), starts.copy()
    hours: dict[tuple[str, str], float] = defaultdict(float)
    waits: dict[tuple[str, str], list[float]] = defaultdict(list)
    for events in histories:
        refusals.update(
            _place(e) for e in events if e.event is EventKind.REFUSED and e.time in window
        )
        for event, wait in times_to_ready(events, {}):
            if event.time in window:
                waits[_place(event)].append(wait)
    for tpu in tpus:
        place = _place(tpu.first)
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


def _place(event: Event) -> tuple[str, str]:
    return event.zone, event.tier


def _per_100(number: int, hours: float) -> float | None:
    return round(100 * number / hours, 3) if hours else None


def _percentile(values: Sequence[float], percent: int) -> float | None:
    """The percentile by nearest rank, so that it is a wait that someone really had."""
    return round(sorted(values)[ceil(len(values) * percent / 100) - 1], 3) if values else None
