"""Builds the TPU API's JSON for an order. gRPC and REST requests are both made from it."""

from typing import Any

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.config.model import Accelerator, Nodeset, Tier
from slurm_tpu.core.model.cloud import Fault, FaultKind, Order, Ref

Json = dict[str, Any]

_SCHEDULING_FLAGS = {
    Tier.RESERVATION: "reserved",
    Tier.SPOT: "spot",
    Tier.PREEMPTIBLE: "preemptible",
}


def location(project: str, zone: str) -> str:
    return f"projects/{project}/locations/{zone}"


def node_path(ref: Ref) -> str:
    return f"{location(ref.project, ref.zone)}/nodes/{ref.name}"


def queued_path(ref: Ref) -> str:
    return f"{location(ref.project, ref.zone)}/queuedResources/{ref.name}"


def api_version(order: Order) -> str:
    """Returns the API version for the order. Only v2alpha1 has flex-start and calendar mode."""
    return "v2alpha1" if order.entry.kind is Tier.FLEX_START or order.entry.calendar else "v2"


def node_body(order: Order) -> Json:
    """Returns the Node to create for an entry that is not queued."""
    # A plain create cannot express either, so it would be billed as a tier that nobody asked for.
    if order.entry.kind is Tier.FLEX_START or order.entry.reservation:
        raise _invalid("flex-start and named reservations need a queued resource")
    flag = _SCHEDULING_FLAGS.get(order.entry.kind)
    return _node(order) | ({"schedulingConfig": {flag: True}} if flag else {})


def queued_body(order: Order) -> Json:
    """Returns the QueuedResource to create. The tier is set on it, and not on its node."""
    expires_in = order.expires_in or order.entry.max_wait
    if expires_in <= 0:
        raise _invalid("a queued request with no expiry could be granted after we have left")
    ref = order.ref
    node_spec = {"parent": location(ref.project, ref.zone), "nodeId": ref.name}
    return {
        "tpu": {"nodeSpec": [node_spec | {"node": _node(order)}]},
        "queueingPolicy": {"validUntilDuration": f"{expires_in}s"},
        **_queued_tier(order),
    }


def _queued_tier(order: Order) -> Json:
    ref, entry = order.ref, order.entry
    if entry.kind is Tier.RESERVATION:
        named = entry.reservation
        owner, name = (named.project, named.name) if named else (ref.project, "-")
        return _without_blanks(
            reservationName=f"{location(owner, ref.zone)}/reservations/{name}",
            provisioningModel="RESERVATION_BOUND" if entry.calendar else "",
        )
    if entry.kind is Tier.FLEX_START:
        run = {"maxRunDuration": f"{entry.max_run_duration}s"} if entry.max_run_duration else {}
        return _without_blanks(provisioningModel="FLEX_START", runDuration=run)
    if entry.kind is Tier.PREEMPTIBLE:
        raise _invalid("the API cannot queue a preemptible TPU; use spot")
    return {"spot": {}} if entry.kind is Tier.SPOT else {}


def _node(order: Order) -> Json:
    nodeset = order.nodeset
    account, key = nodeset.service_account, nodeset.boot_disk_key
    return _without_blanks(
        **_accelerator(nodeset.accelerator),
        runtimeVersion=nodeset.runtime_version,
        networkConfig=_without_blanks(
            network=nodeset.network,
            subnetwork=nodeset.subnetwork,
            enableExternalIps=nodeset.enable_public_ip,
        ),
        serviceAccount=_without_blanks(email=account.email, scope=list(account.scopes)),
        dataDisks=_disks(nodeset),
        bootDiskConfig=key and {"customerEncryptionKey": {"kmsKeyName": key}},
        shieldedInstanceConfig=_without_blanks(enableSecureBoot=nodeset.secure_boot),
        tags=list(nodeset.tags),
        labels=order.labels,
        metadata=order.metadata,
    )


def _accelerator(accelerator: Accelerator) -> Json:
    if not accelerator.by_topology:
        return {"acceleratorType": accelerator.name}
    family = accelerator.generation.upper().replace("V5LITEPOD", "V5LITE_POD")
    return {"acceleratorConfig": {"type": family, "topology": accelerator.topology}}


def _disks(nodeset: Nodeset) -> list[Json]:
    return [
        {"sourceDisk": disk.source, "mode": "READ_ONLY" if disk.read_only else "READ_WRITE"}
        for disk in nodeset.data_disks
    ]


def _without_blanks(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _invalid(why: str) -> CloudError:
    return CloudError(Fault(FaultKind.INVALID, why))
