"""A toolkit cluster in our keys, with what was left behind and what will change."""

import re
from contextlib import suppress
from typing import Any

import yaml
from msgspec import Struct

from slurm_tpu.config import accelerators, keys, resources, slurm_options
from slurm_tpu.config.importers.cluster import (
    ImportedCluster,
    MachineNodeset,
    Partition,
    Settings,
    is_true,
    names_account,
    pruned,
)
from slurm_tpu.config.importers.machine_settings import MachineTranslator
from slurm_tpu.config.problems import Invalid
from slurm_tpu.config.scalars import FLAG

# MERGED: What becomes of a job's -N, which the toolkit's submit script multiplies by a slice's hosts.

_CHANGE = "the toolkit counts -N in slices, and slurm-tpu in hosts"


def node_count_notes(name: str, nodeset: Settings) -> list[str]:
    """Notes on how a job's -N changes. Empty for a single-host nodeset, where it does not."""
    hosts = _hosts(nodeset)
    if hosts is None:
        return [f"{name}: {_CHANGE}; slurm-tpu nodesets gives the hosts of one slice"]
    if hosts == 1:
        return []
    return [
        f"{name}: {_CHANGE}. For one slice use -N{hosts} in place of -N1, or no -N. "
        f"A job that says -N{hosts} today gets one slice, no longer {hosts}. "
        f"For several, give each its own component: srun -p {name} COMMAND : -p {name} COMMAND"
    ]


def _hosts(nodeset: Settings) -> int | None:
    """The hosts in one slice. None if the type is missing or wrong, which the loader reports."""
    if found := accelerators.find(str(nodeset.get("node_type", ""))):
        return found.hosts
    shape = nodeset.get("accelerator_config")
    if not isinstance(shape, dict):
        return None
    try:
        version = keys.GENERATION.parse(str(shape.get("version")))
        topology = keys.TOPOLOGY.parse(str(shape.get("topology")))
        return accelerators.from_topology(version, topology).hosts
    except Invalid:
        return None


_TOOLKIT_PORT = 6820
_TOOLKIT_BIN_DIR = "/usr/local/bin"
_TOOLKIT_TIMEOUTS = {"resume_timeout": "600", "suspend_timeout": "240"}
_TOOLKIT_MOUNTS = ("/home", "/opt/apps")
_FULLY_SERVED = ("v2-8", "v3-8", "v4-8")  # the toolkit drops two settings on any other type
_SHARE_KEYS = ("server_ip", "remote_mount", "local_mount", "fs_type", "mount_options")
_ALWAYS_CHANGED = (
    "tpu is false, so nothing is created until you have read this list and set it to true",
    "an idle slice is released after timeouts.suspend_time, not after each job",
    "TPUs that the toolkit made lack our labels and will be refused: delete them first",
    "hosts no longer copy Slurm's key over NFS: the controller hands it to each on TCP port 818, "
    "which the firewall must allow",
)


class Translation(Struct, frozen=True):
    config: str
    not_carried: list[str]
    changed: list[str]


def translate(cluster: ImportedCluster) -> Translation:
    return _Translator(cluster).translation()


class _Translator:
    def __init__(self, cluster: ImportedCluster) -> None:
        self._cluster = cluster
        self._not_carried = list(cluster.left_behind)
        self._changed = [*_ALWAYS_CHANGED, *cluster.assumed]

    def translation(self) -> Translation:
        cluster = self._cluster
        controller = cluster.controller or f"{cluster.name}-controller:{_TOOLKIT_PORT}"
        if not cluster.controller:
            self._changed.append(f"slurm.controller is taken to be {controller}: check it")
        nodesets = [self._nodeset(nodeset) for nodeset in cluster.nodesets]
        nodesets += [self._machine_nodeset(nodeset) for nodeset in cluster.machine_nodesets]
        self._keep_one_default(nodesets)
        project = cluster.project_id or next(iter(nodesets), {}).get("project_id")
        for nodeset in nodesets:
            self._note_account(nodeset, str(project))
            if nodeset.get("project_id") == project:
                nodeset.pop("project_id", None)
        settings = {
            "cluster_name": cluster.name,
            "project_id": project,
            "tpu": "false",
            "slurm": {"controller": controller, "bin_dir": cluster.bin_dir or _TOOLKIT_BIN_DIR},
            "network_storage": self._shares([*self._default_shares(), *cluster.shares]),
            "nodesets": nodesets,
        }
        text = yaml.safe_dump(_typed(pruned(settings)), sort_keys=False, width=200)
        return Translation(text, list(dict.fromkeys(self._not_carried)), self._changed)

    def _note_account(self, nodeset: Settings, project: str) -> None:
        """Notes that an unnamed account, which was the project's default one, is now ours."""
        if not names_account(nodeset):
            account = resources.worker_account(str(nodeset.get("project_id", project)))
            self._changed.append(
                f"{nodeset.get('nodeset_name')}: hosts act as {account}, which you must create. "
                "Where the toolkit names no account it uses the project's default one, which "
                "service_account_email: default asks for"
            )

    def _nodeset(self, source: Settings) -> Settings:
        name = source.get("nodeset_name", source.get("name"))
        nodeset = _in_our_spelling(source)
        known = keys.NODESET.spellings()
        self._not_carried += [f"{name}: {key}" for key in source if key not in known]
        self._note_honoured(f"{name}", nodeset)
        self._changed += node_count_notes(f"{name}", nodeset)
        # The toolkit's firewall rules look for this tag.
        nodeset.setdefault("tags", [self._cluster.name])
        nodeset = self._in_partition(name, nodeset)
        return nodeset | {"timeouts": _TOOLKIT_TIMEOUTS | nodeset["timeouts"]}

    def _machine_nodeset(self, source: MachineNodeset) -> Settings:
        name, translator = source.nodeset_name, MachineTranslator(source, self._cluster)
        nodeset = self._in_partition(name, _in_our_spelling(pruned(translator.settings())))
        nodeset["timeouts"] = translator.timeouts(nodeset["timeouts"])
        self._not_carried += [f"{name}: {note}" for note in translator.not_carried]
        self._changed += [f"{name}: {note}" for note in translator.changed]
        return nodeset

    def _in_partition(self, name: object, nodeset: Settings) -> Settings:
        """The nodeset with the shares and settings of the first partition that holds it."""
        partitions = [
            partition
            for partition in self._cluster.partitions
            if name in (*partition.partition_nodeset_tpu, *partition.partition_nodeset)
        ]
        for partition in partitions:
            if partition.partition_name != name:
                self._changed.append(
                    f"{name}: jobs ask for -p {name}, no longer -p {partition.partition_name}"
                )
        self._not_carried += [f"settings of partition {p.partition_name}" for p in partitions[1:]]
        partition = partitions[0] if partitions else Partition()
        shares = nodeset.get("network_storage", [])
        if isinstance(shares, list):
            nodeset["network_storage"] = self._shares([*partition.network_storage, *shares])
        return nodeset | self._partition(partition)

    def _keep_one_default(self, nodesets: list[Settings]) -> None:
        """Leave Default only on the first nodeset that has it: Slurm has one default partition."""
        defaults = [each for each in nodesets if is_true(each["partition_conf"].get("Default"))]
        for nodeset in defaults[1:]:
            del nodeset["partition_conf"]["Default"]
            self._changed.append(
                f"{nodeset.get('nodeset_name')}: jobs that name no partition now go only to "
                f"{defaults[0].get('nodeset_name')}"
            )

    def _note_honoured(self, name: str, nodeset: Settings) -> None:
        dropped = ["reserved"]
        if nodeset.get("node_type") not in _FULLY_SERVED:
            dropped += ["preemptible", "preserve_tpu"]
        honoured = [key for key in dropped if is_true(nodeset.get(key))]
        honoured += [key for key in ("network_storage",) if key in nodeset]
        for key in honoured:
            where = ", wherever Google can stop the TPU" if key == "preserve_tpu" else ""
            self._changed.append(f"{name}: the toolkit ignored {key}; it now takes effect{where}")
        if "data_disks" in nodeset:
            self._changed.append(f"{name}: data_disks are now mounted too, under /mnt/disks")
        if "schedmd-slurm-public" in str(nodeset.get("docker_image", "schedmd-slurm-public")):
            self._changed.append(
                f"{name}: SchedMD's image now starts without systemd or its own set-up; "
                "one built from etc/Dockerfile is the safer choice"
            )

    def _partition(self, partition: Partition) -> Settings:
        written = {name: getattr(partition, name) for name in slurm_options.TIMEOUT_KEYS.values()}
        timeouts = pruned(written)
        conf = {"Default": "YES"} if is_true(partition.default) else {}
        timeout_keys = {key.lower(): name for key, name in slurm_options.TIMEOUT_KEYS.items()}
        for key, text in partition.partition_conf.items():
            if key.lower() in timeout_keys:
                timeouts[timeout_keys[key.lower()]] = text
                continue
            try:
                conf[slurm_options.partition_key(key)] = slurm_options.value(text)
            except Invalid as error:
                self._not_carried.append(f"partition {partition.partition_name}: {key}: {error}")
        if timeouts.get("suspend_time") in ("-1", "INFINITE"):
            del timeouts["suspend_time"]
            self._not_carried.append(
                f"partition {partition.partition_name}: never suspending; use node_count_static"
            )
        return {"partition_conf": conf, "timeouts": timeouts}

    def _default_shares(self) -> list[Settings]:
        taken = [share.get("local_mount") for share in self._cluster.shares]
        return [
            {"server_ip": "$controller", "remote_mount": path, "local_mount": path}
            for path in (_TOOLKIT_MOUNTS if self._cluster.default_mounts else ())
            if path not in taken
        ]

    def _shares(self, shares: list[Any]) -> list[Settings]:
        for share in (share for share in shares if isinstance(share, dict)):
            what = f"the share at {share.get('local_mount')}"
            self._not_carried += [f"{what}: {key}" for key in share if key not in _SHARE_KEYS]
        return [_with_share_keys(share) for share in shares]


def _with_share_keys(share: Any) -> Any:
    """Returns the share with only our keys. One in a wrong form stays, for the loader to refuse."""
    if not isinstance(share, dict):
        return share
    return {key: share[key] for key in _SHARE_KEYS if key in share}


def _in_our_spelling(source: Settings) -> Settings:
    """The nodeset under our keys. Spellings that disagree both stay, for the loader to refuse."""
    nodeset: Settings = {}
    for spelling, key in keys.NODESET.spellings().items():
        if spelling in source and nodeset.setdefault(key, source[spelling]) != source[spelling]:
            nodeset[spelling] = source[spelling]
    for key, text in nodeset.items():
        if key in keys.NODESET.keys and keys.NODESET.keys[key].shape is FLAG:
            with suppress(Invalid):
                nodeset[key] = str(FLAG.parse(str(text))).lower()
    return nodeset


def _typed(value: Any) -> Any:
    """The value with its booleans and whole numbers typed. A version such as 2.10 stays text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if re.fullmatch("0|[1-9][0-9]{0,17}", value):
        return int(value)
    return {"true": True, "false": False}.get(value, value)
