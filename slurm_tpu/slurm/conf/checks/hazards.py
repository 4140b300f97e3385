"""Settings of the site's that we leave alone, but that would hurt TPU jobs or its own."""

from collections.abc import Iterator

from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.conf.checks import accounting, pools, worker_needs
from slurm_tpu.slurm.conf.findings import ConfFinding, Severity, error_at, warning_at
from slurm_tpu.slurm.render import guard, nodes, settings
from slurm_tpu.slurm.render.settings import NODE_HOOKS, accumulates
from slurm_tpu.slurm.render.target import Target, hosts
from slurm_tpu.slurm.site_conf import GUARD_FILE, PROLOG_FILE, SiteConf
from slurm_tpu.slurm.syntax import Line, quote

_SPLITS = "makes Slurm ignore the topology, so a job could get hosts of several slices"
_LISTED: tuple[tuple[Severity, str, str, str], ...] = (
    ("error", "SelectTypeParameters", "CR_LLN", _SPLITS),
    ("error", "SchedulerParameters", "bf_busy_nodes", _SPLITS),
    ("error", "TopologyParam", "TopoOptional", _SPLITS),
    ("error", "JobSubmitPlugins", "all_partitions", "sends every job to the TPU partitions too"),
    ("error", "JobSubmitPlugins", "partition", "may pick a TPU partition behind the guard's back"),
    ("warning", "SlurmctldParameters", "cloud_dns", "needs DNS names, which TPU hosts lack"),
    (
        "warning",
        "SlurmctldParameters",
        "max_powered_nodes",
        "counts TPU hosts too, so they and your own nodes can keep each other from waking",
    ),
    ("warning", "SlurmctldParameters", "power_save_min_interval", "delays the waking of a slice"),
    (
        "warning",
        "SlurmctldParameters",
        "reboot_from_controller",
        "hands the reboot of a TPU host to your RebootProgram, which cannot reach it",
    ),
    ("warning", "LaunchParameters", "disable_send_gids", "needs each job's user in the image"),
)


def setting_hazards(conf: SiteConf, target: Target | None = None) -> Iterator[ConfFinding]:
    """Findings for harmful settings in `conf`: the site's file, or the controller's report.

    With a `target`, those that its render makes harmless are left out.
    """
    for severity, key, word, harm in _LISTED:
        line = conf.line(key)
        names = [item.partition("=")[0] for item in conf.plugins(key)]
        if line and word.lower() in names and not (target and _is_harmless(word, harm, target)):
            message = f"{line.where}: {key}={word} {harm}"
            yield ConfFinding(severity, message, f"remove {word} from {key}")
    if (line := conf.line("JobRequeue")) and conf.get("JobRequeue") == "0":
        message = "with JobRequeue=0, a batch job that loses its slice fails for good"
        yield warning_at(line, message, "submit TPU jobs with --requeue")


def file_hazards(target: Target) -> Iterator[ConfFinding]:
    """Yields every hazard in the site's files, for both `render` and `check`."""
    yield from setting_hazards(target.site, target)
    yield from _partition_hazards(target)
    yield from _switch_hazards(target)
    yield from _unused_files(target)
    yield from _hook_hazards(target)
    yield from _image_hazards(target)
    yield from settings.suspend_hazards(target)
    yield from nodes.gres_hazards(target)
    yield from worker_needs.worker_needs(target)
    yield from pools.pool_hazards(target)
    yield from accounting.billing_hazards(target)


def _is_harmless(word: str, harm: str, target: Target) -> bool:
    guarded = word == "TopoOptional" and target.topology_is_optional
    return guarded or (harm == _SPLITS and not target.has_multi_host)


def _unused_files(target: Target) -> Iterator[ConfFinding]:
    """Warn of the site's files that Slurm reads only because of our settings."""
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
        yield ConfFinding("warning", message, "remove your code, or add lua to JobSubmitPlugins")


def _partition_hazards(target: Target) -> Iterator[ConfFinding]:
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
            yield ConfFinding("error", message, f"remove Alternate from the partition {name}")
    for line, values in target.site.resolved("PartitionName").items():
        if sizes.get(line.value, 1) > 1 and values.get("lln", "").upper() == "YES":
            yield error_at(line, f"LLN=YES {_SPLITS}", "set LLN=NO there")


def _own_nodes_only(target: Target, partition: Line) -> str:
    if target.has_dynamic_nodes:
        return "give your own nodes a feature, and set Nodes= there to a NodeSet of that Feature"
    own = [name for name in target.site_nodes if name in target.site_partitions[partition]]
    return f"set Nodes={quote(hostlist.fold(own))} there"


def _switch_hazards(target: Target) -> Iterator[ConfFinding]:
    for line in target.files.topology or () if target.uses_topology_conf else ():
        below = hosts(line, line.get("Nodes") or "") + hosts(line, line.get("Switches") or "")
        if ours := [name for name in below if name in target.nodes]:
            yield ConfFinding(
                "error",
                f"{line.where}: the switch {line.value} joins slices, so a job could span them",
                f"take {hostlist.fold(ours)} off it",
            )


def _hook_hazards(target: Target) -> Iterator[ConfFinding]:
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


def _image_hazards(target: Target) -> Iterator[ConfFinding]:
    names = [nodeset.name for nodeset in target.nodesets if nodeset.job_images]
    if names and target.version < version.JOB_IMAGES:
        since = version.spell(version.JOB_IMAGES)
        message = f"job_images needs Slurm {since}, so {', '.join(names)} will refuse --container"
        yield ConfFinding("warning", message, "upgrade Slurm, or remove job_images")
