"""The inputs of a render: the config, the site's files and Slurm's version, and what they imply."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.site_conf import Line, SiteConf
from slurm_tpu.slurm.version import TOPOLOGY_PER_PARTITION, Version
from slurm_tpu.worker import protocol

# Under these, a node that topology.conf leaves out can still run jobs.
_UNLISTED_TOPOLOGIES = ("none", "default", "flat", "3d_torus")


@dataclass(frozen=True)
class Programs:
    """The absolute paths of our programs."""

    resume: str
    suspend: str
    resume_fail: str


@dataclass(frozen=True)
class SiteFiles:
    """Holds slurm.conf and the site's files beside it. A field is None if its file is missing."""

    conf: SiteConf
    topology: tuple[Line, ...] | None = None
    topology_yaml: str | None = None
    job_submit: str | None = None
    gres: str | None = None
    prolog_calls_ours: bool = False  # the site's PrologSlurmctld names our script
    gres_lines: tuple[Line, ...] = ()  # `gres`, through its Includes
    cgroup: tuple[Line, ...] = ()
    has_tpu_yaml: bool = False
    last_render: str | None = None  # our slurm-tpu.conf
    retries_lookups: bool = False  # this machine has Debian's own build of Slurm

    @cached_property
    def topologies(self) -> list[dict[str, object]]:
        """The entries of topology.yaml, or none if Slurm could not read it either."""
        try:
            entries = yaml.safe_load(self.topology_yaml or "")
        except yaml.YAMLError:
            return []
        listed = entries if isinstance(entries, list) else []
        return [entry for entry in listed if isinstance(entry, dict)]


@dataclass(frozen=True)
class Target:
    config: Config
    files: SiteFiles
    version: Version
    programs: Programs
    folder: Path  # where slurmctld will find what we write
    blocks: bool = False  # slices are blocks and not switches, as `choose_topology` decides

    @property
    def site(self) -> SiteConf:
        return self.files.conf

    @property
    def uses_topology_yaml(self) -> bool:
        """Whether Slurm reads the site's topology.yaml, and ignores its topology.conf."""
        return self.files.topology_yaml is not None and self.version >= TOPOLOGY_PER_PARTITION

    @property
    def uses_topology_conf(self) -> bool:
        """Whether our switches go in topology.conf."""
        return self.needs_switches and not self.uses_topology_yaml and not self.blocks

    @property
    def writes_topology_yaml(self) -> bool:
        return self.blocks and not self.uses_topology_yaml

    @property
    def site_topology(self) -> str:
        return next(iter(self.site.plugins("TopologyPlugin")), "none")

    @property
    def has_backfill(self) -> bool:
        return self.site.plugins("SchedulerType") in ([], ["backfill"])

    @property
    def has_multi_host(self) -> bool:
        return any(nodeset.accelerator.hosts > 1 for nodeset in self.nodesets)

    @cached_property
    def needs_switches(self) -> bool:
        """Whether our nodes need switches. Single hosts do only if the site's nodes all do."""
        return self.has_multi_host or not self.site_is_flat

    @property
    def site_is_flat(self) -> bool:
        """Whether a node that the site's topology leaves out can run jobs."""
        if not self.uses_topology_yaml:
            return self.site_topology in _UNLISTED_TOPOLOGIES
        default = next((each for each in self.files.topologies if each.get("cluster_default")), {})
        return bool(default.get("flat")) and "topology" not in self.site.defaults("PartitionName")

    @property
    def has_dynamic_nodes(self) -> bool:
        """Whether MaxNodeCount leaves room for nodes that slurm.conf does not name."""
        limit = self.site.get("MaxNodeCount") or ""
        return limit.isdecimal() and int(limit) > len(self.site_nodes)

    @property
    def topology_is_optional(self) -> bool:
        """Whether Slurm heeds switches only for jobs that ask for it, as the guard then does.

        No switch can list a dynamic node in advance, so only with this option can such a node run
        jobs.
        """
        turns_tree_on = self.uses_topology_conf and self.site_topology != "tree"
        chosen = self.site.has("TopologyParam", "TopoOptional")
        return chosen or (turns_tree_on and self.has_dynamic_nodes)

    @property
    def nodesets(self) -> list[Nodeset]:
        """The nodesets that have nodes."""
        return [nodeset for nodeset in self.config.nodesets if nodeset.node_count]

    @cached_property
    def nodes(self) -> dict[str, Nodeset]:
        return {
            name: nodeset
            for nodeset in self.nodesets
            for name in self.names(nodeset, nodeset.node_count)
        }

    @property
    def static_nodes(self) -> list[str]:
        return [name for each in self.nodesets for name in self.names(each, each.node_count_static)]

    @cached_property
    def site_cloud_nodes(self) -> list[str]:
        return [
            name
            for line, values in self.site.resolved("NodeName").items()
            if values.get("state", "").upper() == "CLOUD"
            for name in hosts(line, line.value)
        ]

    @cached_property
    def site_nodes(self) -> list[str]:
        return [name for line in self.site.records("NodeName") for name in hosts(line, line.value)]

    @cached_property
    def site_partitions(self) -> dict[Line, set[str]]:
        """The nodes of each site partition, which may be ours: `Nodes=ALL` takes them in."""
        return {
            line: self.members(line, values.get("nodes", ""))
            for line, values in self.site.resolved("PartitionName").items()
        }

    def prefix(self, nodeset: Nodeset) -> str:
        return f"{self.config.cluster_name}-{nodeset.name}-"

    def names(self, nodeset: Nodeset, count: int) -> list[str]:
        prefix = self.prefix(nodeset)
        return [f"{prefix}{index}" for index in range(count)]

    def members(self, line: Line, text: str) -> set[str]:
        """Returns the nodes that a list on `line` names, with ALL and NodeSets expanded."""
        node_sets = {entry.value: entry for entry in self.site.find("NodeSet")}
        members: set[str] = set()
        for name in hosts(line, text):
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
    ours = [protocol.TPU, nodeset.accelerator.generation, nodeset.accelerator.name]
    ours += offer_features(nodeset)
    theirs = nodeset.node_conf.get("Features", "").split(",")
    return list(dict.fromkeys(filter(None, [*ours, *theirs])))


def offer_features(nodeset: Nodeset) -> list[str]:
    """Returns the nodeset's topology, and its tier if a job there can get no other."""
    tiers = {entry.kind.value for entry in nodeset.active_capacity}
    return list(filter(None, (nodeset.accelerator.topology, *(tiers if len(tiers) == 1 else ()))))


def hosts(line: Line, text: str) -> list[str]:
    """Expands a hostlist from one of the site's lines."""
    try:
        return hostlist.expand(text)
    except hostlist.HostlistError as error:
        raise UsageError(f"{line.where}: {error}") from None
