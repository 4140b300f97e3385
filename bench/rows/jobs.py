"""What the waiting PrologSlurmctld gains for TPU jobs, and what it costs the others."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from bench import steps
from bench.rig import Rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox import site
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for

_SLURMS_TICK = 30  # seconds between its looks for jobs whose nodes have booted
_PROLOGS = {"ours": None, "plain": "", "true": "/bin/true"}
SAY_WHEN = "echo $EPOCHREALTIME"


def started(rig: Rig, job: str) -> float:
    """Returns the time that a job of SAY_WHEN printed."""
    output = rig.home / USER / f"slurm-{job}.out"
    return float(wait_for(lambda: output.read_text() if output.exists() else "", f"job {job}"))


def _measure_start(setting: Setting, runs: range, prolog: str | None = None) -> Iterator[Sample]:
    for run in runs:
        with Rig(setting.suite, 1, reachable=True, prolog=prolog) as rig:
            job = rig.sbatch("pod", SAY_WHEN)
            registered = steps.boot(rig, after=setting.spread(run, _SLURMS_TICK))
            yield {"seconds": started(rig, job) - registered}


def _measure_others(setting: Setting, runs: range) -> Iterator[Sample]:
    with ExitStack() as stack:
        rigs = {
            name: stack.enter_context(Rig(setting.suite, 1, prolog=prolog))
            for name, prolog in _PROLOGS.items()
        }
        for rig in rigs.values():
            rig.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)
            _time_srun(rig)
        for _ in runs:
            yield _take_turns(rigs, setting.scale.small_jobs)


def _take_turns(rigs: dict[str, Rig], jobs: int) -> Sample:
    """Times one job on each cluster in turn, so that a change in load affects them all."""
    times = defaultdict(list)
    for _, (name, rig) in itertools.product(range(jobs), rigs.items()):
        times[f"{name}_sbatch"].append(_time_sbatch(rig))
        times[f"{name}_srun"].append(_time_srun(rig))
    return {key: statistics.median(values) for key, values in times.items()}


def _time_sbatch(rig: Rig) -> float:
    """Times a job from its allocation, leaving out the long wait for the scheduler."""
    job = rig.sbatch("cpu", SAY_WHEN)
    return started(rig, job) - rig.slurm_log.catch_up().allocated[job]


def _time_srun(rig: Rig) -> float:
    time.sleep(0.05)  # for the last job to give its CPU back
    script = f"{SAY_WHEN}; srun -p cpu bash -c '{SAY_WHEN}'"
    submitted, started = rig.run("bash", "-c", script, user=USER).stdout.split()
    return float(started) - float(submitted)


def _start_lines(_: Scale, ours: Result, plain: Result) -> Iterator[Line]:
    yield Line(
        "Last slurmd registered until the batch job starts",
        ours.seconds(),
        f"plain Slurm {plain.seconds()}",
        "under 2 s",
        ours.median("seconds") < 2,
    )


def _others_lines(_: Scale, result: Result) -> Iterator[Line]:
    for kind in ("sbatch", "srun"):
        ours, plain, true = (1000 * result.median(f"{name}_{kind}") for name in _PROLOGS)
        yield Line(
            f"Cost of that to the start of a CPU job, by {kind}",
            f"{ours - plain:+.0f} ms, to {ours:.0f} ms",
            f"plain Slurm {plain:.0f} ms; with `PrologSlurmctld=/bin/true` {true:.0f} ms",
            "under 20 ms more",
            ours - plain < 20,
        )


JOB_START = Row(
    "job-start",
    (
        Trial("job-start", Pace.IN_TURN, _measure_start),
        Trial("job-start, plain Slurm", Pace.IN_TURN, partial(_measure_start, prolog="")),
    ),
    _start_lines,
)
OTHER_JOBS = Row("other-jobs", (Trial("other-jobs", Pace.ALONE, _measure_others),), _others_lines)
