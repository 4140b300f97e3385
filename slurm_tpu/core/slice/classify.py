"""Which phase a slice is in, which picks its next step, and its state within that phase.

Slurm's own flags are enough to go by, which is why the cache may be lost.
"""

from slurm_tpu.core.model.cache_state import Phase, Program
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.states import SliceState
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import whole_job

# A resume that Slurm shows no sign of was started by hand if it is this fresh, and else is stale.
_FRESH = 60


def phase_of(view: SliceView) -> Phase:
    """The phase of a slice that both the config and Slurm have."""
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
    paused = view.nodeset.name in view.snapshot.policy.paused
    if paused and view.record.phase is Phase.ASLEEP and all(h.off and h.drained for h in hosts):
        return _asleep_state(view)
    state = _in_use(view) or _state_in(phase, view)
    closed = [host for host in hosts if host.down or host.drained]
    if state is not SliceState.IDLE:
        return state
    if closed:
        return _closed_state(view, closed)
    return SliceState.WARM if view.record.warm else state


def recorded_state_of(view: SliceView) -> SliceState:
    """Its state by the cache and the cloud alone, for when Slurm cannot be read."""
    record = view.record
    if view.slice is None:
        return SliceState.UNCONFIGURED
    if record.phase is Phase.ASLEEP and view.live:
        return SliceState.UNKNOWN
    return _state_in(record.phase, view, record.last_job.running)


def _requested_phase(view: SliceView) -> Phase | None:
    """What a program was called for, unless Slurm has since moved on."""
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
    """Whether this suspend is for the power-down that we cut short, and not for a later wake."""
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
    """Its state if a job is on it, or if hosts that are open to jobs have lost their TPU."""
    if view.known and not view.live and any(h.registered and not h.closing for h in view.hosts):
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
    paused = view.nodeset.name in view.snapshot.policy.paused
    return SliceState.PAUSED if paused else SliceState.BENCHED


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
