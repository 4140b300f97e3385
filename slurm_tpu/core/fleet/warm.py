"""Chooses the slices that keep_warm holds awake, and those that it wakes."""

from collections import defaultdict
from collections.abc import Container

from msgspec import structs

from slurm_tpu.config import hours
from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.slices import Failure
from slurm_tpu.core.model.view import SliceView

_REJECTIONS = (Failure.PERMISSION, Failure.INVALID, Failure.NOT_FOUND)


def slices_wanted(nodeset: Nodeset, fleet: Fleet) -> int:
    """Returns how many of the nodeset's slices should be warm just now."""
    warm, snapshot = nodeset.keep_warm, fleet.snapshot
    in_hours = not warm.during or hours.cover(warm.during, snapshot.now + snapshot.utc_offset)
    allowed = snapshot.config.tpu and nodeset.name not in snapshot.policy.paused
    return warm.slices if in_hours and allowed else 0


def can_be_held(view: SliceView) -> bool:
    """Returns whether the slice is awake or waking, has no job, and could take the next one."""
    if view.slice is None or view.slice.static or not view.in_slurm or view.wanted:
        return False
    if view.record.phase is Phase.RELEASING:
        return False
    closed = (h.drained or h.down or h.closing or h.rebooting or h.asleep for h in view.hosts)
    return not any(closed) and not any(h.marked_by_admin or h.reserved for h in view.hosts)


def spare_chips(free: dict[str, int], in_line: set[str], views: list[SliceView]) -> dict[str, int]:
    """Returns the free chips of each pool that no job waits for, or is being requeued to."""
    requeued = (view.nodeset.pool_order for view in views if view.slice and view.record.requeue)
    awaited = in_line.union(*requeued)
    return {pool: chips for pool, chips in free.items() if pool not in awaited and chips >= 0}


def choose_warm(
    views: list[SliceView], queue: Queue, spare: dict[str, int], skipped: Container[str]
) -> list[SliceView]:
    """Returns the views with `warm` filled in, where a nodeset has keep_warm and is not `skipped`.

    A pool gives a warm slice only its `spare` chips.
    """
    members: dict[str, list[SliceView]] = defaultdict(list)
    for view in views:
        if view.slice and view.nodeset.keep_warm.slices and view.nodeset.name not in skipped:
            members[view.nodeset.name].append(view)
    decided: dict[str, SliceView] = {}
    for name, group in members.items():
        with queue.fleet.guard(f"keep_warm of {name}"):
            chosen = {view.name for view in _choose(group, queue, spare)}
            decided |= {v.name: structs.replace(v, warm=v.name in chosen) for v in group}
    return [decided.get(view.name, view) for view in views]


def _choose(members: list[SliceView], queue: Queue, spare: dict[str, int]) -> list[SliceView]:
    """Returns one nodeset's warm slices: those that are awake, and then some to wake."""
    nodeset, fleet = members[0].nodeset, queue.fleet
    wanted = slices_wanted(nodeset, fleet)
    useful = _useful(members, wanted, queue)
    awake = sorted(filter(can_be_held, useful), key=_readiness)[:wanted]
    if len(awake) == wanted or fleet.why_not_create(nodeset) or fleet.why_out_of_service(nodeset):
        return awake
    if any(map(_was_rejected, members)):
        return awake
    asleep = sorted(filter(_can_be_woken, useful), key=lambda view: view.cloud_slice is None)
    asking = sum(any(h.waking for h in v.hosts) and not v.record.tpu.ref for v in members)
    lacking = min(wanted - len(awake), len(asleep))
    return awake + asleep[: _room(nodeset, fleet, spare, lacking, asking)]


def _useful(members: list[SliceView], wanted: int, queue: Queue) -> list[SliceView]:
    """Returns the slices that jobs can have. Any other would only keep its room from them.

    A job that has found no room decides. Otherwise a coming reservation bars every long job.
    """
    if allowed := {view.name for view in queue.first_without_room(members[0].nodeset.name)[1]}:
        return [view for view in members if view.name in allowed]
    clear = [view for view in members if not view.static and not queue.has_reservation_ahead(view)]
    return clear if len(clear) >= wanted else members


def _readiness(view: SliceView) -> tuple[bool, bool]:
    return not view.record.warm, any(host.waking for host in view.hosts)


def _was_rejected(view: SliceView) -> bool:
    """Returns whether Google lately rejected the slice's request, which starts no cool-down."""
    record = view.record
    return record.failed_by in _REJECTIONS and view.now < record.since + view.timeouts.cooldown


def _can_be_woken(view: SliceView) -> bool:
    assert view.slice
    if view.slice.static or not view.in_slurm or not view.known or view.foreign:
        return False
    at_rest = view.record.phase is Phase.ASLEEP and view.state in (None, TpuState.STOPPED)
    free = (h.asleep and not (h.drained or h.down or h.marked_by_admin) for h in view.hosts)
    return at_rest and all(free) and not any(host.reserved for host in view.hosts)


def _room(nodeset: Nodeset, fleet: Fleet, spare: dict[str, int], most: int, asking: int) -> int:
    """Returns how many more slices the open entries take, and deducts their chips from `spare`.

    `asking` slices are already waking, and have yet to count against any max_slices.
    """
    if any(pool and pool not in spare for pool in nodeset.pool_order):
        return 0
    chips, found = nodeset.accelerator.chips, 0
    for entry, room in fleet.room_by_entry(fleet.open_places(nodeset)).items():
        count = int(min(most - found, max(0, room - asking)))
        if entry.pool:
            count = min(count, spare[entry.pool] // chips)
            spare[entry.pool] -= count * chips
        found += count
    return found
