"""Detects Slurm's version, and names the release in which each behaviour that we need changed."""

import os
import re
import shutil
import subprocess

from slurm_tpu.config.model import SlurmSettings
from slurm_tpu.errors import UsageError

Version = tuple[int, int]

OLDEST = (22, 5)
LISTS_SLEEPING_NODES = (23, 2)  # before: only with PrivateData=cloud
SRUN_WAITS_FOR_BOOT = (23, 2)  # before: for a time that cluster-wide settings give
HET_LEADER_HOLDS_LICENSES = (23, 2)  # before: any component of a heterogeneous job may
RECLAIMS_LICENSES = (23, 2)  # a job can preempt another for its licenses
LEARNS_ADDRESSES = (23, 11)  # before: only with cloud_reg_addrs
NARROWER_TREE = (23, 11)  # the default TreeWidth went from 50 to 16
MULTIFACTOR_BY_DEFAULT = (23, 11)
LINEAR_IS_FLAT = (24, 5)  # select/linear no longer reads switches
SHOWS_EXCLUDED_NODES = (24, 5)  # before: squeue has %x, but no ExcNodes
HOOKS_ACCUMULATE = (24, 5)  # a second Prolog line adds a script; before, it replaced the first
RELEASES_GRES = (24, 11)  # from 24.11.1, of a requeued job whose last node is set DOWN
JOB_IMAGES = (24, 11)  # oci.conf can start a task with no bundle; 23.x is untried
TOPOLOGY_PER_PARTITION = (25, 5)  # through topology.yaml
REQUEUE_DELAY = (25, 11)
SEGMENTS_FROM_LUA = (25, 11)  # the guard can make a job take whole blocks
HOLDS_FOR_LICENSES = (26, 5)  # before: a license that is gone is dropped from its jobs
DETECTS_ON_CLOUD_NODES = (26, 11)  # before: slurmctld refuses AutoDetect for a cloud node
DETECTS_TPUS = (26, 11)  # slurmd looks for the chips that tpu.yaml describes
REPORTS_SLURM_RC = (26, 11)  # before: Slurm's own error takes the place of a job's exit code

# Before 24.05, a release came every nine months.
_OLDEST_SLURMD = {
    **dict.fromkeys([(22, 5), (23, 2), (23, 11)], OLDEST),
    **dict.fromkeys([(24, 5), (24, 11)], (23, 2)),
}
_LOSES_TOPOLOGY = re.compile(r"25\.11\.[0-2](?![0-9])")


def parse_version(text: str) -> Version:
    """Returns the version in `24.11` or `slurm-wlm 24.11.5`. Refuses one that we cannot run on."""
    match = re.search(r"(?<![0-9.])([0-9]{2})\.([0-9]{1,2})(?![0-9])", text)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a Slurm version such as 24.11")
    version = int(match[1]), int(match[2])
    if version < OLDEST:
        raise UsageError(f"Slurm {spell(version)} is too old: slurm-tpu needs {spell(OLDEST)}")
    if barred := _LOSES_TOPOLOGY.match(text, match.start()):
        raise UsageError(
            f"Slurm {barred[0]} drops a cloud node from the topology when it powers down: "
            "upgrade to 25.11.3 or later"
        )
    return version


def oldest_slurmd(controller: Version) -> Version:
    """Returns the oldest release that a slurmctld talks to: two before it, or three from 24.11."""
    return _OLDEST_SLURMD.get(controller) or _three_releases_before(controller)


def _three_releases_before(version: Version) -> Version:
    """Counts back in the releases that come each May and November."""
    year, month = version
    return (year - 1, 5) if month == 11 else (year - 2, 11)


def spell(version: Version) -> str:
    return f"{version[0]}.{version[1]:02}"


def detect_version(bin_dir: str) -> Version | None:
    """Returns the version that `slurmctld -V` prints, or None if it cannot be run.

    It asks slurmctld because the other commands hang for a minute when there is no slurm.conf.
    """
    beside = [bin_dir, os.path.join(os.path.dirname(bin_dir.rstrip("/")), "sbin")]
    path = os.get_exec_path()
    chosen = bin_dir != SlurmSettings().bin_dir
    folders = [*beside, *path] if chosen else [*path, *beside]
    program = shutil.which("slurmctld", path=os.pathsep.join(folders))
    if program is None:
        return None
    try:
        answer = subprocess.run([program, "-V"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return parse_version(answer.stdout.decode(errors="replace"))
