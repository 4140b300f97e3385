import io

from msgspec import structs

from tests.support.world import BROKEN_IMAGE, PROJECT, ZONE, nodeset


def test_a_dry_run_gives_each_action_with_its_reason_and_writes_nothing(admin, world):
    job = world.start_job()
    world.control.preempt("lab-pod-0")
    files = {path: path.read_bytes() for path in world.folder.path.iterdir()}

    report = admin.json("reconcile", "--dry-run")
    assert [each["action"] for each in report["actions"]] == [
        "notify",
        "comment",
        "set_addresses",
        "down",
        "power_down",
    ]
    assert all("was preempted" in each["reason"] for each in report["actions"])
    assert "was preempted" in admin("reconcile", "--dry-run").out
    assert job.state == "RUNNING"
    assert {path: path.read_bytes() for path in world.folder.path.iterdir()} == files

    assert admin("reconcile").status == 0
    assert job.state == "PENDING"


def test_a_foreign_tpu_is_a_note_and_no_failure(admin, world):
    world.control.plant(PROJECT, ZONE, "lab-pod-0", "v6e-16")
    done = admin("reconcile")
    assert done.status == 0
    assert "lab-pod-0: a TPU in lab-project, us-east5-a that is not ours" in done.out


def test_an_unreadable_cloud_or_slurm_exits_1_with_the_cause(admin, world):
    world.control.set_outage(True)
    done = admin("reconcile")
    assert (done.status, "cannot list TPUs in lab-project" in done.err) == (1, True)
    admin.slurm_down = True
    done = admin("reconcile")
    assert (done.status, "Unable to contact slurm controller" in done.err) == (1, True)


def test_a_newer_cache_is_refused_and_kept(admin, world):
    world.folder.replace("cache.json", b'{"version": 99}')
    done = admin("reconcile")
    assert (done.status, "has format 99" in done.err) == (1, True)
    assert (world.folder.path / "cache.json").read_bytes() == b'{"version": 99}'


def test_reset_closes_a_breaker_and_returns_the_nodes(new_admin):
    admin = new_admin(nodeset(docker_image=BROKEN_IMAGE), limits={"boot_failures": 1})
    world = admin.world
    world.slurm.submit("pod", 10, batch=False)
    world.advance(100)
    assert "slurm-tpu reset pod" in world.host("lab-pod-4").reason

    assert admin("reset", "pd").status == 2
    assert admin("reset", "pod").status == 0
    assert not any(host.drained for host in world.slurm.hosts().values())


def test_adopt_asks_and_takes_only_the_named_owners(admin, world, monkeypatch):
    world.start_job()
    old = world.site.owner
    world.site = structs.replace(world.site, primary="new-ctl")
    theirs = {"slurm_tpu_cluster": "lab", "slurm_tpu_owner": "0ther"}
    world.control.plant(PROJECT, ZONE, "lab-pod-4", "v6e-16", theirs)

    def owners():
        return [tpu["labels"]["slurm_tpu_owner"] for tpu in world.control.tpus()]

    assert "slurm-tpu adopt" in admin("reconcile").out
    assert admin("adopt", "--yes").status == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert admin("adopt", "--from", "ctl").status == 1
    assert owners() == [old, "0ther"]

    assert admin.json("adopt", "--from", "ctl", "--yes")["adopted"] == ["lab-pod-0"]
    assert owners() == [world.site.owner, "0ther"]
