import io
import json
import os

import pytest
from msgspec import structs

from slurm_tpu.slurm import site_conf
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


def files_of(admin):
    return {p: (p.stat().st_mode, p.is_file() and p.read_bytes()) for p in admin.folder.rglob("*")}


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
@pytest.mark.parametrize(
    "command",
    [
        "reconcile --dry-run",
        "reconcile --dry-run --watch",
        "destroy --dry-run --force",
        "adopt --dry-run",
        "status",
        "explain lab-pod-0",
        "usage",
        "nodesets",
    ],
)
def test_a_command_that_only_looks_writes_nothing(admin, world, monkeypatch, command, used):
    if used:
        world.start_job()
        (world.folder.path / "events.jsonl.1").touch()
    (admin.folder / "slurm.conf").write_text("ClusterName=lab\nPrivateData=jobs\n")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    admin.on_sleep = interrupt
    before = files_of(admin)
    assert admin(*command.split()).status == (130 if "--watch" in command else 0)
    assert files_of(admin) == before


def test_a_dry_run_that_meets_a_rate_limit_writes_nothing(admin, world):
    world.start_job()
    world.control.inject("rate_limit", "ListNodes")
    before = files_of(admin)
    assert admin("reconcile", "--dry-run").status == 1
    assert files_of(admin) == before


def note_folders(admin, state_dir):
    notes = {"nodes": "lab-pod-[0-7]", "state_dir": str(state_dir), "log_dir": str(state_dir)}
    notes |= {"bin_dir": "/usr/bin", "placeholder_address": "192.0.2.1"}
    (admin.folder / site_conf.CONF_FILE).write_text("\n".join(site_conf.notes(notes)))


@pytest.mark.parametrize("damage", ["a wrong value", "no YAML", "state_dir moved and not rendered"])
def test_a_broken_config_finds_its_last_valid_copy(admin, world, damage):
    job = world.start_job()
    admin("reconcile")
    nested = {"nodesets": [nodeset(container={"env": {"state_dir": "/mnt/ckpt/state"}})]}
    document = nested | json.loads(admin.path.read_text()) | nested | {"tpu": "perhaps"}
    admin.path.write_text(json.dumps(document) + "]" * (damage == "no YAML"))
    if damage == "no YAML":
        note_folders(admin, world.folder.path)
    elif damage != "a wrong value":
        note_folders(admin, admin.folder)
        stale = admin.folder / "last-valid-config.yaml"
        stale.write_text("cluster_name: old\nslurm: {controller: ctl}\nproject_id: old-project\n")
        os.utime(stale, (0, 0))
    world.control.preempt("lab-pod-0")
    assert admin("reconcile").status == 2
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
    theirs = {"slurm_tpu_cluster": "lab", "slurm_tpu_nodeset": "pod", "slurm_tpu_owner": "0ther"}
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
