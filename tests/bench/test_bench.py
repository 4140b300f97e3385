"""The benchmark runs, and judges fairly. Nothing here depends on how fast anything is."""

import pytest

from bench import report, schedule
from bench.rows import waking
from bench.table import QUICK, Pace, Scale, Setting, Trial


def outcomes(row, *seconds, errors=()):
    samples = [{"seconds": each, "megabytes": 80} for each in seconds]
    return [schedule.Outcome(trial, samples, list(errors)) for trial in row.trials]


@pytest.mark.parametrize(("seconds", "met"), [((10, 10.5, 99), True), ((1, 10.6, 12), False)])
def test_the_median_is_held_to_the_target(seconds, met):
    time, _ = report.judge(waking.WAKE, Scale(), outcomes(waking.WAKE, *seconds))
    assert time.met is met


def test_a_row_with_a_failed_run_has_no_figure():
    (line,) = report.judge(waking.WAKE, Scale(), outcomes(waking.WAKE, 11, errors=["it hung"]))
    assert (line.figure, line.met) == ("failed: wake: it hung", False)


def test_a_failed_trial_does_not_cost_the_others(monkeypatch):
    monkeypatch.setattr(schedule, "_STAGGER", 0)

    def count(_, runs):
        return ({"run": run} for run in runs)

    def fail(*_):
        raise OSError("no room")

    trials = [Trial("bad", Pace.ALONE, fail), *(Trial(pace.name, pace, count) for pace in Pace)]
    bad, *good = schedule.run(trials, Setting("system", QUICK, runs=3))
    assert bad.errors == ["OSError: no room"]
    assert [sorted(sample["run"] for sample in each.samples) for each in good] == [[0, 1, 2]] * 3


def test_a_wake_is_measured_on_real_slurm(slurm_suite):
    ours, _ = waking.WAKE.trials
    (sample,) = ours.measure(Setting(slurm_suite, QUICK, runs=1), range(1))
    assert sample["seconds"] > QUICK.create
    assert sample["megabytes"] > 0
    assert sample["open_files"] < sample["open_files_limit"] == 1024
