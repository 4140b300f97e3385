"""Reading what sinfo, squeue and scontrol print, in the forms that every version shares."""

import posixpath
import re
from collections.abc import Iterator

from msgspec import Struct, structs

from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.reasons import read_reason
from slurm_tpu.errors import Error
from slurm_tpu.slurm import hostlist
from slurm_tpu.worker.protocol import ZONE_OPENING, split_licenses

# MERGED: The files that a batch job opens at its launch, from the patterns that squeue shows.

_SYMBOL = re.compile(r"%(10|0?[0-9])?([%jAau])")


def paths(job: Job, folder: str, *shown: str) -> tuple[str, ...]:
    """Each once, the output first. Only a newer squeue can expand patterns, and only if asked."""
    # 22.05's squeue shows this for a job that names no file, even for an array's task.
    made_up = f"{folder}/slurm-{job.id}.out"
    stdout, *others = ("" if each == made_up else each for each in shown)
    default = "slurm-%A_%a.out" if "_" in job.name else "slurm-%j.out"
    patterns = (each for each in (stdout or default, *others) if each not in ("", "/dev/null"))
    return tuple(dict.fromkeys(posixpath.join(folder, _expand(each, job)) for each in patterns))


def _expand(pattern: str, job: Job) -> str:
    """A symbol whose value we lack, such as the job's name, stays as it was typed."""
    if "\\" in pattern:  # which turns all symbols off
        return re.sub(r"\\(\\?)", r"\1", pattern)
    array, _, task = job.name.partition("_")
    numbers = {"j": str(job.id), "A": array if task else str(job.id), "a": task}
    words = {"%": "%", "u": job.user}

    def value(symbol: re.Match[str]) -> str:
        width, letter = symbol.groups("0")
        if letter in words:
            return words[letter]
        return numbers[letter].zfill(int(width)) if numbers[letter] else symbol[0]

    return _SYMBOL.sub(value, pattern)


HOST_FIELDS = ("NodeList", "StateComplete", "NodeAddr", "Reason", "Extra")
_ID_AND_NAME = "JobID:=,JobArrayID"  # such as 18=17_1
JOB_FIELDS = (
    _ID_AND_NAME,
    "State",
    "UserName",
    "Account",
    "NodeList",
    "StartTime",
    "EndTime",
    "HetJobID",
    "HetJobIDSet",
    "BatchFlag",
    "Requeue",
    "admin_comment",
    "exit_code",
    "WorkDir",
    "StdOut",
    "StdErr",
    "StdIn",
)
PENDING_FIELDS = (
    _ID_AND_NAME,
    "State",
    "Partition",
    "PriorityLong",
    "EligibleTime",
    "Reason",
    "HetJobID",
    "BatchFlag",
    "Requeue",
    "ReqNodes",
    "ExcNodes",
    "Reservation",
    "Licenses",
    "SubmitTime",
    "NumNodes",
    "admin_comment",
)
BATCH_FIELDS = ("JobID", "BatchFlag", "BatchHost", "StartTime")
PARTITION_FIELDS = ("PartitionName", "Size")
_DEFAULT_MESSAGE_TIMEOUT = 10
_UNSET = ("(null)", "N/A")
# The exit code when slurmstepd cannot open a file: ESLURMD_IO_ERROR, which passes for signal 53.
_IO_ERROR = ("4021", "0:53")
_ZONE = re.compile(re.escape(ZONE_OPENING) + r'([^"]*)"\}')
_LAST_BUSY = re.compile(r"^NodeName=(\S+) .*? LastBusyTime=([0-9]+)\s", re.MULTILINE)
_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? *= *(.*)$", re.MULTILINE)


class SlurmError(Error):
    pass


class Startup(Struct, frozen=True):
    """The start of the slurmctld that is in control. From 23.11 a reconfigure counts as one."""

    at: float
    launch_grace: float  # seconds after it in which Slurm takes no batch job for missing


def output_format(fields: tuple[str, ...], mark: str) -> str:
    """The --Format value that prints `mark` after each field.

    A Reason can hold any character, so fields end in a mark that its author cannot know.
    """
    return ",".join(f"{field}:{mark}" for field in fields)


def parse_hosts(text: str, mark: str) -> dict[str, Host]:
    """The nodes in sinfo's output, by name. A node has a line for each of its partitions."""
    flags: dict[str, frozenset[str]] = {}
    hosts = {}
    for name, state, address, reason, extra in rows(text, mark, len(HOST_FIELDS), "sinfo"):
        if state not in flags:
            flags[state] = frozenset(word.rstrip("*~#%!$@^-") for word in state.lower().split("+"))
        zone = found[1] if (found := _ZONE.fullmatch(extra)) else ""
        hosts[name] = Host(name, flags[state], address, *read_reason(reason), zone)
    return hosts


def parse_last_busy(text: str) -> dict[str, float]:
    """Returns each node's LastBusyTime from `scontrol --oneliner show node`, where it has one."""
    return {name: int(time) for name, time in _LAST_BUSY.findall(text)}


def parse_names(text: str, mark: str) -> list[str]:
    try:
        lists = [hostlist.expand(nodes) for (nodes,) in rows(text, mark, 1, "sinfo") if nodes]
    except hostlist.HostlistError as error:
        raise SlurmError(f"cannot read sinfo's answer: {error}") from error
    return list(dict.fromkeys(name for names in lists for name in names))


def parse_jobs(text: str, mark: str) -> tuple[Job, ...]:
    """The jobs in squeue's output that have, or had, nodes."""
    try:
        return tuple(_job(row) for row in rows(text, mark, len(JOB_FIELDS), "squeue") if row[4])
    except (ValueError, hostlist.HostlistError) as error:
        raise SlurmError(f"cannot read squeue's answer: {error}") from error


def parse_pending(text: str, mark: str) -> tuple[PendingJob, ...]:
    try:
        return tuple(map(_pending_job, rows(text, mark, len(PENDING_FIELDS), "squeue")))
    except (ValueError, hostlist.HostlistError) as error:
        raise SlurmError(f"cannot read squeue's answer: {error}") from error


def parse_slice_sizes(text: str, mark: str) -> tuple[tuple[str, int], ...]:
    """Each partition's MinNodes, from a size such as 4 or 1-infinite."""
    sizes = rows(text, mark, len(PARTITION_FIELDS), "sinfo")
    least = {name: size.partition("-")[0].strip() for name, size in sizes}
    return tuple((name, max(1, int(size))) for name, size in least.items() if size.isdecimal())


def parse_node_count(text: str) -> int:
    """The fewest nodes that a job takes, from 8, 2-8, or 2K for 2,048."""
    count = re.match("([0-9]+)(K?)", text)
    return int(count[1]) * (1024 if count[2] else 1) if count else 1


def parse_settings(text: str) -> dict[str, list[str]]:
    """`scontrol show config`, by key in lower case. Some keys have several values."""
    settings: dict[str, list[str]] = {}
    for key, value in _SETTING.findall(text):
        if _text(value.strip()):
            settings.setdefault(key.lower(), []).append(value.strip())
    return settings


def parse_startup(text: str) -> Startup:
    """From `scontrol show config`. The grace is that of slurmctld's `_purge_missing_jobs`."""
    settings = parse_settings(text)
    try:
        at, batch_start, message = (
            int(settings[key][0].removesuffix(" sec"))
            for key in ("boot_time", "batchstarttimeout", "messagetimeout")
        )
    except (KeyError, ValueError) as error:
        raise SlurmError(f"cannot read scontrol's answer: {error!r}") from error
    return Startup(at, batch_start + min(message, _DEFAULT_MESSAGE_TIMEOUT) + 1)


def parse_batch_hosts(text: str, mark: str, started_by: float) -> dict[int, str]:
    return {
        int(job): host
        for job, batch, host, start in rows(text, mark, len(BATCH_FIELDS), "squeue")
        if job.isdecimal() and batch != "0" and start.isdecimal() and int(start) <= started_by
    }


def rows(text: str, mark: str, width: int, program: str) -> Iterator[list[str]]:
    *cells, rest = text.split(mark)
    if rest.strip() or len(cells) % width:
        raise SlurmError(f"{program}'s answer was cut short")
    for start in range(0, len(cells), width):
        yield [cells[start].strip(), *cells[start + 1 : start + width]]


def _job(row: list[str]) -> Job:
    number, state, user, account, nodes, start, end, leader, parts, batch, requeue, *rest = row
    comment, exit_code, *files = rest
    het = leader.isdigit() and int(leader) > 0
    id_, name = _id_and_name(number)
    job = Job(
        id=id_,
        state=state,
        user=user,
        account=_text(account),
        hosts=tuple(hostlist.expand(nodes)),
        started_at=int(start) if start.isdigit() else 0,
        ended_at=int(end) if end.isdigit() else 0,
        het_leader=int(leader) if het else 0,
        het_size=len(hostlist.expand(f"job[{parts}]")) if het and _text(parts) else 0,
        requeueable=batch != "0" and requeue != "0",
        comment=_text(comment),
        name=name,
    )
    if state == "FAILED" and exit_code in _IO_ERROR:
        return structs.replace(job, unopened=paths(job, *map(_text, files)))
    return job


def _pending_job(row: list[str]) -> PendingJob:
    number, state, partitions, priority, eligible, reason, leader, batch, requeue, *rest = row
    required, excluded, reservation, licenses, submit, size, comment = map(_text, rest)
    id_, name = _id_and_name(number)
    return PendingJob(
        id=id_,
        partitions=tuple(partitions.split(",")),
        priority=int(priority),
        eligible_at=int(eligible) if eligible.isdigit() else 0,
        reason=reason,
        name=name,
        completing=state == "COMPLETING",
        het_leader=int(leader) if leader.isdigit() else 0,
        requeueable=batch != "0" and requeue != "0",
        required=tuple(hostlist.expand(required)) if required else (),
        excluded=tuple(hostlist.expand(excluded)) if excluded else (),
        reservation=reservation,
        licenses=tuple(split_licenses(licenses)),
        comment=comment,
        submitted_at=int(submit) if submit.isdigit() else 0,
        size=parse_node_count(size),
    )


def _id_and_name(cell: str) -> tuple[int, str]:
    number, _, name = cell.partition("=")
    return int(number), "" if name == number else name


def _text(value: str) -> str:
    return "" if value in _UNSET else value
