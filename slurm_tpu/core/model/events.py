"""The event log's entries. This is its format: add kinds and fields, and rename none."""

from enum import Enum

from msgspec import Struct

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
