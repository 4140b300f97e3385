import pytest

from slurm_tpu.checks.config import check_config
from slurm_tpu.config.model import CapacityEntry, Reservation, Tier
from tests.config.builders import POD, config_with, nodeset_with, refusal

HOME = ("us-east5-b",)
FLEX = {"kind": "flex_start", "max_run_duration": "2h"}
BIG = {"kind": "reservation", "reservation": "big"}
TWO_ZONES = {"zones": ["us-east5-a", "us-east5-b"]}


def entry(**written):
    (only,) = nodeset_with(capacity=[written]).capacity
    return only


def reserved(path):
    return {"capacity": [{"kind": "reservation", "reservation": path}]}


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ({}, Tier.ON_DEMAND),
        ({"spot": True}, Tier.SPOT),
        ({"preemptible": True, "reserved": "false"}, Tier.PREEMPTIBLE),
        ({"reserved": True}, Tier.RESERVATION),
        ({"capacity": ["Spot"], "preemptible": False}, Tier.SPOT),
    ],
)
def test_a_flag_is_a_capacity_list_of_one(flags, kind):
    assert nodeset_with(**flags).capacity == (CapacityEntry(kind=kind, zones=HOME),)


def test_entries_and_zones_keep_their_order():
    zones = ["us-east5-c", "us-east5-a"]
    written = [{"kind": "spot", "zones": zones}, {"kind": "on-demand", "max_slices": 0}]
    assert nodeset_with(capacity=written).capacity == (
        CapacityEntry(kind=Tier.SPOT, zones=tuple(zones)),
        CapacityEntry(kind=Tier.ON_DEMAND, zones=HOME, max_slices=0),
    )


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        ("big", "mine"),
        ("projects/owner/reservations/big", "owner"),
        ("projects/123456/zones/us-east5-b/reservations/big", "123456"),
        ("projects/owner/locations/us-east5-b/reservations/big", "owner"),
        ("//compute.googleapis.com/projects/owner/zones/us-east5-b/reservations/big", "owner"),
        (
            "https://tpu.googleapis.com/v2alpha1/projects/o/locations/us-east5-b/reservations/big",
            "o",
        ),
        ("https://www.googleapis.com/compute/v1/projects/o/zones/us-east5-b/reservations/big", "o"),
    ],
)
def test_a_named_reservation_keeps_its_owner_and_queues(path, owner):
    named = Reservation(project=owner, name="big")
    expected = CapacityEntry(
        kind=Tier.RESERVATION, zones=HOME, reservation=named, queued=True, max_wait=600
    )
    assert nodeset_with(**reserved(path)).capacity == (expected,)
    assert nodeset_with(reservation=path).capacity == (expected,)


def test_an_entry_that_asks_to_queue_waits_half_the_resume_timeout_unless_told():
    assert entry(kind="spot", queued=True).max_wait == 600
    assert entry(kind="reservation", reservation="big", queued=True).max_wait == 600
    assert entry(kind="on_demand", queued=True, max_wait="15m").max_wait == 900
    assert entry(**FLEX) == CapacityEntry(
        kind=Tier.FLEX_START, zones=HOME, queued=True, max_wait=600, max_run_duration=7200
    )


@pytest.mark.parametrize(
    ("capacity_list", "resume_timeout", "waits"),
    [
        ([BIG, "spot", "on_demand"], "20m", [600, 0, 0]),
        ([BIG, "spot"], "2h", [900, 0]),
        ([BIG, BIG | {"reservation": "small"}, "spot"], "20m", [300, 300, 0]),
        ([BIG | TWO_ZONES, "spot"], "20m", [300, 0]),
        ([BIG, FLEX], "20m", [300, 600]),
        ([BIG, FLEX], "2m", [30, 60]),
        ([BIG, FLEX | {"max_wait": "15m"}], "20m", [120, 900]),
        ([BIG, FLEX | {"max_slices": 0}], "20m", [600, 600]),
        ([BIG | {"max_wait": 30}, "spot"], "20m", [30, 0]),
    ],
)
def test_a_named_reservation_waits_minutes_and_leaves_time_for_later_entries(
    capacity_list, resume_timeout, waits
):
    pod = POD | {
        "capacity": capacity_list,
        "timeouts": {"resume_timeout": resume_timeout},
        "egress": "nat",
        "network_storage": [{"remote_mount": "gs://runs", "local_mount": "/runs"}],
    }
    config = config_with(nodesets=[pod])
    assert [each.max_wait for each in config.nodesets[0].capacity] == waits
    assert [each for each in check_config(config) if each.level == "warning"] == []


def test_the_default_wait_fits_a_short_resume_timeout():
    assert (
        nodeset_with(reservation="big", timeouts={"resume_timeout": 40}).capacity[0].max_wait == 20
    )


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (
            {"preemptible": True, "reserved": True},
            "preemptible and reserved cannot be set together",
        ),
        ({"spot": True, "capacity": ["spot"]}, "cannot stand beside a capacity list"),
        ({"reservation": "big", "reserved": False}, "a reservation is named"),
        ({"capacity": []}, "the list is empty"),
        ({"capacity": ["sopt"]}, "did you mean spot?"),
        ({"capacity": [{"max_slices": 1}]}, "kind: is required"),
        ({"capacity": [{"kind": "spot", "max_slices": -1}]}, "out of range"),
        ({"capacity": [{"kind": "spot", "reservation": "big"}]}, "only to kind reservation"),
        ({"capacity": [{"kind": "spot", "max_wait": 5}]}, "add queued: true"),
        ({"capacity": [{"kind": "preemptible", "queued": True}]}, "cannot queue"),
        ({"capacity": [FLEX | {"queued": False}]}, "only through its queue"),
        ({"capacity": [FLEX | {"max_wait": "1h"}]}, "within the resume_timeout of 20m"),
        ({"capacity": [FLEX | {"max_run_duration": "8d"}]}, "the limits are 1m and 7d"),
        ({"capacity": ["flex_start"]}, "max_run_duration: is required"),
        ({"capacity": [FLEX], "partition_conf": {"MaxTime": 121}}, "longer than max_run_duration"),
        (reserved("projects//reservations/big"), "does not name a reservation"),
        (reserved("projects/owner/reservations/"), "does not name a reservation"),
        (reserved("owner/big"), "does not name a reservation"),
        (reserved("projects/o/zones/us-west1-a/reservations/big"), "us-west1-a, not us-east5-b"),
        (reserved("big/reservationBlocks/b"), "cannot target a block"),
        (reserved("projects/o/reservations/r/reservationBlocks/b/reservationSubBlocks/s"), "block"),
        (
            {"data_disks": ["d"], "capacity": [{"kind": "spot", "zones": ["us-east5-a"]}]},
            "us-east5-a cannot attach data_disks",
        ),
        (
            {"subnetwork": "s", "capacity": [{"kind": "spot", "zones": "us-east5-a, us-west1-a"}]},
            "us-west1-a is outside us-east5",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(written, message):
    assert message in refusal(**written)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"kind": "reservation"}, "calendar: needs the reservation's name"),
        (
            {"kind": "reservation", "reservation": "projects/owner/reservations/-"},
            "calendar: needs the reservation's name",
        ),
        ({"kind": "reservation", "reservation": "a b"}, "capacity[0].reservation: 'a b'"),
        ({"kind": "spot"}, "calendar: applies only to kind reservation"),
    ],
)
def test_calendar_mode_needs_a_named_reservation(entry, cause):
    assert cause in refusal(capacity=[entry | {"calendar": True}])


def test_a_reservations_end_needs_a_time_zone():
    entry = {"kind": "reservation", "ends_at": "2027-03-31T16:00:00"}
    assert "ends_at" in refusal(capacity=[entry])
