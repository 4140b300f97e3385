"""One user's jobs with a chip each, on real hosts of a site with a Prolog of its own."""

import json

import pytest

from slurm_tpu.sandbox.cluster import USER
from tests.support import scenes
from tests.support.scenes import job_field, job_output, nodeset, sbatch, srun, until

pytestmark = pytest.mark.one_suite

ONE = "--gres=tpu:1"
SITE = "Prolog=/etc/slurm/prolog\nSchedulerParameters=batch_sched_delay=0\n"
SHOW = 'echo "$TPU_VISIBLE_CHIPS|$TPU_PROCESS_PORT|$TPU_LOG_DIR|$LIBTPU_INIT_ARGS"'


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    sweep = nodeset("sweep", "v6e-4", share_hosts=True, spot=True, preemption_signal="USR1")
    with new_sandbox(
        scenes.config(sweep), slurm_conf=SITE, files={"prolog": "#!/bin/sh\n"}
    ) as sandbox:
        yield sandbox


def report(sandbox, *words):
    return json.loads(sandbox.run("slurm-tpu", *words, "--json").stdout)


def await_line(sandbox, job, line, count=1):
    until(lambda: job_output(sandbox, job).count(line) == count, f"{line} from job {job}")


def test_each_job_has_its_own_chip_use_notice_and_next_run(sandbox):
    def submit(mode, signal, *options):
        task = f"trap 'echo saved by {signal}; exit' {signal}; {SHOW}; play-tpu {mode} & wait"
        script = f'[ "${{SLURM_RESTART_COUNT:-0}}" = 0 ] || exec echo again\n{task}'
        (sandbox.home / USER / signal).write_text(script)
        head = "".join(f"#SBATCH {option}\n" for option in options)
        exported = "--export=ALL,TPU_VISIBLE_CHIPS=0,LIBTPU_INIT_ARGS=--mine"
        return sbatch(sandbox, f"{head}srun sh {signal}", ONE, exported)

    def states():
        (row,) = report(sandbox, "status")["slices"]
        found = {each["job_name"]: each["chips"] or {} for each in row["sharing"]}
        return [found.get(job, {}).get(state) for job, state in zip(jobs, wanted, strict=True)]

    wanted = "busy", "idle"
    jobs = submit("busy", "USR1"), submit("idle", "HUP", "--signal=HUP@60")
    until(lambda: states() == [1, 1], "each job's chip to be known")
    shown = [job_output(sandbox, job).splitlines()[0].split("|") for job in jobs]
    assert all(mine != theirs for mine, theirs in zip(*shown, strict=True))
    assert all(options.split()[0] == "--mine" for *_, options in shown)
    assert all(len(options.split()) == 2 for *_, options in shown)

    # What a job leaves behind goes with it, and its neighbours go on.
    strays = "setsid play-tpu silent & setsid env -i sleep 999 <$chip & sleep 0.5"
    chip = "chip=$(ls /dev/vfio/[0-9] | sed -n $((TPU_VISIBLE_CHIPS + 1))p)"
    left = sbatch(sandbox, f"{chip}; {strays}", ONE)
    scenes.await_job(sandbox, left)
    count = srun(
        sandbox, ONE, "sh", "-c", "grep -lax -E 'sleep.(infinity|999).' /proc/[0-9]*/cmdline"
    )
    assert len(count.stdout.split()) == 2

    whole = sbatch(sandbox, f"{SHOW}; ls -ld $JAX_COMPILATION_CACHE_DIR", "-psweep", "--hold")
    sandbox.cloud.preempt("lab-sweep-0", notice=30)
    for job, signal in zip(jobs, ("USR1", "HUP"), strict=True):
        await_line(sandbox, job, "again")
        assert job_output(sandbox, job).count(f"saved by {signal}") == 1
        assert job_field(sandbox, job, "RestartCnt") == "1"
        timeline = report(sandbox, "explain", job)["story"]["timeline"]
        assert "preempted" in [entry["failure"] for entry in timeline]
    sandbox.run("scontrol", "release", whole)
    scenes.await_job(sandbox, whole)
    unset, cache = job_output(sandbox, whole).splitlines()
    assert (unset, cache.split()[0], cache.split()[2]) == ("|||", "drwx------", USER)


def test_a_job_from_a_partition_that_the_guard_lacks_takes_no_other_jobs_chip(sandbox):
    sandbox.run("scontrol", "create", "PartitionName=late", "Nodes=lab-sweep-0")
    job = sbatch(sandbox, "echo up; until [ -e go ]; do sleep 0.1; done; srun true", ONE)
    await_line(sandbox, job, "up")
    assert "could not give" in srun(sandbox, "-plate", "--mem=1G", "true", check=False).stdout
    (sandbox.home / USER / "go").touch()
    scenes.await_job(sandbox, job)
