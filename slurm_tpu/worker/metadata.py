"""The metadata server, and the one Google API that a worker calls."""

from __future__ import annotations

import base64
import json
import logging
import os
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
