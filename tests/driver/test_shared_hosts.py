"""Several jobs on one host: their bills, their chips, their requeues and their turns."""

import pytest

from slurm_tpu.core.model.events import EventKind
from slurm_tpu.reports.billed_time import Window
from slurm_tpu.reports.usage import usage
from tests.support.world import make_config, nodeset

ONE = {"one_chip": True}


def sweep(hosts=1, **keys):
    return nodeset("sweep", "v6e-8", hosts, share_hosts=True, **keys)


@pytest.fixture
def shared(new_world):
    def make(hosts=1, top=None, **keys):
        world = new_world(sweep(hosts, **keys), **(top or {}))
        world.reconciles = True
        return world

    return make


def running(*jobs):
    return lambda: all(job.state == "RUNNING" for job in jobs)


def bill(world, by):
    return usage(world.events(), world.config, by, Window(0, world.clock()), world.clock())


@pytest.mark.parametrize("loses_cache", [False, True])
def test_jobs_pay_equal_shares_of_their_host(shared, loses_cache):
    world = shared()
    short, long = (world.slurm.submit("sweep", seconds, **ONE) for seconds in (360, 720))
    world.until(running(short, long))
    world.advance(100)
    if loses_cache:
        world.lose_cache()
    world.until(lambda: long.state == "COMPLETED")
    world.advance(20)
    hours = {line.job: line.chip_hours for line in bill(world, "job").lines}
    assert [hours[job.id]["running"] for job in (short, long)] == pytest.approx([0.1, 0.2], 0.03)
    assert hours[short.id]["idle"] == pytest.approx(0.3, 0.03)
    (zone,) = bill(world, "job").zones
    assert sum(each["total"] for each in hours.values()) == pytest.approx(
        8 * zone.slice_hours, 1e-4
    )
    assert zone.slice_hours == pytest.approx(740 / 3600, 0.03)


def test_every_job_of_a_sweep_is_logged_once_however_short(shared):
    world = shared()
    jobs = [world.slurm.submit("sweep", 1 + number % 7 * 4, **ONE) for number in range(40)]
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs))
    world.advance(16)
    for kind in (EventKind.JOB_STARTED, EventKind.JOB_ENDED, EventKind.CHIP_USE):
        assert sorted(e.job for e in world.events() if e.event is kind) == [j.id for j in jobs]
    ran = sum(job.ended_at - job.started_at for job in jobs)
    assert bill(world, "user").total.chip_hours["running"] * 3600 == pytest.approx(ran, 0.05)


def test_only_the_job_that_leaves_its_chip_unused_is_cancelled(shared):
    world = shared(idle_jobs={"cancel_after": 60})
    jobs = {s: world.slurm.submit("sweep", 9999, **ONE) for s in ("idle", "busy", "unknown")}
    for state, job in jobs.items():
        world.chips.set(state, job.id)
    world.advance(200)
    assert [job.state for job in jobs.values()] == ["CANCELLED", "RUNNING", "RUNNING"]


@pytest.mark.parametrize("notice", [False, True])
def test_all_jobs_of_a_preempted_host_start_again_without_slurms_delay(shared, notice):
    world = shared(spot=True)
    jobs = [world.slurm.submit("sweep", 9999, **ONE) for _ in range(3)]
    world.until(running(*jobs))
    world.advance(16)
    if notice:
        world.give_notice("lab-sweep-0")
        for job in jobs:
            world.end_after_notice(job)
    else:
        world.control.preempt("lab-sweep-0")
    world.until(lambda: all(job.restarts for job in jobs))
    assert world.until(running(*jobs)) < 70


@pytest.mark.parametrize(
    ("request_", "pooled"),
    [({}, True), ({"user": "bob", **ONE}, False)],
    ids=["whole, in a pool", "another user"],
)
def test_a_stream_of_one_chip_jobs_starves_no_job_that_needs_an_empty_host(
    shared, request_, pooled
):
    pool = {"capacity": [{"kind": "on_demand", "pool": "big"}], "top": {"pools": {"big": 16}}}
    world = shared(4, **pool) if pooled else shared(2)
    world.until(running(*(world.slurm.submit("sweep", 20 + 9 * n, **ONE) for n in range(16))))
    world.advance(5)
    first = world.slurm.submit("sweep", 30, **request_)
    stream = [world.slurm.submit("sweep", 40 + n % 11 * 7, **ONE) for n in range(90)]
    assert world.until(running(first)) < 200
    assert any(job.state == "PENDING" for job in stream)
    world.until(lambda: all(job.state == "COMPLETED" for job in stream), limit=2000)
    assert not any(job.restarts for job in (first, *stream))


def test_a_host_that_was_emptied_for_a_job_of_two_is_kept_for_it_while_it_sleeps(shared):
    world = shared(2)
    world.until(running(*(world.slurm.submit("sweep", s, **ONE) for s in [20] * 8 + [300] * 8)))
    first = world.slurm.submit("sweep", 30, slices=2)
    stream = [world.slurm.submit("sweep", 250, **ONE) for _ in range(40)]
    assert world.until(running(first)) < 350
    world.until(running(*stream[:16]))


def test_one_waiting_job_closes_one_host_however_long_their_jobs_run(shared):
    world = shared(3)
    first = [world.slurm.submit("sweep", 40 if n % 8 else 9999, **ONE) for n in range(24)]
    world.until(running(*first))
    other = world.slurm.submit("sweep", 30, user="bob", **ONE)
    stream = [world.slurm.submit("sweep", 20, **ONE) for _ in range(30)]
    world.until(lambda: all(job.state == "COMPLETED" for job in stream), limit=200)
    assert sum(host.drained for host in world.slurm.hosts().values()) == 1
    world.slurm.cancel(next(job.id for job in first[::8] if world.host(job.hosts[0]).open))
    world.until(running(other), limit=30)


def test_a_tpu_from_before_share_hosts_takes_no_new_job(new_world):
    world = new_world(nodeset("sweep", "v6e-8", 0, node_count_static=2))
    world.reconciles = True
    world.advance(30)
    world.edit(make_config(sweep(0, node_count_static=2)))
    world.render()
    world.reconcile()
    assert not any(host.open for host in world.slurm.hosts().values())
    world.until(lambda: all(host.open for host in world.slurm.hosts().values()))
    assert len(world.calls("CreateNode")) == 4
