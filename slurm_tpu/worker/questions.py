"""What the controller may ask a host about its chips, and the host's answer.

Slurm runs no Prolog on a host that a job leaves empty, so a host cannot know all of its jobs. It
records what its chips do, and the controller asks about each job's period.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

SAMPLE_EVERY = 3  # seconds; libtpu's duty cycle covers five, so no burst falls between samples
LOG_NAMES = ("libtpu", "slurmd", "kernel", "agent")
LOG_BYTES = 16_384  # the most of one log

Point = Optional[int]  # of a series, in percent; None where nothing is known


@dataclass(frozen=True)
class Period:
    start: float  # by the controller's clock
    end: float
    points: int  # in each series
    log_bytes: int = 0  # to send of each log
    uid: int | None = None  # the user whose libtpu logs are wanted
    job: int = 0  # a job that has one chip of a shared host, if the question is about that chip


@dataclass(frozen=True)
class Question:
    now: float  # by the controller's clock, so that the host's need not agree with it
    periods: list[Period]


@dataclass(frozen=True)
class Sample:
    """Counts a host's chips by their state at one moment."""

    unopened: int = 0
    idle: int = 0
    busy: int = 0
    unknown: int = 0
    duty: float = 0  # the sum of the chips' duty cycles, each from 0 to 1
    hbm_used: int = 0  # bytes, on the fullest chip
    hbm_total: int = 0  # bytes, of one chip
    errors: list[str] = field(default_factory=list)  # what libtpu's error gauges say


@dataclass(frozen=True)
class Summary:
    """Holds the chip-seconds of one period by state. Those that it leaves out are unknown."""

    unopened: float
    idle: float
    busy: float
    duty: float  # chip-seconds in programs
    hbm_peak: int
    hbm_total: int
    duty_series: list[Point]
    hbm_series: list[Point]
    errors: list[str]
    sample: Sample  # the newest, which is taken for this answer
    unused_for: float  # seconds for which every sample has had only unopened and idle chips
    logs: dict[str, str] = field(default_factory=dict)  # by the names in LOG_NAMES


@dataclass(frozen=True)
class Answer:
    summaries: list[Summary]  # one for each period
