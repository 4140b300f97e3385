"""The record of what this host's chips have done, from which any period is summed up.

It holds running totals, so summing up a week takes no more additions than summing up a minute.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Mapping, NamedTuple

from slurm_tpu.worker.questions import Period, Point, Sample, Summary

_LONGEST_GAP = 5  # seconds that one sample speaks for, as libtpu's duty cycle covers no more
# Entries that are older than the newest _KEPT_IN_FULL are merged into one for each _MERGED seconds.
_KEPT_IN_FULL, _MERGED = 3600, 60
_MOST_ENTRIES = 100_000  # two months
_JOBS_KEPT = 86_400  # seconds after its end, for the record of a job that had one chip
_MOST_ERRORS, _ERRORS_A_PERIOD = 100, 5


class _Totals(NamedTuple):
    """Holds chip-seconds since the record began."""

    unopened: float = 0
    idle: float = 0
    busy: float = 0
    duty: float = 0


class ChipHistory:
    """All of its times are by one steady clock."""

    def __init__(self, now: float) -> None:
        self._times = [now]
        self._totals = [_Totals()]
        self._hbm = [0]  # the most bytes in use since the entry before
        self._hbm_total = 0
        self._merged = 1  # entries; the first must stay, as it says when the record began
        self._errors: list[tuple[float, str]] = []
        self._unused_since = now
        self._last = Sample()

    @property
    def start(self) -> float:
        return self._times[0]

    @property
    def end(self) -> float:
        return self._times[-1]

    def add(self, now: float, sample: Sample) -> None:
        if now - self._times[-1] > _LONGEST_GAP:
            self._unused_since = now - _LONGEST_GAP
            self._append(self._unused_since, self._totals[-1], 0)
        if sample.busy or sample.unknown:
            self._unused_since = now
        seconds, rates = now - self._times[-1], (sample.unopened, sample.idle, sample.busy)
        totals = (a + b * seconds for a, b in zip(self._totals[-1], (*rates, sample.duty)))
        self._append(now, _Totals(*totals), sample.hbm_used)
        self._hbm_total = sample.hbm_total or self._hbm_total
        self._note_errors(now, sample.errors)
        self._last = sample
        if len(self._times) > self._merged + 2 * _KEPT_IN_FULL:
            self._merge_old_entries()

    def summary(self, start: float, end: float, points: int) -> Summary:
        edges = [start + (end - start) * index / points for index in range(points + 1)]
        totals = list(map(self._totals_at, edges))
        duty = [_duty_percent(_difference(a, b)) for a, b in zip(totals, totals[1:])]
        peaks = [self._hbm_peak(a, b) for a, b in zip(edges, edges[1:])]
        shares = [round(100 * min(peak / (self._hbm_total or 1), 1)) for peak in peaks]
        errors = [text for at, text in self._errors if start < at <= end]
        sums = _difference(totals[0], totals[-1])
        return Summary(
            **{name: round(seconds, 3) for name, seconds in sums._asdict().items()},
            hbm_peak=max(peaks),
            hbm_total=self._hbm_total,
            duty_series=duty,
            hbm_series=[None if known is None else share for known, share in zip(duty, shares)],
            errors=list(dict.fromkeys(errors))[:_ERRORS_A_PERIOD],
            sample=self._last,
            unused_for=self._times[-1] - self._unused_since,
        )

    def _append(self, at: float, totals: _Totals, hbm: int) -> None:
        self._times.append(at)
        self._totals.append(totals)
        self._hbm.append(hbm)

    def _note_errors(self, now: float, present: list[str]) -> None:
        """Notes when each error began. A gauge stays set, and would crowd the others out."""
        new = [(now, text) for text in present if text not in self._last.errors]
        self._errors = [*self._errors, *new][-_MOST_ERRORS:]

    def _totals_at(self, at: float) -> _Totals:
        after = bisect_left(self._times, at)
        if after in (0, len(self._times)):
            return self._totals[min(after, len(self._times) - 1)]
        start, end = self._times[after - 1 : after + 1]
        pairs = zip(self._totals[after - 1], self._totals[after])
        return _Totals(*(a + (b - a) * (at - start) / (end - start) for a, b in pairs))

    def _hbm_peak(self, start: float, end: float) -> int:
        """Returns the peak of the samples in that time, or else that of the next sample."""
        first, last = bisect_right(self._times, start), bisect_right(self._times, end)
        return max(self._hbm[first : max(last, first + 1)], default=0)

    def _merge_old_entries(self) -> None:
        first, last = self._merged, len(self._times) - _KEPT_IN_FULL
        ends = {self._times[index] // _MERGED: index for index in range(first, last)}.values()
        starts = (first, *(end + 1 for end in ends))
        self._hbm[first:last] = [max(self._hbm[a : b + 1]) for a, b in zip(starts, ends)]
        self._times[first:last] = [self._times[index] for index in ends]
        self._totals[first:last] = [self._totals[index] for index in ends]
        for column in (self._times, self._totals, self._hbm):
            del column[:-_MOST_ENTRIES]
        self._merged = len(self._times) - _KEPT_IN_FULL


class HostHistory:
    """Holds the record of the whole host, under the job 0, and of each job that has one chip."""

    def __init__(self, now: float) -> None:
        self._by_job = {0: ChipHistory(now)}
        self._now = now

    def add(self, now: float, samples: Mapping[int, Sample]) -> None:
        for job, sample in samples.items():
            self._by_job.setdefault(job, ChipHistory(self._now)).add(now, sample)
        self._now = now
        kept = self._by_job.items()
        self._by_job = {job: each for job, each in kept if not job or each.end > now - _JOBS_KEPT}

    def summary(self, period: Period, offset: float) -> Summary:
        """Returns the sums for a period, whose times `offset` turns into the record's.

        A job's record begins with its first step here. Until then, it has opened no chip.
        """
        start, end = period.start + offset, period.end + offset
        history = self._by_job.get(period.job) or ChipHistory(end)
        found = history.summary(start, end, period.points)
        if not period.job or end < self._now - _JOBS_KEPT:
            return found
        before = max(0, min(history.start, end) - start)
        found = replace(found, unopened=round(found.unopened + before, 3))
        if period.job in self._by_job:
            return found
        return replace(found, sample=Sample(unopened=1), unused_for=before)


def _difference(earlier: _Totals, later: _Totals) -> _Totals:
    return _Totals(*(b - a for a, b in zip(earlier, later)))


def _duty_percent(totals: _Totals) -> Point:
    known = totals.unopened + totals.idle + totals.busy
    return round(100 * totals.duty / known) if known > 0 else None
