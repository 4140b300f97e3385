"""From Slurm's request until every host has registered."""

from msgspec import structs

from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Boot, LastJob, Phase, Program, SliceRecord, Verb, Wake
from slurm_tpu.core.model.cloud import BootReport, CloudSlice, Fault, FaultKind, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.states import Failure, WaitingOn
from slurm_tpu.core.model.step import BootFailed, Step, after, event, needs_recheck, wait
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import (
    acquiring,
    capacity,
    node_changes,
    pools,
    releasing,
    removal,
    waits,
    whole_job,
)
from slurm_tpu.core.slice.failing import (
    fail,
    fail_if_lost,
    fail_on_notice,
    host_trouble,
    name_conflict,
)
from slurm_tpu.core.slice.placement import regroup
from slurm_tpu.core.slice.requeues import fail_wake, send_back
from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import Stage

# Between Google's clock, the workers' and ours.
_CLOCK_SKEW = 2
# Further calls of resume within this time are for the same wake.
_SAME_WAKE = 10
# A create that nothing holds up is sent within this time of Slurm's request.
_PROMPT_CREATE = 30
# A pending request gets this long to find what one of our slices has just given back.
_JUST_FREED = 20
_STAGES = {
    Stage.INSTALL.value: "installing Docker",
    Stage.KEY.value: "fetching the key",
    Stage.MOUNTS.value: "mounting storage",
    Stage.PULL.value: "pulling the image",
    Stage.SERVICES.value: "starting services",
    Stage.SLURMD.value: "starting slurmd",
    Stage.DONE.value: "waiting for slurmd to register",
}


def decide(view: SliceView, fleet: Fleet) -> Step:
    if cause := _out_of_time(view):
        paid = (
            view.state is TpuState.READY
            or view.record.boot.ready_at > 0
            or view.record.boot.reporting
        )
        rejected = any(host.failed_to_register and not host.off for host in view.hosts)
        counts = rejected or (paid and not _waited_too_long(view))
        return _boot_failed(view, fleet, cause, counts)
    if view.live and view.has_preemption_notice:
        return fail_on_notice(view, fleet)
    begun = _begin(view) if _is_new(view) else Step(view.record)
    if sent_back := _send_job_back(after(view, begun), fleet):
        return begun.then(sent_back)
    step = begun.then(_advance(after(view, begun), fleet))
    if step.problem:
        cause = f"{step.problem}; a batch job will try another slice"
        return needs_recheck(
            begun.then(fail(after(view, begun), fleet, cause, Failure.RELEASE, retry=True))
        )
    if step.record.phase is not Phase.WAKING:
        return step
    return _prepare_hosts(view, fleet).then(step).then(_announce(view, step))


def _send_job_back(view: SliceView, fleet: Fleet) -> Step | None:
    """Returns the step that takes the waiting job off the slice, if it must not start here."""
    job = view.waiting_job
    if job and (cause := fleet.breakers.cause_for_user(view.nodeset, job.user)):
        step: Step | None = send_back(view, job, cause, delay=None)
    else:
        step = regroup(view, fleet)
    # A wake that its job has left is given up only if the record names that job.
    if step and job:
        return step.then(Step(after(view, step).with_wake(job=job.group).record))
    return step


def _out_of_time(view: SliceView) -> str:
    cause, record = host_trouble(view), view.record
    late = view.now > record.wake.asked_at + view.timeouts.resume_timeout * 2 / 3
    if not cause and record.phase is Phase.WAKING and late and whole_job.tied_to_other_job(view):
        cause = "its hosts are late, and a timeout would requeue the job that last had them"
    if not cause and view.request and view.request.program is Program.RESUME_FAIL:
        cause = "its hosts never registered within resume_timeout"
    if cause and view.record.wait.text:
        cause += f" (last: {view.record.wait.text})"
    return cause


def _waited_too_long(view: SliceView) -> bool:
    """Whether a queue, a pool, a pause, a rate limit or a lost resume left no time to boot."""
    record, timeout = view.record, view.timeouts.resume_timeout
    held_up = (
        record.tpu.call is not None and record.tpu.call.at > record.wake.asked_at + _PROMPT_CREATE
    )
    heard_late = (
        not record.boot.ready_at and view.now + _PROMPT_CREATE < record.wake.asked_at + timeout
    )
    left = min(record.wake.asked_at + timeout, view.now) - (record.boot.ready_at or view.now)
    return (record.tpu.queued or held_up or heard_late) and left < capacity.boot_time(timeout)


def _boot_failed(view: SliceView, fleet: Fleet, cause: str, counts: bool = True) -> Step:
    """Fails the slice. Its hosts wait out suspend_timeout, so that `sinfo -R` shows the cause."""
    said = f"{cause}; see `slurm-tpu explain {view.name}`"
    step = fail(view, fleet, said, Failure.BOOT, keep_for=view.nodeset.keep_failed)
    return structs.replace(step, effects=(BootFailed(printable(cause, 200)),)) if counts else step


def _is_new(view: SliceView) -> bool:
    record, request = view.record, view.request
    if record.phase is not Phase.WAKING:
        return True
    # We may have missed a whole power cycle, which leaves the hosts without addresses.
    later = request is not None and request.at > record.since + _SAME_WAKE
    return later and not any(host.has_address for host in view.hosts)


def _begin(view: SliceView) -> Step:
    job = next(iter(view.active_jobs), None)
    times = [view.now, view.request.at if view.request else 0, job.started_at if job else 0]
    called_for = view.request.job if view.request else 0  # it may have left already
    # Addresses with no record: the cache was lost while this very wake was under way.
    under_way = not view.record.since and any(host.has_address for host in view.hosts)
    group = job.group if job else view.snapshot.slurm.index.group_of(called_for)
    charged = LastJob(job.id, job.user, job.account) if job else LastJob(called_for)
    view = view.entering(Phase.WAKING).with_record(
        wake=Wake(asked_at=min(filter(None, times)), job=group),
        boot=Boot(for_this_wake=under_way),
        last_job=structs.replace(charged, logged_until=view.now),
        failure=None,
    )
    return Step(view.record, events=(event(view, EventKind.REQUESTED),))


def _prepare_hosts(view: SliceView, fleet: Fleet) -> Step:
    """Has Slurm wait for every host, as it may have asked for only part of the slice."""
    cause = fleet.closed_cause(view.nodeset) if _may_be_drained(view) else ""
    booting = [host for host in view.hosts if host.has_address]
    # Either change would erase an admin's Reason. Such a host comes up when its slurmd calls.
    sleepers = [h for h in view.hosts if h.off and not h.marked_by_admin]
    unmarked = [host for host in view.hosts if host.drained or not host.marked_by_admin]
    actions = (
        *node_changes.placeholders(unmarked, view.snapshot.config.slurm.placeholder_address),
        *(node_changes.close(booting, cause) if cause else node_changes.unmark(view.hosts)),
        *node_changes.change(NodeChange.RESUME, (host for host in sleepers if host.powering_down)),
        *node_changes.change(NodeChange.POWER_UP, sleepers),
    )
    return Step(view.record, "the whole slice is waking" if actions else "", actions)


def _may_be_drained(view: SliceView) -> bool:
    """A drain requeues the job that waits for the boot. That suits one which came in a pause."""
    job, record = view.waiting_job, view.record
    inherited = job and record.phase is Phase.WAKING and job.group != record.wake.job
    paused = view.nodeset.name in view.snapshot.policy.paused
    return not view.wanted or bool(job and inherited and paused and job.requeueable)


def _announce(view: SliceView, step: Step) -> Step:
    """Keeps `squeue` and the event log up to date, also for a job that inherits the boot."""
    record = step.record
    waiting = [job for job in view.jobs if job.waiting]
    inherited = bool(waiting) and waiting[0].id != record.last_job.id
    if inherited:
        job = waiting[0]
        charged = after(view, step).with_last_job(id=job.id, user=job.user, account=job.account)
        record = charged.with_wake(job=job.group).record
    if record.wait.text == view.record.wait.text and not (inherited and record.wait.text):
        return Step(record)
    stage = event(structs.replace(view, record=record), EventKind.STAGE, record.wait.text)
    actions = node_changes.comment(waiting, record.wait.text)
    return Step(record, step.why or record.wait.text, actions, (stage,))


def _advance(view: SliceView, fleet: Fleet) -> Step:
    if down := [host for host in view.hosts if host.down and not host.rebooting]:
        return fail(view, fleet, f"{down[0].name} was set down while it booted", Failure.HOST)
    if not view.known and not view.awaits_adoption:
        return _unreadable(view, fleet)
    if view.running_job or any(host.registered for host in view.hosts):
        return _partly_up(view, fleet)
    # A job that ends before any host is up has not run.
    ends = (job.ended_at for job in view.jobs if job.finished)
    view = view.with_last_job(logged_until=max((view.record.last_job.logged_until, *ends)))
    cloud_slice = view.cloud_slice
    if cause := name_conflict(view):
        return needs_recheck(fail_wake(view, fleet, cause, Failure.CONFLICT))
    if _abandoned(view, fleet):
        return needs_recheck(releasing.decide(view, fleet, "no job wants it any more"))
    if cloud_slice is None:
        return acquiring.create(view, fleet)
    return _with_tpu(view, fleet, cloud_slice)


def _unreadable(view: SliceView, fleet: Fleet) -> Step:
    fault = view.read_fault
    if fault and fault.kind in calls.REJECTIONS and not view.record.boot.for_this_wake:
        cause = f"cannot list TPUs: {fault.message}; run `slurm-tpu check`"
        return fail_wake(view, fleet, cause, Failure(fault.kind.value))
    if fault is None:
        return Step(view.record)
    return wait(view, WaitingOn.API, f"cannot reach Google's API: {fault.message}")


def _partly_up(view: SliceView, fleet: Fleet) -> Step:
    """The next step once a host has registered. It is too late then to swap the TPU quietly."""
    if lost := fail_if_lost(view, fleet):
        return lost
    if view.state is not TpuState.READY:
        return _booting(view, fleet)
    if not _booted_for_this_wake(view) and not view.running_job:
        cause = "only some of its hosts were woken, and Slurm ignores their old slurmd"
        return needs_recheck(fail(view, fleet, cause, Failure.HOST, retry=True))
    return _ready(view, fleet)


def _abandoned(view: SliceView, fleet: Fleet) -> bool:
    """Whether its job, or its use as a warm slice, has gone before it got a TPU.

    Slurm calls no program for that.
    """
    assert view.slice
    record = view.record
    if view.wanted or view.slice.static:
        return False
    paused = view.nodeset.name in view.snapshot.policy.paused
    crowded_out = (
        record.warm and pools.full_pool(view, fleet) and not capacity.own_places(view, fleet)
    )
    if not (paused or crowded_out or (record.wake.job and not record.warm)):
        return False
    if view.cloud_slice is None:
        return not calls.in_doubt(view)
    return not view.cloud_slice.has_hosts


def _with_tpu(view: SliceView, fleet: Fleet, cloud_slice: CloudSlice) -> Step:
    call, state = view.record.tpu.call, cloud_slice.state
    if state is TpuState.DELETING and not cloud_slice.dead:
        step = removal.remove(view, fleet, "it is being replaced")
        text = "waiting for the old TPU to be deleted"
        return step.then(wait(after(view, step), WaitingOn.DELETE, text))
    if call and call.verb.deletes:
        return removal.remove(view, fleet, "it is being replaced")
    if cloud_slice.dead:
        return _dead(view, fleet, cloud_slice)
    if state is TpuState.STOPPED:
        return acquiring.start(view, fleet)
    if not cloud_slice.has_hosts or state in (TpuState.CREATING, TpuState.STARTING):
        return _coming(view.with_boot(for_this_wake=True), fleet, state)
    if not _booted_for_this_wake(view):
        why = "it booted before this request, so Slurm would ignore its slurmd"
        return removal.remove(view, fleet, why, preserve=removal.preservable(view, fleet))
    if state is not TpuState.READY:
        return Step(acquiring.coming_up(view, state).record)
    return _relocate(view, fleet) or _ready(view, fleet)


def _booted_for_this_wake(view: SliceView) -> bool:
    record, found = view.record, view.cloud_slice
    if record.tpu.call and record.tpu.call.verb is Verb.STOP:
        return False
    return record.boot.for_this_wake or (
        found is not None and _during_wake(record, view.now, found.created_at)
    )


def _during_wake(record: SliceRecord, now: float, at: float) -> bool:
    """By another clock. A time that is still to come shows that ours has been put back."""
    return record.wake.asked_at <= at <= now + 60


def _dead(view: SliceView, fleet: Fleet, cloud_slice: CloudSlice) -> Step:
    if not view.record.boot.for_this_wake:
        return removal.remove(view, fleet, "the remains of an earlier TPU")
    fault = cloud_slice.fault or Fault(FaultKind.STOCKOUT, "Google took it back while it booted")
    return acquiring.move_on(view, fleet, fault)


def _coming(view: SliceView, fleet: Fleet, state: TpuState) -> Step:
    if state is not TpuState.PENDING:
        return _booting(
            view if view.record.boot.reporting else acquiring.coming_up(view, state), fleet
        )
    place = capacity.place_of(view, fleet)
    if place is None:
        return removal.remove(view, fleet, "its capacity entry has left the config")
    if fault := _why_stop_waiting(view, fleet, place):
        return acquiring.move_on(view, fleet, fault)
    return _relocate(view, fleet) or Step(acquiring.coming_up(view, state).record)


def _why_stop_waiting(view: SliceView, fleet: Fleet, place: Place) -> Fault | None:
    """Why to leave a place where the request is pending. Google may let it wait for ever."""
    found = view.cloud_slice
    assert found
    if waits.has_run_out(WaitingOn.CAPACITY, view, fleet):
        waited = place.entry.max_wait or round(view.now - found.created_at)
        lasting = found.fault and found.fault.kind is not FaultKind.RATE_LIMIT
        expired = Fault(FaultKind.STOCKOUT, f"not granted within {waited} s")
        return found.fault if lasting else expired
    kind = found.fault.kind if found.fault else None
    if kind in calls.REJECTIONS:
        return found.fault
    # What another of our slices gives back may be just what this one lacks.
    limits = fleet.limits
    just_freed = found.created_at < limits.last_release_at > view.now - _JUST_FREED
    freeing = just_freed or limits.releasing_beside(found.ref)
    patient = place.entry.queued or (freeing and kind is not FaultKind.STOCKOUT)
    return found.fault if kind in calls.NO_CAPACITY and not patient else None


def _relocate(view: SliceView, fleet: Fleet) -> Step | None:
    """Deletes its TPU if the job's other slices, which must share its zone, found none here."""
    placement = view.placement
    if placement is None or view.name not in placement.misplaced:
        return None
    return removal.remove(view, fleet, f"the job's other slices are in {placement.zones[0]}")


def _ready(view: SliceView, fleet: Fleet) -> Step:
    assert view.cloud_slice
    found, wanted = len(view.cloud_slice.addresses), len(view.host_names)
    if not found:
        return wait(view, WaitingOn.ADDRESSES, "waiting for its addresses")
    if found != wanted:
        cause = f"the TPU has {found} hosts, not {wanted}; set hosts_per_slice"
        return needs_recheck(_boot_failed(view, fleet, cause))
    if not view.record.boot.ready_at and not view.record.boot.reporting:
        view = view.with_wait(WaitingOn.BOOT, "running the startup script")
    view = view.with_boot(for_this_wake=True, ready_at=view.record.boot.ready_at or view.now)
    step = _booting(view, fleet)
    actions = node_changes.correct_addresses(view) if step.record.phase is Phase.WAKING else ()
    return step.then(Step(step.record, "its TPU is ready" if actions else "", actions))


def _booting(view: SliceView, fleet: Fleet) -> Step:
    """Follows the workers' reports, which may come while the TPU is still being created."""
    reports = _reports(view)
    failed = next((report for report in reports if report.error), None)
    if failed and not view.running_job:
        host, at = view.host_names[failed.worker], printable(failed.stage, 20)
        return _boot_failed(view, fleet, f"{host} failed at {at}: {printable(failed.error)}")
    if not reports:
        return Step(view.record)
    stages = {report.stage for report in reports}
    text = next((words for name, words in _STAGES.items() if name in stages), view.record.wait.text)
    return wait(view.with_boot(reporting=True), WaitingOn.BOOT, text)


def _reports(view: SliceView) -> list[BootReport]:
    reports = current_reports(view.snapshot, view.name, view.record)
    return [report for report in reports if 0 <= report.worker < len(view.host_names)]


def current_reports(snapshot: Snapshot, name: str, record: SliceRecord) -> list[BootReport]:
    """Returns this boot's reports. A restarted TPU still shows those from before it was stopped."""
    restarted = record.tpu.call is not None and record.tpu.call.verb is Verb.START
    return [
        report
        for report in snapshot.cloud.reports.get(name, ())
        if not restarted or _during_wake(record, snapshot.now, report.at + _CLOCK_SKEW)
    ]
