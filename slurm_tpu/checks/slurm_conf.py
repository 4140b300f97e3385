"""Checks the site's own Slurm settings against a render.

A refusal is a setting with which slurmctld would not start, or the site would lose a feature.
`render` never writes despite one. A hazard is a setting that we leave alone, but that would harm
TPU jobs or the site's own. `render --force` writes despite a hazard of any level.
"""

import re
from collections.abc import Iterator

from slurm_tpu.checks import hooks, plugins, pools, topology, worker_needs
from slurm_tpu.checks.finding import (
    SLURM,
    Finding,
    Level,
    error,
    error_at,
    note,
    warning,
    warning_at,
)
from slurm_tpu.config.model import Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.render import guard, nodes, settings, stepmgr
from slurm_tpu.slurm.render.nodes import billing_weights, partition_record
from slurm_tpu.slurm.render.settings import NODE_HOOKS, PROGRAM_KEYS, accumulates
from slurm_tpu.slurm.render.target import Target, hosts
from slurm_tpu.slurm.site_conf import GUARD_FILE, PROLOG_FILE, Line, SiteConf, quote
from slurm_tpu.slurm.version import DETECTS_ON_CLOUD_NODES

_SPLITS = "makes Slurm ignore the topology, so a job could get hosts of several slices"
_HARMFUL_WORDS: tuple[tuple[Level, str, str, str], ...] = (
    (Level.ERROR, "SelectTypeParameters", "CR_LLN", _SPLITS),
    (Level.ERROR, "SchedulerParameters", "bf_busy_nodes", _SPLITS),
    (Level.ERROR, "TopologyParam", "TopoOptional", _SPLITS),
    (
        Level.ERROR,
        "JobSubmitPlugins",
        "all_partitions",
        "sends every job to the TPU partitions too",
    ),
    (
        Level.ERROR,
        "JobSubmitPlugins",
        "partition",
        "may pick a TPU partition that the guard never sees",
    ),
    (Level.WARNING, "SlurmctldParameters", "cloud_dns", "needs DNS names, which TPU hosts lack"),
    (
        Level.WARNING,
        "SlurmctldParameters",
        "max_powered_nodes",
        "counts TPU hosts too, so they and your own nodes can keep each other from waking",
    ),
    (
        Level.WARNING,
        "SlurmctldParameters",
        "power_save_min_interval",
        "delays the waking of a slice",
    ),
    (
        Level.WARNING,
        "SlurmctldParameters",
        "reboot_from_controller",
        "hands the reboot of a TPU host to your RebootProgram, which cannot reach it",
    ),
    (Level.WARNING, "LaunchParameters", "disable_send_gids", "needs each job's user in the image"),
)
_BILLED = "up and billed when idle"
_GRES_FILE_KEYS = ("File", "Files", "MultipleFiles")
_WEIGHTS = "TRESBillingWeights"


def refusals(target: Target) -> list[Finding]:
    """Returns the findings that stop `render` even with --force."""
    return [
        *_taken_names(target),
        *topology.topology_refusals(target),
        *_power_actions(target),
        *pools.taken_licenses(target),
        *_billing_refusals(target),
    ]


def setting_hazards(conf: SiteConf, target: Target | None = None) -> Iterator[Finding]:
    """Reports the harmful settings in `conf`, which is the site's file or slurmctld's own report.

    Given a `target`, it leaves out the settings that its render makes harmless.
    """
    for level, key, word, harm in _HARMFUL_WORDS:
        line = conf.line(key)
        names = [item.partition("=")[0] for item in conf.plugins(key)]
        if line and word.lower() in names and not (target and _is_harmless(word, harm, target)):
            message = f"{line.where}: {key}={word} {harm}"
            yield Finding(level, SLURM, message, f"remove {word} from {key}")
    if (line := conf.line("JobRequeue")) and conf.get("JobRequeue") == "0":
        message = "with JobRequeue=0, a batch job that loses its slice fails for good"
        yield warning_at(line, message, "submit TPU jobs with --requeue")


def file_hazards(target: Target) -> Iterator[Finding]:
    """Yields every hazard in the site's files, for both `render` and `check`."""
    yield from setting_hazards(target.site, target)
    yield from _partition_hazards(target)
    yield from topology.switch_hazards(target)
    yield from _unused_files(target)
    yield from _hook_hazards(target)
    yield from hooks.hook_hazards(target)
    yield from _step_manager_hazards(target)
    yield from _image_hazards(target)
    yield from _excluded_states(target)
    yield from _excluded_nodes(target)
    yield from _excluded_partitions(target)
    yield from _longer_timers(target)
    yield from _gres_hazards(target)
    yield from plugins.plugin_hazards(target)
    yield from worker_needs.worker_needs(target)
    yield from pools.pool_hazards(target)
    yield from _billing_hazards(target)


def _taken_names(target: Target) -> Iterator[Finding]:
    ours = {nodeset.name for nodeset in target.nodesets}
    for line in target.site.records("PartitionName"):
        if line.value in ours:
            message = f"the partition {line.value} has the name of a nodeset"
            yield error_at(line, message, "remove the line, or rename one of them")
    for line in target.site.records("NodeName"):
        if taken := [name for name in hosts(line, line.value) if name in target.nodes]:
            message = f"this line already declares {hostlist.fold(taken)}"
            yield error_at(line, message, "remove those nodes, as slurm-tpu writes its own")


def _power_actions(target: Target) -> Iterator[Finding]:
    actions = {line.value for line in target.site.records("PowerAction")}
    for key in PROGRAM_KEYS:
        line, name = target.site.line(key), target.site.get(key)
        if line and name in actions:
            message = f"{key}={name} is a PowerAction, and we can hand your nodes only to a program"
            yield error_at(line, message, f"set {key} to the path of a program on the controller")


def _is_harmless(word: str, harm: str, target: Target) -> bool:
    guarded = word == "TopoOptional" and target.topology_is_optional
    return guarded or (harm == _SPLITS and not target.has_multi_host)


def _unused_files(target: Target) -> Iterator[Finding]:
    """Warns of the site's files that Slurm ignores today, and would read under our settings."""
    switches = [line for line in target.files.topology or () if line.key == "switchname"]
    if switches and target.uses_topology_conf and target.site_topology != "tree":
        message = "these switches are unused without our TopologyPlugin, but now place your jobs"
        yield warning_at(switches[0], message, "remove them, or set TopologyPlugin=topology/tree")
    script = (target.files.job_submit or "").partition(GUARD_FILE)[0]
    if "slurm_job_submit" in script and "lua" not in target.site.plugins("JobSubmitPlugins"):
        path = target.site.path.with_name("job_submit.lua")
        message = (
            f"{path}: this script is unused without our JobSubmitPlugins, but now sees every job"
        )
        yield warning(SLURM, message, "remove your code, or add lua to JobSubmitPlugins")


def _partition_hazards(target: Target) -> Iterator[Finding]:
    for line in guard.mixed_partitions(target):
        message = (
            f"the partition {line.value} takes in TPU nodes among others; "
            "the guard keeps its jobs off them"
        )
        yield warning_at(line, message, _own_nodes_only(target, line))
    sizes = guard.slice_sizes(target)
    alternates = {line.value: line.get("Alternate") for line in target.site_partitions}
    alternates |= {each.name: each.partition_conf.get("Alternate") for each in target.nodesets}
    for name, alternate in alternates.items():
        if alternate and sizes.get(alternate, 1) not in (1, sizes.get(name)):
            message = f"Alternate={alternate} moves jobs of {name} onto slices, past the guard"
            yield error(SLURM, message, f"remove Alternate from the partition {name}")
    for line, values in target.site.resolved("PartitionName").items():
        if sizes.get(line.value, 1) > 1 and values.get("lln", "").upper() == "YES":
            yield error_at(line, f"LLN=YES {_SPLITS}", "set LLN=NO there")


def _own_nodes_only(target: Target, partition: Line) -> str:
    if target.has_dynamic_nodes:
        return "give your own nodes a feature, and set Nodes= there to a NodeSet of that Feature"
    own = [name for name in target.site_nodes if name in target.site_partitions[partition]]
    return f"set Nodes={quote(hostlist.fold(own))} there"


def _hook_hazards(target: Target) -> Iterator[Finding]:
    for key in NODE_HOOKS:
        line, path = target.site.line(key), target.site.get(key)
        if line and path and not path.startswith("/") and not accumulates(key, target.version):
            message = f"{key}={path} has no fixed path, so TPU workers cannot add their own {key}"
            yield warning_at(line, message, f"give {key} an absolute path")
    line = target.site.line("PrologSlurmctld")
    if line and not settings.is_slurms_prolog(target) and not target.files.prolog_calls_ours:
        yield warning_at(
            line,
            "TPU jobs will start up to 30 s late: beside your PrologSlurmctld, ours would let "
            "other jobs start before yours has ended",
            f"end {target.site.get('PrologSlurmctld')} with: exec {target.folder / PROLOG_FILE}",
        )


def _step_manager_hazards(target: Target) -> Iterator[Finding]:
    if obstacle := stepmgr.obstacle(target):
        line = target.site.line("SlurmctldParameters")
        yield warning(
            SLURM,
            f"{line.where if line else target.site.path}: {obstacle}. So with Debian's build of "
            "Slurm, each srun or sstat that you run here for a TPU job prints errors for 10 s",
            "use SchedMD's slurm-smd packages where users log in, or turn the step manager off",
        )


def _image_hazards(target: Target) -> Iterator[Finding]:
    names = [nodeset.name for nodeset in target.nodesets if nodeset.job_images]
    if names and target.version < version.JOB_IMAGES:
        since = version.spell(version.JOB_IMAGES)
        message = f"job_images needs Slurm {since}, so {', '.join(names)} will refuse --container"
        yield warning(SLURM, message, "upgrade Slurm, or remove job_images")


def _dynamic_nodes(target: Target, names: set[str]) -> list[str]:
    """Returns the nodes among `names` that are ours and should power down when idle."""
    static = set(target.static_nodes)
    return [name for name in target.nodes if name in names and name not in static]


def _excluded_states(target: Target) -> Iterator[Finding]:
    line = target.site.line("SuspendExcStates")
    if line is None:
        return
    if settings.excludes_cloud(target.site) and not settings.lists_cloud_nodes(target):
        fix = "remove CLOUD, and name your own cloud nodes in SuspendExcNodes or SuspendExcParts"
        yield error_at(line, f"SuspendExcStates=CLOUD keeps every TPU {_BILLED}", fix)
    states = [
        state
        for state in target.site.words("SuspendExcStates")
        if not settings.is_cloud(state) and not state.upper().startswith("DYNAMIC")
    ]
    if states:
        message = f"SuspendExcStates keeps a TPU {_BILLED} while it is {' or '.join(states)}"
        yield warning_at(line, message, "power such a slice down by hand, or remove those states")


def _excluded_nodes(target: Target) -> Iterator[Finding]:
    if line := target.site.line("SuspendExcNodes"):
        uncounted = re.sub(r":[0-9]+", "", target.site.get("SuspendExcNodes") or "")
        if ours := _dynamic_nodes(target, target.members(line, uncounted)):
            message = f"SuspendExcNodes keeps {hostlist.fold(ours)} {_BILLED}"
            yield error_at(line, message, "name only your own nodes, and use node_count_static")


def _excluded_partitions(target: Target) -> Iterator[Finding]:
    line = target.site.line("SuspendExcParts")
    if line is None:
        return
    members = {each.value: nodes for each, nodes in target.site_partitions.items()}
    members |= {each.name: set(target.names(each, each.node_count)) for each in target.nodesets}
    for name in target.site.words("SuspendExcParts"):
        if ours := _dynamic_nodes(target, members.get(name, set())):
            message = f"SuspendExcParts={name} keeps {hostlist.fold(ours)} {_BILLED}"
            yield error_at(line, message, f"remove {name} here, or take the TPU nodes out of it")


def _longer_timers(target: Target) -> Iterator[Finding]:
    """Reports the site's partitions whose SuspendTime keeps our nodes up for longer.

    A node in several partitions gets the longest of their timers.
    """
    for line, values in target.site.resolved("PartitionName").items():
        if (timer := values.get("suspendtime")) is None:
            continue
        outlasted = [
            name
            for name in _dynamic_nodes(target, target.site_partitions[line])
            if not timer.isdecimal() or int(timer) > target.nodes[name].timeouts.suspend_time
        ]
        if outlasted:
            yield (warning_at if timer.isdecimal() else error_at)(
                line,
                f"SuspendTime={timer} on the partition {line.value} keeps "
                f"{hostlist.fold(outlasted)} {_BILLED}, past their suspend_time",
                "take the TPU nodes out of it, or remove its SuspendTime",
            )


def _gres_hazards(target: Target) -> Iterator[Finding]:
    for line in target.files.gres_lines:
        device = next(filter(None, map(line.get, _GRES_FILE_KEYS)), None)
        if device and line.get("NodeName") is None:
            message = f"gres.conf expects {device} on every node, so slurmd will not start on a TPU"
            yield warning_at(line, message, "start the line with NodeName= and your own nodes")
    detecting = nodes.cloud_detection(target)
    if detecting and target.version < DETECTS_ON_CLOUD_NODES:
        yield error_at(
            detecting,
            "AutoDetect covers cloud nodes of yours. slurmctld cannot detect their devices, and "
            "then loads the GRES of no later cloud node, TPUs included",
            "give your cloud nodes AutoDetect=off, and lines that list their devices",
        )
    elif detecting and nodes.detects_on_our_nodes(target):
        yield error_at(
            detecting,
            "AutoDetect covers cloud nodes of yours, and the TPU nodes would detect devices too. "
            "Turning it off for them alone may stop slurmctld",
            "set AutoDetect only on lines with NodeName= and your own nodes, and have no tpu.yaml",
        )


def _billing_refusals(target: Target) -> Iterator[Finding]:
    if not target.config.slurm.billing:
        return
    if target.site.plugins("AccountingStorageType") != ["slurmdbd"]:
        yield error(
            SLURM,
            f"{target.site.path}: slurm.billing needs slurmdbd, or slurmctld would not start",
            "set AccountingStorageType=accounting_storage/slurmdbd, or slurm.billing: false",
        )
    for nodeset in target.nodesets:
        if _WEIGHTS not in partition_record(target, nodeset):
            message = f"slurm.billing knows no price for {nodeset.name}"
            yield error(SLURM, message, _fix_for_prices(target, nodeset))


def _billing_hazards(target: Target) -> Iterator[Finding]:
    """Reports what keeps Slurm's accounting from counting money under `slurm.billing`."""
    if not target.config.slurm.billing:
        return
    yield from _usage_not_kept(target)
    for nodeset in target.nodesets:
        yield from _nodeset_billing(target, nodeset)
    yield from _replaced_weights(target)
    yield from _site_partition_weights(target)


def _usage_not_kept(target: Target) -> Iterator[Finding]:
    default = "multifactor" if target.version >= version.MULTIFACTOR_BY_DEFAULT else "basic"
    if (target.site.plugins("PriorityType") or [default]) == ["basic"]:
        yield warning(
            SLURM,
            "under priority/basic Slurm adds up no usage, so fair-share and spend caps do nothing",
            "set PriorityType=priority/multifactor",
        )


def _nodeset_billing(target: Target, nodeset: Nodeset) -> Iterator[Finding]:
    name, ours = nodeset.name, billing_weights(target.config, nodeset)
    if own := nodeset.partition_conf.get(_WEIGHTS):
        message = f"{name} is billed by its own {_WEIGHTS}={own}, which may not be cents an hour"
        yield note(SLURM, message, "remove that from partition_conf to bill by its price")
    elif ours and None in nodeset_prices(target.config, nodeset).values():
        message = f"{name} is billed at {ours}, though capacity with no known price may cost more"
        yield warning(SLURM, message, _fix_for_prices(target, nodeset))


def _fix_for_prices(target: Target, nodeset: Nodeset) -> str:
    prices = nodeset_prices(target.config, nodeset)
    unknown = (f"{tier.value}.{region}" for (tier, region), p in prices.items() if p is None)
    keys = ", ".join(f"prices.{nodeset.accelerator.generation}.{key}" for key in unknown)
    return f"set {keys}, in dollars a chip-hour"


def _replaced_weights(target: Target) -> Iterator[Finding]:
    if inherited := target.site.defaults("PartitionName").get(_WEIGHTS.lower()):
        message = f"TPU partitions are billed by price, not by your default {_WEIGHTS}={inherited}"
        yield note(SLURM, message, "to keep it for one, set it in its partition_conf")


def _site_partition_weights(target: Target) -> Iterator[Finding]:
    """Warns of the site's own partitions over TPU nodes that lack our billing weights."""
    nodesets = guard.partition_nodesets(target)
    for line, values in target.site.resolved("PartitionName").items():
        records = (partition_record(target, each) for each in nodesets.get(line.value, ()))
        wanted = sorted({record.get(_WEIGHTS, "") for record in records})
        if wanted and values.get(_WEIGHTS.lower(), "").lower() not in map(str.lower, wanted):
            message = f"the partition {line.value} bills its TPU jobs at other than their price"
            yield warning_at(line, message, f"set {_WEIGHTS}={' or '.join(wanted)} there")
