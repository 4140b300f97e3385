"""A cloud that is slow, and a connection that stops answering without being closed."""

import select
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from google.cloud import tpu_v2

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.connect import connect
from slurm_tpu.cloud.tpu import api, channel
from slurm_tpu.cloud.tpu.orders import node_path
from slurm_tpu.config.model import Endpoints, Tier
from slurm_tpu.core.values.cloud import FaultKind
from slurm_tpu.sandbox.emulator.client import Control
from slurm_tpu.sandbox.emulator.server import Emulator
from slurm_tpu.sandbox.namespace import wait_for
from tests.support.orders import PROJECT, ZONE, order, ref

SHORT, LONG = 0.3, 60
FLEX_START = {"kind": Tier.FLEX_START, "queued": True, "max_wait": 60}  # is sent over REST


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to and from a server, as a NAT gateway does until it forgets a connection."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.upstream = ("127.0.0.1", int(server.rpartition(":")[2]))
        self.connections, self.silent = set(), set()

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
                if client not in self.silent:
                    (server if source is client else client).sendall(data)


@contextmanager
def relaying(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield relay
        finally:
            relay.shutdown()


@pytest.fixture
def emulator():
    with Emulator() as running:
        yield running


@pytest.fixture
def control(emulator):
    control = Control(emulator.rest)
    control.plant(PROJECT, ZONE, "lab-pod-0", "v4-8")
    return control


@pytest.fixture
def relay(emulator):
    with relaying(emulator.grpc) as relay:
        yield relay


@pytest.fixture
def endpoints(emulator, relay):
    rest = emulator.rest
    return Endpoints(tpu_grpc=relay.address, tpu_rest=rest, compute=rest, insecure=True)


def get_node(through, timeout):
    request = tpu_v2.GetNodeRequest(name=node_path(ref()))
    return through.call("get_node", request, ("name", request.name), timeout)


def times_out(call, *args):
    with pytest.raises(CloudError) as caught:
        call(*args)
    return caught.value.fault.kind is FaultKind.TRANSIENT


def test_every_call_has_the_deadline_of_a_create(endpoints, control, monkeypatch):
    """So a cloud that is quick enough to create a TPU is quick enough to release it."""
    backend = connect(endpoints)
    operation = backend.create(order("lab-pod-4"))
    calls = [
        (backend.create, order("lab-pod-8")),
        (backend.create, order("lab-pod-12", **FLEX_START)),
        (backend.list_tpus, PROJECT, ZONE),
        (backend.list_queued, PROJECT, ZONE),
        (backend.get_tpu, ref()),
        (backend.get_queued, ref()),
        (backend.get_operation, operation),
        (backend.boot_reports, ref()),
        (backend.delete, ref()),
    ]
    monkeypatch.setattr(api, "CALL_DEADLINE", SHORT)
    monkeypatch.setattr(api.TpuApi._read.retry, "stop", lambda _: True)
    control.set_call_delay(2.5)
    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(pool.map(lambda call: times_out(*call), calls))


def test_a_silent_connection_costs_one_listing(endpoints, control, relay, monkeypatch):
    backend = connect(endpoints)
    before = backend.list_tpus(PROJECT, ZONE)
    relay.go_silent()
    monkeypatch.setattr(api.TpuApi._read.retry, "stop", lambda _: True)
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


def test_a_call_in_flight_survives_the_timeout_of_another(endpoints, control, relay):
    shared = channel.Link(endpoints)
    control.set_call_delay(2)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(get_node, shared, LONG)
        wait_for(lambda: relay.connections, "a connection")
        (old,) = relay.connections
        assert times_out(get_node, shared, SHORT)
        assert get_node(shared, LONG) == patient.result()
    wait_for(lambda: old not in relay.connections, "the old connection to close")
    assert len(relay.connections) == 1


def test_a_silent_connection_is_left_though_a_call_still_waits_on_it(endpoints, control, relay):
    shared = channel.Link(endpoints)
    node = get_node(shared, LONG)
    relay.go_silent()
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(times_out, get_node, shared, 2)
        assert times_out(get_node, shared, SHORT)
        assert get_node(shared, LONG) == node
        (new,) = relay.connections - relay.silent
        assert stuck.result()
    assert get_node(shared, LONG) == node
    wait_for(lambda: relay.connections == {new}, "only the new connection to be left")


def test_keepalive_ends_a_call_on_a_silent_connection(endpoints, control, relay, monkeypatch):
    quick = [
        (key, value // 30 if key.endswith(("_time_ms", "_timeout_ms")) else value)
        for key, value in channel._CHANNEL_OPTIONS
    ]
    monkeypatch.setattr(channel, "_CHANNEL_OPTIONS", quick)
    shared = channel.Link(endpoints)
    node = get_node(shared, LONG)
    time.sleep(SHORT)  # for the pings that gRPC sends after a reply to be answered
    relay.go_silent()
    with pytest.raises(CloudError) as caught:
        get_node(shared, 20)
    assert caught.value.__cause__.code().name == "UNAVAILABLE"
    # gRPC may yet give the next call to the connection that it is closing, so ask as a read does.
    assert api._retried(get_node)(shared, LONG) == node
