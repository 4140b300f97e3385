"""Holds the emulated cloud's state: its resources, its capacity, and the timeline of events.

States and tiers are strings, and states are spelt as the API spells them.
"""

import heapq
import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.specs import NodeSpec, QueuedSpec, Shape
from slurm_tpu.sandbox.emulator.status import ApiError, Code

GONE = "GONE"  # our word for the state after DELETING

Stock = tuple[str, str | None]  # a zone, and one tier or None for all of them
Quota = tuple[str, str, bool]  # a project, a zone or region, and whether it is for preemptible use

Seconds = Annotated[float, Meta(ge=0, le=10**9)]
_LOG_LENGTH = 500_000


def project_number(project: str) -> str:
    return str(10**11 + zlib.crc32(project.encode()))


class Key(NamedTuple):
    project: str
    zone: str
    name: str

    def path(self, collection: str) -> str:
        return f"projects/{self.project}/locations/{self.zone}/{collection}/{self.name}"

    def numbered_path(self, collection: str) -> str:
        """Returns the path with the project's number in place of its id, as replies have it."""
        return self._replace(project=project_number(self.project)).path(collection)


class Demand(NamedTuple):
    """The capacity that one TPU needs in a zone."""

    project: str
    zone: str
    tier: str  # on_demand, spot, preemptible, flex_start or reservation
    family: str
    chips: int
    reservation: Key | None = None  # the name "-" means any reservation of that owner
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
    addresses: tuple[str, ...] = ()  # one for each NIC; still shown after it has halted
    running: bool = False
    preempted: bool = False
    maintenance_at: float = 0  # the start of the window that has been announced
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
    operation: Operation | None = None  # the running operation
    revision: int = 0  # rises whenever the node's JSON changes
    guest_reads: list[float] = field(default_factory=list)  # times of reads through the API
    has_docker: bool = True  # whether its boot image has Docker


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
    injected: ApiError | None = None  # the error that its node's create will end in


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


class ShortageError(ApiError):
    """A lack of free chips, for which a queued request may wait."""


class Capacity:
    """Counts chips against quotas, each zone's stock and reservations.

    A limit that is not set is unlimited. A TPU in a reservation needs no quota or stock.
    """

    def __init__(self) -> None:
        self.stock: dict[Stock, int] = {}
        self.quotas: dict[Quota, int] = {}
        self.reservations: dict[Key, Reservation] = {}
        self._taken: defaultdict[Stock, int] = defaultdict(int)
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
        for stock in _stocks(demand):
            if stock in self.stock and self._taken[stock] + demand.chips > self.stock[stock]:
                error = status.stockout(demand.zone)
                raise ShortageError(error.code, error.message)
        for stock in _stocks(demand):
            self._taken[stock] += demand.chips
        return Grant(demand, None)

    def release(self, node: Node) -> None:
        """Takes back the chips that the node holds, if any. Its quota stays charged."""
        grant, node.grant = node.grant, None
        if grant and grant.reservation:
            grant.reservation.in_use -= grant.demand.chips
        elif grant:
            for stock in _stocks(grant.demand):
                self._taken[stock] -= grant.demand.chips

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


class Latency(Struct, frozen=True, forbid_unknown_fields=True):
    create: Seconds = 1.0
    start: Seconds = 0.5
    stop: Seconds = 0.5
    delete: Seconds = 0.5
    refuse: Seconds = 0.2  # until a failing operation reports its error
    update: Seconds = 0.1
    queue: Seconds = 0.1  # until a queued resource has joined the queue
    power_on: Seconds | None = None  # into a create or a start, until hosts boot; None: halfway

    def until_power_on(self, seconds: float) -> float:
        """Returns how far into a create or a start of that length the hosts boot."""
        return seconds / 2 if self.power_on is None else min(self.power_on, seconds)


class Timeline:
    """Schedules the emulator's events, and logs its calls and changes of state."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._stuck: dict[Node | QueuedResource, list[Callable[[], None]]] = {}
        self.serials = itertools.count(1)
        self.now = clock()
        self.latency = Latency()
        self.operations: dict[Key, Operation] = {}
        self.calls: deque[Call] = deque(maxlen=_LOG_LENGTH)
        self.transitions: deque[Transition] = deque(maxlen=_LOG_LENGTH)

    @property
    def next_due(self) -> float | None:
        return self._due[0][0] if self._due else None

    def after(self, delay: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self.serials), event))

    def cancel_all(self) -> None:
        self._due.clear()

    def catch_up(self) -> None:
        """Runs the events that are due, each at its own time, however far the clock has jumped."""
        until = max(self.now, self._clock())
        while self._due and self._due[0][0] <= until:
            self.now, _, event = heapq.heappop(self._due)
            event()
        self.now = until

    def enter(self, resource: Node | QueuedResource, state: str) -> None:
        resource.state = state
        resource.revision += 1
        kind = "node" if isinstance(resource, Node) else "queued"
        self.transitions.append(Transition(self.now, kind, *resource.key, state))

    def then(self, resource: Node | QueuedResource, delay: float, step: Callable[[], None]) -> None:
        """Takes a step after the delay, unless the resource has changed by then."""
        revision = resource.revision

        def take() -> None:
            if resource in self._stuck:
                self._stuck[resource].append(take)
            elif resource.revision == revision:
                step()

        self.after(delay, take)

    def stick(self, resource: Node | QueuedResource) -> None:
        """Holds the resource in its present state until `unstick_all`."""
        self._stuck.setdefault(resource, [])

    def unstick_all(self) -> None:
        stuck, self._stuck = self._stuck, {}
        for step in itertools.chain.from_iterable(stuck.values()):
            self.after(0, step)

    def begin(self, verb: str, target: Node | QueuedResource) -> Operation:
        key = target.key._replace(name=f"operation-{int(self.now * 1000)}-{next(self.serials):x}")
        target.operation = self.operations[key] = Operation(key, verb, target, self.now)
        return target.operation

    def finish(self, target: Node | QueuedResource, error: ApiError | None = None) -> None:
        """Ends the target's running operation, if it has one."""
        if operation := target.operation:
            operation.ended_at = self.now
            operation.error = operation.error or error
            target.operation = None


def _quota(demand: Demand) -> Quota:
    where = demand.zone.rpartition("-")[0] if demand.regional else demand.zone
    return demand.project, where, demand.tier != "on_demand"


def _stocks(demand: Demand) -> tuple[Stock, Stock]:
    return (demand.zone, None), (demand.zone, demand.tier)
