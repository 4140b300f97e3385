"""Stopping or deleting a TPU, and trying again until its own state says that it is done."""

from msgspec import structs

from slurm_tpu.core.fleet import rollouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import CallCloud
from slurm_tpu.core.model.cache_state import Call, Verb
from slurm_tpu.core.model.cloud import CloudSlice, Deletion, Fault, FaultKind, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.pools import pool_of
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.step import Step, after, event, wait
from slurm_tpu.core.model.view import SliceView, serves
from slurm_tpu.core.slice import tracking, waits

_WORTH_ANOTHER_STOP = (FaultKind.TRANSIENT, FaultKind.CONFLICT)
_COMING_UP = (TpuState.CREATING, TpuState.STARTING)
_PRESERVABLE = (*_COMING_UP, TpuState.READY, TpuState.STOPPING, TpuState.STOPPED)


def preservable(view: SliceView, fleet: Fleet) -> bool:
    """Whether its TPU can be stopped, and is worth starting again. A pool needs its quota back."""
    found, call = view.cloud_slice, view.record.tpu.call
    return (
        found is not None
        and found.can_stop
        and found.state in _PRESERVABLE
        and view.slice is not None
        and view.nodeset.preserve_tpu
        and not pool_of(view.snapshot.config, view.nodeset, found.entry, found.ref.zone)
        and not rollouts.why_outdated(view.nodeset, found, fleet)
        and not (call and call.verb.deletes)
    )


def remove(view: SliceView, fleet: Fleet, why: str, preserve: bool = False) -> Step:
    """The next step towards a deleted, or a stopped, TPU. One that takes too long is a problem."""
    assert view.cloud_slice
    shown_as = view.cloud_slice.api_state
    view = view.with_tpu(removing_since=view.record.tpu.removing_since or view.now)
    step = _next_step(view, fleet, why, preserve)
    if step.problem or not waits.has_run_out(WaitingOn.DELETE, view, fleet):
        return step
    limit = waits.removal_limit(view.timeouts)
    problem = f"cannot release its TPU: after {limit} s, Google still shows it as {shown_as}"
    return _needs_admin(view, step, problem, blocked=True)


def remove_untracked(view: SliceView, found: CloudSlice) -> tuple[CallCloud, ...]:
    """The call that deletes what no record follows, unless the API would refuse it now."""
    paused = _pause(view, found, preserve=False)
    return () if paused else (CallCloud(_delete_verb(found), found.ref),)


def remove_duplicates(view: SliceView) -> Step:
    """Deletes a slice's further TPUs. Under a job, only if its addresses tell which it is on."""
    assert view.cloud_slice
    if view.occupied and not serves(view.cloud_slice, view.hosts):
        return Step(view.record, note="it has several TPUs, and a job is on one of them")
    extras = (extra for extra in view.duplicates if not serves(extra, view.hosts))
    actions = tuple(call for extra in extras for call in remove_untracked(view, extra))
    if not actions:
        return Step(view.record)
    why = f"a second TPU for one slice; keeping the one in {view.cloud_slice.ref.zone}"
    return Step(view.record, why, actions, (event(view, EventKind.DELETE, why),), recheck=True)


def _next_step(view: SliceView, fleet: Fleet, why: str, preserve: bool) -> Step:
    found, call = view.cloud_slice, view.record.tpu.call
    assert found
    if pause := _pause(view, found, preserve):
        return pause
    verb = Verb.STOP if preserve else _delete_verb(found)
    if call is None or call.verb is not verb:
        return _send(view, fleet, verb, why)
    fault = calls.call_failure(call, view.snapshot.cloud, view.now)
    if fault is None:
        return Step(_awaiting(view, verb).record)
    if verb is Verb.STOP and _stop_has_failed(call, fault):
        return _send(view, fleet, Verb.DELETE, f"the stop failed: {fault.message}")
    return _again(view, fleet, call, fault, why)


def _delete_verb(found: CloudSlice) -> Verb:
    """Its name in the event log. The backend is given the same call either way."""
    return Verb.WITHDRAW if found.queued else Verb.DELETE


def _pause(view: SliceView, found: CloudSlice, preserve: bool) -> Step | None:
    """A wait, where the API would refuse the call or is at it already."""
    if found.deletion is Deletion.NOT_YET:
        text = "Google is provisioning it; it can be deleted after that"
        return wait(view, WaitingOn.REMOVABLE, text, blocked=True)
    if found.deletion is Deletion.UNDER_WAY:
        return wait(view, WaitingOn.DELETE, "Google is deleting its TPU")
    if found.state is TpuState.STOPPING:
        return wait(view, WaitingOn.STOP, "Google is stopping its TPU")
    if preserve and found.state is not TpuState.READY:
        return wait(view, WaitingOn.REMOVABLE, "it can be stopped once it is ready")
    return None


def _stop_has_failed(call: Call, fault: Fault) -> bool:
    if fault.kind is FaultKind.RATE_LIMIT:
        return False
    return fault.kind not in _WORTH_ANOTHER_STOP or call.tries >= 2


def _again(view: SliceView, fleet: Fleet, call: Call, fault: Fault, why: str) -> Step:
    """Repeats a failed call after its backoff. There is no last try, as that would be a leak."""
    if calls.may_repeat(call, fault, view.now):
        step = _send(view, fleet, call.verb, why)
    else:
        step = wait(view, WaitingOn.RETRY, f"will try the {call.verb.word} again")
    busy = fault.kind is FaultKind.RATE_LIMIT or view.state in _COMING_UP
    busy |= fault.kind is FaultKind.CONFLICT and view.state is TpuState.PENDING
    permanent = fault.kind in calls.PERMANENT
    if busy or not (permanent or call.tries >= calls.MAX_TRIES):
        return step
    return _needs_admin(view, step, f"cannot {call.verb.word} its TPU: {fault.message}", permanent)


def _needs_admin(view: SliceView, step: Step, problem: str, blocked: bool) -> Step:
    stuck = wait(after(view, step), WaitingOn.ADMIN, problem, blocked)
    return step.then(structs.replace(stuck, problem=problem))


def _send(view: SliceView, fleet: Fleet, verb: Verb, why: str) -> Step:
    assert view.cloud_slice
    action, last = CallCloud(verb, view.cloud_slice.ref), view.record.tpu.call
    if not fleet.throttles.may_send(verb, action.ref.api):
        return wait(view, WaitingOn.RATE_LIMIT, calls.RATE_LIMITED)
    view = view.with_tpu(call=calls.next_call(verb, last, view.now))
    view = _awaiting(view.with_boot(for_this_wake=False, ready_at=0), verb)
    return Step(view.record, why, (action,), tracking.call_events(view, last, why), recheck=True)


def _awaiting(view: SliceView, verb: Verb) -> SliceView:
    on = WaitingOn.DELETE if verb.deletes else WaitingOn.STOP
    return view.with_wait(on, f"waiting for the {verb.word}")
