"""Getting a TPU for a waking slice: create or start, one place at a time."""

from msgspec import structs

from slurm_tpu.core import calls, capacity, labels, removal, requeues, tracking
from slurm_tpu.core.actions import CallCloud
from slurm_tpu.core.cloud import Fault, FaultKind, Ref, TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail
from slurm_tpu.core.fleet import Fleet, Place
from slurm_tpu.core.memory import Call, Refusal, Verb
from slurm_tpu.core.requeues import fail_wake
from slurm_tpu.core.step import Exhausted, RateLimited, Step, after, confirmed, event, wait
from slurm_tpu.core.throttle import RATE_LIMITED
from slurm_tpu.core.view import View

STARTING = "starting the stopped TPU"
_FREEING = "waiting for another slice to be released"


def create(view: View, fleet: Fleet) -> Step:
    """For a slice with no TPU in sight. It leaves a place only when nothing can appear there."""
    call = view.record.call
    if call is None or call.verb is not Verb.CREATE:
        if calls.in_doubt(view):
            return wait(view, "waiting to learn what became of an earlier request")
        return _create_anew(view, fleet)
    fault = calls.setback(call, view.snapshot.cloud, view.now)
    if fault is None:
        return wait(view, _creating(view))
    if fault.kind is FaultKind.QUOTA and view.record.ref:
        if fleet.releasing_beside(view.record.ref):
            return wait(view, _FREEING)
        if fleet.released_since(call.at):
            return _create_again(view, fleet, call, fault)
    if not _gives_up(call, fault):
        return _create_again(view, fleet, call, fault)
    if calls.in_doubt(view):
        return wait(view, f"making sure that nothing was left by: {fault.message}")
    step = refuse(view, fleet, fault)
    return confirmed(step.then(_create_anew(after(view, step), fleet)))


def start(view: View, fleet: Fleet) -> Step:
    """For a slice whose TPU is stopped."""
    assert view.holding
    if cause := fleet.why_not_create(view.nodeset, view.name):
        return fail_wake(view, fleet, cause, "config")
    same_site = labels.fits_site(view.holding.labels, view.snapshot.site)
    if not removal.preservable(view, fleet) or not same_site:
        return removal.remove(view, fleet, "the stopped TPU is out of date")
    call = view.record.call
    if call is None or call.verb is not Verb.START:
        return _start_or_replace(view, fleet)
    fault = calls.setback(call, view.snapshot.cloud, view.now)
    if fault is None:
        return wait(view, STARTING)
    if fault.kind is FaultKind.PERMISSION:
        return rejected(view, fleet, fault)
    if fault.kind is FaultKind.INVALID:
        return removal.remove(view, fleet, f"the stopped TPU cannot be started: {fault.message}")
    if _gives_up(call, fault):
        step = refuse(view, fleet, fault)
        return confirmed(step.then(_start_or_replace(after(view, step), fleet)))
    if not calls.may_repeat(call, fault, view.now):
        return wait(view, f"will try again after: {fault.message}")
    return _start_or_replace(view, fleet)


def move_on(view: View, fleet: Fleet, fault: Fault) -> Step:
    """An attempt has failed and left remains, which must go before the next one."""
    if fault.kind is FaultKind.RATE_LIMIT:
        again = removal.remove(view, fleet, fault.message)
        return structs.replace(again, lessons=(RateLimited(Verb.CREATE),))
    step = refuse(view, fleet, fault)
    view = after(view, step)
    if not capacity.own_places(view, fleet):
        return confirmed(step.then(_exhausted(view, fleet)))
    return confirmed(step.then(removal.remove(view, fleet, fault.message)))


def rejected(view: View, fleet: Fleet, fault: Fault) -> Step:
    """A mistake of the admin's, which a dearer rung must not paper over."""
    cause = f"Google refused the request: {fault.message}; run `slurm-tpu check`"
    return confirmed(fail_wake(view, fleet, cause, fault.kind.value))


def refuse(view: View, fleet: Fleet, fault: Fault) -> Step:
    """Rules the place out for this wake. A want of capacity cools it down for all slices too."""
    place = removal.place_of(view, fleet)
    events = (event(view, Kind.REFUSED, fault.message, fault.kind.value),)
    refusals = (Refusal(place.key, fault, view.now + view.timeouts.cooldown),) if place else ()
    view = view.noting(refusals=view.record.refusals + refusals, call=None, booted=False)
    lessons = () if fault.kind in calls.REJECTIONS else refusals
    return Step(view.record, events=events, lessons=lessons)


def _gives_up(call: Call, fault: Fault) -> bool:
    """Google sometimes reports a stockout as an internal error, so enough of those count as one."""
    if fault.kind in (*calls.NO_CAPACITY, *calls.REJECTIONS):
        return True
    return fault.kind is not FaultKind.RATE_LIMIT and call.tries >= calls.MAX_TRIES


def _create_again(view: View, fleet: Fleet, call: Call, fault: Fault) -> Step:
    """The same name in the same zone cannot make a second TPU, whatever the first call did."""
    if not calls.may_repeat(call, fault, view.now):
        return wait(view, f"will try again after: {fault.message}")
    place = removal.place_of(view, fleet)
    allowed = not fleet.why_not_create(view.nodeset, view.name)
    if place and allowed and place in capacity.own_places(view, fleet):
        step = _send(view, fleet, Verb.CREATE, place)
        return step if fault.kind is FaultKind.RATE_LIMIT else confirmed(step)
    if calls.in_doubt(view):
        return wait(view, f"making sure that nothing was left by: {fault.message}")
    return _create_anew(view, fleet)


def _create_anew(view: View, fleet: Fleet) -> Step:
    if cause := fleet.why_not_create(view.nodeset, view.name):
        return fail_wake(view, fleet, cause, "config")
    look_back = view.record.ref is not None
    step = tracking.forget_tpu(view)
    view = after(view, step)
    places = capacity.own_places(view, fleet)
    if not places:
        return confirmed(step.then(_exhausted(view, fleet)))
    if short := _too_few_left(view, fleet):
        return confirmed(step.then(short))
    zones = capacity.job_zones(view, fleet)
    if zones is not None:
        places = [place for zone in zones for place in places if place.zone == zone]
    if not places:
        cause = "no one zone has capacity for all of the job's slices; a batch job will try again"
        return confirmed(step.then(fail_wake(view, fleet, cause, "capacity", lasting=False)))
    if not fleet.may_send(Verb.CREATE) and not look_back:
        return wait(view, RATE_LIMITED)
    step = step.then(_send(view, fleet, Verb.CREATE, places[0]))
    # Where there is one place and no limit, a TPU that the listing missed only bounces the create.
    simple = len(fleet.ladder(view.nodeset)) == 1 and places[0].rung.max_slices is None
    return step if simple and not look_back else confirmed(step)


def _start_or_replace(view: View, fleet: Fleet) -> Step:
    place, places = removal.place_of(view, fleet), capacity.own_places(view, fleet)
    if place and place in places and place.rung == places[0].rung:
        return _send(view, fleet, Verb.START, place)
    if places:
        return removal.remove(view, fleet, "the ladder now leads elsewhere than the stopped TPU")
    return _exhausted(view, fleet)


def _too_few_left(view: View, fleet: Fleet) -> Step | None:
    """Creating some of a job's slices, only to delete them, would be paid for at every requeue."""
    job = next((job for job in view.jobs if job.waiting), None)
    room = capacity.total_room(view, fleet)
    if job is None or room is None:
        return None
    mates = [mate for mate in fleet.mates(job) if mate.nodeset.name == view.nodeset.name]
    needed = sum(m.name == view.name or not fleet.holds(m.name) for m in mates)
    if needed <= room:
        return None
    if fleet.freeing(view.nodeset):
        return wait(view, _FREEING)
    limits = [rung.max_slices for rung in view.nodeset.capacity]
    hopeless = None not in limits and len(mates) > sum(filter(None, limits))
    cause = f"the job needs {needed} more slices, and max_slices leaves room for {room}"
    if not hopeless:
        return fail(view, fleet, cause, "capacity")
    return requeues.hold(view, fleet, job, cause, "capacity")


def _exhausted(view: View, fleet: Fleet) -> Step:
    if fault := capacity.rejection(view, fleet):
        return rejected(view, fleet, fault)
    if fleet.freeing(view.nodeset):
        return wait(view, _FREEING)
    if silent := capacity.silent_zones(view, fleet):
        return wait(view, f"the TPU API does not answer in {', '.join(silent)}")
    cause = capacity.exhausted(view, fleet)
    kinds = {refusal.fault.kind for refusal in capacity.refusals(view, fleet).values()}
    step = fail_wake(view, fleet, cause, "capacity", lasting=kinds == {FaultKind.QUOTA})
    return step.then(Step(step.record, lessons=(Exhausted(cause),)))


def _send(view: View, fleet: Fleet, verb: Verb, place: Place) -> Step:
    if not fleet.may_send(verb):
        return wait(view, RATE_LIMITED)
    room = fleet.room(view.nodeset, place, view.name)
    if room is not None and room <= fleet.unaccounted(view.nodeset, view.name):
        return wait(view, "counting the slices that are in use")
    last = view.record.call
    ref = Ref(view.nodeset.project_id, place.zone, view.name)
    view = view.noting(
        ref=ref,
        rung=place.label,
        queued=place.rung.queued and verb is Verb.CREATE,
        call=calls.next_call(verb, last, view.now),
        doubt_until=calls.doubt_until(view),
        accounted=True,
        booted=True,
        ready_at=0,
        reporting=False,
        removing_since=0,
    )
    view = view.noting(stage=_creating(view) if verb is Verb.CREATE else STARTING)
    why = "Slurm is waiting for its hosts"
    if verb is Verb.START:
        action = CallCloud(verb, ref)
    else:
        expires_in = capacity.queue_time(view, place) if place.rung.queued else 0
        action = CallCloud(verb, ref, place.rung, expires_in)
    return Step(view.record, why, (action,), tracking.call_events(view, last, ""))


def _creating(view: View) -> str:
    return coming_up(view, TpuState.CREATING if not view.record.queued else None)


def coming_up(view: View, state: TpuState | None) -> str:
    """In words for the waiting user. No state: it is still in the queue."""
    record = view.record
    if state is TpuState.STARTING:
        return STARTING
    zone = record.ref.zone if record.ref else ""
    what = f"{view.nodeset.accelerator.name} {labels.tier_of(record.rung)} in {zone}"
    return f"{state.value} {what}" if state else f"queued at Google for {what}"
