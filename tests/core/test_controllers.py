"""Hosts are given every controller in slurm.conf, whatever `slurm.controller` lists."""

import json

import pytest
from msgspec import structs

from slurm_tpu.checks.controller import check_addresses
from slurm_tpu.config.model import Api
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.hosts.metadata import worker_metadata
from slurm_tpu.slurm.identity import site_from
from slurm_tpu.worker.settings import SETTINGS_KEY
from tests.support.world import SITE, World, make_config, nodeset

HOME = {"server_ip": "$controller", "remote_mount": "/home", "local_mount": "/home"}
ONE = ["ctl(10.0.0.1)"]
TWO = [*ONE, "spare(10.0.0.2)"]


def site(hosts, **settings):
    """The site as `scontrol show config` gives it."""
    given = {
        "slurmuser": "slurm(64030)",
        "slurm_version": "24.11.5",
        "clustername": "lab",
        "slurmdspooldir": "/var/spool/slurmd",
        "slurm_conf": "/nowhere/slurm.conf",
    }
    shown = {key: [value] for key, value in (given | settings).items()}
    return structs.replace(site_from(shown | {"slurmctldhost": hosts}), trust=SITE.trust)


def config_with(controller):
    return make_config(slurm={"controller": controller}, network_storage=[HOME])


def given_to_hosts(controller, found):
    config = config_with(controller)
    slice_ = all_slices(config)["lab-pod-0"]
    metadata = worker_metadata(config, slice_, "us-east5-a", slice_.nodeset.capacity[0], found)
    settings = json.loads(metadata[SETTINGS_KEY])
    return " ".join(settings["slurm"]["controllers"]), settings["shares"][0]["source"]


@pytest.mark.parametrize(
    ("hosts", "settings", "endpoints", "home"),
    [
        (TWO, {}, "10.0.0.1:6817 10.0.0.2:6817", "10.0.0.1:/home"),
        (["10.0.0.7"], {"slurmctldport": "6820-6830"}, "10.0.0.7:6820", "10.0.0.7:/home"),
        (["ctl(fd00::1)"], {}, "[fd00::1]:6817", "[fd00::1]:/home"),
        (ONE, {"slurmctldaddr": "10.0.0.9"}, "10.0.0.9:6817 10.0.0.1:6817", "10.0.0.9:/home"),
    ],
)
def test_slurm_conf_says_where_the_controllers_are(hosts, settings, endpoints, home):
    assert given_to_hosts(None, site(hosts, **settings)) == (endpoints, home)


@pytest.mark.parametrize(
    ("written", "endpoints"),
    [
        ("10.0.0.1", "10.0.0.1:6817 10.0.0.2:6817"),
        ("outside:7000", "outside:7000 10.0.0.2:6817"),
        ("10.0.0.2", "10.0.0.2:6817 10.0.0.1:6817"),
        (["a", "b"], "a:6817 b:6817"),
        (["a", "b", "c"], "a:6817 b:6817 c:6817"),
    ],
)
def test_hosts_also_get_the_controllers_that_the_config_lacks(written, endpoints):
    assert given_to_hosts(written, site(TWO))[0] == endpoints


def is_outdated(before, after):
    """Each of these is a `slurm.controller` and a site."""
    old, new = config_with(before[0]), config_with(after[0])
    made = labels.for_tpu(old, old.nodesets[0], old.nodesets[0].capacity[0], before[1])
    return labels.has_other_spec(made, new, new.nodesets[0], Api.TPU, after[1])


@pytest.mark.parametrize(
    ("written", "hosts"), [("10.0.0.1", ONE), ("ctl", ONE), (["10.0.0.1", "10.0.0.2"], TWO)]
)
def test_removing_a_key_that_repeats_slurm_conf_replaces_no_tpu(written, hosts):
    assert not is_outdated((written, site(hosts)), (None, site(hosts)))


def test_an_unchanged_config_keeps_its_tpus_though_it_lacks_a_backup():
    config = config_with("ctl")
    released = {labels.SPEC: labels.spec_hash(config, config.nodesets[0])}
    assert not labels.has_other_spec(released, config, config.nodesets[0], Api.TPU, site(TWO))


def test_a_tpu_that_lacks_a_controller_or_its_port_is_replaced():
    assert is_outdated((None, site(ONE)), (None, site(TWO)))
    assert is_outdated((None, site(ONE)), (None, site(ONE, slurmctldport="7000")))
    assert is_outdated(("elsewhere", site(ONE)), (None, site(ONE)))


def test_a_static_tpu_outlives_the_key_and_is_replaced_once_for_a_new_backup(tmp_path):
    static = nodeset("one", "v6e-8", 0, node_count_static=1)
    world = World(tmp_path, make_config(static))
    world.reconciles = True

    def creates_with(hosts):
        world.site = structs.replace(world.site, controllers=site(hosts).controllers)
        world.advance(300)
        return len(world.calls("CreateNode"))

    assert creates_with(ONE) == 1
    world.edit(make_config(static, slurm={}))
    assert (creates_with(ONE), creates_with(TWO), creates_with(TWO)) == (1, 2, 2)


def test_no_tpu_is_outdated_while_the_controllers_are_unknown():
    assert not is_outdated((None, site(ONE)), (None, SITE))


@pytest.mark.parametrize("host", ["localhost", "ctl(127.0.1.1)", "ctl(::1)"])
def test_check_refuses_a_controller_that_only_its_own_machine_can_reach(host):
    assert [finding.level for finding in check_addresses(site([host]))] == ["error"]
    assert not list(check_addresses(site(TWO)))
