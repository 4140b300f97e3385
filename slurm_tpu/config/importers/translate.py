"""Writes a toolkit cluster in our keys, and lists what was left behind and what will change."""

import re
from contextlib import suppress
from typing import Any

import yaml
from msgspec import Struct

from slurm_tpu.config import accelerators, keys, resources, slurm_options
from slurm_tpu.config.document import ConfigError, Invalid, Problem
from slurm_tpu.config.importers.cluster import (
    ANY_ADDRESS,
    ImportedCluster,
    MachineNodeset,
    Partition,
    Settings,
    is_true,
    names_account,
    pruned,
)
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Accelerator, Api, Tier, Timeouts
from slurm_tpu.config.shapes import FLAG

_COUNTS_HOSTS = "the toolkit counts -N in slices, and slurm-tpu in hosts"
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
_WEEK = "604800"  # the toolkit's default for dws_flex.max_run_duration
_SPOT_OR_NOT = "spot or on_demand, as in its template"  # the loader refuses it until one is chosen


class Translation(Struct, frozen=True):
    config: str
    not_carried: list[str]
    changed: list[str]
    problems: tuple[Problem, ...]  # what the loader refuses in `config`


class _Translator:
    def __init__(self, cluster: ImportedCluster) -> None:
        self._cluster = cluster
        self._not_carried = list(cluster.left_behind)
        self._changed = [*_ALWAYS_CHANGED, *cluster.assumed]

    def translation(self, source: str) -> Translation:
        cluster = self._cluster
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
            "slurm": {
                "controller": cluster.controller,
                "bin_dir": cluster.bin_dir or _TOOLKIT_BIN_DIR,
            },
            "network_storage": self._shares([*self._default_shares(), *cluster.shares]),
            "nodesets": nodesets,
        }
        text = yaml.safe_dump(_typed(pruned(settings)), sort_keys=False, width=200)
        not_carried = list(dict.fromkeys(self._not_carried))
        return Translation(text, not_carried, self._changed, _problems(text, source))

    def _note_account(self, nodeset: Settings, project: str) -> None:
        """Notes that hosts with no named account now act as slurm-worker, not as the default."""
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
        self._changed += _node_count_notes(f"{name}", nodeset)
        # The toolkit's firewall rules look for this tag.
        nodeset.setdefault("tags", [self._cluster.name])
        nodeset = self._in_partition(name, nodeset)
        return nodeset | {"timeouts": _TOOLKIT_TIMEOUTS | nodeset["timeouts"]}

    def _machine_nodeset(self, source: MachineNodeset) -> Settings:
        name, translator = source.nodeset_name, _MachineTranslator(source, self._cluster)
        nodeset = self._in_partition(name, _in_our_spelling(pruned(translator.settings())))
        nodeset["timeouts"] = translator.timeouts(nodeset["timeouts"])
        self._not_carried += [f"{name}: {note}" for note in translator.not_carried]
        self._changed += [f"{name}: {note}" for note in translator.changed]
        return nodeset

    def _in_partition(self, name: object, nodeset: Settings) -> Settings:
        """Returns the nodeset with the shares and settings of its first partition."""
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
        """Keeps Default only on the first nodeset with it, as Slurm has one default partition."""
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
                "one built from `slurm-tpu print dockerfile` is the safer choice"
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


class _MachineTranslator:
    """Converts a nodeset of TPU machines. `settings` and `timeouts` add to its notes."""

    def __init__(self, nodeset: MachineNodeset, cluster: ImportedCluster) -> None:
        self._nodeset = nodeset
        self._cluster = cluster
        self.not_carried = list(nodeset.others)
        self.changed: list[str] = []

    def settings(self) -> Settings:
        nodeset = self._nodeset
        zones = list(dict.fromkeys(filter(None, (nodeset.zone, *nodeset.zones))))
        self._note_software()
        return {
            **nodeset.shared,
            **self._type(),
            **self._public_ip(),
            "nodeset_name": nodeset.nodeset_name,
            "api": Api.COMPUTE.value,
            "zone": "".join(zones[:1]),
            "capacity": self._capacity(zones),
            "docker_image": self._cluster.docker_image,
            "boot_disk_gb": nodeset.disk_size_gb,
            "boot_disk_key": nodeset.disk_encryption_key,
            "secure_boot": self._secure_boot(),
            "metadata": nodeset.metadata | self._os_login(),
            # The toolkit's firewall rules look for the cluster's tag.
            "tags": list(dict.fromkeys([self._cluster.name, *nodeset.tags])),
        }

    def timeouts(self, written: dict[str, str]) -> dict[str, str]:
        """Returns the partition's timeouts, without those too short for pulling an image."""
        timeouts = dict(written)
        if self._is_flex():  # the toolkit then waits as long as Slurm can
            timeouts["resume_timeout"] = str(keys.MAX_SLURM_TIMEOUT)
        for key in ("resume_timeout", "suspend_timeout"):
            text, ours = timeouts.get(key, ""), getattr(Timeouts(), key)
            if text.isascii() and text.isdigit() and float(text) < ours:
                del timeouts[key]
                self.changed.append(f"timeouts.{key} is our default of {ours}, no longer {text}")
        return timeouts

    def _type(self) -> Settings:
        machine, written = self._nodeset.machine_type, self._nodeset.accelerator_topology
        try:
            found = accelerators.from_machine_type(
                machine, written and keys.TOPOLOGY.parse(written)
            )
        except Invalid as error:
            self.not_carried.append(f"accelerator_topology, as {error.cause}: set node_type")
            return {}
        if found is None:
            return {}
        self._note_hosts(found)
        return _type_keys(found)

    def _note_hosts(self, accelerator: Accelerator) -> None:
        name, hosts = self._nodeset.nodeset_name, accelerator.hosts
        if not self._nodeset.accelerator_topology:
            self.changed.append(
                f"it has no accelerator_topology, so each host is a {accelerator.name} of its "
                "own. For larger slices set node_type: a nodeset has one shape"
            )
        elif hosts > 1:
            self.changed.append(
                f"-N still counts hosts, but a job takes one whole slice: -N{hosts}, or no -N. For "
                f"several, give each its own component: srun -p {name} COMMAND : -p {name} COMMAND"
            )

    def _capacity(self, zones: list[str]) -> list[Settings]:
        entries = [*self._reservation(), *self._flex_start(), *self._spot()]
        if not entries and self._tier_is_in_template():
            entries = [{"kind": _SPOT_OR_NOT}]
        if len(zones) < 2:
            return entries
        self.changed.append(f"its zones are now tried in order: {', '.join(zones)}")
        return [entry | {"zones": zones} for entry in entries or [{"kind": Tier.ON_DEMAND.value}]]

    def _tier_is_in_template(self) -> bool:
        return bool(self._nodeset.instance_template) and not self._nodeset.enable_spot_vm

    def _reservation(self) -> list[Settings]:
        """Returns the capacity entry for the nodeset's reservation, if it has one.

        A future reservation gives an unnamed entry, which the loader refuses until it is named.
        With no entry at all, the nodeset would be billed on demand.
        """
        name, future = self._nodeset.reservation_name, self._nodeset.future_reservation
        if future:
            self.not_carried.append(
                f"future_reservation: under capacity, name the reservation that {future} creates, "
                "with calendar: true if it is in calendar mode"
            )
        return [{"kind": Tier.RESERVATION.value, "reservation": name}] if name or future else []

    def _is_flex(self) -> bool:
        return is_true(self._nodeset.dws_flex.get("enabled"))

    def _flex_start(self) -> list[Settings]:
        if not self._is_flex():
            return []
        flex = dict(self._nodeset.dws_flex)
        del flex["enabled"]
        duration = flex.pop("max_run_duration", _WEEK)
        self.not_carried += [f"dws_flex.{key}" for key in flex if flex[key].lower() != "false"]
        return [{"kind": Tier.FLEX_START.value, "max_run_duration": duration}]

    def _spot(self) -> list[Settings]:
        spot, preemptible = map(is_true, (self._nodeset.enable_spot_vm, self._nodeset.preemptible))
        if preemptible and not spot:
            self.changed.append("preemptible becomes spot: Compute Engine has no preemptible TPUs")
        return [{"kind": Tier.SPOT.value}] if spot or preemptible else []

    def _public_ip(self) -> Settings:
        addresses = self._nodeset.access_config
        if any(address != {"nat_ip": ANY_ADDRESS} for address in addresses):
            self.not_carried.append("the address and tier in access_config")
        return {"enable_public_ip": "true", "enable_public_ips": "true"} if addresses else {}

    def _secure_boot(self) -> str:
        """Returns "true" for a Shielded VM, whose options are all on unless they are turned off."""
        if not is_true(self._nodeset.enable_shielded_vm):
            return ""
        options = dict(self._nodeset.shielded_instance_config)
        secure_boot = options.pop("enable_secure_boot", "true")
        turned_off = (key for key, text in options.items() if not is_true(text))
        self.not_carried += [f"shielded_instance_config.{key}" for key in turned_off]
        return "true" if is_true(secure_boot) else ""

    def _os_login(self) -> dict[str, str]:
        written = self._nodeset.enable_oslogin
        return {"enable-oslogin": "TRUE" if is_true(written) else "FALSE"} if written else {}

    def _note_software(self) -> None:
        nodeset = self._nodeset
        if nodeset.instance_template:
            self.not_carried.append(
                "what only its instance template holds: spot, the image, the disk's size and key, "
                "Secure Boot, labels, tags, metadata, the service account and public IPs"
            )
        if image := _image_path(nodeset):
            self.not_carried.append(
                f"its VM image, as hosts need no Slurm of their own; boot_image: {image} keeps it"
            )
        fill_in = "" if self._cluster.docker_image else ", which you must set, or pass --image"
        self.changed += [
            f"slurmd and jobs now run in a container, from docker_image{fill_in}. "
            "Build it from `slurm-tpu print dockerfile`, "
            "with the software that jobs found on the VM",
            "hosts boot Google's TPU image and install Docker, so they need NAT (egress: nat), "
            "a public IP, or a boot_image that has Docker",
        ]


def translate(cluster: ImportedCluster, source: str) -> Translation:
    """Returns the cluster as the text of a config. Its problems name that file as `source`."""
    return _Translator(cluster).translation(source)


def _node_count_notes(name: str, nodeset: Settings) -> list[str]:
    """Returns notes on how a job's -N changes. It does not change on a single-host nodeset."""
    hosts = _hosts(nodeset)
    if hosts is None:
        return [f"{name}: {_COUNTS_HOSTS}; slurm-tpu nodesets gives the hosts of one slice"]
    if hosts == 1:
        return []
    return [
        f"{name}: {_COUNTS_HOSTS}. For one slice use -N{hosts} in place of -N1, or no -N. "
        f"A job that says -N{hosts} today gets one slice, no longer {hosts}. "
        f"For several, give each its own component: srun -p {name} COMMAND : -p {name} COMMAND"
    ]


def _hosts(nodeset: Settings) -> int | None:
    """Returns the hosts in a slice, or None for a bad type, which the loader reports."""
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


def _with_share_keys(share: Any) -> Any:
    """Returns the share with only our keys. One in a wrong form stays, for the loader to refuse."""
    if not isinstance(share, dict):
        return share
    return {key: share[key] for key in _SHARE_KEYS if key in share}


def _in_our_spelling(source: Settings) -> Settings:
    """Returns the nodeset under our keys. Conflicting spellings stay, for the loader to refuse."""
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
    """Returns the value with booleans and whole numbers typed. A version like 2.10 stays text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if re.fullmatch("0|[1-9][0-9]{0,17}", value):
        return int(value)
    return {"true": True, "false": False}.get(value, value)


def _type_keys(accelerator: Accelerator) -> Settings:
    """Returns the fewest keys that give this slice. A type's name implies its usual layout."""
    usual = accelerators.find(accelerator.name)
    if usual is None or usual.topology != accelerator.topology:
        shape = {"version": accelerator.generation, "topology": accelerator.topology}
        return {"accelerator_config": shape}
    hosts = "" if usual.hosts == accelerator.hosts else str(accelerator.hosts)
    return {"node_type": accelerator.name, "hosts_per_slice": hosts}


def _image_path(nodeset: MachineNodeset) -> str:
    """Returns the VM image in the form that boot_image takes, or "" if none is written."""
    image = nodeset.instance_image
    name = image.get("name", nodeset.source_image)
    family = image.get("family", nodeset.source_image_family)
    # The controller's variable may hold a path that begins projects/PROJECT.
    owner = image.get("project", nodeset.source_image_project).removeprefix("projects/")
    folder = f"projects/{owner.partition('/')[0]}/global/images/" if owner else ""
    return folder + (name or f"family/{family}") if name or family else ""


def _problems(text: str, source: str) -> tuple[Problem, ...]:
    try:
        parse_config(text, source)
    except ConfigError as error:
        return error.problems
    return ()
