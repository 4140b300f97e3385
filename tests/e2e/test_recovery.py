"""What goes wrong on a real cluster, with real signals, while `reconcile --watch` runs."""

import re

import pytest

from tests.support import scenes
from tests.support.scenes import history, nodeset, sbatch, settled_history, until

pytestmark = pytest.mark.one_suite

MADE_ONCE = ["CREATING", "READY"]


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    config = scenes.config(
        nodeset("spot", "v5p-16", spot=True),
        nodeset("kept", slices=0, node_count_static=1, timeouts={"suspend_time": 1}),
        timeouts={"orphan_grace": 0, "suspend_timeout": 10},
    )
    with new_sandbox(config) as sandbox:
        yield sandbox


def test_a_preempted_job_runs_again_unaided(sandbox):
    script = 'echo "run ${SLURM_RESTART_COUNT:-0}"; [ "$SLURM_RESTART_COUNT" = 1 ] || sleep 600'
    job = sbatch(sandbox, script, "-p", "spot", "--open-mode=append")
    until(lambda: scenes.job_output(sandbox, job), "the first run")
    assert settled_history(sandbox, "lab-spot-0") == MADE_ONCE

    sandbox.cloud.preempt("lab-spot-0")

    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "run 0\nrun 1\n"
    assert settled_history(sandbox, "lab-spot-0") == [
        *MADE_ONCE,
        "PREEMPTED",
        "DELETING",
        "GONE",
        *MADE_ONCE,
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("host", "option", "end", "output"),
    [
        ("lab-spot-0", "--requeue", "COMPLETED", ["run 0", "run 1"]),
        ("lab-spot-1", "--requeue", "COMPLETED", ["run 0", "run 1"]),
        ("lab-spot-0", "--no-requeue", "CANCELLED", ["run 0"]),
    ],
)
def test_a_job_that_dies_with_a_container_does_not_stay_running(sandbox, host, option, end, output):
    script = (
        'srun true; echo "run ${SLURM_RESTART_COUNT:=0}"; [ $SLURM_RESTART_COUNT = 1 ] || sleep 600'
    )
    job = sbatch(sandbox, script, "-pspot", option)
    until(lambda: scenes.job_output(sandbox, job), "the first run")
    before = settled_history(sandbox, "lab-spot-0")

    sandbox.host(host).run("docker", "restart", "--time=0", "slurmd")

    scenes.await_job(sandbox, job, end)
    assert re.findall("run .", scenes.job_output(sandbox, job)) == output
    assert history(sandbox, "lab-spot-0") == before


def test_a_static_node_comes_up_stays_up_and_is_replaced(sandbox):
    def is_up():
        return scenes.node_field(sandbox, "lab-kept-0", "StateCompact") == ["idle"]

    until(is_up, "the static node, with no job asking for it")
    assert settled_history(sandbox, "lab-kept-0") == MADE_ONCE

    sandbox.cloud.vanish("lab-kept-0")

    until(lambda: history(sandbox, "lab-kept-0").count("READY") == 2 and is_up(), "a new one")
    assert scenes.srun(sandbox, "-p", "kept", "hostname").stdout == "lab-kept-0\n"
    assert history(sandbox, "lab-kept-0") == [*MADE_ONCE, "GONE", *MADE_ONCE]
