"""Chooses whether slices are blocks or switches in Slurm's topology, and checks that choice."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from slurm_tpu.checks.finding import SLURM, Finding, error, error_at, note
from slurm_tpu.config.model import Topology
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.answers import SlurmError, parse_settings
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.render import guard, topology
from slurm_tpu.slurm.render.install import ManualStep, topology_steps
from slurm_tpu.slurm.render.nodes import TOPOLOGY_NAME, topology_name
from slurm_tpu.slurm.render.target import Target, hosts

_OR_TREE = "or set slurm.topology: tree"


def choose_topology(target: Target) -> Target:
    """Returns the target with `blocks` decided from the config and the site's files.

    `auto` keeps what the last render chose, as no file says which Slurm the workers' images have.
    """
    setting, last = target.config.slurm.topology, target.files.last_render
    blocks = replace(target, blocks=True)
    if setting is Topology.TREE or not target.has_multi_host:
        return target
    if setting is Topology.BLOCK:
        return blocks
    if target.version < version.SEGMENTS_FROM_LUA:
        return target
    if last is not None:
        return blocks if site_conf.has_blocks(last) else target
    return target if any(_block_obstacles(blocks)) or any(topology_steps(blocks)) else blocks


def choose_for_daemons(target: Target, client: SlurmClient | None) -> tuple[Target, list[str]]:
    """Returns the target with `blocks` decided, and the daemons that a change to blocks would stop.

    If there are any such daemons, `auto` stays with switches.
    """
    chosen = choose_topology(target)
    if not (client and chosen.blocks and is_switching(chosen)):
        return chosen, []
    try:
        risks = _daemons_at_risk(client)
    except SlurmError:
        return chosen, []  # `topology_notes` still says what blocks need
    if risks and target.config.slurm.topology is Topology.AUTO:
        return target, risks
    return chosen, risks


def is_switching(target: Target) -> bool:
    """Returns whether this render has blocks where the last had none, or the reverse."""
    return target.blocks != site_conf.has_blocks(target.files.last_render or "")


def topology_refusals(target: Target) -> list[Finding]:
    """Returns what in the site's files keeps the chosen topology from working."""
    return [*_other_topology(target), *_block_obstacles(target), *_linear_selection(target)]


def step_due_first(target: Target) -> ManualStep | None:
    """Returns the edit that a running site must make to its topology before this render, if any.

    Without the edit slurmctld would split slices, or would exit because a partition names a
    topology that topology.yaml lacks.
    """
    if target.files.last_render is None or target.site.our_include is None:
        return None
    present = [entry.get("topology") for entry in target.files.topologies]
    lacking = target.uses_topology_yaml and TOPOLOGY_NAME not in present
    is_due = target.blocks or lacking or is_switching(target)
    return next(topology_steps(target), None) if is_due else None


def topology_notes(target: Target) -> Iterator[Finding]:
    """Notes what an admin should know about the chosen topology."""
    since = version.spell(version.TOPOLOGY_PER_PARTITION)
    if target.blocks and is_switching(target):
        message = "slices are now blocks, so -N can ask for several"
        fix = (
            f"every slurmd, also in the workers' images, needs Slurm {since} or later with libyaml"
        )
        yield note(SLURM, message, fix)
    if target.writes_topology_yaml and not target.site_is_flat:
        message = "your topology.conf is copied into topology.yaml, which Slurm reads in its place"
        yield note(SLURM, message, "run `slurm-tpu install` or `render` after each edit")
    could = target.has_multi_host and target.version >= version.SEGMENTS_FROM_LUA
    if could and not target.blocks and target.config.slurm.topology is Topology.AUTO:
        message = "slices are switches, so only a heterogeneous job can have several"
        fix = f"for -N, set slurm.topology: block once every slurmd and image has Slurm {since}"
        yield note(SLURM, message, fix)


def switch_hazards(target: Target) -> Iterator[Finding]:
    """Reports each switch of the site's that has our nodes or switches below it."""
    for line in target.files.topology or () if target.uses_topology_conf else ():
        below = hosts(line, line.get("Nodes") or "") + hosts(line, line.get("Switches") or "")
        if ours := [name for name in below if name in target.nodes]:
            yield error(
                SLURM,
                f"{line.where}: the switch {line.value} joins slices, so a job could span them",
                f"take {hostlist.fold(ours)} off it",
            )


def _block_obstacles(target: Target) -> Iterator[Finding]:
    """What in the site's files keeps the topology that was chosen from working."""
    if target.blocks and target.version < version.SEGMENTS_FROM_LUA:
        message = f"slurm.topology: block needs Slurm 25.11.3, not {version.spell(target.version)}"
        yield error(SLURM, message, f"upgrade Slurm, {_OR_TREE}")
        return
    if target.writes_topology_yaml and (line := topology.untranslatable(target)):
        message = "blocks need a topology.yaml, under which Slurm would ignore this line"
        yield error_at(line, message, f"describe your topology in topology.yaml, {_OR_TREE}")
    yield from _partitions_without_topology(target)


def _daemons_at_risk(client: SlurmClient) -> list[str]:
    """Returns a sentence for each kind of daemon that blocks would stop. Raises SlurmError."""
    client.run("scontrol", "ping")  # fails at once, where the others would retry for 10 s
    risks = []
    if old := _nodes_with_old_slurmd(client):
        since = version.spell(version.TOPOLOGY_PER_PARTITION)
        risks.append(f"the slurmd of {hostlist.fold(old)} is older than {since}, and would exit")
    settings = parse_settings(client.run("scontrol", "show", "config"))
    folders = [folder for path in settings.get("plugindir", ()) for folder in path.split(":")]
    if not any(os.path.exists(f"{folder}/serializer_yaml.so") for folder in folders):
        risks.append("slurmctld was built without libyaml, so it cannot read topology.yaml")
    return risks


def _nodes_with_old_slurmd(client: SlurmClient) -> list[str]:
    old = []
    for node, text, state in client.node_rows(("NodeList", "Version", "StateComplete"), "--Node"):
        release = re.match(r"([0-9]{2})\.([0-9]{2})", text)
        is_old = release and (int(release[1]), int(release[2])) < version.TOPOLOGY_PER_PARTITION
        if is_old and "powered_down" not in state:
            old.append(node)
    return list(dict.fromkeys(old))


def _partitions_without_topology(target: Target) -> Iterator[Finding]:
    sizes = guard.slice_sizes(target)
    for line, values in target.site.resolved("PartitionName").items():
        size = sizes.get(line.value)
        if size is None or (size == 1 and target.site_is_flat):
            continue
        if (name := topology_name(target, size)) and values.get("topology") != name:
            harm = "split slices" if size > 1 else "run no job"
            message = f"the partition {line.value} has TPU nodes only, and would {harm}"
            yield error_at(line, message, f"set Topology={name} there")


def _other_topology(target: Target) -> Iterator[Finding]:
    if not target.uses_topology_conf:
        return
    both = (
        f"from Slurm {version.spell(version.TOPOLOGY_PER_PARTITION)} both can be used: "
        "describe your own topology in topology.yaml, then run this again"
    )
    plugin = target.site.line("TopologyPlugin")
    lines = target.files.topology or ()
    non_switch = next((line for line in lines if line.key not in ("switchname", "include")), None)
    if plugin and target.site_topology in ("block", "ring"):
        message = f"slices need topology/tree, which would replace topology/{target.site_topology}"
        yield error_at(plugin, message, both)
    elif non_switch:
        message = "slices need topology/tree, which reads only SwitchName lines"
        yield error_at(non_switch, message, "remove the others, which Slurm does not use today")


def _linear_selection(target: Target) -> Iterator[Finding]:
    line = target.site.line("SelectType")
    linear = target.site.plugins("SelectType") == ["linear"]
    if line and linear and (shared := [n.name for n in target.nodesets if n.share_hosts]):
        message = f"select/linear gives every job whole nodes, so jobs cannot share {shared[0]}'s"
        yield error_at(line, message, "remove share_hosts, or set SelectType=select/cons_tres")
    if line and linear and target.has_multi_host and target.version >= version.LINEAR_IS_FLAT:
        yield error_at(
            line,
            f"from Slurm {version.spell(version.LINEAR_IS_FLAT)} select/linear ignores switches, "
            "so slurmctld would not start, or would split slices",
            "set SelectType=select/cons_tres, with OverSubscribe=EXCLUSIVE on your partitions to "
            "keep whole nodes. Slurm drops every job at that change, so empty the queue first",
        )
