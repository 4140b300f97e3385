"""Leaving a slice's TPU up for an admin to look at, whatever Slurm does with its nodes."""

from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import Host, our_reason, utc_text, with_keep
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.step import Step, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes, whole_job
from slurm_tpu.errors import Error

_BY_ADMIN = our_reason("closed to jobs by `slurm-tpu keep`")


def request(view: SliceView, seconds: int) -> node_changes.Actions:
    """Returns the drains that keep the slice for `seconds`, or end its keep if that is 0.

    Raises Error if the slice cannot be kept.
    """
    if seconds and (cause := why_not_keep(view)):
        raise Error(f"{view.name} cannot be kept: {cause}")
    return drain_until(view, int(view.now) + seconds)


def why_not_keep(view: SliceView) -> str:
    """Returns why an admin cannot keep the slice now, or ""."""
    call = view.record.tpu.call
    if not view.known:
        return "Google's API does not say whether it has a TPU"
    if not view.live:
        return "it has no TPU that is up"
    if call and not call.verb.acquires:
        return "its TPU is being released"
    if any(host.waking for host in view.hosts):
        return "it is booting, and a drain would requeue its job; see keep_failed"
    return "" if view.hosts else "Slurm does not have its nodes"


def drain_until(view: SliceView, until: float) -> node_changes.Actions:
    """Closes the slice's hosts to jobs, and writes the keep's end after each host's Reason."""
    due = [h for h in view.hosts if not (h.drained and h.kept_until == until) and not h.rebooting]
    return tuple(
        ChangeNodes(NodeChange.DRAIN, (h.name,), with_keep(_reason(view, h), until)) for h in due
    )


def decide(view: SliceView) -> Step:
    """Keeps the hosts drained, as a power-down clears a drain. A job that is running goes on."""
    until, record = view.kept_until, view.record
    why = f"kept until {utc_text(until)}"
    events = () if record.kept_until == until else (event(view, EventKind.KEPT, why),)
    going = any(host.off or host.closing for host in view.hosts)
    phase = Phase.RELEASING if going else record.phase
    view = view.with_wait(WaitingOn.KEEP, why, blocked=going)
    view = view.with_record(phase=phase, kept_until=until, orphaned_since=0)
    # Slurm would leave these POWERING_UP for good.
    booting = [host for host in view.hosts if "powering_up" in host.flags]
    reason = with_keep(_reason(view, booting[0]), until) if booting else ""
    actions = whole_job.take_down(view, booting, reason) or drain_until(view, until)
    return Step(view.record, why if actions else "", actions, events)


def end(view: SliceView) -> Step:
    """Takes a keep that is over out of the hosts' Reason, so that the usual phases go on."""
    marked = [h for h in view.hosts if h.kept_until and not h.reason_is_spent and not h.rebooting]
    actions = tuple(ChangeNodes(NodeChange.DRAIN, (h.name,), _reason(view, h)) for h in marked)
    if not view.record.kept_until and not actions:
        return Step(view.record)
    why = "it is no longer kept"
    going = any(host.off or host.closing for host in view.hosts)
    told = event(view, EventKind.RELEASING if going else EventKind.RETURNED, why)
    ended = view.entering(Phase.RELEASING) if going else view.with_wait(None)
    record = ended.with_record(kept_until=0).record
    return Step(record, why, actions, (told,) if view.record.kept_until else ())


def _reason(view: SliceView, host: Host) -> str:
    """Returns the Reason to write before the keep.

    An admin's Reason for a reboot is not used, as it would become a lasting drain.
    """
    ours = host.marked_by_us and not host.reason_is_spent
    admins = host.marked_by_admin or (
        host.reason and host.name in view.record.wake.drained_by_admin
    )
    return host.reason if ours or admins else _BY_ADMIN
