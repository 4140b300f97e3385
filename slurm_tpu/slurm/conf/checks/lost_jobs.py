"""The jobs that would be lost if slurmctld restarted on a new render.

The old nodes are read from the running controller, as the files may already have been replaced.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_tpu.core.model.pools import LICENSE_PREFIX
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.answers import parse_node_count
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.conf.checks import blocks, pools
from slurm_tpu.slurm.render.nodes import node_record
from slurm_tpu.slurm.render.target import Target

_JOBS_NAMED = 10
_SINFO_ROW = re.compile(r"^([0-9]+)\S* ([0-9]+) ([0-9]+) (\S+) (\S+) (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class _LiveNodeset:
    """One of our partitions, or those of its nodes that sinfo shows on one line."""

    name: str
    nodes: frozenset[str]
    min_nodes: int
    cores: int  # of one node


@dataclass(frozen=True)
class _Job:
    name: str  # as squeue shows it: 17, 17+1, 17_3 or 17_[4-9]
    partitions: frozenset[str]
    nodes: frozenset[str]
    required_nodes: frozenset[str]
    size: int  # the fewest nodes that it takes


@dataclass(frozen=True)
class _Change:
    """A change that costs the jobs in `partition`, on `nodes`, or asking for `named_nodes`.

    In `partition` it spares those that take no more than `most_nodes`.
    """

    text: str
    partition: str | None = None
    nodes: frozenset[str] = frozenset()
    named_nodes: frozenset[str] = frozenset()
    most_nodes: int = -1

    def affects(self, job: _Job) -> bool:
        return (
            (self.partition in job.partitions and job.size > self.most_nodes)
            or not self.nodes.isdisjoint(job.nodes)
            or not self.named_nodes.isdisjoint(job.required_nodes)
        )


def jobs_at_risk(target: Target, client: SlurmClient) -> list[str]:
    """A sentence for each change that would cost jobs, naming them. Raises SlurmError."""
    client.run("scontrol", "ping")  # fails at once, where sinfo would retry for 10 s
    changes = [each for live in _live_nodesets(target, client) for each in _changes(target, live)]
    by_change: dict[str, list[str]] = defaultdict(list)
    for job in _unfinished_jobs(client) if changes else ():
        if change := next((each for each in changes if each.affects(job)), None):
            by_change[change.text].append(job.name)
    for name, text in _license_losses(target, client):
        by_change[text].append(name)
    return [f"{text}: {_job_list(names)}" for text, names in by_change.items()]


def _changes(target: Target, live: _LiveNodeset) -> Iterator[_Change]:
    """The changes that this render makes to a live nodeset, and that would cost jobs.

    Slurm checks every job's partition, nodes and cores as it starts, pending jobs included.
    """
    nodeset = next((each for each in target.nodesets if each.name == live.name), None)
    if nodeset is None:
        text = f"removing the partition {live.name} ends its jobs as NODE_FAIL"
        yield _Change(text, partition=live.name)
    if removed := live.nodes.difference(target.nodes, target.site_nodes):
        text = f"removing {hostlist.fold(sorted(removed, key=_index))} ends jobs as NODE_FAIL"
        yield _Change(text, nodes=removed, named_nodes=removed)
    if nodeset is None:
        return
    if _cores(node_record(target, nodeset)) != live.cores:
        yield _Change(f"changing the cores of {live.name} aborts the jobs on it", nodes=live.nodes)
    if nodeset.accelerator.hosts != live.min_nodes:
        text = f"resizing the slices of {live.name} leaves none that fits its jobs"
        yield _Change(text, partition=live.name, nodes=live.nodes)
    elif live.min_nodes > 1 and blocks.is_switching(target) and not target.blocks:
        text = f"without blocks, {live.name} cannot start a job of several slices, or requeue it"
        yield _Change(text, partition=live.name, most_nodes=live.min_nodes)


def _license_losses(target: Target, client: SlurmClient) -> Iterator[tuple[str, str]]:
    """Each pending job that asks for more of a pool's licenses than will be left, and why."""
    counts, requests = pools.license_counts(target), list(_pending_requests(client))
    holds = any(name not in counts for _, name, _ in requests) and _holds_for_licenses(client)
    for job, name, wanted in requests:
        if wanted > counts.get(name, wanted):
            yield job, f"with {counts[name]} of {name} left, larger jobs would never start"
        elif holds and name not in counts:
            yield job, f"removing the license {name} holds the jobs that wait with it"


def _pending_requests(client: SlurmClient) -> Iterator[tuple[str, str, int]]:
    """The job, the license and the count, for each of ours that a pending job asks for."""
    options = ("--all", "--noheader", "--sort=i", "--states=PENDING", "--format=%i %W")
    for line in client.run("squeue", *options).splitlines():
        job, _, request = line.partition(" ")
        counts = pools.parse_licenses(request)
        yield from ((job, name, counts[name]) for name in counts if name.startswith(LICENSE_PREFIX))


def _holds_for_licenses(client: SlurmClient) -> bool:
    return version.parse_version(client.run("scontrol", "--version")) >= version.HOLDS_FOR_LICENSES


def _cores(node: dict[str, str]) -> int:
    """A node's cores. Its sockets are those given, or those its CPUs fill exactly, or one."""
    per_socket = int(node.get("CoresPerSocket", 1))
    if "SocketsPerBoard" in node:
        return int(node.get("Boards", 1)) * int(node["SocketsPerBoard"]) * per_socket
    sockets, left_over = divmod(int(node["CPUs"]), per_socket * int(node.get("ThreadsPerCore", 1)))
    return int(node.get("Sockets", 1 if left_over else sockets)) * per_socket


def _live_nodesets(target: Target, client: SlurmClient) -> Iterator[_LiveNodeset]:
    """Our running nodesets, known by their feature and their names, whatever cluster_name was."""
    sites = {line.value for line in target.site.records("PartitionName")}
    options = ("--all", "--noheader", "--noconvert", "--exact", "--format=%s %X %Y %f %N %R")
    rows = _SINFO_ROW.findall(client.run("sinfo", *options))
    for min_nodes, sockets, cores, features, names, partition in rows:
        ours = re.compile(rf".+-{re.escape(partition)}-[0-9]+")
        nodes = frozenset(filter(ours.fullmatch, _nodes(names)))
        if nodes and "tpu" in features.split(",") and partition not in sites:
            yield _LiveNodeset(partition, nodes, int(min_nodes), int(sockets) * int(cores))


def _unfinished_jobs(client: SlurmClient) -> Iterator[_Job]:
    text = client.run("squeue", "--all", "--noheader", "--sort=i", "--format=%i %N %n %D %P")
    rows = (line.split(" ", 4) for line in text.splitlines())
    for name, nodes, required, size, listed in (row for row in rows if len(row) == 5):
        partitions = frozenset(listed.split(","))
        yield _Job(name, partitions, _nodes(nodes), _nodes(required), parse_node_count(size))


def _nodes(text: str) -> frozenset[str]:
    """Expand a hostlist. Empty if that fails, as our own names are never in such a form."""
    try:
        return frozenset(hostlist.expand(text))
    except hostlist.HostlistError:
        return frozenset()


def _index(node: str) -> int:
    return int(node.rpartition("-")[2])


def _job_list(names: list[str]) -> str:
    more = f" and {len(names) - _JOBS_NAMED} more" if len(names) > _JOBS_NAMED else ""
    return f"{'job' if len(names) == 1 else 'jobs'} {', '.join(names[:_JOBS_NAMED])}{more}"
