"""Slices that are asked for one by one, each by a resume program of its own."""

import time
from collections.abc import Iterator
from functools import partial

from bench import clocks, steps
from bench.footprint import resume_processes, shared_megabytes
from bench.rig import Rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox.namespace import wait_for

_MORE = 5
_SLOW_CREATE = 3000
_SETTLE, _WATCH = 5, 20  # seconds, all within the minute in which polling is at its fastest
_TARGET = 2


def _measure(setting: Setting, runs: range, times: int, at_once: bool) -> Iterator[Sample]:
    for _ in runs:
        with Rig(setting.suite, times * setting.scale.arrivals) as rig:
            rig.cloud.set_latency(create=_SLOW_CREATE)
            if at_once:
                steps.call_resume(rig, rig.slices)
            peak = 0 if at_once else _ask_one_a_second(rig)
            wait_for(partial(_all_created, rig), "every create", steps.PATIENCE)
            time.sleep(_SETTLE)
            began = time.time()
            time.sleep(_WATCH)
            processes = resume_processes(rig)
            megabytes = shared_megabytes(processes)
            yield {
                "calls_a_minute": len(rig.cloud.calls(began)) * 60 / (time.time() - began),
                "megabytes": megabytes,
                "peak_megabytes": max(peak, megabytes),
                "processes": len(processes),
                "resume_calls": len(rig.slurm_log.catch_up().resume_calls),
            }


def _ask_one_a_second(rig: Rig) -> float:
    """Returns the most memory that was seen in use meanwhile."""
    began, peak = time.time(), 0.0
    for number in rig.slices:
        rig.power("up", rig.slices[number : number + 1])
        while time.time() < began + number + 1:
            peak = max(peak, shared_megabytes(resume_processes(rig)))
            time.sleep(0.2)
    return peak


def _all_created(rig: Rig) -> bool:
    return len(clocks.called(rig.cloud, "CreateNode")) >= len(rig.slices)


def _figure(result: Result) -> str:
    return (
        f"{result.median('megabytes'):,.0f} MB in {result.median('processes'):.0f} processes; "
        f"{result.median('calls_a_minute'):,.0f} API calls a minute"
    )


def _lines(scale: Scale, *results: Result) -> Iterator[Line]:
    for times, single, together in zip((1, _MORE), results[::2], results[1::2], strict=True):
        yield Line(
            f"Waiting for {times * scale.arrivals} slow creates that were asked for one a second",
            f"{_figure(single)}; up to {single.median('peak_megabytes'):,.0f} MB as they arrived",
            f"in one call, {_figure(together)}",
            f"within {_TARGET} times",
            all(
                single.median(key) <= _TARGET * together.median(key)
                for key in ("megabytes", "calls_a_minute")
            ),
        )


# They run alone, as memory that is shared with another cluster's processes would count for less.
ARRIVALS = Row(
    "arrivals",
    [
        Trial(
            f"arrivals, {size}, {'at once' if at_once else 'one by one'}",
            Pace.ALONE,
            partial(_measure, times=times, at_once=at_once),
        )
        for size, times in (("few", 1), ("many", _MORE))
        for at_once in (False, True)
    ],
    _lines,
)
