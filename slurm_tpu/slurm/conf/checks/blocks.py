"""Whether slices can be blocks, and whether they are to be."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from slurm_tpu.config.model import Topology
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.answers import SlurmError, parse_settings
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.conf.findings import ConfFinding, error_at
from slurm_tpu.slurm.render import guard, topology
from slurm_tpu.slurm.render.manual_steps import ManualStep, topology_steps
from slurm_tpu.slurm.render.nodes import TOPOLOGY_NAME, topology_name
from slurm_tpu.slurm.render.target import Target

_OR_TREE = "or set slurm.topology: tree"
_SINFO_ROW = re.compile(r"^(\S+) ([0-9]{2})\.([0-9]{2})\S* (\S+)$", re.MULTILINE)


def choose_topology(target: Target) -> Target:
    """The target with `blocks` decided.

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
    return target if any(obstacles(blocks)) or any(topology_steps(blocks)) else blocks


def choose_for_daemons(target: Target, client: SlurmClient | None) -> tuple[Target, list[str]]:
    """As `choose_topology`, with what a change to blocks would stop. `auto` gives way."""
    chosen = choose_topology(target)
    if not (client and chosen.blocks and is_switching(chosen)):
        return chosen, []
    try:
        risks = _daemons_at_risk(client)
    except SlurmError:
        return chosen, []  # the note on blocks says what they need
    return target if risks and target.config.slurm.topology is Topology.AUTO else chosen, risks


def is_switching(target: Target) -> bool:
    """Whether this render has blocks where the last had none, or the reverse."""
    return target.blocks != site_conf.has_blocks(target.files.last_render or "")


def obstacles(target: Target) -> Iterator[ConfFinding]:
    """What in the site's files keeps the topology that was chosen from working."""
    if target.blocks and target.version < version.SEGMENTS_FROM_LUA:
        message = f"slurm.topology: block needs Slurm 25.11.3, not {version.spell(target.version)}"
        yield ConfFinding("error", message, f"upgrade Slurm, {_OR_TREE}")
        return
    if target.writes_topology_yaml and (line := topology.untranslatable(target)):
        message = "blocks need a topology.yaml, under which Slurm would ignore this line"
        yield error_at(line, message, f"describe your topology in topology.yaml, {_OR_TREE}")
    yield from _partitions_without_topology(target)


def step_due_first(target: Target) -> ManualStep | None:
    """The edit without which a running site's slurmctld would die of this render, or split slices.

    It dies of a partition that names a topology which topology.yaml lacks.
    """
    if target.files.last_render is None or target.site.our_include is None:
        return None
    present = [entry.get("topology") for entry in target.files.topologies]
    lacking = target.uses_topology_yaml and TOPOLOGY_NAME not in present
    is_due = target.blocks or lacking or is_switching(target)
    return next(topology_steps(target), None) if is_due else None


def advice(target: Target) -> Iterator[ConfFinding]:
    """What an admin should know of the choice, which is no fault."""
    since = version.spell(version.TOPOLOGY_PER_PARTITION)
    if target.blocks and is_switching(target):
        message = "slices are now blocks, so -N can ask for several"
        fix = (
            f"every slurmd, also in the workers' images, needs Slurm {since} or later with libyaml"
        )
        yield ConfFinding("note", message, fix)
    if target.writes_topology_yaml and not target.site_is_flat:
        message = "your topology.conf is copied into topology.yaml, which Slurm reads in its place"
        yield ConfFinding("note", message, "render again after each edit")
    could = target.has_multi_host and target.version >= version.SEGMENTS_FROM_LUA
    if could and not target.blocks and target.config.slurm.topology is Topology.AUTO:
        message = "slices are switches, so only a heterogeneous job can have several"
        fix = f"for -N, set slurm.topology: block once every slurmd and image has Slurm {since}"
        yield ConfFinding("note", message, fix)


def _daemons_at_risk(client: SlurmClient) -> list[str]:
    """A sentence for each kind of running daemon that blocks would stop. Raises SlurmError."""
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
    fields = "--Format=NodeList: ,Version: ,StateComplete:"
    rows = _SINFO_ROW.findall(client.run("sinfo", "--all", "--noheader", "--Node", fields))
    old = (
        node
        for node, year, month, state in rows
        if (int(year), int(month)) < version.TOPOLOGY_PER_PARTITION and "powered_down" not in state
    )
    return list(dict.fromkeys(old))


def _partitions_without_topology(target: Target) -> Iterator[ConfFinding]:
    sizes = guard.slice_sizes(target)
    for line, values in target.site.resolved("PartitionName").items():
        size = sizes.get(line.value)
        if size is None or (size == 1 and target.site_is_flat):
            continue
        if (name := topology_name(target, size)) and values.get("topology") != name:
            harm = "split slices" if size > 1 else "run no job"
            message = f"the partition {line.value} has TPU nodes only, and would {harm}"
            yield error_at(line, message, f"set Topology={name} there")
