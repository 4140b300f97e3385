"""Chip-hours and list-price cost, and how each zone has served us."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import ceil
from sys import intern

from msgspec import Struct, structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.values.events import Event, EventKind
from slurm_tpu.reports import billed_time, history
from slurm_tpu.reports.billed_time import Activity, BilledSpan, BilledTpu
from slurm_tpu.reports.rates import Rates

GROUPINGS = ("user", "account", "nodeset", "tier")
TOTAL = "total"
_HOUR = 3600


class Window(Struct, frozen=True):
    since: float
    until: float

    def __contains__(self, time: float) -> bool:
        return self.since <= time < self.until

    def hours_of(self, span: BilledSpan) -> float:
        return max(0, min(span.end, self.until) - max(span.start, self.since)) / _HOUR


class UsageLine(Struct, frozen=True):
    """The sums for one user, account, nodeset or tier: of each activity, and their total."""

    name: str
    chip_hours: dict[str, float]
    cost: dict[str, float | None]  # None wherever some of the chip-hours have no price
    known_cost: float
    unpriced_chip_hours: float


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


def usage(
    events: Iterable[Event],
    config: Config,
    by: str,
    window: Window,
    now: float,
    existing: Collection[str] | None = None,
) -> Usage:
    """Sums the events by `by`. `existing`: the slices that have a TPU now, if that is known."""
    histories = history.by_slice(map(_slim, events))
    tpus = [
        tpu
        for name, own in histories.items()
        for tpu in billed_time.billed_tpus(own, now, existing is None or name in existing)
    ]
    groups, total = _add_up(tpus, Rates(config), by, window)
    lines = [sums.line(name) for name, sums in groups.items()]
    counted = [tpu for tpu in tpus if tpu.first.time in window or _hours(tpu, window)]
    first = min((own[0].time for own in histories.values()), default=now)
    until = min(window.until, now)
    return Usage(
        by=by,
        since=min(max(window.since, first), until),
        until=until,
        lines=sorted(lines, key=lambda line: (-line.chip_hours[TOTAL], line.name)),
        total=total.line(TOTAL),
        zones=_zones(histories.values(), tpus, window),
        still_running=sum(tpu.ongoing for tpu in counted),
        ends_missing=sum(tpu.end_missing for tpu in counted),
    )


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
    """The event with its strings shared, as the whole ledger may be held at once."""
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
    )


class _Sums:
    def __init__(self) -> None:
        keys = [*(activity.value for activity in Activity), TOTAL]
        self._hours = dict.fromkeys(keys, 0.0)
        self._cost = dict.fromkeys(keys, 0.0)
        self._unpriced = dict.fromkeys(keys, 0.0)

    def add(self, activity: Activity, chip_hours: float, cost: float | None) -> None:
        for key in (activity.value, TOTAL):
            self._hours[key] += chip_hours
            if cost is None:
                self._unpriced[key] += chip_hours
            else:
                self._cost[key] += cost

    def line(self, name: str) -> UsageLine:
        return UsageLine(
            name=name,
            chip_hours={key: round(hours, 6) for key, hours in self._hours.items()},
            cost={k: None if self._unpriced[k] else round(c, 6) for k, c in self._cost.items()},
            known_cost=round(self._cost[TOTAL], 6),
            unpriced_chip_hours=round(self._unpriced[TOTAL], 6),
        )


def _add_up(
    tpus: Iterable[BilledTpu], rates: Rates, by: str, window: Window
) -> tuple[dict[str, _Sums], _Sums]:
    groups: dict[str, _Sums] = defaultdict(_Sums)
    total = _Sums()
    for tpu in tpus:
        rate = rates.of(tpu.first.type, tpu.first.tier, tpu.first.hosts)
        for span in tpu.spans:
            if hours := window.hours_of(span):
                cost = None if rate.dollars is None else rate.dollars * hours
                for sums in (groups[getattr(span.payer, by)], total):
                    sums.add(span.activity, rate.chips * hours, cost)
    return groups, total


def _hours(tpu: BilledTpu, window: Window) -> float:
    return sum(map(window.hours_of, tpu.spans))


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
