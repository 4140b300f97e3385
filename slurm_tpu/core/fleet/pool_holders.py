"""What each slice that holds a pool's chips is doing with them."""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from slurm_tpu.core.fleet.pool_counts import PoolCounts
from slurm_tpu.core.values.cloud import TpuState
from slurm_tpu.core.values.states import WaitingOn
from slurm_tpu.core.values.view import SliceView


class Use(Enum):
    BUSY = "busy"  # a job is on it, or waits for it to boot
    IDLE = "idle"  # it can make way now
    SOON_IDLE = "soon_idle"  # it boots with no job, or its job is ending
    LEAVING = "leaving"
    PINNED = "pinned"  # static, kept, an admin's to look at, or its release is stuck


class Holder(Struct, frozen=True):
    view: SliceView
    chips: int
    use: Use


def holders(pool: str, views: Iterable[SliceView], counts: PoolCounts) -> list[Holder]:
    held = ((view, counts.held_by(view.name, pool)) for view in views)
    return [Holder(view, chips, _use_of(view)) for view, chips in held if chips]


def _use_of(view: SliceView) -> Use:
    hosts, jobs = view.hosts, view.active_jobs
    ending = bool(jobs) and all(job.state == "COMPLETING" for job in jobs)
    if view.wanted and not ending:
        return Use.BUSY
    if view.slice is None or view.slice.static or view.kept or not view.in_slurm:
        return Use.PINNED
    if view.record.blocked and view.record.waiting_on in (WaitingOn.ADMIN, WaitingOn.API):
        return Use.PINNED
    if any(host.closing or host.asleep for host in hosts):
        return Use.LEAVING
    if any(host.marked_by_admin for host in hosts):
        return Use.PINNED
    queued = view.state is TpuState.PENDING
    unsettled = ending or any((host.waking and not queued) or host.rebooting for host in hosts)
    return Use.SOON_IDLE if unsettled else Use.IDLE
