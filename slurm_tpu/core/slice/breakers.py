"""Telling the breaker how a new TPU did after its boot: it either failed, or served a job.

A good boot proves little, as a Prolog or an Epilog that fails on every TPU runs only with a job.
"""

from slurm_tpu.config.model import Tier
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.labels import tier_of
from slurm_tpu.core.model.slices import Failure
from slurm_tpu.core.model.step import NO_JOB, UNSEEN_JOB, FailedAfterBoot, JobServed, Step
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import names_of
from slurm_tpu.words import printable

# Google takes these back, and a TPU that it has taken may show only as gone.
_REVOCABLE = (Tier.SPOT, Tier.PREEMPTIBLE, Tier.FLEX_START)
# A job that was cancelled may never have started.
_RAN_TO_ITS_END = ("COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")


def count_outcome(view: SliceView, phase_before: Phase) -> Step:
    """Returns the step that counts a new TPU's failure or its first finished job, once.

    `view` has the record that the slice's own step leaves.
    """
    record = view.record
    # A record that was rebuilt from the cloud does not know whether its TPU is new.
    is_new = (
        view.slice
        and record.wake.registered
        and record.wake.asked_at
        and not record.wake.outcome_counted
    )
    if not is_new or phase_before not in (Phase.WAKING, Phase.RUNNING):
        return Step(record)
    counted = view.with_wake(outcome_counted=True).record
    if cause := _failure(view):
        failure = FailedAfterBoot(printable(cause, 200), _user(view), record.wake.asked_at)
        return Step(counted, effects=(failure,))
    if user := _user_served(view):
        # Hosts are read before jobs, so an Epilog may have failed between the two reads.
        stale = any(host.allocated for host in view.hosts)
        return Step(counted, effects=(JobServed(user),), recheck=stale)
    return Step(record)


def _failure(view: SliceView) -> str:
    """Returns how the TPU has failed, or "" if it has not failed or Google has preempted it."""
    record = view.record
    if view.has_preemption_notice or record.failed_by in (Failure.PREEMPTED, Failure.CAPACITY):
        return ""
    if record.failed_by is Failure.LOST and tier_of(record.tpu.entry) in _REVOCABLE:
        return ""
    if record.failure:
        return record.failure.cause.partition("; ")[0]  # without what was to follow
    # With no reconciler, a drained host idles until Slurm powers it down. Its Reason remains.
    failed = [host for host in view.hosts if host.failed_by_job and host.powering_down]
    return f"Slurm took {names_of(failed)} out of service: {failed[0].verdict}" if failed else ""


def _user(view: SliceView) -> str:
    """Returns whose job may have caused the failure. Slurm keeps no trace of one it requeues."""
    if user := next((job.user for job in view.active_jobs), view.record.last_job.user):
        return user
    return UNSEEN_JOB if any(host.failed_by_job for host in view.hosts) else NO_JOB


def _user_served(view: SliceView) -> str:
    """Returns the owner of a job that has ended here and left every host in order, if any has."""
    record = view.record
    if not view.live or record.failure or any(h.broken or h.failed_by_job for h in view.hosts):
        return ""
    since = max(record.wake.asked_at, record.boot.ready_at)
    ended = (job for job in view.jobs if job.state in _RAN_TO_ITS_END and job.ended_at > since)
    return next((job.user for job in ended), "")
