"""Jobs come back on a real Slurm that waits its usual two minutes, and leave every slice usable."""

import os

import pytest

from slurm_tpu.sandbox.cluster import UIDS, USER
from tests.support import scenes
from tests.support.scenes import job_field, node_field, nodeset, sbatch, srun, tpus, until

# With so long a SlurmdTimeout, no ping mends what Slurm has miscounted.
SITE = "AuthInfo=cred_expire=120\nRebootProgram=/sbin/reboot\nSlurmdTimeout=6000"
SAYS_ITS_RUN = "n=${SLURM_RESTART_COUNT:-0}; echo err $n >&2; echo out $n; exec sleep 900"
SLICES = ("lab-pod-[0-1]", "lab-pod-[2-3]")


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    capacity = [{"kind": "spot", "zones": [scenes.ZONE, "us-east5-a"]}]
    config = scenes.config(nodeset("pod", "v5p-16", 2, capacity=capacity))
    with new_sandbox(config, slurm_conf=SITE, reconciler=False) as sandbox:
        # Before any job, as slurmctld remembers a user's groups.
        sandbox.run("sh", "-c", f"echo project:x:7000:{USER} >>/etc/group")
        yield sandbox


def runs(sandbox, job):
    return set(job_field(sandbox, job, "State").split()) == {"RUNNING"}


def await_run(sandbox, job):
    until(lambda: runs(sandbox, job), f"job {job} to run")
    scenes.await_programs(sandbox)


def said(path):
    """The lines of SAYS_ITS_RUN in that file, without Slurm's own."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [line for line in lines if line.startswith(("out ", "err "))]


def await_line(path, line):
    until(lambda: line in said(path), f"{line!r} in {path.name}")


def preempt(sandbox, tpu):
    sandbox.cloud.preempt(tpu)
    sandbox.run("slurm-tpu", "reconcile", user="slurm")


def submit_two_slices(sandbox):
    options = ("--parsable", "-p", "pod", ":", "-p", "pod", "--wrap", "sleep 900")
    return sandbox.run("sbatch", *options, user=USER).stdout.strip()


def every_slice_runs_a_job(sandbox):
    for hosts in SLICES:
        assert len(srun(sandbox, "-p", "pod", "-w", hosts, "hostname").stdout.split()) == 2
    scenes.await_programs(sandbox)


@pytest.mark.long
def test_a_job_is_preempted_twice_and_leaves_no_chip_in_use(sandbox):
    """The second time it has been requeued already, as by its own handler of the notice."""
    job = sbatch(sandbox, SAYS_ITS_RUN, "-p", "pod", "-w", SLICES[0])
    output = sandbox.home / USER / f"slurm-{job}.out"
    await_run(sandbox, job)
    await_line(output, "out 0")
    preempt(sandbox, "lab-pod-0")
    await_run(sandbox, job)
    await_line(output, "out 1")
    sandbox.run("slurm-tpu", "reconcile", user="slurm")
    sandbox.cloud.vanish("lab-pod-0")
    sandbox.run("scontrol", "requeue", job)
    sandbox.run("slurm-tpu", "reconcile", user="slurm")
    await_run(sandbox, job)
    await_line(output, "out 2")
    assert said(output) == ["err 0", "out 0", "err 1", "out 1", "err 2", "out 2"]
    assert list(output.parent.glob(f"{output.name}?*")) == []
    sandbox.run("scancel", job)
    every_slice_runs_a_job(sandbox)


@pytest.fixture(scope="module")
def project(sandbox):
    """A folder that the user reaches by a link, and only as a member of its group."""
    script = f"""install -d -g 7000 -m 2770 /home/project /home/project/logs
        ln -s /home/project/logs /home/{USER}/logs"""
    sandbox.run("sh", "-ec", script)
    return sandbox.home / "project/logs"


@pytest.mark.one_suite("mode")
@pytest.mark.parametrize(
    ("mode", "runs_kept"), [("default", "01"), ("append", "-01"), ("truncate", "1")]
)
def test_the_open_mode_decides_what_a_first_run_and_a_second_keep(
    sandbox, project, mode, runs_kept
):
    """The errors go to a file of the user's in a folder that takes no other."""
    output, errors = project / f"a $b-{mode}-007.out", sandbox.home / f"{mode}.err"
    errors.touch()
    os.chown(errors, UIDS[USER], UIDS[USER])
    sandbox.run("tee", f"logs/{output.name}", user=USER, stdin="out -\n")
    os.chown(output, UIDS[USER], 7000)
    options = ["-ppod", "-a7", f"-Ja $b-{mode}", "-ologs/%x-%3a.out", f"-e../{mode}.err"]
    options += [] if mode == "default" else [f"--open-mode={mode}"]
    job = sbatch(sandbox, SAYS_ITS_RUN, *options)
    await_line(output, "out 0")
    sandbox.run("scontrol", "requeue", job)
    scenes.await_job(sandbox, job, "PENDING")
    sandbox.run("scontrol", "update", f"jobid={job}", "starttime=now+2")
    await_line(output, "out 1")
    assert said(output) == [f"out {run}" for run in runs_kept]
    assert said(errors) == [f"err {run}" for run in runs_kept.lstrip("-")]
    assert list(project.glob("*.job*")) == []
    sandbox.run("scancel", job)
    scenes.await_job(sandbox, job, "CANCELLED")


@pytest.mark.suites("system", "bookworm")
def test_jobs_run_after_a_reconfigure_while_a_requeued_job_is_completing(sandbox):
    there = ("-p", "pod", "-w", SLICES[0])
    script = "trap '' TERM; echo out 0; until [ -e reconfigured ]; do sleep 0.2; done"
    job = sbatch(sandbox, script, *there)
    await_line(sandbox.home / USER / f"slurm-{job}.out", "out 0")
    sandbox.run("scontrol", "requeuehold", job)
    sandbox.run("scontrol", "reconfigure")
    sandbox.run("touch", "reconfigured", user=USER)
    until(lambda: job_field(sandbox, job, "State") != "COMPLETING", "the job to leave")
    sandbox.run("scancel", job)
    srun(sandbox, *there, "true")
    second = sbatch(sandbox, "true", *there)

    def has_run():
        sandbox.run("slurm-tpu", "reconcile", user="slurm")
        sandbox.run("sleep", "5")  # a pass costs much more than a look
        return job_field(sandbox, second, "State") == "COMPLETED"

    until(has_run, "the second job to run")
    sandbox.run("scontrol", "reconfigure")  # so that the other tests need no pass


@pytest.mark.one_suite
def test_a_job_of_two_slices_runs_again_when_one_is_preempted(sandbox):
    job = submit_two_slices(sandbox)
    await_run(sandbox, job)
    preempt(sandbox, "lab-pod-2")
    await_run(sandbox, job)
    assert set(job_field(sandbox, job, "RestartCnt").split()) == {"1"}
    sandbox.run("scancel", job)
    every_slice_runs_a_job(sandbox)


@pytest.mark.one_suite
def test_a_job_finds_its_hosts_though_slurmctld_restarted_while_they_booted(sandbox):
    """Before 23.11 a restart makes Slurm forget to tell a booting job its nodes' addresses."""
    sandbox.run("scontrol", "update", f"nodename={SLICES[0]}", "state=power_down_force")
    until(lambda: "lab-pod-0" not in tpus(sandbox, "pod"), "the slice to be released")
    with scenes.stuck_creates(sandbox):
        job = sbatch(sandbox, "srun hostname", "-p", "pod", "-w", SLICES[0])
        until(lambda: "lab-pod-0" in tpus(sandbox, "pod"), "its TPU")
        assert job_field(sandbox, job, "State") == "CONFIGURING"
        sandbox.stop_slurmctld()
        sandbox.start_slurmctld()
        sandbox.run("slurm-tpu", "reconcile", user="slurm")
    until(lambda: job_field(sandbox, job, "State") in {"COMPLETED", "FAILED"}, "the job to end")
    assert job_field(sandbox, job, "State") == "COMPLETED"
    scenes.await_programs(sandbox)


@pytest.mark.long
def test_a_job_whose_launch_slurmctld_lost_as_it_stopped_runs_and_no_other_is_requeued(sandbox):
    """The stopped prolog holds open the moment between the last registration and its own end."""
    started = sbatch(sandbox, "sleep 900", "-p", "pod", "-w", SLICES[1])
    await_run(sandbox, started)
    sandbox.run("scontrol", "update", f"nodename={SLICES[0]}", "state=power_down_force")
    until(lambda: "lab-pod-0" not in tpus(sandbox, "pod"), "the slice to be released")
    with scenes.stuck_creates(sandbox):
        job = sbatch(sandbox, "echo ran", "-p", "pod", "-w", SLICES[0])
        room = sandbox.spool / "slurm-tpu/waiting"
        (ticket,) = until(lambda: list(room.glob(f"job.{job}.*")), "its prolog")
        sandbox.run("sh", "-c", 'kill -s STOP "$0"', ticket.suffix[1:])
    until(lambda: set(node_field(sandbox, SLICES[0], "StateCompact")) == {"alloc"}, "its hosts")
    sandbox.stop_slurmctld()
    sandbox.start_slurmctld()

    def has_run_or_is_requeued():
        sandbox.run("slurm-tpu", "reconcile", user="slurm")
        return scenes.job_output(sandbox, job) or job_field(sandbox, job, "RestartCnt") != "0"

    until(has_run_or_is_requeued, "the job to run or be requeued")
    assert (runs(sandbox, started), job_field(sandbox, started, "RestartCnt")) == (True, "0")
    sandbox.run("scancel", job, started, check=False)
    every_slice_runs_a_job(sandbox)


@pytest.mark.one_suite
def test_a_job_is_spared_when_the_slice_of_its_cancelled_component_is_preempted(sandbox):
    job = submit_two_slices(sandbox)
    await_run(sandbox, job)
    hosts = job_field(sandbox, job, "NodeList").split()
    kept = sandbox.run("squeue", "-h", f"-j{job}", "-OHetJobOffset:=,NodeList:").stdout.split()
    (left,) = (each for each in hosts if f"1={each}" in kept)
    sandbox.run("scancel", f"{job}+1")
    until(
        lambda: set(node_field(sandbox, left, "StateCompact")) == {"idle"}, "its slice to be idle"
    )
    tpu = f"lab-pod-{2 * SLICES.index(left)}"
    preempt(sandbox, tpu)
    until(lambda: tpu not in tpus(sandbox, "pod"), "its TPU to be deleted")
    assert set(job_field(sandbox, job, "State").split()) == {"RUNNING", "CANCELLED"}
    assert set(job_field(sandbox, job, "RestartCnt").split()) == {"0"}
    sandbox.run("scancel", job)


@pytest.mark.one_suite("form")
@pytest.mark.parametrize("form", [["ASAP"], ["reason=new kernel"]], ids=" ".join)
def test_a_reboot_restarts_the_container_and_keeps_the_tpu(sandbox, form):
    def started():
        return srun(sandbox, "-p", "pod", "-w", SLICES[0], "cut", "-d ", "-f22", "/proc/1/stat")

    sandbox.run("scontrol", "update", "nodename=lab-pod-[0-3]", "state=resume", check=False)
    before = started().stdout.split()
    scenes.await_programs(sandbox)
    history = scenes.history(sandbox, "lab-pod-0")
    sandbox.run("scontrol", "reboot", *form, SLICES[0])
    states = {"idle+cloud"}
    until(lambda: set(node_field(sandbox, SLICES[0], "StateComplete")) == states, "the reboot")
    assert set(started().stdout.split()).isdisjoint(before)
    assert scenes.history(sandbox, "lab-pod-0") == history
