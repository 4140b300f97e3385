"""Finding Google credentials, and HTTP sessions that use them."""
# mypy: allow-untyped-calls

import threading
import time

import google.auth
import requests
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import AuthorizedSession, Request

from slurm_tpu.cloud import proxy
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.config.model import Endpoints
from slurm_tpu.core.values.cloud import Fault, FaultKind
from slurm_tpu.core.values.text import printable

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
        proxy.route(session, self._endpoints.proxy)
        return Request(session)

    def session(self) -> AuthorizedSession:
        """A new HTTP session, which one thread at a time may use."""
        credentials, tokens = self.credentials(), self.token_transport()
        session = AuthorizedSession(credentials, max_refresh_attempts=0, auth_request=tokens)
        session.trust_env = not self._endpoints.insecure
        proxy.route(session, self._endpoints.proxy)
        return session

    def _search(self) -> Credentials:
        if self._failed_search and time.monotonic() < self._failed_search[0]:
            raise CloudError(self._failed_search[1])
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
            raise CloudError(fault) from error
        return credentials
