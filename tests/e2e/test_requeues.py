"""Jobs come back on a real Slurm that waits its usual two minutes, and leave every slice usable."""

import pytest

from slurm_tpu.sandbox.cluster import USER
from tests.support import scenes
from tests.support.scenes import job_field, node_field, nodeset, sbatch, srun, tpus, until

SITE = "AuthInfo=cred_expire=120\nRebootProgram=/sbin/reboot"
SLICES = ("lab-pod-[0-1]", "lab-pod-[2-3]")


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    capacity = [{"kind": "spot", "zones": [scenes.ZONE, "us-east5-a"]}]
    config = scenes.config(nodeset("pod", "v5p-16", 2, capacity=capacity))
    with new_sandbox(config, slurm_conf=SITE, reconciler=False) as sandbox:
        yield sandbox


def runs(sandbox, job):
    return set(job_field(sandbox, job, "State").split()) == {"RUNNING"}


def await_run(sandbox, job):
    until(lambda: runs(sandbox, job), f"job {job} to run")
    scenes.await_programs(sandbox)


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


def test_a_job_is_preempted_twice_and_leaves_no_chip_in_use(sandbox):
    """The second time it has been requeued already, as by its own handler of the notice."""
    job = sbatch(sandbox, "sleep 900", "-p", "pod", "-w", SLICES[0])
    await_run(sandbox, job)
    preempt(sandbox, "lab-pod-0")
    await_run(sandbox, job)
    sandbox.run("slurm-tpu", "reconcile", user="slurm")
    sandbox.cloud.vanish("lab-pod-0")
    sandbox.run("scontrol", "requeue", job)
    sandbox.run("slurm-tpu", "reconcile", user="slurm")
    await_run(sandbox, job)
    sandbox.run("scancel", job)
    every_slice_runs_a_job(sandbox)


def test_a_job_of_two_slices_runs_again_when_one_is_preempted(sandbox):
    job = submit_two_slices(sandbox)
    await_run(sandbox, job)
    preempt(sandbox, "lab-pod-2")
    await_run(sandbox, job)
    assert set(job_field(sandbox, job, "RestartCnt").split()) == {"1"}
    sandbox.run("scancel", job)
    every_slice_runs_a_job(sandbox)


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
