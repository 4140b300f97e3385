"""`TpuCalls`, through Google's client.

Every call has the same deadline. A release needs reads, so if they had less time than a create,
a slow cloud would make TPUs that were never deleted.
"""

from collections.abc import Iterator
from typing import Any

import tenacity
from google.cloud import tpu_v2
from google.longrunning import operations_pb2  # type: ignore[import-untyped]
from google.protobuf import json_format
from msgspec.structs import replace

from slurm_tpu.cloud import boot_reports
from slurm_tpu.cloud.backend import CloudError, is_transient
from slurm_tpu.cloud.tpu import orders, replies
from slurm_tpu.cloud.tpu.calls import Queued, ReservationInfo, Tpu
from slurm_tpu.cloud.tpu.channel import Link
from slurm_tpu.cloud.tpu.orders import location, node_path, queued_path
from slurm_tpu.cloud.tpu.replies import Message
from slurm_tpu.cloud.tpu.rest import Rest
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import (
    CALL_DEADLINE,
    BootReport,
    Fault,
    FaultKind,
    Listing,
    Operation,
    Order,
    Ref,
)
from slurm_tpu.worker.protocol import REPORT_ATTRIBUTE

# No new try begins later than this. The engine will ask again on its next turn.
_RETRY_FOR = 5.0
_PAGE_SIZE = 1000


_retried = tenacity.retry(
    retry=tenacity.retry_if_exception(is_transient),
    wait=tenacity.wait_exponential(multiplier=0.1, max=1.5) + tenacity.wait_random(0, 0.2),
    stop=tenacity.stop_before_delay(_RETRY_FOR),
    reraise=True,
)


class TpuApi:
    """See `TpuCalls` for what each method promises."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._link = Link(endpoints)
        self._rest = Rest(endpoints, self._link)
        self._takes_masks = True

    def list_tpus(self, project: str, zone: str) -> Listing[Tpu]:
        request = tpu_v2.ListNodesRequest(parent=location(project, zone))
        nodes = self._list("nodes", request, replies.NODE_FIELDS)
        return Listing(tuple(replies.to_tpu(project, n) for n in nodes.items), nodes.unreachable)

    def list_queued(self, project: str, zone: str) -> Listing[Queued]:
        request = tpu_v2.ListQueuedResourcesRequest(parent=location(project, zone))
        found = self._list("queued_resources", request, replies.QUEUED_FIELDS)
        return Listing(tuple(replies.to_queued(project, q) for q in found.items), found.unreachable)

    def get_tpu(self, ref: Ref) -> Tpu | None:
        request = tpu_v2.GetNodeRequest(name=node_path(ref))
        node = self._get("get_node", request, replies.NODE_FIELDS)
        return None if node is None else replies.to_tpu(ref.project, node)

    def get_queued(self, ref: Ref) -> Queued | None:
        request = tpu_v2.GetQueuedResourceRequest(name=queued_path(ref))
        queued = self._get("get_queued_resource", request, replies.QUEUED_FIELDS)
        return None if queued is None else replies.to_queued(ref.project, queued)

    def get_operation(self, name: str) -> Operation:
        request = operations_pb2.GetOperationRequest(name=name)
        reply = self._read("get_operation", request, ("name", name), "done,error")
        return replies.to_operation(reply)

    def create(self, order: Order) -> str:
        if order.entry.queued and orders.api_version(order) != "v2":
            return self._rest.create_queued(order, CALL_DEADLINE)
        method = "create_queued_resource" if order.entry.queued else "create_node"
        try:
            request = _create_request(order)
        except (json_format.ParseError, UnicodeError) as error:
            fault = Fault(FaultKind.INVALID, f"the TPU API cannot take this request: {error}")
            raise CloudError(fault) from error
        return self._change(method, request, ("parent", request.parent))

    def start(self, ref: Ref) -> str:
        request = tpu_v2.StartNodeRequest(name=node_path(ref))
        return self._change("start_node", request, ("name", request.name))

    def stop(self, ref: Ref) -> str:
        request = tpu_v2.StopNodeRequest(name=node_path(ref))
        return self._change("stop_node", request, ("name", request.name))

    def delete(self, ref: Ref) -> str:
        request = tpu_v2.DeleteNodeRequest(name=node_path(ref))
        return self._change("delete_node", request, ("name", request.name))

    def withdraw(self, ref: Ref) -> str:
        request = tpu_v2.DeleteQueuedResourceRequest(name=queued_path(ref), force=True)
        return self._change("delete_queued_resource", request, ("name", request.name))

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        node = tpu_v2.Node(name=node_path(ref), labels=labels)
        request = tpu_v2.UpdateNodeRequest(node=node, update_mask={"paths": ["labels"]})
        return self._change("update_node", request, ("node.name", node.name))

    def boot_reports(self, ref: Ref) -> tuple[BootReport, ...]:
        request = tpu_v2.GetGuestAttributesRequest(name=node_path(ref), query_path=REPORT_ATTRIBUTE)
        try:
            reply = self._link.call(
                "get_guest_attributes", request, ("name", request.name), CALL_DEADLINE
            )
        except CloudError as error:
            if error.fault.kind is FaultKind.INVALID:  # how the API says that none is written yet
                return ()
            raise
        entries = (entry.query_value.items for entry in _raw(reply).guest_attributes)
        return boot_reports.parse_reports([items[0].value if items else "" for items in entries])

    def accelerator_types(self, project: str, zone: str) -> tuple[str, ...]:
        request = tpu_v2.ListAcceleratorTypesRequest(parent=location(project, zone))
        return self._list_ids("accelerator_types", request)

    def runtime_versions(self, project: str, zone: str) -> tuple[str, ...]:
        request = tpu_v2.ListRuntimeVersionsRequest(parent=location(project, zone))
        return self._list_ids("runtime_versions", request)

    @_retried
    def reservation(self, owner: str, zone: str, name: str) -> ReservationInfo:
        return self._rest.reservation(owner, zone, name, CALL_DEADLINE)

    def close(self) -> None:
        self._link.close()

    def _change(self, method: str, request: Any, route: tuple[str, str]) -> str:
        return str(self._link.call(method, request, route, CALL_DEADLINE).name)

    @_retried
    def _read(self, method: str, request: Any, route: tuple[str, str], fields: str) -> Any:
        """Read with a field mask, or without if the server refuses it: it only saves time."""
        if self._takes_masks:
            try:
                return self._link.call(method, request, route, CALL_DEADLINE, fields)
            except CloudError as error:
                if error.fault.kind is not FaultKind.INVALID:
                    raise
        reply = self._link.call(method, request, route, CALL_DEADLINE)
        self._takes_masks = False
        return reply

    def _get(self, method: str, request: Any, fields: tuple[str, ...]) -> Message | None:
        try:
            return _raw(self._read(method, request, ("name", request.name), ",".join(fields)))
        except CloudError as error:
            if error.fault.kind is FaultKind.NOT_FOUND:
                return None
            raise

    def _list(self, collection: str, request: Any, fields: tuple[str, ...]) -> Listing[Message]:
        items: list[Message] = []
        unreachable: dict[str, None] = {}
        for page in self._pages(collection, request, fields):
            items.extend(getattr(page, collection))
            # A location comes as a bare zone or as a path.
            unreachable |= dict.fromkeys(each.rpartition("/")[2] for each in page.unreachable)
        return Listing(tuple(items), tuple(unreachable))

    def _list_ids(self, collection: str, request: Any) -> tuple[str, ...]:
        listing = self._list(collection, request, ("name",))
        if listing.unreachable:
            zones = ", ".join(listing.unreachable)
            raise CloudError(Fault(FaultKind.TRANSIENT, f"no answer from {zones}"))
        return tuple(item.name.rpartition("/")[2] for item in listing.items)

    def _pages(self, collection: str, request: Any, fields: tuple[str, ...]) -> Iterator[Message]:
        mask = ",".join(("next_page_token", "unreachable", *(f"{collection}.{f}" for f in fields)))
        route = ("parent", request.parent)
        request.page_size = _PAGE_SIZE
        while True:
            page = _raw(self._read(f"list_{collection}", request, route, mask))
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _raw(message: Any) -> Message:
    return type(message).pb(message)


def _create_request(order: Order) -> Any:
    parent, name = location(order.ref.project, order.ref.zone), order.ref.name
    # The JSON parser inspects every character, so the startup script goes around it.
    bare = replace(order, metadata={})
    request: Any
    if order.entry.queued:
        request = tpu_v2.CreateQueuedResourceRequest(parent=parent, queued_resource_id=name)
        queued = json_format.ParseDict(orders.queued_body(bare), _raw(request).queued_resource)
        node = queued.tpu.node_spec[0].node
    else:
        request = tpu_v2.CreateNodeRequest(parent=parent, node_id=name)
        node = json_format.ParseDict(orders.node_body(bare), _raw(request).node)
    node.metadata.update(order.metadata)
    return request
