"""Giving a TPU back: close its hosts to jobs, remove it, then free the hosts."""

from msgspec import structs

from slurm_tpu.core import calls, components, nodes, removal, tracking
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail_if_beyond_repair, fail_if_lost
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import RELEASING, Host, our_reason
from slurm_tpu.core.memory import Phase, Verb
from slurm_tpu.core.step import RolloutAdvanced, Step, after, confirmed, event, inferred, wait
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
    if view.now - since >= grace or _grace_cannot_be_timed(view):
        return inferred(decide(view, fleet, f"an orphan: {why}"))
    events = () if view.record.suspect_since else (event(view, Kind.ORPHANED, why),)
    note = f"{why}; it will be released after orphan_grace ({grace} s), and never under a job"
    return Step(view.noting(suspect_since=since).record, events=events, note=note)


def replace(view: View, fleet: Fleet, why: str) -> Step:
    """Releases a healthy TPU that the config has outdated, once its turn has come."""
    if not view.may_replace or fleet.stopped_holder(view.name):
        return Step(view.noting(suspect_since=0).record, note=view.rollout)
    if view.slice and removal.place_of(view, fleet):
        step = inferred(decide(view, fleet, why))
    else:
        step = orphan(view, fleet, why)
    begun = step.record.phase is Phase.RELEASING
    lessons = (RolloutAdvanced(proven=False),) if begun else ()
    return step.then(Step(step.record, lessons=lessons, note=step.note or view.rollout))


def _grace_cannot_be_timed(view: View) -> bool:
    """No pass can tell the next when the grace began, so the TPU's age has to do."""
    found = view.holding and (view.holding.tpu or view.holding.queue)
    if not found or not view.snapshot.policy.forgetful:
        return False
    return view.now - found.created_at >= view.timeouts.orphan_grace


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
    return _finish(view, fleet)


def _under_job(view: View, fleet: Fleet, why: str, reason: str) -> Step:
    """Slurm calls suspend for the remaining hosts when the job has ended."""
    if view.running_job and not view.record.failure and (failed := fail_if_lost(view, fleet)):
        return failed
    if view.running_job and (spent := fail_if_beyond_repair(view, fleet)):
        return spent
    stuck = [host for host in view.hosts if host.allocated and not host.down]
    lost = view.record.failure and view.known and not view.live and stuck
    if lost and components.tied_to_other_job(view):
        return _outwait_job(view, fleet, why, reason)
    if lost and view.holding:
        actions = components.take_down(view, stuck, reason)
        return Step(view.record, why, actions, confirm=bool(actions))
    # A job that a failure has thrown off is gone in a moment, and worth waiting for.
    parked = any(job.state != "COMPLETING" for job in view.active_jobs)
    record = wait(view, "waiting for its job to end", parked).record
    moved = nodes.correct_addresses(view) if view.state is TpuState.READY else ()
    return Step(record, why, (*moved, *nodes.retire(view.hosts, reason)))


def _outwait_job(view: View, fleet: Fleet, why: str, reason: str) -> Step:
    """Deletes what is left of the TPU, while its job is COMPLETING on hosts that must stay up."""
    actions = components.take_down(view, view.hosts, reason)
    step = removal.remove(view, fleet, why) if view.holding else Step(view.record)
    problem = (
        "its TPU is lost, and its job cannot end until its hosts are DOWN, which requeues the"
        " heterogeneous job that had them before; Slurm sets them so after SlurmdTimeout"
    )
    parked = structs.replace(step.record, parked=True)
    return step.then(Step(parked, why if actions else "", actions, problem=problem))


def _close(view: View, reason: str) -> nodes.Actions:
    """After this, no job can land on the slice between our last look and the delete."""
    unfinished = [host for host in view.hosts if _needs_take_down(host)]
    up = [host for host in view.hosts if host.registered and not _needs_take_down(host)]
    reason = next((host.reason for host in unfinished if host.marked_by_us), reason)
    return (*components.take_down(view, unfinished, reason), *nodes.retire(up, reason))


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
    hosts = [host for host in view.hosts if problem and not host.marked_by_admin]
    hosts = [h for h in hosts if not h.allocated and not (h.drained and h.reason == reason)]
    actions = nodes.change(NodeChange.DRAIN, hosts, reason)
    return Step(view.record, actions=actions, confirm=bool(actions))


def _finish(view: View, fleet: Fleet) -> Step:
    view = view.noting(removing_since=0)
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
    free = _free_at_once(view, fleet)
    if not free:
        return step
    why = "its TPU is stopped" if view.holding else "its TPU is gone"
    marked = [host for host in free if host.reason]
    actions = nodes.change(NodeChange.RESUME, free) + nodes.change(NodeChange.CLEAR_REASON, marked)
    early = record.failure and record.heard < record.since
    freed = structs.replace(step.record, freed_at=view.now) if early else step.record
    return confirmed(step.then(Step(freed, why, actions)))


def _free_at_once(view: View, fleet: Fleet) -> list[Host]:
    """The hosts that need not wait out suspend_timeout. Ending that wait erases their Reason.

    So after a failure they wait, and show its cause, unless another try is worth making and some
    job wants one. An admin's Reason and a drain always stay.
    """
    record = view.record
    hosts = [host for host in view.hosts if host.powering_down and not host.drained]
    if not record.failure:
        return [host for host in hosts if not host.reason or host.reason.startswith(RELEASING)]
    if not record.retry or not view.slice or fleet.bench_cause(view.nodeset):
        return []
    wanted = view.slice.static or fleet.awaited(view.nodeset)
    return [host for host in hosts if wanted and not host.marked_by_admin]
