"""Serves the TPU API's calls with JSON in and JSON out, for the gRPC and REST servers alike."""

import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.api import Api, Page
from slurm_tpu.sandbox.emulator.resources import (
    GONE,
    Key,
    Node,
    Operation,
    QueuedResource,
    Reservation,
    project_number,
)
from slurm_tpu.sandbox.emulator.specs import Json, Shape
from slurm_tpu.sandbox.emulator.status import ApiError

Mask = dict[str, "Mask"]  # empty: everything

_TYPE = "type.googleapis.com/google"

T = TypeVar("T")

_PATH = re.compile(r"projects/([^/]+)/locations/([^/]+)(?:/[a-zA-Z]+/([^/]+))?")


def node_json(node: Node) -> Json:
    reply: Json = msgspec.to_builtins(node.spec) | {
        "name": node.key.numbered_path("nodes"),
        "id": str(node.serial),
        "apiVersion": "V2",
        "state": node.state,
        "createTime": _timestamp(node.created_at),
        "acceleratorType": node.shape.name,
        "acceleratorConfig": _config(node.shape),
        "networkEndpoints": [
            {"ipAddress": address, "port": 8470} for vm in node.vms for address in vm.addresses
        ],
    }
    if node.health_description:
        reply["healthDescription"] = node.health_description
    if node.queue:
        reply["queuedResource"] = node.queue.key.numbered_path("queuedResources")
    return reply


def queued_json(queued: QueuedResource, version: str) -> Json:
    state: Json = {"state": queued.state, "stateInitiator": queued.initiator}
    if queued.error and queued.state == "FAILED":
        state["failedData"] = {"error": _status(queued.error)}
    reply: Json = msgspec.to_builtins(queued.spec) | {
        "name": queued.key.numbered_path("queuedResources"),
        "createTime": _timestamp(queued.created_at),
        "state": state,
    }
    if version == "v2":
        reply.pop("provisioningModel", None)
        reply.pop("runDuration", None)
    return reply


def operation_json(operation: Operation, version: str) -> Json:
    target = operation.target
    package = "common" if operation.odd_types else f"tpu.{version}"
    metadata = {
        "@type": f"{_TYPE}.cloud.{package}.OperationMetadata",
        "createTime": _timestamp(operation.created_at),
        "target": target.key.path("nodes" if isinstance(target, Node) else "queuedResources"),
        "verb": operation.verb,
        "apiVersion": version,
    }
    reply: Json = {"name": operation.key.path("operations"), "metadata": metadata, "done": False}
    if operation.ended_at is None:
        return reply
    metadata["endTime"] = _timestamp(operation.ended_at)
    if operation.error:
        return reply | {"done": True, "error": _status(operation.error)}
    return reply | {"done": True, "response": _response(operation, version)}


def accelerator_type_json(parent: str, shape: Shape) -> Json:
    return {
        "name": f"{parent}/acceleratorTypes/{shape.name}",
        "type": shape.name,
        "acceleratorConfigs": [_config(shape)],
    }


def runtime_version_json(parent: str, version: str) -> Json:
    return {"name": f"{parent}/runtimeVersions/{version}", "version": version}


def guest_attributes_json(query: str, attributes: dict[str, str]) -> Json:
    items = [
        dict(zip(("namespace", "key"), path.split("/", 1), strict=True), value=value)
        for path, value in attributes.items()
    ]
    return {"queryPath": query, "queryValue": {"items": items}}


def reservation_json(reservation: Reservation) -> Json:
    consumers = [project_number(project) for project in reservation.consumers]
    aggregate = {"reservedResources": [{"accelerator": {"acceleratorCount": reservation.chips}}]}
    if reservation.in_use:
        aggregate["inUseResources"] = [{"accelerator": {"acceleratorCount": reservation.in_use}}]
    return {
        "kind": "compute#reservation",
        "name": reservation.key.name,
        "status": "READY",
        "specificReservationRequired": reservation.needs_name,
        "shareSettings": {
            "shareType": "SPECIFIC_PROJECTS" if consumers else "LOCAL",
            "projectMap": {number: {"projectId": number} for number in consumers},
        },
        "aggregateReservation": aggregate,
    }


def camel_case(name: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def parse_mask(header: str) -> Mask:
    """Parses an x-goog-fieldmask header. Unlike an update mask, it reaches into repeated fields."""
    mask: Mask = {}
    for path in filter(None, header.split(",")):
        branch = mask
        for name in camel_case(path.strip()).split("."):
            branch = branch.setdefault(name, {})
    return {} if "*" in mask else mask


def masked(value: Any, mask: Mask) -> Any:
    if mask and isinstance(value, list | tuple):
        return [masked(item, mask) for item in value]
    if mask and isinstance(value, dict):
        return {name: masked(value[name], mask[name]) for name in mask if name in value}
    return value


class Request(Struct, rename="camel", frozen=True):
    """The fields of all the API's requests."""

    name: str = ""
    parent: str = ""
    node_id: str = ""
    node: Json = {}
    queued_resource_id: str = ""
    queued_resource: Json = {}
    update_mask: str = ""
    force: bool = False
    page_size: int = 0
    page_token: str = ""
    query_path: str = ""
    worker_ids: list[str] = []

    @property
    def key(self) -> Key:
        path = self.name or self.parent
        if not (match := _PATH.fullmatch(path)):
            raise status.bad_request(f'Malformed name "{path}"')
        return Key(match[1], match[2], match[3] or self.node_id or self.queued_resource_id)

    @property
    def page(self) -> tuple[str, str, int, str]:
        return self.key.project, self.key.zone, self.page_size, self.page_token


_OPERATIONS: dict[str, Callable[[Api, Request, str], Operation]] = {
    "CreateNode": lambda api, r, _: api.create_node(r.key, r.node),
    "StartNode": lambda api, r, _: api.start_node(r.key),
    "StopNode": lambda api, r, _: api.stop_node(r.key),
    "DeleteNode": lambda api, r, _: api.delete_node(r.key),
    "UpdateNode": lambda api, r, _: api.update_node(
        r.key, r.node, camel_case(r.update_mask).split(",")
    ),
    "CreateQueuedResource": lambda api, r, v: api.create_queued(r.key, r.queued_resource, v),
    "DeleteQueuedResource": lambda api, r, _: api.delete_queued(r.key, r.force),
    "GetOperation": lambda api, r, _: api.get_operation(r.key),
}
_READS: dict[str, Callable[[Api, Request, str], Json]] = {
    "GetNode": lambda api, r, _: node_json(api.get_node(r.key)),
    "ListNodes": lambda api, r, _: _page_json("nodes", api.list_nodes(*r.page), node_json),
    "GetQueuedResource": lambda api, r, v: queued_json(api.get_queued(r.key), v),
    "ListQueuedResources": lambda api, r, v: _page_json(
        "queuedResources", api.list_queued(*r.page), lambda queued: queued_json(queued, v)
    ),
    "GetAcceleratorType": lambda api, r, _: accelerator_type_json(
        r.name.rsplit("/", 2)[0], api.get_accelerator_type(r.key)
    ),
    "ListAcceleratorTypes": lambda api, r, _: _page_json(
        "acceleratorTypes",
        api.list_accelerator_types(*r.page),
        lambda shape: accelerator_type_json(r.parent, shape),
    ),
    "ListRuntimeVersions": lambda api, r, _: _page_json(
        "runtimeVersions",
        api.list_runtime_versions(*r.page),
        lambda version: runtime_version_json(r.parent, version),
    ),
    "GetGuestAttributes": lambda api, r, _: {
        "guestAttributes": [
            guest_attributes_json(r.query_path, entry)
            for entry in api.guest_attributes(r.key, r.query_path, r.worker_ids)
        ]
    },
}
METHODS = (*_OPERATIONS, *_READS)


def answer(api: Api, method: str, fields: Json, version: str) -> Json:
    request = specs.parse(fields, Request, strict=False)  # a query string has only text
    request = _with_project_id(api, request)
    if method in _OPERATIONS:
        return operation_json(_OPERATIONS[method](api, request, version), version)
    return _READS[method](api, request, version)


def _page_json(collection: str, page: Page[T], render: Callable[[T], object]) -> Json:
    reply = {
        collection: [render(item) for item in page.items],
        "nextPageToken": page.next_token,
        "unreachable": list(page.unreachable),
    }
    return {name: value for name, value in reply.items() if value}


def _response(operation: Operation, version: str) -> Json:
    target = operation.target
    if operation.verb == "delete" and not operation.odd_types:
        return {"@type": f"{_TYPE}.protobuf.Empty"}
    if isinstance(target, Node):
        kind, body = "Node", node_json(target)
    else:
        kind, body = "QueuedResource", queued_json(target, version)
    if target.state == GONE:
        del body["state"]
    return {"@type": f"{_TYPE}.cloud.tpu.{version}.{kind}", **body}


def _config(shape: Shape) -> Json:
    return {"type": shape.family, "topology": shape.topology}


def _status(error: ApiError) -> Json:
    return {"code": int(error.code), "message": error.message}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _with_project_id(api: Api, request: Request) -> Request:
    """Returns the request with project ids in place of numbers, which callers copy from replies."""

    def translate(path: str) -> str:
        return re.sub(r"(?<=^projects/)\d+(?=/)", lambda n: api.project_ids.get(n[0], n[0]), path)

    name = request.name or str(request.node.get("name", "") if request.update_mask else "")
    return replace(request, name=translate(name), parent=translate(request.parent))
