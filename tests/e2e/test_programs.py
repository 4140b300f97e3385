"""The three programs as processes: started oddly, by root, and with a broken config."""

import json
import os
import sys
from contextlib import contextmanager

import pytest

from slurm_tpu.sandbox import site
from slurm_tpu.sandbox.cluster import UIDS
from tests.support import scenes
from tests.support.real_slurm import SCRIPTS
from tests.support.scenes import nodeset, srun, until

pytestmark = pytest.mark.one_suite

# The worst of every Slurm version at once.
AS_SLURMCTLD = """
import os, signal, sys
program, names, job = sys.argv[1:]
file = os.memfd_create("resume")
os.write(file, b'{"jobs":[{"job_id":%d,"nodes":"%s"}]}' % (int(job), names.encode()))
environment = {"SLURM_RESUME_FILE": f"/proc/{os.getpid()}/fd/{file}"}
environment["SLURM_CONF"] = os.environ["SLURM_CONF"]
if not (child := os.fork()):
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.closerange(0, 3)
    os.execve(program, [program, names], environment)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
try:
    os.killpg(child, signal.SIGKILL)
except ProcessLookupError:
    pass
sys.exit(status)
"""


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    names = ("odd", "root", "kept", "late", "gone")
    config = scenes.config(*(nodeset(name, preserve_tpu=False) for name in names))
    with new_sandbox(config, programs=SCRIPTS, reconciler=False) as sandbox:
        yield sandbox


@pytest.fixture(autouse=True)
def _no_program_is_left(sandbox):
    """One that the last test started would stand in for the reconciler during this one."""
    scenes.await_programs(sandbox)


def log(sandbox):
    return (sandbox.log / "slurm-tpu/slurm-tpu.log").read_text()


@contextmanager
def edited_config(sandbox, change):
    original = (sandbox.etc / "slurm-tpu.yaml").read_text()
    sandbox.write("slurm-tpu.yaml", change(original))
    try:
        yield
    finally:
        sandbox.write("slurm-tpu.yaml", original)


def test_running_as_root_leaves_every_file_to_the_slurm_user(sandbox):
    folders = ("/var/spool/slurm-tpu", "/var/log/slurm-tpu")
    sandbox.run("rm", "-r", *folders)
    sandbox.run("sh", "-c", "umask 077; slurm-tpu reconcile && slurm-tpu-resume --wait lab-root-0")
    assert scenes.tpus(sandbox, "root") == {"lab-root-0": "READY"}
    for folder in (sandbox.spool / "slurm-tpu", sandbox.log / "slurm-tpu"):
        owners = {os.lstat(path).st_uid for path in (folder, *folder.iterdir())}
        assert owners == {UIDS["slurm"]}

    job = scenes.sbatch(sandbox, "sleep 600", "-p", "root")
    scenes.await_job(sandbox, job, "RUNNING")
    refused = sandbox.run("slurm-tpu-suspend", "--wait", "lab-root-0", user="slurm")
    assert "lab-root-0: left as it is" in refused.stderr
    sandbox.run("scancel", job)
    scenes.await_job(sandbox, job, "CANCELLED")
    until(
        lambda: scenes.node_field(sandbox, "lab-root-0", "StateCompact") == ["idle"], "the epilog"
    )

    sandbox.run("slurm-tpu-suspend", "--wait", "lab-root-0", user="slurm")
    assert scenes.tpus(sandbox, "root") == {}
    (sandbox.spool / "slurm-tpu/heartbeat").unlink()


def test_resume_survives_how_slurmctld_starts_it_and_hands_on_what_is_not_ours(sandbox):
    resume = (sys.executable, "-c", AS_SLURMCTLD, SCRIPTS / "resume.py")
    sandbox.run(*resume, "lab-odd-0", "77", user="slurm")  # which has left the queue meanwhile
    scenes.await_programs(sandbox)
    lines = (sandbox.spool / "slurm-tpu/events.jsonl").read_text().splitlines()
    events = [event for event in map(json.loads, lines) if event["slice"] == "lab-odd-0"]
    assert (events[0]["event"], events[0]["job"]) == ("requested", 77)

    sandbox.run(*resume, "lab-odd-0,elsewhere7", "0", user="slurm")
    until(lambda: scenes.node_field(sandbox, "lab-odd-0", "StateCompact") == ["idle"], "the boot")
    assert sandbox.run("cat", site.POWER_LOG).stdout == "resume elsewhere7\n"
    assert scenes.history(sandbox, "lab-odd-0").count("CREATING") == 1


def test_a_broken_config_is_logged_fails_the_job_and_still_releases(sandbox):
    srun(sandbox, "-p", "kept", "true")
    scenes.await_programs(sandbox)
    with edited_config(sandbox, lambda text: text + "tpuu: [\n"):
        job = srun(sandbox, "-p", "late", "true", check=False)
        sandbox.run("scontrol", "update", "nodename=lab-kept-0", "state=power_down")
        until(lambda: not scenes.tpus(sandbox, "kept"), "the release")
    assert "the config is broken: /etc/slurm/slurm-tpu.yaml" in job.stderr
    assert "the config is broken" in scenes.node_field(sandbox, "lab-late-0", "Reason")[0]
    assert "called for lab-late-0" in log(sandbox)
    assert scenes.history(sandbox, "lab-late-0") == []


def test_with_no_valid_config_at_all_the_job_is_still_told(sandbox):
    (sandbox.spool / "slurm-tpu/last-valid-config.yaml").unlink()
    with edited_config(sandbox, lambda _: "\t"):
        job = srun(sandbox, "-p", "gone", "true", check=False)
    assert "the config is broken" in job.stderr
    assert "called for lab-gone-0" in log(sandbox)


@pytest.mark.parametrize("hostlist", ["lab-odd-[3-1]", "lab-odd-[0-99999999]"])
def test_a_bad_hostlist_is_bad_usage(sandbox, hostlist):
    result = sandbox.run("slurm-tpu-resume", hostlist, user="slurm", check=False)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert f"called for {hostlist}" in log(sandbox)
