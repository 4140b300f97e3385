"""Handing out the pools' chips to waking slices, job by job in the order that Slurm started them.

That order is Slurm's, so every process finds the same line, also after the cache is lost.
"""

import math
from collections import Counter, defaultdict

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.pool_budget import Budget
from slurm_tpu.core.fleet.pool_holders import holders
from slurm_tpu.core.values.cache_state import Phase
from slurm_tpu.core.values.slices import pooled_nodesets
from slurm_tpu.core.values.states import WaitingOn
from slurm_tpu.core.values.turns import Chips, Turn
from slurm_tpu.core.values.view import SliceView, build_views

_Rungs = tuple[str, str]  # those of one nodeset in one pool


class Options(Struct, frozen=True):
    """Where a slice can ask for its TPU."""

    room: dict[str, float]  # under max_slices, in each pool that it asks first
    elsewhere: bool  # after those, it has an open place that is in no pool


def serve_line(views: list[SliceView], fleet: Fleet) -> dict[str, Budget]:
    """Fills in `fleet.turns`, and returns what is left. `views` need not cover the pools."""
    if fleet.snapshot.policy.slices is not None:
        views = _pooled_views(fleet) if any(map(_lacks_tpu, views)) else []
    budgets = {pool: _budget(pool, views, fleet) for pool in fleet.snapshot.config.pools}
    promised: Counter[_Rungs] = Counter()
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


def _serve(
    waiting: list[SliceView], budgets: dict[str, Budget], promised: Counter[_Rungs], fleet: Fleet
) -> None:
    """Asks each pool on their ladders for all of the job's slices together."""
    options = {view.name: _options(view, fleet) for view in waiting}
    first_taken: tuple[str, list[SliceView]] | None = None
    for pool in dict.fromkeys(pool for each in options.values() for pool in each.room):
        if not (asking := [view for view in waiting if pool in options[view.name].room]):
            continue
        more = Counter((view.nodeset.name, pool) for view in asking)
        rooms = (((v.nodeset.name, pool), options[v.name].room[pool]) for v in asking)
        limited = any(promised[rungs] + more[rungs] > room for rungs, room in rooms)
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
    refused = {refusal.place for refusal in record.refusals if waking}
    places = (p for p in fleet.open_places(view.nodeset, view.name) if p.key not in refused)
    room: dict[str, float] = {}
    for rung, place in {place.rung: place for place in places}.items():
        if rung.pool:
            left = fleet.limits.room(view.nodeset, place, view.name)
            room[rung.pool] = room.get(rung.pool, 0) + (math.inf if left is None else left)
        elif not waking or record.waiting_on is not WaitingOn.POOL:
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
    """Whether it still waits for chips that are coming. Its later rungs must have time too."""
    record = view.record
    waited = view.now - record.asked_at if record.phase is Phase.WAKING else 0
    return _others_make_way(view) and waited < view.timeouts.resume_timeout / 3
