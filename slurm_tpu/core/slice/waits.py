"""When each thing that a slice can wait on runs out."""

from collections.abc import Callable

from slurm_tpu.config.model import Timeouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import capacity

# Google should fail a queued request when it expires. This much later, we stop waiting for that.
_EXPIRY_SLACK = 30


def deadline(on: WaitingOn, view: SliceView, fleet: Fleet) -> float:
    """When the wait ends in a retry, a failure or an error for the admin. 0: it has no end.

    One with no deadline of its own has that of its phase, which Slurm enforces.
    """
    if on is WaitingOn.CAPACITY:
        return _capacity_deadline(view, fleet)
    own = _DEADLINES.get(on)
    return own(view) if own else _phase_deadline(view.record, view.timeouts)


def has_run_out(on: WaitingOn, view: SliceView, fleet: Fleet) -> bool:
    return 0 < deadline(on, view, fleet) <= view.now


def removal_limit(timeouts: Timeouts) -> int:
    """Seconds for a stop or a delete.

    A job may land once suspend_timeout has passed, and must be moved before it times out.
    """
    return min(calls.OPERATION_LIMIT, timeouts.suspend_timeout + timeouts.resume_timeout // 2)


def _phase_deadline(record: SliceRecord, timeouts: Timeouts) -> float:
    if record.phase is Phase.WAKING:
        return record.wake.asked_at + timeouts.resume_timeout
    return record.since + timeouts.suspend_timeout if record.phase is Phase.RELEASING else 0


def _capacity_deadline(view: SliceView, fleet: Fleet) -> float:
    """An entry that does not queue waits too, where Google takes its time to grant or to refuse."""
    found, place = view.cloud_slice, capacity.place_of(view, fleet)
    if found is None or place is None:
        return 0
    timeout = view.timeouts.resume_timeout
    boot_time = capacity.boot_time(timeout)
    if not place.entry.queued:
        return found.created_at + boot_time + _EXPIRY_SLACK
    too_late_to_boot = view.record.wake.asked_at + timeout - boot_time
    return min(found.created_at + place.entry.max_wait, too_late_to_boot) + _EXPIRY_SLACK


def _last_chance(view: SliceView) -> float:
    """The latest time to ask for a TPU that must queue briefly and boot before Slurm gives up."""
    return view.record.wake.asked_at + view.timeouts.resume_timeout * 0.6


def _removal_deadline(view: SliceView) -> float:
    since = view.record.tpu.removing_since
    return since and since + removal_limit(view.timeouts)


def _repair_deadline(view: SliceView) -> float:
    since = view.record.tpu.repairing_since
    return since and since + view.timeouts.repair_limit


_DEADLINES: dict[WaitingOn, Callable[[SliceView], float]] = {
    WaitingOn.EARLIER_CALL: calls.doubt_until,
    WaitingOn.RETRY: lambda view: (
        calls.retry_at(view.record.tpu.call) if view.record.tpu.call else 0
    ),
    WaitingOn.POOL: _last_chance,
    WaitingOn.PAUSE: _last_chance,
    WaitingOn.REPAIR: _repair_deadline,
    WaitingOn.KEEP: lambda view: view.kept_until,
    WaitingOn.JOB: lambda view: max((job.ended_at for job in view.active_jobs), default=0),
    WaitingOn.REMOVABLE: _removal_deadline,
    WaitingOn.STOP: _removal_deadline,
    WaitingOn.DELETE: _removal_deadline,
    WaitingOn.ADMIN: lambda _: 0,
}
