"""slurm-tpu on a site that has its own nodes and programs, run from scripts/ with no reconciler."""

import time

import pytest

from slurm_tpu.sandbox import site
from slurm_tpu.sandbox.images import REGISTRY
from slurm_tpu.sandbox.sandbox import LATENCY
from tests.support import scenes
from tests.support.real_slurm import SCRIPTS
from tests.support.scenes import nodeset, sbatch, srun, until

pytestmark = pytest.mark.one_suite

SITES_CLOUD_NODE = """
NodeName=burst0 NodeAddr=10.0.0.3 State=CLOUD RealMemory=1000
PartitionName=burst Nodes=burst0 DefMemPerCPU=100 SuspendTime=3600
"""


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    config = scenes.config(
        nodeset("pair", "v5p-16"),
        nodeset("denied"),
        nodeset("typo", docker_image=f"{REGISTRY}/no-such-image"),
    )
    with new_sandbox(
        config, slurm_conf=SITES_CLOUD_NODE, programs=SCRIPTS, reconciler=False
    ) as sandbox:
        yield sandbox


def test_the_scripts_wake_and_release_a_slice(sandbox):
    assert f"= {SCRIPTS}/resume.py\n" in sandbox.run("scontrol", "show", "config").stdout

    job = srun(sandbox, "-p", "pair", "sh", "-c", "echo $(id -un)@$(hostname); test -e /.dockerenv")
    assert sorted(job.stdout.split()) == ["ada@lab-pair-0", "ada@lab-pair-1"]

    sandbox.run("scontrol", "update", "nodename=lab-pair-1", "state=power_down")
    until(lambda: scenes.asleep(sandbox, "lab-pair-[0-1]"), "both hosts to sleep")
    assert scenes.tpus(sandbox, "pair") == {}


def test_the_cpu_node_runs_jobs_under_the_sites_submit_script(sandbox):
    job = sbatch(sandbox, 'hostname; env | grep -E "^(TPU|SLURM_TPU)_"; true')
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "cpu0\n"
    assert scenes.job_field(sandbox, job, "Comment") == "seen by the site"


def test_the_sites_power_programs_get_the_sites_nodes(sandbox):
    def calls():
        return sandbox.run("cat", site.POWER_LOG, check=False).stdout.splitlines()

    job = sbatch(sandbox, "hostname", "-p", "burst")
    until(calls, "the site's ResumeProgram")
    time.sleep(LATENCY["start"])
    sandbox.start_slurmd("burst0", "-b", address="10.0.0.3")
    scenes.await_job(sandbox, job)
    until(lambda: scenes.node_field(sandbox, "burst0", "StateCompact") == ["idle"], "the epilog")
    sandbox.run("scontrol", "update", "nodename=burst0", "state=power_down")
    until(lambda: len(calls()) > 1, "the site's SuspendProgram")
    assert calls() == ["resume burst0", "suspend burst0"]


def test_a_refused_create_tells_the_job_and_leaves_nothing(sandbox):
    sandbox.cloud.inject("denied", "CreateNode", "lab-denied-0", times=None)
    job = srun(sandbox, "-p", "denied", "true", check=False)
    assert job.returncode != 0
    assert "permission" in job.stderr.lower()
    (reason,) = scenes.node_field(sandbox, "lab-denied-0", "Reason")
    assert reason.startswith("slurm-tpu:")
    assert "permission" in reason.lower()
    assert scenes.history(sandbox, "lab-denied-0") == []


def test_a_failed_boot_requeues_the_job_and_deletes_the_tpu(sandbox):
    job = sbatch(sandbox, "true", "-p", "typo")
    until(lambda: "GONE" in scenes.history(sandbox, "lab-typo-0"), "the TPU to be deleted")
    assert int(scenes.job_field(sandbox, job, "RestartCnt")) >= 1
    (reason,) = scenes.node_field(sandbox, "lab-typo-0", "Reason")
    assert "no-such-image" in reason
    sandbox.run("scancel", job)
    until(lambda: not scenes.tpus(sandbox, "typo"), "nothing to be left")
