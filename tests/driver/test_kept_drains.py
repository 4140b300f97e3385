"""From Slurm 26.11 a power-down keeps a drain. Only an admin's may then outlast the TPU."""

import pytest

from tests.support.world import nodeset

HOST = "lab-pod-1"


@pytest.fixture(params=[True, False], ids=["reconciler", "programs alone"])
def world(new_world, request):
    world = new_world(nodeset(hosts=4))
    world.slurm.keeps_drains, world.reconciles = True, request.param
    return world


def fail_the_epilog(world):
    world.slurm.failing_hook = lambda job: "Epilog" if job.id == 1 else ""


def cancel_a_reboot_by_a_power_down(world):
    world.slurm.reboot(HOST, asap=True)
    world.scontrol("power_down", HOST)


@pytest.mark.parametrize("drain", [fail_the_epilog, cancel_a_reboot_by_a_power_down])
def test_the_next_job_runs_on_a_host_that_slurm_had_drained(world, drain):
    world.start_job(seconds=20)
    drain(world)
    world.until(lambda: not world.tpus())
    job = world.slurm.submit("pod", 5)
    world.until(lambda: job.state == "COMPLETED")


def test_an_admins_drain_stays(world):
    world.start_job(seconds=20)
    world.scontrol("drain", HOST, reason="bad HBM")
    world.until(lambda: not world.tpus())
    world.advance(600)
    world.reconcile()
    assert (world.host(HOST).drained, world.host(HOST).reason) == (True, "bad HBM")


def test_so_does_one_with_the_reason_none_on_a_sleeping_host(world):
    world.scontrol("drain", HOST, reason="none")
    world.reconcile()
    world.reconcile()
    assert world.host(HOST).drained
