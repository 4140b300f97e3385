"""What must not hurt a job, a TPU or an admin's drain."""

import pytest
from msgspec import structs

from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.core.slice import unconfigured
from slurm_tpu.driver import adoption
from tests.support.world import BROKEN_IMAGE, PROJECT, ZONE, make_config, nodeset

STATIC = nodeset(hosts=0, node_count_static=4)
QUEUED = nodeset(capacity=[{"kind": "spot", "queued": True, "max_wait": 150}])


@pytest.fixture
def half_cancelled(world):
    """A job on lab-pod-[0-3], whose second component has left lab-pod-[4-7]."""
    job = world.start_job(components=2, seconds=1500)
    world.slurm.cancel_component(2)
    world.reconciles = True
    return job


def test_losing_the_slice_that_a_component_has_left_spares_the_job(world, half_cancelled):
    world.control.preempt("lab-pod-4")
    world.until(lambda: world.host("lab-pod-4").asleep)
    assert world.start_job().hosts[0] == "lab-pod-4"
    assert (half_cancelled.state, half_cancelled.restarts) == ("RUNNING", 0)


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("trouble", ["stockout", "boot", "silence"])
def test_a_failed_wake_of_that_slice_spares_the_job_too(world, half_cancelled, trouble, batch):
    world.until(lambda: world.host("lab-pod-4").asleep)
    if trouble == "stockout":
        world.control.set_capacity(ZONE, 0)
    elif trouble == "boot":
        world.edit(make_config(nodeset(docker_image=BROKEN_IMAGE)))
        world.reconciles = False  # which would replace the first slice
    else:
        world.mute.add("lab-pod-6")
    other = world.slurm.submit("pod", 10, batch=batch)
    world.until(lambda: other.notices)
    world.edit(make_config())
    world.reconciles = True
    world.advance(450)  # over two of its resume_timeout
    assert other.state != "RUNNING"

    world.control.set_capacity(ZONE, None)
    world.mute.clear()
    world.slurm.cancel(other.id)
    world.until(lambda: half_cancelled.state == "COMPLETED", limit=1500)
    assert half_cancelled.restarts == 0
    world.until(lambda: not world.tpus() and all(h.asleep for h in world.slurm.hosts().values()))


def test_a_wake_of_that_slice_under_a_broken_config_spares_the_job(world, half_cancelled):
    def resume_with_no_config(_program, hosts):
        slurm = SlurmSnapshot(world.slurm.hosts(), world.slurm.jobs())
        world.slurm.apply(unconfigured.turn_away(hosts, slurm, "the config is broken", "0.0.0.0"))

    world.until(lambda: world.host("lab-pod-4").asleep)
    world.reconciles, world.slurm.on_call = False, resume_with_no_config
    other = world.slurm.submit("pod", 10)
    world.advance(30)
    assert other.notices
    assert (half_cancelled.state, half_cancelled.restarts) == ("RUNNING", 0)


def test_the_job_is_spared_after_slurm_has_forgotten_that_component(world, half_cancelled):
    world.slurm.all_jobs[2].hosts = ()
    world.control.preempt("lab-pod-4")
    world.advance(30)
    assert (half_cancelled.state, half_cancelled.restarts) == ("RUNNING", 0)


def test_a_stockout_benches_that_slice_too(world, half_cancelled):
    world.until(lambda: world.host("lab-pod-4").asleep)
    world.control.set_capacity(ZONE, 0)
    other = world.slurm.submit("pod", 10)
    world.advance(90)
    assert (world.host("lab-pod-4").drained, other.restarts) == (True, 1)
    assert "no v6e-16" in world.host("lab-pod-4").reason
    world.control.set_capacity(ZONE, None)
    world.until(lambda: other.state == "COMPLETED")
    assert half_cancelled.restarts == 0


def test_a_delete_that_never_ends_there_sends_the_next_job_elsewhere(new_world):
    world = new_world(nodeset(hosts=12))
    job = world.start_job(components=2)
    world.slurm.cancel_component(2)
    world.reconciles = True
    world.control.inject("stuck", "DeleteNode")
    world.until(lambda: world.host("lab-pod-4").asleep)
    other = world.slurm.submit("pod", 10)
    world.until(lambda: other.state == "COMPLETED")
    assert (other.restarts, other.hosts[0], job.restarts) == (1, "lab-pod-8", 0)


def test_losing_it_under_another_job_is_reported_and_both_jobs_end_well(world, half_cancelled):
    other = world.start_job(seconds=100)
    world.control.preempt("lab-pod-4")
    world.advance(30)
    assert any("SlurmdTimeout" in error for error in world.reconcile().errors)
    assert ("lab-pod-4" in world.tpus(), half_cancelled.restarts) == (False, 0)
    world.until(lambda: half_cancelled.state == other.state == "COMPLETED", limit=3000)


def test_a_suspend_that_comes_late_does_not_end_the_next_wake(new_world):
    world = new_world(STATIC)
    world.reconciles = True
    world.advance(30)
    late = []
    world.slurm.on_call = lambda *call: world.call(*call) if late else late.append(call)
    world.control.preempt("lab-pod-0")
    world.until(lambda: len(world.calls("CreateNode")) == 2)
    world.call(*late[0])
    world.advance(60)
    assert (len(world.calls("CreateNode")), world.host("lab-pod-0").open) == (2, True)


def test_a_job_whose_other_component_slurm_has_failed_does_not_keep_its_slice(world):
    world.slurm.submit("pod", 10, batch=False, components=2)
    world.slurm.on_call = lambda *_: None
    world.step()
    world.scontrol("drain", "lab-pod-0", reason="bad HBM")
    world.reconciles = True
    world.advance(400)
    assert (world.slurm.all_jobs[2].state, world.tpus()) == ("CANCELLED", {})


def test_only_the_preempted_task_of_an_array_is_told_so(world):
    first, second = world.slurm.submit_array("pod", 1000, tasks=2)
    world.until(lambda: second.state == "RUNNING" and world.is_quiet())
    second.comment = "the site's own"
    world.control.preempt(first.hosts[0])
    world.reconcile()
    assert "preempted" in first.comment
    world.until(lambda: first.state == "RUNNING")
    assert (second.comment, second.restarts) == ("the site's own", 0)


@pytest.mark.parametrize(
    "reason",
    [
        "Prolog error seen, keep for debugging",
        "Low RealMemory since the DIMM swap",
        "Kill task failed twice; see ticket",
        "Node unexpectedly rebooted on Monday",
        "gres/tpu count looks wrong",
    ],
)
def test_a_drain_whose_reason_begins_with_slurms_words_is_an_admins(new_world, reason):
    world = new_world(STATIC)
    world.reconciles = True
    world.advance(30)
    world.scontrol("drain", "lab-pod-1", reason=reason)
    world.advance(200)
    assert (world.host("lab-pod-1").reason, world.calls("DeleteNode")) == (reason, [])


def test_the_time_as_an_orphan_does_not_count_as_time_in_repair(new_world):
    timeouts = {"orphan_grace": 500, "repair_limit": 100, "suspend_time": 5000}
    world = new_world(timeouts=timeouts)
    job = world.start_job()
    world.edit(make_config(nodeset(spot=True), timeouts=timeouts))
    world.reconciles = True
    world.advance(200)
    world.mute.update(job.hosts)
    world.control.repair("lab-pod-0", seconds=20)
    world.advance(40)
    assert (job.state, job.restarts) == ("RUNNING", 0)


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("reason", [None, "new kernel"])
@pytest.mark.parametrize("asap", [False, True])
def test_each_form_of_reboot_ends_with_the_same_tpu_in_service(
    new_world, asap, reason, keeps_reasons
):
    world = new_world(STATIC, keeps_reasons=keeps_reasons)
    world.reconciles = True
    job = world.start_job(seconds=50)
    for name in job.hosts[:3]:
        world.slurm.reboot(name, asap, reason)
    world.advance(150)
    assert (job.state, job.restarts, world.calls("DeleteNode")) == ("COMPLETED", 0, [])
    assert all(host.open and not host.reason for host in world.slurm.hosts().values())


def test_the_drain_of_a_reboot_that_timed_out_ends_though_slurm_has_ended_the_down(new_world):
    world = new_world(STATIC, keeps_reasons=True)
    world.reconcile()
    world.advance(30)
    world.slurm.reboot("lab-pod-1", asap=True)
    world.advance(60)
    world.slurm.nodes["lab-pod-1"].down = False  # as a ping does
    assert world.host("lab-pod-1").drained
    world.reconcile()
    assert (world.host("lab-pod-1").open, world.host("lab-pod-1").reason) == (True, "")


def test_an_admins_drain_outlasts_a_reboot_that_times_out(new_world):
    world = new_world(STATIC)
    world.reconciles = True
    world.advance(30)
    world.scontrol("drain", "lab-pod-1", reason="bad HBM")
    world.advance(20)
    world.slurm.reboot("lab-pod-1")
    world.advance(200)
    assert (world.host("lab-pod-1").drained, world.host("lab-pod-1").reason) == (True, "bad HBM")


def rename_and_list(world):
    world.kill_all()
    world.site = structs.replace(world.site, primary="ctl2")
    return adoption.candidates(world.config, world.site, world.ports())


def adopt(world, found):
    ports = world.ports()
    ports.runtime.sleep = world.step
    return world.adopt(found)


def test_adopt_keeps_a_queued_tpu_that_the_listings_miss(new_world):
    world = new_world(QUEUED)
    job = world.start_job()
    world.control.inject("empty", "ListNodes", times=None)
    assert adopt(world, rename_and_list(world)) == {}
    (tpu,) = world.control.tpus()
    assert (tpu["labels"]["slurm_tpu_owner"], job.restarts) == (world.site.owner, 0)


@pytest.mark.parametrize("granted", [False, True])
def test_adopt_withdraws_a_request_only_if_it_still_waits(new_world, granted):
    world = new_world(QUEUED, auth={"munge_key_file": "/key"})  # so that hosts boot unattended
    world.control.set_capacity(ZONE, 0)
    job = world.slurm.submit("pod", 1000)
    world.advance(5)
    found = rename_and_list(world)
    if granted:
        world.control.set_capacity(ZONE, None)
        world.until(lambda: job.state == "RUNNING")
    assert adopt(world, found) == {}
    owners = [tpu["labels"]["slurm_tpu_owner"] for tpu in world.control.tpus()]
    assert (owners, len(world.control.queued())) == ([world.site.owner] * granted, granted)


def test_adopt_deletes_a_dead_tpu_and_not_another_owners_that_has_taken_a_name(new_world):
    world = new_world(nodeset(spot=True))
    world.start_job()
    world.start_job()
    world.control.preempt("lab-pod-0")
    world.control.preempt("lab-pod-4")
    found = rename_and_list(world)
    world.control.vanish("lab-pod-4")
    world.control.plant(PROJECT, ZONE, "lab-pod-4", "v6e-16")
    assert list(adopt(world, found)) == ["lab-pod-4"]
    assert world.tpus() == {"lab-pod-4": "READY"}
