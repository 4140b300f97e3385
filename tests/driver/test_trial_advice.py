"""`check --live` tells each way for its job to fail from the others."""

import pytest

from slurm_tpu.checks.trial_advice import of_failed_job
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.slices import Failure, all_slices
from slurm_tpu.state.event_log import EventLog, decode_lines
from slurm_tpu.worker.protocol import Stage
from tests.support.world import nodeset

TPU = "lab-one-0"


@pytest.fixture
def world(new_world):
    return new_world(nodeset("one", "v6e-8", hosts=1))


def finding(world, events=None):
    logged = list(EventLog(world.folder).read()) if events is None else events
    return of_failed_job(all_slices(world.config)[TPU], "srun's words", logged)


@pytest.mark.parametrize(("fault", "advice"), [("stockout", "capacity"), ("denied", "role")])
def test_a_refusal_gives_googles_cause_and_its_own_advice(world, fault, advice):
    world.control.inject(fault, "CreateNode", times=None)
    world.slurm.submit("one", 5, batch=False)
    world.until(lambda: world.host(TPU).reason)
    assert advice in finding(world).fix
    assert "srun's words" not in finding(world).message


@pytest.mark.parametrize(("stage", "advice"), [("pull", "registry"), ("mounts", "exports")])
def test_a_failed_boot_gives_the_advice_for_its_stage(world, stage, advice):
    world.firewalled = {TPU}
    world.slurm.submit("one", 5, batch=False)
    world.until(world.waiting_for_key)
    world.report(world.waiting_for_key()[TPU], stage, "the host's words")
    world.until(lambda: world.host(TPU).reason)
    assert (advice in finding(world).fix, "the host's words" in finding(world).message) == (
        True,
    ) * 2


def test_with_no_failure_the_advice_follows_how_far_the_slice_came(world):
    assert "may run jobs" in finding(world).fix
    job = world.slurm.submit("one", 5)
    world.until(lambda: world.tpus())
    assert "resume_timeout" in finding(world).fix
    world.until(lambda: job.state == "COMPLETED")
    assert "SrunPortRange" in finding(world).fix


def test_every_failure_and_stage_has_advice(world):
    def fix(**fields):
        return finding(world, [Event(0, TPU, EventKind.FAILED, **fields)]).fix

    assert {each for each in Failure if fix(failure=each.value) == fix()} == {Failure.UNKNOWN}
    assert {each for each in Stage if fix(stage=each.value) == fix()} == {Stage.DONE}


def test_the_stage_is_stored_under_this_name():
    line = b'{"time":1.0,"slice":"lab-one-0","event":"failed","failure":"boot","stage":"pull"}'
    assert [event.stage for event in decode_lines([line])] == ["pull"]
