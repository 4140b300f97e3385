"""Three minutes of the soak. scripts/soak runs more."""

import pytest

from tests.soak.soak import soak


@pytest.mark.long
def test_the_cluster_recovers_from_three_minutes_of_faults(slurm_suite, tmp_path):
    outcome = soak(slurm_suite, minutes=3, seed=4, folder=tmp_path)
    if not outcome.passed:
        pytest.fail(outcome.text, pytrace=False)
