"""What decides where a pending job may run: partitions, reservations, licenses and preemption."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum

from msgspec import Struct

from slurm_tpu.core.model.slices import Slice


class Preemption(Enum):
    """What lets a job take the licenses of a running job, as PreemptType names it."""

    NONE = ""
    BY_PARTITION = "preempt/partition_prio"
    BY_QOS = "preempt/qos"


class Partition(Struct, frozen=True):
    nodes: Sequence[str]
    min_nodes: int = 1
    tier: int = 1  # PriorityTier
    preemptible: bool = False  # its PreemptMode requeues or cancels a job
    qos: str = ""


class Qos(Struct, frozen=True):
    preempts: frozenset[str] = frozenset()  # the QOSes whose jobs it may preempt
    exempt_time: float | None = None  # its own PreemptExemptTime, in seconds


class SlurmReservation(Struct, frozen=True):
    """A reservation of nodes in Slurm. One that repeats shows its next period."""

    name: str
    nodes: Sequence[str]
    starts_at: float
    ends_at: float
    flexible: bool = False  # its jobs may also run on other nodes, and at other times


class Constraints(Struct, frozen=True):
    """What Slurm weighs beside nodes and jobs. Each part is read only while some job needs it."""

    reservations: tuple[SlurmReservation, ...] = ()
    free_licenses: dict[str, int] = {}
    qoses: dict[str, Qos] = {}


class TpuPartitions:
    """Finds the slices of a partition, whether it is a nodeset's or one that the site laid over it.

    A partition that also has other nodes has no slices, as our guard keeps its jobs off them.
    """

    def __init__(
        self, cluster_name: str, partitions: Mapping[str, Partition], slices: Mapping[str, Slice]
    ) -> None:
        self._prefix = f"{cluster_name}-"
        self._partitions = partitions
        self._slices = slices
        self._found: dict[str, list[Slice]] = {}
        for slice_ in slices.values():
            self._found.setdefault(slice_.nodeset.name, []).append(slice_)

    def slices(self, partition: str) -> list[Slice]:
        if partition not in self._found:
            known = self._partitions.get(partition)
            nodes = set(known.nodes if known else ())
            ours = all(node.startswith(self._prefix) for node in nodes)
            whole = (each for each in self._slices.values() if nodes.issuperset(each.hosts))
            self._found[partition] = list(whole) if ours else []
        return self._found[partition]

    def nodesets(self, partitions: Iterable[str]) -> set[str]:
        """Returns the nodesets that have a slice in any of the partitions."""
        return {each.nodeset.name for name in partitions for each in self.slices(name)}
