"""Seeing a `scontrol reboot` through, so that it costs neither a TPU nor an admin's drain."""

from slurm_tpu.core.slice import node_changes
from slurm_tpu.core.values.actions import NodeChange
from slurm_tpu.core.values.events import EventKind
from slurm_tpu.core.values.hosts import Host
from slurm_tpu.core.values.reasons import NO_REASON
from slurm_tpu.core.values.step import Step, event
from slurm_tpu.core.values.view import SliceView


def follow(view: SliceView) -> Step:
    """Returns hosts to service whose reboot timed out, and to its drain one that had one before.

    Their slurmd most likely never went away. If it has, Slurm soon finds it not responding.
    """
    drained = [host for host in view.hosts if _drained_by_admin(host, view.record.drained)]
    step = Step(view.with_record(drained=tuple(host.name for host in drained)).record)
    for host in (host for host in drained if host.rebooted):
        actions = node_changes.change(NodeChange.DRAIN, [host], host.reason)
        step = step.then(Step(step.record, "restoring an admin's drain", actions))
    # Slurm may have ended the DOWN by itself, on a ping. The drain of `reboot ASAP` then stays.
    closed = (h for h in view.hosts if h.down or (h.drained and not h.marked_by_us))
    failed = [host for host in closed if host.reboot_timed_out and host not in drained]
    if not failed:
        return step
    why = f"the reboot of {failed[0].name} timed out, and may not have happened"
    actions = node_changes.change(NodeChange.RESUME, failed, NO_REASON)
    return step.then(Step(step.record, why, actions, (event(view, EventKind.RETURNED, why),)))


def _drained_by_admin(host: Host, before: tuple[str, ...]) -> bool:
    """While it reboots, an admin's drain looks like that of `reboot ASAP reason=...`."""
    if host.rebooting or host.reboot_timed_out:
        return bool(host.reason) and host.name in before
    if host.rebooted:
        return bool(host.reason) and host.drained and not host.marked_by_us
    return host.marked_by_admin
