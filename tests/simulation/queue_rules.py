"""What must hold of Slurm's queue in every history: no job starves, and the site's do not wait."""

from tests.simulation.rules import require
from tests.support.own_site import CPU_NODE


def cpu_jobs_that_can_start(world):
    if world.slurm.nodes[CPU_NODE].job or world.host(CPU_NODE).failed_by_job:
        return []
    jobs = world.slurm.all_jobs.values()
    return [
        j
        for j in jobs
        if j.partition == "cpu"
        and j.state == "PENDING"
        and not j.licenses
        and j.eligible_at <= world.clock()
    ]


def the_sites_jobs_do_not_wait(world, could_start):
    """Slurm's scheduler has run once since `could_start` was taken."""
    waits = could_start and all(job in cpu_jobs_that_can_start(world) for job in could_start)
    require(not waits, "the site's jobs are not delayed by ours")


class Stream:
    """Small jobs whose ends do not coincide, so that no pool or shared host empties by itself."""

    def __init__(self, slurm, one_chip):
        self._slurm = slurm
        self._one_chip = one_chip
        self.jobs = []

    def top_up(self):
        # We drain no host that waits for a reboot, as Slurm would keep the drain afterwards.
        if any(host.rebooting for host in self._slurm.hosts().values()):
            return
        while sum(job.state == "PENDING" for job in self.jobs) < 3:
            seconds = 100 + 83 * (len(self.jobs) % 2)
            self.jobs.append(self._slurm.submit("one", seconds, one_chip=self._one_chip))

    def cancel(self):
        for job in self.jobs:
            self._slurm.cancel(job.id)
