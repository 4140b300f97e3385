"""The gRPC side, which the real tpu_v2 client talks to."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import grpc
from google.cloud import tpu_v2
from google.longrunning import operations_pb2  # type: ignore[import-untyped]
from google.protobuf import empty_pb2, json_format  # noqa: F401  (a delete's response is Empty)

from slurm_tpu.sandbox.emulator import service, specs, status
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.resources import Node, QueuedResource
from slurm_tpu.sandbox.emulator.runtime import Runtime
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError

Message = Any

_THREADS = 64  # so that slow calls do not wait for one another


def serve_grpc(runtime: Runtime, bind: str, port: int) -> tuple[grpc.Server, int]:
    handlers: dict[str, Any] = {
        method: grpc.unary_unary_rpc_method_handler(partial(_handle, runtime, method))
        for method in service.METHODS
    }
    operations = {"GetOperation": handlers.pop("GetOperation")}
    server = grpc.server(
        ThreadPoolExecutor(_THREADS),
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


def _handle(runtime: Runtime, method: str, data: bytes, context: grpc.ServicerContext) -> bytes:
    request_type, reply_type = _types(method)
    fields = json_format.MessageToDict(request_type.FromString(data))
    header = str(dict(context.invocation_metadata()).get("x-goog-fieldmask", ""))
    mask = service.parse_mask(header)
    runtime.delay_call()
    try:
        _check_mask(mask, reply_type.DESCRIPTOR)
        with runtime.api() as api:
            if method in ("ListNodes", "ListQueuedResources"):
                return _list(api, method, fields, header)
            reply = service.answer(api, method, fields, "v2")
    except ApiError as error:
        context.abort(grpc.StatusCode[error.code.name], error.message)
    reply = service.masked(reply, mask)
    if reply_type is operations_pb2.Operation:
        return _encode_operation(reply)
    return _encode(reply, reply_type)


def _types(method: str) -> tuple[Message, Message]:
    if method == "GetOperation":
        return operations_pb2.GetOperationRequest, operations_pb2.Operation
    request = getattr(tpu_v2, f"{method}Request").pb()
    if not method.startswith(("Get", "List")):
        return request, operations_pb2.Operation
    reply = getattr(tpu_v2, f"{method}Response", None) or getattr(tpu_v2, method[len("Get") :])
    return request, reply.pb()


def _list(api: Api, method: str, fields: Json, header: str) -> bytes:
    """Encode a page. Joined messages read as one, so each item is encoded once and cached."""
    arguments = specs.parse(fields, service.Request).page
    page = api.list_nodes(*arguments) if method == "ListNodes" else api.list_queued(*arguments)
    envelope = {"nextPageToken": page.next_token, "unreachable": page.unreachable}
    items = [_listed(item, item.revision, header) for item in page.items]
    tail = _encode(service.masked(envelope, service.parse_mask(header)), _types(method)[1])
    return b"".join((*items, tail))


@lru_cache(maxsize=16_384)
def _listed(item: Node | QueuedResource, _revision: int, header: str) -> bytes:
    if isinstance(item, Node):
        method, page = "ListNodes", {"nodes": [service.node_json(item)]}
    else:
        method, page = "ListQueuedResources", {"queuedResources": [service.queued_json(item, "v2")]}
    return _encode(service.masked(page, service.parse_mask(header)), _types(method)[1])


def _encode(reply: Json, kind: Message) -> bytes:
    # What only v2alpha1 knows is invisible to a v2 caller.
    message = json_format.ParseDict(reply, kind(), ignore_unknown_fields=True)
    return bytes(message.SerializeToString())


def _encode_operation(reply: Json) -> bytes:
    """Encode an operation. Its metadata may claim another package's type, with the same fields."""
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
