"""What `check` says of the images, paths and resources that a boot needs."""

import json
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from google.oauth2.credentials import Credentials

from slurm_tpu.checks.boot import check_paths, check_resources
from slurm_tpu.checks.images import VERSION_LABEL, Slurmctld, check_images
from slurm_tpu.cloud import lookups
from slurm_tpu.cloud.http import Authorizer, RestClient
from slurm_tpu.cloud.registry import Reference, read_image
from slurm_tpu.config.load import parse_config
from tests.config.builders import HOME, text_of
from tests.support.proxy import running_proxy

UNKNOWN_MANIFEST = (404, {"errors": [{"code": "MANIFEST_UNKNOWN"}]})
AMD64, ARM64 = ({"os": "linux", "architecture": name} for name in ("amd64", "arm64"))
OWN_TOKEN = "Bearer the-controllers"
# The APIs at these addresses are never called.
INSECURE = {"insecure": True, "tpu_grpc": "127.0.0.1:1", "compute": "http://127.0.0.1:1"}


class Server(ThreadingHTTPServer):
    """Gives the status and the body that `replies` has for a path, and notes each login."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.replies, self.otherwise, self.logins = {}, UNKNOWN_MANIFEST, set()
        self.wants_token = False

    def push(self, name, platform=AMD64, labels=None, tag="1"):
        self.replies |= {
            f"/v2/{name}/manifests/{tag}": (200, {"config": {"digest": f"sha256:{name}"}}),
            f"/v2/{name}/blobs/sha256:{name}": (200, platform | {"config": {"Labels": labels}}),
        }
        return f"{self.address}/{name}:{tag}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path, login = self.server, urlsplit(self.path).path, self.headers["Authorization"]
        server.logins.add(login)
        status, body = server.replies.get(path, server.otherwise)
        if server.wants_token and login != "Bearer anyones":
            status, body = (200, {"token": "anyones"}) if path == "/token" else (401, {})
        content = json.dumps(body).encode()
        self.send_response(status)
        if server.wants_token:
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{server.address}/token"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def credentials(mocker):
    mocker.patch.object(Authorizer, "credentials", return_value=Credentials("the-controllers"))


def levels(findings):
    return [each.level.value for each in findings]


def about_images(image, slurm=None, endpoints=None, **pod):
    top = {"endpoints": endpoints or INSECURE}
    config = parse_config(text_of(top, docker_image=image, **pod))
    read = partial(read_image, authorizer=Authorizer(config.endpoints))
    return list(check_images(config, slurm, read))


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("python", ("registry-1.docker.io", "library/python", "latest")),
        ("docker.io/ann/lab:2", ("registry-1.docker.io", "ann/lab", "2")),
        ("box:5000/a/b", ("box:5000", "a/b", "latest")),
        ("us-docker.pkg.dev/p/r/w:1@sha256:0f", ("us-docker.pkg.dev", "p/r/w", "sha256:0f")),
    ],
)
def test_a_name_is_split_as_docker_does(image, parts):
    assert Reference.parse(image) == parts


@pytest.mark.parametrize("host", ["gcr.io.example.test", "docker.pkg.dev:8443", "xgcr.io"])
def test_a_name_that_resembles_googles_is_not_googles(host):
    assert not Reference.parse(f"{host}/a").is_googles


@pytest.mark.parametrize("wants_token", [False, True])
def test_a_misspelt_image_is_an_error_for_a_service_too(server, wants_token):
    image, server.wants_token = server.push("worker"), wants_token
    assert levels(about_images(image)) == ["ok"]
    assert levels(about_images(f"{image}0")) == ["error"]
    services = [{"name": "side", "image": f"{server.address}/sied:1"}]
    there, missing = about_images(image, services=services)
    assert (there.level, missing.level, "sied:1" in missing.message) == ("ok", "error", True)


@pytest.mark.parametrize("reply", [(404, "a proxy's page"), (403, {}), (503, {}), (200, "text")])
def test_an_unclear_answer_is_neither_an_error_nor_a_pass(server, reply):
    server.otherwise = reply
    assert levels(about_images(f"{server.address}/worker")) == ["warning"]


def test_a_registry_that_does_not_answer_is_a_warning():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert levels(about_images(f"127.0.0.1:{closed.getsockname()[1]}/worker")) == ["warning"]


def test_a_login_that_hosts_cannot_have_is_an_error(server):
    server.otherwise, image = (401, {}), f"{server.address}/worker"
    assert levels(about_images(image)) == ["error"]
    assert levels(about_images(image, api="compute", boot_image="mine")) == ["warning"]


def test_only_googles_registries_get_the_controllers_credentials(server, mocker, tmp_path):
    (tmp_path / "netrc").write_text("default login ann password hunter2")
    mocker.patch.dict("os.environ", NETRC=str(tmp_path / "netrc"))
    about_images(image := server.push("worker"))
    assert server.logins == {None}
    mocker.patch.object(Reference, "is_googles", True)
    about_images(image)
    assert server.logins == {None, OWN_TOKEN}


@pytest.mark.parametrize("status", [401, 403])
def test_a_controller_without_the_reader_role_is_told_the_role(server, mocker, status):
    mocker.patch.object(Reference, "is_googles", True)
    server.otherwise = (status, {})
    (finding,) = about_images(f"{server.address}/worker")
    assert (finding.level, "roles/artifactregistry.reader" in finding.fix) == ("warning", True)


@pytest.mark.parametrize("is_googles", [False, True])
def test_a_registry_is_asked_through_the_proxy(server, mocker, is_googles):
    mocker.patch.object(Reference, "is_googles", is_googles)
    with running_proxy() as proxy:
        endpoints = INSECURE | {"proxy": f"http://{proxy.address}"}
        assert levels(about_images(server.push("worker"), endpoints=endpoints)) == ["ok"]
    assert proxy.passed == {server.address}


def test_an_image_for_another_processor_is_an_error(server):
    assert levels(about_images(server.push("laptop", ARM64))) == ["error"]
    server.push("both", tag="sha256:x86")
    variants = [{"digest": "sha256:arm", "platform": ARM64}]
    for expected in ("error", "ok"):
        server.replies["/v2/both/manifests/latest"] = (200, {"manifests": variants})
        assert levels(about_images(f"{server.address}/both")) == [expected]
        variants = [*variants, {"digest": "sha256:x86", "platform": AMD64}]


@pytest.mark.parametrize(
    ("slurmd", "controller", "remarks"),
    [
        ("24.11.9", (24, 11), []),
        ("25.05.0", (24, 11), ["error"]),
        ("22.05.8", (23, 11), ["note"]),
        ("22.05.8", (24, 5), ["error"]),
        ("23.02.1", (24, 11), ["note"]),
        ("23.11.1", (25, 11), ["error"]),
        ("24.05.1", (25, 11), ["note"]),
        ("24.05.1", (26, 5), ["error"]),
        ("24.11.5", (26, 5), ["note"]),
        ("24.11.5", None, []),
    ],
)
def test_the_images_slurm_must_suit_the_controllers(server, slurmd, controller, remarks):
    image = server.push("worker", labels={VERSION_LABEL: slurmd})
    assert levels(about_images(image, controller and Slurmctld(controller))) == ["ok", *remarks]


def test_blocks_and_job_images_need_more_of_the_images_slurm(server):
    image = server.push("worker", labels={VERSION_LABEL: "24.05.1"})
    plain, with_blocks = Slurmctld((25, 11)), Slurmctld((25, 11), has_blocks=True)
    assert levels(about_images(image, plain)) == ["ok", "note"]
    assert levels(about_images(image, with_blocks)) == ["ok", "error"]
    assert levels(about_images(image, plain, job_images=["box:5000/"])) == ["ok", "error"]


@pytest.mark.parametrize(
    ("path", "pod", "expected"),
    [
        ("/home/munge.key", {"network_storage": [HOME]}, []),
        ("/mnt/disks/keys/munge.key", {"data_disks": ["keys"]}, []),
        ("/homes/munge.key", {"network_storage": [HOME]}, ["error"]),
        ("/etc/munge/munge.key", {}, ["error"]),
        ("/in/key", {"container": {"mounts": ["/var/keys:/in"]}}, ["error"]),
        ("/etc/munge/munge.key", {"api": "compute", "boot_image": "mine"}, ["note"]),
    ],
)
def test_a_key_file_must_be_where_a_host_can_have_it(path, pod, expected):
    config = parse_config(text_of({"auth": {"munge_key_file": path}}, **pod))
    assert levels(check_paths(config)) == expected


def test_check_offline_fails_for_a_slurm_key_on_no_mount(cli, saved):
    path = saved(text_of({"auth": {"slurm_key_file": "/etc/slurm/slurm.key"}}))
    assert cli("check", "--offline", "--config", path).status == 1


@pytest.mark.parametrize(
    ("source", "expected"), [("/home/a", []), ("/dev/fuse", []), ("/hoem/a", ["warning"])]
)
def test_a_mount_of_a_folder_that_hosts_lack_is_a_warning(source, expected):
    pod = {"network_storage": [HOME], "container": {"mounts": [f"{source}:/in"]}}
    assert levels(check_paths(parse_config(text_of({"auth": {}}, **pod)))) == expected


NAMED = {
    "subnetwork": "tpus",
    "network": "lab",
    "egress": "private_google_access",
    "data_disks": ["corpus"],
    "network_storage": [{"remote_mount": "gs://sets", "local_mount": "/sets"}],
}
SECRET = "/v1/projects/mine/secrets/munge/versions/latest"
SUBNETWORK = "/compute/v1/projects/mine/regions/us-east5/subnetworks/tpus"
ACCOUNT = "/iam/projects/mine/serviceAccounts/slurm-worker@mine.iam.gserviceaccount.com"
BUCKET = "/storage/b/sets"
EXISTING = {
    SECRET: {"state": "ENABLED"},
    SUBNETWORK: {"network": "https://x/global/networks/lab", "privateIpGoogleAccess": True},
    ACCOUNT: {},
    BUCKET: {},
    "/compute/v1/projects/mine/zones/us-east5-b/disks/corpus": {},
}


def refusal(status):
    return status, {"error": {"code": status, "message": "Google's words"}}


@pytest.fixture
def remarks(server, monkeypatch):
    """Gives the findings that are not ok, in a cloud where all exists but for those replies."""
    root = f"http://{server.address}"
    monkeypatch.setattr(lookups, "_IAM", f"{root}/iam")
    monkeypatch.setattr(lookups, "_STORAGE", f"{root}/storage")
    monkeypatch.setattr("slurm_tpu.cloud.http._RETRY_FOR", 0)
    endpoints = INSECURE | {"compute": root, "secret_manager": root}

    def check(replies, pod=NAMED):
        server.replies = {path: (200, body) for path, body in EXISTING.items()} | replies
        server.otherwise = refusal(404)
        top = {"auth": {"munge_key_secret": "munge"}, "endpoints": endpoints}
        config = parse_config(text_of(top, **pod))
        connect = partial(RestClient, Authorizer(config.endpoints))
        found = check_resources(config, lookups.Lookups(config.endpoints, connect))
        return [each for each in found if each.level != "ok"]

    return check


def test_resources_that_exist_pass(remarks):
    assert remarks({}) == []


@pytest.mark.parametrize("path", EXISTING)
def test_a_missing_resource_is_an_error_and_an_unread_one_is_not(remarks, path):
    (missing,) = remarks({path: refusal(404)})
    assert (missing.level, path.rpartition("/")[2] in missing.message) == ("error", True)
    assert levels(remarks({path: refusal(403)})) == ["note" if path == BUCKET else "warning"]
    assert levels(remarks({path: (404, "a proxy's page")})) == ["warning"]


def test_a_project_without_the_default_network_is_an_error(remarks):
    (finding,) = remarks({}, pod={})
    assert (finding.level, "networks/default" in finding.message) == ("error", True)


@pytest.mark.parametrize(
    ("path", "change", "level"),
    [
        (SECRET, {"state": "DESTROYED"}, "error"),
        (ACCOUNT, {"disabled": True}, "error"),
        (SUBNETWORK, {"network": "https://x/global/networks/other"}, "error"),
        (SUBNETWORK, {"privateIpGoogleAccess": False}, "warning"),
    ],
)
def test_a_resource_that_exists_may_be_of_no_use(remarks, path, change, level):
    assert levels(remarks({path: (200, EXISTING[path] | change)})) == [level]
