"""Choosing the slices that keep_warm holds awake, and those that it wakes."""

from collections import defaultdict

from msgspec import structs

from slurm_tpu.config import hours
from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.states import Failure
from slurm_tpu.core.model.view import SliceView

_REJECTIONS = (Failure.PERMISSION, Failure.INVALID, Failure.NOT_FOUND)


def slices_wanted(nodeset: Nodeset, fleet: Fleet) -> int:
    """How many of its slices should be warm just now."""
    warm, snapshot = nodeset.keep_warm, fleet.snapshot
    in_hours = not warm.during or hours.cover(warm.during, snapshot.now + snapshot.utc_offset)
    allowed = snapshot.config.tpu and nodeset.name not in snapshot.policy.paused
    return warm.slices if in_hours and allowed else 0


def can_be_held(view: SliceView) -> bool:
    """Whether it is awake or waking, with no job and nothing that keeps the next one off."""
    if view.slice is None or view.slice.static or not view.in_slurm or view.wanted:
        return False
    if view.record.phase is Phase.RELEASING:
        return False
    closed = (h.drained or h.down or h.closing or h.rebooting or h.asleep for h in view.hosts)
    return not any(closed) and not any(host.marked_by_admin for host in view.hosts)


def choose_warm(views: list[SliceView], fleet: Fleet, spare: dict[str, int]) -> list[SliceView]:
    """The same views, with `warm` filled in. `spare`: each pool's chips that no job waits for."""
    if not any(nodeset.keep_warm.slices for nodeset in fleet.snapshot.config.nodesets):
        return views
    members: dict[str, list[SliceView]] = defaultdict(list)
    for view in (view for view in views if view.slice):
        members[view.nodeset.name].append(view)
    chosen = {view.name for group in members.values() for view in _choose(group, fleet, spare)}
    return [structs.replace(view, warm=view.name in chosen) for view in views]


def _choose(members: list[SliceView], fleet: Fleet, spare: dict[str, int]) -> list[SliceView]:
    nodeset = members[0].nodeset
    wanted = slices_wanted(nodeset, fleet)
    awake = sorted(filter(can_be_held, members), key=_readiness)[:wanted]
    if len(awake) == wanted or fleet.why_not_create(nodeset) or fleet.bench_cause(nodeset):
        return awake
    if any(map(_was_rejected, members)):
        return awake
    asleep = sorted(filter(_can_be_woken, members), key=lambda view: view.cloud_slice is None)
    asking = sum(any(h.waking for h in v.hosts) and not v.record.tpu.ref for v in members)
    return (
        awake
        + asleep[: _room(nodeset, fleet, spare, min(wanted - len(awake), len(asleep)), asking)]
    )


def _readiness(view: SliceView) -> tuple[bool, bool]:
    return not view.record.warm, any(host.waking for host in view.hosts)


def _was_rejected(view: SliceView) -> bool:
    """Whether Google has lately refused it for a mistake, which no cool-down or breaker counts."""
    record = view.record
    return record.failed_by in _REJECTIONS and view.now < record.since + view.timeouts.cooldown


def _can_be_woken(view: SliceView) -> bool:
    assert view.slice
    if view.slice.static or not view.in_slurm or not view.known or view.foreign:
        return False
    at_rest = view.record.phase is Phase.ASLEEP and view.state in (None, TpuState.STOPPED)
    free = (h.asleep and not (h.drained or h.down or h.marked_by_admin) for h in view.hosts)
    return at_rest and all(free)


def _room(nodeset: Nodeset, fleet: Fleet, spare: dict[str, int], most: int, asking: int) -> int:
    """How many more slices its open entries can take. It takes their chips out of `spare`.

    `asking`: its slices that are waking, and have yet to count against a max_slices.
    """
    if any(pool and pool not in spare for pool in nodeset.pool_order):
        return 0
    chips, found = nodeset.accelerator.chips, 0
    for entry, place in {place.entry: place for place in fleet.open_places(nodeset)}.items():
        room = fleet.limits.room(nodeset, place)
        count = most - found if room is None else min(most - found, max(0, room - asking))
        if entry.pool:
            count = min(count, spare[entry.pool] // chips)
            spare[entry.pool] -= count * chips
        found += count
    return found
