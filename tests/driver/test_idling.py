"""Slices that Slurm never powers down, as under SuspendExcParts. suspend_time is 60 s."""

import pytest

from slurm_tpu.core.model.hosts import with_keep
from tests.support.world import make_config, nodeset


@pytest.fixture
def exempt(new_world):
    def make(**keys):
        world = new_world(nodeset(**keys))
        world.reconciles, world.slurm.has_idle_timer = True, False
        return world

    return make


@pytest.mark.parametrize("drained", [False, True])
def test_an_idle_slice_is_released_and_an_admins_drain_stays(exempt, drained):
    world = exempt()
    world.start_job(seconds=1)
    if drained:
        world.scontrol("drain", "lab-pod-1", reason="bad HBM")
    world.advance(170)
    assert world.tpus() == {"lab-pod-0": "READY"}
    world.advance(130)
    host = world.host("lab-pod-1")
    assert (world.tpus(), host.asleep, host.drained) == ({}, True, drained)


def test_with_power_saving_off_the_tpu_goes_and_its_nodes_return_once_it_is_on(exempt):
    world = exempt()
    world.start_job(seconds=1)
    world.slurm.saves_power = False
    world.advance(400)
    assert (world.tpus(), world.host("lab-pod-0").open) == ({}, False)
    assert world.reconcile().errors
    world.slurm.saves_power = True
    job = world.slurm.submit("pod", 1, slices=2)
    world.until(lambda: job.state == "COMPLETED")


@pytest.mark.parametrize("use", ["job", "static", "warm", "kept"])
def test_a_slice_that_has_a_use_stays(exempt, use):
    keys = {"static": {"node_count_static": 4}, "warm": {"keep_warm": 1}}.get(use, {})
    world = exempt(**keys)
    if not keys:
        world.start_job(seconds=1000 if use == "job" else 1)
    if use == "kept":
        world.scontrol("drain", "lab-pod-0", reason=with_keep("look", world.clock() + 1000))
    world.advance(600)
    assert (world.tpus(), world.calls("DeleteNode")) == ({"lab-pod-0": "READY"}, [])


def test_a_job_that_slurm_forgot_between_two_passes_counts(exempt):
    world = exempt()
    world.start_job(seconds=1)
    world.reconciles, world.slurm.min_job_age = False, 2
    world.advance(300)
    world.slurm.submit("pod", 1)
    world.advance(10)
    assert world.reconcile().errors == ()
    assert world.host("lab-pod-0").open
    world.advance(180)
    assert len(world.reconcile().errors) == 1
    assert world.calls("DeleteNode")


def test_an_idle_tpu_of_an_old_size_goes_though_a_pause_holds_up_the_rollout(exempt):
    world = exempt()
    world.start_job(seconds=1)
    world.scontrol("drain", "lab-pod-1", reason="bad HBM")
    world.pause()
    world.edit(make_config(nodeset(node_type="v6e-32")))
    world.render()
    world.advance(300)
    assert world.tpus() == {}
