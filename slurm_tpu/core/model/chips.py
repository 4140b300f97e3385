"""What a job's chips have done, and are doing. The event log and chip-use.json store these."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

from msgspec import Struct, structs

from slurm_tpu.worker.questions import SAMPLE_EVERY

STATES = ("unopened", "idle", "busy", "unknown")
# Seconds after which a reading no longer says what the chips are doing now.
CURRENT_FOR = 180
MOST_POINTS = 48  # in a series

Series = tuple[int | None, ...]  # percent, at even steps through a run; None where unknown


class ChipUse(Struct, frozen=True, omit_defaults=True):
    """The chip-seconds of one run of a job on one slice, by the chips' state."""

    seconds: float  # the run's length
    unopened: float = 0
    idle: float = 0
    busy: float = 0
    unknown: float = 0
    duty: float = 0  # chip-seconds in programs
    hbm_peak: int = 0  # bytes, on the fullest chip
    hbm_total: int = 0  # bytes, of one chip
    duty_series: Series = ()
    hbm_series: Series = ()
    least_busy_host: str = ""
    least_duty_cycle: float = 0  # that host's, from 0 to 1
    errors: tuple[str, ...] = ()  # from libtpu's gauges, each after its host's name
    why_unknown: str = ""  # why a host gave no answer, or why over a tenth of the time is unknown

    @property
    def known(self) -> float:
        return self.unopened + self.idle + self.busy


class ChipsNow(Struct, frozen=True):
    """A job's chips on one slice, counted by their state at one moment."""

    unopened: int
    idle: int
    busy: int
    unknown: int
    duty_cycle: float | None  # from 0 to 1: the mean of the chips that are not unknown
    hbm_used: int  # bytes, on the fullest chip
    hbm_total: int  # bytes, of one chip; 0 until libtpu has said
    unused_for: float  # seconds for which every chip was unopened or idle in every sample

    @property
    def counts(self) -> dict[str, int]:
        return {state: getattr(self, state) for state in STATES}


class Reading(Struct, frozen=True):
    """What a slice's hosts last said about a job that runs on it."""

    job: int
    started_at: float
    at: float
    use: ChipUse  # until then
    now: ChipsNow


Readings = dict[str, dict[int, Reading]]  # by slice, and then by job


def points_for(seconds: float) -> int:
    return min(MOST_POINTS, max(1, ceil(seconds / SAMPLE_EVERY)))


def until_end(use: ChipUse, seconds: float, chips: int, why_unknown: str) -> ChipUse:
    """Returns the last reading of a run as that of the whole run, whose rest is unknown."""
    rest, points = max(0.0, seconds - use.seconds), points_for(seconds)
    known = max(1, round(points * use.seconds / (use.seconds + rest or 1)))
    padding = (None,) * (points - known)
    return structs.replace(
        use,
        seconds=round(use.seconds + rest, 3),
        unknown=round(use.unknown + chips * rest, 1),
        duty_series=_resampled(use.duty_series, known) + padding,
        hbm_series=_resampled(use.hbm_series, known) + padding,
        why_unknown=why_unknown,
    )


def _resampled(series: Sequence[int | None], points: int) -> Series:
    """Returns the series with that many points, each the mean of the known ones that it covers."""
    starts = [index * len(series) // points for index in range(points + 1)]
    parts = (series[a : max(b, a + 1)] for a, b in pairwise(starts))
    return tuple(map(mean, parts))


def mean(percents: Sequence[int | None]) -> int | None:
    known = [each for each in percents if each is not None]
    return round(sum(known) / len(known)) if known else None


def highest(percents: Sequence[int | None]) -> int | None:
    return max((each for each in percents if each is not None), default=None)
