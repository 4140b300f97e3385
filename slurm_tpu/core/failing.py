"""Giving a slice up: tell its job why, get the job off it, and hand it to suspend."""

from slurm_tpu.core import nodes
from slurm_tpu.core.actions import ChangeJob, JobChange
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import RELEASING, Host, our_reason
from slurm_tpu.core.memory import Phase
from slurm_tpu.core.step import Step, confirmed, event, inferred
from slurm_tpu.core.view import View

_LOSSES = {
    TpuState.PREEMPTED: "was preempted",
    TpuState.TERMINATED: "was terminated by Google",
    TpuState.BROKEN: "could not be repaired",
    TpuState.DELETING: "is being deleted from outside",
    TpuState.STOPPING: "is being stopped from outside",
    TpuState.STOPPED: "was stopped from outside",
}


def fail(view: View, fleet: Fleet, cause: str, failure: str) -> Step:
    """A job is left to finish unless we can see that its TPU no longer works."""
    reason = our_reason(cause)
    may_work = not view.known or (view.live and view.state is not TpuState.REPAIRING)
    if view.running_job and may_work:
        hurt = _give_up_whole_job(view, fleet) if any(h.down for h in view.hosts) else ()
        actions = (*hurt, *nodes.retire(view.hosts, reason))
    else:
        placeholder = view.snapshot.config.slurm.placeholder_address
        hosts = [
            host for host in view.hosts if host.broken or not (host.asleep and host.marked_by_admin)
        ]
        actions = (
            *nodes.tell(view.active_jobs, cause),
            *_give_up_whole_job(view, fleet),
            *nodes.take_down(hosts, reason, placeholder),
        )
    view = view.noting(
        phase=Phase.RELEASING, since=view.now, failure=cause, stage="", suspect_since=0
    )
    return Step(view.record, cause, actions, (event(view, Kind.FAILED, cause, failure),))


def fail_if_lost(view: View, fleet: Fleet) -> Step | None:
    """For hosts that Slurm takes to be up."""
    if not view.known or view.live:
        return None
    holding, record = view.holding, view.record
    # A stranger's TPU of this name may be ours from before the controller was renamed.
    doubtful = (view.strangers and not host_trouble(view)) or _may_be_out_of_sight(view)
    if holding is None and doubtful:
        return None
    if holding is None:
        loss = "is gone from the cloud"
    elif holding.tpu is None or holding.queue_over:
        loss = "was taken back by Google"
    else:
        loss = _LOSSES[holding.tpu.state]
    where = f" in {record.ref.zone}" if record.ref else ""
    outlook = "a batch job will run again" if view.active_jobs else "it will be replaced"
    cause = f"TPU {view.name}{where} {loss}; {outlook}"
    step = fail(view, fleet, cause, "preempted" if holding and holding.dead else "lost")
    return confirmed(step) if holding else inferred(step)


def fail_if_beyond_repair(view: View, fleet: Fleet) -> Step | None:
    since, limit = view.record.suspect_since, view.timeouts.repair_limit
    if view.state is not TpuState.REPAIRING or not since or view.now - since < limit:
        return None
    cause = f"its TPU has been in repair for over {limit} s; the slice will be replaced"
    return inferred(fail(view, fleet, cause, "repair"))


def host_trouble(view: View) -> str:
    """What Slurm holds against the slice's hosts, naming them."""
    broken = [host for host in view.hosts if host.broken and not host.powering_down]
    if not broken:
        return ""
    names = _names(broken)
    if "powered_down" in broken[0].flags:
        return f"{names} never registered within resume_timeout"
    return f"Slurm took {names} out of service: {broken[0].verdict}"


def _names(hosts: list[Host]) -> str:
    shown = ", ".join(host.name for host in hosts[:4])
    return shown if len(hosts) <= 4 else f"{shown} and {len(hosts) - 4} more"


def _may_be_out_of_sight(view: View) -> bool:
    """With no record, a TPU could be in a project that has left the config. Its hosts answer."""
    silent = any(host.down or "not_responding" in host.flags for host in view.hosts)
    return view.record.ref is None and view.occupied and not silent


def _give_up_whole_job(view: View, fleet: Fleet) -> nodes.Actions:
    """Slurm would requeue only this slice's component, and leave the others waiting on the bill."""
    here = view.active_jobs
    group = here[0].group if here else _last_group(view)
    alive = [part for part in fleet.components(group) if part.state != "COMPLETING"]
    if not alive or not alive[0].het_leader:
        return ()
    job = alive[0]
    # Slurm lists no nodes for a component that it has requeued.
    whole = [j for j in view.snapshot.slurm.jobs if j.group == group and j.state != "NODE_FAIL"]
    if not here and len(whole) >= job.het_size:
        return ()  # it is done with this slice, or has started afresh elsewhere
    how = JobChange.REQUEUE if job.requeueable else JobChange.CANCEL
    known = view.snapshot.slurm.hosts
    others = [
        known[name]
        for mate in fleet.mates(job)
        if mate.name != view.name and not mate.static
        for name in mate.hosts
        if name in known
    ]
    reason = f"{RELEASING} job {job.group} lost another of its slices"
    return (ChangeJob(how, job.group), *nodes.retire(others, reason))


def _last_group(view: View) -> int:
    """Of the job last seen here. A heterogeneous job's components are numbered from its leader."""
    last = view.record.job
    jobs = view.snapshot.slurm.jobs
    return next((j.group for j in jobs if j.het_leader <= last < j.het_leader + j.het_size), last)
