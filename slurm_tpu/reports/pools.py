"""Who holds each pool's chips just now."""

from collections import Counter
from collections.abc import Collection

from msgspec import Struct

from slurm_tpu.core.fleet.pool_holders import Holder, Use, holders
from slurm_tpu.core.values.states import SliceState
from slurm_tpu.reports import status
from slurm_tpu.reports.partial_snapshot import PartialSnapshot

_NAMED = 6  # holders in one sentence


class HolderRow(Struct, frozen=True):
    slice: str
    chips: int
    busy: bool
    state: SliceState
    job: int | None
    user: str  # of its job, or of the last if it is idle; empty if it is warm or static
    job_name: str = ""  # as squeue shows it


class UserRow(Struct, frozen=True):
    user: str
    busy: int
    idle: int


class PoolRow(Struct, frozen=True):
    pool: str
    chips: int
    busy: int  # on slices that have a job
    idle: int  # on all other TPUs, those that are being deleted too
    free: int
    users: list[UserRow]
    holders: list[HolderRow]
    first_in_line: int | None  # of the jobs that wait in Slurm for its chips


def rows(observed: PartialSnapshot) -> list[PoolRow]:
    return [row(name, observed) for name in observed.snapshot.config.pools]


def drawn_on(nodesets: Collection[str], observed: PartialSnapshot) -> list[PoolRow]:
    chosen = (each for each in observed.snapshot.config.nodesets if each.name in nodesets)
    names = dict.fromkeys(pool for each in chosen for pool in each.pool_order if pool)
    return [row(name, observed) for name in names]


def row(pool: str, observed: PartialSnapshot) -> PoolRow:
    config = observed.snapshot.config
    found = holders(pool, observed.views, observed.fleet.pools)
    held = [_holder_row(each, observed) for each in found]
    held.sort(key=lambda each: (-each.chips, each.slice))
    busy: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for each in held:
        (busy if each.busy else idle)[each.user] += each.chips
    firsts = (line.jobs[0].id for line in observed.license_lines if line.license.pool == pool)
    return PoolRow(
        pool=pool,
        chips=config.pools[pool].chips,
        busy=busy.total(),
        idle=idle.total(),
        free=max(0, observed.fleet.pools.free(pool)),
        users=[UserRow(user, busy[user], idle[user]) for user, _ in (busy + idle).most_common()],
        holders=held,
        first_in_line=next(firsts, None),
    )


def summary(pool: PoolRow) -> str:
    """In words: pool big, 64 chips: 32 busy (ada 32), 8 idle (bob 8), 24 free."""
    busy = _by_user(pool.busy, "busy", {each.user: each.busy for each in pool.users})
    idle = _by_user(pool.idle, "idle", {each.user: each.idle for each in pool.users})
    return f"pool {pool.pool}, {pool.chips} chips: {busy}, {idle}, {pool.free} free"


def who_holds(pool: PoolRow) -> str:
    """In words, the largest holders first."""
    named = [_holder_words(each) for each in pool.holders[:_NAMED]]
    if rest := pool.holders[_NAMED:]:
        named.append(f"{sum(each.chips for each in rest)} on {len(rest)} more slices")
    if pool.first_in_line:
        named.append(f"job {pool.first_in_line} is first in line")
    return "; ".join([f"pool {pool.pool} has {pool.free} of {pool.chips} chips free", *named])


def _holder_row(holder: Holder, observed: PartialSnapshot) -> HolderRow:
    view, told = holder.view, status.row(holder.view, observed)
    nobodys = view.record.warm or (view.slice is not None and view.slice.static)
    user = told.user or ("" if nobodys else view.record.user)
    busy = holder.use is Use.BUSY or told.job is not None
    return HolderRow(view.name, holder.chips, busy, told.state, told.job, user, told.job_name)


def _by_user(total: int, word: str, chips: dict[str, int]) -> str:
    shares = ", ".join(f"{user} {count}" for user, count in chips.items() if user and count)
    return f"{total} {word} ({shares})" if shares else f"{total} {word}"


def _holder_words(holder: HolderRow) -> str:
    doing = f"job {holder.job_name} of {holder.user}" if holder.job else holder.state.value
    return f"{holder.chips} on {holder.slice} ({doing})"
