"""The request for each way of writing a nodeset. UPDATE_GOLDEN=1 rewrites the golden files."""

import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.tpu import orders
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Reservation, Tier
from slurm_tpu.core.model.cloud import FaultKind, Order, TpuState
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.orders import LABELS, PROJECT, ZONE, order, ref

GOLDEN = Path(__file__).parent / "golden"
COMPUTE = "https://www.googleapis.com/compute/v1"


def entry(**keys):
    return {"capacity": [keys]}


def reservation(name):
    return entry(kind="reservation", reservation=name)


CASES = [
    ("on_demand", {}),
    ("on_demand", entry(kind="on_demand")),
    ("on_demand_queued", entry(kind="on_demand", queued=True, max_wait=300)),
    ("spot", {"spot": True}),
    ("spot", entry(kind="spot")),
    ("spot_queued", entry(kind="spot", queued=True, max_wait="5m")),
    ("preemptible", {"preemptible": True}),
    ("flex_start", entry(kind="flex_start", max_run_duration="4h")),
    ("reservation_any", {"reserved": True}),
    ("reservation_any_queued", entry(kind="reservation", queued=True)),
    ("reservation_own", reservation("big")),
    ("reservation_own", reservation(f"projects/{PROJECT}/reservations/big")),
    ("reservation_shared", reservation("projects/the-owner/reservations/big")),
    ("reservation_shared", reservation(f"projects/the-owner/zones/{ZONE}/reservations/big")),
    ("reservation_shared", reservation(f"projects/the-owner/locations/{ZONE}/reservations/big")),
    (
        "reservation_shared",
        reservation(f"{COMPUTE}/projects/the-owner/zones/{ZONE}/reservations/big"),
    ),
    ("reservation_calendar", entry(kind="reservation", reservation="big", calendar=True)),
    ("reservation_own", entry(kind="reservation", reservation="big", calendar=False)),
    ("reservation_shared_any", reservation(f"projects/the-owner/locations/{ZONE}/reservations/-")),
    (
        "every_input",
        {
            "node_type": None,
            "accelerator_config": {"version": "V5LITE_POD", "topology": "4x4"},
            "tf_version": "2.14.0",
            "data_disks": ["datasets"],
            "network": "projects/net-host/global/networks/shared",
            "subnetwork": f"{COMPUTE}/projects/net-host/regions/us-east5/subnetworks/tpus",
            "enable_public_ip": True,
            "service_account": {
                "email": "tpu@my-project.iam.gserviceaccount.com",
                "scopes": ["https://www.googleapis.com/auth/cloud-platform"],
            },
            "tags": ["slurm"],
        },
    ),
]


def order_for(keys):
    nodeset = {"nodeset_name": "pod", "zone": ZONE, "node_type": "v6e-16", "docker_image": "w:1"}
    config = {
        "cluster_name": "lab",
        "project_id": PROJECT,
        "slurm": {"controller": "ctl:6817"},
        "auth": {"munge_key_file": "/mnt/munge.key"},
        "nodesets": [nodeset | {"node_count_dynamic_max": 4, "service_account": "default"} | keys],
    }
    (nodeset,) = parse_config(json.dumps(config)).nodesets
    return Order(ref(), nodeset, nodeset.capacity[0], LABELS, {"startup-script": "true"})


@pytest.mark.parametrize(("name", "keys"), CASES)
def test_the_request_matches_its_golden_file(name, keys):
    wanted = order_for(keys)
    queued = wanted.entry.queued
    request = {
        "api": orders.api_version(wanted),
        "queuedResource" if queued else "node": (
            orders.queued_body(wanted) if queued else orders.node_body(wanted)
        ),
    }
    path = GOLDEN / f"{name}.json"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(json.dumps(request, indent=2) + "\n")
    assert request == json.loads(path.read_text())


@pytest.mark.parametrize(("name", "keys"), CASES)
def test_the_emulator_grants_the_request(name, keys):
    clock = FakeClock()
    backend = DirectBackend(clock)
    owner = "the-owner" if "shared" in name else PROJECT
    backend.control.add_reservation(owner, ZONE, "big", 16, [PROJECT], calendar="calendar" in name)
    backend.create(order_for(keys))
    clock.advance(60)
    assert backend.get_tpu(ref()).state is TpuState.READY
    in_use = backend.compute.reservation(owner, ZONE, "big").chips_in_use
    assert in_use == (16 if name.startswith("reservation") else 0)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (reservation("big"), "needs the provisioning model RESERVATION_BOUND"),
        (entry(kind="reservation", queued=True), "A target reservation must be specified"),
    ],
)
def test_a_calendar_mode_reservation_serves_no_other_request(keys, cause):
    clock = FakeClock()
    backend = DirectBackend(clock)
    backend.control.add_reservation(PROJECT, ZONE, "big", 16, calendar=True)
    backend.create(order_for(keys))
    clock.advance(60)
    fault = backend.get_queued(ref()).fault
    assert (fault.kind, backend.get_tpu(ref())) == (FaultKind.INVALID, None)
    assert cause in fault.message


def test_the_emulator_binds_no_request_to_an_unnamed_reservation():
    unnamed = order(kind=Tier.RESERVATION, calendar=True, queued=True, max_wait=60)
    with pytest.raises(CloudError, match="A target reservation must be specified"):
        DirectBackend(FakeClock()).create(unnamed)


def test_the_orders_expiry_outranks_the_entries():
    body = orders.queued_body(replace(order(queued=True, max_wait=600), expires_in=45))
    assert body["queueingPolicy"] == {"validUntilDuration": "45s"}


@pytest.mark.parametrize(
    "impossible",
    [
        order(queued=True),
        replace(order(queued=True, max_wait=60), expires_in=-1),
        order(kind=Tier.PREEMPTIBLE, queued=True, max_wait=60),
        order(kind=Tier.FLEX_START),
        order(kind=Tier.RESERVATION, reservation=Reservation(project="owner", name="big")),
    ],
)
def test_an_order_that_would_lose_its_tier_or_its_expiry_is_not_sent(impossible):
    backend = DirectBackend(FakeClock())
    with pytest.raises(CloudError) as caught:
        backend.create(impossible)
    assert caught.value.fault.kind is FaultKind.INVALID
    assert backend.control.calls() == []
