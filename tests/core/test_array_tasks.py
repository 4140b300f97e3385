import pytest

from slurm_tpu.core.model import jobs


@pytest.mark.parametrize(
    ("asked", "listed", "earlier"),
    [
        ("5", "[3-7%2]", "[3-4]"),
        ("3", "[3-7]", ""),
        ("[8-9]", "[1,4-10:2]", "[1,4-6:2]"),
        ("4000000", "[0-4000000]", "[0-3999999]"),
        ("90", "[1,3,7,2...", "[1,3,7]"),
        ("", "[3-7]", ""),
        ("3", "3", ""),
    ],
)
def test_the_tasks_before_those_asked_for(asked, listed, earlier):
    assert jobs.tasks_before(asked, listed) == earlier
