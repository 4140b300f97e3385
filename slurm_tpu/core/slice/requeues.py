"""When a job that a failure threw off may start again: at once, later, or not by itself."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.slice.failing import fail
from slurm_tpu.core.slice.whole_job import change_whole
from slurm_tpu.core.values.actions import JobChange
from slurm_tpu.core.values.cache_state import Phase, Requeue, Shortfall
from slurm_tpu.core.values.effects import FellShort
from slurm_tpu.core.values.jobs import Job
from slurm_tpu.core.values.states import Failure
from slurm_tpu.core.values.step import Step
from slurm_tpu.core.values.view import SliceView

# slurmd refuses a job that starts within the second in which it was last killed there.
_REVOKED_FOR = 2
# Slurm's own delay is 120 s. A begin time further off than this is its owner's wish.
_SLURMS_DELAY = 180
_ROUNDS_PAID_FOR = 3
_LONGEST_DELAY = 3600


def set_begin_time(view: SliceView) -> Step:
    """Replaces Slurm's delay for the job that this slice threw off.

    Not before its TPU is gone, which holds the quota that the next one needs. And not while the
    job is COMPLETING, at the end of which Slurm would overwrite the time.
    """
    record, slurm = view.record, view.snapshot.slurm
    requeue = record.requeue
    if requeue is None or slurm.pending is None or view.now < requeue.at + _REVOKED_FOR:
        return Step(record)
    if record.phase is Phase.RELEASING and not record.blocked:
        return Step(record)
    group = slurm.index.group_of(requeue.job)  # record.job, from which it came, may be a component
    parts = slurm.index.pending(group)
    if any(job.completing for job in parts) or (record.blocked and view.running_job):
        return Step(record)
    done = structs.replace(record, requeue=None)
    if not slurm.index.wholly_pending(group):
        return Step(done)
    begins_at = max(job.eligible_at for job in parts)
    if begins_at > view.now + _SLURMS_DELAY or (begins_at <= view.now and not requeue.delay):
        return Step(done)
    why = "it waits, as too few slices could be had" if requeue.delay else "it need not wait"
    return Step(done, why, (change_whole(JobChange.BEGIN, parts[0], str(requeue.delay)),))


def fail_wake(
    view: SliceView,
    fleet: Fleet,
    cause: str,
    failure: Failure,
    lasting: bool = True,
    retry: bool = False,
) -> Step:
    """Fails a slice that could get no TPU, and slows a job whose other slices keep getting theirs.

    Those are paid for and dropped in each round. If the cause is `lasting`, so that only an admin
    can end it, the job is held; otherwise it waits longer each time.
    """
    job, granted = view.waiting_job, view.placement.granted if view.placement else frozenset()
    if job is None or not job.requeueable or granted <= {view.name}:
        return fail(view, fleet, cause, failure, retry)
    last = fleet.shortfalls.get(job.group, Shortfall(0, 0))
    rounds = last.rounds + (last.started_at != job.started_at)
    if rounds < _ROUNDS_PAID_FOR:
        step = fail(view, fleet, cause, failure, retry)
    elif lasting:
        step = hold(
            view, fleet, job, f"{rounds} times only some slices could be had: {cause}", failure
        )
    else:
        delay = min(view.timeouts.cooldown << min(rounds - 2, 12), _LONGEST_DELAY)
        cause = f"{rounds} times only some slices could be had, so the job waits {delay} s: {cause}"
        step = fail(view, fleet, cause, failure)
        requeue = Requeue(job.group, view.now, delay)
        step = step.then(Step(structs.replace(step.record, requeue=requeue)))
    effect = FellShort(job.group, Shortfall(rounds, job.started_at))
    return structs.replace(step, effects=(effect,))


def hold(view: SliceView, fleet: Fleet, job: Job, cause: str, failure: Failure) -> Step:
    """Fails the slice, and holds its job. The way out comes first, as a Reason is cut short."""
    step = fail(view, fleet, f"held until `scontrol release {job.group}`: {cause}", failure)
    return structs.replace(step, actions=(change_whole(JobChange.HOLD, job), *step.actions))
