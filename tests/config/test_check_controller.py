"""`check` on the controller: folders, the reconciler, and a whole sandbox."""

import json
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from slurm_tpu.checks.controller import check_folders, check_reconciler, check_sharing
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.state.files import Heartbeat
from slurm_tpu.state.folder import Folder
from tests.config.builders import config_with

USER = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
MOUNTS = """\
/dev/sda1 / ext4 rw 0 0
files:/a /shared nfs4 rw,local_lock=none 0 0
files:/b /no\\040locks nfs rw,nolock 0 0
/dev/sdb1 /shared/local xfs rw 0 0
/dev/drbd0 /mirror ext4 rw 0 0
"""


@pytest.fixture
def home():
    """A folder of the Slurm user's. Others cannot enter pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, USER.pw_uid, USER.pw_gid)
        Path(name, "config").touch()
        yield Path(name)


def errors(home):
    config = config_with(state_dir=str(home / "state"), log_dir=str(home / "log"))
    findings = check_folders(config, home / "config", USER.pw_name, shared_folder)
    return [finding.message for finding in findings if finding.level != "ok"]


def test_folders_that_can_be_made_pass_and_nothing_is_left(home):
    before = os.geteuid(), os.getegid(), os.getgroups()
    assert errors(home) == []
    assert os.listdir(home) == ["config"]
    assert (os.geteuid(), os.getegid(), os.getgroups()) == before


def test_folders_are_judged_as_the_slurm_user(home):
    (home / "config").chmod(0)
    (home / "state").mkdir(0o555)
    (home / "log").mkdir()
    os.chown(home / "log", USER.pw_uid, USER.pw_gid)
    (home / "log/slurm-tpu.log").touch(0o444)
    assert errors(home) == [
        f"{USER.pw_name} cannot read {home}/config",
        f"{USER.pw_name} cannot write in {home}/state: Permission denied",
        f"{USER.pw_name} cannot write slurm-tpu.log in {home}/log",
    ]


@pytest.mark.parametrize(
    ("state_dir", "slurms_state", "level", "words"),
    [
        ("/shared/tpu", None, "ok", "on /shared"),
        ("/mirror/tpu", "/mirror/slurm", "ok", "on /mirror"),
        ("/var/spool/tpu", "/var/spool/slurm", "error", "local ext4"),
        ("/shared/local/tpu", "/shared/slurm", "error", "local xfs"),
        ("/no locks/tpu", "/no locks/slurm", "error", "mounted nolock"),
    ],
)
def test_a_backup_controller_needs_shared_state_and_locks(state_dir, slurms_state, level, words):
    finding = check_sharing(state_dir, slurms_state, MOUNTS)
    assert finding.level == level
    assert words in finding.message


def test_a_reconciler_that_never_ran_or_has_stopped_is_noticed(tmp_path):
    config = config_with(state_dir=str(tmp_path))
    assert "none has run" in check_reconciler(config, 1000).message
    Heartbeat(Folder(tmp_path)).beat(1000)
    assert check_reconciler(config, 1030).level == "ok"
    stopped = check_reconciler(config, 1600)
    assert (stopped.level, "10 min ago" in stopped.message) == ("warning", True)


@pytest.mark.one_suite
def test_check_in_a_running_cluster(new_sandbox):
    solo = rehearsal.DEFAULT["nodesets"][1] | {"preserve_tpu": False}
    with new_sandbox(rehearsal.DEFAULT | {"nodesets": [solo]}) as sandbox:

        def check(*flags, answer=""):
            command = ("slurm-tpu", "check", "--json", *flags)
            done = sandbox.run(*command, stdin=answer, check=False, timeout=300)
            findings = json.loads(done.stdout)["findings"]
            return done.returncode, [f"{each['level']}: {each['message']}" for each in findings]

        status, found = check("--live", "solo", answer="n\n")
        assert "ok: the running configuration matches the config" in found
        assert [each for each in found if each.startswith("error")] == [
            "error: no job was run, as you declined"
        ]
        assert (status, sandbox.cloud.transitions()) == (1, [])

        status, found = check("--live", "solo", answer="y\n")
        assert status == 0, found
        assert found[-2].startswith("ok: a job ran on lab-solo-0")
        assert found[-1] == "ok: lab-solo-0 is gone"
        assert sandbox.cloud.tpus() == []

        config = sandbox.etc / "slurm-tpu.yaml"
        config.write_text(config.read_text().replace("dynamic_max: 2", "dynamic_max: 3"))
        status, found = check("--live", "solo", "--yes")
        assert status == 1
        assert any(each.startswith("error: stale render") for each in found)
        assert found[-1] == "error: no job was run"
