"""Between Google's notice of a preemption and the preemption itself."""

import pytest

from slurm_tpu.core.model.events import EventKind
from tests.driver.test_requeues import spot_world, times


def failures(world):
    return [(e.job, e.failure) for e in world.events() if e.event is EventKind.FAILED]


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("components", [1, 2])
def test_a_job_that_saves_and_ends_gets_a_new_tpu_at_once(new_world, components, keeps_reasons):
    world = spot_world(new_world, 4 * components, keeps_reasons=keeps_reasons)
    job = world.start_job(components=components)
    world.give_notice("lab-pod-0")
    world.end_after_notice(job)
    assert world.until(lambda: job.state == "RUNNING" and world.is_quiet()) < 60
    assert 0 <= times(world, "CREATING")[components] - times(world, "GONE")[-1] <= 5
    assert len(times(world, "CREATING")) == components + 1
    assert (job.restarts, failures(world)) == (1, [(job.id, "preempted")])


def test_a_job_keeps_its_tpu_to_the_end_and_no_other_follows_it(new_world):
    world = spot_world(new_world)
    job = world.start_job()
    world.give_notice("lab-pod-0")
    world.advance(29)
    assert (job.state, world.tpus()) == ("RUNNING", {"lab-pod-0": "READY"})
    assert not world.host("lab-pod-0").open
    world.until(lambda: job.restarts and job.state == "RUNNING")
    assert failures(world) == [(job.id, "preempted")]


def test_a_job_comes_back_if_the_notice_is_seen_only_after_the_preemption(new_world):
    world = spot_world(new_world)
    job = world.start_job()
    world.reconciles = False
    world.give_notice("lab-pod-0")
    world.end_after_notice(job)
    world.advance(40)
    world.reconciles = True
    assert world.until(lambda: job.state == "RUNNING") < 60
    assert failures(world) == [(job.id, "preempted")]


def test_an_admins_drain_outlasts_a_notice(new_world):
    world = spot_world(new_world)
    job = world.start_job()
    world.scontrol("drain", "lab-pod-1", reason="bad link")
    world.give_notice("lab-pod-0")
    world.end_after_notice(job)
    world.advance(400)
    assert world.tpus() == {}
    assert (world.host("lab-pod-1").drained, world.host("lab-pod-1").reason) == (True, "bad link")


def test_a_slice_that_gets_notice_as_it_boots_stays_closed(new_world):
    world = spot_world(new_world)
    world.mute.add("lab-pod-3")
    job = world.slurm.submit("pod", 10)
    world.until(lambda: "lab-pod-0" in world.serving)
    world.give_notice("lab-pod-0")
    for _ in range(20):
        world.step()
        assert not world.host("lab-pod-0").open
    world.mute.clear()
    world.until(lambda: job.state == "COMPLETED")


@pytest.mark.parametrize("seen_after", [0, 40])
def test_a_run_that_no_pass_has_seen_is_logged_and_comes_back_at_once(new_world, seen_after):
    world = spot_world(new_world)
    first = world.start_job(seconds=5)
    world.until(lambda: first.state == "COMPLETED")
    world.reconcile()
    world.reconciles = False
    job = world.start_job()
    world.advance(2)
    world.give_notice("lab-pod-0")
    world.end_after_notice(job)
    world.advance(seen_after)
    world.reconciles = True
    assert world.until(lambda: job.state == "RUNNING" and world.is_quiet()) < 60
    world.reconcile()
    assert failures(world) == [(job.id, "preempted")]
    starts = [(e.job, e.user) for e in world.events() if e.event is EventKind.JOB_STARTED]
    assert starts == [(first.id, "ada"), (job.id, "ada"), (job.id, "ada")]


@pytest.mark.parametrize("batch", [False, True])
def test_only_a_job_that_may_be_requeued_is_told_that_it_will_run_again(new_world, batch):
    world = spot_world(new_world)
    job = world.start_job(batch=batch)
    world.give_notice("lab-pod-0")
    world.until(lambda: job.notices)
    assert ("will run again" in job.notices[0]) == batch
