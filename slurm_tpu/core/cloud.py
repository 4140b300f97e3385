"""What the cloud holds and says, in our own types."""

from enum import Enum
from typing import Generic, TypeVar

from msgspec import Struct

from slurm_tpu.config.model import Nodeset, Rung

EVERY_ZONE = "-"
# Seconds after which a backend gives up on a call, which may take effect all the same.
CALL_DEADLINE = 30


class Ref(Struct, frozen=True, order=True):
    """Where a TPU or a queued resource is, and its id."""

    project: str
    zone: str
    name: str


class FaultKind(str, Enum):
    TRANSIENT = "transient"  # the call may have taken effect all the same
    RATE_LIMIT = "rate_limit"
    STOCKOUT = "stockout"
    QUOTA = "quota"
    RESERVATION = "reservation"  # it is full; one that is missing or misnamed is INVALID
    PERMISSION = "permission"
    INVALID = "invalid"
    CONFLICT = "conflict"
    NOT_FOUND = "not_found"


class Fault(Struct, frozen=True):
    kind: FaultKind
    message: str


class TpuState(str, Enum):
    CREATING = "creating"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    STOPPED = "stopped"
    DELETING = "deleting"
    REPAIRING = "repairing"  # also restarting, reimaging and hidden: Google is working on it
    PREEMPTED = "preempted"
    TERMINATED = "terminated"
    BROKEN = "broken"  # a repair failed
    UNKNOWN = "unknown"  # unset, or newer than this code: no reason to act


class Tpu(Struct, frozen=True):
    ref: Ref
    state: TpuState
    accelerator_type: str
    labels: dict[str, str]
    addresses: tuple[str, ...]  # internal, one a host, in worker order
    created_at: float
    queued: bool = False  # made by a queued resource


class QueueState(str, Enum):
    WAITING = "waiting"  # also creating and accepted
    PROVISIONING = "provisioning"  # cannot be deleted
    ACTIVE = "active"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"
    FAILED = "failed"
    DELETING = "deleting"
    UNKNOWN = "unknown"


class Queued(Struct, frozen=True):
    """A queued resource. Ours have the id of the TPU they ask for."""

    ref: Ref
    state: QueueState
    accelerator_type: str
    labels: dict[str, str]  # its node's
    created_at: float
    fault: Fault | None = None  # why it FAILED; one that expired is a STOCKOUT


T = TypeVar("T")


class Listing(Struct, Generic[T], frozen=True):
    items: tuple[T, ...]
    unreachable: tuple[str, ...] = ()  # zones that did not answer


class Operation(Struct, frozen=True):
    done: bool
    fault: Fault | None = None


class Order(Struct, frozen=True):
    """Everything needed to ask for one TPU."""

    ref: Ref
    nodeset: Nodeset
    rung: Rung
    labels: dict[str, str]  # complete: the nodeset's and ours
    metadata: dict[str, str]  # complete too
    expires_in: int = 0  # seconds until the server drops a queued request


class ReservationInfo(Struct, frozen=True):
    status: str
    chips: int | None
    chips_in_use: int | None
    shared_with: tuple[str, ...]  # project ids or numbers


class BootReport(Struct, frozen=True):
    """A worker's own account of its boot. Any user on it can write this."""

    worker: int
    at: float  # the worker's clock
    stage: str  # key, mounts, pull, services, slurmd or done
    error: str = ""  # its last lines, when the stage failed
