"""Keeps Slurm's step manager from slowing down the commands that deal with TPU jobs.

Under it, a command calls a job's first node, and looks that node's name up before it asks slurmctld
for the address. No TPU node's name resolves outside its job. Debian's and Ubuntu's own packages try
a failed look-up ten times, a second apart, and print an error each time. With those packages, the
guard stands in for `enable_stepmgr`, which would leave it no say over TPU jobs.
"""

import re

from slurm_tpu.slurm.render.target import Target, hosts

PARAMETER = "enable_stepmgr"
_BY_DEFAULT = (27, 5)
_SALLOC_UNSETS = (25, 11)  # SLURM_STEPMGR, from 25.11.3, which is the first that we run on
# These work only if slurm.conf itself has PARAMETER: `sbatch --resv-ports`, and Slingshot's
# collectives.
_DEPENDENTS = (("MpiParams", "ports"), ("SwitchParameters", "fm_url"))


def is_up_to_guard(target: Target) -> bool:
    """Returns whether the guard decides which jobs get a step manager."""
    return target.files.retries_lookups and not _need_of_parameter(target)


def is_set_by_guard(target: Target) -> bool:
    """Returns whether the guard applies the site's parameter, which slurmctld then must not see."""
    return is_up_to_guard(target) and _is_for_every_job(target)


def nesting_hosts(target: Target) -> set[str]:
    """Returns the hosts on which salloc may pass on another job's step manager.

    They are the site's nodes, by each name that slurmctld may know them by, and any host whose
    address it cannot look up. A name has no domain, and # for each number, to keep the set small.
    """
    if not is_set_by_guard(target) or target.version >= _SALLOC_UNSETS:
        return set()
    names = (
        name
        for line, values in target.site.resolved("NodeName").items()
        for key in ("nodename", "nodehostname", "nodeaddr")
        for name in hosts(line, values.get(key, line.value))
    )
    return {"#", *(re.sub("[0-9]+", "#", name.partition(".")[0]) for name in names)}


def obstacle(target: Target) -> str:
    """Returns why every TPU job keeps a step manager that is slow, or "" if none has to."""
    slow = target.files.retries_lookups and _is_for_every_job(target)
    return _need_of_parameter(target) if slow else ""


def _is_for_every_job(target: Target) -> bool:
    return target.site.has("SlurmctldParameters", PARAMETER) or target.version >= _BY_DEFAULT


def _need_of_parameter(target: Target) -> str:
    """Returns why the guard cannot stand in for the parameter, or "" if it can."""
    if target.version >= _BY_DEFAULT:
        return "this Slurm gives every job a step manager"
    for key, option in _DEPENDENTS:
        if f"{option}=" in (target.site.get(key) or "").lower():
            return f"{key}={option} depends on {PARAMETER}, so TPU jobs get a step manager too"
    return ""
