"""The TPU API as JSON in and JSON out, which the gRPC and REST fronts share."""

import re
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.sandbox.emulator import specs, status, wire
from slurm_tpu.sandbox.emulator.api import Api, Page
from slurm_tpu.sandbox.emulator.resources import Key, Operation
from slurm_tpu.sandbox.emulator.specs import Json

T = TypeVar("T")

_PATH = re.compile(r"projects/([^/]+)/locations/([^/]+)(?:/[a-zA-Z]+/([^/]+))?")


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
        r.key, r.node, wire.camel_case(r.update_mask).split(",")
    ),
    "CreateQueuedResource": lambda api, r, v: api.create_queued(r.key, r.queued_resource, v),
    "DeleteQueuedResource": lambda api, r, _: api.delete_queued(r.key, r.force),
    "GetOperation": lambda api, r, _: api.get_operation(r.key),
}
_READS: dict[str, Callable[[Api, Request, str], Json]] = {
    "GetNode": lambda api, r, _: wire.node_json(api.get_node(r.key)),
    "ListNodes": lambda api, r, _: _page_json("nodes", api.list_nodes(*r.page), wire.node_json),
    "GetQueuedResource": lambda api, r, v: wire.queued_json(api.get_queued(r.key), v),
    "ListQueuedResources": lambda api, r, v: _page_json(
        "queuedResources", api.list_queued(*r.page), lambda queued: wire.queued_json(queued, v)
    ),
    "GetAcceleratorType": lambda api, r, _: wire.accelerator_type_json(
        r.name.rsplit("/", 2)[0], api.get_accelerator_type(r.key)
    ),
    "ListAcceleratorTypes": lambda api, r, _: _page_json(
        "acceleratorTypes",
        api.list_accelerator_types(*r.page),
        lambda shape: wire.accelerator_type_json(r.parent, shape),
    ),
    "ListRuntimeVersions": lambda api, r, _: _page_json(
        "runtimeVersions",
        api.list_runtime_versions(*r.page),
        lambda version: wire.runtime_version_json(r.parent, version),
    ),
    "GetGuestAttributes": lambda api, r, _: {
        "guestAttributes": [
            wire.guest_attributes_json(r.query_path, entry)
            for entry in api.guest_attributes(r.key, r.query_path, r.worker_ids)
        ]
    },
}
METHODS = (*_OPERATIONS, *_READS)


def answer(api: Api, method: str, fields: Json, version: str) -> Json:
    request = specs.parse(fields, Request, strict=False)  # a query string has only text
    request = _with_project_id(api, request)
    if method in _OPERATIONS:
        return wire.operation_json(_OPERATIONS[method](api, request, version), version)
    return _READS[method](api, request, version)


def _with_project_id(api: Api, request: Request) -> Request:
    """The request with project ids for numbers, which callers copy from the names in replies."""

    def translate(path: str) -> str:
        return re.sub(r"(?<=^projects/)\d+(?=/)", lambda n: api.project_ids.get(n[0], n[0]), path)

    name = request.name or str(request.node.get("name", "") if request.update_mask else "")
    return replace(request, name=translate(name), parent=translate(request.parent))


def _page_json(collection: str, page: Page[T], render: Callable[[T], object]) -> Json:
    reply = {
        collection: [render(item) for item in page.items],
        "nextPageToken": page.next_token,
        "unreachable": list(page.unreachable),
    }
    return {name: value for name, value in reply.items() if value}
