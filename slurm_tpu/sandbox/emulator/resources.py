"""What the cloud holds. States and tiers are strings, states spelt as the API spells them."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.catalog import Shape
from slurm_tpu.sandbox.emulator.specs import NodeSpec, QueuedSpec
from slurm_tpu.sandbox.emulator.status import ApiError, Code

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


# MERGED: Quotas, each zone's stock and reservations, all counted in chips.

Pool = tuple[str, str | None]  # a zone, and one tier or all of them
Quota = tuple[
    str, str, bool
]  # a project, a zone or a region, and whether it is the preemptible quota


class ShortageError(ApiError):
    """There is no room now. A queued request may wait for some."""


class Capacity:
    """Chips in use and their limits, unlimited if unset. A reservation needs no quota or stock."""

    def __init__(self) -> None:
        self.stock: dict[Pool, int] = {}
        self.quotas: dict[Quota, int] = {}
        self.reservations: dict[Key, Reservation] = {}
        self._taken: defaultdict[Pool, int] = defaultdict(int)
        self._charged: defaultdict[Quota, int] = defaultdict(int)

    def charge(self, demand: Demand) -> None:
        if demand.reservation:
            return
        quota = _quota(demand)
        limit = self.quotas.get(quota)
        if limit is not None and self._charged[quota] + demand.chips > limit:
            kind = "" if demand.tier == "on_demand" else "Preemptible"
            raise ApiError(
                Code.RESOURCE_EXHAUSTED,
                f"Quota limit 'TPU{demand.family.replace('_', '')}{kind}"
                f"PerProjectPerZoneForTPUAPI' has been exceeded. "
                f"Limit: {limit} in zone {demand.zone}.",
            )
        self._charged[quota] += demand.chips

    def refund(self, demand: Demand) -> None:
        if not demand.reservation:
            self._charged[_quota(demand)] -= demand.chips

    def take(self, demand: Demand) -> Grant:
        if demand.reservation:
            reservation = self._find_room(demand, demand.reservation)
            reservation.in_use += demand.chips
            return Grant(demand, reservation)
        for pool in _pools(demand):
            if pool in self.stock and self._taken[pool] + demand.chips > self.stock[pool]:
                error = status.stockout(demand.zone)
                raise ShortageError(error.code, error.message)
        for pool in _pools(demand):
            self._taken[pool] += demand.chips
        return Grant(demand, None)

    def give_back(self, grant: Grant) -> None:
        if grant.reservation:
            grant.reservation.in_use -= grant.demand.chips
            return
        for pool in _pools(grant.demand):
            self._taken[pool] -= grant.demand.chips

    def _find_room(self, demand: Demand, wanted: Key) -> Reservation:
        visible = [
            each
            for key, each in self.reservations.items()
            if (key.project, key.zone) == (wanted.project, demand.zone)
            and wanted.name in (key.name, "-")
            and demand.project in (key.project, *each.consumers)
            and demand.block in ("", *each.blocks)
        ]
        if not visible:
            raise ApiError(Code.NOT_FOUND, "Reservation not found")
        usable = [each for each in visible if wanted.name != "-" or not each.needs_name]
        if not usable:
            raise ApiError(Code.INVALID_ARGUMENT, "A target reservation must be specified")
        if not demand.bound and any(each.calendar for each in usable):
            raise status.bad_request(
                "A calendar-mode reservation needs the provisioning model RESERVATION_BOUND"
            )
        for each in usable:
            if each.in_use + demand.chips <= each.chips:
                return each
        refusal = ShortageError if any(each.queues for each in usable) else ApiError
        raise refusal(Code.FAILED_PRECONDITION, "Insufficient reserved capacity. Contact support.")


def _quota(demand: Demand) -> Quota:
    where = demand.zone.rpartition("-")[0] if demand.regional else demand.zone
    return demand.project, where, demand.tier != "on_demand"


def _pools(demand: Demand) -> tuple[Pool, Pool]:
    return (demand.zone, None), (demand.zone, demand.tier)
