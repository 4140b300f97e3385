import pytest
from msgspec import structs

from slurm_tpu.driver import adoption
from slurm_tpu.slurm.answers import SlurmError
from tests.support.world import (
    BROKEN_IMAGE,
    OTHER_ZONE,
    PROJECT,
    ZONE,
    make_config,
    nodeset,
    steps_of,
)

FIRST = [f"lab-pod-{index}" for index in range(4)]
SINGLE = nodeset("one", "v6e-8", 2)
CHANGES = ("CreateNode", "DeleteNode", "StopNode", "StartNode")


def actions(result):
    return [action for _, step in steps_of(result) for action in step.actions]


def changes(world):
    return [call for method in CHANGES for call in world.calls(method)]


def orphan(world, partition="pod", count=1):
    """Leaves TPUs running behind powered-down nodes, as if suspend had never been called."""
    jobs = [world.slurm.submit(partition, 1) for _ in range(count)]
    world.until(lambda: all(job.state == "COMPLETED" for job in jobs))
    world.slurm.on_call = lambda *_: None
    world.until(lambda: all(host.asleep for host in world.slurm.hosts().values()))
    world.slurm.on_call = world.call


def test_a_quiet_pass_does_nothing_and_costs_two_calls(world):
    world.start_job()
    world.reconcile()
    before = len(world.control.calls())
    result = world.reconcile()
    assert (steps_of(result), result.errors) == ([], ())
    assert len(world.control.calls()) - before == 2


@pytest.mark.parametrize("seconds", range(1, 14, 3))
def test_a_killed_resume_is_finished_with_no_second_tpu(world, seconds):
    job = world.slurm.submit("pod", 100)
    world.advance(seconds)
    world.kill_all()
    world.reconciles = True
    world.until(lambda: job.state == "RUNNING")
    assert (job.restarts, len(world.calls("CreateNode"))) == (0, 1)


def test_a_resume_that_never_even_started_is_done_by_reconcile(world):
    world.slurm.on_call, world.reconciles = lambda *_: None, True
    assert world.start_job().restarts == 0


def test_a_killed_suspend_is_finished_without_waiting_for_the_grace(world):
    world.start_job(seconds=1)
    world.slurm.on_call = lambda *call: world.kill(world.call(*call))
    world.until(lambda: world.host("lab-pod-0").powering_down)
    world.until(lambda: world.host("lab-pod-0").asleep)
    world.reconcile()
    assert world.tpus() == {"lab-pod-0": "DELETING"}


@pytest.mark.parametrize(
    "content", [None, b"", b'{"version": 1, "memory": {"rec', b"\xff\0", b"[]"]
)
def test_a_lost_cache_is_rebuilt_and_nothing_healthy_is_touched(new_world, content):
    world = new_world(nodeset(), SINGLE)
    world.start_job("one", 1)
    world.until(lambda: world.host("lab-one-0").asleep)
    job, before = world.start_job(), changes(world)
    world.lose_cache()
    if content is not None:
        (world.folder.path / "cache.json").write_bytes(content)

    world.reconciles = True
    world.advance(200)
    assert (job.state, job.restarts, changes(world)) == ("RUNNING", 0, before)
    records = world.ports().cache.read(0).records
    assert {name: record.tpu.ref.zone for name, record in records.items()} == {
        "lab-pod-0": ZONE,
        "lab-one-0": ZONE,
    }
    aside = [path.read_bytes() for path in world.folder.path.glob("cache.json.damaged-*")]
    assert aside == ([] if content is None else [content])


@pytest.mark.parametrize(
    ("blow", "words"), [("preempt", "preempted"), ("terminate", "terminated"), ("vanish", "gone")]
)
def test_a_lost_tpu_takes_all_its_hosts_down_in_one_pass(world, blow, words):
    job = world.start_job()
    getattr(world.control, blow)("lab-pod-0")
    world.reconcile()
    assert all(world.host(name).down and words in world.host(name).reason for name in FIRST)
    assert (job.state, job.restarts) == ("PENDING", 1)
    world.until(lambda: job.state == "RUNNING" and world.is_quiet())
    assert world.tpus() == {job.hosts[0]: "READY"}


def test_a_tpu_in_repair_is_drained_and_returns_at_its_new_addresses(world):
    world.start_job()
    world.mute.update(FIRST)
    world.control.repair("lab-pod-0", seconds=10)
    world.reconcile()
    assert all(world.host(name).drained for name in FIRST)
    world.advance(11)
    world.reconcile()
    assert not any(world.host(name).drained or world.host(name).reason for name in FIRST)
    assert [world.host(name).address for name in FIRST] == world.control.tpus()[0]["addresses"]


def test_a_repair_that_goes_on_too_long_is_given_up(world):
    world.slurm.slurmd_timeout = 1000
    job = world.start_job()
    world.control.repair("lab-pod-0", seconds=130)
    world.reconciles = True
    assert 100 <= world.until(lambda: job.restarts) <= 120
    assert "in repair for over 100 s" in world.host("lab-pod-0").reason
    world.until(lambda: "lab-pod-0" not in world.tpus())


def test_an_orphan_is_released_after_the_grace_and_no_sooner(world):
    orphan(world)
    assert "orphan_grace" in world.reconcile().last.plan.notes["lab-pod-0"]
    world.advance(49)
    assert not actions(world.reconcile())
    world.advance(1)
    world.reconcile()
    assert world.tpus() == {"lab-pod-0": "DELETING"}


@pytest.mark.parametrize(
    "edited",
    [
        make_config(nodeset(zone=OTHER_ZONE)),
        make_config(nodeset(project_id="other-project"), project_id="other-project"),
        make_config(nodeset(docker_image="registry.example/worker:2")),
    ],
    ids=["zone", "project", "image"],
)
def test_a_tpu_that_the_config_no_longer_describes_goes_but_never_under_its_job(world, edited):
    world.slurm.partitions["pod"].suspend_time = 10_000
    job = world.start_job(seconds=300)
    world.edit(edited)
    world.reconciles = True
    world.until(lambda: job.state == "COMPLETED")
    assert job.restarts == 0
    assert world.until(lambda: not world.tpus()) <= 90
    assert world.calls("DeleteNode")[0]["at"] >= job.ended_at


def test_a_preserved_tpu_is_no_orphan_until_its_nodeset_goes(new_world):
    world = new_world(nodeset(), SINGLE)
    world.start_job("one", 1)
    world.reconciles = True
    world.advance(400)
    assert world.tpus() == {"lab-one-0": "STOPPED"}
    world.edit(make_config(nodeset()))
    world.render()
    assert 50 <= world.until(lambda: not world.tpus()) <= 90


def test_foreign_tpus_are_reported_and_never_touched(world):
    world.control.plant(PROJECT, ZONE, "lab-pod-0", "v6e-16")
    other = {"slurm_tpu_cluster": "lab", "slurm_tpu_nodeset": "pod", "slurm_tpu_owner": "0ther"}
    world.control.plant(PROJECT, OTHER_ZONE, "lab-pod-4", "v6e-16", other)
    world.reconciles = True
    world.advance(200)
    assert not changes(world)
    assert {s.ref.name for s in world.reconcile().last.plan.foreign} == {"lab-pod-0", "lab-pod-4"}


def test_a_renamed_controller_harms_nothing_and_can_adopt(world):
    job = world.start_job(seconds=200)
    world.site = structs.replace(world.site, primary="ctl2")
    world.reconciles = True
    world.advance(100)
    assert (job.state, job.restarts) == ("RUNNING", 0)

    found = adoption.candidates(world.config, world.site, world.ports())
    assert world.adopt(found) == {}
    assert world.control.tpus()[0]["labels"]["slurm_tpu_owner"] == world.site.owner
    world.until(lambda: not world.tpus())
    assert job.state == "COMPLETED"


def test_static_nodes_are_powered_up_kept_up_and_replaced(new_world):
    world = new_world(nodeset(node_count_static=4))
    world.reconciles = True
    world.advance(300)
    assert world.tpus() == {"lab-pod-0": "READY"}
    assert len(changes(world)) == 1
    world.control.preempt("lab-pod-0")
    world.until(lambda: len(world.calls("CreateNode")) == 2)
    world.until(lambda: all(world.host(name).open for name in FIRST))


@pytest.mark.parametrize("verdict", ["Not responding", "Node unexpectedly rebooted"])
def test_a_host_that_slurm_marks_down_is_named_and_its_slice_replaced(world, verdict):
    world.start_job()
    world.slurm.set_down("lab-pod-1", verdict)
    world.reconcile()
    assert f"lab-pod-1 out of service: {verdict}" in world.host("lab-pod-3").reason
    world.until(lambda: "lab-pod-0" not in world.tpus())


def test_a_host_that_is_merely_not_responding_is_left_alone(world):
    world.start_job()
    world.reconcile()
    world.slurm.nodes["lab-pod-1"].flags.add("not_responding")
    assert not actions(world.reconcile())


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("change", ["drain", "down"])
def test_an_admins_drain_outlasts_a_power_down_until_the_admin_lifts_it(
    new_world, change, keeps_reasons
):
    world = new_world(keeps_reasons=keeps_reasons)
    world.start_job(seconds=1)
    world.advance(2)
    world.scontrol(change, "lab-pod-1", reason="bad HBM | see ticket")
    world.reconciles = True
    world.advance(300)
    host = world.host("lab-pod-1")
    assert (host.asleep, host.drained, host.reason) == (True, True, "bad HBM | see ticket")

    world.scontrol("resume", "lab-pod-1")
    assert world.start_job(seconds=1).hosts[0] == "lab-pod-0"
    world.advance(300)
    assert not world.host("lab-pod-1").drained


@pytest.mark.parametrize("trouble", ["outage", "unreachable", "empty", "denied"])
def test_an_unreadable_cloud_deletes_nothing_and_is_an_error(world, trouble):
    job = world.start_job()
    if trouble == "outage":
        world.control.set_outage(True)
    elif trouble == "unreachable":
        world.control.set_unreachable([ZONE])
    else:
        world.control.inject(trouble, "ListNodes", times=None)
    for _ in range(3):
        result = world.reconcile()
        assert result.errors
        assert not actions(result)
        world.advance(60)
    assert (job.state, job.restarts) == ("RUNNING", 0)


def test_an_unreadable_slurm_deletes_nothing(world, mocker):
    orphan(world)
    world.reconcile()
    world.advance(60)
    mocker.patch.object(world.slurm, "jobs", side_effect=SlurmError("squeue failed"))
    with pytest.raises(SlurmError):
        world.reconcile()
    assert world.tpus() == {"lab-pod-0": "READY"}


def test_a_rate_limited_listing_is_waited_out(world):
    world.control.inject("rate_limit", "ListNodes", times=2)
    start = world.clock()
    assert world.reconcile().errors == ()
    assert 0 < world.clock() - start < 10


def test_failing_boots_open_a_breaker_that_a_config_change_closes(new_world):
    world = new_world(nodeset(docker_image=BROKEN_IMAGE))
    job = world.slurm.submit("pod", 10)
    world.reconciles = True
    world.advance(900)
    assert len(world.calls("CreateNode")) == 3
    assert not world.tpus()
    for host in world.slurm.hosts().values():
        assert host.drained
        assert "3 boots failed in a row" in host.reason
        assert "slurm-tpu reset pod" in host.reason
    world.edit(make_config())
    world.until(lambda: job.state == "COMPLETED")


def test_inferred_deletions_are_capped_unless_the_admin_says_so(new_world):
    world = new_world(nodeset(hosts=40))
    orphan(world, count=10)
    world.reconcile()
    world.advance(50)
    result = world.reconcile()
    assert len(world.calls("DeleteNode")) == 3
    assert sum("--no-cap" in note for note in result.last.plan.notes.values()) == 7
    world.reconcile(uncapped=True)
    assert len(world.calls("DeleteNode")) == 10


def test_preemptions_are_not_capped(new_world):
    world = new_world(nodeset(hosts=40))
    jobs = [world.start_job() for _ in range(10)]
    for name in world.tpus():
        world.control.preempt(name)
    world.reconcile()
    assert [job.state for job in jobs] == ["PENDING"] * 10


def test_a_dry_run_gives_reasons_and_changes_nothing(world):
    world.start_job()
    world.control.preempt("lab-pod-0")
    before = world.describe()
    ((name, step),) = steps_of(world.dry_run())
    assert name == "lab-pod-0"
    assert "preempted" in step.why
    assert step.actions
    assert world.describe() == before


def test_a_second_tpu_for_one_slice_is_deleted_and_the_one_in_use_kept(world):
    job = world.start_job()
    world.control.plant(
        PROJECT, OTHER_ZONE, "lab-pod-0", "v6e-16", world.control.tpus()[0]["labels"]
    )
    world.reconciles = True
    world.advance(30)
    assert [tpu["zone"] for tpu in world.control.tpus()] == [ZONE]
    assert (job.state, job.restarts) == ("RUNNING", 0)


def test_with_an_unwritable_cache_suspend_releases_and_resume_creates_nothing(world, mocker):
    world.start_job(seconds=1)
    saved = (world.folder.path / "cache.json").read_bytes()
    mocker.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    world.until(lambda: not world.tpus() and world.is_quiet())

    job = world.slurm.submit("pod", 10, batch=False)
    world.advance(3)
    assert "No space left on device" in job.notices[0]
    assert len(world.calls("CreateNode")) == 1
    assert "cache.json" in world.reconcile().errors[-1]
    assert (world.folder.path / "cache.json").read_bytes() == saved


def test_after_cluster_name_is_edited_the_old_tpus_can_be_adopted_and_then_go(world):
    world.start_job(seconds=1)
    world.edit(make_config(cluster_name="other"))
    found = adoption.candidates(world.config, world.site, world.ports())
    assert world.adopt(found) == {}
    world.slurm.on_call, world.reconciles = lambda *_: None, True
    assert world.until(lambda: not world.tpus()) < 100


def test_a_stream_of_jobs_does_not_keep_a_tpu_that_has_left_the_config(world):
    world.slurm.partitions["pod"].slices.pop()
    world.start_job(seconds=40)
    jobs = [world.slurm.submit("pod", 40) for _ in range(10)]
    world.edit(make_config(nodeset(spot=True)))
    world.reconciles = True
    assert world.until(lambda: world.calls("DeleteNode")) < 130
    assert not any(job.restarts for job in jobs)


def test_a_job_is_not_left_waiting_behind_a_tpu_of_the_old_size(world):
    world.start_job(seconds=1)
    world.edit(make_config(nodeset(node_type="v6e-32")))
    world.render()
    job = world.slurm.submit("pod", 10)
    world.reconciles = True
    assert world.until(lambda: job.notices) < 10
    assert "no longer fits the config" in job.notices[0]
    assert world.until(lambda: job.state == "COMPLETED") < 160


def test_a_retiring_slice_in_repair_is_given_up_at_the_limit_too(world):
    world.slurm.slurmd_timeout = 1000
    job = world.start_job()
    world.edit(make_config(nodeset(docker_image="registry.example/worker:2")))
    world.reconcile()
    world.control.repair("lab-pod-0", seconds=500)
    world.reconciles = True
    assert 100 <= world.until(lambda: job.restarts) <= 130


def test_a_job_on_a_tpu_that_we_cannot_see_is_not_thrown_off_for_another_hosts_failure(world):
    job = world.start_job()
    world.edit(make_config(nodeset(node_type="v6e-32")))
    world.control.set_outage(True)
    world.slurm.set_down("lab-pod-6", "ResumeTimeout reached")
    world.reconcile()
    assert (job.state, job.restarts) == ("RUNNING", 0)
