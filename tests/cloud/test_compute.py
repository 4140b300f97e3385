"""What is particular to Compute Engine. The discovery document checks every call and reply."""

import jsonschema
import msgspec
import pytest
from msgspec import structs

from slurm_tpu.cloud.backend import Call, CloudError
from slurm_tpu.cloud.compute import api, orders, replies, slices
from slurm_tpu.cloud.compute.replies import Problem, Problems
from slurm_tpu.config.model import Api
from slurm_tpu.core.model.cloud import EVERY_ZONE, FaultKind, TpuState
from tests.support import discovery
from tests.support.orders import configured_order
from tests.support.world import PROJECT, ZONE

BLOCK = "reservationBlocks/b1/reservationSubBlocks/s2"
EVERY_KEY = {
    "network": "net",
    "subnetwork": "sub",
    "enable_public_ip": True,
    "service_account": {"email": "worker@lab.example", "scopes": ["storage-ro"]},
    "labels": {"team": "vision"},
    "tags": ["slurm"],
    "metadata": {"enable-oslogin": "TRUE"},
    "data_disks": ["corpus"],
    "boot_image": "family/ours",
    "boot_disk_gb": 200,
    "boot_disk_key": "projects/keys/locations/us-east5/keyRings/ring/cryptoKeys/disks",
    "secure_boot": True,
}


def order(index=0, node_type="tpu7x-32", **keys):
    return configured_order(index, **{"node_type": node_type, "api": "compute", "hosts": 32} | keys)


@pytest.fixture
def backend(direct_cloud):
    return direct_cloud.backends[Api.COMPUTE]


@pytest.fixture
def control(direct_cloud):
    return direct_cloud.control


def made(backend, wanted):
    backend.create(wanted)
    return backend.get_slice(wanted.ref)


@pytest.mark.parametrize(
    ("node_type", "more", "hosts"),
    [
        ("tpu7x-8", {}, 1),
        ("tpu7x-128", {}, 16),
        ("v5litepod-1", {}, 1),
        ("v5litepod-4", {}, 1),
        ("v5litepod-8", {}, 1),
        ("v5litepod-8", {"hosts_per_slice": 2}, 2),
        ("v5litepod-32", {}, 8),
        ("v5p-8", {}, 1),
        ("v5p-16", {}, 2),
        ("v6e-1", {}, 1),
        ("v6e-4", {}, 1),
        ("v6e-8", {}, 1),
        ("v6e-8", {"hosts_per_slice": 2}, 2),
    ],
)
def test_each_shape_comes_up_with_every_key_and_in_googles_order(
    backend, control, node_type, more, hosts
):
    control.add_image(f"projects/{PROJECT}/global/images/family/ours")
    found = made(backend, order(0, node_type, **EVERY_KEY, **more))
    (truth,) = control.tpus()
    assert (truth["accelerator_type"], found.accelerator_type) == (node_type, node_type)
    assert list(backend.addresses(found)) == truth["addresses"]
    assert (len(truth["addresses"]), found.labels["team"]) == (hosts, "vision")


def test_the_emulators_order_is_not_that_of_the_names(backend):
    found = made(backend, order(0, "tpu7x-128"))
    names = [found.vms[address] for address in backend.addresses(found)]
    assert names != sorted(names)


def test_every_key_reaches_the_vm():
    body = orders.instance(order(0, "tpu7x-8", **EVERY_KEY)).body
    boot, data = body["disks"]
    assert boot["initializeParams"]["sourceImage"].endswith("/images/family/ours")
    assert (boot["initializeParams"]["diskSizeGb"], boot["autoDelete"]) == ("200", True)
    assert (data["source"].rpartition("/")[2], data["autoDelete"]) == ("corpus", False)
    (interface,) = body["networkInterfaces"]
    assert interface.keys() == {"network", "subnetwork", "nicType", "accessConfigs"}
    assert body["serviceAccounts"][0]["email"] == "worker@lab.example"
    assert (body["tags"]["items"], body["labels"]["team"]) == (["slurm"], "vision")
    assert {"key": "enable-oslogin", "value": "TRUE"} in body["metadata"]["items"]


@pytest.mark.parametrize("node_type", ["tpu7x-8", "tpu7x-32"])
@pytest.mark.parametrize("owner", [PROJECT, "owner"])
def test_a_sub_block_of_a_calendar_reservation_can_be_asked_for(backend, control, owner, node_type):
    control.add_reservation(owner, ZONE, "big", 16, [PROJECT], calendar=True, blocks=[BLOCK])
    name = f"projects/{owner}/reservations/big/"
    entry = {"kind": "reservation", "calendar": True}
    right = order(0, node_type, capacity=[entry | {"reservation": name + BLOCK}])
    wrong = order(1, node_type, capacity=[entry | {"reservation": f"{name}reservationBlocks/b9"}])
    assert made(backend, right).state is TpuState.READY
    fault = backend.get_operation(backend.create(wrong)).fault
    assert (fault or backend.get_slice(wrong.ref).fault).kind is FaultKind.INVALID


def test_a_group_waits_for_ever_while_its_operation_succeeds(backend, control, direct_cloud):
    control.set_capacity(ZONE, 0)
    operation = backend.create(order())
    direct_cloud.sleep(86400)
    assert (backend.get_operation(operation).done, backend.get_operation(operation).fault) == (
        True,
        None,
    )
    assert backend.get_slice(order().ref).state is TpuState.PENDING
    control.set_capacity(ZONE, None)
    direct_cloud.sleep(10)
    assert backend.get_slice(order().ref).state is TpuState.READY


def test_a_group_can_fail_with_every_vm_running(backend, control):
    backend.create(order())
    control.fail_link("lab-pod-0")
    found = backend.get_slice(order().ref)
    assert (found.state, found.dead, len(found.vms)) == (TpuState.BROKEN, True, 4)
    assert "link" in found.fault.message


def test_one_vm_that_powers_off_fails_its_group(backend, control):
    control.power_off(min(made(backend, order()).vms.values()))
    assert backend.get_slice(order().ref).dead


@pytest.mark.parametrize(
    ("topology", "waits", "model", "statuses", "state"),
    [
        ("INCOMPLETE", False, "SPOT", "TERMINATED TERMINATED", TpuState.PREEMPTED),
        ("INCOMPLETE", False, "STANDARD", "TERMINATED STOPPED", TpuState.BROKEN),
        ("INCOMPLETE", False, "STANDARD", "TERMINATED RUNNING", TpuState.BROKEN),
        ("ACTIVATING", False, "SPOT", "TERMINATED TERMINATED", TpuState.PREEMPTED),
        ("INCOMPLETE", True, "STANDARD", "TERMINATED TERMINATED", TpuState.PENDING),
        ("INCOMPLETE", False, "SPOT", "TERMINATED STOPPING", TpuState.READY),  # it saves its work
        ("INCOMPLETE", False, "STANDARD", "TERMINATED STAGING", TpuState.PENDING),
        ("INCOMPLETE", False, "STANDARD", "RUNNING STAGING", TpuState.CREATING),
        ("INCOMPLETE", False, "STANDARD", "RUNNING RUNNING", TpuState.CREATING),
        ("INCOMPLETE", False, "STANDARD", "", TpuState.PENDING),
        ("ACTIVATING", False, "STANDARD", "TERMINATED RUNNING", TpuState.CREATING),
        ("ACTIVATING", False, "STANDARD", "TERMINATED", TpuState.PENDING),
        ("REACTIVATING", False, "STANDARD", "TERMINATED TERMINATED", TpuState.REPAIRING),
    ],
)
def test_a_group_is_lost_once_its_stopped_vms_keep_it_inactive(
    topology, waits, model, statuses, state
):
    common = {"name": "lab-pod-0", "creationTimestamp": "2027-01-01T00:00:00Z"}
    status = {
        "appliedAcceleratorTopologies": [{"state": topology}],
        "bulkInstanceOperation": {"inProgress": waits},
    }
    group = msgspec.convert(common | {"targetSize": 2, "status": status}, replies.Group)
    vm = common | {"scheduling": {"provisioningModel": model}}
    vms = [msgspec.convert(vm | {"status": each}, replies.Instance) for each in statuses.split()]
    assert slices.of_group(order().ref, group, vms).state is state


def test_flex_start_leaves_an_empty_group_that_is_ours(backend, direct_cloud):
    wanted = order(capacity=[{"kind": "flex_start", "max_run_duration": "1h"}])
    assert made(backend, wanted).live
    direct_cloud.sleep(3601)
    (found,) = backend.list_slices(PROJECT, EVERY_ZONE).items
    assert (found.state, found.dead, found.labels) == (TpuState.PARTIAL, True, wanted.labels)


def test_slices_share_a_template_and_a_policy_until_the_last_has_gone(backend, control):
    first, second = made(backend, order(0)), made(backend, order(1))
    backend.delete(first)
    assert (len(control.leftovers()), backend.list_unused(PROJECT)) == (2, ())
    backend.delete(second)
    for each in backend.list_unused(PROJECT):
        backend.delete_unused(each)
    assert control.leftovers() == []
    assert made(backend, order(0)).live  # though this process had only just made them


def test_google_keeps_a_template_that_has_come_into_use(backend, control):
    backend.delete(made(backend, order(0)))
    unused = backend.list_unused(PROJECT)
    backend.create(order(1))
    faults_met = {backend.get_operation(backend.delete_unused(each)).fault.kind for each in unused}
    assert (faults_met, len(control.leftovers())) == ({FaultKind.CONFLICT}, 2)


def test_a_template_that_is_slow_to_make_is_waited_for_within_one_calls_time(
    backend, control, direct_cloud
):
    control.set_latency(update=45)
    with pytest.raises(CloudError) as caught:
        backend.create(order())
    assert (caught.value.fault.kind, control.tpus()) == (FaultKind.TRANSIENT, [])
    assert made(backend, order()).live


def test_vms_stay_a_slice_while_a_listing_misses_their_group(backend, control):
    backend.create(order())
    control.inject("empty", "ListGroups", times=None)
    (found,) = backend.list_slices(PROJECT, EVERY_ZONE).items
    assert (found.ref, found.live) == (order().ref, True)
    assert backend.get_slice(found.ref).parts == (orders.zonal(found.ref, orders.GROUPS),)


def test_the_vms_of_an_earlier_group_are_not_its_successors(backend, control, direct_cloud):
    old = made(backend, order(spot=True))
    control.preempt("lab-pod-0")
    control.inject("stale", "ListInstances", times=None)
    backend.delete(old)
    direct_cloud.sleep(1)
    found = made(backend, order(spot=True))
    assert (found.state, found.vms, backend.addresses(found)) == (TpuState.READY, {}, ())


def test_a_vm_that_no_slurm_tpu_made_shows_only_by_name(backend, control):
    control.plant_vm(PROJECT, ZONE, "lab-pod-0")
    assert backend.list_slices(PROJECT, EVERY_ZONE).items == ()
    assert backend.get_slice(order().ref).labels == {}


@pytest.mark.parametrize("node_type", ["tpu7x-8", "tpu7x-32"])
def test_a_missing_image_is_the_admins_mistake(backend, node_type):
    with pytest.raises(CloudError, match="images/nope") as caught:
        backend.create(order(0, node_type, boot_image="nope"))
    assert caught.value.fault.kind is FaultKind.NOT_FOUND


def test_the_rate_limit_is_a_403_that_ends_on_the_minute(backend, control, direct_cloud):
    control.set_compute_rate("writes", 1)
    direct_cloud.sleep(50)
    backend.create(order(0, "tpu7x-8"))
    with pytest.raises(CloudError) as caught:
        backend.create(order(1, "tpu7x-8"))
    assert caught.value.fault.kind is FaultKind.RATE_LIMIT
    direct_cloud.sleep(10)
    assert made(backend, order(1, "tpu7x-8")).live


def test_a_lost_reply_is_asked_for_again_under_its_request_id(served_cloud):
    backend = served_cloud.backends[Api.COMPUTE]
    served_cloud.control.inject("lost_reply", "CreateInstance")
    assert backend.get_operation(backend.create(order(0, "tpu7x-8"))).fault is None
    assert len(served_cloud.control.tpus()) == 1


def test_a_zone_offers_the_slices_of_its_machine_types(backend, control):
    control.set_machine_types(ZONE, ["tpu7x-standard-4t", "ct6e-standard-8t"])
    types = api.accelerator_types(backend._api, PROJECT, ZONE)
    assert {name for name in types if not name.startswith("tpu7x")} == {"v6e-8"}
    assert api.has_image(backend._api, orders.boot_image(order().nodeset))


@pytest.mark.parametrize(
    ("codes", "message", "kind"),
    [
        ("INSUFFICIENT_CAPACITY", "Waiting for resources", FaultKind.STOCKOUT),
        (
            "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
            "is currently unavailable in",
            FaultKind.STOCKOUT,
        ),
        ("REGION_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "", FaultKind.STOCKOUT),
        ("POOL_CAPACITY_INSUFFICIENT", "", FaultKind.STOCKOUT),
        ("IP_SPACE_EXHAUSTED", "", FaultKind.QUOTA),
        ("IP_SPACE_EXHAUSTED_WITH_DETAILS", "", FaultKind.QUOTA),
        ("VM_MIN_COUNT_NOT_REACHED QUOTA_EXCEEDED", "Quota 'X' exceeded", FaultKind.QUOTA),
        ("CONDITION_NOT_MET", "requires reservation to be in READY state", FaultKind.RESERVATION),
        ("CONDITION_NOT_MET", "Unsupported TPU configuration", FaultKind.INVALID),
        ("SERVICE_ACCOUNT_ACCESS_DENIED", "", FaultKind.PERMISSION),
        ("RESOURCE_OPERATION_RATE_EXCEEDED", "", FaultKind.RATE_LIMIT),
        ("SOMETHING_NEW", "a nodeset called quota", FaultKind.TRANSIENT),
    ],
)
def test_problems_are_sorted(codes, message, kind):
    problems = Problems(errors=tuple(Problem(code=code, message=message) for code in codes.split()))
    assert replies.problems_fault(problems).kind is kind


def test_a_proxys_404_does_not_say_that_a_slice_is_gone():
    assert replies.refusal_fault(404, b"<html>no such page</html>").kind is FaultKind.TRANSIENT


@pytest.mark.parametrize(
    "change",
    [
        {"body": {"name": "x", "labels": {}}},
        {"body": {"targetSizePolicy": {"mode": "bulk"}}},
        {"query": {"fields": "selfLink,statusText"}},
        {"query": {"returnPartialSuccess": "true"}},
        {"method": "PUT"},
    ],
)
def test_the_discovery_document_refuses_what_google_lacks(change):
    call = Call("POST", f"projects/p/zones/{ZONE}/instanceGroupManagers", {}, {"name": "x"})
    assert discovery.check(call, 200, {}) == "compute.instanceGroupManagers.insert"
    with pytest.raises((jsonschema.ValidationError, AssertionError, KeyError, ValueError)):
        discovery.check(structs.replace(call, **change), 200, {})
