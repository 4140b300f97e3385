"""The Cloud TPU API's resources, in our own types."""

from enum import Enum

from msgspec import Struct

from slurm_tpu.core.values.cloud import (
    Fault,
    Ref,
    TpuState,
)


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


class ReservationInfo(Struct, frozen=True):
    status: str
    chips: int | None
    chips_in_use: int | None
    shared_with: tuple[str, ...]  # project ids or numbers
