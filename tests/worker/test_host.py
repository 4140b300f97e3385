from dataclasses import replace

import pytest

from slurm_tpu.worker.metadata import discover, slice_peers, worker_number
from slurm_tpu.worker.system import BootError


@pytest.mark.parametrize("form", ["t1v-n-1-w-{n}:123:127.0.0.{n}", " 127.0.0.{n}\n"])
def test_names_follow_worker_order(make_settings, form):
    endpoints = ",".join(form.format(n=n) for n in (9, 2, 7, 3))
    assert list(slice_peers(make_settings().tpu, endpoints).items()) == [
        ("lab-pod-4", "127.0.0.9"),
        ("lab-pod-5", "127.0.0.2"),
        ("lab-pod-6", "127.0.0.7"),
        ("lab-pod-7", "127.0.0.3"),
    ]


def test_a_bare_host_name_is_resolved(make_settings):
    tpu = make_settings(node_type="v6e-8").tpu
    assert slice_peers(tpu, "localhost") == {"lab-pod-7": "127.0.0.1"}


def test_a_slice_of_another_size_names_the_setting(make_settings):
    with pytest.raises(BootError, match=r"has 2 hosts, not 4.*hosts_per_slice"):
        slice_peers(make_settings().tpu, "a:1:127.0.0.1,b:2:127.0.0.2")


def test_the_slice_is_written_as_slurm_writes_it(host):
    assert (host.name, host.slice_hostlist) == ("lab-pod-5", "lab-pod-[4-7]")
    assert replace(host, peers={"lab-one-3": "10.0.0.1"}).slice_hostlist == "lab-one-3"


def test_tpu_env_serves_where_the_other_attributes_are_missing(make_settings, server):
    server.replies["tpu-env"] = [(200, "OLD_WORKER_ID: '0'\nWORKER_ID: '2'\n")]
    host = discover(make_settings().tpu, worker_number())
    assert (host.name, set(host.peers.values())) == ("lab-pod-6", {""})


def test_only_a_single_host_can_do_without_its_number(make_settings):
    assert discover(make_settings(node_type="v6e-8").tpu, worker_number()).name == "lab-pod-7"
    with pytest.raises(BootError, match="which worker"):
        discover(make_settings().tpu, worker_number())


def test_a_name_that_does_not_resolve_is_left_to_the_prolog(make_settings, mocker):
    mocker.patch("socket.gethostbyname", side_effect=OSError("no such name"))
    assert slice_peers(make_settings(node_type="v6e-8").tpu, "t1v-n-1-w-0") == {"lab-pod-7": ""}
