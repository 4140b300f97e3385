"""Jobs that wait in Slurm's queue."""

import re

from msgspec import Struct

# Slurm's Reasons for a job that may not start yet, however many slices are free.
_NOT_ITS_TURN = re.compile(
    r"Dependency|JobHeld|JobHold|Assoc|QOS|Max|Account|Invalid|Licenses|JobArrayTaskLimit"
    r"|Partition(TimeLimit|NodeLimit|Config|Down|Inactive)|BadConstraints|BurstBuffer|Reservation"
    r"|ReqNodeNotAvail, Reserved for maintenance"
)


class PendingJob(Struct, frozen=True):
    """Or one that is COMPLETING, as a requeued job is before it is pending again."""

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

    @property
    def group(self) -> int:
        """The same for all components of a heterogeneous job."""
        return self.het_leader or self.id

    @property
    def may_await_reservation(self) -> bool:
        """Its time may run into a reservation. Slurm says the same of nodes that it passes over."""
        return self.reason.startswith("ReqNodeNotAvail, May be reserved")

    def eligible(self, now: float) -> bool:
        """Whether only free nodes and Slurm's scheduler stand between it and its start."""
        barred = self.completing or self.reservation or _NOT_ITS_TURN.match(self.reason)
        return not barred and self.priority > 0 and 0 < self.eligible_at <= now
