"""The results, as Markdown and as JSON."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.schedule import Outcome
from bench.table import Line, Pace, Result, Row, Sample, Scale
from slurm_tpu.sandbox.cluster import Cluster


@dataclass(frozen=True)
class Machine:
    hardware: str
    slurm: str
    python: str
    load_before: float


@dataclass(frozen=True)
class Report:
    command: str
    machine: Machine
    runs: int
    minutes: float
    rows: dict[str, list[Line]]
    side_by_side: list[str]
    samples: dict[str, list[Sample]]  # by trial

    @property
    def met(self) -> bool:
        return all(line.met for lines in self.rows.values() for line in lines)


def look_at_machine(suite: str) -> Machine:
    load = os.getloadavg()[0]
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    with Cluster(suite) as cluster:
        slurm = cluster.run("slurmctld", "-V").stdout.split()[-1]
    hardware = f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB"
    return Machine(hardware, slurm, platform.python_version(), load)


def judge(row: Row, scale: Scale, outcomes: Sequence[Outcome]) -> list[Line]:
    """Returns the row's lines. If a run failed it has no figure, as the others would mislead."""
    own = [outcome for outcome in outcomes if outcome.trial in row.trials]
    if errors := [f"{each.trial.name}: {error}" for each in own for error in each.errors]:
        return [Line(row.name, f"failed: {errors[0]}", "", "", met=False)]
    return row.judge(scale, {each.trial.name: Result(each.samples) for each in own})


def side_by_side(outcomes: Sequence[Outcome]) -> list[str]:
    return [
        outcome.trial.name + (" (all runs at once)" if outcome.trial.pace is Pace.AT_ONCE else "")
        for outcome in outcomes
        if outcome.trial.pace is not Pace.ALONE
    ]


def markdown(report: Report) -> Iterator[str]:
    yield "| Row | Work | Figure | Floor or baseline | Target | |"
    yield "|---|---|---|---|---|---|"
    for name, lines in report.rows.items():
        for line in lines:
            verdict = "met" if line.met else "**missed**"
            cells = (name, line.work, line.figure, line.beside, line.target, verdict)
            yield f"| {' | '.join(map(_cell, cells))} |"
    machine = report.machine
    yield ""
    yield (
        f"`{report.command}` took {report.minutes:.0f} min on {machine.hardware}, with Slurm "
        f"{machine.slurm} and Python {machine.python}. The load average before it was "
        f"{machine.load_before:.1f}. Runs a median: {report.runs}, with their range in brackets."
    )
    yield ""
    if report.side_by_side:
        together = "; ".join(report.side_by_side)
        yield f"Side by side, on separate clusters: {together}. Any other trial ran alone."
    else:
        yield "Each trial ran alone."


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")
