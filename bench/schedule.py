"""Running the trials: first each that needs the processors, then all that mostly wait."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from bench.table import Pace, Sample, Setting, Trial

# Setting a cluster up takes a processor for about this long.
_STAGGER = 2


@dataclass
class Outcome:
    trial: Trial
    samples: list[Sample] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def run(trials: Sequence[Trial], setting: Setting) -> list[Outcome]:
    outcomes = [Outcome(trial) for trial in trials]
    every_run = range(setting.runs)
    lanes = []
    for outcome in outcomes:
        if outcome.trial.pace is Pace.ALONE:
            _run_lane(outcome, setting, every_run)
        elif outcome.trial.pace is Pace.IN_TURN:
            lanes.append((outcome, every_run))
        else:
            lanes += [(outcome, range(run, run + 1)) for run in every_run]
    pool = ThreadPoolExecutor(len(lanes) or 1)
    for outcome, runs in lanes:
        pool.submit(_run_lane, outcome, setting, runs)
        time.sleep(_STAGGER)
    pool.shutdown()  # not by `with`, which would sit out every lane after a Ctrl-C
    return outcomes


def _run_lane(outcome: Outcome, setting: Setting, runs: range) -> None:
    name = outcome.trial.name
    try:
        for sample in outcome.trial.measure(setting, runs):
            outcome.samples.append(sample)
            _say(name, " ".join(f"{key}={value:.4g}" for key, value in sample.items()))
    except Exception as error:  # noqa: BLE001 - one trial's failure must not cost the others
        outcome.errors.append(f"{type(error).__name__}: {error}")
        _say(name, outcome.errors[-1])


def _say(name: str, text: str) -> None:
    sys.stderr.write(f"{time.strftime('%T')} {name}: {text}\n")
