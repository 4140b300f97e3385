"""A job that loses its slice comes back soon, and one that cannot have its slices stops paying."""

import pytest

from slurm_tpu.core.model.events import EventKind
from tests.support.world import OTHER_ZONE, PROJECT, TIMEOUTS, ZONE, nodeset

DEFAULTS = {"suspend_timeout": 300, "resume_timeout": 1200, "cooldown": 600}
TWO_ZONES = [{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]


def spot_world(new_world, hosts=4, capacity=({"kind": "spot"},), **options):
    pod = nodeset(hosts=hosts, capacity=list(capacity))
    world = new_world(pod, timeouts=TIMEOUTS | DEFAULTS, **options)
    world.reconciles = True
    return world


def rerun(world, job):
    world.until(lambda: job.state != "RUNNING")
    world.until(lambda: job.state == "RUNNING" and world.is_quiet())


def times(world, state):
    changes = (each for each in world.control.transitions() if each["kind"] == "node")
    return [each["at"] for each in changes if each["state"] == state]


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("blow", ["preempt", "terminate", "host"])
def test_the_new_tpu_is_asked_for_as_soon_as_the_old_is_gone(
    new_world, blow, components, keeps_reasons
):
    world = spot_world(new_world, 4 * components, keeps_reasons=keeps_reasons)
    job = world.start_job(components=components)
    if blow == "host":
        world.slurm.set_down("lab-pod-1", "Not responding")
    else:
        getattr(world.control, blow)("lab-pod-0")
    rerun(world, job)
    assert 0 <= times(world, "CREATING")[components] - times(world, "GONE")[-1] <= 5


def test_a_job_comes_back_under_a_quota_that_has_room_for_just_its_tpu(new_world):
    world = spot_world(new_world, hosts=8)
    world.control.set_quota(PROJECT, ZONE, 16, spot=True)
    world.control.set_latency(delete=200)  # longer than Slurm's own delay
    job = world.start_job()
    world.control.preempt("lab-pod-0")
    rerun(world, job)
    assert job.restarts == 1
    assert times(world, "CREATING")[1] - times(world, "GONE")[0] <= 5


def test_a_begin_time_that_the_owner_has_chosen_stays(new_world):
    world = spot_world(new_world)
    job = world.start_job()
    world.control.preempt("lab-pod-0")
    world.until(lambda: job.restarts)
    job.eligible_at = tomorrow = world.clock() + 86_400
    world.advance(100)
    assert (job.state, job.eligible_at) == ("PENDING", tomorrow)


def test_with_no_job_waiting_the_cause_stays_on_the_nodes_until_one_comes(new_world):
    world = spot_world(new_world)
    world.start_job(batch=False)
    world.control.preempt("lab-pod-0")
    world.advance(60)
    assert "preempted" in world.host("lab-pod-0").reason
    job = world.slurm.submit("pod", 10)
    assert world.until(lambda: job.state == "RUNNING") < 30


def test_a_node_with_no_tpu_keeps_no_tpus_address(new_world):
    world = spot_world(new_world, hosts=8)
    world.start_job(batch=False)
    world.start_job(seconds=1)
    addresses = {address for tpu in world.control.tpus() for address in tpu["addresses"]}
    world.scontrol("drain", "lab-pod-5", reason="bad HBM")
    world.control.preempt("lab-pod-0")
    world.until(lambda: not world.tpus())
    world.advance(16)
    assert addresses.isdisjoint(host.address for host in world.slurm.hosts().values())
    assert world.host("lab-pod-5").reason == "bad HBM"


def zones_after_preemptions(world, job, count, life=0):
    zones = []
    for _ in range(count):
        world.advance(life)
        world.control.preempt(job.hosts[0])
        rerun(world, job)
        zones += [tpu["zone"] for tpu in world.control.tpus()]
    return zones


@pytest.mark.parametrize(("life", "third"), [(0, OTHER_ZONE), (400, ZONE)])
def test_a_zone_that_keeps_preempting_at_once_is_cooled_down(new_world, life, third):
    world = spot_world(new_world, capacity=TWO_ZONES)
    assert zones_after_preemptions(world, world.start_job(), 3, life) == [ZONE, ZONE, third]


def test_the_only_zone_is_cooled_down_for_a_minute(new_world):
    world = spot_world(new_world)
    zones_after_preemptions(world, world.start_job(), 3)
    assert 50 < times(world, "CREATING")[3] - times(world, "PREEMPTED")[2] < 100


@pytest.mark.parametrize("two", ["components", "slices"])
@pytest.mark.parametrize("cause", ["quota", "permission"])
def test_a_job_that_gets_only_some_of_its_slices_is_held_with_the_cause(new_world, cause, two):
    world = new_world(nodeset(spot=True))
    if cause == "quota":
        world.control.set_quota(PROJECT, ZONE, 16, spot=True)
    else:
        world.control.inject("denied", "CreateNode", "lab-pod-4", times=None)
    job = world.slurm.submit("pod", 10, **{two: 2})
    world.reconciles = True
    world.advance(2000)
    assert (len(times(world, "CREATING")), world.tpus(), job.held) == (3, {}, True)
    world.pause()
    world.advance(30)
    world.unpause()
    world.advance(30)
    assert "scontrol release 1" in job.comment
    assert cause in job.comment.lower()

    world.control.set_quota(PROJECT, ZONE, None, spot=True)
    world.control.clear_faults()
    world.slurm.release(job.id)
    world.until(lambda: job.state == "COMPLETED")


def test_a_job_for_which_there_is_only_some_stock_waits_longer_and_needs_no_admin(new_world):
    world = new_world(nodeset(spot=True))
    world.control.set_capacity(ZONE, 16, "spot")
    job = world.slurm.submit("pod", 10, components=2)
    world.reconciles = True
    world.advance(3000)
    assert len(times(world, "READY")) <= 7
    world.control.set_capacity(ZONE, None, "spot")
    world.until(lambda: job.state == "COMPLETED", limit=4000)


@pytest.mark.parametrize("queued", [False, True])
def test_a_create_that_fails_after_its_hosts_registered_moves_on_with_googles_error(
    new_world, queued
):
    world = spot_world(new_world, capacity=[TWO_ZONES[0] | {"queued": queued}])
    world.reconciles = False
    world.control.inject("late_stockout", zone=ZONE, times=None)
    job = world.slurm.submit("pod", 100)
    assert world.until(lambda: job.state == "COMPLETED") < 160
    assert "no more capacity" in job.notices[0]
    assert [each.zone for each in world.events() if each.event is EventKind.CREATE] == [
        ZONE,
        OTHER_ZONE,
    ]


def test_a_start_that_fails_after_its_host_registered_does_not_loop(new_world):
    world = new_world(nodeset("one", "v6e-8", 1), timeouts=TIMEOUTS | DEFAULTS)
    world.control.set_latency(start=10)
    world.start_job("one", 1)
    world.until(lambda: world.host("lab-one-0").asleep)
    world.control.inject("late_stockout", "StartNode", times=None)
    job = world.slurm.submit("one", 100)
    world.reconciles = True
    world.advance(500)
    assert (len(world.calls("StartNode")), world.tpus()) == (1, {"lab-one-0": "STOPPED"})
    assert "no more capacity" in job.notices[0]


def test_boot_reports_are_read_while_the_tpu_is_created_and_within_their_limit(new_world):
    world = spot_world(new_world)
    world.control.set_latency(create=400, power_on=5)
    world.mute.add("lab-pod-2")
    job = world.slurm.submit("pod", 100)
    world.advance(180)
    assert 20 <= len(world.calls("GetGuestAttributes")) < 30
    report = '{"worker": 2, "at": 0, "stage": "pull", "error": "manifest unknown"}'
    world.control.write_guest_attribute("lab-pod-0", 2, "slurm-tpu/boot", report)
    assert world.until(lambda: job.notices) <= 7
    assert "lab-pod-2 failed at pull: manifest unknown" in job.notices[0]


def test_a_delete_that_never_ends_closes_its_slice_and_is_reported(world):
    world.start_job(seconds=1)
    world.control.inject("stuck", "DeleteNode")
    world.until(lambda: world.host("lab-pod-0").asleep)
    world.reconciles = True
    jobs = [world.slurm.submit("pod", 10, batch=True)]
    world.until(lambda: jobs[0].state == "COMPLETED")
    assert jobs[0].restarts == 1
    for _ in range(3):
        world.until(lambda: world.host("lab-pod-4").asleep)
        assert world.start_job(seconds=1, batch=False).hosts[0] == "lab-pod-4"
    assert "still shows it as deleting" in world.host("lab-pod-3").reason
    assert any("lab-pod-0" in error for error in world.reconcile().errors)

    world.control.clear_faults()
    world.until(lambda: not world.host("lab-pod-3").drained)
    assert world.reconcile().errors == ()
