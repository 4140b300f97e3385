"""The task that samples this host's chips for as long as it is up, and answers the controller."""

from __future__ import annotations

import time
from dataclasses import replace
from threading import Lock
from typing import Callable, Mapping

from slurm_tpu.worker import logs
from slurm_tpu.worker.chip_history import HostHistory
from slurm_tpu.worker.chips import Sampler
from slurm_tpu.worker.questions import SAMPLE_EVERY, Answer, Period, Question, Summary


class Monitor:
    def __init__(self, chips: int, claims: Callable[[], Mapping[int, int]] = dict) -> None:
        """`claims` gives the chip of each job that shares the host."""
        self._sampler = Sampler(chips)
        self._claims = claims
        self._history = HostHistory(time.monotonic())
        self._lock = Lock()

    def sample_for_ever(self) -> None:
        while True:
            time.sleep(SAMPLE_EVERY)
            with self._lock:
                self._sample()

    def answer(self, question: Question) -> Answer:
        """Takes a sample first, so that no job is cancelled on an older one."""
        steady, wall = time.monotonic() - question.now, time.time() - question.now
        with self._lock:
            self._sample()
            summaries = [self._history.summary(period, steady) for period in question.periods]
        return Answer([_with_logs(*pair, wall) for pair in zip(summaries, question.periods)])

    def _sample(self) -> None:
        claims = self._claims()
        samples = self._sampler.sample_jobs(claims) if claims else {0: self._sampler.sample()}
        self._history.add(time.monotonic(), samples)


def _with_logs(summary: Summary, period: Period, offset: float) -> Summary:
    """Adds the logs, if they are wanted. `offset` turns the controller's times into the host's."""
    if not period.log_bytes:
        return summary
    return replace(
        summary,
        logs=logs.ends(replace(period, start=period.start + offset, end=period.end + offset)),
    )
