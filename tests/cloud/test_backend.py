"""One suite for the real client over gRPC and for the direct backend, so that they cannot drift."""

import json
import time

import pytest

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.cloud.tpu.backend import QueueState
from slurm_tpu.config.model import Endpoints, Reservation, Tier
from slurm_tpu.core.model.cloud import EVERY_ZONE, BootReport, FaultKind, Operation, TpuState
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.orders import LABELS, PROJECT, ZONE, order, ref

OTHER_ZONE = "us-east5-a"
FOR_EVER = 3600
QUEUED = {"queued": True, "max_wait": 600}
SHARED = {"kind": Tier.RESERVATION, "reservation": Reservation(project="owner", name="big")}


class World:
    """Every step takes no time unless a test says so, which keeps both backends deterministic."""

    def __init__(self, backend, compute, control, now, sleep):
        self.reservation = compute.reservation
        self.backend, self.control, self.now, self.sleep = backend, control, now, sleep
        control.set_latency(create=0, start=0, stop=0, delete=0, refuse=0, update=0, queue=0)

    def outcome(self, operation):
        """The kind of fault that it ended in, or None."""
        result = self.backend.get_operation(operation)
        assert result.done
        return result.fault and result.fault.kind

    def create(self, *args, **kwargs):
        return self.outcome(self.backend.create(order(*args, **kwargs)))

    def state(self, name="lab-pod-0"):
        tpu = self.backend.get_tpu(ref(name))
        return tpu and tpu.state

    def queue_state(self, name="lab-pod-0"):
        queued = self.backend.get_queued(ref(name))
        return queued and queued.state


@pytest.fixture(params=["direct", "grpc"])
def world(request):
    if request.param == "direct":
        clock = FakeClock()
        backend = DirectBackend(clock)
        yield World(backend, backend.compute, backend.control, clock, clock.advance)
        return
    with Emulator() as emulator:
        endpoints = Endpoints(
            tpu_grpc=emulator.grpc, tpu_rest=emulator.rest, compute=emulator.rest, insecure=True
        )
        yield World(
            connect(endpoints),
            connect_compute(endpoints),
            Control(emulator.rest),
            time.time,
            time.sleep,
        )


def refusal(call, *args, **kwargs):
    with pytest.raises(CloudError) as caught:
        call(*args, **kwargs)
    return caught.value.fault


def test_a_created_tpu_has_its_labels_and_an_address_a_host(world):
    before = world.now()
    assert world.create() is None
    tpu = world.backend.get_tpu(ref())
    assert (tpu.ref, tpu.state, tpu.accelerator_type) == (ref(), TpuState.READY, "v6e-16")
    assert (tpu.labels, tpu.queued) == (LABELS, False)
    assert list(tpu.addresses) == world.control.tpus()[0]["addresses"]
    assert len(set(tpu.addresses)) == 4
    assert before - 0.001 <= tpu.created_at <= world.now()
    assert world.backend.list_tpus(PROJECT, ZONE).items == (tpu,)


def test_create_returns_before_the_tpu_is_ready_and_it_cannot_be_deleted_meanwhile(world):
    world.control.set_latency(create=FOR_EVER)
    operation = world.backend.create(order())
    assert world.backend.get_operation(operation) == Operation(done=False)
    tpu = world.backend.get_tpu(ref())
    assert (tpu.state, tpu.addresses) == (TpuState.CREATING, ())
    assert refusal(world.backend.delete, ref()).kind is FaultKind.CONFLICT


def test_what_is_absent_is_none_to_a_read_and_not_found_to_a_change(world):
    assert world.backend.get_tpu(ref()) is None
    assert world.backend.get_queued(ref()) is None
    backend = world.backend
    for change in (backend.start, backend.stop, backend.delete, backend.withdraw):
        assert refusal(change, ref()).kind is FaultKind.NOT_FOUND
    operation = f"projects/{PROJECT}/locations/{ZONE}/operations/gone"
    assert refusal(backend.get_operation, operation).kind is FaultKind.NOT_FOUND


def test_a_name_is_taken_until_its_tpu_is_deleted(world):
    world.create()
    assert refusal(world.create).kind is FaultKind.CONFLICT
    assert world.outcome(world.backend.delete(ref())) is None
    assert world.state() is None
    assert world.create() is None


def test_a_stopped_tpu_starts_at_a_new_address(world):
    world.create(chips=4)
    before = world.backend.get_tpu(ref()).addresses
    assert world.outcome(world.backend.stop(ref())) is None
    assert world.state() is TpuState.STOPPED
    assert world.outcome(world.backend.start(ref())) is None
    after = world.backend.get_tpu(ref())
    assert after.state is TpuState.READY
    assert after.addresses != before


def test_a_pod_cannot_be_stopped(world):
    world.create()
    assert refusal(world.backend.stop, ref()).kind is FaultKind.INVALID


def test_a_failed_stop_leaves_the_tpu_running(world):
    world.create(chips=4)
    world.control.inject("internal", "StopNode")
    assert world.outcome(world.backend.stop(ref())) is FaultKind.TRANSIENT
    assert world.state() is TpuState.READY


def test_relabel_replaces_every_label(world):
    world.create()
    assert world.outcome(world.backend.relabel(ref(), {"owner": "new"})) is None
    assert world.backend.list_tpus(PROJECT, ZONE).items[0].labels == {"owner": "new"}


@pytest.mark.parametrize(
    ("strike", "state"),
    [
        (lambda control: control.preempt("lab-pod-0"), TpuState.PREEMPTED),
        (lambda control: control.terminate("lab-pod-0"), TpuState.TERMINATED),
        (lambda control: control.repair("lab-pod-0", FOR_EVER), TpuState.REPAIRING),
        (lambda control: control.repair("lab-pod-0", 0, heals=False), TpuState.BROKEN),
    ],
)
def test_a_stricken_tpu_shows_its_state_and_can_be_deleted(world, strike, state):
    world.create(kind=Tier.SPOT)
    strike(world.control)
    assert world.state() is state
    assert world.outcome(world.backend.relabel(ref(), {})) is FaultKind.CONFLICT
    assert world.outcome(world.backend.delete(ref())) is None
    assert world.state() is None


def test_a_listing_reads_every_page_and_zone_and_names_what_it_missed(world):
    world.control.set_page_limit(2)
    for index in range(5):
        world.create(f"lab-pod-{index}")
    world.create("far", zone=OTHER_ZONE)
    world.control.plant("elsewhere", ZONE, "theirs", "v4-8")
    here = {ref(f"lab-pod-{index}") for index in range(5)}
    everywhere = world.backend.list_tpus(PROJECT, EVERY_ZONE)
    assert sorted(tpu.ref for tpu in everywhere.items) == sorted({*here, ref("far", OTHER_ZONE)})
    assert everywhere.unreachable == ()

    world.control.set_unreachable([OTHER_ZONE])
    partial = world.backend.list_tpus(PROJECT, EVERY_ZONE)
    assert {tpu.ref for tpu in partial.items} == here
    assert partial.unreachable == (OTHER_ZONE,)


def test_a_listing_may_lie_but_a_get_does_not(world):
    world.create()
    world.control.inject("empty", "ListNodes")
    assert world.backend.list_tpus(PROJECT, ZONE).items == ()
    world.control.inject("stale", "ListNodes")
    world.control.vanish("lab-pod-0")
    assert [tpu.state for tpu in world.backend.list_tpus(PROJECT, ZONE).items] == [TpuState.READY]
    assert world.state() is None
    assert world.backend.list_tpus(PROJECT, ZONE).items == ()


def test_a_denied_read_is_an_error_and_not_absence(world):
    world.control.inject("denied", times=None)
    assert refusal(world.backend.get_tpu, ref()).kind is FaultKind.PERMISSION
    assert refusal(world.backend.list_queued, PROJECT, ZONE).kind is FaultKind.PERMISSION
    assert refusal(world.reservation, "owner", ZONE, "big").kind is FaultKind.PERMISSION
    assert len(world.control.calls()) == 3


def test_the_three_meanings_of_code_8_are_told_apart(world):
    world.control.set_capacity(ZONE, 0, "spot")
    assert world.create(kind=Tier.SPOT) is FaultKind.STOCKOUT
    assert world.state() is None

    world.control.set_quota(PROJECT, ZONE, 8)
    quota = refusal(world.create)
    assert quota.kind is FaultKind.QUOTA
    assert "TPUV6EPerProjectPerZoneForTPUAPI" in quota.message
    assert "Limit: 8" in quota.message

    world.control.set_create_rate(0)
    assert refusal(world.create).kind is FaultKind.RATE_LIMIT
    assert refusal(world.create, kind=Tier.FLEX_START, **QUEUED).kind is FaultKind.RATE_LIMIT


@pytest.mark.parametrize(
    ("fault", "state"), [("internal", None), ("internal_created", TpuState.READY)]
)
def test_code_13_says_nothing_about_the_tpu(world, fault, state):
    world.control.inject(fault, "CreateNode")
    assert world.create() is FaultKind.TRANSIENT
    assert world.state() is state


@pytest.mark.parametrize("entry", [{}, QUEUED, {"kind": Tier.FLEX_START, **QUEUED}])
def test_a_create_whose_reply_is_lost_is_not_sent_again(world, entry):
    world.control.inject("lost_reply")
    assert refusal(world.create, **entry).kind is FaultKind.TRANSIENT
    assert len(world.control.calls()) == 1
    assert world.state() is TpuState.READY


def test_operations_are_read_whatever_types_they_pack(world):
    world.control.inject("odd_types", times=None)
    assert world.create(**QUEUED) is None
    assert world.outcome(world.backend.withdraw(ref())) is None
    assert world.create(kind=Tier.FLEX_START, **QUEUED) is None
    assert world.state() is TpuState.READY


def test_a_type_that_the_zone_lacks_is_invalid(world):
    world.control.set_offers(ZONE, ["v4-8", "v6e-4"])
    assert refusal(world.create).kind is FaultKind.INVALID
    assert world.backend.accelerator_types(PROJECT, ZONE) == ("v4-8", "v6e-4")
    assert "v2-alpha-tpuv6e" in world.backend.runtime_versions(PROJECT, ZONE)


@pytest.mark.parametrize("kind", [Tier.ON_DEMAND, Tier.SPOT, Tier.FLEX_START, Tier.RESERVATION])
def test_a_queued_request_gets_its_tier_and_is_withdrawn_with_its_tpu(world, kind):
    world.control.add_reservation(PROJECT, ZONE, "own", 16)
    assert world.create(kind=kind, by_topology=True, max_run_duration=FOR_EVER, **QUEUED) is None
    (queued,) = world.backend.list_queued(PROJECT, EVERY_ZONE).items
    assert (queued.ref, queued.state, queued.fault) == (ref(), QueueState.ACTIVE, None)
    assert (queued.labels, queued.accelerator_type) == (LABELS, "v6e-16")
    assert world.backend.get_tpu(ref()).queued
    assert world.control.tpus()[0]["tier"] == kind.value
    assert world.outcome(world.backend.withdraw(ref())) is None
    assert (world.queue_state(), world.state()) == (None, None)


@pytest.mark.parametrize("kind", list(Tier)[:4])
def test_a_plain_create_gets_its_tier(world, kind):
    world.control.add_reservation(PROJECT, ZONE, "own", 16)
    assert world.create(kind=kind) is None
    assert world.control.tpus()[0]["tier"] == kind.value


def test_a_queued_request_waits_for_room_and_cannot_be_withdrawn_while_provisioning(world):
    world.control.set_latency(create=FOR_EVER)
    world.control.set_capacity(ZONE, 0)
    world.create(**QUEUED)
    assert (world.queue_state(), world.state()) == (QueueState.WAITING, None)
    world.control.set_capacity(ZONE, None)
    assert (world.queue_state(), world.state()) == (QueueState.PROVISIONING, TpuState.CREATING)
    assert world.outcome(world.backend.withdraw(ref())) is FaultKind.CONFLICT
    assert world.queue_state() is QueueState.PROVISIONING


def test_an_expired_request_is_a_stockout_and_holds_quota_until_withdrawn(world):
    world.control.set_capacity(ZONE, 0)
    world.control.set_quota(PROJECT, ZONE, 16)
    world.create(queued=True, max_wait=1)
    world.sleep(1.01)
    world.control.set_capacity(ZONE, None)
    queued = world.backend.get_queued(ref())
    assert (queued.state, queued.fault.kind) == (QueueState.FAILED, FaultKind.STOCKOUT)
    assert refusal(world.create, "next").kind is FaultKind.QUOTA
    world.backend.withdraw(ref())
    assert world.create("next") is None


def test_preemption_suspends_a_queued_resource_and_removes_its_tpu(world):
    world.create(kind=Tier.SPOT, **QUEUED)
    world.control.preempt("lab-pod-0")
    assert (world.queue_state(), world.state()) == (QueueState.SUSPENDED, None)


def test_a_shared_reservation_is_used_until_full_and_read_in_its_owners_project(world):
    world.control.add_reservation("owner", ZONE, "big", 16, consumers=[PROJECT])
    world.create(**SHARED, **QUEUED)
    world.create("second", **SHARED, **QUEUED)
    assert world.state() is TpuState.READY
    assert world.backend.get_queued(ref("second")).fault.kind is FaultKind.RESERVATION
    info = world.reservation("owner", ZONE, "big")
    assert (info.status, info.chips, info.chips_in_use) == ("READY", 16, 16)
    assert len(info.shared_with) == 1
    assert refusal(world.reservation, PROJECT, ZONE, "big").kind is FaultKind.NOT_FOUND


def test_a_reservation_that_is_not_shared_with_us_is_invalid_and_not_full(world):
    world.control.add_reservation("owner", ZONE, "big", 16)
    world.create(**SHARED, **QUEUED)
    assert world.backend.get_queued(ref()).fault.kind is FaultKind.INVALID


def test_boot_reports_keep_the_good_and_drop_the_forged(world):
    world.create()
    assert world.backend.boot_reports(ref()) == ()
    written = {
        0: "not json",
        2: json.dumps({"worker": 2, "at": 5, "stage": "pull", "error": "no such image"}),
        3: json.dumps({"worker": 1, "at": 5, "stage": "done"}),
    }
    for worker, value in written.items():
        world.control.write_guest_attribute("lab-pod-0", worker, "slurm-tpu/boot", value)
    assert world.backend.boot_reports(ref()) == (BootReport(2, 5, "pull", "no such image"),)


def test_boot_reports_are_tried_once(world):
    world.create()
    world.control.inject("unavailable")
    assert refusal(world.backend.boot_reports, ref()).kind is FaultKind.TRANSIENT
