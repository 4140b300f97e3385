"""The emulator as Google's own client, a host and the sandbox meet it. All on loopback."""

import base64
import http.client
import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import grpc
import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport

from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.server import Emulator

ZONE = "us-east5-b"
PARENT = f"projects/p/locations/{ZONE}"
NAME = f"{PARENT}/nodes/a"
FLAVOR = {"Metadata-Flavor": "Google"}
PATIENCE = 30


class Hook:
    def __init__(self):
        self.events = queue.Queue()

    def boot(self, host):
        self.events.put(("boot", host))

    def halt(self, host):
        self.events.put(("halt", host))
        raise RuntimeError("a hook's failure must not stop what follows")

    def discard(self, host):
        self.events.put(("discard", host))


@pytest.fixture
def hook():
    return Hook()


@pytest.fixture
def emulator(hook):
    with Emulator(addresses="127.0.1.0/24", hosts=hook) as running:
        Control(running.rest).set_latency(create=0, start=0, stop=0, delete=0, update=0, queue=0)
        yield running


@pytest.fixture
def control(emulator):
    return Control(emulator.rest)


@pytest.fixture
def client(request, emulator):
    if getattr(request, "param", "grpc") == "grpc":
        return tpu_v2.TpuClient(
            transport=TpuGrpcTransport(channel=grpc.insecure_channel(emulator.grpc))
        )
    return tpu_v2.TpuClient(
        transport="rest",
        credentials=AnonymousCredentials(),
        client_options={"api_endpoint": emulator.rest},
    )


both_transports = pytest.mark.parametrize("client", ["grpc", "rest"], indirect=True)


def node(type_="v6e-4", **fields):
    return tpu_v2.Node(accelerator_type=type_, runtime_version="v2-alpha-tpuv6e", **fields)


def create(client, *args, **fields):
    return client.create_node(parent=PARENT, node_id="a", node=node(*args, **fields))


def fetch(address, path, source="127.0.0.1", method="GET", body=None, headers=FLAVOR):
    connection = http.client.HTTPConnection(
        address.removeprefix("http://"), timeout=PATIENCE, source_address=(source, 0)
    )
    with closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def ask(emulator, worker, path, **options):
    source = f"127.0.1.{worker + 1}"
    return fetch(emulator.metadata, f"/computeMetadata/v1/instance/{path}", source, **options)


@both_transports
def test_googles_client_takes_a_node_through_its_life(client):
    disk = {"source_disk": f"projects/p/zones/{ZONE}/disks/d", "mode": "READ_ONLY"}
    operation = create(client, data_disks=[disk])
    created = operation.result(PATIENCE)
    assert operation.metadata.verb == "create"
    assert created.name.split("/")[1].isdecimal()
    assert client.get_node(name=created.name).data_disks[0].mode.name == "READ_ONLY"

    change = tpu_v2.Node(name=created.name, labels={"a": "b"})
    updated = client.update_node(node=change, update_mask={"paths": ["labels"]})
    assert updated.result(PATIENCE).labels == {"a": "b"}
    assert client.stop_node({"name": NAME}).result(PATIENCE).state.name == "STOPPED"
    assert client.start_node({"name": NAME}).result(PATIENCE).state.name == "READY"
    client.delete_node(name=NAME).result(PATIENCE)
    with pytest.raises(exceptions.NotFound):
        client.get_node(name=NAME)


@both_transports
def test_googles_client_queues_pages_and_sees_errors(client, control):
    spec = {"parent": PARENT, "node_id": "q", "node": node()}
    request = {"tpu": {"node_spec": [spec]}, "spot": {}}
    client.create_queued_resource(parent=PARENT, queued_resource_id="q", queued_resource=request)
    assert [q.state.state.name for q in client.list_queued_resources(parent=PARENT)] == ["ACTIVE"]
    control.plant("p", ZONE, "theirs", "v4-8")
    pages = client.list_nodes({"parent": PARENT, "page_size": 1}).pages
    assert [len(page.nodes) for page in pages] == [1, 1]
    assert client.get_accelerator_type(name=f"{PARENT}/acceleratorTypes/v4-8").type_ == "v4-8"

    control.set_capacity(ZONE, 0)
    with pytest.raises(exceptions.ResourceExhausted, match="no more capacity"):
        create(client).result(PATIENCE)
    control.set_quota("p", ZONE, 0)
    with pytest.raises(exceptions.TooManyRequests, match="Quota limit"):
        create(client)


@both_transports
def test_a_listing_carries_metadata_unless_it_is_masked_out(client):
    create(client, metadata={"startup-script": "true"})
    (whole,) = client.list_nodes(parent=PARENT)
    mask = [("x-goog-fieldmask", "nodes.network_endpoints.ip_address")]
    (masked,) = client.list_nodes(parent=PARENT, metadata=mask)
    assert whole.metadata == {"startup-script": "true"}
    assert masked == tpu_v2.Node(network_endpoints=[{"ip_address": "127.0.1.1"}])


def test_a_mask_that_names_no_field_is_refused(client):
    with pytest.raises(exceptions.InvalidArgument):
        client.list_nodes(parent=PARENT, metadata=[("x-goog-fieldmask", "nodes.lables")])


def test_odd_operation_types_trip_googles_client_as_the_real_service_does(client, control):
    create(client)
    control.inject("odd_types")
    with pytest.raises(TypeError):
        client.delete_node(name=NAME).result(PATIENCE)


def test_a_host_boots_with_no_request_arriving_and_is_halted_at_the_end(
    emulator, client, control, hook
):
    control.set_latency(create=0.2)
    create(client, metadata={"startup-script": "true"})
    action, host = hook.events.get(timeout=PATIENCE)
    assert (action, host.tpu, host.address, host.chips) == ("boot", "a", "127.0.1.1", 4)
    assert host.metadata == {"startup-script": "true"}
    emulator.close()
    assert list(hook.events.queue) == [("halt", host), ("discard", host)]


def test_each_host_sees_its_own_metadata(emulator, client):
    create(client, "v6e-16", metadata={"greeting": "héllo"}).result(PATIENCE)
    assert [ask(emulator, n, "attributes/agent-worker-number")[1] for n in range(4)] == list("0123")
    attributes = json.loads(ask(emulator, 2, "attributes/?recursive=true")[1])
    assert attributes["greeting"] == "héllo"
    assert {"WORKER_ID: '2'", "HOST_BOUNDS: '2,2,1'"} <= set(attributes["tpu-env"].splitlines())
    peers = [peer.split(":")[2] for peer in attributes["worker-network-endpoints"].split(",")]
    assert peers == [f"127.0.1.{n}" for n in (1, 2, 3, 4)]
    assert ask(emulator, 0, "attributes/absent")[0] == 404
    assert ask(emulator, 0, "hostname", headers={})[0] == 403
    assert ask(emulator, 9, "hostname")[0] == 403


def test_a_guest_attribute_reaches_the_api_in_its_workers_place(emulator, client):
    create(client, "v6e-16").result(PATIENCE)
    assert ask(emulator, 1, "guest-attributes/ns/key", method="PUT", body="value")[0] == 200
    reply = client.get_guest_attributes({"name": NAME, "query_path": "ns/"})
    values = [[item.value for item in each.query_value.items] for each in reply.guest_attributes]
    assert values == [[], ["value"], [], []]


def test_a_waiting_host_hears_of_its_preemption_before_it_goes(emulator, client, control):
    create(client).result(PATIENCE)
    _, before, headers = ask(emulator, 0, "preempted?wait_for_change=true&timeout_sec=0.05")
    watch = f"preempted?wait_for_change=true&last_etag={headers['ETag']}"
    with ThreadPoolExecutor() as pool:
        notice = pool.submit(ask, emulator, 0, watch)
        assert wait([notice], 0.1).not_done
        control.preempt("a", notice=3600)
        assert (before, notice.result(PATIENCE)[1]) == ("FALSE", "TRUE")
    assert control.tpus()[0]["state"] == "READY"


def test_a_secret_is_given_to_a_hosts_token_only(emulator, client, control):
    create(client).result(PATIENCE)
    for data in (b"old", b"\xff\x00new"):
        control.add_secret("projects/p/secrets/munge", data)
    token = json.loads(ask(emulator, 0, "service-accounts/default/token")[1])["access_token"]
    path = "/v1/projects/p/secrets/munge/versions/latest:access"
    bearer = {"Authorization": f"Bearer {token}"}
    reply = json.loads(fetch(emulator.rest, path, headers=bearer)[1])
    assert base64.b64decode(reply["payload"]["data"]) == b"\xff\x00new"
    assert fetch(emulator.rest, path.replace("latest", "3"), headers=bearer)[0] == 404
    assert fetch(emulator.rest, path)[0] == 401


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("preempt", {"tpu": "absent"}, "no TPU named absent"),
        ("preempt", {}, "missing a required argument"),
        ("inject", {"fault": "gremlins"}, "gremlins"),
        ("inject", {"fault": "denied", "method": "CreateNod"}, "CreateNod"),
        ("set_latency", {"create": -1}, "create"),
        ("set_latency", {"crate": 1}, "crate"),
        ("set_capacity", {"zone": ZONE, "chips": "many"}, "Expected"),
        ("_named", {"tpu": "a"}, "not found"),
    ],
)
def test_a_mistaken_control_says_why(control, name, arguments, cause):
    with pytest.raises(Error, match=cause):
        control.post(name, arguments)


def test_it_runs_as_a_process_until_it_is_terminated():
    command = [sys.executable, "-m", "slurm_tpu.sandbox.emulator", "--latency", "create=3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            control = Control(json.loads(process.stdout.readline())["rest"])
            control.plant("p", ZONE, "theirs", "v4-16")
            assert len(control.tpus()[0]["addresses"]) == 2
        finally:
            process.terminate()
    assert process.returncode == 0
