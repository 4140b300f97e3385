"""`endpoints.proxy`, with a proxy on loopback in front of the emulator and of token servers."""

import base64
import json
import logging
import os
import ssl
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from functools import partial
from ipaddress import ip_address
from urllib.parse import quote

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError
from google.longrunning.operations_pb2 import Operation

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.connect import connect
from slurm_tpu.cloud.http import is_metadata_server
from slurm_tpu.config.model import Endpoints, Tier
from slurm_tpu.core.model.cloud import FaultKind
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.runtime import Response, WebServer
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.support.orders import PROJECT, ZONE, order, ref
from tests.support.proxy import running_proxy

OVER_GRPC = order("lab-pod-0")
OVER_REST = order("lab-pod-4", kind=Tier.FLEX_START, queued=True, max_wait=60)
PASSWORD = "hunter2@:/%é€"


@pytest.fixture(autouse=True)
def search(mocker):
    """Google's search for credentials, which would ask the cloud's metadata address."""
    mocker.patch.dict(os.environ)  # `connect` sets variables for gRPC
    return mocker.patch("google.auth.default", side_effect=DefaultCredentialsError("none found"))


@pytest.fixture
def proxy():
    with running_proxy() as running:
        yield running


@pytest.fixture
def emulator():
    with Emulator() as running:
        yield running


def to_emulator(emulator, proxy_url):
    apis = {"tpu_grpc": emulator.grpc, "tpu_rest": emulator.rest, "compute": emulator.rest}
    return connect(Endpoints(**apis, insecure=True, proxy=proxy_url))


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("written", "login"),
    [
        ("", None),
        ("ann@", basic("ann:")),
        (f"ann:{quote(PASSWORD, '')}@", basic(f"ann:{PASSWORD}")),
    ],
)
def test_grpc_and_rest_go_through_the_proxy(emulator, proxy, written, login):
    proxy.login = login
    backend = to_emulator(emulator, f"http://{written}{proxy.address}")
    backend.create(OVER_GRPC)
    assert backend.get_tpu(ref())
    assert proxy.passed == {emulator.grpc}
    backend.create(OVER_REST)
    assert proxy.passed == {emulator.grpc, emulator.rest.removeprefix("http://")}


def test_a_refused_login_is_named_and_the_password_is_not(emulator, proxy, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    proxy.login = basic("ann:another")
    backend = to_emulator(emulator, f"http://ann:hunter2@{proxy.address}")
    told = ""
    for wanted in (OVER_GRPC, OVER_REST):
        with pytest.raises(CloudError, match="407") as caught:
            backend.create(wanted)
        told += "".join(traceback.format_exception(caught.value))
    told += caplog.text + "".join(capfd.readouterr())
    assert "hunter2" not in told
    assert basic("ann:hunter2").split()[1] not in told
    assert Control(emulator.rest).calls() == []


def test_nothing_goes_around_a_proxy_that_is_down(emulator, monkeypatch):
    monkeypatch.setattr("slurm_tpu.cloud.http._RETRY_FOR", 0)
    with running_proxy() as proxy:
        backend = to_emulator(emulator, f"http://ann:hunter2@{proxy.address}")
    for call in (partial(backend.list_tpus, PROJECT, ZONE), partial(backend.create, OVER_REST)):
        with pytest.raises(CloudError) as caught:
            call()
        assert caught.value.fault.kind is FaultKind.TRANSIENT
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert Control(emulator.rest).calls() == []


class Fetched(Credentials):
    """Fetches its token with the transport that it is handed, as Google's credentials do."""

    def __init__(self, url):
        super().__init__()
        self.url = url

    def refresh(self, request):
        self.token = request(self.url).data.decode()


@pytest.fixture
def tokens(search):
    """The address of the server that our credentials come from."""
    with closing(WebServer("127.0.0.1", 0, lambda _: Response(200, b"fetched"))) as server:
        address = f"127.0.0.1:{server.port}"
        search.side_effect = lambda **_: (Fetched(f"http://{address}/token"), PROJECT)
        yield address


@pytest.fixture
def identity(tmp_path, monkeypatch):
    """A file with a key and a certificate for loopback, which gRPC and requests now trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(2000, 1, 1), datetime(2999, 1, 1)
    )
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    signed = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    chain, path = signed.public_bytes(pem), tmp_path / "identity.pem"
    path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain) + chain)
    trusting = partial(grpc.ssl_channel_credentials, root_certificates=chain)
    monkeypatch.setattr(grpc, "ssl_channel_credentials", trusting)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(path))
    return path


@pytest.fixture
def grpc_echo(identity):
    """The address of a TLS server that names each operation after the caller's token."""

    def create(request, context):
        token = dict(context.invocation_metadata())["authorization"]
        return Operation(name=token).SerializeToString()

    pem = identity.read_bytes()
    methods = {"CreateNode": grpc.unary_unary_rpc_method_handler(create)}
    service = grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


@pytest.fixture
def rest_echo(identity):
    """The same, for REST."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity)

    class TlsServer(WebServer):
        def get_request(self):
            connection, source = super().get_request()
            return tls.wrap_socket(connection, server_side=True), source

    def echo(request):
        return Response(200, json.dumps({"name": request.headers["Authorization"]}).encode())

    with closing(TlsServer("127.0.0.1", 0, echo)) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.fixture(params=["grpc", "rest"])
def create(request, grpc_echo, rest_echo):
    """Makes one call with credentials, and returns the address that it was for."""

    def call(proxy_url):
        apis = {"tpu_grpc": grpc_echo, "tpu_rest": f"https://{rest_echo}"}
        backend = connect(Endpoints(**apis, proxy=proxy_url))
        over_grpc = request.param == "grpc"
        assert backend.create(OVER_GRPC if over_grpc else OVER_REST) == "Bearer fetched"
        return grpc_echo if over_grpc else rest_echo

    return call


def test_the_token_is_fetched_through_the_proxy(create, proxy, tokens):
    proxy.login = basic("ann:hunter2")
    api = create(f"http://ann:hunter2@{proxy.address}")
    assert proxy.passed == {api, tokens}


def test_a_token_from_the_metadata_server_is_not(create, proxy, tokens, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", tokens)
    api = create(f"http://{proxy.address}")
    assert proxy.passed == {api}


def test_with_no_proxy_the_calls_are_direct(create, tokens, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    assert create("")


def test_the_config_outranks_a_shells_variables(create, proxy, tokens, monkeypatch):
    """So that `check` takes the route that slurmctld's programs take."""
    with running_proxy() as other:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://{other.address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        api = create(f"http://{proxy.address}")
    assert (proxy.passed, other.passed) == ({api, tokens}, set())


def test_the_search_for_credentials_goes_through_the_proxy(proxy, tokens, rest_echo, search):
    """Federated credentials fetch a token as they are found."""

    def find(scopes, request):
        found = Fetched(f"http://{tokens}/token")
        found.refresh(request)
        return found, PROJECT

    search.side_effect = find
    endpoints = Endpoints(tpu_rest=f"https://{rest_echo}", proxy=f"http://{proxy.address}")
    connect(endpoints).create(OVER_REST)
    assert proxy.passed == {rest_echo, tokens}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("metadata.google.internal", True),
        ("Metadata.Google.Internal.:80", True),
        ("169.254.0.1", True),
        ("[fe80::1]", True),
        ("oauth2.googleapis.com", False),
        ("metadata.example.com", False),
        ("192.0.2.1", False),
    ],
)
def test_a_metadata_server_is_known_by_its_url(host, expected):
    assert is_metadata_server(f"http://{host}/token") is expected
