"""Getting a TPU for a waking slice, by a create or a start, in one place at a time."""

from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.actions import CallCloud
from slurm_tpu.core.model.cache_state import Boot, Call, Refusal, Verb
from slurm_tpu.core.model.cloud import Fault, FaultKind, Ref, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.slices import Failure, WaitingOn
from slurm_tpu.core.model.step import (
    Exhausted,
    RateLimited,
    Step,
    after,
    event,
    needs_recheck,
    wait,
)
from slurm_tpu.core.model.view import Placement, SliceView
from slurm_tpu.core.slice import (
    capacity,
    node_changes,
    pools,
    releasing,
    requeues,
    states,
    whole_job,
)
from slurm_tpu.core.slice.failing import fail
from slurm_tpu.core.slice.requeues import fail_wake

_STARTING = "starting the stopped TPU"
_AWAITING_RELEASE = "waiting for another slice to be released"


def create(view: SliceView, fleet: Fleet) -> Step:
    """Returns the next step for a slice with no TPU.

    The slice leaves a place only once no TPU can appear there, so that it never has two.
    """
    call = view.record.tpu.call
    if call is None or call.verb is not Verb.CREATE:
        return (
            calls.await_earlier_call(view)
            if calls.may_yet_appear(view)
            else _create_anew(view, fleet)
        )
    fault = calls.call_failure(call, view.snapshot.cloud, view.now)
    if fault is None:
        return Step(_creating(view).record)
    if fault.kind is FaultKind.QUOTA and view.record.tpu.ref:
        if fleet.limits.releasing_beside(view.record.tpu.ref):
            return wait(view, WaitingOn.ROOM, _AWAITING_RELEASE)
        if fleet.limits.last_release_at > call.at:
            return _create_again(view, fleet, call, fault)
    if not _gives_up(call, fault) and not _has_queued_in_full(view, fleet, call):
        return _create_again(view, fleet, call, fault)
    if calls.may_yet_appear(view):
        return calls.await_earlier_call(view, fault)
    step = _refuse(view, fleet, fault)
    return needs_recheck(step.then(_create_anew(after(view, step), fleet, refused=True)))


def start(view: SliceView, fleet: Fleet) -> Step:
    """Returns the next step for a slice whose TPU is stopped."""
    if forbidden := _forbidden(view, fleet):
        return forbidden
    same_site = labels.fits_site(view.tpu.labels, view.snapshot.site)
    if not releasing.preservable(view, fleet) or not same_site:
        return releasing.remove(view, fleet, "the stopped TPU is out of date")
    call = view.record.tpu.call
    if call is None or call.verb is not Verb.START:
        return _start_or_replace(view, fleet)
    fault = calls.call_failure(call, view.snapshot.cloud, view.now)
    if fault is None:
        return wait(view, WaitingOn.START, _STARTING)
    if fault.kind is FaultKind.PERMISSION:
        return _rejected(view, fleet, fault)
    if fault.kind is FaultKind.INVALID:
        return releasing.remove(view, fleet, f"the stopped TPU cannot be started: {fault.message}")
    if _gives_up(call, fault):
        step = _refuse(view, fleet, fault)
        return needs_recheck(step.then(_start_or_replace(after(view, step), fleet)))
    if not calls.may_repeat(call, fault, view.now):
        return _await_retry(view, fault)
    return _start_or_replace(view, fleet)


def leave_place(view: SliceView, fleet: Fleet, fault: Fault) -> Step:
    """Deletes what a failed try has left, so that the next place can be asked."""
    if fault.kind is FaultKind.RATE_LIMIT:
        limited = RateLimited(Verb.CREATE, view.tpu.ref.api)
        return releasing.remove(view, fleet, fault.message).plus(effects=(limited,))
    step = _refuse(view, fleet, fault)
    view = after(view, step)
    if not capacity.own_places(view, fleet) and not pools.full_pool(view, fleet):
        return needs_recheck(step.then(_exhausted(view, fleet)))
    return needs_recheck(step.then(releasing.remove(view, fleet, fault.message)))


def coming_up(view: SliceView, state: TpuState) -> SliceView:
    """Returns the view waiting on a TPU in that state, with words for the job's owner."""
    if state is TpuState.STARTING:
        return view.with_wait(WaitingOn.START, _STARTING)
    record = view.record
    zone = record.tpu.ref.zone if record.tpu.ref else ""
    what = f"{view.nodeset.accelerator.name} {labels.tier_of(record.tpu.entry)} in {zone}"
    if state is TpuState.PENDING and record.tpu.queued:
        fault = view.cloud_slice.fault if view.cloud_slice else None
        cause = f": {fault.message}" if fault and fault.kind is not FaultKind.STOCKOUT else ""
        return view.with_wait(WaitingOn.CAPACITY, f"queued at Google for {what}{cause}")
    if state in (TpuState.PENDING, TpuState.CREATING, TpuState.PARTIAL):
        return view.with_wait(WaitingOn.CREATE, f"creating {what}")
    return view.with_wait(WaitingOn.BOOT, f"{state.value} {what}")


def _rejected(view: SliceView, fleet: Fleet, fault: Fault) -> Step:
    """Fails the wake for an admin's mistake, which a dearer capacity entry would only hide."""
    cause = f"Google refused the request: {fault.message}; run `slurm-tpu check`"
    return fail_wake(view, fleet, cause, Failure(fault.kind.value))


def _refuse(view: SliceView, fleet: Fleet, fault: Fault) -> Step:
    """Rules the place out for this wake. A lack of capacity starts a cool-down for all slices."""
    place = capacity.place_of(view, fleet)
    events = (event(view, EventKind.REFUSED, fault.message, fault.kind.value),)
    until, job = view.now + view.timeouts.cooldown, view.record.wake.job
    refusals = (Refusal(place.key, fault, until, job),) if place else ()
    view = view.with_wake(refusals=view.record.wake.refusals + refusals)
    view = view.with_tpu(call=None).with_boot(for_this_wake=False)
    effects = () if fault.kind in calls.REJECTIONS else refusals
    return Step(view.record, events=events, effects=effects)


def _await_retry(view: SliceView, fault: Fault) -> Step:
    return wait(view, WaitingOn.RETRY, f"will try again after: {fault.message}")


def _gives_up(call: Call, fault: Fault) -> bool:
    """Returns whether to leave the place. Google may report a stockout as an internal error."""
    if fault.kind in (*calls.NO_CAPACITY, *calls.REJECTIONS):
        return True
    return fault.kind is not FaultKind.RATE_LIMIT and call.tries >= calls.MAX_TRIES


def _has_queued_in_full(view: SliceView, fleet: Fleet, call: Call) -> bool:
    """Returns whether a queued request has had its max_wait, whatever error it expired with."""
    place = capacity.place_of(view, fleet)
    accepted = view.record.tpu.queued and bool(call.operation)
    return accepted and place is not None and view.now >= call.at + place.entry.max_wait


def _create_again(view: SliceView, fleet: Fleet, call: Call, fault: Fault) -> Step:
    """Repeats the create, which is safe: one name in one zone cannot make a second TPU."""
    if not calls.may_repeat(call, fault, view.now):
        return _await_retry(view, fault)
    place = capacity.place_of(view, fleet)
    allowed = not fleet.why_not_create(view.nodeset)
    usable = allowed and place in capacity.own_places(view, fleet)
    # If its pool is full, the slice must join the line again, or no idle slice is released for it.
    if place and usable and not pools.await_turn(view, fleet, place):
        step = _send(view, fleet, Verb.CREATE, place)
        return step if fault.kind is FaultKind.RATE_LIMIT else needs_recheck(step)
    return (
        calls.await_earlier_call(view, fault)
        if calls.may_yet_appear(view)
        else _create_anew(view, fleet)
    )


def _forbidden(view: SliceView, fleet: Fleet) -> Step | None:
    """Returns the failure of a wake for which nothing may be created, or its wait in a pause."""
    if not (cause := fleet.why_not_create(view.nodeset)):
        return None
    if not view.paused:
        return fail_wake(view, fleet, cause, Failure.CONFIG)
    if states.has_run_out(WaitingOn.PAUSE, view, fleet):
        return fail(view, cause, Failure.CONFIG, retry=True)
    return wait(view, WaitingOn.PAUSE, cause)


def _create_anew(view: SliceView, fleet: Fleet, refused: bool = False) -> Step:
    """Asks the best place that is left. `refused` says that this very step has ruled one out."""
    if forbidden := _forbidden(view, fleet):
        return forbidden
    had_tpu = view.record.tpu.ref is not None
    step = releasing.forget_tpu(view)
    view = after(view, step)
    if obstacle := _obstacle(view, fleet, refused):
        in_line = obstacle.record.wait.on is WaitingOn.POOL and not had_tpu
        return step.then(obstacle) if in_line else needs_recheck(step.then(obstacle))
    place = capacity.places_for_job(view, fleet)[0]
    if not fleet.throttles.may_send(Verb.CREATE, place.entry.api) and not had_tpu:
        return wait(view, WaitingOn.RATE_LIMIT, calls.RATE_LIMITED)
    step = step.then(_send(view, fleet, Verb.CREATE, place))
    # With one place and no limit, a TPU that the listing missed only makes the create fail.
    unlimited = place.entry.max_slices is None and not place.entry.pool
    simple = unlimited and len(fleet.capacity_lists[view.nodeset.name]) == 1
    simple |= step.record.wait.on is WaitingOn.POOL
    return step if simple and not had_tpu else needs_recheck(step)


def _obstacle(view: SliceView, fleet: Fleet, refused: bool) -> Step | None:
    """Returns the wait or the failure that comes in place of a create, if any does."""
    if not capacity.own_places(view, fleet):
        short = _too_few_left(view, fleet) if pools.is_over_max_slices(view, fleet) else None
        return short or _exhausted(view, fleet)
    if short := _too_few_left(view, fleet):
        return short
    return _placement_obstacle(view, fleet, refused)


def _placement_obstacle(view: SliceView, fleet: Fleet, refused: bool = False) -> Step | None:
    """Returns the wait or the failure of a slice whose job has no zone to ask in just now."""
    if view.placement is None:
        return None
    if refused or fleet.cooldowns.added:
        return wait(view, WaitingOn.PLACEMENT, "choosing another zone for its job")
    if not capacity.places_for_job(view, fleet):
        return _no_common_zone(view, fleet, view.placement)
    # Their hosts may register before they can be deleted, and would then start the job.
    if view.placement.misplaced - {view.name}:
        return wait(view, WaitingOn.ROOM, "waiting for the job's other slices to change zone")
    return None


def _no_common_zone(view: SliceView, fleet: Fleet, placement: Placement) -> Step:
    """Fails the wake, and releases the slices that tie its job to a zone with no more room.

    The job then tries again at once, as after the cool-down it would only be sent there again.
    One that no zone could ever take is held, or it would keep its nodes from all other jobs.
    """
    if placement.too_large:
        return requeues.hold(view, placement.job, placement.why_impossible, Failure.CAPACITY)
    if fleet.room_is_coming(view.nodeset):
        return wait(view, WaitingOn.ROOM, _AWAITING_RELEASE)
    cause = "no one zone has capacity for all of the job's slices; a batch job will try again"
    others = placement.granted - {view.name}
    step = fail_wake(view, fleet, cause, Failure.CAPACITY, lasting=False, retry=bool(others))
    released = whole_job.release_slices(view, sorted(others), placement.job.group)
    return step.plus(actions=released)


def _start_or_replace(view: SliceView, fleet: Fleet) -> Step:
    if capacity.own_places(view, fleet) and (obstacle := _placement_obstacle(view, fleet)):
        return needs_recheck(obstacle)
    place, places = capacity.place_of(view, fleet), capacity.places_for_job(view, fleet)
    if view.placement and places and place and place.zone != places[0].zone:
        return releasing.remove(view, fleet, f"the job's other slices are in {places[0].zone}")
    if place and place in places and place.entry == places[0].entry:
        return _send(view, fleet, Verb.START, place)
    if places or pools.full_pool(view, fleet):
        return releasing.remove(view, fleet, "the capacity list now leads elsewhere")
    return _exhausted(view, fleet)


def _too_few_left(view: SliceView, fleet: Fleet) -> Step | None:
    """Stops a job that max_slices has too little room for, before any of its TPUs is paid for."""
    if view.placement is None:
        return None
    room = capacity.total_room(view, fleet)
    job_slices = view.placement.slices[view.nodeset.name]
    needed = fleet.limits.count_without_tpu(job_slices, view.name)
    if needed <= room:
        return None
    if fleet.room_is_coming(view.nodeset):
        return wait(view, WaitingOn.ROOM, _AWAITING_RELEASE)
    if pools.full_pool(view, fleet):
        return pools.with_no_place(view, fleet)
    limits = [entry.max_slices for entry in view.nodeset.capacity]
    never_fits = None not in limits and len(job_slices) > sum(filter(None, limits))
    cause = f"the job needs {needed} more slices, and max_slices leaves room for {room}"
    if not never_fits:
        return fail(view, cause, Failure.CAPACITY)
    return requeues.hold(view, view.placement.job, cause, Failure.CAPACITY)


def _exhausted(view: SliceView, fleet: Fleet) -> Step:
    """Returns the wait or the failure of a slice that has no place left to ask."""
    if fault := capacity.rejection(view, fleet):
        return _rejected(view, fleet, fault)
    if step := pools.with_no_place(view, fleet):
        return step
    if fleet.room_is_coming(view.nodeset):
        return wait(view, WaitingOn.ROOM, _AWAITING_RELEASE)
    if silent := capacity.silent_zones(view, fleet):
        return wait(view, WaitingOn.API, f"Google's API does not answer in {', '.join(silent)}")
    cause = capacity.exhausted(view, fleet)
    kinds = {refusal.fault.kind for refusal in fleet.refusals(view.nodeset, view.record).values()}
    step = fail_wake(view, fleet, cause, Failure.CAPACITY, lasting=kinds == {FaultKind.QUOTA})
    return step.plus(effects=(Exhausted(cause),))


def _send(view: SliceView, fleet: Fleet, verb: Verb, place: Place) -> Step:
    if not fleet.throttles.may_send(verb, place.entry.api):
        return wait(view, WaitingOn.RATE_LIMIT, calls.RATE_LIMITED)
    if waiting := capacity.await_count(view, fleet, place) or pools.await_turn(view, fleet, place):
        return waiting
    # No host may boot while its node names the last TPU's zone, which a prolog would believe.
    if outdated := node_changes.set_zone((host for host in view.hosts if host.zone), place.zone):
        return Step(view.record, f"its next TPU is to be in {place.zone}", outdated)
    last = view.record.tpu.call
    ref = Ref(view.nodeset.project_id, place.zone, view.name, place.entry.api)
    view = view.with_record(no_other_tpu=True, boot=Boot(for_this_wake=True)).with_tpu(
        ref=ref,
        entry=place.label,
        queued=place.entry.queued and verb is Verb.CREATE,
        call=calls.next_call(verb, last, view.now),
        may_appear_until=calls.may_appear_until(view),
        removing_since=0,
        earlier_free_since=0,
    )
    if verb is Verb.START:
        view, action = coming_up(view, TpuState.STARTING), CallCloud(verb, ref)
    else:
        expires_in = capacity.queue_time(view, place) if place.entry.queued else 0
        view, action = _creating(view), CallCloud(verb, ref, place.entry, expires_in)
    events = calls.events(view, last, "")
    return Step(view.record, "Slurm is waiting for its hosts", (action,), events)


def _creating(view: SliceView) -> SliceView:
    return coming_up(view, TpuState.PENDING if view.record.tpu.queued else TpuState.CREATING)
