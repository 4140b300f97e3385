import pytest

from tests.support import scenes
from tests.support.scenes import ZONE, nodeset, until

pytestmark = pytest.mark.one_suite

OTHER_ZONE = "us-east5-a"
CAPACITY = [
    {"kind": "reservation", "reservation": "projects/owner/reservations/big"},
    {"kind": "spot", "zones": [ZONE, OTHER_ZONE]},
    {"kind": "on_demand"},
]


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    """The reservation is full, and there is no spot capacity anywhere."""
    config = scenes.config(
        nodeset("tiers", capacity=CAPACITY),
        nodeset("spot", "v6e-4", slices=2, spot=True, partition_conf={"PriorityTier": 2}),
        nodeset("ondemand", "v6e-4"),
        nodeset("dry", "v6e-1", spot=True, timeouts={"cooldown": 10, "suspend_timeout": 10}),
        timeouts={"cooldown": 600},
    )
    with new_sandbox(config) as sandbox:
        sandbox.cloud.add_reservation("owner", ZONE, "big", chips=0, consumers=["sandbox"])
        for zone in (ZONE, OTHER_ZONE):
            sandbox.cloud.set_capacity(zone, 0, "spot")
        yield sandbox


def test_one_srun_lives_through_a_full_reservation_and_a_stockout(sandbox):
    job = scenes.srun(sandbox, "-p", "tiers", "hostname")

    assert job.stdout == "lab-tiers-0\n"
    held = [(tpu["tier"], tpu["zone"]) for tpu in sandbox.cloud.tpus() if "tiers" in tpu["name"]]
    assert held == [("on_demand", ZONE)]
    asked = [call["method"] for call in sandbox.cloud.calls() if "lab-tiers-0" in call["name"]]
    creates = [method for method in asked if method.startswith("Create")]
    assert creates == ["CreateQueuedResource", "CreateNode", "CreateNode", "CreateNode"]
    until(lambda: not sandbox.cloud.queued(), "the failed request to be cleared")


def test_a_job_for_two_partitions_moves_on_from_the_benched_one(sandbox):
    job = scenes.sbatch(sandbox, "hostname", "-p", "spot,ondemand")

    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "lab-ondemand-0\n"
    assert scenes.job_field(sandbox, job, "RestartCnt") == "1"
    reasons = scenes.node_field(sandbox, "lab-spot-[0-1]", "Reason")
    assert [reason.startswith("slurm-tpu:") for reason in reasons] == [True, True]


def test_an_srun_with_no_entry_left_is_told_why_and_the_nodes_return(sandbox):
    job = scenes.srun(sandbox, "-p", "dry", "true", check=False)
    assert job.returncode != 0
    assert f"no v6e-1 spot in {ZONE}; next try" in job.stderr
    until(lambda: scenes.asleep(sandbox, "lab-dry-0"), "the cool-down to end")
