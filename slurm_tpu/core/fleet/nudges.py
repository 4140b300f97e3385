"""Getting Slurm to start a job on slices that it shows as idle, and yet passes over."""

from collections import Counter

from msgspec import Struct, structs

from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView

# Slurm starts most jobs within this time, and must not be raced for their nodes.
_AFTER = 10


class Nudge(Struct, frozen=True):
    hosts: tuple[Host, ...] = ()  # to be made available again
    jobs: tuple[ChangeJob, ...] = ()


def nudges_for(
    snapshot: Snapshot, queue: list[PendingJob], usable: list[SliceView], stalled: bool
) -> dict[str, Nudge]:
    """What to do for one nodeset's pending jobs, by usable slice."""
    waiting = [job for job in queue if job.eligible(snapshot.now - _AFTER)]
    if not waiting or not usable:
        return {}
    nudges = {
        v.name: Nudge(tuple(h for h in v.hosts if h.asleep and (stalled or _may_be_passed_over(h))))
        for v in usable
    }
    first = usable[0].name
    jobs = _run_backfill(snapshot, waiting, len(usable))
    nudges[first] = structs.replace(nudges[first], jobs=jobs)
    return {name: nudge for name, nudge in nudges.items() if nudge != Nudge()}


def _may_be_passed_over(host: Host) -> bool:
    """Whether Slurm may be leaving this sleeping host out.

    Backfill leaves out one that was DOWN before it powered down, which its Reason shows. A
    restarted slurmctld leaves out one that is flagged as not responding, as after `state=resume`.
    """
    return host.marked_by_us or bool(host.verdict) or "not_responding" in host.flags


def _run_backfill(
    snapshot: Snapshot, waiting: list[PendingJob], slices: int
) -> tuple[ChangeJob, ...]:
    """Changes that make backfill run, as nothing else starts a heterogeneous job.

    It runs only after some change, and the passing of a begin time is none. And it starts no job
    that has a finished component, until a requeue has brought that back.
    """
    sizes = Counter(job.group for job in waiting if job.het_leader and job.requeueable)
    groups = [group for group, size in sizes.items() if size <= slices]
    ended = {job.group for job in snapshot.slurm.jobs if job.state in ("CANCELLED", "COMPLETED")}
    requeues = tuple(ChangeJob(JobChange.REQUEUE, group) for group in groups if group in ended)
    return requeues or tuple(ChangeJob(JobChange.TOUCH, group) for group in groups[:1])
