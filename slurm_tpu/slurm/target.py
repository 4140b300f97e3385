"""What a render is made from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conffile import Line
from slurm_tpu.slurm.siteconf import SiteConf
from slurm_tpu.slurm.version import TOPOLOGY_PER_PARTITION, Version


@dataclass(frozen=True)
class Programs:
    """Absolute paths."""

    resume: str
    suspend: str
    resume_fail: str


@dataclass(frozen=True)
class SiteFiles:
    """slurm.conf, and the site's files beside it. None: there is no such file."""

    conf: SiteConf
    topology: tuple[Line, ...] | None = None
    topology_yaml: str | None = None
    job_submit: str | None = None
    gres: str | None = None
    plugstack: str | None = None
    prolog_calls_ours: bool = False  # the site's PrologSlurmctld names our script


@dataclass(frozen=True)
class Target:
    config: Config
    files: SiteFiles
    version: Version
    programs: Programs
    folder: Path  # where slurmctld will find what we write

    @property
    def site(self) -> SiteConf:
        return self.files.conf

    @property
    def uses_topology_yaml(self) -> bool:
        """Slurm then ignores both topology.conf and TopologyPlugin."""
        return self.files.topology_yaml is not None and self.version >= TOPOLOGY_PER_PARTITION

    @property
    def nodesets(self) -> list[Nodeset]:
        """Those that have nodes."""
        return [nodeset for nodeset in self.config.nodesets if nodeset.node_count]

    @cached_property
    def nodes(self) -> dict[str, Nodeset]:
        return {
            name: nodeset
            for nodeset in self.nodesets
            for name in self.names(nodeset, nodeset.node_count)
        }

    @cached_property
    def site_nodes(self) -> list[str]:
        return [name for line in self.site.records("NodeName") for name in hosts(line, line.value)]

    @cached_property
    def site_partitions(self) -> dict[Line, set[str]]:
        """The nodes of each, which may be ours: `Nodes=ALL` takes them in."""
        default = self.site.defaults("PartitionName").get("nodes", "")
        return {
            line: self._members(line, default if line.get("Nodes") is None else line.get("Nodes"))
            for line in self.site.records("PartitionName")
        }

    def prefix(self, nodeset: Nodeset) -> str:
        return f"{self.config.cluster_name}-{nodeset.name}-"

    def names(self, nodeset: Nodeset, count: int) -> list[str]:
        prefix = self.prefix(nodeset)
        return [f"{prefix}{index}" for index in range(count)]

    def _members(self, line: Line, text: str | None) -> set[str]:
        node_sets = {entry.value: entry for entry in self.site.find("NodeSet")}
        members: set[str] = set()
        for name in hosts(line, text or ""):
            if name.upper() == "ALL":
                members.update(self.site_nodes, self.nodes)
            elif name in node_sets:
                members.update(self._node_set(node_sets[name]))
            else:
                members.add(name)
        return members

    def _node_set(self, line: Line) -> list[str]:
        names = hosts(line, line.get("Nodes") or "")
        if names == ["ALL"]:
            return [*self.site_nodes, *self.nodes]
        feature = line.get("Feature")
        for node in self.site.records("NodeName"):
            if feature in (node.get("Features") or node.get("Feature") or "").split(","):
                names += hosts(node, node.value)
        for nodeset in self.nodesets:
            if feature in features(nodeset):
                names += self.names(nodeset, nodeset.node_count)
        return names


def features(nodeset: Nodeset) -> list[str]:
    ours = ["tpu", nodeset.accelerator.generation, nodeset.accelerator.name]
    theirs = nodeset.node_conf.get("Features", "").split(",")
    return list(dict.fromkeys(filter(None, [*ours, *theirs])))


def hosts(line: Line, text: str) -> list[str]:
    """Expands a hostlist from one of the site's lines."""
    try:
        return hostlist.expand(text)
    except hostlist.HostlistError as error:
        raise UsageError(f"{line.where}: {error}") from None
