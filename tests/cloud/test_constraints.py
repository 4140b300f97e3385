"""Organisation policies: the keys that satisfy them, and what a refusal tells the admin."""

import json

import pytest

from slurm_tpu.cloud.compute import replies
from slurm_tpu.cloud.tpu.replies import FaultOrigin, sort_fault
from slurm_tpu.core.model.cloud import FaultKind, TpuState
from slurm_tpu.core.model.hosts import our_reason
from slurm_tpu.sandbox.emulator.constraints import Constraints
from tests.support.orders import configured_order
from tests.support.world import OTHER_ZONE, ZONE, World, make_config, nodeset

KEY = "projects/keys/locations/us-east5/keyRings/ring/cryptoKeys/disks"
HARDENED = {"secure_boot": True, "boot_disk_key": KEY}
SHARED = {"subnetwork": "projects/host/regions/us-east5/subnetworks/tpus"}
CREATES = ("CreateNode", "CreateQueuedResource", "CreateInstance", "CreateGroup")
ONE_VM, GROUP = ({"api": "compute", "node_type": name} for name in ("v6e-8", "v6e-16"))


@pytest.fixture
def constraints(mocker):
    """Those of any emulator that a later fixture starts."""
    return mocker.patch("slurm_tpu.sandbox.emulator.api.Constraints", return_value=Constraints())()


def world_under(tmp_path, constraint, allowed=(), **keys):
    world = World(tmp_path, make_config(nodeset(**keys)))
    world.cloud.api.constraints.enforce(constraint, allowed)
    return world


@pytest.mark.parametrize(
    ("constraint", "keys", "next_step"),
    [
        ("compute.requireShieldedVm", {}, "secure_boot"),
        ("compute.requireShieldedVm", ONE_VM, "secure_boot"),
        ("compute.requireShieldedVm", GROUP, "secure_boot"),
        ("gcp.restrictNonCmekServices", ONE_VM, "boot_disk_key"),
        ("gcp.restrictCmekCryptoKeyProjects", GROUP | HARDENED, "boot_disk_key"),
        ("compute.vmExternalIpAccess", ONE_VM | {"enable_public_ip": True}, "enable_public_ip"),
        ("compute.requireOsLogin", ONE_VM | {"metadata": {"enable-oslogin": "FALSE"}}, "oslogin"),
        ("compute.trustedImageProjects", ONE_VM, "boot_image"),
        ("compute.restrictSharedVpcHostProjects", SHARED, "subnetwork"),
        ("compute.restrictSharedVpcSubnetworks", ONE_VM | SHARED, "subnetwork"),
        ("compute.restrictNonConfidentialComputing", ONE_VM, "exempted"),
        ("gcp.resourceLocations", GROUP, "zones"),
    ],
)
def test_a_refusal_names_the_next_step_and_no_dearer_tier_is_asked(
    tmp_path, constraint, keys, next_step
):
    world = world_under(tmp_path, constraint, **keys, capacity=["spot", "on_demand"])
    world.slurm.submit("pod", 10, batch=False)
    world.advance(60)

    reason = world.slurm.hosts()["lab-pod-0"].reason
    assert constraint in reason
    assert next_step in reason.partition("; ")[2]
    creates = [call for method in CREATES for call in world.calls(method)]
    assert (len(creates), world.control.tpus()) == (1, [])


def test_a_zone_that_is_forbidden_gives_way_to_the_next(tmp_path):
    capacity = [{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]
    world = world_under(tmp_path, "gcp.resourceLocations", [OTHER_ZONE], **GROUP, capacity=capacity)
    world.start_job()
    assert [tpu["zone"] for tpu in world.control.tpus()] == [OTHER_ZONE]


def test_jobs_run_though_boot_reports_cannot_be_read(tmp_path):
    world = world_under(tmp_path, "compute.disableGuestAttributesAccess", **ONE_VM)
    world.control.set_latency(create=30)
    assert world.start_job().state == "RUNNING"
    assert {call["code"] for call in world.calls("GetInstanceAttributes")} == {
        "FAILED_PRECONDITION"
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"boot_disk_key": None},
        {},
        {"capacity": [{"kind": "spot", "queued": True}]},
        {"capacity": [{"kind": "flex_start", "max_run_duration": "1h"}]},
        ONE_VM,
        GROUP,
    ],
)
def test_the_keys_reach_google_through_the_real_clients(constraints, served_cloud, keys):
    order = configured_order(**HARDENED | keys)
    constraints.enforce("compute.requireShieldedVm")
    if order.nodeset.boot_disk_key:
        constraints.enforce("gcp.restrictNonCmekServices")
    backend = served_cloud.backends[order.ref.api]
    assert backend.get_operation(backend.create(order)).fault is None
    assert backend.get_slice(order.ref).state is TpuState.READY


@pytest.mark.parametrize(
    ("text", "kind", "next_step"),
    [
        (
            "Operation denied by org policies: [customConstraints/custom.smallVms]" + " x" * 300,
            FaultKind.INVALID,
            "policy custom.smallVms",
        ),
        (
            "Denied: [constraints/compute.managed.vmExternalIpAccess]",
            FaultKind.INVALID,
            "enable_public_ip",
        ),
        (
            "Constraint constraints/iam.disableCrossProjectServiceAccountUsage violated: "
            "service account",
            FaultKind.INVALID,
            "exempted",
        ),
        (
            f"Permission 'cloudkms.cryptoKeyVersions.useToEncrypt' denied on resource '{KEY}'" * 3,
            FaultKind.PERMISSION,
            "roles/cloudkms.cryptoKeyEncrypterDecrypter",
        ),
    ],
)
def test_a_refusal_is_known_under_any_code(text, kind, next_step):
    stockout = replies.Problem(code="VM_MIN_COUNT_NOT_REACHED", message=text)
    faults = [
        sort_fault(8, FaultOrigin.OPERATION, text),
        sort_fault(0, FaultOrigin.QUEUE, text),
        replies.problems_fault(replies.Problems(errors=(stockout,))),
        replies.refusal_fault(412, json.dumps({"error": {"message": text}}).encode()),
    ]
    for fault in faults:
        assert fault.kind is kind
        assert next_step in our_reason(f"Google refused the request: {fault.message}")
