"""The jobs that Slurm holds back for a pool's licenses, and keeping the first from starving.

Backfill keeps licenses for a job only if time limits tell it when they will be free, and soon
enough. Otherwise it starts every smaller job that fits, so their nodesets are closed meanwhile.
"""

from collections.abc import Iterable

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import benched_nodesets
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.cache_state import Precedence
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.pools import License
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.view import SliceView

_LACKS_LICENSES = "Licenses"  # Slurm's Reason


class LicenseLine(Struct, frozen=True):
    license: License
    jobs: list[PendingJob]  # in Slurm's order; never empty
    busy: list[SliceView]  # the slices that have a job

    @property
    def needed(self) -> int:
        """By the first job."""
        return dict(self.jobs[0].licenses)[self.license.name]

    @property
    def held_back(self) -> list[PendingJob]:
        """Those that wait for a good reason: for running jobs to end, or for their turn."""
        lacking = self.busy and _chips(self.busy) + self.needed > self.license.count
        return self.jobs if lacking else self.jobs[1:]


def license_lines(snapshot: Snapshot, views: list[SliceView]) -> list[LicenseLine]:
    """Those that some job stands in. It needs every slice's view, and the pending jobs."""
    ready = [job for job in snapshot.slurm.pending or () if in_line(job, snapshot.now)]
    ready = _with_nodes([job for job in ready if job.licenses], snapshot, views)
    ready.sort(key=lambda job: job.place_in_line)
    lines = []
    for each in pools.licenses(snapshot.config):
        if jobs := [job for job in ready if each.name in dict(job.licenses)]:
            names = {nodeset.name for nodeset in each.nodesets}
            busy = (v for v in views if v.slice and v.nodeset.name in names and v.wanted)
            lines.append(LicenseLine(each, jobs, list(busy)))
    return lines


def _with_nodes(
    jobs: list[PendingJob], snapshot: Snapshot, views: list[SliceView]
) -> list[PendingJob]:
    """Those that chips would let run. One for drained or paused nodes must hold up no other."""
    cached = snapshot.cache_state
    closed = benched_nodesets(cached, snapshot.config) - cached.precedence.keys()
    closed |= snapshot.policy.paused.keys()
    out = {
        name
        for view in (views if jobs else ())
        if view.kept or any(host.marked_by_admin for host in view.hosts)
        for name in view.host_names
    }
    nodesets = {v.nodeset.name for v in views if v.slice and v.name not in out} - closed
    return [j for j in jobs if not nodesets.isdisjoint(j.partitions) and out.isdisjoint(j.required)]


def in_line(job: PendingJob, now: float) -> bool:
    """Whether it is eligible, or would be but for our licenses."""
    ours = job.licenses and all(name.startswith(pools.LICENSE_PREFIX) for name, _ in job.licenses)
    if ours and job.reason == _LACKS_LICENSES:
        return structs.replace(job, reason="None").eligible(now)
    return job.eligible(now)


def precedence(
    lines: list[LicenseLine], servable: set[str], snapshot: Snapshot
) -> dict[str, Precedence]:
    """The nodesets to close. `servable`: those that have a slice for a job, and are not paused."""
    closed: dict[str, Precedence] = {}
    for line in lines:
        first = line.jobs[0]
        if not servable.isdisjoint(first.partitions) and _would_starve(line, snapshot):
            closed |= {
                nodeset.name: Precedence(first.group, line.license.pool, snapshot.now)
                for nodeset in line.license.nodesets
                if nodeset.name not in first.partitions and nodeset.accelerator.chips < line.needed
            }
    return closed


def _would_starve(line: LicenseLine, snapshot: Snapshot) -> bool:
    first, spare = line.jobs[0], line.license.count - line.needed
    # Where slices of its own size leave it no room, it starts when one of those is free.
    as_large = (view for view in line.busy if view.nodeset.accelerator.chips >= line.needed)
    if first not in line.held_back or _chips(as_large) > spare:
        return False
    # Its StartTime does not tell, as backfill gives the end of its window when it has no plan.
    horizon = snapshot.now + snapshot.site.backfill_window
    lasting = (v for v in line.busy if any(not 0 < j.ended_at < horizon for j in v.active_jobs))
    # From 24.11 an srun gets any licenses that are free as it is submitted, whatever the plan.
    jobs = (job for view in line.busy for job in view.active_jobs)
    return _chips(lasting) > spare or any(j.group > first.group and not j.requeueable for j in jobs)


def _chips(views: Iterable[SliceView]) -> int:
    return sum(view.nodeset.accelerator.chips for view in views)
