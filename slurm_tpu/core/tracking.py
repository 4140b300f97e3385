"""Keeping a slice's record, and the ledger, in step with its TPU and its jobs."""

from msgspec import structs

from slurm_tpu.core import calls
from slurm_tpu.core.cloud import FaultKind, TpuState
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.hosts import Job
from slurm_tpu.core.memory import Call, Phase
from slurm_tpu.core.step import RateLimited, Step, after, event
from slurm_tpu.core.view import View


def follow_tpu(view: View) -> Step:
    """This is also how a lost cache is rebuilt from labels."""
    holding, record = view.holding, view.record
    if holding is None:
        return Step(record)
    # A lagging listing may show a TPU that is already gone.
    found = holding.ref != record.ref
    repairing = holding.state is TpuState.REPAIRING
    view = view.noting(repairing_since=(record.repairing_since or view.now) if repairing else 0)
    if not found and holding.state in (record.seen, None):
        return Step(view.record)
    view = view.noting(
        ref=holding.ref,
        rung=holding.rung,
        queued=holding.queue is not None or (holding.tpu is not None and holding.tpu.queued),
        seen=holding.state,
        accounted=True,
        call=None if found else record.call,
        removing_since=0 if found else record.removing_since,
    )
    events = (event(view, Kind(holding.state.value)),) if holding.state else ()
    return Step(view.record, events=events, confirm=found)


def forget_tpu(view: View) -> Step:
    """For a slice that is known to have none."""
    record = view.record
    events = (event(view, Kind.GONE),) if record.seen else ()
    cleared = structs.replace(
        record,
        ref=None,
        rung="",
        queued=False,
        seen=None,
        call=None,
        doubt_until=0,
        ready_at=0,
        repairing_since=0,
        removing_since=0,
    )
    return Step(cleared, events=events)


def follow_rate_limit(view: View) -> Step | None:
    """Google may report one in the operation, rather than refuse the call."""
    call = view.record.call
    if call is None or call.fault or calls.shows(call, view.holding):
        return None
    fault = calls.setback(call, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is not FaultKind.RATE_LIMIT:
        return None
    record = view.noting(call=structs.replace(call, operation="", fault=fault)).record
    return Step(record, lessons=(RateLimited(call.verb),))


def call_events(view: View, last: Call | None, why: str) -> tuple[Event, ...]:
    """For the call just recorded. A repeat says why the one before it failed."""
    call = view.record.call
    assert call
    if last is None or last.verb is not call.verb:
        return (event(view, Kind(call.verb.value), why),)
    fault = calls.setback(last, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is FaultKind.RATE_LIMIT:
        return ()
    cause = f"{call.verb.value}: {fault.message}; trying again"
    return (event(view, Kind.ERROR, cause, fault.kind.value),)


def follow_jobs(view: View) -> Step:
    """Slurm lists a job for some minutes after its end, so a short one is not missed."""
    step = Step(view.record)
    never_up = view.record.failure and not view.record.registered
    if never_up or view.record.phase not in (Phase.RUNNING, Phase.RELEASING):
        return step
    record, current = view.record, view.running_job
    if record.job_running and (current is None or current.id != record.job):
        ends = [job.ended_at for job in view.jobs if job.id == record.job and job.finished]
        step = _ended(view, ends[0] if ends else view.now)
    for job in sorted(view.jobs, key=lambda job: job.ended_at):
        if job.finished and job.ended_at > max(step.record.jobs_until, record.ready_at):
            step = step.then(_started(after(view, step), job))
            step = step.then(_ended(after(view, step), job.ended_at))
    if current and not step.record.job_running:
        step = step.then(_started(after(view, step), current))
    return step


def _started(view: View, job: Job) -> Step:
    view = view.noting(job=job.id, user=job.user, account=job.account, job_running=True)
    at = max(job.started_at, view.record.ready_at, view.record.jobs_until)
    return Step(view.record, events=(event(view, Kind.JOB_STARTED, at=at),))


def _ended(view: View, at: float) -> Step:
    view = view.noting(job_running=False, jobs_until=at)
    return Step(view.record, events=(event(view, Kind.JOB_ENDED, at=at),))
