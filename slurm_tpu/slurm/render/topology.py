"""The topology in which each slice is a switch or a block, so that no job gets a part of one."""

import yaml

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.model.slices import nodeset_slices
from slurm_tpu.slurm import hostlist, site_conf
from slurm_tpu.slurm.render.nodes import TOPOLOGY_NAME, topology_name
from slurm_tpu.slurm.render.target import Target, hosts
from slurm_tpu.slurm.site_conf import Line

Entry = dict[str, object]

_CATCH_ALL_SWITCH = "slurm-tpu-others"
_SITE_TOPOLOGY_NAME = "default"  # what Slurm itself calls the topology of topology.conf
_FLAT = ("none", "default", "flat")
# By plugin, each key of topology.conf with its name in topology.yaml. Slurm never uses LinkSpeed.
_KEYS = {
    "tree": {"switchname": "switch", "switches": "children", "nodes": "nodes", "linkspeed": None},
    "block": {"blockname": "block", "nodes": "nodes", "blocksizes": None},
}


def untranslatable(target: Target) -> Line | None:
    """Returns the first line of the site's topology that topology.yaml could not express."""
    if target.site_topology in _FLAT:
        return None
    if target.site_topology not in _KEYS:
        return target.site.line("TopologyPlugin")
    known = {"include", *_KEYS[target.site_topology]}
    lines = target.files.topology or ()
    return next((line for line in lines if not known.issuperset(dict(line.pairs))), None)


def topology_conf(target: Target) -> list[str]:
    if target.blocks:
        return ["# The slices are in topology.yaml, so topology.conf need not include this file."]
    if not target.needs_switches:
        return ["# Single hosts need no switches, so topology.conf need not include this file."]
    lines = [f"SwitchName={name} Nodes={nodes}" for name, nodes in switches(target).items()]
    if others := _nodes_without_switch(target):
        lines += [
            "",
            "# The site's own nodes: under topology/tree, a node with no switch runs no jobs.",
            f"SwitchName={_CATCH_ALL_SWITCH} Nodes={hostlist.fold(others)}",
        ]
    return lines


def topology_yaml(target: Target) -> list[str]:
    """Returns the entries to add to the site's topology.yaml. Only our partitions use them."""
    return _yaml(entries(target))


def whole_topology_yaml(target: Target) -> list[str]:
    """Returns topology.yaml for a site that has none: its own topology, and then ours."""
    return [site_conf.WHOLE_TOPOLOGY_MARK, *_yaml([_site_entry(target), *entries(target)])]


def entries(target: Target) -> list[Entry]:
    """Returns our entries for topology.yaml: one tree, or else one entry for each size of slice."""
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
    """Returns each switch's nodes by name. Single hosts share one, so a job may take several."""
    return {
        name: nodes for each in target.nodesets for name, nodes in _groups(target, each).items()
    }


def _site_entry(target: Target) -> Entry:
    """Returns the site's topology.conf as the default entry of topology.yaml.

    Slurm ignores topology.conf once there is a topology.yaml.
    """
    head: Entry = {"topology": _SITE_TOPOLOGY_NAME, "cluster_default": True}
    if target.site_topology == "tree" and (switches := _site_switches(target)):
        return head | {"tree": {"switches": switches}}
    if target.site_topology == "block":
        return head | {
            "block": {**_block_sizes(target), "blocks": _site_records(target, "blockname")}
        }
    return head | {"flat": True}


def _nodes_without_switch(target: Target) -> list[str]:
    """Returns the site's nodes that are under none of its own switches."""
    lines = target.files.topology or ()
    placed = {name for line in lines for name in hosts(line, line.get("Nodes") or "")}
    return [name for name in target.site_nodes if name not in placed]


def _site_switches(target: Target) -> list[dict[str, str]]:
    others = hostlist.fold(_nodes_without_switch(target))
    catch_all = [{"switch": _CATCH_ALL_SWITCH, "nodes": others}] if others else []
    return [*_site_records(target, "switchname"), *catch_all]


def _site_records(target: Target, kind: str) -> list[dict[str, str]]:
    names = _KEYS[target.site_topology]
    lines = (line for line in target.files.topology or () if line.key == kind)
    return [{name: value for key, value in line.pairs if (name := names[key])} for line in lines]


def _block_sizes(target: Target) -> Entry:
    written = [text for line in target.files.topology or () if (text := line.get("BlockSizes"))]
    sizes = written[-1].split(",") if written else []
    return {"block_sizes": [int(s) if s.isdecimal() else s for s in sizes]} if sizes else {}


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
