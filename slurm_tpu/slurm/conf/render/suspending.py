"""Which nodes Slurm may power down: our idle dynamic ones, and the site's just as before."""

import re
from collections.abc import Iterator

from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.findings import ConfFinding, error_at, warning_at
from slurm_tpu.slurm.conf.site_conf import SiteConf
from slurm_tpu.slurm.conf.target import Target, hosts

_BILLED = "up and billed when idle"


def has_power_saving(site: SiteConf) -> bool:
    """Whether the site sets both power-save programs, without which SuspendTime does nothing."""
    return bool(site.get("SuspendProgram") and site.get("ResumeProgram"))


def excludes_cloud(conf: SiteConf) -> bool:
    return any(map(is_cloud, conf.words("SuspendExcStates")))


def is_cloud(state: str) -> bool:
    """Whether the state's name means CLOUD. Slurm accepts any prefix of a name."""
    return "CLOUD".startswith(state.upper())


def lists_cloud_nodes(target: Target) -> bool:
    """Whether to name the site's cloud nodes, as its SuspendExcStates=CLOUD covers TPUs too."""
    return excludes_cloud(target.site) and not target.has_dynamic_nodes


def site_nodes_kept_up(target: Target) -> list[str]:
    """The site's nodes that are never suspended today, but would be with our settings."""
    kept = set(target.site_cloud_nodes if lists_cloud_nodes(target) else ())
    if not has_power_saving(target.site):
        kept.update(_nodes_with_a_timer(target))
    return [name for name in target.site_nodes if name in kept]


def suspend_hazards(target: Target) -> Iterator[ConfFinding]:
    yield from _excluded_states(target)
    yield from _excluded_nodes(target)
    yield from _excluded_partitions(target)
    yield from _longer_timers(target)


def _nodes_with_a_timer(target: Target) -> Iterator[str]:
    for line, values in target.site.resolved("PartitionName").items():
        if values.get("suspendtime", "").isdecimal():
            yield from target.site_partitions[line]
    for line, values in target.site.resolved("NodeName").items():
        if values.get("suspendtime", "").isdecimal():
            yield from hosts(line, line.value)


def _dynamic(target: Target, names: set[str]) -> list[str]:
    """Those of `names` that are ours and meant to sleep."""
    static = set(target.static_nodes)
    return [name for name in target.nodes if name in names and name not in static]


def _excluded_states(target: Target) -> Iterator[ConfFinding]:
    line = target.site.line("SuspendExcStates")
    if line is None:
        return
    if excludes_cloud(target.site) and not lists_cloud_nodes(target):
        fix = "remove CLOUD, and name your own cloud nodes in SuspendExcNodes or SuspendExcParts"
        yield error_at(line, f"SuspendExcStates=CLOUD keeps every TPU {_BILLED}", fix)
    states = [
        state
        for state in target.site.words("SuspendExcStates")
        if not is_cloud(state) and not state.upper().startswith("DYNAMIC")
    ]
    if states:
        message = f"SuspendExcStates keeps a TPU {_BILLED} while it is {' or '.join(states)}"
        yield warning_at(line, message, "power such a slice down by hand, or remove those states")


def _excluded_nodes(target: Target) -> Iterator[ConfFinding]:
    if line := target.site.line("SuspendExcNodes"):
        uncounted = re.sub(r":[0-9]+", "", target.site.get("SuspendExcNodes") or "")
        if ours := _dynamic(target, target.members(line, uncounted)):
            message = f"SuspendExcNodes keeps {hostlist.fold(ours)} {_BILLED}"
            yield error_at(line, message, "name only your own nodes, and use node_count_static")


def _excluded_partitions(target: Target) -> Iterator[ConfFinding]:
    line = target.site.line("SuspendExcParts")
    if line is None:
        return
    members = {each.value: nodes for each, nodes in target.site_partitions.items()}
    members |= {each.name: set(target.names(each, each.node_count)) for each in target.nodesets}
    for name in target.site.words("SuspendExcParts"):
        if ours := _dynamic(target, members.get(name, set())):
            message = f"SuspendExcParts={name} keeps {hostlist.fold(ours)} {_BILLED}"
            yield error_at(line, message, f"remove {name} here, or take the TPU nodes out of it")


def _longer_timers(target: Target) -> Iterator[ConfFinding]:
    """Report the site's partitions whose SuspendTime keeps our nodes up for longer.

    A node in several partitions gets the longest of their timers.
    """
    for line, values in target.site.resolved("PartitionName").items():
        if (timer := values.get("suspendtime")) is None:
            continue
        outlasted = [
            name
            for name in _dynamic(target, target.site_partitions[line])
            if not timer.isdecimal() or int(timer) > target.nodes[name].timeouts.suspend_time
        ]
        if outlasted:
            yield (warning_at if timer.isdecimal() else error_at)(
                line,
                f"SuspendTime={timer} on the partition {line.value} keeps "
                f"{hostlist.fold(outlasted)} {_BILLED}, past their suspend_time",
                "take the TPU nodes out of it, or remove its SuspendTime",
            )
