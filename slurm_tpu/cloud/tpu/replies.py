"""Turns the TPU API's replies and errors into our own types.

The functions take raw protobuf messages, because proto-plus is many times slower.
"""

import math
import re
from enum import Enum
from typing import Any

import msgspec
from google.cloud import tpu_v2
from google.rpc import code_pb2  # type: ignore[import-untyped]
from msgspec import Struct

from slurm_tpu.cloud.backend import MAX_MESSAGE
from slurm_tpu.cloud.refusals import setup_fault
from slurm_tpu.cloud.tpu.backend import Queued, QueueState, Tpu
from slurm_tpu.core.model.cloud import Fault, FaultKind, Operation, Ref, TpuState
from slurm_tpu.words import printable

# One code covers several causes, so the text is tried first; the first match wins. These are whole
# phrases because messages quote names, and a nodeset may well be called "quota".
_BY_TEXT = tuple(
    (re.compile(pattern, re.IGNORECASE), kind)
    for pattern, kind in (
        (r"per minute|PerMinutePer|rate limit", FaultKind.RATE_LIMIT),
        (r"quota (limit '|'|exceeded)|you have reached \S+ limit", FaultKind.QUOTA),
        (r"IP space of \S+ is exhausted", FaultKind.QUOTA),
        (r"insufficient reserved capacity", FaultKind.RESERVATION),
        (r"no more capacity|insufficient capacity|not have enough resources", FaultKind.STOCKOUT),
        (r"reservation not found|target reservation must", FaultKind.INVALID),
        (r"does not have permission|permissions denied", FaultKind.PERMISSION),
        (r"\binvalid_grant\b|reauthentication is needed", FaultKind.PERMISSION),
        (r"not supported (while in|when) state|unable to queue the op", FaultKind.CONFLICT),
    )
)
_BY_CODE: dict[int, FaultKind] = {
    code_pb2.INVALID_ARGUMENT: FaultKind.INVALID,
    code_pb2.NOT_FOUND: FaultKind.NOT_FOUND,
    code_pb2.ALREADY_EXISTS: FaultKind.CONFLICT,
    code_pb2.PERMISSION_DENIED: FaultKind.PERMISSION,
    code_pb2.FAILED_PRECONDITION: FaultKind.INVALID,
    code_pb2.OUT_OF_RANGE: FaultKind.INVALID,
    code_pb2.UNIMPLEMENTED: FaultKind.INVALID,
    code_pb2.UNAUTHENTICATED: FaultKind.PERMISSION,
}
# With any other code, a call's error may be about the controller's account and not the hosts'.
_MAY_BLAME_HOSTS_ACCOUNT = (
    code_pb2.INVALID_ARGUMENT,
    code_pb2.NOT_FOUND,
    code_pb2.PERMISSION_DENIED,
    code_pb2.FAILED_PRECONDITION,
)
_EXPIRED = re.compile(r"\b(has|request) expired|valid[ _-]?until", re.IGNORECASE)
# The codes of REST errors that do not name their own, such as a proxy's.
_HTTP_CODES = {
    400: code_pb2.INVALID_ARGUMENT,
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    409: code_pb2.ALREADY_EXISTS,
    429: code_pb2.RESOURCE_EXHAUSTED,
}

# A state that these tables lack is UNKNOWN, on which the planner does not act.
TPU_STATES = {
    "CREATING": TpuState.CREATING,
    "STARTING": TpuState.STARTING,
    "READY": TpuState.READY,
    "STOPPING": TpuState.STOPPING,
    "STOPPED": TpuState.STOPPED,
    "DELETING": TpuState.DELETING,
    "REPAIRING": TpuState.REPAIRING,
    "RESTARTING": TpuState.REPAIRING,
    "REIMAGING": TpuState.REPAIRING,
    "HIDING": TpuState.REPAIRING,
    "HIDDEN": TpuState.REPAIRING,
    "UNHIDING": TpuState.REPAIRING,
    "PREEMPTED": TpuState.PREEMPTED,
    "TERMINATED": TpuState.TERMINATED,
    "UNKNOWN": TpuState.BROKEN,  # Google's word for a failed repair
}

QUEUE_STATES = {
    "CREATING": QueueState.WAITING,
    "ACCEPTED": QueueState.WAITING,
    "WAITING_FOR_RESOURCES": QueueState.WAITING,
    "PROVISIONING": QueueState.PROVISIONING,
    "ACTIVE": QueueState.ACTIVE,
    "SUSPENDING": QueueState.SUSPENDING,
    "SUSPENDED": QueueState.SUSPENDED,
    "FAILED": QueueState.FAILED,
    "DELETING": QueueState.DELETING,
}

Message = Any

# Reads ask for only these fields. A whole node includes its metadata, with the startup script.
NODE_FIELDS = (
    "name",
    "state",
    "accelerator_type",
    "accelerator_config",
    "labels",
    "network_configs",
    "network_endpoints.ip_address",
    "create_time",
    "queued_resource",
)
QUEUED_FIELDS = (
    "name",
    "state",
    "create_time",
    "tpu.node_spec.node.accelerator_type",
    "tpu.node_spec.node.accelerator_config",
    "tpu.node_spec.node.labels",
)

# The keys are plain ints, because comparing with a proto-plus enum is slow.
_TPU_STATES = {int(getattr(tpu_v2.Node.State, name)): state for name, state in TPU_STATES.items()}
_QUEUE_STATES = {
    int(getattr(tpu_v2.QueuedResourceState.State, name)): state
    for name, state in QUEUE_STATES.items()
}
# For each family, the prefix of its type names, and how much each chip adds to their number.
_FAMILIES = {
    tpu_v2.AcceleratorConfig.Type.V2: ("v2", 2),
    tpu_v2.AcceleratorConfig.Type.V3: ("v3", 2),
    tpu_v2.AcceleratorConfig.Type.V4: ("v4", 2),
    tpu_v2.AcceleratorConfig.Type.V5LITE_POD: ("v5litepod", 1),
    tpu_v2.AcceleratorConfig.Type.V5P: ("v5p", 2),
    tpu_v2.AcceleratorConfig.Type.V6E: ("v6e", 1),
}


class FaultOrigin(Enum):
    CALL = "call"
    OPERATION = "operation"
    QUEUE = "queue"  # why a queued resource FAILED


class _Status(Struct):
    message: str
    status: str = ""


class _Refusal(Struct):
    error: _Status


def refusal_fault(http_status: int, body: bytes) -> Fault:
    """Classifies a REST call's error reply."""
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:
        error = _Status(f"HTTP {http_status} from the TPU API endpoint")
    code = dict(code_pb2.Code.items()).get(
        error.status, _HTTP_CODES.get(http_status, code_pb2.UNKNOWN)
    )
    return sort_fault(code, FaultOrigin.CALL, error.message)


def sort_fault(code: int, origin: FaultOrigin, text: str) -> Fault:
    """Classifies an error. The fault keeps Google's text, which may name a quota and its limit."""
    accepted = origin is not FaultOrigin.CALL
    if (accepted or code in _MAY_BLAME_HOSTS_ACCOUNT) and (fault := setup_fault(text)):
        return fault
    message = printable(text, MAX_MESSAGE)
    kind = _kind(code, origin, message)
    if not message:
        expired = origin is FaultOrigin.QUEUE and kind is FaultKind.STOCKOUT
        message = "the queued request expired" if expired else f"error {code}, with no message"
    return Fault(kind, message)


def to_tpu(project: str, node: Message) -> Tpu:
    nics = len(node.network_configs) or 1
    addresses = tuple([endpoint.ip_address for endpoint in node.network_endpoints[::nics]])
    return Tpu(
        ref=_ref(project, node.name),
        state=_TPU_STATES.get(node.state, TpuState.UNKNOWN),
        accelerator_type=_accelerator_type(node),
        labels=_labels(node),
        addresses=addresses if all(addresses) else (),
        created_at=_seconds(node.create_time),
        queued=bool(node.queued_resource),
    )


def to_queued(project: str, queued: Message) -> Queued:
    specs = queued.tpu.node_spec
    state = _QUEUE_STATES.get(queued.state.state, QueueState.UNKNOWN)
    error = queued.state.failed_data.error
    failed = state is QueueState.FAILED
    return Queued(
        ref=_ref(project, queued.name),
        state=state,
        accelerator_type=_accelerator_type(specs[0].node) if specs else "",
        labels=_labels(specs[0].node) if specs else {},
        created_at=_seconds(queued.create_time),
        fault=sort_fault(error.code, FaultOrigin.QUEUE, error.message) if failed else None,
    )


def to_operation(operation: Message) -> Operation:
    """Returns whether the operation is done, and its fault.

    Its metadata and response are not unpacked, because Google varies their types.
    """
    if not operation.HasField("error"):
        return Operation(operation.done)
    error = operation.error
    return Operation(operation.done, sort_fault(error.code, FaultOrigin.OPERATION, error.message))


def _kind(code: int, origin: FaultOrigin, text: str) -> FaultKind:
    for pattern, kind in _BY_TEXT:
        if pattern.search(text):
            return kind
    if origin is FaultOrigin.QUEUE and (
        code in (code_pb2.OK, code_pb2.DEADLINE_EXCEEDED) or _EXPIRED.search(text)
    ):
        return FaultKind.STOCKOUT
    if origin is FaultOrigin.QUEUE and code == code_pb2.NOT_FOUND:
        return FaultKind.INVALID  # the request exists, so what is missing is something it names
    if code == code_pb2.RESOURCE_EXHAUSTED:
        return FaultKind.RATE_LIMIT if origin is FaultOrigin.CALL else FaultKind.STOCKOUT
    # An unknown error proves nothing about whether the call took effect.
    return _BY_CODE.get(code, FaultKind.TRANSIENT)


def _ref(project: str, path: str) -> Ref:
    """Returns the Ref of a resource path, in `project`, as the path may have only its number."""
    *_, zone, _, name = path.split("/")
    return Ref(project, zone, name)


def _labels(node: Message) -> dict[str, str]:
    labels = node.labels
    return {key: labels[key] for key in labels}  # faster than dict(labels)


def _seconds(timestamp: Message) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)


def _accelerator_type(node: Message) -> str:
    """Returns the node's type, from its topology if it names none, or "" if it is unknown."""
    if node.accelerator_type:
        return str(node.accelerator_type)
    config = node.accelerator_config
    sides = config.topology.split("x")
    if config.type_ not in _FAMILIES or not all(map(str.isdecimal, sides)):
        return ""
    prefix, per_chip = _FAMILIES[config.type_]
    return f"{prefix}-{per_chip * math.prod(map(int, sides))}"
