"""A job's slices are in one zone, whatever state Slurm found them in."""

import pytest

from slurm_tpu.core.model.cache_state import CacheState, Program, Request
from slurm_tpu.state.cache import Cache, Contents
from tests.support.world import OTHER_ZONE, ZONE, nodeset

BOTH_ZONES = [{"kind": "on_demand", "zones": [ZONE, OTHER_ZONE]}]
LONG_IDLE = {"timeouts": {"suspend_time": 5000}}
by_nodes_or_components = pytest.mark.parametrize("two", ["slices", "components"])


def pods(dynamic=2, static=0, **more):
    sizes = {"hosts": 4 * dynamic, "node_count_static": 4 * static}
    return nodeset(capacity=BOTH_ZONES, **sizes, **LONG_IDLE, **more)


def zones(world):
    return {tpu["name"]: tpu["zone"] for tpu in world.control.tpus()}


def fill(world, zone):
    """The zone keeps the TPUs that it has, and gives no other."""
    world.control.set_capacity(zone, 0)


def use_slices_in(world, *wanted):
    """Short jobs bring a slice up in each zone. Both zones have room afterwards."""
    jobs = []
    for zone in wanted:
        if zone == OTHER_ZONE:
            fill(world, ZONE)
        jobs.append(world.start_job())
    for job in jobs:
        world.slurm.cancel(job.id)
    world.control.set_capacity(ZONE, None)
    world.advance(1)


def zones_at_start(world, job):
    world.until(lambda: job.state == "RUNNING" and job.launched)
    parts = [world.slurm.all_jobs[number] for number in job.het or [job.id]]
    return {zones(world)[host] for part in parts for host in part.hosts if host in zones(world)}


@pytest.fixture
def watched(new_world):
    def make(*nodesets):
        world = new_world(*nodesets)
        world.reconciles = True
        return world

    return make


@by_nodes_or_components
@pytest.mark.parametrize("lose_cache", [False, True])
def test_an_srun_gets_its_new_slice_beside_the_idle_one(new_world, two, lose_cache):
    world = new_world(pods())
    use_slices_in(world, OTHER_ZONE)
    world.advance(110)  # the first zone's cool-down
    if lose_cache:
        world.lose_cache()
    job = world.slurm.submit("pod", 10, batch=False, **{two: 2})
    assert zones_at_start(world, job) == {OTHER_ZONE}
    assert world.calls("DeleteNode") == []


@by_nodes_or_components
@pytest.mark.parametrize("warm", [0, 1])
def test_an_idle_or_warm_slice_in_a_full_zone_makes_way(watched, two, warm):
    world = watched(pods(keep_warm=warm) if warm else pods())
    world.advance(40) if warm else use_slices_in(world, ZONE)
    fill(world, ZONE)
    job = world.slurm.submit("pod", 10, **{two: 2})
    assert (zones_at_start(world, job), job.restarts) == ({OTHER_ZONE}, 1)


@by_nodes_or_components
@pytest.mark.parametrize("lose_cache", [False, True])
def test_a_job_on_slices_that_are_up_in_two_zones_moves_only_one(watched, two, lose_cache):
    world = watched(pods())
    use_slices_in(world, ZONE, OTHER_ZONE)
    if lose_cache:
        world.lose_cache()
    job = world.slurm.submit("pod", 10, **{two: 2})
    assert len(zones_at_start(world, job)) == 1
    assert (job.restarts, len(world.calls("DeleteNode"))) == (1, 1)


def test_a_job_does_not_return_to_a_zone_that_has_room_for_part_of_it(watched):
    world = watched(pods() | {"timeouts": {"cooldown": 5}})
    world.control.set_latency(refuse=12)
    world.control.set_capacity(ZONE, 16)
    job = world.slurm.submit("pod", 10, components=2)
    assert (zones_at_start(world, job), job.restarts) == ({OTHER_ZONE}, 1)


def test_with_no_reconciler_such_a_job_still_runs_in_one_zone(new_world):
    world = new_world(nodeset(capacity=BOTH_ZONES))
    use_slices_in(world, ZONE, OTHER_ZONE)
    assert len(zones_at_start(world, world.slurm.submit("pod", 10, slices=2))) == 1


def test_such_an_srun_fails_and_its_next_try_runs(watched):
    world = watched(pods())
    use_slices_in(world, ZONE, OTHER_ZONE)
    first = world.slurm.submit("pod", 10, batch=False, slices=2)
    world.until(lambda: first.state == "FAILED")
    assert not first.launched
    assert len(zones_at_start(world, world.slurm.submit("pod", 10, batch=False, slices=2))) == 1


def test_a_job_that_inherits_boots_in_two_zones_starts_in_one(new_world):
    world = new_world(pods())
    world.control.set_latency(create=60, power_on=60)
    world.control.set_capacity(ZONE, 16)
    others = [world.slurm.submit("pod", 10) for _ in range(2)]
    world.until(lambda: len(set(zones(world).values())) == 2)
    for other in others:
        world.slurm.cancel(other.id)
    world.reconciles = True
    assert zones_at_start(world, world.slurm.submit("pod", 10, slices=2)) == {OTHER_ZONE}


def test_stopped_tpus_in_two_zones_are_not_both_started(new_world):
    world = new_world(nodeset("pod", "v6e-8", 2, capacity=BOTH_ZONES, preserve_tpu=True))
    use_slices_in(world, ZONE, OTHER_ZONE)
    world.advance(200)
    assert list(world.tpus().values()) == ["STOPPED", "STOPPED"]
    job = world.slurm.submit("pod", 10, batch=False, slices=2)
    assert len(zones_at_start(world, job)) == 1
    assert (len(world.calls("StartNode")), len(world.calls("DeleteNode"))) == (1, 1)


def static_in_a_full_zone(watched, dynamic):
    world = watched(pods(dynamic, static=1))
    world.advance(40)
    fill(world, ZONE)
    return world, world.slurm.submit("pod", 500, slices=2)


def test_a_static_slice_keeps_its_tpu_if_the_job_can_have_others(watched):
    world, job = static_in_a_full_zone(watched, dynamic=2)
    assert (zones_at_start(world, job), job.restarts) == ({OTHER_ZONE}, 1)
    world.advance(16)
    assert zones(world)["lab-pod-0"] == ZONE
    assert world.host("lab-pod-0").open


def test_a_static_slice_moves_if_the_job_cannot_do_without_it(watched):
    world, job = static_in_a_full_zone(watched, dynamic=1)
    assert (zones_at_start(world, job), job.restarts) == ({OTHER_ZONE}, 1)


def test_a_static_slice_does_not_move_to_a_zone_that_has_no_capacity(watched):
    world, job = static_in_a_full_zone(watched, dynamic=1)
    fill(world, OTHER_ZONE)
    world.advance(900)
    assert not job.launched
    assert world.calls("DeleteNode") == []


def test_two_static_slices_in_two_zones_come_together(watched):
    world = watched(pods(dynamic=0, static=2))
    world.control.set_capacity(ZONE, 16)
    world.advance(150)
    world.control.set_capacity(ZONE, None)
    assert len(set(zones(world).values())) == 2
    assert len(zones_at_start(world, world.slurm.submit("pod", 10, slices=2))) == 1


def test_a_job_whose_nodesets_have_no_common_zone_is_held_and_buys_nothing(watched):
    world = watched(nodeset(), nodeset("far", zone=OTHER_ZONE))
    job = world.slurm.submit("pod", 10, components=2)
    world.slurm.all_jobs[job.id + 1].partition = "far"
    world.advance(100)
    assert (job.state, job.held, world.calls("CreateNode")) == ("PENDING", True, [])
    assert all(host.asleep for host in world.slurm.hosts().values())


def test_no_tpu_is_bought_for_a_job_that_left_before_its_resume_was_acted_on(world):
    world.slurm.on_call = lambda *_: None
    job = world.slurm.submit("pod", 10)
    world.advance(1)
    world.slurm.cancel(job.id)
    requests = {"lab-pod-0": Request(Program.RESUME, world.clock(), job.id)}
    Cache(world.folder).update(world.clock(), lambda _: Contents(CacheState(), requests))
    world.reconcile()
    assert world.calls("CreateNode") == []


def test_a_job_that_an_older_release_started_in_two_zones_is_left_alone(watched):
    world = watched(pods())
    use_slices_in(world, ZONE, OTHER_ZONE)
    world.slurm.prolog = lambda *_: True
    job = world.slurm.submit("pod", 100, slices=2)
    world.until(lambda: job.state == "COMPLETED")
    assert job.restarts == 0
