"""The REST side: the TPU API, Compute Engine, Secret Manager, and the controls."""

import inspect
import re
from typing import Any, get_type_hints

import msgspec

from slurm_tpu.sandbox.emulator import service, specs, status
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.compute import service as compute
from slurm_tpu.sandbox.emulator.controls import Controls
from slurm_tpu.sandbox.emulator.metadata import ACCESS_TOKEN
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.runtime import Runtime
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code
from slurm_tpu.sandbox.emulator.web import HTTP_STATUS, Request, Response

_TPU = re.compile(
    r"/(?P<version>v2|v2alpha1)/(?P<parent>projects/[^/]+/locations/[^/]+)"
    r"/(?P<collection>\w+)(?:/(?P<id>[^/:]+))?(?P<verb>:\w+)?"
)
_COMPUTE = "/compute/v1/"
_RESERVATION = re.compile(r"/compute/v1/projects/([^/]+)/zones/([^/]+)/reservations/([^/]+)")
_SECRET = re.compile(r"/v1/projects/([^/]+)/secrets/([^/]+)/versions/([^/]+):access")
_CONTROL = re.compile(r"/control/([a-z][a-z_]*)")

_ROUTES = {
    "POST nodes": "CreateNode",
    "GET nodes": "ListNodes",
    "GET nodes/*": "GetNode",
    "PATCH nodes/*": "UpdateNode",
    "DELETE nodes/*": "DeleteNode",
    "POST nodes/*:start": "StartNode",
    "POST nodes/*:stop": "StopNode",
    "POST nodes/*:getGuestAttributes": "GetGuestAttributes",
    "POST queuedResources": "CreateQueuedResource",
    "GET queuedResources": "ListQueuedResources",
    "GET queuedResources/*": "GetQueuedResource",
    "DELETE queuedResources/*": "DeleteQueuedResource",
    "GET operations/*": "GetOperation",
    "GET acceleratorTypes": "ListAcceleratorTypes",
    "GET acceleratorTypes/*": "GetAcceleratorType",
    "GET runtimeVersions": "ListRuntimeVersions",
}
_BODY_FIELDS = {
    "CreateNode": "node",
    "UpdateNode": "node",
    "CreateQueuedResource": "queuedResource",
}


def answer_rest(runtime: Runtime, request: Request) -> Response:
    on_compute = request.path.startswith(_COMPUTE) and not _RESERVATION.fullmatch(request.path)
    if on_compute or _TPU.fullmatch(request.path):
        runtime.delay_call()
    try:
        with runtime.api() as api:
            if on_compute:
                return _compute(api, request)
            reply = _route(api, request)
    except ApiError as error:
        code = HTTP_STATUS[error.code]
        failure = {"error": {"code": code, "message": error.message, "status": error.code.name}}
        return Response(code, msgspec.json.encode(failure))
    mask = service.parse_mask(request.headers.get("X-Goog-FieldMask", ""))
    return Response(200, msgspec.json.encode(service.masked(reply, mask)))


def _route(api: Api, request: Request) -> object:
    if match := _TPU.fullmatch(request.path):
        return _tpu(api, request, match)
    if request.method == "GET" and (match := _RESERVATION.fullmatch(request.path)):
        return service.reservation_json(api.get_reservation(Key(*match.groups())))
    if request.method == "GET" and (match := _SECRET.fullmatch(request.path)):
        if request.headers.get("Authorization") != f"Bearer {ACCESS_TOKEN}":
            raise ApiError(Code.UNAUTHENTICATED, "Request had invalid authentication credentials.")
        name = request.path.removeprefix("/v1/").removesuffix(":access")
        return {"name": name, "payload": {"data": api.access_secret(*match.groups())}}
    if request.method == "POST" and (match := _CONTROL.fullmatch(request.path)):
        return _control(Controls(api), match[1], _body(request))
    raise status.not_found(request.path)


def _compute(api: Api, request: Request) -> Response:
    path, version = request.path.removeprefix(_COMPUTE), request.headers["X-Goog-Api-Version"]
    call = compute.Request(request.method, path, request.query, _body(request), version or "")
    code, reply = compute.answer(api, call)
    return Response(code, msgspec.json.encode(reply))


def _tpu(api: Api, request: Request, match: re.Match[str]) -> Json:
    pattern = f"{match['collection']}{'/*' if match['id'] else ''}{match['verb'] or ''}"
    if not (method := _ROUTES.get(f"{request.method} {pattern}")):
        raise status.not_found(request.path)
    body = _body(request)
    fields: Json = {service.camel_case(name): value for name, value in request.query.items()}
    fields |= {_BODY_FIELDS[method]: body} if method in _BODY_FIELDS else body
    if match["id"]:
        fields["name"] = f"{match['parent']}/{match['collection']}/{match['id']}"
    else:
        fields["parent"] = match["parent"]
    return service.answer(api, method, fields, match["version"])


def _control(controls: Controls, name: str, arguments: Json) -> Any:
    """POST /control/NAME calls that method of Controls, with the body as its arguments."""
    if not (method := getattr(controls, name, None)):
        raise status.not_found(f"/control/{name}")
    try:
        inspect.signature(method).bind(**arguments)
    except TypeError as error:
        raise status.bad_request(f"{name}: {error}") from None
    hints = get_type_hints(method, include_extras=True)
    return method(**{key: specs.parse(v, hints.get(key, Any)) for key, v in arguments.items()})


def _body(request: Request) -> Json:
    try:
        return msgspec.json.decode(request.body or b"{}", type=Json)
    except msgspec.DecodeError as error:
        raise status.bad_request(f"Invalid JSON payload received: {error}") from None
