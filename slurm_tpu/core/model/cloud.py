"""What the cloud holds and says, in our own types."""

from enum import Enum
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from slurm_tpu.config.model import Api, CapacityEntry, Nodeset

ENTRY_LABEL = "slurm_tpu_rung"  # the entry of the capacity list that a TPU was made for
EVERY_ZONE = "-"
# Seconds after which a backend gives up on a call, which may take effect all the same.
CALL_DEADLINE = 30


class Location(NamedTuple):
    """The project, zone and API that one listing covers."""

    project: str
    zone: str = EVERY_ZONE
    api: Api = Api.TPU

    @property
    def project_wide(self) -> "Location":
        return Location(self.project, EVERY_ZONE, self.api)

    def __str__(self) -> str:
        zone = "" if self.zone == EVERY_ZONE else f", {self.zone}"
        api = " on Compute Engine" if self.api is Api.COMPUTE else ""
        return f"{self.project}{zone}{api}"


class Ref(Struct, frozen=True, order=True, omit_defaults=True):
    """Where a slice is in the cloud, and its id."""

    project: str
    zone: str
    name: str
    api: Api = Api.TPU

    @property
    def location(self) -> Location:
        return Location(self.project, self.zone, self.api)


class FaultKind(str, Enum):
    TRANSIENT = "transient"  # the call may have taken effect all the same
    RATE_LIMIT = "rate_limit"
    STOCKOUT = "stockout"
    QUOTA = "quota"
    RESERVATION = "reservation"  # it is full; one that is missing or misnamed is INVALID
    PERMISSION = "permission"
    INVALID = "invalid"
    CONFLICT = "conflict"
    NOT_FOUND = "not_found"


class Fault(Struct, frozen=True):
    kind: FaultKind
    message: str


class TpuState(str, Enum):
    PENDING = "pending"  # asked for, and waiting for capacity
    PARTIAL = "partial"  # half made or half deleted: something exists, but no hosts
    CREATING = "creating"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    STOPPED = "stopped"
    DELETING = "deleting"
    REPAIRING = "repairing"  # also restarting, reimaging and hidden: Google is working on it
    PREEMPTED = "preempted"
    TERMINATED = "terminated"
    BROKEN = "broken"  # it has failed, or its repair has
    UNKNOWN = "unknown"  # unset, or newer than this code: no reason to act


_WITHOUT_HOSTS = (TpuState.PENDING, TpuState.PARTIAL)
_DEAD = (TpuState.PREEMPTED, TpuState.TERMINATED, TpuState.BROKEN)
_OFF = (*_WITHOUT_HOSTS, *_DEAD, TpuState.STOPPING, TpuState.STOPPED, TpuState.DELETING)


class Deletion(Enum):
    POSSIBLE = "possible"
    NOT_YET = "not_yet"  # the API would refuse
    UNDER_WAY = "under_way"


class CloudSlice(Struct, frozen=True):
    """All that the cloud has under one name in one zone, whatever resources that takes."""

    ref: Ref
    state: TpuState
    accelerator_type: str
    labels: dict[str, str]
    created_at: float = 0
    addresses: tuple[str, ...] = ()  # internal, one a host, in Slurm's order
    queued: bool = False  # it was asked for on an entry that waits for capacity
    revoked: bool = False  # Google has refused the request, or is taking the capacity back
    fault: Fault | None = None  # why it has failed, or why it still waits for capacity
    can_stop: bool = False  # once it is ready
    deletion: Deletion = Deletion.POSSIBLE
    api_state: str = ""  # the backend's own word, for display
    parts: tuple[str, ...] = ()  # its resources, which only its backend reads
    vms: dict[str, str] = {}  # name by address, where its hosts are VMs of the project's own
    # Where learning the hosts' order costs a call, a listing has this in place of `addresses`.
    # It changes whenever they may have.
    layout: str = ""
    report_calls: int = 1  # API calls that one read of its boot reports takes

    @property
    def has_hosts(self) -> bool:
        return self.state not in _WITHOUT_HOSTS

    @property
    def live(self) -> bool:
        """Whether a job could be running on the TPU."""
        return self.state not in _OFF

    @property
    def dead(self) -> bool:
        """Whether the TPU will never run again, and yet holds quota."""
        return self.state in _DEAD or (self.revoked and not self.live)

    @property
    def entry(self) -> str:
        return self.labels.get(ENTRY_LABEL, "")


class UnusedResource(Struct, frozen=True):
    """Something that a backend made for its slices to share, and that none uses now."""

    location: Location
    path: str
    labels: dict[str, str]


T = TypeVar("T")


class Listing(Struct, Generic[T], frozen=True):
    items: tuple[T, ...]
    unreachable: tuple[str, ...] = ()  # zones that did not answer


class Operation(Struct, frozen=True):
    done: bool
    fault: Fault | None = None


class Order(Struct, frozen=True):
    """Everything needed to ask for one TPU."""

    ref: Ref
    nodeset: Nodeset
    entry: CapacityEntry
    labels: dict[str, str]  # complete: the nodeset's and ours
    metadata: dict[str, str]  # complete, as `labels` is
    expires_in: int = 0  # seconds until the server drops a queued request


class BootReport(Struct, frozen=True):
    """A host's own account of its boot. Any user on that host can write it."""

    worker: int
    at: float  # the worker's clock
    stage: str  # install, key, mounts, pull, services, slurmd or done
    error: str = ""  # its last lines, when the stage failed
