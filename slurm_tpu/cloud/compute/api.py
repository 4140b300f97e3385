"""Makes our calls to Compute Engine's REST API. Each raises CloudError.

Google's own client for it is not used, because it takes two seconds to import.
"""

import uuid
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct

from slurm_tpu.cloud.backend import Call, CloudError, Transport, decode_reply
from slurm_tpu.cloud.compute.replies import (
    Named,
    Operation,
    Problem,
    Reply,
    Reservation,
    ReservedResource,
    mask,
    path_of,
)
from slurm_tpu.config import accelerators
from slurm_tpu.core.model.cloud import CALL_DEADLINE, EVERY_ZONE, Fault, FaultKind

R = TypeVar("R", bound=Reply)
T = TypeVar("T")

SERVICE = "Compute Engine"
# Without a named version, one unreachable zone would fail a listing of all zones.
API_VERSION = "2026-11-01"

_PAGE_SIZE = "500"
_INCOMPLETE = ("UNREACHABLE", "PARTIAL_SUCCESS")


class Listed(Struct, Generic[R], frozen=True):
    items: list[tuple[str, R]]  # each with its zone or region
    unreachable: set[str]


class ReservationInfo(Struct, frozen=True):
    status: str
    chips: int | None
    chips_in_use: int | None
    shared_with: tuple[str, ...]  # project ids or numbers


class _Page(Reply, frozen=True):
    items: Raw = Raw()
    next_page_token: str = ""
    unreachables: tuple[str, ...] = ()
    warning: Problem = Problem()


class ComputeApi:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def get(self, path: str, kind: type[R], once: bool = False, **query: str) -> R | None:
        """Returns the resource, or None if it does not exist."""
        try:
            return self._send(Call("GET", path, query | {"fields": mask(kind)}, once=once), kind)
        except CloudError as error:
            if error.fault.kind is FaultKind.NOT_FOUND:
                return None
            raise

    def operation(self, path: str, timeout: float = CALL_DEADLINE) -> Operation:
        return self._send(Call("GET", path, {"fields": mask(Operation)}, None, timeout), Operation)

    def change(
        self, method: str, path: str, body: object = None, timeout: float = CALL_DEADLINE
    ) -> str:
        """Sends a change, and returns its operation's path. A request id makes retries safe."""
        query = {"requestId": str(uuid.uuid4()), "fields": mask(Operation)}
        return path_of(self._send(Call(method, path, query, body, timeout), Operation).self_link)

    def list(
        self, project: str, zone: str, collection: str, kind: type[R], where: str = ""
    ) -> Listed[R]:
        """Lists all of a zone's resources, or with EVERY_ZONE, those of all zones and regions."""
        query = {"maxResults": _PAGE_SIZE} | ({"filter": where} if where else {})
        if zone == EVERY_ZONE:
            return self._list_aggregated(project, collection, kind, query)
        path = f"projects/{project}/zones/{zone}/{collection}"
        pages = self._pages(path, query | {"fields": f"nextPageToken,items({mask(kind)})"})
        return Listed([(zone, each) for page in pages for each in _items(page.items, kind)], set())

    def reservation(self, owner: str, zone: str, name: str) -> ReservationInfo:
        """Reads a reservation. Those that the TPU API draws on are Compute Engine's too."""
        path = f"projects/{owner}/zones/{zone}/reservations/{name}"
        found = self._send(Call("GET", path, {"fields": mask(Reservation)}), Reservation)
        aggregate = found.aggregate_reservation
        return ReservationInfo(
            status=found.status,
            chips=_chips(aggregate.reserved_resources) if aggregate else None,
            chips_in_use=_chips(aggregate.in_use_resources) if aggregate else None,
            shared_with=tuple(found.share_settings.project_map),
        )

    def close(self) -> None:
        self._transport.close()

    def _list_aggregated(
        self, project: str, collection: str, kind: type[R], query: dict[str, str]
    ) -> Listed[R]:
        fields = f"nextPageToken,warning/code,items/*(warning/code,{collection}({mask(kind)}))"
        # The listing of templates has no such field, and refuses a mask that names it.
        if collection != "instanceTemplates":
            fields += ",unreachables"
        path, found = f"projects/{project}/aggregated/{collection}", Listed[R]([], set())
        for page in self._pages(path, query | {"fields": fields}):
            unreachable = set(page.unreachables)
            for scope, lists in _decode(page.items or b"{}", dict[str, dict[str, Raw]]).items():
                items = _items(lists.get(collection, Raw()), kind)
                found.items.extend((scope.rpartition("/")[2], each) for each in items)
                if _decode(lists.get("warning") or b"{}", Problem).code in _INCOMPLETE:
                    unreachable.add(scope)
            if page.warning.code in _INCOMPLETE and not unreachable:
                raise CloudError(Fault(FaultKind.TRANSIENT, f"the list of {collection} is partial"))
            found.unreachable.update(scope.rpartition("/")[2] for scope in unreachable)
        return found

    def _pages(self, path: str, query: dict[str, str]) -> Iterator[_Page]:
        while True:
            page = self._send(Call("GET", path, query), _Page)
            yield page
            if not page.next_page_token:
                return
            query = query | {"pageToken": page.next_page_token}

    def _send(self, call: Call, kind: type[R]) -> R:
        return _decode(self._transport.send(call), kind)


def machine_types(api: ComputeApi, project: str, zone: str) -> frozenset[str]:
    """Returns the zone's machine types that have a TPU of a generation that we know."""
    hosts = (host for generation in accelerators.GENERATIONS.values() for host in generation.hosts)
    known = "|".join(host.machine_type for host in hosts if host.machine_type)
    listed = api.list(project, zone, "machineTypes", Named, f'name eq "{known}"')
    return frozenset(each.name for _, each in listed.items)


def accelerator_types(api: ComputeApi, project: str, zone: str) -> tuple[str, ...]:
    """Returns the slice types of the usual topologies that the zone's machine types can form."""
    offered = machine_types(api, project, zone)
    slices = (
        accelerators.from_topology(prefix, topology)
        for prefix, generation in accelerators.GENERATIONS.items()
        if generation.image_family
        for topology in generation.topologies
    )
    return tuple(
        each.name
        for each in slices
        if accelerators.machine_type(each) in offered and each.hosts <= 1000
    )


def has_image(api: ComputeApi, path: str) -> bool:
    return api.get(path, Named) is not None


def _chips(resources: tuple[ReservedResource, ...]) -> int:
    return sum(resource.accelerator.accelerator_count for resource in resources)


def _decode(body: bytes | Raw, kind: type[T]) -> T:
    return decode_reply(body, kind, SERVICE)


def _items(body: Raw, kind: Any) -> Any:
    return _decode(body or b"[]", list[kind])
