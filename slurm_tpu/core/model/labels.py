"""The labels that make a TPU ours, and from which a lost cache is rebuilt."""

import hashlib
import re
from itertools import product

import msgspec

from slurm_tpu.config.model import Accelerator, Api, Auth, CapacityEntry, Config, Nodeset, Value
from slurm_tpu.core.model import controllers
from slurm_tpu.core.model.cloud import ENTRY_LABEL
from slurm_tpu.core.model.site import Controller, Site
from slurm_tpu.worker.protocol import OTHER_HOOKS

CLUSTER = "slurm_tpu_cluster"
NODESET = "slurm_tpu_nodeset"
OWNER = "slurm_tpu_owner"
HOSTS = "slurm_tpu_hosts"
SPEC = "slurm_tpu_spec"
SITE = "slurm_tpu_site"
CONF = "slurm_tpu_conf"
SETTINGS = "slurm_tpu_settings"
UNREAD = "slurm_tpu_unread"
KEY = "slurm_tpu_key"
NAME = "slurm_tpu_name"

# What a TPU is built from. A field at its default is not hashed, so one can be added here without
# changing the hash of a config that does not set it.
SPEC_FIELDS: dict[type[Value], tuple[str, ...]] = {
    Nodeset: (
        *("name", "project_id", "accelerator", "runtime_version", "tf_version", "docker_image"),
        *("network", "subnetwork", "enable_public_ip", "service_account"),
        *("labels", "tags", "metadata", "data_disks", "network_storage"),
        *("container", "services", "preemption_signal", "boot_image", "boot_disk_gb"),
        *("job_images", "secure_boot", "boot_disk_key"),
    ),
    Accelerator: ("name", "generation", "topology", "hosts"),
    Auth: ("munge_key_secret", "munge_key_file", "slurm_key_secret", "slurm_key_file"),
}
_NO_EFFECT_ON = {Api.TPU: ("boot_image", "boot_disk_gb"), Api.COMPUTE: ("runtime_version",)}
# The hashes on existing TPUs include these constants.
_NODESET_BLANKS = {"zone": "", "capacity": (), "timeouts": {}}
_ACCELERATOR_BLANKS = {"chips_per_host": 0, "cpus": 0, "memory_mb": 0}

_SHARED = "-shared"  # ends the hash of the spec
_LINK_UNNEEDED = "-unneeded"  # ends the hash of the key, if hosts boot without being dialled
_NODE_NAME = re.compile(r".+-\d+")
_HOST_COUNT = re.compile(r"[1-9]\d{0,3}")


def for_tpu(config: Config, nodeset: Nodeset, entry: CapacityEntry, site: Site) -> dict[str, str]:
    key_suffix = "" if site.needs_link(config.auth) else _LINK_UNNEEDED
    return {
        **nodeset.labels,
        CLUSTER: config.cluster_name,
        NODESET: nodeset.name,
        OWNER: site.owner,
        HOSTS: str(nodeset.accelerator.hosts),
        ENTRY_LABEL: entry_label(entry),
        SPEC: spec_label(config, nodeset, entry.api, site),
        SITE: _site_hash(site),
        CONF: _conf_hash(site, site.controllers),
        SETTINGS: _settings_hash(site),
        **({UNREAD: _digest(site.unread)} if site.unread else {}),
        **({KEY: key_hash(site) + key_suffix} if site.trust else {}),
    }


def only_ours(labels: dict[str, str]) -> dict[str, str]:
    """Returns the labels that slurm-tpu sets, without the nodeset's own."""
    return {key: value for key, value in labels.items() if key.startswith("slurm_tpu_")}


def has_our_mark(labels: dict[str, str], cluster_name: str, owner: str) -> bool:
    return labels.get(OWNER) == owner and labels.get(CLUSTER) == cluster_name


def is_ours(name: str, labels: dict[str, str], cluster_name: str, owner: str) -> bool:
    return has_our_mark(labels, cluster_name, owner) and has_given_name(name, labels)


def has_given_name(name: str, labels: dict[str, str]) -> bool:
    """Returns whether slurm-tpu gave this name to the resource with these labels.

    The labels alone prove nothing, because a copy of a VM has them too.
    """
    if NAME in labels:
        return labels[NAME] == name
    stem = f"{labels.get(CLUSTER)}-{labels.get(NODESET)}-"
    return re.fullmatch(rf"{re.escape(stem)}(0|[1-9][0-9]*)", name) is not None


def name_label(name: str, nodeset: Nodeset, api: Api) -> dict[str, str]:
    """Returns the label with a TPU's own name. VMs in a group have none: they share a template."""
    return {} if api is Api.COMPUTE and nodeset.accelerator.hosts > 1 else {NAME: name}


def same_owner(labels: dict[str, str], others: dict[str, str]) -> bool:
    return all(labels.get(key) == others.get(key) for key in (OWNER, CLUSTER))


def is_node_name(name: str) -> bool:
    return _NODE_NAME.fullmatch(name) is not None


def host_count(labels: dict[str, str]) -> int | None:
    text = labels.get(HOSTS, "")
    return int(text) if _HOST_COUNT.fullmatch(text) else None


def entry_label(entry: CapacityEntry) -> str:
    """Returns a capacity entry's label, which names what is paid for and survives reordering."""
    reservation = _digest(entry.reservation)[:8] if entry.reservation else ""
    api = "" if entry.api is Api.TPU else entry.api.value
    return "-".join(filter(None, (entry.kind.value, reservation, api)))


def tier_of(entry: str) -> str:
    return entry.partition("-")[0]


def spec_hash(config: Config, nodeset: Nodeset, api: Api = Api.TPU) -> str:
    """Returns a digest of what a TPU is built from. When it changes, the TPU is replaced."""
    accelerator = _spec_values(Accelerator, nodeset.accelerator) | _ACCELERATOR_BLANKS
    built = _spec_values(Nodeset, nodeset) | _NODESET_BLANKS | {"accelerator": accelerator}
    if nodeset.job_images:
        built["job_images"] = True  # only the submit guard has the list
    built = {field: value for field, value in built.items() if field not in _NO_EFFECT_ON[api]}
    digest = _digest((built, _spec_values(Auth, config.auth), config.slurm.controller))
    return digest + _SHARED if nodeset.share_hosts else digest


def spec_label(config: Config, nodeset: Nodeset, api: Api, site: Site) -> str:
    """Returns a new TPU's spec, in which slurm.conf stands in for an unset `slurm.controller`."""
    endpoints = controllers.in_slurm_conf(site)
    return spec_hash(*controllers.as_if_written(config, nodeset, endpoints), api)


def has_other_spec(
    labels: dict[str, str], config: Config, nodeset: Nodeset, api: Api, site: Site
) -> bool:
    """Returns whether the TPU is known to differ from one that the nodeset would create now.

    Removing a `slurm.controller` that only repeats slurm.conf makes no difference.
    """
    if not (config.slurm.controller or site.controllers):
        return False  # slurmctld did not answer
    written = (controllers.as_if_written(config, nodeset, e) for e in controllers.spellings(site))
    return all(labels.get(SPEC) != spec_hash(*each, api) for each in written)


def can_be_shared(labels: dict[str, str]) -> bool:
    """Returns whether the TPU's host was built to give each job a chip of its own."""
    return labels.get(SPEC, "").endswith(_SHARED)


def key_hash(site: Site) -> str:
    """Returns a digest of the controller's certificate, or "" if the key was not read."""
    return _digest(site.trust.certificate) if site.trust else ""


def has_other_key(labels: dict[str, str], site: Site) -> bool:
    """Returns whether the TPU's hosts trust a key that the controller is known not to have now."""
    if site.trust is None or KEY not in labels:
        return False
    return labels[KEY].removesuffix(_LINK_UNNEEDED) != key_hash(site)


def needs_link(labels: dict[str, str]) -> bool:
    """Returns whether the TPU's hosts wait for the controller to dial them whenever they boot."""
    return KEY in labels and not labels[KEY].endswith(_LINK_UNNEEDED)


def fits_site(labels: dict[str, str], site: Site) -> bool:
    """Returns whether a stopped TPU would boot as a new one does, as far as is known.

    If a read fails now that did not fail at the TPU's creation, only slurm.conf's settings are
    compared. A label that the TPU lacks counts as a match.
    """
    if labels.get(SETTINGS) != _settings_hash(site):
        # An earlier release hashed fewer settings and hooks, and its TPUs are judged by those.
        site = _with_prologs_and_epilogs_only(site)
        if labels.get(SETTINGS) not in (None, _digest(_basic_settings(site))):
            return False
    if site.unread and labels.get(UNREAD) != _digest(site.unread):
        return True
    # Any look-up may have failed at its creation.
    known = product(*((each, Controller(each.name, "")) for each in site.controllers))
    conf_hashes = (None, *(_conf_hash(site, each) for each in known))
    return labels.get(SITE) == _site_hash(site) and labels.get(CONF) in conf_hashes


def _with_prologs_and_epilogs_only(site: Site) -> Site:
    hooks = tuple(hook for hook in site.hooks if hook.key not in OTHER_HOOKS)
    settings = tuple(pair for pair in site.hook_settings if pair[0] not in OTHER_HOOKS)
    others = {hook.path for hook in site.hooks} - {hook.path for hook in hooks}
    unread = tuple(path for path in site.unread if path not in others)
    return msgspec.structs.replace(site, hooks=hooks, hook_settings=settings, unread=unread)


def _settings_hash(site: Site) -> str:
    """Returns a digest of what slurmctld itself says, which no failed read can change."""
    return _digest((_basic_settings(site), site.plugin_dirs, site.scratch_dirs))


def _basic_settings(site: Site) -> tuple[object, ...]:
    paths = (site.spool_dir, site.munge_socket, site.hook_settings)
    return site.slurm_user, site.slurm_uid, paths, [each.name for each in site.controllers]


def _site_hash(site: Site) -> str:
    """Returns a digest of the uid, paths and hook scripts, which a TPU keeps from its creation."""
    hooks = [{"key": h.key, "path": h.path, "content": h.content} for h in site.hooks]
    return _digest((site.slurm_user, site.slurm_uid, hooks, site.spool_dir, site.munge_socket))


def _conf_hash(site: Site, addresses: tuple[Controller, ...]) -> str:
    """Returns a digest of the included files and controllers' addresses, which a TPU keeps too."""
    includes = [{"path": i.path, "content": i.content} for i in site.includes if not i.spare]
    return _digest((includes, addresses))


def fingerprint(config: Config, nodeset: Nodeset) -> str:
    """Returns a digest that changes with any edit that could fix a nodeset's boots.

    The proxy is left out, as it may hold a password.
    """
    endpoints = msgspec.structs.replace(config.endpoints, proxy="")
    return _digest((nodeset, config.auth, config.slurm, endpoints))


def _spec_values(kind: type[Value], value: Value) -> dict[str, object]:
    written = msgspec.to_builtins(value)
    return {field: written[field] for field in SPEC_FIELDS[kind] if field in written}


def target_hash(spec: str, places: list[str]) -> str:
    """Returns a digest that changes with any edit that starts a rollout."""
    return _digest((spec, sorted(places)))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
