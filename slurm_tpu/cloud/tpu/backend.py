"""The SliceBackend on the Cloud TPU API, where a slice is a node, a queued resource, or both."""

from msgspec import structs

from slurm_tpu.cloud.tpu.calls import Queued, QueueState, Tpu, TpuCalls
from slurm_tpu.config.model import can_be_stopped
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import (
    BootReport,
    CloudSlice,
    Deletion,
    Listing,
    Operation,
    Order,
    Ref,
    TpuState,
    UnusedResource,
)

_NODE, _QUEUED_RESOURCE = "node", "queued resource"
# Google takes a queued TPU back by deleting it, and says so only on its queued resource.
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
            return self._api.withdraw(found.ref)  # which takes the node with it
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
    """The slice of a node, with the node's labels, as a queued resource's cannot be changed."""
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
    """Whether it is a single host, created directly, on demand or in a reservation."""
    hosts = labels.host_count(tpu.labels) or len(tpu.addresses)
    tier = labels.tier_of(tpu.labels.get(labels.ENTRY, ""))
    return can_be_stopped(tier, hosts, bool(tpu.queued))
