"""What a config resolves to on Compute Engine, and what each API refuses."""

import json

import msgspec
import pytest

from slurm_tpu.config import accelerators
from slurm_tpu.config.document import Invalid
from slurm_tpu.config.keys import schema_text
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Api, Reservation
from slurm_tpu.core.model import labels
from tests.config.builders import ONE_VM, nodeset_with, problems_in, text_of

COMPUTE = {"api": "compute"}
LONE = COMPUTE | ONE_VM
TPU7X = {"node_type": "tpu7x-32"}
MIXED = {"capacity": ["spot", {"kind": "spot", "api": "compute"}]}
FLEX = {"kind": "flex_start", "max_run_duration": "1h"}
LONG = {"timeouts": {"resume_timeout": "10h"}}
BLOCK = "reservationBlocks/b-1"
SUB_BLOCK = f"{BLOCK}/reservationSubBlocks/s-2"
INIT = ("init", "--project", "p", "--zone", "us-central1-c", "--image", "w:1", "--type")


def refused_keys(top=None, **pod):
    return [each.key.removeprefix("nodesets[0].") for each in problems_in(text_of(top, **pod))]


def spec(api=Api.TPU, **pod):
    config = parse_config(text_of(**pod))
    return labels.spec_hash(config, config.nodesets[0], api)


@pytest.mark.parametrize(
    ("written", "name", "topology", "hosts"),
    [
        ("tpu7x-8", "tpu7x-8", "2x2x1", 1),
        ("TPU7x-32", "tpu7x-32", "2x2x4", 4),
        ("v7x-128", "tpu7x-128", "4x4x4", 16),
    ],
)
def test_tpu7x_needs_no_other_key(written, name, topology, hosts):
    pod = nodeset_with(node_type=written, node_count_dynamic_max=16)
    found = pod.accelerator
    assert (found.name, found.topology, found.hosts) == (name, topology, hosts)
    assert pod.apis == {Api.COMPUTE}


def test_tpu7x_by_topology():
    shape = {"version": "TPU7X", "topology": "4x4x20"}
    pod = nodeset_with(node_type=None, accelerator_config=shape, node_count_dynamic_max=80)
    assert (pod.accelerator.name, pod.apis) == ("tpu7x-640", {Api.COMPUTE})


@pytest.mark.parametrize(
    ("pod", "apis"),
    [
        ({}, [Api.TPU]),
        ({"api": "Compute"}, [Api.COMPUTE]),
        (COMPUTE | {"node_type": "v5p-32", "spot": True}, [Api.COMPUTE]),
        (MIXED, [Api.TPU, Api.COMPUTE]),
        (COMPUTE | {"capacity": ["spot", {"kind": "spot", "api": "tpu"}]}, [Api.COMPUTE, Api.TPU]),
    ],
)
def test_an_entry_takes_the_nodesets_api_unless_it_names_one(pod, apis):
    assert [entry.api for entry in nodeset_with(**pod).capacity] == apis


def test_a_v6e_8_has_one_host_or_two():
    one = nodeset_with(**COMPUTE, node_type="v6e-8").accelerator
    two = nodeset_with(**COMPUTE, node_type="v6e-8", hosts_per_slice=2).accelerator
    assert (one.hosts, accelerators.machine_type(one)) == (1, "ct6e-standard-8t")
    assert (two.hosts, accelerators.machine_type(two)) == (2, "ct6e-standard-4t")
    assert (two.chips, two.memory_mb) == (8, one.memory_mb // 2)


@pytest.mark.parametrize(
    ("machine", "topology"),
    [("ct6e-standard-8t", "4x4"), ("ct6e-standard-1t", "2x4"), ("ct6e-standard-4t", "1x1")],
)
def test_a_machine_type_makes_no_slice_of_other_machines(machine, topology):
    with pytest.raises(Invalid):
        accelerators.from_machine_type(machine, topology)


@pytest.mark.parametrize("machine", ["", "n2-standard-8"])
def test_other_machines_have_no_tpu(machine):
    assert accelerators.from_machine_type(machine, "2x2") is None


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("baked", "projects/mine/global/images/baked"),
        ("family/baked", "projects/mine/global/images/family/baked"),
        ("global/images/baked", "projects/mine/global/images/baked"),
        (
            "https://www.googleapis.com/compute/v1/projects/ours/global/images/family/baked",
            "projects/ours/global/images/family/baked",
        ),
    ],
)
def test_a_boot_image_becomes_a_path(written, path):
    assert nodeset_with(**TPU7X, boot_image=written).boot_image == path


@pytest.mark.parametrize(
    ("written", "owner", "block"),
    [
        ("big", "mine", ""),
        (f"big/{BLOCK}", "mine", BLOCK),
        (f"projects/owner/reservations/big/{SUB_BLOCK}", "owner", SUB_BLOCK),
        (f"projects/owner/zones/us-east5-b/reservations/big/{BLOCK}/", "owner", BLOCK),
    ],
)
def test_a_reservation_may_name_a_block_and_does_not_queue(written, owner, block):
    (entry,) = nodeset_with(**TPU7X, reservation=written).capacity
    assert entry.reservation == Reservation(project=owner, name="big", block=block)
    assert (entry.queued, entry.max_wait) == (False, 0)


def test_a_group_may_queue_on_any_tier():
    named = {"kind": "reservation", "reservation": "big", "queued": True}
    entries = [named, {"kind": "spot", "queued": True, "max_wait": "3h"}]
    pod = nodeset_with(**TPU7X, **LONG, capacity=entries)
    assert [entry.max_wait for entry in pod.capacity] == [5 * 3600, 3 * 3600]


def test_a_single_host_waits_no_longer_than_google_lets_it():
    assert nodeset_with(**LONE, **LONG, capacity=[FLEX]).capacity[0].max_wait == 7200
    assert nodeset_with(**ONE_VM, **LONG, capacity=[FLEX]).capacity[0].max_wait == 5 * 3600


def test_a_mixed_capacity_list_takes_the_keys_of_both_apis():
    pod = nodeset_with(**MIXED, runtime_version="own", boot_image="baked", boot_disk_gb=200)
    assert (pod.runtime_version, pod.boot_disk_gb) == ("own", 200)


@pytest.mark.parametrize(
    ("pod", "key"),
    [
        (TPU7X | {"api": "tpu"}, "api"),
        (TPU7X | {"capacity": [{"kind": "spot", "api": "tpu"}]}, "capacity[0].api"),
        (COMPUTE | {"node_type": "v4-32"}, "api"),
        (COMPUTE | {"node_type": "v3-32"}, "api"),
        ({"api": "gce", "boot_disk_gb": 200}, "api"),
        ({"boot_image": "baked"}, "boot_image"),
        ({"boot_disk_gb": 200}, "boot_disk_gb"),
        ({"reservation": f"big/{BLOCK}"}, "reservation"),
        ({"node_type": "v6e-8", "hosts_per_slice": 2}, "hosts_per_slice"),
        (MIXED | {"node_type": "v6e-8", "hosts_per_slice": 2}, "hosts_per_slice"),
        (COMPUTE | {"node_type": "v6e-8", "hosts_per_slice": 8}, "hosts_per_slice"),
        (TPU7X | {"hosts_per_slice": 2}, "hosts_per_slice"),
        (TPU7X | {"boot_image": "Ubuntu 24.04"}, "boot_image"),
        (TPU7X | {"boot_disk_gb": 0}, "boot_disk_gb"),
        (TPU7X | {"boot_disk_gb": "200GB"}, "boot_disk_gb"),
        (TPU7X | {"docker_image": None}, "docker_image"),
        (TPU7X | {"tf_version": "2.14.0"}, "tf_version"),
        (MIXED | {"tf_version": "2.14.0"}, "tf_version"),
        (TPU7X | {"runtime_version": "own"}, "runtime_version"),
        (TPU7X | {"preemptible": True}, "preemptible"),
        (TPU7X | {"capacity": ["preemptible"]}, "capacity[0].kind"),
        (TPU7X | {"reserved": True}, "reserved"),
        (TPU7X | {"reservation": "-"}, "reservation"),
        (TPU7X | {"capacity": ["spot", "reservation"]}, "capacity[1].kind"),
        (TPU7X | {"reservation": "big/reservationSubBlocks/s-2"}, "reservation"),
        (TPU7X | {"reservation": "big/reservationBlocks/"}, "reservation"),
        (TPU7X | {"data_disks": ["projects/other/zones/us-east5-b/disks/d"]}, "data_disks"),
        (TPU7X | {"nodeset_name": "n" * 53}, "nodeset_name"),
        (LONE | {"capacity": [{"kind": "spot", "queued": True}]}, "capacity[0].queued"),
        (LONE | LONG | {"capacity": [FLEX | {"max_wait": "3h"}]}, "capacity[0].max_wait"),
        ({"node_type": "tpu7x-standard-4t"}, "node_type"),
        ({"node_type": "tpu7x-640", "node_count_dynamic_max": 80}, "node_type"),
        ({"node_type": "tpu7x-8192", "node_count_dynamic_max": 1024}, "node_type"),
        ({"node_type": "tpu7x-33", "reservation": f"big/{BLOCK}", "boot_image": "b"}, "node_type"),
        (
            COMPUTE | {"node_type": "v6e-17", "capacity": [{"kind": "spot", "queued": True}]},
            "node_type",
        ),
    ],
)
def test_each_mistake_is_refused_once_at_its_key(pod, key):
    assert refused_keys(**pod) == [key]


@pytest.mark.parametrize("pod", [{}, LONE])
def test_only_a_group_needs_a_shorter_name(pod):
    assert nodeset_with(**pod, nodeset_name="n" * 57)


def test_an_emulator_must_stand_in_for_each_api_in_use():
    top = {"endpoints": {"insecure": True, "tpu_grpc": "emulator:1"}}
    assert parse_config(text_of(top))
    assert refused_keys(top, **MIXED) == ["endpoints.insecure"]


def test_a_config_without_the_new_keys_stores_none_of_them():
    stored = msgspec.to_builtins(nodeset_with(reservation="big"))
    (entry,) = stored["capacity"]
    assert not {"boot_image", "boot_disk_gb"} & stored.keys()
    assert entry == {
        "kind": "reservation",
        "zones": ("us-east5-b",),
        "reservation": {"project": "mine", "name": "big"},
        "queued": True,
        "max_wait": 600,
    }
    assert nodeset_with(api="tpu") == nodeset_with()


@pytest.mark.parametrize("change", [{"boot_image": "baked"}, {"boot_disk_gb": 200}])
def test_a_boot_key_replaces_only_the_slices_on_compute_engine(change):
    assert spec(**MIXED, **change) == spec()
    assert spec(Api.COMPUTE, **MIXED, **change) != spec(Api.COMPUTE, **MIXED)


def test_the_schema_offers_no_default_that_the_loader_refuses():
    keys = json.loads(schema_text())["definitions"]["nodeset"]["properties"]
    assert nodeset_with(**TPU7X, boot_disk_gb=keys["boot_disk_gb"].get("default"))


@pytest.mark.parametrize(
    ("flags", "api"),
    [
        (("tpu7x-32",), Api.COMPUTE),
        (("v6e-16",), Api.TPU),
        (("v6e-16", "--api", "tpu"), Api.TPU),
        (("v6e-16", "--api", "compute"), Api.COMPUTE),
    ],
)
def test_init_writes_for_the_api_that_will_be_asked(cli, flags, api):
    text = cli(*INIT, *flags).out
    assert parse_config(text).nodesets[0].apis == {api}
    assert ("boot_image" in text, "preemptible" in text) == (api is Api.COMPUTE, api is Api.TPU)


@pytest.mark.parametrize(("name", "written"), [("tpu7x-32", f"big/{BLOCK}"), ("v6e-16", "big")])
def test_init_names_the_reservation(cli, name, written):
    text = cli(*INIT, name, "--capacity", "reservation,spot", "--reservation", written).out
    first, second = parse_config(text).nodesets[0].capacity
    assert (first.reservation.name, second.reservation) == ("big", None)


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        (("tpu7x-32", "--api", "tpu"), "--api"),
        (("v4-32", "--api", "compute"), "--api"),
        (("tpu7x-640",), "--type"),
        (("tpu7x-32", "--capacity", "preemptible"), "--capacity"),
        (("tpu7x-32", "--capacity", "reservation"), "--reservation"),
        (("tpu7x-32", "--capacity", "spot", "--reservation", "big"), "--reservation"),
        (("tpu7x-32", "--capacity", "reserved", "--reservation", "a b"), "--reservation"),
        (("v6e-16", "--capacity", "reservation", "--reservation", ""), "--reservation"),
        (("v6e-16", "--capacity", "reservation", "--reservation", f"big/{BLOCK}"), "--reservation"),
    ],
)
def test_init_names_the_flag_at_fault(cli, flags, flag):
    result = cli(*INIT, *flags)
    assert (result.status, result.out) == (2, "")
    assert f"{flag}: " in result.err
