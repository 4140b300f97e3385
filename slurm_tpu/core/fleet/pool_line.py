"""Finds the job that is first for a pool's chips, and what it still lacks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import ceil

from slurm_tpu.core.fleet.pools import use_of_pool
from slurm_tpu.core.fleet.queue import Parts, Queue
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.view import SliceView

# Seconds for which a job has only just become preemptible. Slurm preempts for a job once a minute.
_JUST_PREEMPTIBLE = 120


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
        closures = queue.snapshot.cache_state.precedence.values()
        self.closed_for = {each.job for each in closures if each.pool == pool and each.job}
        self.promised: dict[str, SliceView] = {}  # the slices of jobs that are ahead of `first`
        self.first = self._find_first()

    @cached_property
    def own_slices(self) -> dict[str, list[SliceView]]:
        """Returns the slices in service that the first job may have, by nodeset."""
        return self._slices_of(self.first)

    @property
    def available(self) -> int:
        """Returns the chips that could be had now, and are promised to no job ahead."""
        return self.use.available - _chips(v for v in self._promised_dynamic if not v.wanted)

    @cached_property
    def needed(self) -> int:
        """Returns the first job's chips, less those of the static slices that are free for it."""
        static = (view for view in self._own if view.static and self._is_unoccupied(view))
        return self._chips_of(self.first) - _chips(static)

    @property
    def room(self) -> int:
        """Returns the chips that the first job can have now, with those that it may preempt."""
        return self.available + self._preemptible

    @cached_property
    def on_busy_slices(self) -> int:
        """Returns the chips that will come to the first job with the slices that it waits for."""
        unoccupied = _chips(filter(self._is_unoccupied, self._own))
        return max(0, min(self._chips_of(self.first), _chips(self._own)) - unoccupied)

    @cached_property
    def overtakers(self) -> list[Job]:
        """Returns the jobs that have just taken the chips which Slurm freed for the first job.

        Its victims end one by one, and Slurm gives the licenses of each to any later job. It then
        preempts those too, without end. The Reason `Resources` shows that it is waiting to do so.
        """
        if not self.first or self.on_busy_slices or not 0 < self._lacking <= self._preemptible:
            return []
        first, now = self.first[0], self.queue.snapshot.now
        if first.reason != "Resources" and not self.is_closed_for_first:
            return []
        found, chips = [], 0
        for job in sorted(self.use.jobs.values(), key=lambda job: (-job.started_at, -job.id)):
            is_new = job.waiting or now - self.queue.preemptible_at(job) <= _JUST_PREEMPTIBLE
            came_later = job.started_at >= first.eligible_at
            can_go = is_new and came_later and job.requeueable and not job.het_leader
            if (can_go or job.state == "COMPLETING") and self.queue.may_preempt(first, job):
                found.append(job)
                if (chips := chips + self.use.held[job.group]) >= self._lacking:
                    return found
        return []

    @property
    def is_closed_for_first(self) -> bool:
        """Returns whether the last pass closed the first job's own nodesets for it."""
        closed = self.queue.snapshot.cache_state.precedence
        return any(closed[n].job == self.first[0].group for n in self.own_slices if n in closed)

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

    def _is_unoccupied(self, view: SliceView) -> bool:
        """Returns whether the slice has no job, or one that the first job may preempt."""
        return self._makes_way(view, self.first)

    @cached_property
    def _preemptible(self) -> int:
        jobs = self.use.jobs.items() if self.first else ()
        groups = (group for group, job in jobs if self.queue.may_preempt(self.first[0], job))
        return sum(self.use.held[group] for group in groups)

    @property
    def _lacking(self) -> int:
        return self.needed - self.available

    @property
    def _own(self) -> list[SliceView]:
        return _all(self.own_slices)

    @property
    def _promised_dynamic(self) -> list[SliceView]:
        return [view for view in self.promised.values() if not view.static]

    def _find_first(self) -> Parts:
        """Returns the first job that could start if it had the chips, and fills in `promised`.

        A job that will lack no chips is promised its slices, so that it hides no later job.
        """
        passed = set()
        for parts in self.queue.line(self.bound):
            if (request := self.queue.request(parts)) in passed:
                continue
            own = self._slices_of(parts)
            if not self._could_start(parts, _all(own)):
                passed.add(request)
            elif self._waits_only_for_a_slice(parts, _all(own)):
                passed.add(request)
                self.promised |= {view.name: view for view in _all(own)}
            elif free := self._starts_at_once_on(parts, own):
                self.promised |= {view.name: view for view in free}
            else:
                return parts
        return []

    def _waits_only_for_a_slice(self, parts: Parts, own: list[SliceView]) -> bool:
        """Returns whether the slices that the job waits for will bring all of its chips."""
        if all(view.static for view in own):
            return True
        if parts[0].het_leader or any(self._makes_way(view, parts) for view in own):
            return False
        return self._chips_of(parts) <= min(view.nodeset.accelerator.chips for view in own)

    def _starts_at_once_on(self, parts: Parts, own: dict[str, list[SliceView]]) -> list[SliceView]:
        """Returns the slices to open for a job that has come before the one they are closed for.

        Opening them all would give later jobs the chips that have been gathered.
        """
        job = parts[0]
        if not self.closed_for or job.group in self.closed_for or job.het_leader or "[" in job.name:
            return []
        if self._chips_of(parts) > self.available or self.queue.lacks_licenses(job):
            return []
        for name, views in own.items():
            free = by_readiness((view for view in views if not view.wanted), job)
            enough = free[: ceil(job.size / self.bound[name].accelerator.hosts)]
            if self.queue.slices_for(parts, name, enough):
                return enough
        return []

    def _makes_way(self, view: SliceView, parts: Parts) -> bool:
        return all(self.queue.may_preempt(parts[0], job) for job in view.active_jobs)

    def _has_waited(self, group: int) -> bool:
        """Returns whether every nodeset was closed for the job, or for a later one.

        The later one may need this job's slices, and each would then wait for the other.
        """
        closed = self.queue.snapshot.cache_state.precedence
        return all(n.name in closed and closed[n.name].job >= group for n in self.nodesets)

    def _could_start(self, parts: Parts, own: list[SliceView]) -> bool:
        """Returns whether the job has slices in service, and the pool could give it chips."""
        queue = self.queue
        for names in filter(None, map(queue.nodesets_of, parts)):
            if not any(queue.slices_for(parts, name, self._unpromised(name)) for name in names):
                return False
        static = _chips(view for view in own if view.static)
        kept = _chips(view for view in self._promised_dynamic if view.wanted)
        return bool(own) and self._chips_of(parts) - static <= self.use.size - kept

    def _slices_of(self, parts: Parts) -> dict[str, list[SliceView]]:
        names = dict.fromkeys(name for job in parts for name in self.bound_nodesets_of(job))
        found = ((n, self.queue.slices_for(parts, n, self._unpromised(n))) for n in names)
        return {name: views for name, views in found if views}

    def _unpromised(self, nodeset: str) -> list[SliceView]:
        return [view for view in self.queue.in_service(nodeset) if view.name not in self.promised]

    def _chips_of(self, parts: Parts) -> int:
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
    """Returns the line of each pool that a nodeset draws on."""
    used = {pool: None for each in queue.snapshot.config.nodesets for pool in each.pool_order}
    return (PoolLine(pool, queue) for pool in used if pool)


def by_readiness(views: Iterable[SliceView], job: PendingJob | None = None) -> list[SliceView]:
    """Returns first the slices that the job names, and then those that it could have soonest."""

    def key(view: SliceView) -> tuple[bool, ...]:
        named = job is not None and not set(view.host_names).isdisjoint(job.required)
        return not named, view.wanted, any(host.closing for host in view.hosts), not is_awake(view)

    return sorted(views, key=key)


def is_awake(view: SliceView) -> bool:
    return not any(host.off or host.closing for host in view.hosts)


def _awaits_chips(view: SliceView) -> bool:
    return view.record.wait.on is WaitingOn.POOL


def _all(by_nodeset: dict[str, list[SliceView]]) -> list[SliceView]:
    return [view for views in by_nodeset.values() for view in views]


def _chips(views: Iterable[SliceView]) -> int:
    return sum(view.nodeset.accelerator.chips for view in views)
