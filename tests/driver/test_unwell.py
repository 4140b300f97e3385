"""Releasing needs nothing to be well: no steady clock, writable cache or moving process."""

from functools import partial

import pytest

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.core.model.cache_state import Phase, Program
from slurm_tpu.core.model.cloud import CALL_DEADLINE, Fault, FaultKind
from slurm_tpu.state.cache import Cache
from tests.support.world import OTHER_ZONE, TIMEOUTS, ZONE, nodeset, steps_of

FIRST = [f"lab-pod-{index}" for index in range(4)]
NO_SPACE = OSError(28, "No space left on device")


def idle_and_forgotten(world):
    """Slurm has powered the slice down, and suspend never ran."""
    world.start_job(seconds=1)
    world.slurm.on_call = lambda *_: None
    world.until(lambda: world.host("lab-pod-0").asleep)
    world.slurm.on_call = world.call


@pytest.mark.parametrize("disk_full", [False, True])
def test_a_failed_delete_is_retried_after_the_clock_is_put_back(world, mocker, disk_full):
    world.start_job(seconds=1)
    world.control.inject("unavailable", "DeleteNode", times=None)
    world.until(lambda: len(world.calls("DeleteNode")) == 5)
    world.kill_all()
    world.control.clear_faults()
    world.clock_error = -3600
    if disk_full:
        mocker.patch("os.fsync", side_effect=NO_SPACE)
    world.reconcile()
    assert world.tpus() == {"lab-pod-0": "DELETING"}


def test_suspend_is_heard_after_the_clock_is_put_back(world):
    world.start_job(seconds=1)
    world.advance(2)
    world.clock_error = -3600
    world.call(Program.SUSPEND, FIRST)
    world.until(lambda: not world.processes, limit=30)
    assert world.tpus() == {}


def test_a_process_that_lives_through_the_step_ends_when_its_work_is_done(world):
    job = world.slurm.submit("pod", 100)
    world.advance(3)
    world.clock_error = -3600
    world.until(lambda: job.state == "RUNNING" and not world.processes, limit=30)
    assert len(world.calls("CreateNode")) == 1


def test_single_passes_time_an_orphans_grace_after_the_clock_is_put_back(world):
    idle_and_forgotten(world)
    world.reconcile()
    world.clock_error = -3600
    world.reconciles = True
    assert world.until(lambda: not world.tpus()) < 80


def test_an_old_tpu_does_not_pass_for_new_after_the_clock_is_put_back(world):
    idle_and_forgotten(world)
    world.reconcile()
    world.clock_error = -3600
    job = world.slurm.submit("pod", 1)
    world.until(lambda: job.state == "COMPLETED", limit=60)
    assert job.restarts == 0


def test_a_cool_down_is_no_longer_for_the_clock_being_put_back(world):
    world.control.inject("stockout", "CreateNode")
    job = world.slurm.submit("pod", 1)
    world.advance(10)
    world.clock_error = -3600
    world.reconciles = True
    assert world.until(lambda: job.state == "COMPLETED") < 160


def test_a_single_pass_releases_an_orphan_though_it_can_save_nothing(world, mocker):
    idle_and_forgotten(world)
    mocker.patch("os.fsync", side_effect=NO_SPACE)
    assert world.reconcile().errors
    assert world.tpus() == {"lab-pod-0": "DELETING"}


def test_stopped_programs_do_not_keep_their_tpu(new_world):
    world = new_world(auth={"munge_key_file": "/key"})  # so that its hosts boot without them
    world.slurm.submit("pod", 1)
    world.advance(3)
    stopped = list(world.processes)
    for process in stopped:
        process.stop()
    world.slurm.on_call = lambda *_: None
    world.until(lambda: world.host("lab-pod-0").powering_down)
    assert world.reconcile().errors == ()
    assert world.tpus() == {"lab-pod-0": "DELETING"}

    for process in stopped:
        process.go_on()
    world.advance(20)
    assert not world.host("lab-pod-0").drained
    assert (world.tpus(), world.processes, world.reconcile().errors) == ({}, [], ())


def test_the_service_releases_on_a_full_disk_and_creates_again_after(world, mocker):
    service = world.start_service()
    world.start_job(batch=False)
    world.control.preempt("lab-pod-0")
    full = mocker.patch("os.fsync", side_effect=NO_SPACE)
    world.until(lambda: any("No space" in error for error in service.passes[-1].errors), limit=20)
    world.until(lambda: world.host("lab-pod-0").asleep and world.processes == [service])

    mocker.stop(full)
    world.start_job()
    world.advance(30)
    assert (service.passes[-1].errors, steps_of(service.passes[-1])) == ((), [])
    assert Cache(world.folder).read(0).records["lab-pod-0"].phase is Phase.RUNNING


def test_the_error_of_a_full_disk_clears_in_a_pass_that_has_nothing_to_save(world, mocker):
    service = world.start_service()
    world.start_job()
    world.lose_cache()
    full = mocker.patch("os.fsync", side_effect=NO_SPACE)
    world.advance(16)
    assert service.passes[-1].errors
    mocker.stop(full)
    world.advance(16)
    assert service.passes[-1].errors == ()


def test_a_create_that_lands_after_its_deadline_gives_the_slice_no_second_tpu(new_world):
    world = new_world(nodeset(capacity=[{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]))
    create, timeline = world.cloud.create, world.cloud.api.timeline

    def time_out(order):
        world.cloud.create = create
        world.control.inject("stockout", "CreateNode", zone=ZONE)  # for the retry
        world.clock.advance(CALL_DEADLINE)
        timeline.catch_up()
        timeline.after(15, partial(create, order))
        raise CloudError(Fault(FaultKind.TRANSIENT, "Deadline Exceeded"))

    world.cloud.create = time_out
    world.start_job()
    world.advance(30)
    assert [tpu["zone"] for tpu in world.control.tpus()] == [ZONE]
    assert world.calls("DeleteNode") == []


def test_wakes_that_we_heard_of_too_late_do_not_open_the_breaker(new_world):
    world = new_world(nodeset(hosts=12))
    world.control.set_latency(power_on=10)
    jobs = [world.slurm.submit("pod", 10) for _ in range(3)]
    world.slurm.on_call = lambda *_: None
    world.advance(TIMEOUTS["resume_timeout"] - 5)
    world.slurm.on_call = world.call
    world.clock_error = -3600  # so the jobs' own start no longer says when Slurm asked
    world.reconcile()
    world.step(30)
    world.reconciles = True
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs))
    assert [job.restarts for job in jobs] == [1, 1, 1]
