"""Jobs as Slurm shows them, with nodes or pending."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec import Struct

# Slurm's Reasons for a job that may not start yet, however many slices are free.
_NOT_ITS_TURN = re.compile(
    r"Dependency|JobHeld|JobHold|Assoc|QOS|Max|Account|Invalid|Licenses|JobArrayTaskLimit"
    r"|Partition(TimeLimit|NodeLimit|Config|Down|Inactive)|BadConstraints|BurstBuffer|Reservation"
    r"|ReqNodeNotAvail, Reserved for maintenance"
)


class PendingJob(Struct, frozen=True):
    """A job that is PENDING, or COMPLETING, as a requeued one is before it is pending again."""

    id: int
    partitions: tuple[str, ...]
    priority: int  # 0: held
    eligible_at: float  # 0: not known yet
    reason: str = "None"
    name: str = ""  # as in Job; 17_[4-9] for the tasks of an array that have never started
    completing: bool = False
    het_leader: int = 0
    requeueable: bool = True
    required: Sequence[str] = ()  # --nodelist
    excluded: Sequence[str] = ()
    reservation: str = ""
    licenses: tuple[tuple[str, int], ...] = ()
    comment: str = ""  # AdminComment
    submitted_at: float = 0  # or last requeued
    size: int = 1  # the fewest nodes that it takes

    @property
    def group(self) -> int:
        """The same for all components of a heterogeneous job."""
        return self.het_leader or self.id

    @property
    def squeue_id(self) -> str:
        return self.name or str(self.id)

    @property
    def place_in_line(self) -> tuple[int, float, int]:
        """Sorts jobs as Slurm does. With no priority weights, all have the same priority."""
        return -self.priority, self.submitted_at, self.group

    @property
    def may_await_reservation(self) -> bool:
        """Whether its time may run into a reservation. Slurm says so of nodes it skips, too."""
        return self.reason.startswith("ReqNodeNotAvail, May be reserved")

    def eligible(self, now: float) -> bool:
        """Whether only free nodes and Slurm's scheduler stand between it and its start."""
        barred = self.completing or self.reservation or _NOT_ITS_TURN.match(self.reason)
        return not barred and self.priority > 0 and 0 < self.eligible_at <= now


class QueuedJob(Struct, frozen=True):
    """A job in any state, as `explain` finds it by the id that a user gave."""

    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]


class Job(Struct, frozen=True):
    id: int
    state: str  # as squeue spells it
    user: str
    account: str
    hosts: tuple[str, ...]
    started_at: float
    ended_at: float = 0  # its time limit, while it runs
    het_leader: int = 0
    het_size: int = 0
    requeueable: bool = True
    comment: str = ""  # AdminComment
    name: str = ""  # 17_3 for an array's task and 17+1 for a component; otherwise empty
    unopened: tuple[str, ...] = ()  # its input and output files, if one of them stopped its launch

    @property
    def group(self) -> int:
        """The same for all components of a heterogeneous job."""
        return self.het_leader or self.id

    @property
    def squeue_id(self) -> str:
        return self.name or str(self.id)

    @property
    def waiting(self) -> bool:
        """Whether it has its nodes, and waits for them to boot."""
        return self.state == "CONFIGURING"

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED

    @property
    def running(self) -> bool:
        """Whether it may be using its nodes. Any state that we do not know counts, to be safe."""
        return not self.waiting and not self.finished


_FINISHED = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"  # noqa: SIM905
    " PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED SPECIAL_EXIT REVOKED RESV_DEL_HOLD".split()
)


# MERGED: Finding jobs by host and by group, so that no slice has to search them all.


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
