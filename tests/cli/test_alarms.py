"""What needs an admin is told by every command that they might try, and by a metric."""

import pytest
from msgspec import structs

from slurm_tpu.checks.finding import Level
from slurm_tpu.checks.run import check_service
from slurm_tpu.driver.read_only import ReadOnlyObserver
from tests.support.world import BROKEN_IMAGE, nodeset


def metric(admin, name):
    lines = (admin.folder / "log/slurm-tpu.prom").read_text().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"slurm_tpu_{name}{{"))


def check(world, level):
    findings = check_service(ReadOnlyObserver(world.config, world.site, world.ports()).observe())
    return [each for each in findings if each.level is level]


def check_errors(world):
    return [each.message for each in check(world, Level.ERROR)]


def test_a_stall(admin, world):
    world.slurm.schedules = False
    world.slurm.submit("pod", 10)
    behind = world.slurm.submit("pod", 10)
    world.advance(200)
    said = "job 1 is stalled"
    done = admin("reconcile")
    assert (done.status, "nothing to do" in done.out, said in done.err) == (1, False, True)
    assert metric(admin, "job_stalled") == 1
    assert said in admin("status").out
    assert admin.json("status")["stalls"][0]["slices"] == ["lab-pod-0", "lab-pod-4"]
    assert admin.json("status", "v4")["stalls"] == []
    for subject in ("1", str(behind.id), "lab-pod-5"):
        assert said in admin("explain", subject).out
    assert said in check_errors(world)[0]

    world.slurm.schedules = True
    world.advance(20)
    assert (admin("reconcile").status, metric(admin, "job_stalled")) == (0, 0)
    assert check_errors(world) == []


def test_an_open_breaker(new_admin):
    admin = new_admin(nodeset(docker_image=BROKEN_IMAGE), limits={"boot_failures": 1})
    admin.world.slurm.submit("pod", 10)
    admin.world.advance(60)
    (error,) = check_errors(admin.world)
    assert "manifest unknown" in error


def test_nodes_that_destroy_has_left_drained(admin, world):
    assert check(world, Level.WARNING) == []
    admin("destroy", "pod", "--yes")
    (warning,) = check(world, Level.WARNING)
    assert "'nodename=lab-pod-[0-7]' state=resume" in warning.fix


def test_a_tpu_that_a_mistyped_cluster_name_leaves_behind(admin, world):
    world.start_job(seconds=1)
    world.advance(2)
    admin.edit(cluster_name="lba")
    done = admin("reconcile")
    assert (done.status, world.tpus()) == (1, {"lab-pod-0": "READY"})
    assert "lab-pod-0: this controller's TPU" in done.err
    assert (metric(admin, "unmanaged_tpus"), metric(admin, "leaked_tpus")) == (1, 1)
    assert "$43.20 an hour" in admin("status").out
    assert len(check_errors(world)) == 1


@pytest.mark.parametrize("renamed", [{"primary": "ctl2"}, {"cluster_name": "lab2"}])
@pytest.mark.parametrize("ending", ["adopted", "deleted by hand"])
def test_a_tpu_from_before_a_renaming_is_billed_and_told_of_until_it_ends(
    admin, world, renamed, ending
):
    world.start_job(seconds=5)
    world.site = structs.replace(world.site, **renamed)
    world.reconciles = True
    world.advance(400)

    assert (admin("reconcile").status, world.tpus()) == (1, {"lab-pod-0": "READY"})
    assert (metric(admin, "unmanaged_tpus"), metric(admin, "leaked_tpus")) == (1, 1)
    assert "$43.20 an hour" in admin("status").out
    assert check_errors(world)
    assert not {"gone", "released"} & {event.event.value for event in world.events()}

    job = world.slurm.submit("pod", 5)
    world.until(lambda: job.state == "COMPLETED")
    if ending == "adopted":
        assert admin("adopt", "--yes").status == 0
    else:
        world.control.vanish("lab-pod-0")
    world.until(lambda: not world.tpus() and world.host("lab-pod-0").asleep)
    world.advance(100)
    assert (admin("reconcile").status, world.host("lab-pod-0").drained) == (0, False)
    assert [e.slice for e in world.events() if e.event.value == "gone"].count("lab-pod-0") == 1


def test_destroy_does_not_pass_over_a_tpu_from_before_a_renaming(admin, world):
    world.start_job(seconds=5)
    world.advance(10)
    world.site = structs.replace(world.site, primary="ctl2")
    assert (admin("destroy", "--yes").status, world.tpus()) == (1, {"lab-pod-0": "READY"})


def test_a_pass_fails_while_the_key_cannot_be_read(new_admin):
    assert new_admin(auth=None)("reconcile").status == 1


@pytest.mark.parametrize("words", [["status"], ["reconcile", "--dry-run"]])
def test_where_a_rollout_stands(new_admin, words):
    static = nodeset("one", "v6e-8", 0, node_count_static=3)
    admin = new_admin(static)
    admin.world.reconciles = True
    admin.world.advance(40)
    admin.edit(static | {"docker_image": BROKEN_IMAGE})
    admin.world.advance(200)
    (line,) = (line for line in admin(*words).out.splitlines() if "rollout" in line)
    assert "2 of 2 TPUs to replace" in line
    assert "boots failed in a row" in line


def test_one_pass_releases_with_the_last_valid_config(admin, world):
    assert admin("reconcile").status == 0
    world.start_job(seconds=1)
    world.slurm.on_call = lambda *_: None
    world.until(lambda: world.host("lab-pod-0").powering_down)
    admin.path.write_text(admin.path.read_text().replace('"tpu"', '"tpuu"'))
    done = admin("reconcile")
    assert (done.status, world.tpus()) == (2, {"lab-pod-0": "DELETING"})
    assert "tpuu" in done.err
