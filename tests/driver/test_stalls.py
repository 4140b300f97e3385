"""A job that waits beside usable slices is got going, or else reported."""

import pytest
from msgspec import structs

from slurm_tpu.core.model.cache_state import STALL_DEADLINE as DEADLINE
from tests.support.world import ZONE, nodeset


def stalled(world):
    return [stall.job for stall in world.reconcile().last.plan.stalls]


def test_a_bench_leaves_nothing_that_a_restarted_slurmctld_would_pass_over(world):
    world.control.set_capacity(ZONE, 0)
    world.slurm.submit("pod", 10, batch=False)
    world.reconciles = True
    world.advance(150)
    world.control.set_capacity(ZONE, None)
    world.reconciles = False
    world.slurm.restart()
    job = world.slurm.submit("pod", 10)
    assert world.until(lambda: job.state == "RUNNING") < 15


def test_a_job_runs_on_hosts_that_an_admin_resumed_before_a_restart(world):
    for name in ("lab-pod-1", "lab-pod-5"):
        world.scontrol("drain", name, reason="bad HBM")
        world.scontrol("resume", name)
    world.slurm.restart()
    job = world.slurm.submit("pod", 10)
    world.reconciles = True
    assert world.until(lambda: job.state == "RUNNING") < 45


def test_a_heterogeneous_job_starts_on_a_quiet_cluster_once_its_begin_time_has_passed(world):
    job = world.slurm.submit("pod", 10, components=2)
    for part in world.slurm.all_jobs.values():
        part.eligible_at += 100
    world.reconciles = True
    assert 100 < world.until(lambda: job.state == "RUNNING") < 150


def test_a_heterogeneous_job_starts_on_slices_whose_last_wake_failed(world):
    world.control.inject("denied", "CreateNode", times=2)
    job = world.slurm.submit("pod", 10, components=2)
    world.reconciles = True
    assert world.until(lambda: job.state == "RUNNING") < 165


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("components", [1, 2])
def test_a_stall_of_any_cause_is_an_error_from_the_deadline_until_it_ends(
    world, components, watched
):
    world.slurm.schedules, world.reconciles = False, watched
    job = world.slurm.submit("pod", 10, components=components)
    world.slurm.submit("pod", 10)
    world.advance(DEADLINE - 1)
    assert not watched or stalled(world) == []
    world.advance(2)
    (error,) = world.reconcile().errors
    assert f"job {job.id} is stalled" in error

    world.slurm.schedules = True
    world.step()
    assert stalled(world) == []


@pytest.mark.parametrize("required", [(), tuple(f"lab-pod-{index}" for index in range(8))])
def test_a_job_of_two_slices_is_stalled_only_beside_two(world, required):
    world.slurm.schedules, world.reconciles = False, True
    world.scontrol("drain", "lab-pod-5", reason="bad HBM")
    job = world.slurm.submit("pod", 10, slices=2)
    job.required = required
    world.advance(DEADLINE + 20)
    assert stalled(world) == []
    world.scontrol("resume", "lab-pod-5")
    world.advance(DEADLINE + 20)
    assert stalled(world) == [job.id]


def test_a_job_that_has_long_waited_for_a_slice_is_not_stalled_the_moment_one_is_free(world):
    world.reconciles = True
    for name in ("lab-pod-0", "lab-pod-4"):
        world.scontrol("drain", name, reason="bad HBM")
    world.slurm.submit("pod", 10)
    world.advance(2 * DEADLINE)
    assert stalled(world) == []
    world.scontrol("resume", "lab-pod-0")
    assert stalled(world) == []


def test_a_job_that_needs_more_slices_than_are_free_is_not_stalled(world):
    world.start_job()
    world.slurm.schedules, world.reconciles = False, True
    world.slurm.submit("pod", 10, components=2)
    world.slurm.submit("pod", 10)  # would fit, but is not first in line
    world.advance(2 * DEADLINE)
    assert stalled(world) == []


@pytest.mark.parametrize(
    "facts",
    [
        {"reason": "Dependency", "eligible_at": 0},
        {"reason": "JobHeldUser", "priority": 0},
        {"reason": "BeginTime", "eligible_at": 2e9},
        {"reason": "QOSGrpGRES"},
        {"reason": "AssocMaxJobsLimit"},
        {"reason": "ReqNodeNotAvail, Reserved for maintenance"},
        {"reason": "PartitionDown"},
        {"reservation": "course"},
        {"required": ("lab-pod-0",)},
        {"excluded": ("lab-pod-5",)},
    ],
    ids=str,
)
def test_a_job_that_has_its_own_reason_to_wait_is_not_stalled(world, facts):
    world.start_job()
    world.slurm.schedules = False
    world.slurm.submit("pod", 10)
    (job,) = world.slurm.pending()
    world.slurm.pending = lambda: (structs.replace(job, **facts),)
    world.advance(2 * DEADLINE)
    assert stalled(world) == []


def test_a_host_returns_whose_reboot_timed_out_after_its_boot_had(new_world):
    world = new_world(nodeset("one", "v6e-8", 1))
    world.mute.add("lab-one-0")
    job = world.slurm.submit("one", 1)
    world.advance(20)
    world.slurm.reboot("lab-one-0", reason="new kernel")
    world.kill_all()
    world.slurm.on_call = lambda *_: None
    world.until(lambda: world.host("lab-one-0").reboot_timed_out)
    world.mute.clear()
    world.reconciles, world.slurm.on_call = True, world.call
    world.until(lambda: job.state == "COMPLETED")
    assert job.restarts == 1


def test_among_equal_priorities_a_requeued_job_is_behind_those_submitted_before_then(world):
    world.slurm.schedules = False
    for _ in range(2):
        world.slurm.submit("pod", 10)
    pending = world.slurm.pending()
    times = zip(pending, (world.clock(), world.clock() - 60), strict=True)
    equals = tuple(structs.replace(job, priority=1, submitted_at=at) for job, at in times)
    world.slurm.pending = lambda: equals
    world.advance(DEADLINE + 1)
    assert stalled(world) == [2]
