"""The metadata server, and the one Google API that a worker calls."""

from __future__ import annotations

import base64
import json
import logging
import os
import threading
import time
from functools import partial
from http.client import HTTPException
from typing import Iterator, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from slurm_tpu.worker.system import BootError, TransientError, retry

log = logging.getLogger(__name__)

direct = build_opener(ProxyHandler({}))


class Reply(NamedTuple):
    body: bytes
    etag: str


def get(path: str) -> str:
    return retry(lambda: _send(_request(path), timeout=10)).body.decode()


def watch(path: str, wait: int) -> Iterator[str]:
    """The value now, and again when it changes or `wait` seconds have passed.

    The ETag lets the server answer at once for a change that came between two requests.
    """
    query = ""
    while True:
        reply = retry(partial(_send, _request(path + query), wait + 10))
        yield reply.body.decode()
        waiting = {"wait_for_change": "true", "timeout_sec": wait, "last_etag": reply.etag}
        query = f"?{urlencode(waiting)}"


def attribute(name: str) -> str:
    return get(f"attributes/{name}")


def optional_attribute(name: str) -> str:
    try:
        return attribute(name).strip()
    except BootError as error:
        log.warning("going on without %s: %s", name, error)
        return ""


def put_guest_attribute(name: str, value: str) -> None:
    """Write a guest attribute. One try only, as each counts against the rate limit."""
    request = _request(f"guest-attributes/{name}")
    request.method, request.data = "PUT", value.encode()
    _send(request, timeout=5)


def access_token() -> str:
    return str(json.loads(get("service-accounts/default/token"))["access_token"])


def secret(url: str) -> bytes:
    request = Request(url)
    request.add_unredirected_header("Authorization", f"Bearer {access_token()}")
    reply = json.loads(retry(lambda: _send(request, timeout=10)).body)
    return base64.b64decode(reply["payload"]["data"])


def _request(path: str) -> Request:
    host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    url = f"http://{host}/computeMetadata/v1/instance/{path}"
    return Request(url, headers={"Metadata-Flavor": "Google"})


def _send(request: Request, timeout: float) -> Reply:
    try:
        with direct.open(request, timeout=timeout) as reply:
            return Reply(reply.read(), reply.headers.get("ETag", ""))
    except HTTPError as error:
        kind = TransientError if error.code == 429 or error.code >= 500 else BootError
        body = " ".join(error.read(1000).decode(errors="replace").split())
        raise kind(f"HTTP {error.code} from {request.full_url}: {body}") from error
    except (OSError, HTTPException) as error:
        raise TransientError(f"no answer from {request.full_url}: {error}") from error


# MERGED: Boot reports, written to one guest attribute.
# MERGED: Google allows a VM 10 writes a minute and 3 a second. A boot has seven stages, and each is sent at
# MERGED: most once, so an error always has room. An error that is refused all the same is sent again.


ATTRIBUTE = "slurm-tpu/boot"
GAP = 0.5  # seconds between writes
ERROR_PAUSES = (1, 2, 5, 10, 20, 30)  # long enough to outlast a minute's limit
ERROR_LIMIT = 2000


class Reporter:
    """Writes from its own thread, so that a slow metadata server never slows the boot."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._latest = ("", "")
        self._finished = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def progress(self, stage: str) -> None:
        log.info("stage: %s", stage)
        with self._changed:
            self._latest = (stage, "")
            self._changed.notify()

    def finish(self, stage: str, error: str = "") -> None:
        """Writes the last report, and waits for it."""
        if len(error) > ERROR_LIMIT:
            part = (ERROR_LIMIT - len(" ... ")) // 2
            error = f"{error[:part]} ... {error[-part:]}"
        with self._changed:
            self._latest, self._finished = (stage, error), True
            self._changed.notify()
        self._thread.join()

    def _keep_writing(self) -> None:
        written = ("", "")
        while True:
            with self._changed:
                while self._latest == written and not self._finished:
                    self._changed.wait()
                written, finished = self._latest, self._finished
            self._write(*written)
            if finished:
                return
            time.sleep(GAP)

    def _write(self, stage: str, error: str) -> None:
        report = {"worker": self._worker, "at": time.time(), "stage": stage, "error": error}
        try:
            retry(
                lambda: put_guest_attribute(ATTRIBUTE, json.dumps(report)),
                ERROR_PAUSES if error else (),
            )
        except BootError as refusal:
            log.warning("could not report stage %s: %s", stage, refusal)
