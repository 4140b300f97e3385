"""Which slices each job has, whether it is an ordinary job or a heterogeneous one."""

from collections.abc import Iterable
from functools import cached_property

from slurm_tpu.core.values.jobs import Job
from slurm_tpu.core.values.slices import Slice
from slurm_tpu.core.values.snapshot import Snapshot


class JobSlices:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_group: dict[int, list[Slice]] = {}

    def of(self, group: int) -> list[Slice]:
        """Every slice that the job holds, in all its components, by name."""
        if group not in self._by_group:
            self._by_group[group] = self.held_by(self._snapshot.slurm.index.components(group))
        return self._by_group[group]

    def held_by(self, jobs: Iterable[Job]) -> list[Slice]:
        """Returns the slices that these jobs hold or held, by name."""
        found = (self.with_host(host) for job in jobs for host in job.hosts)
        by_name = {slice_.name: slice_ for slice_ in found if slice_}
        return [by_name[name] for name in sorted(by_name)]

    def with_host(self, host: str) -> Slice | None:
        return self._by_host.get(host)

    @cached_property
    def _by_host(self) -> dict[str, Slice]:
        return {host: slice_ for slice_ in self._snapshot.slices.values() for host in slice_.hosts}
