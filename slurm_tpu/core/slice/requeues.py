"""When a job that a failure threw off may start again: at once, later, or not by itself."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.actions import JobChange
from slurm_tpu.core.model.cache_state import ROUNDS_PAID_FOR, Phase, Requeue, Shortfall
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.states import Failure
from slurm_tpu.core.model.step import FellShort, Step, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes
from slurm_tpu.core.slice.failing import fail
from slurm_tpu.core.slice.whole_job import change_whole, evict

# slurmd refuses a job that starts within the second in which it was last killed there.
_REVOKED_FOR = 2
# Slurm's own delay is 120 s. A begin time further off than this is its owner's wish.
_SLURMS_DELAY = 180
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
    if record.phase is Phase.RELEASING and not record.wait.blocked:
        return Step(record)
    group = slurm.index.group_of(
        requeue.job
    )  # record.last_job.id, from which it came, may be a component
    parts = slurm.index.pending(group)
    if any(job.completing for job in parts) or (record.wait.blocked and view.running_job):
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
    rounds = fleet.rounds_lost(job) + 1
    if rounds < ROUNDS_PAID_FOR:
        step = fail(view, fleet, cause, failure, retry)
    elif lasting:
        step = hold(
            view, fleet, job, f"{rounds} times only some slices could be had: {cause}", failure
        )
    else:
        delay = backoff(view, rounds)
        cause = f"{rounds} times only some slices could be had, so the job waits {delay} s: {cause}"
        step = fail(view, fleet, cause, failure)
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
    """Requeues a job that has not started, or cancels it if it cannot be. The slice is unharmed.

    It may start again after `delay` seconds. With None it is held.
    """
    held = delay is None and job.requeueable
    cause = f"held until `scontrol release {job.group}`: {cause}" if held else cause
    slurm, address = view.snapshot.slurm, view.snapshot.config.slurm.placeholder_address
    parts = slurm.index.components(job.group)
    hosts = (slurm.hosts[name] for part in parts for name in part.hosts if name in slurm.hosts)
    actions = (
        *node_changes.placeholders(
            (h for h in hosts if h.waking and not h.marked_by_admin), address
        ),
        *node_changes.tell(parts, cause),
        *([change_whole(JobChange.HOLD, job)] if held else ()),
        evict(job),
    )
    again = delay is not None and job.requeueable
    requeue = Requeue(job.group, view.now, delay or 0) if again else None
    view = view.with_record(requeue=requeue)
    return Step(view.record, cause, actions, (told(view, job, cause),), recheck=True)


def told(view: SliceView, job: Job, cause: str) -> Event:
    """Returns the event that tells `explain` why the job did not start on this slice."""
    charged = view.with_wait(None).with_last_job(id=job.id, user=job.user, account=job.account)
    return event(charged, EventKind.STAGE, cause)


def hold(view: SliceView, fleet: Fleet, job: Job, cause: str, failure: Failure) -> Step:
    """Fails the slice, and holds its job. The way out comes first, as a Reason is cut short."""
    step = fail(view, fleet, f"held until `scontrol release {job.group}`: {cause}", failure)
    return structs.replace(step, actions=(change_whole(JobChange.HOLD, job), *step.actions))
