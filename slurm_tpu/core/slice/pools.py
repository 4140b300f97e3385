"""Has a waking slice wait for a pool's chips, and has idle slices give theirs up."""

from msgspec import structs

from slurm_tpu.core.fleet.capacity import Place
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.hosts import RELEASING
from slurm_tpu.core.model.pools import Availability, PoolAnswer, of_pools
from slurm_tpu.core.model.slices import Failure, WaitingOn
from slurm_tpu.core.model.step import PoolFull, Step, needs_recheck, wait
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes, requeues, states
from slurm_tpu.core.slice.failing import fail


def await_turn(view: SliceView, fleet: Fleet, place: Place) -> Step | None:
    """Returns the wait for chips that comes before a create in that place, if one does.

    A slice whose last try still counts against the pool needs no answer from the pool.
    """
    pool, chips = place.entry.pool, view.nodeset.accelerator.chips
    if not pool:
        return None
    limit, answer = fleet.limits.pools[pool], fleet.pool_answers.get((view.name, pool))
    may_ask = answer.chips is Availability.FREE if answer else _holds_chips(view, fleet, pool)
    if may_ask and fleet.limits.surely_fits(limit, chips, view.name):
        return None
    return _wait(view, fleet, pool, answer or PoolAnswer(Availability.BEING_FREED, chips))


def full_pool(view: SliceView, fleet: Fleet) -> str:
    """Returns the first pool that would serve the slice once other jobs have ended, if any."""
    return _first_pool(view, fleet, Availability.IN_USE, Availability.KEPT_FOR_ANOTHER)


def is_over_max_slices(view: SliceView, fleet: Fleet) -> bool:
    """Returns whether max_slices keeps the slice's job out of a pool."""
    return bool(_first_pool(view, fleet, Availability.OVER_MAX_SLICES))


def awaited_pool(view: SliceView, fleet: Fleet) -> str:
    """Returns the pool of the slice's TPU, if another slice waits for that pool's chips."""
    held = (pool for pool in sorted(fleet.awaited_pools) if _holds_chips(view, fleet, pool))
    return next(held, "")


def with_no_place(view: SliceView, fleet: Fleet) -> Step | None:
    """Returns the step for a slice that has nowhere to ask, if a pool is the cause."""
    if pool := full_pool(view, fleet):
        return _wait(view, fleet, pool, fleet.pool_answers[view.name, pool])
    pool, job = view.nodeset.only_pool, view.waiting_job
    answer = fleet.pool_answers.get((view.name, pool))
    if job is None or answer is None or answer.chips is not Availability.POOL_TOO_SMALL:
        return None
    size = view.snapshot.config.pools[pool].chips
    static = view.snapshot.config.static_chips(pool)
    cause = f"the job needs {answer.needed} chips, and pool {pool} has {size - static}"
    if static:
        cause += " beside its static slices"
    return requeues.hold(view, job, cause, Failure.CAPACITY)


def _first_pool(view: SliceView, fleet: Fleet, *chips: Availability) -> str:
    answers = ((p, fleet.pool_answers.get((view.name, p))) for p in view.nodeset.pool_order)
    return next((pool for pool, answer in answers if answer and answer.chips in chips), "")


def _holds_chips(view: SliceView, fleet: Fleet, pool: str) -> bool:
    return view.name in fleet.limits.users(fleet.limits.pools[pool])


def _wait(view: SliceView, fleet: Fleet, pool: str, answer: PoolAnswer) -> Step:
    what = f"{answer.needed} chips of pool {pool}"
    if answer.deadlocked:
        cause = f"an earlier job waits for the chips of pool {pool} that this one has"
        return _give_up(view, fleet, cause)
    if states.has_run_out(WaitingOn.POOL, view, fleet):
        return _give_up(view, fleet, f"{what} were not freed in time; `slurm-tpu status` shows why")
    in_use = not answer.granted
    if in_use and _can_wait_in_slurm(view):
        return _give_up(view, fleet, f"other jobs have the chips of pool {pool}")
    why = "other jobs have them" if in_use else "other slices are releasing them"
    step = wait(view, WaitingOn.POOL, f"waiting for {what}: {why}")
    if not answer.to_release:
        return step
    taker = f"job {view.waiting_job.group}" if view.waiting_job else view.name
    cause = f"its chips of pool {pool} go to {taker}"
    actions = node_changes.retire(answer.to_release, f"{RELEASING} {cause}")
    return structs.replace(step, why="idle slices make way", actions=actions, recheck=True)


def _can_wait_in_slurm(view: SliceView) -> bool:
    """Returns whether the slice's job lacks licenses for its chips, and so may run elsewhere."""
    job = view.waiting_job
    if job is None or job.het_leader or not job.requeueable or not view.nodeset.only_pool:
        return False
    return view.has_one_chip(job) or not of_pools(job.licenses)


def _give_up(view: SliceView, fleet: Fleet, cause: str) -> Step:
    cause = f"{cause}; a batch job will try again"
    if view.placement and view.placement.granted:
        step = requeues.fail_wake(view, fleet, cause, Failure.CAPACITY, lasting=False)
    else:
        step = fail(view, cause, Failure.CAPACITY, retry=True)
    pool = view.nodeset.only_pool
    return needs_recheck(step.plus(effects=(PoolFull(pool),) if pool else ()))
