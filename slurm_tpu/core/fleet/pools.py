"""Hands out the pools' chips to waking slices, and chooses the idle slices that make way.

Jobs are served in the order that Slurm started them, so the line is the same after a lost cache.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.pools import Availability, PoolAnswer, PoolUse
from slurm_tpu.core.model.slices import WaitingOn, pooled_nodesets
from slurm_tpu.core.model.view import SliceView, build_views


class Use(Enum):
    """What a slice that holds a pool's chips is doing with them."""

    BUSY = "busy"  # a job is on it, or waits for it to boot
    IDLE = "idle"  # it can make way now
    SOON_IDLE = "soon_idle"  # it boots with no job, or its job is ending
    LEAVING = "leaving"
    PINNED = "pinned"  # static, kept, an admin's to look at, or its release is stuck


class Holder(Struct, frozen=True):
    view: SliceView
    chips: int
    use: Use


def holders(pool: str, views: Iterable[SliceView], fleet: Fleet) -> list[Holder]:
    """Returns those of the slices that hold chips of the pool."""
    held = fleet.limits.users(fleet.limits.pools[pool])
    return [Holder(view, held[view.name], _use_of(view)) for view in views if view.name in held]


def use_of_pool(pool: str, views: dict[str, SliceView], fleet: Fleet) -> PoolUse:
    config = fleet.snapshot.config
    found = [each for each in _holders_among(pool, views, fleet) if not each.view.static]
    chips = {each.view.name: each.chips for each in found}
    # A slice with no other capacity will have the pool's chips, even if it has yet to ask.
    coming = {
        slice_.name: nodeset.accelerator.chips
        for nodeset in config.nodesets
        if nodeset.only_pool == pool
        for slice_ in fleet.partitions.slices(nodeset.name)
    }
    held: Counter[int] = Counter()
    jobs: dict[int, Job] = {}
    for name, count in (coming | chips).items():
        if (view := views.get(name)) and view.slice and view.wanted and not view.static:
            job = next(iter(view.active_jobs), None)
            jobs |= {job.group: job} if job else {}
            held[job.group if job else 0] += count
    pinned = sum(each.chips for each in found if each.use is Use.PINNED)
    return PoolUse(
        config.pools[pool].chips - config.static_chips(pool) - pinned, pinned, held, jobs
    )


def hand_out_chips(views: list[SliceView], fleet: Fleet) -> dict[str, int]:
    """Fills in the fleet's `pool_answers` and `available_chips`, and returns the free chips.

    `views` need not include every slice of the pools.
    """
    if fleet.snapshot.policy.slices is not None:
        views = _pooled_views(fleet) if any(map(_needs_chips, views)) else []
    by_name, line = {view.name: view for view in views}, _line(views, fleet)
    for pool in fleet.limits.pools if views and not fleet.snapshot.policy.intent else ():
        fleet.available_chips[pool] = use_of_pool(pool, by_name, fleet).available
    asked = {pool for waiting in line for view in waiting for pool in view.nodeset.pool_order}
    budgets = {pool: _Budget(pool, by_name, fleet) for pool in asked if pool}
    promised: Counter[tuple[str, str]] = Counter()  # slices, by nodeset and pool
    for waiting in line:
        with fleet.guard(waiting[0].name):
            _serve(waiting, budgets, promised, fleet)
    free = {pool: int(fleet.limits.room(limit)) for pool, limit in fleet.limits.pools.items()}
    return free | {pool: budget.free for pool, budget in budgets.items()}


class _Releasable:
    """Holds the slices that could make way, by size."""

    def __init__(self, holders: list[Holder]) -> None:
        self.chips = sum(each.chips for each in holders)
        self._by_size: dict[int, list[Holder]] = defaultdict(list)
        for each in sorted(holders, key=_release_order, reverse=True):
            self._by_size[each.chips].append(each)

    def take(self, chips: int) -> list[Holder]:
        """Removes and returns few slices that free just that many chips, or all if too few."""
        chosen = []
        while chips > 0 and self.chips:
            sizes = [size for size, left in self._by_size.items() if left]
            size = min((size for size in sizes if size >= chips), default=max(sizes))
            chosen.append(self._by_size[size].pop())
            chips, self.chips = chips - size, self.chips - size
        return chosen


class _Budget:
    """Tracks what is left of one pool as the jobs in its line are served."""

    def __init__(self, pool: str, views: dict[str, SliceView], fleet: Fleet) -> None:
        limit = fleet.limits.pools[pool]
        held = _holders_among(pool, views, fleet)
        self.free = int(fleet.limits.room(limit))  # negative once leaving chips are promised
        self._size = limit.size
        self._static = fleet.snapshot.config.static_chips(pool)  # whether they are up or not
        self._pinned = sum(each.chips for each in held if each.use is Use.PINNED)
        self._leaving = sum(each.chips for each in held if each.use is Use.LEAVING)
        self._idle = _Releasable([each for each in held if each.use is Use.IDLE])
        self._soon_idle = _Releasable([each for each in held if each.use is Use.SOON_IDLE])
        self._has_waiting_job = False

    def ask(self, needed: int, held: int, may_wait: bool, static: bool) -> PoolAnswer:
        """Promises chips to a job that already has `held`, if they are free or soon can be."""
        if needed + held > (self._size if static else self._size - self._static):
            return PoolAnswer(Availability.POOL_TOO_SMALL, needed + held)
        if needed <= self.free:
            self.free -= needed
            return PoolAnswer(Availability.FREE, needed)
        if may_wait and self._lacking(needed) <= self._idle.chips + self._soon_idle.chips:
            return PoolAnswer(Availability.BEING_FREED, needed, self._promise(needed))
        return PoolAnswer(Availability.IN_USE, needed)

    def reserve(self, answer: PoolAnswer, held: int) -> PoolAnswer:
        """Keeps all chips that fall idle for a waiting job, unless they could never be enough."""
        if answer.needed + held > self._size - self._pinned:
            return answer
        deadlocked, self._has_waiting_job = self._has_waiting_job and held > 0, True
        to_release = self._promise(answer.needed)
        return structs.replace(answer, to_release=to_release, deadlocked=deadlocked)

    def _lacking(self, needed: int) -> int:
        return needed - self.free - self._leaving

    def _promise(self, needed: int) -> tuple[Host, ...]:
        """Returns the idle hosts to release now. Slices that will soon be idle make up the rest."""
        later = self._soon_idle.take(self._lacking(needed) - self._idle.chips)
        self._leaving += sum(each.chips for each in later)
        now = self._idle.take(self._lacking(needed))
        self._leaving += sum(each.chips for each in now)
        self.free -= needed
        return tuple(host for each in now for host in each.view.hosts)


class _Options(Struct, frozen=True):
    """Where one slice can ask for its TPU."""

    room: dict[str, float]  # under max_slices, in each pool that it asks first
    elsewhere: bool  # after those, it has an open place that is in no pool


def _holders_among(pool: str, views: dict[str, SliceView], fleet: Fleet) -> list[Holder]:
    names = fleet.limits.users(fleet.limits.pools[pool])
    return holders(pool, (views[name] for name in names if name in views), fleet)


def _use_of(view: SliceView) -> Use:
    hosts, jobs = view.hosts, view.active_jobs
    ending = bool(jobs) and all(job.state == "COMPLETING" for job in jobs)
    if view.wanted and not ending:
        return Use.BUSY
    if view.slice is None or view.slice.static or view.kept or not view.in_slurm:
        return Use.PINNED
    if view.record.wait.is_stuck:
        return Use.PINNED
    if any(host.closing or host.asleep for host in hosts):
        return Use.LEAVING
    if any(host.marked_by_admin for host in hosts):
        return Use.PINNED
    queued = view.state is TpuState.PENDING
    unsettled = ending or any((host.waking and not queued) or host.rebooting for host in hosts)
    return Use.SOON_IDLE if unsettled else Use.IDLE


def _release_order(holder: Holder) -> tuple[bool, float, str]:
    """Sorts first the slices that are not warm, and among those the longest idle."""
    record = holder.view.record
    return record.warm, max(record.since, record.last_job.logged_until), holder.view.name


def _pooled_views(fleet: Fleet) -> list[SliceView]:
    """Returns a view of every slice that holds a pool's chips or may ask for them."""
    snapshot = fleet.snapshot
    pooled = {nodeset.name for nodeset in pooled_nodesets(snapshot.config)}
    names = {name for name, slice_ in snapshot.slices.items() if slice_.nodeset.name in pooled}
    names.update(*map(fleet.limits.users, fleet.limits.pools.values()))
    policy = structs.replace(snapshot.policy, slices=frozenset(names))
    return build_views(structs.replace(snapshot, policy=policy), fleet.inventory, fleet.guard)


def _needs_chips(view: SliceView) -> bool:
    """Returns whether Slurm waits for a slice that may use a pool, and has asked for no TPU."""
    if view.slice is None or view.cloud_slice or view.record.tpu.ref:
        return False
    waking = any(h.waking for h in view.hosts) and not any(h.closing for h in view.hosts)
    return waking and any(view.nodeset.pool_order)


def _line(views: list[SliceView], fleet: Fleet) -> list[list[SliceView]]:
    """Returns the slices that need chips, grouped by job, in the order in which they are served.

    Static slices come before all jobs, and other slices with no job come last.
    """
    static, jobless, by_job = [], [], defaultdict(list)
    for view in sorted(filter(_needs_chips, views), key=lambda view: view.name):
        if fleet.why_not_create(view.nodeset):
            continue
        if view.static:
            static.append([view])
        elif job := view.waiting_job:
            by_job[job.group].append(view)
        else:
            jobless.append([view])
    components = fleet.snapshot.slurm.index.components
    started = sorted((min(job.started_at for job in components(group)), group) for group in by_job)
    return [*static, *(by_job[group] for _, group in started), *jobless]


def _serve(
    waiting: list[SliceView],
    budgets: dict[str, _Budget],
    promised: Counter[tuple[str, str]],
    fleet: Fleet,
) -> None:
    """Asks each pool on their capacity lists for the chips of all of one job's slices together."""
    options = {view.name: _options(view, fleet) for view in waiting}
    first_full: tuple[str, list[SliceView]] | None = None
    for pool in dict.fromkeys(pool for each in options.values() for pool in each.room):
        if not (asking := [view for view in waiting if pool in options[view.name].room]):
            continue
        first, needed = asking[0], sum(view.nodeset.accelerator.chips for view in asking)
        held = _held_by_job(first, pool, fleet)
        more = Counter((view.nodeset.name, pool) for view in asking)
        rooms = (((v.nodeset.name, pool), options[v.name].room[pool]) for v in asking)
        if any(promised[key] + more[key] > room for key, room in rooms):
            answer = PoolAnswer(Availability.OVER_MAX_SLICES, 0)
        elif not held and _must_leave_pool(first, pool, fleet):
            answer = PoolAnswer(Availability.KEPT_FOR_ANOTHER, needed)
        else:
            answer = budgets[pool].ask(needed, held, _may_wait(first), first.static)
        fleet.pool_answers |= {(view.name, pool): answer for view in asking}
        if answer.chips is Availability.BEING_FREED:
            fleet.awaited_pools.add(pool)
        if answer.granted:
            promised.update(more)
            waiting = [view for view in waiting if pool not in options[view.name].room]
        elif answer.chips is Availability.IN_USE:
            first_full = first_full or (pool, asking)
    stuck = {v.name for v in waiting if not options[v.name].elsewhere and _others_make_way(v)}
    if first_full and first_full[1][0].name in stuck:
        _reserve(*first_full, budgets, fleet)


def _reserve(pool: str, asking: list[SliceView], budgets: dict[str, _Budget], fleet: Fleet) -> None:
    held = _held_by_job(asking[0], pool, fleet)
    answer = budgets[pool].reserve(fleet.pool_answers[asking[0].name, pool], held)
    fleet.pool_answers |= {(view.name, pool): answer for view in asking}


def _options(view: SliceView, fleet: Fleet) -> _Options:
    record = view.record
    # A slice that already waits for a pool has found no use for its places outside the pools.
    waits_for_pool = record.phase is Phase.WAKING and record.wait.on is WaitingOn.POOL
    places = fleet.open_places(view.nodeset, view.name, record)
    room: dict[str, float] = {}
    for entry, slices in fleet.room_by_entry(places, view.name).items():
        if entry.pool:
            room[entry.pool] = room.get(entry.pool, 0) + slices
        elif not waits_for_pool:
            return _Options(room, elsewhere=True)
    return _Options(room, elsewhere=False)


def _held_by_job(view: SliceView, pool: str, fleet: Fleet) -> int:
    """Returns the pool's chips that the slice's job already has, on slices that are not static."""
    held = fleet.limits.users(fleet.limits.pools[pool])
    slices = fleet.job_slices.of(view.waiting_job.group) if view.waiting_job else ()
    return sum(held.get(each.name, 0) for each in slices if not each.static)


def _must_leave_pool(view: SliceView, pool: str, fleet: Fleet) -> bool:
    """Returns whether the slice has other capacity, and the pool's chips are for another job."""
    closure, job = fleet.closed_for_pool.get(view.nodeset.name), view.waiting_job
    if closure is None or closure.pool != pool or (job and job.group == closure.job):
        return False
    return not view.nodeset.only_pool and view.name not in closure.spared


def _others_make_way(view: SliceView) -> bool:
    """Returns whether idle slices are released for this one. They are not for keep_warm."""
    return view.waiting_job is not None or view.static


def _may_wait(view: SliceView) -> bool:
    """Returns whether the slice may wait for chips, and still have time for its later entries."""
    record = view.record
    waited = view.now - record.wake.asked_at if record.phase is Phase.WAKING else 0
    return _others_make_way(view) and waited < view.timeouts.resume_timeout / 3
