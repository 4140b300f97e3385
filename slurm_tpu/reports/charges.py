"""Billed time, summed by who is charged for it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

from msgspec import Struct, structs

from slurm_tpu.config import accelerators
from slurm_tpu.core.model.events import Event
from slurm_tpu.reports.billed_time import Activity, BilledSpan, BilledTpu

# MERGED: The period that a report covers.

HOUR = 3600


class Window(Struct, frozen=True):
    since: float
    until: float

    def __contains__(self, time: float) -> bool:
        return self.since <= time < self.until

    def hours(self, start: float, end: float) -> float:
        """How much of the time from `start` to `end` is inside it."""
        return max(0, min(end, self.until) - max(start, self.since)) / HOUR

    def from_(self, time: float) -> "Window":
        """The part of it that is not before `time`, which may be empty."""
        return Window(min(max(self.since, time), self.until), self.until)


TOTAL = "total"
WARM = "(warm)"


class UsageLine(Struct, frozen=True):
    """The sums for one user, account, nodeset or tier: of each activity, and their total."""

    name: str
    chip_hours: dict[str, float]
    cost: dict[str, float | None]  # None wherever some of the chip-hours have no price
    known_cost: float
    unpriced_chip_hours: float
    warm: bool = False  # the line of keep_warm, whose time is on no other


class JobLine(UsageLine, frozen=True):
    job: int = 0  # 0: the line of keep_warm, or of time with no job to charge
    user: str = ""
    account: str = ""


class JobCost(Struct, frozen=True):
    lines: list[JobLine]  # one for each component or task that has been charged
    total: UsageLine


class Charge(Struct, frozen=True):
    span: BilledSpan
    chip_hours: float
    cost: float | None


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
            if chip_hours := chips * window.hours(span.start, span.end):
                yield Charge(span, chip_hours, None if price is None else price * chip_hours)


def lines_by(by: str, charged: Sequence[Charge]) -> list[UsageLine]:
    """A line for each value of that field of the events, and one for warm time. Largest first."""
    paid = [each for each in charged if not each.span.warm]
    lines = list[UsageLine](_job_lines(paid) if by == "job" else _named_lines(by, paid))
    if warm := [each for each in charged if each.span.warm]:
        line = structs.replace(summed(WARM, warm), warm=True)
        lines.append(JobLine(**structs.asdict(line)) if by == "job" else line)
    return sorted(lines, key=lambda line: (-line.chip_hours[TOTAL], line.name))


def job_cost(ids: Collection[int], charged: Iterable[Charge]) -> JobCost:
    """These jobs' lines, as `lines_by` gives them, and their total."""
    own = [each for each in charged if each.span.payer.job in ids and not each.span.warm]
    return JobCost(sorted(_job_lines(own), key=lambda line: line.job), summed(TOTAL, own))


def summed(name: str, charged: Iterable[Charge]) -> UsageLine:
    hours = dict.fromkeys([*(activity.value for activity in Activity), TOTAL], 0.0)
    cost, unpriced = hours.copy(), hours.copy()
    for charge in charged:
        for key in (charge.span.activity.value, TOTAL):
            hours[key] += charge.chip_hours
            if charge.cost is None:
                unpriced[key] += charge.chip_hours
            else:
                cost[key] += charge.cost
    return UsageLine(
        name=name,
        chip_hours={key: round(each, 6) for key, each in hours.items()},
        cost={key: None if unpriced[key] else round(each, 6) for key, each in cost.items()},
        known_cost=round(cost[TOTAL], 6),
        unpriced_chip_hours=round(unpriced[TOTAL], 6),
    )


def _priced_for(event: Event) -> tuple[str, str, str]:
    return event.type, event.tier, event.zone


def _named_lines(by: str, charged: Iterable[Charge]) -> Iterator[UsageLine]:
    groups: dict[str, list[Charge]] = defaultdict(list)
    for charge in charged:
        groups[getattr(charge.span.payer, by)].append(charge)
    return (summed(name, group) for name, group in groups.items())


def _job_lines(charged: Sequence[Charge]) -> Iterator[JobLine]:
    """A line for each id and user, as ids come round again. A boot may lack its job's user."""
    payers = (charge.span.payer for charge in charged)
    users = {payer.job: payer.user for payer in payers if payer.job and payer.user}
    groups: dict[tuple[int, str], list[Charge]] = defaultdict(list)
    for charge in charged:
        payer = charge.span.payer
        groups[payer.job, payer.user or users.get(payer.job, "")].append(charge)
    for (job, user), group in groups.items():
        latest = max(group, key=lambda each: (bool(each.span.payer.user), each.span.start))
        sums = structs.asdict(summed(str(job or ""), group))
        yield JobLine(**sums, job=job, user=user, account=latest.span.payer.account)
