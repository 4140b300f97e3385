"""One switch a slice, with no parent: no job can then span two slices, or parts of two."""

import json

from slurm_tpu.core.values.slices import nodeset_slices
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.render.nodes_and_partitions import TOPOLOGY_NAME
from slurm_tpu.slurm.conf.target import Target, hosts

CATCH_ALL = "slurm-tpu-others"


def topology_conf(target: Target) -> list[str]:
    if not target.needs_switches:
        return ["# Single hosts need no switches, so topology.conf need not include this file."]
    lines = [f"SwitchName={name} Nodes={nodes}" for name, nodes in switches(target).items()]
    if others := unswitched(target):
        lines += [
            "",
            "# The site's own nodes: under topology/tree, a node with no switch runs no jobs.",
            f"SwitchName={CATCH_ALL} Nodes={hostlist.fold(others)}",
        ]
    return lines


def topology_yaml(target: Target) -> list[str]:
    """One more entry for the site's list. Only our partitions use it."""
    lines = [f"- topology: {TOPOLOGY_NAME}", "  cluster_default: false", "  tree:", "    switches:"]
    for name, nodes in switches(target).items():
        lines += [f"      - switch: {json.dumps(name)}", f"        nodes: {json.dumps(nodes)}"]
    return lines


def switches(target: Target) -> dict[str, str]:
    """Each switch's nodes, by name. Single hosts share a switch, so a job may take several."""
    result: dict[str, str] = {}
    for nodeset in target.nodesets:
        if nodeset.accelerator.hosts == 1:
            groups = [target.names(nodeset, nodeset.node_count)]
        else:
            slices = nodeset_slices(target.config.cluster_name, nodeset)
            groups = [list(slice_.hosts) for slice_ in slices]
        result |= {group[0]: hostlist.fold(group) for group in groups}
    return result


def unswitched(target: Target) -> list[str]:
    """The site's nodes that are under none of its own switches."""
    lines = target.files.topology or ()
    placed = {name for line in lines for name in hosts(line, line.get("Nodes") or "")}
    return [name for name in target.site_nodes if name not in placed]
