"""Parses what sinfo, squeue and scontrol print, in the forms that every version shares."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf

from msgspec import Struct, structs

from slurm_tpu.config.document import Invalid
from slurm_tpu.config.slurm_options import time_limit
from slurm_tpu.core.model.hosts import Host, read_reason
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.scheduling import Partition, Qos, SlurmReservation
from slurm_tpu.errors import Error
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.version import SHOWS_EXCLUDED_NODES, Version
from slurm_tpu.worker.protocol import ONE_CHIP, ZONE_OPENING, split_licenses

Row = Sequence[str]

HOST_FIELDS = ("NodeList", "StateComplete", "NodeAddr", "Reason", "Extra")
BATCH_FIELDS = ("JobID", "BatchFlag", "BatchHost", "StartTime")
# The fields of any job. The first prints its id and its name, such as 18=17_1.
_SHARED = ("JobID:=,JobArrayID", "State", "HetJobID", "BatchFlag", "Requeue", "admin_comment")
_REQUEST = ("Partition", "QOS", "Licenses", "tres-per-node")
_WITH_NODES = (
    *("NodeList", "UserName", "Account", "StartTime", "EndTime", "HetJobIDSet", "exit_code"),
    *("BatchHost", "WorkDir", "StdOut", "StdErr", "StdIn"),
)
_WHILE_PENDING = (
    *("PriorityLong", "EligibleTime", "Reason", "ReqNodes"),
    *("Reservation", "SubmitTime", "NumNodes", "TimeLimit"),
)
JOB_FIELDS = (*_SHARED, *_REQUEST, *_WITH_NODES)
_STATE, _NODES, _USER = map(JOB_FIELDS.index, ("State", "NodeList", "UserName"))

_RESERVATION = re.compile(
    r"^ReservationName=(.*?) StartTime=([0-9]+) EndTime=([0-9]+) .*? Nodes=(\S*) .*? Flags=(\S*)",
    re.MULTILINE,
)
_QOS = re.compile(r"^(.*)\|(.*)\|(.*)$", re.MULTILINE)
_DEFAULT_MESSAGE_TIMEOUT = 10
_UNSET = ("(null)", "N/A", "n/a")
# The exit code when slurmstepd cannot open a file: ESLURMD_IO_ERROR, which also shows as signal 53.
_IO_ERROR = ("4021", "0:53")
_NO_VALUE = 0xFFFFFFFE
_ZONE = re.compile(re.escape(ZONE_OPENING) + r'([^"]*)"\}')
_LAST_BUSY = re.compile(r"^NodeName=(\S+) .*? LastBusyTime=([0-9]+)\s", re.MULTILINE)
_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? *= *(.*)$", re.MULTILINE)
_FILE_SYMBOL = re.compile(r"%(10|0?[0-9])?([%jAau])")


class SlurmError(Error):
    pass


class Startup(Struct, frozen=True):
    """The start of the slurmctld that is in control. From 23.11 a reconfigure counts as one."""

    at: float
    launch_grace: float  # seconds after it in which Slurm does not look for missing batch jobs


def queue_fields(slurm: Version) -> tuple[str, ...]:
    """Returns the fields that `parse_queue` reads. Older releases cannot show --exclude in them."""
    return *JOB_FIELDS, *_WHILE_PENDING, *(["ExcNodes"] if slurm >= SHOWS_EXCLUDED_NODES else [])


def output_format(fields: Sequence[str], mark: str) -> str:
    """Returns the --Format value that prints `mark` after each field.

    A Reason or a comment can hold any character, so fields end in a mark that no user can know.
    """
    return ",".join(f"{field}:{mark}" for field in fields)


def rows(text: str, mark: str, width: int, program: str) -> Iterator[Row]:
    """Yields the cells of each line of an answer in `output_format`."""
    cells = text.split(mark)
    if cells.pop().strip() or len(cells) % width:
        raise SlurmError(f"{program}'s answer was cut short")
    for start in range(0, len(cells), width):
        row = cells[start : start + width]
        row[0] = row[0].strip()
        yield row


def parse_hosts(text: str, mark: str) -> dict[str, Host]:
    """Returns the nodes in sinfo's output, by name. A node has a line for each partition."""
    hosts = {}
    for name, state, address, reason, extra in rows(text, mark, len(HOST_FIELDS), "sinfo"):
        zone = found[1] if (found := _ZONE.fullmatch(extra)) else ""
        hosts[name] = Host(name, _flags(state), address, *read_reason(reason), zone)
    return hosts


def parse_last_busy(text: str) -> dict[str, float]:
    """Returns each node's LastBusyTime from `scontrol --oneliner show node`, where it has one."""
    return {name: int(time) for name, time in _LAST_BUSY.findall(text)}


def parse_jobs(text: str, mark: str) -> tuple[Job, ...]:
    """Returns the jobs that have or had nodes, from squeue's output of JOB_FIELDS."""
    try:
        return tuple(_job(r) for r in rows(text, mark, len(JOB_FIELDS), "squeue") if r[_NODES])
    except (ValueError, hostlist.HostlistError) as error:
        raise SlurmError(f"cannot read squeue's answer: {error}") from error


def parse_queue(
    text: str, mark: str, slurm: Version
) -> tuple[tuple[Job, ...], tuple[PendingJob, ...]]:
    """Returns the jobs with nodes and the pending jobs, from squeue's output of `queue_fields`."""
    jobs, pending = [], []
    try:
        for row in rows(text, mark, len(queue_fields(slurm)), "squeue"):
            if row[_NODES]:
                jobs.append(_job(row))
            if row[_STATE] in ("PENDING", "COMPLETING"):
                pending.append(_pending_job(row))
    except (ValueError, hostlist.HostlistError) as error:
        raise SlurmError(f"cannot read squeue's answer: {error}") from error
    return tuple(jobs), tuple(pending)


def parse_excluded_nodes(text: str, mark: str) -> dict[int, Sequence[str]]:
    """Returns the --exclude of each job that has one, from lines of its id and its nodes."""
    found = rows(text, mark, 2, "squeue")
    return {int(job): _named_nodes(nodes) for job, nodes in found if job.isdecimal() and nodes}


def parse_reservations(text: str) -> tuple[SlurmReservation, ...]:
    """Returns the reservations in `scontrol --oneliner show reservation`."""
    return tuple(
        SlurmReservation(
            name=name,
            nodes=_named_nodes(nodes),
            starts_at=int(start),
            ends_at=int(end),
            flexible=not {"FLEX", "ANY_NODES"}.isdisjoint(flags.split(",")),
        )
        for name, start, end, nodes, flags in _RESERVATION.findall(text)
    )


def parse_free_licenses(text: str) -> dict[str, int]:
    """Returns how many of each license a job could take, from `scontrol show licenses`."""
    found = parse_records(text, "LicenseName").items()
    return {n: _number(e.get("Free", "")) - _number(e.get("Reserved", "")) for n, e in found}


def parse_qoses(text: str) -> dict[str, Qos]:
    """Returns each QOS by name, from sacctmgr's lines of NAME|PREEMPT|PREEMPTEXEMPTTIME."""
    return {
        name: Qos(frozenset(filter(None, others.split(","))), parse_exempt_time(exempt))
        for name, others, exempt in _QOS.findall(text)
    }


def parse_is_operator(text: str, user: str) -> bool:
    """Reads the user's AdminLevel from `scontrol --oneliner show assoc_mgr flags=users`."""
    record = rf"^UserName={re.escape(user)}\([0-9]+\) .* AdminLevel=(Operator|Administrator)$"
    return re.search(record, text, re.MULTILINE) is not None


def parse_exempt_time(text: str) -> float | None:
    """Returns a PreemptExemptTime in seconds, or None if it is not set."""
    seconds = _time_limit(text)
    return None if seconds == inf else seconds


def parse_partition(record: dict[str, str]) -> Partition:
    return Partition(
        nodes=hostlist.Unexpanded(_text(record.get("Nodes", ""))),
        min_nodes=max(1, _number(record.get("MinNodes", ""))),
        tier=_number(record.get("PriorityTier", "")),
        preemptible=not {"REQUEUE", "CANCEL"}.isdisjoint(record.get("PreemptMode", "").split(",")),
        qos=_text(record.get("QoS", "")),
    )


def parse_batch_hosts(text: str, mark: str, started_by: float) -> dict[int, str]:
    """Returns the node that runs the script of each batch job that had started by that time."""
    return {
        int(job): host
        for job, batch, host, start in rows(text, mark, len(BATCH_FIELDS), "squeue")
        if job.isdecimal() and batch != "0" and start.isdecimal() and int(start) <= started_by
    }


@lru_cache
def parse_node_count(text: str) -> int:
    """Returns the fewest nodes that a job takes, from 8, 2-8, or 2K for 2,048."""
    count = re.match("([0-9]+)(K?)", text)
    return int(count[1]) * (1024 if count[2] else 1) if count else 1


def parse_records(text: str, key: str) -> dict[str, dict[str, str]]:
    """Returns the Key=Value lines of `scontrol --oneliner` that begin with `key`, by its value."""
    lines = (line for line in text.splitlines() if line.startswith(f"{key}="))
    records = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines)
    return {record[key]: record for record in records}


def parse_nodes(partition: dict[str, str]) -> list[str]:
    """Returns the nodes of a partition's record."""
    try:
        return hostlist.expand(_text(partition.get("Nodes", "")))
    except hostlist.HostlistError as error:
        raise SlurmError(f"cannot read scontrol's answer: {error}") from error


def parse_settings(text: str) -> dict[str, list[str]]:
    """Returns the values of `scontrol show config`, by key in lower case. Some have several."""
    settings: dict[str, list[str]] = {}
    for key, value in _SETTING.findall(text):
        if _text(value.strip()):
            settings.setdefault(key.lower(), []).append(value.strip())
    return settings


def parse_startup(settings: dict[str, list[str]]) -> Startup:
    """Returns slurmctld's start. The grace is the one in its `_purge_missing_jobs`."""
    try:
        at, batch_start, message = (
            int(settings[key][0].removesuffix(" sec"))
            for key in ("boot_time", "batchstarttimeout", "messagetimeout")
        )
    except (KeyError, ValueError) as error:
        raise SlurmError(f"cannot read scontrol's answer: {error!r}") from error
    return Startup(at, batch_start + min(message, _DEFAULT_MESSAGE_TIMEOUT) + 1)


def _job(row: Row) -> Job:
    number, state, leader, batch, requeue, comment, *rest = row[: len(JOB_FIELDS)]
    partition, qos, licenses, gres, *rest = rest
    nodes, user, account, start, end, parts, exit_code, batch_host, *files = rest
    id_, name = _id_and_name(number)
    het_leader, codes = _number(leader), exit_code.split("/")
    job = Job(
        id=id_,
        state=state,
        user=user,
        account=_text(account),
        hosts=tuple(hostlist.expand(nodes)),
        started_at=_number(start),
        ended_at=_number(end),
        het_leader=het_leader,
        het_size=len(hostlist.expand(f"job[{parts}]")) if het_leader and _text(parts) else 0,
        requeueable=batch != "0" and requeue != "0",
        comment=_text(comment),
        name=name,
        partition=partition,
        qos=_text(qos),
        licenses=_licenses(licenses),
        batch_host=_text(batch_host) if batch != "0" and state == "RUNNING" else "",
        exit="" if state == "RUNNING" else _exit(codes[-1]),
        one_chip=_is_one_chip(gres),
    )
    if state == "FAILED" and codes[0] in _IO_ERROR:
        return structs.replace(job, unopened=_launch_files(job, *map(_text, files)))
    return job


def _pending_job(row: Row) -> PendingJob:
    number, state, leader, batch, requeue, comment, partitions, qos, licenses, gres, *_ = row
    priority, eligible, reason, required, *rest = row[len(JOB_FIELDS) :]
    reservation, submit, size, limit, *excluded = rest
    id_, name = _id_and_name(number)
    return PendingJob(
        id=id_,
        partitions=_partitions(partitions),
        priority=int(priority),
        eligible_at=_number(eligible),
        reason=reason,
        name=name,
        completing=state == "COMPLETING",
        het_leader=_number(leader),
        requeueable=batch != "0" and requeue != "0",
        required=_named_nodes(required),
        excluded=_named_nodes("".join(excluded)),
        reservation=_text(reservation),
        licenses=_licenses(licenses),
        comment=_text(comment),
        submitted_at=_number(submit),
        size=parse_node_count(size),
        time_limit=_time_limit(limit),
        qos=_text(qos),
        user=row[_USER],
        one_chip=_is_one_chip(gres),
    )


# Thousands of nodes or jobs have the same text in these cells, so each text is parsed once.


@lru_cache
def _exit(cell: str) -> str:
    """Returns STATUS:SIGNAL, as sacct shows it. Older releases print the wait status instead."""
    if not cell.isdecimal():
        return _text(cell)
    status, signal = int(cell) >> 8 & 0xFF, int(cell) & 0x7F
    return "" if int(cell) >= _NO_VALUE else f"{0 if signal else status}:{signal}"


@lru_cache
def _is_one_chip(gres: str) -> bool:
    return re.search(ONE_CHIP, gres) is not None


@lru_cache
def _flags(state: str) -> frozenset[str]:
    return frozenset(word.rstrip("*~#%!$@^-") for word in state.lower().split("+"))


@lru_cache(maxsize=1024)
def _partitions(cell: str) -> tuple[str, ...]:
    return tuple(cell.split(","))


@lru_cache(maxsize=1024)
def _licenses(cell: str) -> tuple[tuple[str, int], ...]:
    return tuple(split_licenses(_text(cell)))


@lru_cache(maxsize=1024)
def _time_limit(cell: str) -> float:
    try:
        return time_limit(cell)
    except Invalid:  # squeue has words for a limit that is not set, or is over a year
        return inf


@lru_cache(maxsize=16)
def _named_nodes(cell: str) -> Sequence[str]:
    """Returns a job's --nodelist or --exclude, to be expanded only if the planner looks at it.

    Our submit guard excludes every TPU node from each job in a partition such as Nodes=ALL.
    """
    return hostlist.Unexpanded(cell) if _text(cell) else ()


def _launch_files(job: Job, folder: str, *shown: str) -> tuple[str, ...]:
    """Returns the files that a batch job opens at its launch, each once, with its output first.

    squeue shows them as patterns, which only newer releases can expand.
    """
    # 22.05's squeue shows this for a job that names no file, even for an array's task.
    made_up = f"{folder}/slurm-{job.id}.out"
    stdout, *others = ("" if each == made_up else each for each in shown)
    default = "slurm-%A_%a.out" if "_" in job.name else "slurm-%j.out"
    patterns = (each for each in (stdout or default, *others) if each not in ("", "/dev/null"))
    return tuple(dict.fromkeys(posixpath.join(folder, _file_name(p, job)) for p in patterns))


def _file_name(pattern: str, job: Job) -> str:
    """Expands a pattern such as slurm-%j.out. A symbol whose value we lack stays as typed."""
    if "\\" in pattern:  # a backslash turns all symbols off
        return re.sub(r"\\(\\?)", r"\1", pattern)
    array, _, task = job.name.partition("_")
    numbers = {"j": str(job.id), "A": array if task else str(job.id), "a": task}
    words = {"%": "%", "u": job.user}

    def value(symbol: re.Match[str]) -> str:
        width, letter = symbol.groups("0")
        if letter in words:
            return words[letter]
        return numbers[letter].zfill(int(width)) if numbers[letter] else symbol[0]

    return _FILE_SYMBOL.sub(value, pattern)


def _id_and_name(cell: str) -> tuple[int, str]:
    number, _, name = cell.partition("=")
    return int(number), "" if name == number else name


def _number(cell: str) -> int:
    return int(cell) if cell.isdecimal() else 0


def _text(cell: str) -> str:
    return "" if cell in _UNSET else cell
