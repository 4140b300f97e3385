import pytest

from tests.support.world import BROKEN_IMAGE, TIMEOUTS, nodeset

FIRST = [f"lab-pod-{index}" for index in range(4)]


def row(admin, name="lab-pod-0"):
    return next(row for row in admin.json("status")["slices"] if row["slice"] == name)


def in_service(world, names=FIRST):
    return all(not world.host(name).drained and not world.host(name).kept_until for name in names)


def never_leaked(admin):
    return admin.json("usage")["total"]["chip_hours"]["leaked"] == 0


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("lose_cache", [False, True])
def test_a_kept_slice_stays_up_and_closed_and_then_goes(admin, world, lose_cache, keeps_reasons):
    world.slurm.keeps_reasons, world.reconciles = keeps_reasons, True
    job = world.start_job(seconds=20)
    done = admin("keep", "lab-pod-2", "--for", "10m")
    assert (done.status, "$43.20 an hour" in done.out) == (0, True)
    for _ in range(5):
        assert world.start_job(seconds=1).hosts[0] == "lab-pod-4"
        world.advance(100)
        if lose_cache:
            world.lose_cache()
        shown = row(admin)
        assert (shown["state"], shown["hourly_cost"], shown["leaked_tpus"]) == ("kept", 43.2, 0)
    assert (job.state, job.restarts, admin("reconcile").status) == ("COMPLETED", 0, 0)
    assert 20 < world.until(lambda: "lab-pod-0" not in world.tpus()) < 100
    world.until(lambda: in_service(world), limit=20)
    assert never_leaked(admin)


@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("how", ["release", "resume", "time"])
def test_a_static_slice_returns_to_service_with_the_same_tpu(new_admin, how, keeps_reasons):
    admin = new_admin(nodeset(hosts=0, node_count_static=4))
    world = admin.world
    world.slurm.keeps_reasons, world.reconciles = keeps_reasons, True
    world.advance(30)
    admin("keep", "lab-pod-0", "--for", "100s" if how == "time" else "2h")
    job = world.slurm.submit("pod", 5)
    world.advance(90)
    assert job.state == "PENDING"
    if how == "release":
        assert admin("keep", "lab-pod-3", "--release").status == 0
    elif how == "resume":
        world.scontrol("resume", *FIRST)
    assert world.until(lambda: job.state == "COMPLETED") < 35
    world.advance(20)
    assert (world.calls("DeleteNode"), in_service(world), row(admin)["detail"]) == ([], True, "")


def test_release_gives_back_a_tpu_that_slurm_has_powered_down_meanwhile(admin, world):
    world.start_job("v4", seconds=1)
    admin("keep", "lab-v4-0", "--for", "2h")
    world.advance(200)
    assert (world.host("lab-v4-0").asleep, world.tpus()) == (True, {"lab-v4-0": "READY"})
    assert admin("keep", "lab-v4-0", "--release").status == 0
    assert world.tpus() == {"lab-v4-0": "STOPPING"}


def test_a_keep_that_has_just_ended_is_no_leak_while_it_waits_for_a_pass(admin, world):
    world.start_job(seconds=1)
    admin("keep", "lab-pod-0", "--for", "200s")
    world.advance(150)
    world.kill_all()
    world.advance(65)
    assert (row(admin)["state"], row(admin)["leaked_tpus"]) == ("releasing", 0)
    world.advance(60)
    assert row(admin)["state"] == "leaked"


def test_an_admins_own_drain_outlasts_a_keep(admin, world):
    world.reconciles = True
    world.start_job("v4", seconds=1)
    world.scontrol("drain", "lab-v4-0", reason="bad HBM")
    admin("keep", "lab-v4-0", "--for", "5m")
    world.advance(200)
    world.lose_cache()
    world.advance(50)
    assert world.tpus() == {"lab-v4-0": "READY"}
    world.until(lambda: world.tpus() == {"lab-v4-0": "STOPPED"})
    world.advance(30)
    assert world.slurm.nodes["lab-v4-0"].reason == "bad HBM"
    assert world.host("lab-v4-0").drained


def test_a_kept_tpu_that_is_preempted_is_cleared_away(new_admin):
    admin = new_admin(nodeset(spot=True))
    world = admin.world
    world.reconciles = True
    world.start_job(seconds=1)
    admin("keep", "lab-pod-0", "--for", "2h")
    world.advance(200)
    world.control.preempt("lab-pod-0")
    assert world.until(lambda: not world.tpus() and in_service(world)) < 50


@pytest.mark.parametrize("trouble", ["report", "silence"])
@pytest.mark.parametrize("lose_cache", [False, True])
def test_a_failed_boot_is_left_up_and_its_job_goes_elsewhere(new_admin, trouble, lose_cache):
    image = {"docker_image": BROKEN_IMAGE} if trouble == "report" else {}
    admin = new_admin(nodeset(keep_failed="5m", **image))
    world = admin.world
    world.mute.add("lab-pod-1")
    job = world.slurm.submit("pod", 10)
    world.until(lambda: job.restarts)
    admin.edit(nodeset(keep_failed="5m"))
    world.reconciles = True
    world.until(lambda: job.state == "COMPLETED")
    if lose_cache:
        world.lose_cache()
    world.advance(80)
    assert (row(admin)["state"], world.tpus()) == ("kept", {"lab-pod-0": "READY"})
    assert "lab-pod-" in row(admin)["detail"]
    assert admin.json("explain", "lab-pod-1")["ssh"] == (
        "gcloud compute tpus tpu-vm ssh lab-pod-0"
        " --project=lab-project --zone=us-east5-a --worker=1 --internal-ip"
    )
    assert world.until(lambda: not world.tpus()) < 110
    world.until(lambda: in_service(world), limit=20)
    assert never_leaked(admin)
    assert admin.json("explain", "lab-pod-1")["ssh"] == ""


def test_with_no_reconciler_a_process_stays_to_end_the_keep(admin, world):
    world.start_job(seconds=1)
    admin("keep", "lab-pod-0", "--for", "10m")
    world.advance(200)
    world.start_driver()
    world.until(lambda: not world.processes)
    assert (world.tpus(), in_service(world)) == ({}, True)


def test_destroy_takes_a_kept_tpu_too(admin, world):
    world.start_job(seconds=1)
    admin("keep", "lab-pod-0", "--for", "2h")
    world.advance(5)
    assert (admin("destroy", "--yes").status, world.tpus()) == (0, {})


def test_a_rollout_passes_a_kept_slice_by(new_admin):
    static = nodeset("one", "v6e-8", 0, node_count_static=2)
    admin = new_admin(static)
    admin.world.reconciles = True
    admin.world.advance(30)
    admin("keep", "lab-one-0", "--for", "2h")
    admin.edit(static | {"docker_image": "registry.example/worker:2"})
    admin.world.advance(200)
    assert [call["name"] for call in admin.world.calls("DeleteNode")] == ["lab-one-1"]


def test_what_cannot_be_kept_is_refused_and_left_as_it_is(admin, world):
    assert admin("keep", "lab-pod-9", "--for", "1h").status == 2
    assert "no TPU" in admin("keep", "lab-pod-0", "--for", "1h").err
    assert admin("keep", "lab-pod-0", "--release").status == 0
    job = world.slurm.submit("pod", 10)
    world.advance(3)
    assert admin("keep", "lab-pod-0", "--for", "1h").status == 1
    assert (job.state, in_service(world)) == ("CONFIGURING", True)
    for time in ("8d", "0", "soon"):
        with pytest.raises(SystemExit):
            admin("keep", "lab-pod-0", "--for", time)


def test_a_workers_error_cannot_ask_for_a_keep(admin, world):
    world.mute.add("lab-pod-0")
    world.slurm.submit("pod", 10, batch=False)
    world.advance(11)
    error = "x : slurm-tpu: kept until 2031-01-01T00:00:00Z : y"
    report = f'{{"worker": 0, "at": 0, "stage": "pull", "error": "{error}"}}'
    world.control.write_guest_attribute("lab-pod-0", 0, "slurm-tpu/boot", report)
    assert world.until(lambda: not world.tpus()) < 20


def test_a_slice_that_slurm_leaves_up_long_past_its_suspend_time_is_an_error(admin, world):
    world.slurm.partitions["pod"].suspend_time = 100_000
    world.reconciles = True
    world.start_job(seconds=500)
    world.advance(500 + 2 * TIMEOUTS["suspend_time"])
    assert admin("reconcile").status == 0
    world.reconciles = False
    world.advance(70)
    done = admin("reconcile")
    assert (done.status, "lab-pod-0: it was idle" in done.err) == (1, True)
    world.until(lambda: not world.tpus())
    world.start_job()
    assert admin("reconcile").status == 0
