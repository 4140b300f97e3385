"""The jobs that Slurm holds back for a pool's licenses, and keeping the first from starving.

Backfill keeps licenses for a job only if time limits tell it when they will be free, and soon
enough. Otherwise it starts every smaller job that fits, so their nodesets are closed meanwhile.
"""

from msgspec import Struct, structs

from slurm_tpu.core.values import licenses
from slurm_tpu.core.values.cache_state import Precedence
from slurm_tpu.core.values.jobs import PendingJob
from slurm_tpu.core.values.licenses import License
from slurm_tpu.core.values.snapshot import Snapshot
from slurm_tpu.core.values.view import SliceView

_LACKS_LICENSES = "Licenses"  # Slurm's Reason
_BACKFILL_WINDOW = 24 * 3600  # Slurm's default


class LicenseLine(Struct, frozen=True):
    license: License
    jobs: list[PendingJob]  # by priority; never empty
    in_use: int

    @property
    def needed(self) -> int:
        """By the first job."""
        return dict(self.jobs[0].licenses)[self.license.name]

    @property
    def held_back(self) -> list[PendingJob]:
        """Those that wait for a good reason: for running jobs to end, or for their turn."""
        lacking = self.in_use > 0 and self.in_use + self.needed > self.license.count
        return self.jobs if lacking else self.jobs[1:]


def license_lines(snapshot: Snapshot, views: list[SliceView]) -> list[LicenseLine]:
    """Those that some job stands in. It needs every slice's view, and the pending jobs."""
    ready = [job for job in snapshot.slurm.pending or () if in_line(job, snapshot.now)]
    ready.sort(key=lambda job: job.place_in_line)
    lines = []
    for each in licenses.licenses(snapshot.config):
        if jobs := [job for job in ready if each.name in dict(job.licenses)]:
            names = {nodeset.name for nodeset in each.nodesets}
            busy = (v for v in views if v.slice and v.nodeset.name in names and v.wanted)
            lines.append(LicenseLine(each, jobs, sum(v.nodeset.accelerator.chips for v in busy)))
    return lines


def in_line(job: PendingJob, now: float) -> bool:
    """Whether it is eligible, or would be but for our licenses."""
    ours = job.licenses and all(name.startswith(licenses.PREFIX) for name, _ in job.licenses)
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
    first = line.jobs[0]
    planned = snapshot.now < first.planned_at <= snapshot.now + _BACKFILL_WINDOW
    return first in line.held_back and line.needed <= line.license.count and not planned
