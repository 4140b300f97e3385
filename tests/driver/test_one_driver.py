"""Which process drives, and how another takes over."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import pytest

from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.driver.processes import Client
from slurm_tpu.driver.rounds import Rounds
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.cache import Cache, NewerFormatError, PassTask
from slurm_tpu.state.folder import Folder
from slurm_tpu.state.lease import DRIVER, Lease
from tests.support.world import nodeset, steps_of

REPLACED_WITHIN = 30


@pytest.fixture
def world(new_world):
    world = new_world(nodeset("pod", "v6e-8", 12, spot=True))
    world.control.set_latency(create=100, power_on=100)
    return world


@pytest.fixture
def service(world):
    service = world.start_service()
    world.step()
    return service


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
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs), limit=150)
    return not any(job.restarts for job in jobs) and len(world.calls("CreateNode")) == len(jobs)


def is_replaced(world, old):
    return world.until(lambda: set(world.drivers()) - {old}, limit=REPLACED_WITHIN) >= 0


def own_view_of_slurm(world, mocker, **changes):
    """Ports whose Slurm differs from that of other processes."""
    return replace(world.ports(), slurm=mocker.Mock(wraps=world.slurm, **changes))


def test_jobs_that_come_one_by_one_share_one_driver_and_one_listing(world):
    jobs = submit_one_a_second(world, 12)
    world.advance(2)
    assert (len(world.drivers()), len(world.processes), calls_in(world, 30)) == (1, 2, 30)
    assert all_run_once(world, jobs)


@pytest.mark.parametrize("by_service", [False, True])
@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_the_jobs_outlive_their_driver(world, how, by_service):
    if by_service:
        world.start_service()
    jobs = submit_one_a_second(world, 3)
    (driver,) = world.drivers()
    world.kill(driver) if how == "killed" else driver.stop()
    assert is_replaced(world, driver)
    assert all_run_once(world, jobs + submit_one_a_second(world, 1))


def test_the_locks_of_a_dead_machine_do_not_block_the_next_program_or_its_standby(world):
    jobs = submit_one_a_second(world, 1)
    (first,) = world.drivers()
    for process in world.processes:
        process.stop()
    jobs += submit_one_a_second(world, 1)
    assert is_replaced(world, first)
    (second,) = world.drivers()
    world.advance(2)
    world.kill(second)
    assert is_replaced(world, second)
    assert all_run_once(world, jobs)


@pytest.mark.parametrize("stopped_in", ["hosts", "apply"])
def test_a_driver_that_is_stopped_in_a_round_and_replaced_does_nothing_more(
    world, mocker, stopped_in
):
    ports, after = own_view_of_slurm(world, mocker), []
    service = world.start_service(ports)
    world.step()

    def stop_for_a_minute(*arguments):
        getattr(ports.slurm, stopped_in).side_effect = None
        service.stop()
        world.advance(60)
        service.go_on()
        mocker.patch.object(world.slurm, "do", side_effect=after.append)
        mocker.patch.object(world.cloud, "create", side_effect=after.append)
        after.append((world.events(), (world.folder.path / "cache.json").read_bytes()))
        return getattr(world.slurm, stopped_in)(*arguments)

    getattr(ports.slurm, stopped_in).side_effect = stop_for_a_minute
    world.slurm.submit("pod", 1000)
    world.slurm.tick()
    service.driver.follow()
    assert after == [(world.events(), (world.folder.path / "cache.json").read_bytes())]
    assert len(world.calls("CreateNode")) == 1


def test_a_replaced_program_ends_when_it_goes_on_and_the_service_drives_again(world):
    submit_one_a_second(world, 2)
    (first,) = world.drivers()
    first.stop()
    assert is_replaced(world, first)
    first.go_on()
    world.advance(2)
    assert first not in world.processes
    service = world.start_service()
    world.until(lambda: world.drivers() == [service], limit=3)
    service.stop()
    assert is_replaced(world, service)
    service.go_on()
    world.until(lambda: world.drivers() == [service], limit=4)


def test_a_request_is_taken_up_when_its_program_dies_at_once(world):
    jobs = submit_one_a_second(world, 1)
    world.slurm.on_call = lambda *call: world.kill(world.call(*call))
    assert all_run_once(world, jobs + submit_one_a_second(world, 1))


def test_a_request_is_made_again_when_the_cache_is_lost_before_a_driver_has_it(world):
    world.call(Program.RESUME, ["lab-pod-0"])
    world.lose_cache()
    world.until(world.tpus, limit=5)


def test_programs_that_are_told_to_wait_leave_the_polling_to_the_driver(world):
    submit_one_a_second(world, 1)
    waiting = [world.call(Program.RESUME, [f"lab-pod-{n}"], wait=True) for n in range(1, 6)]
    world.advance(3)
    assert calls_in(world, 30) == 30
    world.until(lambda: not set(waiting) & set(world.processes), limit=80)
    assert list(world.tpus().values()) == ["READY"] * 6
    assert not any(process.failures for process in waiting)


def test_the_service_is_the_only_driver_while_it_runs(world, service):
    jobs = submit_one_a_second(world, 3)
    for _ in range(120):
        world.step()
        assert [process for process in world.processes if process.driver] == [service]
    assert [job.state for job in jobs] == ["COMPLETED"] * 3
    assert "lab-pod-2" in {name for result in service.passes for name, _ in steps_of(result)}
    assert world.processes == [service]


def test_a_single_pass_takes_over_from_the_service_and_hands_back(world, service):
    job = world.start_job()
    world.control.preempt("lab-pod-0")
    assert "lab-pod-0" in dict(steps_of(world.reconcile()))
    assert job.restarts == 1
    world.until(lambda: world.drivers() == [service], limit=4)


def test_a_service_that_cannot_read_slurm_gives_way_to_a_program_until_it_can(world, mocker):
    ports = own_view_of_slurm(world, mocker, **{"hosts.side_effect": SlurmError("no sinfo")})
    service = world.start_service(ports)
    world.step()
    assert all_run_once(world, submit_one_a_second(world, 2))
    submit_one_a_second(world, 3)
    ports.slurm.hosts.side_effect = None
    world.until(lambda: world.drivers() == [service], limit=20)


def test_the_driver_is_the_service_beside_the_controller_that_is_in_control(world, mocker):
    ports = [own_view_of_slurm(world, mocker, **{"is_standby.return_value": True}) for _ in "ab"]
    services = [world.start_service(each) for each in ports]
    for active in (1, 0, 1):
        for number, each in enumerate(ports):
            each.slurm.is_standby.return_value = number != active
        world.until(lambda active=active: world.drivers() == [services[active]], limit=7)
        world.advance(30)
        assert world.drivers() == [services[active]]
    assert all_run_once(world, submit_one_a_second(world, 2))


def test_the_service_sees_a_preemption_between_passes(world, service):
    job = world.start_job()
    passes = len(service.passes)
    world.until(lambda: len(service.passes) > passes)
    world.control.preempt("lab-pod-0")
    world.advance(3)
    assert job.restarts == 1


def test_a_call_that_the_cloud_is_slow_to_answer_holds_up_no_other_slice(world):
    run_task, late = world.run_task, Future()
    world.run_task = lambda task: late if hasattr(task, "func") else run_task(task)
    submit_one_a_second(world, 1)
    world.run_task = run_task
    (job,) = submit_one_a_second(world, 1)
    world.until(lambda: job.state == "COMPLETED", limit=120)
    assert list(world.tpus()) == ["lab-pod-1"]


@pytest.mark.parametrize("upset", ["cache", "clock"])
def test_a_program_that_waits_goes_on_driving_after_an_upset(world, upset):
    waiting = world.call(Program.RESUME, ["lab-pod-9"], wait=True)
    world.advance(40)
    jobs = submit_one_a_second(world, 1)
    if upset == "cache":
        world.lose_cache()
    else:
        world.clock_error = -20
    world.until(lambda: waiting not in world.processes, limit=80)
    assert not waiting.failures
    world.until(lambda: jobs[0].state == "COMPLETED", limit=80)


def test_a_cache_that_is_lost_in_the_middle_of_a_round_ends_no_wait(world):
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


def test_a_program_that_waits_and_cannot_read_slurm_gives_way_to_another(world, mocker):
    waiting = world.call(Program.RESUME, ["lab-pod-9"], wait=True)
    world.advance(20)
    broken = mocker.Mock(wraps=world.slurm, **{"hosts.side_effect": SlurmError("no sinfo")})
    object.__setattr__(waiting.driver.ports, "slurm", broken)
    (job,) = submit_one_a_second(world, 1)
    world.until(lambda: job.state == "COMPLETED", limit=130)
    assert "registered" in [event.event for event in world.events() if event.job == job.id]


def test_a_service_that_meets_a_newer_cache_leaves_the_driving_to_others(world, service):
    world.folder.replace("cache.json", b'{"version": 99}')
    world.advance(15)
    assert (world.drivers(), type(service.passes[-1])) == ([], NewerFormatError)


def test_comments_that_slurm_is_slow_to_take_delay_no_other_action(new_world):
    world = new_world(nodeset("pod", "v6e-8", 1), nodeset("other", "v6e-8", 1))
    world.start_service()
    world.pause("pod")
    world.advance(16)
    run_task, never = world.run_task, Future()
    world.run_task = lambda task: (
        never if getattr(task, "func", 0) == world.slurm.apply else run_task(task)
    )
    paused = world.slurm.submit("pod", 5)
    world.advance(16)
    assert (world.start_job("other").restarts, paused.comment) == (0, "")


def test_a_wake_is_followed_for_as_long_as_its_own_nodeset_allows(new_world):
    world = new_world(nodeset("pod", "v6e-8", 1, timeouts={"resume_timeout": 2000}))
    world.control.set_latency(create=550, power_on=550)
    assert world.start_job().restarts == 0


class UnwritableFolder(Folder):
    def replace(self, *_, **__):
        raise PermissionError(13, "Permission denied")


class ClosedFolder(UnwritableFolder):
    def ensure(self, *_):
        raise PermissionError(13, "Permission denied")


@pytest.mark.parametrize("kind", [UnwritableFolder, ClosedFolder])
def test_a_service_that_cannot_write_fails_no_job_of_programs_that_can(world, kind):
    folder = kind(world.folder.path)
    ports = replace(world.ports(), cache=Cache(folder), lease=Lease(folder, DRIVER, world.clock))
    world.start_service(ports)
    world.advance(3)
    assert all_run_once(world, submit_one_a_second(world, 2))


def test_a_driver_whose_loop_has_hung_is_replaced(new_world):
    world = new_world(nodeset(timeouts={"resume_timeout": 600}))
    service = world.start_service()
    world.step()
    service.tick = lambda: True
    assert world.start_job().restarts == 0


def test_programs_do_not_pile_up_on_a_full_disk_for_a_warm_slice(new_world, mocker):
    world = new_world(nodeset("pod", "v6e-8", 3, keep_warm=1))
    world.reconcile()
    world.advance(60)
    before = len(world.processes)
    mocker.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    for _ in range(4):
        world.call(Program.SUSPEND, ["lab-pod-2"])
        world.advance(30)
    assert len(world.processes) <= before


@pytest.mark.parametrize("by_service", [False, True])
def test_a_task_that_takes_minutes_is_done_once_and_answered(world, mocker, by_service):
    if by_service:
        world.start_service()
        world.step()
    make_pass, passes = Rounds.make_pass, []

    def slow_pass(rounds, slices=None, uncapped=False):
        if slices:
            passes.append(world.clock.advance(100))
        return make_pass(rounds, slices, uncapped)

    mocker.patch.object(Rounds, "make_pass", slow_pass)
    with closing(Client(world.driver())) as client:
        assert (client.ask(PassTask(frozenset(["lab-pod-0"]))), len(passes)) == ((), 1)


def test_the_standby_outlasts_a_lost_cache(world):
    jobs = submit_one_a_second(world, 1)
    world.advance(5)
    world.lose_cache()
    world.advance(10)
    world.kill(*world.drivers())
    assert all_run_once(world, jobs)


def test_a_program_that_is_killed_while_it_waits_is_replaced(world):
    waiting = world.call(Program.RESUME, ["lab-pod-9"], wait=True)
    world.advance(20)
    assert world.drivers() == [waiting]
    world.kill(waiting)
    world.until(lambda: world.host("lab-pod-9").registered, limit=120)
