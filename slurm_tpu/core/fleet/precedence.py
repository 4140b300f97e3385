"""Closes slices to new jobs, where a pool's licenses would not give its chips to the right job.

Slurm starts any job for which it has licenses, so small jobs would overtake a large one for ever.
And some jobs hold no licenses for their chips, so Slurm would start more jobs than the pool holds.
"""

from math import ceil

from slurm_tpu.core.fleet.pool_line import PoolLine, by_readiness, is_awake
from slurm_tpu.core.model.actions import ChangeJob, JobChange, JobDecision
from slurm_tpu.core.model.cache_state import FirstInLine, Precedence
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
        spared = _other_nodesets(line) | _own_nodesets(line)
        members = line.queue.members
        some = {name: views for name, views in spared.items() if len(views) < len(members[name])}
        closed |= close(line.first[0].group, some)
    return closed


def requeues(line: PoolLine) -> list[JobDecision]:
    """Requeues the first job's overtakers, once no other job can take their place."""
    if not line.overtakers or not line.is_closed_for_first:
        return []
    hosts, first = line.queue.snapshot.slurm.hosts, line.first[0].group
    why = f"it took chips of pool {line.pool} that Slurm had freed for job {first}"
    return [
        JobDecision(job.group, why, (ChangeJob(JobChange.PREEMPT, job.id, name=job.name),))
        for job in line.overtakers
        if job.state == "RUNNING" and all(hosts[name].drained for name in job.hosts)
    ]


def preemptors(line: PoolLine) -> dict[str, FirstInLine]:
    """Times, by pool, the first job's wait for a preemption that Slurm has not begun.

    Slurm can have causes that we do not know. A job that is late waits as if it could not preempt.
    """
    if not line.first:
        return {}
    snapshot, job = line.queue.snapshot, line.first[0]
    last = snapshot.cache_state.preemptors.get(line.pool)
    wait = last if last and last.job == job.group else FirstInLine(job.group, snapshot.now)
    is_waiting = job.awaits_licenses and line.available < line.needed <= line.room
    return {line.pool: wait} if is_waiting or wait.is_late(snapshot.now) else {}


def _between_tries(line: PoolLine) -> int:
    """Returns the job that slices are closed for, if it has just been requeued, or 0."""
    snapshot = line.queue.snapshot
    for group in sorted(line.closed_for):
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
    """Spares as many sleeping slices as there are chips for, where Slurm would wake more.

    This cannot wait for a job to be pending: an srun that is given such a slice fails.
    """
    spared = {}
    for name in line.bound:
        if line.all_are_licensed and name not in line.queue.with_unlicensed_jobs:
            continue
        chips = line.room if name in line.own_slices else line.available
        within = _free_within(line, [name], chips)
        if _sleeping(within) < _sleeping(_free(line, name)):
            spared[name] = _exempt(line, name) + within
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
    if line.needed <= line.available:
        return group in line.closed_for
    if not line.licenses_suffice:
        return True
    # It starts as soon as one job ends, if that job has as many chips as it needs.
    as_large = sum(chips for chips in line.use.held.values() if chips >= line.needed)
    return as_large <= line.use.size - line.needed


def _other_nodesets(line: PoolLine) -> _Spared:
    """Spares the slices that hold, or would take, only chips that the first job does not need."""
    names = [each.name for each in line.nodesets if each.name not in line.own_slices]
    if line.licenses_suffice:
        names = [name for name in names if not (name in line.bound and _fits_one_slice(line, name))]
    spared = {name: _exempt(line, name) for name in names}
    if (spare := line.available + line.on_busy_slices - line.needed) >= 0:
        views = (view for name in names for view in _dynamic(line, name) if view.wanted)
        for view in (*views, *_free_within(line, names, spare)):
            spared[view.nodeset.name].append(view)
    return spared


def _free_within(line: PoolLine, nodesets: list[str], chips: int) -> list[SliceView]:
    """Returns free slices of at most that many chips, and first those that jobs in line can use."""
    queue, chosen = line.queue, list[SliceView]()
    free = {n: views for n in nodesets if (views := _free(line, n)) and _size(views[0]) <= chips}
    for parts in queue.unlike(free):
        for name in sorted(queue.nodesets_for(parts).intersection(free)):
            allowed = by_readiness(queue.slices_for(parts, name, free[name]), parts[0])
            taken = queue.slices_for(parts, name, allowed[: chips // _size(free[name][0])])
            chosen, chips = chosen + taken, chips - sum(map(_size, taken))
            names = {view.name for view in taken}
            free[name] = [view for view in free[name] if view.name not in names]
            if not free[name] or chips < _size(free[name][0]):
                del free[name]
    rest = by_readiness(view for views in free.values() for view in views)
    for view in sorted(rest, key=queue.has_reservation_ahead):
        if _size(view) <= chips:
            chosen.append(view)
            chips -= _size(view)
    return chosen


def _own_nodesets(line: PoolLine) -> _Spared:
    """Closes the first job's own slices while it lacks chips, and Slurm cannot get them for it."""
    has_room = line.needed <= line.room and not line.overtakers
    if line.first[0].het_leader:
        return {
            name: _promised(line, name) + (_just_enough(line, name) if has_room else [])
            for name in line.own_slices
        }
    lacking = () if has_room else (n for n in line.own_slices if not _fits_one_slice(line, n))
    return {name: _promised(line, name) for name in lacking if _may_be_overtaken_in(line, name)}


def _may_be_overtaken_in(line: PoolLine, nodeset: str) -> bool:
    """Returns whether the first job must give up its own nodeset until it has the chips.

    That delays its start until the next pass, so it needs a smaller job that is waiting, has lately
    started, or would find chips if it came.
    """
    if not line.licenses_suffice or line.bound[nodeset].accelerator.chips <= line.available:
        return True
    first, queue = line.first[0], line.queue
    started = (job for view in queue.members[nodeset] for job in view.jobs)
    sizes = [len(job.hosts) for job in started if job.started_at > first.eligible_at]
    sizes += (job.size for parts in queue.unlike([nodeset]) for job in parts)
    return min(sizes) < first.size


def _just_enough(line: PoolLine, nodeset: str) -> list[SliceView]:
    """Returns just the slices that a heterogeneous job needs, with those that are awake first.

    Only backfill starts such a job, and only after the later jobs that fit beside it.
    """
    queue, hosts = line.queue, line.bound[nodeset].accelerator.hosts
    left, chosen = {view.name for view in line.own_slices[nodeset]}, []
    for job in sorted(line.first, key=lambda job: len(queue.allowed(job, nodeset))):
        options = (view for view in queue.allowed(job, nodeset) if view.name in left)
        chosen += by_readiness(options, job)[: ceil(job.size / hosts)]
        left -= {view.name for view in chosen}
    return chosen


def _fits_one_slice(line: PoolLine, nodeset: str) -> bool:
    """Returns whether one of the nodeset's slices has all the chips that the first job needs."""
    return line.needed <= line.bound[nodeset].accelerator.chips


def _sleeping(views: list[SliceView]) -> int:
    return sum(not is_awake(view) for view in views)


def _size(view: SliceView) -> int:
    return view.nodeset.accelerator.chips


def _promised(line: PoolLine, nodeset: str) -> list[SliceView]:
    return [view for view in line.queue.members[nodeset] if view.name in line.promised]


def _exempt(line: PoolLine, nodeset: str) -> list[SliceView]:
    """Returns the slices that take none of the chips which are handed out here."""
    return [v for v in line.queue.members[nodeset] if v.static or v.name in line.promised]


def _dynamic(line: PoolLine, nodeset: str) -> list[SliceView]:
    in_service = line.queue.in_service(nodeset)
    return [view for view in in_service if not view.static and view.name not in line.promised]


def _free(line: PoolLine, nodeset: str) -> list[SliceView]:
    return [view for view in _dynamic(line, nodeset) if not view.wanted]
