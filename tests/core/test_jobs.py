"""The stage of a plan that decides about jobs."""

from itertools import permutations

import pytest
from msgspec import structs

from slurm_tpu.core.jobs import comments
from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.jobs import Job, JobNews, News, PendingJob
from slurm_tpu.core.model.snapshot import Policy
from slurm_tpu.core.plan import plan
from slurm_tpu.reports import pass_report
from tests.core.test_plan import ASLEEP, BUSY, NAME, NOW, OFF, RUNNING, snapshot

JOB = Job(5, "RUNNING", "ada", "", (NAME,), NOW)
PENDING = PendingJob(5, ("one",), 100, NOW)
BOOTING = JobNews(News.PROGRESS, JOB, "booting")
FAILED = JobNews(News.FAILED, JOB, "preempted")
HELD = JobNews(News.HELD, JOB, "held")
CLOSED, OURS, IMAGE = "slurm-tpu: closed: paused", "slurm-tpu: booting", "slurm-tpu: image pulling"


def with_pending(before, *jobs):
    return structs.replace(before, slurm=structs.replace(before.slurm, pending=jobs))


@pytest.mark.parametrize(
    ("news", "left"), [((BOOTING, FAILED), "preempted"), ((BOOTING, FAILED, HELD), "held")]
)
def test_a_job_is_left_with_why_it_stopped_whichever_slice_comes_last(news, left):
    other = JobNews(News.PROGRESS, structs.replace(JOB, id=6), "creating")
    for order in permutations((*news, other)):
        said = [(a.job, a.text) for a in comments.tell(order) if a.change is JobChange.COMMENT]
        assert sorted(said) == [(5, f"slurm-tpu: {left}"), (6, "slurm-tpu: creating")]


@pytest.mark.parametrize(
    ("job", "current", "text", "important", "allowed"),
    [
        (JOB, "the site's", OURS, True, False),
        (JOB, OURS, OURS, True, False),
        (JOB, IMAGE, OURS, False, False),
        (JOB, IMAGE, OURS, True, True),
        (structs.replace(JOB, state="CONFIGURING"), IMAGE, OURS, False, True),
        (JOB, CLOSED, "", False, True),
        (JOB, OURS, "", False, False),
        (PENDING, OURS, CLOSED, False, True),
        (structs.replace(PENDING, priority=0), OURS, CLOSED, False, False),
        (structs.replace(PENDING, priority=0), "", CLOSED, False, True),
    ],
)
def test_which_comments_may_be_replaced(job, current, text, important, allowed):
    assert comments.may_replace(structs.replace(job, comment=current), text, important) is allowed


def test_a_job_hears_of_a_lost_slice_only_once_the_second_read_agrees():
    unsure = plan(snapshot(BUSY, None, RUNNING, rechecked=frozenset()))
    assert (unsure.jobs, list(unsure.to_recheck)) == ({}, [NAME])

    sure = plan(snapshot(BUSY, None, RUNNING))
    assert [a.change for a in sure.jobs[1].actions] == [JobChange.NOTIFY, JobChange.COMMENT]
    assert not any(isinstance(action, ChangeJob) for action in sure.steps[NAME].actions)


def test_the_jobs_of_a_paused_nodeset_are_one_row_and_ask_for_no_further_round():
    drained = {"reason": "slurm-tpu: back at noon", "address": NAME}
    before = snapshot(f"{OFF} drain", None, ASLEEP, host=drained)
    before = with_pending(before, *(structs.replace(PENDING, id=n) for n in range(1, 301)))
    result = plan(structs.replace(before, policy=Policy(paused={"one": "back at noon"})))
    ((text, changes),) = result.notices.items()
    assert "back at noon" in text
    assert [change.job for change in changes] == list(range(1, 301))
    assert (result.jobs, result.moving, len(pass_report.action_rows(result))) == ({}, set(), 1)


def test_a_pending_job_of_no_nodes_is_no_problem_where_no_slice_is_usable():
    before = with_pending(snapshot(BUSY, None, RUNNING), structs.replace(PENDING, size=0))
    assert plan(before).problems == {}
