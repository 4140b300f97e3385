"""Settings of the site's that we leave alone, but that would hurt TPU jobs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from slurm_tpu.slurm import guard, hostlist, prolog
from slurm_tpu.slurm.conffile import quote
from slurm_tpu.slurm.rendered import PROLOG_FILE
from slurm_tpu.slurm.settings import NODE_HOOKS, accumulates
from slurm_tpu.slurm.siteconf import SiteConf
from slurm_tpu.slurm.target import Target, hosts

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    fix: str


_SPLITS = "makes Slurm ignore the topology, so a job could get hosts of several slices"
_REQUIRED_PLUGIN = re.compile(r"^[ \t]*required[ \t]+(\S+)", re.MULTILINE)
_DEVICE_ON_EVERY_NODE = re.compile(
    r"^(?![^#\n]*NodeName=)[^#\n]*\b(?:Multiple)?Files?=(\S+)", re.MULTILINE | re.IGNORECASE
)
_LISTED: tuple[tuple[Severity, str, str, str], ...] = (
    ("error", "SelectTypeParameters", "CR_LLN", _SPLITS),
    ("error", "SchedulerParameters", "bf_busy_nodes", _SPLITS),
    ("error", "TopologyParam", "TopoOptional", _SPLITS),
    ("error", "JobSubmitPlugins", "all_partitions", "sends every job to the TPU partitions too"),
    ("error", "JobSubmitPlugins", "partition", "may pick a TPU partition behind the guard's back"),
    ("warning", "SlurmctldParameters", "cloud_dns", "needs DNS names, which TPU hosts lack"),
    ("warning", "LaunchParameters", "disable_send_gids", "needs each job's user in the image"),
)


def setting_hazards(conf: SiteConf) -> Iterator[Finding]:
    """`conf` is the site's file, or what the running controller reports."""
    for severity, key, word, harm in _LISTED:
        if conf.has(key, word) or conf.has(key, f"job_submit/{word}"):
            yield Finding(severity, f"{key}={word} {harm}", f"remove {word} from {key}")
    if (auth := conf.get("AuthType") or "auth/munge") != "auth/munge":
        message = f"AuthType is {auth}, but workers authenticate with munge"
        yield Finding("error", message, "set AuthType=auth/munge")
    if conf.get("JobRequeue") == "0":
        message = "with JobRequeue=0, a batch job that loses its slice fails for good"
        yield Finding("warning", message, "submit TPU jobs with --requeue")


def site_hazards(target: Target) -> Iterator[Finding]:
    yield from _partition_hazards(target)
    yield from _switch_hazards(target)
    yield from _hook_hazards(target)
    yield from _image_hazards(target)


def _image_hazards(target: Target) -> Iterator[Finding]:
    """Workers are sent the site's files, which may name things that only its own nodes have."""
    if folder := target.site.get("PluginDir"):
        message = f"workers will look for Slurm's plugins in PluginDir={folder}"
        yield Finding("warning", message, "keep them there in the image, or remove PluginDir")
    if "pmix" in (mpi := target.site.get("MpiDefault") or ""):
        message = f"MpiDefault={mpi} makes every step need PMIx, which etc/Dockerfile leaves out"
        yield Finding("warning", message, "build the image with PMIx, or use srun --mpi=none")
    for plugin in _REQUIRED_PLUGIN.findall(target.files.plugstack or ""):
        message = f"plugstack.conf requires {plugin}, so slurmd will not start without it"
        yield Finding("warning", message, "put it in the image, or make it optional")
    if found := _DEVICE_ON_EVERY_NODE.search(target.files.gres or ""):
        message = f"gres.conf expects {found[1]} on every node, so slurmd will not start on a TPU"
        yield Finding("warning", message, "give each of its File= lines a NodeName=")


def _partition_hazards(target: Target) -> Iterator[Finding]:
    for line in guard.mixed_partitions(target):
        own = [name for name in target.site_nodes if name in target.site_partitions[line]]
        yield Finding(
            "warning",
            f"{line.where}: the partition {line.value} takes in TPU nodes among others; "
            "the guard keeps its jobs off them",
            f"set Nodes={quote(hostlist.fold(own))} there",
        )
    sizes = guard.slice_sizes(target)
    alternates = {line.value: line.get("Alternate") for line in target.site_partitions}
    alternates |= {each.name: each.partition_conf.get("Alternate") for each in target.nodesets}
    for name, alternate in alternates.items():
        if alternate and sizes.get(alternate, 1) not in (1, sizes.get(name)):
            message = f"Alternate={alternate} moves jobs of {name} onto slices, past the guard"
            yield Finding("error", message, f"remove Alternate from the partition {name}")
    for line in target.site_partitions:
        if sizes.get(line.value, 1) > 1 and (line.get("LLN") or "").upper() == "YES":
            yield Finding("error", f"{line.where}: LLN=YES {_SPLITS}", "remove it")


def _switch_hazards(target: Target) -> Iterator[Finding]:
    for line in () if target.uses_topology_yaml else target.files.topology or ():
        below = hosts(line, line.get("Nodes") or "") + hosts(line, line.get("Switches") or "")
        if ours := [name for name in below if name in target.nodes]:
            yield Finding(
                "error",
                f"{line.where}: the switch {line.value} joins slices, so a job could span them",
                f"take {hostlist.fold(ours)} off it",
            )


def _hook_hazards(target: Target) -> Iterator[Finding]:
    for key in NODE_HOOKS:
        path = target.site.get(key)
        if path and not path.startswith("/") and not accumulates(key, target.version):
            message = f"{key}={path} has no fixed path, so TPU workers cannot add their own {key}"
            yield Finding("warning", message, f"give {key} an absolute path")
    if not prolog.is_slurms_prolog(target) and not target.files.prolog_calls_ours:
        yield Finding(
            "warning",
            "TPU jobs will start up to 30 s late: beside your PrologSlurmctld, ours would let "
            "other jobs start before yours has ended",
            f"end {target.site.get('PrologSlurmctld')} with: exec {target.folder / PROLOG_FILE}",
        )
