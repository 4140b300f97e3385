from itertools import permutations

import pytest

from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.cache_state import SliceRecord
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.slice.job_comments import keep_most_important


def commenting(job, text, *before, ends_job=False):
    actions = (*before, ChangeJob(JobChange.COMMENT, job, text))
    return Step(SliceRecord(), text, actions, ends_job=ends_job)


BOOTING = commenting(5, "booting")
FAILED = commenting(5, "preempted", ends_job=True)
HELD = commenting(5, "held", ChangeJob(JobChange.HOLD, 5), ends_job=True)


@pytest.mark.parametrize(
    ("steps", "left"), [((BOOTING, FAILED), "preempted"), ((BOOTING, FAILED, HELD), "held")]
)
def test_a_job_is_left_with_why_it_stopped_whichever_slice_comes_last(steps, left):
    for order in permutations((*steps, commenting(6, "another job's"))):
        kept = keep_most_important({step.why: step for step in order}).values()
        actions = [action for step in kept for action in step.actions]
        said = {each.job: each.text for each in actions if each.change is JobChange.COMMENT}
        assert said == {5: left, 6: "another job's"}
