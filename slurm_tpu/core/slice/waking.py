"""The waking phase: from Slurm's request until every host has registered."""

from msgspec import structs

from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Boot, LastJob, Phase, Program, SliceRecord, Verb, Wake
from slurm_tpu.core.model.cloud import BootReport, Fault, FaultKind, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.jobs import News, news_for
from slurm_tpu.core.model.slices import Failure, WaitingOn
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.step import (
    BootFailed,
    Step,
    StepBuilder,
    act,
    after,
    event,
    wait,
    without_recheck,
)
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import (
    acquiring,
    capacity,
    node_changes,
    pools,
    releasing,
    states,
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

# Seconds by which Google's clock, the hosts' and ours may differ.
_CLOCK_SKEW = 2
# Further calls of resume within this time are for the same wake.
_SAME_WAKE = 10
# A create that nothing holds up is sent within this time of Slurm's request.
_PROMPT_CREATE = 30
# A pending request gets this many seconds to take what one of our slices has just given back.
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
        failed = _boot_failed(view, cause, _timeout_counts(view))
        return without_recheck(failed, "the wake is out of time, whatever the cloud says")
    if view.live and view.has_preemption_notice:
        return fail_on_notice(view, fleet)
    steps = StepBuilder(view)
    if _is_new(view):
        steps.add(_begin(view))
    if sent_back := _send_job_back(steps.view, fleet):
        return steps.add(sent_back)
    step = _advance(steps.view, fleet)
    if step.problem:
        cause = f"{step.problem}; a batch job will try another slice"
        return steps.add(fail(steps.view, cause, Failure.RELEASE, retry=True))
    step = steps.add(step)
    if step.record.phase is not Phase.WAKING:
        return step
    return _prepare_hosts(view, fleet).then(step).then(_announce(view, step))


def current_reports(snapshot: Snapshot, name: str, record: SliceRecord) -> list[BootReport]:
    """Returns this boot's reports. A restarted TPU still shows those from before it was stopped."""
    restarted = record.tpu.call is not None and record.tpu.call.verb is Verb.START
    return [
        report
        for report in snapshot.cloud.reports.get(name, ())
        if not restarted or _during_wake(record, snapshot.now, report.at + _CLOCK_SKEW)
    ]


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
    """Returns why the wake has to fail for lack of time, or ""."""
    cause, record = host_trouble(view), view.record
    late = view.now > record.wake.asked_at + view.timeouts.resume_timeout * 2 / 3
    if not cause and record.phase is Phase.WAKING and late and whole_job.tied_to_other_job(view):
        cause = "its hosts are late, and a timeout would requeue the job that last had them"
    if not cause and view.request and view.request.program is Program.RESUME_FAIL:
        cause = "its hosts never registered within resume_timeout"
    if cause and view.record.wait.text:
        cause += f" (last: {view.record.wait.text})"
    return cause


def _timeout_counts(view: SliceView) -> bool:
    """Returns whether a wake that is out of time counts as a failed boot for the breaker.

    It does not if no TPU came up, or if a queue, a pool, a pause, a rate limit or a lost call of
    resume left the TPU too little time to boot.
    """
    if any(host.failed_to_register and not host.off for host in view.hosts):
        return True
    tpu, boot, asked_at = view.record.tpu, view.record.boot, view.record.wake.asked_at
    if not (view.state is TpuState.READY or boot.ready_at or boot.reporting):
        return False
    timeout = view.timeouts.resume_timeout
    held_up = tpu.call is not None and tpu.call.at > asked_at + _PROMPT_CREATE
    heard_late = not boot.ready_at and view.now + _PROMPT_CREATE < asked_at + timeout
    left = min(asked_at + timeout, view.now) - (boot.ready_at or view.now)
    return not (tpu.queued or held_up or heard_late) or left >= capacity.boot_time(timeout)


def _boot_failed(view: SliceView, cause: str, counts: bool = True) -> Step:
    """Fails the slice. Its hosts wait out suspend_timeout, so that `sinfo -R` shows the cause."""
    said = f"{cause}; see `slurm-tpu explain {view.name}`"
    step = fail(view, said, Failure.BOOT, keep_for=view.nodeset.keep_failed)
    return step.plus(effects=(BootFailed(printable(cause, 200)),)) if counts else step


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
    charged = LastJob(job.id, job.user, job.account, name=job.name) if job else LastJob(called_for)
    view = view.entering(Phase.WAKING).with_record(
        wake=Wake(asked_at=min(filter(None, times)), job=group),
        boot=Boot(for_this_wake=under_way),
        last_job=structs.replace(charged, logged_until=view.now),
        runs=(),
        failure=None,
    )
    return Step(view.record, events=(event(view, EventKind.REQUESTED),))


def _prepare_hosts(view: SliceView, fleet: Fleet) -> Step:
    """Has Slurm wait for every host, as it may have asked for only part of the slice."""
    cause = fleet.closed_cause(view) if _may_be_drained(view) else ""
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
    return act(view, "the whole slice is waking", actions)


def _may_be_drained(view: SliceView) -> bool:
    """Returns whether the booting hosts may be drained, which requeues a job that waits for them.

    That is right only for a job that has taken the boot over during a pause.
    """
    job, record = view.waiting_job, view.record
    inherited = job and record.phase is Phase.WAKING and job.group != record.wake.job
    return not view.wanted or bool(job and inherited and view.paused and job.requeueable)


def _announce(view: SliceView, step: Step) -> Step:
    """Tells `squeue` and the event log of each new stage, also for a job that inherits the boot."""
    latest, text = after(view, step), step.record.wait.text
    job = view.waiting_job
    if job and job.id != step.record.last_job.id:
        latest = latest.with_wake(job=job.group).charging(job)
    inherited = latest.record.last_job.id != step.record.last_job.id
    if text == view.record.wait.text and not (inherited and text):
        return Step(latest.record)
    news = news_for((job for job in view.jobs if job.waiting and text), News.PROGRESS, text)
    events = (event(latest, EventKind.STAGE, text),)
    return Step(latest.record, step.why or text, events=events, job_news=news)


def _advance(view: SliceView, fleet: Fleet) -> Step:
    if down := [host for host in view.hosts if host.down and not host.rebooting]:
        failed = fail(view, f"{down[0].name} was set down while it booted", Failure.HOST)
        return without_recheck(failed, "the wake cannot end well, whatever the cloud says")
    if not view.known and not view.awaits_adoption:
        return _unreadable(view, fleet)
    if view.running_job or any(host.registered for host in view.hosts):
        return _partly_up(view, fleet)
    # A job that ends before any host is up has not run.
    ends = (job.ended_at for job in view.jobs if job.finished)
    view = view.with_last_job(logged_until=max((view.record.last_job.logged_until, *ends)))
    if cause := name_conflict(view):
        return fail_wake(view, fleet, cause, Failure.CONFLICT)
    if _abandoned(view, fleet):
        return releasing.decide(view, fleet, "no job wants it any more")
    return _with_tpu(view, fleet) if view.cloud_slice else acquiring.create(view, fleet)


def _unreadable(view: SliceView, fleet: Fleet) -> Step:
    fault = view.read_fault
    if fault and fault.kind in calls.REJECTIONS and not view.record.boot.for_this_wake:
        cause = f"cannot list TPUs: {fault.message}; run `slurm-tpu check`"
        failed = fail_wake(view, fleet, cause, Failure(fault.kind.value))
        return without_recheck(failed, "Google would refuse a second read too")
    if fault is None:
        return Step(view.record)
    return wait(view, WaitingOn.API, f"cannot reach Google's API: {fault.message}")


def _partly_up(view: SliceView, fleet: Fleet) -> Step:
    """Returns the next step once a host has registered, when it is too late to swap the TPU."""
    if lost := fail_if_lost(view, fleet):
        return lost
    if view.state is not TpuState.READY:
        return _booting(view)
    if not _booted_for_this_wake(view) and not view.running_job:
        cause = "only some of its hosts were woken, and Slurm ignores their old slurmd"
        return fail(view, cause, Failure.HOST, retry=True)
    return _ready(view)


def _abandoned(view: SliceView, fleet: Fleet) -> bool:
    """Returns whether the slice's job, or its use as a warm slice, has gone before it got a TPU.

    Slurm calls no program when that happens.
    """
    record = view.record
    if view.wanted or view.static:
        return False
    crowded_out = (
        record.warm and pools.full_pool(view, fleet) and not capacity.own_places(view, fleet)
    )
    if not (view.paused or crowded_out or (record.wake.job and not record.warm)):
        return False
    if view.cloud_slice is None:
        return not calls.may_yet_appear(view)
    return not view.cloud_slice.has_hosts


def _with_tpu(view: SliceView, fleet: Fleet) -> Step:
    call, cloud_slice, state = view.record.tpu.call, view.tpu, view.tpu.state
    if state is TpuState.DELETING and not cloud_slice.dead:
        step = releasing.remove(view, fleet, "it is being replaced")
        text = "waiting for the old TPU to be deleted"
        return step.then(wait(after(view, step), WaitingOn.DELETE, text))
    if call and call.verb.deletes:
        return releasing.remove(view, fleet, "it is being replaced")
    if cloud_slice.dead:
        return _dead(view, fleet)
    if state is TpuState.STOPPED:
        return acquiring.start(view, fleet)
    if not cloud_slice.has_hosts or state in (TpuState.CREATING, TpuState.STARTING):
        return _coming(view.with_boot(for_this_wake=True), fleet, state)
    if not _booted_for_this_wake(view):
        why = "it booted before this request, so Slurm would ignore its slurmd"
        return releasing.remove(view, fleet, why, preserve=releasing.preservable(view, fleet))
    if state is not TpuState.READY:
        return Step(acquiring.coming_up(view, state).record)
    return _relocate(view, fleet) or _ready(view)


def _booted_for_this_wake(view: SliceView) -> bool:
    record, found = view.record, view.cloud_slice
    if record.tpu.call and record.tpu.call.verb is Verb.STOP:
        return False
    return record.boot.for_this_wake or (
        found is not None and _during_wake(record, view.now, found.created_at)
    )


def _during_wake(record: SliceRecord, now: float, at: float) -> bool:
    """Returns whether a time from another clock falls within this wake.

    A time that is still to come does not: it shows that our clock has been put back.
    """
    return record.wake.asked_at <= at <= now + 60


def _dead(view: SliceView, fleet: Fleet) -> Step:
    if not view.record.boot.for_this_wake:
        return releasing.remove(view, fleet, "the remains of an earlier TPU")
    fault = view.tpu.fault or Fault(FaultKind.STOCKOUT, "Google took it back while it booted")
    return acquiring.leave_place(view, fleet, fault)


def _coming(view: SliceView, fleet: Fleet, state: TpuState) -> Step:
    if state is not TpuState.PENDING:
        return _booting(view if view.record.boot.reporting else acquiring.coming_up(view, state))
    place = capacity.place_of(view, fleet)
    if place is None:
        return releasing.remove(view, fleet, "its capacity entry has left the config")
    if fault := _why_stop_waiting(view, fleet, place):
        return acquiring.leave_place(view, fleet, fault)
    return _relocate(view, fleet) or Step(acquiring.coming_up(view, state).record)


def _why_stop_waiting(view: SliceView, fleet: Fleet, place: Place) -> Fault | None:
    """Returns why to leave a place where the request is pending, as it might be for ever."""
    found = view.tpu
    if states.has_run_out(WaitingOn.CAPACITY, view, fleet):
        waited = place.entry.max_wait or round(view.now - found.created_at)
        lasting = found.fault and found.fault.kind is not FaultKind.RATE_LIMIT
        expired = Fault(FaultKind.STOCKOUT, f"not granted within {waited} s")
        return found.fault if lasting else expired
    kind = found.fault.kind if found.fault else None
    if kind in calls.REJECTIONS:
        return found.fault
    # What another of our slices gives back may be just what this one lacks.
    limits = fleet.limits
    just_freed = limits.last_release_at > max(found.created_at, view.now - _JUST_FREED)
    freeing = just_freed or limits.releasing_beside(found.ref)
    patient = place.entry.queued or (freeing and kind is not FaultKind.STOCKOUT)
    return found.fault if kind in calls.NO_CAPACITY and not patient else None


def _relocate(view: SliceView, fleet: Fleet) -> Step | None:
    """Deletes the TPU if the job's other slices, which must share its zone, found none there."""
    placement = view.placement
    if placement is None or view.name not in placement.misplaced:
        return None
    return releasing.remove(view, fleet, f"the job's other slices are in {placement.zones[0]}")


def _ready(view: SliceView) -> Step:
    found, wanted = len(view.tpu.addresses), len(view.host_names)
    if not found:
        return wait(view, WaitingOn.ADDRESSES, "waiting for its addresses")
    if found != wanted:
        cause = f"the TPU has {found} hosts, not {wanted}; set hosts_per_slice"
        return _boot_failed(view, cause)
    if not view.record.boot.ready_at and not view.record.boot.reporting:
        view = view.with_wait(WaitingOn.BOOT, "running the startup script")
    view = view.with_boot(for_this_wake=True, ready_at=view.record.boot.ready_at or view.now)
    step = _booting(view)
    actions = node_changes.correct_addresses(view) if step.record.phase is Phase.WAKING else ()
    return step.plus("its TPU is ready", actions)


def _booting(view: SliceView) -> Step:
    """Follows the workers' reports, which may come while the TPU is still being created."""
    reports = current_reports(view.snapshot, view.name, view.record)
    reports = [report for report in reports if 0 <= report.worker < len(view.host_names)]
    failed = next((report for report in reports if report.error), None)
    if failed and not view.running_job:
        host, at = view.host_names[failed.worker], printable(failed.stage, 20)
        step = _boot_failed(view, f"{host} failed at {at}: {printable(failed.error)}")
        events = tuple(structs.replace(each, stage=at) for each in step.events)
        return structs.replace(step, events=events)
    if not reports:
        return Step(view.record)
    stages = {report.stage for report in reports}
    text = next((words for name, words in _STAGES.items() if name in stages), view.record.wait.text)
    return wait(view.with_boot(reporting=True), WaitingOn.BOOT, text)
