"""What a caller may ask for, read from the API's JSON and checked as the service checks it."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from slurm_tpu.sandbox.emulator import catalog
from slurm_tpu.sandbox.emulator.status import bad_request

Json = dict[str, Any]
T = TypeVar("T")

Duration = Annotated[str, Meta(pattern=r"^\d{1,10}(\.\d+)?s\Z")]
LabelKey = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_-]{0,62}\Z")]
LabelValue = Annotated[str, Meta(pattern=r"^[a-z0-9_-]{0,63}\Z")]
MetadataKey = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,128}\Z")]
_RFC_1035 = r"^[a-z]([a-z0-9-]{0,61}[a-z0-9])?\Z"
Id = Annotated[str, Meta(pattern=_RFC_1035)]
AccountState = Literal["usable", "missing", "forbidden"]  # forbidden: callers may not act as it

_MAX_METADATA_VALUE = 256 * 1024
_MAX_METADATA = 512 * 1000
_MAX_RUN_SECONDS = 7 * 24 * 3600


class Message(Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    pass


class AcceleratorConfig(Message, frozen=True):
    type: str | int = ""
    topology: str = ""


class Scheduling(Message, frozen=True):
    preemptible: bool = False
    reserved: bool = False
    spot: bool = False


class Network(Message, frozen=True):
    network: str = ""
    subnetwork: str = ""
    enable_external_ips: bool = False
    can_ip_forward: bool = False
    queue_count: int = 0


class Disk(Message, frozen=True):
    source_disk: str
    mode: str | int = "READ_WRITE"


class Account(Message, frozen=True):
    email: str = ""
    scope: tuple[str, ...] = ()


class NodeSpec(Message, frozen=True):
    runtime_version: str
    accelerator_type: str = ""
    accelerator_config: AcceleratorConfig | None = None
    description: Annotated[str, Meta(max_length=512)] = ""
    labels: Annotated[dict[LabelKey, LabelValue], Meta(max_length=64)] = {}
    metadata: dict[MetadataKey, str] = {}
    tags: tuple[Id, ...] = ()
    scheduling_config: Scheduling = Scheduling()
    network_config: Network | None = None
    network_configs: tuple[Network, ...] = ()
    data_disks: tuple[Disk, ...] = ()
    service_account: Account = Account()
    shielded_instance_config: Json | None = None
    cidr_block: str = ""
    autocheckpoint_enabled: bool = False

    @property
    def tier(self) -> str:
        if self.scheduling_config.reserved:
            return "reservation"
        if self.scheduling_config.preemptible:
            return "preemptible"
        return "spot" if self.scheduling_config.spot else "on_demand"


class QueuedNode(Message, frozen=True):
    parent: str
    node: NodeSpec
    node_id: Id


class QueuedTpu(Message, frozen=True):
    node_spec: Annotated[tuple[QueuedNode, ...], Meta(min_length=1, max_length=1)]


class QueueingPolicy(Message, frozen=True):
    valid_until_duration: Duration | None = None
    valid_until_time: datetime | None = None


class RunDuration(Message, frozen=True):
    max_run_duration: Duration


class QueuedSpec(Message, frozen=True):
    tpu: QueuedTpu
    spot: Json | None = None
    guaranteed: Json | None = None
    reservation_name: str = ""
    queueing_policy: QueueingPolicy = QueueingPolicy()
    provisioning_model: str = ""  # v2alpha1 only, like the next
    run_duration: RunDuration | None = None

    @property
    def bound(self) -> bool:
        return self.provisioning_model == "RESERVATION_BOUND"

    @property
    def tier(self) -> str:
        if self.provisioning_model == "FLEX_START":
            return "flex_start"
        if self.reservation_name or (self.guaranteed or {}).get("reserved"):
            return "reservation"
        return "on_demand" if self.spot is None else "spot"


def parse(body: object, kind: type[T], strict: bool = True) -> T:
    try:
        return msgspec.convert(body, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise bad_request(str(error)) from None


def seconds(duration: str) -> float:
    return float(duration.removesuffix("s"))


def check_id(name: str) -> None:
    if not re.match(_RFC_1035, name):
        raise bad_request(f'Invalid resource id "{name}"')


def check_node(spec: NodeSpec, zone: str) -> catalog.Shape:
    """The shape that a valid spec asks for."""
    shape = _find_shape(spec, zone)
    if spec.runtime_version not in catalog.RUNTIME_VERSIONS:
        raise bad_request(f"the runtime version {spec.runtime_version} was not found")
    if sum(msgspec.structs.astuple(spec.scheduling_config)) > 1:
        raise bad_request("Only one of preemptible, reserved and spot may be set")
    if spec.network_config and spec.network_configs:
        raise bad_request("network_config and network_configs cannot both be set")
    for disk in spec.data_disks:
        if not re.fullmatch(f"projects/[^/]+/zones/{zone}/disks/[^/]+", disk.source_disk):
            raise bad_request(f"the disk {disk.source_disk} was not found in zone {zone}")
        if shape.hosts > 1 and disk.mode not in ("READ_ONLY", 2):
            raise bad_request("A disk attached to a pod must be READ_ONLY")
    _check_metadata(spec.metadata)
    return shape


def check_queued(spec: QueuedSpec, shape: catalog.Shape, version: str) -> None:
    if version == "v2" and (spec.provisioning_model or spec.run_duration):
        raise bad_request('Unknown name "provisioningModel" or "runDuration"')
    if spec.spot is not None and (spec.guaranteed is not None or spec.tier != "spot"):
        raise bad_request("A spot request cannot ask for another tier too")
    if spec.bound and spec.reservation_name.rpartition("/")[2] in ("", "-"):
        raise bad_request("A target reservation must be specified")
    if spec.tier != "flex_start":
        return
    if shape.family not in catalog.FLEX_START_FAMILIES:
        raise bad_request(f"Queueing is not supported for accelerator type {shape.name}")
    if spec.run_duration and seconds(spec.run_duration.max_run_duration) > _MAX_RUN_SECONDS:
        raise bad_request("max_run_duration cannot exceed 7 days")


def _find_shape(spec: NodeSpec, zone: str) -> catalog.Shape:
    config = spec.accelerator_config
    if bool(spec.accelerator_type) == bool(config):
        raise bad_request("Exactly one of accelerator_type and accelerator_config must be set")
    if config:
        family = catalog.FAMILY_NUMBERS.get(config.type, "") if isinstance(config.type, int) else ""
        asked = f"{config.type} {config.topology}"
        shape = catalog.by_topology().get((family or str(config.type), config.topology))
    else:
        asked = spec.accelerator_type
        shape = catalog.by_name().get(asked)
    if shape is None:
        raise bad_request(f"the accelerator {asked} was not found in zone {zone}")
    return shape


def _check_metadata(metadata: dict[str, str]) -> None:
    sizes = [len(value.encode()) for value in metadata.values()]
    if max(sizes, default=0) > _MAX_METADATA_VALUE:
        raise bad_request("A metadata value is larger than 256 KiB")
    if sum(sizes) + sum(map(len, metadata)) >= _MAX_METADATA:
        raise bad_request("The metadata is larger than 512 KB")
