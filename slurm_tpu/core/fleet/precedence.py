"""Closes slices to new jobs, where a pool's licenses would not give its chips to the right job.

Slurm starts any job for which it has licenses, so small jobs would overtake a large one for ever.
And some jobs hold no licenses for their chips, so Slurm would start more jobs than the pool holds.
"""

from math import ceil

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.pool_line import PoolLine
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.cache_state import Precedence
from slurm_tpu.core.model.jobs import LONGEST_REQUEUE_DELAY
from slurm_tpu.core.model.view import SliceView

# The slices that stay open, for each nodeset that is closed.
_Spared = dict[str, list[SliceView]]


def closures(line: PoolLine) -> dict[str, Precedence]:
    """Returns what is to be closed for the pool, by nodeset."""

    def close(job: int, spared: _Spared) -> dict[str, Precedence]:
        now = line.queue.snapshot.now
        names = {nodeset: tuple(view.name for view in views) for nodeset, views in spared.items()}
        return {nodeset: Precedence(job, line.pool, now, kept) for nodeset, kept in names.items()}

    if group := line.started_without_chips() or _between_tries(line):
        return close(group, _only_for(group, line))
    closed = close(0, _within_chips(line))
    if line.first and _must_protect_first(line):
        closed |= close(line.first[0].group, _other_nodesets(line) | _own_nodesets(line))
    return closed


def _between_tries(line: PoolLine) -> int:
    """Returns the job that slices are closed for, if it has just been requeued, or 0."""
    snapshot = line.queue.snapshot
    for group in {e.job for e in snapshot.cache_state.precedence.values() if e.pool == line.pool}:
        for job in (each for each in snapshot.slurm.index.pending(group) if each.priority):
            # A job with other capacity is never first in line, and will have nodes at once.
            earliest = 0 if line.bound_nodesets_of(job) else -LONGEST_REQUEUE_DELAY
            if job.completing or earliest < job.eligible_at - snapshot.now < LONGEST_REQUEUE_DELAY:
                return group
    return 0


def _only_for(group: int, line: PoolLine) -> _Spared:
    def stays_open(view: SliceView) -> bool:
        return view.static or any(job.group == group for job in view.active_jobs)

    return {n.name: list(filter(stays_open, line.queue.members[n.name])) for n in line.nodesets}


def _within_chips(line: PoolLine) -> _Spared:
    """Spares as many sleeping slices as there are chips for, where Slurm would wake more."""
    spared = {}
    for name, nodeset in line.bound.items():
        waiting = line.queue.by_nodeset.get(name, ())
        unlicensed = any(job.het_leader or not pools.of_pools(job.licenses) for job in waiting)
        if not waiting or (line.all_are_licensed and not unlicensed):
            continue
        firsts = {view.name for view in line.own_slices.get(name, ())}
        free = [v for v in line.queue.in_service(name) if not v.wanted and not v.static]
        free.sort(key=lambda view: (view.name not in firsts, not _is_awake(view)))
        count = max(0, line.room if firsts else line.use.available) // nodeset.accelerator.chips
        if not all(map(_is_awake, free[count:])):
            spared[name] = _static(nodeset, line) + free[:count]
    return spared


def _must_protect_first(line: PoolLine) -> bool:
    """Returns whether later jobs could take chips that the first job is about to have.

    Once closed, slices stay so until the job starts. They open if it stalls, as our model of the
    queue has then missed some cause of its wait.
    """
    snapshot, group = line.queue.snapshot, line.first[0].group
    cached = snapshot.cache_state
    if any(e.job == group and e.is_late(snapshot.now) for e in cached.first_in_line.values()):
        return False
    if line.needed <= line.use.available:
        return any(each.job == group for each in cached.precedence.values())
    if not line.licenses_suffice:
        return True
    # It starts as soon as one job ends, if that job has its slice or as many chips as it needs.
    if line.on_busy_slices and all(_fits_one_slice(line, name) for name in line.own_slices):
        return False
    as_large = sum(chips for chips in line.use.held.values() if chips >= line.needed)
    return as_large <= line.use.size - line.needed


def _other_nodesets(line: PoolLine) -> _Spared:
    """Spares the slices that hold, or would take, only chips that the first job does not need."""
    spare, spared = line.use.available + line.on_busy_slices - line.needed, {}
    others = (each for each in line.nodesets if each.name not in line.own_slices)
    for nodeset in sorted(others, key=lambda each: each.name not in line.queue.by_nodeset):
        name, chips = nodeset.name, nodeset.accelerator.chips
        if line.licenses_suffice and name in line.bound and _fits_one_slice(line, name):
            continue
        spared[name] = _static(nodeset, line)
        if spare >= 0:
            dynamic = [view for view in line.queue.in_service(name) if not view.static]
            free = sorted((v for v in dynamic if not v.wanted), key=lambda v: not _is_awake(v))
            spared[name] += [view for view in dynamic if view.wanted] + free[: spare // chips]
            spare -= chips * len(free[: spare // chips])
    return spared


def _own_nodesets(line: PoolLine) -> _Spared:
    has_room = line.needed <= line.room
    if line.first[0].het_leader:
        return {name: _just_enough(line, name) if has_room else [] for name in line.own_slices}
    lacking = () if has_room else (n for n in line.own_slices if not _fits_one_slice(line, n))
    return {name: [] for name in lacking if _may_be_overtaken_in(line, name)}


def _may_be_overtaken_in(line: PoolLine, nodeset: str) -> bool:
    """Returns whether the first job must give up its own nodeset until it has the chips.

    That delays its start until the next pass, so it needs a smaller job that is waiting, has lately
    started, or would find chips if it came.
    """
    if not line.licenses_suffice or line.bound[nodeset].accelerator.chips <= line.room:
        return True
    first, queue = line.first[0], line.queue
    started = (job for view in queue.members[nodeset] for job in view.jobs)
    sizes = [len(job.hosts) for job in started if job.started_at > first.eligible_at]
    return min(sizes + [job.size for job in queue.by_nodeset[nodeset]]) < first.size


def _just_enough(line: PoolLine, nodeset: str) -> list[SliceView]:
    """Returns just the slices that a heterogeneous job needs, with those that are awake first.

    Only backfill starts such a job, and only after the later jobs that fit beside it.
    """
    queue, hosts = line.queue, line.bound[nodeset].accelerator.hosts
    left, chosen = {view.name for view in line.own_slices[nodeset]}, []
    for job in sorted(line.first, key=lambda job: len(queue.allowed(job, nodeset))):
        options = [view for view in queue.allowed(job, nodeset) if view.name in left]
        options.sort(key=lambda v: (v.name not in job.required, v.wanted, not _is_awake(v)))
        chosen += options[: ceil(job.size / hosts)]
        left -= {view.name for view in chosen}
    return chosen


def _fits_one_slice(line: PoolLine, nodeset: str) -> bool:
    """Returns whether one of the nodeset's slices has all the chips that the first job needs."""
    return line.needed <= line.bound[nodeset].accelerator.chips


def _static(nodeset: Nodeset, line: PoolLine) -> list[SliceView]:
    return [view for view in line.queue.members[nodeset.name] if view.static]


def _is_awake(view: SliceView) -> bool:
    return not any(host.off or host.closing for host in view.hosts)
