"""Takes a slice's hosts down without harm to a job that goes on elsewhere.

Heterogeneous jobs make that hard. Slurm ties all components to every node that any of them has
had. When such a node is set DOWN, it requeues those that are running, even if the component that
had the node ended days ago.
"""

from collections.abc import Iterable, Sequence

from slurm_tpu.core.model.actions import ChangeJob, JobChange, NodeChange
from slurm_tpu.core.model.hosts import RELEASING, Host
from slurm_tpu.core.model.jobs import Job, JobIndex, PendingJob
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes


def tied_to_other_job(view: SliceView) -> bool:
    """Returns whether setting the hosts DOWN would hurt a job that has finished with this slice."""
    return ties_other_job(view.jobs, view.snapshot.slurm.index)


def ties_other_job(jobs: Sequence[Job], index: JobIndex) -> bool:
    """Returns whether one of the jobs is the ended component of a job that goes on elsewhere."""
    here = {job.group for job in jobs if not job.finished}
    left = {
        job.group for job in jobs if job.het_leader and job.finished and job.state != "NODE_FAIL"
    }
    return any(map(index.alive, left - here))


def take_down(view: SliceView, hosts: Sequence[Host], reason: str) -> node_changes.Actions:
    """Gets any job off the hosts and has them powered down, with no harm to a job elsewhere."""
    if tied_to_other_job(view):
        return vacate(hosts, view.active_jobs, reason)
    return node_changes.take_down(hosts, reason, view.snapshot.config.slurm.placeholder_address)


def vacate(hosts: Sequence[Host], jobs: Sequence[Job], reason: str) -> node_changes.Actions:
    """Takes hosts down without setting any DOWN. Those that are powering up have to stay so."""
    up = [host for host in hosts if not host.waking and "powering_up" not in host.flags]
    down = [host for host in up if host.down and not host.power_down_pending]
    return (
        *(evict(job) for job in jobs if hosts and job.state != "COMPLETING"),
        *node_changes.change(NodeChange.POWER_DOWN, down),
        *node_changes.retire((host for host in up if not host.down), reason),
    )


def left_powering_up(view: SliceView) -> bool:
    """Returns whether the hosts are POWERING_UP only because nothing but DOWN would end that."""
    postponed = view.record.wake.timeout_restarted_at != 0
    return postponed and not view.wanted and any(host.waking for host in view.hosts)


def postpone_timeout(view: SliceView) -> Step:
    """Restarts ResumeTimeout for hosts left POWERING_UP, before Slurm would set them DOWN."""
    waking = [host for host in view.hosts if host.waking]
    if not waking:
        return Step(view.with_wake(timeout_restarted_at=0).record)
    due = view.now >= view.record.wake.timeout_restarted_at + view.timeouts.resume_timeout / 4
    if not due or not tied_to_other_job(view):
        return Step(view.record)
    failure = view.record.failure
    why = failure.cause if failure else "a timeout would requeue the job that once had these hosts"
    return Step(
        view.with_wake(timeout_restarted_at=view.now).record,
        why,
        node_changes.change(NodeChange.POWER_UP, waking),
    )


def release_slices(view: SliceView, names: Iterable[str], group: int) -> node_changes.Actions:
    """Has Slurm power down those of a job's other slices that are not static."""
    known = view.snapshot.slurm.hosts
    slices = (view.snapshot.slices[name] for name in names)
    hosts = [known[name] for s in slices if not s.static for name in s.hosts if name in known]
    return node_changes.retire(hosts, f"{RELEASING} job {group} cannot have all of its slices")


def last_group(view: SliceView) -> int:
    """Returns the group of the job that is on the slice, or was last seen there."""
    jobs = view.active_jobs
    return jobs[0].group if jobs else view.snapshot.slurm.index.group_of(view.record.last_job.id)


def change_whole(how: JobChange, job: Job | PendingJob, text: str = "") -> ChangeJob:
    """Returns a change to all of the job's components, but to no other task of its array."""
    return ChangeJob(how, job.group, text, "" if job.het_leader else job.name)


def evict(job: Job) -> ChangeJob:
    """Returns the change that requeues the whole job, or cancels it if it cannot be requeued."""
    return change_whole(JobChange.REQUEUE if job.requeueable else JobChange.CANCEL, job)
