"""One ordinary job on two slices, on the newest Slurm."""

import pytest

from slurm_tpu.sandbox.cluster import USER
from tests.support import scenes
from tests.support.scenes import ZONE, job_field, job_output, nodeset, sbatch, until

pytestmark = pytest.mark.suites("sid")

OTHER_ZONE = "us-east5-a"
SHOW = "echo $SLURM_PROCID ${MEGASCALE_SLICE_ID-none}/${MEGASCALE_NUM_SLICES-none} $SLURM_TPU_ZONE"
SCRIPT = f"""
[ ! -e preempted ] || exec srun sh -c 'echo again $MEGASCALE_COORDINATOR_ADDRESS'
srun sh -c '{SHOW}' | sort
srun -N2 -n2 -r2 sh -c '{SHOW}' | sort
srun sh -c 'trap "echo saved; exit" USR1; echo training; sleep 999 & wait'
"""


def test_its_slices_share_a_zone_know_each_other_and_come_back_together(new_sandbox):
    spot = [{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]
    pod = nodeset("pod", "v5p-16", slices=2, capacity=spot, preemption_signal="USR1")
    with new_sandbox(scenes.config(pod)) as sandbox:
        sandbox.cloud.set_capacity(ZONE, 8, "spot")  # one slice
        job = sbatch(sandbox, SCRIPT, "-ppod", "-N4", "--open-mode=append")
        until(lambda: job_output(sandbox, job).count("training") == 4, "the job to run")
        ranks = ["0 0/2", "1 0/2", "2 1/2", "3 1/2", "0 none/none", "1 none/none"]
        assert job_output(sandbox, job).splitlines()[:6] == [f"{r} {OTHER_ZONE}" for r in ranks]

        # It has been requeued already if hosts registered in the first zone.
        restarts = int(job_field(sandbox, job, "RestartCnt"))
        sandbox.run("touch", "preempted", user=USER)
        sandbox.cloud.preempt("lab-pod-2", notice=30)

        scenes.await_job(sandbox, job)
        (address,) = scenes.node_field(sandbox, "lab-pod-0", "NodeAddr")
        output = job_output(sandbox, job)
        assert (output.count("saved"), output.count(f"again {address}\n")) == (4, 4)
        assert int(job_field(sandbox, job, "RestartCnt")) == restarts + 1
        assert len({tpu["zone"] for tpu in sandbox.cloud.tpus()}) == 1

        _never_starts_on_slices_that_are_up_in_two_zones(sandbox)


def _never_starts_on_slices_that_are_up_in_two_zones(sandbox):
    """Slurm calls no program for such a job, so only the host's prolog can hold it back."""
    sandbox.run("scontrol", "update", "nodename=lab-pod-[2-3]", "state=power_down")
    until(lambda: scenes.asleep(sandbox, "lab-pod-[2-3]"), "the second slice to sleep")
    sandbox.run("slurm-tpu", "reset", "pod")
    scenes.srun(sandbox, "-ppod", "-wlab-pod-[2-3]", "true")
    assert len({tpu["zone"] for tpu in sandbox.cloud.tpus()}) == 2

    sandbox.cloud.set_capacity(ZONE, None, "spot")
    job = sbatch(sandbox, "srun printenv SLURM_TPU_ZONE", "-ppod", "-N4", "--open-mode=append")
    scenes.await_job(sandbox, job)
    assert job_output(sandbox, job).split() in ([ZONE] * 4, [OTHER_ZONE] * 4)
