"""Implements the TPU API's calls on the model. Each call is logged, and may raise ApiError."""

import re
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.compute.model import Compute
from slurm_tpu.sandbox.emulator.constraints import Constraints, NewVm
from slurm_tpu.sandbox.emulator.faults import Faults, Rule
from slurm_tpu.sandbox.emulator.machines import DEFAULT_ADDRESSES, Hosts, Machines
from slurm_tpu.sandbox.emulator.nodes import Nodes, Queues
from slurm_tpu.sandbox.emulator.resources import (
    Call,
    Capacity,
    Demand,
    Key,
    Node,
    Operation,
    QueuedResource,
    Reservation,
    Timeline,
    project_number,
)
from slurm_tpu.sandbox.emulator.specs import (
    RUNTIME_VERSIONS,
    AccountState,
    Json,
    NodeSpec,
    QueuedSpec,
    Shape,
    shapes_by_name,
)
from slurm_tpu.sandbox.emulator.status import ApiError, Code

T = TypeVar("T")

_ZONE = re.compile(r"[a-z]+-[a-z]+\d+-[a-z][a-z0-9]*|-")
_RESERVATION = re.compile(r"projects/([^/]+)(?:/locations/([^/]+))?/reservations/([^/]+)")
_UPDATABLE = ("description", "tags", "labels", "metadata", "dataDisks")
_DEFAULT_PAGE = 100


class Page(msgspec.Struct, Generic[T], frozen=True):
    items: list[T]
    next_token: str = ""
    unreachable: tuple[str, ...] = ()


class Api:
    """The emulated API. It is not thread-safe. Request bodies are the API's JSON."""

    def __init__(
        self,
        clock: Callable[[], float],
        addresses: str = DEFAULT_ADDRESSES,
        hosts: Hosts | None = None,
    ) -> None:
        self.timeline = Timeline(clock)
        self.capacity = Capacity()
        self.machines = Machines(self.timeline, addresses, hosts)
        self.nodes = Nodes(self.timeline, self.capacity, self.machines)
        self.queues = Queues(self.timeline, self.capacity, self.nodes)
        self.accounts: dict[str, AccountState] = {}  # by email; usable where unset
        self.constraints = Constraints()
        self.compute = Compute(
            self.timeline, self.capacity, self.machines, self.accounts, self.constraints
        )
        self.faults = Faults()
        self.offers: dict[str, tuple[str, ...]] = {}  # by zone; every type where unset
        self.secrets: dict[str, list[bytes]] = {}
        self.project_ids: dict[str, str] = {}  # by number
        self.page_limit = 1000
        self.creates_a_minute: int | None = None
        self._creates: dict[str, deque[float]] = {}

    def create_node(self, key: Key, body: Json) -> Operation:
        def create(injected: ApiError | None) -> Operation:
            self._count_create("CreateNode", key.project)
            return self.nodes.create(self.new_node(key, body), injected)

        return self._change("CreateNode", key, create)

    def get_node(self, key: Key) -> Node:
        return self.call("GetNode", key, lambda _: self.nodes.get(key))

    def list_nodes(self, project: str, zone: str, size: int = 0, token: str = "") -> Page[Node]:
        def page(rule: Rule | None) -> Page[Node]:
            shown = rule.nodes if rule and rule.falsifies else self.nodes.by_key
            return self._page(shown, at, size, token)

        at = Key(project, zone, "")
        return self.call("ListNodes", at, page)

    def start_node(self, key: Key) -> Operation:
        return self._change(
            "StartNode", key, lambda injected: self.nodes.start(self.nodes.get(key), injected)
        )

    def stop_node(self, key: Key) -> Operation:
        return self._change(
            "StopNode", key, lambda injected: self.nodes.stop(self.nodes.get(key), injected)
        )

    def delete_node(self, key: Key) -> Operation:
        return self._change(
            "DeleteNode", key, lambda injected: self.nodes.delete(self.nodes.get(key), injected)
        )

    def update_node(self, key: Key, body: Json, mask: list[str]) -> Operation:
        def update(injected: ApiError | None) -> Operation:
            node = self.nodes.get(key)
            if not mask or not set(mask).issubset(_UPDATABLE):
                raise status.bad_request(f"update_mask may name only {', '.join(_UPDATABLE)}")
            kept = {k: v for k, v in msgspec.to_builtins(node.spec).items() if k not in mask}
            spec = specs.parse(kept | {k: body[k] for k in mask if k in body}, NodeSpec)
            specs.check_node(spec, key.zone)
            return self.nodes.update(node, spec, injected)

        return self._change("UpdateNode", key, update)

    def guest_attributes(self, key: Key, query: str, workers: list[str]) -> list[dict[str, str]]:
        """Returns the guest attributes of each worker asked for, in order and with no ids."""

        def read(_: Rule | None) -> list[dict[str, str]]:
            node = self.nodes.get(key)
            self.machines.count_api_read(node)
            vms = [vm for vm in node.vms if not workers or str(vm.worker) in workers]
            entries = [select_attributes(vm.guest_attributes, query) for vm in vms]
            if not any(entries):
                raise status.bad_request(f'The "GuestAttributes" value "{query}" was not found')
            return entries

        return self.call("GetGuestAttributes", key, read)

    def create_queued(self, key: Key, body: Json, version: str = "v2") -> Operation:
        def create(injected: ApiError | None) -> Operation:
            self._count_create("CreateQueuedResource", key.project)
            spec = specs.parse(body, QueuedSpec)
            shape = self._check(key, spec.tpu.node_spec[0].node)
            specs.check_queued(spec, shape, version)
            demand = _demand(key, spec.tier, shape, spec.reservation_name)._replace(
                bound=spec.bound
            )
            queued = QueuedResource(key, spec, shape, demand, self.timeline.now)
            return self.queues.create(queued, injected)

        return self._change("CreateQueuedResource", key, create)

    def get_queued(self, key: Key) -> QueuedResource:
        return self.call("GetQueuedResource", key, lambda _: self.queues.get(key))

    def list_queued(
        self, project: str, zone: str, size: int = 0, token: str = ""
    ) -> Page[QueuedResource]:
        def page(rule: Rule | None) -> Page[QueuedResource]:
            shown = rule.queued if rule and rule.falsifies else self.queues.by_key
            return self._page(shown, at, size, token)

        at = Key(project, zone, "")
        return self.call("ListQueuedResources", at, page)

    def delete_queued(self, key: Key, force: bool) -> Operation:
        return self._change(
            "DeleteQueuedResource",
            key,
            lambda injected: self.queues.delete(self.queues.get(key), force, injected),
        )

    def get_operation(self, key: Key) -> Operation:
        operations = self.timeline.operations
        return self.call("GetOperation", key, lambda _: _find(operations, key, "operations"))

    def get_accelerator_type(self, key: Key) -> Shape:
        return self.call(
            "GetAcceleratorType", key, lambda _: _find(self._types(key), key, "acceleratorTypes")
        )

    def list_accelerator_types(
        self, project: str, zone: str, size: int = 0, token: str = ""
    ) -> Page[Shape]:
        at = Key(project, zone, "")
        return self.call(
            "ListAcceleratorTypes", at, lambda _: self._page(self._types(at), at, size, token)
        )

    def list_runtime_versions(
        self, project: str, zone: str, size: int = 0, token: str = ""
    ) -> Page[str]:
        at = Key(project, zone, "")
        versions = {Key(project, zone, name): name for name in RUNTIME_VERSIONS}
        return self.call("ListRuntimeVersions", at, lambda _: self._page(versions, at, size, token))

    def get_reservation(self, key: Key) -> Reservation:
        """Serves Compute Engine's call. A shared reservation is only in its owner's project."""
        reservations = self.capacity.reservations
        return self.call("GetReservation", key, lambda _: _find(reservations, key, "reservations"))

    def access_secret(self, project: str, secret: str, version: str) -> bytes:
        def access(_: Rule | None) -> bytes:
            path = f"projects/{project}/secrets/{secret}"
            versions = {str(n): data for n, data in enumerate(self.secrets.get(path, []), 1)}
            wanted = str(len(versions)) if version == "latest" else version
            if wanted not in versions:
                raise ApiError(Code.NOT_FOUND, f"Secret [{path}] not found or has no versions.")
            return versions[wanted]

        return self.call("AccessSecretVersion", Key(project, "-", secret), access)

    def new_node(self, key: Key, body: Json) -> Node:
        """Checks the request, and returns a node that is not yet in the cloud."""
        spec = specs.parse(body, NodeSpec)
        shape = self._check(key, spec)
        demand = _demand(key, spec.tier, shape)
        return Node(key, next(self.timeline.serials), spec, shape, demand, self.timeline.now)

    def call(self, method: str, key: Key, act: Callable[[Rule | None], T]) -> T:
        """Makes and logs a call of either API, under any fault that has been injected for it."""
        self.timeline.catch_up()
        try:
            rule = self.faults.apply(method, key)
            if not _ZONE.fullmatch(key.zone):
                raise ApiError(
                    Code.PERMISSION_DENIED,
                    f"Location {key.zone} is not found or access is unauthorized.",
                )
            result = act(rule)
            if rule and rule.fault == "lost_reply":
                raise ApiError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded")
        except ApiError as error:
            self.timeline.calls.append(Call(self.timeline.now, method, key.name, error.code.name))
            raise
        self.timeline.calls.append(Call(self.timeline.now, method, key.name, "OK"))
        return result

    def _change(
        self, method: str, key: Key, act: Callable[[ApiError | None], Operation]
    ) -> Operation:
        def change(rule: Rule | None) -> Operation:
            operation = act(rule.operation_error(key) if rule else None)
            if rule and rule.fault == "internal_created":
                operation.error = status.internal()
            if rule and rule.fault == "stuck":
                self._stick(operation.target)
            operation.odd_types = rule is not None and rule.fault == "odd_types"
            return operation

        return self.call(method, key, change)

    def _stick(self, target: Node | QueuedResource) -> None:
        self.timeline.stick(target)
        if isinstance(target, QueuedResource) and target.node:
            self.timeline.stick(target.node)

    def _check(self, key: Key, spec: NodeSpec) -> Shape:
        self.project_ids[project_number(key.project)] = key.project
        specs.check_id(key.name)
        shape = specs.check_node(spec, key.zone)
        if key.zone == "-" or shape.name not in self.offers.get(key.zone, (shape.name,)):
            raise status.bad_request(
                f"the accelerator {shape.name} was not found in zone {key.zone}"
            )
        if self.accounts.get(spec.service_account.email, "usable") != "usable":
            raise status.cannot_act_as(spec.service_account.email)
        self.constraints.check_location(key)
        if refusal := self.constraints.refusal(key.project, _new_vm(spec)):
            raise refusal
        return shape

    def _types(self, at: Key) -> dict[Key, Shape]:
        shapes = shapes_by_name()
        return {at._replace(name=name): shapes[name] for name in self.offers.get(at.zone, shapes)}

    def _count_create(self, method: str, project: str) -> None:
        if self.creates_a_minute is None:
            return
        recent = self._creates.setdefault(project, deque())
        while recent and recent[0] <= self.timeline.now - 60:
            recent.popleft()
        if len(recent) >= self.creates_a_minute:
            raise status.rate_limited(method)
        recent.append(self.timeline.now)

    def _page(self, items: dict[Key, T], at: Key, size: int, token: str) -> Page[T]:
        """Returns one page. Its token is its last key, so a deletion between pages skips none."""
        if size < 0 or (token and "/" not in token):
            raise status.bad_request("Invalid page size or token")
        size = min(size or _DEFAULT_PAGE, self.page_limit)
        after = (at.project, *token.split("/"))
        unreachable = self.faults.unreachable if at.zone == "-" else ()
        keys = sorted(
            key
            for key in items
            if key.project == at.project
            and at.zone in ("-", key.zone)
            and key.zone not in unreachable
            and key > after
        )
        next_token = "/".join(keys[size - 1][1:]) if len(keys) > size else ""
        return Page([items[key] for key in keys[:size]], next_token, unreachable)


def _new_vm(spec: NodeSpec) -> NewVm:
    network = spec.network_config or next(iter(spec.network_configs), specs.Network())
    return NewVm(
        secure_boot=spec.shielded_instance_config.enable_secure_boot,
        disk_key=spec.boot_disk_config.customer_encryption_key.kms_key_name,
        external_ip=network.enable_external_ips,
        subnetwork=network.subnetwork,
        metadata=spec.metadata,
    )


def _find(items: dict[Key, T], key: Key, collection: str) -> T:
    if key not in items:
        raise status.not_found(key.path(collection))
    return items[key]


def select_attributes(attributes: dict[str, str], query: str) -> dict[str, str]:
    whole_namespace = not query or query.endswith("/")
    return {
        path: value
        for path, value in attributes.items()
        if path == query or (whole_namespace and path.startswith(query))
    }


def _demand(key: Key, tier: str, shape: Shape, reservation_name: str = "") -> Demand:
    reservation = key._replace(name="-") if tier == "reservation" else None
    if reservation_name:
        match = _RESERVATION.fullmatch(reservation_name)
        if not match or match[2] not in (None, key.zone):
            raise status.bad_request(f'Invalid reservation_name "{reservation_name}"')
        reservation = Key(match[1], key.zone, match[3])
    return Demand(key.project, key.zone, tier, shape.family, shape.chips, reservation)
