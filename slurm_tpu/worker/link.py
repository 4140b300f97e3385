"""The host's end of the link, on which it gets the key and private files, and answers questions.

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
from threading import Event, Lock, Thread
from typing import Any, Callable, Iterator

from slurm_tpu.worker import protocol
from slurm_tpu.worker.questions import Answer, Period, Question
from slurm_tpu.worker.settings import File, Link, Settings
from slurm_tpu.worker.system import BootError, write

log = logging.getLogger(__name__)

PORT = 818
DEADLINE = 10  # seconds, for each step of a conversation
FIRST_UNPRIVILEGED_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
_POLL = 0.02


@dataclass(frozen=True)
class Greeting:
    """Holds the host's line of JSON: the ticket that identifies it, and what it still lacks."""

    ticket: str
    key: bool
    files: list[str]


@dataclass(frozen=True)
class Delivery:
    """Holds what the host lacked, less any file that the controller has lost.

    The controller's line has these fields, and may also have a `question` and a `new_key`.
    """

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


@dataclass(frozen=True)
class NewKey:
    """Holds a rotated key, with the certificate and the ticket that are derived from it."""

    key: str  # base64
    certificate: str
    ticket: str


@contextmanager
def awaiting(link: Link | None, saved: Path) -> Iterator[Future[Delivery]]:
    """Yields a future for the delivery, which the listener writes to `saved`."""
    delivery: Future[Delivery] = Future()
    ended = Event()

    def watch() -> None:
        while not saved.exists():
            if ended.wait(_POLL):
                delivery.set_exception(BootError("the boot ended before the key came"))
                return
        delivery.set_result(_parse(json.loads(saved.read_bytes())))

    if link and link.is_needed:
        Thread(target=watch, daemon=True).start()
    else:
        delivery.set_result(Delivery("", {}))
    try:
        yield delivery
    finally:
        ended.set()


class Listener:
    """Answers the controller, for as long as the host is up."""

    def __init__(self, link: Link, saved: Path, answer: Callable[[Question], Answer]) -> None:
        self._link = link
        self._saved = saved
        self._answer = answer
        self._lock = Lock()
        self._trust = _tls_context(link.certificate), link.ticket

    def serve(self, port: socket.socket) -> None:
        """Answers each caller on its own thread, so that a silent caller delays no other."""
        while port.fileno() >= 0:
            with suppress(OSError, RuntimeError):  # there may be no thread to be had just now
                Thread(target=self._converse, args=port.accept(), daemon=True).start()

    def _converse(self, connection: socket.socket, caller: tuple[str, int]) -> None:
        link, lacking = self._link, not self._saved.exists()
        context, ticket = self._trust
        greeting = Greeting(ticket, link.key and lacking, link.files if lacking else [])
        try:
            connection.settimeout(DEADLINE)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection, context.wrap_socket(connection) as tls, tls.makefile("rb") as lines:
                tls.sendall(_line(greeting))
                fields = json.loads(lines.readline())
                self._keep(_parse(fields))
                if new_key := fields.get("new_key"):
                    self._change_key(NewKey(**new_key), context)
                if asked := fields.get("question"):
                    periods = [Period(**period) for period in asked["periods"]]
                    tls.sendall(_line(self._answer(Question(asked["now"], periods))))
        except (OSError, ValueError) as error:
            if lacking:  # later, any job could fill the log, which is in memory
                log.warning("received no delivery from %s: %s", caller[0], error)

    def _keep(self, delivery: Delivery) -> None:
        with self._lock:
            if not self._saved.exists():
                _write_whole(self._saved, _line(delivery))

    def _change_key(self, new: NewKey, proven_by: ssl.SSLContext) -> None:
        """Leaves the key for entrypoint.sh, and from now on trusts only those who hold that key.

        A caller that has connected before an earlier change holds a retired key, and is ignored.
        """
        with self._lock:
            if proven_by is self._trust[0]:
                trust = _tls_context(new.certificate), new.ticket
                _write_whole(self._saved.with_name(protocol.NEW_KEY), base64.b64decode(new.key))
                self._trust = trust
                log.info("the cluster's key has been rotated")


def listen() -> socket.socket:
    """Opens PORT. If the host's image lets any user open it, first reserves it for root."""
    try:
        if int(FIRST_UNPRIVILEGED_PORT.read_text()) <= PORT:
            FIRST_UNPRIVILEGED_PORT.write_text("1024")
        return socket.create_server(("", PORT))
    except OSError as error:
        raise BootError(f"cannot listen for the controller on port {PORT}: {error}") from error


def _tls_context(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the certificate is the controller's whole identity
    context.load_verify_locations(cadata=certificate)
    return context


def _write_whole(path: Path, secret: bytes) -> None:
    """Writes a file that only root can read, and that no reader finds half written."""
    draft = path.with_suffix(".draft")
    write(draft, secret, 0o400)
    draft.rename(path)


def _line(message: Greeting | Delivery | Answer) -> bytes:
    return json.dumps(asdict(message)).encode() + b"\n"


def _parse(fields: dict[str, Any]) -> Delivery:
    return Delivery(fields["key"], {path: File(**file) for path, file in fields["files"].items()})
