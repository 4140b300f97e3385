"""Notices jobs that wait beside free slices, whatever the cause, and gets Slurm to start them."""

from collections import Counter
from collections.abc import Container
from math import ceil

from msgspec import Struct

from slurm_tpu.core.fleet.pool_line import is_awake
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model.actions import ChangeJob, JobChange, JobDecision
from slurm_tpu.core.model.cache_state import STALL_DEADLINE, FirstInLine
from slurm_tpu.core.model.hosts import RELEASING, Host
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes

ADVICE = "look for the job in slurmctld's log; `scontrol reconfigure` makes Slurm recount its nodes"
# Slurm starts most jobs within this time, and must not be raced for their nodes.
_NUDGE_AFTER = 10
_NUDGE_EVERY = 60


class Stall(Struct, frozen=True):
    job: int
    nodeset: str
    since: float
    slices: tuple[str, ...]  # that the job could have
    reason: str  # Slurm's

    @property
    def message(self) -> str:
        more = f" and {len(self.slices) - 1} more" if len(self.slices) > 1 else ""
        return (
            f"job {self.job} is stalled: it is first in line for {self.nodeset}, and has waited"
            f" over {STALL_DEADLINE} s beside the usable slice {self.slices[0]}{more}"
            f" (Slurm's Reason: {self.reason})"
        )


class Review(Struct, frozen=True):
    """How long one nodeset's first job in line has waited."""

    first: FirstInLine  # for the cache
    late: bool  # it has waited beside enough free slices for longer than STALL_DEADLINE
    stall: Stall | None  # and nothing that we know of explains that


def find_stalls(queue: Queue) -> tuple[Stall, ...]:
    """Returns the stalled job of each nodeset that has one."""
    return tuple(filter(None, (review(queue, nodeset).stall for nodeset in queue.by_nodeset)))


def review(queue: Queue, nodeset: str) -> Review:
    """Times the first job in line for a nodeset that has pending jobs."""
    parts = _first_in_line(queue, nodeset) if queue.free(nodeset) else []
    beside = queue.slices_for(parts, nodeset, queue.free(nodeset))
    first = _timed(queue.snapshot, nodeset, parts, beside)
    late = first.is_late(queue.snapshot.now)
    if not late or not _others_fit(parts, nodeset, queue):
        return Review(first, late, None)
    names = tuple(view.name for view in beside)
    return Review(first, late, Stall(first.job, nodeset, first.since, names, parts[0].reason))


def nudge(queue: Queue, nodeset: str, found: Review, quiet: Container[str]) -> list[JobDecision]:
    """Returns what makes Slurm look again at the nodeset's free slices and waiting jobs.

    Only the hosts of `quiet` slices are changed, so that this crosses no step of a slice.
    """
    now, free = queue.snapshot.now, queue.free(nodeset)
    if not free or now < found.first.nudged_at + _NUDGE_EVERY:
        return []
    jobs = (job for parts in queue.unlike([nodeset]) for job in parts if not job.awaits_licenses)
    asking = (job for job in jobs if queue.asks_for(job, nodeset))
    waiting = [job for job in asking if job.eligible(now - _NUDGE_AFTER)]
    if not waiting:
        return []
    why = f"a job is waiting beside usable slices of {nodeset}"
    changes = _run_backfill(queue.snapshot, waiting, len(free))
    decisions = [JobDecision(change.job, why, (change,)) for change in changes]
    decisions += _make_room(queue, nodeset, quiet)
    hosts = {
        view.name: skipped
        for view in free
        if view.name in quiet
        if (skipped := [h for h in view.hosts if (found.late or _may_be_skipped(h)) and h.asleep])
    }
    if actions := node_changes.make_available([host for each in hosts.values() for host in each]):
        job = found.first.job or waiting[0].group
        decisions.append(JobDecision(job, why, actions, tuple(hosts)))
    # Only once for a job, as this restarts the hosts' idle time.
    if found.first.job and found.first.nudged_at < found.first.since + _NUDGE_AFTER <= now:
        beside = queue.slices_for(_first_in_line(queue, nodeset), nodeset, free)
        idle = (host for view in beside if view.name in quiet for host in view.hosts)
        if actions := node_changes.ask_to_register(idle):
            decisions.append(JobDecision(found.first.job, why, actions))
    return decisions


def _make_room(queue: Queue, nodeset: str, quiet: Container[str]) -> list[JobDecision]:
    """Releases idle slices that a job cannot have, where max_slices keeps it from another."""
    parts, allowed = queue.first_without_room(nodeset)
    if not parts or queue.fleet.room_is_coming(config := allowed[0].nodeset):
        return []
    fleet, names = queue.fleet, {view.name for view in allowed}
    capped = (
        p for p in fleet.capacity_lists[nodeset] if p.max_slices and not fleet.cooldowns.of(p)
    )
    entries = {place.label for place in capped} if not fleet.open_places(config) else set()
    others = (v for v in queue.free(nodeset) if v.name in quiet and v.name not in names)
    idle = [v for v in others if not v.static and v.cloud_slice and v.cloud_slice.entry in entries]
    hosts = sum(job.size for job in parts if queue.asks_for(job, nodeset))
    lacking = ceil(hosts / config.accelerator.hosts) - sum(map(is_awake, allowed))
    chosen = list(filter(is_awake, idle))[: max(0, lacking)]
    why = f"its room under max_slices goes to job {parts[0].group}"
    actions = node_changes.retire((h for view in chosen for h in view.hosts), f"{RELEASING} {why}")
    slices = tuple(view.name for view in chosen)
    return [JobDecision(parts[0].group, why, actions, slices)] if actions else []


def _first_in_line(queue: Queue, nodeset: str) -> list[PendingJob]:
    """Returns the components of the first job that nothing but a lack of nodes holds back."""
    lacking = False  # where the site sets bf_licenses, later jobs wait for such a job's licenses
    for parts in queue.unlike([nodeset]):
        if any(queue.lacks_licenses(job) or (lacking and job.awaits_licenses) for job in parts):
            lacking = True
        elif queue.slices_for(parts, nodeset, queue.in_service(nodeset)):
            return parts
    return []


def _others_fit(parts: list[PendingJob], nodeset: str, queue: Queue) -> bool:
    """Returns whether the job's other components have slices. We do not know the site's nodes."""
    others = (names for names in map(queue.nodesets_of, parts) if nodeset not in names)
    return all(any(queue.slices_for(parts, n, queue.free(n)) for n in names) for names in others)


def _timed(
    snapshot: Snapshot, nodeset: str, parts: list[PendingJob], beside: list[SliceView]
) -> FirstInLine:
    last = snapshot.cache_state.first_in_line.get(nodeset)
    if not beside:
        return FirstInLine(nudged_at=last.nudged_at if last else 0)
    if last:
        return last if last.job == parts[0].group else FirstInLine(parts[0].group, snapshot.now)
    # No pass has seen this queue, so the job is new, or no reconciler runs.
    freed = min(max(view.record.since, view.record.last_job.logged_until) for view in beside)
    return FirstInLine(parts[0].group, max(freed, *(job.eligible_at for job in parts)))


def _may_be_skipped(host: Host) -> bool:
    """Returns whether Slurm may be leaving this sleeping host out when it schedules.

    Backfill leaves out one that was DOWN before it powered down, which its Reason shows. A
    restarted slurmctld leaves out one that is flagged as not responding, as after `state=resume`.
    """
    return host.marked_by_us or bool(host.verdict) or "not_responding" in host.flags


def _run_backfill(snapshot: Snapshot, waiting: list[PendingJob], slices: int) -> list[ChangeJob]:
    """Returns changes that make backfill run, as nothing else starts a heterogeneous job.

    Backfill runs only after some change, and the passing of a begin time is none. It also starts
    no job that has a finished component, until a requeue has brought that component back.
    """
    sizes = Counter(job.group for job in waiting if job.het_leader and job.requeueable)
    groups = [group for group, size in sizes.items() if size <= slices]
    ended = filter(snapshot.slurm.index.finished_a_component, groups)
    requeues = [ChangeJob(JobChange.REQUEUE, group) for group in ended]
    return requeues or [ChangeJob(JobChange.TOUCH, group) for group in groups[:1]]
