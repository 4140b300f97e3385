"""Serves the model over gRPC and REST.

gRPC serves the TPU API to Google's real client. REST serves the TPU API, Compute Engine, Secret
Manager and the controls.
"""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, get_type_hints

import grpc
import msgspec
from google.cloud import tpu_v2
from google.longrunning import operations_pb2  # type: ignore[import-untyped]
from google.protobuf import empty_pb2, json_format  # noqa: F401  (a delete's response is Empty)

from slurm_tpu.sandbox.emulator import service, specs, status
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.compute import service as compute
from slurm_tpu.sandbox.emulator.controls import Controls
from slurm_tpu.sandbox.emulator.machines import DEFAULT_ADDRESSES, Hosts
from slurm_tpu.sandbox.emulator.metadata import ACCESS_TOKEN, answer_metadata
from slurm_tpu.sandbox.emulator.resources import Key, Node, QueuedResource
from slurm_tpu.sandbox.emulator.runtime import HTTP_STATUS, Request, Response, Runtime, WebServer
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code

Message = Any

_GRPC_THREADS = 64  # so that slow calls do not wait for one another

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


class Emulator:
    """Listens from its construction until `close`. Port 0 is any free one.

    `grpc` and `rest` are the config's endpoints; `metadata` is a host's GCE_METADATA_HOST.
    Nothing checks who calls, so bind it only to loopback or inside a closed network.
    """

    def __init__(
        self,
        bind: str = "127.0.0.1",
        grpc_port: int = 0,
        rest_port: int = 0,
        metadata_port: int = 0,
        addresses: str = DEFAULT_ADDRESSES,
        hosts: Hosts | None = None,
    ) -> None:
        with ExitStack() as stack:
            runtime = Runtime(addresses, hosts)
            stack.callback(runtime.close)
            rest = WebServer(bind, rest_port, partial(_answer_rest, runtime))
            stack.callback(rest.close)
            metadata = WebServer(bind, metadata_port, partial(answer_metadata, runtime))
            stack.callback(metadata.close)
            server, grpc_port = _serve_grpc(runtime, bind, grpc_port)
            stack.callback(lambda: server.stop(grace=1).wait())
            self._stack = stack.pop_all()
        self.grpc = f"{bind}:{grpc_port}"
        self.rest = f"http://{bind}:{rest.port}"
        self.metadata = f"{bind}:{metadata.port}"

    def close(self) -> None:
        """Stops listening, then halts and discards every host."""
        self._stack.close()

    def __enter__(self) -> "Emulator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve_grpc(runtime: Runtime, bind: str, port: int) -> tuple[grpc.Server, int]:
    handlers: dict[str, Any] = {
        method: grpc.unary_unary_rpc_method_handler(partial(_answer_grpc, runtime, method))
        for method in service.METHODS
    }
    operations = {"GetOperation": handlers.pop("GetOperation")}
    server = grpc.server(
        ThreadPoolExecutor(_GRPC_THREADS),
        handlers=[
            grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", handlers),
            grpc.method_handlers_generic_handler("google.longrunning.Operations", operations),
        ],
        options=[
            ("grpc.so_reuseport", 0),  # or two emulators would quietly share a port
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ],
    )
    try:
        port = server.add_insecure_port(f"{bind}:{port}")
    except RuntimeError as error:
        raise OSError(f"cannot listen on {bind}:{port}") from error
    server.start()
    return server, port


def _answer_grpc(
    runtime: Runtime, method: str, data: bytes, context: grpc.ServicerContext
) -> bytes:
    request_type, reply_type = _message_types(method)
    fields = json_format.MessageToDict(request_type.FromString(data))
    header = str(dict(context.invocation_metadata()).get("x-goog-fieldmask", ""))
    mask = service.parse_mask(header)
    runtime.delay_call()
    try:
        _check_mask(mask, reply_type.DESCRIPTOR)
        with runtime.api() as api:
            if method in ("ListNodes", "ListQueuedResources"):
                return _encode_page(api, method, fields, header)
            reply = service.answer(api, method, fields, "v2")
    except ApiError as error:
        context.abort(grpc.StatusCode[error.code.name], error.message)
    reply = service.masked(reply, mask)
    if reply_type is operations_pb2.Operation:
        return _encode_operation(reply)
    return _encode(reply, reply_type)


def _message_types(method: str) -> tuple[Message, Message]:
    if method == "GetOperation":
        return operations_pb2.GetOperationRequest, operations_pb2.Operation
    request = getattr(tpu_v2, f"{method}Request").pb()
    if not method.startswith(("Get", "List")):
        return request, operations_pb2.Operation
    reply = getattr(tpu_v2, f"{method}Response", None) or getattr(tpu_v2, method[len("Get") :])
    return request, reply.pb()


def _encode_page(api: Api, method: str, fields: Json, header: str) -> bytes:
    """Encodes a listing's page. Joined messages parse as one, so each item's bytes are cached."""
    arguments = specs.parse(fields, service.Request).page
    page = api.list_nodes(*arguments) if method == "ListNodes" else api.list_queued(*arguments)
    envelope = {"nextPageToken": page.next_token, "unreachable": page.unreachable}
    items = [_encode_item(item, item.revision, header) for item in page.items]
    tail = _encode(service.masked(envelope, service.parse_mask(header)), _message_types(method)[1])
    return b"".join((*items, tail))


@lru_cache(maxsize=16_384)
def _encode_item(item: Node | QueuedResource, _revision: int, header: str) -> bytes:
    if isinstance(item, Node):
        method, page = "ListNodes", {"nodes": [service.node_json(item)]}
    else:
        method, page = "ListQueuedResources", {"queuedResources": [service.queued_json(item, "v2")]}
    return _encode(service.masked(page, service.parse_mask(header)), _message_types(method)[1])


def _encode(reply: Json, kind: Message) -> bytes:
    # What only v2alpha1 knows is invisible to a v2 caller.
    message = json_format.ParseDict(reply, kind(), ignore_unknown_fields=True)
    return bytes(message.SerializeToString())


def _encode_operation(reply: Json) -> bytes:
    """Encodes an operation. Its metadata may name another package's type with the same fields."""
    packed = operations_pb2.Operation()
    if metadata := reply.pop("metadata", None):
        packed.metadata.type_url = metadata.pop("@type", "")
        packed.metadata.value = _encode(metadata, tpu_v2.OperationMetadata.pb())
    return _encode(reply, operations_pb2.Operation) + bytes(packed.SerializeToString())


def _check_mask(mask: service.Mask, descriptor: Any) -> None:
    for name, below in mask.items():
        field = descriptor and descriptor.fields_by_camelcase_name.get(name)
        if not field:
            raise status.bad_request(f'Cannot find matching fields for path "{name}"')
        _check_mask(below, field.message_type)


def _answer_rest(runtime: Runtime, request: Request) -> Response:
    on_compute = request.path.startswith(_COMPUTE) and not _RESERVATION.fullmatch(request.path)
    if on_compute or _TPU.fullmatch(request.path):
        runtime.delay_call()
    try:
        with runtime.api() as api:
            if on_compute:
                return _answer_compute(api, request)
            reply = _route_rest(api, request)
    except ApiError as error:
        code = HTTP_STATUS[error.code]
        failure = {"error": {"code": code, "message": error.message, "status": error.code.name}}
        return Response(code, msgspec.json.encode(failure))
    mask = service.parse_mask(request.headers.get("X-Goog-FieldMask", ""))
    return Response(200, msgspec.json.encode(service.masked(reply, mask)))


def _route_rest(api: Api, request: Request) -> object:
    if match := _TPU.fullmatch(request.path):
        return _answer_tpu(api, request, match)
    if request.method == "GET" and (match := _RESERVATION.fullmatch(request.path)):
        return service.reservation_json(api.get_reservation(Key(*match.groups())))
    if request.method == "GET" and (match := _SECRET.fullmatch(request.path)):
        if request.headers.get("Authorization") != f"Bearer {ACCESS_TOKEN}":
            raise ApiError(Code.UNAUTHENTICATED, "Request had invalid authentication credentials.")
        name = request.path.removeprefix("/v1/").removesuffix(":access")
        return {"name": name, "payload": {"data": api.access_secret(*match.groups())}}
    if request.method == "POST" and (match := _CONTROL.fullmatch(request.path)):
        return _answer_control(Controls(api), match[1], _body(request))
    raise status.not_found(request.path)


def _answer_compute(api: Api, request: Request) -> Response:
    path, version = request.path.removeprefix(_COMPUTE), request.headers["X-Goog-Api-Version"]
    call = compute.Request(request.method, path, request.query, _body(request), version or "")
    code, reply = compute.answer(api, call)
    return Response(code, msgspec.json.encode(reply))


def _answer_tpu(api: Api, request: Request, match: re.Match[str]) -> Json:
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


def _answer_control(controls: Controls, name: str, arguments: Json) -> Any:
    """Serves POST /control/NAME by calling that method of Controls with the body's arguments."""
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
