"""A cluster in the toolkit's own terms, whichever kind of file described it."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from slurm_tpu.config import accelerators
from slurm_tpu.config.document import ConfigError, Problem

T = TypeVar("T")
Settings = dict[str, Any]  # every scalar is text, and unset keys are absent
TOOLKIT_IMAGE = "us-docker.pkg.dev/schedmd-slurm-public/tpu/slurm-gcp-6-9:tf-{}"
ANY_ADDRESS = "ephemeral"  # stands for a blank nat_ip in an access_config
# Every input of the toolkit's nodeset module. A deployment variable sets the input of its name.
MODULE_INPUTS = (
    *("project_id", "region", "zone", "zones", "zone_target_shape", "machine_type"),
    *("accelerator_topology", "node_count_static", "node_count_dynamic_max", "node_conf"),
    *("preemptible", "enable_spot_vm", "spot_instance_config", "dws_flex", "reservation_name"),
    *("future_reservation", "instance_image", "instance_image_custom", "instance_template"),
    *("instance_properties", "disk_type", "disk_size_gb", "disk_auto_delete", "disk_labels"),
    *("disk_resource_manager_tags", "disk_encryption_key", "disk_encryption_key_service_account"),
    *("additional_disks", "labels", "tags", "metadata", "resource_manager_tags", "startup_script"),
    *("service_account", "service_account_email", "service_account_scopes", "enable_oslogin"),
    *("subnetwork_self_link", "enable_public_ips", "disable_public_ips", "access_config"),
    *("additional_networks", "bandwidth_tier", "can_ip_forward", "network_storage"),
    *("enable_placement", "placement_max_distance", "on_host_maintenance", "maintenance_interval"),
    *("enable_maintenance_reservation", "enable_opportunistic_maintenance", "guest_accelerator"),
    *("enable_confidential_vm", "confidential_instance_type", "enable_shielded_vm", "enable_smt"),
    *("shielded_instance_config", "advanced_machine_features", "min_cpu_platform"),
    *("allow_automatic_updates", "machine_configs"),
)
# The nodeset module's name for each setting that the controller spells differently.
_MODULE_SPELLINGS = {"spot": "enable_spot_vm", "zone_policy_allow": "zones"}
# These mean in our config what they mean in the toolkit's.
_SHARED_KEYS = (
    *("project_id", "node_count_static", "node_count_dynamic_max", "node_conf", "labels"),
    *("network_self_link", "subnetwork", "subnetwork_self_link", "network_storage"),
    *("enable_public_ip", "enable_public_ips", "disable_public_ips"),
    *("service_account", "service_account_email", "service_account_scopes"),
)
_IMPLIED_BY_ZONES = ("region", "zone_policy_deny")


class Partition(Struct, kw_only=True):
    partition_name: str = ""
    partition_nodeset: list[str] = []
    partition_nodeset_tpu: list[str] = []
    partition_conf: dict[str, str] = {}
    network_storage: list[Settings] = []
    default: str = "false"
    resume_timeout: str = ""
    suspend_time: str = ""
    suspend_timeout: str = ""


class MachineNodeset(Struct, frozen=True, kw_only=True):
    """An ordinary toolkit nodeset whose machine type has TPUs. An empty value means unset."""

    nodeset_name: str = ""
    machine_type: str
    accelerator_topology: str = ""
    zone: str = ""
    zones: list[str] = []
    enable_spot_vm: str = ""
    preemptible: str = ""
    dws_flex: dict[str, str] = {}
    reservation_name: str = ""
    future_reservation: str = ""
    instance_template: str = ""
    instance_image: dict[str, str] = {}
    source_image: str = ""
    source_image_family: str = ""
    source_image_project: str = ""
    disk_size_gb: str = ""
    disk_encryption_key: str = ""
    enable_shielded_vm: str = ""
    shielded_instance_config: dict[str, str] = {}
    access_config: list[dict[str, str]] = []
    enable_oslogin: str = ""
    tags: list[str] = []
    metadata: dict[str, str] = {}
    shared: Settings = {}  # the settings that our config reads as they are
    others: list[str] = []  # the names of those that it has no place for


class ImportedCluster(Struct, kw_only=True):
    name: str = ""
    project_id: str = ""
    controller: str = ""
    bin_dir: str = ""
    nodesets: list[Settings] = []
    machine_nodesets: list[MachineNodeset] = []
    docker_image: str = ""  # for machine_nodesets, which have none in the toolkit
    partitions: list[Partition] = []
    shares: list[Settings] = []
    default_mounts: bool = True  # /home and /opt/apps, from the controller
    left_behind: list[str] = []  # what the reader could not carry
    assumed: list[str] = []  # what the reader had to assume


_CONVERTED = set(MachineNodeset.__struct_fields__) - {"shared", "others"}
_ONLY_NOTED = {"instance_image", "source_image", "source_image_family", "source_image_project"}
# The settings whose values our config depends on.
CARRIED = {"name", *_SHARED_KEYS, *_MODULE_SPELLINGS, *_CONVERTED} - _ONLY_NOTED


def is_true(text: object) -> bool:
    return str(text).lower() in ("true", "yes", "on")


def names_account(nodeset: Settings) -> bool:
    account = nodeset.get("service_account")
    email = account.get("email") if isinstance(account, dict) else account
    return bool(email or nodeset.get("service_account_email"))


def pruned(value: Any) -> Any:
    """Returns the value without nulls and empty values, which all mean unset."""
    if isinstance(value, dict):
        entries = ((key, pruned(item)) for key, item in value.items())
        return {key: item for key, item in entries if item}
    if isinstance(value, list):
        return [item for item in map(pruned, value) if item]
    return value.strip() if isinstance(value, str) else value


def shaped(value: object, shape: type[T], source: str) -> T:
    """Returns the value converted to that type. Raises ConfigError if it has another form."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ConfigError(Problem(source, 0, "", f"not in the expected form: {error}")) from None


def cluster_name_from(deployment_name: str) -> str:
    """Returns the toolkit's default cluster name: up to ten letters and digits, a letter first."""
    kept = "".join(char for char in deployment_name.lower() if char.isascii() and char.isalnum())
    return kept.lstrip("0123456789")[:10]


def is_tpu_machine(machine_type: object) -> bool:
    return accelerators.from_machine_type(str(machine_type)) is not None


def read_machine_nodeset(settings: Settings, source: str) -> MachineNodeset:
    """Returns the nodeset, with its settings split into converted, shared and other ones."""
    written = {_MODULE_SPELLINGS.get(key, key): value for key, value in settings.items()}
    known = {*_CONVERTED, *_SHARED_KEYS, *_IMPLIED_BY_ZONES}
    groups = {
        "shared": {key: written[key] for key in _SHARED_KEYS if key in written},
        "others": [key for key in written if key not in known],
    }
    return shaped(written | groups, MachineNodeset, source)


def tidied(settings: Settings) -> Settings:
    """Returns the settings without those that are unset."""
    kept: Settings = pruned(_with_blanks_filled(settings))
    return kept


def _with_blanks_filled(value: Any) -> Any:
    """Returns the document with a value in each setting that has a meaning even when blank.

    `dws_flex = {}` turns flex-start on, and an `access_config` of nulls gives a public IP. Anywhere
    else blank means unset, and is pruned.
    """
    if isinstance(value, list):
        return [_with_blanks_filled(item) for item in value]
    if not isinstance(value, dict):
        return value
    filled = {key: _with_blanks_filled(item) for key, item in value.items()}
    if isinstance(flex := filled.get("dws_flex"), dict):
        flex["enabled"] = flex.get("enabled") or "true"
    if isinstance(addresses := filled.get("access_config"), list):
        for address in (each for each in addresses if isinstance(each, dict)):
            address["nat_ip"] = address.get("nat_ip") or ANY_ADDRESS
    return filled
