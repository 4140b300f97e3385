"""Work goes back to an earlier capacity entry."""

import pytest

from slurm_tpu.reports.billed_time import Window
from slurm_tpu.reports.usage import usage
from tests.support.world import OTHER_ZONE, PROJECT, ZONE, make_config, nodeset

RESERVED = {"kind": "reservation", "reservation": "big", "pool": "big"}


def tiers(world, name="one"):
    return sorted(t["tier"] for t in world.control.tpus() if t["name"].startswith(f"lab-{name}"))


@pytest.fixture
def lab(new_world):
    """Returns a world whose pool a job has, and that job."""

    def make(chips=16, reserved=16, **keys):
        one = nodeset("one", "v6e-8", 2, capacity=[RESERVED, "on_demand"], preserve_tpu=False)
        pod = nodeset("pod", "v6e-16", 4, capacity=[RESERVED])
        world = new_world(one | keys, pod, pools={"big": chips})
        world.control.add_reservation(PROJECT, ZONE, "big", reserved, [])
        world.reconciles = True
        return world, world.start_job("pod")

    return make


def test_a_standing_queue_moves_to_a_freed_pool_and_the_wait_shows_on_the_bill(lab):
    world, blocker = lab()
    tasks = world.slurm.submit_array("one", 100, 18)
    world.advance(150)
    assert tiers(world) == ["on_demand"] * 2
    world.slurm.cancel(blocker.id)
    assert world.until(lambda: tiers(world) == ["reservation"] * 2) < 300
    world.until(lambda: all(task.state == "COMPLETED" for task in tasks))
    assert not any(task.restarts for task in tasks)
    assert len([e for e in world.events() if e.event == "create" and e.nodeset == "one"]) == 4
    report = usage(world.events(), world.config, "tier", Window(0, world.clock()), world.clock())
    spent = {line.name: line.avoidable_chip_hours * 3600 / 16 for line in report.lines}
    assert (0 < spent["on_demand"] < 130, spent["reservation"]) == (True, 0)


def test_only_as_many_slices_go_as_have_room_and_the_others_serve_on(lab):
    world, blocker = lab(node_count_dynamic_max=4)
    world.slurm.submit_array("one", 20, 90)
    world.advance(60)
    world.slurm.cancel(blocker.id)
    world.advance(330)
    assert tiers(world) == ["on_demand"] * 2 + ["reservation"] * 2
    assert all(world.host(f"lab-one-{n}").allocated for n in range(4))
    assert len([e for e in world.events() if e.event == "create" and e.nodeset == "one"]) == 6


def test_a_long_job_runs_on_and_its_slice_opens_again_if_the_room_goes(lab):
    world, blocker = lab()
    job = world.start_job("one")
    world.slurm.cancel(blocker.id)
    world.until(lambda: world.host(job.hosts[0]).drained)
    world.start_job("pod")
    world.until(lambda: not world.host(job.hosts[0]).drained)
    assert (job.state, job.restarts, tiers(world)) == ("RUNNING", 0, ["on_demand"])


def test_short_jobs_of_the_pools_other_users_cause_no_boots(lab):
    world, blocker = lab()
    world.slurm.submit_array("one", 5, 90)
    world.advance(30)
    world.slurm.cancel(blocker.id)
    before = len(world.calls("CreateNode")) + len(world.calls("CreateQueuedResource"))
    for _ in range(6):
        world.slurm.submit("pod", 3)
        world.advance(40)
    assert len(world.calls("CreateNode")) + len(world.calls("CreateQueuedResource")) == before


def test_a_static_slice_goes_back_too(lab):
    world, blocker = lab()
    one = nodeset("one", "v6e-8", 0, node_count_static=1, capacity=[RESERVED, "on_demand"])
    pod = nodeset("pod", "v6e-16", 4, capacity=[RESERVED])
    world.edit(make_config(one, pod, pools={"big": 16}))
    world.render()
    world.until(lambda: tiers(world) == ["on_demand"] and world.host("lab-one-0").open)
    world.slurm.cancel(blocker.id)
    world.until(lambda: tiers(world) == ["reservation"])


def test_one_slice_tries_spot_now_and_then_and_the_rest_follow_a_success(new_world):
    one = nodeset("one", "v6e-8", 3, capacity=["spot", "on_demand"], preserve_tpu=False)
    world = new_world(one)
    world.reconciles = True
    world.control.set_capacity(ZONE, 0, "spot")
    world.slurm.submit_array("one", 60, 90)
    fewest = 3
    world.advance(30)
    for _ in range(800):
        world.step()
        fewest = min(fewest, len(tiers(world)))
    assert (fewest, len(world.calls("DeleteNode"))) == (2, 2)
    world.control.set_capacity(ZONE, None, "spot")
    world.until(lambda: tiers(world) == ["spot"] * 3, limit=800)
    assert not any(event.earlier_free for event in world.events())


def test_every_job_behind_a_stockout_is_told_until_it_starts(new_world):
    world = new_world(nodeset("one", "v6e-8", 1))
    world.reconciles = True
    world.control.set_capacity(ZONE, 0)
    jobs = [world.slurm.submit("one", 5) for _ in range(3)]
    world.advance(40)
    assert all("no v6e-8 on_demand" in j.comment and "next try" in j.comment for j in jobs)
    world.control.set_capacity(ZONE, None)
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs))
    assert not any("next try" in job.comment for job in jobs)


def test_a_static_slice_tries_spot_too(new_world):
    one = nodeset("one", "v6e-8", 0, node_count_static=1, capacity=["spot", "on_demand"])
    world = new_world(one)
    world.reconciles = True
    world.control.set_capacity(ZONE, 0, "spot")
    world.until(lambda: tiers(world) == ["on_demand"])
    world.control.set_capacity(ZONE, None, "spot")
    world.until(lambda: tiers(world) == ["spot"], limit=500)


def test_room_that_no_job_can_use_is_tried_ever_more_rarely(new_world):
    capacity = [RESERVED | {"zone": OTHER_ZONE}, "on_demand"]
    one = nodeset("one", "v6e-8", 2, capacity=capacity, preserve_tpu=False)
    world = new_world(one, pools={"big": 8})
    world.control.add_reservation(PROJECT, OTHER_ZONE, "big", 8, [])
    world.reconciles = True
    jobs = [world.slurm.submit("one", 120, slices=2) for _ in range(9)]
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs), limit=2000)
    assert len(world.calls("DeleteNode")) <= 4


def sweep(world, seconds, count):
    return [world.slurm.submit("one", seconds, one_chip=True) for _ in range(count)]


def test_a_sweep_moves_back_one_host_for_each_that_fits(lab):
    world, blocker = lab(share_hosts=True, node_count_dynamic_max=3)
    sweep(world, 50, 300)
    world.advance(70)
    world.slurm.cancel(blocker.id)
    world.until(lambda: world.host("lab-one-0").drained)
    assert sum(world.host(f"lab-one-{n}").drained for n in range(3)) == 2
    world.until(lambda: tiers(world) == ["on_demand", "reservation", "reservation"], limit=200)


def test_a_shared_host_with_a_long_job_serves_the_queue_until_that_ends(lab):
    world, blocker = lab(share_hosts=True, node_count_dynamic_max=1)
    (long,), short = sweep(world, 9999, 1), sweep(world, 30, 70)
    world.advance(20)
    world.slurm.cancel(blocker.id)
    world.until(lambda: all(job.state == "COMPLETED" for job in short), limit=450)
    waiting = sweep(world, 30, 40)
    world.advance(10)
    world.slurm.cancel(long.id)
    world.until(lambda: "goes back to reservation" in waiting[-1].comment, limit=60)
    world.until(lambda: tiers(world) == ["reservation"], limit=100)
