"""Our model of Slurm's queue: the nodesets and slices that each pending job may have, and its turn.

A pool's chips are Slurm licenses. Backfill keeps licenses for a large job only if time limits tell
it when they will be free, and soon enough. Otherwise it starts every smaller job that fits, so we
close the smaller nodesets until the large job has started.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet, benched_nodesets
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.cache_state import Precedence
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.pools import License
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView

_LACKS_LICENSES = "Licenses"  # Slurm's Reason


class LicenseLine(Struct, frozen=True):
    """The jobs that wait for one of a pool's licenses."""

    license: License
    jobs: list[PendingJob]  # in Slurm's order; never empty
    busy: list[SliceView]  # the slices that use the license and have a job

    @property
    def needed(self) -> int:
        """Returns how many licenses the first job needs."""
        return dict(self.jobs[0].licenses)[self.license.name]

    @property
    def first_lacks_chips(self) -> bool:
        """Returns whether running jobs must end before the first job can start."""
        return bool(self.busy) and _chips(self.busy) + self.needed > self.license.count


class Queue:
    """Answers questions about the pending jobs. It needs a view of every slice."""

    def __init__(self, snapshot: Snapshot, views: list[SliceView]) -> None:
        self.snapshot = snapshot
        self.pending = snapshot.slurm.pending or ()
        self._members: dict[str, list[SliceView]] = {n.name: [] for n in snapshot.config.nodesets}
        for view in views:
            if view.slice:
                self._members[view.slice.nodeset.name].append(view)
        self._views = views
        self._usable: dict[str, list[SliceView]] = {}

    def nodesets_of(self, job: PendingJob) -> list[str]:
        """Returns the nodesets that the job may run on. Each has a partition of its own name."""
        return [name for name in job.partitions if name in self._members]

    def may_run_elsewhere(self, job: PendingJob) -> bool:
        """Returns whether the job may also run on the site's own nodes."""
        return len(self.nodesets_of(job)) < len(job.partitions)

    def usable(self, nodeset: str) -> list[SliceView]:
        """Returns the nodeset's slices that Slurm could give to a job at this moment."""
        if nodeset not in self._usable:
            free = (v for v in self._members[nodeset] if v.in_slurm and not v.active_jobs)
            self._usable[nodeset] = [view for view in free if all(map(_is_usable, view.hosts))]
        return self._usable[nodeset]

    @cached_property
    def by_nodeset(self) -> dict[str, list[PendingJob]]:
        """Returns the pending jobs of each nodeset that has any, in the config's order."""
        jobs: dict[str, list[PendingJob]] = {name: [] for name in self._members}
        for job in self.pending:
            for name in self.nodesets_of(job):
                jobs[name].append(job)
        return {name: found for name, found in jobs.items() if found}

    def first_in_line(self, nodeset: str) -> list[PendingJob]:
        """Returns the components of the first job that nothing but a lack of nodes holds back."""
        index, now = self.snapshot.slurm.index, self.snapshot.now
        for job in sorted(self.by_nodeset[nodeset], key=lambda job: job.place_in_line):
            if job.group not in self._await_licenses and in_line(job, now):
                parts = index.pending(job.group) if job.het_leader else [job]
                if all(in_line(part, now) for part in parts):
                    return parts
        return []

    @cached_property
    def license_lines(self) -> list[LicenseLine]:
        """Returns the line of each license that some job waits for."""
        waiting = defaultdict(list)
        for job in sorted(self._could_start_with_chips(), key=lambda job: job.place_in_line):
            for name, _ in job.licenses:
                waiting[name].append(job)
        lines = []
        for each in pools.licenses(self.snapshot.config) if waiting else ():
            if jobs := waiting.get(each.name):
                views = (view for nodeset in each.nodesets for view in self._members[nodeset.name])
                lines.append(LicenseLine(each, jobs, [view for view in views if view.wanted]))
        return lines

    @cached_property
    def _await_licenses(self) -> set[int]:
        """Returns the jobs that rightly wait for licenses: for their turn, or for jobs to end."""
        lines = self.license_lines
        firsts = {line.jobs[0].group for line in lines if line.first_lacks_chips}
        return firsts.union(job.group for line in lines for job in line.jobs[1:])

    def _could_start_with_chips(self) -> list[PendingJob]:
        """Returns the pending jobs that could start if their pool had free chips.

        A job that waits for drained or paused nodes must not hold up other jobs.
        """
        snapshot, cached = self.snapshot, self.snapshot.cache_state
        jobs = [job for job in self.pending if job.licenses and in_line(job, snapshot.now)]
        if not jobs:
            return []
        closed = benched_nodesets(cached, snapshot.config) - cached.precedence.keys()
        closed |= snapshot.policy.paused.keys()
        taken = (v for v in self._views if v.kept or any(h.marked_by_admin for h in v.hosts))
        out = {name for view in taken for name in view.host_names}
        serving = {n for n, views in self._members.items() if any(v.name not in out for v in views)}
        serving -= closed
        jobs = [job for job in jobs if out.isdisjoint(job.required)]
        return [job for job in jobs if not serving.isdisjoint(self.nodesets_of(job))]


def in_line(job: PendingJob, now: float) -> bool:
    """Returns whether the job is eligible to start, or would be but for our licenses."""
    if job.reason == _LACKS_LICENSES and job.licenses:
        ours = all(name.startswith(pools.LICENSE_PREFIX) for name, _ in job.licenses)
        return ours and structs.replace(job, reason="None").eligible(now)
    return job.eligible(now)


def nodesets_to_close(queue: Queue, fleet: Fleet) -> dict[str, Precedence]:
    """Returns the nodesets whose small jobs would starve the first job in a pool's line."""
    snapshot, closed = fleet.snapshot, {}
    for line in queue.license_lines:
        first = line.jobs[0]
        names = queue.nodesets_of(first)
        own = (nodeset for nodeset in snapshot.config.nodesets if nodeset.name in names)
        can_start = any(queue.usable(n.name) and not fleet.why_not_create(n) for n in own)
        if can_start and _would_starve(line, snapshot):
            for nodeset in line.license.nodesets:
                if nodeset.name not in names and nodeset.accelerator.chips < line.needed:
                    closed[nodeset.name] = Precedence(first.group, line.license.pool, snapshot.now)
    return closed


def _would_starve(line: LicenseLine, snapshot: Snapshot) -> bool:
    """Returns whether backfill would let smaller jobs overtake the first job for ever."""
    first, spare = line.jobs[0], line.license.count - line.needed
    # Where slices of its own size leave it no room, it starts when one of those is free.
    as_large = (view for view in line.busy if view.nodeset.accelerator.chips >= line.needed)
    if not line.first_lacks_chips or _chips(as_large) > spare:
        return False
    # Its StartTime does not tell, as backfill gives the end of its window when it has no plan.
    horizon = snapshot.now + snapshot.site.backfill_window
    lasting = (v for v in line.busy if any(not 0 < j.ended_at < horizon for j in v.active_jobs))
    # From 24.11 an srun gets any licenses that are free as it is submitted, whatever the plan.
    jobs = (job for view in line.busy for job in view.active_jobs)
    return _chips(lasting) > spare or any(j.group > first.group and not j.requeueable for j in jobs)


def _is_usable(host: Host) -> bool:
    """Returns whether a job could have the host. A host that is off is not meant to respond."""
    if host.plainly_asleep:
        return True
    silent = host.registered and "not_responding" in host.flags
    reserved = not host.flags.isdisjoint(("reserved", "maintenance"))
    busy = host.allocated or host.closing or host.rebooting
    return not (host.down or host.drained or host.marked_by_admin or busy or silent or reserved)


def _chips(views: Iterable[SliceView]) -> int:
    return sum(view.nodeset.accelerator.chips for view in views)
