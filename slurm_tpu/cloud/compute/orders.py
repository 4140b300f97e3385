"""Builds Compute Engine's JSON for an order: one VM, or a group with its template and policy."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from slurm_tpu.config import accelerators, capacity
from slurm_tpu.config.model import CapacityEntry, Nodeset, Tier
from slurm_tpu.config.resources import region_of
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import Order, Ref

Json = dict[str, Any]

INSTANCES, GROUPS = "instances", "instanceGroupManagers"
TEMPLATES, POLICIES = "instanceTemplates", "resourcePolicies"
SHARED_PREFIX = "slurm-tpu-"
DEFAULT_BOOT_DISK_GB = 100  # Google's own default is too small to pull an image onto

_IMAGE_PROJECT = "ubuntu-os-accelerator-images"
_ALL_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
_SHORTEST_LONE_WAIT = 90
_MODELS = {
    Tier.ON_DEMAND: "STANDARD",
    Tier.SPOT: "SPOT",
    Tier.FLEX_START: "FLEX_START",
    Tier.RESERVATION: "RESERVATION_BOUND",
}


class Mark(Struct, frozen=True, omit_defaults=True):
    """Our labels, as the description of a group, a template or a policy, which take no labels."""

    labels: dict[str, str] = msgspec.field(name="slurm-tpu")
    type: str = ""
    queued: bool = False


def write_mark(all_labels: dict[str, str], accelerator_type: str = "", queued: bool = False) -> str:
    mark = Mark(labels.only_ours(all_labels), accelerator_type, queued)
    return msgspec.json.encode(mark, order="sorted").decode()


def read_mark(description: str) -> Mark | None:
    """Returns the mark in a description, or None if slurm-tpu did not write the description."""
    try:
        return msgspec.json.decode(description, type=Mark)
    except msgspec.DecodeError:
        return None


class Insert(Struct, frozen=True):
    collection: str  # the collection's path
    body: Json

    @property
    def path(self) -> str:
        return f"{self.collection}/{self.body['name']}"


def zonal(ref: Ref, collection: str, name: str = "") -> str:
    """Returns the path of the slice's own resource, or of the named one in the slice's zone."""
    return f"projects/{ref.project}/zones/{ref.zone}/{collection}/{name or ref.name}"


def boot_image(nodeset: Nodeset) -> str:
    family = accelerators.GENERATIONS[nodeset.accelerator.generation].image_family
    return nodeset.boot_image or f"projects/{_IMAGE_PROJECT}/global/images/family/{family}"


def instance(order: Order) -> Insert:
    ref, body = order.ref, _properties(order, in_template=False)
    if order.entry.kind is Tier.FLEX_START:
        wait = order.expires_in or order.entry.max_wait
        seconds = max(_SHORTEST_LONE_WAIT, min(wait, capacity.LONGEST_LONE_WAIT))
        body["params"] = {"requestValidForDuration": {"seconds": str(seconds)}}
    return Insert(f"projects/{ref.project}/zones/{ref.zone}/{INSTANCES}", {"name": ref.name} | body)


def template(order: Order) -> Insert:
    return _shared(order, TEMPLATES, {"properties": _properties(order, in_template=True)})


def policy(order: Order) -> Insert:
    topology = order.nodeset.accelerator.topology
    workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology}
    return _shared(order, POLICIES, {"workloadPolicy": workload})


def group(order: Order, template_path: str, policy_path: str) -> Insert:
    """Returns the insert of a group, at its full size, so that a crash leaves no half group."""
    ref, accelerator = order.ref, order.nodeset.accelerator
    body = {
        "name": ref.name,
        "description": write_mark(order.labels, accelerator.name, order.entry.queued),
        "baseInstanceName": ref.name,
        "instanceTemplate": template_path,
        "targetSize": accelerator.hosts,
        "targetSizePolicy": {"mode": "BULK"},
        "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        "resourcePolicies": {"workloadPolicy": policy_path},
    }
    return Insert(f"projects/{ref.project}/zones/{ref.zone}/{GROUPS}", body)


def _shared(order: Order, collection: str, content: Json) -> Insert:
    """Returns the insert of a template or a policy.

    Its name is a digest of its content, so an existing resource of that name is the right one.
    """
    owners = {key: order.labels[key] for key in (labels.CLUSTER, labels.NODESET, labels.OWNER)}
    body = {"description": write_mark(owners), **content}
    digest = hashlib.sha256(msgspec.json.encode(body, order="sorted")).hexdigest()[:16]
    name = f"{SHARED_PREFIX}{order.nodeset.name[:30]}-{digest}"
    region = f"projects/{order.ref.project}/regions/{region_of(order.ref.zone)}"
    return Insert(f"{region}/{collection}", {"name": name} | body)


def _properties(order: Order, in_template: bool) -> Json:
    """Returns a VM's properties. A template has bare names where an instance has zonal paths."""
    nodeset, account = order.nodeset, order.nodeset.service_account
    machine_type = accelerators.machine_type(nodeset.accelerator)
    zone = "" if in_template else f"zones/{order.ref.zone}/"
    properties = {
        "machineType": f"{zone}machineTypes/{machine_type}" if zone else machine_type,
        "disks": [_boot_disk(order, zone), *_data_disks(nodeset, in_template)],
        "networkInterfaces": [_interface(nodeset)],
        "serviceAccounts": [
            {"email": account.email or "default", "scopes": list(account.scopes or _ALL_SCOPES)}
        ],
        "scheduling": _scheduling(order.entry),
        "reservationAffinity": _affinity(order.entry, order.ref.project),
        "labels": order.labels,
        "tags": {"items": list(nodeset.tags)},
        "metadata": {"items": [{"key": k, "value": v} for k, v in sorted(order.metadata.items())]},
    }
    if accelerators.host_shape(nodeset.accelerator).threads_per_core == 1:  # others refuse this
        properties["advancedMachineFeatures"] = {"threadsPerCore": 1}
    if nodeset.secure_boot:  # the vTPM and integrity monitoring are on by default
        properties["shieldedInstanceConfig"] = {"enableSecureBoot": True}
    return properties


def _boot_disk(order: Order, zone: str) -> Json:
    nodeset, key = order.nodeset, order.nodeset.boot_disk_key
    kind = accelerators.GENERATIONS[nodeset.accelerator.generation].disk_type
    return {
        "boot": True,
        "autoDelete": True,
        "initializeParams": {
            "sourceImage": boot_image(nodeset),
            "diskSizeGb": str(nodeset.boot_disk_gb or DEFAULT_BOOT_DISK_GB),
            "diskType": f"{zone}diskTypes/{kind}" if zone else kind,
            "labels": order.labels,
        },
        **({"diskEncryptionKey": {"kmsKeyName": key}} if key else {}),
    }


def _data_disks(nodeset: Nodeset, in_template: bool) -> list[Json]:
    """Returns the data disks, under the TPU API's device names, which the worker looks for."""
    return [
        {
            "source": disk.source.rpartition("/")[2] if in_template else disk.source,
            "mode": "READ_ONLY" if disk.read_only else "READ_WRITE",
            "deviceName": f"persistent-disk-{number}",
            "autoDelete": False,
        }
        for number, disk in enumerate(nodeset.data_disks, start=1)
    ]


def _interface(nodeset: Nodeset) -> Json:
    network = nodeset.network or ("" if nodeset.subnetwork else "global/networks/default")
    fields = {
        "network": network,
        "subnetwork": nodeset.subnetwork,
        "nicType": "GVNIC",
        "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}] if nodeset.enable_public_ip else [],
    }
    return {name: value for name, value in fields.items() if value}


def _scheduling(entry: CapacityEntry) -> Json:
    scheduling: Json = {
        "provisioningModel": _MODELS[entry.kind],
        "onHostMaintenance": "TERMINATE",
        "automaticRestart": entry.kind is not Tier.SPOT,
    }
    if entry.kind is Tier.SPOT:
        # A group allows only STOP, and a single VM that stops can be seen to have been preempted.
        scheduling["instanceTerminationAction"] = "STOP"
    elif entry.kind is not Tier.ON_DEMAND:
        scheduling["instanceTerminationAction"] = "DELETE"
    if entry.kind is Tier.FLEX_START:
        scheduling["maxRunDuration"] = {"seconds": str(entry.max_run_duration)}
    return scheduling


def _affinity(entry: CapacityEntry, project: str) -> Json:
    """Returns which reservation the VM may use.

    An entry that names no reservation must use none. By default it would use any that matches.
    """
    named = entry.reservation
    if named is None:
        return {"consumeReservationType": "NO_RESERVATION"}
    owner = "" if named.project == project else f"projects/{named.project}/reservations/"
    return {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": ["/".join(filter(None, (f"{owner}{named.name}", named.block)))],
    }
