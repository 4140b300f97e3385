"""The host's end of the link, on which the controller hands over the key and private files.

Only root can listen on PORT, so no job can pose as the host. TLS runs with its roles reversed: the
controller dials, and the host is the TLS client, which trusts one certificate alone.
"""

from __future__ import annotations

import base64
import json
import logging
import socket
import ssl
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from threading import Lock, Thread
from typing import Iterator

from slurm_tpu.worker.settings import File, Link, Settings
from slurm_tpu.worker.system import BootError, write

log = logging.getLogger(__name__)

PORT = 818
DEADLINE = 10  # seconds, for each step of a conversation
FIRST_UNPRIVILEGED_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


@dataclass(frozen=True)
class Greeting:
    """Holds the host's line of JSON: the ticket that identifies it, and what it still lacks."""

    ticket: str
    key: bool
    files: list[str]


@dataclass(frozen=True)
class Delivery:
    """Holds the controller's answer, which leaves out any file that the controller has lost."""

    key: str  # base64
    files: dict[str, File]

    @property
    def key_bytes(self) -> bytes:
        return base64.b64decode(self.key)

    def added_to(self, settings: Settings) -> Settings:
        """Returns the settings with the private files in their places."""
        files = self.files
        hooks = [replace(hook, file=files.get(hook.path, hook.file)) for hook in settings.hooks]
        includes = {path: files.get(path, file) for path, file in settings.includes.items()}
        return replace(settings, hooks=hooks, includes=includes)


@contextmanager
def listening(link: Link | None, saved: Path) -> Iterator[Future[Delivery]]:
    """Answers the controller until the block ends, and yields a future for the delivery.

    The delivery is kept in `saved`, because the controller would not dial a host whose startup
    script runs a second time.
    """
    delivery: Future[Delivery] = Future()
    if link is None or saved.exists():
        delivery.set_result(_parse(saved.read_bytes()) if link else Delivery("", {}))
        yield delivery
        return
    listener = _Listener(link, saved, delivery)
    try:
        yield delivery
    finally:
        listener.close()


class _Listener:
    def __init__(self, link: Link, saved: Path, delivery: Future[Delivery]) -> None:
        self._link = link
        self._saved = saved
        self._delivery = delivery
        self._lock = Lock()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3
        self._tls.check_hostname = False  # the certificate is the controller's whole identity
        self._tls.load_verify_locations(cadata=link.certificate)
        self._socket = _listen()
        Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with self._lock:
            if not self._delivery.done():
                self._delivery.set_exception(BootError("the boot ended before the key came"))

    def _accept(self) -> None:
        """Answers each caller on its own thread, so that a silent caller delays no other."""
        while self._socket.fileno() >= 0:
            with suppress(OSError):
                Thread(target=self._answer, args=self._socket.accept(), daemon=True).start()

    def _answer(self, connection: socket.socket, caller: tuple[str, int]) -> None:
        link = self._link
        lacking = not self._delivery.done()
        greeting = Greeting(link.ticket, link.key and lacking, link.files if lacking else [])
        try:
            connection.settimeout(DEADLINE)
            with connection, self._tls.wrap_socket(connection) as tls, tls.makefile("rb") as lines:
                tls.sendall(json.dumps(asdict(greeting)).encode() + b"\n")
                self._keep(lines.readline())
        except (OSError, ValueError) as error:
            log.warning("received no delivery from %s: %s", caller[0], error)

    def _keep(self, line: bytes) -> None:
        delivery = _parse(line)
        with self._lock:
            if not self._delivery.done():
                write(self._saved, line, 0o400)
                self._delivery.set_result(delivery)


def _listen() -> socket.socket:
    """Opens PORT. If the host's image lets any user open it, first reserves it for root."""
    try:
        if int(FIRST_UNPRIVILEGED_PORT.read_text()) <= PORT:
            FIRST_UNPRIVILEGED_PORT.write_text("1024")
        return socket.create_server(("", PORT))
    except OSError as error:
        raise BootError(f"cannot listen for the key on port {PORT}: {error}") from error


def _parse(line: bytes) -> Delivery:
    fields = json.loads(line)
    return Delivery(fields["key"], {path: File(**file) for path, file in fields["files"].items()})
