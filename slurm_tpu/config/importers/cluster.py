"""A cluster in the toolkit's own terms, whichever kind of file described it."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from slurm_tpu.config.problems import ConfigError, Problem

T = TypeVar("T")
Settings = dict[str, Any]  # every scalar is text, and unset keys are absent

TOOLKIT_IMAGE = "us-docker.pkg.dev/schedmd-slurm-public/tpu/slurm-gcp-6-9:tf-{}"
ANY_ADDRESS = "ephemeral"  # stands for a blank nat_ip in an access_config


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
    """An ordinary nodeset whose machine type has TPUs. An empty value is unset."""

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
    assumed: list[str] = []  # what it had to decide


def is_true(text: object) -> bool:
    return str(text).lower() in ("true", "yes", "on")


def names_account(nodeset: Settings) -> bool:
    account = nodeset.get("service_account")
    email = account.get("email") if isinstance(account, dict) else account
    return bool(email or nodeset.get("service_account_email"))


def pruned(value: Any) -> Any:
    """The value without nulls and empty values, which all mean unset."""
    if isinstance(value, dict):
        entries = ((key, pruned(item)) for key, item in value.items())
        return {key: item for key, item in entries if item}
    if isinstance(value, list):
        return [item for item in map(pruned, value) if item]
    return value.strip() if isinstance(value, str) else value


def shaped(value: object, shape: type[T], source: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ConfigError(Problem(source, 0, "", f"not in the expected form: {error}")) from None


def cluster_name_from(deployment_name: str) -> str:
    """The toolkit's default cluster name: up to ten letters and digits, the first a letter."""
    kept = "".join(char for char in deployment_name.lower() if char.isascii() and char.isalnum())
    return kept.lstrip("0123456789")[:10]
