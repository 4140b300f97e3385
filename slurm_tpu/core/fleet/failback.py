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
from slurm_tpu.core.model.cache_state import Failback, Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.view import SliceView

# Seconds after which a slice is taken to be unused, and not between two jobs.
_UNUSED_AFTER = 60
# A place that has refused is tried again this many times its cool-down after that has ended.
_COOLDOWNS_BETWEEN_TRIES = 2
_MOST_DOUBLINGS = 5  # of the wait after moves that have come to nothing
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

    All are closed, though fewer may fit, because nobody knows whose job will end first. A closed
    shared host has idle chips, so only as many of those are closed as fit.
    """
    tier = move.entry.kind.value
    cause = f"its work goes back to {tier}" if move.is_known else f"{tier} is tried again"
    nodeset = move.views[0].nodeset
    candidates = () if _must_wait(nodeset, fleet) else move.views
    movable = [view.name for view in candidates if not view.has_long_job]
    closed = movable[: move.room] if nodeset.share_hosts else movable
    fleet.closed_slices |= dict.fromkeys(closed, cause)
    going = set(movable[: move.room])
    return {
        view.name: (move.is_known and turn < move.room, cause if view.name in going else "")
        for turn, view in enumerate(move.views)
    }


def _moves(nodeset: Nodeset, queue: Queue, spare: dict[str, int]) -> list[_Move]:
    """Returns what may move to each entry. Each slice goes with the first entry that has room."""
    fleet, members = queue.fleet, queue.members[nodeset.name]
    if len(nodeset.capacity) < 2 or fleet.why_not_create(nodeset):
        return []
    left = sorted(filter(_is_serving, members), key=_place_in_turn)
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
        _note_miss(own, later, fleet)
        if room and (move := _move(entry, own, later, room, queue)):
            moves.append(move)
            moved = {view.name for view in move.views}
            left = [view for view in left if view.name not in moved]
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
    if not is_due or is_trying:
        return None
    # Slices with one job each take turns, so that one long job does not put every try off.
    takes_turns = later[0].wanted and not nodeset.share_hosts
    turn = int(now // max(pause, _UNUSED_AFTER)) % len(later) if takes_turns else 0
    return _Move(entry, [later[turn]], 1, is_known=False)


def _place_in_turn(view: SliceView) -> tuple[bool, bool, int, str]:
    """Returns a key that puts the slice first that should be idle soonest, and keeps it there."""
    return view.wanted, view.has_long_job, len(view.active_jobs), view.name


def _chips_of_pool(pool: str, later: list[SliceView], queue: Queue, spare: dict[str, int]) -> int:
    """Returns the pool's chips that no job waits for, with those that unused slices would give up.

    No slice makes way for a static or a warm one here, as that would gain no job anything.
    """
    if pool not in spare:
        return 0
    found = holders(pool, queue.views.values(), queue.fleet)
    free = spare[pool] + sum(each.chips for each in found if each.use is Use.LEAVING)
    if any(view.static or view.record.warm for view in later):
        return free
    idle = (each for each in found if each.use is Use.IDLE and not each.view.record.warm)
    return free + sum(each.chips for each in idle if _is_unused(each.view))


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


def _note_miss(places: list[Place], later: list[SliceView], fleet: Fleet) -> None:
    """Notes that the last move has ended on a later entry again, though no place has refused.

    The room did not last, or was of no use to the job. Without a wait, each job could cost a boot.
    """
    nodeset = later[0].nodeset
    last = fleet.failbacks.get(nodeset.name)
    if last is None or last.missed_at:
        return
    refusals = (fleet.cooldowns.last_refusals.get(place.key) for place in places)
    soon = last.at + nodeset.timeouts.cooldown
    is_back = any(last.at < view.record.wake.asked_at < soon for view in later)
    if is_back and not any(each and each.until > last.at for each in refusals):
        fleet.failbacks[nodeset.name] = Failback(last.at, fleet.snapshot.now, last.misses + 1)


def _must_wait(nodeset: Nodeset, fleet: Fleet) -> bool:
    """Returns whether the wait after a miss still lasts. Each miss in a row doubles it."""
    last = fleet.failbacks.get(nodeset.name)
    if last is None or not last.missed_at:
        return False
    wait = nodeset.timeouts.cooldown << min(last.misses - 1, _MOST_DOUBLINGS)
    return fleet.snapshot.now < last.missed_at + wait
