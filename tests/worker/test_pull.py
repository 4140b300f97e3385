import base64
import json

import pytest

from slurm_tpu.worker import docker
from slurm_tpu.worker.system import BootError

KEEP_LOGIN = """
import shutil
if args[0].startswith("--config="):
    shutil.copy(args[0].partition("=")[2] + "/config.json", {copy!r})
"""


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def pulls(calls):
    return [call for call in calls() if "pull" in call]


@pytest.mark.parametrize("registry", ["gcr.io", "eu.gcr.io", "us-east5-docker.pkg.dev"])
def test_googles_registries_get_the_token_through_a_file(program, tmp_path, scratch, registry):
    calls = program("docker", KEEP_LOGIN.format(copy=str(tmp_path / "login")))
    docker.pull(f"{registry}/project/image:1", scratch)

    auth = base64.b64encode(b"oauth2accesstoken:t0ken").decode()
    assert json.loads((tmp_path / "login").read_text()) == {"auths": {registry: {"auth": auth}}}
    assert "t0ken" not in str(calls())
    assert auth not in str(calls())
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    "image",
    [
        "gcr.io.example.test/a",
        "notgcr.io/a",
        "example.test/gcr.io/a",
        "gcr.io:5000/a",
        "us-docker.pkg.dev.example.test/a",
        "gcr.io",
        "python:3",
    ],
)
def test_no_other_registry_gets_it(program, server, scratch, image):
    calls = program("docker")
    docker.pull(image, scratch)
    assert calls() == [["pull", "--quiet", "--", image]]
    assert server.requests == []


def test_a_vm_with_no_account_still_pulls_a_public_image(program, server, scratch):
    del server.replies["token"]
    calls = program("docker")
    docker.pull("gcr.io/public/image", scratch)
    assert calls() == [["pull", "--quiet", "--", "gcr.io/public/image"]]


@pytest.mark.parametrize(
    "message",
    [
        "manifest for example.test/a:2 not found: manifest unknown",
        'denied: Permission "artifactregistry.repositories.downloadArtifacts" denied on resource',
        "pull access denied for a, repository does not exist or may require 'docker login'",
        "invalid reference format: repository name must be lowercase",
        "dial tcp: lookup example.test: no such host",
    ],
)
def test_a_wrong_name_or_a_denial_fails_at_once(program, scratch, pauses, message):
    calls = program("docker", f"sys.exit({message!r})")
    with pytest.raises(BootError) as failure:
        docker.pull("example.test/a:2", scratch)
    assert str(failure.value) == f"cannot pull example.test/a:2: {message}"
    assert (len(pulls(calls)), pauses) == (1, [])


def test_a_passing_fault_is_tried_again(program, scratch, pauses):
    calls = program("docker", "sys.exit('503 Service Unavailable' if len(calls) < 3 else 0)")
    docker.pull("example.test/a", scratch)
    assert (len(pulls(calls)), pauses) == (3, [0.5, 1])


def test_a_lasting_fault_ends_with_its_cause(program, scratch, pauses):
    program("docker", "sys.exit('unexpected EOF')")
    with pytest.raises(BootError, match="unexpected EOF"):
        docker.pull("example.test/a", scratch)
    assert pauses


@pytest.mark.parametrize("fault", ["connection refused", "denied"])
def test_the_hosts_copy_serves_for_a_digest_and_never_for_a_tag(program, scratch, pauses, fault):
    program("docker", f"sys.exit({fault!r} if 'pull' in args else 0)")
    docker.pull(f"example.test/a:1@sha256:{'0' * 64}", scratch)
    with pytest.raises(BootError, match=fault):
        docker.pull("example.test/a:1", scratch)
