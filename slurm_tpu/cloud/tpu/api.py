"""Implements `TpuCalls` with Google's gRPC client, and with REST where that client lacks a call.

Every call has the same deadline. A release needs reads, so if reads had less time than a create, a
slow cloud would make TPUs that were never deleted.
"""

# mypy: allow-untyped-calls

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.api_core.gapic_v1 import routing_header
from google.auth.transport.grpc import AuthMetadataPlugin
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport
from google.longrunning import operations_pb2  # type: ignore[import-untyped]
from google.protobuf import json_format
from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.cloud.backend import Call, CloudError, decode_reply, parse_reports
from slurm_tpu.cloud.http import Authorizer, RestClient, grpc_proxy_options, with_retries
from slurm_tpu.cloud.tpu import orders, replies
from slurm_tpu.cloud.tpu.backend import Queued, Tpu
from slurm_tpu.cloud.tpu.orders import location, node_path, queued_path
from slurm_tpu.cloud.tpu.replies import FaultOrigin, Message, sort_fault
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

_SERVICE = "the TPU API"
_PAGE_SIZE = 1000

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # By default gRPC waits up to two minutes before it reconnects after an outage.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Google's front ends accept a ping every 30 s. gRPC sends none while no call is in flight.
    ("grpc.keepalive_time_ms", 30_000),
    # How long the answer to a ping may take. Which key gRPC reads depends on its version.
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    # Otherwise a new channel would share the connection of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
)


class _Operation(Struct):
    name: str


class TpuApi:
    """See `TpuCalls` for what each method promises."""

    def __init__(self, endpoints: Endpoints) -> None:
        authorizer = Authorizer(endpoints)
        self._channel = Channel(authorizer)
        self._rest = RestClient(authorizer, _SERVICE, endpoints.tpu_rest, replies.refusal_fault)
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
        try:
            if orders.api_version(order) != "v2" or order.nodeset.boot_disk_key:
                return self._create_over_rest(order)
            request = _create_request(order)
        except (json_format.ParseError, UnicodeError) as error:
            fault = Fault(FaultKind.INVALID, f"the TPU API cannot take this request: {error}")
            raise CloudError(fault) from error
        method = "create_queued_resource" if order.entry.queued else "create_node"
        return self._change(
            method, request, ("parent", location(order.ref.project, order.ref.zone))
        )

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
            reply = self._channel.call(
                "get_guest_attributes", request, ("name", request.name), CALL_DEADLINE
            )
        except CloudError as error:
            if error.fault.kind is FaultKind.INVALID:  # no host has written a report yet
                return ()
            raise
        entries = (entry.query_value.items for entry in _raw(reply).guest_attributes)
        return parse_reports([items[0].value if items else "" for items in entries])

    def accelerator_types(self, project: str, zone: str) -> tuple[str, ...]:
        request = tpu_v2.ListAcceleratorTypesRequest(parent=location(project, zone))
        return self._list_ids("accelerator_types", request)

    def runtime_versions(self, project: str, zone: str) -> tuple[str, ...]:
        request = tpu_v2.ListRuntimeVersionsRequest(parent=location(project, zone))
        return self._list_ids("runtime_versions", request)

    def close(self) -> None:
        self._channel.close()
        self._rest.close()

    def _create_over_rest(self, order: Order) -> str:
        """Sends what Google's client lacks: v2alpha1's tiers, and a boot disk's key."""
        ref, kind = order.ref, "queuedResource" if order.entry.queued else "node"
        body = orders.queued_body(order) if order.entry.queued else orders.node_body(order)
        path = f"{orders.api_version(order)}/{location(ref.project, ref.zone)}/{kind}s"
        call = Call("POST", path, {f"{kind}Id": ref.name}, body, CALL_DEADLINE, once=True)
        return decode_reply(self._rest.send(call), _Operation, _SERVICE).name

    def _change(self, method: str, request: Any, route: tuple[str, str]) -> str:
        return str(self._channel.call(method, request, route, CALL_DEADLINE).name)

    def _read(self, method: str, request: Any, route: tuple[str, str], fields: str) -> Any:
        return with_retries(lambda: self._read_once(method, request, route, fields))

    def _read_once(self, method: str, request: Any, route: tuple[str, str], fields: str) -> Any:
        """Reads with a field mask, which saves time, or without one if the server refuses it."""
        if self._takes_masks:
            try:
                return self._channel.call(method, request, route, CALL_DEADLINE, fields)
            except CloudError as error:
                if error.fault.kind is not FaultKind.INVALID:
                    raise
        reply = self._channel.call(method, request, route, CALL_DEADLINE)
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


class Channel:
    """The gRPC channel to the API. It connects on first use, and again after a call times out.

    A firewall or a NAT gateway can drop a connection and tell neither end, so a timeout retires the
    connection.
    """

    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer
        self._lock = threading.RLock()
        self._transport: TpuGrpcTransport | None = None
        self._calls_in_flight: Counter[TpuGrpcTransport] = Counter()

    def call(
        self, method: str, request: Any, route: tuple[str, str], timeout: float, fields: str = ""
    ) -> Any:
        """Sends one request through the client's transport, and raises any failure as a CloudError.

        TpuClient itself is not used. It wraps an operation in a future, which unpacks a finished
        operation at once and raises TypeError if Google answers with an unexpected type.
        """
        metadata = [routing_header.to_grpc_metadata([route])]
        if fields:
            metadata.append(("x-goog-fieldmask", fields))
        with self._connected() as transport:
            try:
                return getattr(transport, method)(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._retire(transport)
                code, _ = error.code().value
                raise CloudError(
                    sort_fault(code, FaultOrigin.CALL, error.details() or "")
                ) from error

    def close(self) -> None:
        with self._lock:
            if self._transport:
                self._retire(self._transport)

    @contextmanager
    def _connected(self) -> Iterator[TpuGrpcTransport]:
        """Lends the current transport for one call.

        A retired transport is closed when its last call ends. Closing it sooner would cancel the
        other calls, which may only be slow.
        """
        with self._lock:
            if self._transport is None:
                self._transport = TpuGrpcTransport(channel=self._open_channel())
            transport = self._transport
            self._calls_in_flight[transport] += 1
        try:
            yield transport
        finally:
            with self._lock:
                self._calls_in_flight[transport] -= 1
                self._close_if_unused(transport)

    def _retire(self, transport: TpuGrpcTransport) -> None:
        """Makes later calls use a new transport, unless this one has already been replaced."""
        with self._lock:
            if transport is self._transport:
                self._transport = None
                self._close_if_unused(transport)

    def _close_if_unused(self, transport: TpuGrpcTransport) -> None:
        if transport is not self._transport and not self._calls_in_flight[transport]:
            del self._calls_in_flight[transport]
            transport.close()

    def _open_channel(self) -> grpc.Channel:
        authorizer, endpoints = self._authorizer, self._authorizer.endpoints
        target, proxied = endpoints.tpu_grpc, grpc_proxy_options(endpoints.proxy)
        if endpoints.insecure:
            route = proxied or [("grpc.enable_http_proxy", 0)]
            return grpc.insecure_channel(target, (*_CHANNEL_OPTIONS, *route))
        tokens = AuthMetadataPlugin(authorizer.credentials(), authorizer.token_transport())
        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials(), grpc.metadata_call_credentials(tokens)
        )
        return grpc.secure_channel(target, credentials, (*_CHANNEL_OPTIONS, *proxied))


def _raw(message: Any) -> Message:
    return type(message).pb(message)


def _create_request(order: Order) -> Any:
    """Returns the gRPC request for the order.

    It is built as raw protobuf, and its labels and metadata are copied in directly. The JSON
    parser is slow on maps, and would inspect every character of the startup script.
    """
    parent, name = location(order.ref.project, order.ref.zone), order.ref.name
    bare = replace(order, labels={}, metadata={})
    kind: Any = (
        tpu_v2.CreateQueuedResourceRequest if order.entry.queued else tpu_v2.CreateNodeRequest
    )
    request = kind.pb()(parent=parent)
    if order.entry.queued:
        request.queued_resource_id = name
        queued = json_format.ParseDict(orders.queued_body(bare), request.queued_resource)
        node = queued.tpu.node_spec[0].node
    else:
        request.node_id = name
        node = json_format.ParseDict(orders.node_body(bare), request.node)
    node.labels.update(order.labels)
    node.metadata.update(order.metadata)
    return kind.wrap(request)
