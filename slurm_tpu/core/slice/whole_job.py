"""Taking a slice from its job, and with it the job's other slices.

Heterogeneous jobs make that harder. Slurm ties all components to every node that any of them has
had. When such a node is set DOWN, it requeues those that are running, even if the component that
had the node ended days ago.
"""

from collections.abc import Iterable, Sequence

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.actions import ChangeJob, JobChange, NodeChange
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, JobIndex, PendingJob
from slurm_tpu.core.model.reasons import RELEASING
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes


def tied_to_other_job(view: SliceView) -> bool:
    """Whether setting its hosts DOWN would hurt a job that has finished with this slice."""
    return ties_other_job(view.jobs, view.snapshot.slurm.index)


def ties_other_job(jobs: Sequence[Job], index: JobIndex) -> bool:
    """Whether one of some hosts' jobs is the ended component of a job that goes on elsewhere."""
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
    """Whether its hosts are POWERING_UP only because nothing but DOWN would end that."""
    return (
        bool(view.record.wake.timeout_restarted_at)
        and not view.wanted
        and any(h.waking for h in view.hosts)
    )


def postpone_timeout(view: SliceView) -> Step:
    """Restarts ResumeTimeout for such hosts, at the end of which Slurm would set them DOWN."""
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


def give_up(view: SliceView, fleet: Fleet, cause: str) -> node_changes.Actions:
    """Releases the other slices of the job that this one has failed, which would wait on the bill.

    Slurm requeues or fails an ordinary job by itself, but only one component of any other.
    """
    group, slurm = last_group(view), view.snapshot.slurm
    job = next((j for j in slurm.index.components(group) if j.state != "COMPLETING"), None)
    if job is None or not _is_multislice(job, fleet):
        return ()
    if not view.active_jobs and not slurm.index.lost_a_component(group):
        return ()  # it is done with this slice, or has started afresh elsewhere
    others = (s.name for s in fleet.job_slices.of(group) if s.name != view.name)
    return (
        *node_changes.comment(slurm.index.components(group) if view.active_jobs else (), cause),
        *([evict(job)] if job.het_leader else ()),
        *release_slices(view, others, group),
    )


def release_slices(view: SliceView, names: Iterable[str], group: int) -> node_changes.Actions:
    """Has Slurm power down those of a job's other slices that are not static."""
    known = view.snapshot.slurm.hosts
    slices = (view.snapshot.slices[name] for name in names)
    hosts = [known[name] for s in slices if not s.static for name in s.hosts if name in known]
    return node_changes.retire(hosts, f"{RELEASING} job {group} lost another of its slices")


def end_broken_job(view: SliceView) -> Step:
    """Requeues or cancels the job here if Slurm alone has failed or requeued another component.

    It would hold this slice, and wait for that component, for good.
    """
    job = next((j for j in view.active_jobs if j.het_leader and j.state != "COMPLETING"), None)
    if job is None or not view.snapshot.slurm.index.lost_a_component(job.group):
        return Step(view.record)
    why = f"job {job.group} has lost one of its components"
    return Step(view.record, why, (*node_changes.tell([job], why), evict(job)), recheck=True)


def last_group(view: SliceView) -> int:
    """The group of the job that is here, or was last seen here."""
    jobs = view.active_jobs
    return jobs[0].group if jobs else view.snapshot.slurm.index.group_of(view.record.last_job.id)


def change_whole(how: JobChange, job: Job | PendingJob, text: str = "") -> ChangeJob:
    """A change to all of the job's components, but to no other task of its array."""
    return ChangeJob(how, job.group, text, "" if job.het_leader else job.name)


def _is_multislice(job: Job, fleet: Fleet) -> bool:
    """Whether its slices stand or fall together.

    Single-host TPUs in one request are ordinary nodes to a job, and serve its next run.
    """
    slices = fleet.job_slices.of(job.group)
    return bool(job.het_leader) or sum(len(slice_.hosts) > 1 for slice_ in slices) > 1


def evict(job: Job) -> ChangeJob:
    return change_whole(JobChange.REQUEUE if job.requeueable else JobChange.CANCEL, job)
