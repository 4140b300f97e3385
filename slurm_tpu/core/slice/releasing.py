"""Giving a TPU back: close its hosts to jobs, remove it, then free the hosts."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Phase, Verb
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.reasons import RELEASING, our_reason
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.step import (
    RolloutAdvanced,
    Step,
    after,
    event,
    inferred,
    needs_recheck,
    wait,
)
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import capacity, node_changes, removal, tracking, whole_job
from slurm_tpu.core.slice.acquiring import await_earlier_call
from slurm_tpu.core.slice.failing import fail_if_beyond_repair, fail_if_lost, name_conflict


def decide(view: SliceView, fleet: Fleet, why: str = "") -> Step:
    step, why = Step(view.record), why or _why_powered_down(view)
    if view.record.phase is not Phase.RELEASING and not _released(view, fleet):
        view = view.entering(Phase.RELEASING)
        step = Step(view.record, events=(event(view, EventKind.RELEASING, why),))
    failure = view.record.failure
    return step.then(_advance(view, fleet, failure.cause if failure else why))


def orphan(view: SliceView, fleet: Fleet, why: str) -> Step:
    """Releases a TPU that nobody asked us to, after a grace in which to mend a mistake."""
    since, grace = view.record.orphaned_since or view.now, view.timeouts.orphan_grace
    if view.now - since >= grace or _grace_over_by_age(view):
        return inferred(decide(view, fleet, f"an orphan: {why}"))
    events = () if view.record.orphaned_since else (event(view, EventKind.ORPHANED, why),)
    note = f"{why}; it will be released after orphan_grace ({grace} s), and never under a job"
    return Step(view.with_record(orphaned_since=since).record, events=events, note=note)


def replace(view: SliceView, fleet: Fleet, why: str) -> Step:
    """Releases a healthy TPU that the config has outdated, once its turn has come."""
    if not view.may_replace or fleet.stopped_holder(view.name):
        return Step(view.with_record(orphaned_since=0).record, note=view.rollout)
    if view.slice and capacity.place_of(view, fleet):
        step = inferred(decide(view, fleet, why))
    else:
        step = orphan(view, fleet, why)
    begun = step.record.phase is Phase.RELEASING
    effects = (RolloutAdvanced(proven=False),) if begun else ()
    return step.then(Step(step.record, effects=effects, note=step.note or view.rollout))


def _why_powered_down(view: SliceView) -> str:
    """The cause in its Reason, where we asked Slurm to power it down."""
    ours = (host.reason for host in view.hosts if host.reason.startswith(RELEASING))
    return next(ours, "Slurm has powered it down").removeprefix(RELEASING).strip()


def _grace_over_by_age(view: SliceView) -> bool:
    """Whether the TPU is older than the grace, where no pass can tell the next when that began."""
    found = view.cloud_slice
    if not found or not view.snapshot.policy.unsaved:
        return False
    return view.now - found.created_at >= view.timeouts.orphan_grace


def _released(view: SliceView, fleet: Fleet) -> bool:
    """Whether only its hosts are left to free, as in the cool-down after a failure."""
    if view.record.phase is not Phase.ASLEEP:
        return False
    if view.cloud_slice is None:
        return view.record.tpu.ref is None
    return view.state is TpuState.STOPPED and removal.preservable(view, fleet)


def _advance(view: SliceView, fleet: Fleet, why: str) -> Step:
    reason = our_reason(why if view.record.failure else f"releasing: {why}")
    if view.occupied:
        return _under_job(view, fleet, why, reason)
    actions = _close(view, reason)
    closing = view.with_wait(WaitingOn.SLURM, "closing its hosts to jobs").record
    step = Step(closing, why, actions, recheck=True) if actions else Step(view.record)
    # With power saving off, Slurm refuses every power-down. A drain keeps jobs away as well.
    refused = view.record.wait.on is not None and all(host.drained for host in view.hosts)
    if actions and not (refused and view.cloud_slice and view.state is not TpuState.STOPPED):
        return step
    return step.then(_remove(view, fleet, why))


def _remove(view: SliceView, fleet: Fleet, why: str) -> Step:
    """Returns the next step for a slice on which no job can land."""
    if view.awaits_adoption:
        return wait(view, WaitingOn.ADMIN, name_conflict(view), blocked=True)
    if not view.known:
        fault = view.read_fault
        text = f"cannot reach Google's API: {fault.message}" if fault else ""
        return wait(view, WaitingOn.API, text, fault is not None and fault.kind in calls.PERMANENT)
    # A TPU that failed us is not worth keeping, unless it never got as far as starting.
    stopped = view.state is TpuState.STOPPED
    preserve = removal.preservable(view, fleet) and (stopped or not view.record.failure)
    if view.cloud_slice and not (preserve and stopped):
        step = removal.remove(view, fleet, why, preserve)
        return step.then(_report(after(view, step), step.why or why, step.problem))
    call = view.record.tpu.call
    if calls.in_doubt(view) and not (stopped and call and call.verb is Verb.CREATE):
        return await_earlier_call(view)
    return _finish(view, fleet)


def _under_job(view: SliceView, fleet: Fleet, why: str, reason: str) -> Step:
    """Closes the hosts to further jobs. Slurm calls suspend for them when this one has ended."""
    if view.running_job and not view.record.failure and (failed := fail_if_lost(view, fleet)):
        return failed
    if view.running_job and (spent := fail_if_beyond_repair(view, fleet)):
        return spent
    stuck = [host for host in view.hosts if host.allocated and not host.down]
    lost = view.record.failure and view.known and not view.live and stuck
    if lost and whole_job.tied_to_other_job(view):
        return _outwait_job(view, fleet, why, reason)
    if lost and view.cloud_slice:
        actions = whole_job.take_down(view, stuck, reason)
        return Step(view.record, why, actions, recheck=bool(actions))
    # A job that a failure has thrown off is gone in a moment, and worth waiting for.
    blocked = any(job.state != "COMPLETING" for job in view.active_jobs)
    record = wait(view, WaitingOn.JOB, "waiting for its job to end", blocked).record
    moved = node_changes.correct_addresses(view) if view.state is TpuState.READY else ()
    return Step(record, why, (*moved, *node_changes.retire(view.hosts, reason)))


def _outwait_job(view: SliceView, fleet: Fleet, why: str, reason: str) -> Step:
    """Deletes what is left of the TPU, while its job is COMPLETING on hosts that must stay up."""
    actions = whole_job.take_down(view, view.hosts, reason)
    step = removal.remove(view, fleet, why) if view.cloud_slice else Step(view.record)
    problem = (
        "its TPU is lost, and its job cannot end until its hosts are DOWN, which requeues the"
        " heterogeneous job that had them before; Slurm sets them so after SlurmdTimeout"
    )
    blocked = after(view, step).with_wait(WaitingOn.JOB, "waiting for its job to end", True).record
    return step.then(Step(blocked, why if actions else "", actions, problem=problem))


def _close(view: SliceView, reason: str) -> node_changes.Actions:
    """Closes the hosts, so that no job can land between our last read and the delete."""
    unfinished = [host for host in view.hosts if _needs_take_down(host)]
    up = [host for host in view.hosts if host.registered and not _needs_take_down(host)]
    reason = next((host.reason for host in unfinished if host.marked_by_us), reason)
    return (*whole_job.take_down(view, unfinished, reason), *node_changes.retire(up, reason))


def _needs_take_down(host: Host) -> bool:
    """Whether only DOWN gets it powered down, as with a host that is still booting."""
    if host.powering_down:
        return False
    if host.waking or "powering_up" in host.flags:
        return True
    if "powered_down" in host.flags:
        return host.down and host.broken
    return host.down and not host.power_down_pending


def _report(view: SliceView, why: str, problem: str) -> Step:
    """Drains the hosts with the problem as their Reason, if there is one."""
    reason = our_reason(f"{problem}; it is still billed")
    hosts = [host for host in view.hosts if problem and not host.marked_by_admin]
    hosts = [h for h in hosts if not h.allocated and not (h.drained and h.reason == reason)]
    actions = node_changes.change(NodeChange.DRAIN, hosts, reason)
    return Step(view.record, why if actions else "", actions, recheck=bool(actions))


def _finish(view: SliceView, fleet: Fleet) -> Step:
    view = view.with_tpu(removing_since=0)
    record = view.record
    step = Step(record) if view.cloud_slice else tracking.forget_tpu(view)
    if record.phase is Phase.RELEASING:
        if any(host.power_down_pending for host in view.hosts):
            step = step.then(
                wait(
                    after(view, step), WaitingOn.SLURM, "waiting for Slurm to power its hosts down"
                )
            )
            return needs_recheck(step) if record.tpu.ref and not view.cloud_slice else step
        rested = after(view, step).entering(Phase.ASLEEP).with_tpu(call=None).record
        step = needs_recheck(step.then(Step(rested, events=(event(view, EventKind.RELEASED),))))
    free = _free_at_once(view, fleet)
    if not free:
        return step
    why = "its TPU is stopped" if view.cloud_slice else "its TPU is gone"
    marked = [host for host in free if host.reason]
    actions = node_changes.change(NodeChange.RESUME, free) + node_changes.change(
        NodeChange.CLEAR_REASON, marked
    )
    early = record.failure and record.last_request_at < record.since
    freed = structs.replace(step.record, freed_at=view.now) if early else step.record
    return needs_recheck(step.then(Step(freed, why, actions)))


def _free_at_once(view: SliceView, fleet: Fleet) -> list[Host]:
    """The hosts that need not wait out suspend_timeout. Ending that wait erases their Reason.

    So after a failure they wait, and show its cause, unless another try is worth making and some
    job wants one. An admin's Reason and a drain always stay.
    """
    record = view.record
    if view.slice and fleet.closed_cause(view.nodeset):
        return []
    hosts = [host for host in view.hosts if host.powering_down and not host.drained]
    if not record.failure:
        return [host for host in hosts if not host.reason or host.reason.startswith(RELEASING)]
    if not record.failure.retry or not view.slice or fleet.bench_cause(view.nodeset):
        return []
    wanted = view.slice.static or view.snapshot.slurm.index.awaited(view.nodeset.name)
    return [host for host in hosts if wanted and not host.marked_by_admin]
