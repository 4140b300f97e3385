"""The hosts' service account, when it is missing or the controller may not act as it."""

import json

import pytest

from slurm_tpu.cloud.compute import orders, replies
from slurm_tpu.cloud.tpu.orders import node_body
from slurm_tpu.cloud.tpu.replies import FaultOrigin, sort_fault
from slurm_tpu.core.model.cloud import FaultKind
from slurm_tpu.core.model.hosts import our_reason
from tests.support.orders import configured_order
from tests.support.world import World, make_config, nodeset

FIXES = ("roles/iam.serviceAccountUser", "service_account.email")
CREATES = ("CreateNode", "CreateQueuedResource", "CreateInstance", "CreateGroup")
LONGEST = f"{'a' * 30}@{'p' * 30}.example.com.iam.gserviceaccount.com"


@pytest.mark.parametrize("state", ["missing", "forbidden"])
@pytest.mark.parametrize(
    ("api", "node_type", "first"),
    [
        ("tpu", "v6e-8", {"kind": "spot"}),
        ("tpu", "v6e-16", {"kind": "spot", "queued": True}),
        ("compute", "v6e-8", {"kind": "spot"}),
        ("compute", "v6e-16", {"kind": "spot"}),
    ],
)
def test_the_reason_names_both_fixes_and_no_dearer_tier_is_asked(
    tmp_path, api, node_type, first, state
):
    keys = {"api": api, "node_type": node_type, "capacity": [first, "on_demand"]}
    world = World(tmp_path, make_config(nodeset(**keys, service_account=LONGEST)))
    world.control.set_account(LONGEST, state)
    job = world.slurm.submit("pod", 10, batch=False)
    world.advance(60)

    reason = world.slurm.hosts()["lab-pod-0"].reason
    assert all(part in reason and part in job.notices[0] for part in (LONGEST, *FIXES))
    assert not reason.endswith("...")
    creates = [call for method in CREATES for call in world.calls(method)]
    assert (len(creates), world.control.tpus(), world.control.queued()) == (1, [], [])


@pytest.mark.parametrize(
    ("code", "origin"),
    [
        (3, FaultOrigin.CALL),
        (5, FaultOrigin.OPERATION),
        (13, FaultOrigin.OPERATION),
        (0, FaultOrigin.QUEUE),
    ],
)
def test_the_tpu_api_may_blame_the_account_under_any_code(code, origin):
    fault = sort_fault(code, origin, "The service account a@b.c was not found. " + "x" * 999)
    assert fault.kind is FaultKind.PERMISSION
    assert all(fix in our_reason(fault.message) for fix in FIXES)


def test_trouble_with_the_controllers_own_account_is_not_blamed_on_the_hosts():
    text = "The service account a@b.c is disabled"
    refusal = json.dumps({"error": {"message": text}}).encode()
    found = [sort_fault(code, FaultOrigin.CALL, text) for code in (14, 16)]
    assert {fault.message for fault in (*found, replies.refusal_fault(401, refusal))} == {text}


@pytest.mark.parametrize(
    ("written", "on_tpu_api", "on_compute"),
    [
        (
            None,
            {"email": "slurm-worker@lab.iam.gserviceaccount.com"},
            "slurm-worker@lab.iam.gserviceaccount.com",
        ),
        ("default", None, "default"),
    ],
)
def test_each_api_is_asked_for_the_account(written, on_tpu_api, on_compute):
    order = configured_order(project_id="lab", service_account=written)
    assert node_body(order).get("serviceAccount") == on_tpu_api
    for body in (orders.instance(order).body, orders.template(order).body["properties"]):
        assert [each["email"] for each in body["serviceAccounts"]] == [on_compute]
