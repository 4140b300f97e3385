"""Taking a slice from its job, where heterogeneous jobs make that harder.

Slurm ties all components to every node that any of them has had. When such a node is set DOWN, it
requeues those that are running, even if the component that had the node ended days ago.
"""

from collections.abc import Sequence

from slurm_tpu.core import nodes
from slurm_tpu.core.actions import ChangeJob, JobChange, NodeChange
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import RELEASING, Host, Job
from slurm_tpu.core.pending import PendingJob
from slurm_tpu.core.step import Step
from slurm_tpu.core.view import View


def tied_to_other_job(view: View) -> bool:
    """Whether setting its hosts DOWN would hurt a job that has finished with this slice."""
    here = {job.group for job in view.active_jobs}
    left = {j.group for j in view.jobs if j.het_leader and j.finished and j.state != "NODE_FAIL"}
    left -= here
    jobs = view.snapshot.slurm.jobs if left else ()
    return any(j.group in left and not j.finished and j.state != "COMPLETING" for j in jobs)


def take_down(view: View, hosts: Sequence[Host], reason: str) -> nodes.Actions:
    """Gets any job off the hosts and has them powered down, with no harm to a job elsewhere."""
    if not tied_to_other_job(view):
        return nodes.take_down(hosts, reason, view.snapshot.config.slurm.placeholder_address)
    jobs = [job for job in view.active_jobs if job.state != "COMPLETING"] if hosts else []
    up = [host for host in hosts if not host.waking and "powering_up" not in host.flags]
    down = [host for host in up if host.down and not host.power_down_pending]
    return (
        *map(_evict, jobs),
        *nodes.change(NodeChange.POWER_DOWN, down),
        *nodes.retire((host for host in up if not host.down), reason),
    )


def left_powering_up(view: View) -> bool:
    """Whether its hosts are POWERING_UP only because nothing but DOWN would end that."""
    idle = not view.active_jobs and not any(host.allocated for host in view.hosts)
    return bool(view.record.rearmed_at) and idle and any(host.waking for host in view.hosts)


def postpone_timeout(view: View) -> Step:
    """Restarts ResumeTimeout for such hosts, at the end of which Slurm would set them DOWN."""
    waking = [host for host in view.hosts if host.waking]
    if not waking:
        return Step(view.noting(rearmed_at=0).record)
    due = view.now >= view.record.rearmed_at + view.timeouts.resume_timeout / 4
    if not due or not tied_to_other_job(view):
        return Step(view.record)
    why = view.record.failure or "a timeout would requeue the job that once had these hosts"
    return Step(
        view.noting(rearmed_at=view.now).record, why, nodes.change(NodeChange.POWER_UP, waking)
    )


def give_up_whole_job(view: View, fleet: Fleet) -> nodes.Actions:
    """Slurm would requeue only this slice's component, and leave the others waiting on the bill."""
    group = last_group(view)
    alive = _alive(fleet, group)
    if not alive or not alive[0].het_leader:
        return ()
    job = alive[0]
    if not view.active_jobs and not _lost_a_component(view, group):
        return ()  # it is done with this slice, or has started afresh elsewhere
    known = view.snapshot.slurm.hosts
    others = [
        known[name]
        for mate in fleet.mates(job)
        if mate.name != view.name and not mate.static
        for name in mate.hosts
        if name in known
    ]
    reason = f"{RELEASING} job {job.group} lost another of its slices"
    return (_evict(job), *nodes.retire(others, reason))


def end_broken_job(view: View) -> Step:
    """Requeues or cancels the job here if Slurm alone has failed or requeued another component.

    It would hold this slice, and wait for that component, for good.
    """
    job = next((j for j in view.active_jobs if j.het_leader and j.state != "COMPLETING"), None)
    if job is None or not _lost_a_component(view, job.group):
        return Step(view.record)
    why = f"job {job.group} has lost one of its components"
    return Step(view.record, why, (*nodes.tell([job], why), _evict(job)), confirm=True)


def last_group(view: View) -> int:
    """Of the job that is here, or was last seen here. Components are numbered from the leader."""
    if view.active_jobs:
        return view.active_jobs[0].group
    last = view.record.job
    jobs = view.snapshot.slurm.jobs
    return next((j.group for j in jobs if j.het_leader <= last < j.het_leader + j.het_size), last)


def change_whole(how: JobChange, job: Job | PendingJob, text: str = "") -> ChangeJob:
    """A change to all of the job's components, but to no other task of its array."""
    return ChangeJob(how, job.group, text, "" if job.het_leader else job.name)


def _lost_a_component(view: View, group: int) -> bool:
    """Whether Slurm has failed or requeued one. A missing one may only have been forgotten."""
    slurm = view.snapshot.slurm
    listed = {job.id for job in slurm.jobs if not job.finished}
    failed = any(job.group == group and job.state == "NODE_FAIL" for job in slurm.jobs)
    waiting = (job for job in slurm.pending or () if job.group == group and not job.completing)
    return failed or any(job.id not in listed for job in waiting)


def _alive(fleet: Fleet, group: int) -> list[Job]:
    return [part for part in fleet.components(group) if part.state != "COMPLETING"]


def _evict(job: Job) -> ChangeJob:
    return change_whole(JobChange.REQUEUE if job.requeueable else JobChange.CANCEL, job)
