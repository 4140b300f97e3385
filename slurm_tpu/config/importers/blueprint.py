"""Reads a Cluster Toolkit blueprint.

An unknown value is never taken as unset. An address or an account that only a deployment knows is
written as its reference, which the loader then refuses. Any other unknown value stops the import,
if our config depends on it.
"""

import re
from collections.abc import Container, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config import keys
from slurm_tpu.config.document import ConfigError, Problem, quoted
from slurm_tpu.config.importers.cluster import (
    CARRIED,
    MODULE_INPUTS,
    TOOLKIT_IMAGE,
    ImportedCluster,
    MachineNodeset,
    Partition,
    Settings,
    cluster_name_from,
    is_tpu_machine,
    is_true,
    read_machine_nodeset,
    shaped,
    tidied,
)
from slurm_tpu.config.importers.expressions import BLUEPRINT, Scope, Unknown

_NODESET = "schedmd-slurm-gcp-v6-nodeset-tpu"
_MACHINE_NODESET = "schedmd-slurm-gcp-v6-nodeset"
_PARTITION = "schedmd-slurm-gcp-v6-partition"
_CONTROLLER = "schedmd-slurm-gcp-v6-controller"
_NETWORKS = ("vpc", "pre-existing-vpc", "pre-existing-subnetwork")
_ACCOUNT = "service-account"
_EXISTING_SHARE = "pre-existing-network-storage"
# Each module that deploys a share, with the defaults of what it gives to those that use it.
_DEPLOYED_SHARES: dict[str, Settings] = {
    "filestore": {"local_mount": "/shared", "filestore_share_name": "nfsshare"},
    "nfs-server": {"local_mounts": ["/data"]},
    "cloud-storage-bucket": {"local_mount": "/mnt", "mount_options": "implicit_dirs"},
    "managed-lustre": {"local_mount": "/shared", "remote_mount": ""},
}
_SHARES = (_EXISTING_SHARE, *_DEPLOYED_SHARES)
_SHARE_REFERENCE = re.compile(r"\$\(\s*([\w-]+)\.network_storage\s*\)")
# The loader refuses an expression under these keys, and so shows the line to fill in.
_LEFT_TO_FILL_IN = ("service_account_email", "subnetwork_self_link")

# A deployment variable sets each module input of the same name.
_NODESET_INPUTS = (
    *("project_id", "zone", "node_type", "accelerator_config", "tf_version", "docker_image"),
    *("node_count_static", "node_count_dynamic_max", "preemptible", "preserve_tpu", "reserved"),
    *("data_disks", "enable_public_ips", "disable_public_ips", "subnetwork_self_link"),
    *("service_account_email", "service_account_scopes"),
)
_NETWORK_INPUTS = (
    *("network_name", "subnetwork_name", "subnetworks"),
    *("project_id", "project", "region", "deployment_name"),
)
_CONTROLLER_INPUTS = (
    *("slurm_cluster_name", "deployment_name", "project_id"),
    *("enable_default_mounts", "disable_default_mounts"),
)
_PARTITION_INPUTS = (
    *("partition_name", "partition_conf", "is_default"),
    *("resume_timeout", "suspend_time", "suspend_timeout"),
)
_SHARE_INPUTS = ("server_ip", "remote_mount", "local_mount", "fs_type", "mount_options")
_NODESET_DEFAULTS = {
    "tf_version": "2.14.0",
    "preserve_tpu": "false",
    "node_count_dynamic_max": "0",
    "service_account_scopes": ["cloud-platform"],
}
_MACHINE_DEFAULTS = {"enable_oslogin": "true", "service_account_scopes": ["cloud-platform"]}
_MACHINE_DYNAMIC_MAX = "10"


class _Module(Struct):
    id: str
    source: str
    use: list[str] = []
    settings: Settings = {}

    @property
    def kind(self) -> str:
        """The module's folder, whether its source is embedded, local or a git address."""
        return self.source.partition("?")[0].rstrip("/").rpartition("/")[2]


class _Group(Struct):
    modules: list[_Module] = []


class _Blueprint(Struct):
    deployment_groups: list[_Group]
    vars: Settings = {}


def from_blueprint(content: Settings, source: str, variables: Settings) -> ImportedCluster:
    """Reads a blueprint. A variable named MODULE.NAME gives that module's setting or output."""
    blueprint = shaped(_without_nulls(content), _Blueprint, source)
    blueprint.vars |= {name: value for name, value in variables.items() if "." not in name}
    reader = _Reader(blueprint, source)
    for name, value in variables.items():
        if "." in name:
            reader.supply(name, value)
    return reader.cluster()


def _without_nulls(value: Any) -> Any:
    """Returns the blueprint without its nulls, except in vars and settings, where they matter."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("vars", "settings") else _without_nulls(item)
        for key, item in value.items()
        if item is not None
    }


class _Reader:
    def __init__(self, blueprint: _Blueprint, source: str) -> None:
        self._source = source
        self._vars = blueprint.vars
        self._modules = [
            module for group in blueprint.deployment_groups for module in group.modules
        ]
        self._scope = Scope(BLUEPRINT, blueprint.vars)
        self._unknown: list[Problem] = []
        self._left_behind: list[str] = []
        self._assumed: list[str] = []

    def supply(self, path: str, value: Any) -> None:
        module_id, _, name = path.partition(".")
        module = next((each for each in self._modules if each.id == module_id), None)
        if module is None:
            cause = f"there is no module {quoted(module_id)}"
            raise ConfigError(Problem(self._source, 0, f"--var {quoted(path)}", cause))
        module.settings[name] = self._scope.outputs.setdefault(module_id, {})[name] = value

    def cluster(self) -> ImportedCluster:
        for network in self._of_kind(*_NETWORKS):
            self._publish_outputs(network)
        nodesets = {module.id: self._nodeset(module) for module in self._of_kind(_NODESET)}
        machines = {module.id: self._machine_nodeset(module) for module in self._tpu_machines()}
        names = {key: nodeset["nodeset_name"] for key, nodeset in nodesets.items()}
        names |= {key: nodeset.nodeset_name for key, nodeset in machines.items()}
        controller = next(iter(self._of_kind(_CONTROLLER)), _Module("controller", ""))
        inputs = self._inputs(controller, _CONTROLLER_INPUTS)
        self._note_unread_settings(
            controller, (*_CONTROLLER_INPUTS, "network_storage", "enable_slurm_auth")
        )
        derived_name = cluster_name_from(str(inputs.get("deployment_name", "")))
        partitions = [self._partition(module, names) for module in self._of_kind(_PARTITION)]
        shares = self._shares(controller)
        if self._unknown:
            raise ConfigError(*dict.fromkeys(self._unknown))
        self._note_other_modules(names)
        return ImportedCluster(
            name=str(inputs.get("slurm_cluster_name", derived_name)),
            project_id=str(inputs.get("project_id", "")),
            nodesets=list(nodesets.values()),
            machine_nodesets=list(machines.values()),
            partitions=partitions,
            shares=shares,
            default_mounts=is_true(inputs.get("enable_default_mounts", "true"))
            and not is_true(inputs.get("disable_default_mounts")),
            left_behind=self._left_behind,
            assumed=self._assumed,
        )

    def _publish_outputs(self, network: _Module) -> None:
        """Lets expressions refer to a network. An unknown value in it matters only if used."""
        before = len(self._unknown)
        outputs = self._network_outputs(network)
        if len(self._unknown) == before:
            self._scope.outputs[network.id] = outputs | self._scope.outputs.get(network.id, {})
        del self._unknown[before:]

    def _note_other_modules(self, nodeset_ids: Container[str]) -> None:
        read = (_PARTITION, _CONTROLLER, *_NETWORKS, *_SHARES)
        unread = (module.id for module in self._modules if module.kind not in read)
        if others := [name for name in unread if name not in nodeset_ids]:
            self._left_behind.append(f"modules that are not TPU nodesets: {', '.join(others)}")

    def _nodeset(self, module: _Module) -> Settings:
        carried = keys.NODESET.spellings()
        nodeset = _NODESET_DEFAULTS | self._nodeset_inputs(module, _NODESET_INPUTS, carried)
        nodeset.setdefault("docker_image", TOOLKIT_IMAGE.format(nodeset["tf_version"]))
        return nodeset

    def _tpu_machines(self) -> list[_Module]:
        modules = self._of_kind(_MACHINE_NODESET)
        return [module for module in modules if is_tpu_machine(self._machine_type(module))]

    def _machine_type(self, module: _Module) -> object:
        return self._inputs(module, ("machine_type",)).get("machine_type", "")

    def _machine_nodeset(self, module: _Module) -> MachineNodeset:
        inputs = _MACHINE_DEFAULTS | self._nodeset_inputs(module, MODULE_INPUTS, CARRIED)
        if "labels" in module.settings:  # they add to the deployment's, unlike any other input
            common = self._inputs(_Module(module.id, module.source), ("labels",))
            both = [each.get("labels", {}) for each in (common, inputs)]
            first, second = shaped(both, list[Settings], self._source)
            inputs["labels"] = first | second
        if "node_count_dynamic_max" not in inputs:
            inputs["node_count_dynamic_max"] = _MACHINE_DYNAMIC_MAX
            self._assumed.append(
                f"{inputs['nodeset_name']}: node_count_dynamic_max is {_MACHINE_DYNAMIC_MAX}, "
                "the default of the nodeset module"
            )
        return read_machine_nodeset(inputs, self._source)

    def _nodeset_inputs(
        self, module: _Module, from_vars: tuple[str, ...], carried: Container[str]
    ) -> Settings:
        """Returns the module's settings, with its name and the outputs of the modules it uses."""
        settings = self._references_by_use(module) | module.settings
        inputs: Settings = {}
        for key in dict.fromkeys((*module.settings, *settings, *from_vars)):
            if key != "network_storage":
                inputs |= self._nodeset_input(replace(module, settings=settings), key, carried)
        name = re.sub("[^a-z0-9]", "", str(inputs.pop("name", module.id)))[:14]
        for network in self._used(module, *_NETWORKS):
            if "subnetwork_self_link" not in module.settings:
                inputs |= self._network_outputs(network)
        known = self._used(module, _ACCOUNT, *_NETWORKS, *_SHARES)
        self._left_behind += [
            f"{name}: what it takes from the module {other}, such as a service account or network"
            for other in module.use
            if other not in [each.id for each in known]
        ]
        nodeset = {"nodeset_name": name, **inputs}
        shares = self._shares(module)
        return nodeset | {"network_storage": shares} if shares else nodeset

    def _references_by_use(self, module: _Module) -> Settings:
        """Returns the settings that `use` stands for, where only a deployment knows the value.

        A nodeset must have a subnetwork. If nothing else gives one, it must come from one of the
        modules that the nodeset uses.
        """
        givers = {"service_account_email": [each.id for each in self._used(module, _ACCOUNT)]}
        if not self._used(module, *_NETWORKS) and "subnetwork_self_link" not in self._vars:
            without = [each.id for each in self._used(module, _ACCOUNT, "startup-script", *_SHARES)]
            givers["subnetwork_self_link"] = [each for each in module.use if each not in without]
        return {key: f"$({ids[0]}.{key})" for key, ids in givers.items() if ids}

    def _nodeset_input(self, module: _Module, key: str, carried: Container[str]) -> Settings:
        try:
            return self._input(module, key)
        except Unknown as unknown:
            if key in _LEFT_TO_FILL_IN and not unknown.variable:
                return {key: (self._vars | module.settings)[key]}
            if key in carried:
                self._refuse(module, key, unknown)
            else:
                self._left_behind.append(f"{module.id}: {key}")
            return {}

    def _partition(self, module: _Module, names: dict[str, str]) -> Partition:
        members = [names[used] for used in module.use if used in names]
        if not members:
            return Partition()
        inputs = self._inputs(module, _PARTITION_INPUTS)
        self._note_unread_settings(module, _PARTITION_INPUTS)
        inputs |= {"default": inputs.get("is_default", "false"), "partition_nodeset_tpu": members}
        return shaped(inputs, Partition, self._source)

    def _network_outputs(self, module: _Module) -> Settings:
        if linked := self._inputs(module, ("subnetwork_self_link",)):
            return linked
        inputs = self._inputs(_with_first_subnetwork(module), _NETWORK_INPUTS)
        if module.kind == "pre-existing-subnetwork":
            name, host = inputs.get("subnetwork_name", ""), inputs.get("project")
            path = f"projects/{host}/regions/{inputs.get('region')}/subnetworks/{name}"
            return {"subnetwork_self_link": path if host else name}
        if module.kind == "vpc":
            prefix = str(inputs.get("deployment_name", "")).replace("_", "-")
            listed = shaped(inputs.get("subnetworks", [{}]), list[Settings], self._source)
            network = inputs.get("network_name", f"{prefix}-net")
            primary = inputs.get("subnetwork_name", f"{prefix}-primary-subnet")
            subnetwork = listed[0].get("subnet_name", primary)
        else:
            network = inputs.get("network_name", "default")
            subnetwork = inputs.get("subnetwork_name", network)
        if "project_id" in module.settings and "project_id" in inputs:
            network = f"projects/{inputs['project_id']}/global/networks/{network}"
            if "region" in inputs:
                region = f"projects/{inputs['project_id']}/regions/{inputs['region']}"
                subnetwork = f"{region}/subnetworks/{subnetwork}"
        return {"network_self_link": network, "subnetwork_self_link": subnetwork}

    def _shares(self, module: _Module) -> list[Settings]:
        """Returns the module's own shares, and those of the modules that it names or uses."""
        written = module.settings.get("network_storage")
        items = written if isinstance(written, list) else [written]
        named = [match[1] for item in items if (match := _SHARE_REFERENCE.fullmatch(str(item)))]
        givers = [each for each in self._of_kind(*_SHARES) if each.id in (*named, *module.use)]
        if named and set(named) <= {each.id for each in givers}:
            rest = [item for item in items if not _SHARE_REFERENCE.fullmatch(str(item))]
            module = replace(module, settings={"network_storage": rest})
        listed = self._inputs(module, ("network_storage",)).get("network_storage", [])
        shares = shaped(listed, list[Settings], self._source)
        return shares + [share for giver in givers for share in self._shares_of(giver)]

    def _shares_of(self, module: _Module) -> list[Settings]:
        if module.kind == _EXISTING_SHARE:
            return [{"local_mount": "/mnt"} | self._inputs(module, _SHARE_INPUTS)]
        defaults = _DEPLOYED_SHARES[module.kind]
        address = "gcs_bucket_name" if module.kind == "cloud-storage-bucket" else "server_ip"
        inputs = defaults | self._inputs(module, (*defaults, "mount_options"))
        known = self._scope.outputs.get(module.id, {}).get(address, f"$({module.id}.{address})")
        share = {key: inputs[key] for key in _SHARE_INPUTS if key in inputs}
        if module.kind == "cloud-storage-bucket":
            return [share | {"remote_mount": known, "fs_type": "gcsfuse"}]
        share = {"server_ip": known} | share
        if module.kind == "filestore":
            return [share | {"remote_mount": f"/{inputs['filestore_share_name']}"}]
        if module.kind == "managed-lustre":
            remote = "/" + str(share["remote_mount"]).lstrip("/")
            return [share | {"remote_mount": remote, "fs_type": "lustre"}]
        folders = shaped(inputs["local_mounts"], list[str], self._source)
        return [
            share | {"remote_mount": f"/exports{each}", "local_mount": each} for each in folders
        ]

    def _inputs(self, module: _Module, names: Iterable[str]) -> Settings:
        """Returns the module's inputs that are set. An unknown value fails the import."""
        inputs: Settings = {}
        for key in names:
            try:
                inputs |= self._input(module, key)
            except Unknown as unknown:
                self._refuse(module, key, unknown)
        return inputs

    def _input(self, module: _Module, key: str) -> Settings:
        if key in module.settings:
            return tidied({key: self._scope.value(module.settings[key])})
        return tidied({key: self._scope.variable(key)}) if key in self._vars else {}

    def _refuse(self, module: _Module, key: str, unknown: Unknown) -> None:
        name = unknown.variable or f"{module.id}.{key}"
        flag = "--project" if name == "project_id" else f"--var {name}=VALUE"
        where = f"vars.{name}" if unknown.variable else name
        self._unknown.append(Problem(self._source, 0, where, str(unknown), f"pass {flag}"))

    def _note_unread_settings(self, module: _Module, read: tuple[str, ...]) -> None:
        rest = [key for key in module.settings if key not in read]
        if rest:
            self._left_behind.append(f"{module.id}: {', '.join(rest)}")

    def _of_kind(self, *kinds: str) -> list[_Module]:
        return [module for module in self._modules if module.kind in kinds]

    def _used(self, user: _Module, *kinds: str) -> list[_Module]:
        return [module for module in self._of_kind(*kinds) if module.id in user.use]


def _with_first_subnetwork(network: _Module) -> _Module:
    """Returns the module with only the name of its first subnetwork, as the rest is not needed."""
    match network.settings.get("subnetworks"):
        case [{"subnet_name": name}, *_]:
            return replace(
                network, settings=network.settings | {"subnetworks": [{"subnet_name": name}]}
            )
    return network
