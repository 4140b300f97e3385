"""What the driver counts on, of either backend, with one host or several, direct or served."""

import json

import pytest
from msgspec import structs

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import EVERY_ZONE, Deletion, FaultKind, TpuState
from tests.support.orders import configured_order
from tests.support.world import OTHER_ZONE, PROJECT, ZONE

FOR_EVER = 3600
SHARED = "projects/owner/reservations/big"


class Subject:
    def __init__(self, cloud, api, node_type):
        self.control, self.keys = cloud.control, {"api": api, "node_type": node_type}
        self.ref, self.hosts = self.order().ref, self.order().nodeset.accelerator.hosts
        self.backend = cloud.backends[self.ref.api]

    def order(self, index=0, **keys):
        return configured_order(index, **self.keys | keys)

    def create(self, **keys):
        """The slice, and the fault that its operation or its own state shows."""
        try:
            operation = self.backend.get_operation(self.backend.create(self.order(**keys)))
        except CloudError as error:
            return self.read(), error.fault
        found = self.read()
        return found, operation.fault or (found and found.fault)

    def read(self):
        """A listing of its zone, one of all zones and a read by name must agree."""
        by_name = self.backend.get_slice(self.ref)
        for zone in (ZONE, EVERY_ZONE):
            listed = [s for s in self.backend.list_slices(PROJECT, zone).items if s.ref == self.ref]
            assert listed == ([by_name] if by_name else [])
        return by_name and structs.replace(by_name, addresses=self.backend.addresses(by_name))


@pytest.fixture(params=["direct_cloud", "served_cloud"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["tpu v6e-8", "tpu v6e-16", "compute v6e-8", "compute v6e-16"])
def subject(request, cloud):
    return Subject(cloud, *request.param.split())


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "on_demand"},
        {"kind": "spot"},
        {"kind": "flex_start", "max_run_duration": "1h"},
        {"kind": "reservation", "reservation": SHARED},
    ],
    ids=lambda entry: entry["kind"],
)
def test_a_slice_comes_up_on_its_tier_and_one_delete_removes_it(subject, entry):
    subject.control.add_reservation("owner", ZONE, "big", 16, [PROJECT], specific=True)
    found, fault = subject.create(capacity=[entry])
    (truth,) = subject.control.tpus()
    assert (found.state, fault, truth["tier"]) == (TpuState.READY, None, entry["kind"])
    assert found.labels == subject.order(capacity=[entry]).labels
    assert found.accelerator_type == subject.keys["node_type"]
    assert list(found.addresses) == truth["addresses"]
    assert len(found.addresses) == subject.hosts

    subject.backend.delete(found)
    assert (subject.read(), subject.control.tpus(), subject.control.queued()) == (None, [], [])


def test_a_second_create_is_a_conflict_and_makes_nothing(subject):
    first, _ = subject.create()
    again, fault = subject.create()
    assert (again, fault.kind, len(subject.control.tpus())) == (first, FaultKind.CONFLICT, 1)


def test_a_create_whose_reply_is_lost_shows_by_name(subject):
    for method in ("CreateNode", "CreateInstance", "CreateGroup"):
        subject.control.inject("lost_reply", method)
    found, _ = subject.create()
    assert (found.state, len(subject.control.tpus())) == (TpuState.READY, 1)


def test_a_stockout_is_told_and_leaves_no_hosts(subject):
    subject.control.set_capacity(ZONE, 0)
    found, fault = subject.create()
    assert fault.kind is FaultKind.STOCKOUT
    assert found is None or not found.has_hosts


def test_quota_is_told(subject):
    for where in (ZONE, "us-east5"):
        subject.control.set_quota(PROJECT, where, 0)
    assert subject.create()[1].kind is FaultKind.QUOTA


@pytest.mark.parametrize(("chips", "kind"), [(4, FaultKind.RESERVATION), (0, FaultKind.INVALID)])
def test_a_full_reservation_is_told_from_a_missing_one(subject, chips, kind):
    if chips:
        subject.control.add_reservation("owner", ZONE, "big", chips, [PROJECT])
    assert subject.create(reservation=SHARED)[1].kind is kind


def test_a_request_that_waits_can_be_deleted(subject):
    subject.control.set_capacity(ZONE, 0)
    found, _ = subject.create(capacity=[{"kind": "flex_start", "max_run_duration": "1h"}])
    assert (found.state, found.queued, found.live) == (TpuState.PENDING, True, False)
    subject.backend.delete(found)
    assert subject.read() is None


def test_a_preempted_slice_is_dead_and_can_be_deleted(subject):
    subject.create(spot=True)
    subject.control.preempt(subject.ref.name)
    found = subject.read()
    assert (found.state, found.dead) == (TpuState.PREEMPTED, True)
    subject.backend.delete(found)
    assert subject.read() is None


def test_a_job_keeps_its_slice_through_the_notice(subject):
    subject.create(spot=True)
    subject.control.preempt(subject.ref.name, notice=FOR_EVER)
    assert subject.read().live


def test_a_delete_under_way_shows(subject):
    found, _ = subject.create()
    subject.control.set_latency(delete=FOR_EVER)
    subject.backend.delete(found)
    assert (subject.read().state, subject.read().deletion) == (
        TpuState.DELETING,
        Deletion.UNDER_WAY,
    )


def test_a_repair_shows_and_brings_new_addresses(subject):
    before, _ = subject.create()
    subject.control.repair(subject.ref.name, 0)
    assert list(subject.read().addresses) == subject.control.tpus()[0]["addresses"]
    assert set(subject.read().addresses).isdisjoint(before.addresses)
    subject.control.repair(subject.ref.name, FOR_EVER)
    assert subject.read().state is TpuState.REPAIRING


def test_labels_can_be_replaced(subject):
    found, _ = subject.create()
    wanted = found.labels | {labels.OWNER: "another"}
    assert subject.backend.get_operation(subject.backend.relabel(subject.ref, wanted)).done
    assert subject.read().labels == wanted


def test_a_boot_report_counts_only_for_the_host_that_wrote_it(subject):
    found, _ = subject.create()
    assert subject.backend.boot_reports(found) == ()
    last = subject.hosts - 1
    for writer in range(subject.hosts):
        text = json.dumps({"worker": last, "at": 1, "stage": "pull", "error": f"from {writer}"})
        subject.control.write_guest_attribute(subject.ref.name, writer, "slurm-tpu/boot", text)
    (report,) = subject.backend.boot_reports(found)
    assert (report.worker, report.error) == (last, f"from {last}")


def test_a_listing_has_every_page_and_names_the_zone_that_is_silent(subject):
    orders = [subject.order(0), subject.order(1), subject.order(0, zone=OTHER_ZONE)]
    for order in orders:
        subject.backend.create(order)
    subject.control.set_page_limit(1)
    listing = subject.backend.list_slices(PROJECT, EVERY_ZONE)
    assert {each.ref for each in listing.items} == {order.ref for order in orders}

    subject.control.set_unreachable([OTHER_ZONE])
    listing = subject.backend.list_slices(PROJECT, EVERY_ZONE)
    assert (len(listing.items), listing.unreachable) == (2, (OTHER_ZONE,))


@pytest.mark.parametrize(
    ("fault", "kind"), [("denied", FaultKind.PERMISSION), ("rate_limit", FaultKind.RATE_LIMIT)]
)
def test_a_refused_read_is_never_an_empty_answer(subject, fault, kind):
    subject.control.inject(fault, times=None)
    reads = (lambda: subject.backend.list_slices(PROJECT, ZONE), subject.read)
    for read in reads:
        with pytest.raises(CloudError) as caught:
            read()
        assert caught.value.fault.kind is kind
