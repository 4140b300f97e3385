"""Reads a .tfvars file or a generated config.yaml, and hands a blueprint to its own reader.

Terraform generates config.yaml from the variables, so the two have nearly the same keys. Only the
variables leave anything to a default.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config.document import (
    MAX_DEPTH,
    ConfigError,
    Problem,
    ProblemList,
    key_path,
    parse_document,
    read_file,
)
from slurm_tpu.config.importers.blueprint import from_blueprint
from slurm_tpu.config.importers.cluster import (
    TOOLKIT_IMAGE,
    ImportedCluster,
    MachineNodeset,
    Partition,
    Settings,
    cluster_name_from,
    is_tpu_machine,
    is_true,
    names_account,
    read_machine_nodeset,
    shaped,
    tidied,
)
from slurm_tpu.config.importers.expressions import TFVARS, Scope, Unknown
from slurm_tpu.errors import UsageError

# Newer releases keep these beside config.yaml, one file each.
_FOLDERS = {"nodeset_tpu": "nodeset_tpu_configs", "partitions": "partition_configs"}
_ORDINARY_FOLDER = "nodeset_configs"
_GPU_TOPOLOGY = "1x72"
_NAME_THE_TYPE = "a generated config has no machine types: pass --var {}.machine_type=TPU_MACHINE"
# The modules that take these variables disagree on what an unset one means.
_DEFAULTS = {
    "Cluster Toolkit's controller": {"preserve_tpu": "false", "node_count_dynamic_max": "5"},
    "slurm-gcp": {"preserve_tpu": "true", "node_count_dynamic_max": "1"},
    "the nodeset module": {"preserve_tpu": "true", "node_count_dynamic_max": "0"},
}
_MACHINE_DYNAMIC_MAX = "1"
# The loader refuses this until the admin fills it in.
_MADE_BY_TERRAFORM = "the account that Terraform made"


class _Variables(Struct, kw_only=True):
    slurm_cluster_name: str = ""
    deployment_name: str = ""
    project_id: str = ""
    project: str = ""
    slurm_control_addr: str = ""
    slurm_control_host: str = ""
    slurm_control_host_port: str = ""
    slurm_bin_dir: str = ""
    nodeset_tpu: list[Settings] | dict[str, Settings] = []
    partitions: list[Partition] | dict[str, Partition] = []
    network_storage: list[Settings] = []
    disable_default_mounts: str = "false"
    enable_default_mounts: str = "true"
    enable_slurm_auth: str = "false"  # slurm.conf tells us the same


class _TopLevel(Struct, kw_only=True):
    """The variables that slurm-gcp's example cluster takes, and passes to its modules."""

    subnetwork: str = ""
    create_network: str = "false"
    create_service_accounts: str = "false"
    enable_hybrid: str = "false"
    controller_hybrid_config: Settings = {}


def read_cluster(path: Path, assigned: dict[str, str]) -> ImportedCluster:
    """Reads any supported file. Assigned variables override its own, as Terraform's -var does."""
    source = str(path)
    content = _content(path)
    variables = {name: _assigned_value(name, text) for name, text in assigned.items()}
    if "deployment_groups" in content:
        cluster = from_blueprint(content, source, variables)
    elif path.suffix.lower() == ".tfvars":
        known = _evaluated(content, _needed_variables(content) - variables.keys(), source)
        cluster = _from_variables(tidied(known | variables), source)
    elif ".tfvars" in path.name.lower():
        cluster = _from_variables(tidied(content | variables), source)
    else:
        cluster = _read_generated(path, tidied(content), tidied(variables))
    if not cluster.nodesets and not cluster.machine_nodesets:
        fix = "give a blueprint, a .tfvars file or a generated config.yaml that has one"
        raise ProblemList(source).fatal(0, "no TPU nodeset found", fix)
    return cluster


def apply_flags(
    cluster: ImportedCluster,
    path: Path,
    name: str | None,
    controller: str | None,
    image: str | None,
) -> None:
    """Sets the values that flags give. Raises UsageError if a needed one is still missing."""
    cluster.name = name or cluster.name
    cluster.controller = controller or cluster.controller
    cluster.docker_image = image or ""
    if image and not cluster.machine_nodesets:
        raise UsageError(f"--image: {path} has no nodeset with a TPU machine_type")
    if not cluster.name:
        raise UsageError(f"{path} does not name its cluster; pass --cluster-name")
    nodesets = [*cluster.nodesets, *(each.shared for each in cluster.machine_nodesets)]
    if not cluster.project_id and not all("project_id" in each for each in nodesets):
        raise UsageError(f"{path} does not name its project; pass --project")


def _assigned_value(name: str, text: str) -> Any:
    """Returns a --var's value, which is plain text unless it is a list, a mapping or quoted."""
    if not text.startswith(("[", "{", '"')):
        return text
    report = ProblemList(f"--var {name}")
    value = parse_document(text, report).plain()
    report.raise_if_any()
    return "" if value is None else value


def _read_generated(path: Path, settings: Settings, variables: Settings) -> ImportedCluster:
    """Returns the cluster in a generated config, with the machine types that `variables` give."""
    if "nodeset_name" in settings and "instance_template" in settings:
        settings = {"nodeset": [settings]}
    whole, ordinary = dict(settings), _ordinary_nodesets(settings)
    if "nodeset_name" not in settings:
        whole = {key: _files_in(path.parent / name) for key, name in _FOLDERS.items()} | settings
        ordinary = ordinary or _files_in(path.parent / _ORDINARY_FOLDER)
    rest = dict(variables)
    for nodeset in ordinary:
        variable = f"{nodeset.get('nodeset_name')}.machine_type"
        if is_tpu_machine(rest.get(variable)):
            prefix = variable.removesuffix("machine_type")
            own = [name for name in rest if name.startswith(prefix)]
            nodeset.update({name.removeprefix(prefix): rest.pop(name) for name in own})
    if any(is_tpu_machine(nodeset.get("machine_type")) for nodeset in ordinary):
        whole["nodeset"] = ordinary
    cluster = _from_generated(whole | rest, str(path))
    untyped = [str(each.get("nodeset_name")) for each in ordinary if _may_have_tpus(each)]
    if untyped and not cluster.nodesets and not cluster.machine_nodesets:
        fix = _NAME_THE_TYPE.format(untyped[0])
        raise ProblemList(str(path)).fatal(0, "no TPU nodeset found", fix)
    cluster.left_behind += [f"nodeset {name}: {_NAME_THE_TYPE.format(name)}" for name in untyped]
    return cluster


def _may_have_tpus(nodeset: Settings) -> bool:
    topology = nodeset.get("accelerator_topology", _GPU_TOPOLOGY)
    return "machine_type" not in nodeset and topology != _GPU_TOPOLOGY


def _content(path: Path) -> Settings:
    report = ProblemList(str(path))
    if path.suffix.lower() == ".tf":
        raise report.fatal(0, "Terraform's code cannot be read", "give its .tfvars or config.yaml")
    data = read_file(path)
    if path.suffix.lower() == ".tfvars":
        content = _parse_tfvars(data, str(path))
    else:
        content = parse_document(data, report).plain()
    report.raise_if_any()
    return shaped(content or {}, dict[str, Any], str(path))


def _files_in(folder: Path) -> list[Settings]:
    return [tidied(_content(file)) for file in sorted(folder.glob("*.yaml"))]


def _parse_tfvars(data: bytes, source: str) -> Any:
    """Returns a .tfvars file as text, lists and mappings, like any YAML that we read."""
    try:
        import hcl2
        from lark.exceptions import LarkError
    except ImportError:
        fix = "pip install 'slurm-tpu[tfvars]'"
        raise UsageError(f"reading .tfvars needs an extra: {fix}") from None
    options = hcl2.SerializationOptions(
        with_comments=False, preserve_heredocs=False, strip_string_quotes=True
    )
    try:
        variables = hcl2.loads(data.decode("utf-8-sig"), serialization_options=options)
    except UnicodeDecodeError:
        raise ConfigError(Problem(source, 0, "", "not UTF-8, as Terraform requires")) from None
    except (LarkError, RuntimeError) as error:
        line = max(getattr(error, "line", 0), 0)
        cause = f"not valid HCL: {str(error).splitlines()[0]}"
        raise ConfigError(Problem(source, line, "", cause)) from None
    return _as_text(variables, source, "", 0)


def _evaluated(variables: Settings, needed: Container[str], source: str) -> Settings:
    """Returns the variables with the needed ones' expressions evaluated. Raises ConfigError."""
    scope, known, problems = Scope(TFVARS, {}), dict(variables), []
    for name in (name for name in variables if name in needed):
        try:
            known[name] = scope.value(variables[name])
        except Unknown as unknown:
            fix = "write its value in place of the expression"
            problems.append(Problem(source, 0, name, str(unknown), fix))
    if problems:
        raise ConfigError(*problems)
    return known


def _as_text(value: Any, source: str, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigError(Problem(source, 0, "", f"nested deeper than the limit of {MAX_DEPTH}"))
    if isinstance(value, dict):
        return {
            str(key): _as_text(item, source, key_path(path, str(key)), depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_as_text(item, source, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, float) and path.endswith("tf_version"):
        cause = "as a number, 2.10 cannot be told from 2.1"
        raise ConfigError(Problem(source, 0, path, cause, "put the version in quotes"))
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)


def _needed_variables(settings: Settings) -> set[str]:
    """Returns the names of the variables in a .tfvars file whose values the import reads."""
    if "nodeset_name" in settings:
        return set(settings)
    return {"nodeset", *_Variables.__struct_fields__, *_TopLevel.__struct_fields__}


def _from_generated(settings: Settings, source: str) -> ImportedCluster:
    """Returns the cluster in generated settings, which are a whole cluster's or one nodeset's."""
    if "nodeset_name" in settings:
        nodeset = dict(settings)
        name = nodeset.pop("slurm_cluster_name", "")
        kind = "nodeset" if is_tpu_machine(nodeset.get("machine_type")) else "nodeset_tpu"
        settings = {kind: [nodeset], "slurm_cluster_name": name}
    found = shaped(settings, _Variables, source)
    host = found.slurm_control_addr or found.slurm_control_host
    first_port = found.slurm_control_host_port.partition("-")[0]
    ordinary = _ordinary_nodesets(settings)
    machines = [each for each in ordinary if is_tpu_machine(each.get("machine_type"))]
    return ImportedCluster(
        name=found.slurm_cluster_name or cluster_name_from(found.deployment_name),
        project_id=found.project_id or found.project,
        controller=f"{host}:{first_port}" if host and first_port else host,
        bin_dir=found.slurm_bin_dir,
        nodesets=_nodesets(found.nodeset_tpu),
        machine_nodesets=[read_machine_nodeset(each, source) for each in machines],
        partitions=_partitions(found.partitions),
        shares=found.network_storage,
        default_mounts=is_true(found.enable_default_mounts)
        and not is_true(found.disable_default_mounts),
        left_behind=_left_behind(settings, ordinary, machines),
    )


def _ordinary_nodesets(settings: Settings) -> list[Settings]:
    """Returns the entries under `nodeset`. Most have no TPU, so a malformed one is no error."""
    found = settings.get("nodeset")
    if isinstance(found, dict):
        return _nodesets({name: each for name, each in found.items() if isinstance(each, dict)})
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _left_behind(
    settings: Settings, ordinary: list[Settings], machines: list[Settings]
) -> list[str]:
    read = {*_Variables.__struct_fields__, *(["nodeset"] if machines else [])}
    plain = [str(each.get("nodeset_name")) for each in ordinary if each not in machines]
    lists = {
        "settings of the rest of the cluster": sorted(settings.keys() - read),
        "nodesets that name no TPU machine type": plain if machines else [],
    }
    return [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]


def _from_variables(settings: Settings, source: str) -> ImportedCluster:
    """Returns the cluster in Terraform's variables, with their module's defaults filled in."""
    read = _from_generated if "nodeset_name" in settings else _from_cluster_variables
    cluster = read(settings, source)
    from_toolkit = "deployment_name" in settings
    module = "Cluster Toolkit's controller" if from_toolkit else "slurm-gcp"
    if "nodeset_name" in settings:
        module = "the nodeset module"
    for nodeset in cluster.nodesets:
        for key, default in _DEFAULTS[module].items():
            if key not in nodeset:
                nodeset[key] = default
                name = nodeset.get("nodeset_name")
                cluster.assumed.append(f"{name}: {key} is {default}, the default of {module}")
        if from_toolkit and "tf_version" in nodeset:
            nodeset.setdefault("docker_image", TOOLKIT_IMAGE.format(nodeset["tf_version"]))
    cluster.machine_nodesets = [_with_defaults(each, cluster) for each in cluster.machine_nodesets]
    return cluster


def _with_defaults(nodeset: MachineNodeset, cluster: ImportedCluster) -> MachineNodeset:
    if "node_count_dynamic_max" not in nodeset.shared:
        nodeset.shared["node_count_dynamic_max"] = _MACHINE_DYNAMIC_MAX
        cluster.assumed.append(
            f"{nodeset.nodeset_name}: node_count_dynamic_max is {_MACHINE_DYNAMIC_MAX}, "
            "the default of Cluster Toolkit's controller"
        )
    return replace(nodeset, enable_oslogin=nodeset.enable_oslogin or "true")


def _from_cluster_variables(settings: Settings, source: str) -> ImportedCluster:
    top = shaped(settings, _TopLevel, source)
    rest = {key: value for key, value in settings.items() if key not in top.__struct_fields__}
    hybrid = top.controller_hybrid_config if is_true(top.enable_hybrid) else {}
    cluster = _from_generated(rest | hybrid, source)
    for nodeset in (*cluster.nodesets, *(each.shared for each in cluster.machine_nodesets)):
        if is_true(top.create_network):
            nodeset["network"] = nodeset["subnetwork"] = f"{cluster.name}-default"
        elif top.subnetwork:
            nodeset.setdefault("subnetwork", top.subnetwork)
        if is_true(top.create_service_accounts) and not names_account(nodeset):
            nodeset["service_account_email"] = _MADE_BY_TERRAFORM
    return cluster


def _nodesets(found: list[Settings] | dict[str, Settings]) -> list[Settings]:
    if isinstance(found, list):
        return found
    return [{"nodeset_name": name} | nodeset for name, nodeset in found.items()]


def _partitions(found: list[Partition] | dict[str, Partition]) -> list[Partition]:
    if isinstance(found, list):
        return found
    for name, partition in found.items():
        partition.partition_name = partition.partition_name or name
    return list(found.values())
