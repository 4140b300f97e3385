"""Telling the kinds of file apart."""

from pathlib import Path
from typing import Any

from slurm_tpu.config.document import parse_document, read_file
from slurm_tpu.config.importers.blueprint import from_blueprint
from slurm_tpu.config.importers.cluster import ImportedCluster, Settings, shaped
from slurm_tpu.config.importers.machines import is_tpu_machine, tidied
from slurm_tpu.config.importers.terraform import (
    evaluated,
    from_generated,
    from_variables,
    ordinary_nodesets,
    parse_tfvars,
    read_variables,
)
from slurm_tpu.config.problems import ProblemList

# Newer releases keep these beside config.yaml, one file each.
_FOLDERS = {"nodeset_tpu": "nodeset_tpu_configs", "partitions": "partition_configs"}
_ORDINARY_FOLDER = "nodeset_configs"
_GPU_TOPOLOGY = "1x72"
_NAME_THE_TYPE = "a generated config has no machine types: pass --var {}.machine_type=TPU_MACHINE"


def read_cluster(path: Path, assigned: dict[str, str]) -> ImportedCluster:
    """Reads any supported file. Assigned variables override its own, as Terraform's -var does."""
    source = str(path)
    content = _content(path)
    variables = {name: _assigned_value(name, text) for name, text in assigned.items()}
    if "deployment_groups" in content:
        cluster = from_blueprint(content, source, variables)
    elif path.suffix.lower() == ".tfvars":
        known = evaluated(content, read_variables(content) - variables.keys(), source)
        cluster = from_variables(tidied(known | variables), source)
    elif ".tfvars" in path.name.lower():
        cluster = from_variables(tidied(content | variables), source)
    else:
        cluster = _generated(path, tidied(content), tidied(variables))
    if not cluster.nodesets and not cluster.machine_nodesets:
        fix = "give a blueprint, a .tfvars file or a generated config.yaml that has one"
        raise ProblemList(source).fatal(0, "no TPU nodeset found", fix)
    return cluster


def _assigned_value(name: str, text: str) -> Any:
    """Returns a --var's value, which is plain text unless it is a list, a mapping or quoted."""
    if not text.startswith(("[", "{", '"')):
        return text
    report = ProblemList(f"--var {name}")
    value = parse_document(text, report).plain()
    report.raise_if_any()
    return "" if value is None else value


def _generated(path: Path, settings: Settings, variables: Settings) -> ImportedCluster:
    """The cluster in a generated config, with the machine types that `variables` supply."""
    if "nodeset_name" in settings and "instance_template" in settings:
        settings = {"nodeset": [settings]}
    whole = _beside(path, settings) | settings
    ordinary = ordinary_nodesets(whole) or _ordinary_beside(path, settings)
    rest = dict(variables)
    for nodeset in ordinary:
        variable = f"{nodeset.get('nodeset_name')}.machine_type"
        if is_tpu_machine(rest.get(variable)):
            prefix = variable.removesuffix("machine_type")
            own = [name for name in rest if name.startswith(prefix)]
            nodeset.update({name.removeprefix(prefix): rest.pop(name) for name in own})
    if any(is_tpu_machine(nodeset.get("machine_type")) for nodeset in ordinary):
        whole["nodeset"] = ordinary
    cluster = from_generated(whole | rest, str(path))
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
        content = parse_tfvars(data, str(path))
    else:
        content = parse_document(data, report).plain()
    report.raise_if_any()
    return shaped(content or {}, dict[str, Any], str(path))


def _beside(path: Path, settings: Settings) -> Settings:
    if "nodeset_name" in settings:
        return {}
    return {key: _files_in(path.parent / folder) for key, folder in _FOLDERS.items()}


def _ordinary_beside(path: Path, settings: Settings) -> list[Settings]:
    return [] if "nodeset_name" in settings else _files_in(path.parent / _ORDINARY_FOLDER)


def _files_in(folder: Path) -> list[Settings]:
    return [tidied(_content(file)) for file in sorted(folder.glob("*.yaml"))]
