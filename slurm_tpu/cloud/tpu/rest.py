"""Plain REST, for what the TPU client lacks: flex-start, calendar mode and reservations."""

# mypy: allow-untyped-calls

from typing import Any, TypeVar

import msgspec
import requests
from google.auth import exceptions as auth_errors
from msgspec import Struct

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.tpu import orders
from slurm_tpu.cloud.tpu.calls import ReservationInfo
from slurm_tpu.cloud.tpu.channel import Link
from slurm_tpu.cloud.tpu.faults import Code, FaultOrigin, sort_fault
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import Order

T = TypeVar("T")

# For errors that do not name their status, as Compute Engine's and a proxy's do not.
_HTTP_CODES = {
    400: Code.INVALID_ARGUMENT,
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    409: Code.ALREADY_EXISTS,
    429: Code.RESOURCE_EXHAUSTED,
}


class _Reply(Struct, rename="camel", frozen=True):
    pass


class _Status(_Reply, frozen=True):
    message: str
    status: str = ""


class _Failure(_Reply, frozen=True):
    error: _Status


class _Operation(_Reply, frozen=True):
    name: str


class _Accelerator(_Reply, frozen=True):
    accelerator_count: int = 0


class _Resource(_Reply, frozen=True):
    accelerator: _Accelerator = _Accelerator()


class _Aggregate(_Reply, frozen=True):
    reserved_resources: tuple[_Resource, ...] = ()
    in_use_resources: tuple[_Resource, ...] = ()


class _Sharing(_Reply, frozen=True):
    project_map: dict[str, Any] = {}


class _Reservation(_Reply, frozen=True):
    status: str
    aggregate_reservation: _Aggregate | None = None
    share_settings: _Sharing = msgspec.field(default_factory=_Sharing)


class Rest:
    def __init__(self, endpoints: Endpoints, link: Link) -> None:
        self._endpoints = endpoints
        self._link = link

    def create_queued(self, order: Order, timeout: float) -> str:
        ref = order.ref
        url = (
            f"{self._endpoints.tpu_rest.rstrip('/')}/{orders.api_version(order)}"
            f"/{orders.location(ref.project, ref.zone)}/queuedResources?queuedResourceId={ref.name}"
        )
        return self._send("POST", url, orders.queued_body(order), timeout, _Operation).name

    def reservation(self, owner: str, zone: str, name: str, timeout: float) -> ReservationInfo:
        url = (
            f"{self._endpoints.compute.rstrip('/')}/compute/v1"
            f"/projects/{owner}/zones/{zone}/reservations/{name}"
        )
        reply = self._send("GET", url, None, timeout, _Reservation)
        aggregate = reply.aggregate_reservation
        return ReservationInfo(
            status=reply.status,
            chips=_chips(aggregate.reserved_resources) if aggregate else None,
            chips_in_use=_chips(aggregate.in_use_resources) if aggregate else None,
            shared_with=tuple(reply.share_settings.project_map),
        )

    def _send(self, method: str, url: str, body: object, timeout: float, kind: type[T]) -> T:
        try:
            with self._link.session() as session:
                response = session.request(method, url, json=body, timeout=timeout)
            if not response.ok:
                raise _refusal(response)
            return msgspec.json.decode(response.content, type=kind)
        except auth_errors.RefreshError as error:
            raise _error(
                Code.UNAVAILABLE if error.retryable else Code.UNAUTHENTICATED, error
            ) from error
        except (requests.RequestException, auth_errors.GoogleAuthError) as error:
            raise _error(Code.UNAVAILABLE, error) from error
        except msgspec.DecodeError as error:
            raise _error(Code.UNKNOWN, f"cannot read the reply from {url}: {error}") from error


def _chips(resources: tuple[_Resource, ...]) -> int:
    return sum(resource.accelerator.accelerator_count for resource in resources)


def _refusal(response: requests.Response) -> CloudError:
    code = _HTTP_CODES.get(response.status_code, Code.UNKNOWN)
    try:
        status = msgspec.json.decode(response.content, type=_Failure).error
    except msgspec.DecodeError:
        return _error(code, f"HTTP {response.status_code} from {response.url}")
    return _error(Code.__members__.get(status.status, code), status.message)


def _error(code: Code, cause: object) -> CloudError:
    return CloudError(sort_fault(code, FaultOrigin.CALL, str(cause)))
