"""A waking slice's wait for a pool's chips, and making idle slices give theirs up."""

from msgspec import structs

from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.pools import Chips, Turn
from slurm_tpu.core.model.reasons import RELEASING
from slurm_tpu.core.model.states import Failure, WaitingOn
from slurm_tpu.core.model.step import Step, needs_recheck, wait
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes, requeues, states
from slurm_tpu.core.slice.failing import fail


def await_turn(view: SliceView, fleet: Fleet, place: Place) -> Step | None:
    """The wait that comes before a create in that place, if any does.

    A slice whose last try still counts against the pool has had its turn.
    """
    pool, chips = place.entry.pool, view.nodeset.accelerator.chips
    if not pool:
        return None
    turn, own = fleet.turns.get((view.name, pool)), fleet.pools.held_by(view.name, pool)
    free = fleet.pools.free(pool) + own - fleet.pools.unaccounted(pool, view.name)
    if chips <= free and (turn.chips is Chips.FREE if turn else own):
        return None
    return _wait(view, fleet, pool, turn or Turn(Chips.COMING, chips))


def full_pool(view: SliceView, fleet: Fleet) -> str:
    """The first pool that would serve it once other jobs have ended, if any."""
    turns = ((pool, fleet.turns.get((view.name, pool))) for pool in view.nodeset.pool_order)
    return next((pool for pool, turn in turns if turn and turn.chips is Chips.TAKEN), "")


def awaited_pool(view: SliceView, fleet: Fleet) -> str:
    """The pool that its TPU counts against, if another slice waits for that pool's chips."""
    lacking = {pool for (_, pool), turn in fleet.turns.items() if turn.chips is Chips.COMING}
    return next((pool for pool in sorted(lacking) if fleet.pools.held_by(view.name, pool)), "")


def is_barred(view: SliceView, fleet: Fleet) -> bool:
    """Whether max_slices keeps its job out of a pool."""
    turns = (fleet.turns.get((view.name, pool)) for pool in view.nodeset.pool_order)
    return any(turn and turn.chips is Chips.BARRED for turn in turns)


def with_no_place(view: SliceView, fleet: Fleet) -> Step | None:
    """The step for a slice that has nowhere to ask, if a pool is the cause."""
    if pool := full_pool(view, fleet):
        return _wait(view, fleet, pool, fleet.turns[view.name, pool])
    pool, job = view.nodeset.only_pool, view.waiting_job
    turn = fleet.turns.get((view.name, pool))
    if job is None or turn is None or turn.chips is not Chips.TOO_FEW:
        return None
    size = view.snapshot.config.pools[pool].chips
    static = view.snapshot.config.static_chips(pool)
    cause = f"the job needs {turn.needed} chips, and pool {pool} has {size - static}"
    cause += " beside its static slices" * bool(static)
    return requeues.hold(view, fleet, job, cause, Failure.CAPACITY)


def _wait(view: SliceView, fleet: Fleet, pool: str, turn: Turn) -> Step:
    what = f"{turn.needed} chips of pool {pool}"
    if turn.deadlocked:
        cause = f"an earlier job waits for the chips of pool {pool} that this one has"
        return _give_up(view, fleet, cause)
    if states.has_run_out(WaitingOn.POOL, view, fleet):
        return _give_up(view, fleet, f"{what} were not freed in time; `slurm-tpu status` shows why")
    why = "other jobs have them" if turn.chips is Chips.TAKEN else "other slices are releasing them"
    step = wait(view, WaitingOn.POOL, f"waiting for {what}: {why}")
    if not turn.making_way:
        return step
    taker = f"job {view.waiting_job.group}" if view.waiting_job else view.name
    cause = f"its chips of pool {pool} go to {taker}"
    actions = node_changes.retire(turn.making_way, f"{RELEASING} {cause}")
    return structs.replace(step, why="idle slices make way", actions=actions, recheck=True)


def _give_up(view: SliceView, fleet: Fleet, cause: str) -> Step:
    cause = f"{cause}; a batch job will try again"
    if view.placement and view.placement.granted:
        step = requeues.fail_wake(view, fleet, cause, Failure.CAPACITY, lasting=False)
    else:
        step = fail(view, fleet, cause, Failure.CAPACITY, retry=True)
    return needs_recheck(step)
