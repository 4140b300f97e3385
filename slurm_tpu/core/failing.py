"""Giving a slice up: tell its job why, get the job off it, and hand it to suspend."""

from msgspec import structs

from slurm_tpu.core import calls, components, nodes, removal
from slurm_tpu.core.cloud import Fault, FaultKind, TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import Host, our_reason, with_keep
from slurm_tpu.core.memory import Phase, Refusal, Requeue
from slurm_tpu.core.step import Exhausted, PreemptedEarly, Step, confirmed, event, inferred
from slurm_tpu.core.view import View

_LOSSES = {
    TpuState.PREEMPTED: "was preempted",
    TpuState.TERMINATED: "was terminated by Google",
    TpuState.BROKEN: "could not be repaired",
    TpuState.DELETING: "is being deleted from outside",
    TpuState.STOPPING: "is being stopped from outside",
    TpuState.STOPPED: "was stopped from outside",
}
# A TPU that is preempted within this many seconds of coming up has done no work worth its boot.
_EARLY = 300
_NO_CAUSE = Fault(FaultKind.TRANSIENT, "Google gave no cause")


def fail(
    view: View, fleet: Fleet, cause: str, failure: str, retry: bool = False, keep_for: int = 0
) -> Step:
    """Takes the slice out of service. A job is left to finish unless its TPU is seen not to work.

    `retry`: another TPU may well do, so neither the job nor the hosts wait once this one is gone.
    `keep_for`: seconds for which a TPU that is up stays so.
    """
    reason, group = our_reason(cause), components.last_group(view)
    if keep_for and view.live:
        reason = with_keep(reason, view.now + keep_for)
    unseen = not view.known or bool(name_conflict(view))
    may_work = unseen or (view.live and view.state is not TpuState.REPAIRING)
    if view.running_job and may_work:
        hurt = components.give_up_whole_job(view, fleet) if any(h.down for h in view.hosts) else ()
        actions = (*hurt, *nodes.retire(view.hosts, reason))
    else:
        hosts = [
            host for host in view.hosts if host.broken or not (host.asleep and host.marked_by_admin)
        ]
        actions = (
            *nodes.tell(view.active_jobs, cause),
            *nodes.comment(fleet.components(group) if view.active_jobs else (), cause),
            *components.give_up_whole_job(view, fleet),
            *components.take_down(view, hosts, reason),
        )
    view = view.noting(
        phase=Phase.RELEASING,
        since=view.now,
        failure=cause,
        stage="",
        suspect_since=0,
        retry=retry,
        requeue=Requeue(group, view.now) if retry and group else None,
    )
    events = (event(view, Kind.FAILED, cause, failure),)
    return Step(view.record, cause, tuple(dict.fromkeys(actions)), events)


def fail_if_lost(view: View, fleet: Fleet) -> Step | None:
    """For hosts that Slurm takes to be up."""
    if not view.known or view.live:
        return None
    holding, record = view.holding, view.record
    # A stranger's TPU of this name may be ours from before the controller was renamed.
    doubtful = (view.strangers and not host_trouble(view)) or _may_be_out_of_sight(view)
    if holding is None and doubtful:
        return None
    if fault := _late_fault(view):
        return confirmed(_fail_late(view, fleet, fault))
    if holding is None:
        loss = "is gone from the cloud"
    elif holding.tpu is None or holding.queue_over:
        loss = "was taken back by Google"
    else:
        loss = _LOSSES[holding.tpu.state]
    where = f" in {record.ref.zone}" if record.ref else ""
    outlook = "a batch job will run again" if view.active_jobs else "it will be replaced"
    cause = f"TPU {view.name}{where} {loss}; {outlook}"
    if holding and holding.dead:
        step = fail(view, fleet, cause, "preempted", retry=True)
        return confirmed(structs.replace(step, lessons=_preempted_early(view, fleet)))
    step = fail(view, fleet, cause, "lost", retry=True)
    return confirmed(step) if holding else inferred(step)


def fail_if_beyond_repair(view: View, fleet: Fleet) -> Step | None:
    since, limit = view.record.repairing_since, view.timeouts.repair_limit
    if view.state is not TpuState.REPAIRING or not since or view.now - since < limit:
        return None
    cause = f"its TPU has been in repair for over {limit} s; the slice will be replaced"
    return inferred(fail(view, fleet, cause, "repair", retry=True))


def host_trouble(view: View) -> str:
    """What Slurm holds against the slice's hosts, naming them."""
    broken = [host for host in view.hosts if host.broken and not host.powering_down]
    if not broken:
        return ""
    names = _names(broken)
    if "powered_down" in broken[0].flags:
        return f"{names} never registered within resume_timeout"
    return f"Slurm took {names} out of service: {broken[0].verdict}"


def name_conflict(view: View) -> str:
    """Why the slice can get no TPU, if another's has its name."""
    if view.holding or not view.strangers:
        return ""
    return (
        f"a TPU named {view.name} in {view.strangers[0].ref.zone} is not this cluster's;"
        " delete it, or run `slurm-tpu adopt` if the controller was renamed"
    )


def _late_fault(view: View) -> Fault | None:
    """Why a create or a start has failed after its hosts had registered, if it has."""
    call, holding = view.record.call, view.holding
    if call is None or not call.verb.acquires:
        return None
    if holding and holding.queue:
        return holding.queue.fault
    if holding and holding.state is not TpuState.STOPPED:
        return None
    fault = calls.setback(call, view.snapshot.cloud, view.now) or _NO_CAUSE
    # One that ended well was lost afterwards, before we had seen it ready.
    operation = view.snapshot.cloud.operations.get(call.operation)
    return None if operation and operation.done and not operation.fault else fault


def _fail_late(view: View, fleet: Fleet, fault: Fault) -> Step:
    """The place is cooled down, as after any refusal, so the job's next try goes elsewhere."""
    place = removal.place_of(view, fleet)
    cause = f"TPU {view.name} failed to come up after its hosts had booted: {fault.message}"
    refused = Step(
        view.record, events=(event(view, Kind.REFUSED, fault.message, fault.kind.value),)
    )
    step = refused.then(fail(view, fleet, cause, "capacity", retry=True))
    if place is None:
        return step
    refusal = Refusal(place.key, fault, view.now + view.timeouts.cooldown)
    return structs.replace(step, lessons=(refusal, Exhausted(cause)))


def _preempted_early(view: View, fleet: Fleet) -> tuple[PreemptedEarly, ...]:
    place, record = removal.place_of(view, fleet), view.record
    early = record.phase is Phase.WAKING or view.now < record.since + _EARLY
    # A rebuilt record does not know when its TPU came up.
    return (PreemptedEarly(place.key),) if place and early and record.asked_at else ()


def _names(hosts: list[Host]) -> str:
    shown = ", ".join(host.name for host in hosts[:4])
    return shown if len(hosts) <= 4 else f"{shown} and {len(hosts) - 4} more"


def _may_be_out_of_sight(view: View) -> bool:
    """With no record, a TPU could be in a project that has left the config. Its hosts answer."""
    silent = any(host.down or "not_responding" in host.flags for host in view.hosts)
    return view.record.ref is None and view.occupied and not silent
