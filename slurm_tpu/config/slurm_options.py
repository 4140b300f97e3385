"""What `node_conf` and `partition_conf` may put in slurm.conf.

slurmctld will not start with a key or value that it cannot read, so such mistakes are caught here.
"""

import re

from slurm_tpu.config.document import Invalid, did_you_mean, quoted
from slurm_tpu.config.shapes import Section

TIMEOUT_KEYS = {
    "SuspendTime": "suspend_time",
    "ResumeTimeout": "resume_timeout",
    "SuspendTimeout": "suspend_timeout",
}
_NODE_NUMBERS = (
    "Boards CoreSpecCount CoresPerSocket CPUs MemSpecLimit Port RealMemory RestrictedCoresPerGPU"
    " Sockets SocketsPerBoard ThreadsPerCore TmpDisk"
)
_NODE_KEYS = _NODE_NUMBERS + " CpuBind CpuSpecList Features Gres Parameters Weight"
_PARTITION_KEYS = (
    "AllocNodes AllowAccounts AllowGroups AllowQos Alternate CpuBind Default DefaultTime"
    " DefCpuPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode DenyAccounts DenyQos DisableRootJobs"
    " ExclusiveUser GraceTime Hidden LLN MaxCPUsPerNode MaxCPUsPerSocket MaxMemPerCPU"
    " MaxMemPerNode MaxNodes MaxTime OverSubscribe OverTimeLimit PowerDownOnIdle PreemptMode"
    " Priority PriorityJobFactor PriorityTier QOS ReqResv RootOnly SelectTypeParameters State"
    " TRESBillingWeights"
)
# Each row has some keys, a pattern for the values that Slurm accepts, and its description.
_FORMS = (
    (_NODE_NUMBERS, "[0-9]+", "a whole number; memory and disk are in MB"),
    (
        "Boards CoresPerSocket CPUs RealMemory Sockets SocketsPerBoard ThreadsPerCore",
        ".*[1-9].*",
        "above 0",
    ),
    (
        "DefCpuPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode GraceTime MaxCPUsPerNode"
        " MaxCPUsPerSocket MaxMemPerCPU MaxMemPerNode MaxNodes OverTimeLimit Priority"
        " PriorityJobFactor PriorityTier Weight",
        "[0-9]+k?|UNLIMITED|INFINITE",
        "a whole number, or UNLIMITED",
    ),
    (
        "Default DisableRootJobs ExclusiveUser Hidden LLN PowerDownOnIdle ReqResv RootOnly",
        "YES|NO|TRUE|FALSE|1|0",
        "YES or NO",
    ),
    ("State", "UP|DOWN|DRAIN|INACTIVE", "UP, DOWN, DRAIN or INACTIVE"),
)
_SPLITS = "would let jobs split or share a slice"
_OURS_ON_A_NODE = ("NodeName", "NodeAddr", "NodeHostname", "BcastAddr", "State", "Reason")
_OURS_ON_A_PARTITION = ("PartitionName", "Nodes", "MinNodes", "Shared", "Exclusive", "Topology")


def node_key(text: str) -> str:
    """Returns a key of `node_conf` as Slurm spells it. Raises Invalid if it may not be set."""
    spelled = {"feature": "Features", "procs": "CPUs"}.get(text.lower(), text)
    key = _spelling(spelled, (*_NODE_KEYS.split(), *_OURS_ON_A_NODE, "Topology"), "node")
    if key not in _NODE_KEYS.split():
        raise Invalid(f"slurm-tpu manages each node's {key}", "remove it")
    return key


def partition_key(text: str) -> str:
    """Returns a key of `partition_conf` as Slurm spells it. Raises Invalid if it may not be set."""
    key = _spelling(
        text, (*_PARTITION_KEYS.split(), *_OURS_ON_A_PARTITION, *TIMEOUT_KEYS), "partition"
    )
    if key in TIMEOUT_KEYS:
        raise Invalid("slurm-tpu needs to know this too", f"set timeouts.{TIMEOUT_KEYS[key]}")
    if key in _OURS_ON_A_PARTITION:
        raise Invalid(f"slurm-tpu sets {key}, to keep slices whole", "remove it")
    return key


def value(text: str) -> str:
    if not re.fullmatch(r"[\w.,:=/+@\[\]-]{1,4096}", text, re.ASCII):
        cause = f"{quoted(text)} is not safe in slurm.conf"
        raise Invalid(cause, "use letters, digits and _ . , : = / + @ [ ] -")
    return text


def node_conf(section: Section) -> dict[str, str]:
    _drop_malformed(section)
    return section.values


def partition_conf(section: Section, hosts: int, max_run: int) -> dict[str, str]:
    """Returns the partition's options, and refuses any that would split a slice or outlast it.

    `max_run` is how long the shortest-lived slice lasts, in seconds, or 0 for no limit.
    """
    _drop_malformed(section)
    splitting = {
        "OverSubscribe": section.get("OverSubscribe", "EXCLUSIVE").upper() != "EXCLUSIVE",
        "LLN": section.get("LLN", "no").lower() not in ("no", "false", "0"),
        "SelectTypeParameters": "LLN" in section.get("SelectTypeParameters", "").upper(),
        "MaxNodes": hosts > 1 and not _is_whole(section.get("MaxNodes", str(hosts)), hosts),
    }
    for key in (key for key, splits in splitting.items() if splits):
        section.refuse(key, f"{key}={section.get(key)} {_SPLITS}", "remove it")
    for key in ("MaxTime", "DefaultTime"):
        seconds = section.resolve(key, time_limit)
        if seconds and max_run and seconds > max_run:
            cause = "is longer than max_run_duration, when Google takes the slice back"
            section.refuse(key, cause, "shorten it or remove it")
    return section.values


def time_limit(text: str) -> float:
    """Returns a time in one of Slurm's formats as seconds."""
    if text.upper() in ("INFINITE", "UNLIMITED"):
        return float("inf")
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        fix = "write MINUTES, HH:MM:SS, DAYS-HH:MM:SS or INFINITE"
        raise Invalid(f"{quoted(text)} is not a Slurm time limit", fix)
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    clock = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(match[1] or 0) * 86400 + clock


def _is_whole(count: str, hosts: int) -> bool:
    """Returns whether that many nodes make one or more whole slices."""
    return bool(re.fullmatch("[1-9][0-9]{0,8}", count)) and int(count) % hosts == 0


def _drop_malformed(section: Section) -> None:
    for keys, pattern, what in _FORMS:
        for key, text in section.pick(*keys.split()).items():
            if not re.fullmatch(pattern, text, re.IGNORECASE):
                section.refuse(key, f"{quoted(text)} is not {what}")
                del section.values[key]


def _spelling(text: str, known: tuple[str, ...], what: str) -> str:
    key = next((key for key in known if key.lower() == text.lower()), None)
    if key is None:
        fix = did_you_mean(text, known) or "see slurm.conf(5)"
        raise Invalid(f"Slurm has no such {what} setting", fix)
    return key
