"""What `render` will not write for: slurmctld would not start, or the site would lose a feature."""

from collections.abc import Iterator

from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.conf.checks import accounting, blocks, pools
from slurm_tpu.slurm.conf.findings import ConfFinding, error_at
from slurm_tpu.slurm.render.settings import PROGRAM_KEYS
from slurm_tpu.slurm.render.target import Target, hosts


def refusals(target: Target) -> list[ConfFinding]:
    return [
        *_taken_names(target),
        *_other_topology(target),
        *blocks.obstacles(target),
        *_linear_selection(target),
        *_power_actions(target),
        *pools.taken_licenses(target),
        *accounting.billing_refusals(target),
    ]


def _taken_names(target: Target) -> Iterator[ConfFinding]:
    ours = {nodeset.name for nodeset in target.nodesets}
    for line in target.site.records("PartitionName"):
        if line.value in ours:
            message = f"the partition {line.value} has the name of a nodeset"
            yield error_at(line, message, "remove the line, or rename one of them")
    for line in target.site.records("NodeName"):
        if taken := [name for name in hosts(line, line.value) if name in target.nodes]:
            message = f"this line already declares {hostlist.fold(taken)}"
            yield error_at(line, message, "remove those nodes, as slurm-tpu writes its own")


def _other_topology(target: Target) -> Iterator[ConfFinding]:
    if not target.uses_topology_conf:
        return
    both = (
        f"from Slurm {version.spell(version.TOPOLOGY_PER_PARTITION)} both can be used: "
        "describe your own topology in topology.yaml, then render again"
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


def _linear_selection(target: Target) -> Iterator[ConfFinding]:
    line = target.site.line("SelectType")
    linear = target.site.plugins("SelectType") == ["linear"]
    if line and linear and target.has_multi_host and target.version >= version.LINEAR_IS_FLAT:
        yield error_at(
            line,
            f"from Slurm {version.spell(version.LINEAR_IS_FLAT)} select/linear ignores switches, "
            "so slurmctld would not start, or would split slices",
            "set SelectType=select/cons_tres, with OverSubscribe=EXCLUSIVE on your partitions to "
            "keep whole nodes. Slurm drops every job at that change, so empty the queue first",
        )


def _power_actions(target: Target) -> Iterator[ConfFinding]:
    actions = {line.value for line in target.site.records("PowerAction")}
    for key in PROGRAM_KEYS:
        line, name = target.site.line(key), target.site.get(key)
        if line and name in actions:
            message = f"{key}={name} is a PowerAction, and we can hand your nodes only to a program"
            yield error_at(line, message, f"set {key} to the path of a program on the controller")
