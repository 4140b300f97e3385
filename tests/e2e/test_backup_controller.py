"""With two real slurmctlds and a reconciler beside each, the driver follows the one in control."""

import time
from contextlib import closing, contextmanager, suppress

import pytest

from slurm_tpu.sandbox import namespace
from slurm_tpu.sandbox.namespace import CONTROLLER_NAME, Namespace
from tests.support import scenes
from tests.support.scenes import nodeset, sbatch, until

BACKUP_NAME, BACKUP_ADDRESS = "backup", "10.0.0.4"
TWO_CONTROLLERS = f"SlurmctldHost={BACKUP_NAME}({BACKUP_ADDRESS})\nSlurmctldTimeout=20\n"
TPU = "lab-spot-0"

JOB = """
echo "run ${SLURM_RESTART_COUNT:-0}"
until [ -e enough ]; do sleep 1; done
"""


@pytest.fixture
def sandbox(new_sandbox):
    timeouts = {"suspend_timeout": 10, "cooldown": 10}
    config = scenes.config(nodeset("spot", spot=True), timeouts=timeouts)
    with new_sandbox(config, slurm_conf=TWO_CONTROLLERS, reconciler=False) as sandbox:
        sandbox.start_reconciler()
        with closing(Namespace(sandbox.controller, BACKUP_NAME)) as backup:
            start_backup(sandbox, backup)
            yield sandbox


def start_backup(sandbox, machine):
    """The machine shares the primary's folders, but for the pid file."""
    namespace.plug_in(sandbox.controller, machine, BACKUP_ADDRESS)
    machine.run("install", "--owner=slurm", "/dev/null", "/run/backup.pid")
    machine.bind("/run/backup.pid", "/var/spool/slurmctld/pid")
    machine.spawn("slurmctld", "-D", user="slurm", log=sandbox.log / "backup-slurmctld.log")
    log = sandbox.log / "backup-reconciler.log"
    machine.spawn("slurm-tpu", "reconcile", "--watch", user="slurm", log=log)


def await_driver_on(sandbox, machine):
    holder = sandbox.spool / "slurm-tpu/driver.holder"
    until(lambda: machine in holder.read_text().split(), f"the driver to be on {machine}")


def await_run(sandbox, job, number):
    until(lambda: f"run {number}\n" in scenes.job_output(sandbox, job), f"run {number}")
    scenes.settled_history(sandbox, TPU)


def await_saved_state(sandbox, job):
    """slurmctld saves a change seconds later, and a backup knows only what was saved."""
    asked_at = time.time()
    sandbox.run("scontrol", "update", f"nodename={TPU}", "comment=save")
    sandbox.run("scontrol", "update", f"jobid={job}", "comment=save")

    def is_saved():
        with suppress(FileNotFoundError):  # it is being replaced
            files = (sandbox.spool / f"slurmctld/{kind}_state" for kind in ("node", "job"))
            return all(file.stat().st_mtime > asked_at for file in files)

    until(is_saved, "slurmctld to save its state")


@contextmanager
def primary_killed(sandbox):
    """Only its slurmctld dies, so its reconciler has to give way."""
    sandbox.stop_slurmctld("KILL")
    yield
    sandbox.start_slurmctld()


@contextmanager
def primary_dead(sandbox):
    """Its reconciler stops too, and keeps the lock, as a dead machine does on NFS 3."""
    with primary_killed(sandbox):
        on_this_machine = ("--uid=slurm", "--ns=1", "--nslist=pid")
        stopped = sandbox.run("pgrep", *on_this_machine).stdout.split()
        sandbox.run("kill", "-STOP", *stopped, check=False)  # a short command may have ended
        yield
    sandbox.run("kill", "-CONT", *stopped, check=False)


@pytest.mark.long
def test_the_driver_moves_to_the_backup_and_back(sandbox):
    job = sbatch(sandbox, JOB, "-pspot", "--open-mode=append")
    await_run(sandbox, job, 0)
    await_driver_on(sandbox, CONTROLLER_NAME)

    for number, outage in enumerate((primary_killed, primary_dead), start=1):
        await_saved_state(sandbox, job)
        with outage(sandbox):
            await_driver_on(sandbox, BACKUP_NAME)
            sandbox.cloud.preempt(TPU)
            await_run(sandbox, job, number)
        await_driver_on(sandbox, CONTROLLER_NAME)

    (sandbox.home / "ada/enough").touch()
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "run 0\nrun 1\nrun 2\n"
    assert scenes.history(sandbox, TPU).count("CREATING") == 3

    sandbox.run("scontrol", "update", f"nodename={TPU}", "state=power_down")
    until(lambda: not scenes.tpus(sandbox, "spot"), "the release")
