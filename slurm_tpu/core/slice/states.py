"""A slice's phase, which picks its next step, its state within that phase, and its deadlines.

Slurm's own flags are enough to tell the phase, which is why the cache may be lost.
"""

from slurm_tpu.config.model import Timeouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.cache_state import Phase, Program, SliceRecord
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.slices import SliceState, WaitingOn
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import capacity, whole_job

# A call of resume that Slurm shows no sign of counts as made by hand for this many seconds.
_FRESH = 60
# Google should fail a queued request when it expires. This much later, we stop waiting for that.
_EXPIRY_SLACK = 30
# The share of resume_timeout after which a new TPU could no longer queue briefly and then boot.
_LAST_CHANCE = 0.6


def phase_of(view: SliceView) -> Phase:
    """Returns the phase of a slice that both the config and Slurm have."""
    if whole_job.left_powering_up(view):
        return Phase.RELEASING
    return _requested_phase(view) or _shown_phase(view)


def state_of(view: SliceView) -> SliceState:
    if view.kept:
        return SliceState.KEPT
    if view.slice is None:
        return SliceState.UNCONFIGURED
    if not view.in_slurm:
        return SliceState.LEAKED if view.live else SliceState.UNKNOWN
    phase, hosts = phase_of(view), view.hosts
    if phase is Phase.ASLEEP or all(host.asleep for host in hosts):
        return _in_use(view) or _asleep_state(view)
    if phase is Phase.WAKING:
        return _state_in(phase, view)
    if (
        view.paused
        and view.record.phase is Phase.ASLEEP
        and all(h.off and h.drained for h in hosts)
    ):
        return _asleep_state(view)
    state = _in_use(view) or _state_in(phase, view)
    closed = [host for host in hosts if host.down or host.drained]
    if state is not SliceState.IDLE:
        return state
    if closed:
        return _closed_state(view, closed)
    return SliceState.WARM if view.record.warm else state


def recorded_state_of(view: SliceView) -> SliceState:
    """Returns the slice's state by the cache and the cloud alone, for when Slurm cannot be read."""
    record = view.record
    if view.slice is None:
        return SliceState.UNCONFIGURED
    if record.phase is Phase.ASLEEP and view.live:
        return SliceState.UNKNOWN
    return _state_in(record.phase, view, bool(record.runs))


def deadline(on: WaitingOn, view: SliceView, fleet: Fleet) -> float:
    """Returns when the wait ends in a retry, a failure or an error for the admin, or 0 for never.

    A wait with no deadline of its own has that of its phase, which Slurm enforces.
    """
    record, tpu, timeouts = view.record, view.record.tpu, view.timeouts
    match on:
        case WaitingOn.CAPACITY:
            return _capacity_deadline(view, fleet)
        case WaitingOn.EARLIER_CALL:
            return calls.may_appear_until(view)
        case WaitingOn.RETRY:
            return calls.retry_at(tpu.call) if tpu.call else 0
        case WaitingOn.POOL | WaitingOn.PAUSE:
            return record.wake.asked_at + timeouts.resume_timeout * _LAST_CHANCE
        case WaitingOn.REPAIR:
            return tpu.repairing_since + timeouts.repair_limit if tpu.repairing_since else 0
        case WaitingOn.REMOVABLE | WaitingOn.STOP | WaitingOn.DELETE:
            return tpu.removing_since + removal_limit(timeouts) if tpu.removing_since else 0
        case WaitingOn.KEEP:
            return view.kept_until
        case WaitingOn.JOB:
            return max((job.ended_at for job in view.active_jobs), default=0)
        case WaitingOn.ADMIN:
            return 0
        case _:
            return _phase_deadline(record, timeouts)


def has_run_out(on: WaitingOn, view: SliceView, fleet: Fleet) -> bool:
    return 0 < deadline(on, view, fleet) <= view.now


def removal_limit(timeouts: Timeouts) -> int:
    """Returns the seconds that a stop or a delete may take.

    A job may land on the slice once suspend_timeout has passed, and must be moved to another before
    its resume_timeout ends.
    """
    return min(calls.OPERATION_LIMIT, timeouts.suspend_timeout + timeouts.resume_timeout // 2)


def _requested_phase(view: SliceView) -> Phase | None:
    """Returns the phase that resume or suspend was called for, unless Slurm has moved on since."""
    request, hosts = view.request, view.hosts
    if request is None or request.program is Program.RESUME_FAIL:
        return None
    if request.program is Program.SUSPEND:
        return None if view.wanted or _suspend_is_late(view) else Phase.RELEASING
    if any(host.waking for host in hosts) and not any(host.power_down_pending for host in hosts):
        return Phase.WAKING
    by_hand = view.now - request.at < _FRESH and all(map(_free_to_wake, hosts))
    return Phase.WAKING if by_hand else None


def _suspend_is_late(view: SliceView) -> bool:
    """Returns whether this suspend is for a power-down that we cut short, not for a later one."""
    overtaken = view.record.freed_at and view.now < view.record.freed_at + _FRESH
    return bool(overtaken) and not any(host.closing or host.asleep for host in view.hosts)


def _free_to_wake(host: Host) -> bool:
    return host.asleep and not host.down and not host.marked_by_admin


def _shown_phase(view: SliceView) -> Phase:
    hosts = view.hosts
    if any(host.closing for host in hosts):
        return Phase.RELEASING
    if any(host.waking for host in hosts):
        return Phase.WAKING
    asleep = [host for host in hosts if host.asleep]
    if any(host.broken and host.down for host in asleep):
        return Phase.WAKING  # ResumeTimeout has passed, and the wake has yet to be failed
    # A release goes on behind drained hosts, even if Slurm refuses to power them down.
    releasing = view.record.phase is Phase.RELEASING
    if not asleep and not (releasing and all(host.drained for host in hosts)):
        return Phase.RUNNING
    return Phase.RELEASING if releasing else Phase.ASLEEP


def _in_use(view: SliceView) -> SliceState | None:
    """Returns the slice's state if a job is on it, or if open hosts have lost their TPU."""
    if any(h.registered and not h.closing for h in view.hosts) and view.known and not view.live:
        return SliceState.LOST
    return _state_in(Phase.RUNNING, view, busy=True) if view.occupied else None


def _asleep_state(view: SliceView) -> SliceState:
    if view.live:
        keep_just_ended = view.now < view.kept_until + _FRESH
        return SliceState.RELEASING if keep_just_ended else SliceState.LEAKED
    if view.cloud_slice and view.state is not TpuState.STOPPED:
        return SliceState.RELEASING
    if closed := [host for host in view.hosts if host.down or host.drained]:
        return _closed_state(view, closed)
    return _state_in(Phase.ASLEEP, view)


def _closed_state(view: SliceView, closed: list[Host]) -> SliceState:
    if not all(host.marked_by_us for host in closed):
        return SliceState.DRAINED
    return SliceState.PAUSED if view.paused else SliceState.BENCHED


def _state_in(phase: Phase, view: SliceView, busy: bool = False) -> SliceState:
    found, seen = view.cloud_slice, view.state if view.known else view.record.tpu.seen
    if phase is Phase.WAKING:
        return SliceState.QUEUED if found and not found.has_hosts else SliceState.BOOTING
    if phase is Phase.RELEASING:
        return SliceState.RELEASING
    if phase is Phase.ASLEEP:
        return SliceState.STOPPED if seen is TpuState.STOPPED else SliceState.ASLEEP
    if view.known and not view.live:
        return SliceState.LOST
    if seen is TpuState.REPAIRING:
        return SliceState.REPAIRING
    return SliceState.RUNNING if busy else SliceState.IDLE


def _phase_deadline(record: SliceRecord, timeouts: Timeouts) -> float:
    if record.phase is Phase.WAKING:
        return record.wake.asked_at + timeouts.resume_timeout
    return record.since + timeouts.suspend_timeout if record.phase is Phase.RELEASING else 0


def _capacity_deadline(view: SliceView, fleet: Fleet) -> float:
    """Returns when to give up on a pending request.

    An entry that does not queue has such a deadline too, as Google may be slow to grant or refuse.
    """
    found, place = view.cloud_slice, capacity.place_of(view, fleet)
    if found is None or place is None:
        return 0
    timeout = view.timeouts.resume_timeout
    boot_time = capacity.boot_time(timeout)
    if not place.entry.queued:
        return found.created_at + boot_time + _EXPIRY_SLACK
    too_late_to_boot = view.record.wake.asked_at + timeout - boot_time
    return min(found.created_at + place.entry.max_wait, too_late_to_boot) + _EXPIRY_SLACK
