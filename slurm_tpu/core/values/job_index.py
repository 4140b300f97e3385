"""Finding jobs by host and by group, so that no slice has to search them all."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from slurm_tpu.core.values.jobs import Job, PendingJob


class JobIndex:
    """A group is a job with all of its components. An ordinary job is a group of one."""

    def __init__(self, jobs: tuple[Job, ...], pending: tuple[PendingJob, ...]) -> None:
        self._jobs = jobs
        self._pending = pending

    def on_hosts(self, names: Iterable[str]) -> tuple[Job, ...]:
        """The jobs that have, or lately had, any of the hosts."""
        return tuple(
            {job.id: job for name in names for job in self._by_host.get(name, ())}.values()
        )

    def group_of(self, job_id: int) -> int:
        return self._groups.get(job_id, job_id)

    def components(self, group: int) -> list[Job]:
        """Those that have nodes and have not finished."""
        return self._unfinished.get(group, [])

    def alive(self, group: int) -> bool:
        """Whether some component has nodes, and is not about to give them up."""
        return any(job.state != "COMPLETING" for job in self.components(group))

    def pending(self, group: int) -> list[PendingJob]:
        return self._pending_by_group.get(group, [])

    def wholly_pending(self, group: int) -> bool:
        """Whether it is pending, and no component has started again or has ended for good."""
        return group in self._pending_by_group and group not in self._with_others

    def lost_a_component(self, group: int) -> bool:
        """Whether Slurm has failed or requeued one. A missing one may only have been forgotten."""
        return group in self._broken

    def awaited(self, partition: str) -> bool:
        """Whether some job is pending for the partition."""
        return partition in self._awaited

    @cached_property
    def _by_host(self) -> dict[str, list[Job]]:
        index = defaultdict(list)
        for job in self._jobs:
            for host in job.hosts:
                index[host].append(job)
        return index

    @cached_property
    def _groups(self) -> dict[int, int]:
        """Components are numbered from their leader, so those that Slurm has forgotten count."""
        sizes = {job.het_leader: job.het_size for job in self._jobs if job.het_leader}
        known = {leader + n: leader for leader, size in sizes.items() for n in range(size)}
        return known | {job.id: job.group for job in self._pending}

    @cached_property
    def _unfinished(self) -> dict[int, list[Job]]:
        index = defaultdict(list)
        for job in self._jobs:
            if not job.finished:
                index[job.group].append(job)
        return index

    @cached_property
    def _pending_by_group(self) -> dict[int, list[PendingJob]]:
        index = defaultdict(list)
        for job in self._pending:
            index[job.group].append(job)
        return index

    @cached_property
    def _with_others(self) -> set[int]:
        pending = {job.id for job in self._pending}
        return {job.group for job in self._jobs if job.id not in pending}

    @cached_property
    def _broken(self) -> set[int]:
        with_nodes = {job.id for job in self._jobs if not job.finished}
        requeued = (job for job in self._pending if not job.completing and job.id not in with_nodes)
        failed = {job.group for job in self._jobs if job.state == "NODE_FAIL"}
        return failed.union(job.group for job in requeued)

    @cached_property
    def _awaited(self) -> set[str]:
        return {name for job in self._pending for name in job.partitions}
