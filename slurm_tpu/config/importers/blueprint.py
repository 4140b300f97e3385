"""A Cluster Toolkit blueprint."""

import re
from collections.abc import Container, Iterable

from msgspec import Struct

from slurm_tpu.config.importers.cluster import (
    TOOLKIT_IMAGE,
    ImportedCluster,
    MachineNodeset,
    Partition,
    Settings,
    cluster_name_from,
    is_true,
    shaped,
)
from slurm_tpu.config.importers.expressions import Scope, Unknown
from slurm_tpu.config.importers.machines import MODULE_INPUTS, is_tpu_machine, read_machine_nodeset
from slurm_tpu.config.problems import quoted

_NODESET = "schedmd-slurm-gcp-v6-nodeset-tpu"
_MACHINE_NODESET = "schedmd-slurm-gcp-v6-nodeset"
_PARTITION = "schedmd-slurm-gcp-v6-partition"
_CONTROLLER = "schedmd-slurm-gcp-v6-controller"
_NETWORKS = ("vpc", "pre-existing-vpc", "pre-existing-subnetwork")
_EXISTING_SHARE = "pre-existing-network-storage"
_DEPLOYED_SHARES = ("filestore", "nfs-server", "cloud-storage-bucket", "managed-lustre")

# A deployment variable feeds each module input of the same name.
_NODESET_INPUTS = (
    *("project_id", "zone", "node_type", "accelerator_config", "tf_version", "docker_image"),
    *("node_count_static", "node_count_dynamic_max", "preemptible", "preserve_tpu", "reserved"),
    *("data_disks", "enable_public_ips", "disable_public_ips", "subnetwork_self_link"),
    *("service_account_email", "service_account_scopes", "network_storage"),
)
_NETWORK_INPUTS = (
    "network_name",
    "subnetwork_name",
    "subnetwork_self_link",
    "project_id",
    "project",
    "region",
)
_CONTROLLER_INPUTS = (
    *("slurm_cluster_name", "deployment_name", "project_id", "network_storage"),
    *("enable_default_mounts", "disable_default_mounts", "enable_slurm_auth"),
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


def from_blueprint(settings: Settings, source: str, variables: dict[str, str]) -> ImportedCluster:
    blueprint = shaped(settings, _Blueprint, source)
    blueprint.vars |= variables
    return _Reader(blueprint, source).cluster()


class _Reader:
    def __init__(self, blueprint: _Blueprint, source: str) -> None:
        self._source = source
        self._vars = blueprint.vars
        self._modules = [
            module for group in blueprint.deployment_groups for module in group.modules
        ]
        self._scope = Scope({"vars": blueprint.vars})
        self._left_behind: list[str] = []
        self._assumed: list[str] = []

    def cluster(self) -> ImportedCluster:
        for network in self._of_kind(*_NETWORKS):
            self._scope.names[network.id] = self._network_outputs(network)
        nodesets = {module.id: self._nodeset(module) for module in self._of_kind(_NODESET)}
        machines = {module.id: self._machine_nodeset(module) for module in self._tpu_machines()}
        names = {key: nodeset["nodeset_name"] for key, nodeset in nodesets.items()}
        names |= {key: nodeset.nodeset_name for key, nodeset in machines.items()}
        controller = next(iter(self._of_kind(_CONTROLLER)), _Module("controller", ""))
        inputs = self._inputs(controller, _CONTROLLER_INPUTS)
        self._leave_the_rest(controller, _CONTROLLER_INPUTS)
        derived_name = cluster_name_from(str(inputs.get("deployment_name", "")))
        partitions = [self._partition(module, names) for module in self._of_kind(_PARTITION)]
        shares = self._shares(controller, inputs)
        self._leave_other_modules(names)
        return ImportedCluster(
            name=str(inputs.get("slurm_cluster_name", derived_name)),
            project_id=str(inputs.get("project_id", "")),
            nodesets=list(nodesets.values()),
            machine_nodesets=list(machines.values()),
            partitions=partitions,
            shares=shares,
            default_mounts=is_true(inputs.get("enable_default_mounts", "true"))
            and not is_true(inputs.get("disable_default_mounts")),
            slurm_auth=is_true(inputs.get("enable_slurm_auth")),
            left_behind=self._left_behind,
            assumed=self._assumed,
        )

    def _leave_other_modules(self, nodeset_ids: Container[str]) -> None:
        read = (_PARTITION, _CONTROLLER, _EXISTING_SHARE, *_NETWORKS, *_DEPLOYED_SHARES)
        unread = (module.id for module in self._modules if module.kind not in read)
        if others := [name for name in unread if name not in nodeset_ids]:
            self._left_behind.append(f"modules that are not TPU nodesets: {', '.join(others)}")

    def _nodeset(self, module: _Module) -> Settings:
        nodeset = _NODESET_DEFAULTS | self._nodeset_inputs(module, _NODESET_INPUTS)
        nodeset.setdefault("docker_image", TOOLKIT_IMAGE.format(nodeset["tf_version"]))
        return nodeset

    def _tpu_machines(self) -> list[_Module]:
        modules = self._of_kind(_MACHINE_NODESET)
        return [module for module in modules if is_tpu_machine(self._machine_type(module))]

    def _machine_type(self, module: _Module) -> object:
        try:
            return self._scope.value((self._vars | module.settings).get("machine_type", ""))
        except Unknown:
            return ""

    def _machine_nodeset(self, module: _Module) -> MachineNodeset:
        inputs = _MACHINE_DEFAULTS | self._nodeset_inputs(module, MODULE_INPUTS)
        if "labels" in module.settings:  # they add to the deployment's, unlike any other input
            common = self._inputs(_Module("vars", ""), ("labels",))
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

    def _nodeset_inputs(self, module: _Module, keys: tuple[str, ...]) -> Settings:
        """The module's settings, with its name and what the modules that it uses give it."""
        inputs = self._inputs(module, (*module.settings, *keys))
        name = re.sub("[^a-z0-9]", "", str(inputs.pop("name", module.id)))[:14]
        for network in self._used(module, *_NETWORKS):
            if "subnetwork_self_link" not in module.settings:
                inputs |= self._scope.names[network.id]
        known = self._used(module, *_NETWORKS, _EXISTING_SHARE, *_DEPLOYED_SHARES)
        self._left_behind += [
            f"{name}: what it takes from the module {other}, such as a service account or network"
            for other in module.use
            if other not in [each.id for each in known]
        ]
        nodeset = {"nodeset_name": name, **inputs}
        shares = self._shares(module, inputs)
        return nodeset | {"network_storage": shares} if shares else nodeset

    def _partition(self, module: _Module, names: dict[str, str]) -> Partition:
        members = [names[used] for used in module.use if used in names]
        if not members:
            return Partition()
        inputs = self._inputs(module, _PARTITION_INPUTS)
        self._leave_the_rest(module, _PARTITION_INPUTS)
        inputs |= {"default": inputs.get("is_default", "false"), "partition_nodeset_tpu": members}
        return shaped(inputs, Partition, self._source)

    def _network_outputs(self, module: _Module) -> Settings:
        inputs = self._inputs(module, (*_NETWORK_INPUTS, "deployment_name", "subnetworks"))
        if "subnetwork_self_link" in inputs:
            return {"subnetwork_self_link": inputs["subnetwork_self_link"]}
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

    def _shares(self, module: _Module, inputs: Settings) -> list[Settings]:
        """The module's network storage. A share not yet deployed has only its mount point."""
        shares = shaped(inputs.get("network_storage", []), list[Settings], self._source)
        for share in self._used(module, _EXISTING_SHARE):
            shares.append({"local_mount": "/mnt"} | self._inputs(share, _SHARE_INPUTS))
        for share in self._used(module, *_DEPLOYED_SHARES):
            shares.append({"local_mount": share.id} | self._inputs(share, ("local_mount",)))
        return shares

    def _inputs(self, module: _Module, keys: Iterable[str]) -> Settings:
        written = self._vars | module.settings
        inputs = {}
        for key in (key for key in dict.fromkeys(keys) if key in written):
            try:
                inputs[key] = self._scope.value(written[key])
            except Unknown as unknown:
                value = quoted(str(unknown))
                self._left_behind.append(f"{module.id}: {key}, as we cannot work out {value}")
        return inputs

    def _leave_the_rest(self, module: _Module, read: tuple[str, ...]) -> None:
        rest = [key for key in module.settings if key not in read]
        if rest:
            self._left_behind.append(f"{module.id}: {', '.join(rest)}")

    def _of_kind(self, *kinds: str) -> list[_Module]:
        return [module for module in self._modules if module.kind in kinds]

    def _used(self, user: _Module, *kinds: str) -> list[_Module]:
        return [module for module in self._of_kind(*kinds) if module.id in user.use]
