"""Google's messages as our types. These take raw protobuf: proto-plus is many times slower."""

import math
from typing import Any

from google.cloud import tpu_v2

from slurm_tpu.cloud.tpu.calls import Queued, QueueState, Tpu
from slurm_tpu.cloud.tpu.faults import FaultOrigin, sort_fault
from slurm_tpu.core.model.cloud import Operation, Ref, TpuState

# MERGED: The API's states in our terms. One that is not here is UNKNOWN, and no reason to act.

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

# Only these are asked for. The rest holds each TPU's metadata, startup script and all.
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

_TPU_STATES = {getattr(tpu_v2.Node.State, name): state for name, state in TPU_STATES.items()}
_QUEUE_STATES = {
    getattr(tpu_v2.QueuedResourceState.State, name): state for name, state in QUEUE_STATES.items()
}
# The prefix of a family's names, and what its suffix counts for each chip.
_FAMILIES = {
    tpu_v2.AcceleratorConfig.Type.V2: ("v2", 2),
    tpu_v2.AcceleratorConfig.Type.V3: ("v3", 2),
    tpu_v2.AcceleratorConfig.Type.V4: ("v4", 2),
    tpu_v2.AcceleratorConfig.Type.V5LITE_POD: ("v5litepod", 1),
    tpu_v2.AcceleratorConfig.Type.V5P: ("v5p", 2),
    tpu_v2.AcceleratorConfig.Type.V6E: ("v6e", 1),
}


def to_tpu(project: str, node: Message) -> Tpu:
    nics = len(node.network_configs) or 1
    addresses = tuple(endpoint.ip_address for endpoint in node.network_endpoints[::nics])
    return Tpu(
        ref=_ref(project, node.name),
        state=_TPU_STATES.get(node.state, TpuState.UNKNOWN),
        accelerator_type=_accelerator_type(node),
        labels=dict(node.labels),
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
        labels=dict(specs[0].node.labels) if specs else {},
        created_at=_seconds(queued.create_time),
        fault=sort_fault(error.code, FaultOrigin.QUEUE, error.message) if failed else None,
    )


def to_operation(operation: Message) -> Operation:
    """Whether the operation is done, and its fault. The rest stays packed, as its types vary."""
    if not operation.HasField("error"):
        return Operation(operation.done)
    error = operation.error
    return Operation(operation.done, sort_fault(error.code, FaultOrigin.OPERATION, error.message))


def _ref(project: str, path: str) -> Ref:
    """The Ref of a resource path, under `project`, as the path may hold the project's number."""
    *_, zone, _, name = path.split("/")
    return Ref(project, zone, name)


def _seconds(timestamp: Message) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)


def _accelerator_type(node: Message) -> str:
    """The node's type, worked out from its topology if it names none. Empty if unknown."""
    if node.accelerator_type:
        return str(node.accelerator_type)
    config = node.accelerator_config
    sides = config.topology.split("x")
    if config.type_ not in _FAMILIES or not all(map(str.isdecimal, sides)):
        return ""
    prefix, per_chip = _FAMILIES[config.type_]
    return f"{prefix}-{per_chip * math.prod(map(int, sides))}"
