"""One process drives for all the programs, and another takes over when it cannot."""

import pytest

from tests.support import scenes
from tests.support.scenes import nodeset, sbatch, until

pytestmark = pytest.mark.one_suite

SLICES = 3


@pytest.fixture(scope="module", params=["programs", "reconciler"])
def sandbox(request, new_sandbox):
    config = scenes.config(nodeset("solo", slices=SLICES, preserve_tpu=False))
    with new_sandbox(config, reconciler=request.param == "reconciler") as sandbox:
        yield sandbox


def with_googles_client(sandbox):
    """The id of each process of ours that could be polling."""
    script = (
        "for p in $(pgrep -u slurm -f slurm-tpu); do grep -qs grpc /proc/$p/maps && echo $p; done"
    )
    return sandbox.run("sh", "-c", script, check=False).stdout.split()


@pytest.mark.parametrize("signal", ["STOP", pytest.param("KILL", marks=pytest.mark.long)])
def test_jobs_that_come_one_by_one_outlive_their_driver(sandbox, signal):
    jobs = []
    with scenes.stuck_creates(sandbox):
        for count in range(1, SLICES + 1):
            jobs.append(sbatch(sandbox, "hostname", "-psolo"))
            until(lambda count=count: len(scenes.tpus(sandbox, "solo")) == count, "its create")
        (driver,) = until(
            lambda: len(found := with_googles_client(sandbox)) == 1 and found, "one driver"
        )
        sandbox.run("kill", f"-{signal}", driver)

    for job in jobs:
        scenes.await_job(sandbox, job)
        assert scenes.job_field(sandbox, job, "RestartCnt") == "0"

    sandbox.run("scontrol", "update", f"nodename=lab-solo-[0-{SLICES - 1}]", "state=power_down")
    until(lambda: not scenes.tpus(sandbox, "solo"), "the release")
    sandbox.run("kill", "-CONT", driver, check=False)
    until(lambda: scenes.asleep(sandbox, f"lab-solo-[0-{SLICES - 1}]"), "the hosts to return")
    scenes.await_programs(sandbox)
