"""The calls of Compute Engine's REST API that we make. Each raises CloudError."""

import uuid
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute.resources import Named, Operation, Problem, Reply, mask, path_of
from slurm_tpu.config import accelerators
from slurm_tpu.core.model.cloud import CALL_DEADLINE, EVERY_ZONE, Fault, FaultKind

R = TypeVar("R", bound=Reply)
T = TypeVar("T")

# With no version named, one zone's silence would fail a listing of them all.
API_VERSION = "2026-11-01"

_PAGE_SIZE = "500"
_INCOMPLETE = ("UNREACHABLE", "PARTIAL_SUCCESS")


class Call(Struct, frozen=True):
    method: str
    path: str  # from `projects/` on
    query: dict[str, str]
    body: object = None
    timeout: float = CALL_DEADLINE
    once: bool = False  # not worth a second try


class Transport(Protocol):
    def send(self, call: Call) -> bytes:
        """The body of a successful reply. Thread-safe."""

    def close(self) -> None: ...


class Listed(Struct, Generic[R], frozen=True):
    items: list[tuple[str, R]]  # each with its zone or region
    unreachable: set[str]


class _Page(Reply, frozen=True):
    items: Raw = Raw()
    next_page_token: str = ""
    unreachables: tuple[str, ...] = ()
    warning: Problem = Problem()


class ComputeApi:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def get(self, path: str, kind: type[R], once: bool = False, **query: str) -> R | None:
        """The resource, or None if there is none."""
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
        """Returns its operation's path. Its request id lets the transport repeat it safely."""
        query = {"requestId": str(uuid.uuid4()), "fields": mask(Operation)}
        return path_of(self._send(Call(method, path, query, body, timeout), Operation).self_link)

    def list(
        self, project: str, zone: str, collection: str, kind: type[R], where: str = ""
    ) -> Listed[R]:
        """Every page of one zone's resources, or with EVERY_ZONE, of all zones and regions."""
        query = {"maxResults": _PAGE_SIZE} | ({"filter": where} if where else {})
        if zone == EVERY_ZONE:
            return self._list_aggregated(project, collection, kind, query)
        path = f"projects/{project}/zones/{zone}/{collection}"
        pages = self._pages(path, query | {"fields": f"nextPageToken,items({mask(kind)})"})
        return Listed([(zone, each) for page in pages for each in _items(page.items, kind)], set())

    def close(self) -> None:
        self._transport.close()

    def _list_aggregated(
        self, project: str, collection: str, kind: type[R], query: dict[str, str]
    ) -> Listed[R]:
        fields = f"nextPageToken,warning/code,items/*(warning/code,{collection}({mask(kind)}))"
        # The one listing whose reply lacks this field would refuse a mask that names it.
        fields += "" if collection == "instanceTemplates" else ",unreachables"
        path, found = f"projects/{project}/aggregated/{collection}", Listed[R]([], set())
        for page in self._pages(path, query | {"fields": fields}):
            silent = set(page.unreachables)
            for scope, lists in _decode(page.items or b"{}", dict[str, dict[str, Raw]]).items():
                items = _items(lists.get(collection, Raw()), kind)
                found.items.extend((scope.rpartition("/")[2], each) for each in items)
                if _decode(lists.get("warning") or b"{}", Problem).code in _INCOMPLETE:
                    silent.add(scope)
            if page.warning.code in _INCOMPLETE and not silent:
                raise CloudError(Fault(FaultKind.TRANSIENT, f"the list of {collection} is partial"))
            found.unreachable.update(scope.rpartition("/")[2] for scope in silent)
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


def _items(body: Raw, kind: Any) -> Any:
    return _decode(body or b"[]", list[kind])


def _decode(body: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        fault = Fault(FaultKind.TRANSIENT, f"cannot read Compute Engine's reply: {error}")
        raise CloudError(fault) from error


# MERGED: What Compute Engine offers.


def machine_types(api: ComputeApi, project: str, zone: str) -> frozenset[str]:
    """The zone's machine types that have a TPU of a kind that we know."""
    hosts = (host for generation in accelerators.GENERATIONS.values() for host in generation.hosts)
    known = "|".join(host.machine_type for host in hosts if host.machine_type)
    listed = api.list(project, zone, "machineTypes", Named, f'name eq "{known}"')
    return frozenset(each.name for _, each in listed.items)


def accelerator_types(api: ComputeApi, project: str, zone: str) -> tuple[str, ...]:
    """The slices of the usual topologies that the zone's machines can form."""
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
