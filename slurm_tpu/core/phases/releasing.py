"""Giving a TPU back: close its hosts to jobs, remove it, then free the hosts."""

from msgspec import structs

from slurm_tpu.core import calls, nodes, removal, tracking
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail_if_beyond_repair, fail_if_lost
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import RELEASING, Host, our_reason
from slurm_tpu.core.memory import Phase, Verb
from slurm_tpu.core.step import Step, after, confirmed, event, inferred, wait
from slurm_tpu.core.view import View


def decide(view: View, fleet: Fleet, why: str = "Slurm has powered it down") -> Step:
    step = Step(view.record)
    if view.record.phase is not Phase.RELEASING and not _released(view, fleet):
        view = view.noting(phase=Phase.RELEASING, since=view.now, stage="", suspect_since=0)
        step = Step(view.record, events=(event(view, Kind.RELEASING, why),))
    return step.then(_advance(view, fleet, view.record.failure or why))


def orphan(view: View, fleet: Fleet, why: str) -> Step:
    """Nobody asked us to release it, so a mistake gets some time to be put right."""
    since, grace = view.record.suspect_since or view.now, view.timeouts.orphan_grace
    if view.now - since >= grace:
        return inferred(decide(view, fleet, f"an orphan: {why}"))
    events = () if view.record.suspect_since else (event(view, Kind.ORPHANED, why),)
    note = f"{why}; it will be released after orphan_grace ({grace} s), and never under a job"
    return Step(view.noting(suspect_since=since).record, events=events, note=note)


def _released(view: View, fleet: Fleet) -> bool:
    """Only the hosts are left to see to, as in the cool-down after a failure."""
    if view.record.phase is not Phase.ASLEEP:
        return False
    if view.holding is None:
        return view.record.ref is None
    return view.state is TpuState.STOPPED and removal.preservable(view, fleet)


def _advance(view: View, fleet: Fleet, why: str) -> Step:
    reason = our_reason(why if view.record.failure else f"releasing: {why}")
    if view.occupied:
        return _under_job(view, fleet, why, reason)
    if actions := _close(view, reason):
        return Step(wait(view, "closing its hosts to jobs").record, why, actions, confirm=True)
    if not view.known:
        fault = view.read_fault
        hopeless = fault is not None and fault.kind in calls.PERMANENT
        return wait(view, f"cannot reach the TPU API: {fault.message}" if fault else "", hopeless)
    # A TPU that failed us is not worth keeping, unless it never got as far as starting.
    stopped = view.state is TpuState.STOPPED
    preserve = removal.preservable(view, fleet) and (stopped or not view.record.failure)
    if view.holding and not (preserve and stopped):
        step = removal.remove(view, fleet, why, preserve)
        return step.then(_report(after(view, step), step.problem))
    call = view.record.call
    if calls.in_doubt(view) and not (stopped and call and call.verb is Verb.CREATE):
        return wait(view, "waiting to learn what became of an earlier request")
    return _finish(view)


def _under_job(view: View, fleet: Fleet, why: str, reason: str) -> Step:
    """Slurm calls suspend for the remaining hosts when the job has ended."""
    if view.running_job and not view.record.failure and (lost := fail_if_lost(view, fleet)):
        return lost
    if view.running_job and (spent := fail_if_beyond_repair(view, fleet)):
        return spent
    stuck = [host for host in view.hosts if host.allocated and not host.down]
    if view.record.failure and view.known and view.holding and not view.live and stuck:
        placeholder = view.snapshot.config.slurm.placeholder_address
        actions = nodes.take_down(stuck, reason, placeholder)
        return Step(view.record, why, actions, confirm=True)
    # A job that a failure has thrown off is gone in a moment, and worth waiting for.
    parked = any(job.state != "COMPLETING" for job in view.active_jobs)
    since = (view.record.suspect_since or view.now) if view.state is TpuState.REPAIRING else 0
    record = wait(view.noting(suspect_since=since), "waiting for its job to end", parked).record
    moved = nodes.correct_addresses(view) if view.state is TpuState.READY else ()
    return Step(record, why, (*moved, *nodes.retire(view.hosts, reason)))


def _close(view: View, reason: str) -> nodes.Actions:
    """After this, no job can land on the slice between our last look and the delete."""
    unfinished = [host for host in view.hosts if _needs_take_down(host)]
    up = [host for host in view.hosts if host.registered and not _needs_take_down(host)]
    placeholder = view.snapshot.config.slurm.placeholder_address
    reason = next((host.reason for host in unfinished if host.marked_by_us), reason)
    return (*nodes.take_down(unfinished, reason, placeholder), *nodes.retire(up, reason))


def _needs_take_down(host: Host) -> bool:
    """Slurm powers down no host that is still booting."""
    if host.powering_down:
        return False
    if host.waking or "powering_up" in host.flags:
        return True
    if "powered_down" in host.flags:
        return host.down and host.broken
    return host.down and not host.power_down_pending


def _report(view: View, problem: str) -> Step:
    reason = our_reason(f"{problem}; it is still billed")
    hosts = [h for h in view.hosts if problem and not h.marked_by_admin and h.reason != reason]
    return Step(view.record, actions=nodes.change(NodeChange.DRAIN, hosts, reason))


def _finish(view: View) -> Step:
    record = view.record
    step = Step(record) if view.holding else tracking.forget_tpu(view)
    if record.phase is Phase.RELEASING:
        if any(host.power_down_pending for host in view.hosts):
            step = step.then(wait(after(view, step), "waiting for Slurm to power its hosts down"))
            return confirmed(step) if record.ref and not view.holding else step
        rested = structs.replace(
            step.record, phase=Phase.ASLEEP, since=view.now, stage="", parked=False, call=None
        )
        step = confirmed(step.then(Step(rested, events=(event(view, Kind.RELEASED),))))
    free = [host for host in view.hosts if not record.failure and _may_hurry(host)]
    if not free:
        return step
    why = "its TPU is stopped" if view.holding else "its TPU is gone"
    marked = [host for host in free if host.reason]
    actions = nodes.change(NodeChange.RESUME, free) + nodes.change(NodeChange.CLEAR_REASON, marked)
    return confirmed(step.then(Step(step.record, why, actions)))


def _may_hurry(host: Host) -> bool:
    """After a failure the wait sends the retry elsewhere, and hurrying erases an admin's drain."""
    orderly = not host.reason or host.reason.startswith(RELEASING)
    return host.powering_down and orderly
