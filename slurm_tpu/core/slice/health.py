"""Reporting the hosts that the site's HealthCheckProgram has drained."""

from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice.failing import names_of
from slurm_tpu.worker.protocol import BY_HEALTH_CHECK


def failed_health_check(view: SliceView) -> str:
    """Returns why the slice is billed and takes no job, or "" if no check has drained a host.

    The TPU is not replaced, because a check that was written for other machines fails every TPU.
    """
    failed = [host for host in view.hosts if host.drained and host.marked_by_health_check]
    if not failed:
        return ""
    cause = failed[0].reason.removesuffix(BY_HEALTH_CHECK)
    return (
        f"HealthCheckProgram has drained {names_of(failed)} ({cause}), so the TPU is billed and"
        " takes no new job; if that check does not suit TPU hosts, have it skip them and resume"
        " the node, or else power the node down"
    )
