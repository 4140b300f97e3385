"""From the config and the site's files to the text of ours. Writes nothing."""

from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.render import guard, nodes, settings, topology
from slurm_tpu.slurm.render.settings import cluster_settings
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.slurm.syntax import format_line

_NOTICE = f"{site_conf.SIGNATURE} Do not edit: change the config and render again."


def render(target: Target) -> dict[str, str]:
    """The text of each file, by name. slurm-tpu.conf is last, as it refers to the others."""
    files = {
        site_conf.GUARD_FILE: f"-- {_NOTICE}\n\n{guard.guard_script(target)}",
        site_conf.PROLOG_FILE: f"#!/bin/bash\n# {_NOTICE}\n\n{settings.prolog_script(target)}",
        site_conf.TOPOLOGY_FILE: _text(topology.topology_conf(target)),
    }
    if nodes.has_our_file(target):
        files[site_conf.GRES_FILE] = _text(nodes.gres_conf(target))
    if target.writes_topology_yaml:
        files[site_conf.WHOLE_TOPOLOGY_FILE] = _text(topology.whole_topology_yaml(target))
    elif target.uses_topology_yaml and target.needs_switches:
        files[site_conf.TOPOLOGY_YAML_FILE] = _text(topology.topology_yaml(target))
    return files | {site_conf.CONF_FILE: _text(_slurm_conf(target))}


def _text(lines: list[str]) -> str:
    return "\n".join([f"# {_NOTICE}", "", *lines, ""])


def _slurm_conf(target: Target) -> list[str]:
    config = target.config
    lines = ["# slurm-tpu reads these lines back, even when its config is broken."]
    lines += site_conf.notes(
        {
            "nodes": hostlist.fold(target.nodes),
            "state_dir": config.state_dir,
            "log_dir": config.log_dir,
            "bin_dir": config.slurm.bin_dir,
            "placeholder_address": config.slurm.placeholder_address,
            "slurm_version": version.spell(target.version),
            "folder": str(target.folder),
            **site_conf.topology_notes(target.blocks),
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
            format_line(nodes.node_record(target, nodeset)),
            format_line(nodes.partition_record(target, nodeset)),
        ]
    return lines
