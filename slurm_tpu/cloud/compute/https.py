"""Sending Compute Engine's calls. Google's own client for it takes two seconds to import."""
# mypy: allow-untyped-calls

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import requests
import tenacity
from google.auth import exceptions as auth_errors
from google.auth.transport.requests import AuthorizedSession

from slurm_tpu.cloud.backend import CloudError, is_transient
from slurm_tpu.cloud.compute import faults
from slurm_tpu.cloud.compute.api import API_VERSION, Call
from slurm_tpu.cloud.http import Authorizer
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

_HEADERS = {"X-Goog-Api-Version": API_VERSION, "Content-Type": "application/json"}

# No new try begins later than this. The engine will ask again on its next turn.
_RETRY_FOR = 5.0
# A firewall or a NAT gateway can drop an idle connection and tell neither end.
_IDLE_LIMIT = 30.0


class Https:
    """The real `Transport`."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._root = f"{endpoints.compute.rstrip('/')}/compute/v1"
        self._authorizer = Authorizer(endpoints)
        self._idle: deque[tuple[float, AuthorizedSession]] = deque()
        self._closed_at = -math.inf
        self._lock = threading.Lock()

    def send(self, call: Call) -> bytes:
        deadline = time.monotonic() + call.timeout
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=tenacity.wait_exponential(multiplier=0.1, max=1.5) + tenacity.wait_random(0, 0.2),
            stop=tenacity.stop_before_delay(0 if call.once else min(_RETRY_FOR, call.timeout / 2)),
            reraise=True,
        )
        return retrying(lambda: self._try(call, max(deadline - time.monotonic(), 0.1)))

    def _try(self, call: Call, timeout: float) -> bytes:
        url = f"{self._root}/{call.path}"
        body = None if call.body is None else msgspec.json.encode(call.body)
        try:
            with self._session() as session:
                reply = session.request(
                    call.method, url, body, _HEADERS, timeout=timeout, params=call.query
                )
        except (requests.RequestException, auth_errors.GoogleAuthError) as error:
            raise CloudError(_fault(error)) from error
        if not reply.ok:
            raise CloudError(faults.of_refusal(reply.status_code, reply.content))
        return bytes(reply.content)

    def close(self) -> None:
        with self._lock:
            self._closed_at = time.monotonic()
            while self._idle:
                self._idle.pop()[1].close()

    @contextmanager
    def _session(self) -> Iterator[AuthorizedSession]:
        """The session that was last in use, as a new connection costs several round trips."""
        with self._lock:
            taken_at = time.monotonic()
            while self._idle and self._idle[0][0] + _IDLE_LIMIT <= taken_at:
                self._idle.popleft()[1].close()
            idle = self._idle.pop()[1] if self._idle else None
        session = idle or self._authorizer.session()
        try:
            yield session
        finally:
            with self._lock:
                if self._closed_at < taken_at:
                    self._idle.append((time.monotonic(), session))
                else:
                    session.close()


def _fault(error: Exception) -> Fault:
    """Names the innermost cause, as the outer ones quote the whole URL, field mask and all."""
    if isinstance(error, auth_errors.RefreshError) and not error.retryable:
        return Fault(FaultKind.PERMISSION, printable(str(error), 300))
    inner: BaseException = error
    while inner.__context__:
        inner = inner.__context__
    return Fault(FaultKind.TRANSIENT, printable(f"no answer from Compute Engine: {inner}", 300))
