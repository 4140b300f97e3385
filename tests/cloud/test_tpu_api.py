"""What only the real backend does: retries, credentials, and reading Google's messages."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import requests
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.cloud import tpu_v2
from msgspec.structs import replace

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.cloud.tpu import replies
from slurm_tpu.cloud.tpu.backend import QueueState
from slurm_tpu.config.model import Endpoints, Reservation, Tier
from slurm_tpu.core.model.cloud import FaultKind, Ref, TpuState
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.runtime import Response, WebServer
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.support.orders import PROJECT, ZONE, order, ref

QUEUED = {"queued": True, "max_wait": 60}
FLEX_START = order(kind=Tier.FLEX_START, **QUEUED)
NODE_NAME = f"projects/123/locations/{ZONE}/nodes/lab-pod-0"


def endpoints(grpc, rest, insecure=True):
    return Endpoints(tpu_grpc=grpc, tpu_rest=rest, compute=rest, insecure=insecure)


@pytest.fixture(autouse=True)
def search(mocker):
    """Google's search for credentials, which would ask the cloud's metadata address."""
    return mocker.patch("google.auth.default", side_effect=DefaultCredentialsError("none found"))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def emulator():
    with Emulator() as running:
        yield running


@pytest.fixture
def backend(emulator):
    return connect(endpoints(emulator.grpc, emulator.rest))


@pytest.fixture
def compute(emulator):
    return connect_compute(endpoints(emulator.grpc, emulator.rest))


@pytest.fixture
def control(emulator):
    return Control(emulator.rest)


def refusal(call, *args):
    with pytest.raises(CloudError) as caught:
        call(*args)
    return caught.value.fault


def test_a_read_outlasts_a_transient_fault(backend, compute, control):
    control.plant(PROJECT, ZONE, "lab-pod-0", "v4-8")
    control.add_reservation(PROJECT, ZONE, "big", 8)
    control.inject("unavailable", "ListNodes")
    control.inject("internal", "GetReservation")
    assert len(backend.list_tpus(PROJECT, ZONE).items) == 1
    assert compute.reservation(PROJECT, ZONE, "big").chips == 8


def test_a_read_gives_up_in_an_outage_and_works_after_it(backend, control):
    control.set_outage(True)
    assert refusal(backend.get_tpu, ref()).kind is FaultKind.TRANSIENT
    assert len(control.calls()) < 12
    control.set_outage(False)
    assert backend.get_tpu(ref()) is None


def test_a_server_that_refuses_field_masks_is_still_read(backend, control, monkeypatch):
    monkeypatch.setattr(replies, "NODE_FIELDS", (*replies.NODE_FIELDS, "unheard_of"))
    control.plant(PROJECT, ZONE, "lab-pod-0", "v4-8")
    (listed,) = backend.list_tpus(PROJECT, ZONE).items
    assert (listed.ref, backend.get_tpu(ref())) == (ref(), listed)
    assert backend.get_tpu(ref("absent")) is None


def test_a_rate_limit_is_not_retried(backend, control):
    control.inject("rate_limit")
    assert refusal(backend.list_tpus, PROJECT, ZONE).kind is FaultKind.RATE_LIMIT


def test_a_server_that_is_not_there_is_a_transient_fault():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        backend = connect(endpoints(address, f"http://{address}"))
        assert refusal(backend.create, order()).kind is FaultKind.TRANSIENT
        assert refusal(backend.create, FLEX_START).kind is FaultKind.TRANSIENT


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (200, b"<html>", FaultKind.TRANSIENT),
        (200, b"{}", FaultKind.TRANSIENT),
        (502, b"<html>Bad gateway", FaultKind.TRANSIENT),
        (403, b'{"error": {"message": "Required permission"}}', FaultKind.PERMISSION),
        (409, b'{"error": {"message": "later", "status": "ABORTED"}}', FaultKind.TRANSIENT),
    ],
)
def test_any_rest_reply_is_sorted(status, body, kind):
    with closing(WebServer("127.0.0.1", 0, lambda request: Response(status, body))) as server:
        address = f"127.0.0.1:{server.port}"
        backend = connect(endpoints(address, f"http://{address}"))
        assert refusal(backend.create, FLEX_START).kind is kind


def test_insecure_looks_for_no_credentials(backend, control, search):
    backend.create(order("plain"))
    backend.create(FLEX_START)
    assert [call["code"] for call in control.calls()] == ["OK", "OK"]
    search.assert_not_called()


def test_missing_credentials_say_what_to_do_and_nothing_is_sent(emulator, control, search):
    backend = connect(endpoints(emulator.grpc, emulator.rest, insecure=False))
    for wanted in (order(), FLEX_START):
        fault = refusal(backend.create, wanted)
        assert fault.kind is FaultKind.PERMISSION
        assert "application_default_credentials.json" in fault.message
    assert control.calls() == []
    search.assert_called_once()


class Token(Credentials):
    def __init__(self, failure=None):
        super().__init__()
        self.failure = failure

    def refresh(self, request):
        if self.failure:
            raise self.failure
        self.token = "secret"


def test_rest_sends_the_token_and_grpc_never_sends_it_in_the_clear(emulator, control, search):
    search.side_effect = lambda **_: (Token(), PROJECT)

    def echo(request):
        return Response(200, json.dumps({"name": request.headers["Authorization"]}).encode())

    with closing(WebServer("127.0.0.1", 0, echo)) as server:
        backend = connect(endpoints(emulator.grpc, f"http://127.0.0.1:{server.port}", False))
        assert backend.create(FLEX_START) == "Bearer secret"
    assert refusal(backend.create, order()).kind is FaultKind.TRANSIENT
    assert control.calls() == []


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (RefreshError("account disabled"), FaultKind.PERMISSION),
        (RefreshError("try later", retryable=True), FaultKind.TRANSIENT),
        (TransportError("no route"), FaultKind.TRANSIENT),
    ],
)
def test_a_token_that_cannot_be_renewed_is_sorted(emulator, search, failure, kind):
    search.side_effect = lambda **_: (Token(failure), PROJECT)
    backend = connect(endpoints(emulator.grpc, emulator.rest, insecure=False))
    assert refusal(backend.create, FLEX_START).kind is kind


@pytest.mark.parametrize("entry", [{}, QUEUED, {"kind": Tier.FLEX_START, **QUEUED}])
def test_the_metadata_arrives_whole(backend, emulator, control, entry):
    control.set_latency(queue=0)
    metadata = {"startup-script": "echo 'héllo \U0001f600'\n" * 1000, "empty": ""}
    backend.create(replace(order(**entry), metadata=metadata))
    url = f"{emulator.rest}/v2/projects/{PROJECT}/locations/{ZONE}/nodes/lab-pod-0"
    assert requests.get(url, timeout=30).json()["metadata"] == metadata


def test_a_calendar_mode_request_is_granted_and_then_read_over_grpc(backend, compute, control):
    control.set_latency(queue=0)
    control.add_reservation(PROJECT, ZONE, "big", 16, calendar=True)
    big = Reservation(project=PROJECT, name="big")
    backend.create(order(kind=Tier.RESERVATION, reservation=big, calendar=True, **QUEUED))
    assert backend.get_queued(ref()).fault is None
    assert compute.reservation(PROJECT, ZONE, "big").chips_in_use == 16


def test_metadata_that_is_not_unicode_is_invalid(backend):
    wanted = replace(order(), metadata={"startup-script": "\udcff"})
    assert refusal(backend.create, wanted).kind is FaultKind.INVALID


def test_a_family_that_the_client_does_not_know_is_invalid(backend):
    wanted = order(by_topology=True)
    accelerator = replace(wanted.nodeset.accelerator, generation="v9")
    wanted = replace(wanted, nodeset=replace(wanted.nodeset, accelerator=accelerator))
    assert refusal(backend.create, wanted).kind is FaultKind.INVALID


def test_google_is_not_imported_to_build_and_close_the_backends():
    code = """
import sys
from slurm_tpu.cli.wiring import real_backends
from slurm_tpu.config.model import Endpoints
for backend in real_backends(Endpoints(tpu_grpc="127.0.0.1:1", insecure=True)).values():
    backend.close()
print({"grpc", "google.auth", "requests"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_host_with_several_nics_has_one_address():
    node = tpu_v2.Node(
        name=NODE_NAME,
        network_configs=[{"network": "a"}, {"network": "b"}],
        network_endpoints=[{"ip_address": ip} for ip in ("a0", "b0", "a1", "b1")],
    )
    tpu = replies.to_tpu(PROJECT, tpu_v2.Node.pb(node))
    assert (tpu.ref, tpu.addresses) == (Ref(PROJECT, ZONE, "lab-pod-0"), ("a0", "a1"))


def test_addresses_are_all_there_or_none():
    node = tpu_v2.Node(name=NODE_NAME, network_endpoints=[{"ip_address": "a0"}, {}])
    assert replies.to_tpu(PROJECT, tpu_v2.Node.pb(node)).addresses == ()


def test_only_an_unset_or_future_state_is_unknown():
    def state(number):
        return replies.to_tpu(PROJECT, tpu_v2.Node.pb()(name=NODE_NAME, state=number)).state

    unknown = [n for n in (*map(int, tpu_v2.Node.State), 99) if state(n) is TpuState.UNKNOWN]
    assert unknown == [0, 99]


def test_another_owners_bare_queued_resource_does_not_break_a_listing():
    queued = replies.to_queued(PROJECT, tpu_v2.QueuedResource.pb()(name=NODE_NAME))
    assert (queued.state, queued.labels, queued.fault) == (QueueState.UNKNOWN, {}, None)
