"""Slices, and the names of their hosts."""

from msgspec import Struct

from slurm_tpu.config.model import Config, Nodeset


class Slice(Struct, frozen=True):
    """One TPU, which Slurm sees as a fixed run of nodes."""

    hosts: tuple[str, ...]  # in worker order
    nodeset: Nodeset
    static: bool = False

    @property
    def name(self) -> str:
        """The TPU's id."""
        return self.hosts[0]


def host_run(first: str, count: int) -> tuple[str, ...]:
    """Returns the names of `count` nodes in a row, from `first`."""
    prefix, _, index = first.rpartition("-")
    return tuple(f"{prefix}-{int(index) + offset}" for offset in range(count))


def nodeset_name(cluster_name: str, name: str) -> str:
    """Returns the nodeset in a slice's or a host's name, which is CLUSTER-NODESET-NUMBER."""
    return name.rpartition("-")[0].removeprefix(f"{cluster_name}-")


def nodeset_slices(cluster_name: str, nodeset: Nodeset) -> list[Slice]:
    size = nodeset.accelerator.hosts
    return [
        Slice(
            hosts=host_run(f"{cluster_name}-{nodeset.name}-{first}", size),
            nodeset=nodeset,
            static=first < nodeset.node_count_static,
        )
        for first in range(0, nodeset.node_count, size)
    ]


def pooled_nodesets(config: Config) -> list[Nodeset]:
    return [each for each in config.nodesets if any(entry.pool for entry in each.capacity)]


def all_slices(config: Config) -> dict[str, Slice]:
    """Returns every configured slice, by name."""
    return {
        slice_.name: slice_
        for nodeset in config.nodesets
        for slice_ in nodeset_slices(config.cluster_name, nodeset)
    }
