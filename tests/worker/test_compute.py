"""What a host does only on Compute Engine. `apt-get` and `systemctl` are stand-ins."""

from dataclasses import replace

import pytest

from slurm_tpu.worker import agent, containers, expiry, readiness, settings
from slurm_tpu.worker.metadata import discover, with_name

DOCKER = """
if args[0] == "container":
    print("running 0 42")
elif args[0] == "image":
    print("[]")
"""
TPU_ENV = """\
TPU_WORKER_ID: '2'
TPU_ACCELERATOR_TYPE: 'tpu7x-32'
HOST_BOUNDS: '1,1,4'
CHIPS_PER_HOST_BOUNDS: '2,2,1'
"""
ENDPOINTS = "127.0.0.7,127.0.0.5,127.0.0.9,127.0.0.6"


@pytest.fixture(autouse=True)
def power_offs(program, tmp_path, monkeypatch):
    """In every test, so that none can find this machine's own programs."""
    calls = program("systemctl")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return lambda: [call for call in calls() if "poweroff.target" in call]


@pytest.fixture
def vm(server, make_metadata, tmp_path):
    """Worker 2 of the group lab-pod-4. Gives its settings."""
    (tmp_path / "key").write_bytes(b"k" * 32)
    top = {"auth": {"munge_key_file": f"{tmp_path}/key"}}
    attributes = make_metadata(top=top, node_type="tpu7x-32") | {
        "name": "lab-pod-4-x7k2",
        "tpu-env": TPU_ENV,
        "worker-network-endpoints": ENDPOINTS,
    }
    server.replies |= {name: [(200, text)] for name, text in attributes.items()}
    return settings.parse(attributes[settings.SETTINGS_KEY])


@pytest.fixture
def boot(vm, server, tmp_path, monkeypatch, mocker):
    private = tmp_path / "private"
    folders = {"RUN_DIR": tmp_path, "LIB_DIR": tmp_path, "PRIVATE_DIR": private}
    for name, path in {**folders, "STARTED": private / "started"}.items():
        monkeypatch.setattr(agent, name, path)
    mocker.patch.object(readiness, "await_slurmd")
    return lambda: (agent.boot(), server.reports[-1]["stage"], server.reports[-1]["error"])


def test_a_host_takes_its_name_from_its_group_and_googles_order(vm):
    host = discover(with_name(vm.tpu), 2)
    assert (host.name, list(host.peers.values())) == ("lab-pod-6", ENDPOINTS.split(","))


def test_jobs_get_what_pytorch_cannot_read_from_this_metadata(vm):
    named = replace(vm, tpu=with_name(vm.tpu))
    found = containers.job_defaults(named, discover(named.tpu, 2), {})
    assert {name: value for name, value in found.items() if name.startswith("TPU_")} == {
        "TPU_NAME": "lab-pod-4",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "tpu7x-32",
        "TPU_WORKER_ID": "2",
        "TPU_WORKER_HOSTNAMES": ENDPOINTS,
        "TPU_HOST_BOUNDS": "1,1,4",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    }


def test_docker_is_installed_where_the_image_lacks_it(boot, program, server, tmp_path):
    docker = program("docker", DOCKER)
    hidden = (tmp_path / "bin/docker").rename(tmp_path / "docker")
    program(
        "apt-get",
        f"import os\nif 'docker.io' in args: os.rename('{hidden}', '{tmp_path}/bin/docker')",
    )
    assert boot() == (0, "done", "")
    assert server.reports[0]["stage"] == "install"
    assert any("--hostname=lab-pod-6" in call for call in docker())
    assert expiry.REGISTERED.exists()


def test_an_image_with_docker_needs_no_route_out(boot, program):
    program("docker", DOCKER)
    apt = program("apt-get", "sys.exit(100)")
    assert (boot(), apt()) == ((0, "done", ""), [])


def test_a_failed_install_says_what_to_do(boot, program, pauses):
    program("apt-get", "sys.exit('E: Unable to fetch some archives')")
    status, stage, error = boot()
    assert (status, stage, expiry.REGISTERED.exists()) == (1, "install", False)
    assert "boot_image" in error
    assert "Unable to fetch" in error


@pytest.mark.parametrize(
    ("sign", "powered_off"),
    [
        ("none", True),
        ("booting", True),
        *((s, False) for s in ("joined", "admin", "job", "registered")),
    ],
)
def test_only_a_host_with_no_sign_of_use_powers_off(
    sign, powered_off, program, power_offs, tmp_path
):
    answers = {"booting": "State=IDLE+POWERING_UP", "registered": "State=ALLOCATED+CLOUD"}
    program("docker", f"print({answers[sign]!r})" if sign in answers else "sys.exit(1)")
    files = {"joined": expiry.REGISTERED, "admin": expiry.JOINED, "job": tmp_path / "job"}
    if sign in files:
        files[sign].touch()
    expiry.power_off_unless_joined(0, started=tmp_path / "job")
    assert bool(power_offs()) is powered_off


def test_only_compute_engines_hosts_expire_and_never_while_they_are_kept(make_settings):
    assert make_settings().power_off_after == 0
    assert make_settings(api="compute", keep_failed="1h").power_off_after > 1200 + 3600
