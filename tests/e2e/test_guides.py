"""Follows the guides in docs/operating.md to a backup controller, a login node and urgent jobs."""

import shlex
from contextlib import closing, contextmanager

import pytest
import yaml

from slurm_tpu.sandbox import namespace, site
from slurm_tpu.sandbox.cluster import UIDS, USER
from slurm_tpu.sandbox.namespace import CONTROLLER_NAME, Namespace
from slurm_tpu.slurm import version
from tests.e2e import guides
from tests.install.controller import Uninstalled, add_systemd
from tests.support import scenes
from tests.support.scenes import ZONE, job_field, nodeset, sbatch, until

pytestmark = pytest.mark.long

BACKUP = "Add a backup controller"
URGENT = "Give urgent jobs priority over a reservation"
SHARED = "/var/spool/shared"  # on the file system of StateSaveLocation


@contextmanager
def machine_without(sandbox, name, address, *folders):
    """Another machine, on which those folders of the controller's are empty."""
    with closing(Namespace(sandbox.controller, name)) as machine:
        namespace.plug_in(sandbox.controller, machine, address)
        for folder in folders:
            machine.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
        yield machine


def await_saved_state(sandbox, job):
    """slurmctld saves a change seconds later, and a backup knows only what was saved."""
    sandbox.run("scontrol", "update", f"jobid={job}", "comment=saved-for-the-backup")
    is_saved = ("grep", "-qs", "saved-for-the-backup", "/var/spool/slurmctld/job_state")
    until(lambda: not sandbox.run(*is_saved, check=False).returncode, "slurmctld to save its state")


def test_a_backup_is_added_under_a_job_and_takes_over(slurm_suite):
    config = scenes.config(nodeset("busy"), nodeset("solo"))
    with Uninstalled(config, slurm_suite, slurm_conf="SlurmctldTimeout=20\n") as sandbox:
        guides.first_install(sandbox)
        job = guides.start_long_job(sandbox, "busy")

        sandbox.run("mkdir", SHARED)
        stop, move = guides.example(BACKUP, "sh").replace("/shared", SHARED).splitlines()
        sandbox.run("systemctl", "stop", *(f"{unit}.service" for unit in stop.split()[3:]))
        sandbox.run(*shlex.split(move)[1:])
        guides.edit_config(sandbox, lambda found: found.update(state_dir=f"{SHARED}/slurm-tpu"))
        guides.add_to_slurm_conf(sandbox, guides.example(BACKUP, "text"))
        guides.install(sandbox)
        own = "/etc/slurm", "/etc/slurm-tpu", "/etc/slurm-tpu-install", "/run/systemd", "/var/log"
        with machine_without(sandbox, "backup", "10.0.0.4", *own) as backup:
            backup.run("cp", "-a", f"{sandbox.etc}/.", "/etc/slurm")
            backup.run("install", "--owner=slurm", "/dev/null", "/run/backup.pid")
            backup.bind("/run/backup.pid", "/var/spool/slurmctld/pid")
            add_systemd(backup)
            guides.install(backup)
            sandbox.run("scontrol", "reconfigure")
            await_saved_state(sandbox, job)

            sandbox.stop_slurmctld()
            holder = sandbox.spool / "shared/slurm-tpu/driver.holder"
            assert CONTROLLER_NAME in holder.read_text().split()
            until(lambda: "backup" in holder.read_text().split(), "the backup to drive")
            assert scenes.srun(sandbox, "-psolo", "hostname").stdout == "lab-solo-0\n"
            sandbox.run("touch", "enough", user=USER)
            until(lambda: "ended" in scenes.job_output(sandbox, job), "the job's last step")

            sandbox.start_slurmctld()  # its slurmstepd reports the job's end to the primary alone
            guides.finish_long_job(sandbox, job)


def test_a_login_node_runs_jobs_and_reports_with_only_slurms_files(slurm_suite):
    with Uninstalled(scenes.config(nodeset("pod", "v5p-16")), slurm_suite) as sandbox:
        guides.first_install(sandbox)
        own = "/etc/slurm", "/etc/slurm-tpu", "/var/spool", "/var/log"
        with machine_without(sandbox, "login", "10.0.0.5", *own) as login:
            login.run("cp", *sandbox.etc.glob("*.conf"), "/etc/slurm")

            def run(line):
                home = f"/home/{USER}"
                return login.run(*shlex.split(line), user=USER, cwd=home, timeout=scenes.PATIENCE)

            hostnames, status = map(run, guides.example("Set up a login node", "sh").splitlines())
            assert sorted(hostnames.stdout.split()) == ["lab-pod-0", "lab-pod-1"]
            assert "error" not in hostnames.stderr
            assert "lab-pod-0" in status.stdout
            job = run("sbatch --parsable -p pod --wrap 'srun hostname'").stdout.strip()
            scenes.await_job(sandbox, job)
            assert len(scenes.job_output(sandbox, job).split()) == 2
            until(lambda: "lab-pod-0" in run(f"slurm-tpu explain {job}").stdout, "the job's story")
            assert USER in run("slurm-tpu usage --by user").stdout


def test_an_urgent_job_takes_the_reservation_and_the_others_run_after_it(slurm_suite):
    written = yaml.safe_load(guides.example(URGENT, "yaml"))
    nodesets = [nodeset("") | each for each in written["nodesets"]]
    config = scenes.config(*nodesets, pools=written["pools"])
    with Uninstalled(config, slurm_suite) as sandbox:
        sandbox.cloud.add_reservation("sandbox", ZONE, "main", chips=written["pools"]["main"])
        sandbox.run("tee", "-a", "/etc/group", stdin=f"oncall:x:{UIDS[USER] + 1}:{USER}\n")
        guides.first_install(sandbox)
        ordinary = [
            sbatch(sandbox, "until [ -e enough ]; do sleep 1; done", "-psmall") for _ in "ab"
        ]
        for job in ordinary:
            scenes.await_job(sandbox, job, "RUNNING")

        guides.add_to_slurm_conf(sandbox, guides.example(URGENT, "text"))
        guides.install(sandbox)
        sandbox.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)
        urgent = sbatch(sandbox, "touch enough", "-purgent")
        can_preempt = sandbox.version >= version.RECLAIMS_LICENSES
        if not can_preempt:
            later = sbatch(sandbox, "true", "-psmall")
            until(lambda: f"job {urgent} " in job_field(sandbox, later, "admin_comment"), "a pass")
            sandbox.run("touch", "enough", user=USER)
        scenes.await_job(sandbox, urgent)

        for job in ordinary:
            scenes.await_job(sandbox, job)
            assert job_field(sandbox, job, "RestartCnt") == ("1" if can_preempt else "0")
        if not can_preempt:
            scenes.await_job(sandbox, later)
            assert job_field(sandbox, later, "StartTime") >= job_field(sandbox, urgent, "EndTime")
