"""A host that the site's health check has drained costs no job, no healthy TPU and no slice."""

import pytest

from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.worker.protocol import BY_HEALTH_CHECK
from tests.support.world import nodeset

ONE_SLICE = {"node_count_dynamic_max": 4}


def fail_check(world):
    world.scontrol(NodeChange.DRAIN, "lab-pod-1", reason=f"no /data{BY_HEALTH_CHECK}")


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("reconciles", [False, True])
def test_the_job_ends_and_the_next_gets_a_new_tpu(new_world, keeps_reasons, reconciles):
    world = new_world(nodeset(**ONE_SLICE), keeps_reasons=keeps_reasons)
    world.reconciles = reconciles
    first = world.start_job(seconds=100)
    fail_check(world)
    second = world.slurm.submit("pod", 10)
    world.until(lambda: second.state == "COMPLETED")
    assert (first.state, first.restarts) == ("COMPLETED", 0)
    assert len(world.calls("CreateNode")) == 2


def test_a_static_slice_stays_up_and_is_reported(new_world):
    world = new_world(nodeset(node_count_static=4, node_count_dynamic_max=0))
    world.reconciles = True
    world.start_job(seconds=1)
    fail_check(world)
    world.advance(1000)
    (error,) = world.reconcile().errors
    assert "no /data" in error
    assert (world.tpus(), world.calls("DeleteNode")) == ({"lab-pod-0": "READY"}, [])


def test_the_slice_returns_after_a_preemption(new_world):
    world = new_world(nodeset(capacity=[{"kind": "spot"}], **ONE_SLICE))
    world.reconciles = True
    job = world.start_job()
    fail_check(world)
    world.control.preempt("lab-pod-0")
    world.until(lambda: job.restarts and job.state == "RUNNING", limit=3000)
    assert not world.host("lab-pod-1").drained
