"""Resources as the API's JSON, and field masks over it."""

import re
from datetime import datetime, timezone
from typing import Any

import msgspec

from slurm_tpu.sandbox.emulator.catalog import Shape
from slurm_tpu.sandbox.emulator.resources import (
    GONE,
    Node,
    Operation,
    QueuedResource,
    Reservation,
    project_number,
)
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError

Mask = dict[str, "Mask"]  # empty: everything

_TYPE = "type.googleapis.com/google"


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
    """Read an x-goog-fieldmask header. Unlike an update mask, it reaches into repeated fields."""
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
