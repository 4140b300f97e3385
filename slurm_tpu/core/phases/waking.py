"""From Slurm's request until every host has registered."""

from msgspec import structs

from slurm_tpu.core import acquiring, calls, capacity, components, nodes, removal
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import BootReport, Fault, FaultKind, QueueState, TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail, fail_if_lost, host_trouble, name_conflict
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.memory import Phase, Program, Verb
from slurm_tpu.core.phases import releasing
from slurm_tpu.core.requeues import fail_wake
from slurm_tpu.core.step import BootFailed, Step, after, confirmed, event, wait
from slurm_tpu.core.text import printable
from slurm_tpu.core.view import Holding, View

# Between Google's clock, the workers' and ours.
_CLOCK_SKEW = 2
# Google should fail a queued request when it expires. This much later, we stop waiting for that.
_EXPIRY_SLACK = 30
# Further calls of resume within this time are for the same wake.
_SAME_WAKE = 10
_STAGES = {
    "key": "fetching the key",
    "mounts": "mounting storage",
    "pull": "pulling the image",
    "services": "starting services",
    "slurmd": "starting slurmd",
    "done": "waiting for slurmd to register",
}


def decide(view: View, fleet: Fleet) -> Step:
    if cause := _out_of_time(view):
        paid = view.state is TpuState.READY or view.record.ready_at > 0 or view.record.reporting
        return _boot_failed(view, fleet, cause, counts=paid and not _granted_too_late(view))
    begun = _begin(view) if _is_new(view) else Step(view.record)
    step = begun.then(_advance(after(view, begun), fleet))
    if step.problem:
        cause = f"{step.problem}; a batch job will try another slice"
        return confirmed(begun.then(fail(after(view, begun), fleet, cause, "release", retry=True)))
    if step.record.phase is not Phase.WAKING:
        return step
    return _prepare_hosts(view).then(step).then(_announce(view, step))


def fail_if_misplaced(view: View, fleet: Fleet) -> Step | None:
    """For hosts that have registered in one zone, while the job's other slices need another.

    A TPU cannot be deleted while it is created, so by now it is too late to move it quietly.
    """
    zone = _zone_of_others(view, fleet)
    if not zone or view.running_job:
        return None
    cause = f"the job's other slices could only be had in {zone}; a batch job will try again"
    return confirmed(fail(view, fleet, cause, "capacity", retry=True))


def _out_of_time(view: View) -> str:
    cause, record = host_trouble(view), view.record
    late = view.now > record.asked_at + view.timeouts.resume_timeout * 2 / 3
    if not cause and record.phase is Phase.WAKING and late and components.tied_to_other_job(view):
        cause = "its hosts are late, and a timeout would requeue the job that last had them"
    if not cause and view.request and view.request.program is Program.RESUME_FAIL:
        cause = "its hosts never registered within resume_timeout"
    if cause and view.record.stage:
        cause += f" (last: {view.record.stage})"
    return cause


def _granted_too_late(view: View) -> bool:
    record, timeout = view.record, view.timeouts.resume_timeout
    left = record.asked_at + timeout - (record.ready_at or view.now)
    return record.queued and left < capacity.boot_time(timeout)


def _boot_failed(view: View, fleet: Fleet, cause: str, counts: bool = True) -> Step:
    """Fails the slice. Its hosts wait out suspend_timeout, so that `sinfo -R` shows the cause."""
    said = f"{cause}; see `slurm-tpu explain {view.name}`"
    step = fail(view, fleet, said, "boot", keep_for=view.nodeset.keep_failed)
    return structs.replace(step, lessons=(BootFailed(printable(cause, 200)),)) if counts else step


def _is_new(view: View) -> bool:
    record, request = view.record, view.request
    if record.phase is not Phase.WAKING:
        return True
    # We may have missed a whole power cycle, which leaves the hosts without addresses.
    later = request is not None and request.at > record.since + _SAME_WAKE
    return later and not any(host.has_address for host in view.hosts)


def _begin(view: View) -> Step:
    job = next(iter(view.active_jobs), None)
    times = [view.now, view.request.at if view.request else 0, job.started_at if job else 0]
    # Addresses with no record: the cache was lost while this very wake was under way.
    under_way = not view.record.since and any(host.has_address for host in view.hosts)
    view = view.noting(
        phase=Phase.WAKING,
        since=view.now,
        stage="",
        failure="",
        parked=False,
        retry=False,
        rearmed_at=0,
        drained=(),
        suspect_since=0,
        asked_at=min(filter(None, times)),
        woken_for=job.group if job else 0,
        booted=under_way,
        ready_at=0,
        reporting=False,
        registered=False,
        refusals=(),
        job=job.id if job else view.request.job if view.request else 0,
        user=job.user if job else "",
        account=job.account if job else "",
        job_running=False,
        jobs_until=view.now,
    )
    return Step(view.record, events=(event(view, Kind.REQUESTED),))


def _prepare_hosts(view: View) -> Step:
    """Slurm may ask for part of a slice, and the rest must be waited for too."""
    # Either change would erase an admin's Reason. Such a host comes up when its slurmd calls.
    sleepers = [h for h in view.hosts if h.off and not h.marked_by_admin]
    unmarked = [host for host in view.hosts if host.drained or not host.marked_by_admin]
    actions = (
        *nodes.placeholders(unmarked, view.snapshot.config.slurm.placeholder_address),
        *nodes.unmark(view.hosts),
        *nodes.change(NodeChange.RESUME, (host for host in sleepers if host.powering_down)),
        *nodes.change(NodeChange.POWER_UP, sleepers),
    )
    return Step(view.record, "the whole slice is waking" if actions else "", actions)


def _announce(view: View, step: Step) -> Step:
    """Keeps `squeue` and the ledger up to date, also for a job that inherits the boot."""
    record = step.record
    waiting = [job for job in view.jobs if job.waiting]
    inherited = bool(waiting) and waiting[0].id != record.job
    if inherited:
        job = waiting[0]
        record = structs.replace(
            record, job=job.id, user=job.user, account=job.account, woken_for=job.group
        )
    if record.stage == view.record.stage and not inherited:
        return Step(record)
    stage = event(structs.replace(view, record=record), Kind.STAGE, record.stage)
    actions = nodes.comment(waiting, record.stage)
    return Step(record, step.why or record.stage, actions, (stage,))


def _advance(view: View, fleet: Fleet) -> Step:
    if down := [host for host in view.hosts if host.down and not host.rebooting]:
        return fail(view, fleet, f"{down[0].name} was set down while it booted", "host")
    if not view.known:
        return _blind(view, fleet)
    if view.running_job or any(host.registered for host in view.hosts):
        return _partly_up(view, fleet)
    # A job that ends before any host is up has not run.
    ends = (job.ended_at for job in view.jobs if job.finished)
    view = view.noting(jobs_until=max((view.record.jobs_until, *ends)))
    holding = view.holding
    if cause := name_conflict(view):
        return confirmed(fail_wake(view, fleet, cause, "conflict"))
    if _abandoned(view):
        return confirmed(releasing.decide(view, fleet, "no job wants it any more"))
    if holding is None:
        return acquiring.create(view, fleet)
    return _with_holding(view, fleet, holding)


def _blind(view: View, fleet: Fleet) -> Step:
    fault = view.read_fault
    if fault and fault.kind in calls.REJECTIONS and not view.record.booted:
        cause = f"cannot list TPUs: {fault.message}; run `slurm-tpu check`"
        return fail_wake(view, fleet, cause, fault.kind.value)
    return wait(view, f"cannot reach the TPU API: {fault.message}" if fault else view.record.stage)


def _partly_up(view: View, fleet: Fleet) -> Step:
    """Jobs may start on it any moment now, so it is too late to swap the TPU quietly."""
    if lost := fail_if_lost(view, fleet) or fail_if_misplaced(view, fleet):
        return lost
    if view.state is not TpuState.READY:
        return _booting(view, fleet, view.record.stage)
    if not _booted_for_this_wake(view) and not view.running_job:
        cause = "only some of its hosts were woken, and Slurm ignores their old slurmd"
        return confirmed(fail(view, fleet, cause, "host", retry=True))
    return _ready(view, fleet)


def _abandoned(view: View) -> bool:
    """Slurm calls nothing when a job is cancelled during a boot. A TPU on its way stays."""
    assert view.slice
    if not view.record.woken_for or view.slice.static:
        return False
    if view.active_jobs or any(host.allocated for host in view.hosts):
        return False
    if view.holding is None:
        return not calls.in_doubt(view)
    return view.holding.tpu is None


def _with_holding(view: View, fleet: Fleet, holding: Holding) -> Step:
    call, state = view.record.call, holding.state
    if state is TpuState.DELETING and not holding.dead:
        step = removal.remove(view, fleet, "it is being replaced")
        return step.then(wait(after(view, step), "waiting for the old TPU to be deleted"))
    if call and call.verb in (Verb.DELETE, Verb.WITHDRAW):
        return removal.remove(view, fleet, "it is being replaced")
    if holding.dead:
        return _dead(view, fleet, holding)
    if state is TpuState.STOPPED:
        return acquiring.start(view, fleet)
    if state in (None, TpuState.CREATING, TpuState.STARTING):
        return _coming(view.noting(booted=True), fleet, holding)
    if not _booted_for_this_wake(view):
        why = "it booted before this request, so Slurm would ignore its slurmd"
        return removal.remove(view, fleet, why, preserve=removal.preservable(view, fleet))
    if state is not TpuState.READY:
        return wait(view, acquiring.coming_up(view, state))
    return _relocate(view, fleet) or _ready(view, fleet)


def _booted_for_this_wake(view: View) -> bool:
    record, tpu = view.record, view.holding.tpu if view.holding else None
    if record.call and record.call.verb is Verb.STOP:
        return False
    return record.booted or (tpu is not None and tpu.created_at >= record.asked_at)


def _dead(view: View, fleet: Fleet, holding: Holding) -> Step:
    if not view.record.booted:
        return removal.remove(view, fleet, "the remains of an earlier TPU")
    fault = holding.queue.fault if holding.queue else None
    return acquiring.move_on(
        view, fleet, fault or Fault(FaultKind.STOCKOUT, "Google took it back while it booted")
    )


def _coming(view: View, fleet: Fleet, holding: Holding) -> Step:
    queue = holding.queue
    if queue is None or queue.state is not QueueState.WAITING:
        return _booting(view, fleet, acquiring.coming_up(view, holding.state or TpuState.CREATING))
    place = removal.place_of(view, fleet)
    if place is None:
        return removal.remove(view, fleet, "its rung has left the config")
    if view.now > queue.created_at + place.rung.max_wait + _EXPIRY_SLACK:
        fault = Fault(FaultKind.STOCKOUT, f"not granted within {place.rung.max_wait} s")
        return acquiring.move_on(view, fleet, fault)
    return _relocate(view, fleet) or wait(view, acquiring.coming_up(view, None))


def _relocate(view: View, fleet: Fleet) -> Step | None:
    """The slices created for one job must share a zone, and the others found none left here."""
    zone = _zone_of_others(view, fleet)
    return removal.remove(view, fleet, f"the job's other slices are in {zone}") if zone else None


def _zone_of_others(view: View, fleet: Fleet) -> str:
    """Where a new TPU of this slice should have been made, if not where it is."""
    record = view.record
    if record.ready_at or not record.ref or not record.call or record.call.verb is not Verb.CREATE:
        return ""
    zones = capacity.job_zones(view, fleet)
    return zones[0] if zones and zones[0] != record.ref.zone else ""


def _ready(view: View, fleet: Fleet) -> Step:
    assert view.holding
    assert view.holding.tpu
    found, wanted = len(view.holding.tpu.addresses), len(view.host_names)
    if not found:
        return wait(view, "waiting for its addresses")
    if found != wanted:
        cause = f"the TPU has {found} hosts, not {wanted}; set hosts_per_slice"
        return confirmed(_boot_failed(view, fleet, cause))
    stage = view.record.stage if view.record.ready_at else "booting"
    view = view.noting(booted=True, ready_at=view.record.ready_at or view.now)
    step = _booting(view, fleet, stage)
    actions = nodes.correct_addresses(view) if step.record.phase is Phase.WAKING else ()
    return step.then(Step(step.record, "its TPU is ready" if actions else "", actions))


def _booting(view: View, fleet: Fleet, stage: str) -> Step:
    """Goes by the workers' reports, which may come while the TPU is still being created.

    `stage` stands until there are any.
    """
    reports = _reports(view)
    failed = next((report for report in reports if report.error), None)
    if failed and not view.running_job:
        host, at = view.host_names[failed.worker], printable(failed.stage, 20)
        return _boot_failed(view, fleet, f"{host} failed at {at}: {printable(failed.error)}")
    stages = {report.stage for report in reports}
    earlier = view.record.stage if view.record.reporting else stage
    view = view.noting(reporting=view.record.reporting or bool(reports))
    return wait(view, next((words for name, words in _STAGES.items() if name in stages), earlier))


def _reports(view: View) -> list[BootReport]:
    """A restarted TPU still shows what was written before it was stopped."""
    call = view.record.call
    restarted = call is not None and call.verb is Verb.START
    return [
        report
        for report in view.snapshot.cloud.reports.get(view.name, ())
        if 0 <= report.worker < len(view.host_names)
        and (not restarted or view.record.asked_at <= report.at + _CLOCK_SKEW <= view.now + 60)
    ]
