"""The event log's entries. This is its format: add kinds and fields, and rename none."""

from collections.abc import Container
from enum import Enum

from msgspec import Struct

from slurm_tpu.core.model.chips import ChipUse
from slurm_tpu.core.model.slices import WaitingOn


class EventKind(str, Enum):
    # The slice.
    REQUESTED = "requested"
    REFUSED = "refused"  # one place had no capacity; the capacity list goes on
    STAGE = "stage"
    REGISTERED = "registered"  # every host's slurmd has registered, so jobs can run
    FAILED = "failed"
    RELEASING = "releasing"
    RELEASED = "released"
    ORPHANED = "orphaned"
    ADOPTED = "adopted"
    KEPT = "kept"  # for an admin to look at
    WARM = "warm"  # it is woken, or held awake, for keep_warm
    WARM_ENDED = "warm_ended"  # a job has taken it, or it is no longer held
    BENCHED = "benched"
    RETURNED = "returned"
    JOB_STARTED = "job_started"
    JOB_ENDED = "job_ended"
    EARLIER_FREE = "earlier_free"  # an earlier capacity entry has room for it
    EARLIER_FULL = "earlier_full"  # and now has none

    # A job's chips. These change no bill.
    CHIP_USE = "chip_use"  # the summary of one run on one slice, dated at its end
    CHIP_ERROR = "chip_error"
    IDLE_JOB = "idle_job"  # it was warned or cancelled

    # What we asked of the cloud, and a call that went wrong.
    CREATE = "create"
    START = "start"
    STOP = "stop"
    DELETE = "delete"
    WITHDRAW = "withdraw"
    ERROR = "error"

    # What the TPU was then seen to be.
    CREATING = "creating"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    STOPPED = "stopped"
    DELETING = "deleting"
    REPAIRING = "repairing"
    PREEMPTED = "preempted"
    TERMINATED = "terminated"
    BROKEN = "broken"
    UNKNOWN = "unknown"
    GONE = "gone"


OF_CHIPS = frozenset((EventKind.CHIP_USE, EventKind.CHIP_ERROR, EventKind.IDLE_JOB))


class Event(Struct, frozen=True, omit_defaults=True):
    time: float
    slice: str
    event: EventKind
    cause: str = ""
    failure: str = ""  # the value of a Failure, or of a FaultKind
    job: int = 0
    user: str = ""
    account: str = ""
    nodeset: str = ""
    zone: str = ""
    tier: str = ""
    type: str = ""
    hosts: int = 0
    waiting_on: WaitingOn | None = None  # of a STAGE
    pool: str = ""  # that its TPU counts against
    price: float | None = None  # of a chip-hour in its zone and tier, when the event was written
    job_name: str = ""  # 17_3 for an array's task and 17+1 for a component
    started_at: float = 0  # of the run that has ended, or of a failure's time for which logs count
    state: str = ""  # Slurm's, of a job that has ended and was not requeued
    exit: str = ""  # that job's STATUS:SIGNAL
    chips: ChipUse | None = None
    one_chip: bool = False  # the job of a start, an end or a summary has one chip of a shared host
    beside: tuple[int, ...] = ()  # the slice's other jobs; for a start, all that go on running
    earlier_free: bool = False  # as the last EARLIER_FREE or EARLIER_FULL said
    stage: str = ""  # at which a boot has failed, if a host has said

    def is_about(self, jobs: Container[int]) -> bool:
        return self.job in jobs or any(job in jobs for job in self.beside)


class HostLogs(Struct, frozen=True):
    """The ends of a slice's logs after a failure. Jobs can write to them, so none is trusted."""

    time: float
    slice: str
    job: int  # 0 if the failure was no job's
    user: str
    hosts: dict[str, dict[str, str]]  # by host, and then by the log's name
