"""The routes out of the VPC that `check` warns of."""

import json

import pytest

from slurm_tpu.config.load import parse_config
from slurm_tpu.core.model.labels import spec_hash
from tests.config.builders import refusal, text_of

INSIDE = "registry.internal:5000/worker:1"
GOOGLES = "us-docker.pkg.dev/mine/slurm/worker:1"
SECRET = {"auth": {"slurm_key_secret": "key"}}
BUCKET = {"remote_mount": "gs://data", "local_mount": "/data"}
VLLM = {"name": "vllm", "image": "vllm/vllm-tpu"}


@pytest.fixture
def needs(cli, saved):
    """What each warning says that a boot needs."""

    def run(top=None, **pod):
        path = saved(text_of(top, **{"docker_image": INSIDE} | pod))
        result = cli("check", "--offline", "--json", "--config", path)
        assert result.status == 0
        findings = json.loads(result.out)["findings"]
        warnings = (each for each in findings if "egress" in each["fix"])
        return [each["message"].partition("a boot needs ")[2] for each in warnings]

    return run


@pytest.mark.parametrize(
    ("image", "need"),
    [
        (GOOGLES, "Private Google Access to pull from us-docker.pkg.dev"),
        ("eu.gcr.io/mine/worker", "Private Google Access to pull from eu.gcr.io"),
        ("worker:1.2", "NAT to pull from docker.io"),
        ("lab/worker", "NAT to pull from docker.io"),
        ("ghcr.io/lab/worker", "NAT to pull from ghcr.io"),
        ("gcr.io.example.com:5000/worker", "NAT to pull from gcr.io.example.com"),
    ],
)
def test_a_registry_outside_the_vpc_needs_a_route(needs, image, need):
    assert needs(docker_image=image) == [need]


@pytest.mark.parametrize("registry", ["10.0.0.5:5000", "mirror:5000", "localhost", "reg.internal"])
def test_a_registry_inside_needs_none(needs, registry):
    assert needs(docker_image=f"{registry}/worker:1") == []


@pytest.mark.parametrize(
    ("options", "needs_apt"),
    [
        ("", False),
        ("vers=3,nolock", False),
        ("vers=3", True),
        ("hard,lock", True),
        ("sec=krb5p", True),
        ("xprtsec=tls", True),
    ],
)
def test_nfs_needs_a_route_only_where_it_needs_the_client(needs, options, needs_apt):
    share = {"server_ip": "10.0.0.2", "remote_mount": "/home", "local_mount": "/home"}
    found = needs({"network_storage": [share | {"mount_options": options}]})
    assert found == (["NAT to install nfs-common with apt for /home"] if needs_apt else [])


def test_one_warning_a_route_lists_all_that_needs_it(needs):
    services = [VLLM, {"name": "other", "image": "redis"}]
    assert needs(SECRET, network_storage=[BUCKET], services=services) == [
        "Private Google Access to read the key from Secret Manager "
        "and to mount the bucket at /data",
        "NAT to pull from docker.io",
    ]


@pytest.mark.parametrize(
    ("promise", "left"),
    [
        ({"egress": "private_google_access"}, ["NAT to pull from docker.io"]),
        ({"egress": "nat"}, []),
        ({"enable_public_ip": True}, []),
    ],
)
def test_a_promised_route_draws_no_warning(needs, promise, left):
    assert needs(SECRET, docker_image=GOOGLES, services=[VLLM], **promise) == left


def test_a_secret_manager_inside_the_vpc_needs_no_route(needs):
    assert needs(SECRET | {"endpoints": {"secret_manager": "https://10.0.0.1:9001"}}) == []


def test_the_warning_names_the_key_that_ends_it(cli, saved):
    shown = cli("check", "--offline", "--config", saved(text_of(docker_image=GOOGLES))).out
    assert "set egress: private_google_access" in shown


def test_an_unknown_route_is_refused():
    assert "egress: 'vpn' is not one of private_google_access, nat" in refusal(egress="vpn")


def test_promising_a_route_replaces_no_tpu():
    before, after = parse_config(text_of()), parse_config(text_of(egress="nat"))
    assert spec_hash(before, before.nodesets[0]) == spec_hash(after, after.nodesets[0])
