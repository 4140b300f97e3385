"""Has Slurm requeue the batch jobs whose launch it lost as slurmctld stopped.

A slurmctld that stops kills our waiting prolog, takes that for its end, and marks the job RUNNING
with nothing left to send the script. Slurm finds such a job when its host next registers, which
it asks for only every half hour. We ask sooner. Slurm alone decides, from the host's own answer.
"""

import logging
from collections.abc import Callable

from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import Slurm

log = logging.getLogger(__name__)

# Seconds that slurmctld is assumed to have taken to load its jobs, if we did not see it start.
_LOADING = 20
# After this many seconds Slurm has had every node register by itself.
_EVERY_NODE_HAS_REGISTERED = 3600


class LostLaunches:
    """Has the hosts of running batch scripts register once after each start of slurmctld."""

    def __init__(self, check_lease: Callable[[], None]) -> None:
        self._check_lease = check_lease
        self._started_at: float | None = None  # slurmctld's, as last seen
        self._serving_since: float | None = None  # None once its jobs have been checked

    def check(self, slurm: Slurm, snapshot: Snapshot, now: float) -> list[str]:
        """Checks the jobs if that is due, and returns the errors. A failed try is repeated."""
        try:
            startup = slurm.startup()
            self._note_start(startup.at, now)
            if self._serving_since is None or now < self._serving_since + startup.launch_grace:
                return []
            errors = _register(slurm, _tpu_jobs(snapshot), self._serving_since, self._check_lease)
        except SlurmError as error:
            return [str(error)]
        if not errors:
            self._serving_since = None
        return errors

    def _note_start(self, started_at: float, now: float) -> None:
        """Notes since when slurmctld has been serving, if it has started anew.

        A backup that takes over shows an old start time, so a change counts from when it is seen.
        """
        if self._started_at is None and now - started_at < _EVERY_NODE_HAS_REGISTERED:
            self._serving_since = min(now, started_at + _LOADING)
        elif self._started_at not in (None, started_at):
            self._serving_since = now
        self._started_at = started_at


def _register(
    slurm: Slurm, jobs: set[int], started_by: float, check_lease: Callable[[], None]
) -> list[str]:
    """Has the batch hosts of those jobs register again, and returns Slurm's refusals.

    It undrains them: on a node that is not drained, that does nothing but ask it to register.
    """
    found = slurm.batch_hosts(started_by) if jobs else {}
    names = {host for job, host in found.items() if job in jobs}
    hosts = slurm.hosts(names) if names else {}
    in_service = tuple(
        name
        for name, host in hosts.items()
        if name in names and host.open and "not_responding" not in host.flags
    )
    if not in_service:
        return []
    log.info("slurmctld has restarted; asking %d hosts for their batch jobs", len(in_service))
    return slurm.apply([ChangeNodes(NodeChange.UNDRAIN, in_service)], check_lease)


def _tpu_jobs(snapshot: Snapshot) -> set[int]:
    """Returns the jobs that run on TPUs. A heterogeneous one is named by its first component."""
    hosts = (host for each in snapshot.slices.values() for host in each.hosts)
    return {job.group for job in snapshot.slurm.index.on_hosts(hosts) if job.running}
