"""Giving a slice up: finding the cause, telling its job, and getting the job off its hosts."""

from pathlib import PurePosixPath

from msgspec import structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import FailureRecord, Phase, Refusal, Requeue
from slurm_tpu.core.model.cloud import Fault, FaultKind, TpuState
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.hosts import Host, our_reason, with_keep
from slurm_tpu.core.model.jobs import Job, JobNews, News, news_for
from slurm_tpu.core.model.slices import Failure, WaitingOn
from slurm_tpu.core.model.step import Exhausted, PreemptedEarly, Step, event, inferred
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import capacity, node_changes, states, whole_job
from slurm_tpu.worker.protocol import DEADLINE_NOTICE

_ON_EVERY_HOST = ("/dev", "/tmp")
_LOSSES = {
    TpuState.PREEMPTED: "was preempted",
    TpuState.TERMINATED: "was terminated by Google",
    TpuState.BROKEN: "could not be repaired",
    TpuState.DELETING: "is being deleted from outside",
    TpuState.STOPPING: "is being stopped from outside",
    TpuState.STOPPED: "was stopped from outside",
}
# A TPU that is preempted within this many seconds of coming up has done no work worth its boot.
_EARLY = 300
_LOGS_BEFORE = 600  # seconds
_NO_CAUSE = Fault(FaultKind.TRANSIENT, "Google gave no cause")


def launch_failure(job: Job, nodeset: Nodeset) -> str:
    """Returns why a batch script was never started and how to fix that, or "" if it was started.

    With no output file, its host had nowhere to say so.
    """
    if not job.unopened:
        return ""
    shared = nodeset.mounted_folders
    for path in map(PurePosixPath, job.unopened):
        if not any(map(path.is_relative_to, (*shared, *_ON_EVERY_HOST))):
            return (
                f"not launched, as it could not open {path}: TPU hosts have"
                f" {', '.join(shared) or 'no shared folder'}, and not your {path.parent};"
                " choose other paths with -D and -o"
            )
    return (
        f"not launched, as it could not open {' or '.join(job.unopened)}; see that the folder"
        " exists, and that you may write to it"
    )


def fail(
    view: SliceView, cause: str, failure: Failure, retry: bool = False, keep_for: int = 0
) -> Step:
    """Takes the slice out of service. A job is left to finish unless its TPU is seen not to work.

    `retry` says that another TPU may well work, so neither the job nor the hosts wait once this one
    is gone. A TPU that is up stays up for `keep_for` seconds.
    """
    reason, group = our_reason(cause), whole_job.last_group(view)
    if keep_for and view.live:
        reason = with_keep(reason, view.now + keep_for)
    unseen = not view.known or bool(name_conflict(view))
    may_work = unseen or (view.live and view.state is not TpuState.REPAIRING)
    news: tuple[JobNews, ...] = ()
    if view.running_job and may_work:
        actions, ends_job = node_changes.retire(view.hosts, reason), any(h.down for h in view.hosts)
    else:
        hosts = [h for h in view.hosts if h.broken or not (h.asleep and h.marked_by_admin)]
        news = news_for(view.active_jobs, News.FAILED, cause)
        actions, ends_job = whole_job.take_down(view, hosts, reason), True
    others = tuple(job for job in view.sharing_jobs if job != group)
    view = view.entering(Phase.RELEASING).with_record(
        failure=FailureRecord(failure, cause, retry),
        requeue=Requeue(group, view.now, others=others) if retry and group else None,
    )
    events = (failed_event(view, cause, failure),)
    return Step(view.record, cause, actions, events, job_news=news, ends_job=ends_job)


def failed_event(view: SliceView, cause: str, failure: Failure) -> Event:
    """Returns the event of a failure. If the hosts' logs may explain it, it says from when."""
    since = {Failure.BOOT: view.record.wake.asked_at, Failure.HOST: view.now - _LOGS_BEFORE}
    found = event(view, EventKind.FAILED, cause, failure.value)
    return structs.replace(found, started_at=since.get(failure, 0) if view.live else 0)


def fail_if_lost(view: SliceView, fleet: Fleet) -> Step | None:
    """Fails a slice whose hosts Slurm takes to be up, if its TPU is not."""
    if not view.known or view.live:
        return None
    cloud_slice = view.cloud_slice
    # A foreign TPU of this name may be ours from before the controller was renamed.
    doubtful = (view.foreign and not host_trouble(view)) or _may_be_unlisted(view)
    if cloud_slice is None and doubtful:
        return None
    if fault := _late_fault(view):
        return _fail_late(view, fleet, fault)
    if cloud_slice is None:
        loss = "is gone from the cloud"
    elif not cloud_slice.has_hosts or cloud_slice.revoked:
        loss = "was taken back by Google"
    elif cloud_slice.fault:
        loss = f"has failed: {cloud_slice.fault.message}"
    else:
        loss = _LOSSES[cloud_slice.state]
    cause = f"{_tpu_words(view)} {loss}; {_outlook(view)}"
    if cloud_slice and cloud_slice.dead:
        return _fail_preempted(view, fleet, cause)
    step = fail(view, cause, Failure.LOST, retry=True)
    return step if cloud_slice else inferred(step)


def fail_on_notice(view: SliceView, fleet: Fleet) -> Step:
    """Gives up a TPU that Google is about to take, once its job has saved its work and left."""
    if view.wanted:
        return Step(view.record)
    foreseen = any(host.reason.startswith(DEADLINE_NOTICE) for host in view.hosts)
    loss = "is due for maintenance or the end of its term" if foreseen else "is being preempted"
    return _fail_preempted(view, fleet, f"{_tpu_words(view)} {loss}; {_outlook(view)}")


def fail_if_beyond_repair(view: SliceView, fleet: Fleet) -> Step | None:
    if view.state is not TpuState.REPAIRING or not states.has_run_out(
        WaitingOn.REPAIR, view, fleet
    ):
        return None
    limit = view.timeouts.repair_limit
    cause = f"its TPU has been in repair for over {limit} s; the slice will be replaced"
    return inferred(fail(view, cause, Failure.REPAIR, retry=True))


def host_trouble(view: SliceView) -> str:
    """Returns why Slurm has taken some of the slice's hosts out of service, or ""."""
    broken = [host for host in view.hosts if host.broken and not host.powering_down]
    if not broken:
        return ""
    names = names_of(broken)
    if "powered_down" in broken[0].flags:
        return f"{names} never registered within resume_timeout"
    return f"Slurm took {names} out of service: {broken[0].verdict}"


def name_conflict(view: SliceView) -> str:
    """Returns why the slice can get no TPU if another owner's TPU has its name, or else ""."""
    if view.cloud_slice or not view.foreign:
        return ""
    return (
        f"a TPU named {view.name} in {view.foreign[0].ref.zone} is not this cluster's;"
        " delete it, or run `slurm-tpu adopt` if the controller was renamed"
    )


def names_of(hosts: list[Host]) -> str:
    shown = ", ".join(host.name for host in hosts[:4])
    return shown if len(hosts) <= 4 else f"{shown} and {len(hosts) - 4} more"


def _late_fault(view: SliceView) -> Fault | None:
    """Returns the fault of a create or a start that has failed after its hosts had registered."""
    call, cloud_slice = view.record.tpu.call, view.cloud_slice
    if call is None or not call.verb.acquires:
        return None
    if cloud_slice and (cloud_slice.queued or cloud_slice.fault):
        return cloud_slice.fault
    if cloud_slice and cloud_slice.state is not TpuState.STOPPED:
        return None
    fault = calls.call_failure(call, view.snapshot.cloud, view.now) or _NO_CAUSE
    # If the operation ended well, the TPU was lost afterwards, before we had seen it ready.
    operation = view.snapshot.cloud.operations.get(call.operation)
    return None if operation and operation.done and not operation.fault else fault


def _fail_late(view: SliceView, fleet: Fleet, fault: Fault) -> Step:
    """Fails the slice and cools its place down, so that the job's next try goes elsewhere."""
    place = capacity.place_of(view, fleet)
    cause = f"TPU {view.name} failed to come up after its hosts had booted: {fault.message}"
    refused = Step(
        view.record, events=(event(view, EventKind.REFUSED, fault.message, fault.kind.value),)
    )
    step = refused.then(fail(view, cause, Failure.CAPACITY, retry=True))
    if place is None:
        return step
    refusal = Refusal(place.key, fault, view.now + view.timeouts.cooldown, view.record.wake.job)
    return step.plus(effects=(refusal, Exhausted(cause)))


def _fail_preempted(view: SliceView, fleet: Fleet, cause: str) -> Step:
    """Fails the slice, and counts an early preemption towards a cool-down of its place."""
    step = fail(view, cause, Failure.PREEMPTED, retry=True)
    place, record = capacity.place_of(view, fleet), view.record
    early = record.phase is Phase.WAKING or view.now < record.since + _EARLY
    # A rebuilt record does not know when its TPU came up.
    if place and early and record.wake.asked_at:
        return step.plus(effects=(PreemptedEarly(place.key),))
    return step


def _outlook(view: SliceView) -> str:
    """Returns words for what follows the loss of the slice's TPU."""
    notice = "Google gave notice, and " if view.has_preemption_notice else ""
    if jobs := view.active_jobs:
        if not jobs[0].requeueable:
            return f"{notice}its job cannot be requeued"
        # Slurm does not show whether a job has that option.
        has_others = not jobs[0].het_leader and len(jobs[0].hosts) > len(view.host_names)
        unless = ", unless --no-kill lets it go on" if has_others else ""
        return f"{notice}a batch job will run again{unless}"
    if notice:
        return f"{notice}a batch job that ran then is requeued, unless --no-requeue or cancelled"
    return "it will be replaced"


def _tpu_words(view: SliceView) -> str:
    ref = view.record.tpu.ref
    return f"TPU {view.name} in {ref.zone}" if ref else f"TPU {view.name}"


def _may_be_unlisted(view: SliceView) -> bool:
    """Returns whether the hosts run a job and answer, though the slice has no TPU on record.

    Their TPU may be in a project that has left the config, which no listing covers.
    """
    silent = any(host.down or "not_responding" in host.flags for host in view.hosts)
    return view.record.tpu.ref is None and view.occupied and not silent
