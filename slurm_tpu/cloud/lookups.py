"""Looks up the resources that a config names and that slurm-tpu does not create.

Each method only reads metadata. It returns None if Google says that there is no such
resource, and raises CloudError if Google does not say.
"""

from collections.abc import Callable
from urllib.parse import quote

import msgspec
from msgspec import Struct

from slurm_tpu.cloud.backend import MAX_MESSAGE, Call, CloudError, Transport, decode_reply
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

_STORAGE, _IAM = "https://storage.googleapis.com/storage/v1", "https://iam.googleapis.com/v1"
_KINDS = {401: FaultKind.PERMISSION, 403: FaultKind.PERMISSION, 404: FaultKind.NOT_FOUND}

# Takes an API's name for messages, its URL, and what classifies its error replies.
Connect = Callable[[str, str, Callable[[int, bytes], Fault]], Transport]


class Resource(Struct, frozen=True, rename="camel"):
    """The few fields that matter to a boot, of a resource of any kind."""

    state: str = ""  # of a secret's version
    disabled: bool = False  # of a service account
    network: str = ""  # of a subnetwork, as a URL
    private_ip_google_access: bool = False  # of a subnetwork


class _Error(Struct, frozen=True):
    code: int
    message: str = ""


class _Refusal(Struct, frozen=True):
    error: _Error


class Lookups:
    def __init__(self, endpoints: Endpoints, connect: Connect) -> None:
        self._endpoints = endpoints
        self._connect = connect

    def compute(self, path: str) -> Resource | None:
        """Returns a network, a subnetwork or a disk."""
        root = f"{self._endpoints.compute.rstrip('/')}/compute/v1"
        return self._get("Compute Engine", root, path)

    def secret_version(self, path: str) -> Resource | None:
        return self._get("Secret Manager", f"{self._endpoints.secret_manager.rstrip('/')}/v1", path)

    def service_account(self, project: str, email: str) -> Resource | None:
        return self._get("IAM", _IAM, f"projects/{project}/serviceAccounts/{email}")

    def bucket(self, name: str) -> Resource | None:
        return self._get("Cloud Storage", _STORAGE, f"b/{name}")

    def _get(self, service: str, root: str, path: str) -> Resource | None:
        transport = self._connect(service, root, _refusal_fault)
        try:
            body = transport.send(Call("GET", quote(path, safe="/@:"), {}))
        except CloudError as error:
            if error.fault.kind is FaultKind.NOT_FOUND:
                return None
            raise
        finally:
            transport.close()
        return decode_reply(body, Resource, service)


def _refusal_fault(status: int, body: bytes) -> Fault:
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:  # the reply is not Google's, so even a 404 says nothing
        return Fault(FaultKind.TRANSIENT, f"HTTP {status}")
    return Fault(_KINDS.get(status, FaultKind.TRANSIENT), printable(error.message, MAX_MESSAGE))
