"""Keeping a slice's record, and the event log, in step with its TPU and its jobs."""

from msgspec import structs

from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import Call, Phase, SliceRecord, TpuRecord
from slurm_tpu.core.model.cloud import FaultKind, TpuState
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.step import RateLimited, Step, after, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import launch_failure


def follow_tpu(view: SliceView) -> Step:
    """Records where its TPU is and any new state. This is also how a lost cache is rebuilt."""
    found, record = view.cloud_slice, view.record
    if found is None:
        # Another's TPU of this name may be adopted, and so be ours with no create of ours.
        return Step(structs.replace(record, no_other_tpu=False) if view.foreign else record)
    new = found.ref != record.tpu.ref
    seen = found.state if found.has_hosts else None
    repairing = seen is TpuState.REPAIRING
    view = view.with_tpu(
        repairing_since=(record.tpu.repairing_since or view.now) if repairing else 0
    )
    if found.layout and found.addresses:
        view = view.with_tpu(layout=found.layout, addresses=found.addresses)
    if not new and seen in (record.tpu.seen, None):
        return Step(view.record)
    view = view.with_record(no_other_tpu=True).with_tpu(
        ref=found.ref,
        entry=found.entry,
        queued=found.queued,
        seen=seen,
        call=None if new else _call_after_change(record),
        removing_since=0 if new else record.tpu.removing_since,
    )
    events = (event(view, EventKind(seen.value)),) if seen else ()
    # A lagging listing may show a TPU that is already gone.
    return Step(view.record, events=events, recheck=new)


def _call_after_change(record: SliceRecord) -> Call | None:
    """The API refuses to delete a TPU that is coming up, so those tries count for nothing after."""
    was_coming_up = record.tpu.seen in (None, TpuState.CREATING, TpuState.STARTING)
    if record.tpu.call and record.tpu.call.verb.deletes and was_coming_up:
        return structs.replace(record.tpu.call, tries=1)
    return record.tpu.call


def forget_tpu(view: SliceView) -> Step:
    """Clears the TPU from the record of a slice that is known to have none."""
    record = view.record
    events = (event(view, EventKind.GONE),) if record.tpu.seen else ()
    cleared = view.with_record(tpu=TpuRecord()).with_boot(ready_at=0).record
    return Step(cleared, events=events)


def follow_rate_limit(view: SliceView) -> Step | None:
    """Records a rate limit that Google reported in the operation, rather than refuse the call."""
    call = view.record.tpu.call
    if call is None or call.fault or calls.has_taken_effect(call, view.cloud_slice):
        return None
    fault = calls.call_failure(call, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is not FaultKind.RATE_LIMIT:
        return None
    record = view.with_tpu(call=structs.replace(call, operation="", fault=fault)).record
    return Step(
        record, effects=(RateLimited(call.verb, record.tpu.ref.api),) if record.tpu.ref else ()
    )


def call_events(view: SliceView, last: Call | None, why: str) -> tuple[Event, ...]:
    """The event log's entry for the call just recorded. A repeat says why the one before it failed."""
    call = view.record.tpu.call
    assert call
    if last is None or last.verb is not call.verb:
        return (event(view, EventKind(call.verb.value), why),)
    fault = calls.call_failure(last, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is FaultKind.RATE_LIMIT:
        return ()
    cause = f"{call.verb.word}: {fault.message}; trying again"
    return (event(view, EventKind.ERROR, cause, fault.kind.value),)


def follow_jobs(view: SliceView) -> Step:
    """Writes jobs' starts and ends to the event log. Slurm lists a short job for minutes after it."""
    step = Step(view.record)
    never_up = view.record.failure and not view.record.wake.registered
    if never_up or view.record.phase not in (Phase.RUNNING, Phase.RELEASING):
        return step
    record, current = view.record, view.running_job
    if record.last_job.running and (current is None or current.id != record.last_job.id):
        step = _ended(
            view, next((j for j in view.jobs if j.id == record.last_job.id and j.finished), None)
        )
    for job in sorted(view.jobs, key=lambda job: job.ended_at):
        if job.finished and job.ended_at > max(
            step.record.last_job.logged_until, record.boot.ready_at
        ):
            step = step.then(_started(after(view, step), job))
            step = step.then(_ended(after(view, step), job))
    if missed := _missed_run(view, step.record):
        step = step.then(_started(after(view, step), missed))
        step = step.then(_ended(after(view, step), None))
    if current and not step.record.last_job.running:
        step = step.then(_started(after(view, step), current))
    return step


def _missed_run(view: SliceView, record: SliceRecord) -> Job | None:
    """A job that started and was requeued on a notice between two passes. Slurm keeps no trace."""
    job = view.job_at_notice
    if job is None or record.last_job.running or any(each.id == job.id for each in view.jobs):
        return None
    if job.id == record.last_job.id:
        return job if job.started_at > record.last_job.logged_until else None
    return job if job.started_at >= int(record.last_job.logged_until) else None


def _started(view: SliceView, job: Job) -> Step:
    view = view.with_last_job(id=job.id, user=job.user, account=job.account, running=True)
    at = max(job.started_at, view.record.boot.ready_at, view.record.last_job.logged_until)
    return Step(view.record, events=(event(view, EventKind.JOB_STARTED, at=at),))


def _ended(view: SliceView, job: Job | None) -> Step:
    """`job` is None if Slurm no longer lists it on these hosts."""
    at = job.ended_at if job else view.now
    cause = launch_failure(job, view.nodeset) if job and view.slice else ""
    view = view.with_last_job(running=False, logged_until=at)
    return Step(view.record, events=(event(view, EventKind.JOB_ENDED, cause, at=at),))
