"""What a row of the table is made of."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

Sample = dict[str, float]  # what one run measured


@dataclass(frozen=True)
class Scale:
    slices: int = 256
    create: float = 10
    large_create: float = 60  # for ten times the slices
    creates_a_minute: int = 91
    slow_slices: int = 64
    slow_create: float = 300
    small_jobs: int = 5
    arrivals: int = 40
    job_slices: int = 128
    event_log_days: int = 25
    foreign_tpus: int = 5000
    pending_jobs: int = 20_000
    nodesets: int = 500
    edits: int = 120
    pool_seconds: float = 480
    pool_job: float = 80  # seconds, on average
    sweep_jobs: int = 64
    sweep_job: int = 75  # seconds
    cpu_window: float = 75  # seconds, which is five passes and one call to each host


QUICK = Scale(
    slices=8,
    create=3,
    large_create=6,
    creates_a_minute=6,
    slow_slices=4,
    slow_create=12,
    small_jobs=3,
    arrivals=4,
    job_slices=8,
    event_log_days=2,
    foreign_tpus=30,
    pending_jobs=400,
    nodesets=10,
    edits=10,
    pool_seconds=60,
    pool_job=15,
    sweep_jobs=8,
    sweep_job=5,
    cpu_window=15,
)


@dataclass(frozen=True)
class Setting:
    suite: str  # which Slurm
    scale: Scale
    runs: int

    def spread(self, run: int, period: float) -> float:
        """Returns a delay that puts the runs at even steps through one period of some timer."""
        return period * (run + 0.5) / self.runs


class Pace(Enum):
    ALONE = "alone"
    IN_TURN = "beside other trials, its runs in turn"
    AT_ONCE = "beside other trials, its runs at once"


@dataclass(frozen=True)
class Trial:
    """`measure` yields a sample for each of the runs that it is given, by number."""

    name: str
    pace: Pace
    measure: Callable[[Setting, range], Iterator[Sample]]


@dataclass(frozen=True)
class Result:
    samples: Sequence[Sample]

    def all(self, key: str) -> list[float]:
        return [sample[key] for sample in self.samples]

    def median(self, key: str) -> float:
        return statistics.median(self.all(key))

    def seconds(self, key: str = "seconds") -> str:
        """Returns the median and the range of the runs, as text."""
        low, high = min(self.all(key)), max(self.all(key))
        return f"{figure(self.median(key))} s ({figure(low)} to {figure(high)})"


@dataclass(frozen=True)
class Line:
    work: str
    figure: str
    beside: str  # its floor or baseline
    target: str
    met: bool


@dataclass(frozen=True)
class Row:
    """`lines` gets the results of `trials`, in their order."""

    name: str
    trials: Sequence[Trial]
    lines: Callable[..., Iterator[Line]]

    def judge(self, scale: Scale, results: Mapping[str, Result]) -> list[Line]:
        return list(self.lines(scale, *(results[trial.name] for trial in self.trials)))


def figure(value: float) -> str:
    places = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{places}f}"
