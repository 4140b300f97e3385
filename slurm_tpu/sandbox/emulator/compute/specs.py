"""Checks requests to Compute Engine by Google's documented rules for TPUs, and words its errors.

A call is refused at once with an HTTP status and a reason, or its operation fails later with a
code. Fields that no rule covers are let through, as tests check those against the discovery
document.
"""

import math
import re
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from slurm_tpu.sandbox.emulator import specs
from slurm_tpu.sandbox.emulator.constraints import NewVm
from slurm_tpu.sandbox.emulator.resources import Demand, Key
from slurm_tpu.sandbox.emulator.specs import (
    AccountState,
    Id,
    Json,
    LabelKey,
    LabelValue,
    MetadataKey,
    NodeSpec,
    Shape,
)
from slurm_tpu.sandbox.emulator.status import ApiError, Code

T = TypeVar("T")
Labels = Annotated[dict[LabelKey, LabelValue], Meta(max_length=64)]
GOOGLES_IMAGES = tuple(
    f"projects/ubuntu-os-accelerator-images/global/images/family/{family}"
    for family in ("ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e", "ubuntu-accel-2404-amd64-tpu-tpu7x")
)

_LONE_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}
_TIERS = {
    "STANDARD": "on_demand",
    "SPOT": "spot",
    "FLEX_START": "flex_start",
    "RESERVATION_BOUND": "reservation",
}
_RESERVATION = re.compile(
    r"(?:projects/([^/]+)/reservations/)?([^/]+)"
    r"(?:/(reservationBlocks/[^/]+(?:/reservationSubBlocks/[^/]+)?))?"
)
_MAX_RUN_SECONDS = 7 * 24 * 3600

_REFUSALS = {
    Code.INVALID_ARGUMENT: (400, "invalid"),
    Code.NOT_FOUND: (404, "notFound"),
    Code.ALREADY_EXISTS: (409, "alreadyExists"),
    Code.PERMISSION_DENIED: (403, "forbidden"),
    Code.RESOURCE_EXHAUSTED: (403, "rateLimitExceeded"),
    Code.FAILED_PRECONDITION: (412, "conditionNotMet"),
    Code.ABORTED: (400, "resourceNotReady"),
    Code.UNAVAILABLE: (503, "backendError"),
    Code.DEADLINE_EXCEEDED: (504, "backendError"),
}


class Machine(NamedTuple):
    prefix: str
    family: str
    chips: int
    cores_per_chip: int
    disk_type: str


MACHINES = {
    "ct5lp-hightpu-1t": Machine("v5litepod", "V5LITE_POD", 1, 1, "pd-balanced"),
    "ct5lp-hightpu-4t": Machine("v5litepod", "V5LITE_POD", 4, 1, "pd-balanced"),
    "ct5lp-hightpu-8t": Machine("v5litepod", "V5LITE_POD", 8, 1, "pd-balanced"),
    "ct5p-hightpu-4t": Machine("v5p", "V5P", 4, 2, "pd-balanced"),
    "ct6e-standard-1t": Machine("v6e", "V6E", 1, 1, "hyperdisk-balanced"),
    "ct6e-standard-4t": Machine("v6e", "V6E", 4, 1, "hyperdisk-balanced"),
    "ct6e-standard-8t": Machine("v6e", "V6E", 8, 1, "hyperdisk-balanced"),
    "tpu7x-standard-4t": Machine("tpu7x", "TPU7X", 4, 2, "hyperdisk-balanced"),
}


class Message(Struct, frozen=True, rename="camel"):
    pass


class Duration(Message, frozen=True):
    seconds: int = 0


class NewDisk(Message, frozen=True):
    source_image: str = ""
    disk_size_gb: int = 10
    disk_type: str = ""
    labels: Labels = {}


class Disk(Message, frozen=True):
    boot: bool = False
    auto_delete: bool = False
    source: str = ""
    mode: str = "READ_WRITE"
    initialize_params: NewDisk = msgspec.field(default_factory=NewDisk)
    disk_encryption_key: specs.EncryptionKey = specs.EncryptionKey()


class Scheduling(Message, frozen=True):
    provisioning_model: Literal["STANDARD", "SPOT", "FLEX_START", "RESERVATION_BOUND"] = "STANDARD"
    on_host_maintenance: str = "MIGRATE"
    automatic_restart: bool = True
    instance_termination_action: str = "STOP"
    max_run_duration: Duration = Duration()


class Affinity(Message, frozen=True):
    consume_reservation_type: str = "ANY_RESERVATION"
    values: tuple[str, ...] = ()


class Item(Message, frozen=True):
    key: MetadataKey
    value: Annotated[str, Meta(max_length=256 * 1024)] = ""


class Metadata(Message, frozen=True):
    items: tuple[Item, ...] = ()


class Account(Message, frozen=True):
    email: str


class Properties(Message, frozen=True):
    """An instance's body, or a template's `properties`."""

    machine_type: str
    disks: Annotated[tuple[Disk, ...], Meta(min_length=1)]
    network_interfaces: Annotated[tuple[Json, ...], Meta(min_length=1)]
    scheduling: Scheduling = Scheduling()
    reservation_affinity: Affinity = Affinity()
    service_accounts: tuple[Account, ...] = ()
    labels: Labels = {}
    metadata: Metadata = Metadata()
    advanced_machine_features: Json = {}
    shielded_instance_config: Json = {}

    @property
    def machine_name(self) -> str:
        return self.machine_type.rpartition("/")[2]

    @property
    def image(self) -> str:
        return path_of(self.disks[0].initialize_params.source_image)


class Params(Message, frozen=True):
    request_valid_for_duration: Duration = Duration()


class Named(Message, frozen=True):
    name: Id
    description: Annotated[str, Meta(max_length=2048)] = ""


class InstanceExtras(Named, frozen=True):
    params: Params = Params()


class TemplateSpec(Named, frozen=True, kw_only=True):
    properties: Properties


class Workload(Message, frozen=True):
    type: Literal["HIGH_THROUGHPUT"]
    accelerator_topology: Annotated[str, Meta(pattern=r"^[1-9]\d*(x[1-9]\d*){1,2}\Z")]


class PolicySpec(Named, frozen=True, kw_only=True):
    workload_policy: Workload


class SizePolicy(Message, frozen=True):
    mode: Literal["BULK"]


class Lifecycle(Message, frozen=True):
    default_action_on_failure: Literal["DO_NOTHING"]


class GroupPolicies(Message, frozen=True):
    workload_policy: str


class GroupSpec(Named, frozen=True, kw_only=True):
    instance_template: str
    target_size: Annotated[int, Meta(ge=0, le=1000)]
    target_size_policy: SizePolicy
    instance_lifecycle_policy: Lifecycle
    resource_policies: GroupPolicies
    base_instance_name: Annotated[str, Meta(max_length=58)] = ""


class NewLabels(Message, frozen=True):
    label_fingerprint: str
    labels: Labels = {}


def path_of(link: str) -> str:
    return link[link.find("projects/") :]


def parse(body: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind, strict=False)  # 64-bit numbers are strings
    except msgspec.ValidationError as error:
        raise invalid("resource", str(error)) from None


def check(properties: Properties, in_template: bool) -> None:
    machine = MACHINES.get(properties.machine_name)
    if machine is None or ("/" in properties.machine_type) == in_template:
        raise invalid("resource.machineType", f"'{properties.machine_type}' does not exist in zone")
    if properties.advanced_machine_features and properties.machine_name != "ct6e-standard-8t":
        raise invalid("resource.advancedMachineFeatures", "not supported by this machine type")
    disk_type = properties.disks[0].initialize_params.disk_type
    if disk_type and disk_type.rpartition("/")[2] != machine.disk_type:
        raise invalid("resource.disks[0].initializeParams.diskType", "not for this machine type")
    links = [link for link in (disk_type, *(disk.source for disk in properties.disks)) if link]
    if any(("/" in link) == in_template for link in links):
        raise invalid("resource.disks", "a template takes bare names, and an instance paths")
    _check_scheduling(properties.scheduling, properties.reservation_affinity)


def lone_wait(extras: InstanceExtras) -> int:
    seconds = extras.params.request_valid_for_duration.seconds
    if seconds and not 90 <= seconds <= 7200:
        raise invalid("resource.params.requestValidForDuration", "must be 0, or 90 to 7200 s")
    return seconds


def shape(properties: Properties, topology: str = "") -> Shape:
    """Returns the shape of a group with that topology, or with none, of a single VM."""
    machine = MACHINES[properties.machine_name]
    lone = "2x2x1" if machine.cores_per_chip == 2 else _LONE_TOPOLOGIES[machine.chips]
    chips = math.prod(map(int, (topology or lone).split("x")))
    if topology and (machine.chips != 4 or chips % 4 or topology.count("x") != lone.count("x")):
        raise invalid("resource.resourcePolicies.workloadPolicy", "Unsupported TPU configuration")
    name = f"{machine.prefix}-{chips * machine.cores_per_chip}"
    return Shape(name, machine.family, topology or lone, chips, chips // machine.chips)


def demand(key: Key, properties: Properties, of: Shape) -> Demand:
    tier = _TIERS[properties.scheduling.provisioning_model]
    wanted = Demand(key.project, key.zone, tier, of.family, of.chips, regional=True)
    if tier != "reservation":
        return wanted
    named = _RESERVATION.fullmatch(properties.reservation_affinity.values[0])
    assert named
    reservation = Key(named[1] or key.project, key.zone, named[2])
    return wanted._replace(reservation=reservation, bound=True, block=named[3] or "")


def node_spec(properties: Properties) -> NodeSpec:
    """Returns the NodeSpec from which the emulated VMs and their metadata server work."""
    email = next((account.email for account in properties.service_accounts), "default")
    return NodeSpec(
        runtime_version="",
        labels=properties.labels,
        metadata={item.key: item.value for item in properties.metadata.items},
        data_disks=tuple(specs.Disk(disk.source, disk.mode) for disk in properties.disks[1:]),
        service_account=specs.Account("" if email == "default" else email),
    )


def new_vm(properties: Properties) -> NewVm:
    interface = properties.network_interfaces[0]
    return NewVm(
        secure_boot=bool(properties.shielded_instance_config.get("enableSecureBoot")),
        disk_key=properties.disks[0].disk_encryption_key.kms_key_name,
        external_ip=bool(interface.get("accessConfigs")),
        subnetwork=path_of(interface.get("subnetwork", "")),
        metadata={item.key: item.value for item in properties.metadata.items},
        image=properties.image,
    )


class ProblemError(ApiError):
    """An error that an operation ends in, or that a group shows while it waits."""

    def __init__(self, text_code: str, message: str) -> None:
        super().__init__(Code.FAILED_PRECONDITION, message)
        self.text_code = text_code


def refusal_json(error: ApiError) -> tuple[int, Json]:
    """Returns a refusal's HTTP status and body. Unlike other APIs' errors, it has no `status`."""
    status, reason = _REFUSALS.get(error.code, (500, "backendError"))
    message = error.message.replace("tpu.googleapis", "compute.googleapis")
    detail = {"message": message, "domain": "global", "reason": reason}
    return status, {"error": {"code": status, "message": message, "errors": [detail]}}


def problems_json(error: ApiError) -> Json:
    code = error.text_code if isinstance(error, ProblemError) else "INTERNAL_ERROR"
    return {"errors": [{"code": code, "message": error.message}]}


def invalid(field: str, why: str) -> ApiError:
    return ApiError(Code.INVALID_ARGUMENT, f"Invalid value for field '{field}': {why}")


def not_found(path: str) -> ApiError:
    return ApiError(Code.NOT_FOUND, f"The resource '{path}' was not found")


def already_exists(path: str) -> ApiError:
    return ApiError(Code.ALREADY_EXISTS, f"The resource '{path}' already exists")


def not_ready(path: str) -> ApiError:
    return ApiError(Code.ABORTED, f"The resource '{path}' is not ready")


def unusable_account(email: str, state: AccountState) -> ProblemError:
    if state == "missing":
        text = f"The resource '{email}' of type 'serviceAccount' was not found."
        return ProblemError("EXTERNAL_RESOURCE_NOT_FOUND", text)
    text = (
        f"The user does not have access to service account '{email}'.  "
        "User: 'controller@sandbox.iam.gserviceaccount.com'.  Ask a project owner to grant you "
        "the iam.serviceAccountUser role on the service account"
    )
    return ProblemError("SERVICE_ACCOUNT_ACCESS_DENIED", text)


def over_quota(demand: Demand) -> ProblemError:
    name = "TPUS_PER_TPU_FAMILY" if demand.tier == "on_demand" else "PREEMPTIBLE_TPUS"
    region = demand.zone.rpartition("-")[0]
    return ProblemError("QUOTA_EXCEEDED", f"Quota '{name}' exceeded in region {region}.")


def no_capacity(demand: Demand, cause: ApiError) -> ApiError:
    """Returns why the chips are unavailable, in Compute Engine's words."""
    name = demand.reservation.name if demand.reservation else "-"
    if cause.code is Code.RESOURCE_EXHAUSTED:
        zone = f"projects/{demand.project}/zones/{demand.zone}"
        text = f"The zone '{zone}' does not have enough resources available to fulfill the request."
        return ProblemError("ZONE_RESOURCE_POOL_EXHAUSTED", text)
    if cause.code is Code.FAILED_PRECONDITION:
        text = f"Specified reservation {name} does not have available resources for the request."
        return ProblemError("CONDITION_NOT_MET", text)
    if cause.code is Code.NOT_FOUND:
        return ProblemError("CONDITION_NOT_MET", f"Specified reservation {name} does not exist.")
    return cause


def _check_scheduling(scheduling: Scheduling, affinity: Affinity) -> None:
    model, action = scheduling.provisioning_model, scheduling.instance_termination_action
    if scheduling.on_host_maintenance != "TERMINATE":
        raise invalid("resource.scheduling.onHostMaintenance", "a TPU cannot be migrated")
    if model == "SPOT" and scheduling.automatic_restart:
        raise invalid("resource.scheduling.automaticRestart", "a Spot VM cannot restart")
    if model in ("FLEX_START", "RESERVATION_BOUND") and action != "DELETE":
        raise invalid("resource.scheduling.instanceTerminationAction", f"{model} needs DELETE")
    if model == "FLEX_START" and not 0 < scheduling.max_run_duration.seconds <= _MAX_RUN_SECONDS:
        raise invalid("resource.scheduling.maxRunDuration", "FLEX_START needs up to 7 days")
    specific = affinity.consume_reservation_type == "SPECIFIC_RESERVATION"
    named = len(affinity.values) == 1 and _RESERVATION.fullmatch(affinity.values[0])
    if specific != (model == "RESERVATION_BOUND") or (specific and not named):
        raise invalid("resource.reservationAffinity", "RESERVATION_BOUND names one reservation")
