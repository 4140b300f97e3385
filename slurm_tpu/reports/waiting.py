"""What a waiting job is behind, and how long its slice usually takes to wake."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from msgspec import Struct

from slurm_tpu import words
from slurm_tpu.core.fleet.queue import in_line
from slurm_tpu.core.model import array_tasks
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.reports import history
from slurm_tpu.reports.partial_snapshot import PartialSnapshot

_WAKES = 20  # of a nodeset, the latest
_BLOCKS = 16  # of the event log, the newest
_NAMED = 5  # jobs in one sentence
_NO_LIMIT = 300 * 86400  # Slurm ends a job with no time limit after a year


class JobAhead(Struct, frozen=True):
    name: str  # as squeue shows it
    state: str
    user: str = ""  # of one that has a slice
    seconds_left: float | None = None  # of its time limit, if it runs and has one


class UsualWake(Struct, frozen=True):
    nodeset: str
    seconds: float  # the median, from Slurm's request until every host had registered
    wakes: int


def jobs_ahead(ids: Collection[int], observed: PartialSnapshot, tasks: str = "") -> list[JobAhead]:
    """Those on the slices that these pending jobs could have, and those before them in line.

    An array's pending tasks share one id, so `tasks` says which of them are meant.
    """
    now, pending = observed.snapshot.now, observed.snapshot.slurm.pending or ()
    own = [job for job in pending if job.id in ids and not job.completing]
    if not own:
        return []
    wanted = {name for job in own for name in job.partitions}
    views = (view for view in observed.views if view.slice and view.nodeset.name in wanted)
    holding = {job.id: job for view in views for job in view.active_jobs if job.id not in ids}
    place = min(job.place_in_line for job in own)
    earlier = [
        job
        for job in pending
        if job.place_in_line < place and in_line(job, now) and not wanted.isdisjoint(job.partitions)
    ]
    return [
        *(_holder(job, now) for job in sorted(holding.values(), key=lambda job: job.ended_at)),
        *map(_queued, sorted(earlier, key=lambda job: job.place_in_line)),
        *_earlier_tasks(own, tasks),
    ]


def usual_wakes(
    nodesets: Collection[str], newest_first: Iterator[history.Block]
) -> list[UsualWake]:
    blocks = [block.events() for block in islice(newest_first, _BLOCKS if nodesets else 0)]
    events = (event for block in reversed(blocks) for event in block if event.nodeset in nodesets)
    taken = defaultdict(list)
    for nodeset, seconds in _wakes(events):
        taken[nodeset].append(seconds)
    latest = {nodeset: each[-_WAKES:] for nodeset, each in sorted(taken.items())}
    return [UsualWake(name, statistics.median(each), len(each)) for name, each in latest.items()]


def describe_ahead(jobs: list[JobAhead]) -> str:
    named = [_job_words(job) for job in jobs[:_NAMED]]
    return "; ".join([*named, f"{len(jobs) - _NAMED} more"] if len(jobs) > _NAMED else named)


def describe_wake(wake: UsualWake) -> str:
    over = (
        f"the median of its last {wake.wakes} wakes" if wake.wakes > 1 else "its only wake so far"
    )
    return f"a slice of {wake.nodeset} is usually up in {words.duration(wake.seconds)} ({over})"


def _holder(job: Job, now: float) -> JobAhead:
    limited = job.running and 0 < job.ended_at - now < _NO_LIMIT
    left = round(job.ended_at - now) if limited else None
    return JobAhead(job.squeue_id, job.state, job.user, left)


def _queued(job: PendingJob) -> JobAhead:
    return JobAhead(job.squeue_id, "PENDING")


def _earlier_tasks(own: list[PendingJob], tasks: str) -> Iterator[JobAhead]:
    for job in own:
        array, _, listed = job.name.partition("_")
        if earlier := array_tasks.before(tasks, listed):
            yield JobAhead(f"{array}_{earlier}", "PENDING")


def _wakes(events: Iterable[Event]) -> Iterator[tuple[str, float]]:
    """The nodeset and the length of each wake that ended well."""
    asked: dict[str, float] = {}
    for event in events:
        if event.event is EventKind.REQUESTED:
            asked[event.slice] = event.time
        elif event.event is EventKind.REGISTERED and event.slice in asked:
            yield event.nodeset, max(0, event.time - asked.pop(event.slice))


def _job_words(job: JobAhead) -> str:
    owner = f" of {job.user}" if job.user else ""
    left = f" for at most {words.duration(job.seconds_left)} more" if job.seconds_left else ""
    return f"job {job.name}{owner}, {job.state.lower()}{left}"
