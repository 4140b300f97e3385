"""Asking and telling slurmctld, through its own commands. No shell is involved."""

import os
import re
import secrets
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Protocol

from msgspec import Struct, structs

from slurm_tpu.core.model.actions import (
    ChangeJob,
    ChangeNodes,
    JobChange,
    NodeChange,
    SetAddresses,
    SetZone,
    SlurmAction,
)
from slurm_tpu.core.model.array_tasks import share_a_task
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.reasons import NO_REASON
from slurm_tpu.core.model.site import Site
from slurm_tpu.slurm import answers, hostlist
from slurm_tpu.slurm.answers import SlurmError, Startup, parse_settings
from slurm_tpu.slurm.controllers import Controllers, is_up
from slurm_tpu.slurm.identity import site_from
from slurm_tpu.slurm.site_conf import SiteConf, find_slurm_conf
from slurm_tpu.slurm.syntax import Line
from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import ZONE_OPENING

_TIMEOUT = 60
# Linux allows 128 KiB an argument.
_CHUNK = 1000
# An admin's own defaults must not hide nodes or jobs from us.
_DISTRACTIONS = ("SINFO_", "SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")


class Slurm(Protocol):
    """What the engine needs of Slurm. Reads raise SlurmError."""

    def hosts(self, names: Collection[str] | None = None) -> dict[str, Host]:
        """Nodes by name: all of them, or at least those of `names` that Slurm has."""

    def jobs(self) -> tuple[Job, ...]:
        """The jobs that have, or lately had, nodes."""

    def pending(self) -> tuple[PendingJob, ...]: ...

    def startup(self) -> Startup: ...

    def is_standby(self) -> bool:
        """Returns whether this machine is one of several controllers, and another is in control.

        It is False when that cannot be learned, and it raises nothing.
        """

    def batch_hosts(self, started_by: float) -> dict[int, str]:
        """The node that runs the script of each running batch job that had started by then."""

    def last_busy(self, names: Sequence[str]) -> dict[str, float]:
        """When each of these nodes last had a job, or had its idle timer restarted."""

    def apply(self, actions: Iterable[SlurmAction]) -> list[str]:
        """Apply the actions, going on after one that fails, and return the errors."""


class SlurmClient:
    def __init__(self, bin_dir: str, slurm_conf: Path | None = None) -> None:
        self._bin_dir = Path(bin_dir)
        self._slurm_conf = slurm_conf or find_slurm_conf()
        self._mark = f"|{secrets.token_hex(4)}|"
        kept = {key: text for key, text in os.environ.items() if not key.startswith(_DISTRACTIONS)}
        self._environment = {**kept, "SLURM_TIME_FORMAT": "%s"}
        self._environment |= {"SLURM_CONF": str(slurm_conf)} if slurm_conf else {}

    def site(self) -> Site:
        site = site_from(answers.parse_settings(self.run("scontrol", "show", "config")))
        sizes = answers.parse_slice_sizes(self._sinfo(answers.PARTITION_FIELDS), self._mark)
        return structs.replace(site, slice_sizes=sizes)

    def hosts(self, names: Collection[str] | None = None) -> dict[str, Host]:
        """Nodes by name, read in chunks, as sinfo takes quadratic time to list them one by one."""
        wanted = list(names or self._node_names())
        found: dict[str, Host] = {}
        for start in range(0, len(wanted), _CHUNK):
            only = f"--nodes={hostlist.fold(wanted[start : start + _CHUNK])}"
            text = self._sinfo(answers.HOST_FIELDS, "--Node", only)
            found |= answers.parse_hosts(text, self._mark)
        if found:
            return found
        if names:
            return self.hosts()
        raise SlurmError("sinfo lists no nodes at all; on Slurm 22.05, is PrivateData=cloud set?")

    def jobs(self) -> tuple[Job, ...]:
        return answers.parse_jobs(self._squeue(answers.JOB_FIELDS, "all"), self._mark)

    def pending(self) -> tuple[PendingJob, ...]:
        text = self._squeue(answers.PENDING_FIELDS, "PENDING,COMPLETING")
        return answers.parse_pending(text, self._mark)

    def startup(self) -> Startup:
        return answers.parse_startup(self.run("scontrol", "show", "config"))

    def is_standby(self) -> bool:
        controllers = Controllers.read(self._slurm_conf)
        active = controllers.last_in_control()
        if active is None or controllers.this_machine() in (None, active):
            return False
        try:
            return is_up(active, self.run("scontrol", "ping"))
        except SlurmError:
            return False

    def batch_hosts(self, started_by: float) -> dict[int, str]:
        text = self._squeue(answers.BATCH_FIELDS, "RUNNING")
        return answers.parse_batch_hosts(text, self._mark, started_by)

    def last_busy(self, names: Sequence[str]) -> dict[str, float]:
        chunks = (hostlist.fold(names[at : at + _CHUNK]) for at in range(0, len(names), _CHUNK))
        texts = (self.run("scontrol", "--oneliner", "show", "node", chunk) for chunk in chunks)
        return answers.parse_last_busy("\n".join(texts))

    def job_rows(self, name: str, fields: tuple[str, ...]) -> list[list[str]]:
        """Those fields of each job that squeue lists under an id."""
        text = self._squeue(fields, "all", f"--jobs={name}")
        return list(answers.rows(text, self._mark, len(fields), "squeue"))

    def node_rows(self, fields: tuple[str, ...], *options: str) -> list[list[str]]:
        """Returns those fields of each line that sinfo prints with these options."""
        return list(answers.rows(self._sinfo(fields, *options), self._mark, len(fields), "sinfo"))

    def apply(self, actions: Iterable[SlurmAction]) -> list[str]:
        refusals = []
        for command in commands(actions):
            try:
                self.run(*command)
            except SlurmError as error:
                if not _comments_on_ended_job(command, error):
                    refusals.append(printable(f"{error} (for {' '.join(command[1:])})", 300))
        return refusals

    def run(self, program: str, *arguments: str) -> str:
        """The output of one of Slurm's commands. Raises SlurmError."""
        path = self._bin_dir / program
        try:
            done = subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=self._environment,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise SlurmError(f"{program} gave no answer in {_TIMEOUT} s") from None
        except OSError as error:
            raise SlurmError(f"cannot run {path}: {error.strerror}; set slurm.bin_dir") from error
        if done.returncode:
            raise SlurmError(f"{program} failed: {printable(done.stderr or done.stdout, 200)}")
        return done.stdout

    def _node_names(self) -> list[str]:
        return answers.parse_names(self._sinfo(("NodeList",)), self._mark)

    def _squeue(self, fields: tuple[str, ...], states: str, *options: str) -> str:
        shape = answers.output_format(fields, self._mark)
        return self.run(
            "squeue", "--all", "--noheader", f"--states={states}", f"--Format={shape}", *options
        )

    def _sinfo(self, fields: tuple[str, ...], *options: str) -> str:
        shape = answers.output_format(fields, self._mark)
        return self.run("sinfo", "--all", "--noheader", f"--Format={shape}", *options)


def _comments_on_ended_job(command: list[str], error: SlurmError) -> bool:
    """Whether the job ended since it was read, which is no fault. scontrol has no code for it."""
    return command[-1].startswith("admincomment=") and "Job has already finished" in str(error)


def batches(actions: Iterable[SlurmAction]) -> list[SlurmAction]:
    """Merges like changes to nodes, and puts everything in the order that Slurm needs."""
    addresses: dict[str, str] = {}
    nodes: dict[tuple[NodeChange, str | None], dict[str, None]] = defaultdict(dict)
    zones: dict[str, list[str]] = defaultdict(list)
    jobs: dict[ChangeJob, None] = {}
    for action in actions:
        if isinstance(action, SetAddresses):
            addresses.update(zip(action.hosts, action.addresses, strict=True))
        elif isinstance(action, SetZone):
            zones[action.zone] += action.hosts
        elif isinstance(action, ChangeNodes):
            nodes[action.change, action.reason].update(dict.fromkeys(action.hosts))
        else:
            jobs[action] = None
    # A host that is going down for a cause of its own keeps that as its Reason.
    downed = {h for (how, _), hosts in nodes.items() if how is NodeChange.DOWN for h in hosts}
    for key in [key for key in nodes if key[0] is NodeChange.POWER_DOWN_ASAP]:
        nodes[key] = {host: None for host in nodes[key] if host not in downed}
    return [
        *([SetAddresses(tuple(addresses), tuple(addresses.values()))] if addresses else ()),
        *(SetZone(tuple(hosts), zone) for zone, hosts in zones.items()),
        *(job for change in JobChange for job in jobs if job.change is change),
        *(
            ChangeNodes(change, tuple(hosts), reason)
            for change in NodeChange
            for (how, reason), hosts in nodes.items()
            if how is change and hosts
        ),
    ]


def commands(actions: Iterable[SlurmAction]) -> Iterator[list[str]]:
    for change, group in groupby(batches(actions), key=_job_change):
        if change is None:
            for action in group:
                assert not isinstance(action, ChangeJob)
                yield from _node_commands(action)
        else:
            yield from _job_commands(change, [a for a in group if isinstance(a, ChangeJob)])


def _job_change(action: SlurmAction) -> JobChange | None:
    return action.change if isinstance(action, ChangeJob) else None


def _job_commands(change: JobChange, actions: list[ChangeJob]) -> Iterator[list[str]]:
    if change is JobChange.COMMENT:
        by_text = defaultdict(list)
        for action in actions:
            by_text[action.text].append(action.name or str(action.job))
        for text, numbers in by_text.items():
            yield ["scontrol", "update", f"jobid={','.join(numbers)}", f"admincomment={text}"]
        return
    for action in actions:
        job = action.name or str(action.job)
        if change is JobChange.NOTIFY:
            yield ["scontrol", "notify", str(action.job), action.text]
        elif change is JobChange.CANCEL:
            yield ["scancel", job]
        elif change is JobChange.BEGIN:
            yield ["scontrol", "update", f"jobid={job}", f"starttime=now+{action.text}"]
        elif change is JobChange.TOUCH:
            yield ["scontrol", "update", f"jobid={job}", "requeue=1"]
        else:
            yield ["scontrol", change.value, job]


def _node_commands(action: SetAddresses | SetZone | ChangeNodes) -> Iterator[list[str]]:
    for start in range(0, len(action.hosts), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        update = ["scontrol", "update", f"nodename={hostlist.fold(action.hosts[chunk])}"]
        if isinstance(action, SetAddresses):
            yield [*update, f"nodeaddr={','.join(action.addresses[chunk])}"]
            continue
        if isinstance(action, SetZone):
            yield [*update, f'extra={ZONE_OPENING}{action.zone}"}}']
            continue
        if action.change is NodeChange.CLEAR_REASON:
            yield [*update, f"reason={NO_REASON}"]
            continue
        reason = [] if action.reason is None else [f"reason={action.reason}"]
        yield [*update, f"state={action.change.value}", *reason]


# MERGED: What the running controller says about its own configuration.


_UNIT = re.compile(r"(?<=[0-9]) (sec|nodes/min)$")


@dataclass(frozen=True)
class Live:
    """The output of `scontrol show config`, `-o show partition` and `show topology`."""

    config: str
    partitions: str
    topology: str

    @property
    def settings(self) -> SiteConf:
        """Its settings, as if they were a slurm.conf."""
        source, found = Path("scontrol show config"), parse_settings(self.config)
        pairs = ((key, _UNIT.sub("", value)) for key, values in found.items() for value in values)
        lines = (Line(source, number, (pair,)) for number, pair in enumerate(pairs, start=1))
        return SiteConf(source, tuple(lines))


def parse_records(text: str, key: str) -> dict[str, dict[str, str]]:
    """The Key=Value lines that begin with `key`, by its value."""
    lines = (line for line in text.splitlines() if line.startswith(f"{key}="))
    records = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines)
    return {record[key]: record for record in records}


def read_live(bin_dir: str, slurm_conf: Path) -> Live:
    """What the controller of that slurm.conf says. Raises SlurmError if it does not answer."""
    client = SlurmClient(bin_dir, slurm_conf)
    try:
        config = client.run("scontrol", "show", "config")
        partitions = client.run("scontrol", "--all", "--oneliner", "show", "partition")
    except SlurmError as error:
        raise SlurmError(f"cannot ask Slurm for its configuration: {error}") from None
    try:
        return Live(config, partitions, client.run("scontrol", "show", "topology"))
    except SlurmError:
        return Live(config, partitions, "")  # it has none


# MERGED: Asking about one job as a user would name it, also while it has no nodes.


_FIELDS = ("JobID", "JobArrayID", "State", "Partition", "Reason")


class QueuedJob(Struct, frozen=True):
    id: int
    state: str
    partitions: tuple[str, ...]
    reason: str
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]


def find_job(client: SlurmClient, name: str) -> list[QueuedJob]:
    """Every component or task of 17, 17+1, 17_3 or 17_[4-9]. Empty if Slurm has forgotten it."""
    number, _, tasks = name.partition("_")
    several = tasks.startswith("[")  # which squeue prints, but does not take
    try:
        rows = client.job_rows(number if several else name, _FIELDS)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    jobs = sorted(map(_queued_job, rows), key=lambda job: job.id)
    if several:
        return [job for job in jobs if share_a_task(tasks, job.name.partition("_")[2])]
    # Asked for one component, even one that does not exist, squeue answers with all of them.
    return [job for job in jobs if job.name == name or "+" not in name]


def _queued_job(row: list[str]) -> QueuedJob:
    number, name, state, partitions, reason = row
    return QueuedJob(int(number), state, tuple(partitions.split(",")), reason, name)
