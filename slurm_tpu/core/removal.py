"""Stopping or deleting a TPU, and trying again until its own state says that it is done."""

from msgspec import structs

from slurm_tpu.config.model import Tier
from slurm_tpu.core import calls, labels, tracking
from slurm_tpu.core.actions import CallCloud
from slurm_tpu.core.cloud import Fault, FaultKind, QueueState, TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.fleet import Fleet, Place
from slurm_tpu.core.memory import Call, Verb
from slurm_tpu.core.step import Step, event, wait
from slurm_tpu.core.throttle import RATE_LIMITED
from slurm_tpu.core.view import Holding, View, serves

_STOPPABLE_TIERS = (Tier.ON_DEMAND, Tier.RESERVATION)
_WORTH_ANOTHER_STOP = (FaultKind.TRANSIENT, FaultKind.CONFLICT)
_PRESERVABLE = (
    TpuState.CREATING,
    TpuState.STARTING,
    TpuState.READY,
    TpuState.STOPPING,
    TpuState.STOPPED,
)


def place_of(view: View, fleet: Fleet) -> Place | None:
    """Where on today's ladder the recorded TPU is, if anywhere."""
    record = view.record
    if not view.slice or not record.ref or record.ref.project != view.nodeset.project_id:
        return None
    matches = [
        place
        for place in fleet.ladder(view.nodeset)
        if place.label == record.rung and place.zone == record.ref.zone
    ]
    return min(matches, key=lambda place: place.rung.queued != record.queued, default=None)


def outdated(view: View, fleet: Fleet) -> bool:
    assert view.holding
    return view.holding.labels.get(labels.SPEC) != fleet.spec(view.nodeset)


def preservable(view: View, fleet: Fleet) -> bool:
    """It is worth keeping, and the API can stop and start it."""
    place, call = place_of(view, fleet), view.record.call
    return (
        place is not None
        and view.nodeset.preserve_tpu
        and len(view.host_names) == 1
        and place.rung.kind in _STOPPABLE_TIERS
        and not view.record.queued
        and view.state in _PRESERVABLE
        and not outdated(view, fleet)
        and not (call and call.verb is Verb.DELETE)
    )


def remove(view: View, fleet: Fleet, why: str, preserve: bool = False) -> Step:
    """The next step towards a deleted, or a stopped, TPU. One that takes too long is a problem."""
    view = view.noting(removing_since=view.record.removing_since or view.now)
    step, limit = _next_step(view, fleet, why, preserve), _time_limit(view)
    if step.problem or view.now < view.record.removing_since + limit:
        return step
    assert view.holding
    state = view.holding.state or (view.holding.queue and view.holding.queue.state)
    assert state
    problem = f"cannot release its TPU: after {limit} s, Google still shows it as {state.value}"
    return step.then(
        Step(structs.replace(step.record, stage=problem, parked=True), problem=problem)
    )


def remove_untracked(view: View, holding: Holding) -> tuple[CallCloud, ...]:
    """The call that deletes what no record follows, unless the API would refuse it now."""
    verb = Verb.WITHDRAW if holding.queue else Verb.DELETE
    return () if _pause(view, holding, preserve=False) else (CallCloud(verb, holding.ref),)


def _time_limit(view: View) -> int:
    """A job may land once suspend_timeout has passed, and must be moved before it times out."""
    timeouts = view.timeouts
    return min(calls.OPERATION_LIMIT, timeouts.suspend_timeout + timeouts.resume_timeout // 2)


def _next_step(view: View, fleet: Fleet, why: str, preserve: bool) -> Step:
    holding = view.holding
    assert holding
    if pause := _pause(view, holding, preserve):
        return pause
    verb = Verb.WITHDRAW if holding.queue else Verb.STOP if preserve else Verb.DELETE
    call = view.record.call
    if call is None or call.verb is not verb:
        return _send(view, fleet, verb, why)
    fault = calls.setback(call, view.snapshot.cloud, view.now)
    if fault is None:
        return wait(view, f"waiting for the {verb.value}")
    if verb is Verb.STOP and _stop_has_failed(call, fault):
        return _send(view, fleet, Verb.DELETE, f"the stop failed: {fault.message}")
    return _again(view, fleet, call, fault, why)


def remove_duplicates(view: View) -> Step:
    """Under a job, only when Slurm's addresses tell us which TPU the job is on."""
    assert view.holding
    if view.occupied and not serves(view.holding, view.hosts):
        return Step(view.record, note="it has several TPUs, and a job is on one of them")
    extras = (extra for extra in view.duplicates if not serves(extra, view.hosts))
    actions = tuple(call for extra in extras for call in remove_untracked(view, extra))
    if not actions:
        return Step(view.record)
    why = f"a second TPU for one slice; keeping the one in {view.holding.ref.zone}"
    return Step(view.record, why, actions, (event(view, Kind.DELETE, why),), confirm=True)


def _pause(view: View, holding: Holding, preserve: bool) -> Step | None:
    """The states in which the API would refuse, or is at it already."""
    queue = holding.queue.state if holding.queue else None
    if queue is QueueState.PROVISIONING:
        return wait(view, "Google is provisioning it; it can be deleted after that", parked=True)
    if holding.state is TpuState.DELETING or queue in (QueueState.DELETING, QueueState.SUSPENDING):
        return wait(view, "deleting")
    if holding.state is TpuState.STOPPING:
        return wait(view, "stopping")
    if preserve and holding.state is not TpuState.READY:
        return wait(view, "it can be stopped once it is ready")
    return None


def _stop_has_failed(call: Call, fault: Fault) -> bool:
    if fault.kind is FaultKind.RATE_LIMIT:
        return False
    return fault.kind not in _WORTH_ANOTHER_STOP or call.tries >= 2


def _again(view: View, fleet: Fleet, call: Call, fault: Fault, why: str) -> Step:
    """There is no last try: a TPU that we cannot remove is a leak."""
    busy = fault.kind is FaultKind.RATE_LIMIT or view.state in (
        TpuState.CREATING,
        TpuState.STARTING,
    )
    stuck = fault.kind in calls.PERMANENT or call.tries >= calls.MAX_TRIES
    problem = f"cannot {call.verb.value} its TPU: {fault.message}" if stuck and not busy else ""
    if calls.may_repeat(call, fault, view.now):
        step = _send(view, fleet, call.verb, why)
    else:
        step = wait(view, f"will try the {call.verb.value} again")
    if not problem:
        return step
    record = structs.replace(step.record, stage=problem, parked=fault.kind in calls.PERMANENT)
    return step.then(Step(record, problem=problem))


def _send(view: View, fleet: Fleet, verb: Verb, why: str) -> Step:
    assert view.holding
    action = CallCloud(verb, view.holding.ref)
    if not fleet.may_send(verb):
        return wait(view, RATE_LIMITED)
    last = view.record.call
    view = view.noting(
        call=calls.next_call(verb, last, view.now),
        booted=False,
        ready_at=0,
        stage=f"waiting for the {verb.value}",
        parked=False,
    )
    events = tracking.call_events(view, last, why)
    return Step(view.record, why, (action,), events, confirm=True)
