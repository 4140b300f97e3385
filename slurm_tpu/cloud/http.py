"""Reaches Google: credentials, `endpoints.proxy`, the retry policy and the one REST client.

requests and gRPC get the proxy's address and its login separately, so that their error messages
cannot quote the password. gRPC would also silently ignore a proxy URL whose password has an @.
"""

# mypy: allow-untyped-calls

import base64
import ipaddress
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

import google.auth
import msgspec
import requests
import tenacity
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession, Request
from requests.adapters import HTTPAdapter

from slurm_tpu.cloud.backend import Call, CloudError, NoCredentials
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import CALL_DEADLINE, Fault, FaultKind
from slurm_tpu.words import printable

T = TypeVar("T")

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
_METADATA_HOSTS = (
    *("metadata.google.internal", "metadata"),
    *("fd20:ce::254", "fd00:ec2::254"),  # Google's and Amazon's, which are not link-local
)
_METADATA_VARIABLES = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")

# No retry begins more than this many seconds after the first try. The next pass asks again.
_RETRY_FOR = 5.0
# A session that has been idle for this many seconds is closed rather than reused, because a
# firewall or a NAT gateway can drop an idle connection and tell neither end.
_IDLE_LIMIT = 30.0
# A failed search for credentials takes seconds, so calls reuse its failure for this long.
_SEARCH_AGAIN_AFTER = 30.0


class Authorizer:
    """Finds Google credentials on first use, or raises NoCredentials. It is thread-safe."""

    def __init__(self, endpoints: Endpoints) -> None:
        self.endpoints = endpoints
        self._lock = threading.Lock()
        self._credentials: Credentials | None = None
        self._failed_search: tuple[float, Fault] | None = None

    def credentials(self) -> Credentials:
        with self._lock:
            if self._credentials is None:
                insecure = self.endpoints.insecure
                self._credentials = AnonymousCredentials() if insecure else self._search()
            return self._credentials

    def token_transport(self) -> Request:
        """Returns the transport that fetches tokens. Google's default would ignore our proxy."""
        session = requests.Session()
        session.headers["Connection"] = "close"  # a token lasts an hour, so keep no connection
        self._mount_adapters(session)
        return Request(session)

    def new_session(self) -> AuthorizedSession:
        """Returns an HTTP session with credentials, which one thread at a time may use."""
        credentials, tokens = self.credentials(), self.token_transport()
        session = AuthorizedSession(credentials, max_refresh_attempts=0, auth_request=tokens)
        session.trust_env = not self.endpoints.insecure
        self._mount_adapters(session)
        return session

    def _mount_adapters(self, session: requests.Session) -> None:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter(self.endpoints.proxy))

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


class RestClient:
    """Sends calls to one REST API of Google's. It is the real `Transport`."""

    def __init__(
        self,
        authorizer: Authorizer,
        service: str,
        root: str,
        refusal_fault: Callable[[int, bytes], Fault],
        headers: dict[str, str] | None = None,
    ) -> None:
        """Takes the API's name for messages, its URL, and what classifies its error replies."""
        self._authorizer = authorizer
        self._service = service
        self._root = root.rstrip("/")
        self._refusal_fault = refusal_fault
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._lock = threading.Lock()
        self._idle: deque[tuple[float, AuthorizedSession]] = deque()  # the longest idle first

    def send(self, call: Call) -> bytes:
        if call.once:
            return self._try(call, call.timeout)
        deadline = time.monotonic() + call.timeout
        return with_retries(
            lambda: self._try(call, max(deadline - time.monotonic(), 0.1)), call.timeout
        )

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, deque()
        for _, session in idle:
            session.close()

    def _try(self, call: Call, timeout: float) -> bytes:
        url = f"{self._root}/{call.path}"
        body = None if call.body is None else msgspec.json.encode(call.body)
        # A change that cannot be retried must not risk a connection that has been dropped.
        needs_new_connection = call.once and call.method != "GET"
        try:
            with self._authorizer.new_session() if needs_new_connection else self._borrow() as http:
                reply = http.request(
                    call.method, url, body, self._headers, timeout=timeout, params=call.query
                )
        except (requests.RequestException, auth_errors.GoogleAuthError) as error:
            raise CloudError(_unanswered_fault(self._service, error)) from error
        if not reply.ok:
            raise CloudError(self._refusal_fault(reply.status_code, reply.content))
        return bytes(reply.content)

    @contextmanager
    def _borrow(self) -> Iterator[AuthorizedSession]:
        """Lends the session that was used last, as a new connection costs several round trips."""
        with self._lock:
            pool = self._idle
            while pool and time.monotonic() - pool[0][0] >= _IDLE_LIMIT:
                pool.popleft()[1].close()
            session = pool.pop()[1] if pool else None
        session = session or self._authorizer.new_session()
        try:
            yield session
        finally:
            with self._lock:
                if pool is self._idle:
                    pool.append((time.monotonic(), session))
                else:  # the client was closed during the call
                    session.close()


class _Adapter(HTTPAdapter):
    """Sets the proxy on each request, because the environment overrides a session's `proxies`."""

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


def with_retries(attempt: Callable[[], T], timeout: float = CALL_DEADLINE) -> T:
    """Calls `attempt`, and retries a transient fault briefly, within half of the timeout."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_exponential(multiplier=0.1, max=1.5) + tenacity.wait_random(0, 0.2),
        stop=tenacity.stop_before_delay(min(_RETRY_FOR, timeout / 2)),
        reraise=True,
    )
    return retrying(attempt)


def grpc_proxy_options(proxy: str) -> list[tuple[str, str | int]]:
    """Returns the options that send a gRPC channel through the proxy, if there is one."""
    if not proxy:
        return []
    logins = [f"{name}:{value}" for name, value in _login(proxy).items()]
    return [
        ("grpc.http_proxy", _address(proxy)),
        *(("grpc.http_connect_headers", login) for login in logins),
    ]


def is_metadata_server(url: str) -> bool:
    """Returns whether the URL is this machine's metadata server, on Google's cloud or another.

    Such a call must not go through a proxy, which would answer with its own machine's token.
    """
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    if host in _METADATA_HOSTS or parts.netloc in map(os.environ.get, _METADATA_VARIABLES):
        return True
    try:
        return ipaddress.ip_address(host).is_link_local
    except ValueError:
        return False


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, CloudError) and error.fault.kind is FaultKind.TRANSIENT


def _unanswered_fault(service: str, error: Exception) -> Fault:
    """Returns the fault of a call that got no reply.

    The message has only the innermost cause, as the outer ones quote the whole, long URL.
    """
    if isinstance(error, auth_errors.RefreshError) and not error.retryable:
        return Fault(FaultKind.PERMISSION, printable(str(error), 300))
    inner: BaseException = error
    while inner.__context__:
        inner = inner.__context__
    return Fault(FaultKind.TRANSIENT, printable(f"no answer from {service}: {inner}", 300))


def _address(proxy: str) -> str:
    return f"http://{urlsplit(proxy).netloc.rpartition('@')[2]}"


def _login(proxy: str) -> dict[str, str]:
    parts = urlsplit(proxy)
    if parts.username is None:
        return {}
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}
