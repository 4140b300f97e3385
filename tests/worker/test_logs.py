"""The ends of a host's logs. The job's owner reads them, so they hold nothing of anyone else's."""

import os
import shutil
import time
from datetime import datetime

import pytest

from slurm_tpu.worker import logs
from slurm_tpu.worker.questions import Period

UID = os.getuid()


@pytest.fixture
def tpu_logs(tmp_path, monkeypatch, program):
    """The container's /tmp/tpu_logs."""
    program("docker", "print('running 0 42' if args[0] == 'container' else 'slurmd says')")
    (folder := tmp_path / "proc/42/root/tmp/tpu_logs").mkdir(parents=True)
    (tmp_path / "kmsg").touch()
    monkeypatch.setattr(logs, "PROC", tmp_path / "proc")
    monkeypatch.setattr(logs, "KERNEL_LOG", tmp_path / "kmsg")
    monkeypatch.setattr(logs, "RUN_DIR", tmp_path)
    monkeypatch.setattr(logs, "_SET_ASIDE", tmp_path / "aside")
    return folder


def ends(uid=UID, size=1000, job=0):
    return logs.ends(Period(time.time() - 60, time.time(), 1, size, uid, job))


def test_each_log_has_only_the_period(tpu_logs):
    (tpu_logs / "now.INFO").write_text("this job")
    (tpu_logs / "old.INFO").write_text("another job")
    os.utime(tpu_logs / "old.INFO", (0, 0))
    now, old = (int(1e6 * (time.monotonic() - ago)) for ago in (5, 600))
    logs.KERNEL_LOG.write_text(f"6,1,{old},-;another job\n DEVICE=x\n3,2,{now},-;this job\n")
    dated = f"2020-01-01 00:00:00,1 another job\n{datetime.now()} failed\n  for this job\n"
    (logs.RUN_DIR / "boot.log").write_text(dated)

    found = ends()
    assert found.pop("slurmd").strip() == "slurmd says"
    assert [("this job" in x, "another" in x) for x in found.values()] == [(True, False)] * 3


def test_a_job_that_shared_its_host_gets_only_its_own_folder_also_after_a_cleanup(tpu_logs):
    for job in ("7", "8"):
        (tpu_logs / job).mkdir()
        (tpu_logs / job / "a").write_text(f"of {job}")
    assert ends(job=7)["libtpu"] == "==> a <==\nof 7"
    logs.set_aside(UID, 42)
    shutil.rmtree(tpu_logs / "8")
    assert ends(job=8)["libtpu"] == "==> a <==\nof 8"


def test_a_long_log_gives_its_end_as_text(tpu_logs):
    (tpu_logs / "a").write_bytes(b"\xff" * 100_000 + b"the end")
    text = ends(size=100)["libtpu"]
    assert (text.endswith("the end"), len(text) <= 100) == (True, True)


def test_only_the_users_own_plain_files_are_read(tpu_logs, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tpu_logs / "link").symlink_to(tmp_path / "secret")
    os.mkfifo(tpu_logs / "pipe")
    (tpu_logs / "own").write_text("own")
    assert ends()["libtpu"] == "==> own <==\nown"
    assert ends(uid=UID + 1)["libtpu"] == ends(uid=None)["libtpu"] == ""


def test_a_link_in_the_folders_place_is_not_followed(tpu_logs, tmp_path):
    (tmp_path / "secret").write_text("secret")
    tpu_logs.rmdir()
    tpu_logs.symlink_to(tmp_path)
    assert "secret" not in ends()["libtpu"]


def test_logs_outlive_the_cleanup_for_the_next_user(tpu_logs):
    (tpu_logs / "a").write_text("why it failed")
    logs.set_aside(UID, 42)
    (tpu_logs / "a").unlink()
    assert "why it failed" in ends()["libtpu"]
    assert ends(uid=UID + 1)["libtpu"] == ""


def test_one_log_that_cannot_be_read_costs_no_other(tpu_logs, program):
    program("docker", "sys.exit('no daemon')")
    logs.KERNEL_LOG.unlink()
    (logs.RUN_DIR / "boot.log").write_text(f"{datetime.now()} stage pull failed\n")
    assert "stage pull failed" in ends()["agent"]
