"""A cluster in the toolkit's own terms, whichever kind of file described it."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from slurm_tpu.config.problems import ConfigError, Problem

T = TypeVar("T")
Settings = dict[str, Any]  # every scalar is text, and unset keys are absent

TOOLKIT_IMAGE = "us-docker.pkg.dev/schedmd-slurm-public/tpu/slurm-gcp-6-9:tf-{}"


class Partition(Struct, kw_only=True):
    partition_name: str = ""
    partition_nodeset_tpu: list[str] = []
    partition_conf: dict[str, str] = {}
    network_storage: list[Settings] = []
    default: str = "false"
    resume_timeout: str = ""
    suspend_time: str = ""
    suspend_timeout: str = ""


class ImportedCluster(Struct, kw_only=True):
    name: str = ""
    project_id: str = ""
    controller: str = ""
    bin_dir: str = ""
    nodesets: list[Settings] = []
    partitions: list[Partition] = []
    shares: list[Settings] = []
    default_mounts: bool = True  # /home and /opt/apps, from the controller
    slurm_auth: bool = False  # auth/slurm, in place of munge
    left_behind: list[str] = []  # what the reader could not carry
    assumed: list[str] = []  # what it had to decide


def is_true(text: object) -> bool:
    return str(text).lower() in ("true", "yes", "on")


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
