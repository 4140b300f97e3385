"""Slices and their hosts' names, with the names of a slice's states, waits and failures."""

from enum import Enum

from msgspec import Struct

from slurm_tpu.config.model import Config, Nodeset


class SliceState(str, Enum):
    """A slice's state, as `core.slice.states` decides it and `status` and the metrics show it."""

    ASLEEP = "asleep"
    STOPPED = "stopped"  # asleep, with a preserved TPU
    QUEUED = "queued"
    BOOTING = "booting"
    RUNNING = "running"
    IDLE = "idle"
    WARM = "warm"  # idle, and held awake for keep_warm
    KEPT = "kept"  # for an admin to look at
    REPAIRING = "repairing"
    RELEASING = "releasing"
    BENCHED = "benched"  # drained by us, until there is capacity or the breaker closes
    PAUSED = "paused"  # idle or asleep, and drained by `slurm-tpu pause`
    DRAINED = "drained"  # by an admin, or by Slurm
    LOST = "lost"  # Slurm has it up, and its TPU is not
    LEAKED = "leaked"  # its TPU is up, and Slurm has it powered down
    UNCONFIGURED = "stray"  # a TPU of ours that the config has no slice for
    UNKNOWN = "unknown"


class WaitingOn(str, Enum):
    """What must happen before a slice's next step. `core.slice.states` has each deadline."""

    API = "api"  # the cloud cannot be read
    RATE_LIMIT = "rate_limit"
    EARLIER_CALL = "earlier_call"  # a call with no clear answer may yet take effect
    RETRY = "retry"
    PLACEMENT = "placement"  # a zone has refused, so its job is placed again
    ROOM = "room"  # under max_slices or a quota, or for its job's other slices to change zone
    POOL = "pool"  # for its turn at a pool's chips
    PAUSE = "pause"  # its job came just before the nodeset was paused
    CAPACITY = "capacity"  # its request is queued at Google
    CREATE = "create"
    START = "start"
    ADDRESSES = "addresses"
    BOOT = "boot"
    REPAIR = "repair"
    KEEP = "keep"
    JOB = "job"
    SLURM = "slurm"  # to close its hosts to jobs, or to power them down
    REMOVABLE = "removable"  # the API cannot stop or delete it yet
    STOP = "stop"
    DELETE = "delete"
    ADMIN = "admin"  # its TPU cannot be released, though we go on trying


class Failure(str, Enum):
    """Why a slice was given up. The event log and the metrics call this its class."""

    BOOT = "boot"
    CAPACITY = "capacity"
    CONFIG = "config"
    HOST = "host"
    LOST = "lost"
    PREEMPTED = "preempted"
    REPAIR = "repair"
    PERMISSION = "permission"
    INVALID = "invalid"
    CONFLICT = "conflict"
    NOT_FOUND = "not_found"
    RELEASE = "release"
    UNKNOWN = "unknown"  # only from an old cache that has the cause in words alone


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
