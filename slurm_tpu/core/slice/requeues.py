"""Decides when a job that a slice has lost may start again: at once, later, or once released."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.cache_state import ROUNDS_PAID_FOR, Phase, Requeue, Shortfall
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import Job, JobNews, MayStart, News
from slurm_tpu.core.model.slices import Failure
from slurm_tpu.core.model.step import FellShort, Step, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import fail

# slurmd refuses a job that starts within the second in which it was last killed there.
_REVOKED_FOR = 2
_LONGEST_DELAY = 3600


def let_job_start(view: SliceView) -> Step:
    """Reports that the jobs which this slice lost need not sit out Slurm's own delay.

    That waits until the TPU is gone, as it holds the quota that the next one needs. It also waits
    while the job is COMPLETING, at the end of which Slurm would overwrite the begin time.
    """
    record, slurm = view.record, view.snapshot.slurm
    requeue = record.requeue
    if requeue is None or slurm.pending is None or view.now < requeue.at + _REVOKED_FOR:
        return Step(record)
    if record.phase is Phase.RELEASING and not record.wait.blocked:
        return Step(record)
    group = slurm.index.group_of(requeue.job)  # the record may name one of its components
    groups = group, *requeue.others
    parts = (part for each in groups for part in slurm.index.pending(each))
    if any(job.completing for job in parts) or (record.wait.blocked and view.running_job):
        return Step(record)
    if any(job.lost_its_script for job in slurm.index.components(group)):
        return Step(record)  # it has yet to be requeued
    done = structs.replace(record, requeue=None)
    return Step(done, job_news=tuple(MayStart(each, requeue.delay) for each in groups))


def fail_wake(
    view: SliceView,
    fleet: Fleet,
    cause: str,
    failure: Failure,
    lasting: bool = True,
    retry: bool = False,
) -> Step:
    """Fails a slice that could get no TPU, and slows a job whose other slices keep getting theirs.

    Those TPUs are paid for and dropped in each try. If the cause is `lasting`, so that only an
    admin can end it, the job is held; otherwise it waits longer each time.
    """
    job, granted = view.waiting_job, view.placement.granted if view.placement else frozenset()
    if job is None or not job.requeueable or granted <= {view.name}:
        return fail(view, cause, failure, retry)
    rounds = fleet.rounds_lost(job) + 1
    if rounds < ROUNDS_PAID_FOR:
        step = fail(view, cause, failure, retry)
    elif lasting:
        step = hold(view, job, f"{rounds} times only some slices could be had: {cause}", failure)
    else:
        delay = backoff(view, rounds)
        cause = f"{rounds} times only some slices could be had, so the job waits {delay} s: {cause}"
        step = fail(view, cause, failure)
        requeue = Requeue(job.group, view.now, delay)
        step = step.then(Step(structs.replace(step.record, requeue=requeue)))
    effect = FellShort(job.group, Shortfall(rounds, job.started_at))
    return structs.replace(step, effects=(effect,))


def backoff(view: SliceView, rounds: int) -> int:
    """Returns the seconds that a job waits once it has lost that many rounds."""
    if rounds < ROUNDS_PAID_FOR:
        return 0
    return min(view.timeouts.cooldown << min(rounds - 2, 12), _LONGEST_DELAY)


def send_back(view: SliceView, job: Job, cause: str, delay: int | None) -> Step:
    """Has a job that has not started requeued, or else cancelled. The slice is unharmed.

    The job may start again after `delay` seconds. With None it is held.
    """
    held = delay is None and job.requeueable
    cause = f"held until `scontrol release {job.group}`: {cause}" if held else cause
    kinds = (News.SENT_BACK, News.HELD) if held else (News.SENT_BACK,)
    news = tuple(JobNews(kind, job, cause) for kind in kinds)
    again = delay is not None and job.requeueable
    requeue = Requeue(job.group, view.now, delay or 0) if again else None
    view = view.with_record(requeue=requeue)
    return Step(view.record, cause, events=(told(view, job, cause),), job_news=news)


def told(view: SliceView, job: Job, cause: str) -> Event:
    """Returns the event that tells `explain` why the job did not start on this slice."""
    charged = view.with_wait(None).with_last_job(id=job.id, user=job.user, account=job.account)
    return event(charged, EventKind.STAGE, cause)


def hold(view: SliceView, job: Job, cause: str, failure: Failure) -> Step:
    """Fails the slice, and has its job held. The remedy comes first, as a Reason is cut short."""
    cause = f"held until `scontrol release {job.group}`: {cause}"
    step = fail(view, cause, failure)
    return structs.replace(step, job_news=(*step.job_news, JobNews(News.HELD, job, cause)))
