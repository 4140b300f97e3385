"""Compute Engine's resources as its JSON."""

import base64
import zlib
from datetime import datetime, timedelta, timezone
from functools import lru_cache

from slurm_tpu.sandbox.emulator import catalog
from slurm_tpu.sandbox.emulator.compute import errors
from slurm_tpu.sandbox.emulator.compute.resources import (
    ComputeOperation,
    ComputeSlice,
    Instance,
    Shared,
)
from slurm_tpu.sandbox.emulator.compute.slices import instance_path
from slurm_tpu.sandbox.emulator.resources import project_number
from slurm_tpu.sandbox.emulator.specs import Json

ROOT = "https://www.googleapis.com/compute/v1/"

_PACIFIC = timezone(timedelta(hours=-8))
_VM_STATUS = {"WAITING": "PENDING", "REPAIRING": "REPAIRING", "DELETING": "STOPPING"}
_TOPOLOGY_STATES = {
    "WAITING": "ACTIVATING",
    "CREATING": "ACTIVATING",
    "READY": "ACTIVE",
    "REPAIRING": "REACTIVATING",
    "EMPTY": "INCOMPLETE",
    "DELETING": "DEACTIVATING",
}


def path_of(link: str) -> str:
    return link[link.find("projects/") :]


def fingerprint(value: object) -> str:
    return base64.b64encode(zlib.crc32(repr(value).encode()).to_bytes(8, "big")).decode()


def instance(vm: Instance) -> Json:
    owner = _slice_of(vm)
    zone = f"{ROOT}projects/{owner.key.project}/zones/{owner.key.zone}"
    added = tpu_attributes(vm) if vm.addresses else {}
    items = [{"key": key, "value": value} for key, value in (owner.spec.metadata | added).items()]
    reply = {
        "kind": "compute#instance",
        "name": vm.name,
        "selfLink": ROOT + instance_path(vm),
        "zone": zone,
        "creationTimestamp": _timestamp(vm.created_at),
        "status": _status(vm, owner),
        "machineType": f"{zone}/machineTypes/{owner.properties.machine_name}",
        "labels": vm.labels,
        "labelFingerprint": fingerprint(vm.labels),
        "networkInterfaces": [{"name": "nic0"} | _present(networkIP="".join(vm.addresses))],
        "scheduling": {"provisioningModel": owner.properties.scheduling.provisioning_model},
        "metadata": {"fingerprint": fingerprint(added), "items": items},
    }
    return reply | _present(lastStartTimestamp=vm.started_at and _timestamp(vm.started_at))


def tpu_attributes(vm: Instance) -> dict[str, str]:
    """What Google adds to a VM's metadata. Its keys and bare names differ from the TPU API's."""
    owner = _slice_of(vm)
    shape, (project, zone, name) = owner.shape, owner.key
    env = {
        "ALT": "false",
        "CONSUMER_PROJECT_ID": project,
        "NODE_ID": "0",
        "TOPOLOGY": shape.topology,
        "TPU_ACCELERATOR_TYPE": shape.name,
        "TPU_WORKER_ID": vm.worker,
        "WRAP": "false,false,false",
        "ZONE": zone,
        **catalog.bounds(shape),
    }
    made_by = f"projects/{project_number(project)}/zones/{zone}/instanceGroupManagers/{name}"
    return {
        "accelerator-type": shape.name,
        "agent-worker-number": str(vm.worker),
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in env.items()),
        "worker-network-endpoints": ",".join(peer.name for peer in owner.instances),
        **({"created-by": made_by} if owner.group else {}),
    }


def group(found: ComputeSlice) -> Json:
    spec, (project, zone, name) = found.group, found.key
    assert spec
    has_notice = found.state == "READY" and any(vm.preempted for vm in found.instances)
    state = "FAILED" if has_notice else _TOPOLOGY_STATES.get(found.state, "FAILED")
    cause = {"error": errors.problems(found.error)} if found.error else {}
    topology = {"acceleratorTopology": found.shape.topology, "state": state}
    waiting = found.state == "WAITING"
    return {
        "kind": "compute#instanceGroupManager",
        "name": name,
        "selfLink": ROOT + found.path,
        "zone": f"{ROOT}projects/{project}/zones/{zone}",
        "description": spec.description,
        "creationTimestamp": _timestamp(found.created_at),
        "baseInstanceName": spec.base_instance_name or name,
        "instanceTemplate": ROOT + path_of(spec.instance_template),
        "resourcePolicies": {
            "workloadPolicy": ROOT + path_of(spec.resource_policies.workload_policy)
        },
        "targetSize": 0 if found.state in ("EMPTY", "DELETING") else spec.target_size,
        "targetSizePolicy": {"mode": "BULK"},
        "status": {
            "isStable": found.state in ("READY", "EMPTY"),
            "appliedAcceleratorTopologies": [
                topology | _present(stateDetails=state == "FAILED" and cause)
            ],
            "bulkInstanceOperation": {"inProgress": waiting}
            | _present(lastProgressCheck=waiting and cause),
        },
    }


def group_errors(found: ComputeSlice) -> Json:
    problems = errors.problems(found.error)["errors"] if found.error else []
    return _present(items=[{"error": problem} for problem in problems])


def shared(found: Shared) -> Json:
    region = found.path.rsplit("/", 2)[0]
    return found.body | {
        "selfLink": ROOT + found.path,
        "region": ROOT + region,
        "creationTimestamp": _timestamp(found.created_at),
    }


def operation(found: ComputeOperation) -> Json:
    scope, _, name = found.path.rsplit("/", 2)
    failed = found.error if found.ended_at is not None else None
    return {
        "kind": "compute#operation",
        "name": name,
        "selfLink": ROOT + found.path,
        "zone" if "/zones/" in scope else "region": ROOT + scope,
        "operationType": found.verb,
        "targetLink": ROOT + found.target,
        "insertTime": _timestamp(found.created_at),
        "status": "RUNNING" if found.ended_at is None else "DONE",
    } | _present(
        clientOperationId=found.request_id,
        httpErrorStatusCode=failed and 400,
        error=failed and errors.problems(failed),
    )


def guest_attributes(query: str, attributes: dict[str, str]) -> Json:
    items = [
        {"namespace": path.partition("/")[0], "key": path.partition("/")[2], "value": value}
        for path, value in attributes.items()
    ]
    return {"kind": "compute#guestAttributes", "queryPath": query, "queryValue": {"items": items}}


def _status(vm: Instance, owner: ComputeSlice) -> str:
    """There is no DELETING, and no PREEMPTED."""
    if owner.state in _VM_STATUS:
        return _VM_STATUS[owner.state]
    if owner.state == "CREATING" and not (owner.group and vm.running):
        return "STAGING"
    if not vm.running:
        return "TERMINATED"
    return "STOPPING" if vm.preempted else "RUNNING"


def _slice_of(vm: Instance) -> ComputeSlice:
    assert isinstance(vm.node, ComputeSlice)
    return vm.node


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


@lru_cache(maxsize=4096)
def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, _PACIFIC).isoformat(timespec="milliseconds")
