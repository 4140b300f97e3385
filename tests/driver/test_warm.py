from datetime import datetime, timezone

import pytest

from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.reports import status
from tests.support.world import BROKEN_IMAGE, ZONE, make_config, nodeset

POOLED = [{"kind": "on_demand", "pool": "big"}]


@pytest.fixture
def warm_world(new_world):
    def make(*others, keep_warm=1, keeps_reasons=False, top=None, **keys):
        warm = nodeset(hosts=12, keep_warm=keep_warm, **keys)
        world = new_world(warm, *others, keeps_reasons=keeps_reasons, **top or {})
        world.reconciles = True
        return world

    return make


def states(world):
    observed = ReadOnlyObserver(world.config, world.site, world.ports()).observe()
    return [row.state.value for row in status.rows(observed)]


@pytest.mark.parametrize("keeps_reasons", [False, True])
def test_a_warm_slice_stays_up_and_another_wakes_when_a_job_takes_it(warm_world, keeps_reasons):
    world = warm_world(keeps_reasons=keeps_reasons)
    world.advance(600)
    assert (states(world), len(world.calls("CreateNode"))) == (["warm", "asleep", "asleep"], 1)
    assert world.reconcile().errors == ()
    job = world.slurm.submit("pod", 100)
    assert world.until(lambda: job.state == "RUNNING") == 1
    world.advance(40)
    assert states(world) == ["running", "warm", "asleep"]
    world.advance(300)
    assert states(world) == ["asleep", "warm", "asleep"]


def test_a_lost_cache_costs_no_warm_slice(warm_world):
    world = warm_world(keep_warm=2)
    for _ in range(5):
        world.advance(70)
        world.lose_cache()
    assert (len(world.calls("CreateNode")), world.calls("DeleteNode")) == (2, [])


def test_slices_are_warm_only_during_their_hours(warm_world):
    world = warm_world()
    start = world.clock() // 60 * 60 + 300
    first, last = (datetime.fromtimestamp(t, timezone.utc) for t in (start, start + 300))
    during = f"{first:%a %H:%M}-{last:%H:%M}"
    world.edit(make_config(nodeset(hosts=12, keep_warm={"slices": 1, "during": during})))
    world.until(world.tpus)
    assert 0 <= world.clock() - start <= 20
    world.until(lambda: not world.tpus())
    assert 300 <= world.clock() - start <= 380


def test_an_admins_drain_stays_and_another_slice_is_warmed(warm_world):
    world = warm_world()
    world.advance(60)
    world.scontrol("drain", "lab-pod-1", reason="bad HBM")
    world.advance(300)
    assert (world.host("lab-pod-1").drained, world.host("lab-pod-1").reason) == (True, "bad HBM")
    assert states(world) == ["drained", "warm", "asleep"]


def test_the_breaker_stops_warm_slices_that_cannot_boot(warm_world):
    world = warm_world(docker_image=BROKEN_IMAGE)
    world.advance(1000)
    assert (len(world.calls("CreateNode")), world.tpus()) == (3, {})


def test_warm_slices_follow_the_capacity_list_and_its_limits(warm_world):
    capacity_list = ["spot", {"kind": "on_demand", "max_slices": 1}]
    world = warm_world(keep_warm=3, capacity=capacity_list)
    world.control.set_capacity(ZONE, 0, "spot")
    world.advance(400)
    ready = [tpu["tier"] for tpu in world.control.tpus() if tpu["state"] == "READY"]
    assert ready == ["on_demand"]


def test_a_warm_slice_makes_way_for_a_job_of_its_pool_and_comes_back(warm_world):
    other = nodeset("small", "v6e-8", 2, capacity=POOLED)
    world = warm_world(other, capacity=POOLED, keep_warm=2, top={"pools": {"big": 20}})
    world.advance(100)
    assert list(world.tpus()) == ["lab-pod-0"]
    job = world.start_job("small", 200)
    world.advance(150)
    assert (list(world.tpus()), job.restarts) == (["lab-small-0"], 0)
    world.advance(200)
    assert (states(world).count("warm"), len(world.calls("CreateNode"))) == (1, 3)
    assert not [event for event in world.events() if event.event.value == "failed"]


def test_with_no_reconciler_a_program_stays_to_hold_it(warm_world):
    world = warm_world()
    world.advance(60)
    world.reconciles = False
    world.advance(400)
    assert (len(world.calls("CreateNode")), world.calls("DeleteNode")) == (1, [])
    world.edit(make_config(nodeset(hosts=12)))
    world.until(lambda: not world.processes)


def test_a_rejected_request_is_repeated_once_a_cool_down(warm_world):
    world = warm_world()
    world.control.inject("denied", "CreateNode", times=None)
    world.advance(590)
    assert 4 <= len(world.calls("CreateNode")) <= 6


def test_switching_tpus_off_lets_warm_slices_go(warm_world):
    world = warm_world()
    world.advance(60)
    world.edit(make_config(nodeset(hosts=12, keep_warm=1), tpu=False))
    assert world.until(lambda: not world.tpus()) < 90
