"""A cloud that is slow, and a connection that stops answering without being closed.

A short deadline is given only to a call that is never answered, so no test races the clock.
"""

import select
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import grpc
import pytest
from google.cloud import tpu_v2

from slurm_tpu.cli.wiring import real_backends
from slurm_tpu.cloud import http
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.connect import connect
from slurm_tpu.cloud.tpu import api
from slurm_tpu.cloud.tpu.orders import node_path
from slurm_tpu.config.model import Api, Endpoints, Tier
from slurm_tpu.core.model.cloud import CloudSlice, FaultKind, TpuState
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.server import Emulator
from slurm_tpu.sandbox.namespace import wait_for
from tests.support.orders import PROJECT, ZONE, order, ref

SHORT, LONG = 0.3, 60
FLEX_START = {"kind": Tier.FLEX_START, "queued": True, "max_wait": 60}  # is sent over REST
HELD = "lab-held-0"  # a request that names this TPU stops its connection at the relay


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to and from a server, as a NAT gateway does until it forgets a connection."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.upstream = ("127.0.0.1", int(server.rpartition(":")[2]))
        self.connections, self.silent = set(), set()
        self.holding, self.released = threading.Event(), threading.Event()

    def go_silent(self):
        self.silent |= self.connections

    def finish_request(self, client, _):
        self.connections.add(client)
        with socket.create_connection(self.upstream) as server, suppress(ConnectionError):
            self._forward(client, server)
        self.connections.remove(client)

    def _forward(self, client, server):
        while True:
            for source in select.select([client, server], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                if source is client and HELD.encode() in data:
                    self.holding.set()
                    self.released.wait()
                if client not in self.silent:
                    (server if source is client else client).sendall(data)


class Deadlines(grpc.GenericRpcHandler):
    """Refuses every call, and notes the seconds that its caller would have waited."""

    def __init__(self):
        self.seconds = []

    def service(self, _):
        return grpc.unary_unary_rpc_method_handler(self._refuse)

    def _refuse(self, _, context):
        self.seconds.append(context.time_remaining())
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")


@contextmanager
def relaying(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield relay
        finally:
            relay.released.set()
            relay.shutdown()


@pytest.fixture
def emulator(monkeypatch):
    """An emulator that keeps HTTP connections open between calls, as Google does."""
    monkeypatch.setattr(BaseHTTPRequestHandler, "protocol_version", "HTTP/1.1")
    with Emulator() as running:
        yield running


@pytest.fixture
def control(emulator):
    control = Control(emulator.rest)
    for name in ("lab-pod-0", HELD):
        control.plant(PROJECT, ZONE, name, "v4-8")
    return control


@pytest.fixture
def relay(emulator):
    with relaying(emulator.grpc) as relay:
        yield relay


@pytest.fixture
def endpoints(emulator, relay):
    rest = emulator.rest
    return Endpoints(tpu_grpc=relay.address, tpu_rest=rest, compute=rest, insecure=True)


@pytest.fixture
def deadlines():
    handler = Deadlines()
    with ThreadPoolExecutor() as pool:
        server = grpc.server(pool, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield Endpoints(tpu_grpc=f"127.0.0.1:{port}", insecure=True), handler.seconds
        server.stop(None).wait()


def scale_keepalive(monkeypatch, factor):
    options = [
        (key, int(value * factor) if key.endswith(("_time_ms", "_timeout_ms")) else value)
        for key, value in api._CHANNEL_OPTIONS
    ]
    monkeypatch.setattr(api, "_CHANNEL_OPTIONS", options)


def get_node(through, timeout, name="lab-pod-0"):
    request = tpu_v2.GetNodeRequest(name=node_path(ref(name)))
    return through.call("get_node", request, ("name", request.name), timeout)


def times_out(call, *args):
    with pytest.raises(CloudError) as caught:
        call(*args)
    return caught.value.fault.kind is FaultKind.TRANSIENT


def test_every_call_has_the_deadline_of_a_create(deadlines, monkeypatch):
    """So a cloud that is quick enough to create a TPU is quick enough to release it."""
    endpoints, seconds = deadlines
    backend = connect(endpoints)
    calls = [
        (backend.create, order()),
        (backend.list_tpus, PROJECT, ZONE),
        (backend.list_queued, PROJECT, ZONE),
        (backend.get_tpu, ref()),
        (backend.get_queued, ref()),
        (backend.get_operation, "operation"),
        (backend.boot_reports, ref()),
        (backend.delete, ref()),
    ]
    monkeypatch.setattr(api, "CALL_DEADLINE", 5 * 3600)
    for call, *args in calls:
        with pytest.raises(CloudError):
            call(*args)
    assert [round(each / 3600) for each in seconds] == [5] * len(calls)


def test_a_create_over_rest_has_a_deadline_too(emulator, monkeypatch):
    monkeypatch.setattr(api, "CALL_DEADLINE", SHORT)
    with relaying(emulator.rest) as relay:
        rest = f"http://{relay.address}"
        backend = connect(Endpoints(tpu_grpc=emulator.grpc, tpu_rest=rest, insecure=True))
        assert times_out(backend.create, order(HELD, **FLEX_START))


def test_a_silent_connection_costs_one_listing(endpoints, control, relay, monkeypatch):
    backend = connect(endpoints)
    before = backend.list_tpus(PROJECT, ZONE)
    relay.go_silent()
    monkeypatch.setattr(http, "_RETRY_FOR", 0)
    with monkeypatch.context() as hurried:
        hurried.setattr(api, "CALL_DEADLINE", SHORT)
        assert times_out(backend.list_tpus, PROJECT, ZONE)
    assert backend.list_tpus(PROJECT, ZONE) == before


def test_rest_keeps_no_connection_that_could_go_silent(emulator):
    with relaying(emulator.rest) as relay:
        rest = f"http://{relay.address}"
        backend = connect(Endpoints(tpu_grpc=emulator.grpc, tpu_rest=rest, insecure=True))
        assert backend.create(order("lab-pod-0", **FLEX_START))
        relay.go_silent()
        assert backend.create(order("lab-pod-4", **FLEX_START))


def test_a_timeout_moves_later_calls_to_a_new_connection_and_spares_one_in_flight(
    endpoints, control, relay, monkeypatch
):
    scale_keepalive(monkeypatch, 100)
    shared = api.Channel(http.Authorizer(endpoints))
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(get_node, shared, LONG, HELD)
        assert relay.holding.wait(LONG)
        (old,) = relay.connections
        assert times_out(get_node, shared, SHORT)
        node = get_node(shared, LONG)
        (new,) = relay.connections - {old}
        relay.released.set()
        assert patient.result().name.endswith(HELD)
    assert get_node(shared, LONG) == node
    wait_for(lambda: relay.connections == {new}, "only the new connection to be left")


def test_keepalive_ends_a_call_on_a_silent_connection(endpoints, control, monkeypatch):
    scale_keepalive(monkeypatch, 1 / 30)
    with pytest.raises(CloudError) as caught:
        get_node(api.Channel(http.Authorizer(endpoints)), LONG, HELD)
    assert caught.value.__cause__.code() is grpc.StatusCode.UNAVAILABLE


@pytest.fixture(params=Api)
def relayed_backend(request, emulator):
    """A backend whose every call passes through the relay that comes with it."""
    with relaying(emulator.grpc if request.param is Api.TPU else emulator.rest) as relay:
        url = f"http://{relay.address}"
        through = Endpoints(tpu_grpc=relay.address, tpu_rest=url, compute=url, insecure=True)
        with closing(real_backends(through)[request.param]) as backend:
            yield backend, relay


def test_closing_leaves_no_connection_and_a_later_call_connects_again(relayed_backend):
    backend, relay = relayed_backend
    for _ in range(2):
        assert backend.get_slice(ref()) is None
        assert relay.connections
        backend.close()
        wait_for(lambda: not relay.connections, "the connection to close")


def test_closing_lets_a_call_in_flight_end_first(relayed_backend, monkeypatch):
    scale_keepalive(monkeypatch, 100)
    backend, relay = relayed_backend
    vm = f"projects/{PROJECT}/zones/{ZONE}/instances/{HELD}"
    found = CloudSlice(ref(HELD), TpuState.READY, "v4-8", {}, created_at=0, parts=(vm,))
    with ThreadPoolExecutor() as pool:
        held = pool.submit(backend.delete, found)
        assert relay.holding.wait(LONG)
        backend.close()
        relay.released.set()
        assert held.exception().fault.kind is FaultKind.NOT_FOUND
    wait_for(lambda: not relay.connections, "the connection to close")


@pytest.mark.parametrize("relayed_backend", [Api.COMPUTE], indirect=True)
def test_a_connection_that_has_been_idle_is_closed_and_replaced(relayed_backend, monkeypatch):
    backend, relay = relayed_backend
    backend.get_slice(ref())
    (old,) = relay.connections
    relay.go_silent()
    monkeypatch.setattr(http, "_IDLE_LIMIT", 0)
    assert backend.get_slice(ref()) is None
    wait_for(lambda: old not in relay.connections, "the idle connection to close")
