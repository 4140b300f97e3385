import pytest

from tests.support.world import nodeset


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("batch", [False, True])
def test_jobs_wait_while_running_ones_finish_and_idle_slices_go(new_world, batch, keeps_reasons):
    world = new_world(
        nodeset(hosts=12, node_count_static=4, keep_warm=1), keeps_reasons=keeps_reasons
    )
    world.reconciles = True
    world.advance(60)
    running = [world.start_job(seconds=150) for _ in range(2)]
    world.advance(40)
    world.pause()
    world.reconcile()
    creates, waiting = len(world.calls("CreateNode")), world.slurm.submit("pod", 10, batch)
    world.advance(15)
    assert len(world.tpus()) == 2
    for mishap in (world.slurm.restart, world.lose_cache, world.kill_all):
        mishap()
        world.advance(150)
    assert [(job.state, job.restarts) for job in running] == [("COMPLETED", 0)] * 2
    assert (waiting.state, "paused" in waiting.comment) == ("PENDING", True)
    assert (list(world.tpus()), len(world.calls("CreateNode"))) == (["lab-pod-0"], creates)
    assert world.reconcile().errors == ()
    world.unpause()
    world.reconcile()
    assert waiting.comment == ""
    world.until(lambda: waiting.state == "COMPLETED", 15)
    assert not any(host.drained for host in world.slurm.hosts().values())


@pytest.mark.parametrize(("batch", "seconds"), [(False, 60), (True, 600)])
def test_a_job_that_came_just_before_gets_no_tpu_until_the_pause_ends(world, batch, seconds):
    world.reconciles = True
    world.pause()
    job = world.slurm.submit("pod", 10, batch)
    world.advance(seconds)
    assert (world.calls("CreateNode"), "paused" in job.comment) == ([], True)
    world.unpause()
    world.until(lambda: job.state == "COMPLETED", 60)


def test_a_job_whose_tpu_is_booting_runs_and_the_next_does_not(world):
    world.reconciles = True
    job = world.slurm.submit("pod", 10)
    world.advance(3)
    world.pause()
    world.reconcile()
    later = world.slurm.submit("pod", 10)
    world.advance(100)
    assert (job.state, job.restarts, later.state, world.tpus()) == ("COMPLETED", 0, "PENDING", {})


def test_no_job_lands_on_a_warm_slice_that_was_booting(new_world):
    world = new_world(nodeset(keep_warm=1))
    world.reconciles = True
    world.until(world.tpus)
    world.pause()
    world.reconcile()
    job = world.slurm.submit("pod", 10)
    world.advance(100)
    assert (job.state, job.restarts, world.tpus()) == ("PENDING", 0, {})


def test_other_nodesets_go_on_and_an_admins_drain_and_comment_outlast_it(new_world):
    world = new_world(nodeset(), nodeset("one", "v6e-8", 1))
    world.reconciles = True
    world.scontrol("drain", "lab-pod-5", reason="bad HBM")
    world.pause()
    world.reconcile()
    waiting = world.slurm.submit("pod", 10)
    waiting.comment = "billed to grant 7"
    world.start_job("one")
    assert waiting.comment == "billed to grant 7"
    world.unpause()
    world.until(lambda: waiting.state == "COMPLETED", 60)
    assert (world.host("lab-pod-5").drained, world.host("lab-pod-5").reason) == (True, "bad HBM")


def test_no_job_takes_over_the_boot_of_one_that_is_cancelled(world):
    world.reconciles = True
    first = world.slurm.submit("pod", 100)
    world.advance(3)
    world.pause()
    world.reconcile()
    later = world.slurm.submit("pod", 100)
    world.slurm.cancel(first.id)
    world.advance(200)
    assert (later.state, world.tpus()) == ("PENDING", {})


def test_a_job_that_starts_before_the_notice_is_taken_off_loses_it_then(new_world):
    world = new_world(nodeset(hosts=0, node_count_static=4))
    world.reconciles = True
    world.advance(40)
    job = world.slurm.submit("pod", 100)
    job.comment = "slurm-tpu: closed: pod is paused"
    world.advance(20)
    assert (job.state, job.comment) == ("RUNNING", "")


def test_boots_that_a_pause_left_no_time_for_do_not_open_the_breaker(new_world):
    world = new_world(nodeset(hosts=12))
    world.reconciles = True
    world.control.set_latency(create=120, power_on=140)
    world.pause()
    jobs = [world.slurm.submit("pod", 10) for _ in range(3)]
    world.advance(79)
    world.unpause()
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs))
    assert [job.restarts for job in jobs] == [1, 1, 1]
