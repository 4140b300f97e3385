"""Our files are as private as Slurm's."""

import os
import stat

import pytest

from slurm_tpu.checks.controller import check_folders
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.event_log import EventLog

LEFT_BEHIND = {
    "state": ("events.jsonl.1", "events.jsonl.2", "cache.json.damaged-17", ".cache.json.k3j2"),
    "log": ("slurm-tpu.log.1", "slurmctld.log"),
}
FOR_ALL = {"heartbeat", "paused.v4", "slurm-tpu.prom", "slurmctld.log"}
OF_THE_QUEUE = {"cache.json", "cache.json.damaged-17", ".cache.json.k3j2"}
SLURMDBD = "AccountingStorageType=accounting_storage/slurmdbd"


def set_site(admin, *lines):
    (admin.folder / "slurm.conf").write_text("\n".join(["ClusterName=lab", *lines, ""]))


def readable(admin):
    paths = (path for name in LEFT_BEHIND for path in (admin.folder / name).iterdir())
    return {path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077}


@pytest.fixture
def used(admin, world):
    """A site with no PrivateData that has run a job, and has files of an earlier release."""
    world.start_job()
    admin("pause", "v4")
    admin("reconcile")
    for folder, names in LEFT_BEHIND.items():
        for name in names:
            (admin.folder / folder / name).touch()
            (admin.folder / folder / name).chmod(0o644)
    return admin


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        (["PrivateData=jobs,usage"], set()),
        (["privatedata=Job"], set()),
        (["PrivateData=all"], set()),
        (["PrivateData=cloud,nodes"], set()),
        (["Include more.conf"], set()),
        (["PrivateData=usage"], OF_THE_QUEUE),
        ([SLURMDBD], OF_THE_QUEUE),
    ],
)
def test_a_pass_hides_what_slurm_hides(used, lines, shown):
    (used.folder / "more.conf").write_text("PrivateData=jobs\n")
    (used.folder / "slurmdbd.conf").write_text("DbdHost=ctl\nPrivateData=jobs\n")
    set_site(used, *lines)
    assert used("reconcile").status == 0
    assert readable(used) == FOR_ALL | shown


@pytest.mark.parametrize("line", ["", "PrivateData=cloud,reservations"])
def test_files_are_shown_again_once_slurm_hides_no_job(used, line):
    set_site(used, "PrivateData=jobs")
    used("reconcile")
    set_site(used, line)
    used("reconcile")
    found = readable(used)
    assert found > FOR_ALL | OF_THE_QUEUE | {"events.jsonl", "events-000002.jsonl.gz"}
    assert not [name for name in found if name.endswith((".lock", ".yaml"))]


def test_a_new_file_is_private_from_the_start(admin):
    set_site(admin, "PrivateData=jobs")
    folder = shared_folder(str(admin.folder / "state"))
    for name in ("cache.json", "events.jsonl.1"):
        folder.replace(name, b"")
    folder.ensure("events.jsonl", None)
    assert EventLog(folder).compress_one()
    shared_folder(str(admin.folder / "log")).ensure("slurm-tpu.log", None)
    assert readable(admin) == set()


@pytest.mark.parametrize("line", ["", "PrivateData=jobs"])
def test_an_unreadable_slurm_conf_changes_no_mode(used, world, line):
    set_site(used, line)
    used("reconcile")
    before = readable(used)
    set_site(used, "Include missing.conf")
    Cache(shared_folder(str(world.folder.path))).update(0, lambda cached: cached)
    used("reconcile")
    assert readable(used) >= before - {"events-000002.jsonl"}
    assert readable(used) <= before


def test_a_link_is_not_followed(used):
    secret = used.folder / "secret"
    secret.touch(0o600)
    (used.folder / "log/slurm-tpu.log.2").symlink_to(secret)
    assert used("reconcile").status == 0
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600


def test_a_file_that_cannot_be_hidden_is_an_error_of_the_pass_and_of_check(used, monkeypatch):
    real = os.fchmod

    def fchmod(descriptor, mode):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("slurm-tpu.log.1"):
            raise PermissionError(1, "Operation not permitted")
        real(descriptor, mode)

    monkeypatch.setattr(os, "fchmod", fchmod)
    set_site(used, "PrivateData=jobs")
    done = used("reconcile")
    assert (done.status, "slurm-tpu.log.1 private" in done.err) == (1, True)
    findings = check_folders(used.world.config, used.path, "root", shared_folder)
    (found,) = (finding for finding in findings if finding.level != "ok")
    assert "others can read slurm-tpu.log.1" in found.message


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("", ""),
        ("PrivateData=usage", "explain usage"),
        ("PrivateData=jobs", "status explain usage keep reconcile"),
    ],
)
def test_an_ordinary_user_is_refused_rather_than_misled(used, monkeypatch, line, refused):
    set_site(used, line)
    monkeypatch.setattr(os, "geteuid", lambda: 4711)
    commands = ("status", "explain 1", "usage", "keep lab-pod-0 --release", "reconcile --dry-run")
    for words in map(str.split, commands):
        done = used(*words)
        if words[0] in refused:
            assert (done.status, done.out, "PrivateData" in done.err) == (1, "", True)
        else:
            assert done.status == 0
