"""Each of the soak's checks finds its breach, and excuses what Slurm and Google rightly do."""

import pytest

from tests.soak import checks, pool, site
from tests.soak.jobs import Job, Run, Submission

FIRST, SECOND = "lab-pod-0", "lab-pod-2"


@pytest.mark.parametrize(
    ("job", "submission", "breach"),
    [
        (Job("7", "job", "COMPLETED"), Submission(requeues=True), False),
        (Job("7", "job", "PENDING"), Submission(requeues=True), True),
        (Job("7", "job", "NODE_FAIL"), Submission(requeues=True), True),
        (Job("7", "job", "NODE_FAIL"), Submission(requeues=False), False),
        (Job("7", "job", "PENDING"), Submission(requeues=False), True),
        (Job("7", "job", "CANCELLED"), Submission(requeues=True), True),
        (Job("7", "job", "CANCELLED"), Submission(True, {None: 1}), False),
        (Job("7", "job", "COMPLETING"), Submission(True, {None: 1}), True),
        (Job("7+1", "job", "CANCELLED"), Submission(True, {1: 1}), False),
        (Job("7+0", "job", "CANCELLED"), Submission(True, {1: 1}), True),
        (Job("7+0", "job", "CANCELLED"), Submission(True, {1: 1}, abandoned=True), False),
        (Job("8", "other", "COMPLETED"), Submission(requeues=True), True),
    ],
)
def test_unfinished_jobs(job, submission, breach):
    submissions = {"job": submission, "other": Submission(requeues=False)}
    assert bool(checks.unfinished_jobs(submissions, [job])) == breach


@pytest.mark.parametrize(
    ("jobs", "breach"),
    [([Job("7", "last", "COMPLETED")], False), ([Job("7", "last", "PENDING")], True), ([], True)],
)
def test_unusable_slices(jobs, breach):
    assert bool(checks.unusable_slices({FIRST: "last"}, jobs)) == breach


@pytest.mark.parametrize(
    ("cancelled", "changes", "breach"),
    [
        pytest.param({}, [], True, id="no cause"),
        pytest.param({}, [(120, FIRST, "DELETING"), (123, FIRST, "GONE")], True, id="we deleted"),
        pytest.param({}, [(120, FIRST, "PREEMPTED")], False, id="preempted"),
        pytest.param({}, [(110, SECOND, "PREEMPTED")], False, id="its other slice was"),
        pytest.param({}, [(140, FIRST, "PREEMPTED")], True, id="preempted afterwards"),
        pytest.param(
            {}, [(50, FIRST, "PREEMPTED"), (60, FIRST, "CREATING")], True, id="an earlier TPU was"
        ),
        pytest.param(
            {}, [(98, FIRST, "CREATING"), (120, FIRST, "GONE")], False, id="its create failed"
        ),
        pytest.param({None: 120}, [], False, id="cancelled"),
        pytest.param({None: 140}, [], True, id="cancelled afterwards"),
        pytest.param({1: 105}, [(110, SECOND, "PREEMPTED")], True, id="a slice that it had left"),
    ],
)
def test_a_run_that_ended_early(cancelled, changes, breach):
    run = Run("job", "0", [[FIRST], [SECOND]], start=100, last_alive=120, finished=False)
    created = [(0, tpu, state) for tpu in (FIRST, SECOND) for state in ("CREATING", "READY")]
    transitions = [{"at": at, "name": tpu, "state": state} for at, tpu, state in created + changes]
    found = checks.jobs_thrown_off({"job": Submission(True, cancelled)}, [run], transitions, 200)
    assert bool(found) == breach


@pytest.mark.parametrize(("second_task", "breach"), [("0", True), ("1", False)])
def test_a_run_that_finished_is_not_repeated(second_task, breach):
    runs = [
        Run("job", task, [[FIRST]], start, last_alive=start + 10, finished=True)
        for task, start in (("0", 100), (second_task, 300))
    ]
    assert bool(checks.jobs_thrown_off({"job": Submission(True)}, runs, [], 400)) == breach


@pytest.mark.parametrize(
    ("tpus", "queued", "breach"),
    [
        ([], [], False),
        ([("lab-solo-0", "STOPPED")], [], False),
        ([("lab-solo-0", "STOPPED")] * 2, [], True),
        ([("lab-solo-0", "READY")], [], True),
        ([("lab-static-0", "STOPPED")], [], True),
        ([], [{"name": FIRST}], True),
    ],
)
def test_leftovers(tpus, queued, breach):
    listed = [{"name": name, "zone": "us-east5-b", "state": state} for name, state in tpus]
    assert bool(checks.leftovers(listed, queued)) == breach


@pytest.mark.parametrize(("last_state", "breach"), [("GONE", False), ("DELETING", True)])
def test_a_tpu_counts_against_the_pool_until_it_is_gone(last_state, breach):
    changes = [("lab-large-0", "READY"), ("lab-large-0", last_state), ("lab-large-2", "CREATING")]
    transitions = [{"at": 0, "name": name, "state": state} for name, state in changes]
    assert bool(pool.exceeded(transitions)) == breach


@pytest.mark.parametrize(("marked_from", "breach"), [(2, False), (10, True), (99, False)])
def test_a_busy_slice_that_makes_way(marked_from, breach):
    tpu = {"lab-small-0"}
    samples = [
        pool.Sample(
            at, tpu, {"lab-small-0": "7"}, set(), set(), tpu if at >= marked_from else set()
        )
        for at in range(0, 20, 2)
    ]
    assert bool(pool.busy_slices_evicted(samples)) == breach


@pytest.mark.parametrize(
    ("idle", "seconds", "breach"), [(2, 60, True), (2, 20, False), (1, 60, False)]
)
def test_a_job_that_waits_beside_idle_slices(idle, seconds, breach):
    up = {f"lab-small-{index}" for index in range(idle)}
    samples = [pool.Sample(at, up, {}, {"lab-large-0"}, up, set()) for at in range(0, seconds, 2)]
    assert bool(pool.waits_for_idle_chips(samples)) == breach


@pytest.mark.parametrize(
    ("start", "outages", "breach"),
    [(1005, [], False), (1040, [], True), (1040, [(990, 1030)], False)],
)
def test_a_job_of_the_sites_that_waits(start, outages, breach):
    run = Run("cpu-1", "0", [["cpu0"]], start, start + 1, finished=True)
    assert bool(site.delayed_jobs({"cpu-1": Submission(True, at=1000)}, [run], outages)) is breach
