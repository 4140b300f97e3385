"""What each slice that holds a pool's chips is doing with them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.limits import PoolCounts
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.pools import Chips, Turn
from slurm_tpu.core.model.slices import pooled_nodesets
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.view import SliceView, build_views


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
    if view.record.wait.blocked and view.record.wait.on in (WaitingOn.ADMIN, WaitingOn.API):
        return Use.PINNED
    if any(host.closing or host.asleep for host in hosts):
        return Use.LEAVING
    if any(host.marked_by_admin for host in hosts):
        return Use.PINNED
    queued = view.state is TpuState.PENDING
    unsettled = ending or any((host.waking and not queued) or host.rebooting for host in hosts)
    return Use.SOON_IDLE if unsettled else Use.IDLE


# MERGED: What is left of one pool as its line is served, and which idle slices make way.


class Candidates:
    """Slices that could make way, by size."""

    def __init__(self, holders: list[Holder]) -> None:
        self.chips = sum(each.chips for each in holders)
        self._by_size: dict[int, list[Holder]] = defaultdict(list)
        for each in sorted(holders, key=_worth, reverse=True):
            self._by_size[each.chips].append(each)

    def take(self, chips: int) -> list[Holder]:
        """As few as free that many chips, with little to spare. All, if they are too few."""
        chosen = []
        while chips > 0 and self.chips:
            sizes = [size for size, left in self._by_size.items() if left]
            size = min((size for size in sizes if size >= chips), default=max(sizes))
            chosen.append(self._by_size[size].pop())
            chips, self.chips = chips - size, self.chips - size
        return chosen


class Budget:
    def __init__(self, size: int, static: int, free: int, held: list[Holder]) -> None:
        """`static`: the chips that static slices need, whether they have them now or not."""
        self.free = free  # less than 0 once leaving chips have been promised
        self._size, self._static = size, static
        self._pinned = sum(each.chips for each in held if each.use is Use.PINNED)
        self._leaving = sum(each.chips for each in held if each.use is Use.LEAVING)
        self._idle = Candidates([each for each in held if each.use is Use.IDLE])
        self._soon_idle = Candidates([each for each in held if each.use is Use.SOON_IDLE])
        self._place_is_held = False

    def ask(self, needed: int, held: int, may_wait: bool, static: bool) -> Turn:
        """Promises the chips to a job that has `held` of them, if they are free or soon can be."""
        if needed + held > self._size - self._static * (not static):
            return Turn(Chips.TOO_FEW, needed + held)
        if needed <= self.free:
            self.free -= needed
            return Turn(Chips.FREE, needed)
        if may_wait and self._lacking(needed) <= self._idle.chips + self._soon_idle.chips:
            return Turn(Chips.COMING, needed, self._promise(needed))
        return Turn(Chips.TAKEN, needed)

    def hold_place(self, turn: Turn, held: int) -> Turn:
        """Keeps all chips that fall idle for a job that waits, unless jobs' ends cannot help it."""
        if turn.needed + held > self._size - self._pinned:
            return turn
        deadlocked, self._place_is_held = self._place_is_held and held > 0, True
        return structs.replace(turn, making_way=self._promise(turn.needed), deadlocked=deadlocked)

    def _lacking(self, needed: int) -> int:
        return needed - self.free - self._leaving

    def _promise(self, needed: int) -> tuple[Host, ...]:
        """Returns the hosts to release now. It counts on others only where those are too few."""
        later = self._soon_idle.take(self._lacking(needed) - self._idle.chips)
        self._leaving += sum(each.chips for each in later)
        now = self._idle.take(self._lacking(needed))
        self._leaving += sum(each.chips for each in now)
        self.free -= needed
        return tuple(host for each in now for host in each.view.hosts)


def _worth(holder: Holder) -> tuple[bool, float, str]:
    """Sorts first what is not warm, and has been idle for longest."""
    record = holder.view.record
    return record.warm, max(record.since, record.last_job.logged_until), holder.view.name


# MERGED: Handing out the pools' chips to waking slices, job by job in the order that Slurm started them.
# MERGED: That order is Slurm's, so every process finds the same line, also after the cache is lost.

_Entries = tuple[str, str]  # those of one nodeset in one pool


class Options(Struct, frozen=True):
    """Where a slice can ask for its TPU."""

    room: dict[str, float]  # under max_slices, in each pool that it asks first
    elsewhere: bool  # after those, it has an open place that is in no pool


def serve_line(views: list[SliceView], fleet: Fleet) -> dict[str, Budget]:
    """Fills in `fleet.turns`, and returns what is left. `views` need not cover the pools."""
    if fleet.snapshot.policy.slices is not None:
        views = _pooled_views(fleet) if any(map(_lacks_tpu, views)) else []
    budgets = {pool: _budget(pool, views, fleet) for pool in fleet.snapshot.config.pools}
    promised: Counter[_Entries] = Counter()
    for waiting in _line(views, fleet):
        _serve(waiting, budgets, promised, fleet)
    return budgets


def _budget(pool: str, views: list[SliceView], fleet: Fleet) -> Budget:
    config = fleet.snapshot.config
    held = holders(pool, views, fleet.pools)
    return Budget(config.pools[pool].chips, config.static_chips(pool), fleet.pools.free(pool), held)


def _pooled_views(fleet: Fleet) -> list[SliceView]:
    snapshot = fleet.snapshot
    pooled = {nodeset.name for nodeset in pooled_nodesets(snapshot.config)}
    names = {name for name, slice_ in snapshot.slices.items() if slice_.nodeset.name in pooled}
    policy = structs.replace(snapshot.policy, slices=frozenset(names.union(fleet.pools.held)))
    return build_views(structs.replace(snapshot, policy=policy), fleet.inventory)


def _lacks_tpu(view: SliceView) -> bool:
    """Whether Slurm waits for a slice that may draw on a pool, and has asked for no TPU."""
    if view.slice is None or view.cloud_slice or view.record.tpu.ref:
        return False
    waking = any(h.waking for h in view.hosts) and not any(h.closing for h in view.hosts)
    return waking and any(view.nodeset.pool_order)


def _line(views: list[SliceView], fleet: Fleet) -> list[list[SliceView]]:
    """The slices of each job. Static slices come before them, and those with no job after."""
    places: dict[tuple[int, float, int, str], list[SliceView]] = defaultdict(list)
    for view in views:
        if not _lacks_tpu(view) or fleet.why_not_create(view.nodeset, view.name):
            continue
        if _static(view):
            places[0, 0, 0, view.name].append(view)
        elif job := view.waiting_job:
            started_at = min(p.started_at for p in view.snapshot.slurm.index.components(job.group))
            places[1, started_at, job.group, ""].append(view)
        else:
            places[2, 0, 0, view.name].append(view)
    return [places[key] for key in sorted(places)]


def _serve(
    waiting: list[SliceView], budgets: dict[str, Budget], promised: Counter[_Entries], fleet: Fleet
) -> None:
    """Asks each pool on their capacity lists for all of the job's slices together."""
    options = {view.name: _options(view, fleet) for view in waiting}
    first_taken: tuple[str, list[SliceView]] | None = None
    for pool in dict.fromkeys(pool for each in options.values() for pool in each.room):
        if not (asking := [view for view in waiting if pool in options[view.name].room]):
            continue
        more = Counter((view.nodeset.name, pool) for view in asking)
        rooms = (((v.nodeset.name, pool), options[v.name].room[pool]) for v in asking)
        limited = any(promised[entries] + more[entries] > room for entries, room in rooms)
        turn = Turn(Chips.BARRED, 0) if limited else _ask(asking, pool, budgets[pool], fleet)
        fleet.turns |= {(view.name, pool): turn for view in asking}
        if not turn.passes_on:
            promised += more
            waiting = [view for view in waiting if pool not in options[view.name].room]
        elif turn.chips is Chips.TAKEN:
            first_taken = first_taken or (pool, asking)
    stuck = {v.name for v in waiting if not options[v.name].elsewhere and _others_make_way(v)}
    if first_taken and first_taken[1][0].name in stuck:
        _hold_place(*first_taken, budgets, fleet)


def _ask(asking: list[SliceView], pool: str, budget: Budget, fleet: Fleet) -> Turn:
    first, needed = asking[0], sum(view.nodeset.accelerator.chips for view in asking)
    return budget.ask(needed, _held(first, pool, fleet), _may_wait(first), _static(first))


def _hold_place(
    pool: str, asking: list[SliceView], budgets: dict[str, Budget], fleet: Fleet
) -> None:
    first = asking[0]
    turn = budgets[pool].hold_place(fleet.turns[first.name, pool], _held(first, pool, fleet))
    fleet.turns |= {(view.name, pool): turn for view in asking}


def _options(view: SliceView, fleet: Fleet) -> Options:
    """A slice that already waits on a pool has found no use for its other places."""
    record, waking = view.record, view.record.phase is Phase.WAKING
    refused = {refusal.place for refusal in record.wake.refusals if waking}
    places = (p for p in fleet.open_places(view.nodeset, view.name) if p.key not in refused)
    room: dict[str, float] = {}
    for entry, place in {place.entry: place for place in places}.items():
        if entry.pool:
            left = fleet.limits.room(view.nodeset, place, view.name)
            room[entry.pool] = room.get(entry.pool, 0) + (math.inf if left is None else left)
        elif not waking or record.wait.on is not WaitingOn.POOL:
            return Options(room, elsewhere=True)
    return Options(room, elsewhere=False)


def _held(view: SliceView, pool: str, fleet: Fleet) -> int:
    """The pool's chips that its job has already, on slices that are not static."""
    slices = fleet.job_slices.of(view.waiting_job.group) if view.waiting_job else ()
    return sum(fleet.pools.held_by(each.name, pool) for each in slices if not each.static)


def _others_make_way(view: SliceView) -> bool:
    return view.waiting_job is not None or _static(view)


def _static(view: SliceView) -> bool:
    return view.slice is not None and view.slice.static


def _may_wait(view: SliceView) -> bool:
    """Whether it still waits for chips that are coming. Its later entries must have time too."""
    record = view.record
    waited = view.now - record.wake.asked_at if record.phase is Phase.WAKING else 0
    return _others_make_way(view) and waited < view.timeouts.resume_timeout / 3
