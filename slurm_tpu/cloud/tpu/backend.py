"""Implements `SliceBackend` on the Cloud TPU API. A slice is a node, a queued resource, or both."""

from enum import Enum
from typing import Protocol

from msgspec import Struct, structs

from slurm_tpu.config.model import can_be_stopped
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import (
    ENTRY_LABEL,
    BootReport,
    CloudSlice,
    Deletion,
    Fault,
    Listing,
    Operation,
    Order,
    Ref,
    TpuState,
    UnusedResource,
)

_NODE, _QUEUED_RESOURCE = "node", "queued resource"


class Tpu(Struct, frozen=True):
    ref: Ref
    state: TpuState
    accelerator_type: str
    labels: dict[str, str]
    addresses: tuple[str, ...]  # internal, one for each host, in worker order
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
    """A queued resource. Those that we create have the same id as the TPU that they ask for."""

    ref: Ref
    state: QueueState
    accelerator_type: str
    labels: dict[str, str]  # those of the node that it asks for
    created_at: float
    fault: Fault | None = None  # why it FAILED; expiry counts as a STOCKOUT


class TpuCalls(Protocol):
    """The calls that we make to the TPU API, with a `SliceBackend`'s deadlines and errors."""

    def list_tpus(self, project: str, zone: str) -> Listing[Tpu]:
        """Lists the TPUs in the zone, which may be EVERY_ZONE, from every page."""

    def list_queued(self, project: str, zone: str) -> Listing[Queued]: ...

    def get_tpu(self, ref: Ref) -> Tpu | None: ...

    def get_queued(self, ref: Ref) -> Queued | None: ...

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str:
        """Asks for the TPU, through a queued resource of the same id if the entry is queued."""

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, ref: Ref) -> str: ...

    def withdraw(self, ref: Ref) -> str:
        """Deletes a queued resource, and its TPU with it."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replaces all of a TPU's labels."""

    def boot_reports(self, ref: Ref) -> tuple[BootReport, ...]:
        """Returns the well-formed boot reports, at most one for each worker. It never retries."""

    def accelerator_types(self, project: str, zone: str) -> tuple[str, ...]: ...

    def runtime_versions(self, project: str, zone: str) -> tuple[str, ...]: ...

    def close(self) -> None: ...


# Google takes back a queued TPU by deleting its node. Only its queued resource shows that.
_REVOKED = (QueueState.FAILED, QueueState.SUSPENDING, QueueState.SUSPENDED)
_DELETIONS = {
    QueueState.PROVISIONING: Deletion.NOT_YET,
    QueueState.SUSPENDING: Deletion.UNDER_WAY,
    QueueState.DELETING: Deletion.UNDER_WAY,
}


class TpuBackend:
    """See `SliceBackend` for what each method promises."""

    def __init__(self, api: TpuCalls) -> None:
        self._api = api

    def list_slices(self, project: str, zone: str, queued: bool = True) -> Listing[CloudSlice]:
        tpus = self._api.list_tpus(project, zone)
        requests = self._api.list_queued(project, zone) if queued else Listing[Queued](())
        by_ref = {request.ref: request for request in requests.items}
        with_hosts = [_of_tpu(tpu, by_ref.pop(tpu.ref, None)) for tpu in tpus.items]
        slices = (*with_hosts, *map(_of_request, by_ref.values()))
        return Listing(slices, tuple(dict.fromkeys(tpus.unreachable + requests.unreachable)))

    def get_slice(self, ref: Ref, queued: bool = True) -> CloudSlice | None:
        tpu = self._api.get_tpu(ref)
        request = self._api.get_queued(ref) if queued or (tpu and tpu.queued) else None
        if tpu:
            return _of_tpu(tpu, request)
        return _of_request(request) if request else None

    def addresses(self, found: CloudSlice) -> tuple[str, ...]:
        return found.addresses

    def get_operation(self, name: str) -> Operation:
        return self._api.get_operation(name)

    def create(self, order: Order) -> str:
        return self._api.create(order)

    def start(self, ref: Ref) -> str:
        return self._api.start(ref)

    def stop(self, ref: Ref) -> str:
        return self._api.stop(ref)

    def delete(self, found: CloudSlice) -> str:
        if _QUEUED_RESOURCE in found.parts:
            return self._api.withdraw(found.ref)  # this deletes the node too
        return self._api.delete(found.ref)

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        return self._api.relabel(ref, labels)

    def boot_reports(self, found: CloudSlice) -> tuple[BootReport, ...]:
        return self._api.boot_reports(found.ref)

    def list_unused(self, project: str) -> tuple[UnusedResource, ...]:
        return ()

    def delete_unused(self, unused: UnusedResource) -> str:
        raise AssertionError("slices share nothing on this API")

    def close(self) -> None:
        self._api.close()


def _of_tpu(tpu: Tpu, request: Queued | None) -> CloudSlice:
    """Returns the slice of a node. It has the node's labels, as a queued resource's are fixed."""
    found = CloudSlice(
        ref=tpu.ref,
        state=tpu.state,
        accelerator_type=tpu.accelerator_type,
        labels=tpu.labels,
        created_at=tpu.created_at,
        addresses=tpu.addresses,
        queued=tpu.queued,
        can_stop=_can_stop(tpu),
        deletion=Deletion.UNDER_WAY if tpu.state is TpuState.DELETING else Deletion.POSSIBLE,
        api_state=tpu.state.value,
        parts=(_NODE,),
    )
    if request is None:
        return found
    same_owner = request.labels.get(labels.OWNER) == tpu.labels.get(labels.OWNER)
    return _with_request(found, request) if tpu.queued or same_owner else found


def _of_request(request: Queued) -> CloudSlice:
    found = CloudSlice(
        ref=request.ref,
        state=TpuState.PENDING if request.state is QueueState.WAITING else TpuState.PARTIAL,
        accelerator_type=request.accelerator_type,
        labels=request.labels,
        created_at=request.created_at,
        api_state=f"queue:{request.state.value}",
    )
    return _with_request(found, request)


def _with_request(found: CloudSlice, request: Queued) -> CloudSlice:
    return structs.replace(
        found,
        queued=True,
        revoked=request.state in _REVOKED,
        fault=request.fault,
        can_stop=False,
        deletion=_DELETIONS.get(request.state, found.deletion),
        parts=(*found.parts, _QUEUED_RESOURCE),
    )


def _can_stop(tpu: Tpu) -> bool:
    """Returns whether the TPU is a single host, not queued, and on demand or in a reservation."""
    hosts = labels.host_count(tpu.labels) or len(tpu.addresses)
    tier = labels.tier_of(tpu.labels.get(ENTRY_LABEL, ""))
    return can_be_stopped(tier, hosts, tpu.queued)
