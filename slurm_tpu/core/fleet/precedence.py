"""Closes slices to new jobs, where a pool's licenses would not give its chips to the right job.

Slurm starts any job for which it has licenses, so small jobs would overtake a large one for ever.
And some jobs hold no licenses for their chips, so Slurm would start more jobs than the pool holds.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from math import ceil

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.pools import use_of_pool
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.cache_state import Precedence
from slurm_tpu.core.model.jobs import LONGEST_REQUEUE_DELAY, Job, PendingJob
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.view import SliceView


class PoolLine:
    """The jobs that wait in Slurm for one pool's chips. Static slices' chips are left out."""

    def __init__(self, pool: str, queue: Queue) -> None:
        config = queue.snapshot.config
        self.pool = pool
        self._queue = queue
        self._users = [each for each in config.nodesets if pool in each.pool_order]
        self._bound = {each.name: each for each in self._users if each.only_pool == pool}
        self._use = use_of_pool(pool, queue.views, queue.fleet)

    @cached_property
    def first(self) -> list[PendingJob]:
        """Returns the components of the first job that could start if it had the chips."""
        tried = set()
        for parts in self._queue.line(self._bound):
            if (requests := tuple(job.request for job in parts)) not in tried:
                tried.add(requests)
                if self._could_start(parts):
                    return parts
        return []

    def closures(self) -> dict[str, Precedence]:
        """Returns what is to be closed, by nodeset."""
        if job := self._started_without_chips() or self._between_tries():
            return {each.name: self._all_but_its_own(job, each) for each in self._users}
        closed = {each.name: self._beyond_chips(each) for each in self._bound.values()}
        if self.first and self._must_protect_first():
            for nodeset in self._users:
                closed[nodeset.name] = self._for_first(nodeset) or closed.get(nodeset.name)
        return {name: each for name, each in closed.items() if each}

    def _started_without_chips(self) -> int:
        """Returns the earliest job that has nodes and waits for other jobs' chips, or 0.

        One whose other capacity has failed it counts only if it came before the first in line.
        """
        beyond_held: Counter[int] = Counter()
        started_at = {}
        for nodeset in self._users:
            is_bound = nodeset.name in self._bound
            for view in filter(_awaits_chips, self._queue.members[nodeset.name]):
                job = view.waiting_job
                if job and (is_bound or not self.first or job.group < self.first[0].group):
                    beyond_held[job.group] += 0 if is_bound else nodeset.accelerator.chips
                    started_at[job.group] = job.started_at
        short = (
            (started_at[group], group)
            for group, chips in beyond_held.items()
            if self._use.available < chips and self._use.held[group] + chips <= self._use.size
        )
        return min(short, default=(0, 0))[1]

    def _between_tries(self) -> int:
        """Returns the job that slices are closed for, if it has just been requeued, or 0."""
        snapshot = self._queue.snapshot
        closed = snapshot.cache_state.precedence.values()
        for group in {each.job for each in closed if each.pool == self.pool}:
            for job in (each for each in snapshot.slurm.index.pending(group) if each.priority):
                # A job with other capacity is never first in line, and will have nodes at once.
                earliest = 0 if self._nodesets_of([job]) else -LONGEST_REQUEUE_DELAY
                if (
                    job.completing
                    or earliest < job.eligible_at - snapshot.now < LONGEST_REQUEUE_DELAY
                ):
                    return group
        return 0

    def _all_but_its_own(self, group: int, nodeset: Nodeset) -> Precedence:
        members = self._queue.members[nodeset.name]
        own = [view for view in members if any(job.group == group for job in view.active_jobs)]
        return self._closure(group, self._static(nodeset) + own)

    def _could_start(self, parts: list[PendingJob]) -> bool:
        """Returns whether the job has slices in service, and the pool could ever give it chips."""
        queue = self._queue
        for names in filter(None, map(queue.nodesets_of, parts)):
            if not any(queue.slices_for(parts, name, queue.in_service(name)) for name in names):
                return False
        own = [name for name in self._nodesets_of(parts) if self._slices_of(parts, name)]
        static = sum(_static_chips(self._slices_of(parts, name)) for name in own)
        return bool(own) and self._chips_of(parts) - static <= self._use.size

    def _must_protect_first(self) -> bool:
        """Returns whether later jobs could take chips that the first job is about to have.

        Once closed, slices stay so until the job starts. They open if it stalls, as our model of
        the queue has then missed some cause of its wait.
        """
        snapshot, group = self._queue.snapshot, self.first[0].group
        cached = snapshot.cache_state
        if any(e.job == group and e.is_late(snapshot.now) for e in cached.first_in_line.values()):
            return False
        if self._needed <= self._room:
            return any(each.job == group for each in cached.precedence.values())
        # Where jobs as large as it leave it no room, it starts as soon as one of those ends.
        as_large = sum(chips for chips in self._use.held.values() if chips >= self._needed)
        return not self._licenses_keep_order or as_large <= self._use.size - self._needed

    def _for_first(self, nodeset: Nodeset) -> Precedence | None:
        """Returns the closure of the nodeset for the first job, if its jobs could overtake that."""
        chips = nodeset.accelerator.chips
        if self._licenses_keep_order and nodeset.name in self._bound and chips >= self._needed:
            return None
        if nodeset.name not in self._nodesets_of(self.first):
            spared = self._static(nodeset)
        elif self.first[0].het_leader:
            spared = self._best_slices(nodeset) if self._needed <= self._room else []
        elif self._needed <= max(chips, self._room) or not self._may_be_overtaken_in(nodeset):
            return None
        else:
            spared = []
        return self._closure(self.first[0].group, spared)

    def _may_be_overtaken_in(self, nodeset: Nodeset) -> bool:
        """Returns whether the first job must give up its own nodeset until it has the chips.

        That delays its start until the next pass, so it needs a smaller job that is waiting, has
        lately started, or would find chips if it came.
        """
        if not self._licenses_keep_order or nodeset.accelerator.chips <= self._room:
            return True
        waiting = self._queue.by_nodeset[nodeset.name]
        since = self.first[0].eligible_at
        started = (job for view in self._queue.members[nodeset.name] for job in view.jobs)
        return any(job.size < self.first[0].size for job in waiting) or any(
            job.started_at > since and len(job.hosts) < self.first[0].size for job in started
        )

    def _best_slices(self, nodeset: Nodeset) -> list[SliceView]:
        """Returns just the slices that the first job needs, with those that are awake first.

        Only backfill starts a heterogeneous job, and only after the later jobs that fit beside it.
        """
        queue, chosen = self._queue, dict[str, SliceView]()
        in_service = {view.name for view in self._slices_of(self.first, nodeset.name)}
        for job in sorted(self.first, key=lambda job: len(queue.allowed(job, nodeset.name))):
            left = [v for v in queue.allowed(job, nodeset.name) if v.name in in_service - {*chosen}]
            left.sort(key=lambda v: (v.wanted, v.name not in job.required, not _is_awake(v)))
            chosen |= {v.name: v for v in left[: ceil(job.size / nodeset.accelerator.hosts)]}
        return list(chosen.values())

    def _beyond_chips(self, nodeset: Nodeset) -> Precedence | None:
        """Returns the closure of the sleeping slices that Slurm could wake with no chips left."""
        waiting = self._queue.by_nodeset.get(nodeset.name, ())
        unlicensed = any(job.het_leader or not pools.of_pools(job.licenses) for job in waiting)
        if not waiting or (self._all_are_licensed and not unlicensed):
            return None
        members = [view for view in self._queue.in_service(nodeset.name) if not view.wanted]
        is_firsts = nodeset.name in self._nodesets_of(self.first)
        wanted = {view.name for view in self._slices_of(self.first, nodeset.name)}
        idle = sum(not view.static and _is_awake(view) and view.name in wanted for view in members)
        count = (
            self._room if is_firsts else self._use.available
        ) // nodeset.accelerator.chips - idle
        asleep = [view for view in members if not view.static and not _is_awake(view)]
        if count >= len(asleep):
            return None
        asleep.sort(key=lambda view: view.name not in wanted)
        spared = self._static(nodeset) + asleep[: max(0, count)]
        return self._closure(0, spared)

    def _static(self, nodeset: Nodeset) -> list[SliceView]:
        return [view for view in self._queue.members[nodeset.name] if view.static]

    def _closure(self, job: int, spared: list[SliceView]) -> Precedence:
        return Precedence(job, self.pool, self._queue.snapshot.now, tuple(v.name for v in spared))

    @cached_property
    def _room(self) -> int:
        """Returns the chips that the first job can have now, with those that it may preempt."""
        jobs = self._use.jobs.items() if self.first else ()
        taken = (group for group, job in jobs if self._queue.may_preempt(self.first[0], job))
        return self._use.available + sum(self._use.held[group] for group in taken)

    @cached_property
    def _needed(self) -> int:
        """Returns the first job's chips, less those of the static slices that are free for it."""
        own = (
            v for name in self._nodesets_of(self.first) for v in self._slices_of(self.first, name)
        )
        return self._chips_of(self.first) - _static_chips([v for v in own if not v.wanted])

    @cached_property
    def _all_are_licensed(self) -> bool:
        """Returns whether Slurm's count of licenses covers every chip that cannot be had."""
        components = self._queue.snapshot.slurm.index.components
        return not self._use.pinned and all(
            chips <= sum(self._licenses_of(job) for job in components(group))
            for group, chips in self._use.held.items()
            if group
        )

    @property
    def _licenses_keep_order(self) -> bool:
        """Returns whether Slurm starts the first job as soon as it has the chips, and no sooner."""
        job = self.first[0]
        return self._all_are_licensed and not job.het_leader and self._licenses_of(job) > 0

    def _licenses_of(self, job: Job | PendingJob) -> int:
        return dict(job.licenses).get(pools.LICENSE_PREFIX + self.pool, 0)

    def _chips_of(self, parts: list[PendingJob]) -> int:
        """Returns a job's chips. Its licenses show those of a job that gave no number of nodes."""
        total = 0
        for job in parts:
            types = (self._bound[name].accelerator for name in self._nodesets_of([job]))
            least = min((ceil(job.size / each.hosts) * each.chips for each in types), default=0)
            total += max(least, self._licenses_of(job))
        return total

    def _nodesets_of(self, parts: list[PendingJob]) -> set[str]:
        return {name for job in parts for name in self._queue.nodesets_of(job)} & {*self._bound}

    def _slices_of(self, parts: list[PendingJob], nodeset: str) -> list[SliceView]:
        return self._queue.slices_for(parts, nodeset, self._queue.in_service(nodeset))


def pool_lines(queue: Queue) -> Iterator[PoolLine]:
    """Returns the line of each pool that some job may be waiting for."""
    awaited = {
        pool: None
        for each in queue.snapshot.config.nodesets
        for pool in filter(None, each.pool_order)
        if (each.only_pool and each.name in queue.by_nodeset)
        or any(map(_awaits_chips, queue.members[each.name]))
        or each.name in queue.snapshot.cache_state.precedence
    }
    return (PoolLine(pool, queue) for pool in awaited)


def _awaits_chips(view: SliceView) -> bool:
    return view.record.wait.on is WaitingOn.POOL


def _is_awake(view: SliceView) -> bool:
    return not any(host.off or host.closing for host in view.hosts)


def _static_chips(views: list[SliceView]) -> int:
    return sum(view.nodeset.accelerator.chips for view in views if view.static)
