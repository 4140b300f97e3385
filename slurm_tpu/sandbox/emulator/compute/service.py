"""Serves Compute Engine's REST calls as JSON, with faults, rate limits, pages and field masks."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.api import Api, select_attributes
from slurm_tpu.sandbox.emulator.compute import model, specs
from slurm_tpu.sandbox.emulator.compute.slices import POLICIES, TEMPLATES, ComputeOperation
from slurm_tpu.sandbox.emulator.compute.specs import invalid, not_found
from slurm_tpu.sandbox.emulator.faults import Rule
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.service import guest_attributes_json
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
    "POST operations/*/wait": "GetComputeOperation",  # a wait may always return early
    "GET autoscalers": "ListAutoscalers",  # there are none, but gcloud asks before a delete
    "GET machineTypes": "ListMachineTypes",
    "GET images/*": "GetImage",
}

Mask = dict[str, "Mask"]  # empty: everything

_MAX_PAGE = 500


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
    """Returns the reply's HTTP status and its body."""
    try:
        mask = parse_fields(request.query.get("fields", ""))
        return 200, _masked(_route(api, request), mask)
    except ApiError as error:
        return specs.refusal_json(error)


def _get_operation(call: _Call) -> Json:
    if not (found := call.api.compute.operations.by_path.get(call.target)):
        raise not_found(call.target)
    return model.operation_json(found)


def _get_image(call: _Call) -> Json:
    if call.target not in call.api.compute.images:
        raise not_found(call.target)
    return {"name": call.key.name.removeprefix("family/"), "selfLink": model.ROOT + call.target}


def _get_attributes(call: _Call) -> Json:
    vm, query = call.api.compute.get_instance(call.target), call.request.query.get("queryPath", "")
    call.api.constraints.check_guest_attributes(vm.node.key.project)
    if not (found := select_attributes(vm.guest_attributes, query)):
        raise not_found(query)
    return {"kind": "compute#guestAttributes"} | guest_attributes_json(query, found)


def _get_shared(call: _Call) -> Json:
    return model.shared_json(call.api.compute.shared.get(call.target))


def _insert_shared(call: _Call, injected: ApiError | None) -> ComputeOperation:
    return call.api.compute.insert_shared(call.target, call.request.body, injected)


def _delete_shared(call: _Call, injected: ApiError | None) -> ComputeOperation:
    compute = call.api.compute
    if injected:
        return compute.operations.fail("delete", call.target, injected)
    return compute.shared.delete(call.target)


_READS: dict[str, Callable[[_Call], Json]] = {
    "GetInstance": lambda c: model.instance_json(c.api.compute.get_instance(c.target)),
    "GetGroup": lambda c: model.group_json(c.api.compute.slices.get(c.target)),
    "ListGroupErrors": lambda c: model.group_errors_json(c.api.compute.slices.get(c.target)),
    "GetTemplate": _get_shared,
    "GetPolicy": _get_shared,
    "GetInstanceAttributes": _get_attributes,
    "GetComputeOperation": _get_operation,
    "GetImage": _get_image,
}
_CHANGES: dict[str, Callable[[_Call, ApiError | None], ComputeOperation]] = {
    "CreateInstance": lambda c, injected: c.api.compute.insert_instance(
        c.key, c.request.body, injected
    ),
    "CreateGroup": lambda c, injected: c.api.compute.insert_group(c.key, c.request.body, injected),
    "CreateTemplate": _insert_shared,
    "CreatePolicy": _insert_shared,
    "DeleteInstance": lambda c, injected: c.api.compute.delete_instance(c.target, injected),
    "DeleteGroup": lambda c, injected: c.api.compute.slices.delete(
        c.api.compute.slices.get(c.target), injected
    ),
    "DeleteTemplate": _delete_shared,
    "DeletePolicy": _delete_shared,
    "UpdateLabels": lambda c, injected: c.api.compute.set_labels(
        c.api.compute.get_instance(c.target), c.request.body, injected
    ),
}


@lru_cache(maxsize=64)
def parse_fields(text: str) -> Mask:
    """Parses a `fields` parameter, such as `items/*(name,status),nextPageToken`."""
    if text.count("(") != text.count(")"):
        raise invalid("fields", "unbalanced parentheses")
    return _selection(iter(re.findall(r"[^,()]+|[,()]", text)))


def _route(api: Api, request: Request) -> Json:
    match = _PATH.fullmatch(request.path)
    if not match:
        raise not_found(request.path)
    pattern = "/".join(filter(None, (match["collection"], match["name"] and "*", match["verb"])))
    if not (method := _ROUTES.get(f"{request.method} {pattern}")):
        raise not_found(request.path)
    zone = match["place"] if match["scope"] == "zones" else "-"
    key = Key(match["project"], zone, match["name"] or str(request.body.get("name", "")))
    target = request.path.removesuffix(f"/{match['verb']}") if match["verb"] else request.path
    call = _Call(api, request, key, match["collection"], target)

    def act(rule: Rule | None) -> Json:
        writes = method in _CHANGES or method in ("GetInstanceAttributes", "ListGroupErrors")
        api.compute.count_call(key.project, "writes" if writes else "reads")
        if method in _CHANGES:
            return model.operation_json(_change(call, method, rule))
        return _READS[method](call) if method in _READS else _list(call, rule)

    return api.call(method, key, act)


def _change(call: _Call, method: str, rule: Rule | None) -> ComputeOperation:
    compute, request_id = call.api.compute, call.request.query.get("requestId", "")
    if first := compute.operations.by_request_id.get(request_id):
        return first
    operation = _CHANGES[method](call, rule.operation_error(call.key) if rule else None)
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
        return _scoped_page(everything, f"{call.target}/", request.query, api.page_limit)
    return _aggregated_page(
        everything,
        call.key.project,
        collection,
        request.query,
        api.page_limit,
        api.faults.unreachable,
        bool(request.version),
    )


def _masked(value: Any, mask: Mask) -> Any:
    if not mask:
        return value
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    if "*" in mask:
        return {key: _masked(item, mask["*"]) for key, item in value.items()}
    return {key: _masked(value[key], branch) for key, branch in mask.items() if key in value}


def _parse_filter(text: str) -> Callable[[Json], bool]:
    if not text:
        return lambda _: True
    if label := re.fullmatch(r"labels\.([\w-]+):\*", text):
        return lambda item: label[1] in item.get("labels", {})
    if name := re.fullmatch(r'name eq "?(.+?)"?', text):
        return lambda item: re.fullmatch(name[1], item["name"]) is not None
    raise invalid("filter", "only `labels.KEY:*` and `name eq PATTERN` are emulated")


def _selection(tokens: Iterator[str]) -> Mask:
    mask: Mask = {}
    branch = mask
    for token in tokens:
        if token == ")":
            break
        if token == "(":
            branch.update(_selection(tokens))
        elif token == ",":
            branch = mask
        else:
            for name in token.strip().split("/"):
                branch = branch.setdefault(name, {})
    return mask


def _scoped_page(
    everything: dict[str, Json], prefix: str, query: dict[str, str], limit: int
) -> Json:
    """Returns one page of the resources whose paths begin with the prefix."""
    items, token = _page(everything, prefix, query, limit)
    return ({"items": list(items.values())} if items else {}) | token


def _aggregated_page(
    everything: dict[str, Json],
    project: str,
    collection: str,
    query: dict[str, str],
    limit: int,
    unreachable: tuple[str, ...],
    versioned: bool,
) -> Json:
    """Returns one page of a listing of all zones and regions.

    A call that names no API version fails as a whole when one zone is unreachable.
    """
    down = [] if collection in (TEMPLATES, POLICIES) else [f"zones/{z}" for z in unreachable]
    if down and not versioned and query.get("returnPartialSuccess") != "true":
        raise status.unavailable()
    answering = {path: item for path, item in everything.items() if _scope(path) not in down}
    items, token = _page(answering, f"projects/{project}/", query, limit)
    scopes: Json = {scope: {"warning": {"code": "UNREACHABLE"}} for scope in down}
    for path, item in items.items():
        scopes.setdefault(_scope(path), {collection: []})[collection].append(item)
    scopes = scopes or {"regions/us-central1": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
    return {"items": scopes} | token | ({"unreachables": down} if down else {})


def _page(
    everything: dict[str, Json], prefix: str, query: dict[str, str], limit: int
) -> tuple[dict[str, Json], Json]:
    """Returns one page. Its token is its last path, so a deletion between pages skips no item."""
    asked = query.get("maxResults", "")
    size = min(int(asked) if asked.isdecimal() and int(asked) else _MAX_PAGE, _MAX_PAGE, limit)
    matches, after = _parse_filter(query.get("filter", "")), query.get("pageToken", "")
    paths = sorted(
        path
        for path, item in everything.items()
        if path.startswith(prefix) and path > after and matches(item)
    )
    token = {"nextPageToken": paths[size - 1]} if len(paths) > size else {}
    return {path: everything[path] for path in paths[:size]}, token


def _scope(path: str) -> str:
    return "/".join(path.split("/")[2:4])
