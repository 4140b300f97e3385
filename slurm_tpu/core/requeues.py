"""When a job that a failure threw off may start again: at once, later, or not by itself."""

from msgspec import structs

from slurm_tpu.core import calls
from slurm_tpu.core.actions import JobChange
from slurm_tpu.core.components import change_whole
from slurm_tpu.core.failing import fail
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import Job
from slurm_tpu.core.memory import Phase, Record, Requeue, Shortfall
from slurm_tpu.core.step import FellShort, Step
from slurm_tpu.core.view import View

# slurmd refuses a job that starts within the second in which it was last killed there.
_REVOKED_FOR = 2
# Slurm's own delay is 120 s. A begin time further off than this is its owner's wish.
_SLURMS_DELAY = 180
_ROUNDS_PAID_FOR = 3
_LONGEST_DELAY = 3600


def set_begin_time(view: View) -> Step:
    """Replaces Slurm's delay for the job that this slice threw off.

    Not before its TPU is gone, which holds the quota that the next one needs. And not while the
    job is COMPLETING, at the end of which Slurm would overwrite the time.
    """
    record, pending = view.record, view.snapshot.slurm.pending
    requeue = record.requeue
    if requeue is None or pending is None or view.now < requeue.at + _REVOKED_FOR:
        return Step(record)
    if record.phase is Phase.RELEASING and not record.parked:
        return Step(record)
    # record.job, from which this came, may be a component's id.
    group = next((job.group for job in pending if job.id == requeue.job), requeue.job)
    parts = [job for job in pending if job.group == group]
    if any(job.completing for job in parts) or (record.parked and view.running_job):
        return Step(record)
    done = structs.replace(record, requeue=None)
    # With a component that is not pending, it has started again, or it never will.
    others = {job.id for job in view.snapshot.slurm.jobs if job.group == group}
    if not parts or others - {job.id for job in parts}:
        return Step(done)
    begins_at = max(job.eligible_at for job in parts)
    if begins_at > view.now + _SLURMS_DELAY or (begins_at <= view.now and not requeue.delay):
        return Step(done)
    why = "it waits, as too few slices could be had" if requeue.delay else "it need not wait"
    return Step(done, why, (change_whole(JobChange.BEGIN, parts[0], str(requeue.delay)),))


def fail_wake(view: View, fleet: Fleet, cause: str, failure: str, lasting: bool = True) -> Step:
    """Fails a slice that could get no TPU, and slows a job whose other slices keep getting theirs.

    Those are paid for and dropped in each round. If the cause is `lasting`, so that only an admin
    can end it, the job is held; otherwise it waits longer each time.
    """
    job = next((job for job in view.jobs if job.waiting and job.requeueable), None)
    if job is None or not _others_were_paid_for(view, fleet, job):
        return fail(view, fleet, cause, failure)
    last = fleet.shortfall(job.group)
    rounds = last.rounds + (last.started_at != job.started_at)
    if rounds < _ROUNDS_PAID_FOR:
        step = fail(view, fleet, cause, failure)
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
    lesson = FellShort(job.group, Shortfall(rounds, job.started_at))
    return structs.replace(step, lessons=(lesson,))


def hold(view: View, fleet: Fleet, job: Job, cause: str, failure: str) -> Step:
    """Fails the slice, and holds its job. The way out comes first, as a Reason is cut short."""
    step = fail(view, fleet, f"held until `scontrol release {job.group}`: {cause}", failure)
    return structs.replace(step, actions=(change_whole(JobChange.HOLD, job), *step.actions))


def _others_were_paid_for(view: View, fleet: Fleet, job: Job) -> bool:
    others = (fleet.records.get(m.name, Record()) for m in fleet.mates(job) if m.name != view.name)
    return any(record.woken_for == job.group and _granted(view, record) for record in others)


def _granted(view: View, record: Record) -> bool:
    if record.ref is None or record.phase not in (Phase.WAKING, Phase.RUNNING):
        return False
    if record.call is None or record.ready_at or record.registered:
        return record.seen is not None
    return calls.setback(record.call, view.snapshot.cloud, view.now) is None
