"""A job of several slices loses one: what becomes of the job, and of its other slices."""

import pytest

from slurm_tpu.core.model.events import EventKind
from tests.driver.test_pools import lab, large  # noqa: F401 - a fixture
from tests.driver.test_requeues import DEFAULTS, TWO_ZONES, rerun
from tests.support.world import OTHER_ZONE, TIMEOUTS, ZONE, nodeset

IDLE_TIME = 900  # longer than a cool-down, so that each of a job's tries would restart it
each_form = pytest.mark.parametrize("form", ["slices", "components"])


@pytest.fixture
def spot(new_world):
    def make(node_type="v6e-16", hosts=12, capacity=({"kind": "spot"},)):
        pod = nodeset("pod", node_type, hosts, capacity=list(capacity))
        world = new_world(pod, timeouts=TIMEOUTS | DEFAULTS | {"suspend_time": IDLE_TIME})
        world.reconciles = True
        return world

    return make


def deleted(world):
    return [each.slice for each in world.events() if each.event is EventKind.GONE]


@each_form
@pytest.mark.parametrize(("node_type", "hosts"), [("v6e-16", 12), ("v6e-8", 3)])
@pytest.mark.parametrize("blow", ["preempt", "give_notice", "terminate", "host"])
def test_the_job_runs_again_on_its_healthy_slice(spot, form, node_type, hosts, blow):
    world = spot(node_type, hosts)
    job = world.start_job(**{form: 2})
    if blow == "host":
        world.slurm.set_down("lab-pod-0", "Not responding")
    else:
        getattr(world if blow == "give_notice" else world.control, blow)("lab-pod-0")
    rerun(world, job)
    assert (deleted(world), len(world.calls("CreateNode"))) == (["lab-pod-0"], 3)


@each_form
def test_a_slice_that_fails_to_boot_costs_no_other(spot, form):
    world = spot()
    world.mute.add("lab-pod-5")
    job = world.slurm.submit("pod", 10, **{form: 2})
    world.until(lambda: "lab-pod-0" in world.serving)
    world.control.write_guest_attribute(
        "lab-pod-4", 1, "slurm-tpu/boot", '{"worker": 1, "at": 0, "stage": "pull", "error": "no"}'
    )
    world.until(lambda: job.state == "COMPLETED")
    assert deleted(world) == ["lab-pod-4"]


@each_form
def test_the_healthy_slice_of_a_job_that_has_failed_goes_after_the_idle_time(spot, form):
    world = spot()
    world.start_job(batch=False, **{form: 2})
    world.control.preempt("lab-pod-0")
    assert IDLE_TIME <= world.until(lambda: not world.tpus()) < IDLE_TIME + 60


@each_form
def test_the_healthy_slice_is_not_held_for_a_job_that_can_get_no_other(spot, form):
    world = spot()
    job = world.start_job(**{form: 2})
    world.control.set_capacity(ZONE, 16, "spot")
    world.control.preempt("lab-pod-0")
    assert world.until(lambda: not world.tpus()) < 60
    world.control.set_capacity(ZONE, None, "spot")
    world.until(lambda: job.state == "RUNNING")


@each_form
def test_the_job_moves_whole_if_its_zone_has_no_other_slice(spot, form):
    world = spot(capacity=TWO_ZONES)
    job = world.start_job(**{form: 2})
    world.control.set_capacity(ZONE, 16, "spot")
    world.control.preempt("lab-pod-0")
    rerun(world, job)
    assert [tpu["zone"] for tpu in world.control.tpus()] == [OTHER_ZONE] * 2


def test_a_full_pool_has_room_for_the_new_slice_beside_the_healthy_one(lab):  # noqa: F811
    world = lab(large(slices=3), chips=32)
    job = world.start_job("large", slices=2)
    world.control.terminate("lab-large-0")
    rerun(world, job)
    assert deleted(world) == ["lab-large-0"]
