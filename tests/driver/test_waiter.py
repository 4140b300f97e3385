"""Who waits for the cloud, and who takes over."""

import pytest

from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.driver.reconcile import Reconciler
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state import roles
from slurm_tpu.state.cache import NewerFormatError
from slurm_tpu.state.folder import Folder
from tests.support.world import nodeset


@pytest.fixture
def world(new_world):
    world = new_world(nodeset("pod", "v6e-8", 12, spot=True))
    world.control.set_latency(create=100, power_on=100)
    world.has_standby = True
    return world


def submit_one_a_second(world, count):
    jobs = []
    for _ in range(count):
        jobs.append(world.slurm.submit("pod", 5))
        world.step()
    return jobs


def calls_in(world, seconds):
    before = len(world.control.calls())
    world.advance(seconds)
    return len(world.control.calls()) - before


def all_run_once(world, jobs):
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs), limit=130)
    return not any(job.restarts for job in jobs) and len(world.calls("CreateNode")) == len(jobs)


def reconcile_for(world, reconciler, seconds):
    for _ in range(seconds):
        world.step()
        while reconciler.follow() < 0.5:
            pass


@pytest.fixture
def reconciler(world):
    engine = world.engine()
    reconciler = Reconciler(engine)
    reconciler.make_pass()
    reconciler.follow()
    yield reconciler
    engine.ports.claims.close()


def test_jobs_that_come_one_by_one_share_one_process_and_one_listing(world):
    jobs = submit_one_a_second(world, 12)
    world.advance(2)
    assert (len(world.processes), calls_in(world, 30)) == (1, 30)
    assert all_run_once(world, jobs)


@pytest.mark.parametrize("how", ["killed", "stopped", "without its cache"])
def test_the_jobs_outlive_their_waiter(world, how):
    jobs = submit_one_a_second(world, 3)
    (waiter,) = world.processes
    {"killed": world.kill_all, "stopped": waiter.stop, "without its cache": world.lose_cache}[how]()
    world.has_standby = how != "without its cache"
    world.advance(2)
    assert all_run_once(world, jobs + submit_one_a_second(world, 1))


def test_a_waiter_that_goes_on_again_is_soon_the_only_one(world):
    submit_one_a_second(world, 2)
    (first,) = world.processes
    first.stop()
    world.advance(3)
    assert len(world.processes) == 2
    first.go_on()
    world.advance(2)
    assert world.processes == [first]


def test_a_request_is_taken_up_when_its_program_dies_at_once(world):
    world.slurm.on_call = lambda *call: world.kill(world.call(*call))
    assert all_run_once(world, submit_one_a_second(world, 1))


def test_a_program_that_is_told_to_wait_leaves_the_polling_to_the_waiter(world):
    submit_one_a_second(world, 1)
    waiting = [world.call(Program.RESUME, [f"lab-pod-{n}"], wait=True) for n in range(1, 6)]
    world.advance(3)
    assert (calls_in(world, 30), len(world.processes)) == (30, 6)
    world.until(lambda: not set(waiting) & set(world.processes), limit=80)
    assert list(world.tpus().values()) == ["READY"] * 6
    assert not any(process.follower.failures for process in waiting)


def test_the_reconciler_is_the_waiter_while_it_runs(world, reconciler):
    world.has_standby = False
    jobs = submit_one_a_second(world, 3)
    assert world.processes == []
    reconcile_for(world, reconciler, 120)
    assert [job.state for job in jobs] == ["COMPLETED"] * 3
    assert "lab-pod-2" in dict(reconciler.make_pass().steps)


def test_a_reconciler_that_cannot_read_the_cloud_leaves_the_waiting_to_a_program(world, reconciler):
    world.control.inject("denied", "ListNodes", times=1)
    assert reconciler.make_pass().errors
    reconciler.follow()
    assert all_run_once(world, submit_one_a_second(world, 2))


def test_the_reconciler_sees_a_preemption_between_passes(world, reconciler):
    world.has_standby = False
    job = world.slurm.submit("pod", 10_000)
    reconcile_for(world, reconciler, 110)
    before = len(world.control.calls())
    reconcile_for(world, reconciler, 60)
    assert (job.state, len(world.control.calls()) - before) == ("RUNNING", 20)
    world.control.preempt("lab-pod-0")
    reconcile_for(world, reconciler, 3)
    assert job.restarts == 1


@pytest.mark.parametrize("upset", ["cache", "clock"])
def test_a_program_that_waits_goes_on_as_the_waiter_after_an_upset(world, upset):
    waiting = world.call(Program.RESUME, ["lab-pod-9"], wait=True)
    world.advance(40)
    jobs = submit_one_a_second(world, 1)
    if upset == "cache":
        world.lose_cache()
    else:
        world.clock_error = -20
    world.until(lambda: waiting not in world.processes, limit=80)
    assert not waiting.follower.failures
    world.until(lambda: jobs[0].state == "COMPLETED", limit=80)


def test_a_cache_that_is_lost_in_the_middle_of_a_round_ends_no_wait(world):
    world.has_standby = False
    jobs = submit_one_a_second(world, 1)
    world.advance(20)
    read = world.slurm.hosts
    world.slurm.hosts = lambda *names: world.lose_cache() or read(*names)
    world.step()
    world.slurm.hosts = read
    world.until(lambda: jobs[0].state == "COMPLETED", limit=120)
    assert "registered" in [event.event for event in world.events()]


def test_a_full_disk_has_nothing_done_twice(world, mocker):
    jobs = submit_one_a_second(world, 1)
    world.advance(20)
    mocker.patch.object(Folder, "replace", side_effect=OSError(28, "No space left on device"))
    assert all_run_once(world, jobs)
    world.advance(20)
    assert [event.event for event in world.events()].count("registered") == 1


def test_a_program_that_waits_and_cannot_read_slurm_leaves_the_waiting_to_another(world, mocker):
    waiting = world.call(Program.RESUME, ["lab-pod-9"], wait=True)
    world.advance(20)
    broken = mocker.Mock(**{"hosts.side_effect": SlurmError("cannot run sinfo")})
    object.__setattr__(waiting.ports, "slurm", broken)
    world.advance(2)
    (job,) = submit_one_a_second(world, 1)
    world.until(lambda: job.state == "COMPLETED", limit=130)
    assert "registered" in [event.event for event in world.events() if event.job == job.id]


def test_a_reconciler_that_meets_a_newer_cache_leaves_the_waiting_to_others(world, reconciler):
    claims = world.ports().claims
    assert roles.other_process_waits(claims)
    world.folder.replace("cache.json", b'{"version": 4}')
    with pytest.raises(NewerFormatError):
        reconciler.make_pass()
    reconciler.follow()
    assert not roles.other_process_waits(claims)
    claims.close()
