import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_tpu.worker.chip_history import ChipHistory, HostHistory
from slurm_tpu.worker.questions import Period, Sample

UNOPENED, UNKNOWN = Sample(unopened=4), Sample(unknown=4)
IDLE = Sample(idle=4, hbm_used=8, hbm_total=32)
BUSY = Sample(busy=4, duty=3, hbm_used=16, hbm_total=32)


def history_of(*stretches):
    """Each stretch is a sample, or None for no samples, and its length in seconds."""
    history, now = ChipHistory(0), 0
    for sample, seconds in stretches:
        for _ in range(seconds // 2):
            now += 2
            if sample:
                history.add(now, sample)
    return history


def test_a_period_is_summed_up_without_the_jobs_around_it():
    history = history_of((BUSY, 100), (UNOPENED, 10), (IDLE, 10), (UNKNOWN, 10), (BUSY, 100))
    found = history.summary(100, 140, 4)
    assert (found.unopened, found.idle, found.busy, found.duty) == (40, 40, 40, 30)
    assert found.duty_series == [0, 0, None, 75]


def test_a_job_does_not_get_the_memory_of_the_one_before():
    found = history_of((BUSY, 100), (IDLE, 100)).summary(100, 200, 2)
    assert (found.hbm_peak, found.hbm_series) == (8, [25, 25])


def test_a_job_that_is_shorter_than_a_sample_has_its_share():
    assert history_of((BUSY, 10)).summary(4.5, 5.5, 1).busy == 4


def test_time_with_no_samples_is_unknown():
    found = history_of((IDLE, 10), (None, 100), (IDLE, 10)).summary(-40, 160, 5)
    assert found.idle == 4 * (10 + 5 + 8)
    assert found.duty_series == [None, 0, None, 0, None]


@pytest.mark.parametrize("interruption", [BUSY, UNKNOWN, Sample(idle=3, unknown=1), None])
def test_use_doubt_or_a_gap_starts_the_idle_clock_again(interruption):
    history = history_of((IDLE, 1000), (interruption, 6), (UNOPENED, 20), (IDLE, 20))
    assert 40 <= history.summary(0, 1, 1).unused_for <= 43


def test_an_error_belongs_to_the_period_in_which_it_began():
    history = history_of((IDLE, 10), (Sample(idle=4, errors=["ICI"]), 100))
    assert [history.summary(a, a + 10, 1).errors for a in (0, 10, 20)] == [[], ["ICI"], []]


def test_a_day_keeps_its_sums_and_its_peak_when_old_samples_are_merged():
    peak = Sample(busy=4, duty=3, hbm_used=31, hbm_total=32)
    found = history_of((BUSY, 998), (peak, 2), (BUSY, 42_200), (IDLE, 43_200)).summary(0, 86_400, 2)
    assert (found.busy, found.idle) == (4 * 43_200, 4 * 43_200)
    assert (found.hbm_peak, found.duty_series) == (31, [75, 0])


@given(
    st.lists(st.tuples(st.sampled_from([BUSY, IDLE, UNKNOWN, None]), st.integers(2, 30))),
    st.floats(0, 100),
)
def test_two_periods_add_up_to_the_whole(stretches, cut):
    history = history_of(*stretches)
    first, second, whole = (history.summary(*ends, 1) for ends in [(0, cut), (cut, 100), (0, 100)])
    assert first.busy + second.busy == pytest.approx(whole.busy, abs=0.01)
    assert first.idle + second.idle == pytest.approx(whole.idle, abs=0.01)
    assert whole.idle + whole.busy <= 400


def test_a_job_on_a_shared_host_has_opened_no_chip_until_its_first_step():
    history = HostHistory(0)
    for now in range(2, 102, 2):
        history.add(now, {0: BUSY} | ({7: Sample(busy=1, duty=1)} if now > 40 else {}))
    late, waiting = (history.summary(Period(10, 100, 1, job=job), 0) for job in (7, 8))
    assert (late.unopened, late.busy, late.unused_for) == (30, 60, 0)
    assert (waiting.unopened, waiting.busy, waiting.unused_for) == (90, 0, 90)


def test_a_job_whose_record_has_been_dropped_is_unknown():
    history = HostHistory(0)
    history.add(2, {0: BUSY, 7: Sample(busy=1, duty=1)})
    history.add(200_000, {0: BUSY})
    found = history.summary(Period(0, 2, 1, job=7), 0)
    assert (found.unopened, found.idle, found.busy) == (0, 0, 0)
