"""Failures that come after a good boot, and on each new TPU."""

import pytest

from tests.support.world import nodeset

hooks = pytest.mark.parametrize("hook", ["Prolog", "Epilog"])


@pytest.fixture
def world(new_world):
    world = new_world(nodeset(hosts=4))
    world.reconciles = True
    return world


def submit(world, *users):
    jobs = [world.slurm.submit("pod", 5) for _ in users]
    for job, user in zip(jobs, users, strict=True):
        job.user = user
    return jobs


def bought(world):
    return len(world.calls("CreateNode"))


def is_open(world):
    return "failed in a row" in world.host("lab-pod-0").reason


def run_and_sleep(world, user):
    (job,) = submit(world, user)
    world.until(lambda: job.state == "COMPLETED")
    world.until(lambda: not world.tpus())


@hooks
@pytest.mark.parametrize("reconciles", [True, False])
def test_a_site_hook_that_fails_for_everyone_opens_it(world, hook, reconciles):
    world.reconciles, world.slurm.failing_hook = reconciles, lambda _: hook
    submit(world, "ada", "bob", "cyd", "dan", "eve", "fay")
    world.advance(1500)
    assert is_open(world)
    assert hook in world.host("lab-pod-0").reason
    assert bought(world) <= 5


@hooks
def test_one_users_failures_stop_only_that_users_tpus_until_a_reset(world, hook):
    world.slurm.failing_hook = lambda job: hook if job.user == "ada" else ""
    last = submit(world, *["ada"] * 7)[-1]
    world.advance(1000)
    assert (bought(world), last.held) == (3, True)
    assert hook in last.comment

    run_and_sleep(world, "bob")
    (again,) = submit(world, "ada")
    world.until(lambda: again.held)
    assert bought(world) == 4

    world.slurm.failing_hook = lambda _: ""
    world.reset()
    world.slurm.release(again.id)
    world.until(lambda: again.state == "COMPLETED")


def test_a_job_that_a_new_tpu_has_served_ends_the_run(world):
    world.slurm.failing_hook = lambda job: "" if job.user == "zoe" else "Epilog"
    for user in ("ada", "bob", "zoe", "cyd", "dan", "zoe"):
        run_and_sleep(world, user)
    assert bought(world) == 6


@pytest.mark.parametrize("blow", ["Not responding", "Low RealMemory", "vanish"])
def test_a_static_slice_that_always_fails_after_its_boot_is_not_replaced_for_ever(new_world, blow):
    world = new_world(nodeset(hosts=0, node_count_static=4))
    world.reconciles = True
    for _ in range(3):
        world.until(lambda: world.host("lab-pod-0").open)
        world.advance(20)
        if blow == "vanish":
            world.control.vanish("lab-pod-0")
        else:
            world.slurm.set_down("lab-pod-1", blow)
        world.until(lambda: not world.host("lab-pod-0").open)
    world.advance(400)
    assert (is_open(world), bought(world)) == (True, 3)


def test_an_invalid_registration_counts_while_the_tpu_is_still_being_created(world):
    world.control.set_latency(create=60, power_on=2)
    submit(world, "ada")
    for _ in range(3):
        world.until(lambda: world.host("lab-pod-0").open)
        world.slurm.set_down("lab-pod-0", "Low CPUs")
        world.until(lambda: world.host("lab-pod-0").off)
    world.advance(400)
    assert bought(world) == 3


@pytest.mark.parametrize("blow", ["preempt", "vanish"])
def test_preemptions_do_not_count(new_world, blow):
    world = new_world(nodeset(hosts=4, spot=True))
    world.reconciles = True
    job = world.start_job()
    for _ in range(4):
        world.advance(20)
        getattr(world.control, blow)("lab-pod-0")
        world.until(lambda: job.state != "RUNNING")
        world.until(lambda: job.state == "RUNNING")
    assert bought(world) == 5


def test_tpus_that_fail_together_count_once(new_world):
    world = new_world(nodeset("pod", "v6e-8", 0, node_count_static=3))
    world.reconciles = True
    world.advance(60)
    for name in world.slurm.nodes:
        world.slurm.set_down(name, "Not responding")
    world.advance(200)
    assert all(host.open for host in world.slurm.hosts().values())
