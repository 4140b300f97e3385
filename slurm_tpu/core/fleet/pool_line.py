"""Handing out the pools' chips to waking slices, job by job in the order that Slurm started them.

That order is Slurm's, so every process finds the same line, also after the cache is lost.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.pool_holders import Holder, Use, fewest_for, holders
from slurm_tpu.core.values.cache_state import Phase
from slurm_tpu.core.values.hosts import Host
from slurm_tpu.core.values.slices import pooled_nodesets
from slurm_tpu.core.values.states import WaitingOn
from slurm_tpu.core.values.turns import Chips, Turn
from slurm_tpu.core.values.view import SliceView, build_views


class Budget:
    """What is left of one pool for those further down the line."""

    def __init__(self, size: int, static: int, free: int, held: list[Holder]) -> None:
        self.free = free  # less than 0 once leaving chips have been promised
        self.blocked = False  # a job waits for chips that other jobs have
        self._size, self._static = size, static
        self._pinned = sum(each.chips for each in held if each.use is Use.PINNED)
        self._leaving = sum(each.chips for each in held if each.use is Use.LEAVING)
        self._idle = [each for each in held if each.use in (Use.IDLE, Use.SOON_IDLE)]

    def ask(self, needed: int, held: int, may_wait: bool, static: bool) -> Turn:
        """Promises the chips to a job that has `held` of them, if they are free or soon can be."""
        if needed + held > self._size - self._static * (not static):
            return Turn(Chips.TOO_FEW, needed + held)
        if needed <= self.free:
            self.free -= needed
            return Turn(Chips.FREE, needed)
        if may_wait and needed <= self.free + self._leaving + sum(h.chips for h in self._idle):
            return Turn(Chips.COMING, needed, self._promise(needed))
        return Turn(Chips.TAKEN, needed)

    def hold_place(self, turn: Turn, held: int) -> Turn:
        """Keeps all chips that fall idle for a job that waits, unless jobs' ends cannot help it."""
        if turn.needed + held > self._size - self._pinned:
            return turn
        deadlocked, self.blocked = self.blocked and held > 0, True
        return structs.replace(turn, making_way=self._promise(turn.needed), deadlocked=deadlocked)

    def _promise(self, needed: int) -> tuple[Host, ...]:
        chosen = fewest_for(needed - self.free - self._leaving, self._idle)
        names = {each.view.name for each in chosen}
        self._idle = [each for each in self._idle if each.view.name not in names]
        self._leaving += sum(each.chips for each in chosen)
        self.free -= needed
        return tuple(h for each in chosen if each.use is Use.IDLE for h in each.view.hosts)


def serve_line(views: list[SliceView], fleet: Fleet) -> dict[str, Budget]:
    """Fills in `fleet.turns`, and returns what is left. `views` need not cover the pools."""
    if fleet.snapshot.policy.slices is not None:
        views = _pooled_views(fleet) if any(map(_lacks_tpu, views)) else []
    budgets = {pool: _budget(pool, views, fleet) for pool in fleet.snapshot.config.pools}
    for waiting in _line(views, fleet):
        _serve(waiting, budgets, fleet)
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
    if view.slice is None or view.cloud_slice or view.record.ref:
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


def _serve(waiting: list[SliceView], budgets: dict[str, Budget], fleet: Fleet) -> None:
    """Asks each pool on their ladders for all of the job's slices together."""
    options = {view.name: list(_pools_to_ask(view, fleet)) for view in waiting}
    first_taken: tuple[str, list[SliceView]] | None = None
    for pool in dict.fromkeys(pool for pools in options.values() for pool in pools if pool):
        if not (asking := [view for view in waiting if pool in options[view.name]]):
            continue
        needed = sum(view.nodeset.accelerator.chips for view in asking)
        first = asking[0]
        turn = budgets[pool].ask(
            needed, _held(first, pool, fleet), _may_wait(first), _static(first)
        )
        fleet.turns |= {(view.name, pool): turn for view in asking}
        if not turn.passes_on:
            waiting = [view for view in waiting if pool not in options[view.name]]
        elif turn.chips is Chips.TAKEN:
            first_taken = first_taken or (pool, asking)
    stuck = {view.name for view in waiting if "" not in options[view.name] and _is_needed(view)}
    if first_taken and first_taken[1][0].name in stuck:
        pool, asking = first_taken
        turn = fleet.turns[asking[0].name, pool]
        turn = budgets[pool].hold_place(turn, _held(asking[0], pool, fleet))
        fleet.turns |= {(view.name, pool): turn for view in asking}


def _pools_to_ask(view: SliceView, fleet: Fleet) -> Iterator[str]:
    """The pools before its first open place that is in none, which "" then stands for.

    A slice that waits on a pool has found no use for such places.
    """
    record = view.record
    waking = record.phase is Phase.WAKING
    refused = {refusal.place for refusal in record.refusals if waking}
    for place in fleet.open_places(view.nodeset, view.name):
        if place.key in refused:
            continue
        if place.rung.pool:
            yield place.rung.pool
        elif not waking or record.waiting_on is not WaitingOn.POOL:
            yield ""
            return


def _held(view: SliceView, pool: str, fleet: Fleet) -> int:
    """The pool's chips that its job has already, on slices that are not static."""
    slices = fleet.job_slices.of(view.waiting_job.group) if view.waiting_job else ()
    return sum(fleet.pools.held_by(each.name, pool) for each in slices if not each.static)


def _is_needed(view: SliceView) -> bool:
    """Whether other slices make way for it."""
    return view.waiting_job is not None or _static(view)


def _static(view: SliceView) -> bool:
    return view.slice is not None and view.slice.static


def _may_wait(view: SliceView) -> bool:
    """Whether it still waits for chips that are coming. Its later rungs must have time too."""
    record = view.record
    waited = view.now - record.asked_at if record.phase is Phase.WAKING else 0
    return _is_needed(view) and waited < view.timeouts.resume_timeout / 3
