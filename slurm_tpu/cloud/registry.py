"""Asks an image's registry about it, as a host's Docker would, but without pulling a layer."""

# mypy: allow-untyped-calls

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import msgspec
import requests
from google.auth.exceptions import GoogleAuthError
from msgspec import Struct
from requests.utils import parse_dict_header

from slurm_tpu.cloud.backend import CloudError, decode_reply
from slurm_tpu.cloud.http import Authorizer
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable
from slurm_tpu.worker.docker import GOOGLE_REGISTRY

T = TypeVar("T")

PLATFORM = "linux/amd64"  # of every TPU host
_DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_NAMES = ("docker.io", "index.docker.io")
_TIMEOUT = 10
_ACCEPT = ", ".join(
    (
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    )
)


class Reference(NamedTuple):
    registry: str  # its host, and any port
    repository: str
    version: str  # a tag or a digest

    @classmethod
    def parse(cls, image: str) -> "Reference":
        """Splits an image's name by the rules that Docker uses."""
        name, _, digest = image.partition("@")
        first, slash, rest = name.partition("/")
        is_host = "." in first or ":" in first or first == "localhost" or first != first.lower()
        registry, path = (first, rest) if slash and is_host else (_DOCKER_HUB_NAMES[0], name)
        repository, _, tag = path.partition(":")
        if registry in _DOCKER_HUB_NAMES:
            registry = _DOCKER_HUB
            repository = repository if "/" in repository else f"library/{repository}"
        return cls(registry, repository, digest or tag or "latest")

    @property
    def is_googles(self) -> bool:
        return GOOGLE_REGISTRY.fullmatch(self.registry) is not None


class Image(Struct, frozen=True):
    platforms: tuple[str, ...]
    labels: dict[str, str] = {}  # of the variant for PLATFORM


class LoginNeeded(CloudError):
    """A registry that is not Google's shows the image only to those who log in, if it has it."""


class _Platform(Struct, frozen=True):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class _Descriptor(Struct, frozen=True):
    digest: str
    platform: _Platform = _Platform()


class _Manifest(Struct, frozen=True):
    """An image's manifest, which has `config`, or an index of them, which has `manifests`."""

    config: _Descriptor | None = None
    manifests: tuple[_Descriptor, ...] = ()


class _Defaults(Struct, frozen=True, rename="pascal"):
    labels: dict[str, str] | None = None


class _Config(_Platform, frozen=True):
    config: _Defaults | None = None


class _Token(Struct, frozen=True):
    token: str = ""
    access_token: str = ""


class _Refusal(Struct, frozen=True):
    errors: tuple[dict[str, object], ...]


def read_image(image: str, authorizer: Authorizer) -> Image:
    """Returns what the registry says of an image. Raises CloudError.

    The fault is NOT_FOUND only if the registry itself has said so.
    """
    reference = Reference.parse(image)
    scheme = "http" if authorizer.endpoints.insecure else "https"
    with _session(reference, authorizer) as session:
        repository = _Repository(session, reference, scheme)
        manifest = repository.get(f"manifests/{reference.version}", _Manifest)
        if manifest.manifests:
            variants = {str(each.platform): each.digest for each in manifest.manifests}
            if PLATFORM not in variants:
                return Image(tuple(variants))
            manifest = repository.get(f"manifests/{variants[PLATFORM]}", _Manifest)
        if manifest.config is None:
            raise CloudError(Fault(FaultKind.TRANSIENT, "its manifest has an unknown format"))
        found = repository.get(f"blobs/{manifest.config.digest}", _Config)
    return Image((str(found),), (found.config and found.config.labels) or {})


@contextmanager
def _session(reference: Reference, authorizer: Authorizer) -> Iterator[requests.Session]:
    """Yields a session that obeys `endpoints.proxy`. Only Google's registries get credentials."""
    if reference.is_googles:
        session: requests.Session = authorizer.new_session()
    else:
        session = authorizer.token_transport().session
        session.trust_env = False  # or it would send a login from ~/.netrc
    try:
        with session:
            yield session
    except (requests.RequestException, GoogleAuthError) as error:
        cause: BaseException = error
        while cause.__context__:  # the outer errors quote the whole URL
            cause = cause.__context__
        message = printable(f"no answer from {reference.registry}: {cause}", 300)
        raise CloudError(Fault(FaultKind.TRANSIENT, message)) from error


class _Repository:
    def __init__(self, session: requests.Session, reference: Reference, scheme: str) -> None:
        self._session = session
        self._reference = reference
        self._root = f"{scheme}://{reference.registry}/v2/{reference.repository}"
        self._headers = {"Accept": _ACCEPT}

    def get(self, path: str, kind: type[T]) -> T:
        url, reference = f"{self._root}/{path}", self._reference
        reply = self._session.get(url, headers=self._headers, timeout=_TIMEOUT)
        if reply.status_code == 401 and not reference.is_googles:
            self._ask_for_token(reply)
            reply = self._session.get(url, headers=self._headers, timeout=_TIMEOUT)
        return self._decode(reply, kind)

    def _ask_for_token(self, refusal: requests.Response) -> None:
        """Gets the token that most public registries demand even of anonymous callers."""
        scheme, _, fields = refusal.headers.get("WWW-Authenticate", "").partition(" ")
        challenge = parse_dict_header(fields)
        if scheme.lower() == "bearer" and (realm := challenge.pop("realm", None)):
            granted = self._decode(
                self._session.get(realm, params=challenge, timeout=_TIMEOUT), _Token
            )
            self._headers["Authorization"] = f"Bearer {granted.token or granted.access_token}"

    def _decode(self, reply: requests.Response, kind: type[T]) -> T:
        registry, status = self._reference.registry, reply.status_code
        if reply.ok:
            return decode_reply(reply.content, kind, registry)
        message = f"{registry} answers HTTP {status}"
        if status == 401 and not self._reference.is_googles:
            raise LoginNeeded(Fault(FaultKind.PERMISSION, message))
        if status in (401, 403):
            raise CloudError(Fault(FaultKind.PERMISSION, message))
        is_absent = status == 404 and _is_from_a_registry(reply.content)
        raise CloudError(Fault(FaultKind.NOT_FOUND if is_absent else FaultKind.TRANSIENT, message))


def _is_from_a_registry(body: bytes) -> bool:
    """Returns whether an error has a registry's form. A proxy's 404 says nothing of an image."""
    try:
        return bool(msgspec.json.decode(body, type=_Refusal).errors)
    except msgspec.DecodeError:
        return False
