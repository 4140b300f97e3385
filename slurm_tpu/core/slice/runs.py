"""Following the jobs that run on a slice, and writing their starts and ends to the event log.

Slurm lists a job for minutes after its end, so even a short job between two passes is seen.
"""

from math import ceil, inf

from msgspec import structs

from slurm_tpu.core.model.cache_state import Phase, Run, SliceRecord
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.step import Step, StepBuilder, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import launch_failure


def follow(view: SliceView) -> Step:
    """Returns the step that logs what jobs have done since the last one, in order of time."""
    record = view.record
    never_up = record.failure and not record.wake.registered
    if never_up or record.phase not in (Phase.RUNNING, Phase.RELEASING):
        return Step(record)
    steps = StepBuilder(view)
    listed = {job.id: job for job in view.jobs if not job.waiting}
    for job in sorted(
        _unlogged(view), key=lambda j: (j.started_at, j.ended_at if j.finished else inf)
    ):
        is_beside = view.has_one_chip(job) and all(run.one_chip for run in steps.view.record.runs)
        _end_finished(steps, listed, job.started_at if is_beside else inf)
        if not is_beside:
            _end_unlisted(steps, listed)
        steps.add(_started(steps.view, job))
    _end_finished(steps, listed, inf)
    for job in _missed(view):
        if not view.has_one_chip(job):
            _end_unlisted(steps, listed)
        steps.add(_started(steps.view, job))
    _end_unlisted(steps, listed)
    return steps.step


def ended(view: SliceView, run: Run, job: Job | None, cause: str = "") -> Step:
    """Returns the step that logs a run's end. `job` is None if Slurm no longer lists it here."""
    at, last = job.ended_at if job else view.now, view.record.last_job
    view = view.with_record(runs=tuple(each for each in view.record.runs if each.id != run.id))
    if at >= last.logged_until:
        before = last.logged_then if at == last.logged_until else ()
        view = view.with_last_job(logged_until=at, logged_then=(*before, run.id))
    if job is None:
        view = view.with_last_job(requeued=(*last.requeued, run.id))
    elif run.one_chip:
        view = view.with_tpu(
            usual_run=_moved_toward(at - run.started_at, view.record.tpu.usual_run)
        )
    view = view.charging(run)
    found = structs.replace(
        event(view, EventKind.JOB_ENDED, cause, at=max(at, run.started_at)),
        started_at=run.started_at or view.record.since,
        state=job.state if job else "",
        exit=job.exit if job else "",
        one_chip=run.one_chip,
    )
    return Step(view.record, events=(found,))


def _moved_toward(length: float, usual: int) -> int:
    """Returns the usual length of a run after one more. A single odd run moves it only so far."""
    return min(max(ceil(length), usual // 2), 3 * usual + 60)


def _started(view: SliceView, job: Job) -> Step:
    """Returns the step that logs a run's start, which is dated after all that is logged already."""
    record = view.record
    logged = record.last_job.logged_until, *(run.started_at for run in record.runs)
    at = max(job.started_at, record.boot.ready_at, *logged)
    run = Run(job.id, job.name, job.user, job.account, at, view.has_one_chip(job))
    view = view.charging(run).with_last_job(requeued=()).with_record(runs=(*record.runs, run))
    found = structs.replace(
        event(view, EventKind.JOB_STARTED, at=at),
        beside=tuple(each.id for each in record.runs),
        one_chip=run.one_chip,
    )
    return Step(view.record, events=(found,))


def _end_finished(steps: StepBuilder, listed: dict[int, Job], until: float) -> None:
    """Logs the end of each run that had finished by that time."""
    runs = ((run, listed[run.id]) for run in steps.view.record.runs if run.id in listed)
    for run, job in sorted(runs, key=lambda pair: pair[1].ended_at):
        if job.finished and job.ended_at <= until:
            cause = launch_failure(job, steps.view.nodeset) if steps.view.slice else ""
            steps.add(ended(steps.view, run, job, cause))


def _end_unlisted(steps: StepBuilder, listed: dict[int, Job]) -> None:
    """Logs the end of each run that Slurm has requeued or forgotten, whose time is not known."""
    for run in (run for run in steps.view.record.runs if run.id not in listed):
        steps.add(ended(steps.view, run, None))


def _unlogged(view: SliceView) -> list[Job]:
    """Returns the jobs that have started on this TPU, and whose start is not in the event log."""
    known = {run.id for run in view.record.runs}
    new = (job for job in view.jobs if job.id not in known)
    return [
        job for job in new if job.running or (job.finished and not _is_logged(job, view.record))
    ]


def _is_logged(job: Job, record: SliceRecord) -> bool:
    """Returns whether a finished job is in the event log, or is from before this TPU was up.

    Slurm gives times in whole seconds, and several jobs can end in one.
    """
    last = record.last_job
    if job.ended_at == last.logged_until and last.logged_then:
        return job.id in last.logged_then
    return job.ended_at <= max(last.logged_until, record.boot.ready_at)


def _missed(view: SliceView) -> list[Job]:
    """Returns the jobs that started and were requeued on a preemption notice between two passes.

    Slurm keeps no trace of those runs, so the host names the jobs in its node's Reason.
    """
    last = view.record.last_job
    seen = {*(job.id for job in view.jobs), *(run.id for run in view.record.runs)}

    def is_new(job: Job) -> bool:
        if job.id in (last.id, *last.requeued):
            return job.started_at > last.logged_until
        return job.started_at >= int(last.logged_until)

    return [job for job in view.jobs_at_notice if job.id not in seen and is_new(job)]
