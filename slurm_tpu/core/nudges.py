"""Getting Slurm to start a job on slices that it shows as idle, and yet passes over."""

from collections import Counter

from slurm_tpu.core import nodes
from slurm_tpu.core.actions import ChangeJob, JobChange
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.pending import PendingJob
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.view import View

# Slurm starts most jobs within this time, and must not be raced for their nodes.
_AFTER = 10


def nudges_for(
    snapshot: Snapshot, queue: list[PendingJob], usable: list[View], stalled: bool
) -> dict[str, nodes.Actions]:
    """By slice, for one nodeset's pending jobs and usable slices."""
    waiting = [job for job in queue if job.eligible(snapshot.now - _AFTER)]
    if not waiting or not usable:
        return {}
    nudges = {
        view.name: nodes.make_available(
            [h for h in view.hosts if h.asleep and (stalled or _may_be_passed_over(h))]
        )
        for view in usable
    }
    nudges[usable[0].name] += _run_backfill(snapshot, waiting, len(usable))
    return {name: actions for name, actions in nudges.items() if actions}


def _may_be_passed_over(host: Host) -> bool:
    """Backfill leaves out a host that was DOWN before it powered down, which its Reason shows.

    A restarted slurmctld leaves out one that is flagged as not responding, as it is after an
    admin's `state=resume`.
    """
    return host.marked_by_us or bool(host.verdict) or "not_responding" in host.flags


def _run_backfill(snapshot: Snapshot, waiting: list[PendingJob], slices: int) -> nodes.Actions:
    """Only backfill starts a heterogeneous job, and it runs only after some change.

    The passing of a begin time is none. And it starts no job that has a finished component, until a
    requeue has brought that back.
    """
    sizes = Counter(job.group for job in waiting if job.het_leader and job.requeueable)
    groups = [group for group, size in sizes.items() if size <= slices]
    ended = {job.group for job in snapshot.slurm.jobs if job.state in ("CANCELLED", "COMPLETED")}
    requeues = tuple(ChangeJob(JobChange.REQUEUE, group) for group in groups if group in ended)
    return requeues or tuple(ChangeJob(JobChange.TOUCH, group) for group in groups[:1])
