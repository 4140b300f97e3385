"""Importing the toolkit's ordinary nodesets whose machine type has TPUs."""

import json
from types import SimpleNamespace

import pytest
import yaml

from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Api, Reservation, Tier, Timeouts
from slurm_tpu.core.model.slices import all_slices
from tests.config.builders import SAMPLES

BLUEPRINT = (SAMPLES / "machines.yaml").read_text()
IMAGE = ("--image", "worker:1")
TFVARS = """
project_id         = "my-project"
slurm_cluster_name = "lab"
nodeset = [
  { nodeset_name = "cpus", machine_type = "n2-standard-8" },
  {
    nodeset_name           = "pod"
    machine_type           = "ct6e-standard-4t"
    accelerator_topology   = "4x4"
    node_count_dynamic_max = 8
    zone_policy_allow      = ["us-east5-b"]
    spot                   = true
    dws_flex               = { enabled = false, max_run_duration = 604800 }
    access_config          = [{ nat_ip = null, network_tier = null }]
    source_image_family    = "with-slurm"
    source_image_project   = "projects/images/global/images/family"
    subnetwork_self_link   = "projects/host/regions/us-east5/subnetworks/tpus"
    termination_action     = "STOP"
  },
  { nodeset_name = "one", machine_type = "ct6e-standard-1t", zone_policy_allow = ["us-east5-b"] },
]
partitions = [{ partition_name = "train", partition_nodeset = ["pod"], suspend_time = 60 }]
"""
GENERATED_CLUSTER = "project: my-project\nslurm_cluster_name: lab\n"
GENERATED_POD = """\
nodeset_name: pod
instance_template: projects/my-project/global/instanceTemplates/lab-compute-pod-1
accelerator_topology: 2x2x2
node_count_static: 2
node_count_dynamic_max: 0
zone_policy_allow: [us-central1-c]
zone_policy_deny: [us-central1-a]
dws_flex: {enabled: true, max_run_duration: 3600, use_job_duration: false}
"""
TYPED = ("--var", "pod.machine_type=tpu7x-standard-4t")


def blueprint_with(**settings):
    """The sample, with only a machine type, a shape and a count besides these settings."""
    document = yaml.safe_load(BLUEPRINT)
    least = {"machine_type": "tpu7x-standard-4t", "accelerator_topology": "2x2x4"}
    pod = document["deployment_groups"][0]["modules"][2]
    pod["settings"] = least | {"node_count_dynamic_max": 64} | settings
    return yaml.safe_dump(document)


@pytest.fixture
def imported(cli, saved):
    def run(text, name="b.yaml", flags=IMAGE):
        result = cli("import", saved(text, name), "--json", *flags)
        report = json.loads(result.out)
        config = None if result.status else parse_config(report["config"])
        return SimpleNamespace(
            config=config,
            pod=config and config.nodesets[0],
            left="\n".join(report["not_carried"]),
            changed="\n".join(report["changed"]),
            to_fix=[problem["key"].rpartition(".")[2] for problem in report["problems"]],
        )

    return run


def test_a_blueprint_keeps_its_names_and_settings(imported):
    result = imported(BLUEPRINT)
    (pod,) = result.config.nodesets
    assert list(all_slices(result.config)) == ["lab-bigpod-0", "lab-bigpod-4", "lab-bigpod-8"]
    assert (pod.accelerator.name, pod.apis, pod.boot_disk_gb) == ("tpu7x-32", {Api.COMPUTE}, 250)
    (entry,) = pod.capacity
    assert entry.reservation == Reservation(
        project="owner", name="big", block="reservationBlocks/b-1"
    )
    assert (pod.labels, pod.tags) == ({"team": "vision", "stage": "train"}, ("lab", "fast"))
    assert pod.metadata == {"owner": "ada", "enable-oslogin": "TRUE"}
    assert pod.service_account.email == "tpus@my-project.iam.gserviceaccount.com"
    assert pod.subnetwork == "projects/my-project/regions/us-central1/subnetworks/lab-tpus"
    assert pod.enable_public_ip
    assert pod.partition_conf == {"Default": "YES"}


@pytest.mark.parametrize(
    ("topology", "name", "hosts"),
    [("", "v5litepod-4", 1), ("2x4", "v5litepod-8", 2), ("4x4", "v5litepod-16", 4)],
)
def test_v5e_machines_stay_on_compute_engine(imported, topology, name, hosts):
    chosen = f'$("{topology}" != "" ? "{topology}" : (1 == 2 ? "2x2x1" : "2x2"))'
    pod = imported(blueprint_with(machine_type="ct5lp-hightpu-4t", accelerator_topology=chosen)).pod
    assert (pod.accelerator.name, pod.accelerator.hosts, pod.apis) == (name, hosts, {Api.COMPUTE})


@pytest.mark.parametrize(
    ("shielded", "options", "secure_boot"),
    [
        (True, {}, True),
        (True, {"enable_secure_boot": True, "enable_vtpm": False}, True),
        (True, {"enable_secure_boot": False}, False),
        (False, {"enable_secure_boot": True}, False),
    ],
)
def test_a_shielded_vm_keeps_its_secure_boot(imported, shielded, options, secure_boot):
    result = imported(blueprint_with(enable_shielded_vm=shielded, shielded_instance_config=options))
    assert result.pod.secure_boot is secure_boot
    assert ("shielded" in result.left) == ("enable_vtpm" in options)


def test_the_boot_disks_key_is_carried(imported):
    key = "projects/keys/locations/us-central1/keyRings/ring/cryptoKeys/disks"
    assert imported(blueprint_with(disk_encryption_key=key)).pod.boot_disk_key == key


def test_what_is_not_carried_is_named(imported):
    result = imported(BLUEPRINT)
    for thing in ("bandwidth_tier", "disk_type", "projects/images/global/images/family/with-slurm"):
        assert thing in result.left
    assert result.pod.boot_image == ""
    assert "cpus" in result.left
    assert "big_pod" not in result.left


def test_the_notes_for_tpu_nodesets_are_not_given(imported):
    share = {"server_ip": "10.0.0.2", "remote_mount": "/data", "local_mount": "/data"}
    result = imported(blueprint_with(preemptible=True, network_storage=[share]))
    assert "/data" in [each.local_mount for each in result.pod.network_storage]
    for untrue in ("in slices", "ignored", "SchedMD"):
        assert untrue not in result.changed
    assert "-N4" in result.changed


def test_the_image_is_the_one_thing_to_fill_in(imported):
    result = imported(BLUEPRINT, flags=())
    assert result.to_fix == ["docker_image"]
    assert "--image" in result.changed


def test_an_image_that_no_nodeset_takes_is_refused(cli):
    result = cli("import", SAMPLES / "blueprint.yaml", *IMAGE)
    assert (result.status, result.out) == (2, "")
    assert "--image" in result.err


def test_only_a_timeout_that_is_long_enough_is_kept(imported):
    result = imported(BLUEPRINT)
    assert result.pod.timeouts == Timeouts(suspend_timeout=600)
    assert "resume_timeout" in result.changed


@pytest.mark.parametrize(
    ("machine", "topology", "expected"),
    [
        ("tpu7x-standard-4t", None, ("tpu7x-8", "2x2x1", 1)),
        ("tpu7x-standard-4t", "4X4X16", ("tpu7x-512", "4x4x16", 64)),
        ("ct5p-hightpu-4t", "2x2x2", ("v5p-16", "2x2x2", 2)),
        ("ct6e-standard-1t", None, ("v6e-1", "1x1", 1)),
        ("ct6e-standard-4t", "2x4", ("v6e-8", "2x4", 2)),
        ("ct6e-standard-8t", "2x4", ("v6e-8", "2x4", 1)),
    ],
)
def test_a_machine_type_and_a_topology_give_the_slice(imported, machine, topology, expected):
    pod = imported(blueprint_with(machine_type=machine, accelerator_topology=topology)).pod
    assert (pod.accelerator.name, pod.accelerator.topology, pod.accelerator.hosts) == expected
    assert pod.apis == {Api.COMPUTE}


@pytest.mark.parametrize(
    ("machine", "topology"),
    [("tpu7x-standard-4t", "wide"), ("tpu7x-standard-4t", "3x3"), ("ct6e-standard-8t", "4x4")],
)
def test_a_topology_that_does_not_exist_is_not_guessed_at(imported, machine, topology):
    result = imported(blueprint_with(machine_type=machine, accelerator_topology=topology))
    assert result.to_fix == ["node_type"]
    assert "accelerator_topology" in result.left


@pytest.mark.parametrize(
    ("settings", "kind", "duration"),
    [
        ({}, Tier.ON_DEMAND, 0),
        ({"enable_spot_vm": True}, Tier.SPOT, 0),
        ({"preemptible": True}, Tier.SPOT, 0),
        ({"dws_flex": {"enabled": False}}, Tier.ON_DEMAND, 0),
        ({"dws_flex": {}}, Tier.FLEX_START, 7 * 86400),
        ({"dws_flex": {"max_run_duration": 900}}, Tier.FLEX_START, 900),
        ({"reservation_name": "big"}, Tier.RESERVATION, 0),
    ],
)
def test_each_kind_of_capacity(imported, settings, kind, duration):
    (entry,) = imported(blueprint_with(**settings)).pod.capacity
    assert (entry.kind, entry.max_run_duration) == (kind, duration)


def test_flex_start_keeps_its_long_wait_and_names_what_it_loses(imported):
    result = imported(blueprint_with(dws_flex={"use_job_duration": True}))
    assert result.pod.timeouts.resume_timeout == 65_533
    assert "use_job_duration" in result.left


def test_a_future_reservation_never_becomes_on_demand(imported):
    result = imported(blueprint_with(future_reservation="in-march"))
    assert result.to_fix == ["kind"]
    assert "in-march" in result.left


def test_more_zones_follow_the_first(imported):
    pod = imported(blueprint_with(zones=["us-central1-ai1a", "us-central1-c"])).pod
    assert pod.zones == ("us-central1-c", "us-central1-ai1a")


def test_the_modules_default_count_must_make_whole_slices(imported):
    unset = {"node_count_dynamic_max": None}
    assert imported(blueprint_with(**unset, accelerator_topology=None)).pod.node_count == 10
    assert imported(blueprint_with(**unset)).to_fix == ["node_count_dynamic_max"]


@pytest.mark.parametrize("settings", [{"tags": "a"}, {"labels": ["a"]}, {"dws_flex": True}])
def test_a_setting_in_the_wrong_form_is_an_error(cli, saved, settings):
    result = cli("import", saved(blueprint_with(**settings)))
    assert (result.status, result.out) == (2, "")


def test_tfvars(imported):
    result = imported(TFVARS, "c.tfvars")
    pod, one = result.config.nodesets
    assert (pod.accelerator.name, pod.zone, pod.apis) == ("v6e-16", "us-east5-b", {Api.COMPUTE})
    assert ([entry.kind for entry in pod.capacity], pod.timeouts.suspend_time) == ([Tier.SPOT], 60)
    assert pod.subnetwork == "projects/host/regions/us-east5/subnetworks/tpus"
    assert (pod.enable_public_ip, one.enable_public_ip, one.node_count) == (True, False, 1)
    for thing in ("cpus", "termination_action", "projects/images/global/images/family/with-slurm"):
        assert thing in result.left


def test_a_generated_config_is_told_its_machine_type(imported, cli, saved):
    saved(GENERATED_POD, "nodeset_configs/pod.yaml")
    untyped = cli("import", saved(GENERATED_CLUSTER, "config.yaml"))
    assert untyped.status == 2
    assert "--var pod.machine_type=" in untyped.err

    beside = imported(GENERATED_CLUSTER, "config.yaml", (*IMAGE, *TYPED))
    (entry,) = beside.pod.capacity
    assert (beside.pod.accelerator.name, entry.max_run_duration) == ("tpu7x-16", 3600)
    assert "instance template" in beside.left

    names = ("--project", "my-project", "--cluster-name", "lab")
    assert imported(GENERATED_POD, "alone/pod.yaml", (*IMAGE, *TYPED, *names)).pod == beside.pod
    inline = GENERATED_CLUSTER + yaml.safe_dump({"nodeset": {"pod": yaml.safe_load(GENERATED_POD)}})
    assert imported(inline, "inline/config.yaml", (*IMAGE, *TYPED)).pod == beside.pod


def test_a_generated_nodeset_is_mentioned_only_if_it_may_have_tpus(imported, saved):
    text = (SAMPLES / "generated.yaml").read_text()
    alone = imported(text, "config.yaml", ())
    saved(GENERATED_POD.replace("2x2x2", "1x72"), "nodeset_configs/pod.yaml")
    assert imported(text, "config.yaml", ()) == alone
    saved(GENERATED_POD, "nodeset_configs/pod.yaml")
    assert "--var pod.machine_type=" in imported(text, "config.yaml", ()).left
    assert len(imported(text, "config.yaml", (*IMAGE, *TYPED)).config.nodesets) == 2
