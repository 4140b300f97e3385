"""The calls of the Cloud TPU API that we make, in our own types."""

from enum import Enum
from typing import Protocol

from msgspec import Struct

from slurm_tpu.core.model.cloud import BootReport, Fault, Listing, Operation, Order, Ref, TpuState

# MERGED: The Cloud TPU API's resources, in our own types.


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


class TpuCalls(Protocol):
    """Deadlines, retries and errors are as for a `SliceBackend`."""

    def list_tpus(self, project: str, zone: str) -> Listing[Tpu]:
        """The TPUs in the zone, which may be EVERY_ZONE. Raises rather than return only some."""

    def list_queued(self, project: str, zone: str) -> Listing[Queued]: ...

    def get_tpu(self, ref: Ref) -> Tpu | None: ...

    def get_queued(self, ref: Ref) -> Queued | None: ...

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str:
        """Ask for the TPU, through a queued resource of the same id if the entry is queued."""

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, ref: Ref) -> str: ...

    def withdraw(self, ref: Ref) -> str:
        """Delete a queued resource, and its TPU with it."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replace all of a TPU's labels."""

    def boot_reports(self, ref: Ref) -> tuple[BootReport, ...]:
        """The well-formed reports, at most one a worker. One try, with no retries."""

    def accelerator_types(self, project: str, zone: str) -> tuple[str, ...]: ...

    def runtime_versions(self, project: str, zone: str) -> tuple[str, ...]: ...

    def reservation(self, owner: str, zone: str, name: str) -> ReservationInfo: ...

    def close(self) -> None: ...
