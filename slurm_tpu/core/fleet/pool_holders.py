"""What each slice that holds a pool's chips is doing with them."""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from slurm_tpu.core.fleet.pool_counts import PoolCounts
from slurm_tpu.core.values.cache_state import Phase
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


def fewest_for(chips: int, candidates: Iterable[Holder]) -> list[Holder]:
    """As few as free that many chips, with little to spare. All of them, if they are too few."""
    left, chosen = sorted(candidates, key=lambda each: (-each.chips, _worth(each))), []
    while left and chips > 0:
        enough = [each for each in left if each.chips >= chips]
        best = min(enough, key=lambda each: (each.chips, _worth(each)), default=left[0])
        left.remove(best)
        chosen.append(best)
        chips -= best.chips
    return chosen


def _worth(holder: Holder) -> tuple[bool, bool, float, str]:
    """Sorts first what can go now, is not warm, and has been idle for longest."""
    record = holder.view.record
    idle_since = max(record.since, record.jobs_until)
    return holder.use is not Use.IDLE, record.warm, idle_since, holder.view.name


def _use_of(view: SliceView) -> Use:
    hosts, jobs = view.hosts, view.active_jobs
    ending = bool(jobs) and all(job.state == "COMPLETING" for job in jobs)
    if view.wanted and not ending:
        return Use.BUSY
    if view.slice is None or view.slice.static or view.kept or not view.in_slurm:
        return Use.PINNED
    if view.record.phase is Phase.RELEASING and view.record.blocked and not ending:
        return Use.PINNED
    if any(host.closing or host.asleep for host in hosts):
        return Use.LEAVING
    if any(host.marked_by_admin for host in hosts):
        return Use.PINNED
    unsettled = ending or any(host.waking or host.rebooting for host in hosts)
    return Use.SOON_IDLE if unsettled else Use.IDLE
