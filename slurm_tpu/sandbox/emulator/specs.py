"""Lists what the TPU API offers, and parses and checks requests as the real service does.

The table of accelerator types is separate from the product's, so that each checks the other.
"""

import math
import re
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from slurm_tpu.sandbox.emulator.status import bad_request

_FAMILY_NUMBERS = {2: "V2", 4: "V3", 7: "V4", 9: "V5LITE_POD", 10: "V5P", 11: "V6E"}
_FLEX_START_FAMILIES = ("V5LITE_POD", "V5P", "V6E")

_TF_VERSIONS = (
    *("2.10.0", "2.10.1", "2.11.0", "2.11.1", "2.12.0", "2.12.1"),
    *("2.13.0", "2.13.1", "2.14.0", "2.14.1", "2.15.0", "2.16.1", "2.17.0", "2.18.0"),
)
RUNTIME_VERSIONS = (
    "tpu-ubuntu2204-base",
    "tpu-vm-base",
    "v2-alpha-tpuv5",
    "v2-alpha-tpuv5-lite",
    "v2-alpha-tpuv6e",
    *(
        f"tpu-vm-tf-{version}{flavour}"
        for version in _TF_VERSIONS
        for flavour in ("", "-pod", "-pjrt", "-pod-pjrt")
    ),
)

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_PART_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4")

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


class Shape(Struct, frozen=True):
    name: str  # v6e-16
    family: str  # as AcceleratorConfig.Type spells it: V6E
    topology: str
    chips: int
    hosts: int


def bounds(shape: Shape) -> dict[str, str]:
    """Returns the layout of a TPU's chips and hosts, in the words of `tpu-env`."""
    chips = [*map(int, shape.topology.split("x")), 1][:3]
    per_host = chips if shape.hosts == 1 else [2, 2, 1]
    return {
        "CHIPS_PER_HOST_BOUNDS": ",".join(map(str, per_host)),
        "HOST_BOUNDS": ",".join(str(n // each) for n, each in zip(chips, per_host, strict=True)),
    }


@cache
def shapes_by_name() -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for shape in _shapes_by_topology().values():
        shapes.setdefault(shape.name, shape)
    return shapes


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


class EncryptionKey(Message, frozen=True):
    kms_key_name: str = ""


class BootDisk(Message, frozen=True):
    customer_encryption_key: EncryptionKey = EncryptionKey()


class Shielding(Message, frozen=True):
    enable_secure_boot: bool = False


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
    shielded_instance_config: Shielding = Shielding()
    boot_disk_config: BootDisk = BootDisk()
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
    provisioning_model: str = ""  # v2alpha1 only
    run_duration: RunDuration | None = None  # v2alpha1 only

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


def check_node(spec: NodeSpec, zone: str) -> Shape:
    """Checks a node's spec, and returns the shape that it asks for."""
    shape = _find_shape(spec, zone)
    if spec.runtime_version not in RUNTIME_VERSIONS:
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


def check_queued(spec: QueuedSpec, shape: Shape, version: str) -> None:
    if version == "v2" and (spec.provisioning_model or spec.run_duration):
        raise bad_request('Unknown name "provisioningModel" or "runDuration"')
    if spec.spot is not None and (spec.guaranteed is not None or spec.tier != "spot"):
        raise bad_request("A spot request cannot ask for another tier too")
    if spec.bound and spec.reservation_name.rpartition("/")[2] in ("", "-"):
        raise bad_request("A target reservation must be specified")
    if spec.tier != "flex_start":
        return
    if shape.family not in _FLEX_START_FAMILIES:
        raise bad_request(f"Queueing is not supported for accelerator type {shape.name}")
    if spec.run_duration and seconds(spec.run_duration.max_run_duration) > _MAX_RUN_SECONDS:
        raise bad_request("max_run_duration cannot exceed 7 days")


def _cubes(most_chips: int) -> list[str]:
    """Returns every arrangement of whole 4x4x4 cubes, the most compact first."""
    most = most_chips // 64
    sides = [
        (x, y, z)
        for x in range(1, 5)
        for y in range(x, math.isqrt(most // x) + 1)
        for z in range(y, most // (x * y) + 1)
    ]
    return [f"{4 * x}x{4 * y}x{4 * z}" for x, y, z in sorted(sides, key=sum)]


def _shape(prefix: str, family: str, topology: str) -> Shape:
    chips = math.prod(map(int, topology.split("x")))
    if family in ("V5LITE_POD", "V6E"):
        return Shape(f"{prefix}-{chips}", family, topology, chips, 1 if chips <= 8 else chips // 4)
    return Shape(f"{prefix}-{2 * chips}", family, topology, chips, chips // 4)


@cache
def _shapes_by_topology() -> dict[tuple[str, str], Shape]:
    families = [
        ("v2", "V2", ["2x2", "4x4", "8x8", "8x16", "16x16"]),
        ("v3", "V3", ["2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32"]),
        ("v4", "V4", [*_PART_CUBES, *_cubes(4096)]),
        ("v5litepod", "V5LITE_POD", [*_FLAT]),
        ("v5p", "V5P", [*_PART_CUBES, *_cubes(6144)]),
        ("v6e", "V6E", [*_FLAT]),
    ]
    return {
        (family, topology): _shape(prefix, family, topology)
        for prefix, family, topologies in families
        for topology in topologies
    }


def _find_shape(spec: NodeSpec, zone: str) -> Shape:
    config = spec.accelerator_config
    if bool(spec.accelerator_type) == bool(config):
        raise bad_request("Exactly one of accelerator_type and accelerator_config must be set")
    if config:
        family = _FAMILY_NUMBERS.get(config.type, "") if isinstance(config.type, int) else ""
        asked = f"{config.type} {config.topology}"
        shape = _shapes_by_topology().get((family or str(config.type), config.topology))
    else:
        asked = spec.accelerator_type
        shape = shapes_by_name().get(asked)
    if shape is None:
        raise bad_request(f"the accelerator {asked} was not found in zone {zone}")
    return shape


def _check_metadata(metadata: dict[str, str]) -> None:
    sizes = [len(value.encode()) for value in metadata.values()]
    if max(sizes, default=0) > _MAX_METADATA_VALUE:
        raise bad_request("A metadata value is larger than 256 KiB")
    if sum(sizes) + sum(map(len, metadata)) >= _MAX_METADATA:
        raise bad_request("The metadata is larger than 512 KB")
