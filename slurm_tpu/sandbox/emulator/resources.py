"""What the cloud holds. States and tiers are strings, states spelt as the API spells them."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_tpu.sandbox.emulator.catalog import Shape
from slurm_tpu.sandbox.emulator.specs import NodeSpec, QueuedSpec
from slurm_tpu.sandbox.emulator.status import ApiError

GONE = "GONE"  # our word for the state after DELETING


def project_number(project: str) -> str:
    return str(10**11 + zlib.crc32(project.encode()))


class Key(NamedTuple):
    project: str
    zone: str
    name: str

    def path(self, collection: str) -> str:
        return f"projects/{self.project}/locations/{self.zone}/{collection}/{self.name}"

    def numbered_path(self, collection: str) -> str:
        """The path with the project's number in place of its id, as replies have it."""
        return self._replace(project=project_number(self.project)).path(collection)


class Demand(NamedTuple):
    """What one TPU needs of a zone."""

    project: str
    zone: str
    tier: str  # on_demand, spot, preemptible, flex_start or reservation
    family: str
    chips: int
    reservation: Key | None = None  # named "-" for any of that owner's
    bound: bool = False  # asked for as RESERVATION_BOUND
    block: str = ""  # of the reservation, as reservationBlocks/B
    regional: bool = False  # counts against Compute Engine's quota, which is the region's


@dataclass(slots=True, eq=False)
class Reservation:
    key: Key
    chips: int
    consumers: tuple[str, ...] = ()
    specific: bool = False  # must be asked for by name
    queues: bool = False  # when it is full, a queued request waits instead of failing
    in_use: int = 0
    calendar: bool = False  # must be asked for by name, and as RESERVATION_BOUND
    blocks: tuple[str, ...] = ()  # the blocks and sub-blocks that can be asked for

    @property
    def needs_name(self) -> bool:
        return self.specific or self.calendar


class Grant(NamedTuple):
    demand: Demand
    reservation: Reservation | None


@dataclass(slots=True, eq=False)
class Operation:
    key: Key
    verb: str
    target: "Node | QueuedResource"
    created_at: float
    ended_at: float | None = None
    error: ApiError | None = None  # shown only once it has ended
    odd_types: bool = False


@dataclass(slots=True, eq=False)
class Vm:
    node: "Node"
    worker: int
    disk: int  # the serial number of its boot disk
    addresses: tuple[str, ...] = ()  # one a NIC; still shown after it has halted
    running: bool = False
    preempted: bool = False
    guest_attributes: dict[str, str] = field(default_factory=dict)  # by "namespace/key"
    guest_queries: list[float] = field(default_factory=list)
    name: str = ""  # on Compute Engine

    @property
    def hostname(self) -> str:
        return self.name or f"t1v-n-{self.node.serial:08x}-w-{self.worker}"


@dataclass(slots=True, eq=False)
class Node:
    key: Key
    serial: int
    spec: NodeSpec
    shape: Shape
    demand: Demand
    created_at: float
    queue: "QueuedResource | None" = None
    planted: bool = False  # someone else's: it takes no stock, and no real host boots for it
    state: str = ""
    health_description: str = ""
    vms: tuple[Vm, ...] = ()
    grant: Grant | None = None
    operation: Operation | None = None  # the one that is running
    revision: int = 0  # rises whenever a reply about it would change
    guest_reads: list[float] = field(default_factory=list)  # through the API
    has_docker: bool = True  # in its image


@dataclass(slots=True, eq=False)
class QueuedResource:
    key: Key
    spec: QueuedSpec
    shape: Shape
    demand: Demand
    created_at: float
    state: str = ""
    initiator: str = "USER"
    error: ApiError | None = None
    node: Node | None = None
    operation: Operation | None = None
    revision: int = 0
    doom: ApiError | None = None  # what its node's create is to end in


class Call(NamedTuple):
    at: float
    method: str
    name: str
    code: str


class Transition(NamedTuple):
    at: float
    kind: str  # node or queued
    project: str
    zone: str
    name: str
    state: str
