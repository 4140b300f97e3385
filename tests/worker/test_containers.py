import csv
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_tpu.worker import containers, docker
from slurm_tpu.worker.containers import job_defaults
from slurm_tpu.worker.settings import Bind

PRIVATE = Path("/run/private")
SERVICES = [
    {"name": "serve", "image": "serve", "tpu": True, "command": ["vllm", "serve", "--port=1"]},
    {"name": "logs", "image": "logs", "workers": "first"},
]


def slurmd_arguments(settings, host):
    return docker.run_arguments(containers.slurmd(settings, host, Path("/kit"), PRIVATE, []))


def service_arguments(settings, host, index):
    spec = settings.services[index]
    return docker.run_arguments(containers.service(settings, host, spec, PRIVATE))


def tpu_access(arguments):
    return [word for word in arguments if word.startswith(("--privileged", "--device"))]


def test_the_defaults_are_what_a_tpu_needs(make_settings, host):
    assert set(slurmd_arguments(make_settings(), host)) > {
        "--privileged",
        "--network=host",
        "--hostname=lab-pod-5",
        "--shm-size=32g",
        "--ulimit=memlock=-1",
        "--ulimit=nofile=100000",
        "--ulimit=core=0",
        "--log-opt=max-size=20m",
        "--cgroupns=private",
    }


def test_the_slices_names_are_added_to_the_vms_own(host, tmp_path):
    containers.write_shared_files(host, tmp_path)
    hosts = (tmp_path / "hosts").read_text()
    assert hosts.startswith("10.0.0.4 lab-pod-4\n10.0.0.5 lab-pod-5\n")
    assert hosts.endswith(Path("/etc/hosts").read_text())


def test_container_settings_take_effect(make_settings, host):
    container = {"privileged": False, "shm_size": "1g", "ulimits": {"nofile": "10:20"}}
    arguments = slurmd_arguments(make_settings(container=container), host)
    assert tpu_access(arguments) == ["--device=/dev/vfio/0", "--device=/dev/vfio/vfio"]
    assert {"--shm-size=1g", "--ulimit=nofile=10:20", "--ulimit=memlock=-1"} < set(arguments)
    assert "--ulimit=nofile=100000" not in arguments


def test_only_the_owner_gets_the_tpu(make_settings, host):
    settings = make_settings(services=SERVICES)
    assert tpu_access(service_arguments(settings, host, 0)) == ["--privileged"]
    assert tpu_access(service_arguments(settings, host, 1)) == []
    assert tpu_access(slurmd_arguments(settings, host)) == []
    assert "PJRT_DEVICE" not in job_defaults(settings, host, {})


@pytest.mark.parametrize("cgroup_v2", [True, False])
def test_an_unprivileged_slurmd_may_make_namespaces_and_remount_cgroups(
    make_settings, host, cgroup_v2
):
    settings = make_settings(services=SERVICES)
    arguments = slurmd_arguments(settings, replace(host, cgroup_v2=cgroup_v2))
    assert "--cap-add=SYS_ADMIN" in arguments


def test_a_command_replaces_the_entrypoint_and_none_keeps_it(make_settings, host):
    settings = make_settings(services=SERVICES)
    served, logged = (service_arguments(settings, host, index) for index in (0, 1))
    assert served[-5:] == ["--entrypoint=vllm", "--", "serve", "serve", "--port=1"]
    assert not any(word.startswith("--entrypoint") for word in logged)


@pytest.mark.parametrize(("worker", "names"), [(0, ["serve", "logs"]), (1, ["serve"])])
def test_a_service_may_run_on_the_first_worker_only(make_settings, host, worker, names):
    here = containers.services_here(make_settings(services=SERVICES), replace(host, worker=worker))
    assert [service.name for service in here] == names


def test_a_path_cannot_add_mount_options(make_settings, host):
    odd = '/a,source=/,"b'
    option = next(
        word.removeprefix("--mount=")
        for word in slurmd_arguments(replace(make_settings(), binds=[Bind(odd, "/b", True)]), host)
        if word.startswith("--mount=")
    )
    assert next(csv.reader([option])) == ["type=bind", f"source={odd}", "target=/b", "readonly"]


def test_the_key_file_is_covered_wherever_a_mount_shows_it(make_settings, tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "link").symlink_to("keys")
    settings = make_settings(top={"auth": {"munge_key_file": f"{tmp_path}/link/munge.key"}})
    own = [
        Bind(str(tmp_path), "/all"),
        Bind(f"{tmp_path}/keys/munge.key", "/itself"),
        Bind(f"{tmp_path}/keys-old", "/other"),
    ]
    binds = containers.visible_binds(settings, own, PRIVATE)
    assert {bind.target: bind.source for bind in binds} == {
        "/all": str(tmp_path),
        "/all/keys/munge.key": "/run/private/cover",
        "/itself": "/run/private/cover",
        "/other": f"{tmp_path}/keys-old",
    }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"node_type": "v6e-8"}, {"TPU_NAME": "local"}),
        ({}, {"TPU_NAME": "lab-pod-4"}),
        (
            {"node_type": "v4-32", "zone": "us-central2-b", "tf_version": "2.14.0"},
            {"TPU_NAME": "lab-pod-4", "TPU_LOAD_LIBRARY": "0"},
        ),
    ],
)
def test_tensorflow_is_told_where_its_tpu_is(make_settings, host, keys, expected):
    defaults = job_defaults(make_settings(**keys), host, {})
    assert {name: text for name, text in defaults.items() if name.startswith("TPU_")} == expected


def test_the_config_outranks_the_image_which_outranks_us(make_settings, host):
    settings = make_settings(container={"env": {"A": "config"}})
    image = {"A": "image", "PJRT_DEVICE": "CPU", "no-name": "x", "LINES": "a\nexport B=c"}
    defaults = job_defaults(settings, host, image)
    assert (defaults["A"], defaults["PJRT_DEVICE"]) == ("config", "CPU")
    assert not {"no-name", "LINES"} & set(defaults)


def test_shared_homes_reach_the_container_but_leave_the_hosts_own_in_place(make_settings):
    share = {"server_ip": "10.0.0.9", "remote_mount": "/x", "local_mount": "/home"}
    settings = make_settings(top={"auth": {"munge_key_file": "/home/key"}}, network_storage=[share])
    own = [Bind("/home/data", "/data"), Bind("/homely", "/homely")]
    assert {
        bind.target: bind.source for bind in containers.visible_binds(settings, own, PRIVATE)
    } == {
        "/home": "/var/lib/slurm-tpu/home",
        "/home/key": "/run/private/cover",
        "/data": "/var/lib/slurm-tpu/home/data",
        "/homely": "/homely",
    }


def test_a_slurm_key_file_is_covered_too(make_settings):
    settings = make_settings(top={"auth": {"slurm_key_file": "/keys/slurm.key"}})
    binds = containers.visible_binds(settings, [Bind("/keys", "/keys")], PRIVATE)
    assert Bind("/run/private/cover", "/keys/slurm.key", read_only=True) in binds
