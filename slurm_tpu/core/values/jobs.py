"""Jobs as Slurm shows them, with nodes or pending."""

import re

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
    required: tuple[str, ...] = ()  # --nodelist
    excluded: tuple[str, ...] = ()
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
