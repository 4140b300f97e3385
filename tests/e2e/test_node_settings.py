"""Settings of slurm.conf that ask something of a node work on a TPU host as on the site's own."""

import os

import pytest
import yaml

from slurm_tpu.sandbox import suites
from slurm_tpu.sandbox.cluster import UIDS, USER
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.sandbox import Sandbox
from tests.support import scenes
from tests.support.real_slurm import ShowsLogs
from tests.support.scenes import nodeset, srun, until

HOST = "lab-solo-0"
SECRET = "hunter2"
SLURM_CONF = """\
TaskPlugin=task/affinity
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=UsePss
PrologFlags=Contain
SlurmctldParameters=enable_stepmgr
HealthCheckProgram=/etc/slurm/health.sh
HealthCheckInterval=2
UnkillableStepProgram=/etc/slurm/unkillable.sh
SrunProlog=/etc/slurm/srun.sh
PluginDir=/etc/slurm/plugins
TmpFS=/var/spool/scratch-%n
CommunicationParameters=NoInAddrAny
"""
# It runs the update that the test has left in /home, and then counts its run there.
HEALTH_CHECK = f"""\
#!/bin/sh
# {SECRET}
[ "$SLURMD_NODENAME" = {HOST} ] || exit 0
/etc/slurm/bin/scontrol update NodeName="$(hostname)" "State=$(cat /home/state)" Reason="no /data"
echo "$0" >>/home/checks
"""
FILES = {
    "health.sh": HEALTH_CHECK,
    "unkillable.sh": "#!/bin/sh\necho stuck\n",
    "srun.sh": '#!/bin/sh\n[ "$1" != hostname ] || [ -z "$SLURM_TPU_IMAGE" ] || echo prolog\n',
}


class Site(ShowsLogs, Sandbox):
    """Has Slurm's commands and plugins where the image does not, and a private health check."""

    def _render(self, programs):
        (self.etc / "plugins").symlink_to("/" / suites.PLUGINS)
        (self.etc / "bin").symlink_to("/usr/bin")
        config = yaml.safe_load((self.etc / "slurm-tpu.yaml").read_text())
        config["slurm"]["bin_dir"] = "/etc/slurm/bin"
        self.write("slurm-tpu.yaml", yaml.safe_dump(config))
        os.chown(self.write("health.sh", HEALTH_CHECK, 0o750), 0, UIDS["slurm"])
        self.run("sh", "-c", "echo 10.0.0.2 cpu0 >>/etc/hosts")
        self.warnings = self.render()["warnings"]

    def have_check_set(self, state):
        """Returns once a whole check has run that asks for this state."""
        (self.home / "state").write_text(state)
        before = len(self.checks())
        until(lambda: len(self.checks()) >= before + 2, "the health check")

    def checks(self):
        return (self.home / "checks").read_text().split()

    def host_state(self):
        (state,), (reason,) = (scenes.node_field(self, HOST, f) for f in ("StateLong", "Reason"))
        return state, reason


@pytest.fixture(scope="module")
def sandbox(slurm_suite):
    """The host's first job has started while the health check was asking to set it DOWN."""
    config = scenes.config(nodeset("solo", job_images=[WORKER_IMAGE]))
    with Site(config, slurm_suite, slurm_conf=SLURM_CONF, files=FILES, reconciler=False) as site:
        (site.home / "state").write_text("DOWN")
        site.first_job = srun(site, "-psolo", "hostname", check=False)
        site.first_checks = site.checks()
        site.have_check_set("RESUME")
        until(lambda: site.host_state()[0] == "idle", "the check to lift its drain")
        yield site


def test_render_objects_to_none_of_them(sandbox):
    assert [each for each in sandbox.warnings if "job_images" not in each["message"]] == []


def test_a_health_check_runs_at_its_own_path_and_costs_no_job_its_boot(sandbox):
    assert sandbox.first_checks[0] == "/etc/slurm/health.sh"
    assert (sandbox.first_job.returncode, sandbox.first_job.stdout) == (0, f"{HOST}\n")


def test_a_task_is_bound_to_its_cpus_and_gets_no_capability(sandbox):
    show = "grep -E '^(CapEff|CapPrm|Cpus_allowed_list)' /proc/self/status"
    task = srun(sandbox, "-psolo", "--cpu-bind=map_cpu:0", "sh", "-c", show)
    assert task.stdout.split()[1::2] == ["0" * 16, "0" * 16, "0"]
    assert "error" not in task.stderr


def test_a_job_finds_the_sites_folders_and_programs_but_not_a_private_one(sandbox):
    script = f"""
        touch /var/spool/scratch-{HOST}/file && /etc/slurm/unkillable.sh
        grep -rs {SECRET} /etc/slurm/health.sh /opt/slurm-tpu; true
    """
    assert srun(sandbox, "-psolo", "sh", "-c", script).stdout == "stuck\n"


@pytest.mark.suites("trixie", "sid")
def test_a_job_in_its_own_image_has_them_too(sandbox):
    script = f"touch /var/spool/scratch-{HOST}/file && srun hostname"
    job = scenes.sbatch(sandbox, script, "-psolo", f"--container={WORKER_IMAGE}")
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job).splitlines()[-2:] == ["prolog", HOST]


def test_a_jobs_memory_is_counted_and_users_commands_reach_its_steps(sandbox):
    job = scenes.sbatch(sandbox, "srun sh -c 'echo started; sleep 600'", "-psolo")
    until(lambda: "started" in scenes.job_output(sandbox, job), "the step")
    memory = sandbox.run("sstat", "-nP", f"-j{job}.0", "-oMaxRSS", user=USER)
    steps = sandbox.run("squeue", "--steps", user=USER)
    sandbox.run("scancel", job)
    assert int(memory.stdout.strip().rstrip("KM") or 0) > 0
    assert (memory.stderr, steps.stderr) == ("", "")


@pytest.mark.suites("trixie", "sid")
@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("srun -pcpu printenv SLURM_STEPMGR", "cpu0"),
        ("srun -psolo --stepmgr printenv SLURM_STEPMGR", ""),
        ("salloc -psolo srun printenv SLURM_STEPMGR", ""),
        ("sbatch -QW -psolo --stepmgr -oout --wrap 'srun printenv SLURM_STEPMGR'; cat out", HOST),
        ("SLURM_STEPMGR=cpu0 sbatch -QW -psolo -oout --wrap 'srun hostname'; cat out", HOST),
    ],
)
def test_a_job_has_a_step_manager_wherever_that_is_quick(sandbox, command, output):
    done = sandbox.run("sh", "-c", command, user=USER, check=False)
    assert done.stdout.strip() == output
    assert "getaddrinfo" not in done.stderr


@pytest.mark.suites("trixie", "sid")
def test_a_job_on_the_sites_node_can_allocate_a_tpu(sandbox):
    job = scenes.sbatch(sandbox, "salloc -Q -psolo srun hostname 2>/dev/null", "--mem=99")
    until(lambda: scenes.job_field(sandbox, job, "State") in ("COMPLETED", "FAILED"), "its end")
    assert scenes.job_output(sandbox, job) == f"{HOST}\n"


@pytest.mark.suites("trixie")  # the only one whose srun can load PMIx
def test_a_step_with_an_mpi_that_the_image_lacks_fails_and_frees_the_host(sandbox):
    refused = srun(sandbox, "-psolo", "--mpi=pmix", "hostname", check=False)
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    assert srun(sandbox, "-psolo", "hostname").stdout == f"{HOST}\n"


@pytest.mark.parametrize("state", ["DRAIN", "RESUME"])
def test_a_health_check_leaves_anothers_drain_alone(sandbox, state):
    sandbox.run("scontrol", "update", f"nodename={HOST}", "state=drain", "reason=new cables")
    sandbox.have_check_set(state)
    try:
        assert sandbox.host_state()[1] == "new cables"
    finally:
        sandbox.have_check_set("RESUME")
        sandbox.run("scontrol", "update", f"nodename={HOST}", "state=resume")


def test_a_failed_check_ends_no_job_is_reported_and_lasts_until_the_host_is_off(sandbox):
    job = scenes.sbatch(sandbox, "until [ -e done ]; do sleep 0.2; done", "-psolo", "--no-requeue")
    scenes.await_job(sandbox, job, "RUNNING")
    sandbox.have_check_set("DOWN")
    (sandbox.home / USER / "done").touch()
    scenes.await_job(sandbox, job)
    until(lambda: sandbox.host_state()[0] == "drained", "the job to leave")

    report = sandbox.run("slurm-tpu", "reconcile", user="slurm", check=False)
    assert report.returncode == 1
    assert f"HealthCheckProgram has drained {HOST} (no /data)" in report.stdout + report.stderr
    assert scenes.settled_history(sandbox, HOST) == ["CREATING", "READY"]

    sandbox.run("scontrol", "update", f"nodename={HOST}", "state=power_down")
    until(lambda: scenes.asleep(sandbox, HOST), "the host to take jobs again")
