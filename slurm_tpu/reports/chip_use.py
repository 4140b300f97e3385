"""What reports say of chips: a job's use of them over all its runs, and the jobs that use none."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil

from msgspec import Struct, structs

from slurm_tpu import words
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.chips import (
    CURRENT_FOR,
    MOST_POINTS,
    ChipUse,
    Readings,
    Series,
    highest,
    mean,
    until_end,
)
from slurm_tpu.core.model.events import Event, EventKind

NOT_ASKED = "no reconciler has asked its hosts lately"


class JobChipUse(Struct, frozen=True):
    """A job's chip-seconds by state, on all of its slices and in all of its runs."""

    unopened: float
    idle: float
    busy: float
    unknown: float
    duty_cycle: float | None  # from 0 to 1, over the chip-seconds that are not unknown
    hbm_peak: int | None  # bytes, on the fullest chip
    hbm_total: int | None  # bytes, of one chip
    least_busy_host: str
    least_duty_cycle: float | None  # that host's
    since: float  # the time that the series span
    until: float
    duty_series: Series
    hbm_series: Series
    why_unknown: str


class IdleJob(Struct, frozen=True):
    job: int
    job_name: str  # as squeue shows it
    user: str
    nodeset: str
    unused_for: float  # seconds
    hourly_cost: float | None
    cancel_at: float | None  # if `idle_jobs` applies, and it stays idle

    def message(self, now: float) -> str:
        cost = f", at {words.dollars(self.hourly_cost)} an hour" if self.hourly_cost else ""
        fate = (
            f"; it is cancelled in {words.duration(self.cancel_at - now)}" if self.cancel_at else ""
        )
        unused = f"has used none of its chips for {words.duration(self.unused_for)}"
        return f"job {self.job_name} of {self.user} {unused}{cost}{fate}"


def running_summaries(readings: Readings, cached: CacheState, now: float) -> Iterator[Event]:
    """Yields, for each job that runs, the CHIP_USE event that it would get if it ended now."""
    runs = ((name, run) for name, record in cached.records.items() for run in record.runs)
    for name, job in runs:
        if reading := readings.get(name, {}).get(job.id):
            use, chips = reading.use, sum(reading.now.counts.values())
            if now >= reading.at + CURRENT_FOR:
                use = until_end(use, now - reading.started_at, chips, NOT_ASKED)
            event = Event(now, name, EventKind.CHIP_USE, job=job.id, user=job.user)
            yield structs.replace(event, started_at=reading.started_at, chips=use)


def of_job(summaries: Sequence[Event], unsummed: float) -> JobChipUse | None:
    """Adds up a job's CHIP_USE events. `unsummed` is the chip-seconds of its runs with none."""
    runs = [(event.started_at, event.chips) for event in summaries if event.chips]
    if not runs and not unsummed:
        return None
    uses = [use for _, use in runs]
    known = sum(use.known for use in uses)
    judged = (use for use in uses if use.least_busy_host)
    least = min(judged, key=lambda use: use.least_duty_cycle, default=None)
    since = min((start for start, _ in runs), default=0)
    until = max((start + use.seconds for start, use in runs), default=0)
    columns = _columns(runs, since, until)
    return JobChipUse(
        unopened=round(sum(use.unopened for use in uses), 1),
        idle=round(sum(use.idle for use in uses), 1),
        busy=round(sum(use.busy for use in uses), 1),
        unknown=round(sum(use.unknown for use in uses) + unsummed, 1),
        duty_cycle=round(sum(use.duty for use in uses) / known, 3) if known else None,
        hbm_peak=max((use.hbm_peak for use in uses), default=0) or None,
        hbm_total=max((use.hbm_total for use in uses), default=0) or None,
        least_busy_host=least.least_busy_host if least else "",
        least_duty_cycle=least.least_duty_cycle if least else None,
        since=since,
        until=until,
        duty_series=tuple(mean([duty for duty, _ in column]) for column in columns),
        hbm_series=tuple(highest([hbm for _, hbm in column]) for column in columns),
        why_unknown=next((use.why_unknown for use in reversed(uses) if use.why_unknown), ""),
    )


def _columns(
    runs: Iterable[tuple[float, ChipUse]], since: float, until: float
) -> list[list[tuple[int | None, int | None]]]:
    """Returns the runs' points of duty cycle and HBM, sorted into even steps through that time."""
    timed = [(start, use) for start, use in runs if use.seconds and use.duty_series]
    if not timed:
        return []
    finest = min(use.seconds / len(use.duty_series) for _, use in timed)
    count = min(MOST_POINTS, round((until - since) / finest))
    columns: list[list[tuple[int | None, int | None]]] = [[] for _ in range(count)]
    scale = count / (until - since)
    for start, use in timed:
        width = use.seconds / len(use.duty_series) * scale
        for index, point in enumerate(zip(use.duty_series, use.hbm_series, strict=False)):
            left = (start - since) * scale + index * width
            first = min(round(left), count - 1)
            for column in columns[first : max(first + 1, ceil(left + width - 0.5))]:
                column.append(point)
    return columns
