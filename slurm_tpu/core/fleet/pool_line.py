"""Finds the job that is first for a pool's chips, and what it still lacks."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from math import ceil

from slurm_tpu.core.fleet.pools import use_of_pool
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.view import SliceView


class PoolLine:
    """The jobs that wait for one pool's chips. Static slices' chips are left out.

    A nodeset is `bound` to the pool if it has no other capacity. Only its jobs wait in Slurm.
    """

    def __init__(self, pool: str, queue: Queue) -> None:
        self.pool = pool
        self.queue = queue
        self.nodesets = [each for each in queue.snapshot.config.nodesets if pool in each.pool_order]
        self.bound = {each.name: each for each in self.nodesets if each.only_pool == pool}
        self.use = use_of_pool(pool, queue.views, queue.fleet)

    @cached_property
    def first(self) -> list[PendingJob]:
        """Returns the components of the first pending job that could start if it had the chips."""
        tried = set()
        for parts in self.queue.line(self.bound):
            if (requests := tuple(job.request for job in parts)) not in tried:
                tried.add(requests)
                if self._could_start(parts):
                    return parts
        return []

    @cached_property
    def own_slices(self) -> dict[str, list[SliceView]]:
        """Returns the slices in service that the first job may have, by nodeset."""
        return self._slices_of(self.first)

    @cached_property
    def needed(self) -> int:
        """Returns the first job's chips, less those of the static slices that are free for it."""
        static = (view for view in self._unoccupied if view.static)
        return self._chips_of(self.first) - _chips(list(static))

    @cached_property
    def room(self) -> int:
        """Returns the chips that the first job can have now, with those that it may preempt."""
        return self.use.available + sum(self.use.held[group] for group in self._preemptible)

    @property
    def on_busy_slices(self) -> int:
        """Returns the chips that will come to the first job with the slices that it waits for."""
        return max(0, self._chips_of(self.first) - _chips(self._unoccupied))

    @cached_property
    def all_are_licensed(self) -> bool:
        """Returns whether Slurm's count of licenses covers every chip that cannot be had."""
        components = self.queue.snapshot.slurm.index.components
        return not self.use.pinned and all(
            chips <= sum(map(self._licenses_of, components(group)))
            for group, chips in self.use.held.items()
            if group
        )

    @property
    def licenses_suffice(self) -> bool:
        """Returns whether Slurm starts the first job as soon as it has the chips, and no sooner."""
        job = self.first[0]
        return self.all_are_licensed and not job.het_leader and self._licenses_of(job) > 0

    def started_without_chips(self) -> int:
        """Returns the earliest job that has nodes and waits for other jobs' chips, or 0.

        One whose other capacity has failed it counts only if it came before the first in line.
        """
        beyond_held: Counter[int] = Counter()
        started_at = {}
        for nodeset in self.nodesets:
            is_bound = nodeset.name in self.bound
            for view in filter(_awaits_chips, self.queue.members[nodeset.name]):
                job = view.waiting_job
                if job and (is_bound or not self.first or job.group < self.first[0].group):
                    beyond_held[job.group] += 0 if is_bound else nodeset.accelerator.chips
                    started_at[job.group] = job.started_at
        short = (
            (started_at[group], group)
            for group, chips in beyond_held.items()
            if self.use.held[group] + chips <= self.use.size
            if self.use.available < chips or self._has_waited(group)
        )
        return min(short, default=(0, 0))[1]

    def bound_nodesets_of(self, job: PendingJob) -> list[str]:
        return [name for name in self.queue.nodesets_of(job) if name in self.bound]

    @cached_property
    def _preemptible(self) -> set[int]:
        jobs = self.use.jobs.items() if self.first else ()
        return {group for group, job in jobs if self.queue.may_preempt(self.first[0], job)}

    @cached_property
    def _unoccupied(self) -> list[SliceView]:
        """Returns those of the first job's slices that have no job, or one that it may preempt."""
        own = (view for views in self.own_slices.values() for view in views)
        return [v for v in own if all(job.group in self._preemptible for job in v.active_jobs)]

    def _has_waited(self, group: int) -> bool:
        """Returns whether every nodeset was closed for a job whose chips are now being freed."""
        closed = self.queue.snapshot.cache_state.precedence
        return all(n.name in closed and closed[n.name].job == group for n in self.nodesets)

    def _could_start(self, parts: list[PendingJob]) -> bool:
        """Returns whether the job has slices in service, and the pool could ever give it chips."""
        queue = self.queue
        for names in filter(None, map(queue.nodesets_of, parts)):
            if not any(queue.slices_for(parts, name, queue.in_service(name)) for name in names):
                return False
        own = [view for views in self._slices_of(parts).values() for view in views]
        static = _chips([view for view in own if view.static])
        return bool(own) and self._chips_of(parts) - static <= self.use.size

    def _slices_of(self, parts: list[PendingJob]) -> dict[str, list[SliceView]]:
        names = dict.fromkeys(name for job in parts for name in self.bound_nodesets_of(job))
        return {n: self.queue.slices_for(parts, n, self.queue.in_service(n)) for n in names}

    def _chips_of(self, parts: list[PendingJob]) -> int:
        """Returns a job's chips. Its licenses show those of a job that gave no number of nodes."""
        total = 0
        for job in parts:
            types = (self.bound[name].accelerator for name in self.bound_nodesets_of(job))
            least = min((ceil(job.size / each.hosts) * each.chips for each in types), default=0)
            total += max(least, self._licenses_of(job))
        return total

    def _licenses_of(self, job: Job | PendingJob) -> int:
        return dict(job.licenses).get(pools.LICENSE_PREFIX + self.pool, 0)


def pool_lines(queue: Queue) -> Iterator[PoolLine]:
    """Returns the line of each pool that some job may be waiting for."""
    awaited = {
        pool: None
        for each in queue.snapshot.config.nodesets
        for pool in filter(None, each.pool_order)
        if (each.only_pool and each.name in queue.by_nodeset)
        or each.name in queue.snapshot.cache_state.precedence
        or any(map(_awaits_chips, queue.members[each.name]))
    }
    return (PoolLine(pool, queue) for pool in awaited)


def _awaits_chips(view: SliceView) -> bool:
    return view.record.wait.on is WaitingOn.POOL


def _chips(views: list[SliceView]) -> int:
    return sum(view.nodeset.accelerator.chips for view in views)
