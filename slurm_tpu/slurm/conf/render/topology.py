"""Each slice as a switch with no parent, or as a block, so that no job gets a part of one."""

import yaml

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.values.slices import nodeset_slices
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf import rendered
from slurm_tpu.slurm.conf.render import site_topology
from slurm_tpu.slurm.conf.render.nodes_and_partitions import TOPOLOGY_NAME, topology_name
from slurm_tpu.slurm.conf.render.site_topology import CATCH_ALL, Entry, unswitched
from slurm_tpu.slurm.conf.target import Target


def topology_conf(target: Target) -> list[str]:
    if target.blocks:
        return ["# The slices are in topology.yaml, so topology.conf need not include this file."]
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
    """More entries for the site's list. Only our partitions use them."""
    return _yaml(entries(target))


def whole_topology_yaml(target: Target) -> list[str]:
    """The list for a site that has none: its own topology as the default, and then ours."""
    return [rendered.WHOLE_TOPOLOGY_MARK, *_yaml([site_topology.entry(target), *entries(target)])]


def entries(target: Target) -> list[Entry]:
    """Ours in topology.yaml: one tree, or else one for each size of slice."""
    if not target.blocks:
        leaves = [{"switch": name, "nodes": nodes} for name, nodes in switches(target).items()]
        return [{"topology": TOPOLOGY_NAME, "cluster_default": False, "tree": {"switches": leaves}}]
    sizes = sorted({nodeset.accelerator.hosts for nodeset in target.nodesets})
    return [
        {"topology": name, "cluster_default": False, **_blocks(target, size)}
        for size in sizes
        if (name := topology_name(target, size))
    ]


def switches(target: Target) -> dict[str, str]:
    """Each switch's nodes, by name. Single hosts share a switch, so a job may take several."""
    return {
        name: nodes for each in target.nodesets for name, nodes in _groups(target, each).items()
    }


def _blocks(target: Target, size: int) -> Entry:
    if size == 1:
        return {"flat": True}
    nodesets = (each for each in target.nodesets if each.accelerator.hosts == size)
    groups = (group for each in nodesets for group in _groups(target, each).items())
    blocks = [{"block": name, "nodes": nodes} for name, nodes in groups]
    return {"block": {"block_sizes": [size], "blocks": blocks}}


def _groups(target: Target, nodeset: Nodeset) -> dict[str, str]:
    if nodeset.accelerator.hosts == 1:
        groups = [target.names(nodeset, nodeset.node_count)]
    else:
        groups = [list(each.hosts) for each in nodeset_slices(target.config.cluster_name, nodeset)]
    return {group[0]: hostlist.fold(group) for group in groups}


def _yaml(listed: list[Entry]) -> list[str]:
    return yaml.safe_dump(listed, sort_keys=False).splitlines()
