"""Moves work back from a later capacity entry, once an earlier one has room again.

A slice on the later entry takes no new job, and is released when it is idle. The next job then
wakes a slice in the usual way, which tries the entries in order.
"""

from msgspec import Struct, structs

from slurm_tpu.config.model import CapacityEntry, Nodeset, Tier
from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.pools import Use, holders
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.view import SliceView

# Seconds after which a slice is taken to be unused, and not between two jobs.
_UNUSED_AFTER = 60
# A place that has refused is tried again this many times its cool-down after that has ended.
_COOLDOWNS_BETWEEN_TRIES = 2
# On these, a TPU is Google's to give, whatever our own limits leave.
_NEVER_KNOWN = (Tier.SPOT, Tier.PREEMPTIBLE, Tier.FLEX_START)


class _Move(Struct, frozen=True):
    """Up to `room` of the slices may go back to the entry."""

    entry: CapacityEntry
    views: list[SliceView]  # the idle ones first
    room: int
    is_known: bool  # otherwise the move is a try


def choose(views: list[SliceView], queue: Queue, spare: dict[str, int]) -> list[SliceView]:
    """Returns the views with `earlier_free` and `fails_back` filled in, and closes their slices.

    A pool gives only its `spare` chips, from which this deducts.
    """
    fleet = queue.fleet
    decided: dict[str, tuple[bool, str]] = {}
    for nodeset in queue.snapshot.config.nodesets:
        with fleet.guard(f"the capacity of {nodeset.name}"):
            for move in _moves(nodeset, queue, spare):
                decided |= _decide(move, fleet)
    return [
        structs.replace(view, earlier_free=is_free, fails_back=why)
        if view.record.phase is Phase.RUNNING
        else view
        for view in views
        for is_free, why in [decided.get(view.name, (False, ""))]
    ]


def _decide(move: _Move, fleet: Fleet) -> dict[str, tuple[bool, str]]:
    """Closes the move's slices, and returns `earlier_free` and `fails_back` for each that goes.

    All are closed, though fewer may fit, because nobody knows whose job will end first.
    """
    tier = move.entry.kind.value
    cause = f"its work goes back to {tier}" if move.is_known else f"{tier} is tried again"
    movable = [view.name for view in move.views if not _has_just_fallen_back(view, fleet)]
    fleet.closed_slices |= dict.fromkeys(movable, cause)
    return {
        view.name: (
            move.is_known and view in move.views[: move.room],
            cause if view.name in movable[: move.room] else "",
        )
        for view in move.views
    }


def _moves(nodeset: Nodeset, queue: Queue, spare: dict[str, int]) -> list[_Move]:
    """Returns what may move to each entry. Each slice goes with the first entry that has room."""
    fleet, members = queue.fleet, queue.members[nodeset.name]
    if len(nodeset.capacity) < 2 or fleet.why_not_create(nodeset):
        return []
    left = sorted(filter(_is_serving, members), key=lambda view: (view.wanted, view.name))
    coming, moves = sum(_is_between_tpus(view, fleet) for view in members), []
    places = fleet.open_places(nodeset)
    for entry, slices in fleet.room_by_entry(places).items():
        if not (later := [view for view in left if _is_after(entry, view, fleet)]):
            continue
        chips = _chips_of_pool(entry.pool, later, queue, spare) if entry.pool else None
        room = int(
            min(slices, len(members) if chips is None else chips // nodeset.accelerator.chips)
        )
        room, coming = max(0, room - coming), max(0, coming - room)
        own = [place for place in places if place.entry == entry]
        if room and (move := _move(entry, own, later, room, queue)):
            moves.append(move)
            left = [view for view in left if view.name not in {each.name for each in move.views}]
            if entry.pool:
                spare[entry.pool] -= min(move.room, len(later)) * nodeset.accelerator.chips
    return moves


def _move(
    entry: CapacityEntry, places: list[Place], later: list[SliceView], room: int, queue: Queue
) -> _Move | None:
    """Returns the move of all that fit if the room is known, or else a try if one is due."""
    fleet, now, nodeset = queue.fleet, queue.snapshot.now, later[0].nodeset
    refusals = [fleet.cooldowns.last_refusals.get(place.key) for place in places]
    is_counted = entry.pool or entry.max_slices is not None
    if is_counted and entry.kind not in _NEVER_KNOWN and None in refusals:
        return _Move(entry, later, room, is_known=True)
    pause = _COOLDOWNS_BETWEEN_TRIES * nodeset.timeouts.cooldown
    is_due = any(each is None or now >= each.until + pause for each in refusals)
    is_trying = any(
        view.record.phase is Phase.WAKING or _is_between_tpus(view, fleet)
        for view in queue.members[nodeset.name]
    )
    dynamic = [view for view in later if not view.static]
    if not is_due or is_trying or not dynamic:
        return None
    # The slices take turns, so that one long job does not put every try off.
    turn = int(now // max(pause, _UNUSED_AFTER)) % len(dynamic) if dynamic[0].wanted else 0
    return _Move(entry, [dynamic[turn]], 1, is_known=False)


def _chips_of_pool(pool: str, later: list[SliceView], queue: Queue, spare: dict[str, int]) -> int:
    """Returns the pool's chips that no job waits for, with those that unused slices would give up.

    No slice makes way for a static or a warm one here, as that would gain no job anything.
    """
    if pool not in spare:
        return 0
    if any(view.static or view.record.warm for view in later):
        return spare[pool]
    found = holders(pool, queue.views.values(), queue.fleet)
    idle = (each for each in found if each.use is Use.IDLE and not each.view.record.warm)
    return spare[pool] + sum(each.chips for each in idle if _is_unused(each.view))


def _is_unused(view: SliceView) -> bool:
    """Returns whether an idle slice has started no job lately, so none is likely to follow."""
    return view.now >= max((view.record.since, *(j.started_at for j in view.jobs))) + _UNUSED_AFTER


def _is_serving(view: SliceView) -> bool:
    held = view.kept or any(h.marked_by_admin or h.closing or h.rebooting for h in view.hosts)
    return view.record.phase is Phase.RUNNING and view.state is TpuState.READY and not held


def _is_after(entry: CapacityEntry, view: SliceView, fleet: Fleet) -> bool:
    """Returns whether the slice's TPU is on a later entry. One of the same tier costs no more."""
    tpu, capacity = view.tpu, view.nodeset.capacity
    place = fleet.place_of(view.nodeset, tpu.ref, tpu.entry, tpu.queued)
    if place is None or labels.tier_of(tpu.entry) == entry.kind:
        return False
    return capacity.index(entry) < capacity.index(place.entry)


def _is_between_tpus(view: SliceView, fleet: Fleet) -> bool:
    """Returns whether the slice may soon ask for a TPU, and so take some of the room."""
    record = view.record
    if record.phase is Phase.ASLEEP:
        return view.now < record.since + _UNUSED_AFTER and fleet.is_awaited(view.nodeset)
    if record.phase is Phase.WAKING:
        return record.tpu.ref is None
    return record.phase is Phase.RELEASING and not record.wait.blocked


def _has_just_fallen_back(view: SliceView, fleet: Fleet) -> bool:
    """Returns whether the slice came up on its later entry right after a move, and so must wait.

    The room did not last or was of no use to its job. Without a wait, each job could cost a boot.
    """
    last = fleet.failbacks.get(view.nodeset.name)
    return last is not None and last.at < view.record.wake.asked_at
