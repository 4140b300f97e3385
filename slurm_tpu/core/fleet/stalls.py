"""Noticing a job that is first in line and waits beside usable slices, whatever the cause."""

from collections import defaultdict
from math import ceil

from msgspec import Struct, structs

from slurm_tpu.core.fleet.license_lines import in_line, license_lines
from slurm_tpu.core.fleet.nudges import Nudge, nudges_for
from slurm_tpu.core.model.cache_state import FirstInLine
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView

# Three runs of Slurm's main scheduler and six of backfill, at their default intervals.
DEADLINE = 180
_NUDGE_EVERY = 60


class Stall(Struct, frozen=True):
    job: int
    nodeset: str
    since: float
    slices: tuple[str, ...]  # that it could have
    reason: str  # Slurm's

    @property
    def message(self) -> str:
        more = f" and {len(self.slices) - 1} more" if len(self.slices) > 1 else ""
        return (
            f"job {self.job} is stalled: it is first in line for {self.nodeset}, and has waited"
            f" over {DEADLINE} s beside the usable slice {self.slices[0]}{more}"
            f" (Slurm's Reason: {self.reason})"
        )


ADVICE = "look for the job in slurmctld's log; `scontrol reconfigure` makes Slurm recount its nodes"


class QueueReview(Struct, frozen=True):
    waits: dict[str, FirstInLine]  # for the cache
    stalls: tuple[Stall, ...] = ()
    nudges: dict[str, Nudge] = {}  # by slice


def review_queue(snapshot: Snapshot, views: list[SliceView]) -> QueueReview:
    """Times each nodeset's first job in line. It needs every slice's view, and the pending jobs."""
    pending = snapshot.slurm.pending or ()
    usable = usable_slices(views) if pending else {}
    barred = _barred(snapshot, views)
    waits, stalls = {}, []
    nudges: dict[str, Nudge] = {}
    for name in (nodeset.name for nodeset in snapshot.config.nodesets):
        if not (queue := [job for job in pending if name in job.partitions]):
            continue
        parts = _first_in_line(queue, pending, barred)
        beside = _slices_for(parts, name, usable)
        waits[name] = wait = _wait(snapshot, name, parts, beside)
        late = bool(beside) and snapshot.now >= wait.since + DEADLINE
        if snapshot.now >= wait.nudged_at + _NUDGE_EVERY:
            nudges |= (due := nudges_for(snapshot, queue, usable.get(name, []), late))
            waits[name] = structs.replace(wait, nudged_at=snapshot.now) if due else wait
        if late and not parts[0].may_await_reservation and _fits_elsewhere(parts, name, usable):
            names = tuple(view.name for view in beside)
            stalls.append(Stall(wait.job, name, wait.since, names, parts[0].reason))
    return QueueReview(waits, tuple(stalls), nudges)


def usable_slices(views: list[SliceView]) -> dict[str, list[SliceView]]:
    usable = defaultdict(list)
    for view in views:
        whole = view.slice is not None and view.in_slurm
        if whole and not view.active_jobs and all(map(_usable, view.hosts)):
            usable[view.nodeset.name].append(view)
    return dict(usable)


def _usable(host: Host) -> bool:
    """Whether a job could have it. One that is off is not meant to respond."""
    silent = host.registered and "not_responding" in host.flags
    reserved = not host.flags.isdisjoint(("reserved", "maintenance"))
    busy = host.allocated or host.closing or host.rebooting
    return not (host.down or host.drained or host.marked_by_admin or busy or silent or reserved)


def _barred(snapshot: Snapshot, views: list[SliceView]) -> set[int]:
    """The jobs that are not in line, as something holds one of their components back."""
    barred = {job.group for job in snapshot.slurm.pending or () if not in_line(job, snapshot.now)}
    return barred.union(j.group for line in license_lines(snapshot, views) for j in line.held_back)


def _first_in_line(
    queue: list[PendingJob], pending: tuple[PendingJob, ...], barred: set[int]
) -> list[PendingJob]:
    """The first job's components."""
    ready = (job for job in queue if job.group not in barred)
    first = min(ready, key=lambda job: job.place_in_line, default=None)
    return [job for job in pending if first and job.group == first.group]


def _slices_for(
    parts: list[PendingJob], name: str, usable: dict[str, list[SliceView]]
) -> list[SliceView]:
    """Those of one nodeset that the job could have, or none if they are too few."""
    wanting = [job for job in parts if name in job.partitions]
    options = [[view for view in usable.get(name, ()) if _fits(job, view)] for job in wanting]
    found = {view.name: view for views in options for view in views}
    if not wanting or not all(map(_are_enough, options, wanting)):
        return []
    size = len(options[0][0].host_names)
    return list(found.values()) if len(found) >= sum(ceil(j.size / size) for j in wanting) else []


def _fits(job: PendingJob, view: SliceView) -> bool:
    hosts = set(view.host_names)
    has_room = not job.required or len(job.required) < job.size
    return (has_room or not hosts.isdisjoint(job.required)) and hosts.isdisjoint(job.excluded)


def _are_enough(views: list[SliceView], job: PendingJob) -> bool:
    hosts = {name for view in views for name in view.host_names}
    return len(hosts) >= job.size and hosts.issuperset(job.required)


def _fits_elsewhere(parts: list[PendingJob], name: str, usable: dict[str, list[SliceView]]) -> bool:
    """Whether its other components have slices too. Of the site's own nodes we cannot tell."""
    others = (job for job in parts if name not in job.partitions)
    return all(any(_slices_for(parts, p, usable) for p in job.partitions) for job in others)


def _wait(
    snapshot: Snapshot, name: str, parts: list[PendingJob], beside: list[SliceView]
) -> FirstInLine:
    last = snapshot.cache_state.first_in_line.get(name)
    if not beside:
        return FirstInLine(nudged_at=last.nudged_at if last else 0)
    if last:
        return last if last.job == parts[0].group else FirstInLine(parts[0].group, snapshot.now)
    # No pass has seen this queue, so the job is new, or no reconciler runs.
    freed = min(max(view.record.since, view.record.last_job.logged_until) for view in beside)
    return FirstInLine(parts[0].group, max(freed, *(job.eligible_at for job in parts)))
