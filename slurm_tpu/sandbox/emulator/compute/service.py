"""Compute Engine's REST calls, as JSON in and JSON out, with faults, rates and request ids."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.api import Api, select_attributes
from slurm_tpu.sandbox.emulator.compute import errors, listing, wire
from slurm_tpu.sandbox.emulator.compute.resources import ComputeOperation
from slurm_tpu.sandbox.emulator.faults import Rule
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError

_PATH = re.compile(
    r"projects/(?P<project>[^/]+)/(?P<scope>aggregated|global|zones|regions)"
    r"(?:(?<=s)/(?P<place>[^/]+))?/(?P<collection>\w+)"
    r"(?:/(?P<name>(?:family/)?[^/]+)(?:/(?P<verb>\w+))?)?"
)
_ROUTES = {
    "GET instances": "ListInstances",
    "POST instances": "CreateInstance",
    "GET instances/*": "GetInstance",
    "DELETE instances/*": "DeleteInstance",
    "POST instances/*/setLabels": "UpdateLabels",
    "GET instances/*/getGuestAttributes": "GetInstanceAttributes",
    "GET instanceGroupManagers": "ListGroups",
    "POST instanceGroupManagers": "CreateGroup",
    "GET instanceGroupManagers/*": "GetGroup",
    "GET instanceGroupManagers/*/listErrors": "ListGroupErrors",
    "DELETE instanceGroupManagers/*": "DeleteGroup",
    "GET instanceTemplates": "ListTemplates",
    "POST instanceTemplates": "CreateTemplate",
    "GET instanceTemplates/*": "GetTemplate",
    "DELETE instanceTemplates/*": "DeleteTemplate",
    "GET resourcePolicies": "ListPolicies",
    "POST resourcePolicies": "CreatePolicy",
    "GET resourcePolicies/*": "GetPolicy",
    "DELETE resourcePolicies/*": "DeletePolicy",
    "GET operations/*": "GetComputeOperation",
    "POST operations/*/wait": "GetComputeOperation",  # which may always return early
    "GET autoscalers": "ListAutoscalers",  # there are none, but gcloud asks before a delete
    "GET machineTypes": "ListMachineTypes",
    "GET images/*": "GetImage",
}


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # from `projects/` on
    query: dict[str, str] = field(default_factory=dict)
    body: Json = field(default_factory=dict)
    version: str = ""  # X-Goog-Api-Version


@dataclass(frozen=True)
class _Call:
    api: Api
    request: Request
    key: Key
    collection: str
    target: str  # its path, without any verb


def answer(api: Api, request: Request) -> tuple[int, Json]:
    """The HTTP status, and the body."""
    try:
        mask = listing.parse_fields(request.query.get("fields", ""))
        return 200, listing.masked(_route(api, request), mask)
    except ApiError as error:
        return errors.refusal(error)


def _route(api: Api, request: Request) -> Json:
    match = _PATH.fullmatch(request.path)
    if not match:
        raise errors.not_found(request.path)
    pattern = "/".join(filter(None, (match["collection"], match["name"] and "*", match["verb"])))
    if not (method := _ROUTES.get(f"{request.method} {pattern}")):
        raise errors.not_found(request.path)
    zone = match["place"] if match["scope"] == "zones" else "-"
    key = Key(match["project"], zone, match["name"] or str(request.body.get("name", "")))
    target = request.path.removesuffix(f"/{match['verb']}") if match["verb"] else request.path
    call = _Call(api, request, key, match["collection"], target)

    def act(rule: Rule | None) -> Json:
        writes = method in _CHANGES or method in ("GetInstanceAttributes", "ListGroupErrors")
        api.compute.count_call(key.project, "writes" if writes else "reads")
        if method in _CHANGES:
            return wire.operation(_change(call, method, rule))
        return _READS[method](call) if method in _READS else _list(call, rule)

    return api.call(method, key, act)


def _change(call: _Call, method: str, rule: Rule | None) -> ComputeOperation:
    compute, request_id = call.api.compute, call.request.query.get("requestId", "")
    if first := compute.operations.by_request_id.get(request_id):
        return first
    operation = _CHANGES[method](call, rule.doom(call.key) if rule else None)
    if request_id:
        operation.request_id = request_id
        compute.operations.by_request_id[request_id] = operation
    if rule and rule.fault == "internal_created":
        operation.error = status.internal()
    if rule and rule.fault == "stuck" and operation.target in compute.slices.by_path:
        call.api.timeline.stick(compute.slices.by_path[operation.target])
    return operation


def _list(call: _Call, rule: Rule | None) -> Json:
    api, request, collection = call.api, call.request, call.collection
    if rule and rule.falsifies:
        everything = rule.listings.get(collection, {})
    elif collection == "machineTypes":
        names = api.compute.offers(call.key.zone)
        everything = {f"{call.target}/{name}": {"name": name} for name in names}
    else:
        everything = api.compute.listing(collection)
    if "/aggregated/" not in request.path:
        return listing.scoped(everything, f"{call.target}/", request.query, api.page_limit)
    return listing.aggregated(
        everything,
        call.key.project,
        collection,
        request.query,
        api.page_limit,
        api.faults.unreachable,
        bool(request.version),
    )


def _get_operation(call: _Call) -> Json:
    if not (found := call.api.compute.operations.by_path.get(call.target)):
        raise errors.not_found(call.target)
    return wire.operation(found)


def _get_image(call: _Call) -> Json:
    if call.target not in call.api.compute.images:
        raise errors.not_found(call.target)
    return {"name": call.key.name.removeprefix("family/"), "selfLink": wire.ROOT + call.target}


def _get_attributes(call: _Call) -> Json:
    vm, query = call.api.compute.get_instance(call.target), call.request.query.get("queryPath", "")
    if not (found := select_attributes(vm.guest_attributes, query)):
        raise errors.not_found(query)
    return wire.guest_attributes(query, found)


def _get_shared(call: _Call) -> Json:
    return wire.shared(call.api.compute.shared.get(call.target))


def _insert_shared(call: _Call, doom: ApiError | None) -> ComputeOperation:
    return call.api.compute.insert_shared(call.target, call.request.body, doom)


def _delete_shared(call: _Call, doom: ApiError | None) -> ComputeOperation:
    compute = call.api.compute
    if doom:
        return compute.operations.fail("delete", call.target, doom)
    return compute.shared.delete(call.target)


_READS: dict[str, Callable[[_Call], Json]] = {
    "GetInstance": lambda c: wire.instance(c.api.compute.get_instance(c.target)),
    "GetGroup": lambda c: wire.group(c.api.compute.slices.get(c.target)),
    "ListGroupErrors": lambda c: wire.group_errors(c.api.compute.slices.get(c.target)),
    "GetTemplate": _get_shared,
    "GetPolicy": _get_shared,
    "GetInstanceAttributes": _get_attributes,
    "GetComputeOperation": _get_operation,
    "GetImage": _get_image,
}
_CHANGES: dict[str, Callable[[_Call, ApiError | None], ComputeOperation]] = {
    "CreateInstance": lambda c, doom: c.api.compute.insert_instance(c.key, c.request.body, doom),
    "CreateGroup": lambda c, doom: c.api.compute.insert_group(c.key, c.request.body, doom),
    "CreateTemplate": _insert_shared,
    "CreatePolicy": _insert_shared,
    "DeleteInstance": lambda c, doom: c.api.compute.delete_instance(c.target, doom),
    "DeleteGroup": lambda c, doom: c.api.compute.slices.delete(
        c.api.compute.slices.get(c.target), doom
    ),
    "DeleteTemplate": _delete_shared,
    "DeletePolicy": _delete_shared,
    "UpdateLabels": lambda c, doom: c.api.compute.set_labels(
        c.api.compute.get_instance(c.target), c.request.body, doom
    ),
}
