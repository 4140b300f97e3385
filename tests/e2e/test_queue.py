"""A pool on a site with its own partitions, preemption and Slurm's usual intervals."""

import json
from contextlib import contextmanager
from datetime import datetime

import pytest

from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.slurm import version
from tests.support import scenes
from tests.support.scenes import ZONE, job_field, nodeset, sbatch, srun, until

pytestmark = pytest.mark.long

OTHER_USER = "slurm"
POOLED = [{"kind": "reservation", "reservation": "big", "pool": "big"}]
SITE = """
SchedulerParameters=bf_interval=10
PrivateData=jobs,reservations
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=quick Nodes=lab-small-[0-3] OverSubscribe=EXCLUSIVE PriorityTier=5
PartitionName=urgent Nodes=lab-whole-0 OverSubscribe=EXCLUSIVE PriorityTier=5
"""


@contextmanager
def pooled_site(new_sandbox, more="", **top):
    config = scenes.config(
        nodeset("small", "v6e-4", 4, capacity=POOLED),
        nodeset("large", "v5p-16", 1, capacity=POOLED),
        nodeset("whole", "v6e-8", 1, capacity=POOLED),
        nodeset("other", "v6e-4", 1, spot=True),
        pools={"big": 8},
        **top,
    )
    with new_sandbox(config, slurm_conf=SITE + more) as sandbox:
        sandbox.cloud.add_reservation("sandbox", ZONE, "big", chips=8)
        yield sandbox


@pytest.fixture(scope="module")
def site(new_sandbox):
    with pooled_site(new_sandbox) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(site):
    yield site
    for user in (USER, OTHER_USER):
        site.run("scancel", f"--user={user}")
    until(lambda: not site.run("squeue", "-h").stdout, "the queue to empty")


def fill_pool(sandbox, *seconds):
    jobs = [sbatch(sandbox, f"sleep {each}", "-psmall") for each in seconds]
    until(lambda: all(job_field(sandbox, j, "State") != "PENDING" for j in jobs), "both to start")
    scenes.await_job(sandbox, jobs[-1], "RUNNING")
    return jobs


def stream(sandbox):
    """Another user's small jobs, whose ends do not coincide."""
    options = "--parsable", "-psmall", "--array=1-40", "-D/tmp", "-o/dev/null"
    options += ("--wrap=sleep $((11 + SLURM_ARRAY_TASK_ID % 3 * 4))",)
    return sandbox.run("sbatch", *options, user=OTHER_USER).stdout.strip()


def started(sandbox, array):
    return sum(state != "PENDING" for state in job_field(sandbox, array, "State").split())


def restarts(sandbox, array):
    counts = sandbox.run("squeue", "-hr", "-tall", f"-j{array}", "-ORestartCnt").stdout
    return sum(map(int, counts.split()))


def await_word(sandbox, node, field, word):
    until(lambda: word in scenes.node_field(sandbox, node, field)[0], f"{word} in {node}'s {field}")


def start_time(sandbox, job):
    return datetime.fromisoformat(job_field(sandbox, job, "StartTime"))


@pytest.mark.parametrize("options", ["-plarge", "-psmall -N2", "-psmall : -psmall"])
def test_a_large_job_runs_once_those_ahead_have_ended(sandbox, options):
    fill_pool(sandbox, 25, 45)
    large, behind = sbatch(sandbox, "sleep 600", *options.split()), stream(sandbox)
    until(lambda: "PENDING" not in job_field(sandbox, large, "State"), "the large job to start")
    assert started(sandbox, behind) == 0
    sandbox.run("scancel", large)
    until(lambda: started(sandbox, behind) > 1, "the small jobs to go on")


@pytest.mark.parametrize("obstacle", ["drain", "maintenance"])
def test_small_jobs_go_on_while_the_large_one_cannot_start(sandbox, obstacle):
    if obstacle == "drain":
        sandbox.run("scontrol", "update", "nodename=lab-large-1", "state=drain", "reason=bad HBM")
        undo = "update", "nodename=lab-large-1", "state=idle"
    else:
        when = "start=now+1hour", "duration=60", "flags=maint", "users=root", "nodes=lab-large-1"
        sandbox.run("scontrol", "create", "reservation", "reservationname=upgrade", *when)
        undo = "delete", "reservationname=upgrade"
    fill_pool(sandbox, 20, 25)
    large, behind = sbatch(sandbox, "true", "-plarge", "-t120"), stream(sandbox)
    until(lambda: started(sandbox, behind) > 4, "the small jobs to go on")
    assert not any("drain" in s for s in scenes.node_field(sandbox, "lab-small-0", "StateComplete"))
    sandbox.run("scontrol", *undo)
    scenes.await_job(sandbox, large)


def test_an_urgent_job_preempts_or_else_goes_first(sandbox):
    can_preempt = sandbox.version >= version.RECLAIMS_LICENSES
    fill_pool(sandbox, *((3000, 3000) if can_preempt else (30, 45)))
    sbatch(sandbox, "true", "-plarge")
    behind = stream(sandbox)
    until(lambda: "drng" in scenes.node_field(sandbox, "lab-small-[0-3]", "StateCompact"), "drains")
    urgent = sbatch(sandbox, "sleep 600", "-purgent")
    story = json.loads(sandbox.run("slurm-tpu", "explain", urgent, "--json").stdout)
    assert story["story"]["slices"]
    scenes.await_job(sandbox, urgent, "RUNNING")
    assert started(sandbox, behind) == 0


@pytest.mark.suites("trixie", "sid")
def test_an_urgent_job_preempts_several_jobs_of_its_nodeset_while_more_wait(sandbox):
    fill_pool(sandbox, 3000, 3000)
    sbatch(sandbox, "sleep 3000", "-psmall", "--array=1-20")
    scenes.await_job(sandbox, sbatch(sandbox, "true", "-pquick", "-N2"))


@pytest.mark.suites("trixie", "sid")
def test_an_urgent_job_runs_and_yet_every_job_has_its_exempt_time(new_sandbox):
    with pooled_site(new_sandbox, "PreemptExemptTime=1\n") as sandbox:
        first = fill_pool(sandbox, 3000, 3000)
        began = max(start_time(sandbox, job) for job in first)
        until(lambda: (datetime.now() - began).total_seconds() > 2, "a later second")
        behind = sbatch(sandbox, "sleep 3000", "-psmall", "--array=1-20")
        urgent = sbatch(sandbox, "sleep 3000", "-pquick", "-N2")
        wait_for(lambda: started(sandbox, urgent), "the urgent job to start", 300)
        waited = (start_time(sandbox, urgent) - began).total_seconds()
        assert waited >= (120 if restarts(sandbox, behind) else 60)


@pytest.mark.suites("trixie", "sid")
def test_an_urgent_job_that_slurm_does_not_preempt_for_is_not_overtaken_for_ever(new_sandbox):
    with pooled_site(new_sandbox, "PreemptParameters=min_exempt_priority=0\n") as sandbox:
        fill_pool(sandbox, 20, 28)
        urgent, behind = sbatch(sandbox, "sleep 3000", "-pquick", "-N2"), stream(sandbox)
        wait_for(lambda: started(sandbox, urgent), "the urgent job to start", 300)
        assert "PENDING" in job_field(sandbox, behind, "State")
        assert restarts(sandbox, behind) == 0


def test_a_job_on_several_partitions_runs_on_the_other_when_the_pool_is_full(sandbox):
    fill_pool(sandbox, 3000, 3000)
    job = sbatch(sandbox, "hostname", "-psmall,other")
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job).split()[-1] == "lab-other-0"
    assert int(job_field(sandbox, job, "RestartCnt")) <= 1
    sandbox.run("scontrol", "update", "nodename=lab-other-0", "state=power_down")
    until(lambda: scenes.asleep(sandbox, "lab-other-0"), "the other slice to sleep")
    assert srun(sandbox, "-psmall,other", "hostname").stdout.split()[-1] == "lab-other-0"


def test_a_slice_that_cannot_be_released_keeps_no_other_closed(new_sandbox):
    with pooled_site(new_sandbox, timeouts={"suspend_timeout": 30}) as sandbox:
        srun(sandbox, "-psmall", "-wlab-small-0", "true")
        for method in ("DeleteNode", "DeleteQueuedResource"):
            sandbox.cloud.inject("denied", method, times=None)
        sandbox.run("scontrol", "update", "nodename=lab-small-0", "state=power_down")
        await_word(sandbox, "lab-small-0", "Reason", "denied")
        await_word(sandbox, "lab-small-0", "StateComplete", "powered_down")
        sandbox.run("slurm-tpu", "reconcile", check=False)
        scenes.await_job(sandbox, sbatch(sandbox, "true", "-psmall"))
