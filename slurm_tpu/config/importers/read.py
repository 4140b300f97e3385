"""Telling the kinds of file apart."""

from pathlib import Path
from typing import Any

from slurm_tpu.config.document import parse_document, read_file
from slurm_tpu.config.importers.blueprint import from_blueprint
from slurm_tpu.config.importers.cluster import ImportedCluster, Settings, pruned, shaped
from slurm_tpu.config.importers.tfvars import parse_tfvars
from slurm_tpu.config.importers.variables import from_generated, from_variables
from slurm_tpu.config.problems import ProblemList

# Newer releases keep these beside config.yaml, one file each.
_FOLDERS = {"nodeset_tpu": "nodeset_tpu_configs", "partitions": "partition_configs"}


def read_cluster(path: Path, variables: dict[str, str]) -> ImportedCluster:
    """Read any supported file. `variables` override its own, as on Terraform's command line."""
    source = str(path)
    settings = _settings(path)
    if "deployment_groups" in settings:
        cluster = from_blueprint(settings, source, variables)
    elif ".tfvars" in path.name.lower():
        cluster = from_variables(settings | variables, source)
    else:
        cluster = from_generated(_beside(path, settings) | settings | variables, source)
    if not cluster.nodesets:
        fix = "give a blueprint, a .tfvars file or a generated config.yaml that has one"
        raise ProblemList(source).fatal(0, "no TPU nodeset found", fix)
    return cluster


def _settings(path: Path) -> Settings:
    report = ProblemList(str(path))
    if path.suffix.lower() == ".tf":
        raise report.fatal(0, "Terraform's code cannot be read", "give its .tfvars or config.yaml")
    data = read_file(path)
    if path.suffix.lower() == ".tfvars":
        content = parse_tfvars(data, str(path))
    else:
        content = parse_document(data, report).plain()
    report.raise_if_any()
    return shaped(pruned(content) or {}, dict[str, Any], str(path))


def _beside(path: Path, settings: Settings) -> Settings:
    if "nodeset_name" in settings:
        return {}
    return {
        key: [_settings(file) for file in sorted((path.parent / folder).glob("*.yaml"))]
        for key, folder in _FOLDERS.items()
    }
