"""Provides the emulator's threads: the model in real time, the hosts' hook, and an HTTP server."""

import logging
import socketserver
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from functools import partial
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.machines import BootedVm, Hosts
from slurm_tpu.sandbox.emulator.status import Code

log = logging.getLogger(__name__)

HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.ABORTED: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_MAX_BODY = 8 * 1024 * 1024


class Runtime:
    """Guards the model with one lock, and runs its due events while no request does."""

    def __init__(self, addresses: str, hosts: Hosts | None) -> None:
        self._power = _BackgroundHosts(hosts) if hosts else None
        self._api = Api(time.time, addresses, self._power)
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._timer = threading.Thread(target=self._keep_time, daemon=True)
        self._timer.start()

    @contextmanager
    def api(self) -> Iterator[Api]:
        with self._changed:
            self._api.timeline.catch_up()
            try:
                yield self._api
            finally:
                self._changed.notify_all()

    def delay_call(self) -> None:
        """Waits for the injected call delay. Other threads may use the model meanwhile."""
        if seconds := self._api.faults.call_delay:
            with self.api():
                self.wait_until(lambda: False, seconds)

    def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """Waits for the condition, inside `api()`. Other threads may use the model meanwhile."""
        self._changed.wait_for(lambda: self._closed or condition(), timeout)

    def close(self) -> None:
        """Halts every host, and deletes its disk."""
        with self.api() as api:
            self._closed = True
            api.faults.outage = True
            api.timeline.cancel_all()
            for node in (*api.nodes.by_key.values(), *api.compute.slices.by_path.values()):
                api.machines.discard(node)
        self._timer.join()
        if self._power:
            self._power.finish()

    def _keep_time(self) -> None:
        timeline = self._api.timeline
        with self._changed:
            while not self._closed:
                timeline.catch_up()
                self._changed.notify_all()
                due = timeline.next_due
                self._changed.wait(None if due is None else due - time.time())


class _BackgroundHosts:
    """Runs the slow calls of a `Hosts` outside the model's lock, in order for each worker."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._changed = threading.Condition()
        self._backlogs: dict[tuple[str, int], deque[Callable[[], None]]] = {}

    def boot(self, host: BootedVm) -> None:
        self._submit(self._hosts.boot, host)

    def halt(self, host: BootedVm) -> None:
        self._submit(self._hosts.halt, host)

    def discard(self, host: BootedVm) -> None:
        self._submit(self._hosts.discard, host)

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlogs)

    def _submit(self, action: Callable[[BootedVm], None], host: BootedVm) -> None:
        # The key is the name, so a replacement TPU cannot boot while the old host runs slurmd.
        worker = (host.tpu, host.worker)
        with self._changed:
            if worker not in self._backlogs:
                self._backlogs[worker] = deque()
                threading.Thread(target=self._work, args=(worker,), daemon=True).start()
            self._backlogs[worker].append(partial(action, host))

    def _work(self, worker: tuple[str, int]) -> None:
        while task := self._next_task(worker):
            try:
                task()
            except Exception:
                log.exception("the host hook failed for %s, worker %d", *worker)

    def _next_task(self, worker: tuple[str, int]) -> Callable[[], None] | None:
        with self._changed:
            if self._backlogs[worker]:
                return self._backlogs[worker].popleft()
            del self._backlogs[worker]
            self._changed.notify_all()
            return None


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes
    source: str


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)


class WebServer(socketserver.ThreadingTCPServer):
    """A threaded HTTP server. http.server's own would look its address up in DNS."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, bind: str, port: int, app: Callable[[Request], Response]) -> None:
        super().__init__((bind, port), _Handler)
        self.app = app
        self.port: int = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    disable_nagle_algorithm = True

    def _answer(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > _MAX_BODY:
            self.send_error(413)
            return
        url = urlsplit(self.path)
        request = Request(
            method=self.command,
            path=unquote(url.path),
            query=dict(parse_qsl(url.query)),
            headers=self.headers,
            body=self.rfile.read(int(length)),
            source=self.client_address[0],
        )
        response = self.server.app(request)
        with suppress(ConnectionError):  # a host may halt while it waits for an answer
            self._send(response)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def _send(self, response: Response) -> None:
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, as the model logs each call."""
