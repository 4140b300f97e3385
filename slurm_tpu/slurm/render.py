"""From the config and the site's files to the text of ours. Writes nothing."""

from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import guard, hostlist, prolog, records, rendered, topology, version
from slurm_tpu.slurm.conffile import format_line
from slurm_tpu.slurm.settings import cluster_settings
from slurm_tpu.slurm.target import Target

_NOTICE = f"{rendered.SIGNATURE} Do not edit: change the config and render again."


def render(target: Target) -> dict[str, str]:
    """The text of each file, by name. slurm-tpu.conf is last, as it refers to the others."""
    _refuse_clashes(target)
    files = {
        rendered.GUARD_FILE: f"-- {_NOTICE}\n\n{guard.guard_script(target)}",
        rendered.PROLOG_FILE: f"#!/bin/bash\n# {_NOTICE}\n\n{prolog.prolog_script(target)}",
        rendered.TOPOLOGY_FILE: _text(topology.topology_conf(target)),
    }
    if target.uses_topology_yaml:
        files[rendered.TOPOLOGY_YAML_FILE] = _text(topology.topology_yaml(target))
    return files | {rendered.CONF_FILE: _text(_slurm_conf(target))}


def _text(lines: list[str]) -> str:
    return "\n".join([f"# {_NOTICE}", "", *lines, ""])


def _slurm_conf(target: Target) -> list[str]:
    config = target.config
    lines = ["# slurm-tpu reads these lines back, even when its config is broken."]
    lines += rendered.notes(
        {
            "nodes": hostlist.fold(target.nodes),
            "state_dir": config.state_dir,
            "log_dir": config.log_dir,
            "bin_dir": config.slurm.bin_dir,
            "placeholder_address": config.slurm.placeholder_address,
            "slurm_version": version.spell(target.version),
            "folder": str(target.folder),
        }
    )
    why = ""
    for setting in cluster_settings(target):
        if setting.why != why:
            why = setting.why
            lines += ["", f"# {why}"]
        lines.append(format_line({setting.key: setting.value}))
    for nodeset in target.nodesets:
        accelerator = nodeset.accelerator
        lines += [
            "",
            f"# {nodeset.node_count // accelerator.hosts} x {accelerator.name}",
            format_line(records.node_record(target, nodeset)),
            format_line(records.partition_record(target, nodeset)),
        ]
    return lines


def _refuse_clashes(target: Target) -> None:
    """slurmctld would not start with any of these."""
    site = target.site
    ours = {nodeset.name for nodeset in target.nodesets}
    for line in site.records("PartitionName"):
        if line.value in ours:
            raise UsageError(
                f"{line.where}: the partition {line.value} has the name of a nodeset; "
                "remove the line, or rename one of them"
            )
    if taken := [name for name in target.site_nodes if name in target.nodes]:
        raise UsageError(
            f"{site.path} already declares {hostlist.fold(taken)}; "
            "remove those NodeName lines, as slurm-tpu writes its own"
        )
    if "block" in (site.get("TopologyPlugin") or "").lower() and not target.uses_topology_yaml:
        raise UsageError(
            f"{site.find('TopologyPlugin')[-1].where}: slices need topology/tree, which would "
            "replace your topology/block. From Slurm "
            f"{version.spell(version.TOPOLOGY_PER_PARTITION)} both can be used: describe your "
            "blocks in topology.yaml, then render again"
        )
