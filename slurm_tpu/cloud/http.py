"""Sending gRPC and HTTP through `endpoints.proxy`.

The libraries get the proxy's address and its login apart, so no message of theirs can quote the
password. gRPC would also drop, with no error, a URL whose password holds an @.
"""

import base64
import ipaddress
import os

# mypy: allow-untyped-calls
import threading
import time
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import google.auth
import requests
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession, Request
from requests.adapters import HTTPAdapter

from slurm_tpu.cloud.backend import NoCredentials
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

_METADATA_HOSTS = (
    *("metadata.google.internal", "metadata"),
    *("fd20:ce::254", "fd00:ec2::254"),  # Google's and Amazon's, which are not link-local
)
_METADATA_VARIABLES = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")


def grpc_options(proxy: str) -> list[tuple[str, str | int]]:
    """The channel options for this proxy; none if there is no proxy."""
    if not proxy:
        return []
    logins = [f"{name}:{value}" for name, value in _login(proxy).items()]
    return [
        ("grpc.http_proxy", _address(proxy)),
        *(("grpc.http_connect_headers", login) for login in logins),
    ]


def route(session: requests.Session, proxy: str) -> None:
    """Send the session's requests through this proxy, if there is one."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(proxy))


def is_metadata_server(url: str) -> bool:
    """Whether the URL is this machine's metadata server, on Google's cloud or another.

    A proxy that passed such a call on would answer with its own machine's token.
    """
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    if host in _METADATA_HOSTS or parts.netloc in map(os.environ.get, _METADATA_VARIABLES):
        return True
    try:
        return ipaddress.ip_address(host).is_link_local
    except ValueError:
        return False


class _Adapter(HTTPAdapter):
    """Picks the proxy for each request, as a session's own `proxies` lose to the environment's."""

    def __init__(self, proxy: str) -> None:
        super().__init__()
        self._proxy = proxy

    def send(
        self, request: requests.PreparedRequest, *args: Any, **options: Any
    ) -> requests.Response:
        if self._proxy:
            direct = is_metadata_server(str(request.url))
            options["proxies"] = {} if direct else {"all": _address(self._proxy)}
        return super().send(request, *args, **options)

    def proxy_headers(self, proxy: str) -> dict[str, str]:
        return _login(self._proxy) if self._proxy else super().proxy_headers(proxy)

    def close(self) -> None:
        """Closes the sockets now. urllib3 would leave them to the garbage collector."""
        for manager in (self.poolmanager, *self.proxy_manager.values()):
            for key in manager.pools.keys():  # noqa: SIM118 (it cannot be iterated over)
                manager.pools[key].close()
        super().close()


def _address(proxy: str) -> str:
    return f"http://{urlsplit(proxy).netloc.rpartition('@')[2]}"


def _login(proxy: str) -> dict[str, str]:
    parts = urlsplit(proxy)
    if parts.username is None:
        return {}
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}


# MERGED: Finding Google credentials, and HTTP sessions that use them.

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)

# A search for credentials that fails takes seconds. A batch of calls shares one.
_SEARCH_AGAIN_AFTER = 30.0


class Authorizer:
    """Thread-safe. It looks for credentials on first use, and raises CloudError without any."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self._lock = threading.RLock()
        self._credentials: Credentials | None = None
        self._failed_search: tuple[float, Fault] | None = None

    def credentials(self) -> Credentials:
        with self._lock:
            if self._credentials is None:
                insecure = self._endpoints.insecure
                self._credentials = AnonymousCredentials() if insecure else self._search()
            return self._credentials

    def token_transport(self) -> Request:
        """What credentials fetch their tokens with. Google's default knows nothing of our proxy."""
        session = requests.Session()
        session.headers["Connection"] = "close"  # a token lasts an hour, so keep no connection
        route(session, self._endpoints.proxy)
        return Request(session)

    def session(self) -> AuthorizedSession:
        """A new HTTP session, which one thread at a time may use."""
        credentials, tokens = self.credentials(), self.token_transport()
        session = AuthorizedSession(credentials, max_refresh_attempts=0, auth_request=tokens)
        session.trust_env = not self._endpoints.insecure
        route(session, self._endpoints.proxy)
        return session

    def _search(self) -> Credentials:
        if self._failed_search and time.monotonic() < self._failed_search[0]:
            raise NoCredentials(self._failed_search[1])
        try:
            credentials, _ = google.auth.default(scopes=_SCOPES, request=self.token_transport())
        except (auth_errors.GoogleAuthError, OSError) as error:
            fault = Fault(
                FaultKind.PERMISSION,
                "no Google credentials: attach a service account to this machine, or save them as "
                "SlurmUser's ~/.config/gcloud/application_default_credentials.json, since "
                "slurmctld does not pass GOOGLE_APPLICATION_CREDENTIALS on "
                f"({printable(str(error), 300)})",
            )
            self._failed_search = (time.monotonic() + _SEARCH_AGAIN_AFTER, fault)
            raise NoCredentials(fault) from error
        return credentials
